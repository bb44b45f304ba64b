/* Reading a score function off a graph. Pointwise nodes become terms, and views move an index. Any
 * other node is an operand, which keeps its own small shape. */
#include "fuse/attention.h"

#include "graph/rewrite.h"

enum { NO_AXIS = -1, MOST_VISITS = 4096 };

/* Along each of a node's axes, the index is `starts` plus that of an axis of the scores, if any. */
typedef struct {
  int axes[SF_MAX_RANK];
  sf_sym starts[SF_MAX_RANK];
} place;

static int read_at(sf_score_reader *r, sf_value x, place at);

static bool is_unit(sf_graph *graph, sf_sym size) {
  return sf_proved_equal(graph, size, sf_literal(graph, 1));
}

/* Which of the four an axis belongs to. */
static int one_of_four(int rank, int axis) {
  return axis >= rank - 2    ? axis + SF_SCORE_RANK - rank
         : axis || rank == 3 ? SF_HEAD_AXIS
                             : SF_BATCH_AXIS;
}

sf_value sf_with_four_axes(sf_graph *graph, sf_value x) {
  if (!x.id) return x;
  sf_shape shape = sf_shape_of(graph, x);
  sf_sym one = sf_literal(graph, 1), sizes[] = {one, one, one, one};
  for (int axis = 0; axis < shape.rank; axis++) {
    sf_sym *size = &sizes[one_of_four(shape.rank, axis)];
    *size = sf_sym_mul(graph->env, *size, shape.sizes[axis]);
  }
  return sf_reshape(graph, x, SF_SCORE_RANK, sizes);
}

bool sf_is_stored_by_rows(sf_graph *graph, const sf_node *node) {
  sf_sym dense[SF_MAX_RANK];
  sf_row_major(graph, node->rank, node->sizes, dense);
  bool is_dense = true;
  for (int axis = 0; is_dense && axis < node->rank; axis++) {
    sf_sym stride = node->memory.strides[axis];
    is_dense = sf_proved_equal(graph, stride, dense[axis]) || is_unit(graph, node->sizes[axis]);
  }
  return is_dense;
}

sf_value sf_before_reshaping(const sf_copying *copying, const sf_graph *graph, sf_value x) {
  sf_graph *to = copying->to;
  const sf_node *node = sf_node_of(graph, x);
  bool keeps_order = node->op == SF_OP_RESHAPE || node->op == SF_OP_COPY ||
                     node->op == SF_OP_LAYOUT || node->op == SF_OP_PERMUTE;
  for (int axis = 0, last = -1; node->op == SF_OP_PERMUTE && axis < node->rank; axis++) {
    if (is_unit(to, node->sizes[axis])) continue;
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

static int axes_at(const sf_score_reader *r, int rank, const place *at) {
  int axes = 0;
  for (int i = 0; i < rank; i++)
    if (at->axes[i] != NO_AXIS) axes |= 1 << one_of_four(r->shape.rank, at->axes[i]);
  return axes;
}

static int read_operand(sf_score_reader *r, sf_value original, const place *at) {
  sf_graph *graph = r->copying->to;
  if (r->has_product && r->has_product[original.id]) return 0;
  sf_value x = r->copying->values[original.id];
  int rank = sf_value_rank(graph, x), axes = axes_at(r, rank, at), order[SF_MAX_RANK], placed = 0;
  sf_shape own = r->shape, whole = r->shape;
  for (int axis = 0; axis < own.rank; axis++) {
    own.sizes[axis] = sf_literal(graph, 1);
    if (!(axes >> one_of_four(own.rank, axis) & 1)) whole.sizes[axis] = own.sizes[axis];
  }
  for (int axis = NO_AXIS; axis < own.rank; axis++)
    for (int i = 0; i < rank && x.id; i++) {
      if (at->axes[i] != axis) continue;
      sf_sym length =
          axis == NO_AXIS ? sf_literal(graph, 1) : (own.sizes[axis] = r->shape.sizes[axis]);
      order[placed++] = i;
      if (sf_proved_equal(graph, sf_value_sizes(graph, x)[i], length)) continue;
      /* This is in range wherever there is a score, but must be so even if there is none. */
      sf_sym end = sf_sym_add(graph->env, at->starts[i], length);
      if (!sf_proved(graph, sf_sym_le(graph->env, end, sf_value_sizes(graph, x)[i]))) return 0;
      x = sf_narrow(graph, x, i, at->starts[i], length, (sf_sym){0});
    }
  if (!x.id) return 0;
  x = sf_reshape(graph, sf_permute(graph, x, order), own.rank, own.sizes);
  x = sf_with_four_axes(graph, sf_expand(graph, x, whole.rank, whole.sizes));
  int ref = 0;
  while (ref < r->operand_count && r->operands[ref].id != x.id) ref++;
  if (!x.id || ref == SF_MAX_SCORE_OPERANDS) return 0;
  r->operands[ref] = x;
  r->operand_count += ref == r->operand_count;
  return sf_add_score_term(&r->score, (sf_score_term){.kind = SF_SCORE_OPERAND,
                                                      .dtype = (uint16_t)sf_value_dtype(graph, x),
                                                      .ref = ref,
                                                      .axes = (uint8_t)axes});
}

int sf_score_size(sf_score_reader *r, sf_sym size) {
  int64_t value;
  if (sf_sym_is_int(r->copying->to->env, size, &value))
    return sf_score_constant(&r->score, SF_INT64, (sf_scalar){.integer = value});
  int ref = 0;
  while (ref < r->size_count && !sf_sym_same(r->sizes[ref], size)) ref++;
  if (ref == SF_MAX_NUMBERS) return 0;
  r->sizes[ref] = size;
  r->size_count += ref == r->size_count;
  return sf_add_score_term(&r->score,
                           (sf_score_term){.kind = SF_SCORE_SIZE, .dtype = SF_INT64, .ref = ref});
}

static int read_index(sf_score_reader *r, int axes, sf_sym start) {
  if (!axes) return sf_score_size(r, start);
  int index = sf_score_index(&r->score, axes);
  if (sf_sym_is(r->copying->to->env, start, 0)) return index;
  return sf_score_apply(&r->score, SF_OP_ADD, SF_INT64, index, sf_score_size(r, start), 0);
}

/* A reshape that only adds and drops axes of size 1. */
static bool move_through_reshape(sf_graph *graph, const sf_node *node, const sf_node *from,
                                 const place *at, place *out) {
  int own = 0;
  for (int i = 0; i < from->rank; i++) {
    if (is_unit(graph, from->sizes[i])) continue;
    while (own < node->rank && is_unit(graph, node->sizes[own])) own++;
    if (own == node->rank || !sf_proved_equal(graph, node->sizes[own], from->sizes[i]))
      return false;
    out->axes[i] = at->axes[own];
    out->starts[i] = at->starts[own++];
  }
  while (own < node->rank && is_unit(graph, node->sizes[own])) own++;
  return own == node->rank;
}

/* Where the first operand of a view is read. So it is for a pad whose fill is not reached. */
static bool move_through(const sf_score_reader *r, const sf_node *node, const place *at,
                         place *out) {
  sf_graph *graph = r->copying->to;
  const sf_node *from = sf_node_of(r->copying->from, node->operands[0]);
  for (int i = 0; i < SF_MAX_RANK; i++)
    out->axes[i] = NO_AXIS, out->starts[i] = sf_literal(graph, 0);
  if (node->op == SF_OP_RESHAPE) return move_through_reshape(graph, node, from, at, out);
  for (int i = 0; i < node->rank; i++) {
    int to = node->op == SF_OP_PERMUTE ? node->order[i] : i;
    if (node->op == SF_OP_EXPAND && sf_sym_is(graph->env, from->sizes[i], 1)) continue;
    out->axes[to] = at->axes[i];
    out->starts[to] = at->starts[i];
    if (node->op == SF_OP_SLICE) {
      if (!is_unit(graph, node->slice.step[i])) return false;
      out->starts[i] = sf_sym_add(graph->env, at->starts[i], node->slice.start[i]);
    }
    if (node->op != SF_OP_PAD) continue;
    sf_sym length = at->axes[i] == NO_AXIS ? sf_literal(graph, 1) : r->shape.sizes[at->axes[i]];
    if (!sf_sym_is(graph->env, node->before[i], 0) ||
        !sf_proved(graph, sf_sym_le(graph->env, sf_sym_add(graph->env, at->starts[i], length),
                                    from->sizes[i])))
      return false;
  }
  return true;
}

/* Whether the node is the first matmul's result, or a reshape of it, read in its own order. It
 * then counts as read. */
static bool is_product(const sf_score_reader *r, sf_value x, const place *at) {
  sf_graph *graph = r->copying->to;
  const sf_node *node = sf_node_of(r->copying->from, x);
  bool is_whole = r->product.id && node->rank == r->shape.rank && r->has_product[x.id];
  for (int i = 0; is_whole && i < node->rank; i++)
    is_whole = sf_proved_equal(graph, node->sizes[i], r->shape.sizes[i]) &&
               (at->axes[i] == i || is_unit(graph, node->sizes[i]));
  sf_value source = x;
  while (is_whole && source.id && source.id != r->product.id)
    source = sf_before_reshaping(r->copying, r->copying->from, source);
  if (!is_whole || !source.id) return false;
  for (; x.id != source.id; x = sf_node_of(r->copying->from, x)->operands[0])
    r->is_read[x.id] = true;
  return true;
}

/* Costly work that a row or a column of scores would repeat is done beforehand. */
static bool is_taken_in(const sf_score_reader *r, sf_value x, const sf_node *node, int axes) {
  unsigned flags = sf_op_describe(node->op)->flags;
  if (!(flags & SF_POINTWISE) || node->op == SF_OP_CHECKED || node->op == SF_OP_BITCAST ||
      node->op == SF_OP_RANDOM_BITS)
    return false;
  if (!(flags & SF_COSTLY) || !axes || (axes & SF_ALONG_TILE) == SF_ALONG_TILE ||
      (r->has_product && r->has_product[x.id]))
    return true;
  const sf_graph *from = r->copying->from;
  return node->op == SF_OP_FLOOR_DIV && !sf_is_float(node->dtype) &&
         sf_node_of(from, sf_repeated_value(from, node->operands[1]))->op == SF_OP_CONSTANT;
}

static int read_at(sf_score_reader *r, sf_value x, place at) {
  const sf_node *node = sf_node_of(r->copying->from, x);
  sf_score *score = &r->score;
  int axes = axes_at(r, node->rank, &at), operands[3] = {0};
  place inner;
  if (++r->visits > MOST_VISITS) return 0;
  if (r->is_read) r->is_read[x.id] = true;
  if (is_product(r, x, &at))
    return sf_score_apply(score, SF_OP_CAST, node->dtype, sf_score_product(score), 0, 0);
  switch (node->op) {
  case SF_OP_CONSTANT: return sf_score_constant(score, node->dtype, node->constant);
  case SF_OP_SIZE: return sf_score_size(r, node->size);
  case SF_OP_SCALAR:
    return sf_add_score_term(score, (sf_score_term){.kind = SF_SCORE_SCALAR,
                                                    .dtype = (uint16_t)node->dtype,
                                                    .ref = node->memory.position});
  case SF_OP_IOTA:
    return axes & ~SF_ALONG_TILE ? read_operand(r, x, &at) : read_index(r, axes, at.starts[0]);
  case SF_OP_COPY:
  case SF_OP_LAYOUT: return read_at(r, node->operands[0], at);
  case SF_OP_RESHAPE:
  case SF_OP_PERMUTE:
  case SF_OP_EXPAND:
  case SF_OP_SLICE:
  case SF_OP_PAD:
    return move_through(r, node, &at, &inner) ? read_at(r, node->operands[0], inner)
                                              : read_operand(r, x, &at);
  default: break;
  }
  if (!is_taken_in(r, x, node, axes)) return read_operand(r, x, &at);
  for (int i = 0; i < node->operand_count; i++) operands[i] = read_at(r, node->operands[i], at);
  return sf_score_apply(score, node->op, node->dtype, operands[0], operands[1], operands[2]);
}

int sf_read_score(sf_score_reader *r, sf_value x) {
  sf_graph *graph = r->copying->to;
  const sf_node *node = sf_node_of(r->copying->from, x);
  place at = {0};
  for (int i = 0; i < node->rank; i++) {
    at.axes[i] = is_unit(graph, node->sizes[i]) ? NO_AXIS : i + r->shape.rank - node->rank;
    at.starts[i] = sf_literal(graph, 0);
  }
  return read_at(r, x, at);
}
