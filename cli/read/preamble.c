/* preamble.c: telling titles, comments and the header from the rows of data. */
#include "table.h"

#include <string.h>

tally tally_row(const table *self) {
  tally found = {0};
  for (int64_t i = 0; i < self->row.count && i < self->form.width; i++) {
    if (!self->columns[i].is_used) continue;
    cell_kind kind = kind_of(self->row.cells[i]);
    found.numbers += kind >= CELL_WHOLE;
    found.words += kind == CELL_TEXT;
  }
  return found;
}

bool has_long_row(const table *self) {
  for (int64_t i = self->form.width; i < self->row.count; i++)
    if (self->row.cells[i].length) return true;
  return false;
}

/* A line such as "# made by ..." is a comment, but a row whose first column holds "#12" is data. */
bool is_comment(const table *self) {
  return self->row.is_comment &&
         (self->row.cells[0].length == 1 || self->row.cells[0].chars[1] == ' ' ||
          tally_row(self).numbers < self->used);
}

static void keep_row(table *self, record *as) {
  record spare = *as;
  *as = self->row;
  self->row = spare;
}

/* numpy.savetxt writes the header as a comment. */
static void keep_if_names(table *self) {
  record *row = &self->row;
  cell *first = row->cells;
  if (tally_row(self).numbers || !first->length) return;
  do first->chars++, first->length--;
  while (first->length && *first->chars == ' ');
  if (!first->length && self->form.delimiter == ' ')
    memmove(first, first + 1, sizeof *first * (size_t)--row->count);
  if (row->count == self->form.width) keep_row(self, &self->comment);
}

/* ",0,1,2" is what pandas writes over columns without names. */
static bool numbers_columns(const table *self) {
  int64_t at = 1, number;
  while (at < self->row.count && read_integer(self->row.cells[at], '.', &number) &&
         number == at - 1)
    at++;
  return at == self->form.width && at > 1 && !self->row.cells[0].length &&
         self->columns[0].is_used && !self->header.count;
}

/* Whether a row before the data names the columns, or could. */
static bool is_heading(const table *self, tally found) {
  bool is_wide = self->row.count >= self->form.width && self->row.filled + 1 >= self->used;
  bool is_wanted = self->header.count < self->form.width || self->header.filled + 1 < self->used;
  if (self->options->header == HEADER_PRESENT && is_wanted && is_wide) return true;
  if (numbers_columns(self)) return true;
  return !found.numbers &&
         (found.words || (self->row.filled == 1 && !self->header.count && self->form.width > 1));
}

/* A row with some numbers, such as "Year,2024", is
 * a title if a full header follows; otherwise it is data, and fails as such. */
static sf_status pass_preamble(table *self) {
  text_cursor data = self->text = self->start;
  bool is_doubted = false;
  while (self->options->header != HEADER_ABSENT) {
    TRY(next_row(self));
    if (!self->row.count) break;
    if (is_comment(self)) {
      keep_if_names(self);
      continue;
    }
    tally found = tally_row(self);
    bool has_header = self->header.filled >= self->used;
    if (!is_heading(self, found)) {
      if (found.numbers == self->used && !has_long_row(self)) break;
      is_doubted = true;
    } else if (!is_doubted || (!has_header && self->row.filled >= self->used)) {
      is_doubted = false;
      data = self->text;
      if (self->row.filled > self->header.filled || self->header.count != self->form.width)
        keep_row(self, &self->header);
    }
  }
  self->text = data;
  return SF_OK;
}

static sf_status note_preamble(table *self) {
  const char *data = self->text.at;
  for (self->text = self->start; self->text.at < data;) {
    TRY(next_row(self));
    bool is_header = self->row.line == self->header.line && self->header.filled >= self->used - 1;
    note_line(self, self->row.line,
              is_header              ? "the header"
              : self->row.is_comment ? "comments"
                                     : "titles or remarks");
  }
  return SF_OK;
}

/* A header that is one cell short leaves out the row names, as R's does, or else an empty column
 * after a last delimiter. */
static void name_columns(table *self) {
  int64_t width = self->form.width;
  const record *names = self->header.count ? &self->header : &self->comment;
  const column *last = &self->columns[width - 1];
  bool is_short = names->count && names->count == width - 1 && names->filled == names->count;
  self->has_short_header = is_short && (numbers_in(last) || last->counts[CELL_TEXT]);
  int shift = self->has_short_header;
  for (int64_t i = shift; (is_short || names->count >= width) && i < width; i++)
    self->columns[i].name = cell_at(names, i - shift);
}

sf_status read_preamble(table *self) {
  TRY(pass_preamble(self));
  name_columns(self);
  return note_preamble(self);
}
