/* bind_plan.h: deciding which stage of a run sets each symbol and tests each condition. */
#ifndef SF_BIND_PLAN_H
#define SF_BIND_PLAN_H

#include "graph/graph.h"
#include "runtime/bind.h"

typedef struct {
  int stage; /* -1 until it is bound */
  bool is_stride;
  SF_LIST(int) tests;
} sf_bound_symbol;

/* A binder in the making. The finished one shares its names with the graph. */
typedef struct {
  sf_binder *binder;
  sf_arena *arena;
  const sf_graph *graph;
  sf_bound_symbol *symbols;
  int *unbound; /* for each test, how many of its symbols have no stage yet */
} sf_bind_plan;

/* Makes stage 0, with a new code. Fails if a used symbol is never bound. */
sf_status sf_start_bind_plan(sf_arena *arena, const sf_graph *graph, sf_bind_plan *plan,
                             sf_error *err);

/* Call this for every item and call node, in the order in which they will run. Returns the node's
 * stage and adds that stage's steps to the code, or returns 0 if the node binds nothing. */
int sf_plan_stage(sf_bind_plan *plan, sf_value node);
/* Whether that would add a stage. */
bool sf_defines_symbols(const sf_bind_plan *plan, sf_value node);

/* Whether the stages added so far bind every symbol in the expression. */
bool sf_is_bound(const sf_bind_plan *plan, sf_sym size);

#endif
