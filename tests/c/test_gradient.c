/* Gradients, their two passes and precompiled programs, against values worked out by hand. */
#include "support/programs.h"

#include <stdlib.h>

enum { MOST_DATA = 8 };

/* y = sum(x * x * detach(x)) ^ 2 over each row, with its gradient under a seed. */
static sf_graph *joint_graph(void) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_sym sizes[] = {sf_sym_symbol(env, "rows", 0, 2, NULL), sf_sym_int(env, 2)};
  sf_env_release(env);
  sf_value x = sf_input(graph, "x", SF_FLOAT64, 2, sizes, NULL);
  sf_value cube =
      sf_binary(graph, SF_OP_MUL, sf_binary(graph, SF_OP_MUL, x, x), sf_detach(graph, x));
  sf_value total = sf_reduce(graph, SF_OP_ADD, cube, 1, (int[]){1});
  sf_value y = sf_binary(graph, SF_OP_MUL, total, total), gradient = {0};
  sf_output(graph, y, NULL);
  sf_value seed = sf_input(graph, "seed", SF_FLOAT64, 1, sizes, NULL);
  sf_error err;
  CHECK_OK(sf_gradients(graph, 1, &y, &seed, 1, &x, NULL, &gradient, &err), err);
  sf_output(graph, gradient, NULL);
  return graph;
}

static double x_values[] = {1, 2, -1, 3}, seed_values[] = {1, 0.5};

static void check_gradient(const sf_tensor *found) {
  const double expected[] = {2 * 9 * 2 * 1, 2 * 9 * 2 * 4, 26 * 2 * 1, 26 * 2 * 9};
  for (int i = 0; i < 4; i++) CHECK(element_value(found, i) == expected[i]);
}

static void test_one_graph(void) {
  sf_graph *graph = joint_graph();
  sf_datum arguments[] = {TENSOR(x_values, SF_FLOAT64, 2, 2), TENSOR(seed_values, SF_FLOAT64, 2)};
  sf_datum results[2];
  sf_program *program = NULL;
  sf_error err;
  if (CHECK_OK(sf_compile(graph, NULL, &program, &err), err) &&
      CHECK_OK(sf_precompile(program, &err), err)) {
    sf_reset_stats();
    if (CHECK_OK(sf_run(program, NULL, 2, arguments, results, &err), err)) {
      check_gradient(&results[1].tensor);
      release_results(graph, results);
    }
    CHECK(sf_get_stats().builds + sf_get_stats().cache_hits == 0);
  }
  sf_program_destroy(program);
  sf_graph_destroy(graph);
}

static void run_passes(const sf_passes *passes) {
  sf_datum given[] = {TENSOR(x_values, SF_FLOAT64, 2, 2), TENSOR(seed_values, SF_FLOAT64, 2)};
  sf_datum made[MOST_DATA], arguments[MOST_DATA], gradient;
  sf_error err;
  if (!CHECK(sf_graph_output_count(passes->forward) == 2) ||
      !CHECK_OK(sf_interpret(passes->forward, NULL, 1, given, made, &err), err))
    return;
  CHECK(element_value(&made[0].tensor, 0) == 81);
  CHECK(made[1].tensor.rank == 1); /* the sums are saved, and nothing larger */
  int count = sf_graph_input_count(passes->backward);
  for (int i = 0; i < count; i++)
    arguments[i] = (passes->sources[i].is_result ? made : given)[passes->sources[i].position];
  if (CHECK_OK(sf_interpret(passes->backward, NULL, count, arguments, &gradient, &err), err)) {
    check_gradient(&gradient.tensor);
    sf_release(&gradient.tensor);
  }
  release_results(passes->forward, made);
}

static void test_two_passes(void) {
  sf_graph *graph = joint_graph();
  sf_passes passes;
  sf_error err;
  CHECK_FAILS(sf_split_passes(graph, 1, 2, &passes, &err), err, SF_ERR_INVALID, "after the first");
  CHECK_FAILS(sf_split_passes(graph, 3, 1, &passes, &err), err, SF_ERR_INVALID, "cannot have 3");
  if (CHECK_OK(sf_split_passes(graph, 1, 1, &passes, &err), err)) {
    run_passes(&passes);
    sf_graph_destroy(passes.forward);
    sf_graph_destroy(passes.backward);
    free(passes.sources);
  }
  sf_graph_destroy(graph);
}

static void test_refusals(void) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_value x = sf_input(graph, "x", SF_FLOAT32, 0, NULL, NULL), y, found;
  sf_value count = sf_input(graph, "count", SF_INT32, 0, NULL, NULL), stranger = {1000};
  sf_call(graph,
          &(sf_call_spec){.name = "opaque",
                          .operand_count = 1,
                          .operands = &x,
                          .result_count = 1,
                          .results = &(sf_result_type){.dtype = SF_FLOAT32}},
          &y);
  sf_error err;
  CHECK_FAILS(sf_gradients(graph, 1, &y, &x, 1, &x, NULL, &found, &err), err, SF_ERR_INVALID,
              "the call opaque");
  CHECK_FAILS(sf_gradients(graph, 1, &y, &x, 1, &count, NULL, &found, &err), err, SF_ERR_DTYPE,
              "Only floats");
  CHECK_FAILS(sf_gradients(graph, 1, &stranger, &x, 1, &x, NULL, &found, &err), err, SF_ERR_INVALID,
              "not a value");
  y = sf_detach(graph, y);
  CHECK_OK(sf_gradients(graph, 1, &y, &x, 1, &x, NULL, &found, &err), err);
  CHECK(!found.id);
  sf_graph_destroy(graph);
  sf_env_release(env);
}

int main(void) {
  test_one_graph();
  test_two_passes();
  test_refusals();
  return check_status();
}
