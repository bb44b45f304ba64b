/* poly.h: short-lived polynomials over the unknowns of one proof. */
#ifndef SF_SYM_POLY_H
#define SF_SYM_POLY_H

#include "sym/node.h"

enum { SF_MAX_UNKNOWNS = 64 };

/* Memory, and a budget in units of roughly one multiplication. */
typedef struct {
  sf_arena *arena;
  int64_t left;
} sf_work;

/* Up to eight unknowns, numbered from 1, a byte each, rising from the low byte. 0 stands for 1. */
typedef uint64_t sf_monomial;

static inline int sf_monomial_first(sf_monomial m) { return (int)(m & 255); }
static inline bool sf_monomial_is_product(sf_monomial m) { return m > 255; }
/* False if the degree is too high. */
bool sf_monomial_mul(sf_monomial a, sf_monomial b, sf_monomial *out);
/* False if the unknown is no factor. */
bool sf_monomial_remove(sf_monomial m, int unknown, sf_monomial *out);

typedef struct {
  sf_monomial of;
  int64_t scale; /* never 0 or INT64_MIN */
} sf_summand;

/* Immutable. A polynomial that overflowed or grew too long is lost, as is all that is made from it.
 * Constraints on a lost polynomial are dropped, which can only make a proof fail. */
typedef struct {
  int64_t constant;
  int count;
  bool is_lost;
  const sf_summand *terms; /* by rising monomial, so products come last */
} sf_poly;

#define SF_LOST_POLY ((sf_poly){.is_lost = true})

static inline bool sf_poly_is_linear(sf_poly p) {
  return !p.count || !sf_monomial_is_product(p.terms[p.count - 1].of);
}

sf_poly sf_poly_term(sf_work *work, int64_t scale, sf_monomial of);
sf_poly sf_poly_offset(sf_poly p, int64_t offset);
/* a + scale * b */
sf_poly sf_poly_add(sf_work *work, sf_poly a, int64_t scale, sf_poly b);
sf_poly sf_poly_negate(sf_work *work, sf_poly p);
sf_poly sf_poly_mul(sf_work *work, sf_poly a, sf_poly b);
/* Divides each scale and the constant by a positive number, rounding down. */
sf_poly sf_poly_floor(sf_work *work, sf_poly p, int64_t divisor);
/* The greatest common divisor of the scales, without the constant. */
int64_t sf_poly_content(sf_poly p);
bool sf_poly_mentions(sf_poly p, int unknown);
/* Writes p as unknown * cofactor + rest, where the rest does not mention the unknown. */
void sf_poly_split(sf_work *work, sf_poly p, int unknown, sf_poly *out_cofactor, sf_poly *out_rest);
sf_poly sf_poly_substitute(sf_work *work, sf_poly p, int unknown, sf_poly value);

sf_range sf_monomial_range(sf_monomial m, const sf_range *bounds);
sf_range sf_poly_range(sf_poly p, const sf_range *bounds);
/* Approximate, and so only for choosing what to try next. */
double sf_monomial_value(sf_monomial m, const double *values);
double sf_poly_value(sf_poly p, const double *values);

#endif
