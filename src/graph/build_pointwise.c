/* build_pointwise.c: constants, pointwise operators and broadcasting. */
#include "base/scalar.h"
#include "graph/build.h"

sf_value sf_constant(sf_graph *graph, sf_dtype dtype, sf_scalar value) {
  return sf_add_node(graph, &(sf_node){.op = SF_OP_CONSTANT, .dtype = dtype, .constant = value});
}

static sf_value converted(sf_graph *graph, sf_scalar value, sf_dtype from, sf_dtype to) {
  if (!sf_valid_dtype(graph, "constant", to)) return sf_no_value();
  return sf_constant(graph, to, sf_scalar_cast(value, from, to));
}

sf_value sf_real(sf_graph *graph, sf_dtype dtype, double value) {
  return converted(graph, (sf_scalar){.real = value}, SF_FLOAT64, dtype);
}

sf_value sf_integer(sf_graph *graph, sf_dtype dtype, int64_t value) {
  return converted(graph, (sf_scalar){.integer = value}, SF_INT64, dtype);
}

sf_value sf_filled(sf_graph *graph, sf_dtype dtype, int64_t value, int rank, const sf_sym *sizes) {
  return sf_expand(graph, sf_integer(graph, dtype, value), rank, sizes);
}

sf_value sf_size_value(sf_graph *graph, sf_sym size) {
  return sf_add_node(graph, &(sf_node){.op = SF_OP_SIZE, .dtype = SF_INT64, .size = size});
}

sf_value sf_iota(sf_graph *graph, sf_sym length) {
  if (!sf_valid_shape(graph, "iota", 1, &length)) return sf_no_value();
  return sf_add_node(graph,
                     &(sf_node){.op = SF_OP_IOTA, .dtype = SF_INT64, .rank = 1, .sizes = &length});
}

static bool valid_kind(sf_graph *graph, sf_op op, sf_dtype dtype) {
  const sf_op_info *info = sf_op_describe(op);
  return info->kinds & sf_dtype_kind(dtype) ||
         sf_reject(graph, SF_ERR_DTYPE, "%s is not defined on %s. Cast to %s type first.",
                   info->name, sf_dtype_name(dtype),
                   info->kinds & SF_KIND_FLOAT ? "a float" : "a signed integer");
}

static bool valid_operands(sf_graph *graph, sf_op op, int count, const sf_value *operands) {
  const sf_op_info *info = sf_op_describe(op);
  if (!(info->flags & SF_POINTWISE) || op == SF_OP_CAST || op == SF_OP_BITCAST ||
      op == SF_OP_CHECKED)
    return sf_reject(graph, SF_ERR_INVALID,
                     "%s is not a plain pointwise operator. Build it with its own function.",
                     info->name);
  if (count != info->operands || !operands)
    return sf_reject(graph, SF_ERR_INVALID, "%s takes %d operand%s, not %d", info->name,
                     info->operands, info->operands == 1 ? "" : "s", operands ? count : 0);
  for (int i = 0; i < count; i++)
    if (!sf_operand(graph, info->name, operands[i])) return false;
  sf_dtype first = sf_value_dtype(graph, operands[0]);
  if (op == SF_OP_SELECT && first != SF_BOOL)
    return sf_reject(graph, SF_ERR_DTYPE,
                     "select: the condition is %s, not bool. Compare it with zero.",
                     sf_dtype_name(first));
  sf_dtype dtype = sf_value_dtype(graph, operands[count - 1]);
  return sf_same_dtype(graph, info->name, sf_value_dtype(graph, operands[op == SF_OP_SELECT]),
                       dtype) &&
         valid_kind(graph, op, dtype);
}

/* On each axis, the first size that is not provably 1. */
static int common_shape(sf_graph *graph, int count, const sf_value *operands, sf_sym *out_sizes) {
  int rank = 0;
  for (int i = 0; i < count; i++) rank = (int)sf_max(rank, sf_value_rank(graph, operands[i]));
  sf_sym one = sf_literal(graph, 1);
  for (int axis = 0; axis < rank; axis++) out_sizes[axis] = one;
  for (int i = 0; i < count; i++) {
    const sf_node *operand = sf_node_of(graph, operands[i]);
    sf_sym *aligned = out_sizes + rank - operand->rank;
    for (int axis = 0; axis < operand->rank; axis++) {
      sf_sym size = operand->sizes[axis];
      if (sf_sym_same(size, one) || sf_sym_same(size, aligned[axis])) continue;
      if (sf_proved_equal(graph, aligned[axis], one)) aligned[axis] = size;
    }
  }
  return rank;
}

sf_value sf_apply(sf_graph *graph, sf_op op, int count, const sf_value *operands) {
  if (!valid_operands(graph, op, count, operands)) return sf_no_value();
  if (op == SF_OP_COPY) return operands[0];
  const sf_op_info *info = sf_op_describe(op);
  sf_sym sizes[SF_MAX_RANK];
  sf_value expanded[3];
  int rank = common_shape(graph, count, operands, sizes);
  for (int i = 0; i < count; i++)
    expanded[i] = sf_broadcast(graph, info->name, operands[i], rank, sizes);
  sf_dtype dtype = info->flags & SF_COMPARES ? SF_BOOL : sf_value_dtype(graph, operands[count - 1]);
  sf_node node = sf_node_on(graph, op, expanded, rank, sizes);
  node.dtype = dtype;
  node.operand_count = count;
  return sf_add_node(graph, &node);
}

sf_value sf_unary(sf_graph *graph, sf_op op, sf_value x) { return sf_apply(graph, op, 1, &x); }

sf_value sf_binary(sf_graph *graph, sf_op op, sf_value a, sf_value b) {
  return sf_apply(graph, op, 2, (sf_value[]){a, b});
}

sf_value sf_select(sf_graph *graph, sf_value condition, sf_value a, sf_value b) {
  return sf_apply(graph, SF_OP_SELECT, 3, (sf_value[]){condition, a, b});
}

static sf_value retyped(sf_graph *graph, sf_op op, sf_value x, sf_dtype dtype) {
  const char *who = sf_op_describe(op)->name;
  const sf_node *from = sf_operand(graph, who, x);
  if (!from || !sf_valid_dtype(graph, who, dtype)) return sf_no_value();
  if (from->dtype == dtype) return x;
  if (!valid_kind(graph, op, from->dtype) || !valid_kind(graph, op, dtype)) return sf_no_value();
  if (op == SF_OP_BITCAST && sf_dtype_bytes(from->dtype) != sf_dtype_bytes(dtype))
    return sf_refuse(graph, SF_ERR_DTYPE, "bitcast: %s and %s differ in width. Use a cast.",
                     sf_dtype_name(from->dtype), sf_dtype_name(dtype));
  sf_node node = sf_node_on(graph, op, &x, from->rank, from->sizes);
  node.dtype = dtype;
  return sf_add_node(graph, &node);
}

sf_value sf_cast(sf_graph *graph, sf_value x, sf_dtype dtype) {
  return retyped(graph, SF_OP_CAST, x, dtype);
}

sf_value sf_bitcast(sf_graph *graph, sf_value x, sf_dtype dtype) {
  return retyped(graph, SF_OP_BITCAST, x, dtype);
}
