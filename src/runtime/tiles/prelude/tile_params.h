/* tile_params.h: a matmul as its main loop sees it. Both the host and the kernels compile this.
 *
 * A main loop computes tiles of the result. It adds the bias, rounds each element once to
 * sf_result, and leaves the tile row by row, SF_TILE_PITCH elements apart, in shared memory or a
 * CPU thread's scratch. A second plane follows SF_TILE_ROWS rows later. What lies beyond the
 * result's edges may be anything. Then SF_FINISHERS threads each call the epilogue,
 *
 *     sf_finish_tile(p.finish, number, place, thread)        on a GPU
 *     sf_finish_tile(&p->finish, number, place, scratch)     on a CPU
 *
 * once for each tile, in any order of the tiles. `number` is
 * (batch * row_tiles + tile_row) * column_tiles + tile_column, `place` is the tile's offset in
 * bytes, a multiple of 16, and `thread` counts the finishers from 0, warp by warp. The epilogue
 * stores all that is to be stored. It has no barrier and writes no shared memory.
 *
 * With a row window, `number` is in the first row of tiles, and two more arguments give the tile's
 * first row and the end of those that count. Such an epilogue has no reduction.
 *
 * With a prologue, the right operand is not in memory. A run is SF_PROLOGUE_PARTS times
 * SF_PROLOGUE_LANES neighbours along the depth, and one that exists comes from
 *
 *     sf_unpack_run(p.unpack[plane], first_column + column, run, staged, scalars, pass, pairs) on a
 * GPU sf_unpack_run(&p->unpack[plane], first_column + column, segment, run, vectors)    on a CPU
 *
 * as one vector for each part. Lane i of part j is element i * SF_PROLOGUE_PARTS + j of the run.
 * A CPU counts runs within a segment, which is one sweep of the prologue's last axis.
 *
 * On a GPU, `staged` is null or has the run's bytes of `right`. SF_AHEAD_PASS is only for the
 * SF_RUN_SCALARS words of `scalars`, which the later passes take back; SF_PREFETCH_PASS only
 * brings them to the cache. SF_PLAIN_PASS returns
 * whether SF_QUICK_PASS would give the same values; they differ only if SF_HAS_QUICK_PASS. */
#ifndef SF_TILE_PARAMS_H
#define SF_TILE_PARAMS_H

/* How the two products of a problem combine. */
#define SF_SINGLE 0 /* there is only the first */
#define SF_PAIRED 1 /* each makes a plane, from one left operand and equal strides on the right */
#define SF_SUMMED 2 /* one plane: the first, plus `factor` times the second, which has no bias */

/* What a single product's groups divide. The operand with a matrix for each has that as its batch;
 * groups along the depth are the result's batch. */
#define SF_UNGROUPED 0
#define SF_GROUPED_ROWS 1
#define SF_GROUPED_COLUMNS 2
#define SF_GROUPED_DEPTH 3

/* All that an epilogue may want of a row. Then a loop may leave it tiles of fewer columns than they
 * span, with the same extreme in each row, as if they were those of a narrower matrix. */
#define SF_KEEPS_ALL 0
#define SF_KEEPS_LARGEST 1
#define SF_KEEPS_LEAST 2

/* A line is a row of a left operand, or a column of a right one. Strides count elements. */
typedef struct {
  const char *data;
  long long line_stride, depth_stride, batch_stride;
} sf_tile_operand;

typedef struct {
  sf_tile_operand left, right;
  long long depth;  /* may be 0 */
  const char *bias; /* contiguous, with an sf_result for each column; or null */
  /* For a prologue, `right` is the largest thing that it reads, with a line stride in bytes. That
   * is only good for prefetching, unless the problem has `staged_lane_bytes`. */
  long long first_column;
} sf_tile_product;

/* Factors for the rows or the columns of a product of 8-bit floats, which come before its bias. */
typedef struct {
  const float *data;
  long long stride;
} sf_tile_scales;

/* Where each group ends. These numbers come from data, and may be anything. */
typedef struct {
  const int *ends;
  long long stride, count;
} sf_tile_groups;

typedef struct {
  long long batch, rows, columns; /* none is 0 */
  sf_tile_product products[2];
  double factor;
  sf_tile_scales row_scales, column_scales;
  sf_tile_groups groups;
} sf_tile_shape;

#endif
