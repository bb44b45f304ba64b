/* gradient.c: the backward walk that carries gradients from results to operands. */
#include "graph/gradient.h"
#include "graph/products/products.h"

static sf_value cut(sf_graph *graph, sf_value x, sf_value path) {
  const sf_node *from = sf_node_of(graph, x);
  sf_node node = sf_node_on(graph, SF_OP_COPY, &x, from->rank, from->sizes);
  node.path = path;
  /* The copy is the barrier. Only when the graph is compiled may the rewrites remove it. */
  bool was_literal = graph->is_literal;
  graph->is_literal = true;
  sf_value copy = sf_add_node(graph, &node);
  graph->is_literal = was_literal;
  return copy;
}

sf_value sf_detach(sf_graph *graph, sf_value x) {
  const sf_node *from = sf_operand(graph, "detach", x);
  if (!from) return sf_no_value();
  bool is_detached = (from->op == SF_OP_COPY && !from->path.id) || !sf_is_float(from->dtype);
  return is_detached ? x : cut(graph, x, sf_no_value());
}

sf_value sf_redirect_gradient(sf_graph *graph, sf_value x, sf_value path) {
  const char *who = "a gradient's path";
  const sf_node *from = sf_operand(graph, who, x), *to = sf_operand(graph, who, path);
  if (!from || !to || !sf_same_dtype(graph, who, from->dtype, to->dtype)) return sf_no_value();
  path = sf_broadcast(graph, who, path, from->rank, from->sizes);
  return path.id ? cut(graph, x, path) : path;
}

static bool passes_gradients(const sf_node *node) {
  return sf_has_results(node) ||
         (node->op != SF_OP_COPY && node->op != SF_OP_BITCAST && sf_is_float(node->dtype));
}

static bool *varying_nodes(sf_arena *arena, const sf_graph *graph, int count, const sf_value *xs) {
  bool *varies = SF_NEW(arena, bool, graph->nodes.count);
  for (int i = 0; i < count; i++) varies[xs[i].id] = true;
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    if (node->op == SF_OP_COPY) varies[i] |= varies[node->path.id];
    for (int k = 0; passes_gradients(node) && k < node->operand_count; k++)
      varies[i] |= varies[node->operands[k].id];
  }
  return varies;
}

static sf_status check_values(const sf_graph *graph, const char *what, int count,
                              const sf_value *values, bool must_be_float, sf_error *err) {
  if (count < 0 || (count && !values))
    return sf_fail(err, SF_ERR_INVALID, "gradients: the %s are NULL or their count is negative",
                   what);
  for (int i = 0; i < count; i++) {
    if (!values[i].id || values[i].id >= (uint32_t)graph->nodes.count)
      return sf_fail(err, SF_ERR_INVALID, "gradients: %s[%d] is not a value of this graph", what,
                     i);
    sf_dtype dtype = sf_value_dtype(graph, values[i]);
    if (must_be_float && !sf_is_float(dtype))
      return sf_fail(err, SF_ERR_DTYPE, "gradients: %s[%d] is %s. Only floats have gradients.",
                     what, i, sf_dtype_name(dtype));
  }
  return SF_OK;
}

typedef struct {
  int y_count, x_count;
  const sf_value *ys, *seeds, *are_given, *xs;
  const sf_call_rule *rule;
} request;

static sf_value unmasked(sf_graph *graph, sf_adjoint adjoint) {
  if (!adjoint.mask.id) return adjoint.value;
  return sf_select(graph, adjoint.mask, adjoint.value, sf_number_like(graph, adjoint.value, 0));
}

static sf_value either(sf_graph *graph, sf_value a, sf_value b) {
  return a.id && b.id ? sf_binary(graph, SF_OP_OR, a, b) : sf_no_value();
}

void sf_add_gradient(sf_differentiation *state, sf_value x, sf_adjoint adjoint) {
  if (!state->varies[x.id] || !adjoint.value.id) return;
  sf_graph *graph = state->graph;
  sf_adjoint *sum = &state->adjoints[x.id];
  adjoint.value = sf_cast(graph, adjoint.value, sf_wide_dtype(sf_value_dtype(graph, x)));
  sf_value *reached = &state->reached[x.id];
  if (sum->value.id && reached->id != state->is_reached.id) {
    sum->value = unmasked(graph, (sf_adjoint){sum->value, *reached});
    adjoint.value = unmasked(graph, (sf_adjoint){adjoint.value, state->is_reached});
    *reached = either(graph, *reached, state->is_reached);
  }
  if (!sum->value.id) {
    *sum = adjoint;
    *reached = state->is_reached;
  } else if (sum->mask.id == adjoint.mask.id) {
    sum->value = sf_binary(graph, SF_OP_ADD, sum->value, adjoint.value);
  } else {
    sum->value = sf_binary(graph, SF_OP_ADD, unmasked(graph, *sum), unmasked(graph, adjoint));
    sum->mask = either(graph, sum->mask, adjoint.mask);
  }
}

/* The whole gradient of x, in its own dtype, or the null value. */
static sf_value finished(const sf_differentiation *state, sf_value x) {
  sf_graph *graph = state->graph;
  sf_adjoint adjoint = state->adjoints[x.id];
  if (!adjoint.value.id) return sf_no_value();
  return sf_cast(graph, unmasked(graph, adjoint), sf_value_dtype(graph, x));
}

/* The nodes of a call's or a product's results, and the gradients that have reached them. */
typedef struct {
  sf_value *values, *gradients;
} results;

static void differentiate_product(sf_differentiation *state, const sf_node *node, results made) {
  sf_product_parts parts = sf_parts_of(node);
  sf_value values[SF_MAX_PRODUCT_RESULTS] = {0}, given[SF_MAX_PRODUCT_RESULTS] = {0};
  sf_value found[SF_MAX_PRODUCT_OPERANDS] = {0};
  uint32_t wanted = 0;
  SF_EACH_BIT (slot, parts.product.results) {
    values[slot] = *made.values++;
    given[slot] = *made.gradients++;
  }
  SF_EACH_BIT (slot, parts.product.operands)
    wanted |= (uint32_t)state->varies[parts.operands[slot].id] << slot;
  sf_differentiate_product(state->graph, &parts, wanted, values, given, found);
  SF_EACH_BIT (slot, wanted)
    sf_add_gradient(state, parts.operands[slot], (sf_adjoint){found[slot], {0}});
}

static sf_status differentiate_call(sf_differentiation *state, const sf_node *node,
                                    const sf_value *result_gradients, const sf_call_rule *rule,
                                    sf_error *err) {
  if (!rule || !rule->differentiate)
    return sf_fail(err, SF_ERR_INVALID,
                   "a gradient passes through the call %s. Give a rule for calls, or detach its "
                   "results.",
                   node->call->name);
  int count = node->operand_count;
  bool *wanted = SF_NEW(state->arena, bool, count);
  sf_value *gradients = SF_NEW(state->arena, sf_value, count);
  for (int i = 0; i < count; i++) wanted[i] = state->varies[node->operands[i].id];
  SF_TRY(rule->differentiate(rule->context, node->call->token, count, node->operands, wanted,
                             node->call->result_count, result_gradients, gradients, err));
  for (int i = 0; i < count; i++) {
    if (!gradients[i].id) continue;
    const sf_node *operand = sf_node_of(state->graph, node->operands[i]);
    sf_value whole =
        sf_broadcast(state->graph, node->call->name, gradients[i], operand->rank, operand->sizes);
    sf_add_gradient(state, node->operands[i], (sf_adjoint){whole, {0}});
  }
  return SF_OK;
}

/* For each node; none has gradients yet. */
static results *find_results(sf_arena *arena, const sf_graph *graph) {
  results *made = SF_NEW(arena, results, graph->nodes.count);
  for (uint32_t id = 1; id < (uint32_t)graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    if (sf_has_results(node)) made[id].values = SF_NEW(arena, sf_value, node->call->result_count);
    if (node->op == SF_OP_RESULT) made[node->operands[0].id].values[node->memory.position].id = id;
  }
  return made;
}

static sf_status walk_back(sf_arena *arena, sf_graph *graph, const request *asked,
                           sf_value *out_gradients, sf_error *err) {
  int count = graph->nodes.count;
  sf_differentiation state = {.graph = graph,
                              .arena = arena,
                              .varies = varying_nodes(arena, graph, asked->x_count, asked->xs),
                              .adjoints = SF_NEW(arena, sf_adjoint, count),
                              .reached = SF_NEW(arena, sf_value, count)};
  results *made = find_results(arena, graph);
  for (int i = 0; i < asked->y_count; i++) {
    const sf_node *y = sf_node_of(graph, asked->ys[i]);
    sf_value seed = sf_broadcast(graph, "a gradient's seed", asked->seeds[i], y->rank, y->sizes);
    if (asked->are_given) state.is_reached = asked->are_given[i];
    sf_add_gradient(&state, asked->ys[i], (sf_adjoint){seed, {0}});
  }
  for (sf_value y = {(uint32_t)count - 1}; y.id && graph->error.status == SF_OK; y.id--) {
    sf_node node = *sf_node_of(graph, y);
    sf_adjoint adjoint = state.adjoints[y.id];
    state.is_reached = state.reached[y.id];
    if (made[y.id].gradients && sf_is_product(&node))
      differentiate_product(&state, &node, made[y.id]);
    else if (made[y.id].gradients)
      SF_TRY(differentiate_call(&state, &node, made[y.id].gradients, asked->rule, err));
    if (node.op == SF_OP_COPY) sf_add_gradient(&state, node.path, adjoint);
    if (!adjoint.value.id || !node.operand_count || !passes_gradients(&node)) continue;
    if (node.op == SF_OP_RESULT) {
      sf_value call = node.operands[0];
      if (!state.varies[call.id]) continue;
      state.reached[call.id] = made[call.id].gradients
                                   ? either(graph, state.reached[call.id], state.is_reached)
                                   : state.is_reached;
      if (!made[call.id].gradients)
        made[call.id].gradients =
            SF_NEW(arena, sf_value, sf_node_of(graph, call)->call->result_count);
      made[call.id].gradients[node.memory.position] = finished(&state, y);
    } else if (sf_op_describe(node.op)->flags & SF_POINTWISE) {
      sf_differentiate_pointwise(&state, y, &node, adjoint);
    } else {
      sf_differentiate_movement(&state, y, &node, unmasked(graph, adjoint));
    }
  }
  for (int i = 0; i < asked->x_count; i++) out_gradients[i] = finished(&state, asked->xs[i]);
  return sf_graph_status(graph, err);
}

static sf_status rescued_walk(sf_arena *arena, sf_graph *graph, const request *asked,
                              sf_value *out_gradients, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, walk_back(arena, graph, asked, out_gradients, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_optional_gradients(sf_graph *graph, int y_count, const sf_value *ys,
                                const sf_value *seeds, const sf_value *are_given, int x_count,
                                const sf_value *xs, const sf_call_rule *rule,
                                sf_value *out_gradients, sf_error *err) {
  request asked = {y_count, x_count, ys, seeds, are_given, xs, rule};
  SF_TRY(sf_graph_usable(graph, err));
  SF_TRY(check_values(graph, "ys", y_count, ys, false, err));
  SF_TRY(check_values(graph, "xs", x_count, xs, true, err));
  SF_TRY(check_values(graph, "seeds", y_count, seeds, true, err));
  if (are_given) SF_TRY(check_values(graph, "are_given", y_count, are_given, false, err));
  sf_arena arena = {0};
  sf_status status = rescued_walk(&arena, graph, &asked, out_gradients, err);
  sf_arena_free(&arena);
  return status;
}

sf_status sf_gradients(sf_graph *graph, int y_count, const sf_value *ys, const sf_value *seeds,
                       int x_count, const sf_value *xs, const sf_call_rule *rule,
                       sf_value *out_gradients, sf_error *err) {
  return sf_optional_gradients(graph, y_count, ys, seeds, NULL, x_count, xs, rule, out_gradients,
                               err);
}
