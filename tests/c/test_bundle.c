/* Exporting a program, and running it where there is no compiler. */
#include "bundle/model.h"
#include "support/kernels.h"
#include "support/programs.h"
#include "support/sandbox.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const sf_device cpu = {SF_DEVICE_CPU, 0};
static const char *const names[] = {"query", "key", "value", "up", "down", "bias"};
static const int64_t shapes[][2] = {{WIDTH, WIDTH},  {WIDTH, WIDTH},  {WIDTH, WIDTH},
                                    {WIDTH, HIDDEN}, {HIDDEN, WIDTH}, {1, HIDDEN}};
static sf_error err;
static const char *bundle, *device_name;

static sf_value matrix(sf_graph *graph, const char *name, sf_sym rows, int64_t columns) {
  sf_env *env = sf_graph_env(graph);
  sf_sym sizes[] = {rows, sf_sym_int(env, columns)}, strides[] = {sizes[1], sf_sym_int(env, 1)};
  return sf_input(graph, name, SF_FLOAT32, 2, sizes, strides);
}

static sf_graph *model(void) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_sym tokens = sf_sym_symbol(env, "tokens", 0, MOST_TOKENS, NULL);
  sf_value w[WEIGHT_COUNT], x = {0}, heads[3];
  for (int i = 0; i < WEIGHT_COUNT; i++) {
    if (i == UP) x = matrix(graph, "x", tokens, WIDTH);
    w[i] = matrix(graph, names[i], sf_sym_int(env, shapes[i][0]), shapes[i][1]);
  }
  sf_sym one_head[] = {sf_sym_int(env, 1), tokens, sf_sym_int(env, WIDTH)};
  for (int i = QUERY; i <= VALUE; i++)
    heads[i] = sf_reshape(graph, sf_matmul(graph, x, w[i]), 3, one_head);
  sf_attention_attributes causal = {.size = sizeof causal, .is_causal = true};
  sf_value mixed =
      sf_attention(graph, heads[QUERY], heads[KEY], heads[VALUE], (sf_value){0}, &causal, NULL);
  x = sf_binary(graph, SF_OP_ADD, x, sf_reshape(graph, mixed, 2, one_head + 1));
  sf_value hidden = sf_binary(graph, SF_OP_MAXIMUM, sf_matmul_add(graph, x, w[UP], w[BIAS]),
                              sf_real(graph, SF_FLOAT32, 0));
  sf_output(graph, sf_binary(graph, SF_OP_ADD, x, sf_matmul(graph, hidden, w[DOWN])), NULL);
  sf_env_release(env);
  return graph;
}

static void run_with_nothing(void) {
  setenv("PATH", "", 1);
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path("no cache"), 1);
  execl(RUN_BUNDLE, RUN_BUNDLE, bundle, device_name, NULL);
  exit(1);
}

static void test_a_model_runs_in_a_second_program(sf_device device) {
  static float values[WEIGHT_COUNT][WIDTH * HIDDEN];
  sf_weight weights[WEIGHT_COUNT];
  for (int i = 0; i < WEIGHT_COUNT; i++) {
    for (int k = 0; k < WIDTH * HIDDEN; k++) values[i][k] = element(i, k);
    weights[WEIGHT_COUNT - 1 - i] =
        (sf_weight){names[i], tensor_of(values[i], SF_FLOAT32, 2, shapes[i]).tensor};
  }
  sf_graph *graph = model();
  sf_case whole = {graph, WEIGHT_COUNT, weights};
  sf_export_options options = {.device = device};
  bundle = temporary_path("model");
  device_name = device.kind == SF_DEVICE_CUDA ? "cuda" : "cpu";
  CHECK_OK(sf_export(1, &whole, &options, bundle, &err), err);
  weights[0].name = "missing";
  CHECK_FAILS(sf_export(1, &whole, &options, bundle, &err), err, SF_ERR_INVALID,
              "'missing' is no tensor input");
  CHECK(count_files(temporary_path("")) == 1);
  sf_graph_destroy(graph);
  CHECK_CHILD(run_with_nothing);
}

static void test_damaged_files_are_refused(void) {
  struct stat about;
  sf_program *program = NULL;
  CHECK_FAILS(sf_load(bundle, &(sf_device){SF_DEVICE_CUDA, 0}, &program, &err), err, SF_ERR_DEVICE,
              "none is a GPU");
  int file = open(bundle, O_WRONLY);
  CHECK(!fstat(file, &about) && pwrite(file, "damage", 6, about.st_size / 2) == 6);
  CHECK_FAILS(sf_load(bundle, NULL, &program, &err), err, SF_ERR_INVALID, "damaged");
  CHECK(!ftruncate(file, about.st_size - 1) && !close(file));
  CHECK_FAILS(sf_load(bundle, NULL, &program, &err), err, SF_ERR_INVALID, "truncated");
  CHECK_FAILS(sf_load(temporary_path("absent"), NULL, &program, &err), err, SF_ERR_IO, "absent");
}

/* Sizes from data, checks, an update in place and its careful twin all travel in the image. */
static void test_a_loaded_program_equals_its_source(void) {
  sf_graph *graph = graph_of("symbol n max=4; input x: f32[n]; input y: f32[n]; input k: f32;"
                             "output at = nonzero(checked(y, y < 9, \"too high\") > k);"
                             "update x = x + y");
  sf_program *loaded = NULL;
  CHECK_OK(sf_export(1, &(sf_case){.graph = graph}, NULL, bundle, &err), err);
  sf_graph_destroy(graph);
  if (!CHECK_OK(sf_load(bundle, &cpu, &loaded, &err), err)) return;
  float values[] = {1, 2, 3, 4};
  sf_datum arguments[] = {TENSOR(values + 1, SF_FLOAT32, 3), TENSOR(values, SF_FLOAT32, 3),
                          REAL(1.5)},
           at;
  if (CHECK_OK(sf_run(loaded, NULL, 3, arguments, &at, &err), err)) {
    CHECK(element_count(&at.tensor) == 2 && element_value(&at.tensor, 1) == 2);
    CHECK(values[1] == 3 && values[2] == 5 && values[3] == 7);
    sf_release(&at.tensor);
  }
  values[0] = 9;
  CHECK_FAILS(sf_run(loaded, NULL, 3, arguments, &at, &err), err, SF_ERR_DOMAIN, "too high");
  sf_report *report = NULL;
  CHECK_FAILS(sf_explain(loaded, 3, arguments, &report, &err), err, SF_ERR_INVALID, "sf_load");
  sf_program_destroy(loaded);
}

int main(void) {
  test_a_model_runs_in_a_second_program(cpu);
  test_damaged_files_are_refused();
  test_a_loaded_program_equals_its_source();
  const sf_machine *gpu = gpu_machine();
  if (gpu) test_a_model_runs_in_a_second_program(gpu->device);
  return check_status();
}
