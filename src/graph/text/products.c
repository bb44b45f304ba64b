#include "graph/text/products.h"

sf_op sf_product_named(sf_name name) {
  sf_op op = 0;
  while (op < SF_OP_COUNT &&
         !(sf_product_describe(op) && sf_name_is(name, sf_op_describe(op)->name)))
    op++;
  return op;
}

typedef struct {
  sf_product_parts *parts;
  const sf_product_info *info;
  int next; /* the slot of an operand without a name */
} product_call;

typedef SF_LIST(int64_t) integer_list;

static sf_status read_listed_integer(sf_reader *in, void *list) {
  int64_t value = 0;
  SF_TRY(sf_read_integer(in, &value));
  SF_PUSH(in->arena, *(integer_list *)list, value);
  return SF_OK;
}

/* A list, or one number for all axes. */
static sf_status read_axes(sf_reader *in, const sf_product_parts *parts, int64_t *out_values) {
  const char *start = sf_next_token(in);
  integer_list list = {0};
  bool is_list = sf_accept(in, "[");
  SF_TRY(is_list ? sf_read_items(in, "]", read_listed_integer, &list)
                 : read_listed_integer(in, &list));
  int axes = (int)sf_max(sf_value_rank(in->graph, parts->operands[0]) - 2, 0);
  if (is_list) SF_TRY(sf_check_per_axis(in, start, list.count, axes));
  for (int i = 0; i < axes && i < SF_MAX_SPATIAL_AXES; i++)
    out_values[i] = list.items[is_list ? i : 0];
  return SF_OK;
}

static sf_status read_dtype(sf_reader *in, int64_t *out_value) {
  sf_dtype dtype = 0;
  SF_TRY(sf_read_dtype(in, &dtype));
  *out_value = dtype;
  return SF_OK;
}

static sf_status read_attribute(sf_reader *in, sf_product_parts *parts,
                                const sf_attribute_info *attribute) {
  void *place = (char *)&parts->product + attribute->offset;
  if (attribute->type == SF_ATTRIBUTE_AXES) return read_axes(in, parts, place);
  if (attribute->type == SF_ATTRIBUTE_INTEGER) return sf_read_integer(in, place);
  if (attribute->type == SF_ATTRIBUTE_DTYPE) return read_dtype(in, place);
  sf_number number;
  SF_TRY(sf_read_number(in, &number));
  double value = number.is_real ? number.value.real : (double)number.value.integer;
  if (attribute->type == SF_ATTRIBUTE_BOOL) *(bool *)place = value != 0;
  if (attribute->type == SF_ATTRIBUTE_REAL) *(double *)place = value;
  if (attribute->type == SF_ATTRIBUTE_FACTOR) *(sf_factor *)place = (sf_factor){true, value};
  return SF_OK;
}

static const char *signature(sf_reader *in, const product_call *call) {
  sf_text text = {.arena = in->arena};
  sf_text_add(&text, "%s(", sf_op_describe(call->parts->product.op)->name);
  for (int slot = 0; call->info->operands[slot]; slot++)
    sf_text_add(&text, "%s, ", call->info->operands[slot]);
  for (const sf_attribute_info *each = call->info->attributes; each->name; each++)
    sf_text_add(&text, "%s=, ", each->name);
  sf_text_add(&text, "name=)");
  return sf_text_string(&text);
}

static sf_status read_argument(sf_reader *in, void *context) {
  product_call *call = context;
  const char *const *operands = call->info->operands;
  sf_name name = sf_accept_keyword(in);
  if (sf_name_is(name, "name")) return sf_read_string(in, &call->parts->name);
  for (const sf_attribute_info *each = call->info->attributes; each->name; each++)
    if (sf_name_is(name, each->name)) return read_attribute(in, call->parts, each);
  int slot = name.length ? 0 : call->next;
  while (name.length && operands[slot] && !sf_name_is(name, operands[slot])) slot++;
  if (!operands[slot] || call->parts->operands[slot].id)
    return sf_fail_at(in, name.chars, SF_ERR_INVALID, "this argument is %s %s",
                      operands[slot] ? "given twice in" : "not one of", signature(in, call));
  call->next = slot + 1;
  return sf_read_value(in, &call->parts->operands[slot]);
}

sf_status sf_read_product(sf_reader *in, sf_op op, sf_product_parts *out_parts) {
  const char *start = in->at;
  *out_parts = (sf_product_parts){.product = {.size = sizeof(sf_product), .op = op}};
  product_call call = {.parts = out_parts, .info = sf_product_describe(op)};
  SF_TRY(sf_read_items(in, ")", read_argument, &call));
  SF_EACH_BIT (slot, call.info->required)
    if (!out_parts->operands[slot].id)
      return sf_fail_at(in, start, SF_ERR_INVALID, "'%s' is missing from %s",
                        call.info->operands[slot], signature(in, &call));
  return SF_OK;
}

static void put_axes(sf_text *text, const sf_attribute_info *attribute, const int64_t *values,
                     int count) {
  bool differs = false;
  for (int i = 0; i < count; i++) differs |= values[i] != attribute->least;
  if (!differs) return;
  sf_text_add(text, ", %s=[", attribute->name);
  for (int i = 0; i < count; i++) sf_text_add(text, "%s%" PRId64, i ? ", " : "", values[i]);
  sf_text_add(text, "]");
}

static void put_real(sf_text *text, const char *name, double value) {
  sf_text_add(text, ", %s=", name);
  sf_put_real(text, value, SF_FLOAT64);
}

void sf_put_attributes(sf_text *text, const sf_product *product, int spatial_axes) {
  for (const sf_attribute_info *each = sf_product_describe(product->op)->attributes; each->name;
       each++) {
    const void *place = (const char *)product + each->offset;
    switch (each->type) {
    case SF_ATTRIBUTE_BOOL:
      if (*(const bool *)place) sf_text_add(text, ", %s=true", each->name);
      break;
    case SF_ATTRIBUTE_INTEGER:
      if (*(const int64_t *)place != each->least)
        sf_text_add(text, ", %s=%" PRId64, each->name, *(const int64_t *)place);
      break;
    case SF_ATTRIBUTE_DTYPE:
      if (*(const int64_t *)place)
        sf_text_add(text, ", %s=%s", each->name, sf_dtype_short_name(*(const int64_t *)place));
      break;
    case SF_ATTRIBUTE_AXES: put_axes(text, each, place, spatial_axes); break;
    case SF_ATTRIBUTE_REAL:
      if (*(const double *)place != 0) put_real(text, each->name, *(const double *)place);
      break;
    case SF_ATTRIBUTE_FACTOR:
      if (((const sf_factor *)place)->is_given)
        put_real(text, each->name, ((const sf_factor *)place)->value);
    }
  }
}
