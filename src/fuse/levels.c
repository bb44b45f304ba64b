/* Dividing a kernel's axes into levels, as its reductions ask. */
#include "fuse/express.h"

static sf_levels start_again(sf_expression *e, sf_domain domain) {
  if (!sf_has_stopped(e)) {
    e->refined = domain;
    e->starts_again = true;
  }
  return 0;
}

/* Whether each operand of the kernel's reductions is used again for other results. Otherwise they
 * are bound by memory, where the flat schedulers do better, and their results cost little. */
static bool is_product(const sf_kernel *kernel) {
  uint32_t kept = sf_level_axes(kernel, SF_KEPT);
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind == SF_TERM_LOAD && term->axes & kernel->reduced && !(kept & ~term->axes))
      return false;
  }
  return true;
}

/* Nesting pays if it spares storing the results of a product. */
static bool may_nest(const sf_expression *e) {
  const sf_kernel *kernel = &e->group->kernel;
  return kernel->reduces == SF_REDUCED && kernel->reduced && !kernel->is_scan &&
         !e->has_result_to_store && !e->p->schedules_tensors && is_product(kernel);
}

static sf_levels choose_top_level(sf_expression *e, uint32_t reduced, uint32_t kept) {
  sf_kernel *kernel = &e->group->kernel;
  sf_domain swapped = e->domain;
  swapped.swaps_levels = true;
  if (!(kernel->reduces & SF_TOP_LEVELS)) kernel->reduced = e->domain.swaps_levels ? kept : reduced;
  if (reduced == kernel->reduced) return SF_REDUCED;
  if (kept != kernel->reduced || !reduced || kernel->nested) return 0;
  /* Only results along rows can be used again in the kernel, so rows get that level. */
  bool is_along_rows = reduced >> (e->domain.count - 1);
  return is_along_rows && !e->domain.swaps_levels ? start_again(e, swapped) : SF_KEPT;
}

sf_levels sf_choose_level(sf_expression *e, sf_levels span, uint32_t reduced, uint32_t kept) {
  const sf_kernel *kernel = &e->group->kernel;
  if (reduced & kept || (reduced | kept) != sf_level_axes(kernel, span)) return 0;
  if (span & SF_NESTED) return reduced == kernel->nested ? SF_NESTED : 0;
  if (span == SF_TOP_LEVELS) return choose_top_level(e, reduced, kept);
  sf_domain deeper = e->domain;
  deeper.nested = kernel->reduced;
  return span == SF_KEPT && reduced && may_nest(e) ? start_again(e, deeper) : 0;
}
