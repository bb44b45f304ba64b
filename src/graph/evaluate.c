#include "graph/evaluate.h"

#include "base/scalar.h"

#include <math.h>

/* A row-major walk over a shape, which is over when `left` is 0. */
typedef struct {
  int64_t index[SF_MAX_RANK], left, done;
  const sf_tensor *shape;
} walk;

static walk start_walk(const sf_tensor *shape) {
  uint64_t count = 1; /* may wrap on the way to an axis of size 0 */
  for (int axis = 0; axis < shape->rank; axis++) count *= (uint64_t)shape->sizes[axis];
  return (walk){.left = (int64_t)count, .shape = shape};
}

static void advance(walk *at) {
  at->left--;
  at->done++;
  for (int axis = at->shape->rank - 1; axis >= 0; axis--) {
    if (++at->index[axis] < at->shape->sizes[axis]) return;
    at->index[axis] = 0;
  }
}

static char *address(const sf_tensor *tensor, const int64_t *index) {
  int64_t offset = 0;
  for (int axis = 0; axis < tensor->rank; axis++) offset += index[axis] * tensor->strides[axis];
  return (char *)tensor->data + offset * sf_dtype_bytes(tensor->dtype);
}

static sf_scalar load(const sf_tensor *tensor, const int64_t *index) {
  return sf_scalar_load(address(tensor, index), tensor->dtype);
}

static void store(const sf_tensor *tensor, const int64_t *index, sf_scalar value) {
  sf_scalar_store(address(tensor, index), tensor->dtype, value);
}

/* Moves the bits, so that a NaN keeps its payload. */
static void move(const sf_tensor *to, const int64_t *to_index, const sf_tensor *from,
                 const int64_t *from_index) {
  memcpy(address(to, to_index), address(from, from_index), (size_t)sf_dtype_bytes(to->dtype));
}

void sf_copy_elements(const sf_tensor *to, const sf_tensor *from) {
  for (walk at = start_walk(to); at.left; advance(&at)) move(to, at.index, from, at.index);
}

static void pointwise(const sf_node *node, const sf_tensor *tensors, const sf_tensor *result) {
  sf_dtype from = tensors[node->operands[node->operand_count - 1].id].dtype;
  for (walk at = start_walk(result); at.left; advance(&at)) {
    sf_scalar values[3] = {{0}};
    for (int i = 0; i < node->operand_count; i++)
      values[i] = load(&tensors[node->operands[i].id], at.index);
    if (node->op == SF_OP_SELECT)
      move(result, at.index, &tensors[node->operands[values[0].integer ? 1 : 2].id], at.index);
    else
      store(result, at.index, sf_scalar_apply(node->op, from, node->dtype, values));
  }
}

static sf_status checked(const sf_node *node, const sf_tensor *tensors, const sf_tensor *result,
                         sf_error *err) {
  for (walk at = start_walk(result); at.left; advance(&at))
    if (!load(&tensors[node->operands[1].id], at.index).integer)
      return sf_fail(err, SF_ERR_DOMAIN, "%s", node->check.reason);
  sf_copy_elements(result, &tensors[node->operands[0].id]);
  return SF_OK;
}

static void reshape(const sf_tensor *x, const sf_tensor *result) {
  for (walk to = start_walk(result), from = start_walk(x); to.left; advance(&to), advance(&from))
    move(result, to.index, x, from.index);
}

/* Where an index map reads x. False if that is outside it. */
static bool source_index(const sf_node *node, const sf_node_numbers *numbers, const sf_tensor *x,
                         const int64_t *index, int64_t *out_index) {
  for (int axis = 0; axis < node->rank; axis++) {
    switch (node->op) {
    case SF_OP_PERMUTE: out_index[node->order[axis]] = index[axis]; break;
    case SF_OP_EXPAND: out_index[axis] = x->sizes[axis] == 1 ? 0 : index[axis]; break;
    case SF_OP_SLICE:
      out_index[axis] = numbers->starts[axis] + index[axis] * numbers->steps[axis];
      break;
    default:
      if (__builtin_sub_overflow(index[axis], numbers->starts[axis], &out_index[axis]) ||
          out_index[axis] < 0 || out_index[axis] >= x->sizes[axis])
        return false;
    }
  }
  return true;
}

static void index_map(const sf_node *node, const sf_node_numbers *numbers, const sf_tensor *tensors,
                      const sf_tensor *result) {
  const sf_tensor *x = &tensors[node->operands[0].id];
  int64_t from[SF_MAX_RANK] = {0};
  for (walk at = start_walk(result); at.left; advance(&at)) {
    bool is_inside = source_index(node, numbers, x, at.index, from);
    move(result, at.index, is_inside ? x : &tensors[node->operands[1].id], from);
  }
}

static void strided(const sf_node_numbers *numbers, const sf_tensor *x, const sf_tensor *result) {
  if (!start_walk(result).left) return;
  sf_tensor window = *result;
  window.data = (char *)x->data + numbers->number * sf_dtype_bytes(x->dtype);
  memcpy(window.strides, numbers->steps, sizeof window.strides);
  sf_copy_elements(result, &window);
}

static void cat(const sf_node *node, const sf_tensor *tensors, const sf_tensor *result) {
  int64_t start = 0, to[SF_MAX_RANK];
  for (int i = 0; i < node->operand_count; i++) {
    const sf_tensor *part = &tensors[node->operands[i].id];
    for (walk at = start_walk(part); at.left; advance(&at)) {
      memcpy(to, at.index, sizeof to);
      to[node->axis] += start;
      move(result, to, part, at.index);
    }
    start += part->sizes[node->axis];
  }
}

/* The tensor with only the axes in the mask. */
static sf_tensor only_axes(const sf_tensor *tensor, uint32_t mask) {
  sf_tensor part = *tensor;
  part.rank = 0;
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (!(mask >> axis & 1)) continue;
    part.sizes[part.rank] = tensor->sizes[axis];
    part.strides[part.rank++] = tensor->strides[axis];
  }
  return part;
}

/* With `running`, every total is stored there. */
static sf_scalar reduce_row(sf_op combine, const sf_tensor *row, const sf_tensor *running) {
  sf_total total = sf_total_start(combine, row->dtype);
  for (walk at = start_walk(row); at.left; advance(&at)) {
    sf_total_add(&total, load(row, at.index));
    if (running) store(running, at.index, sf_total_result(&total));
  }
  return sf_total_result(&total);
}

static sf_scalar arg_reduce_row(sf_op combine, const sf_tensor *row) {
  sf_scalar best = {0}, position = {0};
  for (walk at = start_walk(row); at.left; advance(&at)) {
    sf_scalar value = load(row, at.index);
    if (sf_is_float(row->dtype) && isnan(value.real)) return (sf_scalar){.integer = at.done};
    bool wants_largest = combine == SF_OP_MAXIMUM;
    sf_scalar pair[2] = {wants_largest ? best : value, wants_largest ? value : best};
    if (at.done && !sf_scalar_apply(SF_OP_LT, row->dtype, SF_BOOL, pair).integer) continue;
    best = value;
    position.integer = at.done;
  }
  return position;
}

static void reduction(const sf_node *node, const sf_tensor *x, const sf_tensor *result) {
  uint32_t axes = node->reduce.axes;
  sf_tensor rows = only_axes(x, ~axes), row = only_axes(x, axes);
  sf_tensor result_rows = only_axes(result, ~axes), running = only_axes(result, axes);
  bool has_elements = start_walk(&row).left;
  if (node->op == SF_OP_SCAN && !has_elements) return;
  for (walk at = start_walk(&rows); at.left; advance(&at)) {
    if (has_elements) row.data = address(&rows, at.index);
    if (node->op == SF_OP_SCAN) {
      running.data = address(&result_rows, at.index);
      reduce_row(node->reduce.combine, &row, &running);
    } else {
      store(result, at.index,
            node->op == SF_OP_REDUCE ? reduce_row(node->reduce.combine, &row, NULL)
                                     : arg_reduce_row(node->reduce.combine, &row));
    }
  }
}

/* The place in the indexed tensor for one point of the iteration shape. */
static sf_status follow_indices(const sf_node *node, const sf_tensor *tensors, const int64_t *point,
                                int64_t *out_index, sf_error *err) {
  const sf_tensor *x = &tensors[node->operands[0].id];
  const sf_value *index_operand = node->operands + (node->op == SF_OP_GATHER ? 1 : 2);
  for (int axis = 0; axis < x->rank; axis++) {
    if (node->indexing.source[axis] != SF_FROM_INDEX) {
      out_index[axis] = point[node->indexing.source[axis]];
      continue;
    }
    int64_t index = load(&tensors[index_operand++->id], point).integer, size = x->sizes[axis];
    if (index >= size || index < (node->indexing.wrap ? -size : 0))
      return sf_fail(err, SF_ERR_INDEX,
                     "%s: index %" PRId64 " is out of range for axis %d, whose size is %" PRId64
                     ". Clamp or mask the indices first.",
                     sf_op_describe(node->op)->name, index, axis, size);
    out_index[axis] = index < 0 ? index + size : index;
  }
  return SF_OK;
}

static sf_status gather(const sf_node *node, const sf_tensor *tensors, const sf_tensor *result,
                        sf_error *err) {
  int64_t from[SF_MAX_RANK] = {0};
  for (walk at = start_walk(result); at.left; advance(&at)) {
    SF_TRY(follow_indices(node, tensors, at.index, from, err));
    move(result, at.index, &tensors[node->operands[0].id], from);
  }
  return SF_OK;
}

static sf_status scatter(const sf_node *node, const sf_tensor *tensors, const sf_tensor *result,
                         sf_error *err) {
  const sf_tensor *updates = &tensors[node->operands[1].id];
  sf_copy_elements(result, &tensors[node->operands[0].id]);
  int64_t to[SF_MAX_RANK] = {0};
  for (walk at = start_walk(updates); at.left; advance(&at)) {
    SF_TRY(follow_indices(node, tensors, at.index, to, err));
    sf_scalar pair[2] = {load(result, to), load(updates, at.index)};
    if (node->indexing.combine == SF_OP_COPY)
      move(result, to, updates, at.index);
    else
      store(result, to, sf_scalar_apply(node->indexing.combine, node->dtype, node->dtype, pair));
  }
  return SF_OK;
}

static void leaf(const sf_node *node, const sf_node_numbers *numbers, const sf_tensor *result) {
  for (walk at = start_walk(result); at.left; advance(&at)) {
    sf_scalar counted = {.integer = node->op == SF_OP_IOTA ? at.done : numbers->number};
    store(result, at.index, node->op == SF_OP_CONSTANT ? node->constant : counted);
  }
}

sf_status sf_evaluate_node(const sf_node *node, const sf_node_numbers *numbers,
                           const sf_tensor *tensors, const sf_tensor *result, sf_error *err) {
  const sf_tensor *x = &tensors[node->operand_count ? node->operands[0].id : 0];
  switch (node->op) {
  case SF_OP_CONSTANT:
  case SF_OP_SIZE:
  case SF_OP_IOTA: leaf(node, numbers, result); break;
  case SF_OP_BITCAST:
  case SF_OP_LAYOUT: sf_copy_elements(result, x); break;
  case SF_OP_RESHAPE: reshape(x, result); break;
  case SF_OP_PERMUTE:
  case SF_OP_EXPAND:
  case SF_OP_SLICE:
  case SF_OP_PAD: index_map(node, numbers, tensors, result); break;
  case SF_OP_STRIDED: strided(numbers, x, result); break;
  case SF_OP_CAT: cat(node, tensors, result); break;
  case SF_OP_REDUCE:
  case SF_OP_ARG_REDUCE:
  case SF_OP_SCAN: reduction(node, x, result); break;
  case SF_OP_CHECKED: return checked(node, tensors, result, err);
  case SF_OP_GATHER: return gather(node, tensors, result, err);
  case SF_OP_SCATTER: return scatter(node, tensors, result, err);
  default: pointwise(node, tensors, result);
  }
  return SF_OK;
}
