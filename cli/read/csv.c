/* csv.c: finding the numbers in a table as people save it.
 *
 * A census decides which columns hold numbers. The rows before the first complete one are titles
 * and the header. From there on a row is read whole, or else is an error that names its line: a
 * guess that could change a value is left to an option. */
#include "array.h"
#include "dialect.h"
#include "number.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  int64_t counts[CELL_KIND_COUNT];
  cell name;
  bool is_used;
  char decimal; /* 0 if nothing in the file tells */
} column;

typedef struct {
  const csv_options *options;
  text_cursor start, text;
  char *copy;
  dialect form;
  record row, header;
  column *columns;
  int64_t used, rows;
  array *out;
  sf_error *err;
} table;

#define SHOWN(text) (int)((text).length < 60 ? (text).length : 60), (text).chars
#define fail_at(self, format, ...)                                                                 \
  fail((self)->err, SF_ERR_INVALID, "line %" PRId64 format, (self)->row.line, ##__VA_ARGS__)

__attribute__((format(printf, 2, 3))) static void note(table *self, const char *format, ...) {
  size_t length = strlen(self->out->note);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(self->out->note + length, sizeof self->out->note - length, format, arguments);
  va_end(arguments);
}

static sf_status next_row(table *self) {
  return next_record(&self->text, self->form.delimiter, &self->row, self->err);
}

static bool is_word(cell text, const char *word) {
  return strlen(word) == text.length && !strncasecmp(word, text.chars, text.length);
}

static int64_t numbers_in(const column *of) {
  return of->counts[CELL_WHOLE] + of->counts[CELL_POINT] + of->counts[CELL_COMMA] +
         of->counts[CELL_EITHER];
}

/* Counts the cells of the rows that hold a number. */
static sf_status take_census(table *self) {
  for (;;) {
    TRY(next_row(self));
    if (!self->row.count) return SF_OK;
    int64_t first = 0, width = self->form.width;
    while (first < self->row.count && !is_number(self->row.cells[first])) first++;
    if (first == self->row.count || self->row.count < width) continue;
    for (int64_t i = 0; i < width; i++) self->columns[i].counts[kind_of(self->row.cells[i])]++;
  }
}

/* How many of the used columns hold this row's numbers, and how many its text. */
typedef struct {
  int64_t numbers, words;
} tally;

static tally tally_row(const table *self) {
  tally found = {0};
  for (int64_t i = 0; i < self->row.count && i < self->form.width; i++) {
    if (!self->columns[i].is_used) continue;
    cell_kind kind = kind_of(self->row.cells[i]);
    found.numbers += kind >= CELL_WHOLE;
    found.words += kind == CELL_TEXT;
  }
  return found;
}

static bool has_long_row(const table *self) {
  for (int64_t i = self->form.width; i < self->row.count; i++)
    if (self->row.cells[i].length) return true;
  return false;
}

/* A line such as "# made by ..." is a comment, but a row whose first column holds "#12" is data. */
static bool is_comment(const table *self) {
  return self->row.is_comment &&
         (self->row.cells[0].length == 1 || self->row.cells[0].chars[1] == ' ' ||
          tally_row(self).numbers < self->used);
}

static void keep_as_header(table *self) {
  record spare = self->header;
  self->header = self->row;
  self->row = spare;
}

/* pandas numbers its columns from 0, and years head many a table. */
static bool counts_upward(const table *self) {
  double expected = -1, value;
  int64_t run = 0;
  bool has_fractions = false;
  for (int64_t i = 0; i < self->form.width; i++) {
    const column *each = &self->columns[i];
    cell text = cell_at(&self->row, i);
    if (!each->is_used || (!i && !is_number(text))) continue;
    if (kind_of(text) != CELL_WHOLE || !read_number(text, '.', &value)) return false;
    if (expected < 0 ? value != 0 && (value < 1900 || value > 2100) : value != expected)
      return false;
    expected = value + 1;
    run++;
    has_fractions |= numbers_in(each) > each->counts[CELL_WHOLE];
  }
  return run > 2 || (run == 2 && has_fractions);
}

/* Whether a row before the data names the columns, or could. */
static bool is_heading(const table *self, tally found) {
  bool is_wide = self->row.count >= self->form.width && self->row.filled + 1 >= self->used;
  bool is_wanted = self->header.count < self->form.width || self->header.filled + 1 < self->used;
  if (self->options->header == HEADER_PRESENT && is_wanted && is_wide) return true;
  return !found.numbers &&
         (found.words || (self->row.filled == 1 && !self->header.count && self->form.width > 1));
}

/* Leaves the cursor before the first row of data. A row with some numbers, such as "Year,2024", is
 * a title if a full header follows; otherwise it is data, and fails as such. */
static sf_status pass_preamble(table *self) {
  text_cursor data = self->text = self->start;
  bool is_doubted = false;
  while (self->options->header != HEADER_ABSENT) {
    TRY(next_row(self));
    if (!self->row.count) break;
    if (is_comment(self)) continue;
    tally found = tally_row(self);
    bool has_header = self->header.filled >= self->used;
    if (!has_header && self->options->header == HEADER_GUESSED && counts_upward(self))
      return fail_at(
          self, " counts upward, so it may be a header or data. Pass --header or --no-header.");
    if (!is_heading(self, found)) {
      if (found.numbers == self->used && !has_long_row(self)) break;
      is_doubted = true;
    } else if (!is_doubted || (!has_header && self->row.filled >= self->used)) {
      is_doubted = false;
      data = self->text;
      if (self->row.filled > self->header.filled || self->header.count != self->form.width)
        keep_as_header(self);
    }
  }
  self->text = data;
  for (int64_t i = 0; self->header.count >= self->form.width && i < self->form.width; i++)
    self->columns[i].name = self->header.cells[i];
  return SF_OK;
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
  column *first = &self->columns[0];
  /* pandas and R write row numbers under an empty name. */
  if (self->used > 1 && self->header.count >= self->form.width &&
      self->header.filled + 1 >= self->form.width &&
      (!first->name.length || is_word(first->name, "Unnamed: 0")))
    first->is_used = false;
  for (int64_t i = 0; list && i < self->form.width; i++) self->columns[i].is_used = false;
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

static sf_status read_value(table *self, int64_t position, double *out_value) {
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
  } else if (!of->decimal && kind_of(text) == CELL_EITHER &&
             (self->form.delimiter == ';' || memchr(text.chars, ',', text.length))) {
    fault = "may have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,";
  } else if (!isfinite(*out_value)) {
    fault = "is too large for float64. Scale the column";
  }
  if (!fault) return SF_OK;
  return fail_at(self, ", column %" PRId64 "%s%.*s%s: '%.*s' %s", position + 1,
                 of->name.length ? " (" : "", SHOWN(of->name), of->name.length ? ")" : "",
                 SHOWN(text), fault);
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

static bool is_total(const table *self) {
  static const char *const words[] = {"total",       "totals", "total:",  "subtotal",
                                      "grand total", "sum",    "average", "mean"};
  int64_t first = 0;
  while (!self->row.cells[first].length) first++;
  for (int i = 0; i < COUNT(words); i++)
    if (is_word(self->row.cells[first], words[i])) return true;
  return false;
}

static sf_status read_row(table *self, double *values) {
  if (has_long_row(self) ||
      (self->row.count < self->form.width && tally_row(self).numbers < self->used))
    return fail_at(self,
                   ": most rows have %" PRId64 " cells, but this one has %" PRId64
                   ". Mend it, and quote any text that holds the delimiter.",
                   self->form.width, self->row.count);
  if (!self->options->columns && is_total(self))
    return fail_at(self,
                   " looks like a total, not a point. Remove it, or keep it by naming --columns.");
  for (int64_t i = 0; i < self->form.width; i++)
    if (self->columns[i].is_used) TRY(read_value(self, i, values++));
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
  double *values = NULL;
  for (int64_t room = 0;;) {
    bool is_over;
    TRY(next_row(self));
    if (!self->row.count) break;
    if (is_comment(self) || repeats_header(self)) continue;
    TRY(is_footer(self, &is_over));
    if (is_over) {
      note(self, "left out the remarks from line %" PRId64 " on\n", self->row.line);
      break;
    }
    if (self->rows == room) {
      room = 2 * room + 1;
      values = realloc(values, sizeof *values * (size_t)room * (size_t)self->used);
      if (!values) return out_of_memory(self->err);
      self->out->copy = values;
    }
    TRY(read_row(self, values + self->rows * self->used));
    self->rows++;
  }
  self->out->tensor = (sf_tensor){.data = values,
                                  .dtype = SF_FLOAT64,
                                  .rank = 2,
                                  .sizes = {self->rows, self->used},
                                  .strides = {self->used, 1}};
  return SF_OK;
}

static void note_columns(table *self) {
  for (int64_t i = 0; !self->options->columns && i < self->form.width; i++) {
    const column *each = &self->columns[i];
    if (each->is_used || !(each->counts[CELL_TEXT] || numbers_in(each) || each->name.length))
      continue;
    note(self, "left out column %" PRId64 "%s%.*s%s, which holds %s\n", i + 1,
         each->name.length ? " (" : "", SHOWN(each->name), each->name.length ? ")" : "",
         each->counts[CELL_TEXT] ? "text"
         : numbers_in(each)      ? "row numbers"
                                 : "no value");
  }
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
    each->is_used = numbers_in(each) && 4 * numbers_in(each) >= each->counts[CELL_TEXT];
    self->used += each->is_used;
  }
  if (!self->used) return no_numbers(self);
  TRY(pass_preamble(self));
  if (may_be_one_column(self))
    return fail_at(self, " may be two numbers, or one with a decimal comma. Pass --delimiter , "
                         "for two, or --decimal , for one.");
  TRY(choose_columns(self));
  choose_decimals(self);
  note_columns(self);
  TRY(read_rows(self));
  return self->rows ? SF_OK : no_numbers(self);
}

sf_status read_csv(const char *bytes, size_t size, const csv_options *options, array *out,
                   sf_error *err) {
  table self = {.options = options, .out = out, .err = err};
  sf_status status = read_table(&self, bytes, size);
  free(self.copy);
  free(self.columns);
  free(self.row.cells);
  free(self.header.cells);
  return status;
}
