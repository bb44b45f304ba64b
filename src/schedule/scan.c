/* Running reductions. One thread walks each row; on a GPU, a warp does if the row is contiguous. */
#include "schedule/auto.h"

enum { BY_THREAD, BY_WARP };
enum { SHORTEST_WARP_ROW = 8, WARPS = 4, STEPS = 4 };

static bool classify(sf_geometry *g, sf_class *class) {
  if (!g->kernel->is_scan) return false;
  bool is_contiguous = class->forms[g->kernel->stores.items[0].form].unit;
  if (g->machine->is_cuda && is_contiguous && g->inner_size >= SHORTEST_WARP_ROW)
    class->mode = BY_WARP;
  return true;
}

static void apply(sf_schedule *s) {
  sf_nest nest = sf_role_nest(s);
  if (s->class->mode == BY_WARP) {
    sf_split_off(s, &nest, 1, SF_WARP, SF_THREAD_X);
    sf_split_off(s, &nest, 1, STEPS, SF_UNROLL);
    sf_split_off(s, &nest, 0, WARPS, SF_THREAD_Y);
  } else if (s->machine->is_cuda) {
    sf_split_off(s, &nest, 0, 2 * SF_WARP, SF_THREAD_X);
  }
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  if (s->class->mode == BY_WARP) sf_batch_loads(s, &nest, nest.count - 2, ~0U);
}

const sf_scheduler sf_scan_scheduler = {"scan", classify, apply};
