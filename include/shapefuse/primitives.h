/* primitives.h: the steps that every schedule is a list of, whoever wrote it.
 *
 * They work on one fused kernel. Its terms, forms and stores go by the numbers that
 * SHAPEFUSE_LOG=ir shows. docs/scheduling.md describes each primitive. */
#ifndef SHAPEFUSE_PRIMITIVES_H
#define SHAPEFUSE_PRIMITIVES_H

#include "shapefuse/core.h"

#define SF_MAX_LOOPS 32

/* Beside each: its `arguments`, with [loops] and "text" among them, and then its `results`. A set
 * of dimensions has bit d for dimension d. A size or a condition is text over the extents n0, n1,
 * ... and the CPU's `workers`. */
typedef enum {
  /* What the code assumes of a call. */
  SF_PRIMITIVE_ASSUME_MACHINE,    /* is_gpu, index_bits */
  SF_PRIMITIVE_ASSUME_DIMENSIONS, /* outer count, inner count, whether the inner are reduced */
  SF_PRIMITIVE_ASSUME_LEVELS,  /* or kept, reduced and nested counts, and which is inner: 0 to 2 */
  SF_PRIMITIVE_ASSUME_VECTORS, /* lanes, the set that they divide, is_long */
  SF_PRIMITIVE_ASSUME_ACCESS,  /* form, the sets moves, chained and contiguous, is_aligned */
  SF_PRIMITIVE_REFUSE_OTHER_CALLS,
  SF_PRIMITIVE_REQUIRE,    /* "condition" */
  SF_PRIMITIVE_SPECIALIZE, /* dimension, "constant extent" */

  /* What a kernel starts with. */
  SF_PRIMITIVE_DIMENSION, /* number -> loop */
  SF_PRIMITIVE_REDUCTION, /* term -> stage */
  SF_PRIMITIVE_STORE,     /* number -> stage */

  /* Loops. */
  SF_PRIMITIVE_SPLIT,       /* loop, "factor" -> outer, inner */
  SF_PRIMITIVE_DIVIDE,      /* loop, "parts" -> outer, inner */
  SF_PRIMITIVE_FIT,         /* loop, least, most -> loop */
  SF_PRIMITIVE_ALIAS,       /* loop -> loop */
  SF_PRIMITIVE_MERGE,       /* [loops] -> loop */
  SF_PRIMITIVE_FLATTEN,     /* inner half, next loop -> loop */
  SF_PRIMITIVE_PEEL,        /* loop, the anchor's form, [no loop, or the phase] -> loop */
  SF_PRIMITIVE_PARALLELIZE, /* loop, sf_loop_type */
  SF_PRIMITIVE_CLUSTER,     /* loop */
  SF_PRIMITIVE_TRIM,        /* loop */
  SF_PRIMITIVE_BATCH,       /* loop */
  SF_PRIMITIVE_REVERSE,     /* loop */

  /* Stages. */
  SF_PRIMITIVE_SET_LOOPS,      /* stage, [loops] */
  SF_PRIMITIVE_TRANSFORM_LIKE, /* stage, reference stage */
  SF_PRIMITIVE_CACHE,          /* term, sf_memory_type, set of dimensions -> stage */
  SF_PRIMITIVE_CACHE_STORE,    /* store stage -> stage */
  SF_PRIMITIVE_COMPUTE_AT,     /* cache, position */
  SF_PRIMITIVE_SET_LAYOUT,     /* shared cache, flattened loop */
  SF_PRIMITIVE_PIPELINE,       /* local cache */
  SF_PRIMITIVE_PREFETCH,       /* stage, dimension, "distance", loads, stores */
  SF_PRIMITIVE_RFACTOR,        /* reduction, [loops], sf_memory_type -> stage */
  SF_PRIMITIVE_KEEP_GLOBAL,    /* reduction */
  SF_PRIMITIVE_FOLD_SOFTMAX,
  SF_PRIMITIVE_FOLD_VARIANCE,

  /* The kernel as a whole. */
  SF_PRIMITIVE_LAUNCH_BOUNDS, /* most threads of a block, threads resident on a multiprocessor */
  SF_PRIMITIVE_ARRANGE,
  SF_PRIMITIVE_SET_NAME, /* "identifier" */
  SF_PRIMITIVE_COMMENT,  /* "line" */

  /* More of what a GPU's code assumes. */
  SF_PRIMITIVE_ASSUME_BOUNDED,
  SF_PRIMITIVE_ASSUME_NEIGHBOUR, /* form, leader, whether it lies before that, distance, window */
  SF_PRIMITIVE_ASSUME_REPEAT,    /* form, donor, dimension */

  /* More on loops. */
  SF_PRIMITIVE_OVERLAP, /* loop */
  SF_PRIMITIVE_COUNT
} sf_primitive_kind;

typedef struct {
  sf_primitive_kind kind;
  int kernel; /* which of the program's fused kernels, from 0 in the order in which they run */
  int arguments[6];
  int loop_count, loops[SF_MAX_LOOPS];
  const char *text;
  int results[2]; /* the numbers that later primitives use for what this one made */
} sf_primitive;

#endif
