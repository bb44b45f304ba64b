/* Fails each of a task's allocations in turn. The task must then say so or succeed all the same,
 * and work when it is tried again. Under AddressSanitizer, it must also leak nothing. */
#include "base/heap.h"
#include "support/kernels.h"
#include "support/sandbox.h"
#include "support/workload.h"

#include <stdio.h>
#include <stdlib.h>

static sf_error err;

static void fail_each_allocation(const char *name, sf_status (*task)(void)) {
  int64_t allowed = 0, failures = 0;
  for (bool was_spared = false; !was_spared; allowed++) {
    sf_fail_allocation_after(allowed);
    sf_status status = task();
    was_spared = sf_fail_allocation_after(-1);
    failures += status != SF_OK;
    if (status == SF_OK) continue;
    if (!CHECK_THAT(status == SF_ERR_MEMORY && !was_spared && strstr(err.message, "memory"),
                    "%s, allocation %" PRId64 ": %s", name, allowed, err.message))
      return;
  }
  CHECK_THAT(failures > 0, "%s never failed", name);
  printf("%s: %" PRId64 " allocations\n", name, allowed - 1);
}

static sf_status read_and_print(void) {
  sf_graph *graph;
  SF_TRY(sf_graph_load(SF_SOURCE_DIR "/tests/fuzz/corpus/text/every_statement.sf", &graph, &err));
  char *text = NULL;
  sf_status status = sf_graph_print(graph, &text, &err);
  free(text);
  sf_graph_destroy(graph);
  return status;
}

static sf_status interpret(void) { return run_workload(NULL, 3, 5, &err); }

/* A program that has failed is run once more, with no failure to come. */
static sf_status compile_and_run(void) {
  sf_program *program;
  SF_TRY(compile_workload(&program, &err));
  sf_status status = run_workload(program, 3, 5, &err);
  sf_error again;
  if (status != SF_OK) CHECK_OK(run_workload(program, 3, 5, &again), again);
  sf_program_destroy(program);
  return status;
}

static sf_status explain(void) {
  sf_graph *graph;
  SF_TRY(sf_graph_load(SF_SOURCE_DIR "/examples/block.sf", &graph, &err));
  sf_datum square = {
      .tensor = {.dtype = SF_FLOAT32, .rank = 2, .sizes = {8, 8}, .strides = {8, 1}}};
  sf_datum arguments[] = {square, square, square, square, square};
  arguments[1].tensor.rank = 1;
  sf_program *program = NULL;
  sf_report *report = NULL;
  char *text = NULL, *page = NULL;
  sf_status status = sf_compile(graph, NULL, &program, &err);
  if (status == SF_OK) status = sf_explain(program, SF_COUNT(arguments), arguments, &report, &err);
  /* A report outlives its program. */
  sf_program_destroy(program);
  sf_graph_destroy(graph);
  sf_explanation whole = {"block", 1, (const sf_report *[]){report}, 0, NULL};
  if (status == SF_OK) status = sf_explanation_text(&whole, true, &text, &err);
  if (status == SF_OK) status = sf_explanation_html(&whole, &page, &err);
  free(page);
  free(text);
  sf_report_destroy(report);
  return status;
}

/* Through the compiler and the disk, each time with a kernel that is new. */
static sf_status build(void) {
  static int attempts;
  char source[64];
  snprintf(source, sizeof source, "int attempt = %d;", attempts++);
  sf_module *module;
  return sf_cache_modules(cpu_machine(), 1, (const char *[]){source}, &module, &err);
}

int main(void) {
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path("cache"), 1);
  fail_each_allocation("text", read_and_print);
  fail_each_allocation("interpreter", interpret);
  fail_each_allocation("explain", explain);
  fail_each_allocation("build", build);
  const char *const targets[] = {"auto", "cuda-emulated"};
  for (int i = 0; i < SF_COUNT(targets); i++) {
    setenv("SHAPEFUSE_TARGET", targets[i], 1);
    fail_each_allocation(targets[i], compile_and_run);
  }
  return check_status();
}
