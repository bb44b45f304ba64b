/* Running reductions. One thread walks each row; on a GPU, a warp or a block does if the row is
 * contiguous.
 *
 * The class's `unroll` is the elements or vectors that a GPU's thread loads at once. */
#include "kernel/classes/classes.h"

enum { SHORTEST_WARP_ROW = 8, SHORTEST_VECTOR_ROW = 64, STEPS = 4, THREAD_STEPS = 16 };
enum {
  MOST_LANES = 8,
  LONGEST_JOINED_ROW = 1024,
  FEW_ROWS = 3,
  MANY_ROWS = 64,
  FEW_WARPS = 4,
  MANY_WARPS = 16
};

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

/* A long row takes a block, so that the last ones do not leave the chip idle. */
static int count_warps(const sf_geometry *g, int64_t steps) {
  if (steps < (int64_t)2 * STEPS * FEW_WARPS) return 1;
  bool has_few_rows = g->outer_size < (int64_t)FEW_ROWS * g->machine->processors;
  return has_few_rows && steps >= (int64_t)STEPS * MANY_WARPS ? MANY_WARPS : FEW_WARPS;
}

static bool is_dense(const sf_geometry *g, const sf_class *class, int form) {
  return class->forms[form].unit && sf_is_linear(&class->forms[form], 0, g->first_inner - 1) &&
         g->dimensions[g->first_inner - 1].strides[form] == g->inner_size;
}

/* Short rows that lie end to end are one run of whole vectors, whatever their length. */
static bool try_joining_rows(const sf_geometry *g, sf_class *class) {
  /* A warp takes several, which a call with few of them cannot afford. */
  bool has_many = g->outer_size >= (int64_t)MANY_ROWS * g->machine->processors;
  int lanes = MOST_LANES;
  if (g->inner_size > (has_many ? LONGEST_JOINED_ROW : STEPS * SF_WARP) ||
      g->count - g->first_inner > 1 || class->is_empty)
    return false;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    if (form->use == SF_FORM_INDEX) continue;
    bool is_whole = class->forms[f].moves >> g->first_inner &&
                    class->forms[f].moves & ((1U << g->first_inner) - 1);
    if ((is_whole || form->use == SF_FORM_STORE) && (form->is_indirect || !is_dense(g, class, f)))
      return false;
    if (form->use == SF_FORM_STORE)
      lanes = (int)sf_min(lanes, g->machine->vector_bytes / sf_dtype_bytes(form->dtype));
  }
  uint64_t dense = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (g->kernel->forms.items[f].use == SF_FORM_INDEX || !is_dense(g, class, f)) continue;
    if (sf_origin_in_elements(g, f) % (uint64_t)lanes) return false;
    dense |= 1ULL << f;
  }
  class->mode = SF_ROWS_BY_WARP;
  class->lanes = (uint8_t)lanes;
  class->divisible = (uint32_t)(g->inner_size % lanes == 0) << g->first_inner;
  class->is_long = !class->divisible;
  class->unroll = STEPS;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    class->forms[f].aligned = dense >> f & 1;
    class->forms[f].chained |= class->forms[f].aligned << (g->first_inner - 1);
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
  if (try_joining_rows(g, class)) return true;
  class->mode = SF_BY_WARP;
  if (g->inner_size >= SHORTEST_VECTOR_ROW) sf_choose_vectors(g, g->first_inner, true, class);
  int64_t needed = sf_ceildiv(sf_vector_count(class, g->inner_size), SF_WARP);
  class->unroll = (uint8_t)(class->lanes > 1 && needed <= STEPS / 2 ? needed : STEPS);
  class->team = (uint8_t)count_warps(g, needed);
  return true;
}
