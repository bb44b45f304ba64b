#include "graph/copy.h"

void sf_copy_inputs(sf_graph *to, const sf_graph *from, sf_value *values) {
  for (int i = 0; i < from->parameters.count; i++) {
    const sf_parameter *parameter = &from->parameters.items[i];
    const sf_node *node = sf_node_of(from, parameter->value);
    if (!parameter->value.id)
      sf_size_input(to, parameter->name, parameter->size);
    else if (node->op == SF_OP_SCALAR)
      values[parameter->value.id] = sf_scalar_input(to, parameter->name, node->dtype);
    else
      values[parameter->value.id] =
          sf_input(to, parameter->name, node->dtype, node->rank, node->sizes, node->memory.strides);
  }
}

sf_value sf_copy_node(sf_graph *to, sf_arena *scratch, const sf_node *node,
                      const sf_value *values) {
  sf_value *operands = SF_NEW(scratch, sf_value, node->operand_count);
  for (int i = 0; i < node->operand_count; i++) operands[i] = values[node->operands[i].id];
  sf_node copy = *node;
  copy.operands = operands;
  return sf_add_node(to, &copy);
}

void sf_copy_outputs(sf_graph *to, const sf_graph *from, const sf_value *values) {
  for (int i = 0; i < from->outcomes.count; i++) {
    sf_outcome outcome = from->outcomes.items[i];
    outcome.value = values[outcome.value.id];
    sf_add_outcome(to, &outcome);
  }
  for (int i = 0; i < from->write_backs.count; i++) {
    sf_write_back written = from->write_backs.items[i];
    sf_update(to, values[written.input.id], values[written.value.id]);
  }
}

static sf_status copy_live_nodes(sf_graph *to, const sf_graph *from, sf_followed followed,
                                 sf_arena *scratch, sf_error *err) {
  const bool *live = sf_live_nodes(scratch, from);
  sf_value *values = SF_NEW(scratch, sf_value, from->nodes.count);
  sf_copy_inputs(to, from, values);
  for (int i = 1; i < from->nodes.count && to->error.status == SF_OK; i++) {
    if (!live[i] || values[i].id) continue;
    values[i] = sf_copy_node(to, scratch, &from->nodes.items[i], values);
    if (followed.recast) values[i] = followed.recast(to, values[i]);
  }
  sf_copy_outputs(to, from, values);
  for (int i = 0; i < followed.count; i++) *followed.values[i] = values[followed.values[i]->id];
  return sf_graph_usable(to, err);
}

static sf_status rescued_copy(sf_graph *to, const sf_graph *from, sf_followed followed,
                              sf_arena *scratch, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, copy_live_nodes(to, from, followed, scratch, err), sf_out_of_memory(err));
  return status;
}

static sf_status copy_graph(const sf_graph *from, sf_env *env, bool rewrites, sf_followed followed,
                            sf_graph **out_graph, sf_error *err) {
  sf_graph *to = sf_graph_create(env);
  if (!to) return sf_out_of_memory(err);
  to->is_literal = !rewrites;
  sf_arena scratch = {0};
  sf_status status = rescued_copy(to, from, followed, &scratch, err);
  sf_arena_free(&scratch);
  to->is_literal = false;
  if (status == SF_OK)
    *out_graph = to;
  else
    sf_graph_destroy(to);
  return status;
}

/* The first copy rewrites again, with every fact now known. The second drops what that killed. */
sf_status sf_graph_simplified(const sf_graph *graph, sf_followed followed, sf_graph **out_graph,
                              sf_error *err) {
  SF_TRY(sf_graph_usable(graph, err));
  sf_env *env = sf_env_clone(graph->env);
  if (!env) return sf_out_of_memory(err);
  sf_graph *rewritten = NULL;
  sf_status status = copy_graph(graph, env, true, followed, &rewritten, err);
  followed.recast = NULL;
  if (status == SF_OK) status = copy_graph(rewritten, env, false, followed, out_graph, err);
  sf_graph_destroy(rewritten);
  sf_env_release(env);
  return status;
}
