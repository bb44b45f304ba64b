/* Pointwise kernels in which some loads are contiguous along another dimension than the stores.
 * Those loads pass through a square tile in shared memory. */
#include "schedule/auto/auto.h"

/* Lays threads and lanes along the last loop, and the remaining threads along the one before. */
static void fill_tile(sf_schedule *s, sf_nest *nest) {
  int rows = nest->count - 2, columns = sf_vectorize(s, nest, -1);
  if (!s->machine->is_cuda) return;
  int across = (int)sf_min(SF_TILE_SIDE / s->class->lanes, SF_WARP);
  sf_split_off(s, nest, columns, across, SF_THREAD_X);
  sf_parallelize(s, nest, columns, SF_UNROLL);
  sf_split_off(s, nest, rows, SF_BLOCK_THREADS / across, SF_THREAD_Y);
  sf_parallelize(s, nest, rows, SF_UNROLL);
}

void sf_schedule_transpose(sf_schedule *s) {
  int blocks = s->class->count;
  sf_nest stores = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_split_off(s, &stores, -1, SF_TILE_SIDE, SF_SERIAL);
  sf_split_off(s, &stores, blocks - 2, SF_TILE_SIDE, SF_SERIAL);
  sf_move(&stores, -2, -3);
  sf_bind_blocks(s, &stores, blocks);
  sf_nest loads = stores;
  sf_move(&loads, -1, -2);
  fill_tile(s, &stores);
  fill_tile(s, &loads);
  sf_transform_all_like(s, &stores);

  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (term->kind != SF_TERM_LOAD || term->operands[1] ||
        s->class->forms[term->ref].unit != 1U << (blocks - 2))
      continue;
    int stage = sf_cache(s, id, SF_SHARED, &loads, blocks);
    if (!s->machine->is_cuda)
      sf_prefetch(s, stage, blocks - 1, sf_sym_int(s->env, SF_TILE_SIDE), SF_ACCESSES);
  }
  if (s->machine->is_cuda)
    sf_batch_loads(s, &stores, blocks, ~0U);
  else
    sf_prefetch(s, 0, blocks - 1, sf_sym_int(s->env, SF_TILE_SIDE), SF_ACCESSES);
}
