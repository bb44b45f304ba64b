/* Indices that are linear in the kernel's axes, and keeping them so through reshapes. */
#include "fuse/express.h"

int sf_intern_affine(sf_expression *e, sf_affine affine) {
  for (int axis = 0; axis < e->domain.count; axis++)
    if (sf_sym_same(affine.steps[axis], e->p->zero)) affine.steps[axis] = (sf_sym){0};
  const int64_t *known = sf_map_get(&e->affine_ids, &affine, sizeof affine);
  if (known) return (int)*known;
  sf_map_put(&e->affine_ids, e->arena, &affine, sizeof affine, e->affines.count);
  return SF_PUSH(e->arena, e->affines, affine);
}

int sf_axis_index(sf_expression *e, int axis) {
  sf_affine index = {.constant = e->p->zero};
  index.steps[axis] = e->p->one;
  return sf_intern_affine(e, index);
}

int sf_shifted(sf_expression *e, int index, sf_sym amount) {
  sf_affine moved = *sf_affine_of(e, index);
  moved.constant = sf_sym_add(e->env, moved.constant, amount);
  return sf_intern_affine(e, moved);
}

int sf_add_scaled(sf_expression *e, int sum, int index, sf_sym factor) {
  bool is_whole = sf_sym_same(factor, e->p->one);
  if (!index || (!sum && is_whole)) return index ? index : sum;
  sf_affine total = *sf_affine_of(e, sum), added = *sf_affine_of(e, index);
  total.constant = sf_sym_add(e->env, total.constant, sf_sym_mul(e->env, added.constant, factor));
  SF_EACH_BIT (axis, sf_axes_of(e, index)) {
    sf_sym step = sf_sym_mul(e->env, added.steps[axis], factor);
    total.steps[axis] = total.steps[axis].id ? sf_sym_add(e->env, total.steps[axis], step) : step;
  }
  if (added.term && !is_whole)
    added.term = sf_apply_terms(e, SF_OP_MUL, added.term, sf_size_term(e, factor));
  if (added.term)
    total.term = total.term ? sf_apply_terms(e, SF_OP_ADD, total.term, added.term) : added.term;
  return sf_intern_affine(e, total);
}

uint32_t sf_axes_of(const sf_expression *e, int index) {
  uint32_t axes = 0;
  for (int axis = 0; axis < e->domain.count; axis++)
    if (sf_affine_of(e, index)->steps[axis].id) axes |= 1U << axis;
  return axes;
}

bool sf_same_position(const sf_expression *e, int rank, const sf_position *a,
                      const sf_position *b) {
  for (int i = 0; i < rank; i++) {
    const sf_affine *x = sf_affine_of(e, a->axes[i]), *y = sf_affine_of(e, b->axes[i]);
    if (x->term != y->term || sf_axes_of(e, a->axes[i]) != sf_axes_of(e, b->axes[i]) ||
        !sf_sym_equal(e->env, x->constant, y->constant))
      return false;
    SF_EACH_BIT (axis, sf_axes_of(e, a->axes[i]))
      if (!sf_sym_equal(e->env, x->steps[axis], y->steps[axis])) return false;
  }
  return true;
}

static bool is_at_most(const sf_expression *e, sf_sym a, sf_sym b) {
  return sf_sym_proves(e->env, sf_sym_le(e->env, a, b));
}

sf_truth sf_is_negative(const sf_expression *e, int index) {
  const sf_affine *affine = sf_affine_of(e, index);
  sf_env *env = e->env;
  if (affine->term) return SF_UNPROVED;
  sf_sym least = affine->constant, most = least;
  SF_EACH_BIT (axis, sf_axes_of(e, index)) {
    sf_sym step = affine->steps[axis];
    bool rises = is_at_most(e, e->p->zero, step);
    if (!rises && !is_at_most(e, step, e->p->zero)) return SF_UNPROVED;
    sf_sym *end = rises ? &most : &least;
    *end = sf_sym_add(env, *end,
                      sf_sym_mul(env, step, sf_sym_sub(env, e->domain.extents[axis], e->p->one)));
  }
  if (is_at_most(e, e->p->zero, least)) return SF_FALSE;
  return sf_sym_proves(env, sf_sym_lt(env, most, e->p->zero)) ? SF_TRUE : SF_UNPROVED;
}

/* Splits an axis whose steps run through several multiples of `size`, at those multiples. */
static bool refine(sf_expression *e, int axis, sf_sym step, sf_sym size) {
  sf_domain *domain = &e->refined;
  sf_sym inner, outer;
  if (sf_has_stopped(e) || e->domain.count == SF_MAX_AXES ||
      !sf_sym_quotient(e->env, size, step, &inner) ||
      !sf_sym_quotient(e->env, e->domain.extents[axis], inner, &outer) || sf_is_unit(e->p, outer) ||
      sf_is_unit(e->p, inner) || !is_at_most(e, e->p->zero, step))
    return false;
  *domain = e->domain;
  domain->nested = (domain->nested & ((2U << axis) - 1)) | domain->nested >> axis << (axis + 1);
  for (int moved = domain->count++; moved > axis; moved--) {
    domain->extents[moved] = domain->extents[moved - 1];
    domain->origins[moved] = domain->origins[moved - 1];
  }
  domain->extents[axis] = outer;
  domain->extents[axis + 1] = inner;
  return e->starts_again = true;
}

/* Writes an index as quotient * size + remainder with no division, if it can. */
static bool divide_linearly(sf_expression *e, int index, sf_sym size, int out_halves[2]) {
  sf_affine whole = *sf_affine_of(e, index), quotient = {.constant = e->p->zero}, rest = whole;
  if (whole.term) return false;
  SF_EACH_BIT (axis, sf_axes_of(e, index))
    if (sf_sym_quotient(e->env, whole.steps[axis], size, &quotient.steps[axis]))
      rest.steps[axis] = (sf_sym){0};
  int64_t literal = 0;
  if (sf_sym_is_int(e->env, whole.constant, &literal) && sf_sym_is_int(e->env, size, &literal))
    quotient.constant = sf_sym_div(e->env, whole.constant, size);
  else
    sf_sym_quotient(e->env, whole.constant, size, &quotient.constant);
  rest.constant = sf_sym_sub(e->env, whole.constant, sf_sym_mul(e->env, quotient.constant, size));
  out_halves[0] = sf_intern_affine(e, quotient);
  out_halves[1] = sf_intern_affine(e, rest);
  if (sf_is_negative(e, out_halves[1]) == SF_FALSE &&
      sf_is_negative(e, sf_shifted(e, out_halves[1], sf_sym_sub(e->env, e->p->zero, size))) ==
          SF_TRUE)
    return true;
  SF_EACH_BIT (axis, sf_axes_of(e, out_halves[1]))
    if (refine(e, axis, rest.steps[axis], size)) return true;
  return false;
}

static void divide(sf_expression *e, int index, sf_sym size, int out_halves[2]) {
  if (sf_sym_is(e->env, size, 0)) { /* no element of such a shape is ever read */
    out_halves[0] = out_halves[1] = 0;
    return;
  }
  if (divide_linearly(e, index, size, out_halves)) return;
  int whole = sf_index_term(e, index);
  int quotient =
      sf_add_term(e, (sf_term){.kind = SF_TERM_QUOTIENT,
                               .dtype = SF_INT64,
                               .operands = {whole},
                               .ref = sf_scalar_number(e, (sf_scalar_source){.size = size})});
  int rest = sf_apply_terms(e, SF_OP_SUB, whole,
                            sf_apply_terms(e, SF_OP_MUL, quotient, sf_size_term(e, size)));
  out_halves[0] = sf_intern_affine(e, (sf_affine){.constant = e->p->zero, .term = quotient});
  out_halves[1] = sf_intern_affine(e, (sf_affine){.constant = e->p->zero, .term = rest});
}

sf_position sf_reshaped(sf_expression *e, const sf_node *from, const sf_position *position,
                        const sf_node *to) {
  sf_axis_match match;
  sf_match_axes(e->p, from, to, &match);
  sf_position moved = {{0}};
  for (int i = 0; i < match.count; i++) {
    const sf_run_of_axes *old = &match.from[i], *new = &match.to[i];
    int halves[2] = {0};
    for (int k = 0; k < old->count; k++)
      halves[0] =
          sf_add_scaled(e, position->axes[old->axes[k]], halves[0], from->sizes[old->axes[k]]);
    for (int k = new->count - 1; k > 0; k--) {
      divide(e, halves[0], to->sizes[new->axes[k]], halves);
      moved.axes[new->axes[k]] = halves[1];
    }
    if (new->count) moved.axes[new->axes[0]] = halves[0];
  }
  return moved;
}
