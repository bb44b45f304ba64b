/* Pointwise kernels in which some loads are contiguous along another dimension than the stores.
 * Those loads pass through a square tile in shared memory. */
#include "schedule/auto/auto.h"

enum { SHORTEST_SIDE = 12, SIDE = 64, MOST_TILE_BYTES = 40 << 10 };

static bool is_across(const sf_geometry *g, int form, int dimension) {
  int64_t along_stores = g->dimensions[g->count - 1].strides[form];
  return g->kernel->forms.items[form].use == SF_FORM_LOAD &&
         !g->kernel->forms.items[form].is_indirect && g->dimensions[dimension].strides[form] == 1 &&
         along_stores != 0 && along_stores != 1;
}

/* The dimension along which the most bytes are read across the stores, or -1. */
static int find_cross_dimension(const sf_geometry *g) {
  int best = -1;
  int64_t most = g->inner_size / 4;
  for (int d = 0; d < g->count - 1; d++) {
    int64_t bytes = 0;
    for (int f = 0; f < g->kernel->forms.count; f++)
      if (is_across(g, f, d)) bytes += sf_form_bytes(g, f);
    if (bytes > most && g->dimensions[d].extent >= SHORTEST_SIDE) most = bytes, best = d;
  }
  return best;
}

static void use_one_lane(const sf_geometry *g, sf_class *class) {
  class->lanes = 1;
  class->is_divisible = false;
  for (int f = 0; f < g->kernel->forms.count; f++) class->forms[f].aligned = false;
}

static bool classify(sf_geometry *g, sf_class *class) {
  int last = g->count - 1, cross = last - 1;
  if (g->kernel->reduces || g->kernel->is_scatter || class->is_empty ||
      g->dimensions[last].extent < SHORTEST_SIDE)
    return false;
  int found = find_cross_dimension(g);
  if (found < 0) return false;
  sf_dimension moved = g->dimensions[found];
  for (int d = found; d < cross; d++) g->dimensions[d] = g->dimensions[d + 1];
  g->dimensions[cross] = moved;
  sf_classify_strides(g, class);
  sf_choose_vectors(g, last, false, class);
  if (g->machine->is_cuda && !class->is_divisible) use_one_lane(g, class);

  int64_t tiled_bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (!is_across(g, f, cross)) continue;
    tiled_bytes += (int64_t)SIDE * SIDE * sf_dtype_bytes(g->kernel->forms.items[f].dtype);
    if (tiled_bytes > MOST_TILE_BYTES) break;
    class->forms[f].unit = 1U << cross;
    class->forms[f].aligned = g->machine->is_cuda && sf_is_aligned(g, f, cross, class->lanes);
  }
  return true;
}

/* Lays threads and lanes along the last loop, and the remaining threads along the one before. */
static void fill_tile(sf_schedule *s, sf_nest *nest) {
  int rows = nest->count - 2, columns = sf_vectorize(s, nest, -1);
  if (!s->machine->is_cuda) return;
  int across = (int)sf_min(SIDE / s->class->lanes, SF_WARP);
  sf_split_off(s, nest, columns, across, SF_THREAD_X);
  sf_parallelize(s, nest, columns, SF_UNROLL);
  sf_split_off(s, nest, rows, SF_BLOCK_THREADS / across, SF_THREAD_Y);
  sf_parallelize(s, nest, rows, SF_UNROLL);
}

static void apply(sf_schedule *s) {
  int blocks = s->class->count;
  sf_nest stores = sf_root_nest(sf_role_roots(s, SF_BOTH_ROLES));
  sf_split_off(s, &stores, -1, SIDE, SF_SERIAL);
  sf_split_off(s, &stores, blocks - 2, SIDE, SF_SERIAL);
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
    int stage = sf_cache(s, id, SF_SHARED);
    sf_transform_like(s, stage, &loads);
    sf_compute_at(s, stage, blocks);
    if (!s->machine->is_cuda) sf_prefetch(s, stage, blocks - 1, sf_sym_int(s->env, SIDE));
  }
  if (s->machine->is_cuda)
    sf_batch_loads(s, &stores, blocks, ~0U);
  else
    sf_prefetch(s, 0, blocks - 1, sf_sym_int(s->env, SIDE));
}

const sf_scheduler sf_transpose_scheduler = {"transpose", classify, apply};
