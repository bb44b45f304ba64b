/* products.h: matmul, attention, convolution and sorting.
 *
 * A product is a node whose attributes say all that it does. When a graph is compiled, each goes to
 * a library or is generated: see sf_library. 16-bit floats accumulate in float32 or more. A struct
 * of attributes starts with its own sizeof, and zeros are its defaults. */
#ifndef SHAPEFUSE_PRODUCTS_H
#define SHAPEFUSE_PRODUCTS_H

#include "shapefuse/graph.h"

/* a[..., m, k] times b[..., k, n]; leading axes broadcast. */
SF_API sf_value sf_matmul(sf_graph *graph, sf_value a, sf_value b);
/* The same plus a bias that broadcasts to the result, rounded once. */
SF_API sf_value sf_matmul_add(sf_graph *graph, sf_value a, sf_value b, sf_value bias);

/* Matmuls of groups along one axis. offsets[g], an int32, is where group g ends and the next
 * begins:
 *
 *   a[m, k]          b[groups, k, n]   groups of rows      gives [m, n]
 *   a[groups, m, k]  b[k, n]           groups of columns   gives [m, n]
 *   a[m, k]          b[k, n]           groups along k      gives [groups, m, n]
 *
 * A group may be empty. What lies past the last is 0, unless a host's library leaves it unset.
 * Offsets that fall or pass the axis's end give unspecified values, but no access out of bounds. */
SF_API sf_value sf_grouped_matmul(sf_graph *graph, sf_value a, sf_value b, sf_value offsets);

typedef struct {
  size_t size;
  int64_t dtype;      /* the result's sf_dtype: by default float32, and for int8 always int32 */
  bool has_fast_sums; /* lets tensor cores keep a whole sum of floats, in fewer bits than float32 */
} sf_scaled_matmul_attributes;

/* a[m, k] times b[k, n], of 8-bit floats, times a_scale[m or 1, 1] and b_scale[1, n or 1], which
 * are float32, plus bias[n], which may be null; rounded once. Or of int8, with no scales or bias.
 * `attributes` may be NULL. It has no gradient. */
SF_API sf_value sf_scaled_matmul(sf_graph *graph, sf_value a, sf_value b, sf_value a_scale,
                                 sf_value b_scale, sf_value bias,
                                 const sf_scaled_matmul_attributes *attributes);

/* A number that has a default. */
typedef struct {
  bool is_given;
  double value;
} sf_factor;

typedef struct {
  size_t size;
  sf_factor scale; /* of the scores; by default 1 / sqrt(width) */
  bool is_causal;  /* query i sees keys 0 to i */
  double dropout;  /* above 0, only the host's library can compute it, and it has no gradient */
  /* The log-sum-exp's rows are filled up to a multiple of this, with infinity. */
  int64_t log_sum_exp_multiple;
  int64_t host_kernel; /* which of its kernels the host should use, in its own numbering */
} sf_attention_attributes;

/* softmax(scale * query key' + mask) value, for query[..., heads, queries, width],
 * key[..., heads, keys, width] and value[..., heads, keys, value_width]. Leading axes broadcast,
 * and consecutive heads of the query may share one head of the key or value. The mask may be null.
 * It broadcasts to the scores, and is a float to add or a bool that is true where a key is seen. A
 * query that sees no key gives zeros. `attributes` and `out_log_sum_exp` may be NULL; the latter
 * gets [..., heads, queries], in float32 or wider. */
SF_API sf_value sf_attention(sf_graph *graph, sf_value query, sf_value key, sf_value value,
                             sf_value mask, const sf_attention_attributes *attributes,
                             sf_value *out_log_sum_exp);

#define SF_MAX_SPATIAL_AXES 3

/* A stride, a dilation or a count of groups that is 0 stands for 1. */
typedef struct {
  size_t size;
  int64_t stride[SF_MAX_SPATIAL_AXES], dilation[SF_MAX_SPATIAL_AXES];
  int64_t padding[SF_MAX_SPATIAL_AXES];        /* zeros at both ends */
  int64_t output_padding[SF_MAX_SPATIAL_AXES]; /* lengthens a transposed convolution's result */
  int64_t groups;
  bool is_transposed;
} sf_convolution_attributes;

/* The cross-correlation of x[batch, in, ...] with weight[out, in / groups, ...] over 1 to 3 axes,
 * plus bias[out], which may be null. If transposed, the weight is [in, out / groups, ...].
 * `attributes` may be NULL. */
SF_API sf_value sf_convolution(sf_graph *graph, sf_value x, sf_value weight, sf_value bias,
                               const sf_convolution_attributes *attributes);

typedef struct {
  size_t size;
  bool is_descending;
} sf_sort_attributes;

/* Sorts x along its last axis. Equal elements keep their order, both zeros are equal, and NaN is
 * the largest. With a `count`, which is an sf_size_value, it gives only the first so many.
 * `attributes` and `out_places` may be NULL; the latter gets each value's index in x, as an int64.
 * The values have no gradient: gather x by the places for that. */
SF_API sf_value sf_sort(sf_graph *graph, sf_value x, sf_value count,
                        const sf_sort_attributes *attributes, sf_value *out_places);

/* Any product as data, for front ends and hosts. Operands and results have fixed slots, and those
 * in brackets may be empty. Result i of a backward form is the gradient of the forward operand i.
 *
 *   op                    operands                                      results
 *   matmul                x, y, [bias]                                  output
 *   attention             query, key, value, [mask]                     output, log_sum_exp
 *   attention_backward    query, key, value, [mask], gradient,          four gradients
 *                         [output, log_sum_exp]
 *   convolution           x, weight, [bias]                             output
 *   convolution_backward  x, weight, gradient                           three gradients
 *   scaled_matmul         x, y, [bias, x_scale, y_scale]                output
 *   grouped_matmul        x, y, offsets                                 output
 *   sort                  x, [count]                                    values, places
 *
 * A host's sort gets a matrix and no count: the results' sizes say how many to keep. */
#define SF_MAX_PRODUCT_OPERANDS 7
#define SF_MAX_PRODUCT_RESULTS 4

/* alpha * x y + beta * bias, where both are 1 by default. */
typedef struct {
  sf_factor alpha, beta;
  int64_t host_kernel; /* as for attention. A matmul that names one is not extended. */
  /* Advice from the compiler: the result's rows have an odd length, and cannot be padded. */
  bool has_odd_rows;
} sf_matmul_attributes;

typedef enum {
  SF_LIBRARY_SYSTEM, /* cuBLASLt or CBLAS for matmuls, where one is found; the rest is generated */
  SF_LIBRARY_HOST,   /* the `product` function of the sf_host */
  SF_LIBRARY_NONE    /* every product is generated */
} sf_library;

typedef struct {
  size_t size;
  sf_op op;
  uint32_t operands, results; /* a bit for each slot that is filled */
  /* Results that are given no strides keep those that the library chooses. Otherwise they are
   * row-major. */
  bool has_open_strides;
  union {
    sf_matmul_attributes matmul;
    sf_attention_attributes attention;
    sf_convolution_attributes convolution;
    sf_scaled_matmul_attributes scaled_matmul;
    sf_sort_attributes sort;
  };
} sf_product;

/* Where a slot is among those that are filled, or -1. */
static inline int sf_slot_position(uint32_t filled, int slot) {
  return filled >> slot & 1 ? __builtin_popcount(filled & ((1U << slot) - 1)) : -1;
}

/* `operands`, `strides` and `out_results` go by slot, and an empty one is null; `product->operands`
 * is not read. `strides` may be NULL, and so may `name`, which reports show in place of the op's.
 */
SF_API void sf_add_product(sf_graph *graph, const sf_product *product, const char *name,
                           const sf_value *operands, const sf_sym *const *strides,
                           sf_value *out_results);

/* Visits the products that the graph's results depend on. `rank` is that of the first operand. */
typedef void sf_product_visitor(void *context, const sf_product *product, const char *name,
                                int rank);
SF_API sf_status sf_each_product(const sf_graph *graph, sf_product_visitor *visit, void *context,
                                 sf_error *err);

typedef struct {
  const char *name;
  enum {
    SF_ATTRIBUTE_BOOL,
    SF_ATTRIBUTE_INTEGER, /* an int64_t */
    SF_ATTRIBUTE_AXES,    /* an int64_t for each spatial axis */
    SF_ATTRIBUTE_REAL,    /* a double */
    SF_ATTRIBUTE_FACTOR,
    SF_ATTRIBUTE_DTYPE /* an int64_t, where 0 leaves it open */
  } type;
  size_t offset; /* in an sf_product */
  int64_t least; /* of an integer, and its default */
} sf_attribute_info;

/* The names that .sf text uses. Each list ends with a NULL name. */
typedef struct {
  const char *operands[SF_MAX_PRODUCT_OPERANDS + 1], *results[SF_MAX_PRODUCT_RESULTS + 1];
  uint32_t required; /* a bit for each operand */
  const sf_attribute_info *attributes;
} sf_product_info;

/* NULL for an op that is no product. */
SF_API const sf_product_info *sf_product_describe(sf_op op);

#endif
