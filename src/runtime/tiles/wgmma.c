/* The host's half of Hopper's main loop. codegen/tiles/prelude/wgmma_loop.cuh is the other. */
#include "runtime/tiles/wgmma.h"

enum { MOST_STAGES = 8, FEWEST_STAGES = 3, WIDEST_STRIP = 128, ALIGNMENT = 16 };
enum { THIN_COLUMNS = 8, BOXES_IN_TURN = 2, WARP = 32 };

static sf_boxed_array boxed(const sf_tile_problem *problem, int number, bool is_transposed) {
  const sf_tile_shape *shape = &problem->shape;
  const sf_tile_operand *operand = sf_tile_operand_of(shape, number);
  int bytes = sf_dtype_bytes(problem->operand_dtype);
  int64_t lines = sf_lines_of(shape, number);
  int64_t depth = shape->products[number / 2].depth;
  int64_t matrices = problem->grouping ? shape->groups.count : shape->batch;
  sf_boxed_array array = {
      .data = operand->data,
      .sizes = {is_transposed ? lines : depth, is_transposed ? depth : lines,
                operand->batch_stride ? matrices : 1},
      .stride_bytes = {bytes * (is_transposed ? operand->depth_stride : operand->line_stride),
                       bytes * operand->batch_stride},
      .is_streamed = number % 2 && shape->rows <= SF_BOX_LINES,
      .element_bytes = bytes,
      .box_rows = SF_BOX_DEPTH_BYTES / bytes};
  for (int axis = 1; axis < 3; axis++)
    if (array.sizes[axis] == 1) array.stride_bytes[axis - 1] = ALIGNMENT;
  return array;
}

static bool can_copy(const sf_tile_problem *problem, int number, bool is_transposed) {
  const sf_tile_operand *operand = sf_tile_operand_of(&problem->shape, number);
  sf_boxed_array array = boxed(problem, number, is_transposed);
  if (is_transposed && array.element_bytes != 2) return false;
  /* A box must start at a whole vector, and a group may start anywhere. */
  if (problem->grouping == (is_transposed ? SF_GROUPED_ROWS : SF_GROUPED_DEPTH) &&
      (number == 0 || !is_transposed))
    return false;
  if (array.sizes[0] > 1 && (is_transposed ? operand->line_stride : operand->depth_stride) != 1)
    return false;
  for (int axis = 0; axis < 3; axis++) {
    int64_t stride = axis ? array.stride_bytes[axis - 1] : ALIGNMENT;
    if (array.sizes[axis] < 1 || array.sizes[axis] > 1 << 30) return false;
    if (stride <= 0 || stride % ALIGNMENT || stride >> 40) return false;
  }
  return (uintptr_t)array.data % ALIGNMENT == 0;
}

/* A bit for each operand that must be read along its lines, or -1 if one cannot be read at all. */
static int transposed_maps(const sf_tile_problem *problem) {
  int maps = 0;
  for (int number = 0; number < SF_TILE_OPERANDS; number++) {
    if (!sf_has_tile_operand(problem, number) || can_copy(problem, number, false)) continue;
    if (!can_copy(problem, number, true)) return -1;
    maps |= 1 << number;
  }
  /* Two planes are one operand of the instruction. */
  return problem->combination == SF_PAIRED && (maps >> 1 ^ maps >> 3) & 1 ? -1 : maps;
}

static int64_t stage_bytes(const sf_wgmma_layout *layout) {
  return (int64_t)(sf_wgmma_height(layout) + layout->right_boxes * SF_BOX_LINES) *
         SF_BOX_DEPTH_BYTES;
}

static int64_t slot_bytes(const sf_tiling *tiling) {
  return (int64_t)sf_planes_of(tiling->combination) * tiling->rows * tiling->pitch *
         sf_dtype_bytes(tiling->result_dtype);
}

static int64_t bytes_after_stages(const sf_wgmma_layout *layout, const sf_tiling *tiling) {
  int rows_beside = sf_is_float8(tiling->operand_dtype) ? 2 : tiling->has_bias != 0;
  int64_t bias_bytes = (int64_t)rows_beside * layout->right_boxes * SF_BOX_LINES * 4;
  return SF_BARRIER_BYTES + (tiling->grouping ? (int64_t)sizeof(sf_group_table) : 0) +
         (layout->splits_depth ? 0 : SF_CONSUMERS * (slot_bytes(tiling) + bias_bytes));
}

/* The knobs, in the order of their names below. */
typedef struct {
  sf_wgmma_layout layout;
  uint8_t stages;
  uint8_t transposed_maps;
  uint8_t second_steps; /* the quarters of a box's depth that a sum's second product can fill */
  uint8_t promotes, extreme;
  uint8_t boxes_in_turn; /* the last of a job, which stacked consumers take one after the other */
} knobs;

static knobs knobs_of(const sf_tiling *tiling) {
  knobs own;
  memcpy(&own, tiling->knobs, sizeof own);
  return own;
}

/* False if the layout does not suit the epilogue, or shared memory is too small for it. */
static bool lay_out(const sf_tile_problem *problem, knobs own, sf_tiling *tiling) {
  int width = sf_wgmma_width(problem, &own.layout);
  bool is_split = own.layout.splits_depth;
  tiling->rows = (uint16_t)(is_split ? SF_STRIP_ROWS : own.layout.left_boxes * SF_BOX_LINES);
  tiling->columns =
      (uint16_t)(is_split && problem->column_group <= WIDEST_STRIP ? sf_min(width, WIDEST_STRIP)
                                                                   : width);
  tiling->finishers = SF_WARPGROUP;
  if (sf_wgmma_thins(problem) && !is_split) {
    own.extreme = (uint8_t)problem->extreme;
    own.layout.helpers = SF_CONSUMERS;
    /* So one multiplies while the other compares. Beside whole slots, the ring is too short. */
    int64_t bytes = problem->shape.products[0].depth * sf_dtype_bytes(problem->operand_dtype);
    if (!own.layout.takes_turns && !own.promotes && bytes > BOXES_IN_TURN * SF_BOX_DEPTH_BYTES)
      own.boxes_in_turn = BOXES_IN_TURN;
    tiling->finishers = WARP;
    tiling->columns = THIN_COLUMNS;
    tiling->thinning = (uint8_t)(width / THIN_COLUMNS);
  }
  tiling->pitch = (uint16_t)(tiling->columns + ALIGNMENT / sf_dtype_bytes(problem->result_dtype));
  tiling->has_row_window = problem->grouping == SF_GROUPED_ROWS;
  int64_t room = problem->machine->shared_per_block - bytes_after_stages(&own.layout, tiling);
  own.stages = (uint8_t)sf_min(sf_max(room, 0) / stage_bytes(&own.layout), MOST_STAGES);
  memcpy(tiling->knobs, &own, sizeof own);
  if (is_split && problem->grouping) return false;
  return width >= SF_BOX_LINES && tiling->columns % problem->column_group == 0 &&
         own.stages >= FEWEST_STAGES;
}

static bool has_instruction(const sf_tile_problem *problem) {
  sf_dtype operand = problem->operand_dtype, result = problem->result_dtype;
  if (!sf_wgmma_runs_on(problem->machine) || problem->grouping == SF_GROUPED_COLUMNS ||
      problem->shape.groups.count > SF_MOST_GROUPS)
    return false;
  if (sf_dtype_bytes(operand) == 1) return true;
  return (result == operand || result == SF_FLOAT32) &&
         (sf_is_half(operand) || (operand == SF_FLOAT32 && problem->allows_tf32));
}

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  const sf_tile_shape *shape = &problem->shape;
  int transposed = has_instruction(problem) ? transposed_maps(problem) : -1;
  double most_tiles = (double)shape->batch *
                      (double)(sf_ceildiv(shape->rows, SF_STRIP_ROWS) + shape->groups.count) *
                      (double)sf_ceildiv(shape->columns, SF_BOX_LINES);
  if (transposed < 0 || most_tiles > 1 << 30) return 0;
  int64_t second_bytes = shape->products[1].depth * sf_dtype_bytes(problem->operand_dtype);
  bool is_shallow = problem->combination == SF_SUMMED && second_bytes <= SF_BOX_DEPTH_BYTES / 4;
  sf_wgmma_layout layouts[SF_WGMMA_LAYOUTS];
  sf_wgmma_layouts(problem, layouts);
  sf_wgmma_time best = {0};
  for (int i = 0; i < SF_WGMMA_LAYOUTS; i++) {
    sf_tiling tried = *tiling;
    knobs own = {
        layouts[i],   0, (uint8_t)transposed, is_shallow ? 1 : 4, sf_wgmma_promotes(problem),
        SF_KEEPS_ALL, 0};
    if (!lay_out(problem, own, &tried)) continue;
    sf_wgmma_time time = sf_time_wgmma(problem, &layouts[i]);
    if (!best.bare || time.with_epilogue < best.with_epilogue) best = time, *tiling = tried;
  }
  return best.bare ? sf_beside_library(problem, best.bare) : 0;
}

static int64_t scratch_bytes(const sf_tile_problem *problem, const sf_tiling *tiling) {
  sf_wgmma_layout layout = knobs_of(tiling).layout;
  return sf_partial_sum_bytes(problem, &layout);
}

/* Where the ring holds whole jobs, and each block can stay in one column of jobs, it fetches the
 * right operand only once. */
static bool keeps_right(const sf_tile_problem *problem, const knobs *own,
                        const sf_wgmma_jobs *jobs) {
  int64_t depth_bytes = problem->shape.products[0].depth * sf_dtype_bytes(problem->operand_dtype);
  return problem->combination != SF_SUMMED && !problem->grouping && problem->shape.batch == 1 &&
         jobs->splits == 1 && jobs->blocks % jobs->across == 0 &&
         own->stages % sf_ceildiv(depth_bytes, SF_BOX_DEPTH_BYTES) == 0;
}

/* The jobs that run together are near a square, so that they share their operands in the cache. */
static void order_jobs(const sf_wgmma_jobs *jobs, int64_t batch, sf_wgmma_params *p) {
  enum { BAND_HEIGHT = 16 };
  bool is_narrow = jobs->across * BAND_HEIGHT <= jobs->blocks;
  int64_t height = p->keeps_right || is_narrow ? 1 : sf_min(jobs->down, BAND_HEIGHT);
  /* Groups differ in depth, and only the plain order gives each block an equal share of each. */
  p->odd_waves_turn = !p->keeps_right && !p->groups.count;
  p->jobs = (int)jobs->count;
  p->blocks = sf_divisor_of(jobs->blocks);
  p->splits = sf_divisor_of(jobs->splits);
  p->jobs_per_split = sf_divisor_of(batch * jobs->down * jobs->across);
  p->jobs_per_batch = sf_divisor_of(jobs->down * jobs->across);
  p->jobs_per_band = sf_divisor_of(height * jobs->across);
  p->band_height = sf_divisor_of(height);
  p->last_band = (int)((jobs->down - 1) / height);
  p->last_band_height = sf_divisor_of(jobs->down - p->last_band * height);
}

/* For groups along the depth: matrix z is the box that ends at depth z. So a copy that starts
 * within that box brings the end of a group, and then zeros. */
static sf_boxed_array as_sliding_window(sf_boxed_array array) {
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): nothing before the operand is read */
  array.data = (const char *)((uintptr_t)array.data - array.box_rows * array.stride_bytes[0]);
  array.sizes[2] = array.sizes[1] + 1;
  array.sizes[1] = array.box_rows;
  array.stride_bytes[1] = array.stride_bytes[0];
  return array;
}

static sf_status encode_maps(const sf_tile_problem *problem, const knobs *own, int number,
                             sf_wgmma_params *p, sf_error *err) {
  bool is_transposed = own->transposed_maps >> number & 1;
  sf_boxed_array array = boxed(problem, number, is_transposed);
  if (problem->grouping == SF_GROUPED_DEPTH) array = as_sliding_window(array);
  p->batched_maps |= (array.sizes[2] > 1) << number;
  if (!is_transposed)
    array.box_rows =
        number % 2 ? sf_wgmma_width(problem, &own->layout) : sf_wgmma_height(&own->layout);
  SF_TRY(sf_encode_tensor_map(problem->machine, &array, &p->maps[number][0], err));
  array.box_rows = (int)(array.sizes[1] % array.box_rows);
  if (is_transposed || !array.box_rows) return SF_OK;
  return sf_encode_tensor_map(problem->machine, &array, &p->maps[number][1], err);
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  _Static_assert(sizeof(sf_wgmma_params) <= SF_MAX_LOOP_PARAMS, "the parameters must fit");
  const sf_tile_shape *shape = &problem->shape;
  const knobs own = knobs_of(tiling);
  const sf_wgmma_jobs jobs = sf_count_jobs(problem, &own.layout);
  out_call->params_bytes = sizeof(sf_wgmma_params);
  out_call->alignment = _Alignof(sf_wgmma_params);
  out_call->launches[0] =
      (sf_launch){.blocks = jobs.blocks,
                  .threads = {SF_WARPGROUP * (own.layout.helpers / 4 + 1 + SF_CONSUMERS)},
                  .shared_bytes = (size_t)(own.stages * stage_bytes(&own.layout) +
                                           bytes_after_stages(&own.layout, tiling))};
  if (own.layout.splits_depth)
    out_call->launches[1] = (sf_launch){.blocks = sf_tile_count(shape, tiling),
                                        .threads = {tiling->finishers},
                                        .may_start_early = true,
                                        .shared_bytes = (size_t)slot_bytes(tiling)};
  if (out_call->is_dry) return SF_OK;

  sf_wgmma_params *p = (sf_wgmma_params *)out_call->params;
  *p = (sf_wgmma_params){
      .biases = {shape->products[0].bias, shape->products[1].bias},
      .row_scales = shape->row_scales,
      .column_scales = shape->column_scales,
      .groups = shape->groups,
      .partial_sums = scratch,
      .factor = (float)shape->factor,
      .keeps_right = keeps_right(problem, &own, &jobs),
      .fetches_early = !problem->is_first && !problem->changing_rights && !problem->grouping,
      .batch = (int)shape->batch,
      .rows = (int)shape->rows,
      .columns = (int)shape->columns,
      .row_tiles = (int)sf_ceildiv(shape->rows, tiling->rows),
      .column_tiles =
          (int)(tiling->thinning ? jobs.across : sf_ceildiv(shape->columns, tiling->columns)),
      .padded_columns = (int)jobs.across * sf_wgmma_width(problem, &own.layout),
      .depths = {(int)shape->products[0].depth, (int)shape->products[1].depth}};
  order_jobs(&jobs, shape->batch, p);
  for (int number = 0; number < SF_TILE_OPERANDS; number++)
    if (sf_has_tile_operand(problem, number)) SF_TRY(encode_maps(problem, &own, number, p, err));
  return SF_OK;
}

const sf_main_loop sf_wgmma_loop = {
    .name = "wgmma",
    .entry_count = 2,
    .takes_bytes = true,
    .takes_groups = true,
    .knobs = {"LEFT_BOXES", "RIGHT_BOXES", "TAKES_TURNS", "HELPERS", "SPLITS_DEPTH", "STAGES",
              "TRANSPOSED_MAPS", "SECOND_STEPS", "PROMOTES", "EXTREME", "BOXES_IN_TURN"},
    .follows = true,
    .choose = choose,
    .scratch_bytes = scratch_bytes,
    .prepare = prepare};
