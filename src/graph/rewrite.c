/* rewrite.c: rules for views, empty tensors and the like. */
#include "graph/rewrite.h"

static bool is_unit(const sf_graph *graph, sf_sym size) { return sf_sym_is(graph->env, size, 1); }

static bool is_empty(const sf_graph *graph, const sf_node *node) {
  for (int i = 0; i < node->rank; i++)
    if (sf_sym_is(graph->env, node->sizes[i], 0)) return true;
  return false;
}

static bool all_equal(sf_graph *graph, int count, const sf_sym *a, const sf_sym *b) {
  for (int i = 0; i < count; i++)
    if (!sf_proved_equal(graph, a[i], b[i])) return false;
  return true;
}

static bool same_shape(sf_graph *graph, const sf_node *a, const sf_node *b) {
  if (a->rank != b->rank) return false;
  for (int i = 0; i < a->rank; i++)
    if (is_unit(graph, a->sizes[i]) && !is_unit(graph, b->sizes[i])) return false;
  return all_equal(graph, a->rank, a->sizes, b->sizes);
}

sf_value sf_repeated_value(const sf_graph *graph, sf_value x) {
  x = sf_unexpanded(graph, x);
  const sf_node *node = sf_node_of(graph, x);
  if (node->rank && node->op == SF_OP_RESHAPE) x = node->operands[0];
  return sf_node_of(graph, x)->rank ? sf_no_value() : x;
}

static sf_value add_view(sf_graph *graph, sf_op op, sf_value x, int rank, const sf_sym *sizes) {
  sf_node node = sf_node_on(graph, op, &x, rank, sizes);
  return sf_add_node(graph, &node);
}

sf_value sf_stretch(sf_graph *graph, sf_value x, const sf_node *like) {
  if (sf_value_rank(graph, x) != like->rank) {
    sf_sym ones[SF_MAX_RANK];
    for (int i = 0; i < like->rank; i++) ones[i] = sf_literal(graph, 1);
    x = add_view(graph, SF_OP_RESHAPE, x, like->rank, ones);
  }
  return add_view(graph, SF_OP_EXPAND, x, like->rank, like->sizes);
}

static sf_value filled_with(sf_graph *graph, const sf_node *node, sf_scalar value) {
  return sf_stretch(graph, sf_constant(graph, node->dtype, value), node);
}

/* If the reshape only adds and drops axes of size 1, gives the sizes that it makes of `small`. */
static bool moves_only_units(sf_graph *graph, const sf_node *node, const sf_node *from,
                             const sf_sym *small, sf_sym *out_sizes) {
  int at = 0;
  for (int i = 0; i < node->rank; i++) {
    out_sizes[i] = node->sizes[i];
    if (is_unit(graph, node->sizes[i])) continue;
    while (at < from->rank && is_unit(graph, from->sizes[at])) at++;
    if (at == from->rank || !sf_proved_equal(graph, from->sizes[at], node->sizes[i])) return false;
    out_sizes[i] = small[at++];
  }
  while (at < from->rank && is_unit(graph, from->sizes[at])) at++;
  return at == from->rank;
}

static bool rewrite_reshape(sf_graph *graph, const sf_node *node, const sf_node *from,
                            sf_value *out) {
  if (same_shape(graph, node, from)) return sf_becomes(out, node->operands[0]);
  if (from->op == SF_OP_RESHAPE)
    return sf_becomes(out,
                      add_view(graph, SF_OP_RESHAPE, from->operands[0], node->rank, node->sizes));
  sf_sym sizes[SF_MAX_RANK];
  if (from->op != SF_OP_EXPAND ||
      !moves_only_units(graph, node, from, sf_value_sizes(graph, from->operands[0]), sizes))
    return false;
  sf_value small = add_view(graph, SF_OP_RESHAPE, from->operands[0], node->rank, sizes);
  return sf_becomes(out, sf_stretch(graph, small, node));
}

static bool rewrite_permute(sf_graph *graph, const sf_node *node, const sf_node *from,
                            sf_value *out) {
  bool moves = false;
  int order[SF_MAX_RANK];
  for (int i = 0; i < node->rank; i++) moves |= node->order[i] != i;
  if (!moves) return sf_becomes(out, node->operands[0]);
  if (from->op == SF_OP_EXPAND)
    return sf_becomes(out,
                      sf_stretch(graph, sf_permute(graph, from->operands[0], node->order), node));
  if (from->op != SF_OP_PERMUTE) return false;
  for (int i = 0; i < node->rank; i++) order[i] = from->order[node->order[i]];
  return sf_becomes(out, sf_permute(graph, from->operands[0], order));
}

static bool rewrite_expand(sf_graph *graph, const sf_node *node, const sf_node *from,
                           sf_value *out) {
  bool stretches = false;
  for (int i = 0; i < node->rank; i++)
    stretches |= is_unit(graph, from->sizes[i]) && !is_unit(graph, node->sizes[i]);
  if (!stretches) return sf_becomes(out, node->operands[0]);
  return from->op == SF_OP_EXPAND && sf_becomes(out, sf_stretch(graph, from->operands[0], node));
}

typedef struct {
  sf_sym sizes[SF_MAX_RANK], start[SF_MAX_RANK], step[SF_MAX_RANK];
} slicing;

static sf_value add_slice(sf_graph *graph, sf_value x, const slicing *taken) {
  sf_node node = sf_node_on(graph, SF_OP_SLICE, &x, sf_value_rank(graph, x), taken->sizes);
  node.slice.start = taken->start;
  node.slice.step = taken->step;
  return sf_add_node(graph, &node);
}

static bool takes_all(sf_graph *graph, const sf_node *node, const sf_node *from) {
  for (int i = 0; i < node->rank; i++)
    if (!is_unit(graph, node->slice.step[i]) ||
        !sf_proved_equal(graph, node->slice.start[i], sf_literal(graph, 0)))
      return false;
  return same_shape(graph, node, from);
}

/* Composed bounds nest, so only literal steps compose: they keep the expressions shallow. */
static bool has_small_steps(const sf_graph *graph, const sf_node *slice) {
  for (int i = 0; i < slice->rank; i++) {
    int64_t step;
    if (!sf_sym_is_int(graph->env, slice->slice.step[i], &step) || step < INT16_MIN ||
        step > INT16_MAX)
      return false;
  }
  return true;
}

static bool rewrite_slice(sf_graph *graph, const sf_node *node, const sf_node *from,
                          sf_value *out) {
  if (takes_all(graph, node, from)) return sf_becomes(out, node->operands[0]);
  sf_env *env = graph->env;
  slicing taken;
  if (from->op == SF_OP_EXPAND) {
    const sf_sym *small = sf_value_sizes(graph, from->operands[0]);
    for (int i = 0; i < node->rank; i++) {
      bool is_stretched = is_unit(graph, small[i]);
      taken.sizes[i] = is_stretched ? small[i] : node->sizes[i];
      taken.start[i] = is_stretched ? sf_literal(graph, 0) : node->slice.start[i];
      taken.step[i] = is_stretched ? small[i] : node->slice.step[i];
    }
    return sf_becomes(out, sf_stretch(graph, add_slice(graph, from->operands[0], &taken), node));
  }
  if (from->op != SF_OP_SLICE || !has_small_steps(graph, from) ||
      sf_node_of(graph, from->operands[0])->op == SF_OP_SLICE)
    return false;
  for (int i = 0; i < node->rank; i++) {
    sf_sym step = from->slice.step[i];
    if (!is_unit(graph, step) && !has_small_steps(graph, node)) return false;
    taken.sizes[i] = node->sizes[i];
    taken.start[i] =
        sf_sym_add(env, from->slice.start[i], sf_sym_mul(env, node->slice.start[i], step));
    taken.step[i] = sf_sym_mul(env, node->slice.step[i], step);
  }
  return sf_becomes(out, add_slice(graph, from->operands[0], &taken));
}

/* A pad that only crops is a slice. */
static bool rewrite_pad(sf_graph *graph, const sf_node *node, const sf_node *from, sf_value *out) {
  sf_value fill = node->operands[1];
  if (is_empty(graph, from) || sf_repeated_value(graph, node->operands[0]).id == fill.id)
    return sf_becomes(out, sf_stretch(graph, fill, node));
  sf_env *env = graph->env;
  sf_sym zero = sf_literal(graph, 0);
  slicing taken;
  for (int i = 0; i < node->rank; i++) {
    taken.sizes[i] = node->sizes[i];
    taken.start[i] = sf_sym_sub(env, zero, node->before[i]);
    taken.step[i] = sf_literal(graph, 1);
    sf_sym end = sf_sym_add(env, taken.start[i], node->sizes[i]);
    if (!sf_proved(graph, sf_sym_le(env, zero, taken.start[i])) ||
        !sf_proved(graph, sf_sym_le(env, end, from->sizes[i])))
      return false;
  }
  return sf_becomes(out, add_slice(graph, node->operands[0], &taken));
}

static bool has_part(sf_graph *graph, const sf_node *cat, int part) {
  sf_sym length = sf_value_sizes(graph, cat->operands[part])[cat->axis];
  return !sf_proved_equal(graph, length, sf_literal(graph, 0));
}

static bool rewrite_cat(sf_graph *graph, const sf_node *node, sf_value *out) {
  int count = 0;
  for (int i = 0; i < node->operand_count; i++) count += has_part(graph, node, i);
  if (!count || node->operand_count == 1) return sf_becomes(out, node->operands[0]);
  if (count == node->operand_count) return false;
  sf_value *parts = SF_NEW(&graph->arena, sf_value, node->operand_count);
  sf_node shorter = *node;
  shorter.operands = parts;
  shorter.operand_count = 0;
  for (int i = 0; i < node->operand_count; i++)
    if (has_part(graph, node, i)) parts[shorter.operand_count++] = node->operands[i];
  return sf_becomes(out, sf_add_node(graph, &shorter));
}

static bool rewrite_layout(sf_graph *graph, const sf_node *node, const sf_node *from,
                           sf_value *out) {
  if (sf_is_stored(from) &&
      all_equal(graph, node->rank, node->memory.strides, from->memory.strides))
    return sf_becomes(out, node->operands[0]);
  if (from->op != SF_OP_LAYOUT) return false;
  sf_node direct = *node;
  direct.operands = from->operands;
  return sf_becomes(out, sf_add_node(graph, &direct));
}

static bool rewrite_leaf(sf_graph *graph, const sf_node *node, sf_value *out) {
  int64_t value;
  if (node->op == SF_OP_SIZE && sf_sym_is_int(graph->env, node->size, &value))
    return sf_becomes(out, sf_integer(graph, SF_INT64, value));
  if (node->op == SF_OP_IOTA && (is_empty(graph, node) || is_unit(graph, node->sizes[0])))
    return sf_becomes(out, filled_with(graph, node, (sf_scalar){0}));
  return false;
}

/* A view of a repeated value repeats it, and an empty tensor needs no operands. A scatter into an
 * empty tensor stays, since every index of it is an error. */
static bool rewrite_uniform(sf_graph *graph, const sf_node *node, const sf_node *from,
                            sf_value *out) {
  if (node->op == SF_OP_EXPAND || node->op == SF_OP_SCATTER || sf_is_stored(node)) return false;
  if (is_empty(graph, node)) return sf_becomes(out, filled_with(graph, node, (sf_scalar){0}));
  if (node->op != SF_OP_RESHAPE && node->op != SF_OP_PERMUTE && node->op != SF_OP_SLICE)
    return false;
  sf_value repeated = sf_repeated_value(graph, node->operands[0]);
  if (!repeated.id) return false;
  bool is_canonical = node->op == SF_OP_RESHAPE && !from->rank;
  for (int i = 0; i < node->rank; i++) is_canonical &= is_unit(graph, node->sizes[i]);
  return !is_canonical && sf_becomes(out, sf_stretch(graph, repeated, node));
}

static bool apply_rules(sf_graph *graph, const sf_node *node, sf_value *out_value) {
  if (!node->operand_count) return rewrite_leaf(graph, node, out_value);
  const sf_node *from = sf_node_of(graph, node->operands[0]);
  if (rewrite_uniform(graph, node, from, out_value)) return true;
  switch (node->op) {
  case SF_OP_RESHAPE: return rewrite_reshape(graph, node, from, out_value);
  case SF_OP_PERMUTE: return rewrite_permute(graph, node, from, out_value);
  case SF_OP_EXPAND: return rewrite_expand(graph, node, from, out_value);
  case SF_OP_SLICE: return rewrite_slice(graph, node, from, out_value);
  case SF_OP_PAD: return rewrite_pad(graph, node, from, out_value);
  case SF_OP_CAT: return rewrite_cat(graph, node, out_value);
  case SF_OP_LAYOUT: return rewrite_layout(graph, node, from, out_value);
  case SF_OP_REDUCE:
    return is_empty(graph, from) &&
           sf_becomes(out_value,
                      filled_with(graph, node, sf_identity(node->reduce.combine, node->dtype)));
  case SF_OP_ARG_REDUCE:
    return is_empty(graph, from) && sf_becomes(out_value, filled_with(graph, node, (sf_scalar){0}));
  case SF_OP_SCATTER:
    return is_empty(graph, sf_node_of(graph, node->operands[1])) &&
           sf_becomes(out_value, node->operands[0]);
  default:
    return sf_op_describe(node->op)->flags & SF_POINTWISE &&
           sf_rewrite_pointwise(graph, node, out_value);
  }
}

bool sf_rewrite(sf_graph *graph, const sf_node *node, sf_value *out_value) {
  if (!apply_rules(graph, node, out_value)) return false;
  /* A size of 1 stays a literal, since that is how an expand knows which axes to stretch. */
  for (int i = 0; out_value->id && i < node->rank; i++)
    if (is_unit(graph, node->sizes[i]) && !is_unit(graph, sf_value_sizes(graph, *out_value)[i]))
      return sf_becomes(out_value,
                        add_view(graph, SF_OP_RESHAPE, *out_value, node->rank, node->sizes));
  return true;
}
