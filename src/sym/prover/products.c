/* Nonlinear reasoning: a product of two things that are >= 0 is >= 0, and so is a square. The
 * relaxation knows neither, so those that its model breaks are added as rows. */
#include "sym/prover/system.h"

enum { MAX_ADDED = 24, MAX_NEW_MONOMIALS = 1 };

typedef struct {
  sf_system *system;
  const sf_model *model;
  int since, added;
} round_state;

/* How a product looks to the model. */
typedef struct {
  double value;     /* of the monomials that it knows */
  int new_count;    /* the others */
  bool has_product; /* whether a known one is a product */
} outlook;

static outlook inspect(const sf_model *model, sf_poly a, sf_poly b, int most_new) {
  outlook seen = {.value = (double)a.constant * (double)b.constant};
  for (int i = a.count - 1; i >= -1 && seen.new_count <= most_new; i--) {
    sf_summand left = i < 0 ? (sf_summand){0, a.constant} : a.terms[i];
    for (int j = b.count - 1; j >= -(i >= 0) && left.scale; j--) {
      sf_summand right = j < 0 ? (sf_summand){0, b.constant} : b.terms[j];
      sf_monomial m;
      if (!right.scale) continue;
      int column = sf_monomial_mul(left.of, right.of, &m) ? sf_model_column(model, m) : -1;
      seen.new_count += column < 0;
      if (column < 0) continue;
      seen.has_product |= left.of && right.of;
      seen.value += (double)left.scale * (double)right.scale * model->column_values[column];
    }
  }
  return seen;
}

static bool is_tight(const sf_model *model, sf_poly p) {
  return inspect(model, p, (sf_poly){.constant = 1}, 0).value < 1;
}

static void consider(round_state *round, sf_poly a, sf_poly b, int most_new) {
  sf_work *work = round->system->work;
  work->left -= 6 * (int64_t)(b.count + 1);
  outlook seen = inspect(round->model, a, b, most_new);
  if (seen.new_count > most_new || !seen.has_product) return;
  if (seen.new_count ? !is_tight(round->model, a) && !is_tight(round->model, b)
                     : seen.value > -SF_TOLERANCE)
    return;
  sf_system_require(round->system, sf_poly_mul(work, a, b), round->since);
  round->added++;
}

static bool goes_on(const round_state *round) {
  return round->added < MAX_ADDED && !round->system->is_empty && round->system->work->left > 0;
}

/* The rows, and the bounds of each column, as polynomials that are >= 0. */
static int list_factors(const sf_system *system, const sf_model *model, sf_poly *out) {
  int count = system->row_count;
  memcpy(out, system->rows, sizeof *out * (size_t)count);
  for (int j = 0; j < model->count; j++) {
    sf_monomial m = model->columns[j];
    sf_range range = sf_monomial_range(m, system->bounds);
    if (sf_is_moderate(range.min))
      out[count++] = sf_poly_offset(sf_poly_term(system->work, 1, m), -range.min);
    if (sf_is_moderate(range.max))
      out[count++] = sf_poly_offset(sf_poly_term(system->work, -1, m), range.max);
  }
  return count;
}

/* For a column x*y, the squares of x - y and x + y. For x*x, a chord below the parabola:
 * (x - k)(x - k - 1) >= 0 for integers. */
static void consider_squares(round_state *round, sf_monomial m) {
  sf_work *work = round->system->work;
  if (!sf_monomial_is_product(m) || m >> 16) return;
  sf_poly x = sf_poly_term(work, 1, m & 255), y = sf_poly_term(work, 1, m >> 8);
  if (m >> 8 == (m & 255)) {
    double at = round->model->values[m & 255];
    if (at < -1e6 || at > 1e6) return;
    consider(round, sf_poly_offset(x, -(int64_t)at), sf_poly_offset(x, -(int64_t)at - 1), 0);
    return;
  }
  for (int sign = -1; sign <= 1; sign += 2) {
    sf_poly both = sf_poly_add(work, x, sign, y);
    consider(round, both, both, 0);
  }
}

void sf_system_multiply(sf_system *system, const sf_model *model, bool adventurous) {
  round_state round = {system, model, system->substitution_count, 0};
  sf_poly *factors = SF_NEW(system->work->arena, sf_poly, system->row_count + 2 * model->count);
  int count = list_factors(system, model, factors);
  for (int j = 0; j < model->count && goes_on(&round); j++)
    consider_squares(&round, model->columns[j]);
  for (int i = count - 1; i >= 0; i--) {
    if (!sf_poly_is_linear(factors[i])) continue;
    for (int j = 0; j < count && goes_on(&round); j++)
      if (j <= i || !sf_poly_is_linear(factors[j]))
        consider(&round, factors[i], factors[j], adventurous ? MAX_NEW_MONOMIALS : 0);
  }
}
