/* The public constructors: normal forms, with what the facts decide folded, and errors recorded. */
#include "sym/node.h"

typedef sf_sym (*builder)(sf_env *env, sf_sym a, sf_sym b);

static bool accepts(sf_env *env, sf_sym a) {
  if (sf_sym_exists(env, a)) return true;
  sf_env_fail(env, SF_ERR_INVALID, "an operand is %s: pass expressions of this environment",
              a.id ? "a foreign handle" : "the null handle");
  return false;
}

static sf_sym within_limits(sf_env *env, sf_sym result) {
  if (result.id) return result;
  return sf_env_fail(env, SF_ERR_LIMIT,
                     "a size expression overflows 64 bits, has more than %d factors in a term, or "
                     "nests deeper than %d: use smaller numbers or a simpler expression",
                     SF_MAX_DEGREE, SF_MAX_DEPTH);
}

static sf_sym build(sf_env *env, builder form, sf_sym a, sf_sym b) {
  if (!accepts(env, a) || !accepts(env, b)) return SF_NULL_SYM;
  sf_sym result;
  SF_RESCUED(result, within_limits(env, form(env, a, b)), sf_env_exhausted(env));
  return result;
}

static sf_sym divide(sf_env *env, builder form, sf_sym a, sf_sym b) {
  if (!sf_sym_is(env, b, 0)) return build(env, form, a, b);
  return sf_env_fail(env, SF_ERR_INVALID, "a size expression divides by zero");
}

static sf_sym cancel(sf_env *env, sf_sym a, sf_sym b) {
  sf_sym quotient = sf_form_divide_exactly(env, a, b);
  return quotient.id ? quotient : sf_form_div(env, a, b);
}

static sf_sym lesser(sf_env *env, sf_sym a, sf_sym b) {
  if (sf_sym_proves(env, sf_form_le(env, a, b))) return a;
  return sf_sym_proves(env, sf_form_le(env, b, a)) ? b : sf_form_min(env, a, b);
}

static sf_sym greater(sf_env *env, sf_sym a, sf_sym b) {
  if (sf_sym_proves(env, sf_form_le(env, b, a))) return a;
  return sf_sym_proves(env, sf_form_le(env, a, b)) ? b : sf_form_max(env, a, b);
}

static sf_sym choose(sf_env *env, sf_sym condition, sf_sym if_true, sf_sym if_false) {
  sf_truth truth = sf_sym_decide(env, condition);
  if (truth != SF_UNPROVED) return truth == SF_TRUE ? if_true : if_false;
  return within_limits(env, sf_form_select(env, condition, if_true, if_false));
}

sf_sym sf_sym_int(sf_env *env, int64_t value) {
  sf_sym result;
  SF_RESCUED(result, sf_form_int(env, value), sf_env_exhausted(env));
  return result;
}

sf_sym sf_sym_add(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_add, a, b); }
sf_sym sf_sym_sub(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_sub, a, b); }
sf_sym sf_sym_mul(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_mul, a, b); }
sf_sym sf_sym_div(sf_env *env, sf_sym a, sf_sym b) { return divide(env, sf_form_div, a, b); }
sf_sym sf_sym_mod(sf_env *env, sf_sym a, sf_sym b) { return divide(env, sf_form_mod, a, b); }
sf_sym sf_sym_ceildiv(sf_env *env, sf_sym a, sf_sym b) {
  return divide(env, sf_form_ceildiv, a, b);
}
sf_sym sf_sym_cancel(sf_env *env, sf_sym a, sf_sym b) { return divide(env, cancel, a, b); }
sf_sym sf_sym_min(sf_env *env, sf_sym a, sf_sym b) { return build(env, lesser, a, b); }
sf_sym sf_sym_max(sf_env *env, sf_sym a, sf_sym b) { return build(env, greater, a, b); }
sf_sym sf_sym_eq(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_eq, a, b); }
sf_sym sf_sym_ne(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_ne, a, b); }
sf_sym sf_sym_lt(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_lt, a, b); }
sf_sym sf_sym_le(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_le, a, b); }
sf_sym sf_sym_and(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_and, a, b); }
sf_sym sf_sym_or(sf_env *env, sf_sym a, sf_sym b) { return build(env, sf_form_or, a, b); }

sf_sym sf_sym_not(sf_env *env, sf_sym a) {
  if (!accepts(env, a)) return SF_NULL_SYM;
  sf_sym result;
  SF_RESCUED(result, within_limits(env, sf_form_not(env, a)), sf_env_exhausted(env));
  return result;
}

sf_sym sf_sym_select(sf_env *env, sf_sym condition, sf_sym if_true, sf_sym if_false) {
  if (!accepts(env, condition) || !accepts(env, if_true) || !accepts(env, if_false))
    return SF_NULL_SYM;
  sf_sym result;
  SF_RESCUED(result, choose(env, condition, if_true, if_false), sf_env_exhausted(env));
  return result;
}

sf_sym sf_sym_product(sf_env *env, int count, const sf_sym *factors) {
  sf_sym product = count ? factors[0] : sf_form_int(env, 1);
  for (int i = 1; i < count; i++) product = sf_form_mul(env, product, factors[i]);
  return within_limits(env, product);
}
