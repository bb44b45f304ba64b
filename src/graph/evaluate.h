/* evaluate.h: what each primitive does to whole tensors on the CPU, one element at a time. */
#ifndef SF_EVALUATE_H
#define SF_EVALUATE_H

#include "graph/graph.h"

/* The values of a node's size expressions, other than its shape. */
typedef struct {
  int64_t starts[SF_MAX_RANK]; /* slice: the starts; pad: the widths before */
  int64_t steps[SF_MAX_RANK];  /* slice: the steps; strided: the strides */
  int64_t number;              /* size: the value; strided: the offset */
} sf_node_numbers;

/* Fills `result`, which has its sizes, strides and memory. `tensors` has one entry for each node of
 * the graph. Not for inputs, items, calls and their results. */
sf_status sf_evaluate_node(const sf_node *node, const sf_node_numbers *numbers,
                           const sf_tensor *tensors, const sf_tensor *result, sf_error *err);

/* The tensors have one shape and one dtype, and do not overlap. */
void sf_copy_elements(const sf_tensor *to, const sf_tensor *from);

#endif
