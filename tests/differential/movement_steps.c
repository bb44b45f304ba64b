/* movement_steps.c: views, sizes that depend on data, and calls. */
#include "generator.h"

sf_value permute_step(generator *g, sf_value x) {
  int order[SF_MAX_RANK];
  shuffled_axes(g->d, sf_value_rank(g->graph, x), order);
  return sf_permute(g->graph, x, order);
}

/* Splits an axis into heads, merges two, or swaps two sizes, which no strides can express. */
sf_value reshape_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  int axis = any_axis(g, of);
  if (!of.rank || percent(g->d, 10)) return reshape_to(g, x, with_axis(of, axis, number(g, 1)));
  if (axis == 0 || percent(g->d, 20)) {
    sf_sym part = percent(g->d, 70) ? number(g, ONE_OF(g->d, 2, 2, 3, 4, 8)) : any_size(g), rest;
    if (!sf_sym_quotient(g->env, of.sizes[axis], part, &rest)) {
      part = number(g, ONE_OF(g->d, 2, 2, 4));
      rest = sf_sym_div(g->env, of.sizes[axis], part);
      sf_sym whole = sf_sym_mul(g->env, rest, part);
      if (percent(g->d, 60)) x = sf_narrow(g->graph, x, axis, number(g, 0), whole, number(g, 1));
    }
    of.sizes[axis] = rest;
    return reshape_to(g, x, with_axis(of, axis + below(g->d, 2), part));
  }
  sf_sym size = of.sizes[axis];
  of = without_axis(of, axis);
  if (percent(g->d, 25)) return reshape_to(g, x, with_axis(of, below(g->d, axis), size));
  of.sizes[axis - 1] = sf_sym_mul(g->env, of.sizes[axis - 1], size);
  return reshape_to(g, x, of);
}

sf_value expand_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  int axis = below(g->d, of.rank + 1);
  x = reshape_to(g, x, with_axis(of, axis, number(g, 1)));
  of = with_axis(of, axis, any_size(g));
  return sf_expand(g->graph, x, of.rank, of.sizes);
}

static sf_sym any_bound(generator *g, sf_sym size) {
  if (percent(g->d, 40)) return (sf_sym){0};
  if (percent(g->d, 65)) return any_shift(g);
  return percent(g->d, 70) ? sf_sym_div(g->env, size, number(g, 2)) : any_size(g);
}

sf_value slice_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  int axis = any_axis(g, of);
  if (percent(g->d, 10)) {
    sf_sym last = sf_sym_sub(g->env, of.sizes[axis], number(g, 1));
    x = sf_narrow(g->graph, x, axis, percent(g->d, 50) ? last : number(g, 0), number(g, 1),
                  number(g, 1));
    return reshape_to(g, x, without_axis(of, axis));
  }
  sf_sym start = any_bound(g, of.sizes[axis]);
  sf_sym stop = start.id && percent(g->d, 70) ? (sf_sym){0} : any_bound(g, of.sizes[axis]);
  sf_sym stride = percent(g->d, 4) ? g->shift : number(g, ONE_OF(g->d, 1, 1, 1, 1, 2, 3, -1, -2));
  return sf_slice(g->graph, x, axis, start, stop, stride);
}

static sf_sym any_width(generator *g) {
  sf_sym width = any_shift(g);
  return percent(g->d, 80) ? sf_sym_max(g->env, width, number(g, 0)) : width;
}

sf_value pad_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  sf_sym before[SF_MAX_RANK], after[SF_MAX_RANK];
  for (int axis = 0, chosen = any_axis(g, of); axis < of.rank; axis++) {
    bool is_padded = axis == chosen || percent(g->d, 25);
    before[axis] = is_padded ? any_width(g) : number(g, 0);
    after[axis] = is_padded ? any_width(g) : number(g, 0);
    if (percent(g->d, 10)) after[axis] = sf_sym_sub(g->env, number(g, 0), before[axis]);
  }
  return sf_pad(g->graph, x, before, after, any_scalar(g, dtype_of(g, x)));
}

/* Joins x with other values, or with its own halves swapped, as a rotary embedding does. */
sf_value cat_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  int axis = any_axis(g, of), count = ONE_OF(g->d, 2, 2, 2, 2, 3, 3, 5, 12);
  sf_value parts[12];
  if (percent(g->d, 25)) {
    sf_sym half = sf_sym_div(g->env, of.sizes[axis], number(g, 2));
    sf_sym rest = sf_sym_sub(g->env, of.sizes[axis], half);
    parts[0] = sf_narrow(g->graph, x, axis, half, rest, number(g, 1));
    parts[1] = sf_narrow(g->graph, x, axis, number(g, 0), half, number(g, 1));
    if (dtype_of(g, x) != SF_BOOL) parts[0] = sf_unary(g->graph, SF_OP_NEG, parts[0]);
    return sf_cat(g->graph, 2, parts, axis);
  }
  for (int i = 0, own = below(g->d, count); i < count; i++) {
    shape other = of;
    if (percent(g->d, 50)) other.sizes[axis] = any_size(g);
    parts[i] = i == own ? x : full_partner(g, dtype_of(g, x), other);
  }
  return sf_cat(g->graph, count, parts, axis);
}

/* Overlapping windows along an axis, or a diagonal. */
sf_value window_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  const sf_node *node = sf_node_of(g->graph, x);
  bool is_laid_out = sf_is_stored(node) && !sf_sym_is_symbol(g->env, node->memory.strides[0]);
  if (!is_laid_out) x = sf_layout(g->graph, x, any_strides(g, of));
  if (!x.id || (!is_laid_out && percent(g->d, 30))) return x;
  shape strides = {.rank = of.rank};
  memcpy(strides.sizes, sf_node_of(g->graph, x)->memory.strides, sizeof(sf_sym) * of.rank);
  int axis = any_axis(g, of);
  if (axis && percent(g->d, 35)) {
    of.sizes[0] = sf_sym_min(g->env, of.sizes[0], of.sizes[axis]);
    strides.sizes[0] = sf_sym_add(g->env, strides.sizes[0], strides.sizes[axis]);
    return sf_strided(g->graph, x, of.rank - 1, without_axis(of, axis).sizes,
                      without_axis(strides, axis).sizes, number(g, 0));
  }
  int width = between(g->d, 1, 3), skipped = below(g->d, 2);
  sf_sym windows = sf_sym_sub(g->env, of.sizes[axis], number(g, width - 1 + skipped));
  of.sizes[axis] = sf_sym_max(g->env, windows, number(g, 0));
  return sf_strided(g->graph, x, of.rank + 1, with_axis(of, of.rank, number(g, width)).sizes,
                    with_axis(strides, of.rank, strides.sizes[axis]).sizes,
                    sf_sym_mul(g->env, strides.sizes[axis], number(g, skipped)));
}

/* Cuts x to a length that its own data decides. */
sf_value item_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  sf_value ones = sf_cast(g->graph, is_positive(g, x), SF_INT64);
  sf_value count = sf_reduce(g->graph, SF_OP_ADD, ones, of.rank, (int[]){0, 1, 2, 3, 4});
  sf_value rest = sf_binary(g->graph, SF_OP_MOD, count, sf_integer(g->graph, SF_INT64, 20));
  sf_sym length = sf_item(g->graph, rest, 0, 19);
  if (!length.id) return sf_no_value();
  SF_PUSH(g->arena, g->late_symbols, length);
  return sf_slice(g->graph, x, any_axis(g, of), (sf_sym){0}, length, (sf_sym){0});
}

sf_value nonzero_step(generator *g, sf_value x) {
  sf_value found = sf_nonzero(g->graph, is_positive(g, x));
  if (found.id) SF_PUSH(g->arena, g->late_symbols, sf_value_sizes(g->graph, found)[0]);
  return found;
}

sf_value call_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  sf_result_type type = {dtype_of(g, x), of.rank, of.sizes, any_strides(g, of)};
  if (percent(g->d, 30)) x = sf_layout(g->graph, x, any_strides(g, of));
  bind_remaining_symbols(g); /* or the call's result would bind them */
  sf_value result;
  sf_call(g->graph,
          &(sf_call_spec){"copy", .operand_count = 1, .operands = &x, .result_count = 1,
                          .results = &type},
          &result);
  return result;
}
