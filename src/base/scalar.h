/* scalar.h: what each operator does to one element. The interpreter and constant folding share
 * these definitions; generated code has its own, and is tested against them. */
#ifndef SF_SCALAR_H
#define SF_SCALAR_H

#include "base/base.h"
#include "shapefuse/ops.h"

sf_scalar sf_scalar_load(const void *address, sf_dtype dtype);
/* The value must already be one of the dtype's. */
void sf_scalar_store(void *address, sf_dtype dtype, sf_scalar value);

/* The cast operator. Floats saturate at the ends of int64, with NaN as 0, and then wrap. */
sf_scalar sf_scalar_cast(sf_scalar value, sf_dtype from, sf_dtype to);

/* Any pointwise operator. `from` is the last operand's dtype and `to` the result's. */
sf_scalar sf_scalar_apply(sf_op op, sf_dtype from, sf_dtype to, const sf_scalar *operands);

/* The value at which a reduction by `combine` starts. */
sf_scalar sf_identity(sf_op combine, sf_dtype dtype);

/* A reduction, one term at a time. Floats accumulate in float64 and round once, and a sum keeps
 * what its additions round away, so that it does not drift. */
typedef struct {
  sf_op combine;
  sf_dtype dtype;
  sf_scalar total;
  double lost;
} sf_total;

sf_total sf_total_start(sf_op combine, sf_dtype dtype);
void sf_total_add(sf_total *running, sf_scalar term);
sf_scalar sf_total_result(const sf_total *running);

#endif
