/* The interpreter says which elements each element is made from, by running on tensors of
 * positions. span.h says what they make. */
#include "oracle.h"

#include "graph/evaluate.h"
#include "matmul_spans.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

/* The longest chain of additions in a sum, however many terms it has. */
enum { SUM_DEPTH = 640 };

typedef struct {
  trial *t;
  const sf_datum *arguments;
  expectation *out;
  sf_tensor *positions; /* for each node, as sf_evaluate_node takes them */
  bool *is_approximate, *is_output;
  products products;
} oracle;

static const field *operand(const oracle *o, const sf_node *node, int which) {
  return &o->out->values[node->operands[which].id];
}

static void apply(oracle *o, const sf_node *node, bool approximate, const field *result) {
  sf_dtype from = operand(o, node, node->operand_count - 1)->shape.dtype;
  for (int64_t i = 0, count = count_elements(&result->shape); i < count; i++) {
    span operands[3] = {0};
    for (int k = 0; k < node->operand_count; k++) operands[k] = operand(o, node, k)->spans[i];
    span value = span_apply(node->op, from, node->dtype, operands, approximate);
    value.product = 0;
    result->spans[i] = allow_one_rounding(&o->products, node->op, node->dtype, operands, value);
  }
}

/* An int64 tensor that holds `first` plus each element's row-major position. */
static sf_tensor numbered(sf_arena *scratch, sf_tensor shape, bool is_row_major, int64_t first) {
  int64_t count = count_elements(&shape), reach = 1;
  for (int axis = 0; count && axis < shape.rank; axis++)
    reach += (shape.sizes[axis] - 1) * shape.strides[axis];
  int64_t *numbers = shape.data = SF_NEW(scratch, int64_t, reach);
  for (int64_t i = 0; i < count; i++) numbers[is_row_major ? i : offset_of(&shape, i)] = first + i;
  shape.dtype = SF_INT64;
  return shape;
}

static void rearrange(oracle *o, sf_arena *scratch, const sf_node *node, const field *result) {
  enum { OPERAND_SHIFT = 40 };
  sf_node_numbers numbers = {.number = 0};
  for (int k = 0; k < node->operand_count; k++) {
    sf_tensor shape = operand(o, node, k)->shape;
    if (node->op == SF_OP_STRIDED)
      size_values(o->t, shape.rank, sf_node_of(o->t->graph, node->operands[k])->memory.strides,
                  shape.strides);
    o->positions[node->operands[k].id] =
        numbered(scratch, shape, node->op != SF_OP_STRIDED, (int64_t)k << OPERAND_SHIFT);
  }
  if (node->op == SF_OP_PAD) size_values(o->t, node->rank, node->before, numbers.starts);
  if (node->op == SF_OP_SLICE) {
    size_values(o->t, node->rank, node->slice.start, numbers.starts);
    size_values(o->t, node->rank, node->slice.step, numbers.steps);
  } else if (node->op == SF_OP_STRIDED) {
    size_values(o->t, node->rank, node->memory.strides, numbers.steps);
    numbers.number = size_value(o->t, node->memory.offset);
  }
  sf_tensor moved = numbered(scratch, result->shape, true, 0);
  sf_evaluate_node(node, &numbers, o->positions, &moved, NULL);
  for (int64_t i = 0, count = count_elements(&moved); i < count; i++) {
    int64_t from = ((const int64_t *)moved.data)[i];
    result->spans[i] =
        operand(o, node, (int)(from >> OPERAND_SHIFT))->spans[from % (1LL << OPERAND_SHIFT)];
  }
}

static sf_tensor only_axes(const sf_tensor *shape, uint32_t mask) {
  sf_tensor part = *shape;
  for (int axis = 0; axis < part.rank; axis++)
    if (!(mask >> axis & 1)) part.sizes[axis] = 1;
  return part;
}

/* For sum((x - mean)^2), x; otherwise NULL. */
static const field *centred_operand(const oracle *o, const sf_node *sum) {
  const sf_node *square = sf_node_of(o->t->graph, sum->operands[0]);
  if (sum->op != SF_OP_REDUCE || sum->reduce.combine != SF_OP_ADD || !sf_is_float(sum->dtype) ||
      square->op != SF_OP_MUL || square->operands[0].id != square->operands[1].id)
    return NULL;
  const sf_node *deviation = sf_node_of(o->t->graph, square->operands[0]);
  return deviation->op == SF_OP_SUB ? operand(o, deviation, 0) : NULL;
}

/* Chan, Golub and LeVeque's bound for a variance that is found in the same pass as its mean. */
static long double one_pass_error(const total *deviations, long double squares) {
  long double drift = sf_min(deviations->count, SUM_DEPTH) *
                      (deviations->accumulator == SF_FLOAT64 ? 0x1p-53 : 0x1p-24);
  return drift * sqrtl(deviations->magnitude * squares) + drift * drift * squares;
}

static void reduce(const oracle *o, sf_arena *scratch, const sf_node *node, const field *result) {
  const field *x = operand(o, node, 0), *centred = centred_operand(o, node);
  sf_dtype dtype = x->shape.dtype;
  sf_tensor rows = only_axes(&x->shape, ~node->reduce.axes);
  sf_tensor row = only_axes(&x->shape, node->reduce.axes);
  int64_t length = count_elements(&row);
  span *terms = SF_NEW(scratch, span, count_elements(&rows) ? length : 0);
  for (int64_t i = 0, count = count_elements(&rows); i < count; i++) {
    total running = {node->reduce.combine, dtype,
                     .accumulator = sf_is_narrow_float(dtype) ? SF_FLOAT32 : dtype};
    long double squares = 0;
    for (int64_t k = 0, start = offset_of(&rows, i); k < length; k++) {
      int64_t at = start + offset_of(&row, k);
      terms[k] = x->spans[at];
      if (centred)
        squares += (long double)centred->spans[at].high.real * centred->spans[at].high.real;
      if (node->op != SF_OP_ARG_REDUCE) total_add(&running, terms[k]);
      if (node->op == SF_OP_SCAN) result->spans[at] = total_result(&running, length);
    }
    if (centred) running.slack += one_pass_error(&running, squares);
    if (node->op == SF_OP_REDUCE) result->spans[i] = total_result(&running, SUM_DEPTH);
    if (node->op == SF_OP_ARG_REDUCE)
      result->spans[i] = extreme_position(node->reduce.combine, dtype, length, terms);
  }
}

enum { NOWHERE = -1, UNCERTAIN = -2 };

/* The row-major place in the indexed tensor for one point of the iteration shape. */
static int64_t follow(const oracle *o, const sf_node *node, const sf_tensor *walked,
                      int64_t point) {
  const sf_tensor *x = &operand(o, node, 0)->shape;
  int64_t place = 0;
  bool is_certain = true;
  for (int axis = 0, next = node->op == SF_OP_GATHER ? 1 : 2; axis < x->rank; axis++) {
    int source = node->indexing.source[axis];
    if (source != SF_FROM_INDEX) {
      place += point / walked->strides[source] % walked->sizes[source] * x->strides[axis];
      continue;
    }
    span index = operand(o, node, next++)->spans[point];
    int64_t size = x->sizes[axis];
    if (index.high.integer >= size || index.low.integer < (node->indexing.wrap ? -size : 0)) {
      o->out->may_fail = true;
      o->out->must_fail |= span_is_single(index) && o->is_output[node - o->t->graph->nodes.items];
      return span_is_single(index) ? NOWHERE : UNCERTAIN;
    }
    is_certain &= span_is_single(index);
    place += (index.low.integer + (index.low.integer < 0 ? size : 0)) * x->strides[axis];
  }
  return is_certain ? place : UNCERTAIN;
}

static void gather(const oracle *o, const sf_node *node, const field *result) {
  for (int64_t i = 0, count = count_elements(&result->shape); i < count; i++) {
    int64_t place = follow(o, node, &result->shape, i);
    result->spans[i] =
        place < 0 ? span_of_anything(node->dtype) : operand(o, node, 0)->spans[place];
  }
}

static void scatter(const oracle *o, sf_arena *scratch, const sf_node *node, const field *result) {
  const field *x = operand(o, node, 0), *updates = operand(o, node, 1);
  int64_t count = count_elements(&x->shape);
  sf_op combine = node->indexing.combine;
  total *totals = SF_NEW(scratch, total, count);
  bool is_certain = true;
  for (int64_t i = 0, points = count_elements(&updates->shape); i < points; i++) {
    int64_t place = follow(o, node, &updates->shape, i);
    is_certain &= place != UNCERTAIN;
    if (place < 0) continue;
    total *running = &totals[place];
    if (combine == SF_OP_COPY) {
      result->spans[place] = span_join(result->spans[place], updates->spans[i], node->dtype);
      running->count++;
      continue;
    }
    if (!running->count) {
      *running = (total){combine, node->dtype, .accumulator = node->dtype};
      total_add(running, x->spans[place]);
    }
    total_add(running, updates->spans[i]);
    /* A GPU's atomic addition flushes subnormals. */
    if (node->dtype == SF_FLOAT32) running->slack += 2 * FLT_MIN;
  }
  for (int64_t i = 0; i < count; i++) {
    if (!is_certain)
      result->spans[i] = span_of_anything(node->dtype);
    else if (!totals[i].count)
      result->spans[i] = x->spans[i];
    else if (combine != SF_OP_COPY)
      result->spans[i] = total_result(&totals[i], INT64_MAX);
  }
  o->out->is_settled = false;
}

static sf_scalar leaf(const oracle *o, const sf_node *node, int64_t position) {
  if (node->op == SF_OP_CONSTANT) return node->constant;
  if (node->op == SF_OP_SIZE) return (sf_scalar){size_value(o->t, node->size)};
  if (node->op == SF_OP_IOTA) return (sf_scalar){position};
  const sf_datum *argument = &o->arguments[node->memory.position];
  if (node->op == SF_OP_SCALAR) return argument->scalar;
  int64_t offset = offset_of(&argument->tensor, position) * sf_dtype_bytes(node->dtype);
  return sf_scalar_load((const char *)argument->tensor.data + offset, node->dtype);
}

static bool evaluate(oracle *o, sf_arena *scratch, const sf_node *node, int position) {
  field *result = &o->out->values[position];
  if (node->op == SF_OP_ITEM) {
    span value = operand(o, node, 0)->spans[0];
    bind_symbol(o->t, node->size, value.low.integer);
    return span_is_single(value) && trial_is_valid(o->t);
  }
  if (node->op == SF_OP_MATMUL) return true;
  const sf_node *source =
      node->op == SF_OP_RESULT ? sf_node_of(o->t->graph, *node->operands) : node;
  bool is_product = source->op == SF_OP_MATMUL;
  if (node->op == SF_OP_CALL || (node->op == SF_OP_RESULT && !is_product) ||
      node->op == SF_OP_LAYOUT) {
    *result = *operand(o, node, 0);
    return true;
  }
  int64_t count = count_elements(&result->shape);
  result->spans = SF_NEW(o->t->arena, span, count);
  if (!node->operand_count)
    for (int64_t i = 0; i < count; i++) result->spans[i] = span_of(leaf(o, node, i), node->dtype);
  else if (is_product)
    multiply(&o->products, &source->library_call->product.matmul, operand(o, source, 0),
             operand(o, source, 1), source->operand_count > 2 ? operand(o, source, 2) : NULL,
             result);
  else if (sf_op_describe(node->op)->flags & SF_POINTWISE)
    apply(o, node, o->is_approximate[position], result);
  else if (node->op == SF_OP_REDUCE || node->op == SF_OP_ARG_REDUCE || node->op == SF_OP_SCAN)
    reduce(o, scratch, node, result);
  else if (node->op == SF_OP_GATHER)
    gather(o, node, result);
  else if (node->op == SF_OP_SCATTER)
    scatter(o, scratch, node, result);
  else
    rearrange(o, scratch, node, result);
  return true;
}

/* Fast functions may serve what leads to a 16-bit float, and the exponentials in a sum. */
static void mark_approximations(const oracle *o) {
  const sf_graph *graph = o->t->graph;
  bool *is_summed = SF_NEW(o->t->arena, bool, graph->nodes.count);
  for (int i = graph->nodes.count - 1; i > 0; i--) {
    const sf_node *node = &graph->nodes.items[i];
    o->is_approximate[i] |= sf_is_half(node->dtype);
    for (int k = 0; k < node->operand_count; k++) {
      o->is_approximate[node->operands[k].id] |= o->is_approximate[i];
      is_summed[node->operands[k].id] |=
          node->op == SF_OP_REDUCE || (is_summed[i] && sf_op_describe(node->op)->flags & SF_VIEW);
    }
    o->is_approximate[i] |= is_summed[i] && node->op == SF_OP_EXP;
  }
}

bool expect(trial *t, const sf_datum *arguments, bool allows_tf32, expectation *out) {
  const sf_graph *graph = t->graph;
  int count = graph->nodes.count;
  *out = (expectation){SF_NEW(t->arena, field, count), .is_settled = true};
  oracle o = {t,
              arguments,
              out,
              SF_NEW(t->arena, sf_tensor, count),
              SF_NEW(t->arena, bool, count),
              SF_NEW(t->arena, bool, count),
              {t->arena, .allows_tf32 = allows_tf32}};
  for (int i = 0; i < graph->outcomes.count; i++)
    o.is_output[graph->outcomes.items[i].value.id] = true;
  mark_approximations(&o);
  const bool *live = sf_live_nodes(t->arena, graph);
  double elements = 0;
  bool is_decided = true;
  for (int i = 1; i < count && is_decided; i++) {
    if (!live[i]) continue;
    const sf_node *node = &graph->nodes.items[i];
    double product = 1;
    out->values[i].shape = shape_of(t, node);
    for (int axis = 0; axis < node->rank; axis++) {
      if (!is_known(t, node->sizes[axis])) return false;
      product *= (double)sf_max(out->values[i].shape.sizes[axis], 1);
    }
    sf_arena scratch = {0};
    is_decided = (elements += product) <= MOST_ELEMENTS && evaluate(&o, &scratch, node, i);
    sf_arena_free(&scratch);
  }
  return is_decided;
}
