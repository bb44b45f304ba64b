/* print.c: a graph as .sf text, one live node a line. Constants, and the broadcasts that a
 * pointwise operator would make by itself, get no line. */
#include "graph/rewrite.h"
#include "graph/text/listing.h"
#include "graph/text/plain_locale.h"
#include "graph/text/products.h"
#include "shapefuse/text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef SF_LIST(int) position_list;

typedef struct {
  sf_arena *arena;
  const sf_graph *graph;
  sf_text text;
  bool *is_shown;
  const char **names, **input_names;
  const char ***result_names; /* for each call */
  int next_name;
  const int *sources;
  int *uses;                 /* of each symbol */
  position_list *conditions; /* those that each node makes testable */
  sf_listing *listing;       /* may be NULL */
} printer;

#define PUT(out, ...) sf_text_add(&(out)->text, __VA_ARGS__)

static const char *size_text(const printer *out, sf_sym size) {
  return sf_sym_text(out->graph->env, size);
}

static void end_statement(printer *out, int kind, int position) {
  if (out->listing) {
    const char *line = memrchr(out->text.chars, '\n', out->text.length);
    const char *text = sf_arena_string(out->arena, line ? line + 1 : out->text.chars);
    SF_PUSH(out->arena, out->listing->statements, (sf_statement){kind, position, text});
  }
  PUT(out, "\n");
}

static void put_sizes(printer *out, const char *prefix, int count, const sf_sym *sizes) {
  PUT(out, "%s[", prefix);
  for (int i = 0; i < count; i++) PUT(out, "%s%s", i ? ", " : "", size_text(out, sizes[i]));
  PUT(out, "]");
}

static void put_string(printer *out, const char *text) {
  PUT(out, "\"");
  for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
    if (*at < ' ' || *at == 0x7f)
      PUT(out, "\\x%02x", *at);
    else
      PUT(out, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
  }
  PUT(out, "\"");
}

void sf_put_real(sf_text *text, double value, sf_dtype dtype) {
  char digits[40];
  sf_plain_locale locale = sf_use_plain_locale();
  for (int precision = 1; precision <= 17; precision++) {
    snprintf(digits, sizeof digits, value == 0 && signbit(value) ? "%.*f" : "%.*g", precision,
             value);
    double read = strtod(digits, NULL);
    bool has_short_exponent = strstr(digits, "e+0") && fabs(value) < 1e6;
    if ((dtype == SF_FLOAT64 ? read : (float)read) == value && !has_short_exponent) break;
  }
  sf_restore_locale(locale);
  sf_text_add(text, "%s", digits);
}

static void put_constant(printer *out, const sf_node *node) {
  PUT(out, "%s(", sf_dtype_short_name(node->dtype));
  if (sf_is_float(node->dtype))
    sf_put_real(&out->text, node->constant.real, node->dtype);
  else
    PUT(out, "%" PRId64, node->constant.integer);
  PUT(out, ")");
}

static void put_value(printer *out, const char *prefix, sf_value x) {
  const sf_node *node = sf_node_of(out->graph, x);
  PUT(out, "%s", prefix);
  if (node->op == SF_OP_CONSTANT)
    put_constant(out, node);
  else
    PUT(out, "%s", out->names[x.id]);
}

static sf_value before_broadcast(const sf_graph *graph, sf_value x) {
  sf_value repeated = sf_repeated_value(graph, x);
  return repeated.id ? repeated : sf_unexpanded(graph, x);
}

/* The operand as it is written: not yet broadcast, if another operand supplies the shape. */
static sf_value shown_operand(const sf_graph *graph, const sf_node *node, int position) {
  bool is_pointwise = sf_op_describe(node->op)->flags & SF_POINTWISE && node->op != SF_OP_CHECKED;
  for (int i = 0; is_pointwise && i < node->operand_count; i++)
    if (before_broadcast(graph, node->operands[i]).id == node->operands[i].id)
      return before_broadcast(graph, node->operands[position]);
  if (node->op == SF_OP_EXPAND) return before_broadcast(graph, node->operands[0]);
  return node->operands[position];
}

static void put_operands(printer *out, const sf_node *node) {
  for (int i = 0; i < node->operand_count; i++)
    put_value(out, i ? ", " : "", shown_operand(out->graph, node, i));
}

static void count_symbol(void *context, int position) { ((printer *)context)->uses[position]++; }

static void count_symbols(void *context, sf_sym size) {
  sf_sym_each_symbol(((printer *)context)->graph->env, size, count_symbol, context);
}

typedef struct {
  const int *sources;
  int latest;
} source_search;

static void note_source(void *context, int position) {
  source_search *search = context;
  int source = search->sources[position];
  if (search->latest != SF_NEVER_BOUND && (source == SF_NEVER_BOUND || source > search->latest))
    search->latest = source;
}

static void survey_conditions(printer *out) {
  const sf_env *env = out->graph->env;
  out->conditions = SF_NEW(out->arena, position_list, out->graph->nodes.count);
  for (int i = 0; i < sf_env_condition_count(env); i++) {
    source_search search = {out->sources, SF_BY_ARGUMENT};
    sf_sym_each_symbol(env, sf_env_condition(env, i).condition, note_source, &search);
    if (search.latest == SF_NEVER_BOUND) continue;
    SF_PUSH(out->arena, out->conditions[search.latest], i);
    count_symbols(out, sf_env_condition(env, i).condition);
  }
}

static void survey(printer *out) {
  const sf_graph *graph = out->graph;
  out->sources = sf_symbol_sources(out->arena, graph);
  out->uses = SF_NEW(out->arena, int, sf_env_symbol_count(graph->env));
  out->is_shown = sf_root_nodes(out->arena, graph);
  for (int i = graph->nodes.count - 1; i > 0; i--) {
    const sf_node *node = &graph->nodes.items[i];
    if (!out->is_shown[i]) continue;
    for (int k = 0; k < node->operand_count; k++)
      out->is_shown[shown_operand(graph, node, k).id] = true;
    if (node->op != SF_OP_RESULT) sf_node_each_size(node, count_symbols, out);
  }
  for (int i = 0; i < graph->parameters.count; i++)
    if (!graph->parameters.items[i].value.id) count_symbols(out, graph->parameters.items[i].size);
  for (int i = 0; i < graph->outcomes.count; i++)
    sf_outcome_each_size(&graph->outcomes.items[i], count_symbols, out);
  survey_conditions(out);
}

/* Whether the strides say nothing, as when none were declared. */
static bool are_open(const printer *out, int rank, const sf_sym *strides) {
  const sf_env *env = out->graph->env;
  for (int i = 0; i < rank; i++) {
    if (!sf_sym_is_symbol(env, strides[i])) return false;
    int position = sf_sym_symbol_position(env, strides[i]);
    sf_range bounds = sf_env_symbol(env, position).bounds;
    if (out->uses[position] > 1 || bounds.min != SF_NO_MIN || bounds.max != SF_NO_MAX) return false;
  }
  return true;
}

/* Open strides are not printed, so their symbols end up with no use. */
static void put_type(printer *out, sf_result_type type) {
  put_sizes(out, sf_dtype_short_name(type.dtype), type.rank, type.sizes);
  if (!are_open(out, type.rank, type.strides)) {
    put_sizes(out, " strides ", type.rank, type.strides);
    return;
  }
  for (int i = 0; i < type.rank; i++)
    out->uses[sf_sym_symbol_position(out->graph->env, type.strides[i])] = 0;
}

static void put_symbols(printer *out) {
  for (int i = 0; i < sf_env_symbol_count(out->graph->env); i++) {
    if (!out->uses[i]) continue;
    sf_symbol_info symbol = sf_env_symbol(out->graph->env, i);
    PUT(out, "symbol %s", symbol.name);
    if (symbol.bounds.min == SF_NO_MIN)
      PUT(out, " min=none");
    else if (symbol.bounds.min)
      PUT(out, " min=%" PRId64, symbol.bounds.min);
    if (symbol.bounds.max != SF_NO_MAX) PUT(out, " max=%" PRId64, symbol.bounds.max);
    if (symbol.is_backed) PUT(out, " hint=%" PRId64, symbol.hint);
    PUT(out, "\n");
  }
}

static void put_conditions(printer *out, int source) {
  for (int i = 0; i < out->conditions[source].count; i++) {
    sf_condition condition = sf_env_condition(out->graph->env, out->conditions[source].items[i]);
    PUT(out, "%s %s%s", condition.is_guard ? "guard" : "check", size_text(out, condition.condition),
        condition.reason ? " " : "");
    if (condition.reason) put_string(out, condition.reason);
    PUT(out, "\n");
  }
}

static const char *new_name(printer *out) { return sf_format(out->arena, "t%d", out->next_name++); }

static bool needs_quotes(const char *name) {
  return !sf_is_plain_name(name) || !strcmp(name, "_") ||
         sf_is_reserved((sf_name){name, (int)strlen(name)});
}

static const char *put_input_name(printer *out, sf_map *taken, const char *name) {
  bool looks_made_up = name[0] == 't' && name[1] && !name[1 + strspn(name + 1, "0123456789")];
  if (!needs_quotes(name) && !looks_made_up && !sf_map_get(taken, name, strlen(name))) {
    sf_map_put(taken, out->arena, name, strlen(name), 1);
    PUT(out, "input %s: ", name);
    return name;
  }
  const char *made_up = new_name(out);
  PUT(out, "input %s ", made_up);
  put_string(out, name);
  PUT(out, ": ");
  return made_up;
}

static void put_inputs(printer *out) {
  sf_map taken = {0};
  sf_port port;
  for (int i = 0; sf_graph_input(out->graph, i, &port); i++) {
    out->input_names[i] = put_input_name(out, &taken, port.name);
    out->names[out->graph->parameters.items[i].value.id] = out->input_names[i];
    if (port.kind == SF_PORT_SIZE)
      PUT(out, "size(%s)", size_text(out, port.size));
    else if (port.kind == SF_PORT_SCALAR)
      PUT(out, "%s", sf_dtype_short_name(port.dtype));
    else
      put_type(out, (sf_result_type){port.dtype, port.rank, port.sizes, port.strides});
    end_statement(out, SF_LISTED_INPUT, i);
  }
}

static void put_call(printer *out, const sf_node *node, int position) {
  const sf_call_spec *call = node->call;
  PUT(out, "call ");
  put_string(out, call->name);
  PUT(out, "(");
  put_operands(out, node);
  PUT(out, "%stoken=%" PRId64, call->operand_count ? ", " : "", call->token);
  if (call->size_count) put_sizes(out, ", sizes=", call->size_count, call->sizes);
  PUT(out, "%s)", call->is_barrier ? ", barrier=true" : call->has_effects ? ", effects=true" : "");
  const char **names = SF_NEW(out->arena, const char *, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    names[i] = new_name(out);
    PUT(out, "%s%s: ", i ? ", " : " -> ", names[i]);
    put_type(out, call->results[i]);
  }
  out->result_names[position] = names;
}

static bool is_row_major(const printer *out, const sf_result_type *type) {
  sf_env *env = out->graph->env;
  for (int axis = 0; axis < type->rank; axis++)
    if (!sf_sym_same(type->strides[axis],
                     sf_sym_product(env, type->rank - 1 - axis, type->sizes + axis + 1)))
      return false;
  return true;
}

static void put_product_arguments(printer *out, const sf_node *node) {
  const sf_product *product = &node->library_call->product;
  const char *name = sf_op_describe(product->op)->name;
  PUT(out, "%s(", name);
  SF_EACH_BIT (slot, product->operands) {
    int position = sf_slot_position(product->operands, slot);
    PUT(out, "%s", slot ? ", " : "");
    if (position != slot) PUT(out, "%s=", sf_product_describe(product->op)->operands[slot]);
    put_value(out, "", node->operands[position]);
  }
  for (int i = __builtin_popcount(product->operands); i < node->operand_count; i++)
    put_value(out, node->library_call->score ? ", reads=" : ", copy=", node->operands[i]);
  sf_put_attributes(&out->text, product, sf_value_rank(out->graph, node->operands[0]) - 2);
  if (strcmp(node->call->name, name) != 0) {
    PUT(out, ", name=");
    put_string(out, node->call->name);
  }
  PUT(out, ")");
}

/* As a function, where that says it all. */
static void put_product(printer *out, const sf_node *node, int position) {
  const sf_product *product = &node->library_call->product;
  const sf_result_type *type = node->call->results;
  const char **names = out->result_names[position] =
      SF_NEW(out->arena, const char *, node->call->result_count);
  bool is_function =
      product->results == 1 && node->call->result_count == 1 && is_row_major(out, type);
  if (is_function)
    PUT(out, "%s = ", *names = new_name(out));
  else
    PUT(out, "product ");
  put_product_arguments(out, node);
  SF_EACH_BIT (slot, is_function ? 0 : product->results) {
    int i = sf_slot_position(product->results, slot);
    names[i] = new_name(out);
    PUT(out, "%s%s=%s", i ? ", " : " -> ", sf_product_describe(product->op)->results[slot],
        names[i]);
    if (!is_row_major(out, &type[i])) put_sizes(out, " strides ", type[i].rank, type[i].strides);
  }
  /* Generated attention may have more results than its product. */
  for (int i = __builtin_popcount(product->results); i < node->call->result_count; i++)
    PUT(out, ", also=%s", names[i] = new_name(out));
}

static bool cuts(const printer *out, const sf_node *slice, int axis) {
  const sf_env *env = out->graph->env;
  return !sf_sym_is(env, slice->slice.start[axis], 0) ||
         !sf_sym_is(env, slice->slice.step[axis], 1) ||
         !sf_sym_same(slice->sizes[axis], sf_value_sizes(out->graph, slice->operands[0])[axis]);
}

static void put_slice(printer *out, const sf_node *node) {
  for (int axis = 0; axis < node->rank; axis++)
    if (cuts(out, node, axis)) PUT(out, "narrow(");
  put_operands(out, node);
  for (int axis = 0; axis < node->rank; axis++) {
    if (!cuts(out, node, axis)) continue;
    PUT(out, ", axis=%d, start=%s, length=%s", axis, size_text(out, node->slice.start[axis]),
        size_text(out, node->sizes[axis]));
    if (!sf_sym_is(out->graph->env, node->slice.step[axis], 1))
      PUT(out, ", step=%s", size_text(out, node->slice.step[axis]));
    PUT(out, ")");
  }
}

static void put_pad(printer *out, const sf_node *node) {
  sf_env *env = out->graph->env;
  const sf_sym *inner = sf_value_sizes(out->graph, node->operands[0]);
  sf_sym after[SF_MAX_RANK];
  for (int i = 0; i < node->rank; i++)
    after[i] = sf_sym_sub(env, sf_sym_sub(env, node->sizes[i], inner[i]), node->before[i]);
  put_value(out, "pad(", node->operands[0]);
  put_sizes(out, ", ", node->rank, node->before);
  put_sizes(out, ", ", node->rank, after);
  put_value(out, ", fill=", node->operands[1]);
  PUT(out, ")");
}

static void put_indexing(printer *out, const sf_node *node) {
  bool is_gather = node->op == SF_OP_GATHER;
  const sf_value *index = node->operands + (is_gather ? 1 : 2);
  put_value(out, is_gather ? "gather(" : "scatter(", node->operands[0]);
  PUT(out, ", [");
  for (int axis = 0; axis < sf_value_rank(out->graph, node->operands[0]); axis++) {
    if (node->indexing.source[axis] == SF_FROM_INDEX)
      put_value(out, axis ? ", " : "", *index++);
    else
      PUT(out, "%s@%d", axis ? ", " : "", node->indexing.source[axis]);
  }
  if (is_gather) {
    put_sizes(out, "], ", node->rank, node->sizes);
  } else {
    put_value(out, "], ", node->operands[1]);
    PUT(out, ", %s", sf_op_describe(node->indexing.combine)->name);
  }
  PUT(out, "%s)", node->indexing.wrap ? ", wrap=true" : "");
}

static void put_reduction(printer *out, const sf_node *node) {
  PUT(out, "%s(", sf_reduction_name(node->op, node->reduce.combine));
  put_operands(out, node);
  const char *separator = node->op == SF_OP_SCAN ? ", " : ", [";
  SF_EACH_BIT (axis, node->reduce.axes) {
    PUT(out, "%s%d", separator, axis);
    separator = ", ";
  }
  PUT(out, "%s)", node->op == SF_OP_SCAN ? "" : "]");
}

/* The operators that are written as a name, their operands and then their attributes. */
static void put_plain(printer *out, const sf_node *node) {
  const char *dtype = sf_dtype_short_name(node->dtype);
  PUT(out, "%s(%s", node->op == SF_OP_CAST ? dtype : sf_op_describe(node->op)->name,
      node->op == SF_OP_CAT ? "[" : "");
  put_operands(out, node);
  switch (node->op) {
  case SF_OP_SIZE: PUT(out, "%s", size_text(out, node->size)); break;
  case SF_OP_IOTA: PUT(out, "%s", size_text(out, node->sizes[0])); break;
  case SF_OP_BITCAST: PUT(out, ", %s", dtype); break;
  case SF_OP_CHECKED:
    PUT(out, ", ");
    put_string(out, node->check.reason);
    break;
  case SF_OP_CAT: PUT(out, "], axis=%d", node->axis); break;
  case SF_OP_RESHAPE:
  case SF_OP_EXPAND: put_sizes(out, ", ", node->rank, node->sizes); break;
  case SF_OP_LAYOUT: put_sizes(out, ", ", node->rank, node->memory.strides); break;
  case SF_OP_STRIDED:
    put_sizes(out, ", ", node->rank, node->sizes);
    put_sizes(out, ", ", node->rank, node->memory.strides);
    PUT(out, ", %s", size_text(out, node->memory.offset));
    break;
  case SF_OP_PERMUTE:
    PUT(out, ", [");
    for (int i = 0; i < node->rank; i++) PUT(out, "%s%d", i ? ", " : "", node->order[i]);
    PUT(out, "]");
    break;
  default: break;
  }
  PUT(out, ")");
}

static void put_expression(printer *out, const sf_node *node) {
  switch (node->op) {
  case SF_OP_SLICE: put_slice(out, node); break;
  case SF_OP_PAD: put_pad(out, node); break;
  case SF_OP_GATHER:
  case SF_OP_SCATTER: put_indexing(out, node); break;
  case SF_OP_REDUCE:
  case SF_OP_ARG_REDUCE:
  case SF_OP_SCAN: put_reduction(out, node); break;
  default: put_plain(out, node);
  }
}

static void put_node(printer *out, int position) {
  const sf_node *node = &out->graph->nodes.items[position];
  switch (node->op) {
  case SF_OP_INPUT:
  case SF_OP_SCALAR:
  case SF_OP_CONSTANT: return;
  case SF_OP_RESULT:
    out->names[position] = out->result_names[node->operands[0].id][node->memory.position];
    return;
  case SF_OP_CALL: (node->library_call ? put_product : put_call)(out, node, position); break;
  case SF_OP_ITEM:
    PUT(out, "item %s", size_text(out, node->size));
    put_value(out, " = ", node->operands[0]);
    break;
  default:
    if (sf_is_product(node)) {
      put_product(out, node, position);
      break;
    }
    out->names[position] = new_name(out);
    PUT(out, "%s = ", out->names[position]);
    put_expression(out, node);
  }
  end_statement(out, SF_LISTED_NODE, position);
  put_conditions(out, position);
}

static void put_output(printer *out, const sf_outcome *outcome) {
  PUT(out, "output ");
  if (outcome->name && needs_quotes(outcome->name))
    put_string(out, outcome->name);
  else
    PUT(out, "%s", outcome->name ? outcome->name : "_");
  if (outcome->kind == SF_OUT_TENSOR) {
    put_value(out, " = ", outcome->value);
    if (outcome->strides) put_sizes(out, " strides ", outcome->rank, outcome->strides);
  } else if (outcome->kind == SF_OUT_SIZE) {
    PUT(out, ": size(%s)", size_text(out, outcome->size));
  } else {
    if (outcome->kind == SF_OUT_INPUT_VIEW)
      PUT(out, ": view(%s", out->input_names[outcome->base]);
    else
      PUT(out, ": view(%d", outcome->base);
    put_sizes(out, ", ", outcome->rank, outcome->sizes);
    put_sizes(out, ", ", outcome->rank, outcome->strides);
    PUT(out, ", %s)", size_text(out, outcome->size));
  }
  end_statement(out, SF_LISTED_OUTPUT, (int)(outcome - out->graph->outcomes.items));
}

static void put_body(printer *out) {
  const sf_graph *graph = out->graph;
  out->names = SF_NEW(out->arena, const char *, graph->nodes.count);
  out->result_names = SF_NEW(out->arena, const char **, graph->nodes.count);
  out->input_names = SF_NEW(out->arena, const char *, graph->parameters.count);
  survey(out);
  out->text = (sf_text){.arena = out->arena};
  put_conditions(out, SF_BY_ARGUMENT);
  put_inputs(out);
  for (int i = 1; i < graph->nodes.count; i++)
    if (out->is_shown[i]) put_node(out, i);
  for (int i = 0; i < graph->outcomes.count; i++) put_output(out, &graph->outcomes.items[i]);
  for (int i = 0; i < graph->write_backs.count; i++) {
    put_value(out, "update ", graph->write_backs.items[i].input);
    put_value(out, " = ", graph->write_backs.items[i].value);
    end_statement(out, SF_LISTED_UPDATE, i);
  }
}

sf_listing sf_list_graph(sf_arena *arena, const sf_graph *graph) {
  sf_listing listing = {0};
  printer out = {.arena = arena, .graph = graph, .listing = &listing};
  put_body(&out);
  listing.symbol_uses = out.uses;
  return listing;
}

static sf_status print(printer *out, char **out_text, sf_error *err) {
  put_body(out);
  const char *body = sf_text_string(&out->text);
  out->text = (sf_text){.arena = out->arena};
  PUT(out, "shapefuse %d\n", SF_TEXT_VERSION);
  put_symbols(out);
  PUT(out, "%s", body);
  return sf_text_to_heap(&out->text, out_text, err);
}

static sf_status rescued_print(printer *out, char **out_text, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, print(out, out_text, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_graph_print(const sf_graph *graph, char **out_text, sf_error *err) {
  SF_TRY(sf_graph_usable(graph, err));
  sf_arena arena = {0};
  printer out = {.arena = &arena, .graph = graph};
  sf_status status = rescued_print(&out, out_text, err);
  sf_arena_free(&arena);
  return status;
}
