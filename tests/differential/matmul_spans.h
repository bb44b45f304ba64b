/* matmul_spans.h: the oracle's part for matmuls, whose terms may be added in any order. */
#ifndef SF_DIFFERENTIAL_MATMUL_SPANS_H
#define SF_DIFFERENTIAL_MATMUL_SPANS_H

#include "oracle.h"

/* The sums behind the elements of products, which a span's `product` counts from 1. */
typedef struct {
  sf_arena *arena;
  bool allows_tf32;
  SF_LIST(total) sums;
} products;

/* `bias` may be NULL. */
void multiply(products *all, const sf_matmul_attributes *by, const field *left, const field *right,
              const field *bias, const field *result);
/* Widens the result of an operator, since a sum of two scaled products may be rounded once. */
span allow_one_rounding(products *all, sf_op op, sf_dtype dtype, const span *operands, span result);

#endif
