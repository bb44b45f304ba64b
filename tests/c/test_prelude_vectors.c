/* The CPU prelude's float32 functions against libm in float64, and its loads, stores and divisions.
 * With an argument, measures every n-th float32 and prints the errors that docs/numerics.md states.
 */
#include "base/scalar.h"
#include "base/text.h"
#include "check.h"
#include "support/kernels.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define HEAD "(const void *data, i64 first, i64 end, void *scratch) { void *const *p = data; "

static void run(sf_function *kernel, int64_t blocks, void *a, void *b, void *c) {
  void *params[] = {a, b, c};
  sf_launch launch = {blocks, {1}, .params = params};
  sf_error err;
  CHECK_OK(sf_launch_function(kernel, &launch, &err), err);
}

static double sigmoid(double x) { return -x > 0x1.62e42ep6 ? 0 : 1 / (1 + exp(-x)); }
static double rsqrt_exactly(double x) { return 1 / sqrt(x); }

static const struct {
  const char *name;
  double (*exact)(double);
  double ulps;
} functions[] = {{"exp", exp, 1.1},   {"exp2", exp2, 1.1},   {"expm1", expm1, 1.6},
                 {"log", log, 1.4},   {"log1p", log1p, 1.6}, {"sigmoid", sigmoid, 2.6},
                 {"tanh", tanh, 2.6}, {"erf", erf, 2.6},     {"sin", sin, 2.1},
                 {"cos", cos, 2.1},   {"sqrt", sqrt, 0.5},   {"rsqrt", rsqrt_exactly, 1.5}};

static double ulps_between(float got, double exact) {
  if (isnan(exact) || isnan(got)) return isnan(exact) && isnan(got) ? 0 : INFINITY;
  if (!signbit(got) != !signbit(exact)) return INFINITY;
  if (isinf(got) || isinf((float)exact)) return got == (float)exact ? 0 : INFINITY;
  int exponent = exact == 0 ? -126 : ilogb(exact);
  return fabs(got - exact) / ldexp(1, (exponent < -126 ? -126 : exponent) - 23);
}

enum { CHUNK = 4096 };

static void measure(sf_function *kernel, int which, int lanes, uint64_t step, bool prints) {
  static float inputs[CHUNK], vectors[CHUNK], scalars[CHUNK];
  double worst = 0, worst_at = 0;
  bool same = true;
  for (uint64_t next = 0; next >> 32 == 0;) {
    for (int i = 0; i < CHUNK; i++, next += step) memcpy(&inputs[i], &(uint32_t){next}, 4);
    run(kernel, CHUNK / lanes, inputs, vectors, scalars);
    for (int i = 0; i < CHUNK; i++) {
      double ulps = ulps_between(vectors[i], functions[which].exact(inputs[i]));
      if (ulps > worst) worst = ulps, worst_at = inputs[i];
      same &= isnan(vectors[i]) ? isnan(scalars[i]) != 0 : vectors[i] == scalars[i];
    }
  }
  const char *name = functions[which].name;
  if (prints) printf("%-8s %.2f ulp, at %a\n", name, worst, worst_at);
  CHECK_THAT(worst <= functions[which].ulps, "%s is off by %g ulp at %a", name, worst, worst_at);
  CHECK_THAT(same, "%s differs between scalars and vectors", name);
}

static void test_accuracy(sf_arena *arena, int lanes, uint64_t step, bool prints) {
  sf_text text = {.arena = arena};
  for (int i = 0; i < SF_COUNT(functions); i++)
    sf_text_add(&text,
                "SF_KERNEL void measure_%s" HEAD "f32 *x = p[0], *v = p[1], *s = p[2];"
                "for (i64 i = 0; i < end * SF_LANES; i += SF_LANES)"
                "  sf_store_vf32(v + i, sf_%s_vf32(sf_load_vf32(x + i)));"
                "for (i64 i = 0; i < end * SF_LANES; i++) s[i] = sf_%s_f32(x[i]); }\n",
                functions[i].name, functions[i].name, functions[i].name);
  sf_module *module = build_module(cpu_machine(), lanes, text.chars);
  for (int i = 0; i < SF_COUNT(functions); i++)
    measure(find_kernel(module, sf_format(arena, "measure_%s", functions[i].name)), i, lanes, step,
            prints);
}

/* Every half, the midpoint after it, and the floats on both sides of that midpoint. */
static void test_half_rounding(sf_arena *arena, int lanes, sf_dtype half) {
  enum { COUNT = 4 << 16 };
  static float inputs[COUNT], outputs[2][COUNT];
  for (int i = 0; i < COUNT; i += 4) {
    inputs[i] = (float)sf_scalar_load(&(uint16_t){i / 4}, half).real;
    inputs[i + 1] = (float)((inputs[i] + sf_scalar_load(&(uint16_t){i / 4 + 1}, half).real) / 2);
    inputs[i + 2] = nextafterf(inputs[i + 1], INFINITY);
    inputs[i + 3] = nextafterf(inputs[i + 1], -INFINITY);
  }
  const char *h = sf_dtype_short_name(half);
  const char *body =
      sf_format(arena,
                "SF_KERNEL void there_and_back" HEAD "f32 *x = p[0], *v = p[1], *s = p[2];"
                "for (i64 i = 0; i < end; i += SF_LANES)"
                "  sf_store_vf32(v + i, sf_vf32_from_v%s(sf_v%s_from_vf32(sf_load_vf32(x + i))));"
                "for (i64 i = 0; i < end; i++) s[i] = sf_f32_from_%s(sf_%s_from_f32(x[i])); }",
                h, h, h, h);
  run(find_kernel(build_module(cpu_machine(), lanes, body), "there_and_back"), COUNT, inputs,
      outputs[0], outputs[1]);
  int wrong = 0;
  for (int i = 0; i < COUNT; i++) {
    double wanted = sf_scalar_cast((sf_scalar){.real = inputs[i]}, SF_FLOAT32, half).real;
    wrong += ulps_between(outputs[0][i], wanted) > 0 || ulps_between(outputs[1][i], wanted) > 0;
  }
  CHECK_THAT(!wrong, "%d values round wrongly to %s", wrong, h);
}

static const char memory_kernels[] =
    "#define KERNELS(T)"
    "SF_KERNEL void masked_##T" HEAD
    "  vb8 mask = sf_lt_vi32(sf_lane_numbers_vi32(), sf_splat_vi32(end));"
    "  v##T v = sf_load_masked_v##T(p[0], mask);"
    "  sf_store_masked_v##T(p[1], v, mask); sf_store_v##T(p[2], v); }"
    "SF_KERNEL void window_##T" HEAD
    "  vi32 k = sf_lane_numbers_vi32(), places = k * (i32)(end - 1) / (SF_LANES - 1);"
    "  if (end < 2 * SF_LANES) places += (places >= SF_LANES) & (i32)(2 * SF_LANES - end);"
    "  sf_store_v##T(p[1], sf_load_window_v##T(p[0], places, end - 1, k < (i32)end)); }"
    "SF_KERNEL void swapped_##T" HEAD
    "  sf_store_v##T(p[1], sf_swap_lanes_v##T(sf_load_v##T(p[0]), 1));"
    "  sf_store_v##T(p[2], sf_swap_lanes_v##T(sf_load_v##T(p[0]), SF_LANES / 2));"
    "}\n"
    "KERNELS(b8) KERNELS(u8) KERNELS(i8) KERNELS(i16) KERNELS(i32) KERNELS(i64)"
    "KERNELS(f16) KERNELS(bf16) KERNELS(f8e4m3) KERNELS(f8e5m2) KERNELS(f32) KERNELS(f64)";

/* `source` and `target` are each the end of a page, with an unreadable one after it. */
static void test_memory_of(sf_arena *arena, sf_module *module, int lanes, sf_dtype dtype,
                           char *source, char *target) {
  const char *type = sf_dtype_short_name(dtype);
  int size = sf_dtype_bytes(dtype), all = lanes * size;
  _Alignas(128) char aligned[128], zeros[128] = {0};
  for (int i = 1; i <= 3 * all; i++) source[-i] = (char)(dtype == SF_BOOL ? i % 3 == 1 : i);
  for (int used = size; used <= all; used += size) {
    memset(target - all, 0, all);
    run(find_kernel(module, sf_format(arena, "masked_%s", type)), used / size, source - used,
        target - used, aligned);
    CHECK_THAT(!memcmp(target - used, source - used, used) &&
                   !memcmp(aligned, source - used, used) &&
                   !memcmp(aligned + used, zeros, all - used),
               "masked %s, %d bytes of %d", type, used, all);
  }
  for (int span = 1; span <= 3 * lanes; span++) {
    char *window = source - span * size;
    run(find_kernel(module, sf_format(arena, "window_%s", type)), span, window, aligned, NULL);
    for (int k = 0; k < lanes; k++)
      CHECK_THAT(!memcmp(aligned + k * size, window + k * (span - 1) / (lanes - 1) * size, size),
                 "a window of %d %s, lane %d of %d", span, type, k, lanes);
  }
  char *from = source - all, *unaligned = target - all - size;
  run(find_kernel(module, sf_format(arena, "swapped_%s", type)), 1, from, aligned, unaligned);
  for (int k = 0; k < lanes; k++)
    CHECK_THAT(!memcmp(aligned + k * size, from + (k ^ 1) * size, size) &&
                   !memcmp(unaligned + k * size, from + (k ^ lanes / 2) * size, size),
               "swapped %s, lane %d of %d", type, k, lanes);
}

static void test_memory(sf_arena *arena, int lanes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(!mprotect(pages + page, page, PROT_NONE) && !mprotect(pages + 3 * page, page, PROT_NONE));
  sf_module *module = build_module(cpu_machine(), lanes, memory_kernels);
  for (sf_dtype dtype = 0; dtype < SF_DTYPE_COUNT; dtype++)
    test_memory_of(arena, module, lanes, dtype, pages + page, pages + 3 * page);
  munmap(pages, 4 * page);
}

static const char division_kernel[] =
    "SF_KERNEL void divide" HEAD "i64 *n = p[0], *by = p[1], (*q)[16] = p[2];"
    "vi64 wide = sf_load_vi64(n); vi32 narrow = sf_vi32_from_vi64(wide >> 32);"
    "sf_store_vi64(q[0], sf_divide_vi64(wide, by[1], by[0]));"
    "sf_store_vi64(q[1], sf_vi64_from_vi32(sf_divide_vi32(narrow, by[2], by[0])));"
    "SF_EACH_LANE q[2][k] = sf_divide_i64(n[k], by[1], by[0]),"
    "             q[3][k] = sf_divide_i32(n[k] >> 32, by[2], by[0]); }";

static void test_division(int lanes) {
  static const int64_t divisors[] = {1, 2, 3, 7, 640, 4096, 50257, 1000000007, INT32_MAX};
  sf_function *kernel = find_kernel(build_module(cpu_machine(), lanes, division_kernel), "divide");
  for (int i = 0; i < SF_COUNT(divisors); i++) {
    int64_t d = divisors[i], shift = 0, n[16], q[4][16];
    while (1LL << shift < d) shift++;
    unsigned __int128 excess = (1LL << shift) - d;
    int64_t by[] = {shift, (int64_t)((excess << 64) / d + 1), (int64_t)((excess << 32) / d + 1)};
    for (int k = 0; k < lanes; k++) n[k] = (INT64_MAX >> 4 * (k / 2)) / d * d - k % 2;
    for (int k = 0; k < lanes; k++) n[k] = sf_max(n[k], 0);
    run(kernel, 1, n, by, q);
    for (int k = 0; k < lanes; k++)
      CHECK_THAT(q[0][k] == n[k] / d && q[2][k] == n[k] / d && q[1][k] == (n[k] >> 32) / d &&
                     q[3][k] == (n[k] >> 32) / d,
                 "%" PRId64 " / %" PRId64, n[k], d);
  }
}

int main(int argc, char **argv) {
  sf_arena arena = {0};
  int most = cpu_machine()->vector_bytes / 4;
  test_accuracy(&arena, most, argc > 1 ? strtoull(argv[1], NULL, 10) : 16411, argc > 1);
  test_half_rounding(&arena, most, SF_FLOAT16);
  test_half_rounding(&arena, most, SF_BFLOAT16);
  for (int lanes = 2; lanes <= most; lanes *= 2) {
    test_memory(&arena, lanes);
    test_division(lanes);
  }
  /* As on a processor with AVX-512, whose compiler is told to do without. */
  if (most < 16) test_memory(&arena, 16);
  sf_arena_free(&arena);
  return check_status();
}
