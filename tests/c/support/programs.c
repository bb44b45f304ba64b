#include "support/programs.h"

#include "base/scalar.h"
#include "graph/graph.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

sf_status parse_body(const char *body, sf_graph **out_graph, sf_error *err) {
  char text[8192];
  snprintf(text, sizeof text, "shapefuse 1\n%s", body);
  for (char *at = strchr(text, ';'); at; at = strchr(at, ';')) *at = '\n';
  return sf_graph_parse(text, strlen(text), "test", out_graph, err);
}

sf_graph *graph_of(const char *body) {
  sf_graph *graph = NULL;
  sf_error err;
  if (!CHECK_OK(parse_body(body, &graph, &err), err)) exit(1);
  return graph;
}

sf_graph *with_gradients(sf_graph *graph) {
  int count = sf_graph_input_count(graph);
  sf_value y = graph->outcomes.items[0].value, seed = sf_unary(graph, SF_OP_COS, y);
  sf_value xs[8], gradients[8];
  sf_error err;
  if (!CHECK(count <= SF_COUNT(xs))) exit(1);
  for (int i = 0; i < count; i++) xs[i] = graph->parameters.items[i].value;
  CHECK_OK(sf_gradients(graph, 1, &y, &seed, count, xs, NULL, gradients, &err), err);
  for (int i = 0; i < count; i++) sf_output(graph, gradients[i], NULL);
  return graph;
}

sf_datum tensor_of(void *data, sf_dtype dtype, int rank, const int64_t *sizes) {
  sf_datum datum = {.tensor = {.data = data, .dtype = dtype, .rank = rank}};
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) {
    datum.tensor.sizes[axis] = sizes[axis];
    datum.tensor.strides[axis] = stride;
  }
  return datum;
}

int64_t element_count(const sf_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->sizes[axis];
  return count;
}

void *element_address(const sf_tensor *tensor, int64_t position) {
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis >= 0 && position; position /= tensor->sizes[axis--])
    offset += position % tensor->sizes[axis] * tensor->strides[axis];
  return (char *)tensor->data + offset * sf_dtype_bytes(tensor->dtype);
}

double element_value(const sf_tensor *tensor, int64_t position) {
  sf_scalar value = sf_scalar_load(element_address(tensor, position), tensor->dtype);
  return sf_scalar_cast(value, tensor->dtype, SF_FLOAT64).real;
}

void release_results(const sf_graph *graph, sf_datum *results) {
  for (int i = 0; i < sf_graph_output_count(graph); i++)
    if (results[i].kind == SF_DATUM_TENSOR) sf_release(&results[i].tensor);
}

static void spell_tensor(FILE *out, const sf_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; axis++)
    fprintf(out, "%s%" PRId64 "%s", axis ? "," : "[", tensor->sizes[axis],
            axis + 1 == tensor->rank ? "]" : "");
  for (int64_t i = 0; i < element_count(tensor); i++) {
    sf_scalar value = sf_scalar_load(element_address(tensor, i), tensor->dtype);
    if (tensor->rank) fputc(' ', out);
    if (sf_is_float(tensor->dtype))
      fprintf(out, "%.9g", isnan(value.real) ? NAN : value.real);
    else
      fprintf(out, "%" PRId64, value.integer);
  }
}

const char *interpreted(const char *body, const sf_host *host, int count,
                        const sf_datum *arguments) {
  static sf_error spelled;
  sf_graph *graph = graph_of(body);
  sf_datum results[16];
  if (sf_interpret(graph, host, count, arguments, results, &spelled) == SF_OK) {
    *spelled.message = '\0';
    FILE *out = fmemopen(spelled.message, sizeof spelled.message, "w");
    for (int i = 0; i < sf_graph_output_count(graph); i++) {
      if (i) fputs("; ", out);
      if (results[i].kind == SF_DATUM_TENSOR)
        spell_tensor(out, &results[i].tensor);
      else
        fprintf(out, "%" PRId64, results[i].scalar.integer);
    }
    fclose(out);
    release_results(graph, results);
  }
  sf_graph_destroy(graph);
  return spelled.message;
}
