/* generator.h: seeded random programs. */
#ifndef SF_DIFFERENTIAL_GENERATOR_H
#define SF_DIFFERENTIAL_GENERATOR_H

#include "graph/build.h"
#include "random.h"

/* A program and its trials, as trial.h describes them. */
const char *generate_case(sf_arena *arena, uint64_t seed, bool multiplies, int trials,
                          int64_t most_elements);

/* The rest is shared among the generator's files. A choice that the builder refuses gives the null
 * value, and is dropped. Two calls that roll the dice never share an argument list, where their
 * order would be up to the compiler. */

enum { MOST_AXES = 5 };

typedef struct {
  int rank;
  sf_sym sizes[SF_MAX_RANK];
} shape;

typedef struct {
  sf_arena *arena;
  dice *d;
  sf_graph *graph;
  sf_env *env;
  sf_sym extents[4], shift;
  sf_sym long_extent;    /* one that trials favour for their largest size, or null */
  sf_dtype dtype;        /* of most inputs */
  bool declares_strides; /* for most inputs, as torch.compile does */
  SF_LIST(sf_value) values;
  sf_value subject; /* what the current step works on */
  SF_LIST(sf_sym) late_symbols;
} generator;

static inline sf_dtype dtype_of(const generator *g, sf_value x) {
  return sf_value_dtype(g->graph, x);
}
static inline sf_sym number(const generator *g, int64_t value) { return sf_sym_int(g->env, value); }

shape shape_of_value(const generator *g, sf_value x);
shape with_axis(shape of, int position, sf_sym size);
shape without_axis(shape of, int position);
/* The last more often than the others, since vectors run along it. A scalar gets the invalid 0. */
int any_axis(generator *g, shape of);
sf_value reshape_to(generator *g, sf_value x, shape wanted);
sf_value is_positive(generator *g, sf_value x);
sf_dtype any_dtype(generator *g);
/* A size that is known from the start. */
sf_sym any_size(generator *g);
/* A small number of either sign, which may be known only at run time. */
sf_sym any_shift(generator *g);
/* Dense, and mostly row-major. */
const sf_sym *any_strides(generator *g, shape of);

/* Makes a value one that later steps may use. */
sf_value keep(generator *g, sf_value x);
sf_value new_input(generator *g, sf_dtype dtype, shape of);
/* A value of rank 0. */
sf_value any_scalar(generator *g, sf_dtype dtype);
/* Counts along one axis of a shape that has any, and broadcasts to it. */
sf_value positions(generator *g, shape of);
/* A value that broadcasts to the shape: where possible an earlier one, with its axes moved. */
sf_value partner(generator *g, sf_dtype dtype, shape of);
/* The same with the whole shape. */
sf_value full_partner(generator *g, sf_dtype dtype, shape of);

/* Passes as sizes the symbols that are in use and that no input has bound. */
void bind_remaining_symbols(generator *g);

typedef sf_value step(generator *g, sf_value x);

step unary_step, binary_step, select_step, cast_step, reduce_step, centre_step, scan_step,
    softmax_step, exponential_sum_step, norm_step, contract_step, reduced_product_step;
step permute_step, reshape_step, expand_step, slice_step, pad_step, cat_step, window_step,
    item_step, nonzero_step, call_step;
step gather_step, scatter_step, lookup_step;
step matmul_step, joined_products_step, gate_step, stacked_gate_step, sum_of_products_step,
    rotation_step, loss_step;

/* The left operand that a program about matmuls starts from. */
sf_value first_operand(generator *g);

#endif
