/* rewrite.h: the rules that sf_add_node tries on every new node.
 *
 * No rule changes a result, NaN and -0 included. Each looks a fixed distance into operands that are
 * already rewritten, so its cost does not grow with the graph. Expands move towards the outputs, so
 * that work is done on the smaller shape. A rule returns whether it applied; its result is null
 * after an error. */
#ifndef SF_REWRITE_H
#define SF_REWRITE_H

#include "graph/build.h"

bool sf_rewrite_pointwise(sf_graph *graph, const sf_node *node, sf_value *out_value);

static inline bool sf_becomes(sf_value *out_value, sf_value value) {
  *out_value = value;
  return true;
}

/* The value that x is an expand of, or x. */
static inline sf_value sf_unexpanded(const sf_graph *graph, sf_value x) {
  const sf_node *node = sf_node_of(graph, x);
  return node->op == SF_OP_EXPAND ? node->operands[0] : x;
}

/* The rank-0 value that x repeats, or null. */
sf_value sf_repeated_value(const sf_graph *graph, sf_value x);
/* x as a value of the node's shape; x has rank 0, or the node's rank and literal 1s to stretch. */
sf_value sf_stretch(sf_graph *graph, sf_value x, const sf_node *like);

#endif
