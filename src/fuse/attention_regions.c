/* Finding the backward pass of attention where it is written out.
 *
 * Its region is a softmax that is computed again, the product of the output's gradient and the
 * values, one sum along the keys, and pointwise work on those. Its exits are where that meets a
 * matmul, another sum, or anything else. */
#include "fuse/attention.h"

#include "graph/copy.h"

typedef struct {
  sf_copying copying;
  sf_value *values;
  sf_value *replacements; /* for each exit that a call has given */
  const sf_machine *machine;
} fuser;

typedef struct {
  sf_value leaves[SF_SCORE_ROW_SUM + 1], scores;
  bool *has_product;
  int exit_count;
  sf_value exits[SF_MAX_GRADIENTS]; /* a matmul, a sum, or a node that is needed whole */
} region;

static bool is_pointwise(const sf_node *node) {
  return sf_op_describe(node->op)->flags & SF_POINTWISE && node->op != SF_OP_CHECKED;
}

static bool is_view(const sf_node *node) {
  return sf_op_describe(node->op)->flags & SF_VIEW || node->op == SF_OP_LAYOUT ||
         node->op == SF_OP_COPY;
}

static bool uses_any(const sf_node *node, const bool *flags) {
  bool uses = false;
  for (int i = 0; i < node->operand_count; i++) uses |= flags[node->operands[i].id];
  return uses;
}

/* Flags a node, and all that follows from flagged ones within a row of scores. It stops where a
 * finished gradient is added to another, as for a bias that layers share. */
static void spread(const sf_graph *graph, const region *found, sf_value first, bool *flags) {
  flags[first.id] = true;
  for (uint32_t id = first.id + 1; id < (uint32_t)graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    bool stays = is_pointwise(node) || is_view(node);
    uint32_t row_sum = found->leaves[SF_SCORE_ROW_SUM].id;
    if (node->op == SF_OP_ADD && row_sum && id > row_sum)
      stays = flags[node->operands[0].id] && flags[node->operands[1].id];
    for (int kind = SF_SCORE_TOP; kind <= SF_SCORE_ROW_SUM; kind++)
      stays |= found->leaves[kind].id == id;
    flags[id] |= stays && uses_any(node, flags);
  }
}

static bool find_row_sum(const sf_copying *copying, region *found) {
  const sf_graph *from = copying->from;
  for (sf_value x = found->leaves[SF_SCORE_TOTAL]; ++x.id < (uint32_t)from->nodes.count;) {
    const sf_node *node = sf_node_of(from, x);
    if (!copying->is_live[x.id] || !sf_reduces_rows(node, SF_OP_ADD) ||
        !uses_any(node, found->has_product))
      continue;
    const sf_node *summed = sf_node_of(from, node->operands[0]);
    found->leaves[SF_SCORE_ROW_SUM] = x;
    for (int i = 0; summed->op == SF_OP_MUL && i < 2; i++)
      if ((found->leaves[SF_SCORE_SECOND_PRODUCT] =
               sf_product_behind(copying, summed->operands[i], found->has_product))
              .id)
        return true;
    break;
  }
  return false;
}

static bool add_exit(region *found, sf_value x) {
  for (int i = 0; i < found->exit_count; i++)
    if (found->exits[i].id == x.id) return true;
  if (found->exit_count == SF_MAX_GRADIENTS) return false;
  found->exits[found->exit_count++] = x;
  return true;
}

static bool add_whole_exit(const sf_graph *graph, region *found, sf_value x) {
  while (is_view(sf_node_of(graph, x))) x = sf_node_of(graph, x)->operands[0];
  return add_exit(found, x);
}

/* As the forward pass does, which a checkpoint may repeat here. */
static bool multiplies_by_values(const sf_copying *copying, const sf_node *matmul,
                                 const bool *has_product) {
  sf_value x = matmul->operands[SF_LEFT];
  while (sf_before_reshaping(copying, copying->from, x).id)
    x = sf_before_reshaping(copying, copying->from, x);
  return has_product[x.id] && sf_node_of(copying->from, x)->op != SF_OP_PERMUTE;
}

static bool find_exits(const sf_copying *copying, const bool *has_gradient, region *found) {
  const sf_graph *from = copying->from;
  const bool *is_root = sf_root_nodes(copying->scratch, from);
  bool fits = true;
  for (sf_value x = {1}; x.id < (uint32_t)from->nodes.count; x.id++) {
    const sf_node *node = sf_node_of(from, x);
    if (has_gradient[x.id] && is_root[x.id]) fits &= add_whole_exit(from, found, x);
    if (!copying->is_live[x.id] || found->has_product[x.id] || !uses_any(node, found->has_product))
      continue;
    bool is_late = uses_any(node, has_gradient);
    if (node->op == SF_OP_MATMUL && node->operand_count == 2 &&
        !node->library_call->product.has_open_strides) {
      if (is_late || !multiplies_by_values(copying, node, found->has_product))
        fits &= add_exit(found, x);
    } else if (is_late && node->op == SF_OP_REDUCE && node->reduce.combine == SF_OP_ADD) {
      fits &= add_exit(found, x);
    } else {
      for (int i = 0; i < node->operand_count; i++)
        if (has_gradient[node->operands[i].id])
          fits &= add_whole_exit(from, found, node->operands[i]);
    }
  }
  return fits && found->exit_count;
}

static int64_t depth_of(const sf_copying *copying, sf_value product) {
  const sf_node *matmul =
      sf_node_of(copying->from, sf_node_of(copying->from, product)->operands[0]);
  return sf_likely_width(copying, matmul->operands[SF_LEFT]);
}

static bool find_region(const fuser *f, sf_value total, region *found) {
  const sf_copying *copying = &f->copying;
  const sf_graph *from = copying->from;
  sf_softmax softmax;
  if (!copying->is_live[total.id] || !sf_find_softmax(copying, total, &softmax)) return false;
  sf_value product = sf_product_behind(copying, softmax.scores, NULL);
  if (!product.id || sf_value_dtype(from, total) != SF_FLOAT32) return false;
  *found = (region){.leaves = {[SF_SCORE_PRODUCT] = product,
                               [SF_SCORE_WEIGHT] = softmax.weights,
                               [SF_SCORE_TOP] = softmax.top,
                               [SF_SCORE_TOTAL] = total},
                    .scores = softmax.scores,
                    .has_product = SF_NEW(copying->scratch, bool, from->nodes.count)};
  spread(from, found, product, found->has_product);
  if (!find_row_sum(copying, found)) return false;
  sf_value second = found->leaves[SF_SCORE_SECOND_PRODUCT];
  bool *has_gradient = SF_NEW(copying->scratch, bool, from->nodes.count);
  spread(from, found, second, has_gradient);
  memset(found->has_product, 0, (size_t)from->nodes.count);
  spread(from, found, product, found->has_product);
  for (int id = 1; id < from->nodes.count; id++) found->has_product[id] |= has_gradient[id];
  int64_t width = sf_max(depth_of(copying, product), depth_of(copying, second));
  return sf_has_tuned_backward(f->machine, sf_value_dtype(from, second), width) &&
         !has_gradient[softmax.scores.id] && find_exits(copying, has_gradient, found);
}

static void copy_node(const fuser *f, uint32_t id) {
  const sf_graph *from = f->copying.from;
  sf_graph *graph = f->copying.to;
  const sf_node *node = &from->nodes.items[id];
  if (f->values[id].id || graph->error.status != SF_OK) return;
  f->values[id] = f->replacements[node->op == SF_OP_RESULT ? node->operands[0].id : id];
  if (f->values[id].id) return;
  /* These count on the strides of a result. */
  bool needs_layout = node->op == SF_OP_CALL || node->op == SF_OP_STRIDED;
  for (int i = 0; needs_layout && i < node->operand_count; i++) {
    const sf_node *operand = sf_node_of(from, node->operands[i]);
    sf_value *own = &f->values[node->operands[i].id];
    if (operand->op == SF_OP_RESULT && f->replacements[operand->operands[0].id].id)
      *own = sf_layout(graph, *own, operand->memory.strides);
  }
  f->values[id] = sf_copy_node(graph, f->copying.scratch, node, f->values);
}

/* Copies, ahead of their turn, the nodes outside the region that its exits need. False if one of
 * them needs an exit, or would pass something that must keep its place. */
static bool copy_needs(const fuser *f, const region *found, uint32_t first) {
  const sf_graph *from = f->copying.from;
  bool *is_needed = SF_NEW(f->copying.scratch, bool, from->nodes.count);
  bool *is_inside = SF_COPY(f->copying.scratch, found->has_product, from->nodes.count);
  uint32_t last = first;
  for (int i = 0; i < found->exit_count; i++) {
    is_needed[found->exits[i].id] = is_inside[found->exits[i].id] = true;
    last = (uint32_t)sf_max(last, found->exits[i].id);
  }
  for (uint32_t id = last; id >= first; id--) {
    const sf_node *node = &from->nodes.items[id];
    if (f->copying.is_live[id] && (node->op == SF_OP_ITEM || sf_is_barrier(node))) return false;
    if (is_needed[id] && !is_inside[id] && (uses_any(node, is_inside) || sf_has_effects(node)))
      return false;
    for (int i = 0; is_needed[id] && i < node->operand_count; i++)
      is_needed[node->operands[i].id] = true;
  }
  for (uint32_t id = first; id < last; id++)
    if (is_needed[id] && !is_inside[id]) copy_node(f, id);
  return true;
}

static int read_term(sf_score_reader *r, sf_value x, bool is_transposed) {
  int term = sf_read_matrices(r, x, is_transposed);
  return r->is_on_cpu ? term : sf_in_final_weights(&r->score, term);
}

static bool swaps_last_axes(const sf_node *node) {
  bool swaps = node->op == SF_OP_PERMUTE && node->rank >= 2;
  for (int axis = 0; swaps && axis < node->rank; axis++)
    swaps = node->order[axis] == (axis < node->rank - 2 ? axis : 2 * node->rank - 3 - axis);
  return swaps;
}

/* The earliest node that has the same matrices as x, in the same order, or their transposes. */
static sf_value first_with_matrices(const sf_copying *copying, sf_value x, bool *is_transposed) {
  for (sf_value at = x; at.id;) {
    sf_shape own = sf_shape_of(copying->from, at), wanted = sf_shape_of(copying->from, x);
    bool is_same = own.rank >= 2;
    for (int i = 1; is_same && i <= 2; i++)
      is_same =
          sf_proved_equal(copying->to, own.sizes[own.rank - i], wanted.sizes[wanted.rank - i]);
    const sf_node *node = sf_node_of(copying->from, at);
    if (is_same) x = at;
    if (is_same && swaps_last_axes(node))
      x = at = node->operands[0], *is_transposed ^= 1;
    else
      at = sf_before_reshaping(copying, copying->from, at);
  }
  return x;
}

/* By which operand of the two products a gradient's matrix is, if any. */
static int role_of(const sf_score_reader *r, int form, sf_value matrix, bool is_transposed) {
  const sf_graph *from = r->copying->from;
  matrix = first_with_matrices(r->copying, matrix, &is_transposed);
  for (int role = SF_FOR_QUERY; role <= SF_FOR_VALUE; role++) {
    sf_value product = r->leaves[role == SF_FOR_VALUE ? SF_SCORE_SECOND_PRODUCT : SF_SCORE_PRODUCT];
    const sf_node *matmul = sf_node_of(from, sf_node_of(from, product)->operands[0]);
    bool is_right = role == SF_FOR_QUERY, is_turned = is_right;
    if (is_right == (form == SF_OVER_KEYS) &&
        first_with_matrices(r->copying, matmul->operands[is_right], &is_turned).id == matrix.id &&
        is_turned == is_transposed)
      return role;
  }
  return SF_FOR_OTHER;
}

/* The loop multiplies in the dtype of its operands. */
static bool fits_dtype(const sf_score *score, int id, sf_dtype dtype) {
  const sf_score_term *term = &score->terms[id];
  return term->dtype == dtype ||
         (term->op == SF_OP_CAST && score->terms[term->operands[0]].dtype == dtype);
}

static bool read_matmul(sf_backward_call *call, const sf_node *node) {
  sf_score_reader *r = &call->reader;
  bool is_right = r->has_product[node->operands[SF_RIGHT].id];
  if (r->has_product[node->operands[SF_LEFT].id] == is_right) return false;
  const sf_score_reader before = *r;
  for (int is_transposed = 0; is_transposed < 2; is_transposed++, *r = before) {
    int term = read_term(r, node->operands[is_right], is_transposed);
    if (!term) continue;
    int form = is_transposed == is_right ? SF_OVER_KEYS : SF_OVER_QUERIES;
    sf_value given = node->operands[!is_right];
    sf_dtype dtype = sf_value_dtype(r->copying->to, call->gradient);
    if (!fits_dtype(&r->score, term, dtype)) return false;
    sf_value matrix = sf_beside_scores(r, given, dtype);
    if (is_right) matrix = sf_transposed(r->copying->to, matrix);
    return matrix.id &&
           sf_add_attention_gradient(call, term, form, role_of(r, form, given, is_right), matrix);
  }
  return false;
}

static bool read_exit(sf_backward_call *call, sf_value x) {
  sf_score_reader *r = &call->reader;
  const sf_node *node = sf_node_of(r->copying->from, x);
  if (node->op == SF_OP_MATMUL) return read_matmul(call, node);
  if (r->has_product[x.id]) return sf_add_gradient_sums(call, read_term(r, x, false), 0);
  int term = read_term(r, node->operands[0], false);
  return term && sf_add_gradient_sums(call, term,
                                      node->reduce.axes << r->shape.rank >>
                                          sf_value_rank(r->copying->from, node->operands[0]));
}

static void replace_exit(const fuser *f, const sf_backward_call *call, int number, sf_value x) {
  sf_graph *graph = f->copying.to;
  const sf_node *node = sf_node_of(f->copying.from, x);
  sf_value made = call->results[number];
  if (node->op == SF_OP_MATMUL) {
    if (call->reader.has_product[node->operands[SF_RIGHT].id]) made = sf_transposed(graph, made);
    made = sf_reshape(graph, made, node->call->results->rank, node->call->results->sizes);
  } else if (call->reader.has_product[x.id]) {
    made = sf_reshape(graph, made, node->rank, node->sizes);
  } else {
    made = sf_partly_summed(call, number);
    sf_shape shape = sf_shape_of(f->copying.from, node->operands[0]);
    int axes[SF_MAX_RANK], count = 0;
    for (int i = 1; made.id && i <= 2; i++)
      shape.sizes[shape.rank - i] = sf_value_sizes(graph, made)[call->reader.shape.rank - i];
    SF_EACH_BIT (axis, node->reduce.axes) axes[count++] = axis;
    made =
        sf_reduce(graph, SF_OP_ADD, sf_reshape(graph, made, shape.rank, shape.sizes), count, axes);
  }
  f->replacements[x.id] =
      sf_cast(graph, made, node->op == SF_OP_MATMUL ? node->call->results->dtype : node->dtype);
}

/* A softmax that gives zeros for a row of minus infinity looks at the top. */
static bool guards_blind_rows(const sf_score *score) {
  bool guards = false;
  for (int id = 1; id < score->count; id++) guards |= score->terms[id].kind == SF_SCORE_TOP;
  return guards;
}

static void fuse_region(const fuser *f, const region *found, uint32_t first) {
  const sf_graph *from = f->copying.from;
  sf_backward_call call = {
      .reader = {.copying = &f->copying, .is_on_cpu = !f->machine->is_cuda, .score.count = 1}};
  sf_score_reader *r = &call.reader;
  r->shape = sf_shape_of(from, found->scores);
  r->has_product = found->has_product;
  memcpy(r->leaves, found->leaves, sizeof r->leaves);
  sf_value products[] = {r->leaves[SF_SCORE_PRODUCT], r->leaves[SF_SCORE_SECOND_PRODUCT]};
  sf_value *const factors[][2] = {{&call.operands[SF_QUERY], &call.operands[SF_KEY]},
                                  {&call.gradient, &call.operands[SF_VALUE]}};
  if (r->shape.rank < 2 || !copy_needs(f, found, first)) return;
  int scores = sf_read_score(r, found->scores);
  r->score.summed =
      sf_read_matrices(r, sf_node_of(from, r->leaves[SF_SCORE_ROW_SUM])->operands[0], false);
  if (!scores || !r->score.summed || (!r->is_on_cpu && !sf_sums_as_softmax_does(&r->score))) return;
  sf_dtype dtype = sf_value_dtype(from, products[1]);
  r->score.has_rounded_product = sf_is_half(sf_value_dtype(from, products[0]));
  for (int i = 0; i < SF_COUNT(products); i++) {
    const sf_node *matmul = sf_node_of(from, sf_node_of(from, products[i])->operands[0]);
    if (!sf_is_like_scores(r, products[i])) return;
    for (int slot = SF_LEFT; slot <= SF_RIGHT; slot++)
      if (!(*factors[i][slot] = sf_beside_scores(r, matmul->operands[slot], dtype)).id) return;
    *factors[i][SF_RIGHT] = sf_transposed(f->copying.to, *factors[i][SF_RIGHT]);
  }
  for (int i = 0; i < found->exit_count; i++)
    if (!read_exit(&call, found->exits[i])) return;
  r->score.blind_gives_nan = !guards_blind_rows(&r->score);
  if (!sf_finish_backward_call(&call, scores)) return;
  for (int i = 0; i < found->exit_count; i++) replace_exit(f, &call, i, found->exits[i]);
}

/* Whether there may be a softmax's backward pass, which has a second sum along the same axis. */
static bool may_have_work(const sf_graph *graph) {
  bool has_softmax = false;
  for (int id = 1; id < graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    if (!sf_reduces_rows(node, SF_OP_ADD)) continue;
    sf_op summed = sf_node_of(graph, node->operands[0])->op;
    if (has_softmax && summed == SF_OP_MUL) return true;
    has_softmax |= summed == SF_OP_EXP;
  }
  return false;
}

sf_status sf_fuse_backward_regions(sf_arena *arena, const sf_machine *machine,
                                   const sf_graph *graph, sf_graph **out_graph, sf_error *err) {
  if (!may_have_work(graph)) return SF_OK;
  sf_env *env = sf_env_clone(graph->env);
  sf_graph *to = *out_graph = env ? sf_graph_create(env) : NULL;
  sf_env_release(env);
  if (!to) return sf_out_of_memory(err);
  int count = graph->nodes.count;
  sf_value *values = SF_NEW(arena, sf_value, count);
  const fuser f = {{to, graph, arena, sf_live_nodes(arena, graph), values},
                   values,
                   SF_NEW(arena, sf_value, count),
                   machine};
  const region **regions = SF_NEW(arena, const region *, count); /* by their first exits */
  region found;
  bool has_regions = false;
  for (uint32_t id = 1; id < (uint32_t)count; id++) {
    if (!find_region(&f, (sf_value){id}, &found)) continue;
    uint32_t first = UINT32_MAX;
    for (int i = 0; i < found.exit_count; i++) first = (uint32_t)sf_min(first, found.exits[i].id);
    regions[first] = SF_COPY(arena, &found, 1);
    has_regions = true;
  }
  if (!has_regions) {
    sf_graph_destroy(to);
    *out_graph = NULL;
    return SF_OK;
  }
  sf_copy_inputs(to, graph, values);
  for (uint32_t id = 1; id < (uint32_t)count && to->error.status == SF_OK; id++) {
    if (!f.copying.is_live[id] || values[id].id) continue;
    if (regions[id]) fuse_region(&f, regions[id], id);
    copy_node(&f, id);
  }
  sf_copy_outputs(to, graph, values);
  return sf_graph_usable(to, err);
}
