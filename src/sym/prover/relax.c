/* The linear relaxation of a system: an exact simplex method with Gomory's cuts. */
#include "sym/prover/system.h"

#include <stdlib.h>

enum { MAX_CUTS = 12, DENOMINATOR = 0, CONSTANT = 1, FIRST = 2 };

/* Each row reads denominator * basic = constant + the sum of entry * nonbasic. Every variable is an
 * integer; all but the free ones are >= 0. Variables below `columns` stand for the monomials. */
typedef struct {
  sf_work *work;
  int rows, columns, variables;
  int64_t *cells;
  int *basic, nonbasic[SF_MAX_COLUMNS];
  /* A monomial is origin + direction * variable. */
  int64_t origin[SF_MAX_COLUMNS], direction[SF_MAX_COLUMNS];
  bool is_free[SF_MAX_COLUMNS];
  bool gave_up;
} tableau;

static int64_t *row_at(const tableau *t, int row) {
  return t->cells + (ptrdiff_t)row * (FIRST + t->columns);
}
static bool is_free(const tableau *t, int variable) {
  return variable < t->columns && t->is_free[variable];
}

int sf_model_column(const sf_model *model, sf_monomial m) {
  for (int low = 0, high = model->count; low < high;) {
    int middle = (low + high) / 2;
    if (model->columns[middle] == m) return middle;
    if (model->columns[middle] < m)
      low = middle + 1;
    else
      high = middle;
  }
  return -1;
}

static void add_column(sf_model *model, sf_monomial m) {
  if (model->count == SF_MAX_COLUMNS || sf_model_column(model, m) >= 0) return;
  int at = model->count++;
  for (; at > 0 && model->columns[at - 1] > m; at--) model->columns[at] = model->columns[at - 1];
  model->columns[at] = m;
}

static void choose_columns(const sf_system *system, sf_model *model) {
  model->count = 0;
  for (int i = 0; i < system->row_count; i++) {
    for (int j = 0; j < system->rows[i].count; j++) {
      sf_monomial m = system->rows[i].terms[j].of;
      add_column(model, m);
      if (!sf_monomial_is_product(m)) continue;
      for (; m; m >>= 8) add_column(model, sf_monomial_first(m));
    }
  }
}

static int64_t *blank_row(const tableau *t) {
  int64_t *row = row_at(t, t->rows);
  memset(row, 0, sizeof *row * (size_t)(FIRST + t->columns));
  row[DENOMINATOR] = 1;
  return row;
}

static void keep_row(tableau *t) { t->basic[t->rows++] = t->variables++; }

static void place_column(tableau *t, int column, sf_range range) {
  bool has_min = sf_is_moderate(range.min), has_max = sf_is_moderate(range.max);
  t->nonbasic[column] = column;
  t->is_free[column] = !has_min && !has_max;
  t->origin[column] = has_min ? range.min : has_max ? range.max : 0;
  t->direction[column] = has_max && !has_min ? -1 : 1;
  if (!has_min || !has_max) return;
  int64_t *row = blank_row(t);
  row[CONSTANT] = range.max - range.min;
  row[FIRST + column] = -1;
  keep_row(t);
}

static void place_row(tableau *t, const sf_model *model, sf_poly p) {
  int64_t *row = blank_row(t);
  row[CONSTANT] = p.constant;
  for (int i = 0; i < p.count; i++) {
    int column = sf_model_column(model, p.terms[i].of);
    int64_t shift;
    if (column < 0 || __builtin_mul_overflow(p.terms[i].scale, t->origin[column], &shift) ||
        __builtin_add_overflow(row[CONSTANT], shift, &row[CONSTANT]))
      return;
    row[FIRST + column] = p.terms[i].scale * t->direction[column];
  }
  if (sf_is_moderate(row[CONSTANT])) keep_row(t);
}

static void reduce(const tableau *t, int64_t *row) {
  uint64_t common = (uint64_t)row[DENOMINATOR];
  for (int j = CONSTANT; j < FIRST + t->columns && common > 1; j++) common = sf_gcd(common, row[j]);
  for (int j = 0; j < FIRST + t->columns && common > 1; j++) row[j] /= (int64_t)common;
}

/* Puts `solved`, which gives the variable that was in `column`, into another row. */
static void substitute(tableau *t, int64_t *row, const int64_t *solved, int column) {
  int64_t weight = row[FIRST + column];
  if (!weight) return;
  row[FIRST + column] = 0;
  t->work->left -= 2 * (FIRST + t->columns);
  bool overflow = __builtin_mul_overflow(row[DENOMINATOR], solved[DENOMINATOR], &row[DENOMINATOR]);
  for (int j = CONSTANT; j < FIRST + t->columns; j++) {
    int64_t added;
    overflow |= __builtin_mul_overflow(row[j], solved[DENOMINATOR], &row[j]);
    overflow |= __builtin_mul_overflow(weight, solved[j], &added);
    overflow |= __builtin_add_overflow(row[j], added, &row[j]) || row[j] == INT64_MIN;
  }
  if (overflow)
    t->gave_up = true;
  else
    reduce(t, row);
}

static void pivot(tableau *t, int at, int column) {
  int64_t *row = row_at(t, at), entry = row[FIRST + column];
  row[FIRST + column] = -row[DENOMINATOR];
  row[DENOMINATOR] = llabs(entry);
  if (entry > 0)
    for (int j = CONSTANT; j < FIRST + t->columns; j++) row[j] = -row[j];
  for (int other = 0; other < t->rows; other++)
    if (other != at) substitute(t, row_at(t, other), row, column);
  int entering = t->nonbasic[column];
  t->nonbasic[column] = t->basic[at];
  t->basic[at] = entering;
  t->work->left -= t->rows + t->columns;
  t->gave_up |= t->work->left < 0;
}

/* Afterwards no row of a bounded variable depends on a free one. */
static void make_free_variables_basic(tableau *t) {
  for (int column = 0; column < t->columns && !t->gave_up; column++) {
    if (!t->is_free[column]) continue;
    int best = -1;
    for (int i = 0; i < t->rows; i++) {
      int64_t size = llabs(row_at(t, i)[FIRST + column]);
      if (size && !is_free(t, t->basic[i]) &&
          (best < 0 || size < llabs(row_at(t, best)[FIRST + column])))
        best = i;
    }
    if (best >= 0) pivot(t, best, column);
  }
}

/* Pivots until every row holds, by Bland's rule, which cannot cycle. */
static bool is_infeasible(tableau *t) {
  while (!t->gave_up) {
    int at = -1, column = -1;
    for (int i = 0; i < t->rows; i++)
      if (row_at(t, i)[CONSTANT] < 0 && !is_free(t, t->basic[i]) &&
          (at < 0 || t->basic[i] < t->basic[at]))
        at = i;
    if (at < 0) return false;
    for (int j = 0; j < t->columns; j++)
      if (row_at(t, at)[FIRST + j] > 0 && (column < 0 || t->nonbasic[j] < t->nonbasic[column]))
        column = j;
    if (column < 0) return true;
    pivot(t, at, column);
  }
  return false;
}

static int64_t residue(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }

/* The right side of a row is a multiple of its denominator, and stays one if each number is cut to
 * its residue. Cutting the constant to a negative one leaves a multiple that cannot be negative. */
static bool cut_from(tableau *t, const int64_t *source) {
  int64_t denominator = source[DENOMINATOR], *row = blank_row(t);
  row[DENOMINATOR] = denominator;
  row[CONSTANT] = residue(source[CONSTANT], denominator) - denominator;
  for (int j = 0; j < t->columns; j++) {
    row[FIRST + j] = residue(source[FIRST + j], denominator);
    if (row[FIRST + j] && is_free(t, t->nonbasic[j])) return false;
  }
  reduce(t, row);
  keep_row(t);
  return true;
}

static bool add_cut(tableau *t) {
  for (int i = 0; i < t->rows; i++) {
    const int64_t *row = row_at(t, i);
    if (t->basic[i] < t->columns && row[CONSTANT] % row[DENOMINATOR] && cut_from(t, row))
      return true;
  }
  return false;
}

static void read_model(const tableau *t, const sf_system *system, sf_model *model) {
  for (int j = 0; j < t->columns; j++) model->column_values[j] = (double)t->origin[j];
  for (int i = 0; i < t->rows && !t->gave_up; i++) {
    const int64_t *row = row_at(t, i);
    int j = t->basic[i];
    if (j < t->columns)
      model->column_values[j] +=
          (double)t->direction[j] * (double)row[CONSTANT] / (double)row[DENOMINATOR];
  }
  for (int unknown = 1; unknown <= system->unknown_count; unknown++) {
    int column = sf_model_column(model, unknown);
    sf_range bounds = system->bounds[unknown];
    model->values[unknown] = column >= 0 ? model->column_values[column]
                                         : (double)sf_min(sf_max(0, bounds.min), bounds.max);
  }
}

void sf_system_relax(sf_system *system, sf_model *out_model) {
  choose_columns(system, out_model);
  int columns = out_model->count, most_rows = system->row_count + columns + MAX_CUTS + 1;
  tableau t = {.work = system->work, .columns = columns, .variables = columns};
  t.cells = SF_NEW(t.work->arena, int64_t, most_rows * (FIRST + columns));
  t.basic = SF_NEW(t.work->arena, int, most_rows);
  t.work->left -= 100 + most_rows * (FIRST + columns);
  for (int j = 0; j < columns; j++)
    place_column(&t, j, sf_monomial_range(out_model->columns[j], system->bounds));
  for (int i = 0; i < system->row_count; i++) place_row(&t, out_model, system->rows[i]);
  make_free_variables_basic(&t);
  for (int cuts = 0;; cuts++) {
    system->is_empty = is_infeasible(&t);
    if (system->is_empty) return;
    if (!cuts || !t.gave_up) read_model(&t, system, out_model);
    if (t.gave_up || cuts == MAX_CUTS || !add_cut(&t)) return;
  }
}
