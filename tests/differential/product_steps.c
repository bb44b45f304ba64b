/* product_steps.c: matmuls, the weights that are unpacked for them, and what models do next. Each
 * pattern that fuses also comes slightly wrong, so that it must not. */
#include "generator.h"

#include "graph/products/products.h"

static sf_sym times(const generator *g, sf_sym size, int factor) {
  return sf_sym_mul(g->env, size, number(g, factor));
}

static sf_value columns_of(generator *g, sf_value x, sf_sym first, sf_sym count) {
  return sf_narrow(g->graph, x, shape_of_value(g, x).rank - 1, first, count, number(g, 1));
}

static shape with_last(shape of, sf_sym size) {
  of.sizes[of.rank - 1] = size;
  return of;
}

/* Mostly one that vectors divide, as the quick main loops need. */
static sf_sym any_width(generator *g) {
  if (percent(g->d, 15)) return any_size(g);
  if (percent(g->d, 25)) return times(g, g->extents[between(g->d, 1, 2)], ONE_OF(g->d, 8, 16));
  if (percent(g->d, 15)) return number(g, ONE_OF(g->d, 1, 2, 7, 20, 33, 70, 131));
  return number(g, ONE_OF(g->d, 8, 16, 24, 32, 32, 48, 64, 64, 96, 128, 136, 160, 272, 528, 1040));
}

static sf_value weights(generator *g, sf_dtype dtype, shape of) {
  sf_value x = new_input(g, dtype, of);
  g->values.count -= x.id && percent(g->d, 90);
  return x;
}

/* An input that may be transposed, or part of a wider one. */
static sf_value matrices(generator *g, sf_dtype dtype, shape of, bool is_transposed) {
  sf_sym *last = of.sizes + of.rank - 2, rows = last[0];
  if (is_transposed) last[0] = last[1], last[1] = rows;
  int64_t length;
  int chance = sf_sym_is_int(g->env, last[1], &length) ? 12 : 0; /* a symbol needs its own axis */
  int before = percent(g->d, chance) ? ONE_OF(g->d, 1, 2, 4, 8) : 0;
  int after = percent(g->d, chance) ? ONE_OF(g->d, 1, 3, 4, 8) : 0;
  sf_sym pitch = sf_sym_add(g->env, last[1], number(g, before + after));
  sf_value x = weights(g, dtype, with_last(of, pitch));
  if (before + after) x = columns_of(g, x, number(g, before), last[1]);
  return is_transposed && x.id ? sf_transposed(g->graph, x) : x;
}

static sf_value shifted(generator *g, sf_op op, sf_value x, int count) {
  return count && x.id ? sf_binary(g->graph, op, x, sf_integer(g->graph, dtype_of(g, x), count))
                       : x;
}

/* Each word's fields, along a new last axis. */
static sf_value fields_of(generator *g, sf_value words, int bits) {
  sf_graph *graph = g->graph;
  sf_dtype dtype = dtype_of(g, words);
  int whole = 8 * sf_dtype_bytes(dtype), parts = whole / bits, mask = (1 << bits) - 1;
  shape of = shape_of_value(g, words);
  words = reshape_to(g, words, with_axis(of, of.rank, number(g, 1)));
  if (parts > 4 || percent(g->d, 30)) {
    sf_value places =
        sf_binary(graph, SF_OP_MUL, sf_cast(graph, sf_iota(graph, number(g, parts)), dtype),
                  sf_integer(graph, dtype, bits));
    return shifted(g, SF_OP_AND, sf_binary(graph, SF_OP_SHIFT_RIGHT, words, places), mask);
  }
  sf_value fields[4];
  bool is_signed = percent(g->d, 30), is_reversed = percent(g->d, 30);
  for (int i = 0; i < parts; i++) {
    int first = bits * (is_reversed ? parts - 1 - i : i);
    sf_value x = is_signed ? shifted(g, SF_OP_SHIFT_LEFT, words, whole - bits - first) : words;
    x = shifted(g, SF_OP_SHIFT_RIGHT, x, is_signed ? whole - bits : first);
    bool is_masked = !is_signed && (first + bits < whole || percent(g->d, 50));
    fields[i] = is_masked ? shifted(g, SF_OP_AND, x, mask - percent(g->d, 3)) : x;
  }
  return sf_cat(graph, parts, fields, percent(g->d, 93) ? of.rank : of.rank - 1);
}

static sf_value less_a_zero_point(generator *g, sf_value x) {
  if (!x.id || percent(g->d, 50)) return x;
  sf_op op = ONE_OF(g->d, SF_OP_SUB, SF_OP_SUB, SF_OP_ADD);
  return shifted(g, op, x, ONE_OF(g->d, 1, 2, 8, 8, 100, 127));
}

/* [columns, depth], from integers of a few bits and a scale for each column or group. */
static sf_value unpacked(generator *g, sf_dtype dtype, sf_sym columns, sf_sym depth) {
  sf_dtype packed = ONE_OF(g->d, SF_UINT8, SF_UINT8, SF_INT8, SF_INT8, SF_INT16, SF_INT32);
  int bits = ONE_OF(g->d, 2, 4, 4, 4, 8, 8), parts = 8 * sf_dtype_bytes(packed) / bits;
  sf_sym words, groups;
  if (!sf_sym_quotient(g->env, depth, number(g, parts), &words)) parts = 1, words = depth;
  shape whole = {2, {columns, depth}};
  sf_value x = weights(g, packed, with_last(whole, words));
  if (x.id && parts > 1) x = reshape_to(g, fields_of(g, x, bits), whole);
  x = less_a_zero_point(g, x);
  sf_dtype wide = percent(g->d, 80) ? dtype : SF_FLOAT32;
  x = less_a_zero_point(g, sf_cast(g->graph, x, wide));
  sf_sym group = number(g, ONE_OF(g->d, 4, 8, 16, 32, 32, 64));
  if (percent(g->d, 30) || !sf_sym_quotient(g->env, depth, group, &groups))
    group = depth, groups = number(g, 1);
  shape scales = {3, {columns, groups, number(g, 1)}};
  x = reshape_to(g, x, with_last(scales, group));
  for (int left = ONE_OF(g->d, 0, 1, 1, 1, 2), op = SF_OP_MUL; left--; op = SF_OP_ADD)
    x = sf_binary(g->graph, op, x, weights(g, wide, scales));
  return sf_cast(g->graph, reshape_to(g, x, whole), dtype);
}

static sf_value right_operand(generator *g, sf_value left, sf_sym columns, bool is_plain) {
  shape of = shape_of_value(g, left);
  sf_dtype dtype = dtype_of(g, left);
  sf_sym depth = of.sizes[of.rank - 1];
  if (!is_plain && percent(g->d, 25)) {
    sf_value x = unpacked(g, dtype, columns, depth);
    return x.id ? sf_transposed(g->graph, percent(g->d, 5) ? keep(g, x) : x) : x;
  }
  if (percent(g->d, 40)) of.rank = 2;
  of.sizes[of.rank - 2] = depth;
  of = with_last(of, columns);
  if (percent(g->d, 8)) return full_partner(g, dtype, of);
  sf_value x = matrices(g, percent(g->d, 92) ? dtype : any_dtype(g), of, percent(g->d, 70));
  if (x.id && percent(g->d, 6)) x = binary_step(g, x);
  return sf_cast(g->graph, x, dtype);
}

/* A plain one has no bias, and weights that are not packed. */
static sf_value any_product(generator *g, sf_value left, sf_sym columns, bool is_plain) {
  if (shape_of_value(g, left).rank < 2) return sf_no_value();
  if (!sf_is_float(dtype_of(g, left))) left = sf_cast(g->graph, left, g->dtype);
  sf_value operands[SF_MAX_PRODUCT_OPERANDS] = {left, right_operand(g, left, columns, is_plain)};
  sf_product product = {.size = sizeof product, .op = SF_OP_MATMUL, .results = 1};
  if (!is_plain && percent(g->d, 30))
    operands[SF_BIAS] = weights(g, dtype_of(g, left), (shape){1, {columns}});
  else if (!is_plain && percent(g->d, 10))
    operands[SF_BIAS] = partner(g, dtype_of(g, left), with_last(shape_of_value(g, left), columns));
  if (percent(g->d, 3)) product.matmul.alpha = (sf_factor){true, ONE_OF(g->d, 1, 2, -1)};
  if (percent(g->d, 3)) product.matmul.beta = (sf_factor){true, ONE_OF(g->d, 0, 1, 2)};
  bind_remaining_symbols(g); /* or the result would bind them */
  sf_value results[SF_MAX_PRODUCT_RESULTS];
  sf_add_product(g->graph, &product, NULL, operands, NULL, results);
  return results[0];
}

static sf_value product_of(generator *g, sf_value left, sf_sym columns) {
  return any_product(g, left, columns, false);
}

sf_value first_operand(generator *g) {
  shape of = {2, {g->extents[0], any_width(g)}};
  if (percent(g->d, 25)) of.sizes[0] = number(g, ONE_OF(g->d, 1, 1, 2, 5, 8, 13, 16, 40, 130));
  for (int batches = ONE_OF(g->d, 0, 0, 0, 0, 0, 1, 1, 2); batches; batches--)
    of = with_axis(of, 0, percent(g->d, 50) ? g->extents[3] : number(g, between(g->d, 1, 3)));
  return keep(g, matrices(g, g->dtype, of, percent(g->d, 20)));
}

/* A square one lets its result update its operand. */
static sf_sym any_columns(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  return of.rank && percent(g->d, 15) ? of.sizes[of.rank - 1] : any_width(g);
}

sf_value matmul_step(generator *g, sf_value x) { return product_of(g, x, any_columns(g, x)); }

static sf_value gated(generator *g, sf_value gate, sf_value up) {
  if (gate.id && percent(g->d, 50)) gate = unary_step(g, gate);
  return sf_binary(g->graph, ONE_OF(g->d, SF_OP_MUL, SF_OP_MUL, SF_OP_MAXIMUM, SF_OP_SUB), gate,
                   up);
}

/* Two products of one input. With the same dice, both have their weights in the same form. */
sf_value gate_step(generator *g, sf_value x) {
  sf_sym columns = any_columns(g, x);
  dice before = *g->d;
  sf_value gate = keep(g, product_of(g, x, columns));
  dice other = {roll(g->d)};
  if (percent(&other, 80)) *g->d = before;
  sf_value left = percent(&other, 85) ? x : full_partner(g, dtype_of(g, x), shape_of_value(g, x));
  return gated(g, gate, keep(g, product_of(g, left, columns)));
}

/* Two parts of one result, which may overlap or leave columns out. */
sf_value stacked_gate_step(generator *g, sf_value x) {
  sf_sym half = any_width(g), second = half;
  if (percent(g->d, 25)) second = sf_sym_add(g->env, half, number(g, ONE_OF(g->d, -8, -1, 1, 8)));
  sf_sym whole = sf_sym_add(g->env, second, times(g, half, ONE_OF(g->d, 1, 1, 1, 2)));
  sf_value both = keep(g, product_of(g, x, sf_sym_max(g->env, whole, half)));
  if (!both.id) return both;
  sf_value low = columns_of(g, both, number(g, 0), half);
  sf_value high = columns_of(g, both, sf_sym_max(g->env, second, number(g, 0)), half);
  return percent(g->d, 70) ? gated(g, low, high) : gated(g, high, low);
}

/* More products side by side than a kernel would choose among. */
sf_value joined_products_step(generator *g, sf_value x) {
  sf_value parts[5];
  sf_sym columns = any_width(g);
  for (int i = 0; i < SF_COUNT(parts); i++) {
    bool repeats = i && percent(g->d, 15);
    parts[i] = repeats ? parts[below(g->d, i)] : product_of(g, x, columns);
  }
  if (percent(g->d, 20)) keep(g, PICK(g->d, parts));
  return sf_cat(g->graph, SF_COUNT(parts), parts, any_axis(g, shape_of_value(g, x)));
}

/* One product plus a multiple of another, as in LoRA. */
sf_value sum_of_products_step(generator *g, sf_value x) {
  sf_sym columns = any_columns(g, x);
  sf_value first = keep(g, product_of(g, x, columns));
  if (!first.id) return first;
  sf_dtype dtype = dtype_of(g, first);
  shape of = with_last(shape_of_value(g, x), any_width(g));
  sf_value left = percent(g->d, 30) ? product_of(g, x, of.sizes[of.rank - 1])
                                    : matrices(g, dtype, of, percent(g->d, 20));
  sf_value second = keep(g, any_product(g, left, columns, percent(g->d, 75)));
  if (percent(g->d, 60)) second = sf_binary(g->graph, SF_OP_MUL, second, any_scalar(g, dtype));
  sf_op op = ONE_OF(g->d, SF_OP_ADD, SF_OP_ADD, SF_OP_SUB);
  return percent(g->d, 70) ? sf_binary(g->graph, op, first, second)
                           : sf_binary(g->graph, op, second, first);
}

/* Mixes each column with another of its head: the other half's, or its neighbour. */
sf_value rotation_step(generator *g, sf_value x) {
  shape of = shape_of_value(g, x);
  int width = ONE_OF(g->d, 2, 4, 8, 8, 16, 16, 24, 32, 64);
  sf_sym heads;
  if (!of.rank || !sf_sym_quotient(g->env, of.sizes[of.rank - 1], number(g, width), &heads))
    return sf_no_value();
  shape split = with_axis(with_last(of, heads), of.rank, number(g, width));
  int cut = percent(g->d, 85) ? width / 2 : below(g->d, width);
  sf_value y = reshape_to(g, x, split);
  sf_value parts[] = {columns_of(g, y, number(g, cut), number(g, width - cut)),
                      columns_of(g, y, number(g, 0), number(g, cut))};
  sf_value turned = sf_cat(g->graph, 2, parts, of.rank);
  split.sizes[of.rank - 1] = number(g, 1);
  turned = sf_binary(g->graph, SF_OP_MUL, turned, partner(g, dtype_of(g, x), split));
  y = sf_binary(g->graph, SF_OP_ADD, y, turned);
  return percent(g->d, 60) ? reshape_to(g, y, of) : y;
}

/* A reduction of each row, less an element that is picked from that row or from its column. */
sf_value loss_step(generator *g, sf_value x) {
  sf_graph *graph = g->graph;
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  int last = of.rank - 1, picked = percent(g->d, 90) ? last : 0;
  shape rows = without_axis(of, last);
  sf_subscript subscripts[SF_MAX_RANK];
  for (int axis = 0; axis < of.rank; axis++) subscripts[axis] = (sf_subscript){.axis = axis};
  subscripts[last].axis = 0;
  bool wrap = percent(g->d, 30);
  subscripts[picked].index =
      sf_binary(graph, wrap ? SF_OP_REM : SF_OP_MOD, weights(g, SF_INT64, rows),
                sf_size_value(graph, of.sizes[picked]));
  if (!subscripts[picked].index.id) return sf_no_value();
  sf_value target = sf_gather(graph, x, subscripts, rows.rank, rows.sizes, wrap);
  sf_op combine = ONE_OF(g->d, SF_OP_MAXIMUM, SF_OP_ADD);
  return sf_binary(graph, SF_OP_SUB, sf_reduce(graph, combine, x, 1, &last), target);
}
