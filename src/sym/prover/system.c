/* Adding constraints: rounding to integers, solving equations, and tightening bounds. */
#include "sym/prover/system.h"

#include <stdlib.h>

enum { PROPAGATION_ROUNDS = 3 };

sf_poly sf_system_update(const sf_system *system, sf_poly p, int since) {
  for (int i = since; i < system->substitution_count; i++)
    p = sf_poly_substitute(system->work, p, system->substitutions[i].unknown,
                           system->substitutions[i].value);
  return p;
}

static void eliminate(sf_system *system, int unknown, sf_poly value) {
  sf_work *work = system->work;
  int since = system->substitution_count++, moved_count = 0, kept = 0;
  system->substitutions[since].unknown = unknown;
  system->substitutions[since].value = value;
  system->changes++;
  sf_poly *moved = SF_NEW(work->arena, sf_poly, system->row_count + 2);
  work->left -= 4 * system->row_count;
  sf_range bounds = system->bounds[unknown];
  system->bounds[unknown] = (sf_range){SF_NO_MIN, SF_NO_MAX};
  if (bounds.min != SF_NO_MIN)
    moved[moved_count++] = sf_poly_offset(sf_poly_term(work, 1, unknown), -bounds.min);
  if (bounds.max != SF_NO_MAX)
    moved[moved_count++] = sf_poly_offset(sf_poly_term(work, -1, unknown), bounds.max);
  for (int i = 0; i < system->row_count; i++) {
    if (sf_poly_mentions(system->rows[i], unknown))
      moved[moved_count++] = system->rows[i];
    else
      system->rows[kept++] = system->rows[i];
  }
  system->row_count = kept;
  for (int i = 0; i < moved_count; i++) sf_system_require(system, moved[i], since);
}

void sf_system_narrow(sf_system *system, int unknown, sf_range range) {
  sf_range *bounds = &system->bounds[unknown];
  if (range.min <= bounds->min && range.max >= bounds->max) return;
  *bounds = sf_range_overlap(*bounds, range);
  system->changes++;
  if (bounds->min > bounds->max)
    system->is_empty = true;
  else if (sf_range_is_point(*bounds) && system->substitution_count < SF_MAX_SUBSTITUTIONS)
    eliminate(system, unknown, (sf_poly){.constant = bounds->min});
}

/* The values that scale * x + constant >= 0 leaves to x. */
static sf_range solve(int64_t scale, int64_t constant) {
  if (scale > 0) return (sf_range){-sf_floor_div(constant, scale), SF_NO_MAX};
  return (sf_range){SF_NO_MIN, sf_floor_div(constant, -scale)};
}

static bool has_terms_of(sf_poly a, int64_t sign, sf_poly b) {
  if (a.count != b.count) return false;
  for (int i = 0; i < a.count; i++)
    if (a.terms[i].of != b.terms[i].of || a.terms[i].scale != sign * b.terms[i].scale) return false;
  return true;
}

/* The term of least scale whose unknown appears in no other term, or -1. */
static int pick_pivot(sf_poly p) {
  int best = -1;
  for (int i = 0; i < p.count && !sf_monomial_is_product(p.terms[i].of); i++) {
    sf_poly later = {.count = p.count - i - 1, .terms = p.terms + i + 1};
    if (!sf_poly_mentions(later, (int)p.terms[i].of) &&
        (best < 0 || llabs(p.terms[i].scale) < llabs(p.terms[best].scale)))
      best = i;
  }
  return best;
}

/* Uses p == 0 to remove an unknown. If no scale is 1, takes a step of Euclid's algorithm, which
 * changes an unknown so that the other scales shrink. False if neither is possible. */
static bool solve_equation(sf_system *system, sf_poly p) {
  sf_work *work = system->work;
  int at = pick_pivot(p), since = system->substitution_count;
  if (at < 0 || since == SF_MAX_SUBSTITUTIONS) return false;
  if (p.terms[at].scale < 0) p = sf_poly_negate(work, p);
  sf_summand pivot = p.terms[at];
  sf_poly rest = sf_poly_add(work, p, -1, sf_poly_term(work, pivot.scale, pivot.of));
  if (pivot.scale == 1) {
    eliminate(system, (int)pivot.of, sf_poly_negate(work, rest));
    return true;
  }
  bool shrinks = false;
  for (int i = 0; i < rest.count; i++) shrinks |= llabs(rest.terms[i].scale) >= pivot.scale;
  if (!shrinks) return false;
  eliminate(system, (int)pivot.of,
            sf_poly_add(work, sf_poly_term(work, 1, pivot.of), -1,
                        sf_poly_floor(work, rest, pivot.scale)));
  sf_system_equate(system, p, since);
  return true;
}

static void add_row(sf_system *system, sf_poly p) {
  int same = -1, opposite = -1;
  system->work->left -= system->row_count;
  for (int i = 0; i < system->row_count; i++) {
    if (has_terms_of(p, 1, system->rows[i])) same = i;
    if (has_terms_of(p, -1, system->rows[i])) opposite = i;
  }
  if (same >= 0 && system->rows[same].constant <= p.constant) return;
  if (same < 0 && system->row_count == SF_MAX_ROWS) return;
  system->rows[same < 0 ? system->row_count++ : same] = p;
  system->changes++;
  if (opposite < 0 || p.constant > -system->rows[opposite].constant) return;
  if (p.constant < -system->rows[opposite].constant)
    system->is_empty = true;
  else
    solve_equation(system, p);
}

void sf_system_require(sf_system *system, sf_poly p, int since) {
  if (system->is_empty || system->work->left < 0) return;
  p = sf_system_update(system, p, since);
  if (p.is_lost) return;
  if (!p.count) {
    system->is_empty = p.constant < 0;
    return;
  }
  p = sf_poly_floor(system->work, p, sf_poly_content(p));
  if (p.count == 1 && sf_poly_is_linear(p))
    sf_system_narrow(system, (int)p.terms[0].of, solve(p.terms[0].scale, p.constant));
  else
    add_row(system, p);
}

void sf_system_equate(sf_system *system, sf_poly p, int since) {
  if (system->is_empty || system->work->left < 0) return;
  p = sf_system_update(system, p, since);
  since = system->substitution_count;
  int64_t content = sf_poly_content(p);
  if (content && p.constant % content == 0) {
    p = sf_poly_floor(system->work, p, content);
    if (solve_equation(system, p)) return;
  }
  sf_system_require(system, p, since);
  sf_system_require(system, sf_poly_negate(system->work, p), since);
}

/* Bounds each lone unknown of a row by the most that the other terms can give. */
static void bound_unknowns(sf_system *system, sf_poly row) {
  int since = system->substitution_count;
  for (int i = 0; i < row.count && since == system->substitution_count && !system->is_empty; i++) {
    if (sf_monomial_is_product(row.terms[i].of)) break;
    system->work->left -= 8 * row.count;
    sf_poly before = {.constant = row.constant, .count = i, .terms = row.terms};
    sf_poly after = {.count = row.count - i - 1, .terms = row.terms + i + 1};
    int64_t most = sf_poly_range(before, system->bounds).max;
    if (most == SF_NO_MAX) break;
    most = sf_range_add((sf_range){SF_NO_MIN, most}, sf_poly_range(after, system->bounds)).max;
    if (most != SF_NO_MAX && most != SF_NO_MIN)
      sf_system_narrow(system, (int)row.terms[i].of, solve(row.terms[i].scale, most));
  }
}

/* From x * cofactor + constant >= 0, where x keeps one sign, bounds the cofactor. */
static void divide_by(sf_system *system, sf_poly row, int unknown, int since) {
  sf_work *work = system->work;
  sf_range size = system->bounds[unknown];
  int64_t sign = size.min >= 0 ? 1 : -1;
  size = sf_range_scale(size, sign);
  if (size.min < (row.constant >= 0)) return;
  sf_poly cofactor, rest;
  sf_poly_split(work, row, unknown, &cofactor, &rest);
  if (rest.count) return;
  int64_t slack = sf_floor_div(row.constant, row.constant < 0 ? sf_max(size.max, 1) : size.min);
  sf_system_require(system, sf_poly_add(work, (sf_poly){.constant = slack}, sign, cofactor), since);
  if (row.constant < 0)
    sf_system_require(system, sf_poly_offset(sf_poly_term(work, sign, unknown), -1), since);
}

/* Measuring each unknown from its bound cancels terms that intervals would treat apart: for a and b
 * from 1 up, a - a*b becomes -b' - a'*b'. */
static bool is_negative_from_bounds(const sf_system *system, sf_poly row) {
  sf_range shifted[SF_MAX_UNKNOWNS];
  for (int unknown = 1; unknown <= system->unknown_count; unknown++) {
    sf_range bounds = system->bounds[unknown];
    int64_t origin = sf_is_moderate(bounds.min)   ? bounds.min
                     : sf_is_moderate(bounds.max) ? bounds.max
                                                  : 0;
    shifted[unknown] = sf_range_add(bounds, sf_range_point(-origin));
    if (origin && sf_poly_mentions(row, unknown))
      row = sf_poly_substitute(system->work, row, unknown,
                               sf_poly_offset(sf_poly_term(system->work, 1, unknown), origin));
  }
  return sf_poly_range(row, shifted).max < 0;
}

static void learn_from(sf_system *system, sf_poly row) {
  int since = system->substitution_count;
  system->is_empty = sf_poly_range(row, system->bounds).max < 0;
  bound_unknowns(system, row);
  if (sf_poly_is_linear(row)) return;
  for (sf_monomial m = row.terms[0].of; m && since == system->substitution_count; m >>= 8)
    divide_by(system, row, sf_monomial_first(m), since);
}

static bool goes_on(const sf_system *system) { return !system->is_empty && system->work->left > 0; }

void sf_system_propagate(sf_system *system) {
  for (int round = 0, seen = -1; round < PROPAGATION_ROUNDS && seen != system->changes; round++) {
    seen = system->changes;
    for (int i = 0; i < system->row_count && goes_on(system); i++)
      learn_from(system, system->rows[i]);
  }
  for (int i = 0; i < system->row_count && goes_on(system); i++)
    system->is_empty =
        !sf_poly_is_linear(system->rows[i]) && is_negative_from_bounds(system, system->rows[i]);
}
