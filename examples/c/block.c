/* An RMS norm and an MLP with a residual: compiled once, and run on batches of many sizes. */
#include "example.h"

#include <math.h>

enum { WIDTH = 64, HIDDEN = 96, MOST_TOKENS = 512 };
enum { X, UP, DOWN, INPUTS };

static sf_graph *build_block(void) {
  sf_env *env = sf_env_create();
  sf_graph *g = sf_graph_create(env);
  sf_env_release(env); /* the graph keeps it */
  sf_sym tokens = sf_sym_symbol(env, "tokens", 0, MOST_TOKENS, NULL);
  sf_sym width = sf_sym_int(env, WIDTH), hidden = sf_sym_int(env, HIDDEN);
  sf_value x = sf_input(g, "x", SF_FLOAT32, 2, (sf_sym[]){tokens, width}, NULL);
  sf_value up = sf_input(g, "up", SF_FLOAT32, 2, (sf_sym[]){width, hidden}, NULL);
  sf_value down = sf_input(g, "down", SF_FLOAT32, 2, (sf_sym[]){hidden, width}, NULL);

  sf_value squares = sf_reduce(g, SF_OP_ADD, sf_binary(g, SF_OP_MUL, x, x), 1, (int[]){-1});
  sf_value mean = sf_binary(g, SF_OP_DIV, squares, sf_real(g, SF_FLOAT32, WIDTH));
  sf_value scale =
      sf_unary(g, SF_OP_RSQRT, sf_binary(g, SF_OP_ADD, mean, sf_real(g, SF_FLOAT32, 1e-5)));
  scale = sf_reshape(g, scale, 2, (sf_sym[]){tokens, sf_sym_int(env, 1)});
  sf_value h = sf_matmul(g, sf_binary(g, SF_OP_MUL, x, scale), up);
  h = sf_binary(g, SF_OP_MUL, h, sf_unary(g, SF_OP_SIGMOID, h));
  sf_output(g, sf_binary(g, SF_OP_ADD, x, sf_matmul(g, h, down)),
            (sf_sym[]){width, sf_sym_int(env, 1)});
  must(sf_graph_status(g, &err)); /* one test covers every builder above */
  return g;
}

static sf_tensor random_matrix(int64_t rows, int64_t columns) {
  sf_tensor matrix =
      allocated((sf_tensor){.dtype = SF_FLOAT32, .rank = 2, .sizes = {rows, columns}});
  for (int64_t i = 0; i < rows * columns; i++) ((float *)matrix.data)[i] = noise();
  return matrix;
}

/* Whether one token's output is what plain loops give. */
static bool is_right(const float *x, const float *up, const float *down, const float *y) {
  double squares = 0, h[HIDDEN] = {0};
  for (int i = 0; i < WIDTH; i++) squares += x[i] * x[i];
  for (int i = 0; i < WIDTH * HIDDEN; i++)
    h[i % HIDDEN] += x[i / HIDDEN] / sqrt(squares / WIDTH + 1e-5) * up[i];
  for (int i = 0; i < WIDTH; i++) {
    double sum = x[i];
    for (int k = 0; k < HIDDEN; k++) sum += h[k] / (1 + exp(-h[k])) * down[k * WIDTH + i];
    if (!(fabs(sum - y[i]) < 1e-4)) return false;
  }
  return true;
}

int main(int argc, char **argv) {
  sf_device device = chosen_device(argc, argv);
  sf_options options = sf_default_options(device);
  sf_graph *graph = build_block();
  sf_program *program;
  must(sf_compile(graph, &options, &program, &err));
  sf_graph_destroy(graph);

  sf_tensor inputs[INPUTS];
  inputs[X] = random_matrix(MOST_TOKENS, WIDTH);
  inputs[UP] = random_matrix(WIDTH, HIDDEN);
  inputs[DOWN] = random_matrix(HIDDEN, WIDTH);
  sf_datum arguments[INPUTS], result;
  for (int i = 0; i < INPUTS; i++)
    arguments[i] = (sf_datum){.tensor = copied_to(device, inputs[i])};

  static const int batches[] = {7, 1, 0, 33, MOST_TOKENS};
  int wrong = 0;
  for (size_t i = 0; i < sizeof batches / sizeof *batches; i++) {
    arguments[X].tensor.sizes[0] = batches[i];
    must(sf_run(program, NULL, INPUTS, arguments, &result, &err));
    sf_tensor y = copied_to(cpu, result.tensor);
    for (int at = 0; at < batches[i] * WIDTH; at += WIDTH)
      wrong += !is_right((float *)inputs[X].data + at, inputs[UP].data, inputs[DOWN].data,
                         (float *)y.data + at);
    printf("%3d tokens: %d wrong, %d kernels built so far\n", batches[i], wrong,
           (int)sf_get_stats().builds);
    sf_release(&y);
    sf_release(&result.tensor);
  }

  arguments[X].tensor.sizes[0] = MOST_TOKENS + 1;
  wrong += sf_run(program, NULL, INPUTS, arguments, &result, &err) != SF_ERR_SHAPE;
  printf("Past the bound: %s\n", err.message);

  for (int i = 0; i < INPUTS; i++) {
    sf_release(&arguments[i].tensor);
    sf_release(&inputs[i]);
  }
  sf_program_destroy(program);
  return wrong != 0;
}
