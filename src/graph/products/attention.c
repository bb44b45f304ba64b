/* attention.c: attention as a matmul, a softmax and a matmul, all in float32 or wider. */
#include "graph/products/products.h"

#include <math.h>

typedef struct {
  sf_graph *graph;
  const sf_product_parts *parts;
  sf_multiplier by;
  int rank;
  sf_shape column;            /* one number for each query */
  sf_value query, key, value; /* widened, and with a head for each of the query's */
  sf_value scale;
} expansion;

static sf_value times(const expansion *self, sf_value a, sf_value b) {
  return a.id && b.id ? self->by.multiply(self->by.context, self->graph, a, b) : sf_no_value();
}

static sf_value number(const expansion *self, double value) {
  return sf_number_like(self->graph, self->query, value);
}

/* The sizes of a key or value with an axis for the heads that share each of its own, if any do. */
static bool group_heads(sf_graph *graph, sf_shape own, const sf_sym *of_query, sf_sym *out_sizes) {
  int axis = own.rank - 3;
  if (axis < 0 || sf_proved_equal(graph, own.sizes[axis], of_query[axis])) return false;
  for (int i = 0; i < own.rank; i++) out_sizes[i + (i > axis)] = own.sizes[i];
  out_sizes[axis + 1] = sf_sym_div(graph->env, of_query[axis], own.sizes[axis]);
  return true;
}

static sf_value for_each_head(const expansion *self, int slot) {
  sf_graph *graph = self->graph;
  sf_value x = sf_widened(graph, self->parts->operands[slot]);
  sf_sym grouped[SF_MAX_RANK + 1], single[SF_MAX_RANK + 1];
  sf_shape whole = sf_shape_of(graph, self->parts->operands[slot]);
  if (!group_heads(graph, whole, self->column.sizes, grouped)) return x;
  int rank = self->rank;
  memcpy(single, grouped, sizeof *single * (size_t)(rank + 1));
  single[rank - 2] = sf_literal(graph, 1);
  whole.sizes[rank - 3] = self->column.sizes[rank - 3];
  x = sf_expand(graph, sf_reshape(graph, x, rank + 1, single), rank + 1, grouped);
  return sf_reshape(graph, x, rank, whole.sizes);
}

sf_value sf_sum_over_sharers(sf_graph *graph, sf_value gradient, sf_shape like) {
  sf_sym grouped[SF_MAX_RANK + 1];
  if (!gradient.id || !group_heads(graph, like, sf_value_sizes(graph, gradient), grouped))
    return gradient;
  gradient = sf_reshape(graph, gradient, like.rank + 1, grouped);
  return sf_reduce(graph, SF_OP_ADD, gradient, 1, (int[]){like.rank - 2});
}

static expansion start(sf_graph *graph, const sf_product_parts *parts, sf_multiplier by) {
  sf_shape query = sf_shape_of(graph, parts->operands[SF_QUERY]);
  expansion self = {.graph = graph, .parts = parts, .by = by, .rank = query.rank, .column = query};
  self.column.sizes[query.rank - 1] = sf_literal(graph, 1);
  self.query = sf_widened(graph, parts->operands[SF_QUERY]);
  self.key = for_each_head(&self, SF_KEY);
  self.value = for_each_head(&self, SF_VALUE);
  sf_factor scale = parts->product.attention.scale;
  sf_sym width = sf_sym_max(graph->env, query.sizes[query.rank - 1], sf_literal(graph, 1));
  self.scale = scale.is_given ? number(&self, scale.value)
                              : sf_unary(graph, SF_OP_RSQRT,
                                         sf_cast(graph, sf_size_value(graph, width), SF_FLOAT64));
  self.scale = sf_cast(graph, self.scale, sf_value_dtype(graph, self.query));
  return self;
}

static sf_value scores_of(const expansion *self) {
  sf_graph *graph = self->graph;
  sf_value scores = times(self, self->query, sf_transposed(graph, self->key));
  sf_value mask = self->parts->operands[SF_MASK], unseen = number(self, -INFINITY);
  scores = sf_binary(graph, SF_OP_MUL, scores, self->scale);
  if (mask.id && sf_value_dtype(graph, mask) == SF_BOOL)
    scores = sf_select(graph, mask, scores, unseen);
  else if (mask.id)
    scores =
        sf_binary(graph, SF_OP_ADD, scores, sf_cast(graph, mask, sf_value_dtype(graph, unseen)));
  if (!self->parts->product.attention.is_causal || !scores.id) return scores;
  const sf_sym *last = sf_value_sizes(graph, scores) + self->rank - 2;
  sf_value row = sf_reshape(graph, sf_iota(graph, last[0]), 2, self->column.sizes + self->rank - 2);
  return sf_select(graph, sf_binary(graph, SF_OP_LE, sf_iota(graph, last[1]), row), scores, unseen);
}

static sf_value over_rows(const expansion *self, sf_op combine, sf_value x) {
  x = sf_reduce(self->graph, combine, x, 1, (int[]){-1});
  return sf_reshape(self->graph, x, self->rank, self->column.sizes);
}

/* x, but `other` where the query sees no key, which makes `top` minus infinity. */
static sf_value unless_blind(const expansion *self, sf_value top, sf_value x, double other) {
  sf_value is_blind = sf_binary(self->graph, SF_OP_EQ, top, number(self, -INFINITY));
  return sf_select(self->graph, is_blind, number(self, other), x);
}

static sf_value exp_below(const expansion *self, sf_value scores, sf_value top) {
  sf_value below = sf_binary(self->graph, SF_OP_SUB, scores, unless_blind(self, top, top, 0));
  return sf_unary(self->graph, SF_OP_EXP, below);
}

static sf_value softmax(const expansion *self, sf_value *out_log_sum_exp) {
  sf_graph *graph = self->graph;
  sf_value scores = scores_of(self), top = over_rows(self, SF_OP_MAXIMUM, scores);
  sf_value terms = exp_below(self, scores, top), sum = over_rows(self, SF_OP_ADD, terms);
  *out_log_sum_exp = sf_binary(graph, SF_OP_ADD, top, sf_unary(graph, SF_OP_LOG, sum));
  return sf_binary(graph, SF_OP_DIV, terms, unless_blind(self, top, sum, 1));
}

sf_value sf_filled_up(sf_graph *graph, sf_value sums, sf_shape shape) {
  sf_sym before[SF_MAX_RANK], after[SF_MAX_RANK];
  for (int axis = 0; sums.id && axis < shape.rank; axis++) {
    before[axis] = sf_literal(graph, 0);
    after[axis] = sf_sym_sub(graph->env, shape.sizes[axis], sf_value_sizes(graph, sums)[axis]);
  }
  return sums.id ? sf_pad(graph, sums, before, after, sf_number_like(graph, sums, INFINITY)) : sums;
}

void sf_expand_attention(sf_graph *graph, const sf_product_parts *parts, sf_multiplier by,
                         sf_value *out_results) {
  if (parts->product.attention.dropout > 0) {
    (void)sf_refuse(graph, SF_ERR_INVALID,
                    "attention with dropout has no generated form. Leave it to the host's library, "
                    "or write it with matmul and random_bits.");
    return;
  }
  expansion self = start(graph, parts, by);
  sf_value sums, weights = softmax(&self, &sums);
  if (parts->product.results & 1)
    out_results[0] = sf_cast(graph, times(&self, weights, self.value), parts->dtypes[0]);
  if (!(parts->product.results & 2)) return;
  sums = sf_reshape(graph, sums, self.rank - 1, self.column.sizes);
  out_results[1] = sf_filled_up(graph, sums, parts->shapes[1]);
}

/* A log-sum-exp, or its gradient, without the rows that fill it up. */
static sf_value as_column(const expansion *self, sf_value rows) {
  sf_graph *graph = self->graph;
  rows = sf_narrow(graph, rows, -1, sf_literal(graph, 0), self->column.sizes[self->rank - 2],
                   (sf_sym){0});
  return sf_reshape(graph, rows, self->rank, self->column.sizes);
}

void sf_expand_attention_backward(sf_graph *graph, const sf_product_parts *parts, sf_multiplier by,
                                  sf_value of_log_sum_exp, sf_value *out_results) {
  expansion self = start(graph, parts, by);
  sf_value sums = parts->operands[SF_LOG_SUM_EXP], output = parts->operands[SF_OUTPUT];
  sf_value weights =
      sums.id ? exp_below(&self, scores_of(&self), as_column(&self, sums)) : softmax(&self, &sums);
  sf_value gradient = sf_widened(graph, parts->operands[SF_OUTPUT_GRADIENT]);
  sf_value of_weights = times(&self, gradient, sf_transposed(graph, self.value));
  sf_value mean =
      over_rows(&self, SF_OP_ADD,
                output.id ? sf_binary(graph, SF_OP_MUL, gradient, sf_widened(graph, output))
                          : sf_binary(graph, SF_OP_MUL, weights, of_weights));
  if (of_log_sum_exp.id) mean = sf_binary(graph, SF_OP_SUB, mean, as_column(&self, of_log_sum_exp));
  sf_value of_scores =
      sf_binary(graph, SF_OP_MUL, weights, sf_binary(graph, SF_OP_SUB, of_weights, mean));
  sf_value scaled = sf_binary(graph, SF_OP_MUL, of_scores, self.scale);
  SF_EACH_BIT (slot, parts->product.results) {
    sf_value found;
    if (slot == SF_QUERY)
      found = times(&self, scaled, self.key);
    else if (slot == SF_MASK)
      found = sf_sum_to(graph, of_scores, parts->shapes[slot]);
    else
      found =
          sf_sum_over_sharers(graph,
                              times(&self, sf_transposed(graph, slot == SF_KEY ? scaled : weights),
                                    slot == SF_KEY ? self.query : gradient),
                              parts->shapes[slot]);
    out_results[slot] = sf_cast(graph, found, parts->dtypes[slot]);
  }
}
