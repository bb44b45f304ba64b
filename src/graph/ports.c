/* ports.c: a graph's inputs and outputs, as its callers see them. */
#include "graph/graph.h"

int sf_graph_input_count(const sf_graph *graph) { return graph->parameters.count; }
int sf_graph_output_count(const sf_graph *graph) { return graph->outcomes.count; }

static sf_port size_port(const char *name, sf_sym size) {
  return (sf_port){.kind = SF_PORT_SIZE, .name = name, .dtype = SF_INT64, .size = size};
}

bool sf_graph_input(const sf_graph *graph, int position, sf_port *out_port) {
  if (position < 0 || position >= graph->parameters.count) return false;
  const sf_parameter *parameter = &graph->parameters.items[position];
  const sf_node *node = sf_node_of(graph, parameter->value);
  if (!parameter->value.id)
    *out_port = size_port(parameter->name, parameter->size);
  else
    *out_port = (sf_port){.kind = node->op == SF_OP_INPUT ? SF_PORT_TENSOR : SF_PORT_SCALAR,
                          .name = parameter->name,
                          .dtype = node->dtype,
                          .rank = node->rank,
                          .sizes = node->sizes,
                          .strides = node->memory.strides,
                          .is_updated = parameter->write_back != 0};
  return true;
}

static sf_dtype outcome_dtype(const sf_graph *graph, const sf_outcome *outcome) {
  while (outcome->kind == SF_OUT_RESULT_VIEW) outcome = &graph->outcomes.items[outcome->base];
  bool is_view = outcome->kind == SF_OUT_INPUT_VIEW;
  return sf_value_dtype(graph,
                        is_view ? graph->parameters.items[outcome->base].value : outcome->value);
}

bool sf_graph_output(const sf_graph *graph, int position, sf_port *out_port) {
  if (position < 0 || position >= graph->outcomes.count) return false;
  const sf_outcome *outcome = &graph->outcomes.items[position];
  if (outcome->kind == SF_OUT_SIZE)
    *out_port = size_port(outcome->name, outcome->size);
  else
    *out_port = (sf_port){.kind = SF_PORT_TENSOR,
                          .name = outcome->name,
                          .dtype = outcome_dtype(graph, outcome),
                          .rank = outcome->rank,
                          .sizes = outcome->sizes,
                          .strides = outcome->strides};
  return true;
}
