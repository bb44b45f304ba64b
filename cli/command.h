/* command.h: what a command line asks for, and the commands. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

#include "read/array.h"

typedef struct {
  int operand_count;
  char **operands;    /* the words that are not options */
  const char *output; /* may be NULL */
  sf_device device;
  bool is_quiet, with_sources;
  double seconds;
  csv_options csv;
  /* For kmeans. */
  int64_t clusters, iterations, starts, seed;
  double tolerance;
  const char *start_file; /* may be NULL */
  sf_dtype dtype;         /* SF_DTYPE_COUNT follows the file */
  enum { FORMAT_AS_INPUT, FORMAT_NPY, FORMAT_CSV } format;
} request;

/* Each has at least the operands and options that main.c's table requires. */
sf_status run_command(const request *asked, sf_error *err);
sf_status explain_command(const request *asked, sf_error *err);
sf_status bench_command(const request *asked, sf_error *err);
sf_status kmeans_command(const request *asked, sf_error *err);
sf_status doctor_command(const request *asked, sf_error *err);
sf_status cache_command(const request *asked, sf_error *err);

#endif
