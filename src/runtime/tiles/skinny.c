/* The main loop for a few rows, which is bound by reading the right operand. */
#include "runtime/tiles/tiles.h"

/* The knobs. */
enum {
  WARPS,
  CHUNKS,
  STAGES,
  SPLITS,
  RESIDENT,
  IS_RAGGED,
  FETCHES_EARLY,
  COPIES_LEFT,
  HOLDS_RIGHT,
  SPAN,
  IS_ONE_BAND
};
enum {
  OLDEST_ARCH = 80,
  MOST_PLAIN_ROWS = 32,
  MOST_ROWS = 256,
  FEW_COLUMNS = 64,
  SHORTEST_SLIVER = 1024,
  LONGEST_SLIVER = 16384,
  MOST_SPAN = 7,
  TALLEST_TILE = 32,
  NARROWEST_TILE = 16,
  WIDEST_TILE = 128, /* with both planes */
  USUAL_TILE = 64,
  MOST_WARPS = 16,
  FINISHERS = 128,
  FEWEST_WARPS = FINISHERS / 32,
  PLAIN_RUN = 8,
  LONGEST_RUN = 32,
  PIECE_BYTES = 16,
  MOST_SPLITS = 8,
  EARLY_BYTES = 64 << 10, /* of a block: so many leave room for the kernels before and after */
  ROOM_TO_SPAN = 160 << 10,
  MOST_TALL_WEIGHTS = 1 << 26
};

static bool is_streamable(const sf_tile_operand *x, int64_t lines) {
  return x->depth_stride == 1 && (uintptr_t)x->data % 16 == 0 && x->batch_stride % PLAIN_RUN == 0 &&
         (lines == 1 || (x->line_stride % PLAIN_RUN == 0 && x->line_stride >= 0 &&
                         x->line_stride < INT32_MAX / 4 / WIDEST_TILE));
}

static int run_of(const sf_tile_problem *problem) {
  return problem->prologue_parts ? problem->prologue_parts * problem->prologue_lanes : PLAIN_RUN;
}

/* Such as LoRA's first product. Other loops would take two kernels to share out its depth. */
static bool is_sliver(const sf_tile_problem *problem) {
  const sf_tile_shape *shape = &problem->shape;
  return problem->machine->max_cluster > 1 && shape->batch * shape->columns <= FEW_COLUMNS &&
         shape->products[0].depth >= SHORTEST_SLIVER && shape->products[0].depth <= LONGEST_SLIVER;
}

static bool can_take(const sf_tile_problem *problem) {
  const sf_tile_shape *shape = &problem->shape;
  if (!problem->machine->is_cuda || problem->machine->arch < OLDEST_ARCH ||
      !sf_is_half(problem->operand_dtype) || run_of(problem) % PLAIN_RUN ||
      shape->rows > (problem->prologue_parts || is_sliver(problem) ? MOST_ROWS : MOST_PLAIN_ROWS) ||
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

static bool can_stage(const sf_tile_problem *problem) {
  if (!problem->prologue_parts) return true;
  for (int i = 0; i < sf_planes_of(problem->combination); i++) {
    int64_t pitch = problem->shape.products[i].right.line_stride;
    if (pitch < 0 || pitch >= INT32_MAX / WIDEST_TILE) return false;
  }
  return problem->staged_lane_bytes * problem->prologue_lanes == PIECE_BYTES;
}

static int width_of(const sf_tiling *tiling) {
  return sf_planes_of(tiling->combination) * tiling->columns * tiling->knobs[SPAN];
}

static int64_t cluster_count(const sf_tile_shape *shape, const sf_tiling *tiling) {
  return shape->batch * sf_ceildiv(shape->rows, tiling->rows) *
         sf_ceildiv(shape->columns, tiling->columns * tiling->knobs[SPAN]);
}

/* Of one warp. */
static int stage_bytes(const sf_tiling *tiling) {
  return width_of(tiling) * tiling->knobs[CHUNKS] * 4 * PIECE_BYTES;
}

static int shared_bytes(const sf_tiling *tiling) {
  const uint8_t *knobs = tiling->knobs;
  int sums = tiling->rows * (width_of(tiling) + 4) * (int)sizeof(float);
  int tile = knobs[SPAN] * sf_planes_of(tiling->combination) * tiling->rows * tiling->pitch *
             sf_dtype_bytes(tiling->result_dtype);
  int64_t lines = sf_ceildiv(PIECE_BYTES + tile + (knobs[SPLITS] > 1) * knobs[SPLITS] * sums, 128);
  int left = knobs[COPIES_LEFT] * tiling->rows * 4 * LONGEST_RUN * 2;
  return (int)(128 * lines +
               knobs[WARPS] * sf_max(knobs[STAGES] * stage_bytes(tiling) + left, sums));
}

/* Narrow tiles spread the weights evenly, and wide ones read the left operand less often. */
static int choose_width(const sf_tile_problem *problem, int rows) {
  int planes = sf_planes_of(problem->combination);
  int64_t each = sf_ceildiv(problem->shape.batch * problem->shape.columns * planes,
                            problem->machine->processors);
  bool is_left_heavy = rows * run_of(problem) > 16 * PLAIN_RUN && rows > 8;
  int width = each > (is_left_heavy ? USUAL_TILE : 4 * USUAL_TILE)   ? USUAL_TILE
              : each > NARROWEST_TILE || is_left_heavy || planes > 1 ? 2 * NARROWEST_TILE
                                                                     : NARROWEST_TILE;
  while (width / planes % problem->column_group && width < WIDEST_TILE) width *= 2;
  return width;
}

/* To unpack for 16 rows takes longer than to read. So where wide tiles would leave some
 * multiprocessors more to do, each gets one block, which spans so many of the narrowest. */
static int choose_span(const sf_tile_problem *problem, int rows) {
  int64_t span = sf_ceildiv(problem->shape.columns, NARROWEST_TILE * problem->machine->processors);
  bool suits = rows == 16 && problem->prologue_parts && can_stage(problem) &&
               problem->shape.batch == 1 && problem->combination == SF_SINGLE &&
               problem->column_group == 1 && problem->machine->shared_per_block >= ROOM_TO_SPAN;
  return suits && span <= MOST_SPAN && span & (span - 1) ? (int)span : 1;
}

/* How many a multiprocessor has registers for, by a rough count of a thread's sums and operands. */
static int resident_warps(const sf_tile_problem *problem, const sf_tiling *tiling) {
  int width = width_of(tiling),
      left = tiling->rows * run_of(problem) / (tiling->knobs[COPIES_LEFT] ? 16 : 8);
  int registers = 40 + tiling->rows * width / 32 + tiling->knobs[CHUNKS] * (left + width / 2) +
                  (problem->prologue_parts > 1 ? width / 2 : 0);
  if (registers <= 128) return MOST_WARPS;
  return tiling->rows == 8 && width <= USUAL_TILE ? 12 : 8;
}

/* Blocks of a cluster share a tile where tiles are too few, until each can fetch all its part
 * early. */
static int choose_splits(const sf_tile_problem *problem, const sf_tiling *tiling, int64_t runs) {
  bool is_tall = tiling->rows == TALLEST_TILE;
  int width = width_of(tiling), splits = 1;
  int64_t places = problem->machine->processors / (is_tall && width >= USUAL_TILE ? 2 : 1);
  int64_t most = sf_min(sf_min(problem->machine->max_cluster, MOST_SPLITS),
                        places / cluster_count(&problem->shape, tiling));
  int64_t elements = runs * run_of(problem) * (width + (tiling->rows > 8 ? tiling->rows : 0));
  while (2 * splits <= most && 2 * elements > splits * EARLY_BYTES) splits *= 2;
  return splits;
}

/* A step waits for memory whatever its size, so it is as large as registers allow. */
static int choose_chunks(const sf_tile_problem *problem, const sf_tiling *tiling, int64_t steps) {
  int width = width_of(tiling), most = USUAL_TILE / width;
  if (problem->prologue_parts)
    most = width == NARROWEST_TILE && run_of(problem) < LONGEST_RUN ? 2 : 1;
  else if (tiling->rows == TALLEST_TILE)
    most = steps >= 16 && width <= USUAL_TILE ? 2 : 1;
  else if (tiling->rows > 8)
    most = (int)sf_min(most, 2);
  else if (width == USUAL_TILE && tiling->knobs[WARPS] == FEWEST_WARPS)
    most = 2;
  int chunks = 1;
  while (2 * chunks <= most && 4 * chunks <= steps) chunks *= 2;
  return chunks;
}

/* More than two delay the first step, unless they are filled while another kernel runs. One that
 * unpacks narrow fields seldom leaves the registers for that. */
static int choose_stages(const sf_tile_problem *problem, const sf_tiling *tiling, bool is_alone) {
  int bytes = tiling->knobs[WARPS] * stage_bytes(tiling);
  bool is_early = tiling->knobs[FETCHES_EARLY];
  if (is_early && is_alone && problem->prologue_parts <= 1)
    return (int)sf_max(EARLY_BYTES / bytes, 2);
  if (bytes >= EARLY_BYTES) return 1;
  if (4 * bytes > EARLY_BYTES || problem->prologue_parts > 1) return 2;
  return is_early || problem->prologue_parts ? 3 : 2;
}

/* A block that has a processor to itself may have its whole share in registers before it stops
 * waiting. Then it takes one step. */
static bool hold_right(const sf_tile_problem *problem, sf_tiling *tiling, int64_t steps) {
  enum { MOST_CHUNKS = 4, MOST_WORDS = 144, WORDS_OF_ALL_WARPS = 80 };
  uint8_t *knobs = tiling->knobs;
  if (!knobs[FETCHES_EARLY] || knobs[COPIES_LEFT] || tiling->rows == TALLEST_TILE ||
      problem->combination == SF_SUMMED || !can_stage(problem) || steps > MOST_CHUNKS)
    return false;
  int chunks = steps > 2 ? MOST_CHUNKS : (int)sf_max(steps, 1);
  int words = (width_of(tiling) + tiling->rows) / 8 * chunks * run_of(problem) / 2;
  if (words > (knobs[WARPS] < MOST_WARPS ? MOST_WORDS : WORDS_OF_ALL_WARPS)) return false;
  knobs[CHUNKS] = (uint8_t)chunks;
  knobs[STAGES] = 1;
  knobs[RESIDENT] = knobs[WARPS] == FEWEST_WARPS ? 3 : 1;
  return shared_bytes(tiling) <= problem->machine->shared_per_block; /* it needs every warp */
}

static void share_out_depth(const sf_tile_problem *problem, sf_tiling *tiling) {
  uint8_t *knobs = tiling->knobs;
  int64_t runs = problem->shape.products[0].depth / run_of(problem);
  int splits = choose_splits(problem, tiling, runs);
  int64_t blocks =
      sf_ceildiv(cluster_count(&problem->shape, tiling) * splits, problem->machine->processors);
  knobs[CHUNKS] = 1;
  bool is_tall = tiling->rows == TALLEST_TILE;
  bool is_large = is_tall || resident_warps(problem, tiling) < MOST_WARPS;
  int all_warps = is_large ? MOST_WARPS / 2 : MOST_WARPS, warps = all_warps;
  if (splits > 1) warps = is_tall || width_of(tiling) < USUAL_TILE ? MOST_WARPS / 2 : FEWEST_WARPS;
  while (warps > FEWEST_WARPS && (warps * blocks > all_warps || runs < 4 * warps * splits))
    warps /= 2;
  knobs[WARPS] = (uint8_t)warps;
  knobs[SPLITS] = (uint8_t)splits;
  int64_t steps = sf_ceildiv(runs, 4 * warps * splits);
  knobs[HOLDS_RIGHT] = blocks == 1 && hold_right(problem, tiling, steps);
  if (!knobs[HOLDS_RIGHT]) {
    knobs[CHUNKS] = (uint8_t)choose_chunks(problem, tiling, steps);
    steps = sf_max(sf_ceildiv(steps, knobs[CHUNKS]), 1);
    knobs[STAGES] = can_stage(problem)
                        ? (uint8_t)sf_min(choose_stages(problem, tiling, blocks == 1), steps)
                        : 0;
    knobs[RESIDENT] = (uint8_t)sf_max(resident_warps(problem, tiling) / warps, 1);
  }
  knobs[IS_RAGGED] = runs % (4 * knobs[CHUNKS]) || problem->combination == SF_SUMMED;
}

/* Many weights are read fastest by small blocks that ask for their whole share at once, in two
 * steps. Those go to whichever multiprocessor is free, so memory stays busy to the end. But each
 * tile adds to the work of a reduction or a second product. */
static void try_small_blocks(const sf_tile_problem *problem, sf_tiling *tiling) {
  enum { WARP_BYTES = 8 << 10, FEWEST_BYTES = 512 << 10 }; /* the latter for each multiprocessor */
  const sf_tile_shape *shape = &problem->shape;
  /* One block for each multiprocessor gains more by starting while the kernel before runs. */
  if (tiling->knobs[FETCHES_EARLY] && cluster_count(shape, tiling) <= problem->machine->processors)
    return;
  sf_tiling tried = *tiling;
  uint8_t *knobs = tried.knobs;
  tried.columns = NARROWEST_TILE;
  int64_t depth = shape->products[0].depth, bytes = 2 * depth * width_of(&tried);
  int64_t most = sf_min(problem->machine->max_cluster, MOST_SPLITS);
  int warps = bytes > most * FEWEST_WARPS * WARP_BYTES ? 2 * FEWEST_WARPS : FEWEST_WARPS;
  int64_t splits = sf_ceildiv(bytes, warps * WARP_BYTES);
  if (problem->prologue_parts || tiling->rows > 8 || problem->reduces ||
      problem->combination == SF_SUMMED || tried.columns % problem->column_group || splits < 2 ||
      splits > most ||
      cluster_count(shape, &tried) * bytes < (int64_t)FEWEST_BYTES * problem->machine->processors)
    return;
  tried.pitch = tried.columns + PLAIN_RUN;
  knobs[WARPS] = (uint8_t)warps;
  knobs[CHUNKS] = (uint8_t)(USUAL_TILE / width_of(&tried));
  knobs[SPLITS] = (uint8_t)splits;
  knobs[STAGES] = 2;
  knobs[RESIDENT] = warps == FEWEST_WARPS ? 4 : 3;
  knobs[HOLDS_RIGHT] = false;
  knobs[IS_RAGGED] = depth / PLAIN_RUN % (4 * knobs[CHUNKS]) != 0;
  *tiling = tried;
}

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  if (!can_take(problem)) return 0;
  const sf_tile_shape *shape = &problem->shape;
  int planes = sf_planes_of(problem->combination);
  int rows = shape->rows <= 8 ? 8 : shape->rows <= 16 ? 16 : TALLEST_TILE;
  uint8_t *knobs = tiling->knobs;
  tiling->rows = (uint16_t)rows;
  tiling->columns = (uint16_t)(choose_width(problem, rows) / planes);
  knobs[SPAN] = (uint8_t)choose_span(problem, rows);
  if (knobs[SPAN] > 1) tiling->columns = NARROWEST_TILE;
  tiling->pitch = tiling->columns + PLAIN_RUN;
  tiling->finishers = knobs[SPAN] > 1 ? 32 : FINISHERS;
  knobs[FETCHES_EARLY] = !problem->is_first && !(problem->changing_rights & ((1 << planes) - 1));
  /* One row of tiles spares a few registers, which decide whether the next kernel has room. */
  knobs[IS_ONE_BAND] = shape->batch == 1 && rows < TALLEST_TILE;
  knobs[COPIES_LEFT] = rows > 8 && run_of(problem) == LONGEST_RUN;
  /* With so many rows it gains only by its start, which a large product hardly notices. */
  if (rows == TALLEST_TILE && !problem->prologue_parts && !is_sliver(problem) &&
      (!knobs[FETCHES_EARLY] || problem->machine->max_cluster < 2 ||
       shape->batch * shape->columns * planes * shape->products[0].depth > MOST_TALL_WEIGHTS))
    return 0;
  share_out_depth(problem, tiling);
  try_small_blocks(problem, tiling);
  while (shared_bytes(tiling) > problem->machine->shared_per_block && knobs[WARPS] > FEWEST_WARPS)
    knobs[WARPS] /= 2;
  if (tiling->columns % problem->column_group ||
      shared_bytes(tiling) > problem->machine->shared_per_block)
    return 0;
  if (problem->prologue_parts) return 0.75 * (double)sf_ceildiv(shape->rows, TALLEST_TILE);
  return rows <= 16 || is_sliver(problem) ? 0.95 : 1.03;
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  (void)scratch, (void)err;
  out_call->launches[0] =
      (sf_launch){.blocks = cluster_count(&problem->shape, tiling) * tiling->knobs[SPLITS],
                  .cluster = tiling->knobs[SPLITS],
                  .fetches_early = tiling->knobs[FETCHES_EARLY],
                  .threads = {32 * tiling->knobs[WARPS], 1, 1},
                  .shared_bytes = (size_t)shared_bytes(tiling)};
  out_call->params_bytes = sizeof problem->shape;
  memcpy(out_call->params, &problem->shape, sizeof problem->shape);
  return SF_OK;
}

const sf_main_loop sf_skinny_loop = {.name = "skinny",
                                     .entry_count = 1,
                                     .follows = true,
                                     .takes_prologues = true,
                                     .knobs = {"WARPS", "CHUNKS", "STAGES", "SPLITS", "RESIDENT",
                                               "IS_RAGGED", "FETCHES_EARLY", "COPIES_LEFT",
                                               "HOLDS_RIGHT", "SPAN", "IS_ONE_BAND"},
                                     .choose = choose,
                                     .prepare = prepare};
