/* libraries.h: deciding, for each product, whether a library computes it and on what operands. */
#ifndef SF_LIBRARIES_H
#define SF_LIBRARIES_H

#include "base/machine.h"
#include "graph/products/products.h"

typedef struct {
  sf_library library; /* SF_LIBRARY_NONE also where the system has none */
  bool is_on_gpu;
  bool expands_matmuls;      /* with no library, to primitives that a user can schedule */
  const sf_padding *padding; /* NULL if no matmul may be extended */
  bool generates_odd_rows;   /* a main loop is quick on halves, whatever the result's pitch */
  const sf_machine *machine;
} sf_library_choice;

/* An sf_product_lowering, whose context is an sf_library_choice. */
void sf_lower_product(const void *choice, sf_graph *graph, const sf_product_parts *parts,
                      bool is_returned, sf_value *out_results);

/* matmuls.c */

/* The axis of x that is likely to be contiguous. */
int sf_inner_axis(sf_graph *graph, sf_value x);
/* x as a window on memory, so that a generated matmul does not compute it for every term. */
sf_value sf_stored_matrices(sf_graph *graph, sf_value x);
/* The same, in the given order if it has to be stored. */
sf_value sf_stored_in_order(sf_graph *graph, sf_value x, bool column_major);
/* A matmul as a call of the chosen library. */
sf_value sf_call_matmul(const sf_library_choice *choice, sf_graph *graph, sf_product_parts parts,
                        bool is_returned);

#endif
