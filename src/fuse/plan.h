/* plan.h: a graph as buffers and steps: fused kernels, library calls, and reads of a size. */
#ifndef SF_PLAN_H
#define SF_PLAN_H

#include "graph/graph.h"
#include "schedule/user/user.h"

typedef struct {
  enum { SF_BUFFER_OWN, SF_BUFFER_ARGUMENT, SF_BUFFER_RESULT } kind;
  sf_value node; /* whose dtype and sizes it has */
  const sf_sym *strides;
  int last_write, last_read; /* steps, or -1 */
  bool is_returned, is_padded;
} sf_buffer;

/* Where a value's elements are. Buffer 0 stands for nowhere. */
typedef struct {
  int buffer;
  const sf_sym *strides;
  sf_sym offset;
} sf_location;

/* A kernel's form in one place where it is used; an index form has no buffer. */
typedef struct {
  int buffer;
  sf_sym origin;
  sf_sym strides[SF_MAX_AXES];
} sf_form_sizes;

/* A size or, if that is null, a scalar input. */
typedef struct {
  sf_sym size;
  sf_value input;
} sf_scalar_source;

typedef struct {
  sf_kernel kernel;
  sf_sym extents[SF_MAX_AXES];
  SF_LIST(sf_form_sizes) forms;
  SF_LIST(sf_scalar_source) scalars;
  SF_LIST(sf_value) nodes;
  sf_occurrences occurrences; /* only if tensors are scheduled */
} sf_group;

typedef struct {
  sf_value node;         /* a call or an item; null for a group */
  sf_location *operands; /* that node's */
  sf_group *group;       /* NULL too if nothing that it computes is needed */
  const char *unfused;
  /* Of a matmul that can be generated: the epilogue that stores it, and one that does the work of
   * the next steps too, or NULL. */
  sf_group *alone, *fused;
  sf_fusion fusion;
  sf_group *prologue; /* of a group that computes the right operand of a matmul just after it */
  bool joins_next;    /* it may run as one with the next step */
} sf_plan_step;

typedef struct {
  SF_LIST(sf_buffer) buffers;
  SF_LIST(sf_plan_step) steps;
  sf_location *outputs; /* for each outcome that is a tensor */
  bool assumes_disjoint_inputs;
} sf_plan;

typedef struct {
  const sf_padding *padding;
  bool may_update_early;  /* an input can be written before the other inputs have been read */
  bool schedules_tensors; /* a user has given loops to the graph's values */
  bool favours_epilogues; /* a generated matmul of halves is about as quick as the library's */
} sf_plan_options;

sf_status sf_plan_graph(sf_arena *arena, const sf_graph *graph, sf_plan_options options,
                        sf_plan *out_plan, sf_error *err);

void sf_print_plan(sf_text *text, const sf_graph *graph, const sf_plan *plan);
/* Verifies its kernels too. */
sf_status sf_verify_plan(sf_arena *arena, const sf_graph *graph, const sf_plan *plan,
                         sf_error *err);

#endif
