/* options.h: every option of every command, in one table that also gives the help. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "command.h"

typedef enum {
  FOR_RUN = 1,
  FOR_EXPLAIN = 2,
  FOR_BENCH = 4,
  FOR_KMEANS = 8,
  FOR_OTHERS = 16
} audience;

/* Reads the words after the command's name, which is words[0]. A failure is one of usage. */
sf_status read_options(audience command, int count, char **words, request *out_request,
                       bool *out_wants_help, sf_error *err);
void print_options(audience command);

/* The whole text must be the number. */
bool parse_integer(const char *text, int64_t *out_value);
bool parse_real(const char *text, double *out_value);

#endif
