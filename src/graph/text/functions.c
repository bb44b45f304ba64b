/* functions.c: the functions of .sf text that are not pointwise. An argument's name fixes its type,
 * and may be left out while the arguments are in order. */
#include "graph/text/products.h"

/* clang-format off */
#define PARAMETERS(X)                                                                              \
  X(TENSOR, "x") X(UPDATES, "updates") X(FILL, "fill") X(PARTS, "parts") X(AT, "at")               \
  X(DTYPE, "dtype") X(COMBINE, "combine") X(AXIS, "axis") X(KEEP, "keep") X(WRAP, "wrap")          \
  X(AXES, "axes") X(ORDER, "order")                                                                \
  X(SIZES, "sizes") X(STRIDES, "strides") X(BEFORE, "before") X(AFTER, "after")                    \
  X(START, "start") X(STOP, "stop") X(STEP, "step") X(LENGTH, "length") X(OFFSET, "offset")        \
  X(VALUE, "value") X(CONDITION, "condition") X(REASON, "reason")
/* clang-format on */

#define PARAMETER_ENUM(id, name) id,
typedef enum { END, PARAMETERS(PARAMETER_ENUM) PARAMETER_COUNT } parameter;
#define PARAMETER_NAME(id, name) name,
static const char *const parameter_names[] = {"", PARAMETERS(PARAMETER_NAME)};

typedef struct {
  const char *name;
  sf_op op, combine; /* SF_OP_COUNT is nonzero */
  int required;
  parameter parameters[6];
} function;

static const function functions[] = {
    {"size", SF_OP_SIZE, 0, 1, {VALUE}},
    {"iota", SF_OP_IOTA, 0, 1, {LENGTH}},
    {"cast", SF_OP_CAST, 0, 2, {TENSOR, DTYPE}},
    {"bitcast", SF_OP_BITCAST, 0, 2, {TENSOR, DTYPE}},
    {"checked", SF_OP_CHECKED, 0, 3, {TENSOR, CONDITION, REASON}},
    {"sum", SF_OP_REDUCE, SF_OP_ADD, 1, {TENSOR, AXES, KEEP}},
    {"prod", SF_OP_REDUCE, SF_OP_MUL, 1, {TENSOR, AXES, KEEP}},
    {"max", SF_OP_REDUCE, SF_OP_MAXIMUM, 1, {TENSOR, AXES, KEEP}},
    {"min", SF_OP_REDUCE, SF_OP_MINIMUM, 1, {TENSOR, AXES, KEEP}},
    {"argmax", SF_OP_ARG_REDUCE, SF_OP_MAXIMUM, 1, {TENSOR, AXES, KEEP}},
    {"argmin", SF_OP_ARG_REDUCE, SF_OP_MINIMUM, 1, {TENSOR, AXES, KEEP}},
    {"cumsum", SF_OP_SCAN, SF_OP_ADD, 2, {TENSOR, AXIS}},
    {"cumprod", SF_OP_SCAN, SF_OP_MUL, 2, {TENSOR, AXIS}},
    {"cummax", SF_OP_SCAN, SF_OP_MAXIMUM, 2, {TENSOR, AXIS}},
    {"cummin", SF_OP_SCAN, SF_OP_MINIMUM, 2, {TENSOR, AXIS}},
    {"logcumsumexp", SF_OP_SCAN, SF_OP_LOGADDEXP, 2, {TENSOR, AXIS}},
    {"reshape", SF_OP_RESHAPE, 0, 2, {TENSOR, SIZES}},
    {"permute", SF_OP_PERMUTE, 0, 2, {TENSOR, ORDER}},
    {"expand", SF_OP_EXPAND, 0, 2, {TENSOR, SIZES}},
    {"slice", SF_OP_SLICE, 0, 2, {TENSOR, AXIS, START, STOP, STEP}},
    {"narrow", SF_OP_SLICE, 0, 4, {TENSOR, AXIS, START, LENGTH, STEP}},
    {"pad", SF_OP_PAD, 0, 3, {TENSOR, BEFORE, AFTER, FILL}},
    {"cat", SF_OP_CAT, 0, 1, {PARTS, AXIS}},
    {"layout", SF_OP_LAYOUT, 0, 2, {TENSOR, STRIDES}},
    {"strided", SF_OP_STRIDED, 0, 3, {TENSOR, SIZES, STRIDES, OFFSET}},
    {"gather", SF_OP_GATHER, 0, 3, {TENSOR, AT, SIZES, WRAP}},
    {"scatter", SF_OP_SCATTER, 0, 3, {TENSOR, AT, UPDATES, COMBINE, WRAP}},
    {"nonzero", SF_OP_COUNT, 0, 1, {TENSOR}},
};

const char *sf_reduction_name(sf_op op, sf_op combine) {
  const function *found = functions;
  while (found->op != op || found->combine != combine) found++;
  return found->name;
}

typedef SF_LIST(int) axis_list;
typedef SF_LIST(sf_subscript) subscript_list;

/* Only the member that suits the parameter is set. */
typedef struct {
  const char *where; /* NULL if it was not given */
  int number;
  const char *text;
  sf_sym size;
  sf_text_operand term;
  axis_list axes;
  sf_size_list sizes;
  sf_value_list values;
  subscript_list subscripts;
} argument;

typedef struct {
  const function *function;
  int next; /* the position of an argument without a name */
  argument given[PARAMETER_COUNT];
} call;

static sf_status read_small(sf_reader *in, int *out_number) {
  const char *start = sf_next_token(in);
  int64_t number;
  SF_TRY(sf_read_integer(in, &number));
  if (number < INT16_MIN || number > INT16_MAX)
    return sf_fail_at(in, start, SF_ERR_SHAPE, "%" PRId64 " is out of range here", number);
  *out_number = (int)number;
  return SF_OK;
}

static sf_status read_listed_axis(sf_reader *in, void *list) {
  int axis = 0;
  SF_TRY(read_small(in, &axis));
  SF_PUSH(in->arena, *(axis_list *)list, axis);
  return SF_OK;
}

static sf_status read_subscript(sf_reader *in, void *list) {
  sf_subscript subscript = {{0}, 0};
  SF_TRY(sf_accept(in, "@") ? read_small(in, &subscript.axis)
                            : sf_read_value(in, &subscript.index));
  SF_PUSH(in->arena, *(subscript_list *)list, subscript);
  return SF_OK;
}

static sf_status read_operator_name(sf_reader *in, int *out_op) {
  for (*out_op = 0; *out_op < SF_OP_COUNT; ++*out_op)
    if (sf_accept(in, sf_op_describe((sf_op)*out_op)->name)) return SF_OK;
  return sf_unexpected(in, "copy, add, mul, maximum or minimum");
}

static sf_status read_list(sf_reader *in, sf_item_reader *read, void *list) {
  SF_TRY(sf_expect(in, "["));
  return sf_read_items(in, "]", read, list);
}

static sf_status read_typed(sf_reader *in, parameter which, argument *into) {
  sf_dtype dtype;
  switch (which) {
  case TENSOR:
  case CONDITION: return sf_read_value(in, &into->term.value);
  case UPDATES:
  case FILL: return sf_read_operand(in, &into->term);
  case REASON: return sf_read_string(in, &into->text);
  case PARTS: return read_list(in, sf_read_listed_value, &into->values);
  case AT: return read_list(in, read_subscript, &into->subscripts);
  case DTYPE:
    SF_TRY(sf_read_dtype(in, &dtype));
    into->number = (int)dtype;
    return SF_OK;
  case COMBINE: return read_operator_name(in, &into->number);
  case AXIS:
  case KEEP:
  case WRAP: return read_small(in, &into->number);
  case AXES:
  case ORDER:
    return sf_at_number(in) ? read_listed_axis(in, &into->axes)
                            : read_list(in, read_listed_axis, &into->axes);
  case SIZES:
  case STRIDES:
  case BEFORE:
  case AFTER: return sf_read_sizes(in, false, &into->sizes);
  default: return sf_read_size(in, &into->size);
  }
}

static const char *signature(sf_reader *in, const function *of) {
  sf_text text = {.arena = in->arena};
  for (int i = 0; of->parameters[i]; i++)
    sf_text_add(&text, "%s%s%s", i == of->required ? "[" : "", i ? ", " : "",
                parameter_names[of->parameters[i]]);
  return sf_format(in->arena, "%s(%s%s)", of->name, sf_text_string(&text),
                   of->parameters[of->required] ? "]" : "");
}

static sf_status read_argument(sf_reader *in, void *context) {
  call *made = context;
  const parameter *parameters = made->function->parameters;
  sf_name name = sf_accept_keyword(in);
  int position = name.length ? 0 : made->next;
  while (name.length && parameters[position] &&
         !sf_name_is(name, parameter_names[parameters[position]]))
    position++;
  parameter which = parameters[position];
  if (!which || made->given[which].where)
    return sf_fail_at(in, name.chars, SF_ERR_INVALID, "this argument is %s %s",
                      which ? "given twice in" : "not one of", signature(in, made->function));
  made->next = position + 1;
  made->given[which].where = sf_next_token(in);
  return read_typed(in, which, &made->given[which]);
}

static sf_status check_lists(sf_reader *in, const argument *given) {
  int rank = sf_value_rank(in->graph, given[TENSOR].term.value);
  static const parameter per_axis[] = {ORDER, BEFORE, AFTER, AT, STRIDES};
  for (int i = 0; i < SF_COUNT(per_axis); i++) {
    const argument *list = &given[per_axis[i]];
    if (per_axis[i] == STRIDES && given[SIZES].where) rank = given[SIZES].sizes.count;
    if (list->where)
      SF_TRY(sf_check_per_axis(
          in, list->where, list->axes.count + list->sizes.count + list->subscripts.count, rank));
  }
  return SF_OK;
}

static sf_value reduce(sf_reader *in, const function *by, const argument *given) {
  sf_graph *graph = in->graph;
  sf_value x = given[TENSOR].term.value;
  int rank = sf_value_rank(graph, x);
  axis_list axes = given[AXES].axes;
  for (int i = 0; !given[AXES].where && i < rank; i++) SF_PUSH(in->arena, axes, i);
  sf_value reduced = (by->op == SF_OP_REDUCE ? sf_reduce : sf_arg_reduce)(graph, by->combine, x,
                                                                          axes.count, axes.items);
  if (!reduced.id || !given[KEEP].number) return reduced;
  sf_sym *sizes = SF_COPY(in->arena, sf_value_sizes(graph, x), rank);
  for (int i = 0; i < axes.count; i++) sizes[(axes.items[i] + rank) % rank] = sf_literal(graph, 1);
  return sf_reshape(graph, reduced, rank, sizes);
}

/* `other` is the fill or the updates. */
static sf_value build(sf_reader *in, const function *by, const argument *given, sf_value other) {
  sf_graph *graph = in->graph;
  sf_value x = given[TENSOR].term.value;
  int axis = given[AXIS].number, rank = given[SIZES].sizes.count;
  const sf_sym *sizes = given[SIZES].sizes.items, *strides = given[STRIDES].sizes.items;
  switch (by->op) {
  case SF_OP_SIZE: return sf_size_value(graph, given[VALUE].size);
  case SF_OP_IOTA: return sf_iota(graph, given[LENGTH].size);
  case SF_OP_CAST: return sf_cast(graph, x, (sf_dtype)given[DTYPE].number);
  case SF_OP_BITCAST: return sf_bitcast(graph, x, (sf_dtype)given[DTYPE].number);
  case SF_OP_CHECKED: return sf_checked(graph, x, given[CONDITION].term.value, given[REASON].text);
  case SF_OP_REDUCE:
  case SF_OP_ARG_REDUCE: return reduce(in, by, given);
  case SF_OP_SCAN: return sf_scan(graph, by->combine, x, axis);
  case SF_OP_RESHAPE: return sf_reshape(graph, x, rank, sizes);
  case SF_OP_PERMUTE: return sf_permute(graph, x, given[ORDER].axes.items);
  case SF_OP_EXPAND: return sf_expand(graph, x, rank, sizes);
  case SF_OP_SLICE:
    if (given[LENGTH].where)
      return sf_narrow(graph, x, axis, given[START].size, given[LENGTH].size, given[STEP].size);
    return sf_slice(graph, x, axis, given[START].size, given[STOP].size, given[STEP].size);
  case SF_OP_PAD:
    return sf_pad(graph, x, given[BEFORE].sizes.items, given[AFTER].sizes.items, other);
  case SF_OP_CAT: return sf_cat(graph, given[PARTS].values.count, given[PARTS].values.items, axis);
  case SF_OP_LAYOUT: return sf_layout(graph, x, strides);
  case SF_OP_STRIDED:
    return sf_strided(graph, x, rank, sizes, strides,
                      given[OFFSET].where ? given[OFFSET].size : sf_literal(graph, 0));
  case SF_OP_GATHER:
    return sf_gather(graph, x, given[AT].subscripts.items, rank, sizes, given[WRAP].number);
  case SF_OP_SCATTER:
    return sf_scatter(graph, given[COMBINE].where ? (sf_op)given[COMBINE].number : SF_OP_COPY, x,
                      given[AT].subscripts.items, other, given[WRAP].number);
  default: return sf_nonzero(graph, x);
  }
}

/* Its first result. */
static sf_status read_product(sf_reader *in, sf_name name, sf_op op, sf_value *out_value) {
  sf_product_parts parts;
  sf_value results[SF_MAX_PRODUCT_RESULTS];
  SF_TRY(sf_read_product(in, op, &parts));
  parts.product.results = 1;
  sf_add_product(in->graph, &parts.product, parts.name, parts.operands, NULL, results);
  *out_value = results[0];
  return sf_check_built(in, name.chars);
}

sf_status sf_read_function(sf_reader *in, sf_name name, sf_value *out_value) {
  sf_op product = sf_product_named(name);
  if (product != SF_OP_COUNT) return read_product(in, name, product, out_value);
  const function *by = NULL;
  for (int i = 0; i < SF_COUNT(functions); i++)
    if (sf_name_is(name, functions[i].name)) by = &functions[i];
  if (!by)
    return sf_fail_at(in, name.chars, SF_ERR_INVALID, "unknown function '%.*s'",
                      (int)sf_min(name.length, 100), name.chars);
  call made = {.function = by};
  SF_TRY(sf_read_items(in, ")", read_argument, &made));
  const argument *given = made.given;
  for (int i = 0; i < by->required; i++)
    if (!given[by->parameters[i]].where)
      return sf_fail_at(in, name.chars, SF_ERR_INVALID, "'%s' is missing from %s",
                        parameter_names[by->parameters[i]], signature(in, by));
  SF_TRY(check_lists(in, given));
  sf_value other = {0};
  if (by->op == SF_OP_PAD || by->op == SF_OP_SCATTER) {
    sf_text_operand term = given[by->op == SF_OP_PAD ? FILL : UPDATES].term;
    if (!term.where) term.where = name.chars;
    SF_TRY(sf_operand_value(in, term, sf_value_dtype(in->graph, given[TENSOR].term.value), &other));
  }
  *out_value = build(in, by, given, other);
  return sf_check_built(in, name.chars);
}
