/* gradient.c: the gradients of products, as products, so that libraries can compute them too. */
#include "graph/products/products.h"

/* a times b, laid out as the operand whose gradient it is, so that no copy has to transpose it. */
static sf_value product_like(sf_graph *graph, sf_value operand, sf_value a, sf_value b) {
  const sf_node *node = sf_node_of(graph, operand);
  if (node->op != SF_OP_PERMUTE || node->order[node->rank - 1] != node->rank - 2)
    return sf_matmul(graph, a, b);
  sf_value left = sf_transposed(graph, b);
  return sf_transposed(graph, sf_matmul(graph, left, sf_transposed(graph, a)));
}

static void of_matmul(sf_graph *graph, const sf_product_parts *parts, uint32_t wanted,
                      sf_value gradient, sf_value *out) {
  const sf_matmul_attributes *by = &parts->product.matmul;
  const sf_value *operands = parts->operands;
  if (wanted >> SF_LEFT & 1)
    out[SF_LEFT] = sf_scaled(
        graph,
        product_like(graph, operands[SF_LEFT], gradient, sf_transposed(graph, operands[SF_RIGHT])),
        by->alpha);
  if (wanted >> SF_RIGHT & 1)
    out[SF_RIGHT] = sf_scaled(
        graph,
        product_like(graph, operands[SF_RIGHT], sf_transposed(graph, operands[SF_LEFT]), gradient),
        by->alpha);
  if (wanted >> SF_BIAS & 1)
    out[SF_BIAS] = sf_sum_to(graph, sf_scaled(graph, gradient, by->beta),
                             sf_shape_of(graph, operands[SF_BIAS]));
}

/* Each of its three forms has the other two as its gradients. */
static void of_grouped_matmul(sf_graph *graph, const sf_value *operands, uint32_t wanted,
                              sf_value gradient, sf_value *out) {
  if (wanted >> SF_LEFT & 1)
    out[SF_LEFT] = sf_grouped_matmul(graph, gradient, sf_transposed(graph, operands[SF_RIGHT]),
                                     operands[SF_OFFSETS]);
  if (wanted >> SF_RIGHT & 1)
    out[SF_RIGHT] = sf_grouped_matmul(graph, sf_transposed(graph, operands[SF_LEFT]), gradient,
                                      operands[SF_OFFSETS]);
}

static sf_value as_product(const void *context, sf_graph *graph, sf_value a, sf_value b) {
  (void)context;
  return sf_matmul(graph, a, b);
}

/* The same operands and attributes, for the backward form. */
static sf_product_parts turned_back(const sf_product_parts *parts, sf_op op, uint32_t wanted) {
  sf_product_parts back = {.product = parts->product};
  memcpy(back.operands, parts->operands, sizeof back.operands);
  back.product.op = op;
  back.product.results = wanted;
  return back;
}

static void of_attention(sf_graph *graph, const sf_product_parts *parts, uint32_t wanted,
                         const sf_value *results, const sf_value *gradients, sf_value *out) {
  if (parts->product.attention.dropout > 0) {
    (void)sf_refuse(
        graph, SF_ERR_INVALID,
        "attention with dropout has no gradient. Write it with matmul and random_bits.");
    return;
  }
  sf_product_parts back = turned_back(parts, SF_OP_ATTENTION_BACKWARD, wanted);
  back.operands[SF_OUTPUT_GRADIENT] = gradients[0];
  if (!gradients[1].id) {
    if (results[0].id && results[1].id) {
      back.operands[SF_OUTPUT] = results[0];
      back.operands[SF_LOG_SUM_EXP] = results[1];
    }
    sf_add_product(graph, &back.product, NULL, back.operands, NULL, out);
    return;
  }
  /* No library takes a gradient for the log-sum-exp. */
  if (!gradients[0].id) {
    sf_shape output = sf_shape_of(graph, parts->operands[SF_QUERY]);
    output.sizes[output.rank - 1] =
        sf_value_sizes(graph, parts->operands[SF_VALUE])[output.rank - 1];
    back.operands[SF_OUTPUT_GRADIENT] = sf_filled(
        graph, sf_value_dtype(graph, parts->operands[SF_QUERY]), 0, output.rank, output.sizes);
  }
  if (sf_shape_product(graph, &back))
    sf_expand_attention_backward(graph, &back, (sf_multiplier){.multiply = as_product},
                                 gradients[1], out);
}

/* The bias's gradient is a sum, which fuses with what makes the result's. */
static void of_convolution(sf_graph *graph, const sf_product_parts *parts, uint32_t wanted,
                           sf_value gradient, sf_value *out) {
  sf_product_parts back = turned_back(parts, SF_OP_CONVOLUTION_BACKWARD, wanted & ~(1U << SF_BIAS));
  back.operands[SF_IMAGE_GRADIENT] = gradient;
  if (back.product.results) sf_add_product(graph, &back.product, NULL, back.operands, NULL, out);
  if (wanted >> SF_BIAS & 1) out[SF_BIAS] = sf_channel_sums(graph, gradient);
}

void sf_differentiate_product(sf_graph *graph, const sf_product_parts *parts, uint32_t wanted,
                              const sf_value *results, const sf_value *result_gradients,
                              sf_value *out_gradients) {
  switch (parts->product.op) {
  case SF_OP_MATMUL: of_matmul(graph, parts, wanted, result_gradients[0], out_gradients); break;
  case SF_OP_GROUPED_MATMUL:
    of_grouped_matmul(graph, parts->operands, wanted, result_gradients[0], out_gradients);
    break;
  case SF_OP_ATTENTION:
    of_attention(graph, parts, wanted, results, result_gradients, out_gradients);
    break;
  case SF_OP_CONVOLUTION:
    of_convolution(graph, parts, wanted, result_gradients[0], out_gradients);
    break;
  default:
    (void)sf_refuse(graph, SF_ERR_INVALID, "%s has no gradient. Detach its results.",
                    sf_op_describe(parts->product.op)->name);
  }
}
