/* softmax.h: finding a softmax over the last axis, and the matmul that its scores come from.
 *
 * Unless they say otherwise, these functions read the original graph of a copying, and use the copy
 * only to prove things about sizes. They need a rescuer. */
#ifndef SF_SOFTMAX_H
#define SF_SOFTMAX_H

#include "base/machine.h"
#include "graph/build.h"

/* top = max(scores), weights = exp(scores - top) and total = sum(weights). */
typedef struct {
  sf_value scores, top, weights, total;
} sf_softmax;

bool sf_is_stored_by_rows(sf_graph *graph, const sf_node *stored);
/* The operand of x if that has the same elements in the same row-major order, and otherwise null.
 * `graph` is the copy or the original. */
sf_value sf_before_reshaping(const sf_copying *copying, const sf_graph *graph, sf_value x);
bool sf_reduces_rows(const sf_node *node, sf_op combine);
/* The reduction over the last axis whose result x spreads back along that, or null. */
sf_value sf_row_reduction(const sf_copying *copying, sf_value x, sf_op combine);
/* If x is y less the largest of each row, gives that reduction; otherwise null. */
sf_value sf_subtracted_top(const sf_copying *copying, sf_value x);

bool sf_find_softmax(const sf_copying *copying, sf_value total, sf_softmax *out_softmax);
/* The result of a matmul that x is a pointwise function of, or null. It does not look behind the
 * nodes that are flagged in `stops`, which may be NULL. */
sf_value sf_product_behind(const sf_copying *copying, sf_value x, const bool *stops);

bool sf_has_attention_loop(const sf_machine *machine, sf_dtype dtype);
/* A GPU has none if SHAPEFUSE_MAIN_LOOPS leaves all products to libraries. */
bool sf_has_tuned_backward(const sf_machine *machine, sf_dtype dtype, int64_t width);
/* The estimated size of x's last axis. */
int64_t sf_likely_width(const sf_copying *copying, sf_value x);
/* Flags the nodes from the first matmul of attention up to the second, if the device generates it
 * and only its output is needed by the nodes `in_forward`. `total` is any node. */
void sf_mark_attention(const sf_copying *copying, sf_device device, sf_value total,
                       const bool *in_forward, bool *marked);

#endif
