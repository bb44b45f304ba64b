/* Running reductions: one thread walks each row. */
#include "schedule/auto.h"

static bool classify(sf_geometry *g, sf_class *class) {
  (void)class;
  return g->kernel->is_scan;
}

static void apply(sf_schedule *s) {
  sf_nest nest = sf_role_nest(s);
  if (s->machine->is_cuda) sf_split_off(s, &nest, 0, 2 * SF_WARP, SF_THREAD_X);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
}

const sf_scheduler sf_scan_scheduler = {"scan", classify, apply};
