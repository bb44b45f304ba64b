/* build_views.c: operators that rearrange elements. */
#include "graph/build.h"

static sf_value reshaped(sf_graph *graph, sf_op op, sf_value x, int rank, const sf_sym *sizes) {
  const sf_node *from = sf_node_of(graph, x);
  if (rank == from->rank && (!rank || !memcmp(sizes, from->sizes, sizeof *sizes * (size_t)rank)))
    return x;
  sf_node node = sf_node_on(graph, op, &x, rank, sizes);
  return sf_add_node(graph, &node);
}

sf_value sf_reshape(sf_graph *graph, sf_value x, int rank, const sf_sym *sizes) {
  const sf_node *from = sf_operand(graph, "reshape", x);
  if (!from || !sf_valid_shape(graph, "reshape", rank, sizes)) return sf_no_value();
  sf_sym before = sf_element_count(graph, from->rank, from->sizes);
  sf_sym after = sf_element_count(graph, rank, sizes);
  if (!sf_require(graph, sf_sym_eq(graph->env, before, after), "reshape",
                  "the old shape's %s elements and the new shape's %s must be as many", before,
                  after))
    return sf_no_value();
  return reshaped(graph, SF_OP_RESHAPE, x, rank, sizes);
}

sf_value sf_permute(sf_graph *graph, sf_value x, const int *order) {
  const sf_node *from = sf_operand(graph, "permute", x);
  if (!from) return sf_no_value();
  if (from->rank && !order) return sf_refuse(graph, SF_ERR_INVALID, "permute: the order is NULL");
  int axes[SF_MAX_RANK];
  sf_sym sizes[SF_MAX_RANK];
  uint32_t seen = 0;
  for (int i = 0; i < from->rank; i++) {
    axes[i] = order[i];
    if (!sf_valid_axis(graph, "permute", from->rank, &axes[i])) return sf_no_value();
    if (seen >> axes[i] & 1)
      return sf_refuse(graph, SF_ERR_SHAPE, "permute: axis %d appears twice. Name each axis once.",
                       axes[i]);
    seen |= 1U << axes[i];
    sizes[i] = from->sizes[axes[i]];
  }
  sf_node node = sf_node_on(graph, SF_OP_PERMUTE, &x, from->rank, sizes);
  node.order = axes;
  return sf_add_node(graph, &node);
}

sf_value sf_broadcast(sf_graph *graph, const char *who, sf_value x, int rank, const sf_sym *sizes) {
  const sf_node *from = sf_operand(graph, who, x);
  if (!from) return sf_no_value();
  if (from->rank > rank)
    return sf_refuse(graph, SF_ERR_SHAPE, "%s: a tensor of rank %d cannot broadcast to rank %d",
                     who, from->rank, rank);
  sf_sym one = sf_literal(graph, 1), aligned[SF_MAX_RANK];
  bool stretches = false;
  for (int axis = 0, added = rank - from->rank; axis < rank; axis++) {
    aligned[axis] = axis < added ? one : from->sizes[axis - added];
    if (sf_sym_same(aligned[axis], sizes[axis])) continue;
    if (sf_proved_equal(graph, aligned[axis], one)) {
      aligned[axis] = one;
      stretches = true;
    } else if (!sf_require_equal(graph, who, axis, sizes[axis], aligned[axis])) {
      return sf_no_value();
    }
  }
  x = reshaped(graph, SF_OP_RESHAPE, x, rank, aligned);
  return stretches ? reshaped(graph, SF_OP_EXPAND, x, rank, sizes) : x;
}

sf_value sf_expand(sf_graph *graph, sf_value x, int rank, const sf_sym *sizes) {
  if (!sf_valid_shape(graph, "expand", rank, sizes)) return sf_no_value();
  return sf_broadcast(graph, "expand", x, rank, sizes);
}

/* The elements of one axis that a slice takes. */
typedef struct {
  sf_sym start, length;
} run;

static sf_value sliced(sf_graph *graph, sf_value x, int axis, run taken, sf_sym step) {
  const sf_node *from = sf_node_of(graph, x);
  sf_sym sizes[SF_MAX_RANK], starts[SF_MAX_RANK], steps[SF_MAX_RANK];
  for (int i = 0; i < from->rank; i++) {
    sizes[i] = i == axis ? taken.length : from->sizes[i];
    starts[i] = i == axis ? taken.start : sf_literal(graph, 0);
    steps[i] = i == axis ? step : sf_literal(graph, 1);
  }
  sf_node node = sf_node_on(graph, SF_OP_SLICE, &x, from->rank, sizes);
  node.slice.start = starts;
  node.slice.step = steps;
  return sf_add_node(graph, &node);
}

/* Wraps a bound and then clamps it to [low, high]. No step overflows, whatever the bound. */
static sf_sym clamped_bound(sf_graph *graph, sf_sym bound, sf_sym size, sf_sym low, sf_sym high) {
  sf_env *env = graph->env;
  if (sf_sym_is(env, bound, INT64_MAX)) return high;
  if (sf_sym_is(env, bound, INT64_MIN) || sf_sym_is(env, bound, -INT64_MAX)) return low;
  sf_sym zero = sf_literal(graph, 0), from_start = sf_sym_min(env, bound, high);
  if (sf_proved(graph, sf_sym_le(env, zero, bound))) return from_start;
  sf_sym from_end = sf_sym_max(env, sf_sym_add(env, sf_sym_min(env, bound, zero), size), low);
  return sf_sym_select(env, sf_sym_lt(env, bound, zero), from_end, from_start);
}

static run python_run(sf_graph *graph, sf_sym size, sf_sym start, sf_sym stop, sf_sym step,
                      bool is_backward) {
  sf_env *env = graph->env;
  sf_sym zero = sf_literal(graph, 0), one = sf_literal(graph, 1);
  sf_sym low = is_backward ? sf_literal(graph, -1) : zero, high = sf_sym_add(env, size, low);
  sf_sym first = is_backward ? high : low, end = is_backward ? low : high;
  if (start.id) first = clamped_bound(graph, start, size, low, high);
  if (stop.id) end = clamped_bound(graph, stop, size, low, high);
  sf_sym span = is_backward ? sf_sym_sub(env, first, end) : sf_sym_sub(env, end, first);
  sf_sym stride = sf_sym_max(env, is_backward ? sf_sym_sub(env, zero, step) : step, one);
  return (run){first, sf_sym_ceildiv(env, sf_sym_max(env, span, zero), stride)};
}

sf_value sf_slice(sf_graph *graph, sf_value x, int axis, sf_sym start, sf_sym stop, sf_sym step) {
  const sf_node *from = sf_operand(graph, "slice", x);
  if (!from || !sf_valid_axis(graph, "slice", from->rank, &axis)) return sf_no_value();
  sf_env *env = graph->env;
  sf_error cause; /* a bound that failed to build must not pass for None */
  if (!(start.id && stop.id && step.id) && sf_env_status(env, &cause) != SF_OK)
    return sf_refuse(graph, cause.status, "slice: %s", cause.message);
  sf_sym zero = sf_literal(graph, 0), size = from->sizes[axis];
  if (!step.id) step = sf_literal(graph, 1);
  if (!sf_require(graph, sf_sym_ne(env, step, zero), "slice", "the step %s must not be zero", step,
                  step))
    return sf_no_value();
  sf_sym goes_back = sf_sym_lt(env, step, zero);
  sf_truth direction = sf_sym_decide(env, goes_back);
  run taken = python_run(graph, size, start, stop, step, direction == SF_TRUE);
  if (direction == SF_UNPROVED) {
    run back = python_run(graph, size, start, stop, step, true);
    taken = (run){sf_sym_select(env, goes_back, back.start, taken.start),
                  sf_sym_select(env, goes_back, back.length, taken.length)};
  }
  return sliced(graph, x, axis, taken, step);
}

sf_value sf_narrow(sf_graph *graph, sf_value x, int axis, sf_sym start, sf_sym length,
                   sf_sym step) {
  const sf_node *from = sf_operand(graph, "narrow", x);
  if (!from || !sf_valid_axis(graph, "narrow", from->rank, &axis) ||
      !sf_valid_shape(graph, "narrow", 1, &length))
    return sf_no_value();
  sf_env *env = graph->env;
  sf_sym zero = sf_literal(graph, 0), one = sf_literal(graph, 1), size = from->sizes[axis];
  if (!step.id) step = one;
  sf_sym last = sf_sym_add(env, start, sf_sym_mul(env, sf_sym_sub(env, length, one), step));
  bool ascends = sf_proved(graph, sf_sym_le(env, zero, step));
  sf_sym lowest = ascends ? start : sf_sym_min(env, start, last);
  sf_sym highest = ascends ? last : sf_sym_max(env, start, last);
  sf_sym inside = sf_sym_and(env, sf_sym_le(env, zero, lowest), sf_sym_lt(env, highest, size));
  if (!sf_proved(graph, inside) &&
      !sf_require(graph, sf_sym_or(env, sf_sym_eq(env, length, zero), inside), "narrow",
                  "the elements from %s to %s must lie in the axis", start, last))
    return sf_no_value();
  return sliced(graph, x, axis, (run){start, length}, step);
}

sf_value sf_pad(sf_graph *graph, sf_value x, const sf_sym *before, const sf_sym *after,
                sf_value fill) {
  const sf_node *from = sf_operand(graph, "pad", x), *filler = sf_operand(graph, "pad", fill);
  if (!from || !filler || !sf_same_dtype(graph, "pad", from->dtype, filler->dtype) ||
      !sf_valid_sizes(graph, "pad", from->rank, before) ||
      !sf_valid_sizes(graph, "pad", from->rank, after))
    return sf_no_value();
  if (filler->rank)
    return sf_refuse(graph, SF_ERR_SHAPE, "pad: the fill has rank %d. Give one of rank 0.",
                     filler->rank);
  sf_sym sizes[SF_MAX_RANK];
  for (int i = 0; i < from->rank; i++)
    sizes[i] = sf_sym_add(graph->env, from->sizes[i], sf_sym_add(graph->env, before[i], after[i]));
  if (!sf_valid_shape(graph, "pad", from->rank, sizes)) return sf_no_value();
  sf_value operands[] = {x, fill};
  sf_node node = sf_node_on(graph, SF_OP_PAD, operands, from->rank, sizes);
  node.operand_count = 2;
  node.before = before;
  return sf_add_node(graph, &node);
}

/* Adds a later part to the sizes of a cat. */
static bool join(sf_graph *graph, const sf_node *first, sf_value later, int axis, sf_sym *sizes) {
  const sf_node *part = sf_operand(graph, "cat", later);
  if (!part || !sf_same_dtype(graph, "cat", first->dtype, part->dtype)) return false;
  if (part->rank != first->rank)
    return sf_reject(graph, SF_ERR_SHAPE, "cat: parts have ranks %d and %d. Reshape one of them.",
                     first->rank, part->rank);
  for (int i = 0; i < first->rank; i++)
    if (i != axis && !sf_require_equal(graph, "cat", i, sizes[i], part->sizes[i])) return false;
  sizes[axis] = sf_sym_add(graph->env, sizes[axis], part->sizes[axis]);
  return true;
}

sf_value sf_cat(sf_graph *graph, int count, const sf_value *parts, int axis) {
  if (count < 1 || !parts) return sf_refuse(graph, SF_ERR_INVALID, "cat needs at least one part");
  const sf_node *first = sf_operand(graph, "cat", parts[0]);
  if (!first || !sf_valid_axis(graph, "cat", first->rank, &axis)) return sf_no_value();
  sf_sym sizes[SF_MAX_RANK];
  memcpy(sizes, first->sizes, sizeof *sizes * (size_t)first->rank);
  for (int i = 1; i < count; i++)
    if (!join(graph, first, parts[i], axis, sizes)) return sf_no_value();
  sf_node node = sf_node_on(graph, SF_OP_CAT, parts, first->rank, sizes);
  node.operand_count = count;
  node.axis = axis;
  return sf_add_node(graph, &node);
}

sf_value sf_layout(sf_graph *graph, sf_value x, const sf_sym *strides) {
  const sf_node *from = sf_operand(graph, "layout", x);
  if (!from || !sf_valid_shape(graph, "layout's strides", from->rank, strides))
    return sf_no_value();
  sf_node node = sf_node_on(graph, SF_OP_LAYOUT, &x, from->rank, from->sizes);
  node.memory.strides = strides;
  node.memory.offset = sf_literal(graph, 0);
  return sf_add_node(graph, &node);
}

sf_value sf_strided(sf_graph *graph, sf_value stored, int rank, const sf_sym *sizes,
                    const sf_sym *strides, sf_sym offset) {
  const sf_node *from = sf_operand(graph, "strided", stored);
  if (!from) return sf_no_value();
  if (!sf_is_stored(from))
    return sf_refuse(graph, SF_ERR_INVALID,
                     "strided: the result of %s has no memory of its own. Give it a layout first.",
                     sf_op_describe(from->op)->name);
  if (!sf_valid_window(graph, "strided", (sf_strided_view){rank, sizes, strides, offset},
                       (sf_strided_view){from->rank, from->sizes, from->memory.strides, {0}}))
    return sf_no_value();
  sf_node node = sf_node_on(graph, SF_OP_STRIDED, &stored, rank, sizes);
  node.memory.strides = strides;
  node.memory.offset = offset;
  return sf_add_node(graph, &node);
}
