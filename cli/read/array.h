/* array.h: arrays from .npy, .fvecs and CSV files. */
#ifndef CLI_ARRAY_H
#define CLI_ARRAY_H

#include "fail.h"

/* All zeros is empty. Free it with free_array, after a failure too. */
typedef struct {
  sf_tensor tensor; /* on the file's own bytes where it can be */
  char *file;
  size_t file_bytes;
  bool is_mapped;
  void *copy;
  char *notes; /* lines on what the reader left out, for the user; may be NULL */
} array;

/* Zero leaves a choice to the reader. */
typedef struct {
  char delimiter; /* ' ' stands for any run of blanks */
  char decimal;
  enum { HEADER_GUESSED, HEADER_PRESENT, HEADER_ABSENT } header;
  int64_t skip;        /* lines to pass over first */
  const char *columns; /* names, numbers from 1 and ranges, such as "2-4,weight" */
  enum { TOTALS_REFUSED, TOTALS_DROPPED, TOTALS_KEPT } totals;
  bool wants_integers;
  bool has_known_shape; /* which the caller checks, so that every number may count as data */
} csv_options;

/* Knows .npy by its first bytes and .fvecs by its name; anything else is CSV. "-" is the standard
 * input. The tensor may be written to, which never changes the file. */
sf_status load_array(const char *path, const csv_options *options, array *out, bool *out_is_text,
                     sf_error *err);
void free_array(array *loaded);
void print_notes(const char *path, const array *loaded);

/* The bytes must be aligned to 8, and outlive the array. */
bool is_npy(const char *bytes, size_t size);
sf_status read_npy(const char *bytes, size_t size, array *out, sf_error *err);
sf_status read_fvecs(const char *bytes, size_t size, array *out, sf_error *err);
/* Gives int64 if it is wanted, or else finite float64: [rows, columns], with at least one of each.
 */
sf_status read_csv(const char *bytes, size_t size, const csv_options *options, array *out,
                   sf_error *err);

#endif
