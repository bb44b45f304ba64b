/* wgmma_params.h: what the two halves of Hopper's main loop share.
 *
 * Operands travel in boxes of 64 lines by 128 bytes of depth, and a stage holds one such step of
 * depth for a block. A job is what a block computes before it moves on. */
#ifndef SF_WGMMA_PARAMS_H
#define SF_WGMMA_PARAMS_H

#define SF_CONSUMERS 2
#define SF_BOX_LINES 64
#define SF_BOX_DEPTH_BYTES 128
#define SF_BOX_BYTES (SF_BOX_LINES * SF_BOX_DEPTH_BYTES)
#define SF_BARRIER_BYTES 256
#define SF_STRIP_ROWS 16 /* of a warp's sums, and of a tile when the depth is split */

#define SF_MOST_GROUPS 1022

/* In shared memory. Groups are in order here, whatever their offsets said, and an extra one has
 * what they leave. Each has whole rows of jobs to itself. */
typedef struct {
  int starts[SF_MOST_GROUPS + 2], first_job_rows[SF_MOST_GROUPS + 2];
} sf_group_table;

typedef struct {
  unsigned value, multiplier, shift;
} sf_job_divisor;

/* n / value, for n below 2^31. */
#define SF_QUOTIENT(n, by) (int)((unsigned long long)(unsigned)(n) * (by).multiplier >> (by).shift)

typedef struct {
  /* The left and the right operand of each product: for a whole tile, and for one at the edge. */
  sf_tensor_map maps[4][2];
  const char *biases[2];
  sf_tile_scales row_scales, column_scales;
  sf_tile_groups groups;
  void *partial_sums; /* by split, batch, strip, plane and column */
  float factor;
  int batch, rows, columns, row_tiles, column_tiles;
  int padded_columns; /* of the partial sums */
  int depths[2];
  int batched_maps;  /* a bit for each operand */
  int keeps_right;   /* a stage gets the same part of the right operand every time */
  int fetches_early; /* the right operands may be read while the launch before is running */
  int jobs;          /* with groups of rows, only a bound */
  /* Jobs go down a band of rows, then across it, then through bands, batches and splits. */
  sf_job_divisor splits, jobs_per_split, jobs_per_batch, jobs_per_band, band_height;
  sf_job_divisor last_band_height, blocks;
  int last_band;
  int odd_waves_turn; /* 1 if the blocks take every other wave of jobs backwards */
} sf_wgmma_params;

#endif
