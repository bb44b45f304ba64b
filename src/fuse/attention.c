/* Attention, as one node or written out, becomes a call that carries its score function. */
#include "fuse/attention.h"

#include "graph/rewrite.h"

#include <math.h>

enum { WIDEST = 256, ROW_ELEMENTS = 8, SWIZZLE_ROWS = 8, FEW_QUERIES = 16, FARTHEST_LOOK = 64 };

static bool has_loop(const sf_library_choice *choice, sf_dtype dtype) {
  return choice->machine->is_cuda ? choice->machine->arch == 90 && sf_is_half(dtype)
                                  : dtype == SF_FLOAT32;
}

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

/* Keys or values that are repeated for each head of a group, without the repeats. */
static sf_value unrepeated(const sf_copying *copying, sf_value x) {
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

static bool has_aligned_rows(sf_graph *graph, sf_value x) {
  return sf_sym_estimate(graph->env, sf_value_sizes(graph, x)[3]) % ROW_ELEMENTS == 0 &&
         sf_inner_axis(graph, x) == 3;
}

static bool has_aligned_pages(sf_graph *graph, sf_value cache) {
  return has_aligned_rows(graph, cache) &&
         sf_sym_estimate(graph->env, sf_value_sizes(graph, cache)[2]) % SWIZZLE_ROWS == 0;
}

/* A copy of x if its rows are unlikely to suit the copy engine, which is far the quickest way. */
static sf_value in_aligned_rows(sf_graph *graph, sf_value x) {
  if (has_aligned_rows(graph, x)) return x;
  sf_env *env = graph->env;
  sf_shape shape = sf_shape_of(graph, x);
  sf_sym unit = sf_literal(graph, ROW_ELEMENTS), strides[SF_SCORE_RANK];
  shape.sizes[3] = sf_sym_mul(env, sf_sym_ceildiv(env, shape.sizes[3], unit), unit);
  sf_row_major(graph, shape.rank, shape.sizes, strides);
  return sf_layout(graph, x, strides);
}

/* Heads lie inside queries if the result is next transposed so, as it is before they are joined. */
static void choose_strides(const sf_score_reader *r, sf_shape shape, sf_sym *out_strides) {
  static const int swap[] = {0, 2, 1, 3};
  const sf_graph *from = r->copying->from;
  bool swaps = false;
  for (int id = r->position + 1; id < sf_min(r->position + FARTHEST_LOOK, from->nodes.count);
       id++) {
    const sf_node *node = &from->nodes.items[id];
    if (node->op != SF_OP_PERMUTE || node->rank != SF_SCORE_RANK || !r->copying->is_live[id] ||
        memcmp(node->order, swap, sizeof swap) != 0)
      continue;
    do node = sf_node_of(from, node->operands[0]);
    while (node->op == SF_OP_RESHAPE || node->op == SF_OP_LAYOUT || node->op == SF_OP_COPY);
    swaps |= node->op == SF_OP_RESULT && (int)node->operands[0].id == r->position;
  }
  sf_sym sizes[SF_SCORE_RANK], dense[SF_SCORE_RANK];
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    sizes[axis] = shape.sizes[swaps ? swap[axis] : axis];
  sf_row_major(r->copying->to, SF_SCORE_RANK, sizes, dense);
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    out_strides[axis] = dense[swaps ? swap[axis] : axis];
}

/* `parts` is the product whose result this is, and `given` has the query, key and value. */
static bool add_call(const sf_library_choice *choice, sf_score_reader *r,
                     const sf_product_parts *parts, const sf_value *given, sf_library library,
                     sf_value *out_result) {
  sf_graph *graph = r->copying->to;
  bool is_cuda = choice->machine->is_cuda;
  sf_value operands[SF_MASK + SF_MAX_SCORE_OPERANDS + 2], made = {0};
  sf_paged pages[2];
  r->score.is_paged = true;
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    sf_value x = operands[slot] = sf_with_four_axes(graph, given[slot]);
    if (!x.id || (is_cuda && sf_sym_estimate(graph->env, sf_value_sizes(graph, x)[3]) > WIDEST))
      return false;
    if (slot == SF_QUERY) continue;
    sf_paged *own = &pages[slot - SF_KEY];
    *own = sf_find_pages(r->copying, unrepeated(r->copying, x));
    r->score.is_paged &= own->table.id && (!is_cuda || has_aligned_pages(graph, own->cache));
  }
  if (r->score.is_paged) library = SF_LIBRARY_NONE;
  memcpy(operands + SF_MASK, r->operands, sizeof r->operands);
  int count = SF_MASK + r->operand_count;
  for (int slot = SF_QUERY; slot <= SF_VALUE && library == SF_LIBRARY_NONE; slot++) {
    sf_value *x = &operands[slot];
    if (slot != SF_QUERY)
      *x = r->score.is_paged ? pages[slot - SF_KEY].cache : unrepeated(r->copying, *x);
    if (slot != SF_QUERY && r->score.is_paged) operands[count++] = pages[slot - SF_KEY].table;
    if (is_cuda) *x = in_aligned_rows(graph, *x);
  }
  sf_shape shape = sf_shape_of(graph, operands[SF_QUERY]), whole = parts->shapes[0];
  shape.sizes[3] = whole.sizes[whole.rank - 1];
  sf_sym strides[SF_SCORE_RANK];
  choose_strides(r, shape, strides);
  bool has_library = library != SF_LIBRARY_NONE;
  sf_result_type type = {parts->dtypes[0], shape.rank, shape.sizes,
                         has_library ? parts->strides[0] : strides};
  sf_library_call call = {
      .product = {.size = sizeof(sf_product),
                  .op = SF_OP_ATTENTION,
                  .operands = 7,
                  .results = 1,
                  .has_open_strides = has_library && parts->product.has_open_strides,
                  .attention = {.size = sizeof(sf_attention_attributes),
                                .log_sum_exp_multiple = 1}},
      .library = library,
      .score = &r->score};
  if (has_library) call.product.attention = parts->product.attention;
  sf_call_spec spec = {.name = library == SF_LIBRARY_NONE ? "attention" : parts->name,
                       .operand_count = count,
                       .operands = operands,
                       .size_count = r->size_count,
                       .sizes = r->sizes,
                       .result_count = 1,
                       .results = &type};
  sf_add_call(graph, SF_OP_CALL, spec, &call, &made);
  *out_result = sf_reshape(graph, made, whole.rank, whole.sizes);
  return true;
}

/* The node. */

static int where_seen(sf_score *score, int is_seen, int x) {
  int unseen = sf_score_constant(score, SF_FLOAT32, (sf_scalar){.real = -INFINITY});
  return sf_score_apply(score, SF_OP_SELECT, SF_FLOAT32, is_seen, x, unseen);
}

static int read_node(sf_score_reader *r, const sf_product_parts *parts, sf_sym width) {
  sf_graph *graph = r->copying->to;
  sf_score *score = &r->score;
  sf_factor given = parts->product.attention.scale;
  int scale = sf_score_constant(score, SF_FLOAT64, (sf_scalar){.real = given.value});
  if (!given.is_given) {
    scale = sf_score_size(r, sf_sym_max(graph->env, width, sf_literal(graph, 1)));
    scale = sf_score_apply(score, SF_OP_CAST, SF_FLOAT64, scale, 0, 0);
    scale = sf_score_apply(score, SF_OP_RSQRT, SF_FLOAT64, scale, 0, 0);
  }
  int x = sf_score_apply(score, SF_OP_MUL, SF_FLOAT32, sf_score_product(score),
                         sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, scale, 0, 0), 0);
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

static bool reads_whole_matrix(const sf_score *score) {
  bool reads = false;
  for (int id = 1; id < score->count; id++)
    reads |= score->terms[id].kind == SF_SCORE_OPERAND &&
             (score->terms[id].axes & SF_ALONG_TILE) == SF_ALONG_TILE;
  return reads;
}

/* The host's library keeps a bias that is in memory anyway. With no mask, each call chooses. */
static bool fuse_node(const sf_library_choice *choice, sf_score_reader *r,
                      const sf_product_parts *parts, sf_value *out_result) {
  sf_graph *graph = r->copying->to;
  bool has_host = choice->library == SF_LIBRARY_HOST, is_plain = !parts->operands[SF_MASK].id;
  sf_value given[SF_MASK];
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++)
    given[slot] = r->copying->values[parts->operands[slot].id];
  r->shape = sf_shape_of(graph, given[SF_QUERY]);
  int last = r->shape.rank - 1;
  sf_sym width = r->shape.sizes[last];
  r->shape.sizes[last] = sf_value_sizes(graph, given[SF_KEY])[last - 1];
  if (parts->product.attention.dropout > 0 ||
      (has_host && is_plain && r->shape.rank != SF_SCORE_RANK) ||
      !sf_finish_score(&r->score, read_node(r, parts, width), choice->machine->is_cuda) ||
      (has_host && reads_whole_matrix(&r->score)))
    return false;
  /* A step that a library may take cannot be replayed with the rest, which decoding depends on. */
  bool decodes = choice->machine->is_cuda &&
                 sf_sym_estimate(graph->env, r->shape.sizes[last - 1]) <= FEW_QUERIES;
  return add_call(choice, r, parts, given,
                  has_host && is_plain && !decodes ? SF_LIBRARY_HOST : SF_LIBRARY_NONE, out_result);
}

/* Written out. These functions read the original graph, and note the nodes that they take in. */

static const sf_node *taken(sf_score_reader *r, sf_value x) {
  r->is_read[x.id] = true;
  return sf_node_of(r->copying->from, x);
}

/* The operand of a reduction over the last axis, if x spreads its result back along that. */
static sf_value reduced_by(sf_score_reader *r, sf_value x, sf_op combine) {
  const sf_node *node = taken(r, x);
  if (node->op == SF_OP_EXPAND) node = taken(r, node->operands[0]);
  if (node->op != SF_OP_RESHAPE) return sf_no_value();
  const sf_node *reduction = taken(r, node->operands[0]);
  bool matches = reduction->op == SF_OP_REDUCE && reduction->reduce.combine == combine &&
                 reduction->rank == node->rank - 1 &&
                 reduction->reduce.axes == 1U << reduction->rank;
  for (int axis = 0; matches && axis < reduction->rank; axis++)
    matches = sf_proved_equal(r->copying->to, node->sizes[axis], reduction->sizes[axis]);
  return matches ? reduction->operands[0] : sf_no_value();
}

/* The operand of this unary operator, if x is that or an expand of it. */
static sf_value operand_of(sf_score_reader *r, sf_value x, sf_op op) {
  taken(r, x);
  const sf_node *node = taken(r, sf_unexpanded(r->copying->from, x));
  return node->op == op ? node->operands[0] : sf_no_value();
}

static bool is_number(const sf_graph *graph, sf_value x, double number) {
  const sf_node *node = sf_node_of(graph, sf_repeated_value(graph, x));
  return node->op == SF_OP_CONSTANT && node->constant.real == number;
}

/* The scores, if the weights are their softmax over the last axis. */
static sf_value scores_behind(sf_score_reader *r, sf_value weights) {
  const sf_graph *from = r->copying->from;
  const sf_node *node = taken(r, weights);
  if (sf_before_reshaping(r->copying, from, weights).id ||
      (node->op == SF_OP_CAST && sf_is_float(node->dtype)))
    return scores_behind(r, node->operands[0]);
  if (node->op == SF_OP_SELECT && is_number(from, node->operands[1], 0)) {
    sf_value top = operand_of(r, node->operands[0], SF_OP_EQ),
             scores = scores_behind(r, node->operands[2]);
    const sf_node *test = sf_node_of(from, sf_unexpanded(from, node->operands[0]));
    r->score.blind_gives_nan = false;
    return top.id && is_number(from, test->operands[1], -INFINITY) &&
                   reduced_by(r, top, SF_OP_MAXIMUM).id == scores.id
               ? scores
               : sf_no_value();
  }
  if (node->op != SF_OP_MUL && node->op != SF_OP_DIV) return sf_no_value();
  sf_value terms = node->operands[0], sum = node->operands[1];
  if (node->op == SF_OP_MUL) sum = operand_of(r, sum, SF_OP_RECIPROCAL);
  if (reduced_by(r, sum, SF_OP_ADD).id != terms.id || taken(r, terms)->op != SF_OP_EXP)
    return sf_no_value();
  const sf_node *below = taken(r, taken(r, terms)->operands[0]);
  r->score.blind_gives_nan = true;
  return below->op == SF_OP_SUB &&
                 reduced_by(r, below->operands[1], SF_OP_MAXIMUM).id == below->operands[0].id
             ? below->operands[0]
             : sf_no_value();
}

static bool is_bare_matmul(const sf_node *node) {
  return node->op == SF_OP_MATMUL && node->operand_count == 2;
}

static bool has_same_matrices(sf_graph *graph, const sf_node *a, const sf_node *b) {
  return a->rank >= 2 && b->rank >= 2 &&
         sf_proved_equal(graph, a->sizes[a->rank - 1], b->sizes[b->rank - 1]) &&
         sf_proved_equal(graph, a->sizes[a->rank - 2], b->sizes[b->rank - 2]);
}

/* The result of the matmul that the scores are a pointwise function of. */
static sf_value product_behind(sf_score_reader *r, sf_value x, int *looks) {
  const sf_node *node = sf_node_of(r->copying->from, x);
  if (node->op == SF_OP_RESULT)
    return is_bare_matmul(sf_node_of(r->copying->from, node->operands[0])) ? x : sf_no_value();
  if (!(sf_op_describe(node->op)->flags & SF_POINTWISE) &&
      !sf_before_reshaping(r->copying, r->copying->from, x).id)
    return sf_no_value();
  sf_value found = {0};
  for (int i = 0; i < node->operand_count && !found.id && --*looks > 0; i++)
    found = product_behind(
        r, node->operands[(i + (node->op == SF_OP_SELECT)) % node->operand_count], looks);
  return found;
}

/* Marks what follows from the product, short of the second matmul's result. */
static void follow_product(sf_score_reader *r) {
  const sf_graph *from = r->copying->from;
  r->has_product[r->product.id] = r->is_read[r->product.id] = true;
  for (int id = (int)r->product.id + 1; id < from->nodes.count; id++)
    for (int i = 0; id != r->position && i < from->nodes.items[id].operand_count; i++)
      r->has_product[id] |= r->has_product[from->nodes.items[id].operands[i].id];
}

/* Whether anything else, such as a backward pass, needs the scores or the weights. */
static bool is_needed_elsewhere(const sf_score_reader *r) {
  const sf_graph *from = r->copying->from;
  const bool *is_root = sf_root_nodes(r->copying->scratch, from);
  bool is_needed = false;
  for (int id = (int)r->product.id; id < from->nodes.count; id++)
    is_needed |= r->has_product[id] && r->copying->is_live[id] && (is_root[id] || !r->is_read[id]);
  return is_needed;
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

/* An operand of a matmul in the copy, with the leading axes of the scores. May be null. */
static sf_value like_scores(const sf_score_reader *r, sf_value original, sf_dtype dtype) {
  sf_graph *graph = r->copying->to;
  sf_value x = unwidened(graph, r->copying->values[original.id], dtype);
  if (!x.id) return x;
  sf_shape shape = r->shape, own = sf_shape_of(graph, x);
  memcpy(shape.sizes + shape.rank - 2, own.sizes + own.rank - 2, 2 * sizeof *own.sizes);
  return uncopied(r->copying, sf_reshape(graph, x, shape.rank, shape.sizes));
}

static bool fuse_written_out(const sf_library_choice *choice, sf_score_reader *r,
                             const sf_product_parts *parts, sf_value *out_result) {
  sf_graph *graph = r->copying->to;
  const sf_graph *from = r->copying->from;
  r->is_read = SF_NEW(r->copying->scratch, bool, from->nodes.count);
  sf_value weights = parts->operands[SF_LEFT], scores = scores_behind(r, weights);
  if (!scores.id) return false;
  r->shape = sf_shape_of(from, scores);
  r->product = product_behind(r, scores, &(int){FARTHEST_LOOK});
  if (!r->product.id ||
      !has_same_matrices(graph, sf_node_of(from, scores), sf_node_of(from, weights)) ||
      !has_same_matrices(graph, sf_node_of(from, scores), sf_node_of(from, r->product)) ||

      sf_value_dtype(from, scores) != SF_FLOAT32)
    return false;
  r->has_product = SF_NEW(r->copying->scratch, bool, from->nodes.count);
  follow_product(r);
  r->score.has_rounded_product = sf_is_half(sf_value_dtype(from, r->product));
  if (!sf_finish_score(&r->score, sf_read_score(r, scores), choice->machine->is_cuda) ||
      r->has_product[parts->operands[SF_RIGHT].id] || is_needed_elsewhere(r))
    return false;
  const sf_value *first = sf_node_of(from, sf_node_of(from, r->product)->operands[0])->operands;
  sf_value given[] = {first[SF_LEFT], first[SF_RIGHT], parts->operands[SF_RIGHT]};
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    given[slot] = like_scores(r, given[slot], parts->dtypes[0]);
    if (!given[slot].id) return false;
  }
  given[SF_KEY] = sf_transposed(graph, given[SF_KEY]);
  return add_call(choice, r, parts, given, SF_LIBRARY_NONE, out_result);
}

bool sf_fuse_attention(const void *choice, const sf_copying *copying, int position,
                       sf_value *out_results) {
  const sf_node *node = &copying->from->nodes.items[position];
  sf_product_parts parts = sf_parts_of(node);
  if (parts.product.results != 1 || !has_loop(choice, parts.dtypes[0])) return false;
  sf_score_reader reader = {.copying = copying, .position = position, .score.count = 1};
  if (node->op == SF_OP_ATTENTION) return fuse_node(choice, &reader, &parts, out_results);
  return is_bare_matmul(node) && fuse_written_out(choice, &reader, &parts, out_results);
}
