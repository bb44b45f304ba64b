/* Prologues of matmuls: the main loop gives a column for the block, and a run for the thread. On a
 * CPU it gives the segment as well, so that what stays the same in one can leave its inner loop. */
#include "schedule/auto/auto.h"

void sf_schedule_prologue(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  int runs = sf_vectorize(s, &nest, -1);
  if (s->machine->is_cuda) {
    sf_merge(s, &nest, 1, runs);
  } else if (runs > 1) {
    sf_merge(s, &nest, 1, runs - 1);
    sf_parallelize(s, &nest, 1, SF_THREAD_Y);
  }
  sf_bind_blocks(s, &nest, 1);
  sf_parallelize(s, &nest, nest.count - 2, SF_THREAD_X);
  sf_transform_all_like(s, &nest);
}
