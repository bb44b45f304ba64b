/* The C API of user schedules, on what only C can reach: unnamed tensors, arg reductions, gathers
 * and wrong handles. The Python tests cover the calls themselves. */
#include "base/base.h"
#include "support/programs.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 6, COLUMNS = 37 };

static const sf_selection all = {0};
static float data[ROWS * COLUMNS];
static sf_error err;

static sf_sched_tensor tensor_named(sf_sched *sched, const char *name) {
  int count = 0;
  CHECK_OK(sf_sched_tensor_count(sched, &count, &err), err);
  for (sf_sched_tensor tensor = {1}; tensor.id <= (uint32_t)count; tensor.id++) {
    sf_sched_info info;
    if (CHECK_OK(sf_sched_describe(sched, tensor, &info, &err), err) && !strcmp(info.name, name))
      return tensor;
  }
  CHECK_THAT(false, "no tensor is called %s", name);
  return (sf_sched_tensor){0};
}

/* Each row, less the element at its first maximum; and that position. */
static sf_graph *graph_with_positions(void) {
  sf_graph *g = graph_of("input x: f32[m, n]");
  sf_port port;
  CHECK(sf_graph_input(g, 0, &port));
  sf_value x = {1};
  sf_sym column[] = {port.sizes[0], sf_sym_int(sf_graph_env(g), 1)};
  sf_value position = sf_arg_reduce(g, SF_OP_MAXIMUM, x, 1, (int[]){1});
  sf_subscript subscripts[] = {{.axis = 0}, {.index = sf_reshape(g, position, 2, column)}};
  sf_output(g, sf_binary(g, SF_OP_SUB, x, sf_gather(g, x, subscripts, 2, column, false)), NULL);
  sf_output(g, position, NULL);
  CHECK_OK(sf_graph_status(g, &err), err);
  return g;
}

static void compare_with_interpreter(sf_graph *graph, sf_program *program) {
  sf_datum x = TENSOR(data, SF_FLOAT32, ROWS, COLUMNS), got[2], wanted[2];
  if (!CHECK_OK(sf_run(program, NULL, 1, &x, got, &err), err)) return;
  if (CHECK_OK(sf_interpret(graph, NULL, 1, &x, wanted, &err), err)) {
    for (int i = 0; i < SF_COUNT(got); i++)
      for (int64_t at = 0; at < element_count(&wanted[i].tensor); at++)
        CHECK(element_value(&got[i].tensor, at) == element_value(&wanted[i].tensor, at));
    release_results(graph, wanted);
  }
  release_results(graph, got);
}

static void test_positions(sf_loop_type across) {
  sf_graph *graph = graph_with_positions();
  sf_sched *sched = sf_sched_create(graph);
  sf_sched_tensor reduction = tensor_named(sched, "reduction0"), partial;
  CHECK_OK(sf_sched_split(sched, reduction, 1, 8, true, &err), err);
  CHECK_OK(sf_sched_transform_like(sched, reduction, all, &err), err);
  CHECK_OK(sf_sched_rfactor(sched, reduction, 1, (int[]){1}, "partial", &partial, &err), err);
  CHECK_OK(sf_sched_parallelize(sched, partial, 0, SF_LOOP_GRID_Y, &err), err);
  CHECK_OK(sf_sched_parallelize(sched, partial, 2, across, &err), err);
  CHECK_OK(sf_sched_parallelize_like(sched, partial, -1, all, 0, &err), err);
  CHECK_OK(sf_sched_inline_most(sched, all, &err), err);
  sf_program *program = NULL;
  sf_status status = sf_compile_scheduled(sched, NULL, &program, &err);
  sf_sched_destroy(sched);
  if (CHECK_OK(status, err)) compare_with_interpreter(graph, program);
  sf_program_destroy(program);
  sf_graph_destroy(graph);
}

/* The first kernel's source, for the caller to free. */
static char *first_kernel(sf_program *program, const sf_datum *x, const char **out_variant) {
  static char variant[256];
  sf_report *report = NULL;
  *out_variant = variant;
  if (!CHECK_OK(sf_explain(program, 1, x, &report, &err), err)) return strdup("");
  snprintf(variant, sizeof variant, "%s", report->steps->kernels->variant);
  char *source = strdup(report->steps->kernels->source);
  sf_report_destroy(report);
  return source;
}

static void test_replaying_the_automatic_schedule(void) {
  sf_graph *graph = graph_with_positions();
  sf_sched *sched = sf_sched_create(graph);
  sf_program *automatic = NULL, *replayed = NULL;
  sf_datum x = TENSOR(data, SF_FLOAT32, ROWS, COLUMNS);
  char *text = NULL;
  if (CHECK_OK(sf_compile(graph, NULL, &automatic, &err), err) &&
      CHECK_OK(sf_automatic_schedule(automatic, 1, &x, &text, &err), err) &&
      CHECK_OK(sf_sched_read(sched, text, &err), err) &&
      CHECK_OK(sf_compile_scheduled(sched, NULL, &replayed, &err), err)) {
    const char *variant = NULL;
    char *wanted = first_kernel(automatic, &x, &variant),
         *got = first_kernel(replayed, &x, &variant);
    CHECK_THAT(!strcmp(got, wanted) && !strncmp(variant, "user ", 5), "%s\n%s", variant, text);
    compare_with_interpreter(graph, replayed);
    free(wanted);
    free(got);
  }
  free(text);
  sf_program_destroy(automatic);
  sf_program_destroy(replayed);
  sf_sched_destroy(sched);
  sf_graph_destroy(graph);
}

static const int *record(sf_sched *sched, sf_primitive *primitive) {
  CHECK_OK(sf_sched_record(sched, primitive, &err), err);
  return primitive->results;
}

#define RECORD(name, ...) record(sched, &(sf_primitive){.kind = SF_PRIMITIVE_##name, __VA_ARGS__})

static void test_primitives_as_data(void) {
  sf_graph *graph = graph_of("input x: f32[m, n]; output x + x");
  sf_sched *sched = sf_sched_create(graph);
  RECORD(ASSUME_DIMENSIONS, .arguments = {0, 1});
  int all_of_it = *RECORD(DIMENSION), store = *RECORD(STORE);
  const int *halves = RECORD(DIVIDE, .arguments = {all_of_it}, .text = "min(n0, 5)");
  RECORD(PARALLELIZE, .arguments = {halves[0], SF_LOOP_GRID_X});
  RECORD(SET_LOOPS, .arguments = {store}, .loop_count = 2, .loops = {halves[0], halves[1]});
  sf_primitive wrong = {SF_PRIMITIVE_TRIM, .arguments = {store}};
  CHECK_FAILS(sf_sched_record(sched, &wrong, &err), err, SF_ERR_SCHEDULE, "must be a loop");
  wrong = (sf_primitive){SF_PRIMITIVE_TRIM, .kernel = 1, .arguments = {all_of_it}};
  CHECK_FAILS(sf_sched_record(sched, &wrong, &err), err, SF_ERR_SCHEDULE, "of its kernel");
  wrong.kind = SF_PRIMITIVE_COUNT;
  CHECK_FAILS(sf_sched_record(sched, &wrong, &err), err, SF_ERR_INVALID, "sf_primitive_kind");
  CHECK_FAILS(sf_sched_read(sched, "k.assume_dimensions(0, 2, False)\nk.spin()", &err), err,
              SF_ERR_SCHEDULE, "`k.spin()`");

  sf_program *program = NULL;
  sf_report *report = NULL;
  sf_datum x = TENSOR(data, SF_FLOAT32, ROWS, COLUMNS);
  if (CHECK_OK(sf_compile_scheduled(sched, NULL, &program, &err), err) &&
      CHECK_OK(sf_explain(program, 1, &x, &report, &err), err))
    CHECK(report->steps->kernels->grid == 5);
  sf_report_destroy(report);
  sf_program_destroy(program);
  sf_sched_destroy(sched);
  sf_graph_destroy(graph);
}

static void test_wrong_arguments(void) {
  sf_graph *graph = graph_of("input x: f32[m, n]; output x + x");
  sf_sched *sched = sf_sched_create(graph);
  sf_sched_tensor output = tensor_named(sched, "output0"), missing = {99}, made;
  sf_program *program = NULL;
  CHECK(!sf_sched_create(NULL));
  CHECK_FAILS(sf_sched_split(NULL, output, 0, 2, true, &err), err, SF_ERR_INVALID, "NULL");
  CHECK_FAILS(sf_compile_scheduled(NULL, NULL, &program, &err), err, SF_ERR_INVALID, "NULL");
  CHECK_FAILS(sf_sched_merge(sched, missing, 0, 1, &err), err, SF_ERR_INVALID, "no tensor 99");
  CHECK_FAILS(sf_sched_inline_most(sched, (sf_selection){1, &missing}, &err), err, SF_ERR_INVALID,
              "no tensor 99");
  CHECK_FAILS(sf_sched_add(sched, "t", &(sf_value){99}, &made, &err), err, SF_ERR_INVALID,
              "a tensor of the graph");
  CHECK_FAILS(sf_sched_cache_before(sched, output, "*/", &made, &err), err, SF_ERR_INVALID,
              "identifier");
  CHECK_FAILS(sf_sched_parallelize(sched, output, 0, SF_LOOP_TYPE_COUNT, &err), err, SF_ERR_INVALID,
              "sf_loop_type");
  CHECK_FAILS(sf_sched_set_memory(sched, output, SF_MEMORY_SHARED, &err), err, SF_ERR_SCHEDULE,
              "output0 is an output");
  for (int loops = 2; loops < SF_MAX_TENSOR_LOOPS; loops++)
    CHECK_OK(sf_sched_split(sched, output, 0, 2, true, &err), err);
  CHECK_FAILS(sf_sched_split(sched, output, 0, 2, true, &err), err, SF_ERR_SCHEDULE, "the limit");
  sf_sched_destroy(sched);
  sf_graph_destroy(graph);
}

int main(void) {
  for (int i = 0; i < SF_COUNT(data); i++) data[i] = (float)(i * 7 % 11);
  const char *const targets[] = {"auto", "cuda-emulated"};
  for (int i = 0; i < SF_COUNT(targets); i++) {
    setenv("SHAPEFUSE_TARGET", targets[i], 1);
    test_positions(SF_LOOP_THREAD_X);
    test_positions(SF_LOOP_GRID_X);
    test_replaying_the_automatic_schedule();
    test_primitives_as_data();
  }
  test_wrong_arguments();
  return check_status();
}
