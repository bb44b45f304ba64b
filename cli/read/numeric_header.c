/* numeric_header.c: a first row of numbers may name the columns, as years and wavelengths do. It
 * is suspect where it looks like a scale, and the rows below it do not. */
#include "table.h"

#include <math.h>

static bool is_year(double value) { return value >= 1800 && value <= 2200; }

static bool has_even_steps(const double *row, int64_t count) {
  double step = (row[count - 1] - row[0]) / (double)(count - 1);
  for (int64_t i = 1; i < count; i++)
    if (!(fabs(row[i] - row[i - 1] - step) < 0.01 * fabs(step))) return false;
  return true;
}

/* 0, 1, ... or 1, 2, ... */
static bool is_numbering(const table *self) {
  const double *row = self->values;
  return (row[0] == 0 || row[0] == 1) && row[1] == row[0] + 1 && has_even_steps(row, self->used);
}

/* Three numbers have even steps by chance, and many a small example starts with 1, 2, 3. */
static bool is_only_scale(const table *self) {
  if (self->used < 3 || !has_even_steps(self->values, self->used)) return false;
  if (self->used == 3 && (!is_numbering(self) || (self->rows < 8 && self->values[0] == 1)))
    return false;
  int64_t alike = 0;
  for (int64_t row = 1; row < self->rows; row++)
    alike += has_even_steps(self->values + row * self->used, self->used);
  return 4 * alike < self->rows;
}

/* How the first row compares with the rest, as counts of columns. */
typedef struct {
  int64_t rises, falls, whole;
  int64_t over_fractions; /* where most other values have a fraction */
  int64_t alone_whole;    /* where nearly all do */
  int64_t far, years;     /* where it is far outside the others' range; or alone a year */
  bool has_label_name;
} contrast;

static void compare_column(const table *self, int64_t at, contrast *found) {
  const double *values = self->values + at;
  double first = *values, low = INFINITY, high = -INFINITY;
  int64_t fractions = 0, years = 0;
  for (int64_t row = 1; row < self->rows; row++) {
    double value = values[row * self->used];
    low = value < low ? value : low, high = value > high ? value : high;
    fractions += value != floor(value);
    years += is_year(value);
  }
  found->rises += at > 0 && first > values[-1];
  found->falls += at > 0 && first < values[-1];
  found->over_fractions += 2 * fractions >= self->rows;
  found->alone_whole += 50 * fractions >= 49 * (self->rows - 1);
  found->far += self->rows > 3 && high > low && fmax(first - high, low - first) > 3 * (high - low);
  found->years += is_year(first) && 4 * years < self->rows;
}

static bool may_be_header(const table *self) {
  contrast found = {0};
  int64_t used = self->used, at = 0;
  for (int64_t i = 0; i < self->form.width; i++) {
    cell text = cell_at(&self->row, i);
    if (!self->columns[i].is_used) {
      found.has_label_name |= names_labels(text);
      continue;
    }
    found.whole += kind_of(text) == CELL_WHOLE;
    compare_column(self, at++, &found);
  }
  bool is_whole = found.whole == used, are_years = is_whole && found.years == used;
  bool is_over_fractions = is_whole && 2 * found.over_fractions > used;
  if (used == 1) return found.has_label_name || (found.far && (is_over_fractions || are_years));
  if (found.rises + found.falls < used - 1) return false; /* names differ */
  bool is_ordered = !found.rises || !found.falls;
  bool is_telling = used > 3 || 2 * found.alone_whole > used || is_numbering(self);
  return (is_over_fractions && is_telling) || found.has_label_name ||
         (is_ordered && (are_years || found.far == used || is_only_scale(self)));
}

sf_status check_first_row(table *self) {
  if (self->rows < 3 || !may_be_header(self)) return SF_OK;
  return fail_at(self, self->row.line,
                 " is unlike the lines below it, so it may be a header of numbers or data. Pass "
                 "--header or --no-header.");
}
