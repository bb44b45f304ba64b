/* explain.h: what a program would do for one set of arguments, as data, as text and as HTML.
 *
 * A report owns all that it points to, and outlives its program. No string is NULL unless its
 * comment says so. A figure that depends on the arguments' elements is SF_UNKNOWN. */
#ifndef SHAPEFUSE_EXPLAIN_H
#define SHAPEFUSE_EXPLAIN_H

#include "shapefuse/program.h"

#define SF_UNKNOWN INT64_MIN

/* One statement of the simplified graph. Constants and implied broadcasts have none. */
typedef struct {
  enum { SF_NODE_INPUT, SF_NODE_OPERATOR, SF_NODE_OUTPUT } kind;
  const char *name; /* the input's, the output's or the operator's */
  const char *type; /* such as "f32[rows, 768]" */
  const char *text; /* the statement as .sf text */
  int operand_count;
  const int *operands; /* positions of earlier nodes */
} sf_report_node;

typedef struct {
  const char *name;            /* as profilers show it */
  const char *variant;         /* the scheduler and the size class */
  const char *source;          /* without the prelude that all kernels share */
  int64_t grid;                /* blocks */
  const char *grid_expression; /* of the symbols; valid C and Python, given ceildiv, min and max */
  int threads;                 /* CUDA: in a block. CPU: the most that it uses */
  int64_t bytes_read, bytes_written;
  const char *schedule; /* its step's primitives, as sf_sched_read takes them */
} sf_report_kernel;

typedef enum {
  SF_STEP_KERNELS,  /* a fused group */
  SF_STEP_CALL,     /* an operator that a library computes */
  SF_STEP_FALLBACK, /* a call that its host marks as made for want of a lowering */
  SF_STEP_READ      /* the host waits for a value that sizes depend on */
} sf_step_kind;

typedef struct {
  sf_step_kind kind;
  int64_t token; /* a call's */
  int node_count;
  const int *nodes;    /* ascending; a cheap node may be computed again in other steps */
  const char *unfused; /* why a group is not part of the one before, or NULL */
  int kernel_count;
  const sf_report_kernel *kernels; /* in launch order */
  const char *choice; /* of a matmul: whether it is generated, and why; otherwise NULL */
} sf_report_step;

typedef struct {
  int node;
  const char *strides; /* as expressions */
  const char *values;  /* in this call, or NULL */
} sf_report_padding;

typedef struct {
  const char *name;
  int64_t min, max; /* SF_NO_MIN and SF_NO_MAX for an open end */
  int64_t value;
} sf_report_symbol;

typedef struct {
  const char *text;
  const char *reason; /* may be NULL */
  bool is_guard;      /* a call that breaks it is valid, and needs another program */
} sf_report_condition;

typedef struct {
  const char *target; /* such as "cpu" or "cuda:0 (sm_90)" */
  int node_count, step_count, padding_count, symbol_count, condition_count;
  sf_report_node *nodes;
  sf_report_step *steps; /* in the order in which they run */
  sf_report_padding *paddings;
  sf_report_symbol *symbols;
  sf_report_condition *conditions;
} sf_report;

/* Checks the arguments as sf_run does, but builds and launches nothing. Of a tensor's `data` only
 * the alignment counts, so it may be NULL. */
SF_API sf_status sf_explain(sf_program *program, int argument_count, const sf_datum *arguments,
                            sf_report **out_report, sf_error *err);
SF_API void sf_report_destroy(sf_report *report);

/* The reports of the programs that one piece of work runs. */
typedef struct {
  const char *title;
  int report_count;
  const sf_report *const *reports;
  int note_count;
  const char *const *notes; /* such as why a function was traced again */
} sf_explanation;

/* The caller frees the result with free(). The page has the sources and needs no other file. */
SF_API sf_status sf_explanation_text(const sf_explanation *explanation, bool with_sources,
                                     char **out_text, sf_error *err);
SF_API sf_status sf_explanation_html(const sf_explanation *explanation, char **out_page,
                                     sf_error *err);

#endif
