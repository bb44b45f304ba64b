/* matmul.c: a matmul in primitives, and the small steps that all products share. */
#include "graph/products/products.h"

sf_value sf_transposed(sf_graph *graph, sf_value x) {
  int rank = sf_value_rank(graph, x), order[SF_MAX_RANK];
  for (int axis = 0; axis < rank; axis++)
    order[axis] = axis < rank - 2 ? axis : 2 * rank - 3 - axis;
  return sf_permute(graph, x, order);
}

sf_value sf_scaled(sf_graph *graph, sf_value x, sf_factor factor) {
  if (!factor.is_given) return x;
  x = sf_widened(graph, x);
  return sf_binary(graph, SF_OP_MUL, x, sf_number_like(graph, x, factor.value));
}

sf_value sf_sum_to(sf_graph *graph, sf_value x, sf_shape like) {
  int added = sf_value_rank(graph, x) - like.rank, axes[SF_MAX_RANK], count = 0;
  for (int axis = 0; axis < added + like.rank; axis++)
    if (axis < added || sf_proved_equal(graph, like.sizes[axis - added], sf_literal(graph, 1)))
      axes[count++] = axis;
  return sf_reshape(graph, sf_reduce(graph, SF_OP_ADD, x, count, axes), like.rank, like.sizes);
}

sf_value sf_channel_sums(sf_graph *graph, sf_value x) {
  return sf_reduce(graph, SF_OP_ADD, x, sf_value_rank(graph, x) - 1, (int[]){0, 2, 3, 4});
}

bool sf_can_generate(const sf_graph *graph, const sf_node *node) {
  const sf_product *product =
      node->op == SF_OP_CALL && node->library_call ? &node->library_call->product : NULL;
  if (!product || !sf_is_matmul(product->op) || product->has_open_strides) return false;
  const sf_matmul_attributes *by = &product->matmul;
  const sf_result_type *result = node->call->results;
  bool has_row =
      !sf_adds_bias(product) || (sf_value_rank(graph, node->operands[SF_BIAS]) &&
                                 sf_value_dtype(graph, node->operands[SF_BIAS]) == result->dtype);
  if (product->op != SF_OP_MATMUL) return has_row;
  return result->rank <= 3 && sf_is_float(result->dtype) && !sf_is_float8(result->dtype) &&
         has_row && (!by->alpha.is_given || by->alpha.value == 1) &&
         (!by->beta.is_given || by->beta.value == 1);
}

/* Widened, and with an axis of size 1 at `place`. */
static sf_value factor_of_terms(sf_graph *graph, sf_value x, int place) {
  sf_shape shape = sf_shape_of(graph, x);
  sf_sym sizes[SF_MAX_RANK + 1];
  for (int axis = 0; axis <= shape.rank; axis++)
    sizes[axis] = axis == place ? sf_literal(graph, 1) : shape.sizes[axis - (axis > place)];
  return sf_reshape(graph, sf_widened(graph, x), shape.rank + 1, sizes);
}

sf_value sf_expand_matmul(sf_graph *graph, sf_value a, sf_value b) {
  if (!a.id || !b.id) return sf_no_value();
  int rank = sf_value_rank(graph, a);
  a = factor_of_terms(graph, a, rank);
  b = factor_of_terms(graph, b, rank - 2);
  return sf_reduce(graph, SF_OP_ADD, sf_binary(graph, SF_OP_MUL, a, b), 1, (int[]){rank - 1});
}

sf_value sf_finish_matmul(sf_graph *graph, const sf_product_parts *parts, sf_value product) {
  const sf_matmul_attributes *by = &parts->product.matmul;
  sf_value bias = parts->operands[SF_BIAS];
  product = sf_scaled(graph, product, by->alpha);
  if (bias.id && !(by->beta.is_given && by->beta.value == 0))
    product =
        sf_binary(graph, SF_OP_ADD, product, sf_scaled(graph, sf_widened(graph, bias), by->beta));
  return sf_cast(graph, product, parts->dtypes[0]);
}
