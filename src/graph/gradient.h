/* gradient.h: the state of one differentiation, shared by the rules. They need a rescuer. */
#ifndef SF_GRADIENT_H
#define SF_GRADIENT_H

#include "graph/build.h"
#include "shapefuse/gradient.h"

/* The gradient that has reached a value: `value` where `mask` holds or is null, and zero elsewhere.
 * The mask is applied late, so that an infinite slope in a branch not taken cannot make a NaN. */
typedef struct {
  sf_value value, mask;
} sf_adjoint;

/* A gradient that is zero but for one element along `axes`, so that its sum there is known. */
typedef struct {
  sf_value whole, sum;
  uint32_t axes;
} sf_pick;

typedef struct {
  sf_graph *graph;
  sf_arena *arena;
  const bool *varies; /* for each node, whether it depends on what is differentiated by */
  sf_adjoint *adjoints;
  /* Whether a seed that was given reaches each node, and the node at hand. Null for always. */
  sf_value *reached, is_reached;
  SF_LIST(sf_pick) picks;
} sf_differentiation;

/* Adds to the gradient of x, unless x does not vary. */
void sf_add_gradient(sf_differentiation *state, sf_value x, sf_adjoint adjoint);

/* Each passes the gradient of y on to its operands. The graph's nodes move as it grows, so `node`
 * is a copy. */
void sf_differentiate_pointwise(sf_differentiation *state, sf_value y, const sf_node *node,
                                sf_adjoint adjoint);
void sf_differentiate_movement(sf_differentiation *state, sf_value y, const sf_node *node,
                               sf_value gradient);

#endif
