#include "graph/entropy.h"

#include "graph/rewrite.h"

/* The operand of x if it applies `op`, and otherwise null. */
static sf_value operand_if(const sf_graph *graph, sf_value x, sf_op op, int which) {
  if (!x.id || sf_node_of(graph, x)->op != op) return sf_no_value();
  return sf_node_of(graph, x)->operands[which];
}

static sf_value without_sign(const sf_graph *graph, sf_value x, bool *is_negated) {
  sf_value inside = operand_if(graph, x, SF_OP_NEG, 0);
  *is_negated ^= inside.id != 0;
  return inside.id ? inside : x;
}

/* The reduction over these axes that x spreads back along them, after an `op` if that is no copy.
 */
static sf_value spread_reduction(sf_graph *graph, sf_value x, sf_op op, sf_op combine,
                                 uint32_t axes) {
  if (x.id) x = sf_unexpanded(graph, x);
  if (op != SF_OP_COPY) x = operand_if(graph, x, op, 0);
  sf_value reduction = operand_if(graph, x, SF_OP_RESHAPE, 0);
  if (!reduction.id) return reduction;
  const sf_node *kept = sf_node_of(graph, x), *node = sf_node_of(graph, reduction);
  bool matches = node->op == SF_OP_REDUCE && node->reduce.combine == combine &&
                 node->reduce.axes == axes && kept->rank == sf_value_rank(graph, node->operands[0]);
  for (int axis = 0, at = 0; matches && axis < kept->rank; axis++)
    if (!(axes >> axis & 1)) matches = sf_proved_equal(graph, kept->sizes[axis], node->sizes[at++]);
  return matches ? reduction : sf_no_value();
}

typedef struct {
  sf_value shifted, powers, sum;
} softmax;

static bool is_log_softmax(sf_graph *graph, sf_value x, uint32_t axes, softmax *out) {
  out->shifted = operand_if(graph, x, SF_OP_SUB, 0);
  out->sum =
      spread_reduction(graph, operand_if(graph, x, SF_OP_SUB, 1), SF_OP_LOG, SF_OP_ADD, axes);
  out->powers = operand_if(graph, out->sum, SF_OP_REDUCE, 0);
  sf_value top = spread_reduction(graph, operand_if(graph, out->shifted, SF_OP_SUB, 1), SF_OP_COPY,
                                  SF_OP_MAXIMUM, axes);
  return top.id && operand_if(graph, out->powers, SF_OP_EXP, 0).id == out->shifted.id &&
         operand_if(graph, top, SF_OP_REDUCE, 0).id ==
             operand_if(graph, out->shifted, SF_OP_SUB, 0).id;
}

static bool is_softmax(sf_graph *graph, sf_value x, uint32_t axes, const softmax *of) {
  sf_op op = sf_node_of(graph, x)->op == SF_OP_DIV ? SF_OP_DIV : SF_OP_MUL;
  sf_value sum = spread_reduction(graph, operand_if(graph, x, op, 1),
                                  op == SF_OP_DIV ? SF_OP_COPY : SF_OP_RECIPROCAL, SF_OP_ADD, axes);
  return sum.id == of->sum.id && operand_if(graph, x, op, 0).id == of->powers.id;
}

static sf_value regroup(sf_graph *graph, sf_node reduction, const softmax *of) {
  sf_value weighted = sf_binary(graph, SF_OP_MUL, of->powers, of->shifted);
  reduction.operands = &weighted;
  sf_value mean = sf_binary(graph, SF_OP_DIV, sf_add_node(graph, &reduction), of->sum);
  sf_value total = sf_binary(graph, SF_OP_SUB, mean, sf_unary(graph, SF_OP_LOG, of->sum));
  /* Only a row without elements has a sum of 0. */
  sf_value is_empty = sf_binary(graph, SF_OP_EQ, of->sum, sf_real(graph, reduction.dtype, 0));
  return sf_select(graph, is_empty, of->sum, total);
}

sf_value sf_regrouped_entropy(sf_graph *graph, sf_value total) {
  if (!total.id) return total;
  sf_node node = *sf_node_of(graph, total);
  if (node.op != SF_OP_REDUCE || node.reduce.combine != SF_OP_ADD || sf_is_narrow_float(node.dtype))
    return total;
  bool is_negated = false;
  sf_value product = without_sign(graph, node.operands[0], &is_negated), factors[2];
  for (int side = 0; side < 2; side++)
    factors[side] = without_sign(graph, operand_if(graph, product, SF_OP_MUL, side), &is_negated);
  for (int side = 0; side < 2; side++) {
    softmax found;
    sf_value logs = factors[side], chances = factors[!side];
    if (!is_log_softmax(graph, logs, node.reduce.axes, &found) ||
        (operand_if(graph, chances, SF_OP_EXP, 0).id != logs.id &&
         !is_softmax(graph, chances, node.reduce.axes, &found)))
      continue;
    total = regroup(graph, node, &found);
    return is_negated ? sf_unary(graph, SF_OP_NEG, total) : total;
  }
  return total;
}
