/* attention_training.h: a call with what only training needs. It follows attention_params.h. */
#ifndef SF_ATTENTION_TRAINING_H
#define SF_ATTENTION_TRAINING_H

/* One result of a backward pass. Its `data` is null if nothing uses it. */
typedef struct {
  sf_attention_tensor result, matrix;
  int width, group; /* of the matrix: its columns, and the heads that share one */
} sf_attention_gradient;

/* What a GPU's backward pass is given for each query. The first two add up to its log-sum-exp. */
typedef struct {
  float top, log_total, row_sum;
} sf_row_figures;

/* The columns that its general loop holds in shared memory, and in a block's registers. */
#define SF_BACKWARD_SLAB 128

typedef struct {
  sf_attention_call call;
  sf_attention_tensor output_gradient;
  sf_attention_gradient gradients[8];
  long long head_jobs; /* on a GPU: the tiles and slabs of all the gradients, for one head */
  int plan_floats;     /* on a GPU: each tile of queries' share of the call's `partials` */
  /* On a CPU, a job of the backward pass takes every `splits`th tile of one head's queries. For
   * each head, this counts the jobs that have added their sums to the results, which they do in
   * order. */
  int *turns;
  long long block_floats; /* each block's share of the call's `partials` */
} sf_training_call;

#endif
