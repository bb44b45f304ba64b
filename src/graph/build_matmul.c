/* build_matmul.c: a matrix product, as a call on operands of rank 3. */
#include "graph/build.h"

static sf_value batched_call(sf_graph *graph, sf_value a, sf_value b) {
  if (!a.id || !b.id) return sf_no_value();
  const sf_sym *left = sf_value_sizes(graph, a), *right = sf_value_sizes(graph, b);
  const sf_sym sizes[] = {left[0], left[1], right[2]};
  const sf_sym strides[] = {sf_sym_mul(graph->env, sizes[1], sizes[2]), sizes[2],
                            sf_literal(graph, 1)};
  sf_value product;
  sf_call(
      graph,
      &(sf_call_spec){.name = "matmul",
                      .token = SF_TOKEN_MATMUL,
                      .operand_count = 2,
                      .operands = (sf_value[]){a, b},
                      .result_count = 1,
                      .results = &(sf_result_type){sf_value_dtype(graph, a), 3, sizes, strides}},
      &product);
  return product;
}

static sf_value as_batch(sf_graph *graph, sf_value x, int batch_rank, const sf_sym *batch) {
  int rank = sf_value_rank(graph, x);
  sf_sym sizes[SF_MAX_RANK];
  memcpy(sizes, batch, sizeof *sizes * (size_t)batch_rank);
  memcpy(sizes + batch_rank, sf_value_sizes(graph, x) + rank - 2, sizeof *sizes * 2);
  const sf_sym flat[] = {sf_element_count(graph, batch_rank, batch), sizes[batch_rank],
                         sizes[batch_rank + 1]};
  return sf_reshape(graph, sf_broadcast(graph, "matmul", x, batch_rank + 2, sizes), 3, flat);
}

sf_value sf_matmul(sf_graph *graph, sf_value a, sf_value b) {
  if (!sf_operand(graph, "matmul", a) || !sf_operand(graph, "matmul", b)) return sf_no_value();
  const sf_node left = *sf_node_of(graph, a), right = *sf_node_of(graph, b);
  if (!sf_same_dtype(graph, "matmul", left.dtype, right.dtype)) return sf_no_value();
  if (!sf_is_float(left.dtype))
    return sf_refuse(graph, SF_ERR_DTYPE, "matmul: the operands are %s. Cast them to a float type.",
                     sf_dtype_name(left.dtype));
  if (left.rank < 2 || right.rank < 2)
    return sf_refuse(graph, SF_ERR_SHAPE,
                     "matmul: the operands have ranks %d and %d. Reshape a vector to rank 2.",
                     left.rank, right.rank);
  sf_sym depth = left.sizes[left.rank - 1], rows = right.sizes[right.rank - 2];
  if (!sf_require(graph, sf_sym_eq(graph->env, depth, rows), "matmul",
                  "the left operand has %s columns and the right one %s rows", depth, rows))
    return sf_no_value();

  int rank = (int)sf_max(left.rank, right.rank);
  sf_sym sizes[SF_MAX_RANK], one = sf_literal(graph, 1);
  for (int back = 3; back <= rank; back++) {
    sf_sym own = back <= left.rank ? left.sizes[left.rank - back] : one;
    bool stretches = back <= right.rank && sf_proved_equal(graph, own, one);
    sizes[rank - back] = stretches ? right.sizes[right.rank - back] : own;
  }
  sizes[rank - 2] = left.sizes[left.rank - 2];
  sizes[rank - 1] = right.sizes[right.rank - 1];

  /* With one right operand for the whole batch, one tall product is faster than many. */
  int batch_rank = right.rank == 2 ? 0 : rank - 2;
  if (right.rank == 2)
    a = sf_reshape(graph, a, 2, (sf_sym[]){sf_element_count(graph, rank - 1, sizes), depth});
  if (!a.id) return a;
  a = as_batch(graph, a, batch_rank, sizes);
  b = as_batch(graph, b, batch_rank, sizes);
  return sf_reshape(graph, batched_call(graph, a, b), rank, sizes);
}
