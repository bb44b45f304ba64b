/* copy.h: rebuilding one graph's nodes in another whose environment gives sizes the same meaning.
 * `values` maps each position in the first graph to its value in the second. These functions need a
 * rescuer, and leave errors in the second graph. */
#ifndef SF_COPY_H
#define SF_COPY_H

#include "graph/build.h"

/* Declares the same inputs, in the same order. */
void sf_copy_inputs(sf_graph *to, const sf_graph *from, sf_value *values);
/* Any node but an input; its operands must have been copied. */
sf_value sf_copy_node(sf_graph *to, sf_arena *scratch, const sf_node *node, const sf_value *values);
/* Declares the same outputs and write-backs. */
void sf_copy_outputs(sf_graph *to, const sf_graph *from, const sf_value *values);

#endif
