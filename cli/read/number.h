/* number.h: numbers as people and spreadsheets write them. */
#ifndef CLI_NUMBER_H
#define CLI_NUMBER_H

#include "records.h"

/* Whether the cell is a number with this decimal mark. The other mark, a space or an apostrophe may
 * group thousands, and a currency sign or % may stand beside it. `out_value` may be NULL. */
bool read_number(cell text, char decimal, double *out_value);
/* The same for a whole number within int64, which it gives exactly. */
bool read_integer(cell text, char decimal, int64_t *out_value);

typedef enum {
  CELL_MISSING, /* empty, or a word such as NA, nan or inf */
  CELL_TEXT,
  CELL_WHOLE,  /* a number without a decimal mark */
  CELL_POINT,  /* one that needs a decimal point */
  CELL_COMMA,  /* one that needs a decimal comma */
  CELL_EITHER, /* one whose value depends on the mark, such as 1,234 */
  CELL_KIND_COUNT
} cell_kind;

cell_kind kind_of(cell text);
static inline bool is_number(cell text) { return kind_of(text) >= CELL_WHOLE; }

/* Whether the cell is a number and a short unit, such as "5 kg" or "2.5mm", but not "12A". */
bool is_quantity(cell text);

#endif
