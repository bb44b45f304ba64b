/* products.h: what the compiler knows of products. These functions need a rescuer. */
#ifndef SF_GRAPH_PRODUCTS_H
#define SF_GRAPH_PRODUCTS_H

#include "base/library_call.h"
#include "graph/build.h"

enum { SF_IMAGE, SF_WEIGHT, SF_IMAGE_GRADIENT = SF_BIAS }; /* slots of a convolution */
enum { SF_QUERY, SF_KEY, SF_VALUE, SF_MASK, SF_OUTPUT_GRADIENT, SF_OUTPUT, SF_LOG_SUM_EXP };

typedef struct {
  int rank;
  sf_sym sizes[SF_MAX_RANK];
} sf_shape;

sf_shape sf_shape_of(const sf_graph *graph, sf_value x);

/* A product with its operands and the types of its results, by slot. */
typedef struct sf_product_parts {
  sf_product product;
  const char *name;
  sf_value operands[SF_MAX_PRODUCT_OPERANDS];
  sf_dtype dtypes[SF_MAX_PRODUCT_RESULTS];
  sf_shape shapes[SF_MAX_PRODUCT_RESULTS];
  const sf_sym *strides[SF_MAX_PRODUCT_RESULTS]; /* may be NULL */
  bool is_generated;                             /* makes it a call even with SF_LIBRARY_NONE */
} sf_product_parts;

/* Takes a product node apart. */
sf_product_parts sf_parts_of(const sf_node *node);
/* Checks the operands and attributes, broadcasts the operands, and gives the results their types.
 */
bool sf_shape_product(sf_graph *graph, sf_product_parts *parts);
/* The rank that this will give a result, if the operands are valid. */
int sf_result_rank(const sf_graph *graph, const sf_product_parts *parts, int slot);
/* Adds a call of the library or, with SF_LIBRARY_NONE, the product's own node. `copies` go by slot,
 * and may be NULL. */
void sf_add_parts(sf_graph *graph, const sf_product_parts *parts, sf_library library,
                  const sf_value *copies, sf_value *out_results);

/* Whether a node is the call of a matmul that a main loop can compute. */
bool sf_can_generate(const sf_graph *graph, const sf_node *node);

/* A log-sum-exp with the rows that fill it up to a multiple. */
sf_value sf_filled_up(sf_graph *graph, sf_value sums, sf_shape shape);

/* How attention multiplies its matrices, whose leading axes are equal. */
typedef struct {
  sf_value (*multiply)(const void *context, sf_graph *graph, sf_value a, sf_value b);
  const void *context;
  bool copies_windows; /* where the other kind reads a convolution's in place, in float32 */
} sf_multiplier;

/* Products in primitives. The results go by slot. */

/* In float32 for 16-bit floats. */
sf_value sf_expand_matmul(sf_graph *graph, sf_value a, sf_value b);
/* From a matmul's bare product, perhaps wider than its dtype, to its result. */
sf_value sf_finish_matmul(sf_graph *graph, const sf_product_parts *parts, sf_value product);
void sf_expand_attention(sf_graph *graph, const sf_product_parts *parts, sf_multiplier by,
                         sf_value *out_results);
/* `of_log_sum_exp` is the gradient of that result, or null. */
void sf_expand_attention_backward(sf_graph *graph, const sf_product_parts *parts, sf_multiplier by,
                                  sf_value of_log_sum_exp, sf_value *out_results);
/* With no function in `matmuls`, it makes none. */
void sf_expand_convolution(sf_graph *graph, const sf_product_parts *parts, sf_multiplier matmuls,
                           sf_value *out_results);

/* Swaps the last two axes. */
sf_value sf_transposed(sf_graph *graph, sf_value x);
sf_value sf_scaled(sf_graph *graph, sf_value x, sf_factor factor);
/* Sums over the axes along which `like` broadcasts to x. */
sf_value sf_sum_to(sf_graph *graph, sf_value x, sf_shape like);
/* Sums the gradient of keys or values over the heads that share each of those in `like`. */
sf_value sf_sum_over_sharers(sf_graph *graph, sf_value gradient, sf_shape like);
/* Sums over all axes but the channels. */
sf_value sf_channel_sums(sf_graph *graph, sf_value x);

/* Sets the gradients of the operands that are `wanted`, a bit for each slot. `results` and their
 * gradients may be null. All go by slot. */
void sf_differentiate_product(sf_graph *graph, const sf_product_parts *parts, uint32_t wanted,
                              const sf_value *results, const sf_value *result_gradients,
                              sf_value *out_gradients);

/* The reference: fills the results, which have their memory. Tensors are those of filled slots. */
void sf_evaluate_product(sf_arena *scratch, const sf_product *product, const sf_tensor *operands,
                         const sf_tensor *results);

#endif
