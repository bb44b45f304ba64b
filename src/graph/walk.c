/* walk.c: what a node holds, where symbols get their values, and which nodes matter. */
#include "graph/graph.h"

static void each(const sf_sym *sizes, int count, sf_size_visitor *visit, void *context) {
  for (int i = 0; i < count; i++) visit(context, sizes[i]);
}

static void each_result_size(const sf_call_spec *call, sf_size_visitor *visit, void *context) {
  for (int i = 0; i < call->result_count; i++) {
    each(call->results[i].sizes, call->results[i].rank, visit, context);
    each(call->results[i].strides, call->results[i].rank, visit, context);
  }
}

void sf_node_each_size(const sf_node *node, sf_size_visitor *visit, void *context) {
  each(node->sizes, node->rank, visit, context);
  switch (node->op) {
  case SF_OP_SIZE:
  case SF_OP_ITEM: visit(context, node->size); break;
  case SF_OP_PAD: each(node->before, node->rank, visit, context); break;
  case SF_OP_SLICE:
    each(node->slice.start, node->rank, visit, context);
    each(node->slice.step, node->rank, visit, context);
    break;
  case SF_OP_INPUT:
  case SF_OP_RESULT:
  case SF_OP_LAYOUT:
  case SF_OP_STRIDED:
    each(node->memory.strides, node->rank, visit, context);
    visit(context, node->memory.offset);
    break;
  default: break;
  }
  if (!sf_has_results(node)) return;
  each(node->call->sizes, node->call->size_count, visit, context);
  each_result_size(node->call, visit, context);
}

void sf_outcome_each_size(const sf_outcome *outcome, sf_size_visitor *visit, void *context) {
  each(outcome->sizes, outcome->rank, visit, context);
  if (outcome->strides) each(outcome->strides, outcome->rank, visit, context);
  if (outcome->kind != SF_OUT_TENSOR) visit(context, outcome->size);
}

typedef struct {
  const sf_env *env;
  int *sources;
  int source;
} claim;

static void claim_symbol(void *context, sf_sym size) {
  const claim *by = context;
  if (!sf_sym_is_symbol(by->env, size)) return;
  int *source = &by->sources[sf_sym_symbol_position(by->env, size)];
  if (*source == SF_NEVER_BOUND) *source = by->source;
}

int *sf_symbol_sources(sf_arena *arena, const sf_graph *graph) {
  int count = sf_env_symbol_count(graph->env);
  claim by = {graph->env, SF_NEW(arena, int, count), SF_BY_ARGUMENT};
  for (int i = 0; i < count; i++) by.sources[i] = SF_NEVER_BOUND;
  for (int i = 0; i < graph->parameters.count; i++) {
    const sf_parameter *parameter = &graph->parameters.items[i];
    if (parameter->value.id)
      sf_node_each_size(sf_node_of(graph, parameter->value), claim_symbol, &by);
    else
      claim_symbol(&by, parameter->size);
  }
  for (by.source = 1; by.source < graph->nodes.count; by.source++) {
    const sf_node *node = &graph->nodes.items[by.source];
    if (node->op == SF_OP_ITEM) claim_symbol(&by, node->size);
    if (sf_has_results(node)) each_result_size(node->call, claim_symbol, &by);
  }
  return by.sources;
}

bool *sf_root_nodes(sf_arena *arena, const sf_graph *graph) {
  bool *live = SF_NEW(arena, bool, graph->nodes.count);
  const int *sources = sf_symbol_sources(arena, graph);
  for (int i = 0; i < sf_env_symbol_count(graph->env); i++)
    if (sources[i] > 0) live[sources[i]] = true;
  for (int i = 0; i < graph->parameters.count; i++)
    live[graph->parameters.items[i].value.id] = true;
  for (int i = 0; i < graph->outcomes.count; i++) live[graph->outcomes.items[i].value.id] = true;
  for (int i = 0; i < graph->write_backs.count; i++)
    live[graph->write_backs.items[i].value.id] = true;
  for (int i = 1; i < graph->nodes.count; i++) live[i] |= sf_has_effects(&graph->nodes.items[i]);
  live[0] = false;
  return live;
}

bool *sf_live_nodes(sf_arena *arena, const sf_graph *graph) {
  bool *live = sf_root_nodes(arena, graph);
  for (int i = graph->nodes.count - 1; i > 0; i--) {
    const sf_node *node = &graph->nodes.items[i];
    for (int k = 0; live[i] && k < node->operand_count; k++) live[node->operands[k].id] = true;
  }
  return live;
}

double sf_estimated_bytes(const sf_graph *graph, sf_value value) {
  const sf_node *node = sf_node_of(graph, value);
  double bytes = sf_dtype_bytes(node->dtype);
  for (int i = 0; i < node->rank; i++)
    bytes *= (double)sf_max(sf_sym_estimate(graph->env, node->sizes[i]), 1);
  return bytes;
}
