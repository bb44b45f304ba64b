/* bind.h: from one call's arguments to the values of a graph's symbols.
 *
 * Symbols get their values in stages: stage 0 from the arguments, and a later stage from each item
 * or call node that defines one. A stage tests the bounds and conditions that it makes testable. */
#ifndef SF_BIND_H
#define SF_BIND_H

#include "graph/graph.h"

/* Immutable once made; it refers to the graph for names in messages, and never changes it. */
typedef struct sf_binder sf_binder;

/* Adds what stage 0 computes to `code`, which must be new. Fails if a used symbol is never bound.
 */
sf_status sf_binder_create(sf_arena *arena, const sf_graph *graph, sf_sym_code *code,
                           sf_binder **out_binder, sf_error *err);

/* Call this for every item and call node, in the order in which they will run. Returns the node's
 * stage and adds that stage's steps to the code, or returns 0 if the node binds nothing. */
int sf_binder_add_stage(sf_binder *binder, sf_value node);

/* Whether the stages added so far bind every symbol in the expression. */
bool sf_binder_knows(const sf_binder *binder, sf_sym size);

/* Each of the next three runs all of its stage's code: that is, up to where the next stage's
 * starts, so that slots which others added in between are filled too. */

/* Checks the arguments' count, kind, dtype, device, rank, sizes and strides, then the bounds,
 * checks and guards. Strides are not compared where they cannot matter: on an axis of size 1, or in
 * an empty tensor. Allocates nothing. */
sf_status sf_bind_arguments(const sf_binder *binder, sf_device device, int count,
                            const sf_datum *arguments, int64_t *slots, sf_error *err);
sf_status sf_bind_item(const sf_binder *binder, int stage, int64_t value, int64_t *slots,
                       sf_error *err);
sf_status sf_bind_results(const sf_binder *binder, int stage, const sf_tensor *results,
                          int64_t *slots, sf_error *err);

/* Fails unless a call's result is as declared, wherever that matters. */
sf_status sf_check_result(const sf_call_spec *call, int position, const sf_tensor *declared,
                          const sf_tensor *result, sf_error *err);

/* A scalar argument as the dtype that its input declares, rounded or wrapped. */
sf_scalar sf_scalar_argument(const sf_datum *argument, sf_dtype dtype);

#endif
