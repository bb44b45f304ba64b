/* build_reductions.c: reductions, scans, and operators that follow indices. */
#include "graph/build.h"

static bool valid_combine(sf_graph *graph, sf_op op, sf_op combine, sf_dtype dtype) {
  bool is_extreme = combine == SF_OP_MAXIMUM || combine == SF_OP_MINIMUM;
  bool is_arithmetic = combine == SF_OP_ADD || combine == SF_OP_MUL;
  if (is_extreme || (is_arithmetic && op != SF_OP_ARG_REDUCE)) return true;
  if (combine == SF_OP_LOGADDEXP && op == SF_OP_SCAN && sf_is_float(dtype)) return true;
  if (combine == SF_OP_COPY && op == SF_OP_SCATTER) return true;
  return sf_reject(graph, SF_ERR_INVALID, "%s cannot combine by %s. Use %s%smaximum or minimum.",
                   sf_op_describe(op)->name, sf_op_describe(combine)->name,
                   op == SF_OP_SCATTER ? "copy, " : "", op == SF_OP_ARG_REDUCE ? "" : "add, mul, ");
}

static bool axis_mask(sf_graph *graph, const char *who, int rank, int count, const int *axes,
                      uint32_t *out_mask) {
  if (count < 0 || (count && !axes))
    return sf_reject(graph, SF_ERR_INVALID, "%s: the axes are NULL or their count is negative",
                     who);
  for (int i = 0; i < count; i++) {
    int axis = axes[i];
    if (!sf_valid_axis(graph, who, rank, &axis)) return false;
    if (*out_mask >> axis & 1)
      return sf_reject(graph, SF_ERR_SHAPE, "%s: axis %d appears twice. Name each axis once.", who,
                       axis);
    *out_mask |= 1U << axis;
  }
  return true;
}

static sf_value reduction(sf_graph *graph, sf_op op, sf_op combine, sf_value x, int count,
                          const int *axes) {
  const char *who = sf_op_describe(op)->name;
  const sf_node *from = sf_operand(graph, who, x);
  uint32_t mask = 0;
  if (!from || !valid_combine(graph, op, combine, from->dtype) ||
      !axis_mask(graph, who, from->rank, count, axes, &mask))
    return sf_no_value();
  if (!mask) return op == SF_OP_REDUCE ? x : sf_filled(graph, SF_INT64, 0, from->rank, from->sizes);
  sf_sym sizes[SF_MAX_RANK];
  sf_node node = sf_node_on(graph, op, &x, 0, sizes);
  for (int i = 0; i < from->rank; i++)
    if (op == SF_OP_SCAN || !(mask >> i & 1)) sizes[node.rank++] = from->sizes[i];
  if (op == SF_OP_ARG_REDUCE) node.dtype = SF_INT64;
  node.reduce.combine = combine;
  node.reduce.axes = mask;
  return sf_add_node(graph, &node);
}

sf_value sf_reduce(sf_graph *graph, sf_op combine, sf_value x, int count, const int *axes) {
  return reduction(graph, SF_OP_REDUCE, combine, x, count, axes);
}

sf_value sf_arg_reduce(sf_graph *graph, sf_op combine, sf_value x, int count, const int *axes) {
  return reduction(graph, SF_OP_ARG_REDUCE, combine, x, count, axes);
}

sf_value sf_scan(sf_graph *graph, sf_op combine, sf_value x, int axis) {
  return reduction(graph, SF_OP_SCAN, combine, x, 1, &axis);
}

/* An indexing node under construction, with its iteration shape. */
typedef struct {
  sf_node node;
  sf_value operands[SF_MAX_RANK + 2];
  int source[SF_MAX_RANK];
  int rank;
  const sf_sym *sizes;
} indexing;

static bool add_subscript(sf_graph *graph, indexing *made, int axis, sf_subscript subscript) {
  const char *who = sf_op_describe(made->node.op)->name;
  if (!subscript.index.id) {
    if (!sf_valid_axis(graph, who, made->rank, &subscript.axis)) return false;
    made->source[axis] = subscript.axis;
    sf_sym walked = made->sizes[subscript.axis];
    sf_sym size = sf_value_sizes(graph, made->operands[0])[axis];
    return sf_require(graph, sf_sym_le(graph->env, walked, size), who,
                      "%s positions must fit in an axis of size %s", walked, size);
  }
  const sf_node *index = sf_operand(graph, who, subscript.index);
  if (!index) return false;
  if (!(sf_dtype_kind(index->dtype) & SF_KIND_INTEGER))
    return sf_reject(graph, SF_ERR_DTYPE,
                     "%s: the index for axis %d is %s. Cast it to an integer type, or turn a mask "
                     "into positions with nonzero.",
                     who, axis, sf_dtype_name(index->dtype));
  made->source[axis] = SF_FROM_INDEX;
  made->operands[made->node.operand_count++] =
      sf_broadcast(graph, who, subscript.index, made->rank, made->sizes);
  return true;
}

static sf_value finish_indexing(sf_graph *graph, indexing *made, const sf_subscript *subscripts,
                                sf_op combine, bool wrap) {
  int rank = sf_value_rank(graph, made->operands[0]);
  if (rank && !subscripts) return sf_refuse(graph, SF_ERR_INVALID, "the subscripts are NULL");
  for (int axis = 0; axis < rank; axis++)
    if (!add_subscript(graph, made, axis, subscripts[axis])) return sf_no_value();
  made->node.operands = made->operands;
  made->node.indexing.source = made->source;
  made->node.indexing.combine = combine;
  made->node.indexing.wrap = wrap;
  return sf_add_node(graph, &made->node);
}

sf_value sf_gather(sf_graph *graph, sf_value x, const sf_subscript *subscripts, int rank,
                   const sf_sym *sizes, bool wrap) {
  if (!sf_operand(graph, "gather", x) || !sf_valid_shape(graph, "gather", rank, sizes))
    return sf_no_value();
  indexing made = {sf_node_on(graph, SF_OP_GATHER, &x, rank, sizes), {x}, {0}, rank, sizes};
  return finish_indexing(graph, &made, subscripts, SF_OP_COPY, wrap);
}

sf_value sf_scatter(sf_graph *graph, sf_op combine, sf_value x, const sf_subscript *subscripts,
                    sf_value updates, bool wrap) {
  const sf_node *into = sf_operand(graph, "scatter", x);
  const sf_node *from = sf_operand(graph, "scatter", updates);
  if (!into || !from || !valid_combine(graph, SF_OP_SCATTER, combine, into->dtype) ||
      !sf_same_dtype(graph, "scatter", into->dtype, from->dtype))
    return sf_no_value();
  indexing made = {.node = sf_node_on(graph, SF_OP_SCATTER, &x, into->rank, into->sizes),
                   .operands = {x, updates},
                   .rank = from->rank,
                   .sizes = from->sizes};
  made.node.operand_count = 2;
  return finish_indexing(graph, &made, subscripts, combine, wrap);
}

/* The flat positions of a vector's true elements. The others are written to a spare place after
 * them. */
static sf_value true_positions(sf_graph *graph, sf_value mask, sf_sym length, sf_sym *out_count) {
  sf_value ones = sf_cast(graph, mask, SF_INT64);
  int64_t most = SF_NO_MAX;
  if (!sf_sym_is_int(graph->env, length, &most)) most = SF_NO_MAX;
  sf_sym count = sf_item(graph, sf_reduce(graph, SF_OP_ADD, ones, 1, (int[]){0}), 0, most);
  /* Whole vectors, so that every count takes the same kernel to clear them. */
  sf_sym unit = sf_literal(graph, 16), needed = sf_sym_add(graph->env, count, sf_literal(graph, 1));
  sf_sym room = sf_sym_mul(graph->env, sf_sym_ceildiv(graph->env, needed, unit), unit);
  sf_value earlier = sf_binary(graph, SF_OP_SUB, sf_scan(graph, SF_OP_ADD, ones, 0),
                               sf_integer(graph, SF_INT64, 1));
  sf_subscript place = {sf_select(graph, mask, earlier, sf_size_value(graph, count)), 0};
  if (!place.index.id) return sf_no_value();
  sf_value positions = sf_scatter(graph, SF_OP_COPY, sf_filled(graph, SF_INT64, 0, 1, &room),
                                  &place, sf_iota(graph, length), false);
  *out_count = count;
  return sf_narrow(graph, positions, 0, sf_literal(graph, 0), count, sf_literal(graph, 1));
}

sf_value sf_nonzero(sf_graph *graph, sf_value x) {
  const sf_node *from = sf_operand(graph, "nonzero", x);
  if (!from) return sf_no_value();
  sf_sym length = sf_element_count(graph, from->rank, from->sizes);
  sf_sym sizes[2] = {{0}, sf_literal(graph, from->rank ? 1 : 0)};
  sf_value mask = sf_reshape(graph, sf_cast(graph, x, SF_BOOL), 1, &length);
  if (!mask.id) return mask;
  sf_value rest = true_positions(graph, mask, length, &sizes[0]);
  if (!from->rank) return sf_filled(graph, SF_INT64, 0, 2, sizes);
  rest = sf_reshape(graph, rest, 2, sizes);
  sf_value columns[SF_MAX_RANK];
  for (int axis = from->rank - 1; axis > 0; axis--) {
    sf_value size = sf_size_value(graph, from->sizes[axis]);
    columns[axis] = sf_binary(graph, SF_OP_REM, rest, size);
    rest = sf_binary(graph, SF_OP_DIV, rest, size);
  }
  columns[0] = rest;
  return sf_cat(graph, from->rank, columns, 1);
}
