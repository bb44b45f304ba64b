/* Calls of a kernel that is scheduled by hand. Under tensors' loops, the dimensions are the
 * kernel's axes, kept ones first, and whatever the class says of them only makes the code faster.
 */
#include "kernel/classes/assumptions.h"
#include "kernel/classes/classes.h"

static bool is_dense_along(const sf_geometry *g, const sf_vector_use *use, int form) {
  return g->dimensions[use->dimension].strides[form] == 1;
}

/* Whether the form steps through all of the vector's run without a gap. */
static bool spans_run(const sf_geometry *g, const sf_vector_use *use, int form) {
  int first = __builtin_ctz(use->run);
  if (use->run != (2U << use->dimension) - (1U << first)) return false;
  for (int d = first; d < use->dimension; d++)
    if (!sf_is_chained(&g->dimensions[d], &g->dimensions[d + 1], form)) return false;
  /* The class knows of no joint between the two levels. */
  return first >= g->first_inner || use->dimension < g->first_inner;
}

/* By how many elements some vector of a form misses its boundary. */
static int misalignment(const sf_geometry *g, const sf_vector_use *use, int form) {
  uint32_t inside = spans_run(g, use, form) ? use->run : 1U << use->dimension;
  uint64_t mask = (uint64_t)use->width - 1, missed = sf_origin_in_elements(g, form) & mask;
  for (int d = 0; d < g->count && !missed; d++)
    if (!(inside >> d & 1) && g->dimensions[d].extent > 1)
      missed = (uint64_t)g->dimensions[d].strides[form] & mask;
  return (int)missed;
}

static bool is_aligned(const sf_geometry *g, const sf_class *class, int form) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  bool is_used = false;
  for (int i = 0; i < assumed->vectors.count; i++) {
    const sf_vector_use *use = &assumed->vectors.items[i];
    if (use->width != class->lanes || !is_dense_along(g, use, form)) continue;
    /* Of one odd row, the class could only say that the flat index is aligned. */
    bool is_unsaid = sf_is_flat(class, form) && use->run != (1U << g->count) - 1;
    if (!use->is_regular || is_unsaid || misalignment(g, use, form)) return false;
    is_used = true;
  }
  return is_used && !g->kernel->forms.items[form].is_indirect;
}

static void list_axes(sf_geometry *g, const sf_class *class) {
  g->count = 0;
  for (sf_levels level = SF_KEPT; level <= SF_REDUCED; level++)
    SF_EACH_BIT (axis, sf_level_axes(g->kernel, level))
      g->dimensions[g->count++] = (sf_dimension){g->extents[axis], g->strides[axis], 1U << axis};
  g->first_inner = class->first_inner;
  g->inner_level = class->inner_level;
}

static bool counts_far(const sf_geometry *g) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  int64_t slots[SF_MAX_REQUIREMENT_SLOTS];
  sf_bind_dimensions(g, slots);
  return !sf_sym_code_run(assumed->code, slots, 0, assumed->head.points + 1) ||
         slots[assumed->head.points] > SF_NARROW_LIMIT;
}

static bool take_stated_class(sf_geometry *g, sf_class *class) {
  bool fits = sf_fit_stated_class(g, NULL) == SF_OK;
  if (fits)
    memcpy(class, &g->kernel->assumptions->head.class, sf_class_bytes(g->kernel));
  else
    sf_collapse(g, class);
  return fits;
}

/* With no element to visit, a schedule makes no difference. */
bool sf_classify_user(sf_geometry *g, sf_class *class) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  if (!assumed || class->is_empty) return false;
  const sf_class *least = &assumed->head.class;
  if (assumed->head.is_stated) return take_stated_class(g, class);
  bool is_wide = class->is_wide;
  memcpy(class, least, offsetof(sf_class, forms));
  list_axes(g, class);
  class->is_wide = is_wide || counts_far(g);
  sf_classify_strides(g, class);
  for (int i = 0; i < assumed->vectors.count; i++) {
    int d = assumed->vectors.items[i].dimension;
    class->divisible |= (uint32_t)(g->dimensions[d].extent % class->lanes == 0) << d;
  }
  for (int f = 0; f < g->kernel->forms.count; f++) {
    class->forms[f].moves = least->forms[f].moves;
    for (int d = 0; d < g->count; d++)
      class->forms[f].unit |= (uint32_t)(g->dimensions[d].strides[f] == 1) << d;
    class->forms[f].aligned = g->machine->is_cuda && is_aligned(g, class, f);
  }
  return true;
}

/* Lanes that are not neighbours in memory are moved one by one, and need no alignment. */
sf_status sf_check_vector(const sf_geometry *g, const sf_vector_use *use, sf_error *err) {
  bool is_within_rows =
      use->run == 1U << use->dimension || g->dimensions[use->dimension].extent % use->width == 0;
  SF_EACH_BIT (form, use->forms) {
    if (!use->is_regular || !is_dense_along(g, use, form) ||
        g->kernel->forms.items[form].is_indirect || !(is_within_rows || spans_run(g, use, form)))
      continue;
    int missed = misalignment(g, use, form);
    if (missed)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "%s is a vector of %d elements, but the memory that it %s is misaligned by "
                     "%d. Align the tensor and its rows, or use a narrower vector.",
                     use->name, use->width,
                     g->kernel->forms.items[form].use == SF_FORM_LOAD ? "reads" : "writes", missed);
  }
  return SF_OK;
}
