#include "sym/prover/poly.h"

enum { MAX_POLY_TERMS = 64 };

bool sf_monomial_mul(sf_monomial a, sf_monomial b, sf_monomial *out) {
  *out = 0;
  for (int shift = 0; a || b; shift += 8) {
    if (shift == 64) return false;
    sf_monomial *next = !b || (a && sf_monomial_first(a) < sf_monomial_first(b)) ? &a : &b;
    *out |= (*next & 255) << shift;
    *next >>= 8;
  }
  return true;
}

bool sf_monomial_remove(sf_monomial m, int unknown, sf_monomial *out) {
  for (int shift = 0; shift < 64 && m >> shift; shift += 8) {
    if (sf_monomial_first(m >> shift) != unknown) continue;
    sf_monomial below = ((sf_monomial)1 << shift) - 1;
    *out = (m & below) | (m >> 8 & ~below);
    return true;
  }
  return false;
}

typedef struct {
  sf_poly poly;
  sf_summand terms[MAX_POLY_TERMS];
} draft;

static void start(draft *sum, bool is_lost) { sum->poly = (sf_poly){.is_lost = is_lost}; }

static bool add_to(int64_t *total, int64_t added) {
  return !__builtin_add_overflow(*total, added, total) && *total != INT64_MIN;
}

static void put(draft *sum, int64_t scale, int64_t times, sf_monomial of) {
  sf_poly *p = &sum->poly;
  if (__builtin_mul_overflow(scale, times, &scale) || scale == INT64_MIN) p->is_lost = true;
  if (!scale || p->is_lost) return;
  int at = p->count;
  while (of && at > 0 && sum->terms[at - 1].of > of) at--;
  if (!of) {
    p->is_lost = !add_to(&p->constant, scale);
  } else if (at > 0 && sum->terms[at - 1].of == of) {
    p->is_lost = !add_to(&sum->terms[at - 1].scale, scale);
  } else if (p->count == MAX_POLY_TERMS) {
    p->is_lost = true;
  } else {
    for (int i = p->count++; i > at; i--) sum->terms[i] = sum->terms[i - 1];
    sum->terms[at] = (sf_summand){of, scale};
  }
}

static sf_poly finish(sf_work *work, draft *sum) {
  work->left -= 16 + 4 * sum->poly.count;
  if (sum->poly.is_lost) return SF_LOST_POLY;
  int count = 0;
  for (int i = 0; i < sum->poly.count; i++)
    if (sum->terms[i].scale) sum->terms[count++] = sum->terms[i];
  return (sf_poly){sum->poly.constant, count, false, SF_COPY(work->arena, sum->terms, count)};
}

/* Position -1 is the constant. */
static sf_summand term(sf_poly p, int position) {
  return position < 0 ? (sf_summand){0, p.constant} : p.terms[position];
}

sf_poly sf_poly_term(sf_work *work, int64_t scale, sf_monomial of) {
  draft sum;
  start(&sum, false);
  put(&sum, scale, 1, of);
  return finish(work, &sum);
}

sf_poly sf_poly_offset(sf_poly p, int64_t offset) {
  return !p.is_lost && add_to(&p.constant, offset) ? p : SF_LOST_POLY;
}

sf_poly sf_poly_add(sf_work *work, sf_poly a, int64_t scale, sf_poly b) {
  draft sum;
  start(&sum, a.is_lost || b.is_lost);
  for (int i = -1; i < a.count; i++) put(&sum, term(a, i).scale, 1, term(a, i).of);
  for (int i = -1; i < b.count; i++) put(&sum, term(b, i).scale, scale, term(b, i).of);
  return finish(work, &sum);
}

sf_poly sf_poly_negate(sf_work *work, sf_poly p) { return sf_poly_add(work, (sf_poly){0}, -1, p); }

sf_poly sf_poly_mul(sf_work *work, sf_poly a, sf_poly b) {
  draft sum;
  start(&sum, a.is_lost || b.is_lost);
  work->left -= (int64_t)4 * a.count * b.count;
  for (int i = -1; i < a.count; i++) {
    for (int j = -1; j < b.count; j++) {
      sf_monomial product;
      if (!sf_monomial_mul(term(a, i).of, term(b, j).of, &product)) return SF_LOST_POLY;
      put(&sum, term(a, i).scale, term(b, j).scale, product);
    }
  }
  return finish(work, &sum);
}

sf_poly sf_poly_floor(sf_work *work, sf_poly p, int64_t divisor) {
  if (divisor == 1) return p;
  draft sum;
  start(&sum, p.is_lost);
  for (int i = -1; i < p.count; i++)
    put(&sum, sf_floor_div(term(p, i).scale, divisor), 1, term(p, i).of);
  return finish(work, &sum);
}

int64_t sf_poly_content(sf_poly p) {
  uint64_t common = 0;
  for (int i = 0; i < p.count; i++) common = sf_gcd(common, p.terms[i].scale);
  return (int64_t)common;
}

bool sf_poly_mentions(sf_poly p, int unknown) {
  sf_monomial others;
  for (int i = 0; i < p.count; i++)
    if (sf_monomial_remove(p.terms[i].of, unknown, &others)) return true;
  return false;
}

void sf_poly_split(sf_work *work, sf_poly p, int unknown, sf_poly *out_cofactor,
                   sf_poly *out_rest) {
  draft cofactor, rest;
  start(&cofactor, p.is_lost);
  start(&rest, p.is_lost);
  for (int i = -1; i < p.count; i++) {
    sf_summand next = term(p, i);
    draft *sum = sf_monomial_remove(next.of, unknown, &next.of) ? &cofactor : &rest;
    put(sum, next.scale, 1, next.of);
  }
  *out_cofactor = finish(work, &cofactor);
  *out_rest = finish(work, &rest);
}

sf_poly sf_poly_substitute(sf_work *work, sf_poly p, int unknown, sf_poly value) {
  work->left -= p.count;
  if (!sf_poly_mentions(p, unknown)) return p;
  sf_poly cofactor, rest;
  sf_poly_split(work, p, unknown, &cofactor, &rest);
  cofactor = sf_poly_substitute(work, cofactor, unknown, value);
  return sf_poly_add(work, rest, 1, sf_poly_mul(work, cofactor, value));
}

sf_range sf_monomial_range(sf_monomial m, const sf_range *bounds) {
  if (!sf_monomial_is_product(m)) return m ? bounds[m] : sf_range_point(1);
  sf_range first = bounds[sf_monomial_first(m)];
  if (sf_monomial_first(m) == sf_monomial_first(m >> 8))
    return sf_range_mul(sf_range_square(first), sf_monomial_range(m >> 16, bounds));
  return sf_range_mul(first, sf_monomial_range(m >> 8, bounds));
}

sf_range sf_poly_range(sf_poly p, const sf_range *bounds) {
  if (p.is_lost) return (sf_range){SF_NO_MIN, SF_NO_MAX};
  sf_range range = sf_range_point(p.constant);
  for (int i = 0; i < p.count; i++)
    range = sf_range_add(
        range, sf_range_scale(sf_monomial_range(p.terms[i].of, bounds), p.terms[i].scale));
  return range;
}

double sf_monomial_value(sf_monomial m, const double *values) {
  double value = 1;
  for (; m; m >>= 8) value *= values[sf_monomial_first(m)];
  return value;
}

double sf_poly_value(sf_poly p, const double *values) {
  double value = (double)p.constant;
  for (int i = 0; i < p.count; i++)
    value += (double)p.terms[i].scale * sf_monomial_value(p.terms[i].of, values);
  return value;
}
