/* build_checks.c: conditions that a run tests, in a kernel or on the host. */
#include "graph/build.h"
#include "graph/rewrite.h"

typedef struct {
  const sf_graph *graph;
  bool is_known;
} symbol_search;

static void note_symbol(void *context, int position) {
  symbol_search *search = context;
  sf_sym symbol = sf_env_symbol(search->graph->env, position).symbol;
  const int64_t *when = sf_map_get(&search->graph->bound, &symbol, sizeof symbol);
  search->is_known &= !when || *when == SF_BOUND_BY_ARGUMENT;
}

static bool is_number(const sf_graph *graph, const sf_node *node) {
  symbol_search search = {graph, true};
  if (node->op == SF_OP_SIZE) sf_sym_each_symbol(graph->env, node->size, note_symbol, &search);
  return search.is_known && !node->rank &&
         (node->op == SF_OP_SIZE || node->op == SF_OP_SCALAR || node->op == SF_OP_CONSTANT ||
          (sf_op_describe(node->op)->flags & SF_POINTWISE && node->op != SF_OP_CHECKED));
}

int sf_position_among(const sf_number_nodes *nodes, sf_value x) {
  for (int i = 0; i < nodes->count; i++)
    if (nodes->values[i].id == x.id) return i;
  return -1;
}

static bool collect(const sf_graph *graph, sf_value x, int depth, sf_number_nodes *nodes) {
  const sf_node *node = sf_node_of(graph, x);
  if (sf_position_among(nodes, x) >= 0) return true;
  if (depth == SF_MAX_NUMBER_STEPS || !is_number(graph, node)) return false;
  for (int i = 0; i < node->operand_count; i++)
    if (!collect(graph, node->operands[i], depth + 1, nodes)) return false;
  if (nodes->count == SF_MAX_NUMBER_STEPS) return false;
  nodes->values[nodes->count++] = x;
  return true;
}

bool sf_find_number_nodes(const sf_graph *graph, sf_value x, sf_number_nodes *out_nodes) {
  out_nodes->count = 0;
  return collect(graph, x, 0, out_nodes);
}

static sf_value add_check(sf_graph *graph, sf_value x, sf_value condition, const char *reason,
                          bool is_on_host) {
  const sf_node *from = sf_node_of(graph, x);
  sf_value operands[] = {x, sf_broadcast(graph, "checked", condition, from->rank, from->sizes)};
  sf_node node =
      sf_node_on(graph, SF_OP_CHECKED, operands, sf_value_rank(graph, x), sf_value_sizes(graph, x));
  node.operand_count = 2;
  node.check.reason = reason;
  node.check.is_on_host = is_on_host;
  return sf_add_node(graph, &node);
}

/* One value that stands for all of a condition's elements, if there is one. None is false in an
 * empty condition. */
static sf_value as_one_value(sf_graph *graph, sf_value condition) {
  sf_value single = sf_repeated_value(graph, condition);
  const sf_node *node = sf_node_of(graph, condition);
  if (!single.id || !node->rank) return single;
  sf_sym count = sf_element_count(graph, node->rank, node->sizes);
  sf_value is_empty = sf_size_value(graph, sf_sym_eq(graph->env, count, sf_sym_int(graph->env, 0)));
  return sf_binary(graph, SF_OP_OR, single, sf_cast(graph, is_empty, SF_BOOL));
}

sf_value sf_checked(sf_graph *graph, sf_value x, sf_value condition, const char *reason) {
  if (!sf_operand(graph, "checked", x) || !sf_operand(graph, "checked", condition))
    return sf_no_value();
  if (!reason) return sf_refuse(graph, SF_ERR_INVALID, "checked: the reason is NULL. Give one.");
  if (sf_value_dtype(graph, condition) != SF_BOOL)
    return sf_refuse(graph, SF_ERR_DTYPE,
                     "checked: the condition is %s, not bool. Compare it with zero.",
                     sf_dtype_name(sf_value_dtype(graph, condition)));
  sf_value single = as_one_value(graph, condition);
  const sf_node *node = sf_node_of(graph, single);
  if (node->op == SF_OP_CONSTANT)
    return node->constant.integer ? x : sf_refuse(graph, SF_ERR_DOMAIN, "%s", reason);
  if (!single.id || !sf_find_number_nodes(graph, single, &(sf_number_nodes){0}))
    return add_check(graph, x, condition, reason, false);
  return add_check(graph, single, single, reason, true).id ? x : sf_no_value();
}
