/* call.h: a compiled .sf program, with its arguments from the command line. */
#ifndef CLI_CALL_H
#define CLI_CALL_H

#include "command.h"
#include "tensors.h"

/* What stands for an input that the command line does not give. */
typedef enum { ABSENT_IS_ERROR, ABSENT_IS_DESCRIBED, ABSENT_IS_MADE_UP } absence;

typedef struct {
  const request *asked;
  sf_graph *graph;
  sf_program *program;
  int input_count, output_count;
  sf_datum *arguments, *results;
  array *files; /* for each input */
  /* The symbols that have values so far. */
  int known_count;
  sf_sym *known;
  int64_t *values;
} call;

/* Prepares the call, passes it to `use` and frees it. */
sf_status with_call(const request *asked, absence absent, sf_status (*use)(call *, sf_error *),
                    sf_error *err);

/* Fills `results`, releasing any that it held. */
sf_status run_call(call *self, sf_error *err);

#endif
