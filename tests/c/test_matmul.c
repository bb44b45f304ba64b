/* sf_matmul against a triple loop, by each library that is found and by the generated kernel. */
#include "support/programs.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROOM = 4096 };
static const sf_device cpu = {SF_DEVICE_CPU, 0}, gpu = {SF_DEVICE_CUDA, 0};
static sf_error err;

typedef struct {
  int64_t batch, m, k, n;
  int64_t a[3], b[3]; /* strides */
} layout;

static const layout layouts[] = {
    {2, 3, 4, 5, {12, 4, 1}, {20, 5, 1}},    {2, 3, 4, 5, {12, 1, 3}, {20, 1, 4}},
    {3, 16, 24, 8, {512, 32, 1}, {0, 8, 1}}, {2, 3, 4, 5, {40, 9, 2}, {50, 0, 1}},
    {1, 1, 7, 1, {0, 0, 3}, {9, 2, 5}},      {2, 3, 4, 5, {-12, 4, 1}, {20, -5, 1}},
    {2, 5, 1, 3, {5, 1, 1}, {3, 1, 1}},      {2, 3, 0, 5, {0, 0, 1}, {0, 5, 1}},
    {2, 0, 4, 5, {0, 4, 1}, {20, 5, 1}}};

/* Small integers, so that every dtype holds every sum exactly. */
static double source(int64_t at) { return (double)(at * at % 7 % 5) - 2; }

static sf_tensor run_one(const char *body, sf_device device, int count, const sf_datum *arguments) {
  sf_graph *graph = graph_of(body);
  sf_datum result = {0};
  sf_options options = sf_default_options(device);
  sf_program *program;
  if (!CHECK_OK(sf_compile(graph, &options, &program, &err), err) ||
      !CHECK_OK(sf_run(program, NULL, count, arguments, &result, &err), err))
    exit(1);
  sf_program_destroy(program);
  sf_graph_destroy(graph);
  return result.tensor;
}

static sf_tensor moved(sf_tensor from, sf_device device) {
  sf_tensor to = from;
  to.device = device;
  CHECK_OK(sf_allocate(&to, NULL, &err), err);
  CHECK_OK(sf_copy(&to, &from, NULL, &err), err);
  sf_release(&from);
  return to;
}

static void check_layout(const layout *of, const char *dtype, const sf_tensor *memory) {
  enum { A = ROOM / 4 + 1, B = 3 * ROOM / 4 };
  char *data = memory->data, body[200];
  size_t bytes = (size_t)sf_dtype_bytes(memory->dtype);
  sf_datum arguments[] = {TENSOR(data + A * bytes, memory->dtype, of->batch, of->m, of->k),
                          TENSOR(data + B * bytes, memory->dtype, of->batch, of->k, of->n)};
  memcpy(arguments[0].tensor.strides, of->a, sizeof of->a);
  memcpy(arguments[1].tensor.strides, of->b, sizeof of->b);
  arguments[0].tensor.device = arguments[1].tensor.device = memory->device;
  snprintf(body, sizeof body, "input a: %s[z, m, k]; input b: %s[z, k, n]; output matmul(a, b)",
           dtype, dtype);
  sf_tensor c = moved(run_one(body, memory->device, 2, arguments), cpu);
  int64_t wrong = element_count(&c) != of->batch * of->m * of->n;
  for (int64_t at = 0; at < element_count(&c); at++) {
    int64_t z = at / (of->m * of->n), i = at / of->n % of->m, j = at % of->n;
    double sum = 0;
    for (int64_t k = 0; k < of->k; k++)
      sum += source(A + z * of->a[0] + i * of->a[1] + k * of->a[2]) *
             source(B + z * of->b[0] + k * of->b[1] + j * of->b[2]);
    wrong += element_value(&c, at) != sum;
  }
  CHECK_THAT(!wrong, "%s, layout %d", dtype, (int)(of - layouts));
  sf_release(&c);
}

static void check_dtype(const char *dtype, sf_device device) {
  static double values[ROOM];
  char body[100];
  for (int i = 0; i < ROOM; i++) values[i] = source(i);
  snprintf(body, sizeof body, "input x: f64[n]; output %s(x)", dtype);
  sf_datum argument = TENSOR(values, SF_FLOAT64, ROOM);
  sf_tensor memory = moved(run_one(body, cpu, 1, &argument), device);
  for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
    check_layout(&layouts[i], dtype, &memory);
  sf_release(&memory);
}

/* Odd sizes are extended, and the bias is added before the one rounding. */
static void check_extended(const char *dtype, sf_device device) {
  enum { M = 256, K = 257, N = 259 };
  static double values[K * N];
  for (int i = 0; i < K * N; i++) values[i] = source(i) + 2;
  char body[300];
  snprintf(body, sizeof body,
           "input x: f64[n]; w = layout(%s(reshape(x, [%d, %d])), [%d, 1]);"
           "output matmul(narrow(w, 0, 0, %d) + 1, permute(w, [1, 0]), reshape(narrow(w, 1, 0, 1), "
           "[%d]))",
           dtype, N, K, K, M, N);
  sf_graph *graph = graph_of(body);
  sf_options options = sf_default_options(device);
  options.padding.pad_all_matmuls = true;
  options.padding.padding_stride_threshold = 0;
  sf_datum given = TENSOR(values, SF_FLOAT64, (int64_t)K * N), there = given, wanted, got;
  there.tensor.device = device;
  sf_program *program;
  if (!CHECK_OK(sf_allocate(&there.tensor, NULL, &err), err) ||
      !CHECK_OK(sf_copy(&there.tensor, &given.tensor, NULL, &err), err) ||
      !CHECK_OK(sf_interpret(graph, NULL, 1, &given, &wanted, &err), err) ||
      !CHECK_OK(sf_compile(graph, &options, &program, &err), err) ||
      !CHECK_OK(sf_run(program, NULL, 1, &there, &got, &err), err))
    exit(1);
  got.tensor = moved(got.tensor, cpu);
  int64_t wrong = 0;
  for (int at = 0; at < M * N; at++)
    wrong += element_value(&got.tensor, at) != element_value(&wanted.tensor, at);
  CHECK_THAT(!wrong, "%s, extended", dtype);
  sf_release(&got.tensor), sf_release(&wanted.tensor), sf_release(&there.tensor);
  sf_program_destroy(program);
  sf_graph_destroy(graph);
}

static bool is_usable(sf_part part) {
  sf_diagnosis diagnosis;
  sf_diagnose(part, &diagnosis);
  printf("%s: %s\n", diagnosis.name, diagnosis.detail);
  return diagnosis.usable;
}

static void by_libraries(void) {
  static const char *const dtypes[] = {"f32", "f64", "bf16", "f16"};
  if (is_usable(SF_PART_CBLAS)) {
    for (int i = 0; i < 3; i++) check_dtype(dtypes[i], cpu);
    check_extended("bf16", cpu);
  }
  if (is_usable(SF_PART_DRIVER) && CHECK(is_usable(SF_PART_CUBLAS))) {
    for (int i = 0; i < 4; i++) check_dtype(dtypes[i], gpu);
    check_extended("bf16", gpu);
  }
}

static void by_kernels(void) {
  check_dtype("bf16", cpu);
  if (is_usable(SF_PART_DRIVER)) check_dtype("f32", gpu);
}

static void by_a_wrong_library(void) {
  sf_graph *graph = graph_of("input x: f32[n, n]; output matmul(x, x)");
  sf_program *program;
  CHECK(sf_compile(graph, NULL, &program, &err) != SF_OK &&
        strstr(err.message, "SHAPEFUSE_BLAS is 'libm.so.6', which lacks cblas_sgemm"));
  sf_graph_destroy(graph);
}

/* A process chooses its libraries once. */
static void in_child(const char *library, void (*test)(void)) {
  pid_t child = fork();
  if (!child) {
    setenv("SHAPEFUSE_BLAS", library, 1);
    setenv("SHAPEFUSE_CUBLASLT", strcmp(library, "none") ? "" : library, 1);
    test();
    exit(check_status());
  }
  int status = -1;
  CHECK_THAT(waitpid(child, &status, 0) == child && status == 0, "with library '%s'", library);
}

static void test_shapes(void) {
  float x[] = {1, 2, 3, 4, 5, 6, 7, 8};
  sf_datum argument = TENSOR(x, SF_FLOAT32, 8);
  static const char *const cases[][2] = {
      {"matmul(reshape(x, [2, 1, 4]), reshape(x, [4, 2]))", "[2,1,2] 50 60 114 140"},
      {"matmul(reshape(x, [2, 4]), reshape(x, [2, 4, 1]))", "[2,2,1] 30 70 70 174"},
      {"matmul(reshape(x, [2, 1, 1, 4]), reshape(x, [2, 4, 1]))", "[2,2,1,1] 30 70 70 174"}};
  static const char *const faults[][2] = {
      {"matmul(x, x)", "ranks 1 and 1"},
      {"matmul(reshape(x, [2, 4]), reshape(x, [2, 4]))", "4 columns and the right one 2 rows"},
      {"matmul(reshape(x, [2, 2, 2]), reshape(x, [4, 2, 1]))", "matmul"},
      {"matmul(i32(reshape(x, [2, 4])), reshape(x, [4, 2]))", "Cast one of them"}};
  char body[200];
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    snprintf(body, sizeof body, "input x: f32[8]; output %s", cases[i][0]);
    const char *result = interpreted(body, NULL, 1, &argument);
    CHECK_THAT(!strcmp(result, cases[i][1]), "%s gave %s", cases[i][0], result);
  }
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
    sf_graph *graph;
    snprintf(body, sizeof body, "input x: f32[8]; output %s", faults[i][0]);
    CHECK_THAT(parse_body(body, &graph, &err) != SF_OK && strstr(err.message, faults[i][1]),
               "%s gave %s", faults[i][0], err.message);
  }
  /* As release 0.1 printed it. */
  CHECK(!strcmp(interpreted("input x: f32[8]; a = reshape(x, [1, 2, 4]); b = reshape(x, [1, 4, 2]);"
                            "call \"matmul\"(a, b, token=-1) -> y: f32[1, 2, 2] strides [4, 2, 1];"
                            "output y",
                            NULL, 1, &argument),
                "[1,2,2] 50 60 114 140"));
}

int main(void) {
  /* Where the system has a CBLAS at all, this is one. */
  in_child(dlopen("libblas.so.3", RTLD_LAZY) ? "libblas.so.3" : "", by_libraries);
  in_child("none", by_kernels);
  in_child("libm.so.6", by_a_wrong_library);
  test_shapes();
  return check_status();
}
