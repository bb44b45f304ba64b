/* rewrite_pointwise.c: rules for pointwise operators. */
#include "base/scalar.h"
#include "graph/rewrite.h"

#include <math.h>

static bool constant_of(const sf_graph *graph, sf_value x, sf_scalar *out_value) {
  const sf_node *node = sf_node_of(graph, sf_repeated_value(graph, x));
  *out_value = node->constant;
  return node->op == SF_OP_CONSTANT;
}

/* Compares bit patterns, so 0 and -0 differ. */
static bool is_constant(const sf_graph *graph, sf_value x, double value) {
  sf_scalar found,
      wanted = sf_scalar_cast((sf_scalar){.real = value}, SF_FLOAT64, sf_value_dtype(graph, x));
  return constant_of(graph, x, &found) && found.integer == wanted.integer;
}

static sf_value with_operands(sf_graph *graph, sf_node node, const sf_value *operands) {
  node.operands = operands;
  return sf_add_node(graph, &node);
}

static bool fold(sf_graph *graph, const sf_node *node, sf_value *out) {
  sf_scalar values[3] = {{0}};
  for (int i = 0; i < node->operand_count; i++)
    if (!constant_of(graph, node->operands[i], &values[i])) return false;
  sf_dtype from = sf_value_dtype(graph, node->operands[node->operand_count - 1]);
  sf_scalar result = sf_scalar_apply(node->op, from, node->dtype, values);
  /* A constant does not keep a NaN's payload. */
  if (node->op == SF_OP_BITCAST && sf_is_float(node->dtype) && isnan(result.real)) return false;
  return sf_becomes(out, sf_stretch(graph, sf_constant(graph, node->dtype, result), node));
}

static bool compute_once(sf_graph *graph, const sf_node *node, sf_value *out) {
  sf_value repeated[3];
  for (int i = 0; i < node->operand_count; i++) {
    repeated[i] = sf_repeated_value(graph, node->operands[i]);
    if (!repeated[i].id) return false;
  }
  sf_node single = *node;
  single.rank = 0;
  return node->rank &&
         sf_becomes(out, sf_stretch(graph, with_operands(graph, single, repeated), node));
}

/* Leaves out the axes on which every operand is stretched. */
static bool compute_before_expand(sf_graph *graph, const sf_node *node, sf_value *out) {
  sf_value operands[3];
  for (int i = 0; i < node->operand_count; i++)
    operands[i] = sf_unexpanded(graph, node->operands[i]);
  sf_sym sizes[SF_MAX_RANK];
  bool shrinks = false;
  for (int axis = 0; axis < node->rank; axis++) {
    bool is_shared = !sf_sym_is(graph->env, node->sizes[axis], 1);
    for (int i = 0; i < node->operand_count; i++)
      is_shared &= sf_sym_is(graph->env, sf_value_sizes(graph, operands[i])[axis], 1);
    sizes[axis] = is_shared ? sf_literal(graph, 1) : node->sizes[axis];
    shrinks |= is_shared;
  }
  if (!shrinks) return false;
  sf_node small = *node;
  small.sizes = sizes;
  for (int i = 0; i < node->operand_count; i++)
    operands[i] = sf_stretch(graph, operands[i], &small);
  return sf_becomes(out, sf_stretch(graph, with_operands(graph, small, operands), node));
}

static bool holds_every_value(sf_dtype wide, sf_dtype narrow) {
  if (narrow == SF_BOOL) return true;
  if (sf_dtype_bytes(wide) <= sf_dtype_bytes(narrow)) return false;
  return sf_is_float(wide) || !sf_is_float(narrow);
}

/* Whether x is a reshaped or permuted cast, which a cast to `dtype` takes back. */
static bool undoes_cast(sf_graph *graph, sf_value x, sf_dtype dtype, sf_value *out) {
  sf_node node = *sf_node_of(graph, x);
  if (node.op == SF_OP_CAST)
    return sf_value_dtype(graph, node.operands[0]) == dtype &&
           holds_every_value(node.dtype, dtype) && sf_becomes(out, node.operands[0]);
  sf_value narrow;
  if ((node.op != SF_OP_RESHAPE && node.op != SF_OP_PERMUTE) ||
      !undoes_cast(graph, node.operands[0], dtype, &narrow))
    return false;
  node.dtype = dtype;
  return sf_becomes(out, with_operands(graph, node, &narrow));
}

static bool rewrite_cast(sf_graph *graph, const sf_node *node, const sf_node *from, sf_value *out) {
  if (from->op != SF_OP_CAST) return undoes_cast(graph, node->operands[0], node->dtype, out);
  sf_dtype first = sf_value_dtype(graph, from->operands[0]);
  /* An integer wraps, where the same number as a float is out of range. */
  bool may_wrap = sf_dtype_kind(first) & SF_KIND_INTEGER && sf_is_float(from->dtype) &&
                  sf_dtype_kind(node->dtype) & SF_KIND_INTEGER && node->dtype != first;
  return holds_every_value(from->dtype, first) && !may_wrap &&
         sf_becomes(out, sf_cast(graph, from->operands[0], node->dtype));
}

/* Whether `x op y` is x. */
static bool is_neutral(const sf_graph *graph, sf_op op, sf_value y) {
  switch (op) {
  case SF_OP_ADD: return is_constant(graph, y, -0.0);
  case SF_OP_SUB:
  case SF_OP_OR:
  case SF_OP_XOR:
  case SF_OP_SHIFT_LEFT:
  case SF_OP_SHIFT_RIGHT: return is_constant(graph, y, 0);
  case SF_OP_MUL:
  case SF_OP_DIV:
  case SF_OP_POW: return is_constant(graph, y, 1);
  case SF_OP_AND: return is_constant(graph, y, -1);
  default: return false;
  }
}

/* Dividing by a power of two is multiplying by its reciprocal, if the dtype holds that. */
static bool divide_by_product(sf_graph *graph, const sf_node *node, sf_value *out) {
  sf_scalar divisor;
  int exponent;
  if (!sf_is_float(node->dtype) || !constant_of(graph, node->operands[1], &divisor) ||
      fabs(frexp(divisor.real, &exponent)) != 0.5)
    return false;
  sf_scalar factor = sf_scalar_apply(SF_OP_RECIPROCAL, node->dtype, node->dtype, &divisor);
  return factor.real * divisor.real == 1 &&
         sf_becomes(out, sf_binary(graph, SF_OP_MUL, node->operands[0],
                                   sf_constant(graph, node->dtype, factor)));
}

static bool rewrite_binary(sf_graph *graph, const sf_node *node, sf_value *out) {
  sf_op op = node->op;
  sf_value a = node->operands[0], b = node->operands[1];
  if (is_neutral(graph, op, b)) return sf_becomes(out, a);
  if (sf_op_describe(op)->flags & SF_COMMUTES && is_neutral(graph, op, a))
    return sf_becomes(out, b);
  if (op == SF_OP_AND || (op == SF_OP_MUL && !sf_is_float(node->dtype))) {
    if (is_constant(graph, a, 0)) return sf_becomes(out, a);
    if (is_constant(graph, b, 0)) return sf_becomes(out, b);
  }
  if (op == SF_OP_POW && is_constant(graph, b, 2))
    return sf_becomes(out, sf_binary(graph, SF_OP_MUL, a, a));
  return op == SF_OP_DIV && divide_by_product(graph, node, out);
}

static bool rewrite_algebra(sf_graph *graph, const sf_node *node, sf_value *out) {
  const sf_node *from = sf_node_of(graph, node->operands[0]);
  sf_scalar condition;
  switch (node->op) {
  case SF_OP_CAST: return rewrite_cast(graph, node, from, out);
  case SF_OP_BITCAST:
    return from->op == SF_OP_BITCAST &&
           sf_becomes(out, sf_bitcast(graph, from->operands[0], node->dtype));
  case SF_OP_NEG:
  case SF_OP_NOT: return from->op == node->op && sf_becomes(out, from->operands[0]);
  case SF_OP_SELECT:
    if (constant_of(graph, node->operands[0], &condition))
      return sf_becomes(out, node->operands[condition.integer ? 1 : 2]);
    return node->operands[1].id == node->operands[2].id && sf_becomes(out, node->operands[1]);
  default: return node->operand_count == 2 && rewrite_binary(graph, node, out);
  }
}

bool sf_rewrite_pointwise(sf_graph *graph, const sf_node *node, sf_value *out_value) {
  if (node->op == SF_OP_COPY) return sf_becomes(out_value, node->operands[0]);
  if (node->op == SF_OP_CHECKED)
    return is_constant(graph, node->operands[1], 1) ? sf_becomes(out_value, node->operands[0])
                                                    : compute_before_expand(graph, node, out_value);
  return fold(graph, node, out_value) || compute_once(graph, node, out_value) ||
         compute_before_expand(graph, node, out_value) || rewrite_algebra(graph, node, out_value);
}
