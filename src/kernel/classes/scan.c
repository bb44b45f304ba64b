/* Running reductions. One thread walks each row; on a GPU, a warp does if the row is contiguous.
 *
 * The class's `unroll` is the elements or vectors that a GPU's thread loads at once. */
#include "kernel/classes/classes.h"

enum { SHORTEST_WARP_ROW = 8, SHORTEST_VECTOR_ROW = 64, STEPS = 4, THREAD_STEPS = 16 };

/* A product of some lanes may overflow where the running one does not, and logaddexp would only be
 * computed more often. */
static bool may_regroup(const sf_kernel *kernel) {
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind == SF_TERM_SCAN && sf_is_float(term->dtype) &&
        (term->op == SF_OP_MUL || term->op == SF_OP_LOGADDEXP))
      return false;
  }
  return true;
}

bool sf_classify_scan(sf_geometry *g, sf_class *class) {
  if (!g->kernel->is_scan) return false;
  bool is_contiguous = class->forms[g->kernel->stores.items[0].form].unit;
  if (!g->machine->is_cuda) {
    if (g->inner_level == SF_KEPT || (is_contiguous && may_regroup(g->kernel)))
      sf_choose_vectors(g, g->count - 1, false, class);
    return true;
  }
  if (!is_contiguous || g->inner_size < SHORTEST_WARP_ROW) {
    class->unroll = (uint8_t)(g->inner_size < THREAD_STEPS ? 1 : THREAD_STEPS);
    return true;
  }
  class->mode = SF_BY_WARP;
  if (g->inner_size >= SHORTEST_VECTOR_ROW) sf_choose_vectors(g, g->first_inner, false, class);
  int64_t needed = sf_ceildiv(sf_vector_count(class, g->inner_size), SF_WARP);
  class->unroll = (uint8_t)(class->lanes > 1 && needed <= STEPS / 2 ? needed : STEPS);
  return true;
}
