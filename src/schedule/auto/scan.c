/* Running reductions. One thread walks each row; on a GPU, a warp does if the row is contiguous.
 *
 * The class's `unroll` is the elements or vectors that a GPU's thread loads at once. */
#include "schedule/auto/auto.h"

enum { BY_THREAD, BY_WARP };
enum {
  SHORTEST_WARP_ROW = 8,
  SHORTEST_VECTOR_ROW = 64,
  WARPS = 4,
  STEPS = 4,
  THREAD_STEPS = 16,
  LOOPS_OUTSIDE_STEP = 3
};

static bool classify(sf_geometry *g, sf_class *class) {
  if (!g->kernel->is_scan) return false;
  bool is_contiguous = class->forms[g->kernel->stores.items[0].form].unit;
  if (!g->machine->is_cuda) return true;
  if (!is_contiguous || g->inner_size < SHORTEST_WARP_ROW) {
    class->unroll = (uint8_t)(g->inner_size < THREAD_STEPS ? 1 : THREAD_STEPS);
    return true;
  }
  class->mode = BY_WARP;
  if (g->inner_size >= SHORTEST_VECTOR_ROW) sf_choose_vectors(g, g->first_inner, false, class);
  int64_t needed = sf_ceildiv(sf_vector_count(class, g->inner_size), SF_WARP);
  class->unroll = (uint8_t)(class->lanes > 1 && needed <= STEPS / 2 ? needed : STEPS);
  return true;
}

static void apply(sf_schedule *s) {
  sf_nest nest = sf_role_nest(s);
  if (s->class->mode == BY_WARP) {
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

const sf_scheduler sf_scan_scheduler = {"scan", classify, apply};
