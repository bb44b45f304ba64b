/* statements.c: the lines of .sf text. */
#include "graph/text/plain_locale.h"
#include "graph/text/products.h"

static const char *text_of(sf_reader *in, sf_name name) {
  return sf_format(in->arena, "%.*s", name.length, name.chars);
}

static bool at_quote(sf_reader *in) { return sf_next_token(in) < in->end && *in->at == '"'; }

static sf_status read_new_name(sf_reader *in, sf_name *out_name) {
  *out_name = sf_accept_name(in);
  if (out_name->length && !sf_is_reserved(*out_name)) return SF_OK;
  in->at = out_name->chars;
  return sf_unexpected(in, "a name");
}

static void define(sf_reader *in, sf_map *map, sf_name name, int64_t value) {
  sf_map_put(map, in->arena, name.chars, (size_t)name.length, value);
}

static sf_sym symbol_named(sf_reader *in, sf_name name) {
  const char *text = text_of(in, name);
  sf_sym symbol = sf_sym_find(in->graph->env, text);
  return symbol.id ? symbol : sf_sym_symbol(in->graph->env, text, 0, SF_NO_MAX, NULL);
}

static sf_status read_bound(sf_reader *in, int64_t open, int64_t *out_bound) {
  *out_bound = open;
  return sf_accept(in, "none") ? SF_OK : sf_read_integer(in, out_bound);
}

static sf_status read_symbol(sf_reader *in) {
  sf_name name = sf_accept_name(in);
  if (!name.length) return sf_unexpected(in, "a name");
  int64_t min = 0, max = SF_NO_MAX, hint = 0;
  bool has_hint = false;
  for (sf_name key = sf_accept_keyword(in); key.length; key = sf_accept_keyword(in)) {
    if (sf_name_is(key, "min")) {
      SF_TRY(read_bound(in, SF_NO_MIN, &min));
    } else if (sf_name_is(key, "max")) {
      SF_TRY(read_bound(in, SF_NO_MAX, &max));
    } else if (sf_name_is(key, "hint")) {
      SF_TRY(sf_read_integer(in, &hint));
      has_hint = true;
    } else {
      in->at = key.chars;
      return sf_unexpected(in, "min, max or hint");
    }
  }
  sf_sym_symbol(in->graph->env, text_of(in, name), min, max, has_hint ? &hint : NULL);
  return sf_check_built(in, name.chars);
}

static sf_status read_condition(sf_reader *in, bool is_guard) {
  const char *start = sf_next_token(in);
  sf_condition condition = {.is_guard = is_guard};
  SF_TRY(sf_read_size(in, &condition.condition));
  if (at_quote(in)) SF_TRY(sf_read_string(in, &condition.reason));
  sf_env *env = in->graph->env;
  sf_status status = is_guard ? sf_env_restore(env, condition, in->err)
                              : sf_env_check(env, condition.condition, condition.reason, in->err);
  if (status != SF_OK) in->at = start;
  return status;
}

static sf_status read_check(sf_reader *in) { return read_condition(in, false); }
static sf_status read_guard(sf_reader *in) { return read_condition(in, true); }

/* "[a, b]", with one stride for each axis. The result is not NULL. */
static sf_status read_strides(sf_reader *in, bool declares, int rank, const sf_sym **out_strides) {
  const char *start = sf_next_token(in);
  sf_size_list strides;
  SF_TRY(sf_read_sizes(in, declares, &strides));
  *out_strides = SF_COPY(in->arena, strides.items, strides.count);
  return sf_check_per_axis(in, start, strides.count, rank);
}

/* The sizes and optional strides after a dtype. */
static sf_status read_shape(sf_reader *in, sf_result_type *type) {
  sf_size_list sizes;
  SF_TRY(sf_read_sizes(in, true, &sizes));
  type->rank = sizes.count;
  type->sizes = sizes.items;
  return sf_accept(in, "strides") ? read_strides(in, true, type->rank, &type->strides) : SF_OK;
}

static sf_status read_size_input(sf_reader *in, sf_name name, const char *label) {
  sf_sym size;
  if (sf_accept(in, "(")) {
    SF_TRY(sf_read_size(in, &size));
    SF_TRY(sf_expect(in, ")"));
  } else {
    size = symbol_named(in, name);
  }
  sf_size_input(in->graph, label, size);
  return sf_check_built(in, name.chars);
}

static sf_status read_input(sf_reader *in) {
  sf_name name;
  SF_TRY(read_new_name(in, &name));
  if (sf_map_get(&in->inputs, name.chars, (size_t)name.length))
    return sf_fail_at(in, name.chars, SF_ERR_INVALID, "an earlier input has this name");
  define(in, &in->inputs, name, in->graph->parameters.count);
  const char *label = text_of(in, name);
  if (at_quote(in)) SF_TRY(sf_read_string(in, &label));
  SF_TRY(sf_expect(in, ":"));
  if (sf_accept(in, "size")) return read_size_input(in, name, label);
  sf_result_type type = {0};
  SF_TRY(sf_read_dtype(in, &type.dtype));
  bool is_tensor = sf_next_token(in) < in->end && *in->at == '[';
  if (is_tensor) SF_TRY(read_shape(in, &type));
  sf_value value = is_tensor
                       ? sf_input(in->graph, label, type.dtype, type.rank, type.sizes, type.strides)
                       : sf_scalar_input(in->graph, label, type.dtype);
  define(in, &in->values, name, value.id);
  return sf_check_built(in, name.chars);
}

static sf_status read_item(sf_reader *in) {
  sf_name name = sf_accept_keyword(in);
  if (!name.length) return sf_unexpected(in, "a symbol and '='");
  sf_value value;
  SF_TRY(sf_read_value(in, &value));
  sf_item_into(in->graph, value, symbol_named(in, name));
  return sf_check_built(in, name.chars);
}

static sf_status read_input_name(sf_reader *in, int *out_position) {
  sf_name name = sf_accept_name(in);
  const int64_t *position = sf_map_get(&in->inputs, name.chars, (size_t)name.length);
  if (position && in->graph->parameters.items[*position].value.id) {
    *out_position = (int)*position;
    return SF_OK;
  }
  in->at = name.chars;
  return sf_unexpected(in, "the name of a tensor input");
}

static sf_status read_update(sf_reader *in) {
  const char *start = sf_next_token(in);
  int position = 0;
  sf_text_operand term;
  SF_TRY(read_input_name(in, &position));
  SF_TRY(sf_expect(in, "="));
  SF_TRY(sf_read_operand(in, &term));
  sf_value input = in->graph->parameters.items[position].value, value;
  SF_TRY(sf_operand_value(in, term, sf_value_dtype(in->graph, input), &value));
  sf_update(in->graph, input, value);
  return sf_check_built(in, start);
}

/* "base, [sizes], [strides], offset", where the base is an input or an output's position. */
static sf_status read_view(sf_reader *in) {
  bool of_input = !sf_at_number(in);
  int position = 0;
  int64_t number = 0;
  SF_TRY(of_input ? read_input_name(in, &position) : sf_read_integer(in, &number));
  if (!of_input) position = (int)sf_min(sf_max(number, -1), SF_MAX_OUTPUTS);
  sf_size_list sizes;
  const sf_sym *strides;
  sf_sym offset = sf_literal(in->graph, 0);
  SF_TRY(sf_expect(in, ","));
  SF_TRY(sf_read_sizes(in, false, &sizes));
  SF_TRY(sf_expect(in, ","));
  SF_TRY(read_strides(in, false, sizes.count, &strides));
  if (sf_accept(in, ",")) SF_TRY(sf_read_size(in, &offset));
  sf_output_view(in->graph, of_input, position, sizes.count, sizes.items, strides, offset);
  return SF_OK;
}

/* What follows the colon. */
static sf_status read_special_output(sf_reader *in) {
  bool is_view = sf_accept(in, "view");
  if (!is_view && !sf_accept(in, "size")) return sf_unexpected(in, "size(...) or view(...)");
  SF_TRY(sf_expect(in, "("));
  sf_sym size = {0};
  SF_TRY(is_view ? read_view(in) : sf_read_size(in, &size));
  if (!is_view) sf_output_size(in->graph, size);
  return sf_expect(in, ")");
}

static sf_status read_tensor_output(sf_reader *in) {
  sf_value value;
  const sf_sym *strides = NULL;
  SF_TRY(sf_read_value(in, &value));
  if (sf_accept(in, "strides"))
    SF_TRY(read_strides(in, false, sf_value_rank(in->graph, value), &strides));
  sf_output(in->graph, value, strides);
  return SF_OK;
}

static bool at_line_end(sf_reader *in) { return sf_next_token(in) == in->end || *in->at == '\n'; }

static sf_status read_output(sf_reader *in) {
  const char *start = sf_next_token(in), *label = NULL;
  bool is_quoted = at_quote(in);
  if (is_quoted) SF_TRY(sf_read_string(in, &label));
  sf_name name = is_quoted ? (sf_name){start, 0} : sf_accept_name(in);
  if (name.length && !sf_name_is(name, "_")) label = text_of(in, name);
  if (sf_accept(in, ":")) {
    SF_TRY(read_special_output(in));
  } else {
    if (is_quoted) {
      SF_TRY(sf_expect(in, "="));
    } else if (!sf_accept(in, "=")) { /* an expression, which names the output if it is one name */
      if (!at_line_end(in) && !sf_accept(in, "strides")) label = NULL;
      in->at = start;
    }
    SF_TRY(read_tensor_output(in));
  }
  SF_TRY(sf_check_built(in, start));
  sf_name_output(in->graph, in->graph->outcomes.count - 1, label);
  return sf_check_built(in, start);
}

typedef struct {
  sf_call_spec spec;
  sf_value_list operands;
  sf_size_list sizes;
  SF_LIST(sf_name) names;
  SF_LIST(sf_result_type) results;
} host_call;

static sf_status read_call_argument(sf_reader *in, void *context) {
  host_call *call = context;
  sf_name key = sf_accept_keyword(in);
  if (!key.length) return sf_read_listed_value(in, &call->operands);
  if (sf_name_is(key, "sizes")) return sf_read_sizes(in, false, &call->sizes);
  if (sf_name_is(key, "token")) return sf_read_integer(in, &call->spec.token);
  bool is_barrier = sf_name_is(key, "barrier");
  if (!is_barrier && !sf_name_is(key, "effects")) {
    in->at = key.chars;
    return sf_unexpected(in, "sizes, token, effects or barrier");
  }
  int64_t is_set = 0;
  SF_TRY(sf_read_integer(in, &is_set));
  *(is_barrier ? &call->spec.is_barrier : &call->spec.has_effects) = is_set;
  return SF_OK;
}

static sf_status read_call_result(sf_reader *in, host_call *call) {
  sf_name name;
  sf_result_type type = {0};
  SF_TRY(read_new_name(in, &name));
  SF_TRY(sf_expect(in, ":"));
  SF_TRY(sf_read_dtype(in, &type.dtype));
  SF_TRY(read_shape(in, &type));
  SF_PUSH(in->arena, call->names, name);
  SF_PUSH(in->arena, call->results, type);
  return SF_OK;
}

/* Release 0.1 printed a matmul as this call. */
static bool is_matmul(const sf_call_spec *call) {
  return call->token == -1 && !strcmp(call->name, "matmul") && call->operand_count == 2 &&
         call->result_count == 1;
}

static sf_status read_call(sf_reader *in) {
  const char *start = sf_next_token(in);
  host_call call = {.spec.token = 0};
  SF_TRY(sf_read_string(in, &call.spec.name));
  SF_TRY(sf_expect(in, "("));
  SF_TRY(sf_read_items(in, ")", read_call_argument, &call));
  for (bool more = sf_accept(in, "->"); more; more = sf_accept(in, ","))
    SF_TRY(read_call_result(in, &call));
  call.spec.operand_count = call.operands.count;
  call.spec.operands = call.operands.items;
  call.spec.size_count = call.sizes.count;
  call.spec.sizes = call.sizes.items;
  call.spec.result_count = call.results.count;
  call.spec.results = call.results.items;
  sf_value *values = SF_NEW(in->arena, sf_value, call.results.count);
  if (is_matmul(&call.spec))
    values[0] = sf_matmul(in->graph, call.operands.items[0], call.operands.items[1]);
  else
    sf_call(in->graph, &call.spec, values);
  for (int i = 0; i < call.names.count; i++)
    define(in, &in->values, call.names.items[i], values[i].id);
  return sf_check_built(in, start);
}

/* "result=name", and perhaps its strides. */
static sf_status read_product_result(sf_reader *in, sf_product_parts *parts, sf_name *names) {
  const char *const *results = sf_product_describe(parts->product.op)->results;
  sf_name key = sf_accept_keyword(in);
  int slot = 0;
  while (results[slot] && !sf_name_is(key, results[slot])) slot++;
  if (!results[slot]) {
    in->at = key.chars;
    return sf_unexpected(
        in, sf_format(in->arena, "one of the product's results, as in '%s=y'", *results));
  }
  parts->product.results |= 1U << slot;
  SF_TRY(read_new_name(in, &names[slot]));
  if (!sf_accept(in, "strides")) return SF_OK;
  int rank = sf_result_rank(in->graph, parts, slot);
  return read_strides(in, true, rank, &parts->strides[slot]);
}

static sf_status read_product(sf_reader *in) {
  sf_name name = sf_accept_name(in), names[SF_MAX_PRODUCT_RESULTS];
  sf_op op = sf_product_named(name);
  if (op == SF_OP_COUNT) {
    in->at = name.chars;
    return sf_unexpected(in, "matmul, attention, convolution or a backward form");
  }
  sf_product_parts parts;
  sf_value values[SF_MAX_PRODUCT_RESULTS];
  SF_TRY(sf_expect(in, "("));
  SF_TRY(sf_read_product(in, op, &parts));
  SF_TRY(sf_expect(in, "->"));
  do SF_TRY(read_product_result(in, &parts, names));
  while (sf_accept(in, ","));
  sf_add_product(in->graph, &parts.product, parts.name, parts.operands, parts.strides, values);
  SF_EACH_BIT (slot, parts.product.results) define(in, &in->values, names[slot], values[slot].id);
  return sf_check_built(in, name.chars);
}

static sf_status read_statement(sf_reader *in) {
  static const struct {
    const char *word;
    sf_status (*read)(sf_reader *in);
  } statements[] = {{"symbol", read_symbol},   {"check", read_check},   {"guard", read_guard},
                    {"input", read_input},     {"item", read_item},     {"call", read_call},
                    {"product", read_product}, {"update", read_update}, {"output", read_output}};
  sf_name name = sf_accept_keyword(in);
  if (name.length && !sf_is_reserved(name)) {
    sf_value value;
    SF_TRY(sf_read_value(in, &value));
    define(in, &in->values, name, value.id);
    return SF_OK;
  }
  in->at = name.chars;
  for (int i = 0; i < SF_COUNT(statements); i++)
    if (sf_accept(in, statements[i].word)) return statements[i].read(in);
  return sf_unexpected(
      in, "'name =', symbol, check, guard, input, item, call, product, update or output");
}

static sf_status read_version(sf_reader *in) {
  sf_accept(in, "\xef\xbb\xbf");
  while (sf_accept(in, "\n")) continue;
  if (!sf_accept(in, "shapefuse")) return sf_unexpected(in, "the header line 'shapefuse 1'");
  const char *start = sf_next_token(in);
  int64_t version = 0;
  SF_TRY(sf_read_integer(in, &version));
  if (version == SF_TEXT_VERSION) return SF_OK;
  return sf_fail_at(in, start, SF_ERR_INVALID,
                    "this is version %" PRId64 " of the format, and this library reads version %d. "
                    "Use a Shapefuse that matches the file.",
                    version, SF_TEXT_VERSION);
}

static sf_status read_lines(sf_reader *in) {
  SF_TRY(read_version(in));
  while (sf_next_token(in) < in->end) {
    if (!sf_accept(in, "\n")) return sf_unexpected(in, "the end of the line");
    if (!at_line_end(in)) SF_TRY(read_statement(in));
  }
  return SF_OK;
}

sf_status sf_read_program(sf_reader *in) {
  sf_status status;
  sf_plain_locale locale = sf_use_plain_locale();
  SF_RESCUED(status, read_lines(in), sf_out_of_memory(in->err));
  sf_restore_locale(locale);
  return status;
}
