/* The main loop that takes every problem, with ordinary arithmetic. Its tiling turns on no size. */
#include "runtime/tiles/tiles.h"

enum { SIDE = 64, CPU_ROWS = 16, THREADS = 256, DEPTH_STEP = 16 };

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  enum { TIMES_SLOWER = 20 };
  bool is_cuda = problem->machine->is_cuda;
  tiling->rows = is_cuda ? SIDE : CPU_ROWS;
  tiling->columns = tiling->pitch = SIDE;
  tiling->finishers = is_cuda ? THREADS : 1;
  tiling->knobs[0] = DEPTH_STEP;
  int64_t bytes = (int64_t)sf_planes_of(problem->combination) * SIDE * SIDE *
                  sf_dtype_bytes(problem->result_dtype);
  return is_cuda && bytes > problem->machine->shared_per_block / 2 ? 0 : TIMES_SLOWER;
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  (void)scratch, (void)err;
  size_t tile = (size_t)sf_planes_of(problem->combination) * tiling->rows * tiling->pitch *
                (size_t)sf_dtype_bytes(problem->result_dtype);
  size_t panels = sizeof(double) * DEPTH_STEP * 2 * (SIDE + 1);
  out_call->launches[0] =
      (sf_launch){.blocks = sf_tile_count(&problem->shape, tiling),
                  .threads = {problem->machine->is_cuda ? THREADS : problem->workers, 1, 1},
                  .shared_bytes = tile + panels};
  out_call->params_bytes = sizeof problem->shape;
  memcpy(out_call->params, &problem->shape, sizeof problem->shape);
  return SF_OK;
}

const sf_main_loop sf_general_loop = {.name = "general",
                                      .entry_count = 1,
                                      .takes_bytes = true,
                                      .takes_groups = true,
                                      .knobs = {"DEPTH_STEP"},
                                      .choose = choose,
                                      .prepare = prepare};
