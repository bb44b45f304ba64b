/* Reading a score function off a graph. Pointwise nodes become terms, and views move an index. Any
 * other node is an operand, which keeps its own small shape. */
#include "fuse/score_places.h"

#include "graph/rewrite.h"

enum { MOST_VISITS = 1 << 14, LEADING_AXES = 1 << SF_BATCH_AXIS | SF_ALONG_HEADS };

typedef sf_score_place place;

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

static int axes_at(const sf_score_reader *r, int rank, const place *at) {
  int axes = 0;
  for (int i = 0; i < rank; i++)
    if (at->axes[i] != SF_NO_AXIS) axes |= 1 << one_of_four(at->frame->rank, at->axes[i]);
  return at->frame != &r->shape && axes & ~SF_ALONG_TILE ? axes | LEADING_AXES : axes;
}

int sf_score_operand(sf_score_reader *r, sf_value x, int axes) {
  sf_graph *graph = r->copying->to;
  x = sf_with_four_axes(graph, x);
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

sf_value sf_value_in_frame(const sf_score_reader *r, sf_value original, const place *at) {
  sf_graph *graph = r->copying->to;
  sf_value x = r->copying->values[original.id];
  int rank = sf_value_rank(graph, x), order[SF_MAX_RANK], placed = 0;
  sf_shape own = *at->frame;
  for (int axis = 0; axis < own.rank; axis++) own.sizes[axis] = sf_literal(graph, 1);
  for (int axis = SF_NO_AXIS; axis < own.rank; axis++)
    for (int i = 0; i < rank && x.id; i++) {
      if (at->axes[i] != axis) continue;
      sf_sym length =
          axis == SF_NO_AXIS ? sf_literal(graph, 1) : (own.sizes[axis] = at->frame->sizes[axis]);
      order[placed++] = i;
      if (sf_proved_equal(graph, sf_value_sizes(graph, x)[i], length)) continue;
      /* This is in range wherever there is a score, but must be so even if there is none. */
      sf_sym end = sf_sym_add(graph->env, at->starts[i], length);
      if (!sf_proved(graph, sf_sym_le(graph->env, end, sf_value_sizes(graph, x)[i])))
        return sf_no_value();
      x = sf_narrow(graph, x, i, at->starts[i], length, (sf_sym){0});
    }
  return x.id ? sf_reshape(graph, sf_permute(graph, x, order), own.rank, own.sizes) : x;
}

/* For a value that broadcasts to the frame: the same with four axes, of which it has these. */
static sf_value among_scores(const sf_score_reader *r, sf_value x, const place *at, int axes) {
  sf_graph *graph = r->copying->to;
  if (!x.id) return x;
  sf_shape whole = sf_shape_of(graph, x), own = r->shape;
  for (int axis = 0; axis < whole.rank - 2; axis++)
    if (axes >> one_of_four(whole.rank, axis) & 1) whole.sizes[axis] = at->frame->sizes[axis];
  x = sf_expand(graph, x, whole.rank, whole.sizes);
  if (at->frame != &r->shape && axes & LEADING_AXES) {
    memcpy(own.sizes + own.rank - 2, whole.sizes + whole.rank - 2, 2 * sizeof *own.sizes);
    x = sf_reshape(graph, x, own.rank, own.sizes);
  }
  return sf_with_four_axes(graph, x);
}

static int read_diagonals(sf_score_reader *r, sf_value x, const place *at, int axes) {
  sf_value rows = among_scores(r, sf_on_diagonals(r, x, at), at, axes);
  return sf_score_operand(r, sf_from_diagonals(r, rows), axes);
}

static int read_operand(sf_score_reader *r, sf_value x, const place *at, int axes) {
  if (r->has_product && r->has_product[x.id]) return 0;
  return sf_score_operand(r, among_scores(r, sf_value_in_frame(r, x, at), at, axes), axes);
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

/* A window whose axes are the start of those of the layout under it, or repeats. */
static bool move_through_window(sf_graph *graph, const sf_node *node, const sf_node *from,
                                const place *at, place *out) {
  if (from->op != SF_OP_LAYOUT || !sf_sym_is(graph->env, node->memory.offset, 0)) return false;
  for (int i = 0; i < node->rank; i++) {
    if (is_unit(graph, node->sizes[i]) || sf_sym_is(graph->env, node->memory.strides[i], 0))
      continue;
    int found = SF_NO_AXIS;
    for (int axis = 0; axis < from->rank; axis++)
      if (out->axes[axis] == SF_NO_AXIS &&
          sf_proved_equal(graph, node->memory.strides[i], from->memory.strides[axis]) &&
          sf_proved(graph, sf_sym_le(graph->env, node->sizes[i], from->sizes[axis])))
        found = axis;
    if (found == SF_NO_AXIS || at->axes[i] == SF_NO_AXIS) return false;
    out->axes[found] = at->axes[i];
    out->starts[found] = at->starts[i];
  }
  return true;
}

/* A gather whose indices only count along different axes, and so cannot be out of range. */
static bool move_through_gather(const sf_score_reader *r, const sf_node *node, const sf_node *from,
                                const place *at, place *out) {
  sf_graph *graph = r->copying->to;
  uint32_t seen = 0;
  for (int i = 0, next = 1; i < from->rank; i++) {
    int axis = node->indexing.source[i];
    place own = *at, inner;
    if (axis == SF_FROM_INDEX) {
      const sf_node *index = sf_node_of(r->copying->from, node->operands[next++]);
      for (; index->op != SF_OP_IOTA; index = sf_node_of(r->copying->from, index->operands[0])) {
        if (!sf_move_through(r, index, &own, &inner)) return false;
        own = inner;
      }
      if (!sf_proved(graph, sf_sym_le(graph->env, index->sizes[0], from->sizes[i]))) return false;
      axis = 0;
    }
    out->axes[i] = own.axes[axis];
    out->starts[i] = own.starts[axis];
    if (own.axes[axis] == SF_NO_AXIS) continue;
    if (seen >> own.axes[axis] & 1) return false;
    seen |= 1U << own.axes[axis];
  }
  return true;
}

static bool may_be_view(sf_op op) {
  return op == SF_OP_RESHAPE || op == SF_OP_PERMUTE || op == SF_OP_EXPAND || op == SF_OP_SLICE ||
         op == SF_OP_PAD || op == SF_OP_STRIDED || op == SF_OP_GATHER;
}

bool sf_move_through(const sf_score_reader *r, const sf_node *node, const place *at, place *out) {
  if (!may_be_view(node->op)) return false;
  sf_graph *graph = r->copying->to;
  const sf_node *from = sf_node_of(r->copying->from, node->operands[0]);
  out->frame = at->frame;
  for (int i = 0; i < SF_MAX_RANK; i++)
    out->axes[i] = SF_NO_AXIS, out->starts[i] = sf_literal(graph, 0);
  if (node->op == SF_OP_RESHAPE) return move_through_reshape(graph, node, from, at, out);
  if (node->op == SF_OP_STRIDED) return move_through_window(graph, node, from, at, out);
  if (node->op == SF_OP_GATHER) return move_through_gather(r, node, from, at, out);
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
    sf_sym length =
        at->axes[i] == SF_NO_AXIS ? sf_literal(graph, 1) : at->frame->sizes[at->axes[i]];
    if (!sf_sym_is(graph->env, node->before[i], 0) ||
        !sf_proved(graph, sf_sym_le(graph->env, sf_sym_add(graph->env, at->starts[i], length),
                                    from->sizes[i])))
      return false;
  }
  return true;
}

/* Whether the node is read whole and in its own order, along the frame's first `rank` axes. */
static bool is_in_order(sf_graph *graph, const sf_node *node, const place *at, int rank) {
  int own = 0;
  for (int axis = 0; axis <= rank; axis++) {
    while (own < node->rank && is_unit(graph, node->sizes[own])) own++;
    if (axis == rank || is_unit(graph, at->frame->sizes[axis])) continue;
    if (own == node->rank || at->axes[own] != axis ||
        !sf_proved_equal(graph, node->sizes[own++], at->frame->sizes[axis]))
      return false;
  }
  return own == node->rank;
}

static bool has_matrices_of_scores(const sf_score_reader *r, const sf_shape *shape) {
  sf_graph *graph = r->copying->to;
  const sf_shape *scores = &r->shape;
  return shape->rank >= 2 &&
         sf_proved_equal(graph, shape->sizes[shape->rank - 1], scores->sizes[scores->rank - 1]) &&
         sf_proved_equal(graph, shape->sizes[shape->rank - 2], scores->sizes[scores->rank - 2]);
}

bool sf_is_like_scores(const sf_score_reader *r, sf_value x) {
  sf_shape shape = sf_shape_of(r->copying->from, x);
  return has_matrices_of_scores(r, &shape);
}

/* For a node that broadcasts to the frame. */
static place place_in(const sf_score_reader *r, const sf_shape *frame, sf_value x) {
  sf_graph *graph = r->copying->to;
  const sf_node *node = sf_node_of(r->copying->from, x);
  bool is_same = frame->rank == r->shape.rank;
  for (int axis = 0; is_same && axis < frame->rank; axis++)
    is_same = sf_proved_equal(graph, frame->sizes[axis], r->shape.sizes[axis]);
  place at = {.frame = is_same ? &r->shape : frame};
  for (int i = 0; i < node->rank; i++) {
    at.axes[i] = is_unit(graph, node->sizes[i]) ? SF_NO_AXIS : i + frame->rank - node->rank;
    at.starts[i] = sf_literal(graph, 0);
  }
  return at;
}

static int scaled(sf_score *score, int x, sf_factor by) {
  return by.is_given
             ? sf_score_apply(score, SF_OP_MUL, SF_FLOAT32, x, sf_score_real(score, by.value), 0)
             : x;
}

/* A product comes with its matmul's factors and bias. */
static int read_leaf(sf_score_reader *r, sf_score_kind kind, const place *at) {
  const sf_graph *from = r->copying->from;
  const sf_node *node = sf_node_of(from, r->leaves[kind]);
  sf_score *score = &r->score;
  if (!is_in_order(r->copying->to, node, at, at->frame->rank - (kind >= SF_SCORE_TOP))) return 0;
  int x = sf_score_leaf(score, kind);
  if (node->op == SF_OP_RESULT) {
    sf_product_parts parts = sf_parts_of(sf_node_of(from, node->operands[0]));
    sf_matmul_attributes by = parts.product.matmul;
    sf_value bias = parts.operands[SF_BIAS];
    x = scaled(score, x, by.alpha);
    if (bias.id && !(by.beta.is_given && by.beta.value == 0)) {
      int added = read_at(r, bias, place_in(r, parts.shapes, bias));
      added = scaled(score, sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, added, 0, 0), by.beta);
      x = sf_score_apply(score, SF_OP_ADD, SF_FLOAT32, x, added, 0);
    }
  }
  return sf_score_apply(score, SF_OP_CAST, node->dtype, x, 0, 0);
}

/* The earliest value like the scores, or the iota, of which x is only a chain of reshapes. */
static sf_value unreshaped(const sf_score_reader *r, sf_value x) {
  const sf_graph *from = r->copying->from;
  sf_value found = {0};
  while ((x = sf_before_reshaping(r->copying, from, x)).id)
    if (sf_node_of(from, x)->op == SF_OP_IOTA || sf_is_like_scores(r, x)) found = x;
  return found;
}

/* The place of a row's first score among them all. */
static int read_row_start(sf_score_reader *r) {
  sf_graph *graph = r->copying->to;
  sf_score *score = &r->score;
  int start = 0;
  for (int axis = 0; axis < SF_KEY_AXIS; axis++) {
    sf_sym next = sf_literal(graph, 1);
    for (int i = 0; i < r->shape.rank; i++)
      if (one_of_four(r->shape.rank, i) == axis + 1)
        next = sf_sym_mul(graph->env, next, r->shape.sizes[i]);
    int index = sf_score_index(score, 1 << axis);
    start = axis ? sf_score_apply(score, SF_OP_ADD, SF_INT64, start, index, 0) : index;
    start = sf_score_apply(score, SF_OP_MUL, SF_INT64, start, sf_score_size(r, next), 0);
  }
  return start;
}

/* A shift of random bits that are counted by the scores' places, as for dropout; or 0. */
static int read_random(sf_score_reader *r, const sf_node *shift, const place *at) {
  const sf_graph *from = r->copying->from;
  const sf_node *bits = sf_node_of(from, shift->operands[0]);
  const sf_node *by = sf_node_of(from, sf_repeated_value(from, shift->operands[1]));
  if (bits->op != SF_OP_RANDOM_BITS || by->op != SF_OP_CONSTANT || by->constant.integer < 2 ||
      by->constant.integer >= 32 || !is_in_order(r->copying->to, bits, at, at->frame->rank) ||
      sf_node_of(from, unreshaped(r, bits->operands[1]))->op != SF_OP_IOTA)
    return 0;
  int seed = read_at(r, bits->operands[0], *at), start = read_row_start(r);
  if (!seed || !start || r->score.terms[seed].axes) return 0;
  return sf_add_score_term(&r->score, (sf_score_term){.kind = SF_SCORE_RANDOM,
                                                      .dtype = SF_INT64,
                                                      .ref = (int32_t)by->constant.integer,
                                                      .operands = {(uint8_t)seed, (uint8_t)start},
                                                      .axes = SF_ALONG_KEYS});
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

/* It takes a GPU longer than a load. */
static bool is_lengthy(const sf_node *node) {
  return sf_is_float(node->dtype) && sf_op_describe(node->op)->flags & SF_COSTLY &&
         node->op != SF_OP_EXP && node->op != SF_OP_SIGMOID;
}

static int read_at(sf_score_reader *r, sf_value x, place at) {
  const sf_node *node = sf_node_of(r->copying->from, x);
  sf_score *score = &r->score;
  int axes = axes_at(r, node->rank, &at), operands[3] = {0};
  place inner;
  if (++r->visits > MOST_VISITS) return 0;
  for (int kind = 0; kind < SF_COUNT(r->leaves); kind++)
    if (r->leaves[kind].id == x.id) return read_leaf(r, kind, &at);
  if (r->has_product && r->has_product[x.id] && unreshaped(r, x).id &&
      is_in_order(r->copying->to, node, &at, at.frame->rank))
    return sf_read_matrices(r, unreshaped(r, x), false);
  switch (node->op) {
  case SF_OP_CONSTANT: return sf_score_constant(score, node->dtype, node->constant);
  case SF_OP_SIZE: return sf_score_size(r, node->size);
  case SF_OP_SCALAR:
    return sf_add_score_term(score, (sf_score_term){.kind = SF_SCORE_SCALAR,
                                                    .dtype = (uint16_t)node->dtype,
                                                    .ref = node->memory.position});
  case SF_OP_IOTA:
    return axes & ~SF_ALONG_TILE ? read_operand(r, x, &at, axes)
                                 : read_index(r, axes, at.starts[0]);
  case SF_OP_SHIFT_RIGHT: {
    int bits = read_random(r, node, &at);
    if (bits) return bits;
    break;
  }
  case SF_OP_COPY:
  case SF_OP_LAYOUT: return read_at(r, node->operands[0], at);
  default: break;
  }
  int moved = sf_move_through(r, node, &at, &inner) ? read_at(r, node->operands[0], inner) : 0;
  if (moved) return moved;
  bool is_outside = !is_taken_in(r, x, node, axes);
  int diagonals =
      is_outside || (!r->is_on_cpu && is_lengthy(node)) ? read_diagonals(r, x, &at, axes) : 0;
  if (diagonals) return diagonals;
  if (is_outside) return read_operand(r, x, &at, axes);
  for (int i = 0; i < node->operand_count; i++) operands[i] = read_at(r, node->operands[i], at);
  return sf_score_apply(score, node->op, node->dtype, operands[0], operands[1], operands[2]);
}

int sf_read_score(sf_score_reader *r, sf_value x) {
  return read_at(r, x, place_in(r, &r->shape, x));
}

int sf_read_matrices(sf_score_reader *r, sf_value x, bool is_transposed) {
  sf_shape own = sf_shape_of(r->copying->from, x), frame = own;
  int last = own.rank - 1;
  if (is_transposed && last > 0)
    frame.sizes[last] = own.sizes[last - 1], frame.sizes[last - 1] = own.sizes[last];
  if (!has_matrices_of_scores(r, &frame)) return 0;
  place at = place_in(r, &frame, x);
  for (int i = last - 1; is_transposed && i <= last; i++)
    if (at.axes[i] != SF_NO_AXIS) at.axes[i] = 2 * last - 1 - i;
  return read_at(r, x, at);
}
