/* call.h: a compiled .sf program or a bundle, with its arguments from the command line. */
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

/* As sf_graph_input, among the inputs that are not a bundle's weights. */
bool input_port(const call *self, int position, sf_port *out_port);

/* Prepares the call, passes it to `use` and frees it. */
sf_status with_call(const request *asked, absence absent, sf_status (*use)(call *, sf_error *),
                    sf_error *err);

/* Fills `results`, releasing any that it held. */
sf_status run_call(call *self, sf_error *err);

#endif
