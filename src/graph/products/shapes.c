/* shapes.c: what each product asks of its operands, and the types of its results. */
#include "graph/products/products.h"

/* The product being shaped. */
typedef struct {
  sf_graph *graph;
  sf_product_parts *parts;
  const char *who;
  sf_dtype dtype;
} rule;

static sf_shape shape_in(const rule *self, int slot) {
  return sf_shape_of(self->graph, self->parts->operands[slot]);
}

static bool is_given(const rule *self, int slot) { return self->parts->operands[slot].id; }

static const char *name_of(const rule *self, int slot) {
  return sf_product_describe(self->parts->product.op)->operands[slot];
}

static bool has_dtype(const rule *self, int slot, sf_dtype dtype) {
  return !is_given(self, slot) ||
         sf_same_dtype(self->graph, self->who, dtype,
                       sf_value_dtype(self->graph, self->parts->operands[slot]));
}

static bool are_equal(const rule *self, sf_sym a, sf_sym b, const char *reason) {
  return sf_require(self->graph, sf_sym_eq(self->graph->env, a, b), self->who, reason, a, b);
}

static bool has_rank(const rule *self, int slot, int rank) {
  return shape_in(self, slot).rank == rank ||
         sf_reject(self->graph, SF_ERR_SHAPE, "%s: the %s has rank %d, and must have rank %d",
                   self->who, name_of(self, slot), shape_in(self, slot).rank, rank);
}

static bool has_type(const rule *self, int slot, sf_dtype dtype, sf_shape shape) {
  if (!is_given(self, slot)) return true;
  bool fits = has_dtype(self, slot, dtype) && has_rank(self, slot, shape.rank);
  for (int axis = 0; fits && axis < shape.rank; axis++)
    fits = sf_require_equal(self->graph, self->who, axis, shape.sizes[axis],
                            shape_in(self, slot).sizes[axis]);
  return fits;
}

/* The operand keeps its own shape, which libraries are quicker with. */
static bool broadcasts_to(const rule *self, int slot, sf_shape shape) {
  return !is_given(self, slot) ||
         sf_broadcast(self->graph, self->who, self->parts->operands[slot], shape.rank, shape.sizes)
             .id;
}

static void set_result(const rule *self, int slot, sf_dtype dtype, sf_shape shape) {
  self->parts->dtypes[slot] = dtype;
  self->parts->shapes[slot] = shape;
}

static void set_gradient(const rule *self, int slot) {
  set_result(self, slot, sf_value_dtype(self->graph, self->parts->operands[slot]),
             shape_in(self, slot));
}

/* Gives the first `count` operands one rank, and the same sizes on all but their last `kept` axes.
 * Returns that rank, or 0. */
static int align_batches(const rule *self, int count, int kept) {
  sf_graph *graph = self->graph;
  sf_sym one = sf_literal(graph, 1), common[SF_MAX_RANK]; /* from the last axis back */
  int rank = 0;
  for (int back = 0; back < SF_MAX_RANK; back++) common[back] = one;
  for (int slot = 0; slot < count; slot++) {
    sf_shape own = shape_in(self, slot);
    rank = (int)sf_max(rank, own.rank);
    for (int back = kept; back < own.rank; back++)
      if (sf_proved_equal(graph, common[back], one)) common[back] = own.sizes[own.rank - 1 - back];
  }
  for (int slot = 0; slot < count; slot++) {
    sf_shape own = shape_in(self, slot);
    sf_sym sizes[SF_MAX_RANK];
    for (int back = 0; back < rank; back++)
      sizes[rank - 1 - back] =
          back < kept && back < own.rank ? own.sizes[own.rank - 1 - back] : common[back];
    sf_value *operand = &self->parts->operands[slot];
    *operand = sf_broadcast(graph, self->who, *operand, rank, sizes);
    if (!operand->id) return 0;
  }
  return rank;
}

static bool have_one_depth(const rule *self) {
  sf_shape left = shape_in(self, SF_LEFT), right = shape_in(self, SF_RIGHT);
  return are_equal(self, left.sizes[left.rank - 1], right.sizes[right.rank - 2],
                   "the left operand has %s columns and the right one %s rows");
}

static bool shape_matmul(const rule *self) {
  sf_shape left = shape_in(self, SF_LEFT), right = shape_in(self, SF_RIGHT);
  const sf_matmul_attributes *attributes = &self->parts->product.matmul;
  if (!has_dtype(self, SF_RIGHT, self->dtype) || !has_dtype(self, SF_BIAS, self->dtype))
    return false;
  if (left.rank < 2 || right.rank < 2)
    return sf_reject(self->graph, SF_ERR_SHAPE,
                     "matmul: the operands have ranks %d and %d. Reshape a vector to rank 2.",
                     left.rank, right.rank);
  if ((attributes->alpha.is_given || attributes->beta.is_given) &&
      !(is_given(self, SF_BIAS) && sf_is_float(self->dtype)))
    return sf_reject(self->graph, SF_ERR_INVALID,
                     "matmul: alpha and beta are for floats with a bias. Multiply the result.");
  if (!have_one_depth(self) || !align_batches(self, 2, 2)) return false;
  sf_shape result = shape_in(self, SF_LEFT);
  result.sizes[result.rank - 1] = right.sizes[right.rank - 1];
  set_result(self, 0, self->dtype, result);
  return broadcasts_to(self, SF_BIAS, result);
}

static bool is_scale(const rule *self, int slot, sf_shape most) {
  return has_dtype(self, slot, SF_FLOAT32) && broadcasts_to(self, slot, most);
}

static bool shape_scaled_matmul(const rule *self) {
  sf_graph *graph = self->graph;
  const sf_value *operands = self->parts->operands;
  bool is_float = sf_is_float8(self->dtype);
  int64_t asked = self->parts->product.scaled_matmul.dtype;
  sf_dtype dtype = asked ? (sf_dtype)asked : is_float ? SF_FLOAT32 : SF_INT32;
  sf_dtype second = sf_value_dtype(graph, operands[SF_RIGHT]);
  bool has_floats =
      is_float && sf_is_float8(second) && sf_wide_dtype(dtype) == SF_FLOAT32 &&
      is_given(self, SF_LEFT_SCALE) && is_given(self, SF_RIGHT_SCALE) &&
      (!is_given(self, SF_BIAS) || sf_is_float(sf_value_dtype(graph, operands[SF_BIAS])));
  bool has_integers = self->dtype == SF_INT8 && second == SF_INT8 && dtype == SF_INT32 &&
                      !(self->parts->product.operands >> SF_BIAS);
  if (!has_integers && (!has_floats || sf_is_float8(dtype)))
    return sf_reject(graph, SF_ERR_DTYPE,
                     "%s: %s times %s cannot give %s with these operands. Give 8-bit floats and "
                     "both scales, for a float of 16 or 32 bits; or int8 alone, for int32.",
                     self->who, sf_dtype_name(self->dtype), sf_dtype_name(second),
                     sf_dtype_name(dtype));
  if (!has_rank(self, SF_LEFT, 2) || !has_rank(self, SF_RIGHT, 2) || !have_one_depth(self))
    return false;
  sf_sym rows = shape_in(self, SF_LEFT).sizes[0], columns = shape_in(self, SF_RIGHT).sizes[1];
  sf_sym one = sf_literal(graph, 1);
  set_result(self, 0, dtype, (sf_shape){2, {rows, columns}});
  return is_scale(self, SF_LEFT_SCALE, (sf_shape){2, {rows, one}}) &&
         is_scale(self, SF_RIGHT_SCALE, (sf_shape){2, {one, columns}}) &&
         has_type(self, SF_BIAS, sf_value_dtype(graph, operands[SF_BIAS]),
                  (sf_shape){1, {columns}});
}

static bool shape_grouped_matmul(const rule *self) {
  sf_shape left = shape_in(self, SF_LEFT), right = shape_in(self, SF_RIGHT);
  if (!sf_is_float(self->dtype) || sf_is_float8(self->dtype))
    return sf_reject(self->graph, SF_ERR_DTYPE,
                     "%s is not defined on %s. Cast to a float of 16 bits or more.", self->who,
                     sf_dtype_name(self->dtype));
  if (left.rank < 2 || right.rank < 2 || left.rank + right.rank > 5)
    return sf_reject(
        self->graph, SF_ERR_SHAPE,
        "%s: the operands have ranks %d and %d. Give one rank 2, and the other 2 or 3.", self->who,
        left.rank, right.rank);
  if (!has_dtype(self, SF_RIGHT, self->dtype) || !has_dtype(self, SF_OFFSETS, SF_INT32) ||
      !has_rank(self, SF_OFFSETS, 1) || !have_one_depth(self))
    return false;
  sf_sym groups = shape_in(self, SF_OFFSETS).sizes[0];
  sf_sym rows = left.sizes[left.rank - 2], columns = right.sizes[right.rank - 1];
  bool is_along_depth = left.rank == right.rank;
  set_result(self, 0, self->dtype,
             is_along_depth ? (sf_shape){3, {groups, rows, columns}}
                            : (sf_shape){2, {rows, columns}});
  return is_along_depth || are_equal(self, (left.rank == 3 ? left : right).sizes[0], groups,
                                     "there are %s matrices and %s offsets");
}

static bool shares_heads(const rule *self, int slot, int axis) {
  sf_env *env = self->graph->env;
  sf_sym heads = shape_in(self, SF_QUERY).sizes[axis], own = shape_in(self, slot).sizes[axis];
  return sf_proved_equal(self->graph, heads, own) ||
         sf_require(self->graph,
                    sf_sym_eq(env, sf_sym_mod(env, heads, own), sf_literal(self->graph, 0)),
                    self->who, "the query's %s heads must be a multiple of the %s that they share",
                    heads, own);
}

static bool valid_attention(const rule *self) {
  sf_graph *graph = self->graph;
  double dropout = self->parts->product.attention.dropout;
  if (!sf_is_float(self->dtype))
    return sf_reject(graph, SF_ERR_DTYPE, "%s: the query is %s. Cast it to a float type.",
                     self->who, sf_dtype_name(self->dtype));
  if (!(dropout >= 0 && dropout <= (self->parts->product.op == SF_OP_ATTENTION)))
    return sf_reject(graph, SF_ERR_INVALID,
                     "%s: the dropout is %g. Give from 0 to 1, and 0 in the backward form.",
                     self->who, dropout);
  for (int slot = SF_QUERY; slot <= SF_VALUE; slot++) {
    if (!has_dtype(self, slot, self->dtype)) return false;
    if (shape_in(self, slot).rank < 2)
      return sf_reject(graph, SF_ERR_SHAPE, "%s: the %s has rank %d. Give it 2 or more.", self->who,
                       name_of(self, slot), shape_in(self, slot).rank);
  }
  sf_dtype mask = sf_value_dtype(graph, self->parts->operands[SF_MASK]);
  return mask == SF_BOOL || mask == SF_FLOAT32 || has_dtype(self, SF_MASK, self->dtype);
}

static bool shape_attention(const rule *self) {
  sf_graph *graph = self->graph;
  const sf_product *product = &self->parts->product;
  int rank = valid_attention(self) ? align_batches(self, 3, 3) : 0;
  if (!rank) return false;
  sf_shape query = shape_in(self, SF_QUERY), key = shape_in(self, SF_KEY);
  sf_shape value = shape_in(self, SF_VALUE), scores = query, output = query, rows = query;
  scores.sizes[rank - 1] = key.sizes[rank - 2];
  output.sizes[rank - 1] = value.sizes[rank - 1];
  sf_sym unit = sf_literal(graph, product->attention.log_sum_exp_multiple);
  rows.rank--;
  rows.sizes[rank - 2] =
      sf_sym_mul(graph->env, sf_sym_ceildiv(graph->env, query.sizes[rank - 2], unit), unit);
  if (!are_equal(self, query.sizes[rank - 1], key.sizes[rank - 1],
                 "the query has a width of %s and the key one of %s") ||
      !are_equal(self, key.sizes[rank - 2], value.sizes[rank - 2],
                 "there are %s keys and %s values") ||
      (rank > 2 &&
       !(shares_heads(self, SF_KEY, rank - 3) && shares_heads(self, SF_VALUE, rank - 3))) ||
      !broadcasts_to(self, SF_MASK, scores))
    return false;
  sf_dtype wide = sf_wide_dtype(self->dtype);
  if (product->op == SF_OP_ATTENTION) {
    set_result(self, 0, self->dtype, output);
    set_result(self, 1, wide, rows);
    return true;
  }
  for (int slot = SF_QUERY; slot <= SF_MASK; slot++) set_gradient(self, slot);
  if (is_given(self, SF_OUTPUT) != is_given(self, SF_LOG_SUM_EXP))
    return sf_reject(graph, SF_ERR_INVALID, "%s: give both output and log_sum_exp, or neither",
                     self->who);
  if (product->results >> SF_MASK & 1 &&
      !(is_given(self, SF_MASK) && sf_is_float(self->parts->dtypes[SF_MASK])))
    return sf_reject(graph, SF_ERR_DTYPE, "%s: only a float mask has a gradient", self->who);
  return has_type(self, SF_OUTPUT_GRADIENT, self->dtype, output) &&
         has_type(self, SF_OUTPUT, self->dtype, output) &&
         has_type(self, SF_LOG_SUM_EXP, wide, rows);
}

/* The null handle after an error. */
static sf_sym convolved_length(const rule *self, int axis, sf_sym length, sf_sym taps) {
  sf_graph *graph = self->graph;
  sf_env *env = graph->env;
  const sf_convolution_attributes *by = &self->parts->product.convolution;
  sf_sym one = sf_literal(graph, 1), stride = sf_literal(graph, by->stride[axis]);
  sf_sym padding = sf_literal(graph, 2 * by->padding[axis]);
  sf_sym reach = sf_sym_add(
      env, sf_sym_mul(env, sf_sym_sub(env, taps, one), sf_literal(graph, by->dilation[axis])), one);
  if (!sf_require(graph, sf_sym_le(env, one, taps), self->who,
                  "the kernel's size of %s must be 1 or more", taps, taps))
    return (sf_sym){0};
  if (by->is_transposed) {
    sf_sym whole = sf_sym_add(env, sf_sym_mul(env, sf_sym_sub(env, length, one), stride), reach);
    return sf_sym_add(env, sf_sym_sub(env, whole, padding),
                      sf_literal(graph, by->output_padding[axis]));
  }
  sf_sym padded = sf_sym_add(env, length, padding);
  if (!sf_require(graph, sf_sym_le(env, reach, padded), self->who,
                  "the kernel spans %s elements, and must fit in the padded input's %s", reach,
                  padded))
    return (sf_sym){0};
  return sf_sym_add(env, sf_sym_div(env, sf_sym_sub(env, padded, reach), stride), one);
}

static bool shape_convolution(const rule *self) {
  sf_graph *graph = self->graph;
  sf_env *env = graph->env;
  const sf_convolution_attributes *by = &self->parts->product.convolution;
  sf_shape x = shape_in(self, SF_IMAGE), weight = shape_in(self, SF_WEIGHT), result = x;
  if (x.rank < 3 || x.rank > 2 + SF_MAX_SPATIAL_AXES)
    return sf_reject(graph, SF_ERR_SHAPE,
                     "%s: the input has rank %d. Give it a batch, channels and 1 to 3 more axes.",
                     self->who, x.rank);
  if (!has_rank(self, SF_WEIGHT, x.rank) || !has_dtype(self, SF_WEIGHT, self->dtype)) return false;
  sf_sym groups = sf_literal(graph, by->groups), grouped = sf_sym_mul(env, weight.sizes[1], groups);
  result.sizes[1] = by->is_transposed ? grouped : weight.sizes[0];
  if (!are_equal(self, x.sizes[1], by->is_transposed ? weight.sizes[0] : grouped,
                 "the input has %s channels, and the weight is for %s") ||
      !sf_require(graph,
                  sf_sym_eq(env, sf_sym_mod(env, weight.sizes[0], groups), sf_literal(graph, 0)),
                  self->who, "the weight's first size, %s, must divide into %s groups",
                  weight.sizes[0], groups))
    return false;
  for (int axis = 2; axis < x.rank; axis++)
    result.sizes[axis] = convolved_length(self, axis - 2, x.sizes[axis], weight.sizes[axis]);
  if (!sf_valid_shape(graph, self->who, result.rank, result.sizes)) return false;
  sf_shape channels = {1, {result.sizes[1]}};
  if (self->parts->product.op == SF_OP_CONVOLUTION) {
    set_result(self, 0, self->dtype, result);
    return has_type(self, SF_BIAS, self->dtype, channels);
  }
  set_gradient(self, SF_IMAGE);
  set_gradient(self, SF_WEIGHT);
  set_result(self, SF_BIAS, self->dtype, channels);
  return has_type(self, SF_IMAGE_GRADIENT, self->dtype, result);
}

static bool shape_sort(const rule *self) {
  enum { COUNT = 1 };
  sf_graph *graph = self->graph;
  sf_shape shape = shape_in(self, 0);
  if (sf_is_float8(self->dtype))
    return sf_reject(graph, SF_ERR_DTYPE, "sort is not defined on %s. Cast to a wider float.",
                     sf_dtype_name(self->dtype));
  if (!shape.rank) return sf_reject(graph, SF_ERR_SHAPE, "sort needs an operand with an axis");
  if (is_given(self, COUNT)) {
    const sf_node *given = sf_node_of(graph, self->parts->operands[COUNT]);
    if (given->dtype != SF_INT64 || (given->op != SF_OP_SIZE && given->op != SF_OP_CONSTANT))
      return sf_reject(graph, SF_ERR_INVALID, "sort: the count must be a size, as in size(k)");
    sf_sym length = shape.sizes[shape.rank - 1];
    sf_sym count =
        given->op == SF_OP_SIZE ? given->size : sf_literal(graph, given->constant.integer);
    shape.sizes[shape.rank - 1] = count;
    if (!sf_valid_shape(graph, self->who, shape.rank, shape.sizes) ||
        !sf_require(graph, sf_sym_le(graph->env, count, length), self->who,
                    "cannot keep %s of %s elements", count, length))
      return false;
  }
  set_result(self, SF_SORTED_VALUES, self->dtype, shape);
  set_result(self, SF_SORTED_PLACES, SF_INT64, shape);
  return true;
}

int sf_result_rank(const sf_graph *graph, const sf_product_parts *parts, int slot) {
  sf_op op = parts->product.op;
  int rank = 0;
  for (int i = 0; i < (op == SF_OP_ATTENTION || op == SF_OP_ATTENTION_BACKWARD ? 3 : 2); i++)
    rank = (int)sf_max(rank, sf_value_rank(graph, parts->operands[i]));
  if (op == SF_OP_ATTENTION_BACKWARD && slot == SF_MASK)
    return sf_value_rank(graph, parts->operands[SF_MASK]);
  if (op == SF_OP_GROUPED_MATMUL) return rank == 2 ? 3 : 2;
  if (op == SF_OP_CONVOLUTION_BACKWARD && slot == SF_BIAS) return 1;
  return op == SF_OP_ATTENTION ? rank - slot : rank;
}

bool sf_shape_product(sf_graph *graph, sf_product_parts *parts) {
  sf_op op = parts->product.op;
  rule self = {graph, parts, sf_op_describe(op)->name, sf_value_dtype(graph, parts->operands[0])};
  switch (op) {
  case SF_OP_MATMUL: return shape_matmul(&self);
  case SF_OP_SCALED_MATMUL: return shape_scaled_matmul(&self);
  case SF_OP_GROUPED_MATMUL: return shape_grouped_matmul(&self);
  case SF_OP_ATTENTION:
  case SF_OP_ATTENTION_BACKWARD: return shape_attention(&self);
  case SF_OP_SORT: return shape_sort(&self);
  default: return shape_convolution(&self);
  }
}
