/* convolution.c: a convolution, and its gradients, as sums of products over a view of windows.
 *
 * The terms have the axes [batch, group, result channel, source channel, places..., taps...]. */
#include "graph/products/products.h"

enum { BATCH, GROUP, RESULT_CHANNEL, SOURCE_CHANNEL, PLACES };

typedef struct {
  sf_graph *graph;
  const sf_convolution_attributes *by;
  sf_shape weight;
  int axes; /* the spatial ones */
  sf_sym groups, zero, one;
} expansion;

static int term_rank(const expansion *self) { return PLACES + 2 * self->axes; }

static sf_sym per_group(const expansion *self, sf_sym channels) {
  return sf_sym_div(self->graph->env, channels, self->groups);
}

/* The shape of a factor of the terms that so far varies only with the group. */
static sf_shape factor_shape(const expansion *self) {
  sf_shape shape = {.rank = term_rank(self)};
  for (int axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = self->one;
  shape.sizes[GROUP] = self->groups;
  return shape;
}

/* How far the last of `count` elements lies from the first. */
static sf_sym span(const expansion *self, sf_sym count, int64_t step) {
  sf_env *env = self->graph->env;
  return sf_sym_mul(env, sf_sym_sub(env, count, self->one), sf_sym_int(env, step));
}

/* Windows on x, `steps` apart, at as many places as `result` has, after `before` zeros. */
static sf_value windows(const expansion *self, sf_value x, sf_shape result, const int64_t *steps,
                        const sf_sym *before) {
  sf_graph *graph = self->graph;
  sf_env *env = graph->env;
  if (!x.id) return x;
  sf_shape padded = sf_shape_of(graph, x), view = factor_shape(self);
  sf_sym first[SF_MAX_RANK] = {self->zero, self->zero},
         last[SF_MAX_RANK] = {self->zero, self->zero};
  for (int i = 0; i < self->axes; i++) {
    sf_sym reach = span(self, self->weight.sizes[2 + i], self->by->dilation[i]);
    sf_sym places = sf_sym_max(env, result.sizes[2 + i], self->one);
    sf_sym length =
        sf_sym_add(env, sf_sym_add(env, span(self, places, steps[i]), reach), self->one);
    first[2 + i] = before[i];
    last[2 + i] = sf_sym_sub(env, sf_sym_sub(env, length, before[i]), padded.sizes[2 + i]);
    padded.sizes[2 + i] = length;
  }
  sf_sym dense[SF_MAX_RANK], strides[SF_MAX_RANK];
  sf_row_major(graph, padded.rank, padded.sizes, dense);
  x = sf_layout(graph, sf_pad(graph, x, first, last, sf_number_like(graph, x, 0)), dense);
  view.sizes[BATCH] = padded.sizes[0];
  view.sizes[SOURCE_CHANNEL] = per_group(self, padded.sizes[1]);
  strides[BATCH] = dense[0];
  strides[GROUP] = sf_sym_mul(env, dense[1], view.sizes[SOURCE_CHANNEL]);
  strides[RESULT_CHANNEL] = self->zero;
  strides[SOURCE_CHANNEL] = dense[1];
  for (int i = 0; i < self->axes; i++) {
    int place = PLACES + i, tap = place + self->axes;
    view.sizes[place] = result.sizes[2 + i];
    view.sizes[tap] = self->weight.sizes[2 + i];
    strides[place] = sf_sym_mul(env, dense[2 + i], sf_literal(graph, steps[i]));
    strides[tap] = sf_sym_mul(env, dense[2 + i], sf_literal(graph, self->by->dilation[i]));
  }
  return sf_strided(graph, x, view.rank, view.sizes, strides, self->zero);
}

static sf_value plain_windows(const expansion *self, sf_value x, sf_shape result) {
  sf_sym before[SF_MAX_SPATIAL_AXES];
  for (int i = 0; i < self->axes; i++) before[i] = sf_literal(self->graph, self->by->padding[i]);
  return windows(self, x, result, self->by->stride, before);
}

/* Sums over the axis `single`, and over the spatial ones from `first`. */
static sf_value sum_of_terms(const expansion *self, sf_value a, sf_value b, int single, int first,
                             sf_shape result) {
  sf_graph *graph = self->graph;
  int axes[] = {single, first, first + 1, first + 2};
  a = sf_widened(graph, a);
  sf_value terms = sf_binary(graph, SF_OP_MUL, a, sf_widened(graph, b));
  return sf_reshape(graph, sf_reduce(graph, SF_OP_ADD, terms, 1 + self->axes, axes), result.rank,
                    result.sizes);
}

static sf_value weight_as_factor(const expansion *self, sf_value weight) {
  sf_shape shape = factor_shape(self);
  shape.sizes[RESULT_CHANNEL] = per_group(self, self->weight.sizes[0]);
  shape.sizes[SOURCE_CHANNEL] = self->weight.sizes[1];
  for (int i = 0; i < self->axes; i++)
    shape.sizes[PLACES + self->axes + i] = self->weight.sizes[2 + i];
  return sf_reshape(self->graph, weight, shape.rank, shape.sizes);
}

static sf_value correlated(const expansion *self, sf_value x, sf_value weight, sf_shape result) {
  x = plain_windows(self, x, result);
  return sum_of_terms(self, x, weight_as_factor(self, weight), SOURCE_CHANNEL, PLACES + self->axes,
                      result);
}

/* With step - 1 zeros after each element along the axis. */
static sf_value spread_out(const expansion *self, sf_value x, int axis, int64_t step) {
  sf_graph *graph = self->graph;
  if (step == 1 || !x.id) return x;
  sf_shape shape = sf_shape_of(graph, x);
  sf_sym split[SF_MAX_RANK], before[SF_MAX_RANK], after[SF_MAX_RANK];
  for (int i = 0; i <= shape.rank; i++) {
    split[i] = i == axis + 1 ? self->one : shape.sizes[i - (i > axis)];
    before[i] = after[i] = self->zero;
  }
  after[axis + 1] = sf_literal(graph, step - 1);
  x = sf_reshape(graph, x, shape.rank + 1, split);
  x = sf_pad(graph, x, before, after, sf_number_like(graph, x, 0));
  shape.sizes[axis] = sf_sym_mul(graph->env, shape.sizes[axis], sf_literal(graph, step));
  return sf_reshape(graph, x, shape.rank, shape.sizes);
}

/* The adjoint of `correlated`: a correlation of x, spread out, with the weight turned round. */
static sf_value transposed(const expansion *self, sf_value x, sf_value weight, sf_shape result) {
  sf_graph *graph = self->graph;
  sf_sym before[SF_MAX_SPATIAL_AXES];
  for (int i = 0; i < self->axes; i++) {
    sf_sym taps = self->weight.sizes[2 + i];
    x = spread_out(self, x, 2 + i, self->by->stride[i]);
    weight = sf_narrow(graph, weight, 2 + i, span(self, taps, 1), taps, sf_literal(graph, -1));
    before[i] = sf_sym_sub(graph->env, span(self, taps, self->by->dilation[i]),
                           sf_literal(graph, self->by->padding[i]));
  }
  int order[SF_MAX_RANK];
  for (int axis = 0; axis < SF_MAX_RANK; axis++) order[axis] = axis;
  order[RESULT_CHANNEL] = SOURCE_CHANNEL;
  order[SOURCE_CHANNEL] = RESULT_CHANNEL;
  x = windows(self, x, result, (int64_t[]){1, 1, 1}, before);
  return sum_of_terms(self, x, sf_permute(graph, weight_as_factor(self, weight), order),
                      SOURCE_CHANNEL, PLACES + self->axes, result);
}

/* The weight's gradient, where `result` stands for what `correlated` makes of `source`. */
static sf_value of_weight(const expansion *self, sf_value source, sf_value result) {
  sf_shape whole = sf_shape_of(self->graph, result), shape = factor_shape(self);
  shape.sizes[BATCH] = whole.sizes[0];
  shape.sizes[RESULT_CHANNEL] = per_group(self, whole.sizes[1]);
  for (int i = 0; i < self->axes; i++) shape.sizes[PLACES + i] = whole.sizes[2 + i];
  source = plain_windows(self, source, whole);
  return sum_of_terms(self, source, sf_reshape(self->graph, result, shape.rank, shape.sizes), BATCH,
                      PLACES, self->weight);
}

static sf_value forward(const expansion *self, const sf_product_parts *parts) {
  sf_graph *graph = self->graph;
  const sf_value *operands = parts->operands;
  sf_value result = (self->by->is_transposed ? transposed : correlated)(
      self, operands[SF_IMAGE], operands[SF_WEIGHT], parts->shapes[0]);
  if (!operands[SF_BIAS].id) return result;
  sf_sym channels[] = {parts->shapes[0].sizes[1], self->one, self->one, self->one};
  sf_value bias = sf_reshape(graph, operands[SF_BIAS], 1 + self->axes, channels);
  return sf_binary(graph, SF_OP_ADD, result, sf_widened(graph, bias));
}

static sf_value backward(const expansion *self, const sf_product_parts *parts, int slot) {
  sf_value x = parts->operands[SF_IMAGE], gradient = parts->operands[SF_IMAGE_GRADIENT];
  bool is_transposed = self->by->is_transposed;
  if (slot == SF_BIAS) return sf_channel_sums(self->graph, gradient);
  if (slot == SF_WEIGHT)
    return is_transposed ? of_weight(self, gradient, x) : of_weight(self, x, gradient);
  return (is_transposed ? correlated : transposed)(self, gradient, parts->operands[SF_WEIGHT],
                                                   parts->shapes[SF_IMAGE]);
}

void sf_expand_convolution(sf_graph *graph, const sf_product_parts *parts, sf_value *out_results) {
  const sf_convolution_attributes *by = &parts->product.convolution;
  sf_shape weight = sf_shape_of(graph, parts->operands[SF_WEIGHT]);
  expansion self = {graph,
                    by,
                    weight,
                    weight.rank - 2,
                    sf_literal(graph, by->groups),
                    sf_literal(graph, 0),
                    sf_literal(graph, 1)};
  SF_EACH_BIT (slot, parts->product.results) {
    bool is_forward = parts->product.op == SF_OP_CONVOLUTION;
    sf_value wide = is_forward ? forward(&self, parts) : backward(&self, parts, slot);
    out_results[slot] = sf_cast(graph, wide, parts->dtypes[slot]);
  }
}
