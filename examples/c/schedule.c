/* The sum of squares of each row, scheduled by hand: a block takes a row, and each of its threads
 * sums a part before they combine. The one schedule serves every size. */
#include "example.h"

#include <math.h>

enum { THREADS = 128 };

static sf_program *compile_by_hand(sf_device device) {
  sf_env *env = sf_env_create();
  sf_graph *g = sf_graph_create(env);
  sf_env_release(env);
  sf_sym sizes[] = {sf_sym_symbol(env, "rows", 0, SF_NO_MAX, NULL),
                    sf_sym_symbol(env, "n", 0, SF_NO_MAX, NULL)};
  sf_sched *s = sf_sched_create(g);
  sf_sched_tensor squares, sums, parts;
  sf_value x = sf_input(g, "x", SF_FLOAT32, 2, sizes, NULL);
  sf_value y = sf_binary(g, SF_OP_MUL, x, x);
  must(sf_sched_add(s, "squares", &y, &squares, &err));
  y = sf_reduce(g, SF_OP_ADD, y, 1, (int[]){1});
  must(sf_sched_add(s, "sums", &y, &sums, &err));
  sf_output(g, y, NULL);

  /* [rows, n] becomes [rows, ceil(n / 128), 128], and `parts` takes over the middle loop. */
  const sf_selection all = {0};
  must(sf_sched_split(s, sums, 1, THREADS, true, &err));
  must(sf_sched_rfactor(s, sums, 1, (int[]){1}, "parts", &parts, &err));
  must(sf_sched_transform_like(s, parts, all, &err));
  must(sf_sched_parallelize(s, parts, 0, SF_LOOP_GRID_X, &err));
  must(sf_sched_parallelize(s, parts, -1, SF_LOOP_THREAD_X, &err));
  must(sf_sched_parallelize_like(s, parts, -1, all, 0, &err));
  must(sf_sched_inline_most(s, all, &err));

  char *text;
  must(sf_sched_text(s, &text, &err));
  puts(text);
  free(text);

  sf_options options = sf_default_options(device);
  sf_program *program;
  must(sf_compile_scheduled(s, &options, &program, &err));
  sf_sched_destroy(s);
  sf_graph_destroy(g);
  return program;
}

static int wrong_rows(sf_program *program, sf_device device, int rows, int n) {
  sf_tensor x = allocated((sf_tensor){.dtype = SF_FLOAT32, .rank = 2, .sizes = {rows, n}});
  float *values = x.data;
  for (int i = 0; i < rows * n; i++) values[i] = noise();
  sf_datum argument = {.tensor = copied_to(device, x)}, result;
  must(sf_run(program, NULL, 1, &argument, &result, &err));
  sf_tensor sums = copied_to(cpu, result.tensor);

  int wrong = 0;
  for (int row = 0; row < rows; row++) {
    double sum = 0;
    for (int i = row * n; i < (row + 1) * n; i++) sum += values[i] * values[i];
    wrong += !(fabs(((float *)sums.data)[row] - sum) <= 1e-5 * sum);
  }
  printf("%d rows of %d: %d wrong\n", rows, n, wrong);
  sf_release(&sums);
  sf_release(&result.tensor);
  sf_release(&argument.tensor);
  sf_release(&x);
  return wrong;
}

int main(int argc, char **argv) {
  sf_device device = chosen_device(argc, argv);
  sf_program *program = compile_by_hand(device);
  int wrong = wrong_rows(program, device, 5, 1000);
  wrong += wrong_rows(program, device, 300, 77);
  sf_program_destroy(program);
  return wrong != 0;
}
