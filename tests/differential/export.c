#include "export.h"

#include "compare.h"
#include "oracle.h"

#include <math.h>
#include <stdio.h>

enum { MOST_EXPORTED_ELEMENTS = 5000 };

/* Python's reader takes NaN and Infinity. */
static void put_scalar(const char *prefix, sf_scalar value, sf_dtype dtype) {
  if (!sf_is_float(dtype))
    printf("%s%" PRId64, prefix, value.integer);
  else if (isfinite(value.real))
    printf("%s%.16e", prefix, value.real);
  else
    printf("%s%s", prefix, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
}

static void put_numbers(const char *key, int count, const int64_t *numbers) {
  printf("\"%s\": [", key);
  for (int i = 0; i < count; i++) printf("%s%" PRId64, i ? ", " : "", numbers[i]);
  printf("], ");
}

static void put_argument(const sf_datum *argument) {
  const sf_tensor *tensor = &argument->tensor;
  const block *memory = tensor->owner;
  if (!memory) {
    put_scalar("", argument->scalar, argument->kind == SF_DATUM_REAL ? SF_FLOAT64 : SF_INT64);
    return;
  }
  printf("{\"dtype\": \"%s\", \"offset\": %td, ", sf_dtype_name(tensor->dtype),
         ((char *)tensor->data - memory->bytes) / sf_dtype_bytes(tensor->dtype));
  put_numbers("sizes", tensor->rank, tensor->sizes);
  put_numbers("strides", tensor->rank, tensor->strides);
  printf("\"memory\": \"");
  for (int64_t i = 0; i < memory->size; i++) printf("%02x", (unsigned char)memory->bytes[i]);
  printf("\"}");
}

/* Each element is [low, high, has numbers, has NaN]. */
static void put_field(const field *value, bool is_first) {
  sf_dtype dtype = value->shape.dtype;
  printf("%s{\"dtype\": \"%s\", ", is_first ? "" : ", ", sf_dtype_name(dtype));
  put_numbers("sizes", value->shape.rank, value->shape.sizes);
  printf("\"spans\": [");
  for (int64_t i = 0; i < count_elements(&value->shape); i++) {
    put_scalar(i ? ", [" : "[", value->spans[i].low, dtype);
    put_scalar(", ", value->spans[i].high, dtype);
    printf(", %d, %d]", value->spans[i].has_numbers, value->spans[i].has_nan);
  }
  printf("]}");
}

static void put_trial(const char *text, trial *t, const sf_datum *arguments, const field *values) {
  const sf_graph *graph = t->graph;
  printf("{\"text\": \"");
  for (const char *at = text; *at; at++) printf(strchr("\n\"\\", *at) ? "\\u%04x" : "%c", *at);
  printf("\", \"trial\": \"%.*s\", \"arguments\": [", (int)strcspn(t->line, "\n"), t->line);
  for (int i = 0; i < graph->parameters.count; i++)
    fputs(i ? ", " : "", stdout), put_argument(&arguments[i]);
  printf("], \"results\": [");
  int count = 0;
  for (int i = 0; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_TENSOR)
      put_field(&values[graph->outcomes.items[i].value.id], !count++);
  for (int i = 0; i < graph->write_backs.count; i++)
    put_field(&values[graph->write_backs.items[i].value.id], !count++);
  printf("], \"updated\": [");
  for (int i = 0; i < graph->write_backs.count; i++)
    printf("%s%d", i ? ", " : "",
           sf_node_of(graph, graph->write_backs.items[i].input)->memory.position);
  printf("]}\n");
}

static bool is_small(trial *t) {
  for (int i = 1; i < t->graph->nodes.count; i++) {
    sf_tensor shape = shape_of(t, &t->graph->nodes.items[i]);
    if (count_elements(&shape) > MOST_EXPORTED_ELEMENTS) return false;
  }
  return true;
}

void export_case(const char *text) {
  sf_graph *graph = parse_literally(text, NULL);
  for (const char *line = text; graph && (line = strstr(line, TRIAL_MARK)); line++) {
    sf_arena arena = {0};
    trial *t = start_trial(&arena, graph, line);
    sf_datum *arguments = trial_is_valid(t) && is_small(t) ? make_arguments(t) : NULL;
    expectation expected;
    if (arguments && expect(t, arguments, false, &expected) && !expected.may_fail && is_small(t))
      put_trial(text, t, arguments, expected.values);
    sf_arena_free(&arena);
  }
  sf_graph_destroy(graph);
}
