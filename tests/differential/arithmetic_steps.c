/* arithmetic_steps.c: pointwise operators, reductions, and the chains of them that models have. */
#include "generator.h"

#include <math.h>

/* Any pointwise operator of this arity and dtype; half of the time, one of the common ones. */
static sf_op any_op(generator *g, int operands, sf_dtype dtype) {
  for (;;) {
    sf_op op = percent(g->d, 30) ? ONE_OF(g->d, SF_OP_ADD, SF_OP_ADD, SF_OP_SUB, SF_OP_MUL,
                                          SF_OP_MAXIMUM, SF_OP_NEG, SF_OP_ABS, SF_OP_EXP)
                                 : between(g->d, SF_OP_NEG, SF_OP_SELECT);
    const sf_op_info *info = sf_op_describe(op);
    if (info->operands == operands && info->kinds & sf_dtype_kind(dtype) &&
        (op != SF_OP_RANDOM_BITS || dtype == SF_INT64))
      return op;
  }
}

static sf_value with_number(generator *g, sf_op op, sf_value x, double value) {
  return x.id ? sf_binary(g->graph, op, x, sf_real(g->graph, dtype_of(g, x), value)) : x;
}

/* Most operands are brought into the domain, or most results would be NaN. */
sf_value unary_step(generator *g, sf_value x) {
  if (!sf_is_float(dtype_of(g, x)) && percent(g->d, 30)) x = sf_cast(g->graph, x, SF_FLOAT32);
  sf_op op = any_op(g, 1, dtype_of(g, x));
  bool needs_sign = op == SF_OP_SQRT || op == SF_OP_RSQRT || op == SF_OP_ACOSH ||
                    (op >= SF_OP_LOG && op <= SF_OP_LOG1P);
  bool needs_unit = op == SF_OP_ASIN || op == SF_OP_ACOS || op == SF_OP_ATANH || op == SF_OP_ERFINV;
  if (needs_sign && percent(g->d, 80)) x = sf_unary(g->graph, SF_OP_ABS, x);
  if (needs_unit && percent(g->d, 80)) x = with_number(g, SF_OP_MUL, x, 0.3);
  return sf_unary(g->graph, op, x);
}

sf_value binary_step(generator *g, sf_value x) {
  sf_op op = any_op(g, 2, dtype_of(g, x));
  sf_value y = partner(g, dtype_of(g, x), shape_of_value(g, x));
  return percent(g->d, 70) ? sf_binary(g->graph, op, x, y) : sf_binary(g->graph, op, y, x);
}

sf_value select_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  sf_dtype compared = percent(g->d, 60) ? dtype_of(g, x) : any_dtype(g);
  sf_value condition = partner(g, compared, of);
  if (compared != SF_BOOL) {
    sf_value limit = partner(g, compared, of);
    condition = sf_binary(g->graph, between(g->d, SF_OP_EQ, SF_OP_LE), condition, limit);
  }
  return sf_select(g->graph, condition, x, partner(g, dtype_of(g, x), of));
}

sf_value cast_step(generator *g, sf_value x) {
  sf_dtype from = dtype_of(g, x), to = any_dtype(g);
  bool keeps_bits = sf_dtype_bytes(from) == sf_dtype_bytes(to) && from != SF_BOOL && to != SF_BOOL;
  return keeps_bits && percent(g->d, 50) ? sf_bitcast(g->graph, x, to) : sf_cast(g->graph, x, to);
}

typedef struct {
  int count, items[SF_MAX_RANK];
} axes;

static axes any_axes(generator *g, int rank) {
  enum { LAST, FIRST, LEADING, TRAILING, ALL, SOME };
  int kind = ONE_OF(g->d, LAST, LAST, LAST, LAST, FIRST, FIRST, LEADING, TRAILING, ALL, SOME, SOME);
  axes chosen = {0};
  for (int axis = 0; axis < rank; axis++) {
    const bool takes[] = {axis == rank - 1, axis == 0, axis<rank - 1, axis> 0, true,
                          percent(g->d, 50)};
    if (takes[kind]) chosen.items[chosen.count++] = axis;
  }
  if (rank && !chosen.count) chosen.items[chosen.count++] = below(g->d, rank);
  return chosen;
}

static sf_op any_combine(generator *g) {
  return ONE_OF(g->d, SF_OP_ADD, SF_OP_ADD, SF_OP_ADD, SF_OP_ADD, SF_OP_MAXIMUM, SF_OP_MAXIMUM,
                SF_OP_MINIMUM, SF_OP_MUL);
}

static sf_value any_reduction(generator *g, sf_value x, axes over) {
  if (percent(g->d, 80)) return sf_reduce(g->graph, any_combine(g), x, over.count, over.items);
  return sf_arg_reduce(g->graph, ONE_OF(g->d, SF_OP_MAXIMUM, SF_OP_MINIMUM), x, over.count,
                       over.items);
}

/* A reduction of x, with its axes back at size 1. */
static sf_value restored(generator *g, sf_value reduced, sf_value x, axes over) {
  shape kept = shape_of_value(g, x);
  for (int i = 0; i < over.count; i++) kept.sizes[over.items[i]] = number(g, 1);
  return reshape_to(g, keep(g, reduced), kept);
}

static sf_value along(generator *g, sf_op combine, sf_value x, axes over) {
  return restored(g, sf_reduce(g->graph, combine, x, over.count, over.items), x, over);
}

sf_value reduce_step(generator *g, sf_value x) {
  return any_reduction(g, x, any_axes(g, sf_value_rank(g->graph, x)));
}

sf_value centre_step(generator *g, sf_value x) {
  axes over = any_axes(g, sf_value_rank(g->graph, x));
  sf_dtype dtype = dtype_of(g, x);
  for (int passes = ONE_OF(g->d, 1, 1, 2, 3); passes && x.id && dtype_of(g, x) == dtype; passes--) {
    sf_value centre = sf_cast(g->graph, restored(g, any_reduction(g, x, over), x, over), dtype);
    x = keep(g, sf_binary(g->graph, any_op(g, 2, dtype), x, centre));
  }
  return x;
}

sf_value scan_step(generator *g, sf_value x) {
  int axis = any_axes(g, sf_value_rank(g->graph, x)).items[0];
  return sf_scan(g->graph, any_combine(g), x, axis);
}

static sf_value widened(generator *g, sf_value x) {
  return dtype_of(g, x) == SF_FLOAT64 ? x : sf_cast(g->graph, x, SF_FLOAT32);
}

static sf_value narrowed(generator *g, sf_value y, sf_value x) {
  return sf_is_float(dtype_of(g, x)) ? sf_cast(g->graph, y, dtype_of(g, x)) : y;
}

sf_value softmax_step(generator *g, sf_value x) {
  sf_graph *graph = g->graph;
  axes over = any_axes(g, sf_value_rank(graph, x));
  sf_value y = widened(g, x);
  if (percent(g->d, 30))
    y = sf_select(graph, partner(g, SF_BOOL, shape_of_value(g, x)), y,
                  sf_real(graph, dtype_of(g, y), -INFINITY));
  sf_value shifted = sf_binary(graph, SF_OP_SUB, y, along(g, SF_OP_MAXIMUM, y, over));
  sf_value powers = sf_unary(graph, SF_OP_EXP, shifted), sum = along(g, SF_OP_ADD, powers, over);
  return narrowed(g,
                  percent(g->d, 70)
                      ? sf_binary(graph, SF_OP_DIV, powers, sum)
                      : sf_binary(graph, SF_OP_SUB, shifted, sf_unary(graph, SF_OP_LOG, sum)),
                  x);
}

/* Sums of exponentials times weights, as in attention, or else a log-sum-exp. */
sf_value exponential_sum_step(generator *g, sf_value x) {
  sf_graph *graph = g->graph;
  shape of = shape_of_value(g, x);
  axes over = any_axes(g, of.rank);
  sf_value y = widened(g, x), shift = along(g, SF_OP_MAXIMUM, y, over);
  if (!shift.id) return shift;
  sf_dtype dtype = dtype_of(g, y);
  bool is_logarithm = percent(g->d, 35);
  if (is_logarithm)
    shift = sf_select(graph, with_number(g, SF_OP_EQ, sf_unary(graph, SF_OP_ABS, shift), INFINITY),
                      sf_real(graph, dtype, 0), shift);
  sf_value powers = sf_unary(graph, SF_OP_EXP, sf_binary(graph, SF_OP_SUB, y, shift));
  if (is_logarithm)
    return sf_binary(graph, SF_OP_ADD,
                     sf_unary(graph, SF_OP_LOG, along(g, SF_OP_ADD, powers, over)), shift);
  if (percent(g->d, 50)) {
    sf_value sum = along(g, SF_OP_ADD, powers, over);
    powers = percent(g->d, 50)
                 ? sf_binary(graph, SF_OP_DIV, powers, sum)
                 : sf_binary(graph, SF_OP_MUL, powers, sf_unary(graph, SF_OP_RECIPROCAL, sum));
  }
  sf_value last = sf_no_value();
  for (int sums = ONE_OF(g->d, 1, 1, 1, 2, 2, 3, 9); sums; sums--)
    last = along(g, SF_OP_ADD, sf_binary(graph, SF_OP_MUL, powers, partner(g, dtype, of)), over);
  return last;
}

static sf_value mean(generator *g, sf_value x, axes over) {
  if (!x.id) return x;
  sf_sym count = number(g, 1);
  for (int i = 0; i < over.count; i++)
    count = sf_sym_mul(g->env, count, sf_value_sizes(g->graph, x)[over.items[i]]);
  sf_value divisor = sf_cast(g->graph, sf_size_value(g->graph, count), dtype_of(g, x));
  return sf_binary(g->graph, SF_OP_DIV, along(g, SF_OP_ADD, x, over), divisor);
}

sf_value norm_step(generator *g, sf_value x) {
  sf_graph *graph = g->graph;
  axes over = any_axes(g, sf_value_rank(graph, x));
  sf_value y = widened(g, x);
  if (percent(g->d, 60)) y = sf_binary(graph, SF_OP_SUB, y, mean(g, y, over));
  sf_value variance = mean(g, sf_binary(graph, SF_OP_MUL, y, y), over);
  sf_value scale = keep(g, sf_unary(graph, SF_OP_RSQRT, with_number(g, SF_OP_ADD, variance, 1e-5)));
  y = narrowed(g, sf_binary(graph, SF_OP_MUL, y, scale), x);
  return y.id ? sf_binary(graph, SF_OP_MUL, y, partner(g, dtype_of(g, y), shape_of_value(g, y)))
              : y;
}

/* A product with a new axis, summed over an old one: a small matmul, or distances. */
sf_value contract_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  shape wider = of;
  wider.sizes[wider.rank++] = number(g, 1);
  sf_value left = reshape_to(g, x, wider);
  wider.sizes[of.rank] = any_size(g);
  sf_value product = sf_binary(g->graph, SF_OP_MUL, left, full_partner(g, dtype_of(g, x), wider));
  return sf_reduce(g->graph, SF_OP_ADD, product, 1, (int[]){below(g->d, of.rank)});
}

/* A product of two operands that each lack an axis of the other, summed over an old axis and then
 * reduced again: a best match, or a loss. */
sf_value reduced_product_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (of.rank < 2) return sf_no_value();
  int summed = percent(g->d, 70) ? of.rank - 1 : below(g->d, of.rank),
      added = between(g->d, 0, of.rank);
  int lacked = (summed + between(g->d, 1, of.rank - 1)) % of.rank;
  shape left = {.rank = of.rank + 1};
  for (int axis = 0; axis < left.rank; axis++)
    left.sizes[axis] = axis == added ? number(g, 1) : of.sizes[axis - (axis > added)];
  shape right = left;
  right.sizes[added] = any_size(g);
  right.sizes[lacked + (lacked >= added)] = number(g, 1);
  sf_op op = percent(g->d, 70) ? SF_OP_MUL : any_op(g, 2, dtype_of(g, x));
  sf_value pairs =
      sf_binary(g->graph, op, reshape_to(g, x, left), full_partner(g, dtype_of(g, x), right));
  axes inner = {1, {summed + (summed >= added)}};
  sf_value y = percent(g->d, 80) ? sf_reduce(g->graph, SF_OP_ADD, pairs, 1, inner.items)
                                 : any_reduction(g, pairs, inner);
  if (y.id && percent(g->d, 40)) y = binary_step(g, y);
  if (!y.id) return y;
  return ONE_OF(g->d, 0, 0, 1) ? exponential_sum_step(g, y) : reduce_step(g, y);
}
