/* Running reductions. One thread walks each row; on a GPU, a warp does if the row is contiguous. */
#include "schedule/auto/auto.h"

enum { WARPS = 4, LOOPS_OUTSIDE_STEP = 3 };

void sf_schedule_scan(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  if (s->class->mode == SF_BY_WARP) {
    sf_vectorize(s, &nest, -1);
    sf_split_off(s, &nest, 1, SF_WARP, SF_THREAD_X);
    sf_split_off(s, &nest, 1, s->class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, WARPS, SF_THREAD_Y);
  } else if (s->machine->is_cuda) {
    sf_split_off(s, &nest, 1, s->class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, 2 * SF_WARP, SF_THREAD_X);
  }
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  if (s->machine->is_cuda && !s->class->is_empty) sf_stream_loads(s, &nest, LOOPS_OUTSIDE_STEP);
}
