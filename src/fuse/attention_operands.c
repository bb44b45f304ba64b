/* What both passes of attention read: queries, keys and values, and the scores of a node. */
#include "fuse/attention.h"

#include <math.h>

/* The earliest value of which x is only a copy or a chain of reshapes, with x's own shape. */
static sf_value uncopied(const sf_copying *copying, sf_value x) {
  sf_graph *graph = copying->to;
  sf_shape shape = sf_shape_of(graph, x);
  for (sf_value at = x; at.id; at = sf_before_reshaping(copying, graph, at)) {
    bool is_same = sf_value_rank(graph, at) == shape.rank;
    for (int axis = 0; is_same && axis < shape.rank; axis++)
      is_same = sf_proved_equal(graph, sf_value_sizes(graph, at)[axis], shape.sizes[axis]);
    if (is_same) x = at;
  }
  return x;
}

sf_value sf_unrepeated(const sf_copying *copying, sf_value x) {
  sf_graph *graph = copying->to;
  const sf_node node = *sf_node_of(graph, x), *repeated = &node;
  for (sf_value at = x; at.id; at = sf_before_reshaping(copying, graph, at))
    repeated = sf_node_of(graph, at);
  if (repeated->op != SF_OP_EXPAND || repeated->rank != SF_SCORE_RANK + 1) return x;
  sf_value small = repeated->operands[0];
  const sf_sym *own = sf_value_sizes(graph, small), sizes[] = {own[0], own[1], own[3], own[4]};
  bool matches =
      sf_sym_is(graph->env, own[2], 1) && sf_proved_equal(graph, own[1], repeated->sizes[1]);
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    matches &= axis == SF_HEAD_AXIS || sf_proved_equal(graph, sizes[axis], node.sizes[axis]);
  return matches ? sf_reshape(graph, small, SF_SCORE_RANK, sizes) : x;
}

bool sf_has_inner_heads(sf_graph *graph, sf_value x) {
  const sf_node *node = sf_node_of(graph, x);
  if (node->rank != SF_SCORE_RANK) return false;
  if (node->op == SF_OP_PERMUTE) return node->order[SF_HEAD_AXIS] > node->order[SF_QUERY_AXIS];
  if (!sf_is_stored(node) && node->op != SF_OP_STRIDED)
    return node->operand_count && sf_has_inner_heads(graph, node->operands[0]);
  const sf_sym *strides = node->memory.strides;
  return sf_sym_estimate(graph->env, strides[SF_HEAD_AXIS]) <
         sf_sym_estimate(graph->env, strides[SF_QUERY_AXIS]);
}

/* x in this dtype, if it is in that or a view of something widened from it; otherwise null. */
static sf_value unwidened(sf_graph *graph, sf_value x, sf_dtype dtype) {
  sf_node node = *sf_node_of(graph, x);
  if (node.dtype == dtype) return x;
  if (node.op == SF_OP_CAST)
    return sf_value_dtype(graph, node.operands[0]) == dtype && node.dtype == SF_FLOAT32
               ? node.operands[0]
               : sf_no_value();
  if (!(sf_op_describe(node.op)->flags & SF_VIEW) && node.op != SF_OP_LAYOUT) return sf_no_value();
  sf_value operand = unwidened(graph, node.operands[0], dtype);
  node.operands = &operand;
  node.dtype = dtype;
  return operand.id ? sf_add_node(graph, &node) : operand;
}

sf_value sf_beside_scores(const sf_score_reader *r, sf_value original, sf_dtype dtype) {
  sf_graph *graph = r->copying->to;
  sf_value x = unwidened(graph, r->copying->values[original.id], dtype);
  if (!x.id) return x;
  sf_shape shape = r->shape, own = sf_shape_of(graph, x);
  memcpy(shape.sizes + shape.rank - 2, own.sizes + own.rank - 2, 2 * sizeof *own.sizes);
  return uncopied(r->copying, sf_reshape(graph, x, shape.rank, shape.sizes));
}

static int where_seen(sf_score *score, int is_seen, int x) {
  int unseen = sf_score_real(score, -INFINITY);
  return sf_score_apply(score, SF_OP_SELECT, SF_FLOAT32, is_seen, x, unseen);
}

int sf_read_attention_node(sf_score_reader *r, const sf_product_parts *parts, int *out_scale,
                           sf_value *out_operands) {
  sf_graph *graph = r->copying->to;
  sf_score *score = &r->score;
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++)
    out_operands[slot] = r->copying->values[parts->operands[slot].id];
  r->shape = sf_shape_of(graph, out_operands[SF_QUERY]);
  int last = r->shape.rank - 1;
  sf_sym width = r->shape.sizes[last];
  r->shape.sizes[last] = sf_value_sizes(graph, out_operands[SF_KEY])[last - 1];
  sf_factor given = parts->product.attention.scale;
  int scale = sf_score_constant(score, SF_FLOAT64, (sf_scalar){.real = given.value});
  if (!given.is_given) {
    scale = sf_score_size(r, sf_sym_max(graph->env, width, sf_literal(graph, 1)));
    scale = sf_score_apply(score, SF_OP_CAST, SF_FLOAT64, scale, 0, 0);
    scale = sf_score_apply(score, SF_OP_RSQRT, SF_FLOAT64, scale, 0, 0);
  }
  int x = sf_score_leaf(score, SF_SCORE_PRODUCT);
  *out_scale = sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, scale, 0, 0);
  x = sf_score_apply(score, SF_OP_MUL, SF_FLOAT32, x, *out_scale, 0);
  if (parts->operands[SF_MASK].id) {
    int mask = sf_read_score(r, parts->operands[SF_MASK]);
    x = score->terms[mask].dtype == SF_BOOL
            ? where_seen(score, mask, x)
            : sf_score_apply(score, SF_OP_ADD, SF_FLOAT32, x,
                             sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, mask, 0, 0), 0);
  }
  if (!parts->product.attention.is_causal) return x;
  int key = sf_score_index(score, SF_ALONG_KEYS), query = sf_score_index(score, SF_ALONG_QUERIES);
  return where_seen(score, sf_score_apply(score, SF_OP_LE, SF_BOOL, key, query, 0), x);
}

static bool has_only_diagonals(const sf_graph *graph, sf_value operand) {
  const sf_node *node = sf_node_of(graph, operand);
  return node->op == SF_OP_STRIDED &&
         sf_sym_is(graph->env, node->memory.strides[SF_QUERY_AXIS], -1);
}

/* Booleans are worth summarising, as most leave whole tiles empty or full; on a CPU, only if a few
 * heads share them. */
static bool suits_loop(const sf_score_reader *r, const sf_score_term *matrix) {
  enum { FEWEST_HEADS = 4 };
  const sf_graph *graph = r->copying->to;
  const sf_shape *shape = &r->shape;
  bool is_boolean = matrix->dtype == SF_BOOL;
  if (!r->is_on_cpu) return is_boolean || has_only_diagonals(graph, r->operands[matrix->ref]);
  return is_boolean && !(matrix->axes & SF_ALONG_HEADS) && shape->rank > 2 &&
         sf_sym_estimate(graph->env, shape->sizes[shape->rank - 3]) >= FEWEST_HEADS;
}

bool sf_mask_suits_library(const sf_score_reader *r) {
  for (const sf_score_term *term = r->score.terms; term < r->score.terms + r->score.count; term++)
    if (term->kind == SF_SCORE_OPERAND && (term->axes & SF_ALONG_TILE) == SF_ALONG_TILE &&
        !suits_loop(r, term))
      return true;
  return false;
}
