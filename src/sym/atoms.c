/* The normal forms of everything that is not a sum or a product. Each rule holds for every value in
 * the operands' ranges, a divisor of 0 included. */
#include "sym/node.h"

static sf_range range_of(const sf_env *env, sf_sym a) { return sf_node_of(env, a)->range; }
static sf_form form_of(const sf_env *env, sf_sym a) { return sf_node_of(env, a)->form; }
static sf_sym operand(const sf_env *env, sf_sym a, int position) {
  return sf_node_of(env, a)->parts[position].of;
}
/* The number of terms, not counting a constant. */
static int length(const sf_env *env, sf_sym a) {
  return form_of(env, a) == SF_FORM_SUM ? sf_node_of(env, a)->count : 1;
}
static bool is_nonzero(const sf_env *env, sf_sym a) {
  return range_of(env, a).min > 0 || range_of(env, a).max < 0;
}

static sf_sym atom(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  int64_t left, right, value;
  if (sf_sym_is_int(env, a, &left) && sf_sym_is_int(env, b, &right))
    return sf_form_apply(form, left, right, &value) ? sf_form_int(env, value) : SF_NULL_SYM;
  sf_sym result = sf_form_intern(env, form, 0, 2, (sf_part[]){{1, a}, {1, b}});
  sf_range range = range_of(env, result);
  return sf_range_is_point(range) ? sf_form_int(env, range.min) : result;
}

static sf_sym commuting_atom(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  bool swap = sf_sym_is_int(env, a, NULL) || (!sf_sym_is_int(env, b, NULL) && a.id > b.id);
  return swap ? atom(env, form, b, a) : atom(env, form, a, b);
}

static int64_t modulo(int64_t a, int64_t b) {
  int64_t rest;
  sf_form_apply(SF_FORM_MOD, a, b, &rest);
  return rest;
}

/* Divides the terms by the factor they share with `start`, and gives it. Skips the constant. */
static int64_t cancel(sf_sum *sum, int64_t start) {
  uint64_t common = (uint64_t)start;
  for (int i = 0; i < sum->count; i++) common = sf_gcd(common, sum->terms[i].scale);
  if (!common || common > INT64_MAX) return 1;
  for (int i = 0; i < sum->count; i++) sum->terms[i].scale /= (int64_t)common;
  return (int64_t)common;
}

/* Leaves in `rest` the terms that a positive divisor does not divide, with a constant below it, and
 * gives the quotient of the others. */
static sf_sym take_multiples(sf_env *env, sf_sum *rest, int64_t divisor) {
  sf_sum whole;
  whole.count = 0;
  whole.constant = sf_floor_div(rest->constant, divisor);
  rest->constant = modulo(rest->constant, divisor);
  int kept = 0;
  for (int i = 0; i < rest->count; i++) {
    sf_part term = rest->terms[i];
    if (term.scale % divisor)
      rest->terms[kept++] = term;
    else
      whole.terms[whole.count++] = (sf_part){term.scale / divisor, term.of};
  }
  rest->count = kept;
  return sf_form_sum(env, &whole);
}

static bool has_literal_divisor(const sf_env *env, sf_sym a, sf_form form, int64_t *out_divisor) {
  return form_of(env, a) == form && sf_sym_is_int(env, operand(env, a, 1), out_divisor) &&
         *out_divisor > 0;
}

static sf_sym div_by_positive(sf_env *env, sf_sym a, int64_t divisor) {
  if (!a.id || divisor == 1) return a;
  sf_sum rest;
  sf_sum_read(env, a, &rest);
  sf_sym whole = take_multiples(env, &rest, divisor);
  if (!rest.count) return whole;
  int64_t common = cancel(&rest, divisor), inner, both;
  divisor /= common;
  rest.constant /= common;
  sf_part first = rest.terms[0];
  sf_sym dividend = sf_form_sum(env, &rest), simpler = SF_NULL_SYM;
  if (first.scale < 0) { /* x // d = -((d - 1 - x) // d) */
    sf_sym mirrored = sf_form_sub(env, sf_form_int(env, divisor - 1), dividend);
    simpler = sf_form_scale(env, div_by_positive(env, mirrored, divisor), -1);
  } else if (rest.count == 1 && first.scale == 1 &&
             has_literal_divisor(env, first.of, SF_FORM_DIV, &inner) &&
             !__builtin_mul_overflow(inner, divisor, &both)) {
    /* (x // i + c) // d = (x + c*i) // (i*d) */
    sf_sym shifted = sf_form_offset(env, operand(env, first.of, 0), rest.constant * inner);
    simpler = div_by_positive(env, shifted, both);
  }
  if (!simpler.id) simpler = atom(env, SF_FORM_DIV, dividend, sf_form_int(env, divisor));
  return sf_form_add(env, whole, simpler);
}

/* As sf_form_long_divide, but only where the rest is shorter than the dividend. */
static bool shorten(sf_env *env, sf_sym a, sf_sym b, sf_sym *out_quotient, sf_sym *out_rest) {
  return sf_form_long_divide(env, a, b, out_quotient, out_rest) &&
         length(env, *out_rest) < length(env, a);
}

static sf_sym div_by_expression(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  sf_sym quotient, rest;
  if (is_nonzero(env, b) && shorten(env, a, b, &quotient, &rest))
    return sf_form_add(env, quotient, atom(env, form, rest, b));
  return atom(env, form, a, b);
}

sf_sym sf_form_div(sf_env *env, sf_sym a, sf_sym b) {
  int64_t divisor;
  if (!sf_sym_is_int(env, b, &divisor)) return div_by_expression(env, SF_FORM_DIV, a, b);
  if (!divisor || divisor == INT64_MIN || sf_sym_is_int(env, a, NULL))
    return atom(env, SF_FORM_DIV, a, b);
  return divisor > 0 ? div_by_positive(env, a, divisor)
                     : div_by_positive(env, sf_form_scale(env, a, -1), -divisor);
}

sf_sym sf_form_ceildiv(sf_env *env, sf_sym a, sf_sym b) {
  if (!sf_sym_is_int(env, b, NULL)) return div_by_expression(env, SF_FORM_CEILDIV, a, b);
  if (sf_sym_is_int(env, a, NULL)) return atom(env, SF_FORM_CEILDIV, a, b);
  return sf_form_scale(env, sf_form_div(env, sf_form_scale(env, a, -1), b), -1);
}

bool sf_form_rounds_up(sf_env *env, sf_sym a, sf_sym *out_dividend) {
  int64_t divisor;
  if (form_of(env, a) == SF_FORM_CEILDIV) {
    *out_dividend = operand(env, a, 0);
    return true;
  }
  if (!has_literal_divisor(env, a, SF_FORM_DIV, &divisor)) return false;
  const sf_sym_node *dividend = sf_node_of(env, operand(env, a, 0));
  if (dividend->form != SF_FORM_SUM || dividend->value != divisor - 1) return false;
  *out_dividend = sf_form_offset(env, operand(env, a, 0), 1 - divisor);
  return out_dividend->id != 0;
}

static sf_sym mod_by_positive(sf_env *env, sf_sym a, int64_t divisor) {
  if (!a.id) return a;
  sf_sum rest;
  sf_sum_read(env, a, &rest);
  take_multiples(env, &rest, divisor);
  if (!rest.count) return sf_form_int(env, rest.constant);
  for (int i = 0; i < rest.count; i++) { /* (x % (k*d)) % d = x % d */
    int64_t inner;
    sf_part term = rest.terms[i];
    if (!has_literal_divisor(env, term.of, SF_FORM_MOD, &inner) || inner % divisor) continue;
    sf_sym change = sf_form_sub(env, operand(env, term.of, 0), term.of);
    sf_sym plain = sf_form_add_scaled(env, a, term.scale, change);
    /* A longer sum would be grouped, so that the term would not cancel. */
    if (plain.id && length(env, a) + length(env, operand(env, term.of, 0)) < SF_MAX_TERMS / 2)
      return mod_by_positive(env, plain, divisor);
  }
  /* (g*x + c) % (g*d) = g * ((x + c // g) % d) + c % g */
  int64_t common = cancel(&rest, divisor), left_over = rest.constant % common, turns;
  rest.constant /= common;
  sf_sym dividend = sf_form_sum(env, &rest), by = sf_form_int(env, divisor / common);
  sf_sym result = sf_sym_is_int(env, sf_form_div(env, dividend, by), &turns)
                      ? sf_form_add_scaled(env, dividend, -1, sf_form_scale(env, by, turns))
                      : atom(env, SF_FORM_MOD, dividend, by);
  return sf_form_offset(env, sf_form_scale(env, result, common), left_over);
}

sf_sym sf_form_mod(sf_env *env, sf_sym a, sf_sym b) {
  int64_t divisor;
  if (sf_sym_is_int(env, b, &divisor) && divisor > 0) return mod_by_positive(env, a, divisor);
  sf_sym quotient, rest;
  if (!sf_sym_is_int(env, b, NULL) && shorten(env, a, b, &quotient, &rest)) a = rest;
  if (range_of(env, a).min >= 0 && range_of(env, a).max < range_of(env, b).min) return a;
  return atom(env, SF_FORM_MOD, a, b);
}

/* `sum` >= 0 or `sum` == 0, with every scale made positive by its choice of side. */
static sf_sym compare_with_zero(sf_env *env, sf_form form, sf_sum *sum) {
  sf_sum left;
  left.count = 0;
  left.constant = 0;
  for (int i = 0; i < sum->count; i++) {
    if (sum->terms[i].scale > 0) continue;
    if (sum->terms[i].scale == INT64_MIN) return SF_NULL_SYM;
    left.terms[left.count++] = (sf_part){-sum->terms[i].scale, sum->terms[i].of};
    sum->terms[i].scale = 0;
  }
  if (sum->constant == INT64_MIN) return SF_NULL_SYM;
  bool is_one_sided = !left.count || left.count == sum->count;
  if (form == SF_FORM_LE && !is_one_sided && sum->constant == -1) {
    form = SF_FORM_LT; /* saves an addition that could overflow */
    sum->constant = 0;
  }
  if (is_one_sided ? !left.count : sum->constant < 0) {
    left.constant = -sum->constant;
    sum->constant = 0;
  }
  return atom(env, form, sf_form_sum(env, &left), sf_form_sum(env, sum));
}

static sf_sym normal_comparison(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  sf_sym difference = sf_form_offset(env, sf_form_sub(env, b, a), -(form == SF_FORM_LT));
  if (!difference.id) return difference;
  bool is_order = form == SF_FORM_LT || form == SF_FORM_LE;
  if (is_order) form = SF_FORM_LE;
  sf_sym zero = sf_form_int(env, 0);
  if (sf_sym_is_int(env, difference, NULL)) return atom(env, form, zero, difference);
  sf_sum sum;
  sf_sum_read(env, difference, &sum);
  if (!is_order && sum.terms[0].scale > 0) {
    difference = sf_form_scale(env, difference, -1);
    if (!difference.id) return difference;
    sf_sum_read(env, difference, &sum);
  }
  int64_t common = cancel(&sum, 0);
  if (!is_order && sum.constant % common) return sf_form_int(env, form == SF_FORM_NE);
  sum.constant = sf_floor_div(sum.constant, common);
  return compare_with_zero(env, form, &sum);
}

static sf_sym compare(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  sf_sym normal = normal_comparison(env, form, a, b);
  return normal.id ? normal : atom(env, form, a, b);
}

sf_sym sf_form_eq(sf_env *env, sf_sym a, sf_sym b) { return compare(env, SF_FORM_EQ, a, b); }
sf_sym sf_form_ne(sf_env *env, sf_sym a, sf_sym b) { return compare(env, SF_FORM_NE, a, b); }
sf_sym sf_form_lt(sf_env *env, sf_sym a, sf_sym b) { return compare(env, SF_FORM_LT, a, b); }
sf_sym sf_form_le(sf_env *env, sf_sym a, sf_sym b) { return compare(env, SF_FORM_LE, a, b); }

static bool absorbs(const sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  return sf_sym_same(a, b) || (form_of(env, a) == form && (sf_sym_same(operand(env, a, 0), b) ||
                                                           sf_sym_same(operand(env, a, 1), b)));
}

static sf_sym extreme(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  if (!a.id || !b.id) return SF_NULL_SYM;
  bool is_min = form == SF_FORM_MIN;
  if (absorbs(env, form, a, b) || sf_sym_is(env, sf_form_le(env, a, b), is_min)) return a;
  if (absorbs(env, form, b, a) || sf_sym_is(env, sf_form_le(env, b, a), is_min)) return b;
  if (sf_sym_is(env, sf_form_le(env, a, b), !is_min)) return b;
  if (sf_sym_is(env, sf_form_le(env, b, a), !is_min)) return a;
  return commuting_atom(env, form, a, b);
}

sf_sym sf_form_min(sf_env *env, sf_sym a, sf_sym b) { return extreme(env, SF_FORM_MIN, a, b); }
sf_sym sf_form_max(sf_env *env, sf_sym a, sf_sym b) { return extreme(env, SF_FORM_MAX, a, b); }

sf_sym sf_form_condition(sf_env *env, sf_sym a) {
  return sf_sym_is_condition(env, a) ? a : sf_form_ne(env, a, sf_form_int(env, 0));
}

static sf_sym connect(sf_env *env, sf_form form, sf_sym a, sf_sym b) {
  a = sf_form_condition(env, a);
  b = sf_form_condition(env, b);
  if (!a.id || !b.id) return SF_NULL_SYM;
  if (absorbs(env, form, a, b) || sf_sym_is(env, b, form == SF_FORM_AND)) return a;
  if (absorbs(env, form, b, a) || sf_sym_is(env, a, form == SF_FORM_AND)) return b;
  return commuting_atom(env, form, a, b);
}

sf_sym sf_form_and(sf_env *env, sf_sym a, sf_sym b) { return connect(env, SF_FORM_AND, a, b); }
sf_sym sf_form_or(sf_env *env, sf_sym a, sf_sym b) { return connect(env, SF_FORM_OR, a, b); }

sf_sym sf_form_not(sf_env *env, sf_sym a) {
  if (!sf_sym_is_condition(env, a)) return sf_form_eq(env, a, sf_form_int(env, 0));
  sf_sym_node *node = sf_node_of(env, a);
  if (node->negation.id) return node->negation;
  sf_sym left = operand(env, a, 0), right = operand(env, a, 1);
  if (node->form == SF_FORM_AND || node->form == SF_FORM_OR)
    node->negation = connect(env, node->form == SF_FORM_AND ? SF_FORM_OR : SF_FORM_AND,
                             sf_form_not(env, left), sf_form_not(env, right));
  else if (node->form == SF_FORM_EQ || node->form == SF_FORM_NE)
    node->negation = compare(env, node->form == SF_FORM_EQ ? SF_FORM_NE : SF_FORM_EQ, left, right);
  else
    node->negation = compare(env, node->form == SF_FORM_LT ? SF_FORM_LE : SF_FORM_LT, right, left);
  return node->negation;
}

static sf_sym shared_terms(sf_env *env, sf_sym a, sf_sym b) {
  sf_sum shared, other;
  sf_sum_read(env, a, &shared);
  sf_sum_read(env, b, &other);
  shared.constant = 0;
  for (int i = 0, j = 0; i < shared.count; i++) {
    sf_part *term = &shared.terms[i];
    while (j < other.count && other.terms[j].of.id < term->of.id) j++;
    if (j == other.count || !sf_sym_same(other.terms[j].of, term->of) ||
        other.terms[j].scale != term->scale)
      term->scale = 0;
  }
  return sf_form_sum(env, &shared);
}

sf_sym sf_form_select(sf_env *env, sf_sym condition, sf_sym if_true, sf_sym if_false) {
  condition = sf_form_condition(env, condition);
  if (!condition.id || !if_true.id || !if_false.id) return SF_NULL_SYM;
  sf_range known = range_of(env, condition);
  if (known.min == 1 || sf_sym_same(if_true, if_false)) return if_true;
  if (known.max == 0) return if_false;
  /* Programs compute both arms. With shared terms outside, wrapping an index as
   * i + select(i < 0, n, 0) cannot overflow in the arm that is not taken. */
  sf_sym shared = shared_terms(env, if_true, if_false);
  sf_part parts[] = {{1, condition},
                     {1, sf_form_sub(env, if_true, shared)},
                     {1, sf_form_sub(env, if_false, shared)}};
  return sf_form_add(env, shared, sf_form_intern(env, SF_FORM_SELECT, 0, 3, parts));
}
