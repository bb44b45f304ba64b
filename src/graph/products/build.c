/* build.c: the builders of products, and the way from a node to its parts and back. */
#include "graph/products/products.h"

sf_shape sf_shape_of(const sf_graph *graph, sf_value x) {
  sf_shape shape = {.rank = sf_value_rank(graph, x)};
  for (int axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = sf_value_sizes(graph, x)[axis];
  return shape;
}

sf_product_parts sf_parts_of(const sf_node *node) {
  sf_product_parts parts = {.product = node->library_call->product, .name = node->call->name};
  const sf_value *operand = node->operands;
  const sf_result_type *type = node->call->results;
  SF_EACH_BIT (slot, parts.product.operands) parts.operands[slot] = *operand++;
  SF_EACH_BIT (slot, parts.product.results) {
    parts.dtypes[slot] = type->dtype;
    parts.shapes[slot].rank = type->rank;
    memcpy(parts.shapes[slot].sizes, type->sizes, sizeof(sf_sym) * (size_t)type->rank);
    parts.strides[slot] = type++->strides;
  }
  return parts;
}

void sf_add_parts(sf_graph *graph, const sf_product_parts *parts, sf_library library,
                  const sf_value *copies, sf_value *out_results) {
  sf_library_call whole = {.product = parts->product, .library = library};
  sf_value operands[2 * SF_MAX_PRODUCT_OPERANDS], made[SF_MAX_PRODUCT_RESULTS];
  sf_result_type types[SF_MAX_PRODUCT_RESULTS];
  sf_sym dense[SF_MAX_PRODUCT_RESULTS][SF_MAX_RANK];
  sf_op op = whole.product.op;
  sf_call_spec call = {.name = parts->name ? parts->name : sf_op_describe(op)->name,
                       .operands = operands,
                       .results = types,
                       .has_effects = op == SF_OP_ATTENTION && whole.product.attention.dropout > 0};
  SF_EACH_BIT (slot, whole.product.operands) operands[call.operand_count++] = parts->operands[slot];
  SF_EACH_BIT (slot, whole.product.operands) {
    if (!copies || !copies[slot].id) continue;
    whole.copies |= 1U << slot;
    operands[call.operand_count++] = copies[slot];
  }
  SF_EACH_BIT (slot, whole.product.results) {
    const sf_shape *shape = &parts->shapes[slot];
    const sf_sym *strides = parts->strides[slot];
    if (!strides && !whole.product.has_open_strides) {
      sf_row_major(graph, shape->rank, shape->sizes, dense[slot]);
      strides = dense[slot];
    }
    types[call.result_count++] =
        (sf_result_type){parts->dtypes[slot], shape->rank, shape->sizes, strides};
  }
  sf_add_call(graph, library == SF_LIBRARY_NONE && !parts->is_generated ? op : SF_OP_CALL, call,
              &whole, made);
  SF_EACH_BIT (slot, whole.product.results)
    out_results[slot] = made[sf_slot_position(whole.product.results, slot)];
}

/* Copies a struct that starts with its size, which an earlier release may have given it. */
static bool read_sized(sf_graph *graph, const void *given, size_t own_size, void *out) {
  size_t size = given ? *(const size_t *)given : own_size;
  if (size < sizeof size || size > own_size)
    return sf_reject(graph, SF_ERR_INVALID,
                     "a product's attributes have a `size` of %zu. Set it to their sizeof, %zu.",
                     size, own_size);
  if (given) memcpy(out, given, size);
  memcpy(out, &own_size, sizeof own_size);
  return true;
}

static bool take_integers(sf_graph *graph, const char *who, const sf_attribute_info *attribute,
                          int64_t *values) {
  for (int i = 0; i < (attribute->type == SF_ATTRIBUTE_AXES ? SF_MAX_SPATIAL_AXES : 1); i++) {
    if (values[i] < 0 || values[i] > INT32_MAX)
      return sf_reject(graph, SF_ERR_SHAPE, "%s: %s is %" PRId64 ". Give from %d to %d.", who,
                       attribute->name, values[i], (int)attribute->least, INT32_MAX);
    values[i] = sf_max(values[i], attribute->least);
  }
  return true;
}

static bool take_product(sf_graph *graph, const sf_product *given, const sf_value *operands,
                         sf_product_parts *parts) {
  sf_product *product = &parts->product;
  if (!read_sized(graph, given, sizeof *product, product)) return false;
  const sf_product_info *info = sf_product_describe(product->op);
  const char *who = sf_op_describe(product->op)->name;
  if (!info) return sf_reject(graph, SF_ERR_INVALID, "%s is not a product", who);
  product->operands = 0;
  for (int slot = 0; info->operands[slot]; slot++) {
    parts->operands[slot] = operands[slot];
    if (!operands[slot].id && !(info->required >> slot & 1)) continue;
    if (!sf_operand(graph, who, operands[slot])) return false;
    product->operands |= 1U << slot;
  }
  int result_count = 0;
  while (info->results[result_count]) result_count++;
  if (!product->results || product->results >> result_count)
    return sf_reject(graph, SF_ERR_INVALID, "%s: ask for one or more of its %d results", who,
                     result_count);
  for (const sf_attribute_info *each = info->attributes; each->name; each++)
    if ((each->type == SF_ATTRIBUTE_INTEGER || each->type == SF_ATTRIBUTE_AXES) &&
        !take_integers(graph, who, each, (int64_t *)((char *)product + each->offset)))
      return false;
  return true;
}

/* A symbol that nothing has bound takes its value from the library. */
static bool take_strides(sf_graph *graph, sf_product_parts *parts, int slot,
                         const sf_sym *strides) {
  int rank = parts->shapes[slot].rank;
  if (!sf_valid_sizes(graph, "a product's strides", rank, strides)) return false;
  for (int axis = 0; axis < rank; axis++)
    parts->product.has_open_strides |= sf_sym_is_symbol(graph->env, strides[axis]) &&
                                       !sf_map_get(&graph->bound, &strides[axis], sizeof *strides);
  parts->strides[slot] = strides;
  return true;
}

/* With one right operand for the whole batch, one tall product is faster than many. */
static sf_value tall_matmul(sf_graph *graph, sf_product_parts *parts, sf_value right) {
  const sf_shape whole = parts->shapes[0];
  sf_value *operands = parts->operands, product = {0};
  sf_sym rows = sf_element_count(graph, whole.rank - 1, whole.sizes);
  parts->shapes[0] = (sf_shape){2, {rows, whole.sizes[whole.rank - 1]}};
  operands[SF_RIGHT] = right;
  operands[SF_LEFT] =
      sf_reshape(graph, operands[SF_LEFT], 2, (sf_sym[]){rows, sf_value_sizes(graph, right)[0]});
  if (sf_value_rank(graph, operands[SF_BIAS]) > 1)
    operands[SF_BIAS] =
        sf_reshape(graph, sf_expand(graph, operands[SF_BIAS], whole.rank, whole.sizes), 2,
                   parts->shapes[0].sizes);
  sf_add_parts(graph, parts, SF_LIBRARY_NONE, NULL, &product);
  return sf_reshape(graph, product, whole.rank, whole.sizes);
}

static bool add_product(sf_graph *graph, const sf_product *product, const char *name,
                        const sf_value *operands, const sf_sym *const *strides,
                        sf_value *out_results) {
  sf_product_parts parts = {.name = name};
  if (!take_product(graph, product, operands, &parts) || !sf_shape_product(graph, &parts))
    return false;
  SF_EACH_BIT (slot, strides ? parts.product.results : 0)
    if (strides[slot] && !take_strides(graph, &parts, slot, strides[slot])) return false;
  if (product->op == SF_OP_MATMUL && !parts.strides[0] && parts.shapes[0].rank > 2 &&
      sf_value_rank(graph, operands[SF_RIGHT]) == 2)
    out_results[0] = tall_matmul(graph, &parts, operands[SF_RIGHT]);
  else
    sf_add_parts(graph, &parts, SF_LIBRARY_NONE, NULL, out_results);
  return true;
}

void sf_add_product(sf_graph *graph, const sf_product *product, const char *name,
                    const sf_value *operands, const sf_sym *const *strides, sf_value *out_results) {
  if (!product || !operands || !out_results) {
    (void)sf_refuse(graph, SF_ERR_INVALID, "a product needs attributes, operands and results");
    return;
  }
  memset(out_results, 0, sizeof *out_results * SF_MAX_PRODUCT_RESULTS);
  bool is_added;
  SF_RESCUED(is_added, add_product(graph, product, name, operands, strides, out_results),
             sf_exhausted(graph).id);
  (void)is_added;
}

static sf_value first_result(sf_graph *graph, sf_product product, const sf_value *operands,
                             sf_value *out_second) {
  sf_value results[SF_MAX_PRODUCT_RESULTS];
  product.size = sizeof product;
  product.results = out_second ? 3 : 1;
  sf_add_product(graph, &product, NULL, operands, NULL, results);
  if (out_second) *out_second = results[1];
  return results[0];
}

sf_value sf_matmul(sf_graph *graph, sf_value a, sf_value b) {
  return first_result(graph, (sf_product){.op = SF_OP_MATMUL},
                      (sf_value[SF_MAX_PRODUCT_OPERANDS]){a, b}, NULL);
}

sf_value sf_matmul_add(sf_graph *graph, sf_value a, sf_value b, sf_value bias) {
  if (!sf_operand(graph, "matmul", bias)) return sf_no_value();
  return first_result(graph, (sf_product){.op = SF_OP_MATMUL},
                      (sf_value[SF_MAX_PRODUCT_OPERANDS]){a, b, bias}, NULL);
}

sf_value sf_grouped_matmul(sf_graph *graph, sf_value a, sf_value b, sf_value offsets) {
  return first_result(graph, (sf_product){.op = SF_OP_GROUPED_MATMUL},
                      (sf_value[SF_MAX_PRODUCT_OPERANDS]){a, b, offsets}, NULL);
}

sf_value sf_scaled_matmul(sf_graph *graph, sf_value a, sf_value b, sf_value a_scale,
                          sf_value b_scale, sf_value bias,
                          const sf_scaled_matmul_attributes *attributes) {
  sf_product product = {.op = SF_OP_SCALED_MATMUL};
  if (!read_sized(graph, attributes, sizeof product.scaled_matmul, &product.scaled_matmul))
    return sf_no_value();
  return first_result(graph, product,
                      (sf_value[SF_MAX_PRODUCT_OPERANDS]){a, b, bias, a_scale, b_scale}, NULL);
}

sf_value sf_attention(sf_graph *graph, sf_value query, sf_value key, sf_value value, sf_value mask,
                      const sf_attention_attributes *attributes, sf_value *out_log_sum_exp) {
  sf_product product = {.op = SF_OP_ATTENTION};
  if (!read_sized(graph, attributes, sizeof product.attention, &product.attention))
    query = sf_no_value();
  return first_result(graph, product, (sf_value[SF_MAX_PRODUCT_OPERANDS]){query, key, value, mask},
                      out_log_sum_exp);
}

sf_value sf_convolution(sf_graph *graph, sf_value x, sf_value weight, sf_value bias,
                        const sf_convolution_attributes *attributes) {
  sf_product product = {.op = SF_OP_CONVOLUTION};
  if (!read_sized(graph, attributes, sizeof product.convolution, &product.convolution))
    return sf_no_value();
  return first_result(graph, product, (sf_value[SF_MAX_PRODUCT_OPERANDS]){x, weight, bias}, NULL);
}

sf_value sf_sort(sf_graph *graph, sf_value x, sf_value count, const sf_sort_attributes *attributes,
                 sf_value *out_places) {
  sf_product product = {.op = SF_OP_SORT};
  if (!read_sized(graph, attributes, sizeof product.sort, &product.sort)) x = sf_no_value();
  return first_result(graph, product, (sf_value[SF_MAX_PRODUCT_OPERANDS]){x, count}, out_places);
}

static sf_status visit_products(sf_arena *arena, const sf_graph *graph, sf_product_visitor *visit,
                                void *context) {
  const bool *live = sf_live_nodes(arena, graph);
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    if (live[i] && sf_is_product(node))
      visit(context, &node->library_call->product, node->call->name,
            sf_value_rank(graph, node->operands[0]));
  }
  return SF_OK;
}

static sf_status rescued_visit(sf_arena *arena, const sf_graph *graph, sf_product_visitor *visit,
                               void *context, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, visit_products(arena, graph, visit, context), sf_out_of_memory(err));
  return status;
}

sf_status sf_each_product(const sf_graph *graph, sf_product_visitor *visit, void *context,
                          sf_error *err) {
  SF_TRY(sf_graph_usable(graph, err));
  sf_arena arena = {0};
  sf_status status = rescued_visit(&arena, graph, visit, context, err);
  sf_arena_free(&arena);
  return status;
}
