/* tuples.h: a reducer's combiners, run on numbers. */
#ifndef SF_DIFFERENTIAL_TUPLES_H
#define SF_DIFFERENTIAL_TUPLES_H

#include "kernel/kernel.h"

typedef struct {
  sf_scalar parts[SF_MAX_PARTS];
} tuple;

/* The reducer's tuple for elements with these inputs, from blocks and a tree of merges. */
tuple reduce_elements(const sf_kernel *kernel, const sf_reducer *reducer, const tuple *inputs,
                      int64_t count);
sf_scalar result_of(const sf_kernel *kernel, const sf_reducer_result *result, tuple total,
                    sf_scalar argument);

#endif
