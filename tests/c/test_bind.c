/* What a call with the wrong arguments is told. */
#include "base/base.h"
#include "support/programs.h"

static float data[128];

static void expect(const char *body, int count, const sf_datum *arguments, sf_status status,
                   const char *words) {
  sf_graph *graph = graph_of(body);
  sf_datum results[4];
  sf_error err;
  sf_status found = sf_interpret(graph, NULL, count, arguments, results, &err);
  CHECK_FAILS(found, err, status, words);
  if (found == SF_OK) release_results(graph, results);
  sf_graph_destroy(graph);
}

static void test_kinds(void) {
  const char *matrix = "input x: f32[m, n]";
  expect(matrix, 0, NULL, SF_ERR_INVALID, "takes 1 argument, but was given 0");
  expect(matrix, 1, &INTEGER(1), SF_ERR_DTYPE, "input 'x' is a number");
  sf_datum x = TENSOR(data, SF_INT32, 2, 3);
  expect(matrix, 1, &x, SF_ERR_DTYPE, "input 'x' has dtype int32, but the program takes float32");
  x = TENSOR(data, SF_FLOAT32, 2);
  expect(matrix, 1, &x, SF_ERR_SHAPE, "input 'x' has rank 1, but the program takes rank 2");
  expect("input k: f32", 1, &x, SF_ERR_DTYPE, "input 'k' is a tensor");
  expect("input k: size", 1, &REAL(1.5), SF_ERR_DTYPE, "input 'k' is a float");
  x.tensor.device = (sf_device){SF_DEVICE_CUDA, 1};
  expect("input x: f32[n]", 1, &x, SF_ERR_DEVICE, "on device cuda:1, but the program runs on cpu");
}

static void test_sizes(void) {
  sf_datum pair[] = {TENSOR(data, SF_FLOAT32, 65), TENSOR(data, SF_FLOAT32, 3)};
  expect("symbol n min=1 max=64; input x: f32[n]", 1, pair, SF_ERR_SHAPE,
         "input 'x' has size 65 on axis 0, but that is 'n', whose maximum is 64. Stay within");
  expect("input k: size", 1, &INTEGER(-1), SF_ERR_SHAPE,
         "input 'k' is -1, but that is 'k', whose mi");
  expect("input x: f32[n]; input y: f32[n]", 2, pair, SF_ERR_SHAPE,
         "input 'y' has size 3 on axis 0, but that is 'n', and input 'x' has size 65 on axis 0");
  expect("symbol n; input x: f32[2*n]; input y: f32[n]", 2, pair, SF_ERR_SHAPE,
         "input 'x' has size 65 on axis 0, but the program needs 2*n = 6");
  expect("input x: f32[m]; input y: f32[n]; output x + y", 2, pair, SF_ERR_SHAPE,
         "n = 3 (input 'y' has size 3 on axis 0)");
  expect("input x: f32[n]; check n % 8 == 0 \"rows come in eights\"", 1, pair, SF_ERR_SHAPE,
         "rows come in eights, but n % 8 == 0 is false for n = 65");
  expect("input x: f32[n]; guard n < 10", 1, pair, SF_ERR_GUARD, "the program assumed");
  expect("input n: size; output _: size(n*n)", 1, &INTEGER(INT64_MAX), SF_ERR_LIMIT, "overflows");
  expect("symbol n; input x: f32[n + 1]", 1, pair, SF_ERR_INVALID, "'n' is used before");
  expect("symbol other; check other > 3; input x: f32[n]", 1, pair, SF_OK, "");
}

static void test_strides(void) {
  const char *dense = "input x: f32[m, n] strides [n, 1]";
  sf_datum x = TENSOR(data, SF_FLOAT32, 2, 3);
  x.tensor.strides[0] = 4;
  expect(dense, 1, &x, SF_ERR_SHAPE, "has stride 4 on axis 0, but the program needs n = 3");
  expect("input x: f32[m, n]; output strided(x, [8], [1])", 1, &x, SF_ERR_SHAPE, "within its base");
  x.tensor.sizes[0] = 1;
  expect(dense, 1, &x, SF_OK, "");
  sf_datum pair[] = {x, TENSOR(data, SF_FLOAT32, 2, 3)};
  expect("input x: f32[1, n] strides [s, 1]; input y: f32[m, n] strides [s, 1]", 2, pair, SF_OK,
         "");
  pair[1].tensor.sizes[1] = 0;
  expect(dense, 1, &pair[1], SF_OK, "");
  x = TENSOR(data, SF_FLOAT32, 4);
  x.tensor.strides[0] = 0;
  expect("input x: f32[n]; update x = x + 1", 1, &x, SF_ERR_SHAPE, "share one address");
}

static void test_late_symbols(void) {
  expect("symbol k max=2; item k = sum(iota(3))", 0, NULL, SF_ERR_SHAPE,
         "a size read from a tensor is 3, but that is 'k', whose maximum is 2");
  const char *window = "input n: size; item k = sum(iota(3)); output narrow(iota(n), 0, 0, k)";
  expect(window, 1, &INTEGER(3), SF_OK, "");
  expect(window, 1, &INTEGER(2), SF_ERR_SHAPE, "narrow: the elements from 0 to k - 1 must lie in");
  expect("symbol k; item k = sum(iota(k))", 0, NULL, SF_ERR_INVALID, "'k' is used before");
}

int main(void) {
  test_kinds();
  test_sizes();
  test_strides();
  test_late_symbols();
  return check_status();
}
