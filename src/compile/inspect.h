/* inspect.h: what follows each pass. Its result is printed if SHAPEFUSE_LOG has `ir`, and then
 * verified if SHAPEFUSE_VERIFY is set. Printing comes first, to show a broken result too. */
#ifndef SF_INSPECT_H
#define SF_INSPECT_H

#include "fuse/plan.h"
#include "lower/lower.h"

sf_status sf_inspect_graph(const sf_graph *graph, sf_error *err);
sf_status sf_inspect_plan(sf_arena *arena, const sf_graph *graph, const sf_plan *plan,
                          sf_error *err);
sf_status sf_inspect_schedule(const sf_schedule *s, const sf_order *order, sf_error *err);
sf_status sf_inspect_loops(const sf_schedule *s, const sf_lowered *lowered, sf_error *err);

#endif
