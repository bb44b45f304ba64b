/* The search: solve the relaxation, see what its model gets wrong, and either add a constraint that
 * rules the model out or split into two cases. It ends when every case is empty (a proof), when a
 * model is a true solution, or when the work runs out. */
#include "sym/prover/prove.h"

#include "sym/prover/formula.h"
#include "sym/prover/system.h"

#include <math.h>

enum { WORK_LIMIT = 400000, MAX_CHOICES = 96, MAX_SPLITS = 20, MAX_GUESSES = 4, MAX_ROUNDS = 5 };

typedef struct {
  sf_system system;
  int splits, guesses; /* above this case; a guess is a split on an unknown's value */
  int choice_count;
  const sf_formula *choices[MAX_CHOICES]; /* the disjunctions still open */
} proof_case;

static void assume(proof_case *c, const sf_formula *f) {
  switch (f->kind) {
  case SF_AT_LEAST_ZERO: sf_system_require(&c->system, f->poly, 0); break;
  case SF_IS_ZERO: sf_system_equate(&c->system, f->poly, 0); break;
  case SF_BOTH:
    assume(c, f->left);
    assume(c, f->right);
    break;
  case SF_EITHER:
    if (c->choice_count < MAX_CHOICES) c->choices[c->choice_count++] = f;
    break;
  }
}

static const sf_formula *take_choice(proof_case *c, int position) {
  const sf_formula *choice = c->choices[position];
  c->choice_count--;
  for (int i = position; i < c->choice_count; i++) c->choices[i] = c->choices[i + 1];
  return choice;
}

static bool is_ruled_out(const sf_system *system, const sf_formula *f) {
  if (f->kind == SF_BOTH) return is_ruled_out(system, f->left) || is_ruled_out(system, f->right);
  if (f->kind == SF_EITHER) return is_ruled_out(system, f->left) && is_ruled_out(system, f->right);
  system->work->left -= 8 * (int64_t)f->poly.count;
  sf_range range = sf_poly_range(sf_system_update(system, f->poly, 0), system->bounds);
  return range.max < 0 || (f->kind == SF_IS_ZERO && range.min > 0);
}

/* Settles each disjunction of which the bounds leave one side. True if there was any. */
static bool take_forced_choices(proof_case *c) {
  bool any = false;
  for (int i = 0; i < c->choice_count && !c->system.is_empty; i++) {
    bool must_go_right = is_ruled_out(&c->system, c->choices[i]->left);
    if (!must_go_right && !is_ruled_out(&c->system, c->choices[i]->right)) continue;
    const sf_formula *choice = take_choice(c, i--);
    assume(c, must_go_right ? choice->right : choice->left);
    any = true;
  }
  return any;
}

static bool holds(const sf_formula *f, const double *values) {
  switch (f->kind) {
  case SF_AT_LEAST_ZERO: return sf_poly_value(f->poly, values) > -SF_TOLERANCE;
  case SF_IS_ZERO: return fabs(sf_poly_value(f->poly, values)) < SF_TOLERANCE;
  case SF_BOTH: return holds(f->left, values) && holds(f->right, values);
  default: return holds(f->left, values) || holds(f->right, values);
  }
}

static int broken_choice(const proof_case *c, const sf_model *model) {
  double original[SF_MAX_UNKNOWNS];
  memcpy(original, model->values, sizeof original);
  for (int i = c->system.substitution_count - 1; i >= 0; i--)
    original[c->system.substitutions[i].unknown] =
        sf_poly_value(c->system.substitutions[i].value, original);
  for (int i = 0; i < c->choice_count; i++)
    if (!holds(c->choices[i], original)) return i;
  return -1;
}

static int64_t round_down(double value) {
  if (!(fabs(value) < 1e15)) return 0;
  int64_t whole = (int64_t)(value + SF_TOLERANCE);
  return whole - ((double)whole > value + SF_TOLERANCE);
}

static int fractional_unknown(const sf_system *system, const sf_model *model) {
  for (int unknown = 1; unknown <= system->unknown_count; unknown++)
    if (fabs(model->values[unknown] - (double)round_down(model->values[unknown])) > SF_TOLERANCE)
      return unknown;
  return 0;
}

/* An unknown to split on, from a product that the model got wrong in a row that then fails: one of
 * open sign, or else one nearest to being fixed. 0 if every row holds. */
static int misjudged_factor(const sf_system *system, const sf_model *model) {
  int best = 0;
  double best_room = 0;
  for (int i = 0; i < system->row_count; i++) {
    sf_poly row = system->rows[i];
    if (sf_poly_value(row, model->values) > -SF_TOLERANCE) continue;
    for (int j = 0; j < row.count; j++) {
      if (!sf_monomial_is_product(row.terms[j].of)) continue;
      for (sf_monomial m = row.terms[j].of; m; m >>= 8) {
        sf_range bounds = system->bounds[sf_monomial_first(m)];
        double room = bounds.min < 0 && bounds.max > 0
                          ? 0
                          : (double)sf_min(bounds.max, 1 << 20) -
                                (double)sf_max(bounds.min, -(1 << 20)) +
                                2 * (double)sf_max(bounds.min, 0);
        if (best && room >= best_room) continue;
        best = sf_monomial_first(m);
        best_room = room;
      }
    }
  }
  return best;
}

static bool is_impossible(proof_case *c);

static bool split_on_choice(proof_case *c, int position) {
  const sf_formula *choice = take_choice(c, position);
  c->splits++;
  proof_case other = *c;
  assume(&other, choice->left);
  if (!is_impossible(&other)) return false;
  assume(c, choice->right);
  return is_impossible(c);
}

/* The cases unknown <= last and unknown > last. */
static bool split_on_value(proof_case *c, int unknown, int64_t last) {
  if (c->guesses++ == MAX_GUESSES) return false;
  sf_work *work = c->system.work;
  int since = c->system.substitution_count;
  c->splits++;
  proof_case other = *c;
  sf_system_require(&other.system, sf_poly_offset(sf_poly_term(work, -1, unknown), last), since);
  if (!is_impossible(&other)) return false;
  sf_system_require(&c->system, sf_poly_offset(sf_poly_term(work, 1, unknown), -last - 1), since);
  return is_impossible(c);
}

static bool split_on_factor(proof_case *c, const sf_model *model, int unknown) {
  sf_range bounds = c->system.bounds[unknown];
  int64_t last = bounds.min < 0 && bounds.max > 0 ? -1 : round_down(model->values[unknown]);
  return split_on_value(c, unknown, last < bounds.max ? last : last - 1);
}

static bool is_impossible(proof_case *c) {
  sf_system *system = &c->system;
  sf_model *model = SF_NEW(system->work->arena, sf_model, 1);
  system->work->left -= 500;
  bool has_ventured = false;
  for (int round = 0; !system->is_empty; round++) {
    if (system->work->left < 0 || c->splits > MAX_SPLITS) return false;
    do sf_system_propagate(system);
    while (take_forced_choices(c) && system->work->left > 0);
    if (!system->is_empty) sf_system_relax(system, model);
    if (system->is_empty) break;

    int choice = broken_choice(c, model);
    if (choice >= 0) return split_on_choice(c, choice);
    int factor = misjudged_factor(system, model), before = system->changes;
    if (factor && round < MAX_ROUNDS) sf_system_multiply(system, model, false);
    if (factor && before == system->changes && !system->is_empty && !has_ventured && !c->guesses) {
      has_ventured = true;
      sf_system_multiply(system, model, true);
    }
    if (before != system->changes || system->is_empty) continue;
    if (factor) return split_on_factor(c, model, factor);
    int fraction = fractional_unknown(system, model);
    return fraction && split_on_value(c, fraction, round_down(model->values[fraction]));
  }
  return true;
}

bool sf_sym_refute(sf_env *env, int count, const sf_sym *conditions) {
  sf_arena_free(&env->scratch);
  sf_work work = {&env->scratch, WORK_LIMIT};
  sf_problem problem;
  sf_problem_state(env, &work, count, conditions, &problem);
  proof_case all = {.system = {.work = &work, .unknown_count = problem.unknown_count}};
  for (int unknown = 1; unknown <= problem.unknown_count; unknown++)
    all.system.bounds[unknown] = (sf_range){SF_NO_MIN, SF_NO_MAX};
  for (int unknown = 1; unknown <= problem.unknown_count; unknown++)
    sf_system_narrow(&all.system, unknown, problem.bounds[unknown]);
  for (int i = 0; i < problem.formulas.count; i++) assume(&all, problem.formulas.items[i]);
  bool is_refuted = is_impossible(&all);
  sf_arena_free(&env->scratch);
  return is_refuted;
}
