/* convolution.c: a convolution, and its gradients, as sums of products over a view of windows.
 *
 * The terms have the axes [batch, group, result channel, source channel, places..., taps...]. */
#include "graph/products/products.h"

enum { BATCH, GROUP, RESULT_CHANNEL, SOURCE_CHANNEL, PLACES };
enum { FEWEST_COPY_READERS = 16 }; /* the result's channels in a group */

typedef struct {
  sf_graph *graph;
  const sf_convolution_attributes *by;
  sf_multiplier matmuls;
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

static bool uses_matmul(const expansion *self, sf_value x) {
  return x.id && self->matmuls.multiply && sf_is_float(sf_value_dtype(self->graph, x));
}

static sf_value as_operand(const expansion *self, sf_value x) {
  return self->matmuls.copies_windows ? x : sf_widened(self->graph, x);
}

/* Windows on x, `steps` apart, at as many places as `result` has, after `before` zeros. */
static sf_value windows(const expansion *self, sf_value x, sf_shape result, const int64_t *steps,
                        const sf_sym *before) {
  sf_graph *graph = self->graph;
  sf_env *env = graph->env;
  if (uses_matmul(self, x)) x = as_operand(self, x);
  if (!x.id) return x;
  sf_shape padded = sf_shape_of(graph, x), view = factor_shape(self);
  sf_sym first[SF_MAX_RANK] = {self->zero, self->zero},
         last[SF_MAX_RANK] = {self->zero, self->zero};
  for (int i = 0; i < self->axes; i++) {
    sf_sym reach = span(self, self->weight.sizes[2 + i], self->by->dilation[i]);
    sf_sym places = sf_sym_max(env, result.sizes[2 + i], self->one);
    sf_sym length =
        sf_sym_add(env, sf_sym_add(env, span(self, places, steps[i]), reach), self->one);
    if (sf_sym_is(env, before[i], 0) &&
        sf_proved(graph, sf_sym_le(env, length, padded.sizes[2 + i])))
      length = padded.sizes[2 + i]; /* to cut off the rest would copy x */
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
  sf_sym before[SF_MAX_SPATIAL_AXES] = {0};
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

static sf_value as_matrices(const expansion *self, sf_value factor, sf_sym rows, sf_sym columns) {
  sf_sym sizes[] = {sf_value_sizes(self->graph, factor)[BATCH], self->groups, rows, columns};
  sf_sym strides[SF_COUNT(sizes)];
  sf_row_major(self->graph, SF_COUNT(sizes), sizes, strides);
  return sf_layout(self->graph, sf_reshape(self->graph, factor, SF_COUNT(sizes), sizes), strides);
}

/* Sums over the source channels and the taps. For a matmul, the windows are a matrix with a column
 * for each place, which a CPU's main loop reads without making it. */
static sf_value weighted(const expansion *self, sf_value x, sf_value weight, sf_shape result) {
  sf_graph *graph = self->graph;
  if (!x.id || !weight.id) return sf_no_value();
  int taps = PLACES + self->axes, order[SF_MAX_RANK];
  sf_shape factor = sf_shape_of(graph, weight);
  sf_sym channels = factor.sizes[RESULT_CHANNEL];
  sf_sym depth = sf_sym_mul(graph->env, factor.sizes[SOURCE_CHANNEL],
                            sf_element_count(graph, self->axes, factor.sizes + taps));
  if (!uses_matmul(self, x)) return sum_of_terms(self, x, weight, SOURCE_CHANNEL, taps, result);
  for (int axis = 0; axis < term_rank(self); axis++)
    order[axis] = axis < PLACES ? axis : axis < taps ? axis + self->axes : axis - self->axes;
  sf_sym places = sf_element_count(graph, self->axes, result.sizes + 2);
  x = sf_permute(graph, x, order);
  if (!x.id) return x;
  x = as_matrices(self, x, depth, places);
  weight = sf_expand(graph, as_matrices(self, as_operand(self, weight), channels, depth), 4,
                     (sf_sym[]){result.sizes[0], self->groups, channels, depth});
  return sf_reshape(graph, self->matmuls.multiply(self->matmuls.context, graph, weight, x),
                    result.rank, result.sizes);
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
  return weighted(self, x, weight_as_factor(self, weight), result);
}

static sf_value turned_round(const expansion *self, sf_value x, int axis, sf_sym size) {
  return sf_narrow(self->graph, x, axis, span(self, size, 1), size, sf_literal(self->graph, -1));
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

/* Whether each phase of the strides has the same number of taps. */
static bool has_even_phases(const expansion *self) {
  bool is_even = true, is_strided = false;
  for (int i = 0; i < self->axes; i++) {
    int64_t taps = 0, stride = self->by->stride[i];
    is_even &= self->by->dilation[i] == 1 &&
               sf_sym_is_int(self->graph->env, self->weight.sizes[2 + i], &taps) &&
               taps % stride == 0;
    is_strided |= stride > 1;
  }
  return is_even && is_strided;
}

/* From [groups * sources, results, taps * phases...] to [groups * results * phases, sources,
 * taps...], with the taps turned round. */
static sf_value weight_by_phases(const expansion *self, sf_value weight, sf_shape *out_shape) {
  enum { SOURCES = 1, RESULTS, TAPS };
  sf_graph *graph = self->graph;
  sf_sym sizes[SF_MAX_RANK] = {self->groups, per_group(self, self->weight.sizes[0]),
                               self->weight.sizes[1]};
  int order[SF_MAX_RANK] = {0, RESULTS}, rank = TAPS + 2 * self->axes;
  *out_shape = (sf_shape){self->weight.rank,
                          {sf_sym_mul(graph->env, *sizes, sizes[RESULTS]), sizes[SOURCES]}};
  order[2 + self->axes] = SOURCES;
  for (int i = 0; i < self->axes; i++) {
    int tap = TAPS + 2 * i;
    sizes[tap + 1] = sf_literal(graph, self->by->stride[i]);
    sizes[tap] = out_shape->sizes[2 + i] =
        sf_sym_div(graph->env, self->weight.sizes[2 + i], sizes[tap + 1]);
    out_shape->sizes[0] = sf_sym_mul(graph->env, out_shape->sizes[0], sizes[tap + 1]);
    order[2 + i] = tap + 1;
    order[TAPS + self->axes + i] = tap;
  }
  weight = sf_reshape(graph, weight, rank, sizes);
  for (int tap = TAPS; tap < rank; tap += 2) weight = turned_round(self, weight, tap, sizes[tap]);
  return sf_reshape(graph, sf_permute(graph, weight, order), out_shape->rank, out_shape->sizes);
}

/* As `transposed`, with no zeros to multiply: each phase of the strides is a channel of an ordinary
 * correlation, and those are then interleaved. */
static sf_value transposed_by_phases(const expansion *self, sf_value x, sf_value weight,
                                     sf_shape result) {
  sf_graph *graph = self->graph;
  sf_env *env = graph->env;
  sf_convolution_attributes plainly = {.stride = {1, 1, 1}, .dilation = {1, 1, 1}};
  expansion inner = *self;
  inner.by = &plainly;
  weight = weight_by_phases(self, weight, &inner.weight);
  sf_shape phases = sf_shape_of(graph, x), split = result, whole = result;
  sf_sym before[SF_MAX_RANK] = {self->zero, self->zero},
         after[SF_MAX_RANK] = {self->zero, self->zero};
  int order[SF_MAX_RANK] = {0, 1};
  phases.sizes[1] = inner.weight.sizes[0];
  split.rank += self->axes;
  for (int i = 0; i < self->axes; i++) {
    int axis = 2 + i;
    sf_sym reach = span(self, inner.weight.sizes[axis], 1);
    sf_sym_is_int(env, reach, &plainly.padding[i]);
    split.sizes[axis] = sf_literal(graph, self->by->stride[i]);
    split.sizes[axis + self->axes] = phases.sizes[axis] =
        sf_sym_add(env, phases.sizes[axis], reach);
    whole.sizes[axis] = sf_sym_mul(env, phases.sizes[axis], split.sizes[axis]);
    before[axis] = sf_literal(graph, -self->by->padding[i]);
    after[axis] =
        sf_sym_sub(env, sf_sym_sub(env, result.sizes[axis], before[axis]), whole.sizes[axis]);
    order[2 + 2 * i] = axis + self->axes;
    order[3 + 2 * i] = axis;
  }
  x = correlated(&inner, x, weight, phases);
  x = sf_permute(graph, sf_reshape(graph, x, split.rank, split.sizes), order);
  x = sf_reshape(graph, x, whole.rank, whole.sizes);
  return sf_pad(graph, x, before, after, sf_number_like(graph, x, 0));
}

/* The adjoint of `correlated`: a correlation of x, spread out, with the weight turned round. */
static sf_value transposed(const expansion *self, sf_value x, sf_value weight, sf_shape result) {
  sf_graph *graph = self->graph;
  if (uses_matmul(self, x) && has_even_phases(self))
    return transposed_by_phases(self, x, weight, result);
  sf_sym before[SF_MAX_SPATIAL_AXES] = {0};
  for (int i = 0; i < self->axes; i++) {
    sf_sym taps = self->weight.sizes[2 + i];
    x = spread_out(self, x, 2 + i, self->by->stride[i]);
    weight = turned_round(self, weight, 2 + i, taps);
    before[i] = sf_sym_sub(graph->env, span(self, taps, self->by->dilation[i]),
                           sf_literal(graph, self->by->padding[i]));
  }
  int order[SF_MAX_RANK];
  for (int axis = 0; axis < SF_MAX_RANK; axis++) order[axis] = axis;
  order[RESULT_CHANNEL] = SOURCE_CHANNEL;
  order[SOURCE_CHANNEL] = RESULT_CHANNEL;
  x = windows(self, x, result, (int64_t[]){1, 1, 1}, before);
  return weighted(self, x, sf_permute(graph, weight_as_factor(self, weight), order), result);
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

void sf_expand_convolution(sf_graph *graph, const sf_product_parts *parts, sf_multiplier matmuls,
                           sf_value *out_results) {
  const sf_convolution_attributes *by = &parts->product.convolution;
  sf_shape weight = sf_shape_of(graph, parts->operands[SF_WEIGHT]);
  expansion self = {graph,
                    by,
                    matmuls,
                    weight,
                    weight.rank - 2,
                    sf_literal(graph, by->groups),
                    sf_literal(graph, 0),
                    sf_literal(graph, 1)};
  SF_EACH_BIT (slot, parts->product.results) {
    bool is_forward = parts->product.op == SF_OP_CONVOLUTION;
    const sf_shape *result = &parts->shapes[slot];
    bool repays_copy =
        result->rank > 1 &&
        sf_sym_estimate(graph->env, per_group(&self, result->sizes[1])) >= FEWEST_COPY_READERS;
    self.matmuls.multiply = matmuls.copies_windows && !repays_copy ? NULL : matmuls.multiply;
    sf_value wide = is_forward ? forward(&self, parts) : backward(&self, parts, slot);
    out_results[slot] = sf_cast(graph, wide, parts->dtypes[slot]);
  }
}
