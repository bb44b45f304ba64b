/* span.h: the results that docs/numerics.md allows for one element, as interval arithmetic.
 *
 * Exact operators keep a single value single, so most elements are checked to the bit. Only the
 * operators with a stated error widen a span, and every later operator carries that along. */
#ifndef SF_DIFFERENTIAL_SPAN_H
#define SF_DIFFERENTIAL_SPAN_H

#include "base/scalar.h"

/* The numbers from `low` to `high`, where -0 comes before 0, or a NaN. All zeros is empty. */
typedef struct {
  sf_scalar low, high;
  bool has_numbers, has_nan;
  bool is_rounded_product; /* which a sum may take before it is rounded */
  int product;             /* see matmul_spans.h; 0 unless it is a multiple of a matmul's element */
} span;

span span_of(sf_scalar value, sf_dtype dtype);
span span_of_reals(double low, double high);
span span_of_anything(sf_dtype dtype);
span span_join(span a, span b, sf_dtype dtype);

bool span_is_single(span a);
bool span_is_anything(span a, sf_dtype dtype);
bool span_holds(span a, sf_scalar value, sf_dtype dtype);

/* As sf_scalar_apply. With `approximate`, the errors of the GPU's fast functions are allowed. */
span span_apply(sf_op op, sf_dtype from, sf_dtype to, const span *operands, bool approximate);

/* A reduction whose terms may combine in any order. Start it with zeros but for the first three. */
typedef struct {
  sf_op combine;
  sf_dtype dtype, accumulator;
  int64_t count;
  span folded;           /* in order; for a sum of floats, of the terms that are not finite */
  long double low, high; /* a sum: of the finite ends. A product: its least and largest part */
  long double magnitude; /* a sum: of the terms' sizes */
  double grain;          /* a sum: a power of two that divides every term, or 0 */
  long double slack;     /* a sum: more absolute error that is allowed */
  bool rounds;           /* a term is uncertain or, in a product, not a power of two */
} total;

/* The largest power of two that divides a finite x other than 0. */
double grain_of(double x);

void total_add(total *running, span term);
/* `depth` is the most additions that a term may pass through. */
span total_result(const total *running, int64_t depth);

/* The positions that argmax or argmin may give. */
span extreme_position(sf_op combine, sf_dtype dtype, int64_t count, const span *terms);

#endif
