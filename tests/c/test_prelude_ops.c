/* Every operator and cast of the preludes, on every type, against the interpreter's definitions. */
#include "base/scalar.h"
#include "base/text.h"
#include "check.h"
#include "support/kernels.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 48, COUNT = SAMPLES * SAMPLES, MOST_CASES = 512 };

typedef struct {
  sf_op op;
  sf_dtype from, to;
  char name[32];
} op_case;

static op_case cases[MOST_CASES];
static int case_count;

static void add_case(sf_op op, sf_dtype from, sf_dtype to) {
  cases[case_count] = (op_case){op, from, to, ""};
  snprintf(cases[case_count++].name, sizeof cases->name, "%s_%s_%s", sf_op_describe(op)->name,
           sf_dtype_short_name(from), sf_dtype_short_name(to));
}

static void list_conversions(sf_dtype from) {
  for (sf_dtype to = 0; to < SF_DTYPE_COUNT; to++) {
    if (to == from) continue;
    if (sf_is_narrow_float(from) || sf_is_narrow_float(to) ? from == SF_FLOAT32 || to == SF_FLOAT32
                                                           : true)
      add_case(SF_OP_CAST, from, to);
    if (from != SF_BOOL && to != SF_BOOL && sf_dtype_bytes(from) == sf_dtype_bytes(to))
      add_case(SF_OP_BITCAST, from, to);
  }
}

static void list_cases(void) {
  for (sf_dtype type = 0; type < SF_DTYPE_COUNT; type++) {
    list_conversions(type);
    for (sf_op op = SF_OP_NEG; op <= SF_OP_LEGENDRE && !sf_is_narrow_float(type); op++) {
      const sf_op_info *info = sf_op_describe(op);
      if (op != SF_OP_CHECKED && info->kinds & sf_dtype_kind(type) &&
          (op != SF_OP_RANDOM_BITS || type == SF_INT64))
        add_case(op, type, info->flags & SF_COMPARES ? SF_BOOL : type);
    }
  }
}

/* The case's call on elements `i` of the operands. `v` is "v" for vectors and "" for scalars. */
static void add_call(sf_text *text, const op_case *c, const char *v) {
  const char *from = sf_dtype_short_name(c->from), *to = sf_dtype_short_name(c->to);
  if (c->op == SF_OP_CAST || c->op == SF_OP_BITCAST)
    sf_text_add(text, "sf_%s%s_%s_%s%s(", v, to, c->op == SF_OP_CAST ? "from" : "bits", v, from);
  else
    sf_text_add(text, "sf_%s_%s%s(", sf_op_describe(c->op)->name, v, from);
  int count = sf_op_describe(c->op)->operands;
  for (int k = 0; k < count; k++) {
    const char *type = c->op == SF_OP_SELECT && k == 0 ? "b8" : from;
    if (*v) sf_text_add(text, "sf_load_v%s", type);
    sf_text_add(text, "(%s((%s *)p.operands[%d] + i))%s", *v ? "" : "*", type, k,
                k + 1 < count ? ", " : ")");
  }
}

static void add_kernel(sf_text *text, const op_case *c, bool is_cuda, int lanes) {
  const char *to = sf_dtype_short_name(c->to);
  if (is_cuda)
    sf_text_add(text, "case %d: ", (int)(c - cases));
  else
    sf_text_add(text,
                "SF_KERNEL void %s(const void *data, i64 first, i64 end, void *scratch) {"
                "params p = *(params *)data; for (i64 i = first * %d; i < end * %d; i += %d) ",
                c->name, SAMPLES, SAMPLES, lanes);
  if (lanes > 1)
    sf_text_add(text, "sf_store_v%s((%s *)p.result + i, ", to, to);
  else
    sf_text_add(text, "((%s *)p.result)[i] = (", to);
  add_call(text, c, lanes > 1 ? "v" : "");
  sf_text_add(text, "); %s\n", is_cuda ? "break;" : "}");
}

static sf_scalar sample(sf_dtype dtype, int i) {
  /* clang-format off */
  static const double reals[SAMPLES] = {
      0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, -3, 7, 0.1, -0.3, 0.75, 0.999, -0.9999, 1e-3,
      1e-10, -1e-20, 1e-40, -1e-44, 10, -17.25, 88.5, -100, 127.9, 255.5, 300.7, -40000.2, 65504,
      65520, 1e5, -1e6, 0x1p31, -0x1p31, 5e9, 0x1p63, -1e19, 3e38, 1e300, 0x1p-25, 0x1.01p0,
      0x1.003p-15, INFINITY, -INFINITY, NAN};
  static const int64_t integers[SAMPLES] = {
      0, 1, -1, 2, -2, 3, -3, 4, 5, -5, 6, 7, -7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100,
      -100, 127, 128, -128, 255, 256, 257, 32767, -32768, 65536, 16777217, 123456789, INT32_MAX,
      INT32_MIN, 1LL << 32, (1LL << 34) + 2, -(1LL << 40), (1LL << 53) + 1, 0x123456789abcdef,
      (1LL << 60) + (1LL << 36) + 1, INT64_MAX, INT64_MIN, INT64_MIN + 1};
  /* clang-format on */
  if (sf_is_float(dtype)) return sf_scalar_cast((sf_scalar){.real = reals[i]}, SF_FLOAT64, dtype);
  return sf_scalar_cast((sf_scalar){.integer = dtype == SF_BOOL ? i % 2 : integers[i]}, SF_INT64,
                        dtype);
}

static sf_dtype operand_type(const op_case *c, int k) {
  return c->op == SF_OP_SELECT && k == 0 ? SF_BOOL : c->from;
}

static sf_scalar operand(const op_case *c, int k, int i) {
  return sample(operand_type(c, k), k == 0 ? i % SAMPLES : k == 1 ? i / SAMPLES : i % 47);
}

/* Transcendental functions get CUDA's documented bounds, which are the widest; the rest is exact.
 */
static double allowed_ulps(sf_op op) {
  if (op == SF_OP_LGAMMA || op == SF_OP_ERFINV) return 8;
  if (op == SF_OP_FLOOR_DIV) return 1; /* of a quotient too large to hold every whole number */
  bool is_exact = op == SF_OP_RECIPROCAL || op == SF_OP_SQRT || op == SF_OP_MOD || op == SF_OP_REM;
  return sf_op_describe(op)->flags & SF_COSTLY && !is_exact ? 5 : 0;
}

static bool agrees(const op_case *c, sf_scalar got, sf_scalar wanted) {
  if (!sf_is_float(c->to)) return got.integer == wanted.integer;
  if (isnan(wanted.real) || isnan(got.real)) return isnan(wanted.real) && isnan(got.real);
  bool orders = c->op == SF_OP_MAXIMUM || c->op == SF_OP_MINIMUM; /* either zero is the larger */
  if (got.real == wanted.real) return orders || !signbit(got.real) == !signbit(wanted.real);
  bool single = c->to == SF_FLOAT32;
  /* As in PyTorch, 1 / (1 + e^-x) is 0 once e^-x overflows. */
  if (c->op == SF_OP_SIGMOID && single && wanted.real < 0x1p-128) return got.real == 0;
  double ulp =
      fmax(fabs(wanted.real) * (single ? 0x1p-23 : 0x1p-52), single ? 0x1p-149 : 0x1p-1074);
  return isfinite(wanted.real) && fabs(got.real - wanted.real) <= allowed_ulps(c->op) * ulp;
}

static void check_results(const op_case *c, const char *results, const char *where) {
  for (int i = 0; i < COUNT; i++) {
    sf_scalar operands[3] = {operand(c, 0, i), operand(c, 1, i), operand(c, 2, i)};
    sf_scalar got = sf_scalar_load(results + i * sf_dtype_bytes(c->to), c->to);
    sf_scalar wanted = sf_scalar_apply(c->op, c->from, c->to, operands);
    if (!CHECK_THAT(agrees(c, got, wanted),
                    "%s: %s of samples %d and %d is %g (%#" PRIx64 "), not %g (%#" PRIx64 ")",
                    where, c->name, i % SAMPLES, i / SAMPLES, got.real, got.integer, wanted.real,
                    wanted.integer))
      return;
  }
}

static void run_case(const sf_machine *machine, sf_module *module, const op_case *c,
                     const char *where) {
  static char bytes[4][COUNT * sizeof(int64_t)];
  for (int k = 0; k < 3; k++)
    for (int i = 0; i < COUNT; i++)
      sf_scalar_store(bytes[k] + i * sf_dtype_bytes(operand_type(c, k)), operand_type(c, k),
                      operand(c, k, i));
  sf_tensor all = upload(machine, bytes, sizeof bytes);
  struct {
    char *pointers[4];
    int64_t which;
  } params = {.which = c - cases};
  for (int k = 0; k < 4; k++) params.pointers[k] = (char *)all.data + k * sizeof *bytes;
  sf_launch launch = {
      SAMPLES, {machine->is_cuda ? SAMPLES : 1}, .params = &params, .params_bytes = sizeof params};
  sf_error err;
  CHECK_OK(
      sf_launch_function(find_kernel(module, machine->is_cuda ? "all" : c->name), &launch, &err),
      err);
  download(machine, bytes, &all);
  sf_release(&all);
  check_results(c, bytes[3], where);
}

/* Only the cases whose types fit a register, as in generated kernels; `widest` is in bytes. */
static void test_cases(const sf_machine *machine, int lanes, int widest, const char *where) {
  sf_arena arena = {0};
  sf_text text = {.arena = &arena};
  bool chosen[MOST_CASES] = {0};
  sf_text_add(&text, "typedef struct { void *operands[3], *result; i64 which; } params;\n");
  if (machine->is_cuda)
    sf_text_add(&text,
                "SF_KERNEL(64, 1) void all(const params p, const i64 first_block) {"
                "i32 i = SF_BLOCK * %d + SF_THREAD_X; switch (p.which) {\n",
                SAMPLES);
  for (int i = 0; i < case_count; i++) {
    chosen[i] = sf_dtype_bytes(cases[i].from) <= widest && sf_dtype_bytes(cases[i].to) <= widest;
    if (chosen[i]) add_kernel(&text, &cases[i], machine->is_cuda, lanes);
  }
  if (machine->is_cuda) sf_text_add(&text, "}}\n");
  sf_module *module = build_module(machine, lanes, text.chars);
  for (int i = 0; i < case_count && module; i++)
    if (chosen[i]) run_case(machine, module, &cases[i], where);
  sf_arena_free(&arena);
}

int main(int argc, char **argv) {
  list_cases();
  const sf_machine *cpu = cpu_machine();
  if (argc > 1) { /* one lane count, for trying other compilers and processors by hand */
    test_cases(cpu, (int)strtol(argv[1], NULL, 10), 8, argv[1]);
    return check_status();
  }
  test_cases(cpu, 1, 8, "scalars");
  test_cases(cpu, cpu->vector_bytes / 4, 4, "a register of float32");
  test_cases(cpu, cpu->vector_bytes / 8, 8, "a register of float64");
  test_cases(emulated_machine("90"), 1, 8, "emulated");
  const sf_machine *gpu = gpu_machine();
  if (gpu) test_cases(gpu, 1, 8, "GPU");
  return check_status();
}
