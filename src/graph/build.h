/* build.h: what the builders share.
 *
 * A builder checks its arguments and describes one node; sf_add_node rewrites and interns it. The
 * functions here need no rescuer unless they say so, and a false or null result means that the
 * graph holds an error. `who` names the operator in messages. */
#ifndef SF_BUILD_H
#define SF_BUILD_H

#include "graph/graph.h"

/* Where a builder's error goes: NULL if an earlier one is waiting. */
static inline sf_error *sf_first_error(sf_graph *graph) {
  return graph->error.status == SF_OK ? &graph->error : NULL;
}

static inline sf_value sf_no_value(void) { return (sf_value){0}; }

/* Record an error, and give false or the null value. */
#define sf_reject(graph, ...) (sf_describe_error(sf_first_error(graph), __VA_ARGS__), false)
#define sf_refuse(graph, ...) (sf_describe_error(sf_first_error(graph), __VA_ARGS__), sf_no_value())
/* For a rescuer: records that memory ran out. */
sf_value sf_exhausted(sf_graph *graph);

/* A copy of the description is stored. Its operands and sizes may be null after an error. */
sf_value sf_add_node(sf_graph *graph, const sf_node *node);
/* Whether the node has a simpler equivalent, which is then built. Needs a rescuer. */
bool sf_rewrite(sf_graph *graph, const sf_node *node, sf_value *out_value);

/* A node on one operand, of its dtype. */
static inline sf_node sf_node_on(const sf_graph *graph, sf_op op, const sf_value *x, int rank,
                                 const sf_sym *sizes) {
  return (sf_node){.op = op,
                   .dtype = sf_value_dtype(graph, *x),
                   .rank = rank,
                   .sizes = sizes,
                   .operand_count = 1,
                   .operands = x};
}

/* The value must already be one of the dtype's. */
sf_value sf_constant(sf_graph *graph, sf_dtype dtype, sf_scalar value);
/* An integer, converted to the dtype, at every index of a shape. */
sf_value sf_filled(sf_graph *graph, sf_dtype dtype, int64_t value, int rank, const sf_sym *sizes);
/* A constant of the dtype of `like`. */
static inline sf_value sf_number_like(sf_graph *graph, sf_value like, double number) {
  return sf_real(graph, sf_value_dtype(graph, like), number);
}
/* The dtype in which sums and gradients of `dtype` are computed. */
static inline sf_dtype sf_wide_dtype(sf_dtype dtype) {
  return sf_is_narrow_float(dtype) ? SF_FLOAT32 : dtype;
}
static inline sf_value sf_widened(sf_graph *graph, sf_value x) {
  return sf_cast(graph, x, sf_wide_dtype(sf_value_dtype(graph, x)));
}
/* sf_expand, naming `who` in its errors. */
sf_value sf_broadcast(sf_graph *graph, const char *who, sf_value x, int rank, const sf_sym *sizes);

/* sf_item, for a symbol that exists and is not yet bound. */
bool sf_item_into(sf_graph *graph, sf_value x, sf_sym symbol);
/* Adds a call or a product that is known to be valid, and its results. Needs a rescuer. */
sf_value sf_add_call(sf_graph *graph, sf_op op, sf_call_spec call,
                     const sf_library_call *library_call, sf_value *out_results);
/* Stores a copy of an outcome that is known to be valid. Returns its position, or -1. */
int sf_add_outcome(sf_graph *graph, const sf_outcome *outcome);

/* The node of a tensor value, or NULL. */
const sf_node *sf_operand(sf_graph *graph, const char *who, sf_value x);
/* Whether the name is a short C identifier. */
bool sf_is_plain_name(const char *name);
bool sf_valid_dtype(sf_graph *graph, const char *who, sf_dtype dtype);
bool sf_same_dtype(sf_graph *graph, const char *who, sf_dtype a, sf_dtype b);
bool sf_valid_sizes(sf_graph *graph, const char *who, int count, const sf_sym *sizes);
/* Also requires that the rank is within the limit and that no size is negative. */
bool sf_valid_shape(sf_graph *graph, const char *who, int rank, const sf_sym *sizes);
/* Wraps a negative axis. */
bool sf_valid_axis(sf_graph *graph, const char *who, int rank, int *axis);

/* A window on memory. */
typedef struct {
  int rank;
  const sf_sym *sizes, *strides;
  sf_sym offset;
} sf_strided_view;

/* Requires that the window lies within the tensor that `base` describes, whose offset is unused. */
bool sf_valid_window(sf_graph *graph, const char *who, sf_strided_view window,
                     sf_strided_view base);

/* Makes a condition that is not proved a run-time check, with this reason. The reason may have a
 * %s for `a`, and then one for `b`. */
bool sf_require(sf_graph *graph, sf_sym condition, const char *who, const char *reason, sf_sym a,
                sf_sym b);
bool sf_require_equal(sf_graph *graph, const char *who, int axis, sf_sym a, sf_sym b);

static inline sf_sym sf_literal(sf_graph *graph, int64_t value) {
  return sf_sym_int(graph->env, value);
}
static inline bool sf_proved(sf_graph *graph, sf_sym condition) {
  return condition.id && sf_sym_decide(graph->env, condition) == SF_TRUE;
}
static inline bool sf_proved_equal(sf_graph *graph, sf_sym a, sf_sym b) {
  return sf_sym_same(a, b) || sf_proved(graph, sf_sym_eq(graph->env, a, b));
}
sf_sym sf_element_count(sf_graph *graph, int rank, const sf_sym *sizes);
void sf_row_major(sf_graph *graph, int rank, const sf_sym *sizes, sf_sym *out_strides);

#endif
