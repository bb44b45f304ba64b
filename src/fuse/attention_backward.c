/* The backward pass of attention becomes a call that carries its terms. */
#include "fuse/attention.h"

#include <math.h>

enum { ROW_ELEMENTS = 8 };

/* A GPU's loop has one sum for each role, and the first two share their term. */
static bool has_room_for(const sf_score *score, int term, int role) {
  bool has_room = true;
  for (int i = 0; i < score->gradient_count && role != SF_FOR_OTHER; i++) {
    sf_score_gradient other = score->gradients[i];
    has_room &=
        other.role != role && (role > SF_FOR_KEY || other.role > SF_FOR_KEY || other.term == term);
  }
  return has_room;
}

bool sf_add_attention_gradient(sf_backward_call *call, int term, int form, int role,
                               sf_value matrix) {
  sf_graph *graph = call->reader.copying->to;
  sf_score *score = &call->reader.score;
  if (!call->reader.is_on_cpu) {
    term = sf_regrouped(score, term);
    if (role == SF_FOR_OTHER ? matrix.id : !has_room_for(score, term, role)) return false;
  }
  if (score->gradient_count == SF_MAX_GRADIENTS || score->terms[term].dtype != SF_FLOAT32 ||
      !sf_vanishes_with_weight(score, term))
    return false;
  if (!matrix.id) {
    sf_sym one = sf_literal(graph, 1), ones[] = {one, one, one, one};
    matrix = sf_filled(graph, sf_value_dtype(graph, call->gradient), 1, SF_SCORE_RANK, ones);
  }
  call->matrices[score->gradient_count] = matrix;
  score->gradients[score->gradient_count++] =
      (sf_score_gradient){(uint8_t)term, (uint8_t)form, (uint8_t)role};
  return true;
}

/* A GPU's loop holds the keys still, and cannot sum along them. */
bool sf_add_gradient_sums(sf_backward_call *call, int term, uint32_t axes) {
  uint32_t last_four = axes << SF_SCORE_RANK >> call->reader.shape.rank;
  int form = last_four & SF_ALONG_KEYS && call->reader.is_on_cpu ? SF_OVER_KEYS
             : last_four & SF_ALONG_QUERIES                      ? SF_OVER_QUERIES
                                                                 : SF_WHOLE;
  return sf_add_attention_gradient(call, term, form, SF_FOR_OTHER, sf_no_value());
}

/* A term from one number for each query, perhaps followed by some that fill the rows up. */
static int read_column(sf_score_reader *r, sf_value rows) {
  sf_graph *graph = r->copying->to;
  sf_shape column = r->shape;
  column.sizes[column.rank - 1] = sf_literal(graph, 1);
  rows =
      sf_narrow(graph, rows, -1, sf_literal(graph, 0), column.sizes[column.rank - 2], (sf_sym){0});
  return sf_score_operand(r, sf_reshape(graph, rows, column.rank, column.sizes), SF_ALONG_KEYS - 1);
}

static int read_row_sums(sf_backward_call *call) {
  sf_graph *graph = call->reader.copying->to;
  sf_value terms = sf_binary(graph, SF_OP_MUL, sf_widened(graph, call->gradient),
                             sf_widened(graph, call->output));
  return read_column(&call->reader, sf_reduce(graph, SF_OP_ADD, terms, 1, (int[]){-1}));
}

/* Gives the output, and the log-sum-exp in two parts. */
static bool repeat_forward_pass(const sf_backward_call *call, int scores, sf_value *out_results) {
  sf_score_reader forward = call->reader;
  sf_graph *graph = forward.copying->to;
  sf_product_parts parts = {.product.results = 7,
                            .dtypes = {sf_value_dtype(graph, call->gradient)},
                            .shapes = {sf_shape_of(graph, call->gradient)}};
  forward.score.summed = forward.score.gradient_count = 0;
  return sf_finish_score(&forward.score, scores) &&
         sf_add_attention_call(&forward, forward.copying->from->nodes.count, &parts, call->operands,
                               SF_LIBRARY_NONE, out_results);
}

static bool give_figures(sf_backward_call *call, int scores) {
  sf_score_reader *r = &call->reader;
  sf_value saved[] = {call->output, call->log_sum_exp, {0}};
  if (!call->output.id && !repeat_forward_pass(call, scores, saved)) return false;
  call->output = saved[0];
  if (saved[2].id && !(r->score.given.log_total = read_column(r, saved[2]))) return false;
  r->score.given.top = read_column(r, saved[1]);
  r->score.summed = read_row_sums(call);
  return r->score.given.top && r->score.summed;
}

/* A GPU's gradient of an operand has the order of that, which spares it a copy, and rows that are
 * likely to start at multiples of 16 bytes. */
static void lay_out_like(sf_graph *graph, sf_value operand, sf_shape shape, sf_sym *out_strides) {
  sf_sym unit = sf_literal(graph, ROW_ELEMENTS), *sizes = shape.sizes;
  if (sf_sym_estimate(graph->env, sizes[3]) % ROW_ELEMENTS)
    sizes[3] = sf_sym_mul(graph->env, sf_sym_ceildiv(graph->env, sizes[3], unit), unit);
  sf_row_major(graph, SF_SCORE_RANK, sizes, out_strides);
  if (!sf_has_inner_heads(graph, operand)) return;
  out_strides[SF_HEAD_AXIS] = sizes[3];
  out_strides[SF_QUERY_AXIS] = sf_sym_mul(graph->env, sizes[SF_HEAD_AXIS], sizes[3]);
}

/* An input whose strides are all free may come expanded, as the gradient of a sum does. Its copy is
 * made on the way to the rows' sums. */
static sf_value in_settled_layout(sf_graph *graph, sf_value x) {
  const sf_node *base = sf_node_of(graph, x);
  while (sf_op_describe(base->op)->flags & SF_VIEW) base = sf_node_of(graph, base->operands[0]);
  bool is_free = base->op == SF_OP_INPUT;
  for (int axis = 0; is_free && axis < base->rank; axis++)
    is_free = !sf_sym_is(graph->env, base->memory.strides[axis], 1);
  if (!is_free) return x;
  sf_sym strides[SF_SCORE_RANK];
  sf_row_major(graph, SF_SCORE_RANK, sf_value_sizes(graph, x), strides);
  return sf_layout(graph, x, strides);
}

bool sf_finish_backward_call(sf_backward_call *call, int scores) {
  sf_score_reader *r = &call->reader;
  sf_graph *graph = r->copying->to;
  const sf_score *score = &r->score;
  if (!(r->is_on_cpu ? sf_vanishes_with_weight(score, score->summed)
                     : give_figures(call, scores)) ||
      !sf_finish_score(&r->score, scores))
    return false;
  sf_value operands[SF_MASK + SF_MAX_SCORE_OPERANDS + 1 + SF_MAX_GRADIENTS];
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    operands[slot] = sf_with_four_axes(graph, call->operands[slot]);
    if (slot != SF_QUERY) operands[slot] = sf_unrepeated(r->copying, operands[slot]);
    if (!r->is_on_cpu) operands[slot] = sf_in_aligned_rows(graph, operands[slot]);
  }
  memcpy(operands + SF_MASK, r->operands, sizeof r->operands);
  int count = SF_MASK + r->operand_count;
  sf_value gradient = sf_with_four_axes(graph, call->gradient);
  if (!r->is_on_cpu) gradient = sf_in_aligned_rows(graph, in_settled_layout(graph, gradient));
  operands[count++] = gradient;
  const sf_value by_role[] = {operands[SF_KEY], operands[SF_QUERY], gradient};
  sf_shape shapes[SF_MAX_GRADIENTS];
  sf_sym strides[SF_MAX_GRADIENTS][SF_SCORE_RANK], keys = r->shape.sizes[r->shape.rank - 1];
  sf_result_type types[SF_MAX_GRADIENTS];
  for (int i = 0; i < score->gradient_count; i++) {
    int form = score->gradients[i].form, role = score->gradients[i].role;
    bool is_known = !r->is_on_cpu && role != SF_FOR_OTHER;
    sf_value matrix = operands[count++] =
        is_known ? by_role[role]
                 : sf_unrepeated(r->copying, sf_with_four_axes(graph, call->matrices[i]));
    if (graph->error.status != SF_OK) return false;
    shapes[i] = sf_shape_of(graph, operands[SF_QUERY]);
    if (form == SF_OVER_QUERIES) shapes[i].sizes[2] = keys;
    shapes[i].sizes[3] = form == SF_WHOLE ? keys : sf_value_sizes(graph, matrix)[3];
    sf_row_major(graph, SF_SCORE_RANK, shapes[i].sizes, strides[i]);
    if (is_known) lay_out_like(graph, operands[role], shapes[i], strides[i]);
    sf_dtype dtype = is_known && role != SF_FOR_QUERY ? sf_value_dtype(graph, matrix) : SF_FLOAT32;
    types[i] = (sf_result_type){dtype, SF_SCORE_RANK, shapes[i].sizes, strides[i]};
  }
  sf_library_call library_call = {.product = {.size = sizeof(sf_product),
                                              .op = SF_OP_ATTENTION_BACKWARD,
                                              .operands = 7,
                                              .results = 1,
                                              .attention = {.size = sizeof(sf_attention_attributes),
                                                            .log_sum_exp_multiple = 1}},
                                  .library = SF_LIBRARY_NONE,
                                  .score = score};
  sf_call_spec spec = {.name = "attention_backward",
                       .operand_count = count,
                       .operands = operands,
                       .size_count = r->size_count,
                       .sizes = r->sizes,
                       .result_count = score->gradient_count,
                       .results = types};
  sf_add_call(graph, SF_OP_CALL, spec, &library_call, call->results);
  for (int i = 0; i < score->gradient_count; i++) {
    sf_shape shape = r->shape;
    memcpy(shape.sizes + shape.rank - 2, shapes[i].sizes + 2, 2 * sizeof *shape.sizes);
    call->results[i] = sf_reshape(graph, call->results[i], shape.rank, shape.sizes);
  }
  return true;
}

sf_value sf_partly_summed(const sf_backward_call *call, int number) {
  sf_value x = call->results[number];
  return call->reader.score.gradients[number].form == SF_OVER_QUERIES
             ? sf_transposed(call->reader.copying->to, x)
             : x;
}

/* The node. */

static int arithmetic(sf_score *score, sf_op op, int a, int b) {
  return sf_score_apply(score, op, op == SF_OP_EQ ? SF_BOOL : SF_FLOAT32, a, b, 0);
}

/* Gives the gradient of the scores. An output and a log-sum-exp that are given may be those of more
 * keys than these, as when attention is computed in parts. */
static int add_softmax_terms(sf_backward_call *call, int *out_weight) {
  sf_score_reader *r = &call->reader;
  sf_score *score = &r->score;
  int second = sf_score_leaf(score, SF_SCORE_SECOND_PRODUCT);
  if (!r->is_on_cpu) {
    *out_weight = sf_score_leaf(score, SF_SCORE_WEIGHT);
    return arithmetic(score, SF_OP_MUL, *out_weight,
                      arithmetic(score, SF_OP_SUB, second, sf_score_leaf(score, SF_SCORE_ROW_SUM)));
  }
  int top = sf_score_leaf(score, SF_SCORE_TOP), zero = sf_score_real(score, 0), share, mean;
  if (call->output.id) {
    int sums = read_column(r, call->log_sum_exp);
    share = arithmetic(score, SF_OP_EXP, arithmetic(score, SF_OP_SUB, top, sums), 0);
    mean = read_row_sums(call);
  } else {
    share = arithmetic(score, SF_OP_RECIPROCAL, sf_score_leaf(score, SF_SCORE_TOTAL), 0);
    mean = sf_score_leaf(score, SF_SCORE_ROW_SUM);
  }
  int is_blind = arithmetic(score, SF_OP_EQ, top, sf_score_real(score, -INFINITY));
  share = sf_score_apply(score, SF_OP_SELECT, SF_FLOAT32, is_blind, zero, share);
  *out_weight = arithmetic(score, SF_OP_MUL, sf_score_leaf(score, SF_SCORE_WEIGHT), share);
  score->summed = call->output.id ? zero : arithmetic(score, SF_OP_MUL, *out_weight, second);
  return arithmetic(score, SF_OP_MUL, *out_weight, arithmetic(score, SF_OP_SUB, second, mean));
}

static uint32_t broadcast_axes(const sf_score_reader *r, sf_shape shape) {
  uint32_t axes = 0;
  for (int axis = 0, own = shape.rank - r->shape.rank; axis < r->shape.rank; axis++, own++)
    axes |= (uint32_t)(own < 0 || sf_sym_is(r->copying->to->env, shape.sizes[own], 1)) << axis;
  return axes;
}

/* The host's library keeps a mask that is in memory anyway; on a CPU, what skips nothing; and on a
 * GPU, wide heads. But where a GPU's node names none of its kernels, it gives no log-sum-exp
 * quickly. */
bool sf_trains_faster(const sf_machine *machine, const sf_score_reader *r,
                      const sf_product_parts *parts) {
  for (const sf_value *x = parts->operands + SF_KEY; x <= parts->operands + SF_VALUE; x++)
    if (!sf_has_tuned_backward(machine, sf_value_dtype(r->copying->from, *x),
                               sf_likely_width(r->copying, *x)))
      return false;
  if (!r->is_on_cpu && !parts->product.attention.host_kernel) return true;
  return parts->operands[SF_MASK].id ? !sf_mask_suits_library(r)
                                     : !r->is_on_cpu || parts->product.attention.is_causal;
}

/* With nothing saved, the host's library would have to run the forward pass again. A GPU's is still
 * the faster, in the cases that come without. */
bool sf_fuse_backward_node(const sf_library_choice *choice, const sf_score_reader *reader,
                           const sf_product_parts *parts, sf_value *out_results) {
  sf_graph *graph = reader->copying->to;
  const sf_value *values = reader->copying->values;
  sf_backward_call call = {.reader = *reader,
                           .gradient = values[parts->operands[SF_OUTPUT_GRADIENT].id],
                           .output = values[parts->operands[SF_OUTPUT].id],
                           .log_sum_exp = values[parts->operands[SF_LOG_SUM_EXP].id]};
  sf_score *score = &call.reader.score;
  int scale, weight, scores = sf_read_attention_node(&call.reader, parts, &scale, call.operands);
  if (!scores) return false;
  if (choice->library == SF_LIBRARY_HOST &&
      !(call.output.id ? sf_trains_faster(choice->machine, &call.reader, parts)
                       : reader->is_on_cpu))
    return false;
  int of_scores = add_softmax_terms(&call, &weight);
  int of_products = arithmetic(score, SF_OP_MUL, of_scores, scale);
  const int terms[] = {of_products, of_products, weight};
  const sf_value matrices[] = {call.operands[SF_KEY], call.operands[SF_QUERY], call.gradient};
  SF_EACH_BIT (slot, parts->product.results)
    if (slot == SF_MASK
            ? !sf_add_gradient_sums(&call, of_scores,
                                    broadcast_axes(&call.reader, parts->shapes[slot]))
            : !sf_add_attention_gradient(&call, terms[slot], slot ? SF_OVER_QUERIES : SF_OVER_KEYS,
                                         slot, matrices[slot]))
      return false;
  if (!sf_finish_backward_call(&call, scores)) return false;
  int i = 0;
  SF_EACH_BIT (slot, parts->product.results) {
    sf_value sum =
        slot == SF_MASK
            ? sf_sum_to(graph, sf_partly_summed(&call, i), parts->shapes[slot])
            : sf_sum_over_sharers(graph, sf_widened(graph, call.results[i]), parts->shapes[slot]);
    out_results[slot] = sf_cast(graph, sum, parts->dtypes[slot]);
    i++;
  }
  return true;
}
