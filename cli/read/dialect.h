/* dialect.h: guessing how a CSV file divides its lines. */
#ifndef CLI_DIALECT_H
#define CLI_DIALECT_H

#include "array.h"
#include "records.h"

typedef struct {
  char delimiter; /* as next_record takes it */
  int64_t width;  /* the usual count of cells in a row of numbers; 0 if there is no such row */
} dialect;

/* Looks at the first rows. Moves the cursor past a line such as "sep=;". */
sf_status find_dialect(text_cursor *cursor, const csv_options *options, dialect *out_dialect,
                       sf_error *err);

#endif
