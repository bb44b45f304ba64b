/* A model of Hopper's main loop and of cuBLAS. Times are microseconds, fitted on an H200. */
#include "runtime/tiles/wgmma.h"

enum {
  FEWEST_SPLIT_BOXES = 4,
  SHALLOW_BOXES = 4,
  DEEP_BOXES = 128,
  FEW_COLUMNS = 256,
  MANY_COLUMNS = 2048
};
enum { FEW_JOB_ROWS = 8, MANY_WAVES = 4 };

#define CYCLES_PER_MICROSECOND 1650.0
#define BYTES_PER_MICROSECOND 4.2e6
/* For each multiprocessor: 128 x 128 sums, over the depth of one box. */
#define SQUARE_BOX_TIME 0.33
#define SHORT_JOB_SAVING 0.25
/* What a warp's instruction takes from the tensor cores, and takes one of 3 or of 8 helpers. */
#define STOLEN_CYCLES 0.45
#define TALL_TILE_SLOWDOWN 1.2
#define LAST_TILE_CYCLES 1.25
#define HELPER_CYCLES(helpers) ((helpers) > 4 ? 3.0 : 1.8)
/* Where the libraries fall behind. */
#define BESIDE_GROUPED_LIBRARY 0.95
#define INT8_SLOWDOWN 1.4

static int64_t product_boxes(const sf_tile_problem *problem, int product) {
  int64_t depth = problem->shape.products[product].depth;
  if (problem->grouping == SF_GROUPED_DEPTH) depth = sf_ceildiv(depth, problem->shape.batch);
  return sf_ceildiv(depth * sf_dtype_bytes(problem->operand_dtype), SF_BOX_DEPTH_BYTES);
}

static int64_t depth_boxes(const sf_tile_problem *problem) {
  return product_boxes(problem, 0) +
         (problem->combination == SF_SUMMED ? product_boxes(problem, 1) : 0);
}

/* For a warp that issues them one a cycle. */
static double instruction_time(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  double elements = (double)sf_wgmma_height(layout) * sf_wgmma_width(problem, layout);
  if (layout->left_boxes == 2) elements *= TALL_TILE_SLOWDOWN;
  return sf_wgmma_thins(problem) ? 0
                                 : elements / 32 * problem->finish_cost / CYCLES_PER_MICROSECOND;
}

static double helpers_time(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  return instruction_time(problem, layout) * HELPER_CYCLES(layout->helpers) / layout->helpers;
}

void sf_wgmma_layouts(const sf_tile_problem *problem, sf_wgmma_layout out[SF_WGMMA_LAYOUTS]) {
  int planes = sf_planes_of(problem->combination);
  int64_t boxes = depth_boxes(problem), columns = problem->shape.columns;
  uint8_t narrow = planes > 1 || problem->column_group > SF_BOX_LINES ? 2 : 1;
  bool is_deep = boxes >= DEEP_BOXES && problem->shape.rows > 128 && columns > FEW_COLUMNS &&
                 columns <= MANY_COLUMNS;
  bool may_take_turns = !problem->grouping && !sf_wgmma_promotes(problem);
  bool is_wide = sf_ceildiv(columns, narrow / planes * SF_BOX_LINES) > problem->machine->processors;
  out[0] = (sf_wgmma_layout){1, is_deep ? 2 : narrow, may_take_turns && !is_deep, 3, true};
  out[1] = (sf_wgmma_layout){1, is_wide ? 2 : narrow, may_take_turns, 3, false};
  out[2] = (sf_wgmma_layout){1, narrow, false, 3, false};
  out[3] = (sf_wgmma_layout){1, 2, false, 3, false};
  out[4] = (sf_wgmma_layout){1, 4, false, 3, false};
  if (!may_take_turns || !sf_is_half(problem->result_dtype) || sf_wgmma_thins(problem)) return;
  double square = SQUARE_BOX_TIME * (double)boxes, finishing = helpers_time(problem, &out[3]);
  if (boxes <= SHALLOW_BOXES || finishing > square / 2)
    out[3] = (sf_wgmma_layout){2, 2, true, 8, false};
  if (finishing > 1.2 * square) out[4].helpers = 8;
}

static int64_t common_factor(int64_t a, int64_t b) { return b ? common_factor(b, a % b) : a; }

/* Jobs with rows for only one consumer are quicker. Where they are many, they must not all go to
 * the same blocks. */
static bool spreads_short_jobs(const sf_tile_problem *problem, const sf_wgmma_layout *layout,
                               const sf_wgmma_jobs *jobs) {
  return !layout->takes_turns &&
         (problem->shape.rows - 1) % sf_wgmma_height(layout) < SF_BOX_LINES &&
         jobs->down <= FEW_JOB_ROWS && jobs->count >= MANY_WAVES * jobs->blocks;
}

sf_wgmma_jobs sf_count_jobs(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  const sf_tile_shape *shape = &problem->shape;
  int processors = problem->machine->processors;
  sf_wgmma_jobs jobs = {.down = sf_ceildiv(shape->rows, sf_wgmma_height(layout)),
                        .across = sf_ceildiv(shape->columns, sf_wgmma_width(problem, layout))};
  if (problem->grouping == SF_GROUPED_ROWS) jobs.down += sf_min(shape->groups.count, shape->rows);
  int64_t whole = shape->batch * jobs.down * jobs.across;
  int64_t most = sf_min(processors / whole, product_boxes(problem, 0) / FEWEST_SPLIT_BOXES);
  /* The kernel multiplies the boxes by the splits. */
  most = sf_min(most, INT32_MAX / depth_boxes(problem));
  jobs.splits = layout->splits_depth ? sf_max(most, 1) : 1;
  jobs.count = jobs.splits * whole;
  jobs.blocks = sf_min(jobs.count, processors);
  if (spreads_short_jobs(problem, layout, &jobs))
    while (common_factor(jobs.blocks, jobs.down) > 1) jobs.blocks--;
  return jobs;
}

int64_t sf_partial_sum_bytes(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  if (!layout->splits_depth) return 0;
  sf_wgmma_jobs jobs = sf_count_jobs(problem, layout);
  int64_t rows = sf_ceildiv(problem->shape.rows, SF_STRIP_ROWS) * SF_STRIP_ROWS;
  return jobs.splits * problem->shape.batch * rows * jobs.across * layout->right_boxes *
         SF_BOX_LINES * (int64_t)sizeof(float);
}

static double memory_time(const sf_tile_problem *problem) {
  const sf_tile_shape *shape = &problem->shape;
  int64_t matrices = problem->grouping == SF_GROUPED_ROWS ? sf_min(shape->groups.count, shape->rows)
                                                          : sf_planes_of(problem->combination);
  double lines = (double)shape->rows + (double)shape->columns * (double)matrices;
  return (double)shape->batch * lines * (double)depth_boxes(problem) * SF_BOX_DEPTH_BYTES /
         BYTES_PER_MICROSECOND;
}

/* Of two things that overlap, but not perfectly where they are about as long. */
static double overlapped(double a, double b) {
  double longer = __builtin_fmax(a, b), shorter = __builtin_fmin(a, b);
  return longer + 0.15 * shorter * shorter / longer;
}

/* A first wave runs at a higher clock than later ones, which narrow tiles also starve. */
typedef struct {
  double start, first_box, later_box, job;
} layout_costs;

static layout_costs costs_of(const sf_wgmma_layout *layout, double later_waves) {
  double boxes = layout->left_boxes + layout->right_boxes;
  if (layout->left_boxes == 2) return (layout_costs){5.8, 0.32, 0.36, 0};
  if (layout->takes_turns) return (layout_costs){5.2, 0.068 * boxes, 0.072 * boxes, 0.25};
  if (layout->right_boxes == 4)
    return (layout_costs){6.4, 0.6, layout->helpers > 4 ? 0.69 : 0.67, 0.3};
  if (layout->right_boxes == 2) return (layout_costs){5.6, 0.315, 0.355, 0.2};
  return (layout_costs){5.3, 0.17, later_waves > 1 ? 0.3 : 0.2, 0.4};
}

sf_wgmma_time sf_time_wgmma(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  const sf_wgmma_jobs jobs = sf_count_jobs(problem, layout);
  double later_waves = (double)(sf_ceildiv(jobs.count, jobs.blocks) - 1);
  if (spreads_short_jobs(problem, layout, &jobs))
    later_waves *= 1 - SHORT_JOB_SAVING / (double)jobs.down;
  const layout_costs costs = costs_of(layout, later_waves);
  double boxes = (double)sf_ceildiv(depth_boxes(problem), jobs.splits);
  double later = boxes * costs.later_box + costs.job;
  double bare =
      costs.start + overlapped(boxes * costs.first_box + later_waves * later, memory_time(problem));
  if (layout->splits_depth) bare += 1.8 + 0.45e-6 * (double)sf_partial_sum_bytes(problem, layout);
  double each_scheduler = instruction_time(problem, layout) / 4;
  double added =
      __builtin_fmax(STOLEN_CYCLES * each_scheduler, helpers_time(problem, layout) - later);
  return (sf_wgmma_time){bare, bare + LAST_TILE_CYCLES * each_scheduler + later_waves * added};
}

/* Where the two are near, the model cannot tell which wins, so the library is given the benefit,
 * except in the classes where it was measured to be slow. */
double sf_beside_library(const sf_tile_problem *problem, double time) {
  enum { ODD_PITCH_SLOWDOWN = 5 };
  const sf_tile_shape *shape = &problem->shape;
  if (problem->grouping) return BESIDE_GROUPED_LIBRARY;
  int64_t boxes = depth_boxes(problem);
  double squares = (double)shape->batch * (double)shape->rows * (double)shape->columns / 128 / 128 *
                   sf_planes_of(problem->combination) / problem->machine->processors;
  double arithmetic = squares * (double)boxes * SQUARE_BOX_TIME;
  bool is_odd = sf_is_half(problem->result_dtype) && shape->columns % 8;
  double slowdown = is_odd                              ? ODD_PITCH_SLOWDOWN
                    : problem->operand_dtype == SF_INT8 ? INT8_SLOWDOWN
                                                        : 1;
  double library = 5.0 + 0.05 * (double)sf_min(boxes, 40) +
                   __builtin_fmax(arithmetic * slowdown, memory_time(problem));
  bool is_short_and_deep = boxes >= DEEP_BOXES && shape->rows > 96 && shape->rows <= 256;
  bool is_large_and_shallow = boxes <= SHALLOW_BOXES && arithmetic > 4;
  bool is_slowed_by_bias = problem->has_bias && sf_is_half(problem->operand_dtype) &&
                           (is_short_and_deep || is_large_and_shallow);
  if (is_slowed_by_bias) library *= is_short_and_deep ? 1.4 : 1.12;
  if (problem->operand_dtype == SF_FLOAT32) time *= 1.08;
  /* It adds up the parts of such a sum in a launch that does not start early. */
  bool is_split_finely = shape->rows <= SF_BOX_LINES && shape->columns <= SF_BOX_LINES &&
                         shape->batch == 1 && boxes >= DEEP_BOXES / 4;
  if (is_split_finely) library += 2;
  return slowdown > 1 || is_slowed_by_bias || is_split_finely ? time / library
                                                              : __builtin_fmax(time / library, 1);
}
