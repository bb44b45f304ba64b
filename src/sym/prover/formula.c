#include "sym/prover/formula.h"

typedef struct {
  sf_env *env;
  sf_work *work;
  sf_problem *problem;
  sf_map seen; /* from a node to its place in `polys` */
  SF_LIST(sf_poly) polys;
  sf_sym atoms[SF_MAX_UNKNOWNS];
} translation;

typedef const sf_formula *formula;

static formula make(translation *t, sf_formula value) {
  t->work->left -= 8;
  return SF_COPY(t->work->arena, &value, 1);
}
static formula both(translation *t, formula a, formula b) {
  return make(t, (sf_formula){.kind = SF_BOTH, .left = a, .right = b});
}
static formula either(translation *t, formula a, formula b) {
  return make(t, (sf_formula){.kind = SF_EITHER, .left = a, .right = b});
}
static formula equal(translation *t, sf_poly a, sf_poly b) {
  return make(t, (sf_formula){.kind = SF_IS_ZERO, .poly = sf_poly_add(t->work, a, -1, b)});
}
static formula at_most(translation *t, sf_poly a, sf_poly b) {
  return make(t, (sf_formula){.kind = SF_AT_LEAST_ZERO, .poly = sf_poly_add(t->work, b, -1, a)});
}
static formula below(translation *t, sf_poly a, sf_poly b) {
  return at_most(t, sf_poly_offset(a, 1), b);
}
static void state(translation *t, formula f) { SF_PUSH(t->work->arena, t->problem->formulas, f); }

static sf_poly to_poly(translation *t, sf_sym a);

static sf_poly expand(translation *t, sf_sym a) {
  sf_work *work = t->work;
  const sf_sym_node *node = sf_node_of(t->env, a);
  sf_poly result = {0};
  switch (node->form) {
  case SF_FORM_NULL: return SF_LOST_POLY;
  case SF_FORM_SUM:
    result = sf_poly_offset(result, node->value);
    for (int i = 0; i < node->count; i++)
      result = sf_poly_add(work, result, node->parts[i].scale, to_poly(t, node->parts[i].of));
    return result;
  case SF_FORM_GROUP:
  case SF_FORM_PRODUCT:
    result = to_poly(t, node->parts[0].of);
    for (int i = 1; i < node->count; i++)
      result = sf_poly_mul(work, result, to_poly(t, node->parts[i].of));
    return result;
  case SF_FORM_MOD: {
    sf_sym dividend = node->parts[0].of, divisor = node->parts[1].of;
    result = to_poly(t, sf_form_div(t->env, dividend, divisor));
    result = sf_poly_mul(work, result, to_poly(t, divisor));
    return sf_poly_add(work, to_poly(t, dividend), -1, result);
  }
  default: {
    if (t->problem->unknown_count == SF_MAX_UNKNOWNS - 1) return SF_LOST_POLY;
    int unknown = ++t->problem->unknown_count;
    t->problem->bounds[unknown] = node->range;
    t->atoms[unknown] = a;
    return sf_poly_term(work, 1, unknown);
  }
  }
}

static sf_poly to_poly(translation *t, sf_sym a) {
  const int64_t *known = sf_map_get(&t->seen, &a, sizeof a);
  if (known) return t->polys.items[*known];
  if (t->work->left < 0) return SF_LOST_POLY;
  sf_poly result = expand(t, a);
  sf_map_put(&t->seen, t->work->arena, &a, sizeof a, SF_PUSH(t->work->arena, t->polys, result));
  return result;
}

static formula to_formula(translation *t, sf_sym condition) {
  const sf_sym_node *node = sf_node_of(t->env, condition);
  if (t->work->left < 0 || !condition.id) return at_most(t, SF_LOST_POLY, SF_LOST_POLY);
  if (!sf_sym_is_condition(t->env, condition))
    return below(t, (sf_poly){0}, to_poly(t, condition)); /* the literal 0 or 1 */
  if (node->form == SF_FORM_AND || node->form == SF_FORM_OR) {
    formula left = to_formula(t, node->parts[0].of), right = to_formula(t, node->parts[1].of);
    return node->form == SF_FORM_AND ? both(t, left, right) : either(t, left, right);
  }
  sf_poly a = to_poly(t, node->parts[0].of), b = to_poly(t, node->parts[1].of);
  switch (node->form) {
  case SF_FORM_EQ: return equal(t, a, b);
  case SF_FORM_NE: return either(t, below(t, a, b), below(t, b, a));
  case SF_FORM_LT: return below(t, a, b);
  default: return at_most(t, a, b);
  }
}

/* The remainder lies between 0 and the divisor; rounding up mirrors it. */
static formula define_quotient(translation *t, const sf_sym_node *node, sf_poly quotient) {
  sf_poly zero = {0}, dividend = to_poly(t, node->parts[0].of);
  sf_poly divisor = to_poly(t, node->parts[1].of);
  sf_poly rest = sf_poly_add(t->work, dividend, -1, sf_poly_mul(t->work, quotient, divisor));
  if (node->form == SF_FORM_CEILDIV) rest = sf_poly_negate(t->work, rest);
  sf_range signs = sf_node_of(t->env, node->parts[1].of)->range;
  formula cases = both(t, at_most(t, zero, rest), below(t, rest, divisor));
  if (signs.min > 0) return cases;
  cases = both(t, below(t, zero, divisor), cases);
  formula others = both(t, equal(t, divisor, zero), equal(t, quotient, zero));
  if (signs.min < 0) {
    formula negative = both(t, at_most(t, rest, zero), below(t, divisor, rest));
    others = either(t, others, both(t, below(t, divisor, zero), negative));
  }
  return either(t, cases, others);
}

static formula define_extreme(translation *t, const sf_sym_node *node, sf_poly extreme) {
  sf_poly a = to_poly(t, node->parts[0].of), b = to_poly(t, node->parts[1].of);
  formula bounded = node->form == SF_FORM_MIN
                        ? both(t, at_most(t, extreme, a), at_most(t, extreme, b))
                        : both(t, at_most(t, a, extreme), at_most(t, b, extreme));
  return both(t, bounded, either(t, equal(t, extreme, a), equal(t, extreme, b)));
}

static formula define_choice(translation *t, sf_poly choice, sf_sym condition, sf_poly if_true,
                             sf_poly if_false) {
  formula taken = both(t, to_formula(t, condition), equal(t, choice, if_true));
  formula opposite = to_formula(t, sf_form_not(t->env, condition));
  return either(t, taken, both(t, opposite, equal(t, choice, if_false)));
}

static void define(translation *t, sf_sym atom) {
  const sf_sym_node *node = sf_node_of(t->env, atom);
  sf_poly self = to_poly(t, atom);
  switch (node->form) {
  case SF_FORM_SYMBOL: break;
  case SF_FORM_DIV:
  case SF_FORM_CEILDIV: state(t, define_quotient(t, node, self)); break;
  case SF_FORM_MIN:
  case SF_FORM_MAX: state(t, define_extreme(t, node, self)); break;
  case SF_FORM_SELECT: {
    sf_poly if_true = to_poly(t, node->parts[1].of), if_false = to_poly(t, node->parts[2].of);
    state(t, define_choice(t, self, node->parts[0].of, if_true, if_false));
    break;
  }
  default: state(t, define_choice(t, self, atom, (sf_poly){.constant = 1}, (sf_poly){0})); break;
  }
}

void sf_problem_state(sf_env *env, sf_work *work, int count, const sf_sym *conditions,
                      sf_problem *out_problem) {
  *out_problem = (sf_problem){0};
  translation t = {.env = env, .work = work, .problem = out_problem};
  for (int i = 0, defined = 0; i < count; i++) {
    state(&t, to_formula(&t, conditions[i]));
    while (defined < out_problem->unknown_count) define(&t, t.atoms[++defined]);
  }
}
