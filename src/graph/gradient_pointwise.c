/* gradient_pointwise.c: the slopes of the pointwise operators. */
#include "graph/gradient.h"

#include <math.h>

/* A value with its graph and so its dtype, which lets the formulas below read as formulas. */
typedef struct {
  sf_graph *graph;
  sf_value value;
} term;

static term number(term like, double value) {
  return (term){like.graph, sf_number_like(like.graph, like.value, value)};
}
static term of(sf_op op, term x) { return (term){x.graph, sf_unary(x.graph, op, x.value)}; }
static term between(sf_op op, term a, term b) {
  return (term){a.graph, sf_binary(a.graph, op, a.value, b.value)};
}
static term choose(term condition, term a, term b) {
  return (term){a.graph, sf_select(a.graph, condition.value, a.value, b.value)};
}
static term sum(term a, term b) { return between(SF_OP_ADD, a, b); }
static term difference(term a, term b) { return between(SF_OP_SUB, a, b); }
static term product(term a, term b) { return between(SF_OP_MUL, a, b); }
static term quotient(term a, term b) { return between(SF_OP_DIV, a, b); }
static term plus(term x, double value) { return sum(x, number(x, value)); }
static term times(term x, double value) { return product(x, number(x, value)); }
static term square(term x) { return product(x, x); }
static term one_minus(term x) { return difference(number(x, 1), x); }
static term is_zero(term x) { return between(SF_OP_EQ, x, number(x, 0)); }
static term zero_where(term condition, term x) { return choose(condition, number(x, 0), x); }

static term sign(term x) {
  term zero = number(x, 0);
  term otherwise = choose(between(SF_OP_LT, x, zero), number(x, -1), zero);
  return choose(between(SF_OP_LT, zero, x), number(x, 1), otherwise);
}

/* Reflects x to 1/2 or more, steps up to where the asymptotic series is exact in float64, and sums
 * that. */
static term digamma(term x) {
  enum { STEPS = 10 };
  static const double bernoulli_over_2k[] = {1.0 / 12,  -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                                             1.0 / 252, -1.0 / 120,     1.0 / 12};
  term reflects = between(SF_OP_LT, x, number(x, 0.5));
  term start = choose(reflects, one_minus(x), x), far = plus(start, STEPS);
  term inverse_square = of(SF_OP_RECIPROCAL, square(far)), series = number(x, 0);
  for (int i = 0; i < SF_COUNT(bernoulli_over_2k); i++)
    series = product(plus(series, bernoulli_over_2k[i]), inverse_square);
  term result = difference(of(SF_OP_LOG, far), sum(series, quotient(number(x, 0.5), far)));
  for (int i = 0; i < STEPS; i++) result = difference(result, of(SF_OP_RECIPROCAL, plus(start, i)));
  term tangent = of(SF_OP_TAN, times(difference(x, of(SF_OP_ROUND, x)), M_PI));
  return choose(reflects, difference(result, quotient(number(x, M_PI), tangent)), result);
}

/* g times the slope of y = op(x). */
static term through_unary(sf_op op, term g, term x, term y) {
  switch (op) {
  case SF_OP_CAST: return g;
  case SF_OP_NEG: return of(SF_OP_NEG, g);
  case SF_OP_ABS: return product(g, sign(x));
  case SF_OP_RECIPROCAL: return of(SF_OP_NEG, product(g, square(y)));
  case SF_OP_SQRT: return quotient(g, times(y, 2));
  case SF_OP_RSQRT: return product(times(g, -0.5), product(square(y), y));
  case SF_OP_EXP: return product(g, y);
  case SF_OP_EXP2: return product(g, times(y, M_LN2));
  case SF_OP_EXPM1: return product(g, plus(y, 1));
  case SF_OP_LOG: return quotient(g, x);
  case SF_OP_LOG2: return quotient(g, times(x, M_LN2));
  case SF_OP_LOG10: return quotient(g, times(x, M_LN10));
  case SF_OP_LOG1P: return quotient(g, plus(x, 1));
  case SF_OP_SIGMOID: return product(g, product(y, one_minus(y)));
  case SF_OP_SIN: return product(g, of(SF_OP_COS, x));
  case SF_OP_COS: return of(SF_OP_NEG, product(g, of(SF_OP_SIN, x)));
  case SF_OP_TAN: return product(g, plus(square(y), 1));
  case SF_OP_ASIN: return product(g, of(SF_OP_RSQRT, one_minus(square(x))));
  case SF_OP_ACOS: return of(SF_OP_NEG, through_unary(SF_OP_ASIN, g, x, y));
  case SF_OP_ATAN: return quotient(g, plus(square(x), 1));
  case SF_OP_SINH: return product(g, of(SF_OP_COSH, x));
  case SF_OP_COSH: return product(g, of(SF_OP_SINH, x));
  case SF_OP_TANH: return product(g, one_minus(square(y)));
  case SF_OP_ASINH: return product(g, of(SF_OP_RSQRT, plus(square(x), 1)));
  case SF_OP_ACOSH: return product(g, of(SF_OP_RSQRT, plus(square(x), -1)));
  case SF_OP_ATANH: return quotient(g, one_minus(square(x)));
  case SF_OP_ERF: return product(g, times(of(SF_OP_EXP, of(SF_OP_NEG, square(x))), M_2_SQRTPI));
  case SF_OP_ERFC: return of(SF_OP_NEG, through_unary(SF_OP_ERF, g, x, y));
  case SF_OP_ERFINV: return product(g, times(of(SF_OP_EXP, square(y)), 1 / M_2_SQRTPI));
  case SF_OP_LGAMMA: return product(g, digamma(x));
  default:
    return (term){g.graph, sf_expand(g.graph, number(g, 0).value, sf_value_rank(g.graph, g.value),
                                     sf_value_sizes(g.graph, g.value))}; /* a step */
  }
}

/* The share of g for an operand of maximum or minimum, given where it loses. */
static term through_extreme(term g, term a, term b, term loses) {
  return zero_where(loses, choose(between(SF_OP_EQ, a, b), times(g, 0.5), g));
}

static term over_squared_length(term x, term a, term b) {
  term squares = sum(square(a), square(b));
  return zero_where(is_zero(squares), quotient(x, squares));
}

/* g times the slope of y = op(a, b) along a. */
static term through_first(sf_op op, term g, term a, term b, term y) {
  switch (op) {
  case SF_OP_MUL: return product(g, b);
  case SF_OP_DIV: return quotient(g, b);
  case SF_OP_FLOOR_DIV: return through_unary(SF_OP_FLOOR, g, a, y);
  case SF_OP_POW:
    return zero_where(is_zero(b), product(g, product(b, between(SF_OP_POW, a, plus(b, -1)))));
  case SF_OP_MAXIMUM: return through_extreme(g, a, b, between(SF_OP_LT, a, b));
  case SF_OP_MINIMUM: return through_extreme(g, a, b, between(SF_OP_LT, b, a));
  case SF_OP_ATAN2: return product(g, over_squared_length(b, a, b));
  case SF_OP_COPYSIGN: return product(g, product(sign(a), sign(y)));
  case SF_OP_LOGADDEXP: return product(g, of(SF_OP_SIGMOID, difference(a, b)));
  case SF_OP_CHEBYSHEV_U:
  case SF_OP_HERMITE_H:
  case SF_OP_HERMITE_HE:
  case SF_OP_LAGUERRE:
  case SF_OP_LEGENDRE: return through_unary(SF_OP_FLOOR, g, a, y);
  default: return g; /* add, sub, mod and rem */
  }
}

/* The same along b. */
static term through_second(sf_op op, term g, term a, term b, term y) {
  term minus_g = of(SF_OP_NEG, g);
  switch (op) {
  case SF_OP_SUB: return minus_g;
  case SF_OP_DIV: return product(minus_g, quotient(y, b));
  case SF_OP_MOD: return product(minus_g, between(SF_OP_FLOOR_DIV, a, b));
  case SF_OP_REM: return product(minus_g, of(SF_OP_TRUNC, quotient(a, b)));
  case SF_OP_POW: {
    term is_flat = between(SF_OP_AND, is_zero(a), between(SF_OP_LE, number(b, 0), b));
    return product(g, zero_where(is_flat, product(y, of(SF_OP_LOG, a))));
  }
  case SF_OP_ATAN2: return product(minus_g, over_squared_length(a, a, b));
  case SF_OP_COPYSIGN: return through_unary(SF_OP_FLOOR, g, b, y);
  default: return through_first(op, g, b, a, y); /* those that commute, and those with no slope */
  }
}

static void differentiate_select(sf_differentiation *state, const sf_node *node,
                                 sf_adjoint adjoint) {
  sf_graph *graph = state->graph;
  for (int choice = 1; choice <= 2; choice++) {
    sf_value taken = node->operands[0];
    if (choice == 2) taken = sf_unary(graph, SF_OP_NOT, taken);
    if (adjoint.mask.id) taken = sf_binary(graph, SF_OP_AND, adjoint.mask, taken);
    sf_add_gradient(state, node->operands[choice], (sf_adjoint){adjoint.value, taken});
  }
}

void sf_differentiate_pointwise(sf_differentiation *state, sf_value y, const sf_node *node,
                                sf_adjoint adjoint) {
  if (node->op == SF_OP_SELECT) {
    differentiate_select(state, node, adjoint);
    return;
  }
  if (node->op == SF_OP_CHECKED) {
    sf_add_gradient(state, node->operands[0], adjoint);
    return;
  }
  sf_graph *graph = state->graph;
  int count = node->operand_count;
  term g = {graph, adjoint.value}, result = {graph, sf_widened(graph, y)};
  term a = {graph, sf_widened(graph, node->operands[0])};
  term b = {graph, sf_widened(graph, node->operands[count - 1])};
  for (int i = 0; i < count; i++) {
    if (!state->varies[node->operands[i].id]) continue;
    term share = count == 1 ? through_unary(node->op, g, a, result)
                            : (i ? through_second : through_first)(node->op, g, a, b, result);
    sf_add_gradient(state, node->operands[i], (sf_adjoint){share.value, adjoint.mask});
  }
}
