/* Pointwise kernels in which some loads are contiguous along another dimension than the stores.
 * Those loads pass through a tile in shared memory, or else a short side's accesses do. */
#include "schedule/auto/auto.h"

#include "kernel/classes/neighbours.h"

enum { WHOLE_TILE_THREADS = 128, WHOLE_TILE_UNROLL = 4 };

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

static void place_tile(sf_schedule *s, int stage, const sf_nest *nest, int run) {
  sf_transform_like(s, stage, nest);
  sf_compute_at(s, stage, 1);
  sf_set_layout(s, stage, run);
}

/* Threads along x take neighbouring rows, and a team along y shares each. */
static void tile_flatly(sf_schedule *s) {
  const sf_class *class = s->class;
  int across = (int)sf_max(SF_BLOCK_THREADS / class->team, SF_WARP);
  sf_nest rows = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &rows, 0, rows.count - 1);
  sf_split(s, &rows, 0, sf_sym_int(s->env, (int64_t)across * class->depth));
  sf_bind_blocks(s, &rows, 1);

  sf_nest flat = rows;
  sf_flatten(s, &flat, 1);
  int run = flat.axes[1];
  sf_split_off(s, &flat, 1, class->lanes, SF_VECTOR);
  sf_split_off(s, &flat, 1, across, SF_THREAD_X);
  sf_split_off(s, &flat, 1, class->team, SF_THREAD_Y);

  sf_divide(s, &rows, 2, sf_sym_int(s->env, class->team));
  sf_split_off(s, &rows, 3, class->unroll, SF_UNROLL);
  sf_parallelize(s, &rows, 2, SF_THREAD_Y);
  sf_split_off(s, &rows, 1, across, SF_THREAD_X);
  sf_parallelize(s, &rows, 1, SF_UNROLL);
  sf_move(&rows, 1, 4);
  sf_transform_all_like(s, &rows);

  int stages = s->stages.count;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (sf_is_plain_load(term) && class->forms[term->ref].aligned)
      place_tile(s, sf_cache_over(s, id, SF_SHARED, sf_level_roots(s, SF_TOP_LEVELS)), &flat, run);
  }
  sf_batch_loads(s, &rows, 4, ~0U);
  for (int id = 0; id < stages; id++) {
    if (!class->forms[s->kernel->stores.items[sf_stage_of(s, id)->term].form].aligned) continue;
    place_tile(s, sf_cache_store(s, id), &rows, run);
    sf_transform_like(s, id, &flat);
  }
}

/* Caches the loads that are contiguous along a tile's rows. */
static void load_tiles(sf_schedule *s, const sf_nest *loads, int blocks) {
  int last = s->class->count - 1, cross = last - 1 - s->class->depth;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (term->kind != SF_TERM_LOAD || s->class->forms[term->ref].unit != 1U << cross) continue;
    if (term->operands[1] && !(s->machine->is_cuda && sf_only_load(s->kernel, term->ref))) continue;
    int stage = sf_cache(s, id, SF_SHARED, loads, blocks);
    if (!s->machine->is_cuda)
      sf_prefetch(s, stage, last, sf_sym_int(s->env, SF_TILE_SIDE), SF_ACCESSES);
  }
}

/* A tile has all of the last dimension, so that its stores are one run of memory. */
static void tile_wholly(sf_schedule *s) {
  int blocks = s->class->count - 1, length = s->class->team * SF_TILE_SIDE;
  int across = (int)sf_min(length / s->class->lanes, SF_WARP),
      down = s->class->unroll * WHOLE_TILE_THREADS / across;
  sf_nest stores = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_split_off(s, &stores, blocks - 1, length, SF_SERIAL);
  sf_bind_blocks(s, &stores, blocks);

  sf_nest loads = stores;
  sf_move(&loads, -1, -2);
  int columns = sf_vectorize(s, &loads, -1);
  sf_split_off(s, &loads, columns, across, SF_THREAD_X);
  sf_parallelize(s, &loads, columns, SF_UNROLL);
  sf_split_off(s, &loads, blocks, down, SF_THREAD_Y);
  sf_split_off(s, &loads, blocks, WHOLE_TILE_UNROLL, SF_UNROLL);

  sf_vectorize(s, &stores, -1);
  sf_merge(s, &stores, blocks, 2);
  sf_split_off(s, &stores, blocks, across, SF_THREAD_X);
  sf_split_off(s, &stores, blocks, down, SF_THREAD_Y);
  sf_split_off(s, &stores, blocks, 2, SF_UNROLL);
  sf_transform_all_like(s, &stores);
  load_tiles(s, &loads, blocks);
  sf_batch_loads(s, &stores, blocks + 1, ~0U);
}

static void tile_squarely(sf_schedule *s) {
  sf_nest stores = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  if (s->class->depth) sf_merge(s, &stores, stores.count - 2, 2);
  if (s->class->team) sf_merge(s, &stores, stores.count - 3, 2);
  int blocks = stores.count;
  sf_split_off(s, &stores, -1, SF_TILE_SIDE, SF_SERIAL);
  sf_split_off(s, &stores, blocks - 2, SF_TILE_SIDE, SF_SERIAL);
  sf_move(&stores, -2, -3);
  sf_bind_blocks(s, &stores, blocks);
  sf_nest loads = stores;
  sf_move(&loads, -1, -2);
  fill_tile(s, &stores);
  fill_tile(s, &loads);
  sf_transform_all_like(s, &stores);
  load_tiles(s, &loads, blocks);
  if (s->machine->is_cuda)
    sf_batch_loads(s, &stores, blocks, ~0U);
  else
    sf_prefetch(s, 0, blocks - 1, sf_sym_int(s->env, SF_TILE_SIDE), SF_ACCESSES);
}

void sf_schedule_transpose(sf_schedule *s) {
  switch (s->class->mode) {
  case SF_FLAT_TILES: tile_flatly(s); break;
  case SF_WHOLE_TILES: tile_wholly(s); break;
  default: tile_squarely(s);
  }
}
