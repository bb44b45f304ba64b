/* Integer sums and maxima are the same in any order. So a copy takes the last update of each place,
 * found as a maximum of positions, and floats are added in fixed point. */
#include "fuse/ordered_scatters.h"

#include "graph/rewrite.h"

#include <float.h>
#include <math.h>

typedef struct {
  sf_graph *graph;
  sf_node node, updates;
  sf_subscript subscripts[SF_MAX_RANK];
} scatter;

static sf_value scattered(const scatter *s, sf_op combine, sf_value updates) {
  sf_value zeros =
      sf_filled(s->graph, sf_value_dtype(s->graph, updates), 0, s->node.rank, s->node.sizes);
  return sf_scatter(s->graph, combine, zeros, s->subscripts, updates, s->node.indexing.wrap);
}

/* For each update, the element of x at its place. */
static sf_value at_places(const scatter *s, sf_value x) {
  return sf_gather(s->graph, x, s->subscripts, s->updates.rank, s->updates.sizes,
                   s->node.indexing.wrap);
}

static sf_value with_real(const scatter *s, sf_op op, sf_value x, double real) {
  return sf_binary(s->graph, op, x, sf_real(s->graph, SF_FLOAT64, real));
}

static sf_value copy_last(const scatter *s) {
  sf_graph *graph = s->graph;
  sf_sym count = sf_element_count(graph, s->updates.rank, s->updates.sizes);
  sf_value positions = sf_reshape(graph, sf_iota(graph, count), s->updates.rank, s->updates.sizes);
  sf_subscript last = {.index = at_places(s, scattered(s, SF_OP_MAXIMUM, positions))};
  sf_value winners = sf_gather(graph, sf_reshape(graph, s->node.operands[1], 1, &count), &last,
                               s->updates.rank, s->updates.sizes, false);
  return sf_scatter(graph, SF_OP_COPY, s->node.operands[0], s->subscripts, winners,
                    s->node.indexing.wrap);
}

/* The largest power of two that is not above a float64, and is normal. */
static sf_value leading_power(const scatter *s, sf_value x) {
  sf_value bits = sf_bitcast(s->graph, with_real(s, SF_OP_MAXIMUM, x, DBL_MIN), SF_INT64);
  sf_value exponent = sf_integer(s->graph, SF_INT64, INT64_C(0x7ff) << 52);
  return sf_bitcast(s->graph, sf_binary(s->graph, SF_OP_AND, bits, exponent), SF_FLOAT64);
}

/* Each place has a scale of its own, from its largest update. A limb keeps 60 bits less those of
 * the count of updates, and float64 takes two. Infinities and NaN are added apart. */
static sf_value add_in_fixed_point(const scatter *s) {
  sf_graph *graph = s->graph;
  sf_value given = s->node.operands[1], zero = sf_real(graph, s->node.dtype, 0);
  sf_value is_finite = sf_binary(graph, SF_OP_LT, sf_unary(graph, SF_OP_ABS, given),
                                 sf_real(graph, s->node.dtype, INFINITY));
  sf_value total =
      sf_cast(graph, scattered(s, SF_OP_ADD, sf_select(graph, is_finite, zero, given)), SF_FLOAT64);
  sf_value rest = sf_cast(graph, sf_select(graph, is_finite, given, zero), SF_FLOAT64);
  sf_value sizes = sf_bitcast(graph, sf_unary(graph, SF_OP_ABS, rest), SF_INT64);
  sf_value unit =
      leading_power(s, sf_bitcast(graph, scattered(s, SF_OP_MAXIMUM, sizes), SF_FLOAT64));
  sf_value count = sf_size_value(graph, sf_element_count(graph, s->updates.rank, s->updates.sizes));
  sf_value step = with_real(s, SF_OP_MAXIMUM, sf_cast(graph, count, SF_FLOAT64), 1);
  step = with_real(s, SF_OP_MUL, leading_power(s, step), 0x1p-60);
  rest = sf_binary(graph, SF_OP_DIV, rest, at_places(s, unit));
  sf_value weight = step;
  for (int limbs = s->node.dtype == SF_FLOAT64 ? 2 : 1; limbs > 0; limbs--) {
    rest = sf_binary(graph, SF_OP_DIV, rest, step);
    sf_value limb = sf_unary(graph, SF_OP_ROUND, rest);
    sf_value sum =
        sf_cast(graph, scattered(s, SF_OP_ADD, sf_cast(graph, limb, SF_INT64)), SF_FLOAT64);
    sum = sf_binary(graph, SF_OP_MUL, sf_binary(graph, SF_OP_MUL, sum, weight), unit);
    total = sf_binary(graph, SF_OP_ADD, total, sum);
    weight = sf_binary(graph, SF_OP_MUL, weight, step);
    rest = sf_binary(graph, SF_OP_SUB, rest, limb);
  }
  sf_value x = s->node.operands[0];
  sf_value added = sf_binary(graph, SF_OP_ADD, sf_cast(graph, x, SF_FLOAT64), total);
  return sf_select(graph, with_real(s, SF_OP_EQ, total, 0), x,
                   sf_cast(graph, added, s->node.dtype));
}

sf_value sf_order_scatter(sf_graph *graph, sf_value value) {
  scatter s = {.graph = graph, .node = *sf_node_of(graph, value)};
  if (s.node.op != SF_OP_SCATTER) return value;
  s.updates = *sf_node_of(graph, s.node.operands[1]);
  const sf_value *index = s.node.operands + 2;
  for (int axis = 0; axis < s.node.rank; axis++) {
    int source = s.node.indexing.source[axis];
    s.subscripts[axis] = source == SF_FROM_INDEX ? (sf_subscript){.index = *index++}
                                                 : (sf_subscript){.axis = source};
  }
  sf_op combine = s.node.indexing.combine;
  if (combine == SF_OP_COPY)
    return sf_repeated_value(graph, s.node.operands[1]).id ? value : copy_last(&s);
  if (!sf_is_float(s.node.dtype)) return value;
  if (combine == SF_OP_MUL)
    return sf_refuse(graph, SF_ERR_INVALID,
                     "a scatter that multiplies floats has no deterministic form on a GPU. Switch "
                     "deterministic algorithms off, or add logarithms.");
  return combine == SF_OP_ADD ? add_in_fixed_point(&s) : value;
}
