/* The backward pass of attention becomes a call that carries its terms. */
#include "fuse/attention.h"

#include <math.h>

bool sf_add_attention_gradient(sf_backward_call *call, int term, int form, sf_value matrix) {
  sf_graph *graph = call->reader.copying->to;
  sf_score *score = &call->reader.score;
  if (score->gradient_count == SF_MAX_GRADIENTS || score->terms[term].dtype != SF_FLOAT32 ||
      !sf_vanishes_with_weight(score, term))
    return false;
  if (!matrix.id) {
    sf_sym one = sf_literal(graph, 1), ones[] = {one, one, one, one};
    matrix = sf_filled(graph, sf_value_dtype(graph, call->gradient), 1, SF_SCORE_RANK, ones);
  }
  call->matrices[score->gradient_count] = matrix;
  score->gradients[score->gradient_count++] = (sf_score_gradient){(uint8_t)term, (uint8_t)form};
  return true;
}

bool sf_add_gradient_sums(sf_backward_call *call, int term, uint32_t axes) {
  int rank = call->reader.shape.rank;
  int form = axes >> (rank - 1) & 1   ? SF_OVER_KEYS
             : axes >> (rank - 2) & 1 ? SF_OVER_QUERIES
                                      : SF_WHOLE;
  return sf_add_attention_gradient(call, term, form, sf_no_value());
}

bool sf_finish_backward_call(sf_backward_call *call, int scores) {
  sf_score_reader *r = &call->reader;
  sf_graph *graph = r->copying->to;
  const sf_score *score = &r->score;
  if (!sf_vanishes_with_weight(score, score->summed) ||
      !sf_finish_score(&r->score, scores, r->is_on_cpu))
    return false;
  sf_value operands[SF_MASK + SF_MAX_SCORE_OPERANDS + 1 + SF_MAX_GRADIENTS];
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    operands[slot] = sf_with_four_axes(graph, call->operands[slot]);
    if (slot != SF_QUERY) operands[slot] = sf_unrepeated(r->copying, operands[slot]);
  }
  memcpy(operands + SF_MASK, r->operands, sizeof r->operands);
  int count = SF_MASK + r->operand_count;
  operands[count++] = sf_with_four_axes(graph, call->gradient);
  sf_shape shapes[SF_MAX_GRADIENTS];
  sf_sym strides[SF_MAX_GRADIENTS][SF_SCORE_RANK], keys = r->shape.sizes[r->shape.rank - 1];
  sf_result_type types[SF_MAX_GRADIENTS];
  for (int i = 0; i < score->gradient_count; i++) {
    sf_value matrix = operands[count++] =
        sf_unrepeated(r->copying, sf_with_four_axes(graph, call->matrices[i]));
    if (graph->error.status != SF_OK) return false;
    int form = score->gradients[i].form;
    shapes[i] = sf_shape_of(graph, operands[SF_QUERY]);
    if (form == SF_OVER_QUERIES) shapes[i].sizes[2] = keys;
    shapes[i].sizes[3] = form == SF_WHOLE ? keys : sf_value_sizes(graph, matrix)[3];
    sf_row_major(graph, SF_SCORE_RANK, shapes[i].sizes, strides[i]);
    types[i] = (sf_result_type){SF_FLOAT32, SF_SCORE_RANK, shapes[i].sizes, strides[i]};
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

/* A term from one number for each query, perhaps followed by some that fill the rows up. */
static int read_column(sf_score_reader *r, sf_value rows) {
  sf_graph *graph = r->copying->to;
  sf_shape column = r->shape;
  column.sizes[column.rank - 1] = sf_literal(graph, 1);
  rows =
      sf_narrow(graph, rows, -1, sf_literal(graph, 0), column.sizes[column.rank - 2], (sf_sym){0});
  return sf_score_operand(r, sf_reshape(graph, rows, column.rank, column.sizes), SF_ALONG_KEYS - 1);
}

/* Gives the gradient of the scores. An output and a log-sum-exp that are given may be those of more
 * keys than these, as when attention is computed in parts. */
static int add_softmax_terms(sf_backward_call *call, const sf_product_parts *parts,
                             int *out_weight) {
  sf_score_reader *r = &call->reader;
  sf_graph *graph = r->copying->to;
  sf_score *score = &r->score;
  sf_value output = r->copying->values[parts->operands[SF_OUTPUT].id];
  int top = sf_score_leaf(score, SF_SCORE_TOP), zero = sf_score_real(score, 0), share, mean;
  if (output.id) {
    sf_value terms =
        sf_binary(graph, SF_OP_MUL, sf_widened(graph, call->gradient), sf_widened(graph, output));
    int sums = read_column(r, r->copying->values[parts->operands[SF_LOG_SUM_EXP].id]);
    share = arithmetic(score, SF_OP_EXP, arithmetic(score, SF_OP_SUB, top, sums), 0);
    mean = read_column(r, sf_reduce(graph, SF_OP_ADD, terms, 1, (int[]){-1}));
  } else {
    share = arithmetic(score, SF_OP_RECIPROCAL, sf_score_leaf(score, SF_SCORE_TOTAL), 0);
    mean = sf_score_leaf(score, SF_SCORE_ROW_SUM);
  }
  int is_blind = arithmetic(score, SF_OP_EQ, top, sf_score_real(score, -INFINITY));
  share = sf_score_apply(score, SF_OP_SELECT, SF_FLOAT32, is_blind, zero, share);
  *out_weight = arithmetic(score, SF_OP_MUL, sf_score_leaf(score, SF_SCORE_WEIGHT), share);
  int second = sf_score_leaf(score, SF_SCORE_SECOND_PRODUCT);
  score->summed = output.id ? zero : arithmetic(score, SF_OP_MUL, *out_weight, second);
  return arithmetic(score, SF_OP_MUL, *out_weight, arithmetic(score, SF_OP_SUB, second, mean));
}

static uint32_t broadcast_axes(const sf_score_reader *r, sf_shape shape) {
  uint32_t axes = 0;
  for (int axis = 0, own = shape.rank - r->shape.rank; axis < r->shape.rank; axis++, own++)
    axes |= (uint32_t)(own < 0 || sf_sym_is(r->copying->to->env, shape.sizes[own], 1)) << axis;
  return axes;
}

/* The host's library keeps what has no mask, or one that is in memory anyway, unless it would have
 * to run the forward pass again. A GPU's loop is not tuned, and is only for those who want no
 * library. */
bool sf_fuse_backward_node(const sf_library_choice *choice, const sf_score_reader *reader,
                           const sf_product_parts *parts, sf_value *out_results) {
  if (!reader->is_on_cpu && choice->library != SF_LIBRARY_NONE) return false;
  sf_graph *graph = reader->copying->to;
  sf_backward_call call = {.reader = *reader};
  sf_score *score = &call.reader.score;
  int scale, weight, scores = sf_read_attention_node(&call.reader, parts, &scale, call.operands);
  if (!scores) return false;
  bool skips = parts->operands[SF_MASK].id ? !sf_mask_suits_library(&call.reader)
                                           : parts->product.attention.is_causal;
  if (choice->library == SF_LIBRARY_HOST && parts->operands[SF_LOG_SUM_EXP].id && !skips)
    return false;
  call.gradient = reader->copying->values[parts->operands[SF_OUTPUT_GRADIENT].id];
  int of_scores = add_softmax_terms(&call, parts, &weight);
  int of_products = arithmetic(score, SF_OP_MUL, of_scores, scale);
  const int terms[] = {of_products, of_products, weight};
  const sf_value matrices[] = {call.operands[SF_KEY], call.operands[SF_QUERY], call.gradient};
  SF_EACH_BIT (slot, parts->product.results)
    if (slot == SF_MASK
            ? !sf_add_gradient_sums(&call, of_scores,
                                    broadcast_axes(&call.reader, parts->shapes[slot]))
            : !sf_add_attention_gradient(&call, terms[slot], slot ? SF_OVER_QUERIES : SF_OVER_KEYS,
                                         matrices[slot]))
      return false;
  if (!sf_finish_backward_call(&call, scores)) return false;
  int i = 0;
  SF_EACH_BIT (slot, parts->product.results) {
    sf_value sum = slot == SF_MASK
                       ? sf_sum_to(graph, sf_partly_summed(&call, i), parts->shapes[slot])
                       : sf_sum_over_sharers(graph, call.results[i], parts->shapes[slot]);
    out_results[slot] = sf_cast(graph, sum, parts->dtypes[slot]);
    i++;
  }
  return true;
}
