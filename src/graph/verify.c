/* What every pass may assume of a graph, and must leave true. */
#include "base/verify.h"
#include "graph/graph.h"

static sf_status verify_size(const sf_graph *graph, const sf_node *node, int axis, sf_sym wanted,
                             sf_error *err) {
  SF_ENSURE(err, sf_sym_equal(graph->env, node->sizes[axis], wanted),
            "axis %d has size %s, and should have %s", axis,
            sf_sym_text(graph->env, node->sizes[axis]), sf_sym_text(graph->env, wanted));
  return SF_OK;
}

/* That a node has its operand's axes, but for those `dropped`. */
static sf_status verify_shape(const sf_graph *graph, const sf_node *node, const sf_node *from,
                              uint32_t dropped, sf_error *err) {
  SF_ENSURE(err, !(dropped >> from->rank) && node->rank == from->rank - __builtin_popcount(dropped),
            "rank %d does not follow from rank %d", node->rank, from->rank);
  for (int axis = 0, kept = 0; axis < from->rank; axis++)
    if (!(dropped >> axis & 1)) SF_TRY(verify_size(graph, node, kept++, from->sizes[axis], err));
  return SF_OK;
}

static sf_status verify_pointwise(const sf_graph *graph, const sf_node *node, sf_error *err) {
  sf_dtype dtypes[3] = {0};
  for (int i = 0; i < node->operand_count; i++) {
    SF_TRY(verify_shape(graph, node, sf_node_of(graph, node->operands[i]), 0, err));
    dtypes[i] = sf_node_of(graph, node->operands[i])->dtype;
  }
  return sf_verify_pointwise(node->op, node->dtype, node->operand_count, dtypes, err);
}

static sf_status verify_view(const sf_graph *graph, const sf_node *node, const sf_node *from,
                             sf_error *err) {
  SF_ENSURE(err, node->dtype == from->dtype, "a view changes the dtype");
  if (node->op == SF_OP_RESHAPE || node->op == SF_OP_STRIDED) return SF_OK;
  SF_ENSURE(err, node->rank == from->rank, "the rank changes");
  uint32_t taken = 0;
  for (int axis = 0; axis < node->rank && node->op != SF_OP_SLICE; axis++) {
    int source = node->op == SF_OP_PERMUTE ? node->order[axis] : axis;
    SF_ENSURE(err, source >= 0 && source < node->rank && !(taken >> source & 1),
              "the order is not a permutation");
    taken |= 1U << source;
    if (node->op == SF_OP_PERMUTE || !sf_sym_is(graph->env, from->sizes[source], 1))
      SF_TRY(verify_size(graph, node, axis, from->sizes[source], err));
  }
  return SF_OK;
}

static sf_status verify_reduction(const sf_graph *graph, const sf_node *node, const sf_node *from,
                                  sf_error *err) {
  SF_ENSURE(err, node->reduce.axes, "it combines along no axis");
  SF_ENSURE(err, node->dtype == (node->op == SF_OP_ARG_REDUCE ? SF_INT64 : from->dtype),
            "it gives %s for %s", sf_dtype_name(node->dtype), sf_dtype_name(from->dtype));
  return verify_shape(graph, node, from, node->op == SF_OP_SCAN ? 0 : node->reduce.axes, err);
}

static sf_status verify_node(const sf_graph *graph, uint32_t id, sf_error *err) {
  const sf_node *node = &graph->nodes.items[id];
  const sf_op_info *info = sf_op_describe(node->op);
  SF_ENSURE(err, node->rank >= 0 && node->rank <= SF_MAX_RANK, "the rank is %d", node->rank);
  SF_ENSURE(err, info->operands < 0 || node->operand_count == info->operands, "it has %d operands",
            node->operand_count);
  for (int axis = 0; axis < node->rank; axis++)
    SF_ENSURE(err, node->sizes[axis].id, "axis %d has no size", axis);
  for (int i = 0; i < node->operand_count; i++)
    SF_ENSURE(err, node->operands[i].id && node->operands[i].id < id,
              "operand %d does not come before it", i);
  if (!node->operand_count) return SF_OK;
  const sf_node *from = sf_node_of(graph, node->operands[0]);
  if (info->flags & SF_POINTWISE) return verify_pointwise(graph, node, err);
  if (info->flags & SF_VIEW) return verify_view(graph, node, from, err);
  if (node->op == SF_OP_LAYOUT || node->op == SF_OP_SCATTER)
    return verify_shape(graph, node, from, 0, err);
  if (node->op == SF_OP_REDUCE || node->op == SF_OP_ARG_REDUCE || node->op == SF_OP_SCAN)
    return verify_reduction(graph, node, from, err);
  return SF_OK;
}

static bool is_value(const sf_graph *graph, sf_value value) {
  return value.id && value.id < (uint32_t)graph->nodes.count;
}

sf_status sf_verify_graph(const sf_graph *graph, sf_error *err) {
  for (uint32_t id = 1; id < (uint32_t)graph->nodes.count; id++)
    SF_TRY_AT(err, verify_node(graph, id, err), "node %" PRIu32 " (%s)", id,
              sf_op_describe(graph->nodes.items[id].op)->name);
  for (int i = 0; i < graph->outcomes.count; i++) {
    const sf_outcome *outcome = &graph->outcomes.items[i];
    SF_ENSURE(err, outcome->kind != SF_OUT_TENSOR || is_value(graph, outcome->value),
              "output %d is not a node", i);
  }
  for (int i = 0; i < graph->write_backs.count; i++) {
    sf_write_back update = graph->write_backs.items[i];
    SF_ENSURE(err,
              is_value(graph, update.value) && is_value(graph, update.input) &&
                  sf_node_of(graph, update.input)->op == SF_OP_INPUT,
              "update %d does not put a node in an input", i);
    SF_TRY_AT(err,
              verify_shape(graph, sf_node_of(graph, update.input), sf_node_of(graph, update.value),
                           0, err),
              "update %d", i);
  }
  return SF_OK;
}
