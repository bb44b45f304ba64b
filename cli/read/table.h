/* table.h: a CSV file while it is being read. */
#ifndef CLI_TABLE_H
#define CLI_TABLE_H

#include "array.h"
#include "dialect.h"
#include "number.h"

typedef struct {
  int64_t counts[CELL_KIND_COUNT];
  int64_t quantities; /* among its text */
  cell name;
  bool is_used;
  const char *labels; /* what its numbers are, if they only name the rows */
  char decimal;       /* 0 if nothing in the file tells */
} column;

/* Sums of one used column, over all the rows so far and over those since the last total. */
typedef struct {
  double all, section;
  int64_t terms; /* that are not zero */
} running_sum;

typedef struct {
  const csv_options *options;
  text_cursor start, text;
  char *copy;
  dialect form;
  record row, header, comment; /* the last is a comment that may name the columns */
  column *columns;
  bool has_short_header; /* which names all columns but the first */
  int64_t used, rows, room;
  double *values;    /* [rows, used] */
  int64_t *integers; /* the same, if they are wanted */
  running_sum *sums;
  int64_t first_line, last_line; /* of the rows */
  /* The latest lines that were passed over for one reason, which have no note yet. */
  struct {
    int64_t first, last, runs;
    const char *what;
  } passed;
  FILE *notes;
  sf_error *err;
} table;

#define SHOWN(text) (int)((text).length < 60 ? (text).length : 60), (text).chars
#define fail_at(self, line, format, ...)                                                           \
  fail((self)->err, SF_ERR_INVALID, "line %" PRId64 format, line, ##__VA_ARGS__)

static inline sf_status next_row(table *self) {
  return next_record(&self->text, self->form.delimiter, &self->row, self->err);
}

static inline int64_t numbers_in(const column *of) {
  return of->counts[CELL_WHOLE] + of->counts[CELL_POINT] + of->counts[CELL_COMMA] +
         of->counts[CELL_EITHER];
}
static inline int64_t fractions_in(const column *of) {
  return numbers_in(of) - of->counts[CELL_WHOLE];
}

/* notes.c */

/* Such as "column 2 (weight)". Valid until the next call. */
const char *column_text(const table *self, int64_t position);
void note_line(table *self, int64_t line, const char *what);
/* Ends the notes on lines, and adds those on columns. */
void finish_notes(table *self);

/* preamble.c */

/* How many of the used columns hold this row's numbers, and how many its text. */
typedef struct {
  int64_t numbers, words;
} tally;

tally tally_row(const table *self);
/* Whether `row` has something past the table's width. */
bool has_long_row(const table *self);
bool is_comment(const table *self);
/* Names the columns, and leaves the cursor before the first row of data. */
sf_status read_preamble(table *self);

/* identifiers.c */

/* Whether a column of this name would usually label the rows. */
bool names_labels(cell name);
/* Stops using the columns whose numbers only name the rows, and fails where they may. The cursor
 * is before the first row of data, and stays there. */
sf_status leave_out_identifiers(table *self);

/* numeric_header.c */

/* Fails if the first row of the values, which is also `row`, may be the columns' names. */
sf_status check_first_row(table *self);

/* totals.c */

/* Whether `row` has a label such as "Total". */
bool is_named_total(const table *self);
/* Whether `row` lacks the label that all others have, and its values sum up those before it. */
bool is_unnamed_total(const table *self, const double *values);
/* Adds a row of data to the running sums; or with NULL, after a total, starts a new section. */
void add_to_sums(table *self, const double *values);
/* Whether these values, which are among the rows, are the sums of all the others. */
bool sums_the_rest(const table *self, const double *values);

#endif
