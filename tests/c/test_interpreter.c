/* The interpreter against values worked out by hand or published. */
#include "base/base.h"
#include "support/programs.h"

#include <stdio.h>

static void expect(const char *body, const sf_host *host, int count, const sf_datum *arguments,
                   const char *expected) {
  const char *found = interpreted(body, host, count, arguments);
  CHECK_THAT(!strcmp(found, expected), "%s\n  gave %s\n  not  %s", body, found, expected);
}

static void expect_all(int count, const char *const cases[][2], const char *format) {
  for (int i = 0; i < count; i++) {
    char body[512];
    snprintf(body, sizeof body, format, cases[i][0]);
    expect(body, NULL, 0, NULL, cases[i][1]);
  }
}

static void test_scalars(void) {
  static const char *const cases[][2] = {
      {"i8(127) + 1", "-128"},
      {"u8(3) - 5", "254"},
      {"abs(i8(-128))", "-128"},
      {"i32(-7) / 2", "-3"},
      {"i32(-7) // 2", "-4"},
      {"i32(-7) % 2", "1"},
      {"rem(i32(-7), 2)", "-1"},
      {"i32(7) % -2", "-1"},
      {"i32(7) // 0", "0"},
      {"i64(-9223372036854775808) // -1", "-9223372036854775808"},
      {"i64(-9223372036854775808) % -1", "0"},
      {"pow(i32(3), 4)", "81"},
      {"pow(i32(-1), -3)", "-1"},
      {"pow(i32(2), -1)", "0"},
      {"i8(1) << 7", "-128"},
      {"i8(1) << 8", "0"},
      {"i32(-5) >> 40", "-1"},
      {"i32(5) >> -1", "0"},
      {"~bool(1)", "0"},
      {"~u8(1)", "254"},
      {"bool(1) + bool(1)", "1"},
      {"bool(f32(nan))", "1"},
      {"i32(f32(-2.9))", "-2"},
      {"f16(2049)", "2048"},
      {"f16(2051)", "2052"},
      {"f16(65519)", "65504"},
      {"f16(65520)", "inf"},
      {"f16(3e-8)", "5.96046448e-08"},
      {"bf16(257)", "256"},
      {"bf16(256) + 1 + 1", "256"},
      {"bitcast(f16(-2), i16)", "-16384"},
      {"bitcast(i32(1065353216), f32)", "1"},
      {"round(2.5)", "2"},
      {"round(-0.5)", "-0"},
      {"maximum(nan, 1.0)", "nan"},
      {"minimum(1.0, nan)", "nan"},
      {"f32(nan) != nan", "1"},
      {"f32(nan) <= nan", "0"},
      {"f64(1) // 0.1", "9"},
      {"-1.0 // inf", "-1"},
      {"-7.5 % 2", "0.5"},
      {"erfinv(f64(0.5))", "0.476936276"},
      {"erfinv(f64(-0.999999))", "-3.45891074"},
      {"erfinv(1)", "inf"},
      {"sigmoid(-inf)", "0"},
      {"lgamma(f64(5))", "3.17805383"},
      /* Random123's known answer for a zero key and counter. */
      {"random_bits(0, iota(4))", "[4] 1713891541 3781805453 3159862348 2600524760"},
  };
  expect_all(SF_COUNT(cases), cases, "output (%s)");
}

static void test_tensors(void) {
  static const char *const cases[][2] = {
      {"permute(x, [1, 0])", "[3,2] 0 3 1 4 2 5"},
      {"reshape(permute(x, [1, 0]), [6])", "[6] 0 3 1 4 2 5"},
      {"x + iota(3)", "[2,3] 0 2 4 3 5 7"},
      {"slice(x, 1, step=-2)", "[2,2] 2 0 5 3"},
      {"narrow(x, 1, 1, 2)", "[2,2] 1 2 4 5"},
      {"pad(x, [0, -1], [1, 1], 9)", "[3,3] 1 2 9 4 5 9 9 9 9"},
      {"cat([x, slice(x, 1, 2)], 1)", "[2,4] 0 1 2 2 3 4 5 5"},
      {"strided(layout(x, [1, 4]), [2], [5])", "[2] 0 4"},
      {"sum(x, 0)", "[3] 3 5 7"},
      {"prod(x + 1)", "720"},
      {"max(slice(i8(x), 1, 3), 1)", "[2] -128 -128"},
      {"sum(expand(f16(1), [4096]))", "4096"},
      {"argmin(x % 2, 1, keep=true)", "[2,1] 0 1"},
      {"argmax(select(x % 2 == 1, nan, f32(x)))", "1"},
      {"cumsum(x, 0)", "[2,3] 0 1 2 3 5 7"},
      {"cummax(x % 2, -1)", "[2,3] 0 1 1 1 1 1"},
      {"gather(x, [@0, -iota(2)], [2], wrap=true)", "[2] 0 5"},
      {"gather(x, [@0, @0], [2])", "[2] 0 4"},
      {"scatter(x, [0, @1], x, add)", "[2,3] 3 6 9 3 4 5"},
      {"nonzero(x % 2)", "[3,2] 0 1 1 0 1 2"},
      {"nonzero(x < 0)", "[0,2]"},
      {"nonzero(sum(x))", "[1,0]"},
      {"gather(x, [@0, -iota(2)], [2])",
       "gather: index -1 is out of range for axis 1, whose size is 3. Clamp or mask the indices "
       "first."},
      {"scatter(x, [2, @1], x, wrap=true)",
       "scatter: index 2 is out of range for axis 0, whose size is 2. Clamp or mask the indices "
       "first."},
  };
  expect_all(SF_COUNT(cases), cases, "x = reshape(iota(6), [2, 3]); output %s");
}

static int64_t python_bound(int64_t bound, int64_t size, int64_t step) {
  if (bound < 0) bound = bound < -size ? -1 : bound + size;
  return step > 0 ? sf_min(sf_max(bound, 0), size) : sf_min(bound, size - 1);
}

static void check_slice(const sf_graph *graph, int64_t size, int64_t start, int64_t stop,
                        int64_t step) {
  sf_datum arguments[] = {INTEGER(size), INTEGER(start), INTEGER(stop), INTEGER(step)}, result;
  sf_error err;
  if (!CHECK_OK(sf_interpret(graph, NULL, 4, arguments, &result, &err), err)) return;
  int64_t count = 0, end = python_bound(stop, size, step);
  for (int64_t at = python_bound(start, size, step); step > 0 ? at < end : at > end; at += step)
    CHECK(count < result.tensor.sizes[0] && element_value(&result.tensor, count++) == (double)at);
  CHECK(count == result.tensor.sizes[0]);
  sf_release(&result.tensor);
}

static void test_one_graph_takes_every_slice(void) {
  sf_graph *graph = graph_of("symbol a min=none; symbol b min=none; symbol c min=none;"
                             "input n: size; input a: size; input b: size; input c: size;"
                             "output slice(iota(n), 0, a, b, c)");
  static const int64_t bounds[] = {INT64_MIN + 1, -6, -5, -2, -1, 0, 1, 4, 5, 9, INT64_MAX};
  static const int64_t sizes[] = {0, 1, 5}, steps[] = {-3, -1, 1, 2};
  for (int i = 0; i < SF_COUNT(bounds) * SF_COUNT(bounds); i++)
    for (int k = 0; k < SF_COUNT(sizes) * SF_COUNT(steps); k++)
      check_slice(graph, sizes[k / SF_COUNT(steps)], bounds[i / SF_COUNT(bounds)],
                  bounds[i % SF_COUNT(bounds)], steps[k % SF_COUNT(steps)]);
  sf_graph_destroy(graph);
}

static void test_strided_inputs_and_scalars(void) {
  int32_t data[] = {1, 2, 3};
  sf_datum arguments[] = {TENSOR(data + 2, SF_INT32, 2, 3), INTEGER(300), REAL(0.1)};
  arguments[0].tensor.strides[0] = 0;
  arguments[0].tensor.strides[1] = -1;
  expect("input x: i32[m, n]; input k: u8; input r: f16; output x; output k; output r;"
         "output _: size(m * n)",
         NULL, 3, arguments, "[2,3] 3 2 1 3 2 1; 44; 0.0999755859; 6");
}

static void test_write_backs_see_old_values(void) {
  int32_t a[] = {1, 2}, b[] = {3, 4};
  sf_datum arguments[] = {TENSOR(a, SF_INT32, 2), TENSOR(b, SF_INT32, 2)};
  expect("input a: i32[n]; input b: i32[n]; update a = b; update b = a; output a", NULL, 2,
         arguments, "[2] 1 2");
  CHECK(a[0] == 3 && a[1] == 4 && b[0] == 1 && b[1] == 2);
}

static void test_output_memory(void) {
  sf_graph *graph = graph_of("input x: i32[m, n] strides [n, 1]; output x strides [1, m + 3];"
                             "output x; output _: view(0, [n], [m + 3], 1); "
                             "output _: view(x, [m], [n], 2)");
  int32_t data[] = {0, 1, 2, 3, 4, 5};
  sf_datum x = TENSOR(data, SF_INT32, 2, 3), results[4];
  sf_error err;
  if (CHECK_OK(sf_interpret(graph, NULL, 1, &x, results, &err), err)) {
    const sf_tensor *pitched = &results[0].tensor;
    CHECK(pitched->strides[0] == 1 && pitched->strides[1] == 5);
    CHECK(pitched->data != data && pitched->data != results[1].tensor.data);
    CHECK(results[2].tensor.data == (int32_t *)pitched->data + 1);
    CHECK(results[3].tensor.data == data + 2);
    sf_release(&results[0].tensor);
    CHECK(element_value(&results[2].tensor, 2) == 5);
    for (int i = 1; i < 4; i++) sf_release(&results[i].tensor);
  }
  sf_graph_destroy(graph);
}

/* Keeps the elements above sizes[0]. Token 1 only counts its calls, and token 2 fails. */
static int effects;

static sf_status filter(void *context, int64_t token, int operand_count, const sf_tensor *operands,
                        int size_count, const int64_t *sizes, int result_count, sf_tensor *results,
                        sf_error *err) {
  (void)context;
  effects += token == 1;
  if (token) return token == 1 ? SF_OK : sf_fail(err, SF_ERR_HOST, "no luck");
  CHECK(operand_count == 1 && size_count == 1 && result_count == 1);
  results->sizes[0] = operands->sizes[0];
  SF_TRY(sf_allocate(results, NULL, err));
  results->sizes[0] = 0;
  for (int64_t i = 0; i < operands->sizes[0]; i++)
    if (element_value(operands, i) > (double)sizes[0])
      ((int64_t *)results->data)[results->sizes[0]++] = (int64_t)element_value(operands, i);
  return SF_OK;
}

static void test_calls_and_items(void) {
  sf_host host = sf_stream_host(NULL);
  host.call = filter;
  expect("call \"filter\"(iota(5), sizes=[2]) -> y: i64[k]; output y * k; output _: size(k + 1)",
         &host, 0, NULL, "[2] 6 8; 3");
  expect("call \"filter\"(iota(5), sizes=[2]) -> y: i64[3] strides [1]; output y", &host, 0, NULL,
         "result 0 of filter does not have the dtype, sizes and strides that its call declares");
  expect("call \"note\"(token=1, effects=true); call \"note\"(token=1, effects=true);"
         "call \"unused\"(token=2) -> y: f32[]",
         &host, 0, NULL, "");
  CHECK(effects == 2);
  expect("call \"fail\"(iota(2) + 1, token=2) -> y: f32[]; output y", &host, 0, NULL, "no luck");
  expect("item k = sum(iota(3)); output iota(k)", NULL, 0, NULL, "[3] 0 1 2");
}

int main(void) {
  test_scalars();
  test_tensors();
  test_one_graph_takes_every_slice();
  test_strided_inputs_and_scalars();
  test_write_backs_see_old_values();
  test_output_memory();
  test_calls_and_items();
  return check_status();
}
