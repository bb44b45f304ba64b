/* bench.c: `shapefuse bench`. The yardstick is a copy that reads and writes as many bytes as the
 * program's inputs and outputs hold, so that both meet the same caches. */
#include "call.h"
#include "clock.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 21 };

typedef struct {
  call *measured;
  sf_tensor marker, from, to;
  sf_program *copier;
} bench;

typedef sf_status work(bench *self, sf_error *err);

static sf_status run_program(bench *self, sf_error *err) { return run_call(self->measured, err); }

static sf_status copy_by_system(bench *self, sf_error *err) {
  return sf_copy(&self->to, &self->from, NULL, err);
}

/* On every core, and without waiting for a GPU. */
static sf_status copy_by_kernel(bench *self, sf_error *err) {
  return sf_run(self->copier, NULL, 2, (sf_datum[]){{.tensor = self->from}, {.tensor = self->to}},
                NULL, err);
}

static sf_status time_calls(bench *self, work *once, int64_t calls, double *out_seconds,
                            sf_error *err) {
  float value;
  double start = now();
  for (int64_t i = 0; i < calls; i++) TRY(once(self, err));
  /* Reading anything back waits for the device. */
  TRY(sf_copy(&(sf_tensor){.data = &value, .dtype = SF_FLOAT32}, &self->marker, NULL, err));
  *out_seconds = now() - start;
  return SF_OK;
}

static int compare(const void *a, const void *b) {
  double left = *(const double *)a, right = *(const double *)b;
  return (left > right) - (left < right);
}

static sf_status median_time(bench *self, work *once, double budget, double *out_seconds,
                             sf_error *err) {
  double samples[SAMPLES], taken;
  int64_t calls = 1;
  TRY(time_calls(self, once, 1, &taken, err));
  for (;; calls *= 2) {
    TRY(time_calls(self, once, calls, &taken, err));
    if (2 * SAMPLES * taken > budget) break;
  }
  int count = 0;
  for (double end = now() + budget; count < 3 || (count < SAMPLES && now() < end); count++)
    TRY(time_calls(self, once, calls, &samples[count], err));
  qsort(samples, (size_t)count, sizeof *samples, compare);
  *out_seconds = samples[count / 2] / (double)calls;
  return SF_OK;
}

static int64_t bytes_in(const sf_datum *datum) {
  return datum->kind == SF_DATUM_TENSOR
             ? element_count(&datum->tensor) * sf_dtype_bytes(datum->tensor.dtype)
             : 0;
}

static sf_status time_copy(bench *self, int64_t bytes, double *out_seconds, sf_error *err) {
  static const char text[] =
      "shapefuse 1\ninput x: f32[n] strides [1]\ninput y: f32[n] strides [1]\nupdate y = x\n";
  const request *asked = self->measured->asked;
  sf_tensor *buffers[] = {&self->from, &self->to};
  for (int i = 0; i < COUNT(buffers); i++) {
    *buffers[i] = (sf_tensor){.dtype = SF_FLOAT32, .rank = 1, .sizes = {bytes / 8 + 1}};
    TRY(sf_allocate(buffers[i], NULL, err));
    memset(buffers[i]->data, 1, sizeof(float) * (size_t)buffers[i]->sizes[0]);
    TRY(move_to(buffers[i], asked->device, err));
  }
  sf_graph *graph;
  sf_options options = sf_default_options(asked->device);
  TRY(sf_graph_parse(text, sizeof text - 1, NULL, &graph, err));
  sf_status status = sf_compile(graph, &options, &self->copier, err);
  sf_graph_destroy(graph);
  TRY(status);
  double by_kernel;
  TRY(median_time(self, copy_by_system, asked->seconds / 4, out_seconds, err));
  status = median_time(self, copy_by_kernel, asked->seconds / 4, &by_kernel, err);
  if (status == SF_OK) *out_seconds = fmin(*out_seconds, by_kernel);
  return status == SF_ERR_TOOLCHAIN ? SF_OK : status; /* a bundle needs no compiler */
}

static void print_time(const char *label, double seconds) {
  int unit = seconds >= 1 ? 0 : seconds >= 1e-3 ? 1 : 2;
  printf("%-11s %.3g %s", label, seconds * pow(1000, unit),
         (const char *[]){"s", "ms", "us"}[unit]);
}

static sf_status measure(bench *self, sf_error *err) {
  call *measured = self->measured;
  double first, each, copy;
  self->marker = (sf_tensor){.dtype = SF_FLOAT32, .device = measured->asked->device};
  TRY(sf_allocate(&self->marker, NULL, err));
  sf_reset_stats();
  TRY(time_calls(self, run_program, 1, &first, err));
  sf_stats stats = sf_get_stats();
  int64_t bytes = 0;
  sf_port port;
  for (int i = 0; input_port(measured, i, &port); i++) {
    bytes += bytes_in(&measured->arguments[i]) * (1 + port.is_updated);
    if (port.kind == SF_PORT_TENSOR)
      printf("%-11s %s: %s\n", "input", port.name, type_text(&measured->arguments[i].tensor));
  }
  for (int i = 0; i < measured->output_count; i++) bytes += bytes_in(&measured->results[i]);
  TRY(median_time(self, run_program, measured->asked->seconds, &each, err));
  TRY(time_copy(self, bytes, &copy, err));
  print_time("first call", first);
  printf(", with %" PRId64 " built and %" PRId64 " from the cache\n", stats.builds,
         stats.cache_hits);
  print_time("time", each);
  printf(" a call (median), in %" PRId64 " launch%s\n", stats.launches,
         stats.launches == 1 ? "" : "es");
  printf("%-11s %" PRId64 " in inputs and outputs, at %.2f GB/s\n", "bytes", bytes,
         1e-9 * (double)bytes / each);
  printf("%-11s %.0f%% of the copy rate, %.2f GB/s for as many bytes\n", "share", 100 * copy / each,
         1e-9 * (double)bytes / copy);
  return SF_OK;
}

static sf_status bench_call(call *measured, sf_error *err) {
  bench self = {.measured = measured};
  sf_status status = measure(&self, err);
  sf_release(&self.marker);
  sf_release(&self.from);
  sf_release(&self.to);
  sf_program_destroy(self.copier);
  return status;
}

sf_status bench_command(const request *asked, sf_error *err) {
  return with_call(asked, ABSENT_IS_MADE_UP, bench_call, err);
}
