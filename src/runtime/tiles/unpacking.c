/* The host's half of Hopper's loop for weights in few bits.
 * codegen/tiles/prelude/unpacking_loop.cuh is the other. */
#include "runtime/tiles/wgmma.h"

#include "runtime/tiles/prelude/unpacking_params.h"

enum { HEIGHT, LEFT_STAGES, RIGHT_STAGES, IS_RAGGED }; /* knobs */
enum { TILE_ROWS = 8, LOWEST = 32, TALLEST = 128, STAGE_RUNS = 2 * SF_CHUNK_RUNS };
enum { SHORT_RUN = 16, LONG_RUN = 32, MOST_PARTS = 8, MOST_SPLITS = 8, ALIGNMENT = 16 };

static int run_of(const sf_tile_problem *problem) {
  return problem->prologue_parts * problem->prologue_lanes;
}

static int64_t runs_of(const sf_tile_problem *problem) {
  return problem->shape.products[0].depth / run_of(problem);
}

static bool is_ragged(const sf_tile_problem *problem) { return runs_of(problem) % STAGE_RUNS; }

static int block_columns(const sf_tile_problem *problem) {
  return SF_BLOCK_COLUMNS / sf_planes_of(problem->combination);
}

static bool is_copyable(const char *data, int64_t pitch) {
  return (uintptr_t)data % ALIGNMENT == 0 && pitch > 0 && pitch % ALIGNMENT == 0 && !(pitch >> 40);
}

static bool can_take(const sf_tile_problem *problem) {
  const sf_tile_shape *shape = &problem->shape;
  const sf_tile_product *product = shape->products;
  if (!sf_wgmma_runs_on(problem->machine) || !sf_is_half(problem->operand_dtype) ||
      problem->combination == SF_SUMMED || shape->batch > 1 ||
      (double)shape->rows * (double)shape->columns > INT32_MAX ||
      (run_of(problem) != SHORT_RUN && run_of(problem) != LONG_RUN) ||
      problem->prologue_parts > MOST_PARTS ||
      problem->staged_lane_bytes * problem->prologue_lanes != SF_RUN_BYTES || !product->depth ||
      product->depth % run_of(problem) || product->depth > INT32_MAX / 4 ||
      product->left.depth_stride != 1 ||
      !is_copyable(product->left.data, 2 * product->left.line_stride))
    return false;
  /* The zeros that the copy engine makes up beyond an edge might fail a check. */
  if (problem->may_fault && (is_ragged(problem) || shape->columns % block_columns(problem)))
    return false;
  for (int i = 0; i < sf_planes_of(problem->combination); i++)
    if (!is_copyable(product[i].right.data, product[i].right.line_stride)) return false;
  return true;
}

/* The skinny loop starts and ends sooner. With more rows, it is quicker to unpack only once. */
static bool is_quickest(const sf_tile_problem *problem) {
  enum { FEWEST_WEIGHTS = 180000 }; /* for each multiprocessor, counted once for each 32 rows */
  const sf_tile_shape *shape = &problem->shape;
  int64_t weights = sf_planes_of(problem->combination) * shape->columns * shape->products[0].depth;
  if (shape->rows > 2 * LOWEST)
    return shape->rows <= (run_of(problem) == LONG_RUN ? 4 : 3) * TALLEST;
  return shape->rows > LOWEST / 2 &&
         weights / problem->machine->processors >= FEWEST_WEIGHTS / sf_ceildiv(shape->rows, LOWEST);
}

static int64_t cluster_count(const sf_tile_shape *shape, const sf_tiling *tiling) {
  return sf_ceildiv(shape->rows, tiling->knobs[HEIGHT]) *
         sf_ceildiv(shape->columns, tiling->columns);
}

/* A cluster lies within one group of multiprocessors, so those of over 2 blocks leave some out. */
static int splits_of(const sf_tile_problem *problem, const sf_tiling *tiling) {
  int64_t clusters = cluster_count(&problem->shape, tiling), places = problem->machine->processors;
  int64_t splits = sf_min(sf_min(problem->machine->max_cluster, MOST_SPLITS),
                          sf_min(sf_ceildiv(runs_of(problem), STAGE_RUNS), places / clusters));
  while (splits > 2 && splits * (clusters + 4) > places) splits--;
  return (int)sf_max(splits, 1);
}

static int64_t shared_bytes(const sf_tile_problem *problem, const sf_tiling *tiling) {
  const uint8_t *knobs = tiling->knobs;
  int splits = splits_of(problem, tiling);
  int stages = knobs[LEFT_STAGES] * knobs[HEIGHT] * SF_CHUNK_RUNS * run_of(problem) * 2 +
               knobs[RIGHT_STAGES] * SF_RIGHT_STAGE_BYTES;
  int tiles = knobs[HEIGHT] * sf_planes_of(tiling->combination) * tiling->pitch *
              sf_dtype_bytes(tiling->result_dtype);
  int64_t sums = sf_ceildiv(knobs[HEIGHT] / TILE_ROWS, splits) * splits * TILE_ROWS *
                 SF_BLOCK_COLUMNS * (int64_t)sizeof(float);
  return SF_HEAD_BYTES + sf_max(stages, tiles + sums);
}

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  if (!can_take(problem) || !is_quickest(problem)) return 0;
  uint8_t *knobs = tiling->knobs;
  int height = LOWEST;
  while (height < TALLEST && height < problem->shape.rows) height *= 2;
  tiling->rows = TILE_ROWS;
  tiling->columns = (uint16_t)block_columns(problem);
  tiling->pitch = tiling->columns + ALIGNMENT / 2;
  tiling->finishers = SF_WARPGROUP;
  knobs[HEIGHT] = (uint8_t)height;
  knobs[LEFT_STAGES] = height == TALLEST ? 5 : 8;
  knobs[RIGHT_STAGES] = height == TALLEST ? 3 : 4;
  knobs[IS_RAGGED] = is_ragged(problem);
  return tiling->columns % problem->column_group ? 0 : 0.75;
}

static sf_status encode_maps(const sf_tile_problem *problem, const sf_tiling *tiling,
                             sf_unpacking_params *p, sf_error *err) {
  const sf_tile_product *product = problem->shape.products;
  int height = tiling->knobs[HEIGHT];
  for (int is_edge = 0; is_edge < 2; is_edge++) {
    sf_boxed_array left = {.data = product->left.data,
                           .sizes = {product->depth, p->rows, 1},
                           .stride_bytes = {2 * product->left.line_stride, ALIGNMENT},
                           .element_bytes = 2,
                           .box_rows = is_edge ? p->rows % height : height};
    if (left.box_rows && left.box_rows <= p->rows)
      SF_TRY(sf_encode_tensor_map(problem->machine, &left, &p->lefts[is_edge], err));
  }
  for (int i = 0; i < sf_planes_of(problem->combination); i++) {
    sf_boxed_array right = {.data = product[i].right.data,
                            .sizes = {(int64_t)p->runs * SF_RUN_BYTES, p->columns, 1},
                            .stride_bytes = {product[i].right.line_stride, ALIGNMENT},
                            .element_bytes = 1,
                            .box_rows = tiling->columns,
                            .is_streamed = true};
    SF_TRY(sf_encode_tensor_map(problem->machine, &right, &p->rights[i], err));
  }
  return SF_OK;
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  (void)scratch;
  const sf_tile_shape *shape = &problem->shape;
  const sf_tile_product *both = shape->products;
  int splits = splits_of(problem, tiling);
  bool fetches_early = !problem->is_first && !problem->changing_rights;
  out_call->params_bytes = sizeof(sf_unpacking_params);
  out_call->alignment = _Alignof(sf_unpacking_params);
  out_call->launches[0] = (sf_launch){.blocks = cluster_count(shape, tiling) * splits,
                                      .cluster = splits,
                                      .fetches_early = fetches_early,
                                      .threads = {SF_UNPACKING_THREADS},
                                      .shared_bytes = (size_t)shared_bytes(problem, tiling)};
  if (out_call->is_dry) return SF_OK;

  sf_unpacking_params *p = (sf_unpacking_params *)out_call->params;
  *p =
      (sf_unpacking_params){.biases = {both[0].bias, both[1].bias},
                            .first_columns = {(int)both[0].first_column, (int)both[1].first_column},
                            .rows = (int)shape->rows,
                            .columns = (int)shape->columns,
                            .runs = (int)runs_of(problem),
                            .down = sf_divisor_of(sf_ceildiv(shape->rows, tiling->knobs[HEIGHT])),
                            .across = (int)sf_ceildiv(shape->columns, tiling->columns),
                            .splits = sf_divisor_of(splits),
                            .fetches_early = fetches_early};
  return encode_maps(problem, tiling, p, err);
}

const sf_main_loop sf_unpacking_loop = {
    .name = "unpacking",
    .entry_count = 1,
    .follows = true,
    .takes_prologues = true,
    .knobs = {"HEIGHT", "LEFT_STAGES", "RIGHT_STAGES", "IS_RAGGED"},
    .choose = choose,
    .prepare = prepare};
