/* compare.h: running a case on the targets, and holding the results to the oracle. */
#ifndef SF_DIFFERENTIAL_COMPARE_H
#define SF_DIFFERENTIAL_COMPARE_H

#include "detours.h"
#include "trial.h"

/* A case with one of these lines pads every buffer, or takes the variants of detours.h. */
#define PADDED_MARK "# padded\n"
#define WIDE_MARK "# wide\n"
#define GENERAL_MARK "# general\n"
#define LONG_MARK "# long\n"
/* These say what computes its matmuls, in place of the system's library and every main loop. */
#define NO_LIBRARY_MARK "# no library\n"
#define HOST_LIBRARY_MARK "# host's library\n"
#define LOOPS_MARK "# main loops "
#define TF32_MARK "# tf32\n"
#define PRECOMPILED_MARK "# precompiled\n"

typedef enum { INTERPRETER, TERMS, CPU, EMULATED, CUDA, TARGET_COUNT } target;
extern const char *const target_names[TARGET_COUNT];

typedef enum { AGREES, MALFORMED, WRONG, REFUSED, CRASHED } verdict;

/* Written as the work goes, so that it also tells where a process was when it crashed. */
typedef struct {
  verdict verdict;
  target target;
  int trial;
  sf_error detail;
} finding;

typedef struct {
  atomic_llong programs, runs, undecided, batched, builds;
  atomic_llong exact, bounded, unbounded; /* outputs' elements, by how they could be checked */
  loop_uses loops;
} tally;

/* The graph as it is written, with no rewrite. NULL if it is malformed. */
sf_graph *parse_literally(const char *text, sf_error *err);

/* Adds to the batch the kernels that the case will need on the host's targets, as far as they do
 * not depend on data. What is wrong with the case is left for compare_case to find. */
void rehearse_case(const char *text, unsigned targets);

/* `targets` has a bit for each. Stops at the first disagreement. */
verdict compare_case(const char *text, unsigned targets, tally *counts, finding *out);

#endif
