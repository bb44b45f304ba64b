/* A bias by distance, such as one from a table, is worked out once for each diagonal. */
#include "fuse/score_places.h"

enum { NO_DRIFT = INT32_MAX, MOST_VISITS = 512 };

static bool is_in_tile(const sf_score_place *at, int axis) {
  return at->axes[axis] >= at->frame->rank - 2;
}

static int count_tile_axes(const sf_node *node, const sf_score_place *at) {
  int count = 0;
  for (int axis = 0; axis < node->rank; axis++) count += is_in_tile(at, axis);
  return count;
}

static bool is_copy(const sf_node *node) {
  return node->op == SF_OP_COPY || node->op == SF_OP_LAYOUT;
}

/* What a node gains when the query and the key both move on by one, or NO_DRIFT. */
static int drift_of(const sf_score_reader *r, sf_value x, const sf_score_place *at, int *visits) {
  const sf_node *node = sf_node_of(r->copying->from, x);
  sf_score_place inner;
  if (++*visits > MOST_VISITS || (r->has_product && r->has_product[x.id])) return NO_DRIFT;
  if (!count_tile_axes(node, at)) return 0;
  if (node->op == SF_OP_IOTA) return 1;
  if (is_copy(node)) return drift_of(r, node->operands[0], at, visits);
  if (sf_move_through(r, node, at, &inner)) return drift_of(r, node->operands[0], &inner, visits);
  bool is_gather = node->op == SF_OP_GATHER;
  if (!is_gather && !(sf_op_describe(node->op)->flags & SF_POINTWISE)) return NO_DRIFT;
  for (int i = 0; is_gather && i < sf_value_rank(r->copying->from, node->operands[0]); i++)
    if (node->indexing.source[i] != SF_FROM_INDEX && is_in_tile(at, node->indexing.source[i]))
      return NO_DRIFT;
  bool negates = node->op == SF_OP_SUB || node->op == SF_OP_NEG;
  int drift = 0;
  for (int i = is_gather; i < node->operand_count; i++) {
    int own = drift_of(r, node->operands[i], at, visits);
    if (own == NO_DRIFT || (own && !negates && node->op != SF_OP_ADD)) return NO_DRIFT;
    drift += negates && i == node->operand_count - 1 ? -own : own;
  }
  return drift;
}

static sf_sym last_query(const sf_score_reader *r) {
  sf_graph *graph = r->copying->to;
  sf_sym last = sf_sym_sub(graph->env, r->shape.sizes[r->shape.rank - 2], sf_literal(graph, 1));
  return sf_sym_max(graph->env, last, sf_literal(graph, 0));
}

static sf_sym count_diagonals(const sf_score_reader *r) {
  sf_env *env = r->copying->to->env;
  const sf_sym *sizes = r->shape.sizes + r->shape.rank - 2;
  return sf_sym_min(env, sf_sym_add(env, last_query(r), sizes[1]),
                    sf_sym_mul(env, sizes[0], sizes[1]));
}

/* A diagonal is represented by its element in the first row or column. */
static sf_value index_along(const sf_score_reader *r, const sf_score_place *at, int axis) {
  sf_graph *graph = r->copying->to;
  sf_shape shape = *at->frame;
  int own = at->axes[axis];
  sf_value index = sf_integer(graph, SF_INT64, 0);
  if (is_in_tile(at, axis)) {
    sf_value ahead = sf_binary(graph, SF_OP_SUB, sf_iota(graph, count_diagonals(r)),
                               sf_size_value(graph, last_query(r)));
    if (own < shape.rank - 1) ahead = sf_unary(graph, SF_OP_NEG, ahead);
    index = sf_binary(graph, SF_OP_MAXIMUM, ahead, index);
  } else if (own != SF_NO_AXIS) {
    for (int i = own + 1; i < shape.rank; i++) shape.sizes[i] = sf_literal(graph, 1);
    index =
        sf_reshape(graph, sf_iota(graph, shape.sizes[own]), shape.rank - own, shape.sizes + own);
  }
  return sf_binary(graph, SF_OP_ADD, index, sf_size_value(graph, at->starts[axis]));
}

static sf_value restated(const sf_score_reader *r, sf_value x, const sf_score_place *at);

/* Of the shape that the operands broadcast to, with an element for each diagonal. */
static sf_shape shape_for(const sf_score_reader *r, const sf_score_place *at,
                          const sf_value *operands, int count) {
  sf_graph *graph = r->copying->to;
  sf_shape shape = *at->frame;
  for (int axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = sf_literal(graph, 1);
  for (int i = 0; i < count; i++) {
    sf_shape own = sf_shape_of(graph, operands[i]);
    for (int axis = 1; axis <= own.rank; axis++)
      if (!sf_sym_is(graph->env, own.sizes[own.rank - axis], 1))
        shape.sizes[shape.rank - axis] = own.sizes[own.rank - axis];
  }
  shape.sizes[shape.rank - 1] = count_diagonals(r);
  return shape;
}

static sf_value restated_gather(const sf_score_reader *r, const sf_node *node,
                                const sf_score_place *at) {
  sf_value table = r->copying->values[node->operands[0].id], indices[SF_MAX_RANK];
  sf_subscript subscripts[SF_MAX_RANK];
  int rank = sf_value_rank(r->copying->to, table);
  for (int i = 0, next = 1; i < rank; i++) {
    int axis = node->indexing.source[i];
    indices[i] =
        axis == SF_FROM_INDEX ? restated(r, node->operands[next++], at) : index_along(r, at, axis);
    if (!indices[i].id) return indices[i];
    subscripts[i] = (sf_subscript){.index = indices[i]};
  }
  sf_shape shape = shape_for(r, at, indices, rank);
  return sf_gather(r->copying->to, table, subscripts, shape.rank, shape.sizes, node->indexing.wrap);
}

static sf_value restated(const sf_score_reader *r, sf_value x, const sf_score_place *at) {
  const sf_node *node = sf_node_of(r->copying->from, x);
  sf_graph *graph = r->copying->to;
  sf_score_place inner;
  sf_value operands[3] = {0};
  if (!count_tile_axes(node, at)) return sf_value_in_frame(r, x, at);
  if (node->op == SF_OP_IOTA) return index_along(r, at, 0);
  if (is_copy(node)) return restated(r, node->operands[0], at);
  if (sf_move_through(r, node, at, &inner)) return restated(r, node->operands[0], &inner);
  if (node->op == SF_OP_GATHER) return restated_gather(r, node, at);
  for (int i = 0; i < node->operand_count; i++)
    if (!(operands[i] = restated(r, node->operands[i], at)).id) return operands[i];
  sf_shape shape = shape_for(r, at, operands, node->operand_count);
  for (int i = 0; i < node->operand_count; i++)
    operands[i] = sf_expand(graph, operands[i], shape.rank, shape.sizes);
  sf_node made = *node;
  made.operands = operands, made.rank = shape.rank, made.sizes = shape.sizes;
  return graph->error.status == SF_OK ? sf_add_node(graph, &made) : sf_no_value();
}

sf_value sf_on_diagonals(const sf_score_reader *r, sf_value x, const sf_score_place *at) {
  if (count_tile_axes(sf_node_of(r->copying->from, x), at) != 2 || drift_of(r, x, at, &(int){0}))
    return sf_no_value();
  sf_value rows = restated(r, x, at);
  if (!rows.id) return rows;
  sf_shape shape = shape_for(r, at, &rows, 1);
  return sf_expand(r->copying->to, rows, shape.rank, shape.sizes);
}

sf_value sf_from_diagonals(const sf_score_reader *r, sf_value rows) {
  sf_graph *graph = r->copying->to;
  if (!rows.id) return rows;
  sf_shape shape = sf_shape_of(graph, rows);
  sf_sym strides[SF_SCORE_RANK];
  sf_row_major(graph, SF_SCORE_RANK, shape.sizes, strides);
  rows = sf_layout(graph, rows, strides);
  strides[SF_QUERY_AXIS] = sf_literal(graph, -1);
  memcpy(shape.sizes + SF_QUERY_AXIS, r->shape.sizes + r->shape.rank - 2, 2 * sizeof *shape.sizes);
  return sf_strided(graph, rows, SF_SCORE_RANK, shape.sizes, strides, last_query(r));
}
