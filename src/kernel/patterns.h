/* patterns.h: sums that can be found in the same pass as the reduction that they wait for. */
#ifndef SF_PATTERNS_H
#define SF_PATTERNS_H

#include "kernel/kernel.h"

/* sum(exp(x - maximum) * weight), where the exponential may first be scaled by its own sum. Each
 * field is a term, and all are 0 for any other term. */
typedef struct {
  int maximum, exponential;
  int weight; /* none, known before the maximum is, or x - maximum itself */
  int scale;  /* none, or the product or quotient of the exponential and its second operand */
  int guard;  /* none, or the test for an infinite maximum, in whose place 0 is subtracted */
} sf_exponential_sum;

sf_exponential_sum sf_match_exponential_sum(const sf_kernel *kernel, int sum);

/* As in an entropy. */
static inline bool sf_weighs_by_exponent(const sf_kernel *kernel, sf_exponential_sum sum) {
  return sum.weight && sum.weight == sf_term_of(kernel, sum.exponential)->operands[0];
}

/* For a term sum((x - mean)^2), where the mean is sum(x) scaled, the term x - mean; otherwise 0. */
int sf_match_squared_deviation(const sf_kernel *kernel, int sum);

#endif
