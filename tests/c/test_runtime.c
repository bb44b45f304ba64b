/* What a run promises whatever the program: about bad indices, names, source and its host. */
#include "base/text.h"
#include "shapefuse/explain.h"
#include "shapefuse/memory.h"
#include "support/kernels.h"
#include "support/programs.h"

#include <stdlib.h>

static const sf_device cpu = {SF_DEVICE_CPU, 0};
static sf_error err;

static sf_program *compiled(const char *body, sf_device device) {
  sf_graph *graph = graph_of(body);
  sf_options options = sf_default_options(device);
  sf_program *program = NULL;
  if (!CHECK_OK(sf_compile(graph, &options, &program, &err), err)) exit(1);
  sf_graph_destroy(graph);
  return program;
}

static sf_datum on_device(sf_datum here, sf_device device) {
  sf_datum there = here;
  there.tensor.device = device;
  CHECK_OK(sf_allocate(&there.tensor, NULL, &err), err);
  CHECK_OK(sf_copy(&there.tensor, &here.tensor, NULL, &err), err);
  return there;
}

/* Runs a program on x = 10, 20, 30 and two indices, and gives the sum of its two results. */
static sf_status run_at(sf_program *program, sf_device device, int64_t index, float *out_sum) {
  float x[3] = {10, 20, 30}, y[2] = {0};
  int64_t indices[2] = {1, index};
  sf_datum arguments[2] = {on_device(TENSOR(x, SF_FLOAT32, 3), device),
                           on_device(TENSOR(indices, SF_INT64, 2), device)};
  sf_datum result, here = TENSOR(y, SF_FLOAT32, 2);
  sf_status status = sf_run(program, NULL, 2, arguments, &result, &err);
  if (status == SF_OK) {
    status = sf_copy(&here.tensor, &result.tensor, NULL, &err);
    sf_release(&result.tensor);
  }
  for (int i = 0; i < 2; i++) sf_release(&arguments[i].tensor);
  *out_sum = y[0] + y[1];
  return status;
}

static void test_bad_indices(sf_device device) {
  static const struct {
    const char *result;
    float sum;
  } programs[] = {{"gather(x, [at], [m], wrap=true)", 30},
                  {"narrow(scatter(x, [at], f32(at) + 1, add, wrap=true), 0, 0, 2)", 30}};
  static const int64_t indices[] = {3, -4, (1LL << 32) + 1, INT64_MAX, INT64_MIN};
  for (int i = 0; i < SF_COUNT(programs); i++) {
    sf_arena arena = {0};
    sf_program *program = compiled(
        sf_format(&arena, "input x: f32[n]; input at: i64[m]; output y = %s", programs[i].result),
        device);
    for (int k = 0; k < SF_COUNT(indices); k++) {
      float sum;
      sf_status status = run_at(program, device, indices[k], &sum);
      CHECK_FAILS(status, err, SF_ERR_INDEX,
                  sf_format(&arena, "index %" PRId64 " is out of range", indices[k]));
      CHECK_OK(run_at(program, device, -3, &sum), err);
      CHECK_THAT(sum == programs[i].sum, "%s gave %g", programs[i].result, sum);
    }
    sf_program_destroy(program);
    sf_arena_free(&arena);
  }
}

/* Nothing can use the GPU after this. */
static void test_a_bad_index_stops_the_gpu(sf_device device) {
  sf_program *program =
      compiled("input x: f32[n]; input at: i64[m]; output y = gather(x, [at], [m])", device);
  float sum;
  CHECK_FAILS(run_at(program, device, 3, &sum), err, SF_ERR_DEVICE, "assert");
  sf_datum empty[] = {TENSOR(NULL, SF_FLOAT32, 0), TENSOR(NULL, SF_INT64, 0)}, result;
  empty[0].tensor.device = empty[1].tensor.device = device;
  CHECK_FAILS(sf_run(program, NULL, 2, empty, &result, &err), err, SF_ERR_INDEX,
              "index 3 is out of range");
  sf_program_destroy(program);
}

/* The sum of a program's results on the 11 elements 1, 2, ... and a number. */
static sf_status run_with_limit(sf_program *program, double limit, double *out_sum) {
  float x[11];
  for (int i = 0; i < SF_COUNT(x); i++) x[i] = (float)i + 1;
  sf_datum arguments[] = {TENSOR(x, SF_FLOAT32, SF_COUNT(x)), REAL(limit)}, result;
  SF_TRY(sf_run(program, NULL, 2, arguments, &result, &err));
  *out_sum = element_value(&result.tensor, 0);
  sf_release(&result.tensor);
  return SF_OK;
}

/* Neither the lanes past the end nor the elements that a pad replaces may fail a check. */
static void test_checked_values(void) {
  static const struct {
    const char *value;
    bool is_on_host;
  } programs[] = {{"checked(x, x <= limit, \"too high\")", false},
                  {"pad(checked(x, (x > 0) & (x <= limit), \"too high\"), [2], [3], 0)", false},
                  {"checked(x, f32(size(n)) <= limit, \"too high\")", true}};
  for (int i = 0; i < SF_COUNT(programs); i++) {
    sf_arena arena = {0};
    const char *body = sf_format(&arena, "input x: f32[n]; input limit: f32; output y = sum(%s)",
                                 programs[i].value);
    sf_program *program = compiled(body, cpu);
    double sum = 0;
    int64_t launches = sf_get_stats().launches;
    CHECK_FAILS(run_with_limit(program, 10.5, &sum), err, SF_ERR_DOMAIN, "too high");
    CHECK((sf_get_stats().launches == launches) == programs[i].is_on_host);
    CHECK_OK(run_with_limit(program, 11, &sum), err);
    CHECK(sum == 66);
    sf_datum arguments[] = {TENSOR((float[]){5}, SF_FLOAT32, 1), REAL(0)};
    CHECK(strstr(interpreted(body, NULL, 2, arguments), "too high"));
    sf_program_destroy(program);
    sf_arena_free(&arena);
  }
}

static sf_status fill_with_fives(void *context, int64_t token, int operand_count,
                                 const sf_tensor *operands, int size_count, const int64_t *sizes,
                                 int result_count, sf_tensor *results, sf_error *error) {
  (void)token, (void)operand_count, (void)operands, (void)size_count, (void)sizes;
  (void)result_count, (void)results, (void)error;
  *(float *)context = 5;
  return SF_OK;
}

static void test_no_read_crosses_a_barrier(void) {
  sf_program *program = compiled("input x: f32[n]; output early = x + 1; before = x * 2;"
                                 "call \"arrive\"(barrier=true);"
                                 "output late = x + 1; output both = before + x * 2",
                                 cpu);
  float x[2] = {1, 1};
  sf_host host = *sf_default_host();
  host.context = x;
  host.call = fill_with_fives;
  sf_datum argument = TENSOR(x, SF_FLOAT32, 2), results[3];
  if (CHECK_OK(sf_run(program, &host, 1, &argument, results, &err), err)) {
    static const double expected[] = {2, 6, 12};
    for (int i = 0; i < SF_COUNT(results); i++) {
      CHECK(element_value(&results[i].tensor, 0) == expected[i]);
      sf_release(&results[i].tensor);
    }
  }
  sf_program_destroy(program);
}

static void test_names_stay_out_of_source(void) {
  sf_program *program = compiled("symbol marker_n; check marker_n < 99 \"marker */\";"
                                 "input x \"marker\\\"*/\\x0a#error\": f32[marker_n];"
                                 "input marker_k: f32;"
                                 "call \"marker */\"(x * marker_k) -> marker_y: f32[marker_n];"
                                 "output \"marker %s\" = sum(marker_y) + marker_n",
                                 cpu);
  sf_datum arguments[] = {TENSOR(NULL, SF_FLOAT32, 5), REAL(2)};
  sf_report *report = NULL;
  int kernels = 0;
  if (CHECK_OK(sf_explain(program, 2, arguments, &report, &err), err))
    for (const sf_report_step *step = report->steps; step < report->steps + report->step_count;
         step++)
      for (int i = 0; i < step->kernel_count; i++, kernels++)
        CHECK(!strstr(step->kernels[i].source, "marker") &&
              !strstr(step->kernels[i].name, "marker"));
  CHECK(kernels >= 2);
  sf_report_destroy(report);
  sf_program_destroy(program);
}

/* A long chain is cut into kernels that a compiler builds in seconds. */
static void test_source_stays_small(const char *statement) {
  enum { MOST_BYTES = 1 << 20 };
  sf_arena arena = {0};
  sf_text body = {.arena = &arena};
  sf_text_add(&body, "input x: i32[m, n]; y = x;");
  for (int i = 0; i < 60; i++) sf_text_add(&body, "y = %s;", statement);
  sf_program *program = compiled(sf_format(&arena, "%s output y", body.chars), cpu);
  sf_report *report = NULL;
  sf_datum x = TENSOR(NULL, SF_INT32, 37, 259);
  if (CHECK_OK(sf_explain(program, 1, &x, &report, &err), err))
    for (const sf_report_step *step = report->steps; step < report->steps + report->step_count;
         step++)
      for (int i = 0; i < step->kernel_count; i++)
        CHECK_THAT(strlen(step->kernels[i].source) < MOST_BYTES, "%s makes %zu bytes", statement,
                   strlen(step->kernels[i].source));
  sf_report_destroy(report);
  sf_program_destroy(program);
  sf_arena_free(&arena);
}

static bool is_blocking;
static sf_stats before, while_blocking;

static void note_blocking(void *context, bool starting) {
  (void)context;
  CHECK(starting != is_blocking);
  is_blocking = starting;
  sf_stats now = sf_get_stats();
  if (!starting) {
    while_blocking.builds += now.builds + now.cache_hits - before.builds - before.cache_hits;
    while_blocking.launches += now.launches - before.launches;
  }
  before = now;
}

/* Python gives up its lock on these calls: for a build and a long kernel, but not a short one. */
static void test_host_hears_of_slow_work(void) {
  static float x[1 << 20];
  sf_program *program = compiled("input x: f32[n]; output y = x * 3 + 4", cpu);
  sf_host host = *sf_default_host();
  host.blocking = note_blocking;
  for (int is_long = 0; is_long <= 1; is_long++) {
    sf_datum argument = TENSOR(x, SF_FLOAT32, is_long ? SF_COUNT(x) : 64), result;
    if (CHECK_OK(sf_run(program, &host, 1, &argument, &result, &err), err))
      sf_release(&result.tensor);
    CHECK(!is_blocking && while_blocking.builds > 0 && while_blocking.launches == is_long);
  }
  sf_program_destroy(program);
}

int main(void) {
  test_host_hears_of_slow_work();
  test_no_read_crosses_a_barrier();
  for (int is_emulated = 0; is_emulated <= 1; is_emulated++) {
    setenv("SHAPEFUSE_TARGET", is_emulated ? "cuda-emulated" : "auto", 1);
    test_bad_indices(cpu);
    test_checked_values();
    test_names_stay_out_of_source();
    test_source_stays_small("gather(y, [@0, y % n], [m, n]) + x");
    test_source_stays_small("y - sum(y, axes=1, keep=true)");
  }
  const sf_machine *gpu = gpu_machine();
  if (gpu) test_a_bad_index_stops_the_gpu(gpu->device);
  return check_status();
}
