#include "graph/softmax.h"

#include "device/target.h"
#include "runtime/tiles/tiles.h"
#include "shapefuse/gradient.h"

enum { FARTHEST_LOOK = 64 };

bool sf_is_stored_by_rows(sf_graph *graph, const sf_node *node) {
  sf_sym dense[SF_MAX_RANK];
  sf_row_major(graph, node->rank, node->sizes, dense);
  bool is_dense = true;
  for (int axis = 0; is_dense && axis < node->rank; axis++) {
    sf_sym stride = node->memory.strides[axis];
    is_dense = sf_proved_equal(graph, stride, dense[axis]) ||
               sf_proved_equal(graph, node->sizes[axis], sf_literal(graph, 1));
  }
  return is_dense;
}

sf_value sf_before_reshaping(const sf_copying *copying, const sf_graph *graph, sf_value x) {
  sf_graph *to = copying->to;
  const sf_node *node = sf_node_of(graph, x);
  bool keeps_order = node->op == SF_OP_RESHAPE || node->op == SF_OP_COPY ||
                     node->op == SF_OP_LAYOUT || node->op == SF_OP_PERMUTE;
  for (int axis = 0, last = -1; node->op == SF_OP_PERMUTE && axis < node->rank; axis++) {
    if (sf_proved_equal(to, node->sizes[axis], sf_literal(to, 1))) continue;
    keeps_order &= node->order[axis] > last;
    last = node->order[axis];
  }
  if (node->op == SF_OP_STRIDED) {
    const sf_node *base = sf_node_of(graph, node->operands[0]);
    keeps_order = sf_sym_is(to->env, node->memory.offset, 0) && sf_is_stored_by_rows(to, node) &&
                  sf_is_stored_by_rows(to, base) &&
                  sf_proved_equal(to, sf_element_count(to, node->rank, node->sizes),
                                  sf_element_count(to, base->rank, base->sizes));
  }
  return keeps_order ? node->operands[0] : sf_no_value();
}

bool sf_reduces_rows(const sf_node *node, sf_op combine) {
  return node->op == SF_OP_REDUCE && node->reduce.combine == combine &&
         node->reduce.axes == 1U << node->rank;
}

sf_value sf_row_reduction(const sf_copying *copying, sf_value x, sf_op combine) {
  const sf_node *node = sf_node_of(copying->from, x);
  while (node->op == SF_OP_EXPAND || node->op == SF_OP_COPY)
    node = sf_node_of(copying->from, node->operands[0]);
  if (node->op != SF_OP_RESHAPE) return sf_no_value();
  const sf_node *reduction = sf_node_of(copying->from, node->operands[0]);
  bool matches = sf_reduces_rows(reduction, combine) && reduction->rank == node->rank - 1;
  for (int axis = 0; matches && axis < reduction->rank; axis++)
    matches = sf_proved_equal(copying->to, node->sizes[axis], reduction->sizes[axis]);
  return matches ? node->operands[0] : sf_no_value();
}

sf_value sf_subtracted_top(const sf_copying *copying, sf_value x) {
  const sf_node *node = sf_node_of(copying->from, x);
  if (node->op != SF_OP_SUB) return sf_no_value();
  sf_value top = sf_row_reduction(copying, node->operands[1], SF_OP_MAXIMUM);
  return top.id && sf_node_of(copying->from, top)->operands[0].id == node->operands[0].id
             ? top
             : sf_no_value();
}

bool sf_find_softmax(const sf_copying *copying, sf_value total, sf_softmax *out_softmax) {
  const sf_graph *from = copying->from;
  if (!sf_reduces_rows(sf_node_of(from, total), SF_OP_ADD)) return false;
  sf_value weights = sf_node_of(from, total)->operands[0];
  if (sf_node_of(from, weights)->op != SF_OP_EXP) return false;
  sf_value top = sf_subtracted_top(copying, sf_node_of(from, weights)->operands[0]);
  if (top.id) *out_softmax = (sf_softmax){sf_node_of(from, top)->operands[0], top, weights, total};
  return top.id;
}

/* A bias is taken only with a stack of matrices: with one, this is more likely a linear layer. */
static bool may_give_scores(const sf_node *node) {
  return node->op == SF_OP_MATMUL && (node->operand_count == 2 || node->call->results->rank > 2);
}

static sf_value look_behind(const sf_copying *copying, sf_value x, const bool *stops, int *looks) {
  const sf_node *node = sf_node_of(copying->from, x);
  sf_value found = {0};
  if (stops && stops[x.id]) return found;
  if (node->op == SF_OP_RESULT)
    return may_give_scores(sf_node_of(copying->from, node->operands[0])) ? x : found;
  if (!(sf_op_describe(node->op)->flags & SF_POINTWISE) &&
      !sf_before_reshaping(copying, copying->from, x).id)
    return found;
  for (int i = 0; i < node->operand_count && !found.id && --*looks > 0; i++)
    found =
        look_behind(copying, node->operands[(i + (node->op == SF_OP_SELECT)) % node->operand_count],
                    stops, looks);
  return found;
}

sf_value sf_product_behind(const sf_copying *copying, sf_value x, const bool *stops) {
  return look_behind(copying, x, stops, &(int){FARTHEST_LOOK});
}

static bool keeps_to_scores(const sf_copying *copying, sf_value x, const sf_softmax *softmax) {
  const sf_node *node = sf_node_of(copying->from, x);
  if (node->op == SF_OP_REDUCE) return x.id == softmax->top.id || x.id == softmax->total.id;
  return sf_op_describe(node->op)->flags & SF_POINTWISE || node->op == SF_OP_EXPAND ||
         sf_before_reshaping(copying, copying->from, x).id;
}

bool sf_has_attention_loop(const sf_machine *machine, sf_dtype dtype) {
  return machine->is_cuda ? machine->arch == 90 && sf_is_half(dtype) : dtype == SF_FLOAT32;
}

bool sf_has_tuned_backward(const sf_machine *machine, sf_dtype dtype, int64_t width) {
  uint32_t loops;
  sf_error ignored;
  if (!sf_has_attention_loop(machine, dtype)) return false;
  return !machine->is_cuda ||
         (width <= SF_WIDEST_BACKWARD && sf_allowed_loops(&loops, &ignored) == SF_OK && loops);
}

bool sf_generates_attention(sf_device device, sf_dtype dtype, int64_t width) {
  const sf_machine *machine;
  sf_error ignored;
  return sf_machine_open(device, &machine, &ignored) == SF_OK &&
         sf_has_tuned_backward(machine, dtype, width);
}

int64_t sf_likely_width(const sf_copying *copying, sf_value x) {
  const sf_node *node = sf_node_of(copying->from, x);
  return sf_sym_estimate(copying->to->env, node->sizes[node->rank - 1]);
}

/* As by dropout, which a GPU's loops lack. */
static bool changes_weights(const sf_graph *graph, const sf_node *node, const sf_softmax *softmax) {
  bool has_weights = node->operand_count && node->operands[0].id == softmax->weights.id;
  return !has_weights && (node->op == SF_OP_MUL || node->op == SF_OP_DIV) &&
         node > sf_node_of(graph, softmax->total);
}

void sf_mark_attention(const sf_copying *copying, sf_device device, sf_value total,
                       const bool *in_forward, bool *marked) {
  const sf_graph *from = copying->from;
  sf_softmax softmax;
  if (!in_forward[total.id] || !sf_find_softmax(copying, total, &softmax)) return;
  sf_value product = sf_product_behind(copying, softmax.scores, NULL);
  if (!product.id) return;
  const sf_node *first = sf_node_of(from, sf_node_of(from, product)->operands[0]);
  int64_t width = sf_likely_width(copying, first->operands[0]);
  bool is_on_gpu = sf_is_half(sf_value_dtype(from, product));
  bool *follows = SF_NEW(copying->scratch, bool, from->nodes.count);
  int matmuls = 0;
  follows[product.id] = true;
  for (sf_value x = {product.id + 1}; x.id < (uint32_t)from->nodes.count; x.id++) {
    const sf_node *node = sf_node_of(from, x);
    for (int i = 0; in_forward[x.id] && i < node->operand_count; i++) {
      if (!follows[node->operands[i].id]) continue;
      if (node->op == SF_OP_MATMUL && node->operand_count == 2 && !i)
        matmuls++, width = sf_max(width, sf_likely_width(copying, node->operands[1]));
      else if (!(follows[x.id] = keeps_to_scores(copying, x, &softmax)) ||
               (is_on_gpu && changes_weights(from, node, &softmax)))
        return;
    }
  }
  for (int i = 0; i < from->outcomes.count; i++)
    if (follows[from->outcomes.items[i].value.id]) return;
  if (matmuls != 1 || !sf_generates_attention(device, sf_value_dtype(from, product), width)) return;
  for (int id = 1; id < from->nodes.count; id++) marked[id] |= follows[id];
}
