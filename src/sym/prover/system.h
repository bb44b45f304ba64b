/* system.h: polynomial constraints on integer unknowns that all hold together.
 *
 * Every step either keeps the set of solutions or enlarges it, so a system that is found empty
 * was empty at the start. What does not fit a limit is dropped. */
#ifndef SF_SYM_SYSTEM_H
#define SF_SYM_SYSTEM_H

#include "sym/prover/poly.h"

enum { SF_MAX_ROWS = 128, SF_MAX_COLUMNS = 96, SF_MAX_SUBSTITUTIONS = 64 };

/* Values closer than this count as equal when a model is inspected. */
#define SF_TOLERANCE 1e-6

/* A value: copy it to try a case. */
typedef struct {
  sf_work *work;
  bool is_empty;
  int changes; /* rises whenever something new is learnt */
  int unknown_count, row_count, substitution_count;
  sf_range bounds[SF_MAX_UNKNOWNS];
  sf_poly rows[SF_MAX_ROWS]; /* each is >= 0 */
  /* In order. The unknown may appear in its own value, as a new unknown under the old number. */
  struct {
    int unknown;
    sf_poly value;
  } substitutions[SF_MAX_SUBSTITUTIONS];
} sf_system;

/* Rewrites a polynomial made when the system had `since` substitutions in today's unknowns. */
sf_poly sf_system_update(const sf_system *system, sf_poly p, int since);
/* Adds p >= 0, or p == 0, for a p made when the system had `since` substitutions. */
void sf_system_require(sf_system *system, sf_poly p, int since);
void sf_system_equate(sf_system *system, sf_poly p, int since);
void sf_system_narrow(sf_system *system, int unknown, sf_range range);
/* Tightens the bounds from the rows, and divides rows by factors of known sign. */
void sf_system_propagate(sf_system *system);

/* A solution of the rows in which each product is taken for an unknown of its own. */
typedef struct {
  int count;
  sf_monomial columns[SF_MAX_COLUMNS]; /* rising */
  double column_values[SF_MAX_COLUMNS];
  double values[SF_MAX_UNKNOWNS];
} sf_model;

/* The position of a monomial among the columns, or -1. */
int sf_model_column(const sf_model *model, sf_monomial m);

/* Larger bounds and constants stay out of the relaxation, where they would overflow. */
static inline bool sf_is_moderate(int64_t value) {
  return value > -((int64_t)1 << 44) && value < (int64_t)1 << 44;
}

/* relax.c: finds that the system is empty, or gives a model, with integer values if that is easy.
 * If it gives up, the model is arbitrary. */
void sf_system_relax(sf_system *system, sf_model *out_model);

/* products.c: adds products of constraints that the model breaks. If `adventurous`, also those that
 * bring in new monomials. */
void sf_system_multiply(sf_system *system, const sf_model *model, bool adventurous);

#endif
