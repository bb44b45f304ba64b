/* Attention, as one node or written out, becomes a call that carries its score function. */
#include "fuse/attention.h"

#include "graph/rewrite.h"

#include <math.h>

enum { WIDEST = 256, ROW_ELEMENTS = 8, SWIZZLE_ROWS = 8, FEW_QUERIES = 16, FARTHEST_LOOK = 64 };
enum { MOST_FACTORS = 4 };

static bool has_aligned_rows(sf_graph *graph, sf_value x) {
  return sf_sym_estimate(graph->env, sf_value_sizes(graph, x)[3]) % ROW_ELEMENTS == 0 &&
         sf_inner_axis(graph, x) == 3;
}

static bool has_aligned_pages(sf_graph *graph, sf_value cache) {
  return has_aligned_rows(graph, cache) &&
         sf_sym_estimate(graph->env, sf_value_sizes(graph, cache)[2]) % SWIZZLE_ROWS == 0;
}

sf_value sf_in_aligned_rows(sf_graph *graph, sf_value x) {
  if (has_aligned_rows(graph, x)) return x;
  sf_env *env = graph->env;
  sf_shape shape = sf_shape_of(graph, x);
  sf_sym unit = sf_literal(graph, ROW_ELEMENTS), strides[SF_SCORE_RANK];
  shape.sizes[3] = sf_sym_mul(env, sf_sym_ceildiv(env, shape.sizes[3], unit), unit);
  sf_row_major(graph, shape.rank, shape.sizes, strides);
  return sf_layout(graph, x, strides);
}

static const int swap[] = {0, 2, 1, 3};

/* Whether the result's heads are next moved inside its queries, as they are before being joined. */
static bool is_swapped_next(const sf_score_reader *r, int position) {
  const sf_graph *from = r->copying->from;
  bool swaps = false;
  for (int id = position + 1; id < sf_min(position + FARTHEST_LOOK, from->nodes.count); id++) {
    const sf_node *node = &from->nodes.items[id];
    if (node->op != SF_OP_PERMUTE || node->rank != SF_SCORE_RANK || !r->copying->is_live[id] ||
        memcmp(node->order, swap, sizeof swap) != 0)
      continue;
    do node = sf_node_of(from, node->operands[0]);
    while (node->op == SF_OP_RESHAPE || node->op == SF_OP_LAYOUT || node->op == SF_OP_COPY);
    swaps |= node->op == SF_OP_RESULT && (int)node->operands[0].id == position;
  }
  return swaps;
}

static void choose_strides(const sf_score_reader *r, bool swaps, sf_shape shape,
                           sf_sym *out_strides) {
  sf_sym sizes[SF_SCORE_RANK], dense[SF_SCORE_RANK];
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    sizes[axis] = shape.sizes[swaps ? swap[axis] : axis];
  sf_row_major(r->copying->to, SF_SCORE_RANK, sizes, dense);
  for (int axis = 0; axis < SF_SCORE_RANK; axis++)
    out_strides[axis] = dense[swaps ? swap[axis] : axis];
}

bool sf_add_attention_call(sf_score_reader *r, int position, const sf_product_parts *parts,
                           const sf_value *given, sf_library library, sf_value *out_results) {
  sf_graph *graph = r->copying->to;
  bool is_cuda = !r->is_on_cpu;
  sf_value operands[SF_MASK + SF_MAX_SCORE_OPERANDS + 2], made[3] = {0};
  sf_paged pages[2];
  r->score.is_paged = true;
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    sf_value x = operands[slot] = sf_with_four_axes(graph, given[slot]);
    if (!x.id || (is_cuda && sf_sym_estimate(graph->env, sf_value_sizes(graph, x)[3]) > WIDEST))
      return false;
    if (slot == SF_QUERY) continue;
    sf_paged *own = &pages[slot - SF_KEY];
    *own = sf_find_pages(r->copying, sf_unrepeated(r->copying, x));
    r->score.is_paged &= own->table.id && (!is_cuda || has_aligned_pages(graph, own->cache));
  }
  if (r->score.is_paged) library = SF_LIBRARY_NONE;
  memcpy(operands + SF_MASK, r->operands, sizeof r->operands);
  int count = SF_MASK + r->operand_count;
  for (int slot = SF_QUERY; slot <= SF_VALUE && library == SF_LIBRARY_NONE; slot++) {
    sf_value *x = &operands[slot];
    if (slot != SF_QUERY)
      *x = r->score.is_paged ? pages[slot - SF_KEY].cache : sf_unrepeated(r->copying, *x);
    if (slot != SF_QUERY && r->score.is_paged) operands[count++] = pages[slot - SF_KEY].table;
    if (is_cuda) *x = sf_in_aligned_rows(graph, *x);
  }
  sf_shape shape = sf_shape_of(graph, operands[SF_QUERY]), whole = parts->shapes[0];
  shape.sizes[3] = whole.sizes[whole.rank - 1];
  sf_sym strides[SF_SCORE_RANK], row_strides[SF_SCORE_RANK - 1];
  sf_row_major(graph, SF_SCORE_RANK - 1, shape.sizes, row_strides);
  /* Open strides cost a copy of a result that is returned. PyTorch's follow the queries. */
  bool is_free = is_cuda && parts->product.has_open_strides;
  bool has_library = library != SF_LIBRARY_NONE, keeps_strides = has_library && !is_free;
  choose_strides(
      r, is_swapped_next(r, position) || (is_free && sf_has_inner_heads(graph, given[SF_QUERY])),
      shape, strides);
  sf_result_type types[] = {
      {parts->dtypes[0], shape.rank, shape.sizes, keeps_strides ? parts->strides[0] : strides},
      {SF_FLOAT32, shape.rank - 1, shape.sizes, row_strides},
      {SF_FLOAT32, shape.rank - 1, shape.sizes, row_strides}};
  sf_library_call call = {
      .product = {.size = sizeof(sf_product),
                  .op = SF_OP_ATTENTION,
                  .operands = 7,
                  .results = parts->product.results & 3,
                  .has_open_strides = keeps_strides && parts->product.has_open_strides,
                  .attention = {.size = sizeof(sf_attention_attributes),
                                .log_sum_exp_multiple = 1}},
      .library = library,
      .score = &r->score};
  if (has_library || parts->product.results == 3) call.product.attention = parts->product.attention;
  sf_call_spec spec = {.name = library == SF_LIBRARY_NONE ? "attention" : parts->name,
                       .operand_count = count,
                       .operands = operands,
                       .size_count = r->size_count,
                       .sizes = r->sizes,
                       .result_count = __builtin_popcount(parts->product.results),
                       .results = types};
  sf_add_call(graph, SF_OP_CALL, spec, &call, made);
  SF_EACH_BIT (slot, parts->product.results)
    out_results[slot] = sf_reshape(graph, made[slot], whole.rank - (slot > 0), whole.sizes);
  return true;
}

/* The node. */

/* The host's library keeps a bias that is in memory anyway. With no mask, each call chooses,
 * unless a log-sum-exp is wanted for a backward pass. */
static bool fuse_node(const sf_library_choice *choice, sf_score_reader *r, int position,
                      const sf_product_parts *parts, sf_value *out_results) {
  const sf_attention_attributes *by = &parts->product.attention;
  bool has_host = choice->library == SF_LIBRARY_HOST, is_plain = !parts->operands[SF_MASK].id;
  bool gives_sums = parts->product.results > 1;
  sf_value given[SF_MASK];
  if (by->dropout > 0 || !(parts->product.results & 1)) return false;
  int root = sf_read_attention_node(r, parts, &(int){0}, given);
  if (!sf_finish_score(&r->score, root)) return false;
  if (has_host && (gives_sums ? !sf_trains_faster(choice->machine, r, parts)
                   : is_plain ? r->shape.rank != SF_SCORE_RANK
                              : sf_mask_suits_library(r)))
    return false;
  /* A step that a library may take cannot be replayed with the rest, which whole models and
   * decoding depend on. Elsewhere it has the strides that the caller expects. */
  int64_t queries = sf_sym_estimate(r->copying->to->env, r->shape.sizes[r->shape.rank - 2]);
  bool replays = !r->is_on_cpu && (queries <= FEW_QUERIES || is_swapped_next(r, position));
  bool chooses = has_host && is_plain && !replays && !gives_sums;
  sf_library library = chooses ? SF_LIBRARY_HOST : SF_LIBRARY_NONE;
  if (!sf_add_attention_call(r, position, parts, given, library, out_results)) return false;
  if (gives_sums) out_results[1] = sf_filled_up(r->copying->to, out_results[1], parts->shapes[1]);
  return true;
}

/* Written out. These functions read the original graph. */

typedef struct {
  sf_softmax softmax;
  bool blind_gives_nan;
  bool drops_a_column; /* the last of the softmax, which is a sink's */
  int factor_count;    /* of the weights, after the softmax */
  sf_value factors[MOST_FACTORS];
  sf_value is_cleared; /* where the softmax is then replaced by 0 */
} weighting;

/* The operand of this operator that comes first, if x is that or an expand of it. */
static sf_value operand_of(const sf_graph *graph, sf_value x, sf_op op) {
  const sf_node *node = sf_node_of(graph, sf_unexpanded(graph, x));
  return node->op == op ? node->operands[0] : sf_no_value();
}

static bool is_number(const sf_graph *graph, sf_value x, double number) {
  const sf_node *node = sf_node_of(graph, sf_repeated_value(graph, x));
  return node->op == SF_OP_CONSTANT && node->constant.real == number;
}

static bool drops_last_column(const sf_copying *copying, const sf_node *node) {
  sf_graph *graph = copying->to;
  bool drops = node->op == SF_OP_SLICE;
  for (int axis = 0; drops && axis < node->rank; axis++) {
    sf_sym size =
        sf_sym_add(graph->env, node->sizes[axis], sf_literal(graph, axis == node->rank - 1));
    drops = sf_proved_equal(graph, node->slice.start[axis], sf_literal(graph, 0)) &&
            sf_sym_is(graph->env, node->slice.step[axis], 1) &&
            sf_proved_equal(graph, size, sf_value_sizes(copying->from, node->operands[0])[axis]);
  }
  return drops;
}

static bool is_softmax(const sf_copying *copying, const sf_node *node, weighting *found) {
  if (node->op != SF_OP_MUL && node->op != SF_OP_DIV) return false;
  sf_value total = node->operands[1];
  if (node->op == SF_OP_MUL) total = operand_of(copying->from, total, SF_OP_RECIPROCAL);
  found->blind_gives_nan = true;
  return sf_find_softmax(copying, sf_row_reduction(copying, total, SF_OP_ADD), &found->softmax) &&
         found->softmax.weights.id == node->operands[0].id;
}

static bool find_weighting(const sf_copying *copying, sf_value weights, weighting *found) {
  const sf_graph *from = copying->from;
  const sf_node *node = sf_node_of(from, weights);
  if (sf_before_reshaping(copying, from, weights).id ||
      (node->op == SF_OP_CAST && sf_is_float(node->dtype)))
    return find_weighting(copying, node->operands[0], found);
  if (is_softmax(copying, node, found)) return true;
  if (node->op == SF_OP_SELECT && is_number(from, node->operands[1], 0)) {
    sf_value top = operand_of(from, node->operands[0], SF_OP_EQ);
    const sf_node *test = sf_node_of(from, sf_unexpanded(from, node->operands[0]));
    if (!find_weighting(copying, node->operands[2], found)) return false;
    if (!top.id || !is_number(from, test->operands[1], -INFINITY)) {
      bool is_first = !found->is_cleared.id;
      return found->is_cleared = node->operands[0], is_first;
    }
    found->blind_gives_nan = false;
    return sf_row_reduction(copying, top, SF_OP_MAXIMUM).id == found->softmax.top.id;
  }
  if (drops_last_column(copying, node)) {
    do node = sf_node_of(from, node->operands[0]);
    while (node->op == SF_OP_CAST && sf_is_float(node->dtype));
    return found->drops_a_column = is_softmax(copying, node, found);
  }
  for (int i = 0; node->op == SF_OP_MUL && i < 2 && found->factor_count < MOST_FACTORS; i++) {
    weighting inner = *found;
    inner.factors[inner.factor_count++] = node->operands[!i];
    if (find_weighting(copying, node->operands[i], &inner)) return *found = inner, true;
  }
  return false;
}

/* The scores of the keys alone, or null. A second shift by the largest score changes nothing. */
static sf_value without_sinks(const sf_copying *copying, sf_value joined, sf_value *out_sinks) {
  const sf_node *node = sf_node_of(copying->from, joined);
  if (sf_subtracted_top(copying, joined).id ||
      (node->op == SF_OP_CAST && node->dtype == SF_FLOAT32))
    return without_sinks(copying, node->operands[0], out_sinks);
  if (node->op != SF_OP_CAT || node->operand_count != 2 || node->axis != node->rank - 1)
    return sf_no_value();
  *out_sinks = node->operands[1];
  sf_sym columns = sf_value_sizes(copying->from, *out_sinks)[node->axis];
  return sf_sym_is(copying->to->env, columns, 1) ? node->operands[0] : sf_no_value();
}

/* Marks what follows from the product, short of the second matmul's result. False if anything
 * else, such as a backward pass, needs some of that. */
static bool follow_product(sf_score_reader *r, int position) {
  const sf_graph *from = r->copying->from;
  const bool *is_root = sf_root_nodes(r->copying->scratch, from);
  int first = (int)r->leaves[SF_SCORE_PRODUCT].id;
  r->has_product = SF_NEW(r->copying->scratch, bool, from->nodes.count);
  r->has_product[first] = true;
  for (int id = first; id < from->nodes.count; id++) {
    for (int i = 0; id != position && i < from->nodes.items[id].operand_count; i++)
      r->has_product[id] |= r->has_product[from->nodes.items[id].operands[i].id];
    if (r->has_product[id] && is_root[id]) return false;
  }
  return true;
}

/* In float32, or 0 if it needs the product. */
static int apart_from_product(sf_score *score, int x) {
  return score->terms[x].has_product ? 0 : sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, x, 0, 0);
}

static bool keep_also(sf_score *score, int x) {
  int factor = apart_from_product(score, x);
  score->kept =
      score->kept ? sf_score_apply(score, SF_OP_MUL, SF_FLOAT32, score->kept, factor, 0) : factor;
  return score->kept;
}

static bool read_sinks_and_factors(sf_score_reader *r, sf_value sinks, const weighting *found) {
  sf_score *score = &r->score;
  if (sinks.id && !(score->sink = apart_from_product(score, sf_read_score(r, sinks)))) return false;
  for (int i = 0; i < found->factor_count; i++)
    if (!keep_also(score, sf_read_matrices(r, found->factors[i], false))) return false;
  return true;
}

/* Weights that are cleared just where the mask hides them differ only in a row that sees nothing.
 */
static bool read_clearing(sf_score_reader *r, sf_value is_cleared, int root) {
  sf_score *score = &r->score;
  if (!is_cleared.id) return true;
  int cleared = sf_read_matrices(r, is_cleared, false);
  int left = sf_score_apply(score, SF_OP_NOT, SF_BOOL, cleared, 0, 0);
  sf_score finished = *score;
  if (!left || !sf_finish_score(&finished, root)) return false;
  if (left == finished.live) return score->blind_gives_nan = false, true;
  return left == finished.clear && sf_score_is(&finished, finished.live, 1) &&
         keep_also(score, left);
}

static bool fuse_written_out(sf_score_reader *r, int position, const sf_product_parts *parts,
                             sf_value *out_results) {
  const sf_graph *from = r->copying->from;
  weighting found = {0};
  if (!find_weighting(r->copying, parts->operands[SF_LEFT], &found)) return false;
  sf_value scores = found.softmax.scores, sinks = {0};
  if (found.drops_a_column) scores = without_sinks(r->copying, scores, &sinks);
  sf_value product = r->leaves[SF_SCORE_PRODUCT] = sf_product_behind(r->copying, scores, NULL);
  r->shape = sf_shape_of(from, scores);
  if (!product.id || r->shape.rank < 2 ||
      sf_value_dtype(from, found.softmax.scores) != SF_FLOAT32 ||
      !sf_is_like_scores(r, parts->operands[SF_LEFT]) || !sf_is_like_scores(r, product) ||
      !follow_product(r, position) || r->has_product[parts->operands[SF_RIGHT].id])
    return false;
  r->score.blind_gives_nan = found.blind_gives_nan;
  r->score.has_rounded_product = sf_is_half(sf_value_dtype(from, product));
  if (!read_sinks_and_factors(r, sinks, &found)) return false;
  int root = sf_score_apply(&r->score, SF_OP_CAST, SF_FLOAT32, sf_read_score(r, scores), 0, 0);
  if (!read_clearing(r, found.is_cleared, root) || !sf_finish_score(&r->score, root)) return false;
  const sf_value *first = sf_node_of(from, sf_node_of(from, product)->operands[0])->operands;
  sf_value given[] = {first[SF_LEFT], first[SF_RIGHT], parts->operands[SF_RIGHT]};
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    given[slot] = sf_beside_scores(r, given[slot], parts->dtypes[0]);
    if (!given[slot].id) return false;
  }
  given[SF_KEY] = sf_transposed(r->copying->to, given[SF_KEY]);
  return sf_add_attention_call(r, position, parts, given, SF_LIBRARY_NONE, out_results);
}

bool sf_fuse_attention(const void *context, const sf_copying *copying, int position,
                       sf_value *out_results) {
  const sf_library_choice *choice = context;
  const sf_node *node = &copying->from->nodes.items[position];
  sf_product_parts parts = sf_parts_of(node);
  if (!sf_has_attention_loop(choice->machine, sf_value_dtype(copying->from, *node->operands)))
    return false;
  sf_score_reader reader = {
      .copying = copying, .is_on_cpu = !choice->machine->is_cuda, .score.count = 1};
  if (node->op == SF_OP_ATTENTION_BACKWARD)
    return sf_fuse_backward_node(choice, &reader, &parts, out_results);
  if (node->op == SF_OP_ATTENTION) return fuse_node(choice, &reader, position, &parts, out_results);
  return node->op == SF_OP_MATMUL && node->operand_count == 2 &&
         fuse_written_out(&reader, position, &parts, out_results);
}
