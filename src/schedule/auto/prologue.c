/* Prologues of matmuls: the main loop gives a column for the block, and a run for the thread. */
#include "schedule/auto/auto.h"

void sf_schedule_prologue(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 1, sf_vectorize(s, &nest, -1));
  sf_bind_blocks(s, &nest, 1);
  sf_parallelize(s, &nest, 1, SF_THREAD_X);
  sf_transform_all_like(s, &nest);
}
