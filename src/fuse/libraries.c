#include "fuse/libraries.h"

/* A system library, or a main loop, makes only a product of rank 2 or 3, and a main loop can add
 * `row` to it. It is left in float32 if more work follows, so that the result is rounded once.
 * CBLAS has no 16-bit floats. */
static sf_value matmul_by_call(const sf_library_choice *choice, sf_graph *graph, sf_value a,
                               sf_value b, sf_value row, bool is_final) {
  if (!a.id || !b.id) return sf_no_value();
  sf_dtype dtype = sf_value_dtype(graph, a);
  bool stays_narrow =
      sf_is_half(dtype) && (choice->is_on_gpu || choice->library == SF_LIBRARY_NONE);
  sf_shape whole = sf_shape_of(graph, a);
  whole.sizes[whole.rank - 1] = sf_value_sizes(graph, b)[whole.rank - 1];
  sf_product_parts bare = {
      .product = {.size = sizeof(sf_product),
                  .op = SF_OP_MATMUL,
                  .operands = 1U << SF_LEFT | 1U << SF_RIGHT | (row.id ? 1U << SF_BIAS : 0),
                  .results = 1},
      .operands = {a, b, row},
      .dtypes = {is_final && stays_narrow ? dtype : sf_wide_dtype(dtype)},
      .shapes = {whole},
      .is_generated = true};
  sf_sym batch = sf_element_count(graph, whole.rank - 2, whole.sizes);
  for (int slot = SF_LEFT; slot <= SF_RIGHT; slot++) {
    sf_value *x = &bare.operands[slot];
    const sf_sym *last = sf_value_sizes(graph, *x) + whole.rank - 2;
    if (whole.rank > 3) *x = sf_reshape(graph, *x, 3, (sf_sym[]){batch, last[0], last[1]});
    if (!stays_narrow) *x = sf_widened(graph, *x);
    if (!x->id) return *x;
  }
  if (whole.rank > 3)
    bare.shapes[0] =
        (sf_shape){3, {batch, whole.sizes[whole.rank - 2], whole.sizes[whole.rank - 1]}};
  return sf_reshape(graph, sf_call_matmul(choice, graph, bare, false), whole.rank, whole.sizes);
}

static bool makes_call(const sf_library_choice *choice, const sf_graph *graph, sf_value a) {
  return a.id && sf_is_float(sf_value_dtype(graph, a)) &&
         (choice->library == SF_LIBRARY_SYSTEM || !choice->expands_matmuls);
}

static sf_value bare_product(const sf_library_choice *choice, sf_graph *graph, sf_value a,
                             sf_value b, bool is_final) {
  if (makes_call(choice, graph, a))
    return matmul_by_call(choice, graph, a, b, sf_no_value(), is_final);
  a = sf_stored_matrices(graph, a);
  return sf_expand_matmul(graph, a, sf_stored_matrices(graph, b));
}

/* The bias as one contiguous row, if a main loop can add it; otherwise null. */
static sf_value bias_row(const sf_library_choice *choice, sf_graph *graph,
                         const sf_product_parts *parts) {
  sf_value bias = parts->operands[SF_BIAS];
  const sf_matmul_attributes *by = &parts->product.matmul;
  sf_sym columns = parts->shapes[0].sizes[parts->shapes[0].rank - 1];
  if (!bias.id || choice->library != SF_LIBRARY_NONE || by->alpha.is_given || by->beta.is_given ||
      !makes_call(choice, graph, bias) || sf_value_dtype(graph, bias) != parts->dtypes[0] ||
      sf_is_float8(parts->dtypes[0]) || sf_value_rank(graph, bias) != 1 ||
      !sf_proved_equal(graph, *sf_value_sizes(graph, bias), columns))
    return sf_no_value();
  return sf_layout(graph, bias, (sf_sym[]){sf_literal(graph, 1)});
}

static sf_value lower_matmul(const sf_library_choice *choice, sf_graph *graph,
                             const sf_product_parts *parts) {
  const sf_value *operands = parts->operands;
  sf_value row = bias_row(choice, graph, parts);
  if (row.id)
    return matmul_by_call(choice, graph, operands[SF_LEFT], operands[SF_RIGHT], row, true);
  bool is_final = !operands[SF_BIAS].id && !parts->product.matmul.alpha.is_given;
  return sf_finish_matmul(
      graph, parts, bare_product(choice, graph, operands[SF_LEFT], operands[SF_RIGHT], is_final));
}

/* Tensor cores read 8-bit operands only along the depth, and a group that starts at any element
 * only along the other axis. */
static sf_value stored_operand(sf_graph *graph, const sf_product_parts *parts, int slot) {
  sf_value x = parts->operands[slot];
  if (sf_value_rank(graph, x) == 3) return sf_stored_matrices(graph, x);
  bool groups_depth = parts->shapes[0].rank == 3;
  return sf_stored_in_order(graph, x, (slot == SF_RIGHT) != groups_depth);
}

/* A scaled or grouped matmul, which no system library computes. A main loop adds only a row of the
 * result's dtype. */
static sf_value lower_special_matmul(const sf_library_choice *choice, sf_graph *graph,
                                     sf_product_parts parts) {
  sf_value *operands = parts.operands, product = {0};
  sf_dtype dtype = parts.dtypes[0];
  sf_library library = choice->library == SF_LIBRARY_HOST ? SF_LIBRARY_HOST : SF_LIBRARY_NONE;
  for (int slot = SF_LEFT; slot <= SF_RIGHT; slot++)
    operands[slot] = stored_operand(graph, &parts, slot);
  if (library == SF_LIBRARY_NONE && sf_adds_bias(&parts.product)) {
    if (sf_value_dtype(graph, operands[SF_BIAS]) != dtype) parts.dtypes[0] = SF_FLOAT32;
    operands[SF_BIAS] = sf_layout(graph, sf_cast(graph, operands[SF_BIAS], parts.dtypes[0]),
                                  (sf_sym[]){sf_literal(graph, 1)});
  }
  parts.is_generated = true;
  sf_add_parts(graph, &parts, library, NULL, &product);
  return sf_cast(graph, product, dtype);
}

/* As a matrix whose rows are likely to be contiguous. Only on a GPU can a library be faster. */
static void lower_sort(const sf_library_choice *choice, sf_graph *graph,
                       const sf_product_parts *whole, sf_value *out_results) {
  sf_value x = whole->operands[0];
  sf_shape given = sf_shape_of(graph, x),
           made = whole->shapes[__builtin_ctz(whole->product.results)];
  int last = given.rank - 1;
  sf_sym rows = sf_element_count(graph, last, given.sizes), dense[SF_MAX_RANK];
  sf_row_major(graph, given.rank, given.sizes, dense);
  if (choice->is_on_gpu && sf_inner_axis(graph, x) != last) x = sf_layout(graph, x, dense);
  sf_product_parts parts = {
      .product = whole->product,
      .name = whole->name,
      .operands = {sf_reshape(graph, x, 2, (sf_sym[]){rows, given.sizes[last]})},
      .dtypes = {sf_value_dtype(graph, x), SF_INT64},
      .is_generated = true};
  parts.product.operands = 1;
  parts.product.has_open_strides = false;
  parts.shapes[SF_SORTED_VALUES] = parts.shapes[SF_SORTED_PLACES] =
      (sf_shape){2, {rows, made.sizes[last]}};
  bool has_rival = choice->is_on_gpu && choice->library == SF_LIBRARY_HOST;
  sf_add_parts(graph, &parts, has_rival ? SF_LIBRARY_HOST : SF_LIBRARY_NONE, NULL, out_results);
  SF_EACH_BIT (slot, parts.product.results)
    out_results[slot] = sf_reshape(graph, out_results[slot], made.rank, made.sizes);
}

static sf_value multiply_within_product(const void *choice, sf_graph *graph, sf_value a,
                                        sf_value b) {
  return bare_product(choice, graph, a, b, false);
}

static void lower_without_host(const sf_library_choice *choice, sf_graph *graph,
                               const sf_product_parts *parts, sf_value *out_results) {
  sf_multiplier by = {multiply_within_product, choice, .copies_windows = false};
  sf_library_choice generated = *choice; /* a library would need a copy of the windows */
  generated.library = SF_LIBRARY_NONE;
  switch (parts->product.op) {
  case SF_OP_MATMUL: out_results[0] = lower_matmul(choice, graph, parts); break;
  case SF_OP_ATTENTION: sf_expand_attention(graph, parts, by, out_results); break;
  case SF_OP_ATTENTION_BACKWARD:
    sf_expand_attention_backward(graph, parts, by, sf_no_value(), out_results);
    break;
  default:
    if (choice->expands_matmuls) by.multiply = NULL;
    by.copies_windows = by.multiply && choice->machine->is_cuda;
    if (!by.copies_windows) by.context = &generated;
    sf_expand_convolution(graph, parts, by, out_results);
  }
}

/* With one term in each sum, as for the angles of RoPE, it is pointwise work. */
static bool is_outer_product(const sf_graph *graph, const sf_product_parts *parts) {
  sf_value left = parts->operands[SF_LEFT];
  return parts->product.op == SF_OP_MATMUL && left.id && !parts->product.has_open_strides &&
         !parts->product.matmul.host_kernel && sf_is_float(sf_value_dtype(graph, left)) &&
         !sf_is_float8(sf_value_dtype(graph, left)) &&
         sf_sym_is(graph->env, sf_value_sizes(graph, left)[sf_value_rank(graph, left) - 1], 1);
}

void sf_lower_product(const void *choice, sf_graph *graph, const sf_product_parts *parts,
                      bool is_returned, sf_value *out_results) {
  const sf_value *operands = parts->operands;
  if (is_outer_product(graph, parts))
    out_results[0] = sf_finish_matmul(
        graph, parts, sf_expand_matmul(graph, operands[SF_LEFT], operands[SF_RIGHT]));
  else if (parts->product.op == SF_OP_SORT)
    lower_sort(choice, graph, parts, out_results);
  else if (sf_is_matmul(parts->product.op) && parts->product.op != SF_OP_MATMUL)
    out_results[0] = lower_special_matmul(choice, graph, *parts);
  else if (((const sf_library_choice *)choice)->library != SF_LIBRARY_HOST)
    lower_without_host(choice, graph, parts, out_results);
  else if (parts->product.op == SF_OP_MATMUL)
    out_results[0] = sf_call_matmul(choice, graph, *parts, is_returned);
  else
    sf_add_parts(graph, parts, SF_LIBRARY_HOST, NULL, out_results);
}
