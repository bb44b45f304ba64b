#include "graph/copy.h"
#include "graph/entropy.h"
#include "graph/products/products.h"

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

/* A copy in which products are replaced, so that their results may no longer be in memory. */
typedef struct {
  sf_graph *to;
  const sf_graph *from;
  sf_followed followed;
  sf_arena *scratch;
  sf_value *values;
  sf_value **results; /* for each product, in order */
  bool *is_returned;
  const bool *is_live;
} copier;

static bool is_replaced(const copier *self, sf_value x) {
  const sf_node *node = sf_node_of(self->from, x);
  if (node->op != SF_OP_RESULT || !self->results[node->operands[0].id]) return false;
  const sf_node *copy = sf_node_of(self->to, self->values[x.id]);
  return copy->op != SF_OP_RESULT || memcmp(copy->memory.strides, node->memory.strides,
                                            sizeof(sf_sym) * (size_t)node->rank) != 0;
}

static bool had_open_strides(const copier *self, sf_value result) {
  const sf_node *product = sf_node_of(self->from, sf_node_of(self->from, result)->operands[0]);
  return product->library_call->product.has_open_strides;
}

/* The copy of x, for a user that counts on its strides. */
static sf_value laid_out(const copier *self, sf_value x) {
  if (!is_replaced(self, x) || had_open_strides(self, x)) return self->values[x.id];
  return sf_layout(self->to, self->values[x.id], sf_node_of(self->from, x)->memory.strides);
}

static void lower_product(copier *self, const sf_node *node, int position) {
  sf_product_parts parts = sf_parts_of(node);
  sf_value made[SF_MAX_PRODUCT_RESULTS] = {0};
  SF_EACH_BIT (slot, parts.product.operands)
    parts.operands[slot] = self->values[parts.operands[slot].id];
  const sf_followed *by = &self->followed;
  sf_copying copying = {self->to, self->from, self->scratch, self->is_live, self->values};
  if (!by->fuse_product || !by->fuse_product(by->context, &copying, position, made))
    by->lower_product(by->context, self->to, &parts, self->is_returned[position], made);
  sf_value *results = self->results[position] =
      SF_NEW(self->scratch, sf_value, node->call->result_count);
  SF_EACH_BIT (slot, parts.product.results) *results++ = made[slot];
}

static sf_value copy_of(copier *self, int position) {
  const sf_node *node = &self->from->nodes.items[position];
  if (sf_is_product(node) && self->followed.lower_product) {
    lower_product(self, node, position);
    return sf_no_value();
  }
  if (node->op == SF_OP_RESULT && self->results[node->operands[0].id])
    return self->results[node->operands[0].id][node->memory.position];
  if (node->op != SF_OP_CALL && node->op != SF_OP_STRIDED)
    return sf_copy_node(self->to, self->scratch, node, self->values);
  sf_node copy = *node;
  sf_value *operands = SF_NEW(self->scratch, sf_value, node->operand_count);
  for (int i = 0; i < node->operand_count; i++) operands[i] = laid_out(self, node->operands[i]);
  copy.operands = operands;
  return sf_add_node(self->to, &copy);
}

static bool *returned_calls(sf_arena *arena, const sf_graph *graph) {
  bool *is_returned = SF_NEW(arena, bool, graph->nodes.count);
  for (int i = 0; i < graph->outcomes.count; i++) {
    const sf_node *node = sf_node_of(graph, graph->outcomes.items[i].value);
    while (node->op == SF_OP_RESHAPE) node = sf_node_of(graph, node->operands[0]);
    if (node->op == SF_OP_RESULT) is_returned[node->operands[0].id] = true;
  }
  return is_returned;
}

static sf_status copy_live_nodes(sf_graph *to, const sf_graph *from, sf_followed followed,
                                 sf_arena *scratch, sf_error *err) {
  const bool *live = sf_live_nodes(scratch, from);
  sf_value *values = SF_NEW(scratch, sf_value, from->nodes.count);
  copier self = {to,
                 from,
                 followed,
                 scratch,
                 values,
                 SF_NEW(scratch, sf_value *, from->nodes.count),
                 returned_calls(scratch, from),
                 live};
  sf_copy_inputs(to, from, values);
  for (int i = 1; i < from->nodes.count && to->error.status == SF_OK; i++) {
    if (!live[i] || values[i].id) continue;
    values[i] = copy_of(&self, i);
    /* A schedule by hand names the tensors as they were written. */
    if (!to->is_literal && !followed.count) values[i] = sf_regrouped_entropy(to, values[i]);
    if (followed.recast) values[i] = followed.recast(to, values[i]);
  }
  sf_copy_outputs(to, from, values);
  /* No library is there to choose the open strides of what is generated. */
  for (int i = 0; i < to->outcomes.count; i++) {
    sf_value x = from->outcomes.items[i].value;
    const sf_sym **strides = &to->outcomes.items[i].strides;
    const sf_node *node = sf_node_of(from, x);
    if (*strides && is_replaced(&self, x) && had_open_strides(&self, x) &&
        sf_sym_same(**strides, node->memory.strides[0]))
      *strides = NULL;
  }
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
