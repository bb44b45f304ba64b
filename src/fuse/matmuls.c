/* matmuls.c: giving a library the matrices that it can read, and is quick on.
 *
 * cuBLAS takes its quick kernels only if every matrix's rows are whole multiples of 16 bytes, in
 * length as well as in stride. So an odd size is extended with zeros, and the result is cut back.
 * An operand that a kernel computes is extended there, at no cost. One that is in memory is copied,
 * and only in the runs that need it. */
#include "fuse/libraries.h"

enum {
  ROW_BYTES = 16,
  LEAST_REUSE = 256, /* in a thinner matmul, copying an operand costs more than it saves */
  FARTHEST_LOOK = 32 /* in nodes, for how an operand will be laid out */
};
enum { ROWS, DEPTH, COLUMNS };

static bool is_unit(const sf_graph *graph, sf_sym size) { return sf_sym_is(graph->env, size, 1); }

/* The axis that is likely to be contiguous: what a kernel computes is stored like its operands. */
static int inner_axis(sf_graph *graph, sf_value x, int look) {
  const sf_node *node = sf_node_of(graph, x);
  int last = node->rank - 1;
  if (sf_is_stored(node) || node->op == SF_OP_STRIDED) {
    for (int axis = last; axis >= 0; axis--)
      if (sf_sym_estimate(graph->env, node->memory.strides[axis]) == 1) return axis;
    return last;
  }
  if (!look || !(sf_op_describe(node->op)->flags & (SF_VIEW | SF_POINTWISE))) return last;
  sf_value from = node->operands[0];
  for (int i = 1; i < node->operand_count && sf_node_of(graph, from)->op == SF_OP_EXPAND; i++)
    from = node->operands[i];
  int inner = inner_axis(graph, from, look - 1), rank = sf_value_rank(graph, from);
  if (node->op == SF_OP_RESHAPE) {
    /* An einsum over heads appends axes of size 1, and drops them after a permutation. */
    while (rank > 3 && last >= rank && is_unit(graph, node->sizes[last])) last--;
    while (rank - 2 > inner && is_unit(graph, sf_value_sizes(graph, from)[rank - 1])) rank--;
    bool keeps_matrices = rank > 1 && last > 0 && inner == rank - 2 &&
                          sf_sym_same(sf_value_sizes(graph, from)[rank - 1], node->sizes[last]);
    return last - keeps_matrices;
  }
  for (int axis = 0; node->op == SF_OP_PERMUTE && axis <= last; axis++)
    if (node->order[axis] == inner) return axis;
  return inner;
}

int sf_inner_axis(sf_graph *graph, sf_value x) { return inner_axis(graph, x, FARTHEST_LOOK); }

static bool is_column_major(sf_graph *graph, sf_value x) {
  return sf_inner_axis(graph, x) == sf_value_rank(graph, x) - 2;
}

static bool is_in_memory(const sf_graph *graph, sf_value x) {
  const sf_node *node = sf_node_of(graph, x);
  while (sf_op_describe(node->op)->flags & SF_VIEW) node = sf_node_of(graph, node->operands[0]);
  return sf_is_stored(node);
}

/* False unless x is plainly a window on memory. */
static bool find_strides(sf_graph *graph, sf_value x, int look, sf_sym *out_strides) {
  const sf_node *node = sf_node_of(graph, x);
  if (sf_is_stored(node) || node->op == SF_OP_STRIDED) {
    memcpy(out_strides, node->memory.strides, sizeof *out_strides * (size_t)node->rank);
    return true;
  }
  sf_sym inner[SF_MAX_RANK] = {0};
  if (!look || !(sf_op_describe(node->op)->flags & SF_VIEW) ||
      !find_strides(graph, node->operands[0], look - 1, inner))
    return false;
  const sf_node *from = sf_node_of(graph, node->operands[0]);
  for (int axis = 0, at = 0; axis < node->rank; axis++) {
    sf_sym *stride = &out_strides[axis];
    *stride = sf_literal(graph, 0);
    if (node->op == SF_OP_PERMUTE) *stride = inner[node->order[axis]];
    if (node->op == SF_OP_SLICE)
      *stride = sf_sym_mul(graph->env, inner[axis], node->slice.step[axis]);
    if (node->op == SF_OP_EXPAND && !is_unit(graph, from->sizes[axis])) *stride = inner[axis];
    if (node->op != SF_OP_RESHAPE || is_unit(graph, node->sizes[axis])) continue;
    while (at < from->rank && is_unit(graph, from->sizes[at])) at++;
    if (at == from->rank || !sf_sym_same(from->sizes[at], node->sizes[axis])) return false;
    *stride = inner[at++];
  }
  return true;
}

/* Whether BLAS can describe the matrices: one axis is contiguous, and their lines do not overlap.
 */
static sf_sym is_readable(sf_graph *graph, sf_shape shape, const sf_sym *strides) {
  sf_env *env = graph->env;
  sf_sym one = sf_literal(graph, 1), zero = sf_literal(graph, 0), either = zero;
  for (int inner = shape.rank - 2; inner < shape.rank; inner++) {
    int outer = 2 * shape.rank - 3 - inner;
    sf_sym is_contiguous = sf_sym_or(env, sf_sym_eq(env, strides[inner], one),
                                     sf_sym_eq(env, shape.sizes[inner], one));
    sf_sym is_apart = sf_sym_or(env, sf_sym_le(env, shape.sizes[inner], strides[outer]),
                                sf_sym_eq(env, shape.sizes[outer], one));
    either = sf_sym_or(env, either, sf_sym_and(env, is_contiguous, is_apart));
  }
  return shape.rank == 2 ? either : sf_sym_and(env, either, sf_sym_le(env, zero, strides[0]));
}

/* Sets what to add to the rows, depth or columns, where that may be something. False if nowhere. */
static bool find_extensions(const sf_library_choice *choice, sf_graph *graph,
                            const sf_value *operands, const bool *column_major, sf_sym *out_extra) {
  sf_env *env = graph->env;
  sf_sym zero = sf_literal(graph, 0);
  sf_dtype dtype = sf_value_dtype(graph, operands[SF_LEFT]);
  int rank = sf_value_rank(graph, operands[SF_LEFT]), bytes = sf_dtype_bytes(dtype);
  if (!choice->padding ||
      !(choice->padding->pad_all_matmuls || (choice->is_on_gpu && sf_is_half(dtype))))
    return false;
  const sf_sym *left = sf_value_sizes(graph, operands[SF_LEFT]) + rank - 2;
  const sf_sym sizes[] = {left[0], left[1], sf_value_sizes(graph, operands[SF_RIGHT])[rank - 1]};
  const bool is_innermost[] = {column_major[SF_LEFT],
                               !column_major[SF_LEFT] || column_major[SF_RIGHT], true};
  bool extends = false;
  for (int which = ROWS; which <= COLUMNS; which++) {
    sf_sym size = sizes[which], pitch[] = {size, sf_literal(graph, 1)};
    if (!is_innermost[which] ||
        sf_padded_strides(env, choice->padding, 2, (sf_sym[]){sf_literal(graph, 2), size}, pitch,
                          bytes, pitch, sf_first_error(graph)) != SF_OK ||
        sf_proved_equal(graph, pitch[0], size))
      continue;
    sf_sym reuse = sf_sym_min(env, sizes[(which + 1) % 3], sizes[(which + 2) % 3]);
    sf_sym pays = sf_sym_and(
        env, sf_sym_ne(env, sf_sym_mod(env, size, sf_literal(graph, ROW_BYTES / bytes)), zero),
        sf_sym_le(env, sf_literal(graph, LEAST_REUSE), reuse));
    if (sf_proved(graph, sf_sym_not(env, pays))) continue;
    out_extra[which] = sf_sym_select(env, pays, sf_sym_sub(env, pitch[0], size), zero);
    extends = true;
  }
  return extends;
}

/* A transposed value is padded before it is transposed, so that both of its uses share one copy. */
static sf_value extended(sf_graph *graph, sf_value x, sf_sym rows, sf_sym columns,
                         bool column_major, bool is_dense) {
  if (column_major)
    return sf_transposed(graph,
                         extended(graph, sf_transposed(graph, x), columns, rows, false, is_dense));
  int rank = sf_value_rank(graph, x);
  sf_sym before[SF_MAX_RANK], after[SF_MAX_RANK];
  for (int axis = 0; axis < rank; axis++) {
    before[axis] = sf_literal(graph, 0);
    after[axis] = axis == rank - 1 ? columns : axis == rank - 2 ? rows : before[axis];
  }
  x = sf_pad(graph, x, before, after, sf_number_like(graph, x, 0));
  if (!is_dense || !x.id) return x;
  sf_sym strides[SF_MAX_RANK];
  sf_row_major(graph, rank, sf_value_sizes(graph, x), strides);
  return sf_layout(graph, x, strides);
}

sf_value sf_stored_matrices(sf_graph *graph, sf_value x) {
  sf_sym strides[SF_MAX_RANK], zero = sf_literal(graph, 0);
  if (!x.id || find_strides(graph, x, FARTHEST_LOOK, strides)) return x;
  const sf_node node = *sf_node_of(graph, x);
  if (node.op == SF_OP_EXPAND)
    return sf_expand(graph, sf_stored_matrices(graph, node.operands[0]), node.rank, node.sizes);
  return extended(graph, x, zero, zero, is_column_major(graph, x), true);
}

sf_value sf_stored_in_order(sf_graph *graph, sf_value x, bool column_major) {
  sf_sym strides[SF_MAX_RANK], zero = sf_literal(graph, 0);
  if (find_strides(graph, x, FARTHEST_LOOK, strides)) return x;
  return extended(graph, x, zero, zero, column_major, true);
}

/* Replaces the operand, or else returns its copy for the runs that need one. */
static sf_value prepare(sf_graph *graph, sf_value *x, sf_sym rows, sf_sym columns,
                        bool column_major, bool is_for_blas) {
  sf_env *env = graph->env;
  sf_shape shape = sf_shape_of(graph, *x);
  sf_sym strides[SF_MAX_RANK] = {0}, zero = sf_literal(graph, 0);
  sf_sym stays = sf_sym_eq(env, sf_sym_add(env, rows, columns), zero);
  bool is_there =
      is_for_blas ? find_strides(graph, *x, FARTHEST_LOOK, strides) : is_in_memory(graph, *x);
  if (is_for_blas)
    stays = is_there ? sf_sym_and(env, stays, is_readable(graph, shape, strides)) : zero;
  sf_truth truth = sf_sym_decide(env, stays);
  if (truth == SF_TRUE) return sf_no_value();
  if (truth == SF_FALSE || !is_there) {
    *x = extended(graph, *x, rows, columns, column_major, is_for_blas);
    return sf_no_value();
  }
  columns = sf_sym_select(env, stays, sf_sym_sub(env, zero, shape.sizes[shape.rank - 1]), columns);
  return extended(graph, *x, rows, columns, column_major, is_for_blas);
}

/* What to add to the bias's axis that is `back` from its end. Nothing, if that is broadcast. */
static sf_sym for_bias(sf_graph *graph, sf_value bias, int back, sf_sym extra) {
  int axis = sf_value_rank(graph, bias) - back;
  return axis < 0 || sf_proved_equal(graph, sf_value_sizes(graph, bias)[axis], sf_literal(graph, 1))
             ? sf_literal(graph, 0)
             : extra;
}

sf_value sf_call_matmul(const sf_library_choice *choice, sf_graph *graph, sf_product_parts parts,
                        bool is_returned) {
  sf_value *operands = parts.operands, copies[3] = {{0}}, product = {0};
  const bool column_major[] = {is_column_major(graph, operands[SF_LEFT]),
                               is_column_major(graph, operands[SF_RIGHT])};
  const sf_shape result = parts.shapes[0];
  sf_sym zero = sf_literal(graph, 0), extra[] = {zero, zero, zero};
  bool extends = !parts.product.matmul.host_kernel &&
                 find_extensions(choice, graph, operands, column_major, extra);
  /* To cut back a linear layer's result that is returned would copy it. */
  if (extends && is_returned && result.rank == 2 && !operands[SF_BIAS].id &&
      !column_major[SF_LEFT] && column_major[SF_RIGHT] && sf_sym_same(extra[DEPTH], zero)) {
    parts.product.matmul.has_odd_rows = true;
    extra[COLUMNS] = zero;
    extends = false;
  }
  /* A generated matmul needs no copy of a weight whose rows are whole. */
  if (extends && choice->generates_odd_rows && !choice->padding->pad_all_matmuls &&
      column_major[SF_RIGHT] && sf_is_half(sf_value_dtype(graph, operands[SF_LEFT])) &&
      sf_sym_same(extra[DEPTH], zero) && sf_sym_same(extra[ROWS], zero)) {
    extra[COLUMNS] = zero;
    extends = false;
  }
  for (int slot = SF_LEFT; slot <= SF_RIGHT; slot++)
    copies[slot] = prepare(graph, &operands[slot], extra[slot], extra[slot + 1], column_major[slot],
                           choice->library == SF_LIBRARY_SYSTEM);
  sf_value bias = operands[SF_BIAS];
  if (bias.id)
    copies[SF_BIAS] = prepare(graph, &operands[SF_BIAS], for_bias(graph, bias, 2, extra[ROWS]),
                              for_bias(graph, bias, 1, extra[COLUMNS]), false, false);
  sf_sym *last = parts.shapes[0].sizes + result.rank - 2;
  last[0] = sf_sym_add(graph->env, last[0], extra[ROWS]);
  last[1] = sf_sym_add(graph->env, last[1], extra[COLUMNS]);
  if (extends) parts.strides[0] = NULL, parts.product.has_open_strides = false;
  sf_add_parts(graph, &parts, choice->library, copies, &product);
  for (int axis = result.rank - 2; extends && axis < result.rank; axis++)
    product = sf_narrow(graph, product, axis, zero, result.sizes[axis], (sf_sym){0});
  return product;
}
