/* gradient_movement.c: the gradients of views, reductions, scans and indexing. */
#include "graph/gradient.h"

#include <math.h>

typedef struct {
  int rank;
  const sf_sym *sizes;
} shape;

static shape shape_of(const sf_graph *graph, sf_value x) {
  return (shape){sf_value_rank(graph, x), sf_value_sizes(graph, x)};
}

static sf_value filled(sf_graph *graph, sf_value like, int number, shape over) {
  return sf_filled(graph, sf_value_dtype(graph, like), number, over.rank, over.sizes);
}

static sf_value zero_unless(sf_graph *graph, sf_value condition, sf_value x) {
  return sf_select(graph, condition, x, sf_number_like(graph, x, 0));
}

static sf_value equals(sf_graph *graph, sf_value x, double number) {
  return sf_binary(graph, SF_OP_EQ, x, sf_number_like(graph, x, number));
}

static sf_value as_number(sf_graph *graph, sf_value condition, sf_value like) {
  return sf_cast(graph, condition, sf_value_dtype(graph, like));
}

/* 0, 1, ... along one axis of a shape, to be broadcast along the others. */
static sf_value positions(sf_graph *graph, shape over, int axis) {
  sf_sym sizes[SF_MAX_RANK];
  for (int i = 0; i < over.rank; i++) sizes[i] = i == axis ? over.sizes[i] : sf_literal(graph, 1);
  return sf_reshape(graph, sf_iota(graph, over.sizes[axis]), over.rank, sizes);
}

static sf_value scaled(sf_graph *graph, sf_value places, sf_sym step, sf_value start) {
  return sf_binary(graph, SF_OP_ADD,
                   sf_binary(graph, SF_OP_MUL, places, sf_size_value(graph, step)), start);
}

/* Gives a reduction of `whole` its axes back, with size 1. */
static sf_value with_axes(sf_graph *graph, sf_value reduced, shape whole, uint32_t axes) {
  sf_sym sizes[SF_MAX_RANK];
  for (int i = 0; i < whole.rank; i++)
    sizes[i] = axes >> i & 1 ? sf_literal(graph, 1) : whole.sizes[i];
  return sf_reshape(graph, reduced, whole.rank, sizes);
}

static sf_value reduce_keeping(sf_graph *graph, sf_op combine, sf_value x, uint32_t axes) {
  int listed[SF_MAX_RANK], count = 0;
  SF_EACH_BIT (axis, axes) listed[count++] = axis;
  shape whole = shape_of(graph, x);
  return with_axes(graph, sf_reduce(graph, combine, x, count, listed), whole, axes);
}

static sf_value reversed(sf_graph *graph, sf_value x, int axis) {
  if (!x.id) return x;
  sf_sym size = sf_value_sizes(graph, x)[axis], back = sf_literal(graph, -1);
  return sf_narrow(graph, x, axis, sf_sym_add(graph->env, size, back), size, back);
}

/* Views */

static sf_value through_permute(sf_graph *graph, const sf_node *node, sf_value g) {
  int inverse[SF_MAX_RANK];
  for (int i = 0; i < node->rank; i++) inverse[node->order[i]] = i;
  return sf_permute(graph, g, inverse);
}

/* A log-softmax under a likelihood loss so needs no reduction in its backward pass. */
static sf_value summed(sf_differentiation *state, sf_value g, uint32_t axes) {
  sf_graph *graph = state->graph;
  const sf_node *node = sf_node_of(graph, g);
  bool is_negated = node->op == SF_OP_NEG;
  sf_value plain = is_negated ? node->operands[0] : g;
  for (int i = 0; i < state->picks.count; i++) {
    sf_pick pick = state->picks.items[i];
    if (pick.whole.id == plain.id && pick.axes == axes)
      return is_negated ? sf_unary(graph, SF_OP_NEG, pick.sum) : pick.sum;
  }
  return reduce_keeping(graph, SF_OP_ADD, g, axes);
}

static sf_value through_expand(sf_differentiation *state, const sf_node *node, sf_value g,
                               shape from) {
  sf_graph *graph = state->graph;
  uint32_t axes = 0;
  for (int i = 0; i < from.rank; i++)
    if (sf_sym_is(graph->env, from.sizes[i], 1) && !sf_sym_is(graph->env, node->sizes[i], 1))
      axes |= 1U << i;
  return summed(state, g, axes);
}

/* x moved on by `before` within the given shape, with `fill` where it does not reach. */
static sf_value placed(sf_graph *graph, sf_value x, const sf_sym *before, shape within, int fill) {
  sf_value operands[] = {x, sf_number_like(graph, x, fill)};
  sf_node node = sf_node_on(graph, SF_OP_PAD, operands, within.rank, within.sizes);
  node.operand_count = 2;
  node.before = before;
  return sf_add_node(graph, &node);
}

static sf_value through_slice(sf_graph *graph, const sf_node *node, sf_value g, shape from) {
  sf_subscript places[SF_MAX_RANK];
  sf_sym before[SF_MAX_RANK], sizes[SF_MAX_RANK];
  shape taken = {node->rank, node->sizes};
  bool has_gaps = false;
  for (int i = 0; i < from.rank; i++) {
    sf_sym start = node->slice.start[i], step = node->slice.step[i];
    places[i] = (sf_subscript){.axis = i};
    before[i] = start;
    sizes[i] = taken.sizes[i];
    if (sf_sym_is(graph->env, step, -1)) {
      g = reversed(graph, g, i);
      before[i] = sf_sym_sub(graph->env, start, sf_sym_add(graph->env, taken.sizes[i], step));
    } else if (!sf_sym_is(graph->env, step, 1)) {
      places[i].index =
          scaled(graph, positions(graph, taken, i), step, sf_size_value(graph, start));
      before[i] = sf_literal(graph, 0);
      sizes[i] = from.sizes[i];
      has_gaps = true;
    }
  }
  if (has_gaps)
    g = sf_scatter(graph, SF_OP_ADD, filled(graph, g, 0, (shape){from.rank, sizes}), places, g,
                   false);
  return placed(graph, g, before, from, 0);
}

/* Adds g into a flat copy of the base's memory, and reads the base's elements out of that. */
static sf_value through_strided(sf_graph *graph, const sf_node *node, sf_value g, shape from) {
  sf_env *env = graph->env;
  const sf_sym *strides = sf_node_of(graph, node->operands[0])->memory.strides;
  sf_sym zero = sf_literal(graph, 0), one = sf_literal(graph, 1), lowest = zero, highest = zero;
  for (int i = 0; i < from.rank; i++) {
    sf_sym last = sf_sym_max(env, sf_sym_sub(env, from.sizes[i], one), zero);
    sf_sym reach = sf_sym_mul(env, last, strides[i]);
    lowest = sf_sym_add(env, lowest, sf_sym_min(env, reach, zero));
    highest = sf_sym_add(env, highest, sf_sym_max(env, reach, zero));
  }
  sf_sym span = sf_sym_add(env, sf_sym_sub(env, highest, lowest), one);
  sf_sym first = sf_sym_sub(env, zero, lowest);
  sf_subscript window = {sf_size_value(graph, sf_sym_add(env, first, node->memory.offset)), 0};
  sf_subscript base = {sf_size_value(graph, first), 0};
  for (int i = 0; i < node->rank; i++)
    window.index = scaled(graph, positions(graph, (shape){node->rank, node->sizes}, i),
                          node->memory.strides[i], window.index);
  for (int i = 0; i < from.rank; i++)
    base.index = scaled(graph, positions(graph, from, i), strides[i], base.index);
  sf_value memory =
      sf_scatter(graph, SF_OP_ADD, filled(graph, g, 0, (shape){1, &span}), &window, g, false);
  return sf_gather(graph, memory, &base, from.rank, from.sizes, false);
}

static void differentiate_pad(sf_differentiation *state, const sf_node *node, sf_value g,
                              shape from) {
  sf_graph *graph = state->graph;
  sf_sym back[SF_MAX_RANK];
  for (int i = 0; i < from.rank; i++)
    back[i] = sf_sym_sub(graph->env, sf_literal(graph, 0), node->before[i]);
  sf_add_gradient(state, node->operands[0], (sf_adjoint){placed(graph, g, back, from, 0), {0}});
  if (!state->varies[node->operands[1].id]) return;
  sf_value is_fill = placed(graph, sf_filled(graph, SF_BOOL, 0, from.rank, from.sizes),
                            node->before, (shape){node->rank, node->sizes}, 1);
  sf_value total =
      reduce_keeping(graph, SF_OP_ADD, zero_unless(graph, is_fill, g), (1U << from.rank) - 1);
  sf_add_gradient(state, node->operands[1], (sf_adjoint){sf_reshape(graph, total, 0, NULL), {0}});
}

static void differentiate_cat(sf_differentiation *state, const sf_node *node, sf_value g) {
  sf_graph *graph = state->graph;
  sf_sym start = sf_literal(graph, 0);
  for (int i = 0; i < node->operand_count; i++) {
    sf_sym length = sf_value_sizes(graph, node->operands[i])[node->axis];
    sf_value part = sf_narrow(graph, g, node->axis, start, length, sf_literal(graph, 1));
    sf_add_gradient(state, node->operands[i], (sf_adjoint){part, {0}});
    start = sf_sym_add(graph->env, start, length);
  }
}

/* Reductions and scans */

static sf_value is_extreme(sf_graph *graph, sf_value x, sf_value extreme) {
  return sf_binary(graph, SF_OP_OR, sf_binary(graph, SF_OP_EQ, x, extreme),
                   sf_binary(graph, SF_OP_NE, x, x));
}

static sf_value one_for_zero(sf_graph *graph, sf_value x) {
  return sf_select(graph, equals(graph, x, 0), sf_number_like(graph, x, 1), x);
}

/* The product of x's fellow factors, from the product of all that are not zero and the count of
 * those that are. */
static sf_value other_factors(sf_graph *graph, sf_value x, sf_value product, sf_value zeros) {
  sf_value is_only_zero =
      sf_binary(graph, SF_OP_EQ, zeros, as_number(graph, equals(graph, x, 0), x));
  return zero_unless(graph, is_only_zero,
                     sf_binary(graph, SF_OP_DIV, product, one_for_zero(graph, x)));
}

static sf_value through_reduce(sf_graph *graph, const sf_node *node, sf_value g, sf_value y) {
  shape from = shape_of(graph, node->operands[0]);
  uint32_t axes = node->reduce.axes;
  g = with_axes(graph, g, from, axes);
  if (node->reduce.combine == SF_OP_ADD) return sf_expand(graph, g, from.rank, from.sizes);
  sf_value x = sf_widened(graph, node->operands[0]);
  if (node->reduce.combine == SF_OP_MUL) {
    sf_value product = reduce_keeping(graph, SF_OP_MUL, one_for_zero(graph, x), axes);
    sf_value zeros =
        reduce_keeping(graph, SF_OP_ADD, as_number(graph, equals(graph, x, 0), x), axes);
    return sf_binary(graph, SF_OP_MUL, g, other_factors(graph, x, product, zeros));
  }
  sf_value wins = is_extreme(graph, x, with_axes(graph, sf_widened(graph, y), from, axes));
  sf_value ties = reduce_keeping(graph, SF_OP_ADD, as_number(graph, wins, x), axes);
  return zero_unless(graph, wins, sf_binary(graph, SF_OP_DIV, g, ties));
}

static sf_value sums_to_end(sf_graph *graph, sf_value x, int axis) {
  return reversed(graph, sf_scan(graph, SF_OP_ADD, reversed(graph, x, axis), axis), axis);
}

/* Before the first zero, each product can be divided by its factor. At that zero, the products are
 * taken without it. After it, no factor matters. */
static sf_value through_running_product(sf_graph *graph, sf_value g, sf_value x, sf_value y,
                                        int axis) {
  sf_value is_zero = equals(graph, x, 0);
  sf_value zeros = sf_scan(graph, SF_OP_ADD, sf_cast(graph, is_zero, SF_INT64), axis);
  sf_value is_first = sf_binary(graph, SF_OP_AND, is_zero, equals(graph, zeros, 1));
  sf_value without =
      sf_scan(graph, SF_OP_MUL, sf_select(graph, is_first, sf_number_like(graph, x, 1), x), axis);
  sf_value at_zero = sums_to_end(graph, sf_binary(graph, SF_OP_MUL, g, without), axis);
  sf_value before =
      sf_binary(graph, SF_OP_DIV, sums_to_end(graph, sf_binary(graph, SF_OP_MUL, g, y), axis), x);
  return sf_select(graph, equals(graph, zeros, 0), before, zero_unless(graph, is_first, at_zero));
}

/* The sum of g exp(x - y) from each place to the end, over the positive elements of g. It is taken
 * in logarithms, since exp(-y) alone may overflow. */
static sf_value through_running_log_sum(sf_graph *graph, sf_value g, sf_value x, sf_value y,
                                        int axis) {
  sf_value logs = sf_binary(graph, SF_OP_SUB, sf_unary(graph, SF_OP_LOG, g), y);
  logs = sf_select(graph, sf_binary(graph, SF_OP_LE, g, sf_number_like(graph, g, 0)),
                   sf_number_like(graph, g, -INFINITY), logs);
  logs = reversed(graph, sf_scan(graph, SF_OP_LOGADDEXP, reversed(graph, logs, axis), axis), axis);
  return sf_unary(graph, SF_OP_EXP, sf_binary(graph, SF_OP_ADD, logs, x));
}

static sf_value through_scan(sf_graph *graph, const sf_node *node, sf_value g, sf_value y) {
  int axis = sf_next_bit(node->reduce.axes, 0);
  if (node->reduce.combine == SF_OP_ADD) return sums_to_end(graph, g, axis);
  sf_value x = sf_widened(graph, node->operands[0]);
  y = sf_widened(graph, y);
  if (node->reduce.combine == SF_OP_MUL) return through_running_product(graph, g, x, y, axis);
  if (node->reduce.combine == SF_OP_LOGADDEXP)
    return sf_binary(graph, SF_OP_SUB, through_running_log_sum(graph, g, x, y, axis),
                     through_running_log_sum(graph, sf_unary(graph, SF_OP_NEG, g), x, y, axis));
  /* A running extreme comes from the last element that set or equalled it. */
  shape over = {node->rank, node->sizes};
  sf_subscript places[SF_MAX_RANK];
  for (int i = 0; i < over.rank; i++) places[i] = (sf_subscript){.axis = i};
  sf_value records = zero_unless(graph, is_extreme(graph, x, y), positions(graph, over, axis));
  places[axis].index = sf_scan(graph, SF_OP_MAXIMUM, records, axis);
  return sf_scatter(graph, SF_OP_ADD, filled(graph, g, 0, over), places, g, false);
}

/* Indexing */

/* The places that a gather or scatter visits. */
typedef struct {
  sf_graph *graph;
  sf_subscript subscripts[SF_MAX_RANK];
  shape indexed, iteration;
  bool wrap;
} visits;

static visits visits_of(sf_graph *graph, const sf_node *node) {
  bool scatters = node->op == SF_OP_SCATTER;
  visits found = {.graph = graph,
                  .indexed = shape_of(graph, node->operands[0]),
                  .iteration = scatters ? shape_of(graph, node->operands[1])
                                        : (shape){node->rank, node->sizes},
                  .wrap = node->indexing.wrap};
  for (int i = 0, next = 1 + scatters; i < found.indexed.rank; i++) {
    int source = node->indexing.source[i];
    found.subscripts[i] = source == SF_FROM_INDEX ? (sf_subscript){node->operands[next++], 0}
                                                  : (sf_subscript){.axis = source};
  }
  return found;
}

static sf_value read_at(const visits *at, sf_value x) {
  return sf_gather(at->graph, x, at->subscripts, at->iteration.rank, at->iteration.sizes, at->wrap);
}

static sf_value combine_at(const visits *at, sf_op combine, sf_value x, sf_value updates) {
  return sf_scatter(at->graph, combine, x, at->subscripts, updates, at->wrap);
}

/* Whether the iteration shape, but for axes of size 1, is that of the axes which take no index. */
static bool picks_one_from_each(const visits *at) {
  sf_graph *graph = at->graph;
  int next = 0;
  for (int i = 0; i <= at->indexed.rank; i++) {
    bool is_end = i == at->indexed.rank;
    if (!is_end && at->subscripts[i].index.id) continue;
    int axis = is_end ? at->iteration.rank : at->subscripts[i].axis;
    while (next < axis && sf_sym_is(graph->env, at->iteration.sizes[next], 1)) next++;
    if (next++ != axis) return false;
    if (!is_end && !sf_proved_equal(graph, at->iteration.sizes[axis], at->indexed.sizes[i]))
      return false;
  }
  return true;
}

/* One pick from each row, as in a likelihood loss, compares with an iota so that it fuses. */
static sf_value through_gather(sf_differentiation *state, const visits *at, sf_value g) {
  sf_graph *graph = at->graph;
  if (!picks_one_from_each(at))
    return combine_at(at, SF_OP_ADD, filled(graph, g, 0, at->indexed), g);
  uint32_t axes = 0;
  for (int i = 0; i < at->indexed.rank; i++) axes |= (uint32_t) !!at->subscripts[i].index.id << i;
  sf_value is_picked = sf_integer(graph, SF_BOOL, 1);
  SF_EACH_BIT (axis, axes) {
    sf_value index = sf_cast(graph, at->subscripts[axis].index, SF_INT64);
    if (at->wrap)
      index = sf_select(
          graph, sf_binary(graph, SF_OP_LT, index, sf_integer(graph, SF_INT64, 0)),
          sf_binary(graph, SF_OP_ADD, index, sf_size_value(graph, at->indexed.sizes[axis])), index);
    sf_value is_here = sf_binary(graph, SF_OP_EQ, positions(graph, at->indexed, axis),
                                 with_axes(graph, index, at->indexed, axes));
    is_picked = sf_binary(graph, SF_OP_AND, is_picked, is_here);
  }
  sf_pick pick = {.sum = with_axes(graph, g, at->indexed, axes), .axes = axes};
  pick.whole = zero_unless(graph, is_picked, pick.sum);
  SF_PUSH(state->arena, state->picks, pick);
  return pick.whole;
}

static void differentiate_scatter(sf_differentiation *state, const sf_node *node, sf_value g,
                                  sf_value y) {
  sf_graph *graph = state->graph;
  visits at = visits_of(graph, node);
  sf_value x = sf_widened(graph, node->operands[0]), updates = sf_widened(graph, node->operands[1]);
  sf_value for_x = g, for_updates = read_at(&at, g);
  if (node->indexing.combine == SF_OP_COPY) {
    for_x = combine_at(&at, SF_OP_COPY, g, filled(graph, g, 0, at.iteration));
  } else if (node->indexing.combine == SF_OP_MUL) {
    sf_value product =
        combine_at(&at, SF_OP_MUL, one_for_zero(graph, x), one_for_zero(graph, updates));
    sf_value zeros = combine_at(&at, SF_OP_ADD, as_number(graph, equals(graph, x, 0), x),
                                as_number(graph, equals(graph, updates, 0), x));
    for_x = sf_binary(graph, SF_OP_MUL, g, other_factors(graph, x, product, zeros));
    for_updates =
        sf_binary(graph, SF_OP_MUL, for_updates,
                  other_factors(graph, updates, read_at(&at, product), read_at(&at, zeros)));
  } else if (node->indexing.combine != SF_OP_ADD) {
    y = sf_widened(graph, y);
    sf_value x_wins = is_extreme(graph, x, y), wins = is_extreme(graph, updates, read_at(&at, y));
    sf_value ties =
        combine_at(&at, SF_OP_ADD, as_number(graph, x_wins, x), as_number(graph, wins, x));
    sf_value share = sf_binary(graph, SF_OP_DIV, g, ties);
    for_x = zero_unless(graph, x_wins, share);
    for_updates = zero_unless(graph, wins, read_at(&at, share));
  }
  sf_add_gradient(state, node->operands[0], (sf_adjoint){for_x, {0}});
  sf_add_gradient(state, node->operands[1], (sf_adjoint){for_updates, {0}});
}

static sf_value through_one_operand(sf_differentiation *state, const sf_node *node, sf_value g,
                                    sf_value y) {
  sf_graph *graph = state->graph;
  shape from = shape_of(graph, node->operands[0]);
  switch (node->op) {
  case SF_OP_RESHAPE: return sf_reshape(graph, g, from.rank, from.sizes);
  case SF_OP_PERMUTE: return through_permute(graph, node, g);
  case SF_OP_EXPAND: return through_expand(state, node, g, from);
  case SF_OP_SLICE: return through_slice(graph, node, g, from);
  case SF_OP_STRIDED: return through_strided(graph, node, g, from);
  case SF_OP_REDUCE: return through_reduce(graph, node, g, y);
  case SF_OP_SCAN: return through_scan(graph, node, g, y);
  case SF_OP_GATHER: {
    visits at = visits_of(graph, node);
    return through_gather(state, &at, g);
  }
  default: return g; /* layout */
  }
}

void sf_differentiate_movement(sf_differentiation *state, sf_value y, const sf_node *node,
                               sf_value gradient) {
  sf_graph *graph = state->graph;
  if (node->op == SF_OP_PAD)
    differentiate_pad(state, node, gradient, shape_of(graph, node->operands[0]));
  else if (node->op == SF_OP_CAT)
    differentiate_cat(state, node, gradient);
  else if (node->op == SF_OP_SCATTER)
    differentiate_scatter(state, node, gradient, y);
  else
    sf_add_gradient(state, node->operands[0],
                    (sf_adjoint){through_one_operand(state, node, gradient, y), {0}});
}
