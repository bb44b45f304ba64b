#include "graph/bind_plan.h"

#include <stdlib.h>

static sf_binding_stage *last_stage(sf_bind_plan *plan) {
  return &plan->binder->stages.items[plan->binder->stages.count - 1];
}

static void start_stage(sf_bind_plan *plan, const sf_node *node) {
  int begin = node ? sf_sym_code_size(plan->binder->code) : 0;
  SF_PUSH(plan->arena, plan->binder->stages,
          (sf_binding_stage){.call = node && node->op == SF_OP_CALL ? node->call->name : NULL,
                             .begin = begin});
}

static void mark_bound(sf_bind_plan *plan, sf_bound_symbol *symbol, bool is_stride) {
  symbol->stage = plan->binder->stages.count - 1;
  symbol->is_stride = is_stride;
  for (int i = 0; i < symbol->tests.count; i++)
    if (--plan->unbound[symbol->tests.items[i]] == 0)
      SF_PUSH(plan->arena, last_stage(plan)->tests, symbol->tests.items[i]);
}

/* A stride that cannot matter says nothing about its symbol, so every stride that is that symbol
 * may set it, and all of them are compared afterwards. */
static void add_field(sf_bind_plan *plan, sf_sym declared, sf_field field) {
  sf_env *env = plan->graph->env;
  sf_binding_stage *stage = last_stage(plan);
  field.text = sf_sym_text(env, declared);
  field.slot = sf_sym_code_slot(plan->binder->code, declared);
  if (sf_sym_is_symbol(env, declared)) {
    int position = sf_sym_symbol_position(env, declared);
    sf_bound_symbol *symbol = &plan->symbols[position];
    field.bounds = sf_env_symbol(env, position).bounds;
    field.is_first = symbol->stage < 0;
    if (field.is_first) mark_bound(plan, symbol, field.kind == SF_FIELD_STRIDE);
    if (symbol->is_stride && symbol->stage == plan->binder->stages.count - 1) {
      SF_PUSH(plan->arena, stage->stride_sets, field);
    } else if (field.is_first) {
      SF_PUSH(plan->arena, stage->sets, field);
      return;
    }
  }
  SF_PUSH(plan->arena, stage->matches, field);
}

/* The sizes or strides of the tensor that starts `offset` bytes into the stage's data. */
static void add_axes(sf_bind_plan *plan, size_t offset, int position, int rank,
                     const sf_sym *declared, bool are_strides) {
  offset += are_strides ? offsetof(sf_tensor, strides) : offsetof(sf_tensor, sizes);
  for (int axis = 0; axis < rank; axis++)
    add_field(plan, declared[axis],
              (sf_field){.offset = offset + sizeof(int64_t) * (size_t)axis,
                         .kind = are_strides ? SF_FIELD_STRIDE : SF_FIELD_SIZE,
                         .position = position,
                         .axis = axis});
}

static int by_position(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

/* A condition's form may rely on earlier ones, so they are tested in order. */
static void finish_stage(sf_bind_plan *plan) {
  sf_binding_stage *stage = last_stage(plan);
  if (!stage->tests.count) return;
  qsort(stage->tests.items, (size_t)stage->tests.count, sizeof(int), by_position);
  for (int i = 0; i < stage->tests.count; i++) {
    sf_condition condition = sf_env_condition(plan->graph->env, stage->tests.items[i]);
    sf_test *test = &plan->binder->tests.items[stage->tests.items[i]];
    test->slot = sf_sym_code_slot(plan->binder->code, condition.condition);
    test->is_guard = condition.is_guard;
    test->reason = condition.reason;
    test->text = sf_sym_text(plan->graph->env, condition.condition);
  }
}

typedef struct {
  sf_bind_plan *plan;
  int test;
} test_reader;

static void wait_for(void *context, int position) {
  const test_reader *reader = context;
  sf_bound_symbol *symbol = &reader->plan->symbols[position];
  if (symbol->tests.count && symbol->tests.items[symbol->tests.count - 1] == reader->test) return;
  sf_test *test = &reader->plan->binder->tests.items[reader->test];
  SF_PUSH(reader->plan->arena, symbol->tests, reader->test);
  SF_PUSH(reader->plan->arena, test->symbols, position);
  reader->plan->unbound[reader->test]++;
}

/* An environment may serve several graphs. A condition on a symbol that this graph never binds is
 * another graph's to test, and waits for ever. */
static void read_environment(sf_bind_plan *plan) {
  const sf_env *env = plan->graph->env;
  plan->symbols = SF_NEW(plan->arena, sf_bound_symbol, sf_env_symbol_count(env));
  for (int i = 0; i < sf_env_symbol_count(env); i++) {
    plan->symbols[i].stage = -1;
    SF_PUSH(plan->arena, plan->binder->symbols, sf_env_symbol(env, i).name);
  }
  plan->unbound = SF_NEW(plan->arena, int, sf_env_condition_count(env));
  for (int i = 0; i < sf_env_condition_count(env); i++) {
    SF_PUSH(plan->arena, plan->binder->tests, (sf_test){0});
    sf_sym_each_symbol(env, sf_env_condition(env, i).condition, wait_for, &(test_reader){plan, i});
    if (!plan->unbound[i]) SF_PUSH(plan->arena, last_stage(plan)->tests, i);
  }
}

static void add_arguments(sf_bind_plan *plan, bool are_strides) {
  sf_port port;
  for (int i = 0; sf_graph_input(plan->graph, i, &port); i++) {
    size_t offset = sizeof(sf_datum) * (size_t)i;
    if (!are_strides)
      SF_PUSH(plan->arena, plan->binder->arguments,
              (sf_expected){port.name, port.kind == SF_PORT_TENSOR, port.is_updated, port.dtype,
                            port.rank});
    add_axes(plan, offset + offsetof(sf_datum, tensor), i, port.rank,
             are_strides ? port.strides : port.sizes, are_strides);
    if (port.kind == SF_PORT_SIZE && !are_strides)
      add_field(plan, port.size,
                (sf_field){.offset = offset + offsetof(sf_datum, scalar),
                           .kind = SF_FIELD_VALUE,
                           .position = i});
  }
}

static void add_number_test(sf_bind_plan *plan, const sf_node *check) {
  const sf_graph *graph = plan->graph;
  sf_number_nodes nodes;
  sf_find_number_nodes(graph, check->operands[1], &nodes);
  sf_number_test test = {.reason = check->check.reason};
  for (int i = 0; i < nodes.count; i++) {
    const sf_node *node = sf_node_of(graph, nodes.values[i]);
    sf_number_step step = {.op = node->op, .to = node->dtype};
    for (int k = 0; k < node->operand_count; k++) {
      step.operands[k] = sf_position_among(&nodes, node->operands[k]);
      step.from = sf_value_dtype(graph, node->operands[k]);
    }
    if (node->op == SF_OP_CONSTANT) step.source = node->constant;
    if (node->op == SF_OP_SCALAR) step.source.integer = node->memory.position;
    if (node->op == SF_OP_SIZE)
      step.source.integer = sf_sym_code_slot(plan->binder->code, node->size);
    SF_PUSH(plan->arena, test.steps, step);
  }
  SF_PUSH(plan->arena, plan->binder->number_tests, test);
}

/* Looks for a symbol that has no value when the node at `position` runs. */
typedef struct {
  const sf_env *env;
  const int *sources;
  int position, missing;
} search;

static void search_symbol(void *context, int symbol) {
  search *state = context;
  int source = state->sources[symbol];
  if (source == SF_NEVER_BOUND || source > state->position) state->missing = symbol;
}

static void search_size(void *context, sf_sym size) {
  sf_sym_each_symbol(((search *)context)->env, size, search_symbol, context);
}

static sf_status check_all_bound(sf_arena *arena, const sf_graph *graph, sf_error *err) {
  const bool *live = sf_live_nodes(arena, graph);
  search state = {graph->env, sf_symbol_sources(arena, graph), SF_BY_ARGUMENT, -1};
  for (int i = 0; i < graph->parameters.count; i++)
    if (!graph->parameters.items[i].value.id) search_size(&state, graph->parameters.items[i].size);
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    state.position = node->op == SF_OP_INPUT ? SF_BY_ARGUMENT : i;
    if (live[i]) sf_node_each_size(node, search_size, &state);
    state.position = i - 1;
    for (int k = 0; live[i] && node->op == SF_OP_CALL && k < node->call->size_count; k++)
      search_size(&state, node->call->sizes[k]);
  }
  state.position = graph->nodes.count;
  for (int i = 0; i < graph->outcomes.count; i++)
    sf_outcome_each_size(&graph->outcomes.items[i], search_size, &state);
  if (state.missing < 0) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID,
                 "the symbol '%s' is used before anything gives it a value. Make it, by itself, a "
                 "size of some input, or pass it as a size input.",
                 sf_env_symbol(graph->env, state.missing).name);
}

sf_status sf_start_bind_plan(sf_arena *arena, const sf_graph *graph, sf_bind_plan *plan,
                             sf_error *err) {
  SF_TRY(check_all_bound(arena, graph, err));
  *plan = (sf_bind_plan){SF_NEW(arena, sf_binder, 1), arena, graph, NULL, NULL};
  plan->binder->code = sf_sym_code_create(arena, graph->env);
  start_stage(plan, NULL);
  read_environment(plan);
  add_arguments(plan, false);
  add_arguments(plan, true);
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    if (node->op == SF_OP_CHECKED && node->check.is_on_host) add_number_test(plan, node);
  }
  finish_stage(plan);
  return SF_OK;
}

typedef struct {
  const sf_bind_plan *plan;
  bool found;
} unbound_search;

static void find_unbound(void *context, sf_sym size) {
  unbound_search *state = context;
  const sf_env *env = state->plan->graph->env;
  state->found |= sf_sym_is_symbol(env, size) &&
                  state->plan->symbols[sf_sym_symbol_position(env, size)].stage < 0;
}

static void add_results(sf_bind_plan *plan, const sf_call_spec *call, bool are_strides) {
  for (int i = 0; i < call->result_count; i++) {
    const sf_result_type *result = &call->results[i];
    add_axes(plan, sizeof(sf_tensor) * (size_t)i, i, result->rank,
             are_strides ? result->strides : result->sizes, are_strides);
  }
}

bool sf_defines_symbols(const sf_bind_plan *plan, sf_value node) {
  unbound_search state = {plan, false};
  sf_node_each_size(sf_node_of(plan->graph, node), find_unbound, &state);
  return state.found;
}

int sf_plan_stage(sf_bind_plan *plan, sf_value node) {
  const sf_node *source = sf_node_of(plan->graph, node);
  if (!sf_defines_symbols(plan, node)) return 0;
  start_stage(plan, source);
  if (source->op == SF_OP_ITEM) {
    add_field(plan, source->size, (sf_field){.kind = SF_FIELD_VALUE});
  } else {
    add_results(plan, source->call, false);
    add_results(plan, source->call, true);
  }
  finish_stage(plan);
  return plan->binder->stages.count - 1;
}

typedef struct {
  const sf_bind_plan *plan;
  bool is_known;
} known_search;

static void note_known(void *context, int position) {
  known_search *state = context;
  state->is_known &= state->plan->symbols[position].stage >= 0;
}

bool sf_is_bound(const sf_bind_plan *plan, sf_sym size) {
  known_search state = {plan, true};
  sf_sym_each_symbol(plan->graph->env, size, note_known, &state);
  return state.is_known;
}
