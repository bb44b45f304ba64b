/* build_boundary.c: where values enter and leave a graph: inputs, items, calls and outputs. */
#include "graph/build.h"

#include <stdio.h>

/* A symbol for each stride, named after `owner` if possible. Row-major is the likeliest layout. */
static const sf_sym *fresh_strides(sf_graph *graph, const char *owner, int rank,
                                   const sf_sym *sizes) {
  sf_sym *strides = SF_NEW(&graph->arena, sf_sym, rank);
  int64_t typical = 1;
  for (int axis = rank - 1; axis >= 0; axis--) {
    const char *name =
        sf_is_plain_name(owner) ? sf_format(&graph->arena, "%s_stride%d", owner, axis) : NULL;
    if (name && sf_sym_find(graph->env, name).id) name = NULL;
    strides[axis] = sf_sym_symbol(graph->env, name, SF_NO_MIN, SF_NO_MAX, NULL);
    if (strides[axis].id) sf_sym_suggest(graph->env, strides[axis], typical, NULL);
    int64_t size = sf_max(sf_sym_estimate(graph->env, sizes[axis]), 1);
    if (__builtin_mul_overflow(typical, size, &typical)) typical = INT32_MAX;
  }
  return strides;
}

/* Whether this is a bare symbol that nothing has bound before. */
static bool binds(sf_graph *graph, sf_sym size, int when) {
  if (!sf_sym_is_symbol(graph->env, size) || sf_map_get(&graph->bound, &size, sizeof size))
    return false;
  sf_map_put(&graph->bound, &graph->arena, &size, sizeof size, when);
  return true;
}

static void bind_at_start(void *graph, sf_sym size) {
  const int64_t *when = sf_map_get(&((sf_graph *)graph)->bound, &size, sizeof size);
  if (when && *when == SF_BOUND_DURING_RUN)
    (void)sf_refuse(graph, SF_ERR_INVALID,
                    "an input has the size '%s', which is known only part-way through a run. Give "
                    "the input a symbol of its own, and check that the two are equal.",
                    sf_sym_text(sf_graph_env(graph), size));
  binds(graph, size, SF_BOUND_BY_ARGUMENT);
}

static void bind_late(void *graph, sf_sym size) {
  if (binds(graph, size, SF_BOUND_DURING_RUN)) sf_sym_mark_late(sf_graph_env(graph), size);
}

/* Adds a tensor or scalar input, or a size input if `node` is NULL. */
static sf_value add_parameter(sf_graph *graph, const char *name, sf_node *node, sf_sym size) {
  int position = graph->parameters.count;
  if (position >= SF_MAX_INPUTS)
    return sf_refuse(graph, SF_ERR_LIMIT,
                     "the graph has reached the limit of %d inputs. Split the program.",
                     SF_MAX_INPUTS);
  name = name ? sf_arena_string(&graph->arena, name) : sf_format(&graph->arena, "in%d", position);
  sf_value value = {0};
  if (node) {
    if (!node->memory.strides)
      node->memory.strides = fresh_strides(graph, name, node->rank, node->sizes);
    node->memory.offset = sf_literal(graph, 0);
    node->memory.position = position;
    value = sf_add_node(graph, node);
    if (!value.id) return value;
    sf_node_each_size(node, bind_at_start, graph);
  } else {
    bind_at_start(graph, size);
  }
  SF_PUSH(&graph->arena, graph->parameters, (sf_parameter){name, value, size, 0});
  return value;
}

static sf_value parameter(sf_graph *graph, const char *name, sf_node *node, sf_sym size) {
  sf_value value;
  SF_RESCUED(value, add_parameter(graph, name, node, size), sf_exhausted(graph));
  return value;
}

sf_value sf_input(sf_graph *graph, const char *name, sf_dtype dtype, int rank, const sf_sym *sizes,
                  const sf_sym *strides) {
  char who[128];
  snprintf(who, sizeof who, "input '%s'", name ? name : "");
  if (!sf_valid_dtype(graph, who, dtype) || !sf_valid_shape(graph, who, rank, sizes))
    return sf_no_value();
  sf_node node = {SF_OP_INPUT, dtype, rank, sizes, .memory.strides = strides};
  return parameter(graph, name, &node, (sf_sym){0});
}

sf_value sf_scalar_input(sf_graph *graph, const char *name, sf_dtype dtype) {
  if (!sf_valid_dtype(graph, "scalar input", dtype)) return sf_no_value();
  return parameter(graph, name, &(sf_node){.op = SF_OP_SCALAR, .dtype = dtype}, (sf_sym){0});
}

void sf_size_input(sf_graph *graph, const char *name, sf_sym size) {
  if (sf_valid_sizes(graph, "size input", 1, &size)) parameter(graph, name, NULL, size);
}

static sf_value add_item(sf_graph *graph, sf_value x, sf_sym symbol) {
  const sf_node *from = sf_operand(graph, "item", x);
  if (!from || !sf_valid_sizes(graph, "item", 1, &symbol)) return sf_no_value();
  if (sf_is_float(from->dtype))
    return sf_refuse(graph, SF_ERR_DTYPE, "item: a size cannot be %s. Cast it to an integer type.",
                     sf_dtype_name(from->dtype));
  if (!binds(graph, symbol, SF_BOUND_DURING_RUN))
    return sf_refuse(graph, SF_ERR_INVALID, "item: '%s' already has a value. Use a new symbol.",
                     sf_sym_text(graph->env, symbol));
  sf_sym_mark_late(graph->env, symbol);
  sf_sym count = sf_element_count(graph, from->rank, from->sizes);
  if (!sf_require(graph, sf_sym_eq(graph->env, count, sf_literal(graph, 1)), "item",
                  "the tensor must have one element, and has %s", count, count))
    return sf_no_value();
  x = sf_reshape(graph, x, 0, NULL);
  sf_node node = sf_node_on(graph, SF_OP_ITEM, &x, 0, NULL);
  node.size = symbol;
  return sf_add_node(graph, &node);
}

bool sf_item_into(sf_graph *graph, sf_value x, sf_sym symbol) {
  sf_value item;
  SF_RESCUED(item, add_item(graph, x, symbol), sf_exhausted(graph));
  return item.id;
}

sf_sym sf_item(sf_graph *graph, sf_value x, int64_t min, int64_t max) {
  sf_sym symbol = sf_sym_symbol(graph->env, NULL, min, max, NULL);
  return sf_item_into(graph, x, symbol) ? symbol : (sf_sym){0};
}

static bool valid_call(sf_graph *graph, const sf_call_spec *call, const sf_value *out_results) {
  if (SF_CHECK_SIZE(sf_call_spec, call, sf_first_error(graph)) != SF_OK) return false;
  if (!call->name || call->operand_count < 0 || call->size_count < 0 || call->result_count < 0 ||
      (call->operand_count && !call->operands) ||
      (call->result_count && !(call->results && out_results)))
    return sf_reject(graph, SF_ERR_INVALID,
                     "a call needs a name, counts that are not negative, and an array for each");
  for (int i = 0; i < call->operand_count; i++)
    if (!sf_operand(graph, call->name, call->operands[i])) return false;
  for (int i = 0; i < call->result_count; i++)
    if (!sf_valid_dtype(graph, call->name, call->results[i].dtype) ||
        !sf_valid_shape(graph, call->name, call->results[i].rank, call->results[i].sizes))
      return false;
  return sf_valid_sizes(graph, call->name, call->size_count, call->sizes);
}

sf_value sf_add_call(sf_graph *graph, sf_op op, sf_call_spec call,
                     const sf_library_call *library_call, sf_value *out_results) {
  sf_result_type *results = SF_COPY(&graph->arena, call.results, call.result_count);
  for (int i = 0; i < call.result_count; i++)
    if (!results[i].strides)
      results[i].strides = fresh_strides(graph, "", results[i].rank, results[i].sizes);
  call.results = results;
  call.has_effects |= call.is_barrier;
  sf_value made = sf_add_node(graph, &(sf_node){.op = op,
                                                .operand_count = call.operand_count,
                                                .operands = call.operands,
                                                .call = &call,
                                                .library_call = library_call});
  for (int i = 0; i < call.result_count; i++) {
    sf_node node = sf_node_on(graph, SF_OP_RESULT, &made, results[i].rank, results[i].sizes);
    node.dtype = results[i].dtype;
    node.memory.strides = results[i].strides;
    node.memory.offset = sf_literal(graph, 0);
    node.memory.position = i;
    out_results[i] = sf_add_node(graph, &node);
    if (out_results[i].id) sf_node_each_size(&node, bind_late, graph);
  }
  return made;
}

static sf_value rescued_call(sf_graph *graph, const sf_call_spec *call, sf_value *out_results) {
  sf_value made;
  SF_RESCUED(made, sf_add_call(graph, SF_OP_CALL, *call, NULL, out_results), sf_exhausted(graph));
  return made;
}

void sf_call(sf_graph *graph, const sf_call_spec *call, sf_value *out_results) {
  if (valid_call(graph, call, out_results) && rescued_call(graph, call, out_results).id) return;
  for (int i = 0; out_results && i < call->result_count; i++) out_results[i] = sf_no_value();
}

static int push_outcome(sf_graph *graph, sf_outcome outcome) {
  outcome.sizes = SF_COPY(&graph->arena, outcome.sizes, outcome.rank);
  if (outcome.strides || outcome.kind != SF_OUT_TENSOR)
    outcome.strides = SF_COPY(&graph->arena, outcome.strides, outcome.rank);
  if (outcome.name) outcome.name = sf_arena_string(&graph->arena, outcome.name);
  return SF_PUSH(&graph->arena, graph->outcomes, outcome);
}

int sf_add_outcome(sf_graph *graph, const sf_outcome *outcome) {
  if (graph->outcomes.count >= SF_MAX_OUTPUTS) {
    (void)sf_refuse(graph, SF_ERR_LIMIT,
                    "the graph has reached the limit of %d outputs. Split the program.",
                    SF_MAX_OUTPUTS);
    return -1;
  }
  int position;
  SF_RESCUED(position, push_outcome(graph, *outcome), (sf_exhausted(graph), -1));
  return position;
}

int sf_output(sf_graph *graph, sf_value x, const sf_sym *strides) {
  const sf_node *from = sf_operand(graph, "output", x);
  if (!from || (strides && !sf_valid_shape(graph, "output's strides", from->rank, strides)))
    return -1;
  return sf_add_outcome(graph, &(sf_outcome){.kind = SF_OUT_TENSOR,
                                             .value = x,
                                             .rank = from->rank,
                                             .sizes = from->sizes,
                                             .strides = strides});
}

int sf_output_size(sf_graph *graph, sf_sym size) {
  if (!sf_valid_sizes(graph, "output", 1, &size)) return -1;
  return sf_add_outcome(graph, &(sf_outcome){.kind = SF_OUT_SIZE, .size = size});
}

static bool view_base(sf_graph *graph, bool of_input, int base, sf_port *out_port) {
  bool exists = (of_input ? sf_graph_input : sf_graph_output)(graph, base, out_port);
  if (!exists || out_port->kind != SF_PORT_TENSOR)
    return sf_reject(graph, SF_ERR_INVALID, "output view: %s %d is not an earlier tensor",
                     of_input ? "input" : "output", base);
  return out_port->strides || out_port->rank <= 1 ||
         sf_reject(graph, SF_ERR_INVALID,
                   "output view: output %d leaves its strides open. Give it strides.", base);
}

int sf_output_view(sf_graph *graph, bool of_input, int base, int rank, const sf_sym *sizes,
                   const sf_sym *strides, sf_sym offset) {
  sf_port port;
  sf_sym one = sf_literal(graph, 1);
  if (!view_base(graph, of_input, base, &port) ||
      !sf_valid_window(
          graph, "output view", (sf_strided_view){rank, sizes, strides, offset},
          (sf_strided_view){port.rank, port.sizes, port.strides ? port.strides : &one, {0}}))
    return -1;
  return sf_add_outcome(graph,
                        &(sf_outcome){.kind = of_input ? SF_OUT_INPUT_VIEW : SF_OUT_RESULT_VIEW,
                                      .base = base,
                                      .rank = rank,
                                      .sizes = sizes,
                                      .strides = strides,
                                      .size = offset});
}

static sf_value set_write_back(sf_graph *graph, sf_value input, sf_value x) {
  sf_parameter *owner = &graph->parameters.items[sf_node_of(graph, input)->memory.position];
  if (owner->write_back)
    graph->write_backs.items[owner->write_back - 1].value = x;
  else if (x.id != input.id)
    owner->write_back = 1 + SF_PUSH(&graph->arena, graph->write_backs, (sf_write_back){input, x});
  return x;
}

static sf_value write_back(sf_graph *graph, sf_value input, sf_value x) {
  sf_value written;
  SF_RESCUED(written, set_write_back(graph, input, x), sf_exhausted(graph));
  return written;
}

void sf_update(sf_graph *graph, sf_value input, sf_value x) {
  const sf_node *into = sf_operand(graph, "update", input), *from = sf_operand(graph, "update", x);
  if (!into || !from || !sf_same_dtype(graph, "update", into->dtype, from->dtype)) return;
  if (into->op != SF_OP_INPUT) {
    (void)sf_refuse(graph, SF_ERR_INVALID,
                    "update: only a tensor input can be written, not the result of %s",
                    sf_op_describe(into->op)->name);
    return;
  }
  sf_value whole = sf_broadcast(graph, "update", x, into->rank, into->sizes);
  if (whole.id) write_back(graph, input, whole);
}

static const char *kept_name(sf_graph *graph, const char *name) {
  const char *kept;
  SF_RESCUED(kept, sf_arena_string(&graph->arena, name), (sf_exhausted(graph), NULL));
  return kept;
}

void sf_name_output(sf_graph *graph, int position, const char *name) {
  if (position < 0 || position >= graph->outcomes.count)
    (void)sf_refuse(graph, SF_ERR_INVALID, "there is no output %d to name", position);
  else
    graph->outcomes.items[position].name = name ? kept_name(graph, name) : NULL;
}
