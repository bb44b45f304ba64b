/* oracle.h: every result that a trial may have. Each call is taken to copy its first operand. */
#ifndef SF_DIFFERENTIAL_ORACLE_H
#define SF_DIFFERENTIAL_ORACLE_H

#include "span.h"
#include "trial.h"

typedef struct {
  sf_tensor shape;
  span *spans; /* row-major */
} field;

typedef struct {
  field *values;   /* for each node */
  bool may_fail;   /* an index is out of range, though a program need not compute that element */
  bool must_fail;  /* and one of those elements is an output */
  bool is_settled; /* the same call must give the same bits */
} expectation;

/* False if the trial breaks a check, is too large, or has a size that rounding could change. Binds
 * the symbols that depend on data. */
bool expect(trial *t, const sf_datum *arguments, bool allows_tf32, expectation *out);

#endif
