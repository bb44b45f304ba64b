/* Running reductions. One thread walks each row; on a GPU, a warp does if the row is contiguous. */
#include "schedule/auto/auto.h"

enum { WARPS = 4, LOOPS_OUTSIDE_STEP = 3 };

/* [rows, columns, lanes]; or across memory, [planes, runs of columns, rows, columns, lanes]. */
static void scan_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  int columns = sf_vectorize(s, &nest, -1), blocks = 1;
  if (s->class->inner_level == SF_KEPT) {
    sf_divide_into_runs(s, &nest, columns);
    sf_move(&nest, 0, blocks = columns);
  }
  sf_bind_blocks(s, &nest, blocks);
  sf_transform_all_like(s, &nest);
  if (s->class->inner_level == SF_KEPT)
    sf_prefetch_rows(s, 0, sf_axis_of(s, s->class->count - 1)->extent);
  else
    sf_prefetch_stream(s, 0);
}

void sf_schedule_scan(sf_schedule *s) {
  if (!s->machine->is_cuda) {
    scan_on_cpu(s);
    return;
  }
  sf_nest nest = sf_level_nest(s);
  if (s->class->mode == SF_BY_WARP) {
    sf_vectorize(s, &nest, -1);
    sf_split_off(s, &nest, 1, SF_WARP, SF_THREAD_X);
    sf_split_off(s, &nest, 1, s->class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, WARPS, SF_THREAD_Y);
  } else {
    sf_split_off(s, &nest, 1, s->class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, 2 * SF_WARP, SF_THREAD_X);
  }
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  if (!s->class->is_empty) sf_stream_loads(s, &nest, LOOPS_OUTSIDE_STEP);
}
