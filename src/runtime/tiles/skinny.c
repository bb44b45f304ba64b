/* The main loop for a few rows, which is bound by reading the right operand. */
#include "runtime/tiles/tiles.h"

enum { WARPS, CHUNKS }; /* knobs */
enum {
  OLDEST_ARCH = 80,
  MOST_PLAIN_ROWS = 16,
  MOST_UNPACKED_ROWS = 256,
  TALLEST_TILE = 32,
  NARROWEST_TILE = 16,
  WIDEST_TILE = 128, /* with both planes */
  USUAL_TILE = 64,
  WARPS_PER_PROCESSOR = 16,
  FINISHERS = 128,
  PLAIN_RUN = 8
};

static bool is_streamable(const sf_tile_operand *x, int64_t lines) {
  return x->depth_stride == 1 && (uintptr_t)x->data % 16 == 0 && x->batch_stride % PLAIN_RUN == 0 &&
         (lines == 1 || (x->line_stride % PLAIN_RUN == 0 && x->line_stride >= 0 &&
                         x->line_stride < INT32_MAX / 4 / WIDEST_TILE));
}

static int run_of(const sf_tile_problem *problem) {
  return problem->prologue_parts ? problem->prologue_parts * problem->prologue_lanes : PLAIN_RUN;
}

static bool can_take(const sf_tile_problem *problem) {
  const sf_tile_shape *shape = &problem->shape;
  if (!problem->machine->is_cuda || problem->machine->arch < OLDEST_ARCH ||
      !sf_is_half(problem->operand_dtype) || run_of(problem) % PLAIN_RUN ||
      shape->rows > (problem->prologue_parts ? MOST_UNPACKED_ROWS : MOST_PLAIN_ROWS) ||
      (double)shape->batch * (double)shape->rows * (double)shape->columns > INT32_MAX)
    return false;
  for (int i = 0; i < (problem->combination == SF_SINGLE ? 1 : 2); i++) {
    const sf_tile_product *product = &shape->products[i];
    if (product->depth % run_of(problem) || product->depth > INT32_MAX / 4 ||
        !is_streamable(&product->left, shape->rows) ||
        !(problem->prologue_parts || is_streamable(&product->right, shape->columns)))
      return false;
  }
  return true;
}

static size_t shared_bytes(const sf_tiling *tiling) {
  size_t planes = (size_t)sf_planes_of(tiling->combination);
  return tiling->rows * (planes * tiling->pitch * (size_t)sf_dtype_bytes(tiling->result_dtype) +
                         tiling->knobs[WARPS] * (planes * tiling->columns + 4) * sizeof(float));
}

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  if (!can_take(problem)) return 0;
  const sf_tile_shape *shape = &problem->shape;
  int planes = sf_planes_of(problem->combination), processors = problem->machine->processors;
  int rows = shape->rows <= 8 ? 8 : shape->rows <= 16 ? 16 : TALLEST_TILE;
  /* Narrow tiles spread the weights evenly, and wide ones read the left operand less often. */
  int64_t lines = shape->batch * shape->columns * planes;
  int width = lines >= (int64_t)USUAL_TILE * processors           ? USUAL_TILE
              : rows > 8 || planes > 1 || problem->prologue_parts ? 2 * NARROWEST_TILE
                                                                  : NARROWEST_TILE;
  while (width / planes % problem->column_group && width < WIDEST_TILE) width *= 2;
  int warps = lines / width > processors || rows == TALLEST_TILE ? WARPS_PER_PROCESSOR / 2
                                                                 : WARPS_PER_PROCESSOR;
  int chunks = width >= USUAL_TILE || rows == TALLEST_TILE ? 1
               : rows > 8 || problem->prologue_parts       ? 2
                                                           : 4;
  int64_t depth_chunks = shape->products[0].depth / (4 * run_of(problem));
  while (chunks > 1 && depth_chunks < chunks * warps) chunks--;
  while (warps > FINISHERS / 32 && depth_chunks < warps) warps /= 2;
  tiling->rows = (uint16_t)rows;
  tiling->columns = (uint16_t)(width / planes);
  tiling->pitch = tiling->columns + PLAIN_RUN;
  tiling->finishers = FINISHERS;
  tiling->knobs[WARPS] = (uint8_t)warps;
  tiling->knobs[CHUNKS] = (uint8_t)chunks;
  while (shared_bytes(tiling) > (size_t)problem->machine->shared_per_block)
    tiling->knobs[WARPS] /= 2;
  if (tiling->columns % problem->column_group || tiling->knobs[WARPS] < FINISHERS / 32) return 0;
  if (problem->prologue_parts) return 0.75 * (double)sf_ceildiv(shape->rows, TALLEST_TILE);
  return rows == 8 ? 0.95 : 1.03;
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  (void)scratch, (void)err;
  out_call->launches[0] = (sf_launch){.blocks = sf_tile_count(&problem->shape, tiling),
                                      .threads = {32 * tiling->knobs[WARPS], 1, 1},
                                      .shared_bytes = shared_bytes(tiling)};
  out_call->params_bytes = sizeof problem->shape;
  memcpy(out_call->params, &problem->shape, sizeof problem->shape);
  return SF_OK;
}

const sf_main_loop sf_skinny_loop = {.name = "skinny",
                                     .entry_count = 1,
                                     .follows = true,
                                     .takes_prologues = true,
                                     .knobs = {"WARPS", "CHUNKS"},
                                     .choose = choose,
                                     .prepare = prepare};
