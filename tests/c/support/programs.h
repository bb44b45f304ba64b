/* programs.h: small .sf programs and tensors for tests. */
#ifndef SF_TEST_PROGRAMS_H
#define SF_TEST_PROGRAMS_H

#include "check.h"
#include "shapefuse/shapefuse.h"

/* The text is a program without its header line, and ';' is a line break. */
sf_status parse_body(const char *body, sf_graph **out_graph, sf_error *err);
/* Exits if the program is malformed. */
sf_graph *graph_of(const char *body);
/* Adds an output for each input: its gradient of the sum of the first output's sines. */
sf_graph *with_gradients(sf_graph *graph);

/* A row-major CPU tensor on the caller's memory. */
sf_datum tensor_of(void *data, sf_dtype dtype, int rank, const int64_t *sizes);
#define TENSOR(data, dtype, ...)                                                                   \
  tensor_of(data, dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),                \
            (int64_t[]){__VA_ARGS__})
#define INTEGER(value) ((sf_datum){.kind = SF_DATUM_INTEGER, .scalar.integer = (value)})
#define REAL(value) ((sf_datum){.kind = SF_DATUM_REAL, .scalar.real = (value)})

/* The elements in row-major order. */
int64_t element_count(const sf_tensor *tensor);
void *element_address(const sf_tensor *tensor, int64_t position);
double element_value(const sf_tensor *tensor, int64_t position);

void release_results(const sf_graph *graph, sf_datum *results);

/* Interprets a program, and spells its results like "[2] 1.5 nan; 7", or else its error. The text
 * is valid until the next call. */
const char *interpreted(const char *body, const sf_host *host, int count,
                        const sf_datum *arguments);

#endif
