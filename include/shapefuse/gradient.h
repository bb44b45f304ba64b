/* gradient.h: reverse-mode differentiation of a graph. */
#ifndef SHAPEFUSE_GRADIENT_H
#define SHAPEFUSE_GRADIENT_H

#include "shapefuse/graph.h"

/* The elements of x, through which no gradient flows. */
SF_API sf_value sf_detach(sf_graph *graph, sf_value x);
/* The elements of x, whose gradient goes to `path` instead. The two have one shape and dtype. */
SF_API sf_value sf_redirect_gradient(sf_graph *graph, sf_value x, sf_value path);

/* Differentiates an sf_call, by building in the same graph. A result that no gradient reaches has
 * the null value. For each operand that is `wanted`, it may set a gradient of the operand's shape
 * and dtype. */
typedef struct {
  void *context;
  sf_status (*differentiate)(void *context, int64_t token, int operand_count,
                             const sf_value *operands, const bool *wanted, int result_count,
                             const sf_value *result_gradients, sf_value *out_gradients,
                             sf_error *err);
} sf_call_rule;

/* Adds to the graph the gradient of the sum of all ys[i] * seeds[i] with respect to each of `xs`,
 * which is the null value where nothing depends on that x. A seed broadcasts to its y. 16-bit
 * gradients are computed in float32 and rounded once. Extremes that tie share a gradient evenly,
 * and the choice that a select does not take gives none, even where its slope is infinite. `rule`
 * may be NULL if no gradient passes through a call. */
SF_API sf_status sf_gradients(sf_graph *graph, int y_count, const sf_value *ys,
                              const sf_value *seeds, int x_count, const sf_value *xs,
                              const sf_call_rule *rule, sf_value *out_gradients, sf_error *err);

/* The same, for seeds that a run may go without. Such a seed is zero, and `are_given` has a false
 * bool of rank 0 for it. It then adds nothing to the others, even through an infinite slope. The
 * gradient of an x that only such seeds reach is of no use. */
SF_API sf_status sf_optional_gradients(sf_graph *graph, int y_count, const sf_value *ys,
                                       const sf_value *seeds, const sf_value *are_given,
                                       int x_count, const sf_value *xs, const sf_call_rule *rule,
                                       sf_value *out_gradients, sf_error *err);

/* Where the backward graph finds one of its inputs. */
typedef struct {
  bool is_result; /* a result of the forward graph; if not, an input of the whole graph */
  int position;
} sf_backward_source;

/* The caller destroys both graphs, and frees `sources` with free(). */
typedef struct {
  sf_graph *forward, *backward;
  sf_backward_source *sources; /* one for each input of `backward` */
} sf_passes;

/* Divides a graph that holds gradients into two that run at different times. The forward graph has
 * the first `input_count` inputs, every update, and the first `output_count` outputs followed by
 * what the backward graph needs. The backward graph has the other outputs. What is cheaper to
 * compute again than to store and load, it computes again. */
SF_API sf_status sf_split_passes(const sf_graph *graph, int input_count, int output_count,
                                 sf_passes *out_passes, sf_error *err);

/* The same, for a caller that may overwrite tensors between the passes. `stays` says of each of
 * those inputs, and then of each of those outputs, whether the backward pass may still read it. The
 * scores of attention are computed again if the device generates it; sf_split_passes assumes a CPU.
 */
SF_API sf_status sf_split_passes_keeping(const sf_graph *graph, sf_device device, int input_count,
                                         int output_count, const bool *stays, sf_passes *out_passes,
                                         sf_error *err);

/* Whether both passes of attention have tuned loops for this dtype and the wider of its heads. If
 * so, a front end that divides its own graphs should save no scores or masks. */
SF_API bool sf_generates_attention(sf_device device, sf_dtype dtype, int64_t width);

/* For a front end that divides its own graphs. From this many rows on, the result of a matmul that
 * only a softmax takes should be computed again, not saved; a backward graph then holds one chunk
 * of it at a time. INT64_MAX if that never pays. */
SF_API int64_t sf_fewest_recomputed_rows(int64_t columns, int64_t depth);

#endif
