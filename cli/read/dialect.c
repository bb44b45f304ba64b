#include "dialect.h"

#include "number.h"

#include <stdlib.h>
#include <string.h>

enum { SAMPLE_ROWS = 400 };

typedef struct {
  dialect found;
  size_t digits; /* the length of all numbers in the rows of the usual width */
} trial;

/* A wrong delimiter may trip over quotes, which only ends its sample. */
static sf_status try_delimiter(text_cursor text, char delimiter, trial *out_trial, sf_error *err) {
  struct {
    int64_t width;
    size_t digits;
  } rows[SAMPLE_ROWS];
  record row = {0};
  int count = 0, most = 0;
  sf_status status = SF_OK;
  while (count < SAMPLE_ROWS && (status = next_record(&text, delimiter, &row, err)) == SF_OK &&
         row.count) {
    rows[count].width = row.count;
    rows[count].digits = 0;
    for (int64_t i = 0; i < row.count; i++)
      if (is_number(row.cells[i])) rows[count].digits += row.cells[i].length;
    count += rows[count].digits && !row.is_comment;
  }
  free(row.cells);
  *out_trial = (trial){{delimiter, 0}, 0};
  for (int i = 0; i < count; i++) {
    int alike = 0;
    size_t digits = 0;
    for (int k = 0; k < count; k++) {
      if (rows[k].width != rows[i].width) continue;
      alike++;
      digits += rows[k].digits;
    }
    if (alike < most || (alike == most && digits <= out_trial->digits)) continue;
    most = alike;
    *out_trial = (trial){{delimiter, rows[i].width}, digits};
  }
  return status == SF_ERR_MEMORY ? status : SF_OK;
}

/* Excel's way to name the delimiter. */
static char declared_delimiter(text_cursor *text) {
  const char *at = text->at + (text->at < text->end && *text->at == '"');
  if (text->end - at < 5 || strncasecmp(at, "sep=", 4) != 0 || at[4] == '\r') return 0;
  skip_line(text);
  return at[4];
}

sf_status find_dialect(text_cursor *cursor, const csv_options *options, dialect *out_dialect,
                       sf_error *err) {
  char declared = declared_delimiter(cursor);
  char delimiter = options->delimiter ? options->delimiter : declared;
  trial best = {{'\n', 0}, 0}, other;
  for (const char *next = "\t;|, "; !delimiter && *next; next++) {
    TRY(try_delimiter(*cursor, *next, &other, err));
    if (*next != options->decimal && other.found.width > 1 && other.digits > best.digits)
      best = other;
  }
  if (delimiter || !best.digits) {
    TRY(try_delimiter(*cursor, delimiter ? delimiter : '\n', &best, err));
  } else {
    /* In a single column, only a title has several cells. */
    TRY(try_delimiter(*cursor, '\n', &other, err));
    if (other.digits > 3 * best.digits) best = other;
  }
  *out_dialect = best.found;
  return SF_OK;
}
