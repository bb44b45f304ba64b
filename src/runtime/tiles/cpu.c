/* The CPU's main loops: `dots`, `axpy` and `stencil` for a few rows, and `packed` for any. */
#include "kernel/classes/tiles.h"
#include "runtime/tiles/tiles.h"

/* The knobs. The third is OWN_ROWS in `dots`, PLACE_STRIDE in `stencil` and HAS_WINDOWS in
 * `packed`. */
enum { WIDTH, OWN_COLUMNS, OWN_ROWS, PLACE_STRIDE = OWN_ROWS, HAS_WINDOWS = OWN_ROWS };
enum {
  CACHE_LINE = 64,
  NARROWEST_TILE = 16,
  WIDEST_TILE = 512,
  FEW_ROWS = 12,
  MOST_DOT_TERMS = 1 << 20, /* of the left operand */
  PACKED_ROWS = 48,
  BLOCK_ROW_TILES = 5,
  BLOCK_COLUMNS = 128,
  MOST_PACKED_BYTES = 16 << 20,
  AVX2_BYTES = 32
};

typedef struct {
  sf_tile_shape shape;
  sf_cpu_blocking blocking;
} loop_params;

static int sum_bytes(const sf_tile_problem *problem) {
  return problem->operand_dtype == SF_FLOAT64 ? sizeof(double) : sizeof(float);
}

static int width_of(const sf_tile_problem *problem) {
  return problem->machine->vector_bytes / sum_bytes(problem);
}

static int product_count(const sf_tile_problem *problem) {
  return problem->combination == SF_SUMMED ? 2 : 1;
}

static int64_t total_depth(const sf_tile_problem *problem) {
  const sf_tile_product *products = problem->shape.products;
  return products[0].depth + (product_count(problem) > 1 ? products[1].depth : 0);
}

static double weight_count(const sf_tile_problem *problem) {
  return (double)problem->shape.batch * (double)problem->shape.columns *
         (double)total_depth(problem) * sf_planes_of(problem->combination);
}

#if defined(__x86_64__)
static bool has_32_registers(const sf_tile_problem *problem) {
  return problem->machine->vector_bytes > AVX2_BYTES;
}

/* PyTorch's library is tuned for Intel's processors. */
static bool is_amd(void) { return __builtin_cpu_is("amd"); }
#else
static bool has_32_registers(const sf_tile_problem *problem) { return (void)problem, true; }
static bool is_amd(void) { return false; }
#endif

/* Such processors may multiply 16-bit floats directly, which only a library does. */
static bool may_have_half_units(const sf_tile_problem *problem) {
  return sf_is_half(problem->operand_dtype) && has_32_registers(problem);
}

static bool is_plain_float(sf_dtype dtype) {
  return dtype == SF_FLOAT32 || dtype == SF_FLOAT64 || sf_is_half(dtype);
}

/* Narrow tiles are shared more evenly, and wide ones leave a reduction fewer partial results. */
static int usual_columns(const sf_tile_problem *problem) {
  return problem->shape.columns >= 1024 ? 64 : 32;
}

static bool start_tiling(const sf_tile_problem *problem, int rows, int fewest_columns,
                         sf_tiling *tiling) {
  if (problem->machine->is_cuda || !is_plain_float(problem->operand_dtype)) return false;
  int64_t width = NARROWEST_TILE;
  while (width <= WIDEST_TILE && (width < fewest_columns || width % problem->column_group))
    width += NARROWEST_TILE;
  tiling->rows = (uint16_t)rows;
  tiling->columns = tiling->pitch = (uint16_t)width;
  tiling->finishers = 1;
  tiling->knobs[WIDTH] = (uint8_t)width_of(problem);
  tiling->prologue_lanes =
      (uint8_t)sf_min(tiling->prologue_lanes, sf_max(width_of(problem), SF_SCALAR_LANES));
  tiling->knobs[OWN_COLUMNS] = 4;
  return width <= WIDEST_TILE;
}

static int threads_for(const sf_tile_problem *problem, int most) {
  enum { TERMS_FOR_A_THREAD = 1 << 17, ROWS_OF_A_READ = 4 };
  double terms = weight_count(problem) * (double)(problem->shape.rows + ROWS_OF_A_READ);
  return (int)__builtin_fmin(most, 1 + terms / TERMS_FOR_A_THREAD);
}

/* From the time on one core. Too few tiles leave cores idle, and a product that takes microseconds
 * would never repay the compiler. The call's own threads have no say, so they change no bit. */
static double whole_time(const sf_tile_problem *problem, const sf_tiling *tiling, double time) {
  enum { FEWEST_WEIGHTS = 1 << 16, FEWEST_TERMS = 1 << 22, NEVER = 1000 };
  double weights = weight_count(problem);
  if (weights < FEWEST_WEIGHTS && weights * (double)problem->shape.rows < FEWEST_TERMS)
    return NEVER;
  double cores = threads_for(problem, problem->machine->processors);
  return time * __builtin_fmax(1, cores / (double)sf_tile_count(&problem->shape, tiling));
}

/* Takes room for some sums from a thread's scratch. */
static int64_t reserve(const sf_tile_problem *problem, int64_t sums, sf_launch *launch) {
  int64_t offset = (int64_t)launch->shared_bytes;
  launch->shared_bytes += (size_t)sf_ceildiv(sums * sum_bytes(problem), CACHE_LINE) * CACHE_LINE;
  return offset;
}

static int64_t reserve_offsets(const sf_tile_problem *problem, int64_t count, sf_launch *launch) {
  return reserve(problem, count * (int64_t)sizeof(int64_t) / sum_bytes(problem), launch);
}

static sf_cpu_blocking *start_call(const sf_tile_problem *problem, const sf_tiling *tiling,
                                   sf_loop_call *call) {
  loop_params *params = (loop_params *)call->params;
  *params = (loop_params){.shape = problem->shape, .blocking.windows = problem->windows};
  call->params_bytes = sizeof *params;
  call->launches[0] = (sf_launch){.threads = {threads_for(problem, problem->workers), 1, 1}};
  reserve(problem, (int64_t)sf_planes_of(problem->combination) * tiling->rows * tiling->pitch,
          call->launches);
  for (int i = 0; problem->prologue_parts && i < sf_planes_of(problem->combination); i++)
    params->blocking.segment_runs[i] =
        sf_max(problem->prologue_segments[i] / tiling->prologue_lanes, 1);
  return &params->blocking;
}

static double few_rows_time(const sf_tile_problem *problem, double usual) {
  int64_t rows = problem->shape.rows;
  if (!sf_is_half(problem->operand_dtype)) return usual;
  return rows > 1 && may_have_half_units(problem) ? 1 + (double)rows / FEW_ROWS : usual / 2;
}

static double choose_dots(const sf_tile_problem *problem, sf_tiling *tiling) {
  const sf_tile_shape *shape = &problem->shape;
  if (shape->rows > FEW_ROWS || total_depth(problem) > MOST_DOT_TERMS / shape->rows ||
      !start_tiling(problem, FEW_ROWS, usual_columns(problem), tiling))
    return 0;
  for (int i = 0; !problem->prologue_parts && i < product_count(problem); i++)
    if (shape->products[i].right.depth_stride != 1) return 0;
  if (problem->prologue_parts) tiling->knobs[WIDTH] = 0; /* its lanes, which are not yet final */
  tiling->knobs[OWN_ROWS] = has_32_registers(problem) ? 4 : 3;
  enum { ENDING = 12 }; /* adding up the lanes, in steps of the sum */
  double ending = 1 + ENDING * width_of(problem) / (double)sf_max(total_depth(problem), 1);
  return whole_time(problem, tiling,
                    few_rows_time(problem, shape->rows > 1 && is_amd() ? 0.6 : 0.75) * ending);
}

static sf_status prepare_dots(const sf_tile_problem *problem, const sf_tiling *tiling,
                              void *scratch, sf_loop_call *out_call, sf_error *err) {
  enum { STEP_BYTES = 2048 };
  int64_t run = sf_max(tiling->prologue_parts * tiling->prologue_lanes, CACHE_LINE);
  (void)scratch, (void)err;
  const sf_tile_shape *shape = &problem->shape;
  sf_cpu_blocking *blocking = start_call(problem, tiling, out_call);
  sf_launch *launch = out_call->launches;
  launch->blocks = sf_tile_count(shape, tiling);
  int64_t longest = (shape->rows == 1 ? 4 : 1) * STEP_BYTES / sum_bytes(problem);
  int64_t runs = sf_ceildiv(sf_max(shape->products[0].depth, 1), run);
  blocking->depth_step = sf_ceildiv(runs, sf_ceildiv(runs * run, longest)) * run;
  for (int i = 0; i < product_count(problem); i++)
    blocking->left[i] =
        reserve(problem, shape->rows * (shape->products[i].depth + CACHE_LINE), launch);
  blocking->right = reserve(problem, tiling->knobs[OWN_COLUMNS] * blocking->depth_step, launch);
  return SF_OK;
}

static double choose_axpy(const sf_tile_problem *problem, sf_tiling *tiling) {
  enum { STARTING = 16 }; /* a stretch of weights, in columns */
  const sf_tile_shape *shape = &problem->shape;
  if (shape->rows > FEW_ROWS || !start_tiling(problem, FEW_ROWS, usual_columns(problem), tiling))
    return 0;
  for (int i = 0; i < product_count(problem); i++)
    if (shape->products[i].right.line_stride != 1) return 0;
  double time = few_rows_time(problem, (shape->rows == 1 ? 1.4 : 1) * (is_amd() ? 0.8 : 1.2));
  return whole_time(problem, tiling, time * (1 + STARTING / (double)shape->columns));
}

static sf_status prepare_axpy(const sf_tile_problem *problem, const sf_tiling *tiling,
                              void *scratch, sf_loop_call *out_call, sf_error *err) {
  enum { SPAN_BYTES = 24 << 10, DEPTH_STEP = 256 };
  (void)scratch, (void)err;
  const sf_tile_shape *shape = &problem->shape;
  sf_cpu_blocking *blocking = start_call(problem, tiling, out_call);
  out_call->launches->blocks = sf_tile_count(shape, tiling);
  blocking->depth_step = DEPTH_STEP;
  blocking->column_tiles =
      sf_ceildiv(SPAN_BYTES / sum_bytes(problem) / (shape->rows + 2), tiling->columns);
  int64_t size = shape->rows * (blocking->column_tiles * tiling->columns + CACHE_LINE);
  blocking->sums =
      reserve(problem, (sf_planes_of(problem->combination) + 1) * size, out_call->launches);
  return SF_OK;
}

static double choose_stencil(const sf_tile_problem *problem, sf_tiling *tiling) {
  enum { COLUMNS = 256 };
  int64_t stride = *problem->windows.columns.strides;
  if (!problem->has_windows || problem->has_bias || problem->shape.rows > FEW_ROWS || stride < 1 ||
      stride > 2 || !start_tiling(problem, FEW_ROWS, COLUMNS, tiling))
    return 0;
  tiling->pitch += NARROWEST_TILE; /* for a last register's other lanes */
  tiling->knobs[PLACE_STRIDE] = (uint8_t)stride;
  return 1;
}

static sf_status prepare_stencil(const sf_tile_problem *problem, const sf_tiling *tiling,
                                 void *scratch, sf_loop_call *out_call, sf_error *err) {
  enum { DEPTH_STEP = 128 };
  (void)scratch, (void)err;
  sf_cpu_blocking *blocking = start_call(problem, tiling, out_call);
  out_call->launches->blocks = sf_tile_count(&problem->shape, tiling);
  blocking->depth_step = DEPTH_STEP;
  blocking->sums = reserve(problem, tiling->pitch, out_call->launches);
  blocking->right = reserve_offsets(problem, total_depth(problem), out_call->launches);
  return SF_OK;
}

/* Each side's time for one weight is counted in rows of arithmetic. A library packs the weights,
 * and this loop the rows; it copies the weights only if they do not lie along the depth. */
static double packed_time(const sf_tile_problem *problem) {
  enum { READING = 6, COPYING = 28, LIBRARY_PACKING = 12, TURNING = 12, PACKING = 8 };
  const sf_tile_shape *shape = &problem->shape;
  bool reads_lines = problem->prologue_parts || shape->products[0].right.depth_stride == 1;
  int width = width_of(problem);
  double own = (double)sf_ceildiv(shape->rows, width) * width + (reads_lines ? READING : COPYING);
  own *= 1 + TURNING / (double)sf_max(total_depth(problem), 1) + PACKING / (double)shape->columns;
  double library = (double)shape->rows + (shape->rows == 1 ? READING : LIBRARY_PACKING);
  if (sf_is_half(problem->operand_dtype)) library *= may_have_half_units(problem) ? 0.2 : 4;
  return own / library * (is_amd() ? 0.8 : 1.1);
}

static double choose_packed(const sf_tile_problem *problem, sf_tiling *tiling) {
  if (!start_tiling(problem, PACKED_ROWS, usual_columns(problem), tiling)) return 0;
  if (has_32_registers(problem)) tiling->knobs[OWN_COLUMNS] = 8;
  tiling->knobs[HAS_WINDOWS] = problem->has_windows;
  return whole_time(problem, tiling, packed_time(problem));
}

/* The grid whose busiest thread has least to do. Each packs its own rows and reads its own
 * columns, which cost as much as some more of the other. */
static void share_tiles(const sf_tile_shape *shape, const sf_tiling *tiling, int threads,
                        sf_cpu_blocking *blocking) {
  enum { PACKING = 16, READING = 8 };
  int64_t down = sf_ceildiv(shape->rows, tiling->rows), strips = shape->batch * down;
  int64_t across = sf_ceildiv(shape->columns, tiling->columns);
  double least = __builtin_inf();
  for (int64_t tall = 1; tall <= sf_min(threads, strips); tall++) {
    int64_t wide = sf_min(threads / tall, across), own = sf_ceildiv(strips, tall);
    int64_t rows = own / down * shape->rows + own % down * tiling->rows;
    int64_t columns = sf_min(sf_ceildiv(across, wide) * tiling->columns, shape->columns);
    double time = (double)(rows + READING) * (double)(columns + PACKING);
    if (time >= least) continue;
    least = time;
    blocking->down = tall, blocking->across = wide;
  }
}

static sf_status prepare_packed(const sf_tile_problem *problem, const sf_tiling *tiling,
                                void *scratch, sf_loop_call *out_call, sf_error *err) {
  enum { STEP_BYTES = 1024 };
  (void)scratch, (void)err;
  const sf_tile_shape *shape = &problem->shape;
  sf_cpu_blocking *blocking = start_call(problem, tiling, out_call);
  sf_launch *launch = out_call->launches;
  int planes = sf_planes_of(problem->combination);
  share_tiles(shape, tiling, launch->threads[0], blocking);
  launch->blocks = blocking->down * blocking->across;
  blocking->row_tiles = sf_min(BLOCK_ROW_TILES, sf_ceildiv(shape->rows, tiling->rows));
  blocking->column_tiles = sf_ceildiv(BLOCK_COLUMNS / planes, tiling->columns);
  blocking->depth_step =
      (blocking->row_tiles <= 2 ? 4 / blocking->row_tiles : 1) * STEP_BYTES / sum_bytes(problem);
  int64_t rows = blocking->row_tiles * tiling->rows;
  int64_t columns = blocking->column_tiles * tiling->columns;
  blocking->keeps_left = shape->columns > columns * blocking->across &&
                         total_depth(problem) <= MOST_PACKED_BYTES / sum_bytes(problem) / rows;
  blocking->sums = reserve(problem, planes * rows * columns, launch);
  blocking->right =
      problem->has_windows
          ? reserve_offsets(problem, blocking->depth_step + columns, launch)
          : reserve(problem, (tiling->columns + CACHE_LINE) * blocking->depth_step, launch);
  for (int i = 0; i < product_count(problem); i++)
    blocking->left[i] = reserve(
        problem, rows * (blocking->keeps_left ? shape->products[i].depth : blocking->depth_step),
        launch);
  return SF_OK;
}

const sf_main_loop sf_dots_loop = {.name = "dots",
                                   .entry_count = 1,
                                   .takes_prologues = true,
                                   .knobs = {"WIDTH", "OWN_COLUMNS", "OWN_ROWS"},
                                   .choose = choose_dots,
                                   .prepare = prepare_dots};

const sf_main_loop sf_axpy_loop = {.name = "axpy",
                                   .entry_count = 1,
                                   .knobs = {"WIDTH"},
                                   .choose = choose_axpy,
                                   .prepare = prepare_axpy};

const sf_main_loop sf_stencil_loop = {.name = "stencil",
                                      .entry_count = 1,
                                      .takes_windows = true,
                                      .knobs = {"WIDTH", "OWN_COLUMNS", "PLACE_STRIDE"},
                                      .choose = choose_stencil,
                                      .prepare = prepare_stencil};

const sf_main_loop sf_packed_loop = {.name = "packed",
                                     .entry_count = 1,
                                     .takes_prologues = true,
                                     .takes_windows = true,
                                     .knobs = {"WIDTH", "OWN_COLUMNS", "HAS_WINDOWS"},
                                     .choose = choose_packed,
                                     .prepare = prepare_packed};
