/* csv.c: finding the numbers in a table as people save it.
 *
 * A census decides which columns hold numbers. The rows before the first complete one are titles
 * and the header. From there on a row is read whole, or else is an error that names its line: a
 * guess that could change a value is left to an option. */
#include "table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Counts the cells of the rows that hold a number. */
static sf_status take_census(table *self) {
  for (;;) {
    TRY(next_row(self));
    if (!self->row.count) return SF_OK;
    int64_t first = 0, width = self->form.width;
    while (first < self->row.count && !is_number(self->row.cells[first])) first++;
    if (first == self->row.count || self->row.count < width) continue;
    for (int64_t i = 0; i < width; i++) {
      cell_kind kind = kind_of(self->row.cells[i]);
      self->columns[i].counts[kind]++;
      self->columns[i].quantities += kind == CELL_TEXT && is_quantity(self->row.cells[i]);
    }
  }
}

/* One name over rows like "1,5" is a title over two columns, or the header of one. */
static bool may_be_one_column(const table *self) {
  if (self->options->delimiter || self->form.delimiter != ',' || self->form.width != 2)
    return false;
  for (int i = 0; i < 2; i++)
    if (numbers_in(&self->columns[i]) != self->columns[i].counts[CELL_WHOLE]) return false;
  return self->used == 2 && self->header.count == 1;
}

static sf_status choose_column(table *self, const char *item, size_t length) {
  for (int64_t i = 0; i < self->form.width; i++) {
    cell name = self->columns[i].name;
    if (!length || name.length != length || memcmp(name.chars, item, length) != 0) continue;
    self->columns[i].is_used = true;
    return SF_OK;
  }
  char *end;
  int64_t first = strtoll(item, &end, 10), last = *end == '-' ? strtoll(end + 1, &end, 10) : first;
  if (end != item + length || first < 1 || last < first || last > self->form.width)
    return fail(
        self->err, SF_ERR_INVALID,
        "there is no column '%.*s'. Give a name from the header, or a number from 1 to %" PRId64
        ".",
        (int)length, item, self->form.width);
  for (int64_t i = first - 1; i < last; i++) self->columns[i].is_used = true;
  return SF_OK;
}

static sf_status choose_columns(table *self) {
  const char *list = self->options->columns;
  if (!list) return self->options->has_known_shape ? SF_OK : leave_out_identifiers(self);
  for (int64_t i = 0; i < self->form.width; i++) self->columns[i].is_used = false;
  for (size_t length = 0; list; list = list[length] ? list + length + 1 : NULL) {
    length = strcspn(list, ",");
    TRY(choose_column(self, list, length));
  }
  self->used = 0;
  for (int64_t i = 0; i < self->form.width; i++) self->used += self->columns[i].is_used;
  return SF_OK;
}

static char likelier_mark(int64_t points, int64_t commas) {
  return commas > points ? ',' : points ? '.' : 0;
}

/* A column's own cells decide, and else those of the others. */
static void choose_decimals(table *self) {
  int64_t points = 0, commas = 0;
  for (column *each = self->columns; each < self->columns + self->form.width; each++) {
    points += each->is_used * each->counts[CELL_POINT];
    commas += each->is_used * each->counts[CELL_COMMA];
  }
  for (column *each = self->columns; each < self->columns + self->form.width; each++) {
    each->decimal = self->options->decimal;
    if (!each->decimal)
      each->decimal = likelier_mark(each->counts[CELL_POINT], each->counts[CELL_COMMA]);
    if (!each->decimal && !(points && commas)) each->decimal = likelier_mark(points, commas);
  }
}

static sf_status read_value(table *self, int64_t position, double *out_value,
                            int64_t *out_integer) {
  const column *of = &self->columns[position];
  cell text = cell_at(&self->row, position);
  const char *fault = NULL;
  if (!read_number(text, of->decimal ? of->decimal : '.', out_value)) {
    cell_kind kind = kind_of(text);
    fault = kind == CELL_MISSING ? "is a missing or infinite value. Fill it in, or remove the row"
            : kind == CELL_TEXT  ? "is not a number. Correct it, or choose columns with --columns"
                                 : "has another decimal mark than its column. Use one throughout";
    if (!self->rows && kind == CELL_TEXT)
      fault = "is not a number. Correct it, or pass --header or --skip if this line is not data";
    if (kind == CELL_TEXT && is_quantity(text))
      fault = "has a unit. Remove it, or choose columns with --columns";
    if (!self->rows && !position && !text.length && !self->header.count)
      fault = "is a missing value. Fill it in, or pass --header if this line names the columns";
  } else if (!of->decimal && kind_of(text) == CELL_EITHER &&
             (self->form.delimiter == ';' || memchr(text.chars, ',', text.length))) {
    fault = "may have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,";
  } else if (!isfinite(*out_value)) {
    fault = "is too large for float64. Scale the column";
  } else if (out_integer && !read_integer(text, of->decimal ? of->decimal : '.', out_integer)) {
    fault = "is not a whole number within int64. Correct it, or give the input a float type";
  }
  if (!fault) return SF_OK;
  return fail_at(self, self->row.line, ", %s: '%.*s' %s", column_text(self, position), SHOWN(text),
                 fault);
}

/* As where two files were joined. */
static bool repeats_header(const table *self) {
  for (int64_t i = 0; i < self->header.count; i++) {
    cell own = cell_at(&self->row, i), name = self->header.cells[i];
    size_t mark = own.length == name.length + 3 && !memcmp(own.chars, "\xef\xbb\xbf", 3) ? 3 : 0;
    if (own.length != name.length + mark || memcmp(own.chars + mark, name.chars, name.length) != 0)
      return false;
  }
  return self->header.count && !tally_row(self).numbers;
}

static sf_status make_room(table *self) {
  if (self->rows < self->room) return SF_OK;
  self->room = 2 * self->room + 1;
  size_t bytes = 8 * (size_t)self->room * (size_t)self->used;
  double *values = realloc(self->values, bytes);
  if (!values) return out_of_memory(self->err);
  self->values = values;
  if (!self->options->wants_integers) return SF_OK;
  int64_t *integers = realloc(self->integers, bytes);
  if (!integers) return out_of_memory(self->err);
  self->integers = integers;
  return SF_OK;
}

static bool looks_for_totals(const table *self) {
  return self->options->totals != TOTALS_KEPT && !self->options->has_known_shape;
}

static sf_status pass_total(table *self, int64_t line) {
  if (self->options->totals != TOTALS_DROPPED)
    return fail_at(self, line,
                   " looks like a total of other lines, and not data. Pass --totals "
                   "drop or --totals keep.");
  note_line(self, line, "a total");
  add_to_sums(self, NULL);
  return SF_OK;
}

static sf_status read_row(table *self) {
  TRY(make_room(self));
  int64_t line = self->row.line, at = self->rows * self->used;
  const double *values = self->values + at;
  if (looks_for_totals(self) && is_named_total(self)) return pass_total(self, line);
  if (has_long_row(self) ||
      (self->row.count < self->form.width && tally_row(self).numbers < self->used))
    return fail_at(self, line,
                   ": most rows have %" PRId64 " cells, but this one has %" PRId64
                   ". Mend it, and quote any text that holds the delimiter.",
                   self->form.width, self->row.count);
  for (int64_t i = 0; i < self->form.width; i++) {
    if (!self->columns[i].is_used) continue;
    TRY(read_value(self, i, self->values + at, self->integers ? self->integers + at : NULL));
    at++;
  }
  if (looks_for_totals(self) && is_unnamed_total(self, values)) return pass_total(self, line);
  add_to_sums(self, values);
  if (!self->rows++) self->first_line = line;
  self->last_line = line;
  return SF_OK;
}

/* Whether only remarks of one cell follow, the current row included. */
static sf_status is_footer(table *self, bool *out_answer) {
  *out_answer = self->rows && self->form.width > 1 && self->row.filled == 1;
  if (!*out_answer) return SF_OK;
  text_cursor rest = self->text;
  record later = {0};
  sf_status status = SF_OK;
  for (const record *row = &self->row; status == SF_OK && *out_answer && row->count; row = &later) {
    *out_answer = row->filled == 1 && kind_of(row->cells[0]) == CELL_TEXT &&
                  memchr(row->cells[0].chars, ' ', row->cells[0].length);
    status = next_record(&rest, self->form.delimiter, &later, self->err);
  }
  free(later.cells);
  return status;
}

static sf_status read_rows(table *self) {
  bool is_over = false;
  for (;;) {
    TRY(next_row(self));
    if (!self->row.count) return SF_OK;
    const char *passed = is_comment(self)       ? "comments"
                         : repeats_header(self) ? "the header again"
                                                : NULL;
    if (!passed && !is_over) TRY(is_footer(self, &is_over));
    if (passed || is_over) {
      note_line(self, self->row.line, passed ? passed : "remarks");
      continue;
    }
    TRY(read_row(self));
  }
}

/* What only the whole table shows: a header of numbers, or a total at either end. */
static sf_status check_ends(table *self, text_cursor data) {
  const csv_options *options = self->options;
  if (options->header == HEADER_GUESSED && !options->has_known_shape &&
      self->header.filled < self->used) {
    self->text = data;
    do TRY(next_row(self));
    while (self->row.line < self->first_line);
    TRY(check_first_row(self));
  }
  if (!looks_for_totals(self)) return SF_OK;
  bool is_last = sums_the_rest(self, self->values + (self->rows - 1) * self->used);
  if (!is_last && !sums_the_rest(self, self->values)) return SF_OK;
  TRY(pass_total(self, is_last ? self->last_line : self->first_line));
  size_t bytes = 8 * (size_t)--self->rows * (size_t)self->used;
  if (!is_last) memmove(self->values, self->values + self->used, bytes);
  if (!is_last && self->integers) memmove(self->integers, self->integers + self->used, bytes);
  return SF_OK;
}

static sf_status no_numbers(table *self) {
  return fail(self->err, SF_ERR_INVALID,
              "no row of numbers was found. Check the file, or name its --delimiter.");
}

static sf_status read_table(table *self, const char *bytes, size_t size) {
  TRY(open_text(bytes, size, &self->start, &self->copy, self->err));
  for (int64_t i = 0; i < self->options->skip && self->start.at < self->start.end; i++)
    skip_line(&self->start);
  TRY(find_dialect(&self->start, self->options, &self->form, self->err));
  self->text = self->start;
  self->columns = calloc((size_t)self->form.width + 1, sizeof *self->columns);
  if (!self->columns) return out_of_memory(self->err);
  TRY(take_census(self));
  for (column *each = self->columns; each < self->columns + self->form.width; each++) {
    each->name = (cell){"", 0};
    /* Where text and numbers mix, an error is better than a column dropped. */
    each->is_used = (numbers_in(each) && 4 * numbers_in(each) >= each->counts[CELL_TEXT]) ||
                    2 * each->quantities > each->counts[CELL_TEXT];
    self->used += each->is_used;
  }
  if (!self->used) return no_numbers(self);
  TRY(read_preamble(self));
  if (may_be_one_column(self))
    return fail_at(self, self->text.line,
                   " may be two numbers, or one with a decimal comma. Pass --delimiter , "
                   "for two, or --decimal , for one.");
  TRY(choose_columns(self));
  choose_decimals(self);
  self->sums = calloc((size_t)self->used, sizeof *self->sums);
  if (!self->sums) return out_of_memory(self->err);
  text_cursor data = self->text;
  TRY(read_rows(self));
  if (!self->rows) return no_numbers(self);
  TRY(check_ends(self, data));
  finish_notes(self);
  return SF_OK;
}

sf_status read_csv(const char *bytes, size_t size, const csv_options *options, array *out,
                   sf_error *err) {
  size_t length;
  table self = {.options = options, .notes = open_memstream(&out->notes, &length), .err = err};
  if (!self.notes) return out_of_memory(err);
  sf_status status = read_table(&self, bytes, size);
  fclose(self.notes);
  out->copy = self.integers ? (void *)self.integers : self.values;
  out->tensor = (sf_tensor){.data = out->copy,
                            .dtype = self.integers ? SF_INT64 : SF_FLOAT64,
                            .rank = 2,
                            .sizes = {self.rows, self.used},
                            .strides = {self.used, 1}};
  void *held[] = {self.copy,
                  self.columns,
                  self.sums,
                  self.row.cells,
                  self.header.cells,
                  self.comment.cells,
                  self.integers ? self.values : NULL};
  for (int i = 0; i < COUNT(held); i++) free(held[i]);
  return status;
}
