/* Memory over many calls, the cost of compiling large graphs, and the stated limits. With an
 * argument, it also prints the times, which no test depends on. */
#include "base/base.h"
#include "support/workload.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static sf_error err;
static bool prints;

#ifdef __SANITIZE_ADDRESS__
size_t __sanitizer_get_current_allocated_bytes(void); /* NOLINT(bugprone-reserved-identifier) */
static size_t heap_bytes(void) { return __sanitizer_get_current_allocated_bytes(); }
enum { CALLS = 100000 };
#else
static size_t heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
enum { CALLS = 1000000 };
#endif

/* The first calls meet every class of size; from then on, the heap may not grow by a byte a call.
 */
static void test_flat_memory(void) {
  enum { WARMING_CALLS = 20000, SLACK_BYTES = 16384 };
  sf_program *program;
  if (!CHECK_OK(compile_workload(&program, &err), err)) return;
  size_t warm = 0;
  unsigned seed = 1;
  for (int call = -WARMING_CALLS; call < CALLS; call++) {
    if (call == 0) warm = heap_bytes();
    int rows = 2 + rand_r(&seed) % 12, width = 2 + rand_r(&seed) % 60;
    if (!CHECK_OK(run_workload(program, rows, width, &err), err)) break;
  }
  if (prints) printf("%d calls: the heap went from %zu to %zu bytes\n", CALLS, warm, heap_bytes());
  CHECK_THAT(heap_bytes() <= warm + SLACK_BYTES, "%zu bytes became %zu", warm, heap_bytes());
  sf_program_destroy(program);
}

typedef enum { CHAIN, LAYERS, BRANCHES, VIEWS, OPERANDS, FAMILY_COUNT } family;
static const char *const family_names[] = {"chain", "layers", "branches", "views", "operands"};

static sf_value called(sf_graph *graph, sf_value x, int token, const sf_sym *strides) {
  sf_result_type type = {SF_FLOAT32, 2, sf_value_sizes(graph, x), strides};
  sf_value result;
  sf_call(graph, &(sf_call_spec){"f", token, 1, &x, .result_count = 1, .results = &type}, &result);
  return result;
}

/* Graphs that are deep without a break, deep with reductions and calls, wide, all views, and with
 * inputs, calls and symbols of their own at every step. */
static sf_graph *large_graph(family kind, int steps) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_sym one = sf_sym_int(env, 1), sizes[2] = {sf_sym_symbol(env, "m", 0, SF_NO_MAX, NULL),
                                               sf_sym_symbol(env, "n", 0, SF_NO_MAX, NULL)};
  sf_value input = sf_input(graph, "x", SF_FLOAT32, 2, sizes, NULL), x = input;
  for (int i = 0; i < steps; i++) {
    sf_value factor = sf_real(graph, SF_FLOAT32, 2 + i);
    if (kind == OPERANDS) factor = sf_input(graph, NULL, SF_FLOAT32, 2, sizes, NULL);
    sf_value y = sf_binary(graph, SF_OP_MUL, kind == BRANCHES ? input : x, factor);
    if (kind == OPERANDS) y = called(graph, y, i, NULL);
    if (kind == LAYERS) {
      sf_value top = sf_reduce(graph, SF_OP_MAXIMUM, y, 1, (int[]){1});
      y = sf_binary(graph, SF_OP_SUB, y, sf_reshape(graph, top, 2, (sf_sym[]){sizes[0], one}));
      if (i % 2) y = called(graph, y, i, (sf_sym[]){sizes[1], one});
    }
    if (kind == VIEWS) y = sf_reshape(graph, sf_permute(graph, y, (int[]){1, 0}), 2, sizes);
    x = sf_binary(graph, SF_OP_ADD, kind == VIEWS ? factor : x, y);
    if (kind == OPERANDS || (kind == BRANCHES && i % 8 == 0)) sf_output(graph, y, NULL);
  }
  sf_output(graph, x, NULL);
  sf_env_release(env);
  return graph;
}

typedef struct {
  double seconds, kept_bytes;
} cost;

static cost cost_of(family kind, int steps) {
  size_t before = heap_bytes();
  clock_t start = clock();
  sf_graph *graph = large_graph(kind, steps);
  sf_options options = sf_default_options((sf_device){SF_DEVICE_CPU, 0});
  sf_program *program = NULL;
  CHECK_OK(sf_compile(graph, &options, &program, &err), err);
  cost taken = {(double)(clock() - start) / CLOCKS_PER_SEC, (double)(heap_bytes() - before)};
  sf_program_destroy(program);
  sf_graph_destroy(graph);
  return taken;
}

/* In a new process, or a small graph would find the pages that a large one has left it. */
static cost cost_apart(family kind, int steps) {
  int ends[2], status = 1;
  cost taken = {0};
  if (!CHECK(!pipe(ends))) return taken;
  fflush(NULL);
  pid_t child = fork();
  if (!child) {
    taken = cost_of(kind, steps);
    _exit(write(ends[1], &taken, sizeof taken) != sizeof taken || check_status());
  }
  close(ends[1]);
  CHECK(read(ends[0], &taken, sizeof taken) == sizeof taken);
  CHECK(child > 0 && waitpid(child, &status, 0) == child && !status);
  close(ends[0]);
  return taken;
}

/* The sizes take turns, with as much work for each, so that a busy machine slows both alike. */
static void print_times(family kind, int steps) {
  enum { TURNS = 5 };
  double small = 0, large = 0;
  for (int turn = 0; turn < TURNS; turn++) {
    for (int i = 0; i < 10; i++) small += cost_apart(kind, steps).seconds / 10;
    large += cost_apart(kind, 10 * steps).seconds;
  }
  printf("%5.1f ms, then %4.1f times that\n", 1e3 * small / TURNS, large / small);
}

static void test_compile_cost(void) {
  enum { STEPS = 1000 };
  for (family kind = 0; kind < FAMILY_COUNT; kind++) {
    cost small = cost_apart(kind, STEPS), large = cost_apart(kind, 10 * STEPS);
    if (prints) {
      printf("%-8s %4.1f MB, then %4.1f times that; ", family_names[kind], small.kept_bytes / 1e6,
             large.kept_bytes / small.kept_bytes);
      print_times(kind, STEPS);
    }
    CHECK_THAT(large.kept_bytes <= 12 * small.kept_bytes, "%s: %g bytes became %g",
               family_names[kind], small.kept_bytes, large.kept_bytes);
  }
}

static void test_limits(void) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_value x = sf_input(graph, "x", SF_FLOAT32, 0, NULL, NULL);
  int outputs = 0, nodes = 1;
  while (sf_output(graph, x, NULL) >= 0) outputs++;
  CHECK(outputs == SF_MAX_OUTPUTS);
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_LIMIT, "limit of 65536 outputs");
  while ((x = sf_unary(graph, SF_OP_SIN, x)).id) nodes++;
  CHECK_THAT(nodes == SF_MAX_NODES, "%d nodes", nodes);
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_LIMIT, "limit of 4000000 nodes");
  sf_graph_destroy(graph);
  sf_env_release(env);
}

int main(int count, char **words) {
  (void)words;
  prints = count > 1;
  test_compile_cost();
  test_flat_memory();
  test_limits();
  return check_status();
}
