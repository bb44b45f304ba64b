/* graph.h: building a tensor program over symbolic sizes.
 *
 * Values are immutable. A builder that fails returns the null value (id 0) and leaves the first
 * such error in sf_graph_status; null operands give a null result. Sizes that must be equal, and
 * are not proved so, become run-time checks. Negative axes count from the end. Arrays passed in are
 * copied. Use a graph from one thread at a time. */
#ifndef SHAPEFUSE_GRAPH_H
#define SHAPEFUSE_GRAPH_H

#include "shapefuse/ops.h"
#include "shapefuse/sym.h"

/* Passing one of these, or SF_MAX_RANK, fails at once with SF_ERR_LIMIT. */
#define SF_MAX_NODES 4000000
#define SF_MAX_INPUTS 65536
#define SF_MAX_OUTPUTS 65536

typedef struct sf_graph sf_graph;
typedef struct {
  uint32_t id;
} sf_value;

/* NULL when out of memory. The graph retains the environment. */
SF_API sf_graph *sf_graph_create(sf_env *env);
SF_API void sf_graph_destroy(sf_graph *graph);
SF_API sf_env *sf_graph_env(const sf_graph *graph);
/* Returns the first error since the last call, and forgets it. */
SF_API sf_status sf_graph_status(sf_graph *graph, sf_error *err);

SF_API sf_dtype sf_value_dtype(const sf_graph *graph, sf_value x);
SF_API int sf_value_rank(const sf_graph *graph, sf_value x);
SF_API const sf_sym *sf_value_sizes(const sf_graph *graph, sf_value x);

/* Inputs. Arguments bind in the order of these calls. A size or stride that is a bare symbol binds
 * it; any other is checked. With NULL `strides`, any strides are accepted. */
SF_API sf_value sf_input(sf_graph *graph, const char *name, sf_dtype dtype, int rank,
                         const sf_sym *sizes, const sf_sym *strides);
/* A rank-0 value passed as a number. */
SF_API sf_value sf_scalar_input(sf_graph *graph, const char *name, sf_dtype dtype);
/* An integer that sizes may depend on. */
SF_API void sf_size_input(sf_graph *graph, const char *name, sf_sym size);

/* Rank-0 constants, converted to `dtype`. */
SF_API sf_value sf_real(sf_graph *graph, sf_dtype dtype, double value);
SF_API sf_value sf_integer(sf_graph *graph, sf_dtype dtype, int64_t value);
/* A size expression as a rank-0 int64. */
SF_API sf_value sf_size_value(sf_graph *graph, sf_sym size);
/* The int64 vector 0, 1, ..., length - 1. */
SF_API sf_value sf_iota(sf_graph *graph, sf_sym length);

/* A pointwise operator. Operands share a dtype, but for select's bool condition. Trailing axes are
 * aligned; missing axes and sizes that are provably 1 broadcast. */
SF_API sf_value sf_apply(sf_graph *graph, sf_op op, int count, const sf_value *operands);
SF_API sf_value sf_unary(sf_graph *graph, sf_op op, sf_value x);
SF_API sf_value sf_binary(sf_graph *graph, sf_op op, sf_value a, sf_value b);
SF_API sf_value sf_select(sf_graph *graph, sf_value condition, sf_value a, sf_value b);
/* Integers wrap. A float is truncated to an integer, which is unspecified if it does not fit.
 * 16-bit floats are reached through float32. */
SF_API sf_value sf_cast(sf_graph *graph, sf_value x, sf_dtype dtype);
SF_API sf_value sf_bitcast(sf_graph *graph, sf_value x, sf_dtype dtype);
/* x itself. A run fails with SF_ERR_DOMAIN and this reason if the bool `condition`, which
 * broadcasts to x, is false at an element that is needed. A condition on scalar inputs and the
 * arguments' sizes alone is always tested, on the host and before any work. */
SF_API sf_value sf_checked(sf_graph *graph, sf_value x, sf_value condition, const char *reason);

/* `combine` is add, mul, maximum or minimum. The dtype is kept, the axes are dropped, 16-bit floats
 * accumulate in float32, and an empty reduction gives the identity. */
SF_API sf_value sf_reduce(sf_graph *graph, sf_op combine, sf_value x, int count, const int *axes);
/* The int64 row-major position, within `axes`, of the first NaN or else the first extreme;
 * 0 if there is no element. */
SF_API sf_value sf_arg_reduce(sf_graph *graph, sf_op combine, sf_value x, int count,
                              const int *axes);
/* The inclusive running reduction. Floats may also combine by logaddexp. */
SF_API sf_value sf_scan(sf_graph *graph, sf_op combine, sf_value x, int axis);

SF_API sf_value sf_reshape(sf_graph *graph, sf_value x, int rank, const sf_sym *sizes);
/* Axis i of the result is axis order[i] of x. */
SF_API sf_value sf_permute(sf_graph *graph, sf_value x, const int *order);
/* Adds leading axes and stretches those of size 1. */
SF_API sf_value sf_expand(sf_graph *graph, sf_value x, int rank, const sf_sym *sizes);
/* x[start:stop:step] as Python normalises it. A null bound is Python's None. */
SF_API sf_value sf_slice(sf_graph *graph, sf_value x, int axis, sf_sym start, sf_sym stop,
                         sf_sym step);
/* Elements start, start + step, ...: `length` of them, which are checked to lie in x. */
SF_API sf_value sf_narrow(sf_graph *graph, sf_value x, int axis, sf_sym start, sf_sym length,
                          sf_sym step);
/* One width for each axis; negative widths crop. `fill` has rank 0. */
SF_API sf_value sf_pad(sf_graph *graph, sf_value x, const sf_sym *before, const sf_sym *after,
                       sf_value fill);
SF_API sf_value sf_cat(sf_graph *graph, int count, const sf_value *parts, int axis);

/* x, stored with exactly these strides, which must not overlap. */
SF_API sf_value sf_layout(sf_graph *graph, sf_value x, const sf_sym *strides);
/* A window on the memory of an input, a call's result or an sf_layout; `offset` counts from its
 * first element. It is checked to lie between that tensor's lowest and highest addresses. */
SF_API sf_value sf_strided(sf_graph *graph, sf_value stored, int rank, const sf_sym *sizes,
                           const sf_sym *strides, sf_sym offset);

/* How a gather or scatter finds its place on one axis of the indexed tensor: from an integer tensor
 * that broadcasts to the iteration shape or, if `index` is null, from axis `axis` of that shape. */
typedef struct {
  sf_value index;
  int axis;
} sf_subscript;

/* One subscript for each axis of x; the iteration shape is the result's. With `wrap`, negative
 * indices count from the end. An index out of range is an error, and is never followed. */
SF_API sf_value sf_gather(sf_graph *graph, sf_value x, const sf_subscript *subscripts, int rank,
                          const sf_sym *sizes, bool wrap);
/* x with `updates`, whose shape is the iteration shape, combined in: by copy, add, mul, maximum or
 * minimum. Of several copies to one place, any may stay. */
SF_API sf_value sf_scatter(sf_graph *graph, sf_op combine, sf_value x,
                           const sf_subscript *subscripts, sf_value updates, bool wrap);

/* The one element of an integer or bool tensor, as a new unbacked symbol with checked bounds. */
SF_API sf_sym sf_item(sf_graph *graph, sf_value x, int64_t min, int64_t max);
/* The [count, rank] int64 positions of the elements that are not zero. */
SF_API sf_value sf_nonzero(sf_graph *graph, sf_value x);

/* A tensor that a call returns. A size or stride that is a symbol not yet bound takes its value
 * from the tensor. */
typedef struct {
  sf_dtype dtype;
  int rank;
  const sf_sym *sizes;
  const sf_sym *strides;
} sf_result_type;

/* An operator that the host computes: see sf_host. It may not change its operands, and its results
 * are fresh. Calls run in the order in which they are made here. */
typedef struct {
  const char *name;
  int64_t token; /* tells the host which call this is */
  int operand_count;
  const sf_value *operands; /* any strides, unless made by sf_layout */
  int size_count;
  const sf_sym *sizes;
  int result_count;
  const sf_result_type *results;
  bool has_effects; /* never removed or merged with its twin */
  /* The memory of inputs may change during the call, as while it waits for another stream. What is
   * computed from an input before the call reads it before, and nothing later does. */
  bool is_barrier;
  size_t size;
} sf_call_spec;

SF_API void sf_call(sf_graph *graph, const sf_call_spec *call, sf_value *out_results);

/* Outputs. Results come in the order of these calls, and each returns its position, or -1.
 * sf_output gives memory shared with no input and no other output. With NULL `strides` it is dense,
 * in the axis order of what it is computed from. */
SF_API int sf_output(sf_graph *graph, sf_value x, const sf_sym *strides);
SF_API int sf_output_size(sf_graph *graph, sf_sym size);
/* A window on the memory of argument `base`, or of the earlier result `base`. */
SF_API int sf_output_view(sf_graph *graph, bool of_input, int base, int rank, const sf_sym *sizes,
                          const sf_sym *strides, sf_sym offset);
/* Writes x into an input. Every read of the input in this graph sees its old elements. */
SF_API void sf_update(sf_graph *graph, sf_value input, sf_value x);
SF_API void sf_name_output(sf_graph *graph, int position, const char *name);

/* An input or an output. Its pointers live as long as the graph. */
typedef struct {
  enum { SF_PORT_TENSOR, SF_PORT_SCALAR, SF_PORT_SIZE } kind;
  const char *name; /* NULL for an output that was given none */
  sf_dtype dtype;
  int rank;
  const sf_sym *sizes;
  const sf_sym *strides; /* NULL for an output that leaves them to the compiler */
  sf_sym size;           /* the value of an SF_PORT_SIZE */
  bool is_updated;       /* an input that sf_update writes */
} sf_port;

SF_API int sf_graph_input_count(const sf_graph *graph);
SF_API int sf_graph_output_count(const sf_graph *graph);
/* False if there is no such position. */
SF_API bool sf_graph_input(const sf_graph *graph, int position, sf_port *out_port);
SF_API bool sf_graph_output(const sf_graph *graph, int position, sf_port *out_port);

#endif
