/* formula.h: conditions restated over polynomials, with an unknown for each atom. */
#ifndef SF_SYM_FORMULA_H
#define SF_SYM_FORMULA_H

#include "sym/prover/poly.h"

typedef struct sf_formula {
  enum { SF_AT_LEAST_ZERO, SF_IS_ZERO, SF_BOTH, SF_EITHER } kind;
  sf_poly poly;
  const struct sf_formula *left, *right;
} sf_formula;

typedef struct {
  int unknown_count;
  sf_range bounds[SF_MAX_UNKNOWNS];
  /* The conditions, each followed by what defines its atoms. */
  SF_LIST(const sf_formula *) formulas;
} sf_problem;

void sf_problem_state(sf_env *env, sf_work *work, int count, const sf_sym *conditions,
                      sf_problem *out_problem);

#endif
