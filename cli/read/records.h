/* records.h: delimited text as records of cells. */
#ifndef CLI_RECORDS_H
#define CLI_RECORDS_H

#include "fail.h"

/* Without its quotes, and without blanks at either end. */
typedef struct {
  const char *chars;
  size_t length;
} cell;

typedef struct {
  const char *at, *end;
  int64_t line; /* of `at`, from 1 */
} text_cursor;

/* All zeros is empty. Free `cells` with free(). */
typedef struct {
  cell *cells;
  int64_t count, capacity;
  int64_t filled; /* cells that are not empty */
  int64_t line;
  bool is_comment; /* it starts with # */
  bool is_first_quoted, is_last_quoted;
} record;

/* Finds the text in a file, past any byte order mark. If that declares UTF-16, it becomes UTF-8 in
 * `*out_copy`, which the caller frees. */
sf_status open_text(const char *bytes, size_t size, text_cursor *out_cursor, char **out_copy,
                    sf_error *err);

void skip_line(text_cursor *cursor);

/* Reads the next record that is not empty; at the end `count` is 0. The delimiter ' ' is any run of
 * blanks, and '\n' makes each line one cell. */
sf_status next_record(text_cursor *cursor, char delimiter, record *into, sf_error *err);

/* Whether the cell is one of the words in a list such as "na|none", in any case. */
bool is_among(cell text, const char *words);

/* Empty past the record's end. */
static inline cell cell_at(const record *row, int64_t column) {
  return column < row->count ? row->cells[column] : (cell){"", 0};
}

#endif
