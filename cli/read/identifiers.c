/* identifiers.c: columns whose numbers name the rows, and measure nothing.
 *
 * A column's name or the way it was written raises the question, and its values answer it. Values
 * alone never leave a column out: sorted data counts upward too. */
#include "table.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

typedef enum { MEASURE, PERHAPS_LABEL, LABEL } meaning;

static cell last_word(cell name) {
  const unsigned char *first = (const unsigned char *)name.chars, *end = first + name.length;
  while (end > first && !isalnum(end[-1])) end--;
  const unsigned char *at = end;
  while (at > first && isalpha(at[-1]) && !(at < end && isupper(*at) && islower(at[-1]))) at--;
  return (cell){(const char *)at, (size_t)(end - at)};
}

static meaning meaning_of(cell name) {
  cell word = last_word(name);
  if (is_among(word, "id|uid|uuid|guid|rowid|idx|key|code|zip|zipcode|postcode|sku|isbn|phone|"
                     "serial|subject|patient|participant") ||
      is_among(name, "index|level_0") ||
      (name.length > 3 && is_among((cell){name.chars, 3}, "id_|id ")))
    return LABEL;
  /* As in "customerid", but not "humid". */
  bool ends_in_id = word.length > 6 && is_among((cell){word.chars + word.length - 2, 2}, "id");
  return ends_in_id || is_among(word, "no|nr|num|number|index|row|line|seq|sample|case|obs|"
                                      "observation|record|item|name|customer|user|userid|itemid")
             ? PERHAPS_LABEL
             : MEASURE;
}

bool names_labels(cell name) {
  return meaning_of(name) != MEASURE || is_among(name, "wavelength|year|country|label");
}

/* What holds for all of a column's numbers. */
typedef struct {
  int64_t count;
  double first;
  bool are_whole, rise, count_by_one;
  bool are_quoted; /* in the first column, while other cells are not */
} pattern;

/* Stops as soon as the column has none of the properties that could matter. */
static sf_status find_pattern(table *self, int64_t position, bool is_suspect, pattern *out) {
  text_cursor data = self->text;
  double value, last = 0;
  *out = (pattern){0, 0, true, true, true, position == 0};
  while (out->are_whole && (is_suspect || out->count_by_one || out->are_quoted)) {
    TRY(next_row(self));
    if (!self->row.count) break;
    cell text = cell_at(&self->row, position);
    cell_kind kind = kind_of(text);
    if (kind < CELL_WHOLE || !read_number(text, kind == CELL_COMMA ? ',' : '.', &value)) continue;
    if (!out->count++) out->first = value, last = value - 1;
    out->are_whole &= value == floor(value);
    out->rise &= value > last;
    out->count_by_one &= value == last + 1;
    out->are_quoted &= kind == CELL_WHOLE && self->row.is_first_quoted && !self->row.is_last_quoted;
    last = value;
  }
  self->text = data;
  return SF_OK;
}

static int64_t columns_of_fractions(const table *self) {
  int64_t count = 0;
  for (int64_t i = 0; i < self->form.width; i++)
    count += self->columns[i].is_used && fractions_in(&self->columns[i]);
  return count;
}

/* pandas and R write the index under empty names, and give those other names when they read it. */
static bool is_unnamed_index(const table *self, int64_t position) {
  cell name = self->columns[position].name;
  if (is_among(name, "Unnamed: 0|Unnamed: 0.1|Unnamed: 0.2|...1")) return true;
  if (self->header.count < self->form.width) return false;
  int64_t unnamed = 0;
  while (unnamed < self->form.width && !self->columns[unnamed].name.length) unnamed++;
  for (int64_t i = unnamed; i < self->form.width; i++)
    if (self->columns[i].is_used && !self->columns[i].name.length) return false;
  return position < unnamed;
}

static sf_status judge(table *self, int64_t position) {
  column *each = &self->columns[position];
  meaning named = meaning_of(each->name);
  bool is_bare = position == 0 && !each->name.length;
  if (is_unnamed_index(self, position)) each->labels = "row numbers";
  if (each->labels || (named == MEASURE && !is_bare)) return SF_OK;
  pattern found;
  TRY(find_pattern(self, position, !is_bare || self->has_short_header, &found));
  if (!found.are_whole) return SF_OK;
  bool numbers_rows = found.count_by_one && (found.first == 0 || found.first == 1), is_open;
  if (is_bare) {
    /* A header that is a cell short may also be a title. */
    bool is_short = self->has_short_header && self->form.width > 2;
    if (found.are_quoted || (is_short && numbers_rows)) each->labels = "row names";
    is_open = is_short || (numbers_rows && found.count > 3 && columns_of_fractions(self) > 1);
  } else {
    if (named == LABEL ? found.rise || is_among(each->name, "id") : found.count_by_one)
      each->labels = "identifiers";
    is_open = named == LABEL || (found.rise && found.count > 2);
  }
  if (each->labels || !is_open) return SF_OK;
  return fail(self->err, SF_ERR_INVALID,
              "%s may hold row numbers or identifiers, and not data. Name the columns to use with "
              "--columns.",
              column_text(self, position));
}

sf_status leave_out_identifiers(table *self) {
  /* Where there is nothing else, identifiers are the data. */
  bool has_measures = false;
  for (int64_t i = 0; i < self->form.width; i++)
    has_measures |= self->columns[i].is_used && meaning_of(self->columns[i].name) != LABEL;
  for (int64_t i = 0; has_measures && self->used > 1 && i < self->form.width; i++) {
    if (!self->columns[i].is_used) continue;
    TRY(judge(self, i));
    if (self->columns[i].labels) self->columns[i].is_used = false, self->used--;
  }
  return SF_OK;
}
