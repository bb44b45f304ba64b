#include "support/workload.h"

#include "base/base.h"

#include <stdlib.h>

const char workload_body[] = "input x: i32[rows, width] strides [width, 1];"
                             "centred = x - max(x, axes=1, keep=true);"
                             "output centred;"
                             "item count = sum(i64(x == 0));"
                             "output totals = pad(sum(centred, axes=0), [0], [count], 7)";

sf_status compile_workload(sf_program **out_program, sf_error *err) {
  sf_graph *graph;
  SF_TRY(parse_body(workload_body, &graph, err));
  sf_options options = sf_default_options((sf_device){SF_DEVICE_CPU, 0});
  sf_status status = sf_compile(graph, &options, out_program, err);
  sf_graph_destroy(graph);
  return status;
}

static sf_status interpret(const sf_datum *argument, sf_datum *results, sf_error *err) {
  sf_graph *graph;
  SF_TRY(parse_body(workload_body, &graph, err));
  sf_status status = sf_interpret(graph, NULL, 1, argument, results, err);
  sf_graph_destroy(graph);
  return status;
}

/* x[i, j] is i + j, so each row less its maximum is j + 1 - width. */
sf_status run_workload(sf_program *program, int rows, int width, sf_error *err) {
  int count = rows * width, wrong = 0;
  int32_t *x = malloc(sizeof *x * (size_t)count + 1);
  for (int i = 0; i < count; i++) x[i] = i / width + i % width;
  sf_datum argument = TENSOR(x, SF_INT32, rows, width), results[2];
  sf_status status = program ? sf_run(program, NULL, 1, &argument, results, err)
                             : interpret(&argument, results, err);
  free(x);
  if (status != SF_OK) return status;
  const int32_t *centred = results[0].tensor.data, *totals = results[1].tensor.data;
  for (int i = 0; i < count; i++) wrong += centred[i] != i % width + 1 - width;
  CHECK(results[1].tensor.sizes[0] == width + (count > 0));
  for (int j = 0; j < results[1].tensor.sizes[0]; j++)
    wrong += totals[j] != (j < width ? rows * (j + 1 - width) : 7);
  CHECK_THAT(!wrong, "%d elements are wrong for %d rows of %d", wrong, rows, width);
  sf_release(&results[0].tensor);
  sf_release(&results[1].tensor);
  return SF_OK;
}
