/* Products: their expansions and gradients against the interpreter's loops, their text, and their
 * errors. */
#include "fuse/libraries.h"
#include "support/programs.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 8, ROOM = 1024 };
static sf_error err;

/* Every input is f64, and every symbol has a hint, which is its size in the test. */
static const char *const programs[] = {
    "symbol m hint=3; input a: f64[2, 1, m, 4]; input b: f64[3, 4, 2]; input c: f64[m, 1];"
    "output matmul(a, b, c, alpha=0.5, beta=-2)",
    "input a: f64[2, 3, 4]; input b: f64[4, 2]; input c: f64[3, 2]; output matmul(a, b, c)",
    "symbol k hint=0; input a: f64[3, k]; input b: f64[k, 2]; output matmul(a, b)",
    "symbol l hint=3; symbol e hint=2; input q: f64[l, e]; input k: f64[5, e]; input v: f64[5, 3];"
    "output attention(q, k, v, causal=true)",
    "input q: f64[2, 4, 3, 2]; input k: f64[2, 4, 2]; input v: f64[2, 1, 4, 3];"
    "input m: f64[4, 1, 4]; output attention(q, k, v, m, scale=0.3)",
    "input q: f64[2, 3, 2]; input k: f64[2, 4, 2];"
    "output attention(q, k, k, reshape(iota(3), [3, 1]) > iota(4))",
    "input q: f64[2, 3, 2]; input k: f64[1, 4, 2];"
    "product attention(q, k, k, log_sum_exp_multiple=4) -> output=y strides [2, 4, 1], "
    "log_sum_exp=s; output y",
    "input q: f64[2, 3, 2]; input k: f64[1, 4, 2];"
    "product attention(q, k, k, causal=true) -> output=y, log_sum_exp=s; output sum(y, -1) * s",
    "symbol n hint=9; input x: f64[2, 4, n]; input w: f64[6, 2, 3]; input b: f64[6];"
    "output convolution(x, w, b, stride=2, padding=1, dilation=2, groups=2)",
    "symbol h hint=5; input x: f64[1, 2, h, 6]; input w: f64[3, 2, 2, 3];"
    "output convolution(x, w, stride=[2, 4], padding=[0, 4])",
    "symbol h hint=3; input x: f64[2, 4, h, 2]; input w: f64[4, 1, 3, 2]; input b: f64[2];"
    "output convolution(x, w, b, stride=[2, 3], padding=[1, 0], dilation=[1, 2], transposed=true, "
    "output_padding=[1, 2], groups=2)",
    "input x: f64[1, 2, 3, 4, 3]; input w: f64[2, 1, 2, 3, 1];"
    "product convolution(x, w, groups=2, padding=1) -> output=y strides [a, b, c, d, e];"
    "output y strides [a, b, c, d, e]"};

static double memory[MOST][ROOM];

static int make_arguments(const sf_graph *graph, sf_datum *out) {
  sf_port port;
  int count = 0;
  for (; sf_graph_input(graph, count, &port); count++) {
    int64_t sizes[SF_MAX_RANK];
    for (int i = 0; i < port.rank; i++) sizes[i] = sf_sym_estimate(graph->env, port.sizes[i]);
    out[count] = tensor_of(memory[count], SF_FLOAT64, port.rank, sizes);
  }
  return count;
}

static void interpret(const sf_graph *graph, sf_datum *results) {
  sf_datum arguments[MOST];
  int count = make_arguments(graph, arguments);
  if (!CHECK_OK(sf_interpret(graph, NULL, count, arguments, results, &err), err)) exit(1);
}

/* Releases the results. */
static void check_same(const sf_graph *graph, sf_datum *got, const char *what,
                       const char *program) {
  sf_datum wanted[MOST];
  interpret(graph, wanted);
  int64_t wrong = 0;
  for (int i = 0; i < sf_graph_output_count(graph); i++) {
    const sf_tensor *a = &got[i].tensor, *b = &wanted[i].tensor;
    wrong += element_count(a) != element_count(b);
    for (int64_t at = 0; !wrong && at < element_count(a); at++)
      wrong += !(fabs(element_value(a, at) - element_value(b, at)) < 1e-11);
  }
  CHECK_THAT(!wrong, "%s of %s", what, program);
  release_results(graph, got);
  release_results(graph, wanted);
}

static void check_other_forms(const sf_graph *graph, const char *program) {
  sf_library_choice generated = {.library = SF_LIBRARY_NONE, .expands_matmuls = true};
  sf_followed followed = {.lower_product = sf_lower_product, .context = &generated};
  sf_graph *expanded, *parsed;
  sf_datum got[MOST];
  char *text, *again;
  if (!CHECK_OK(sf_graph_simplified(graph, followed, &expanded, &err), err) ||
      !CHECK_OK(sf_graph_print(graph, &text, &err), err) ||
      !CHECK_OK(sf_graph_parse(text, strlen(text), NULL, &parsed, &err), err) ||
      !CHECK_OK(sf_graph_print(parsed, &again, &err), err))
    exit(1);
  for (int i = 1; i < expanded->nodes.count; i++) CHECK(!sf_has_results(&expanded->nodes.items[i]));
  interpret(expanded, got);
  check_same(graph, got, "the expansion", program);
  interpret(parsed, got);
  check_same(graph, got, "the text", program);
  CHECK_THAT(!strcmp(text, again), "%s became %s", text, again);
  free(text), free(again);
  sf_graph_destroy(expanded), sf_graph_destroy(parsed);
}

/* The sum of the sines of the first result. */
static double loss_of(const sf_graph *graph) {
  sf_datum results[MOST];
  interpret(graph, results);
  double sum = 0;
  for (int64_t at = 0; at < element_count(&results->tensor); at++)
    sum += sin(element_value(&results->tensor, at));
  release_results(graph, results);
  return sum;
}

static void check_program(const char *program) {
  sf_graph *graph = with_gradients(graph_of(program)), *forward = graph_of(program);
  int count = sf_graph_input_count(graph);
  sf_datum results[MOST];
  interpret(graph, results);
  int64_t wrong = 0;
  for (int i = 0; i < count; i++) {
    for (int64_t at = 0; at < element_count(&results[1 + i].tensor); at++) {
      double kept = memory[i][at];
      memory[i][at] = kept + 1e-6;
      double above = loss_of(forward);
      memory[i][at] = kept - 1e-6;
      double slope = (above - loss_of(forward)) / 2e-6;
      memory[i][at] = kept;
      wrong += !(fabs(slope - element_value(&results[1 + i].tensor, at)) < 1e-6);
    }
  }
  CHECK_THAT(!wrong, "the gradients of %s", program);
  release_results(graph, results);
  check_other_forms(graph, program);
  sf_graph_destroy(graph), sf_graph_destroy(forward);
}

static int any_below(int limit) {
  static uint64_t state;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (int)((state >> 33) % (uint64_t)limit);
}

/* Sizes are symbols, so that the expansion is the general one. Some are 0 or 1. */
static void check_any_convolution(void) {
  int groups = 1 + any_below(3), is_transposed = any_below(2), batch = any_below(3);
  int first = groups * (1 + any_below(2)), second = 1 + any_below(2), h = any_below(6);
  int taps = 1 + any_below(3), stride = 1 + any_below(3), padding = any_below(4);
  int dilation = 1 + any_below(2), extra = any_below(3), reach = (taps - 1) * dilation + 1;
  if (is_transposed ? (h - 1) * stride + reach + extra < 2 * padding : h + 2 * padding < reach)
    return;
  char body[600];
  snprintf(body, sizeof body,
           "symbol n hint=%d; symbol h hint=%d; symbol t hint=%d; input x: f64[n, %d, h, 3];"
           "input w: f64[%d, %d, t, 2]; output convolution(x, w, stride=[%d, 2], padding=[%d, 1], "
           "dilation=[%d, 1], output_padding=[%d, 0], groups=%d, transposed=%d)",
           batch, h, taps, is_transposed ? first : second * groups, first, second, stride, padding,
           dilation, extra, groups, is_transposed);
  sf_graph *graph = with_gradients(graph_of(body));
  check_other_forms(graph, body);
  sf_graph_destroy(graph);
}

static void check_any_attention(void) {
  static const char *const masks[] = {"", ", m", ", m > 0", ", select(m > 0, m, -inf)"};
  int sizes[5], heads = 1 + any_below(2), mask = any_below(SF_COUNT(masks)),
                is_causal = any_below(2);
  for (int i = 0; i < SF_COUNT(sizes); i++) sizes[i] = any_below(4);
  char body[600];
  snprintf(
      body, sizeof body,
      "symbol h hint=%d; symbol g hint=%d; symbol l hint=%d; symbol s hint=%d; symbol e hint=%d;"
      "symbol f hint=%d; input q: f64[2, h, l, e]; input k: f64[2, g, s, e];"
      "input v: f64[1, g, s, f]; input m: f64[l, s];"
      "output attention(q, k, v%s, causal=%d) + sum(m)",
      heads * sizes[0], heads, sizes[1], sizes[2], sizes[3], sizes[4], masks[mask], is_causal);
  sf_graph *graph = with_gradients(graph_of(body));
  check_other_forms(graph, body);
  sf_graph_destroy(graph);
}

static void test_known_values(void) {
  float x[] = {1, 2, 3, 4};
  sf_datum argument = TENSOR(x, SF_FLOAT32, 1, 1, 4);
  static const char *const cases[][2] = {
      {"convolution(x, narrow(x, 2, 0, 2), stride=2, padding=1)", "[1,1,3] 2 8 4"},
      {"convolution(x, narrow(x, 2, 0, 2), stride=2, transposed=true)", "[1,1,8] 1 2 2 4 3 6 4 8"},
      {"attention(permute(x, [0, 2, 1]), permute(x, [0, 2, 1]), permute(x, [0, 2, 1]), scale=0, "
       "causal=true)",
       "[1,4,1] 1 1.5 2 2.5"},
      {"attention(x, x, x, sum(x) < 0)", "[1,1,4] 0 0 0 0"},
      {"scaled_matmul(f8e4m3(reshape(x, [2, 2])), f8e5m2(reshape(x, [2, 2])), x_scale=sum(x), "
       "y_scale=reshape(f32(iota(2)), [1, 2]), bias=f32(iota(2)), dtype=bf16)",
       "[2,2] 0 101 0 221"},
      {"grouped_matmul(reshape(x, [1, 4]), reshape(x, [4, 1]), i32(iota(3)) * 2)",
       "[3,1,1] 0 5 25"},
      {"sort(x % 3)", "[1,1,4] 0 1 1 2"},
      {"sort(x, size(2), descending=true)", "[1,1,2] 4 3"},
      {"matmul(u8(x) * 9, permute(u8(x), [0, 2, 1]))", "[1,1,1] 14"}};
  char body[300];
  for (int i = 0; i < SF_COUNT(cases); i++) {
    snprintf(body, sizeof body, "input x: f32[1, 1, 4]; output %s", cases[i][0]);
    const char *result = interpreted(body, NULL, 1, &argument);
    CHECK_THAT(!strcmp(result, cases[i][1]), "%s gave %s", cases[i][0], result);
  }
}

static void test_errors(void) {
  static const char *const faults[][2] = {
      {"attention(x, narrow(x, 2, 0, 2), x)", "a width of 4 and the key one of 2"},
      {"attention(x, x, narrow(x, 1, 0, 2))", "3 keys and 2 values"},
      {"attention(x, narrow(x, 0, 0, 4), x)", "6 heads must be a multiple of the 4"},
      {"attention(x, x, x, x)", "must be equal"},
      {"attention(x, x, x, dropout=2)", "the dropout is 2"},
      {"attention(x, x)", "'value' is missing from attention(query, key, value, mask, scale="},
      {"convolution(x, x, groups=2)", "3 channels, and the weight is for 6"},
      {"convolution(x, x, dilation=2)", "spans 7 elements"},
      {"convolution(x, x, padding=-1)", "padding is -1"},
      {"convolution(x, x, stride=[1, 1])", "2"},
      {"convolution(x, x, x)", "the bias has rank 3"},
      {"scaled_matmul(f8e4m3(x), f8e4m3(x))", "both scales"},
      {"scaled_matmul(i8(x), i8(x), dtype=f32)", "int8 alone, for int32"},
      {"grouped_matmul(x, x, i32(iota(6)))", "ranks 3 and 3"},
      {"grouped_matmul(x, reshape(x, [4, 18]), i32(iota(5)))", "6 matrices and 5 offsets"},
      {"sort(x, size(5))", "cannot keep 5 of 4"},
      {"sort(x, x)", "must be a size"},
      {"sort(sum(x))", "with an axis"},
      {"matmul(x, permute(x, [0, 2, 1]), alpha=2)", "floats with a bias"}};
  char body[200];
  for (int i = 0; i < SF_COUNT(faults); i++) {
    sf_graph *graph;
    snprintf(body, sizeof body, "input x: f32[6, 3, 4]; output %s", faults[i][0]);
    CHECK_THAT(parse_body(body, &graph, &err) != SF_OK && strstr(err.message, faults[i][1]),
               "%s gave %s", faults[i][0], err.message);
  }
  sf_graph *graph = graph_of("input x: f32[6, 3, 4]; output attention(x, x, x, dropout=0.5)");
  sf_program *program;
  CHECK_FAILS(sf_compile(graph, NULL, &program, &err), err, SF_ERR_INVALID, "no generated form");
  sf_value x = graph->parameters.items[0].value;
  sf_attention(graph, x, x, x, (sf_value){0}, &(sf_attention_attributes){0}, NULL);
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_INVALID, "Set it to their sizeof");
  sf_graph_destroy(graph);
}

static void test_kernels_alone(void) {
  static const char body[] =
      "symbol n hint=7; input x: f64[2, 4, n]; input w: f64[4, 4, 3]; input b: f64[4];"
      "t = permute(convolution(x, w, b, padding=1), [0, 2, 1]);"
      "output matmul(tanh(attention(t, t, t, causal=true)), sum(w, 2), b)";
  sf_graph *graph = graph_of(body);
  sf_options options = sf_default_options((sf_device){SF_DEVICE_CPU, 0});
  sf_datum arguments[MOST], got[MOST];
  int count = make_arguments(graph, arguments);
  sf_program *program;
  options.library = SF_LIBRARY_NONE;
  if (CHECK_OK(sf_compile(graph, &options, &program, &err), err) &&
      CHECK_OK(sf_run(program, NULL, count, arguments, got, &err), err))
    check_same(graph, got, "the kernels", body);
  sf_program_destroy(program);
  options.library = SF_LIBRARY_HOST;
  CHECK_OK(sf_compile(graph, &options, &program, &err), err);
  CHECK_FAILS(sf_run(program, NULL, count, arguments, got, &err), err, SF_ERR_HOST,
              "leaves convolution to its host");
  sf_program_destroy(program);
  sf_graph_destroy(graph);
}

/* The kernel between the matmuls is the user's, whatever computes them. */
static void test_beside_a_schedule(void) {
  sf_graph *graph =
      graph_of("symbol m hint=5; symbol n hint=6; input x: f64[m, n]; input w: f64[n, n]");
  sf_value w = graph->parameters.items[1].value;
  sf_value y = sf_unary(graph, SF_OP_SIN, sf_matmul(graph, graph->parameters.items[0].value, w));
  sf_sched *sched = sf_sched_create(graph);
  sf_sched_tensor sines, sums;
  CHECK_OK(sf_sched_add(sched, "sines", &y, &sines, &err), err);
  sf_value total = sf_reduce(graph, SF_OP_ADD, y, 1, (int[]){1});
  CHECK_OK(sf_sched_add(sched, "sums", &total, &sums, &err), err);
  sf_output(graph, total, NULL);
  sf_output(graph, sf_matmul(graph, y, w), NULL);
  CHECK_OK(sf_sched_split(sched, sums, 1, 4, true, &err), err);
  CHECK_OK(sf_sched_transform_like(sched, sums, (sf_selection){0}, &err), err);
  CHECK_OK(sf_sched_inline_most(sched, (sf_selection){0}, &err), err);
  sf_options options = sf_default_options((sf_device){SF_DEVICE_CPU, 0});
  options.library = SF_LIBRARY_NONE;
  sf_datum arguments[MOST], got[MOST];
  int count = make_arguments(graph, arguments);
  sf_program *program;
  if (CHECK_OK(sf_compile_scheduled(sched, &options, &program, &err), err) &&
      CHECK_OK(sf_run(program, NULL, count, arguments, got, &err), err))
    check_same(graph, got, "the kernels", "a schedule");
  sf_program_destroy(program);
  sf_sched_destroy(sched);
  sf_graph_destroy(graph);
}

int main(void) {
  for (int i = 0; i < MOST * ROOM; i++) memory[i / ROOM][i % ROOM] = sin(i * (i + 0.5));
  for (int i = 0; i < SF_COUNT(programs); i++) check_program(programs[i]);
  for (int i = 0; i < 150; i++) check_any_convolution(), check_any_attention();
  test_known_values();
  test_errors();
  test_kernels_alone();
  test_beside_a_schedule();
  return check_status();
}
