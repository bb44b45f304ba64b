/* unpacking_params.h: what the two halves of Hopper's loop for weights in few bits share.
 *
 * A chunk is four runs of each column, one for each thread of a quad. A stage of weights has two
 * chunks, and a stage of the left operand has one. */
#ifndef SF_UNPACKING_PARAMS_H
#define SF_UNPACKING_PARAMS_H

#define SF_BLOCK_COLUMNS 128 /* over all planes */
#define SF_CHUNK_RUNS 4
#define SF_RUN_BYTES 16
#define SF_RIGHT_STAGE_BYTES (SF_BLOCK_COLUMNS * 2 * SF_CHUNK_RUNS * SF_RUN_BYTES)
#define SF_UNPACKING_THREADS 416
#define SF_HEAD_BYTES 1024 /* the mailbox and the mbarriers */

typedef struct {
  sf_tensor_map lefts[2];  /* for a whole block of rows, and for one at the edge */
  sf_tensor_map rights[2]; /* for each plane */
  const char *biases[2];
  int first_columns[2];
  int rows, columns, runs;
  sf_job_divisor down, splits;
  int across;
  int fetches_early;
} sf_unpacking_params;

#endif
