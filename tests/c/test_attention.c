/* Both passes of generated attention in one graph: against the interpreter, and built for a GPU. */
#include "codegen/cuda/nvrtc.h"
#include "graph/graph.h"
#include "runtime/program.h"
#include "shapefuse/bundle.h"
#include "support/programs.h"
#include "support/sandbox.h"

#include <math.h>
#include <stdio.h>

enum { INPUTS = 4, HEADS = 3, QUERIES = 21, KEYS = 100, WIDTH = 10 };
static sf_error err;

#define OPERANDS(type)                                                                             \
  "input q: " type "[3, 21, 10]; input k: " type "[3, 100, 10]; input v: " type "[3, 100, 10];"    \
  "input bias: " type "[3, 1, 100]; seen = reshape(iota(21), [21, 1]) * 5 >= iota(100);"
#define AS_A_NODE "output attention(q, k, v, select(seen, bias, -inf))"

/* Text cannot detach a softmax's largest score. */
static sf_graph *written_out(void) {
  sf_graph *graph = graph_of(
      OPERANDS("f32") "output select(seen, tanh(matmul(q, permute(k, [0, 2, 1]))) + bias, -inf)");
  sf_value scores = graph->outcomes.items[--graph->outcomes.count].value;
  const sf_sym *sizes = sf_value_sizes(graph, scores);
  const sf_sym column[] = {sizes[0], sizes[1], sf_sym_int(graph->env, 1)};
  sf_value top =
      sf_reshape(graph, sf_reduce(graph, SF_OP_MAXIMUM, scores, 1, (int[]){2}), 3, column);
  sf_value weights =
      sf_unary(graph, SF_OP_EXP, sf_binary(graph, SF_OP_SUB, scores, sf_detach(graph, top)));
  sf_value total =
      sf_reshape(graph, sf_reduce(graph, SF_OP_ADD, weights, 1, (int[]){2}), 3, column);
  sf_output(graph,
            sf_matmul(graph, sf_binary(graph, SF_OP_DIV, weights, total),
                      graph->parameters.items[2].value),
            NULL);
  return graph;
}

static void test_on_the_cpu(sf_graph *graph) {
  static float memory[INPUTS][HEADS * KEYS * WIDTH];
  for (int i = 0; i < INPUTS; i++)
    for (int at = 0; at < SF_COUNT(memory[i]); at++) memory[i][at] = sinf((float)(at * (at + i)));
  sf_datum arguments[] = {TENSOR(memory[0], SF_FLOAT32, HEADS, QUERIES, WIDTH),
                          TENSOR(memory[1], SF_FLOAT32, HEADS, KEYS, WIDTH),
                          TENSOR(memory[2], SF_FLOAT32, HEADS, KEYS, WIDTH),
                          TENSOR(memory[3], SF_FLOAT32, HEADS, 1, KEYS)};
  sf_datum got[1 + INPUTS], wanted[1 + INPUTS];
  sf_program *program = NULL;
  if (CHECK_OK(sf_compile(graph, NULL, &program, &err), err) &&
      CHECK_OK(sf_run(program, NULL, INPUTS, arguments, got, &err), err) &&
      CHECK_OK(sf_interpret(graph, NULL, INPUTS, arguments, wanted, &err), err)) {
    int generated = 0, wrong = 0;
    for (int i = 0; i < program->image->steps.count; i++)
      generated += program->image->steps.items[i].has_score;
    for (int i = 0; i <= INPUTS; i++)
      for (int64_t at = 0; at < element_count(&wanted[i].tensor); at++)
        wrong += !(fabs(element_value(&got[i].tensor, at) - element_value(&wanted[i].tensor, at)) <
                   2e-5);
    CHECK_THAT(generated == 2 && !wrong, "%d passes generated and %d elements wrong", generated,
               wrong);
    release_results(graph, got);
    release_results(graph, wanted);
  }
  sf_program_destroy(program);
  sf_graph_destroy(graph);
}

static void test_building_for_hopper(void) {
  const sf_nvrtc *nvrtc = NULL;
  if (sf_nvrtc_open(0, &nvrtc, &err) != SF_OK) {
    printf("skipped for a GPU: %s\n", err.message);
    return;
  }
  sf_graph *graph = with_gradients(graph_of(OPERANDS("bf16") AS_A_NODE));
  sf_export_options options = {.target_count = 1, .targets = (const char *[]){"sm_90"}};
  CHECK_OK(sf_export(1, &(sf_case){.graph = graph}, &options, temporary_path("both"), &err), err);
  sf_graph_destroy(graph);
}

int main(void) {
  test_on_the_cpu(with_gradients(graph_of(OPERANDS("f32") AS_A_NODE)));
  test_on_the_cpu(with_gradients(written_out()));
  test_building_for_hopper();
  return check_status();
}
