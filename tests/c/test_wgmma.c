/* Hopper's main loop: that it needs each of its waits, and how many variants it has. */
#include "check.h"
#include "codegen/tiles/text.h"
#include "embedded.h"
#include "runtime/tiles/wgmma.h"
#include "support/kernels.h"

enum { ROWS = 128 * 20, COLUMNS = 128, DEPTH = 384, BFLOAT16_ONE = 0x3f80 };

static sf_arena arena;
static sf_error err;
static _Alignas(16) uint16_t left[ROWS][DEPTH], right[COLUMNS][DEPTH], result[ROWS][COLUMNS];

/* It is slow for every other tile. */
static const char epilogue[] =
    "typedef struct { bf16 *result; } sf_finish_params;\n"
    "SF_INLINE void sf_finish_tile(sf_finish_params p, i64 number, i32 tile, i32 thread) {\n"
    "#ifdef SF_EMULATED\n  SF_EACH(number % 2 * 200) sf_gpu->yield();\n#endif\n"
    "  SF_EACH(128) p.result[(number * 128 + k) * 128 + thread] =\n"
    "      ((bf16 *)(SF_SHARED_MEMORY + tile))[k * 136 + thread];\n"
    "}\n";

/* The right operand picks every third element of a row of the left. */
static void fill_operands(void) {
  for (int column = 0; column < COLUMNS; column++) right[column][3 * column] = BFLOAT16_ONE;
  for (int row = 0; row < ROWS; row++)
    for (int k = 0; k < DEPTH; k++) left[row][k] = BFLOAT16_ONE + (row * 7 + k) % 1021;
}

static bool is_result_right(void) {
  for (int row = 0; row < ROWS; row++)
    for (int column = 0; column < COLUMNS; column++)
      if (result[row][column] != left[row][3 * column]) return false;
  return true;
}

/* `wait` is the start of the calls to drop from the loop's text, or NULL to keep them all. */
static const char *source_without(const sf_tiling *tiling, const char *wait) {
  sf_text text = {.arena = &arena};
  sf_text_add(&text, "%s%s%s", sf_embedded_memory_cuh, sf_embedded_hopper_cuh, epilogue);
  sf_add_main_loop(&text, tiling, (const char *const[]){"multiply", "add_splits"});
  const char *source = sf_text_string(&text);
  if (wait) CHECK_THAT(strstr(source, wait), "the text has no %s", wait);
  for (const char *call; wait && (call = strstr(source, wait));)
    source = sf_format(&arena, "%.*s(void)%s", (int)(call - source), source, strchr(call, '('));
  return source;
}

static bool runs_right(const sf_tile_problem *problem, const sf_tiling *tiling, const char *wait) {
  sf_function *kernel =
      find_kernel(build_module(problem->machine, 1, source_without(tiling, wait)), "multiply");
  sf_loop_call call = {0};
  CHECK_OK(sf_wgmma_loop.prepare(problem, tiling, NULL, &call, &err), err);
  struct {
    sf_wgmma_params loop;
    void *result;
  } params = {.result = memset(result, 0, sizeof result)};
  memcpy(&params.loop, call.params, sizeof params.loop);
  call.launches->params = &params;
  call.launches->params_bytes = sizeof params;
  return sf_launch_function(kernel, call.launches, &err) == SF_OK && is_result_right();
}

static void test_each_wait_is_needed(sf_tile_problem problem) {
  static const char *const waits[] = {"sf_mbarrier_wait(STAGE_EMPTY",
                                      "sf_mbarrier_wait(STAGE_FULL",
                                      "sf_mbarrier_wait(SLOT_EMPTY",
                                      "sf_mbarrier_wait(SLOT_FULL(consumer), tile",
                                      "sf_mbarrier_wait(TURN",
                                      "SF_WGMMA_WAIT(1)",
                                      "SF_WGMMA_WAIT(0)"};
  sf_tiling tiling;
  sf_choose_tiling(&problem, ~0U, &tiling);
  if (!CHECK(sf_main_loop_of(&tiling) == &sf_wgmma_loop && tiling.rows == 128)) return;
  CHECK(runs_right(&problem, &tiling, NULL));
  problem.machine = emulated_machine("");
  for (int i = 0; i < SF_COUNT(waits); i++)
    CHECK_THAT(!runs_right(&problem, &tiling, waits[i]), "the result is right without %s",
               waits[i]);
}

static void test_a_layer_has_few_variants(sf_tile_problem problem, int columns, int depth) {
  sf_machine machine = *problem.machine;
  machine.processors = 132;
  problem.machine = &machine;
  problem.shape.columns = columns;
  problem.shape.products[0].depth = depth;
  SF_LIST(sf_tiling) seen = {0};
  for (problem.shape.rows = 1; problem.shape.rows <= 20000; problem.shape.rows++) {
    sf_tiling tiling = {.result_dtype = SF_BFLOAT16};
    CHECK(sf_wgmma_loop.choose(&problem, &tiling) > 0);
    int known = 0;
    while (known < seen.count && memcmp(&seen.items[known], &tiling, sizeof tiling) != 0) known++;
    if (known == seen.count) SF_PUSH(&arena, seen, tiling);
  }
  CHECK_THAT(seen.count > 1 && seen.count <= 6, "%d x %d has %d variants", columns, depth,
             seen.count);
}

int main(void) {
  fill_operands();
  sf_tile_product product = {.left = {(const char *)left, DEPTH, 1, 0},
                             .right = {(const char *)right, DEPTH, 1, 0},
                             .depth = DEPTH};
  sf_tile_problem problem = {
      .machine = emulated_machine("90"),
      .shape = {.batch = 1, .rows = ROWS, .columns = COLUMNS, .products = {product}},
      .operand_dtype = SF_BFLOAT16,
      .result_dtype = SF_BFLOAT16,
      .column_group = 1,
      .finish_cost = 20};
  test_each_wait_is_needed(problem);
  test_a_layer_has_few_variants(problem, 4096, 4096);
  test_a_layer_has_few_variants(problem, 2048, 8192);
  sf_arena_free(&arena);
  return check_status();
}
