/* totals.c: rows that sum up other rows, known by their label or by their values. */
#include "table.h"

#include <math.h>

bool is_named_total(const table *self) {
  int64_t first = 0;
  while (!self->row.cells[first].length) first++;
  return is_among(self->row.cells[first],
                  "total|totals|total:|subtotal|grand total|sum|average|mean");
}

/* Fractions are saved rounded, so their total need not be the sum of what was saved. */
static bool agrees(const column *of, double value, double sum) {
  return sum != 0 && fabs(value - sum) <= (fractions_in(of) ? 1e-3 * fabs(sum) : 0);
}

static bool lacks_label(const table *self) {
  for (int64_t i = 0; i < self->form.width; i++) {
    const column *each = &self->columns[i];
    if (each->is_used || cell_at(&self->row, i).length) continue;
    if (each->counts[CELL_TEXT] + numbers_in(each) > each->counts[CELL_MISSING]) return true;
  }
  return false;
}

bool is_unnamed_total(const table *self, const double *values) {
  if (self->rows < 2 || !lacks_label(self)) return false;
  int64_t at = 0, agreeing = 0;
  for (const column *each = self->columns; each < self->columns + self->form.width; each++) {
    if (!each->is_used) continue;
    running_sum sum = self->sums[at];
    double value = values[at++];
    agreeing += agrees(each, value, sum.all) || agrees(each, value, sum.section) ||
                (value != 0 && fabs(value - sum.all / (double)self->rows) < 2e-3 * fabs(value));
  }
  return 2 * agreeing >= self->used && (agreeing > 1 || self->used < 3);
}

void add_to_sums(table *self, const double *values) {
  for (int64_t i = 0; i < self->used; i++) {
    running_sum *sum = &self->sums[i];
    sum->section = values ? sum->section + values[i] : 0;
    if (values) sum->all += values[i], sum->terms += values[i] != 0;
  }
}

/* Small integers add up by chance, as in 1, 2, 3, 6, so the agreement must be an unlikely one. */
bool sums_the_rest(const table *self, const double *values) {
  int64_t at = 0, agreeing = 0;
  double odds = 1;
  for (const column *each = self->columns; each < self->columns + self->form.width; each++) {
    if (!each->is_used) continue;
    running_sum sum = self->sums[at];
    double value = values[at++];
    if (sum.terms < 4 || !agrees(each, value, sum.all - value)) continue;
    agreeing++;
    odds *= fractions_in(each) ? 100 : fabs(value);
  }
  return 2 * agreeing > self->used ? odds >= 100
                                   : agreeing > 1 && odds >= 1e4 && 4 * agreeing >= self->used;
}
