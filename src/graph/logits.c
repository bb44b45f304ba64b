/* logits.c: following the columns of a matmul's result through the graph. */
#include "graph/logits.h"

#include "graph/products/products.h"
#include "shapefuse/gradient.h"

int64_t sf_fewest_recomputed_rows(int64_t columns, int64_t depth) {
  enum { FEWEST_COLUMNS = 1 << 14, FEWEST_ELEMENTS = 1 << 25, TIMES_THE_INPUT = 4 };
  if (columns < FEWEST_COLUMNS || columns / TIMES_THE_INPUT < depth) return INT64_MAX;
  return sf_ceildiv(FEWEST_ELEMENTS, columns);
}

static bool is_plain_matmul(const sf_node *node) {
  return node->op == SF_OP_MATMUL && node->call->results->rank == 2 &&
         sf_is_float(node->call->results->dtype) && !node->library_call->product.has_open_strides &&
         !node->library_call->product.matmul.host_kernel &&
         node->library_call->product.operands >> SF_BIAS <= 1;
}

static bool may_be_large(const sf_graph *graph, const sf_node *matmul) {
  const sf_sym *sizes = matmul->call->results->sizes;
  sf_sym depth = sf_value_sizes(graph, matmul->operands[SF_LEFT])[1];
  int64_t rows = sf_fewest_recomputed_rows(sf_sym_estimate(graph->env, sizes[1]),
                                           sf_sym_estimate(graph->env, depth));
  return rows < INT64_MAX && sf_sym_range(graph->env, sizes[0]).max >= rows;
}

typedef struct {
  const sf_graph *graph;
  sf_logits *logits;
  bool has_softmax, has_matmul;
} follower;

static sf_logit_use use_of(const follower *f, sf_value x) {
  int place = (int)x.id - f->logits->first;
  return place < 0 ? (sf_logit_use){.kind = SF_APART} : f->logits->uses[place];
}

static bool is_same_along(const sf_graph *graph, sf_value x, int axis) {
  const sf_node *node = sf_node_of(graph, x);
  return node->op == SF_OP_EXPAND &&
         sf_sym_is(graph->env, sf_value_sizes(graph, node->operands[0])[axis], 1);
}

static bool follow_pointwise(follower *f, const sf_node *node, sf_logit_use *use) {
  for (int i = 0; i < node->operand_count; i++) {
    sf_logit_use other = use_of(f, node->operands[i]);
    if (other.kind == SF_BY_COLUMN && other.axis != use->axis) return false;
    use->is_shifted |= other.kind == SF_BY_COLUMN && other.is_shifted;
  }
  use->is_shifted |= node->op == SF_OP_SUB && is_same_along(f->graph, node->operands[1], use->axis);
  f->has_softmax |= node->op == SF_OP_EXP && use->is_shifted;
  return true;
}

static bool follow_matmul(follower *f, const sf_node *node, int slot, sf_logit_use *use) {
  if (!is_plain_matmul(node) || node->operand_count > SF_BIAS ||
      use_of(f, node->operands[!slot]).kind != SF_APART)
    return false;
  use->kind = use->axis == slot ? SF_JOINED : SF_ADDED;
  return f->has_matmul = true;
}

/* `use` starts as that of the operand in this slot. False if the node mixes the columns. */
static bool follow(follower *f, const sf_node *node, int slot, sf_logit_use *use) {
  const sf_node *from = sf_node_of(f->graph, node->operands[slot]);
  sf_env *env = f->graph->env;
  int axis = use->axis;
  switch (node->op) {
  case SF_OP_MATMUL: return follow_matmul(f, node, slot, use);
  case SF_OP_RESHAPE:
    if (axis) use->axis = node->rank - 1;
    return node->rank && (!axis || axis == from->rank - 1) &&
           sf_sym_equal(env, from->sizes[axis], node->sizes[use->axis]);
  case SF_OP_SLICE:
    return sf_sym_is(env, node->slice.step[axis], 1) &&
           sf_sym_equal(env, from->sizes[axis], node->sizes[axis]);
  case SF_OP_PAD:
    return sf_sym_is(env, node->before[axis], 0) &&
           sf_sym_equal(env, from->sizes[axis], node->sizes[axis]);
  case SF_OP_PERMUTE:
    for (use->axis = 0; node->order[use->axis] != axis;) use->axis++;
    return true;
  case SF_OP_REDUCE:
    use->kind = SF_JOINED;
    use->axis -= __builtin_popcount(node->reduce.axes & ((1U << axis) - 1));
    return !(node->reduce.axes >> axis & 1);
  default: return sf_op_describe(node->op)->flags & SF_POINTWISE && follow_pointwise(f, node, use);
  }
}

static bool visit(follower *f, int id, bool is_in_forward) {
  const sf_node *node = &f->graph->nodes.items[id];
  sf_logit_use *use = &f->logits->uses[id - f->logits->first];
  if (node->op == SF_OP_RESULT) {
    *use = use_of(f, node->operands[0]);
    return true;
  }
  int slot = -1;
  for (int i = node->operand_count - 1; i >= 0; i--) {
    if (use_of(f, node->operands[i]).kind == SF_BY_COLUMN) slot = i;
    if (use_of(f, node->operands[i]).kind > SF_BY_COLUMN) use->kind = SF_LATER;
  }
  if (slot < 0) return true;
  if (is_in_forward && !slot &&
      (node->op == SF_OP_REDUCE || node->op == SF_OP_ARG_REDUCE || node->op == SF_OP_GATHER))
    return true;
  if (use->kind == SF_LATER || (is_in_forward && node->op == SF_OP_MATMUL)) return false;
  *use = use_of(f, node->operands[slot]);
  if (!follow(f, node, slot, use)) return false;
  if (use->kind != SF_BY_COLUMN) f->logits->last = id + (node->op == SF_OP_MATMUL);
  return true;
}

bool sf_find_logits(sf_arena *arena, const sf_graph *graph, int matmul, const bool *live,
                    const bool *in_forward, sf_logits *out_logits) {
  const sf_node *nodes = graph->nodes.items;
  if (!live[matmul] || !is_plain_matmul(&nodes[matmul]) || !may_be_large(graph, &nodes[matmul]))
    return false;
  *out_logits = (sf_logits){matmul, 0, SF_NEW(arena, sf_logit_use, graph->nodes.count - matmul)};
  out_logits->uses[0] = (sf_logit_use){SF_BY_COLUMN, .axis = 1};
  follower f = {.graph = graph, .logits = out_logits};
  for (int id = matmul + 1; id < graph->nodes.count; id++)
    if (live[id] && !visit(&f, id, in_forward && in_forward[id])) return false;
  for (int i = 0; i < graph->outcomes.count; i++)
    if (use_of(&f, graph->outcomes.items[i].value).kind == SF_BY_COLUMN) return false;
  for (int i = 0; i < graph->write_backs.count; i++)
    if (use_of(&f, graph->write_backs.items[i].value).kind == SF_BY_COLUMN) return false;
  return f.has_softmax && f.has_matmul;
}
