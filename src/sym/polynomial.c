/* Sums and products in normal form. */
#include "sym/node.h"

void sf_sum_read(const sf_env *env, sf_sym a, sf_sum *out_sum) {
  const sf_sym_node *node = sf_node_of(env, a);
  if (node->form == SF_FORM_SUM) {
    out_sum->count = node->count;
    out_sum->constant = node->value;
    memcpy(out_sum->terms, node->parts, sizeof *node->parts * (size_t)node->count);
  } else {
    out_sum->count = 1;
    out_sum->constant = 0;
    out_sum->terms[0] = (sf_part){1, a};
  }
}

sf_sym sf_form_sum(sf_env *env, sf_sum *sum) {
  int count = 0;
  for (int i = 0; i < sum->count; i++)
    if (sum->terms[i].scale) sum->terms[count++] = sum->terms[i];
  sum->count = count;
  if (count == 1 && !sum->constant && sum->terms[0].scale == 1) return sum->terms[0].of;
  return sf_form_intern(env, SF_FORM_SUM, sum->constant, count, sum->terms);
}

sf_sym sf_form_int(sf_env *env, int64_t value) {
  return sf_form_intern(env, SF_FORM_SUM, value, 0, NULL);
}

/* Adds scale * times * monomial, where the null handle is the monomial 1. The sum must have room.
 * False on overflow. */
static bool accumulate(sf_sum *sum, int64_t scale, int64_t times, sf_sym monomial) {
  if (__builtin_mul_overflow(scale, times, &scale)) return false;
  if (!monomial.id) return !__builtin_add_overflow(sum->constant, scale, &sum->constant);
  int at = sum->count;
  while (at > 0 && sum->terms[at - 1].of.id > monomial.id) at--;
  if (at > 0 && sf_sym_same(sum->terms[at - 1].of, monomial))
    return !__builtin_add_overflow(sum->terms[at - 1].scale, scale, &sum->terms[at - 1].scale);
  memmove(&sum->terms[at + 1], &sum->terms[at], sizeof *sum->terms * (size_t)(sum->count++ - at));
  sum->terms[at] = (sf_part){scale, monomial};
  return true;
}

/* Terms are numbered with the constant, if it is not 0, last. */
static int term_count(const sf_env *env, sf_sym a) {
  const sf_sym_node *node = sf_node_of(env, a);
  return node->form == SF_FORM_SUM ? node->count + (node->value != 0) : 1;
}

static sf_part term(const sf_env *env, sf_sym a, int position) {
  const sf_sym_node *node = sf_node_of(env, a);
  if (node->form != SF_FORM_SUM) return (sf_part){1, a};
  return position < node->count ? node->parts[position] : (sf_part){node->value, SF_NULL_SYM};
}

static int degree(const sf_env *env, sf_sym monomial) {
  const sf_sym_node *node = sf_node_of(env, monomial);
  return node->form == SF_FORM_PRODUCT ? node->count : monomial.id != 0;
}

static sf_sym factor(const sf_env *env, sf_sym monomial, int position) {
  const sf_sym_node *node = sf_node_of(env, monomial);
  return node->form == SF_FORM_PRODUCT ? node->parts[position].of : monomial;
}

/* Turns the longer of two polynomials into one atom. */
static void group_longer(sf_env *env, sf_sym *a, sf_sym *b) {
  sf_sym *longer = term_count(env, *a) < term_count(env, *b) ? b : a;
  *longer = sf_form_intern(env, SF_FORM_GROUP, 0, 1, &(sf_part){1, *longer});
}

sf_sym sf_form_add_scaled(sf_env *env, sf_sym a, int64_t scale, sf_sym b) {
  while (term_count(env, a) + term_count(env, b) > SF_MAX_TERMS) group_longer(env, &a, &b);
  if (!a.id || !b.id) return SF_NULL_SYM;
  sf_sum sum;
  sf_sum_read(env, a, &sum);
  for (int i = 0, count = term_count(env, b); i < count; i++) {
    sf_part added = term(env, b, i);
    if (!accumulate(&sum, added.scale, scale, added.of)) return SF_NULL_SYM;
  }
  return sf_form_sum(env, &sum);
}

sf_sym sf_form_add(sf_env *env, sf_sym a, sf_sym b) { return sf_form_add_scaled(env, a, 1, b); }
sf_sym sf_form_sub(sf_env *env, sf_sym a, sf_sym b) { return sf_form_add_scaled(env, a, -1, b); }

sf_sym sf_form_offset(sf_env *env, sf_sym a, int64_t offset) {
  return offset ? sf_form_add(env, a, sf_form_int(env, offset)) : a;
}

sf_sym sf_form_scale(sf_env *env, sf_sym a, int64_t scale) {
  return scale == 1 ? a : sf_form_add_scaled(env, sf_form_int(env, 0), scale, a);
}

static bool monomial_of(sf_env *env, int count, const sf_part *factors, sf_sym *out) {
  *out = count > 1 ? sf_form_intern(env, SF_FORM_PRODUCT, 0, count, factors)
         : count   ? factors[0].of
                   : SF_NULL_SYM;
  return out->id || !count;
}

static bool multiply_monomials(sf_env *env, sf_sym a, sf_sym b, sf_sym *out) {
  *out = a.id ? a : b;
  if (!a.id || !b.id) return true;
  int a_count = degree(env, a), b_count = degree(env, b);
  if (a_count + b_count > SF_MAX_DEGREE) return false;
  sf_part factors[SF_MAX_DEGREE] = {0};
  for (int i = 0, j = 0; i < a_count || j < b_count;) {
    bool from_a = j == b_count || (i < a_count && factor(env, a, i).id < factor(env, b, j).id);
    factors[i + j] = (sf_part){1, from_a ? factor(env, a, i) : factor(env, b, j)};
    i += from_a;
    j += !from_a;
  }
  return monomial_of(env, a_count + b_count, factors, out);
}

static bool divide_monomials(sf_env *env, sf_sym a, sf_sym b, sf_sym *out) {
  sf_part factors[SF_MAX_DEGREE];
  int count = 0, matched = 0, b_count = degree(env, b);
  for (int i = 0; i < degree(env, a); i++) {
    if (matched < b_count && sf_sym_same(factor(env, a, i), factor(env, b, matched)))
      matched++;
    else
      factors[count++] = (sf_part){1, factor(env, a, i)};
  }
  return matched == b_count && monomial_of(env, count, factors, out);
}

sf_sym sf_form_mul(sf_env *env, sf_sym a, sf_sym b) {
  while (term_count(env, a) * term_count(env, b) > SF_MAX_TERMS) group_longer(env, &a, &b);
  if (!a.id || !b.id) return SF_NULL_SYM;
  sf_sum sum;
  sum.count = 0;
  sum.constant = 0;
  for (int i = 0; i < term_count(env, a); i++) {
    for (int j = 0; j < term_count(env, b); j++) {
      sf_part left = term(env, a, i), right = term(env, b, j);
      sf_sym monomial;
      if (!multiply_monomials(env, left.of, right.of, &monomial) ||
          !accumulate(&sum, left.scale, right.scale, monomial))
        return SF_NULL_SYM;
    }
  }
  return sf_form_sum(env, &sum);
}

static sf_sym from_term(sf_env *env, int64_t scale, sf_sym monomial) {
  return monomial.id ? sf_form_scale(env, monomial, scale) : sf_form_int(env, scale);
}

/* By degree and then by atoms: an order that multiplication keeps. */
static bool outranks(const sf_env *env, sf_sym a, sf_sym b) {
  if (degree(env, a) != degree(env, b)) return degree(env, a) > degree(env, b);
  for (int i = degree(env, a) - 1; i >= 0; i--)
    if (!sf_sym_same(factor(env, a, i), factor(env, b, i)))
      return factor(env, a, i).id > factor(env, b, i).id;
  return false;
}

/* The highest term of `a` that `by` divides, over `by`. Null if there is none. */
static sf_sym next_quotient_term(sf_env *env, sf_sym a, sf_part by) {
  sf_part best = {0};
  for (int i = 0; i < term_count(env, a); i++) {
    sf_part candidate = term(env, a, i);
    if (candidate.scale == INT64_MIN || candidate.scale % by.scale ||
        !divide_monomials(env, candidate.of, by.of, &candidate.of))
      continue;
    if (!best.scale || outranks(env, candidate.of, best.of)) best = candidate;
  }
  return best.scale ? from_term(env, best.scale / by.scale, best.of) : SF_NULL_SYM;
}

bool sf_form_long_divide(sf_env *env, sf_sym a, sf_sym b, sf_sym *out_quotient, sf_sym *out_rest) {
  if (!a.id || !b.id) return false;
  sf_part leading = term(env, b, 0);
  if (!leading.scale) return false;
  for (int i = 1; i < term_count(env, b); i++)
    if (outranks(env, term(env, b, i).of, leading.of)) leading = term(env, b, i);
  sf_sym quotient = sf_form_int(env, 0);
  for (int step = 0; step < SF_MAX_TERMS && a.id; step++) {
    sf_sym next = next_quotient_term(env, a, leading);
    if (!next.id) break;
    quotient = sf_form_add(env, quotient, next);
    a = sf_form_sub(env, a, sf_form_mul(env, next, b));
  }
  *out_quotient = quotient;
  *out_rest = a;
  return quotient.id && a.id;
}

sf_sym sf_form_replace(sf_env *env, sf_sym a, sf_sym atom, sf_sym replacement) {
  sf_sym result = a;
  for (int i = 0; a.id && i < term_count(env, a); i++) {
    sf_part old = term(env, a, i);
    sf_sym others = old.of, power = sf_form_int(env, old.scale), fewer;
    for (; divide_monomials(env, others, atom, &fewer); others = fewer)
      power = sf_form_mul(env, power, replacement);
    if (sf_sym_same(others, old.of)) continue;
    result = sf_form_sub(env, result, from_term(env, old.scale, old.of));
    result = sf_form_add(env, result, sf_form_mul(env, power, from_term(env, 1, others)));
  }
  return result;
}

sf_sym sf_form_divide_exactly(sf_env *env, sf_sym a, sf_sym b) {
  sf_sym quotient, rest;
  bool is_exact = sf_form_long_divide(env, a, b, &quotient, &rest) && sf_sym_is(env, rest, 0);
  return is_exact ? quotient : SF_NULL_SYM;
}
