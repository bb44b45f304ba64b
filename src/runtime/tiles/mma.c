/* The main loop for tensor cores that a warp drives, from sm_80 on. It takes any strides. */
#include "runtime/tiles/tiles.h"

#include "runtime/tiles/prelude/mma_params.h"

#include <stdlib.h>

enum { WARPS, STAGES, TRANSPOSED, IS_SPLIT }; /* knobs */
enum { REPACK, MULTIPLY, JOIN };              /* entries */
enum {
  OLDEST_ARCH = 80,
  PIECE = 16,
  NARROWEST_PLANE = 64,
  PITCH_PADDING = 8,
  LONGEST_DEPTH = 1 << 28,
  STEPS_WORTH_SPLITTING = 16,
  LEAST_SPLIT_STEPS = 4,
  MOST_SPLITS = 64
};

/* From the largest down. The width counts both planes. */
static const struct {
  int rows, width, warps, stages;
} tiles[] = {{128, 256, 8, 3}, {128, 128, 4, 3}, {64, 128, 4, 4}, {64, 64, 4, 4}};

/* Whether its rows in memory run across its lines. */
static bool is_transposed(const sf_tile_shape *shape, int number) {
  const sf_tile_operand *x = sf_tile_operand_of(shape, number);
  return sf_lines_of(shape, number) > 1 && x->line_stride &&
         llabs(x->line_stride) < llabs(x->depth_stride);
}

/* It has no pieces if cp.async can read the operand where it lies. */
static sf_repacking repacking_of(const sf_tile_problem *problem, int number) {
  const sf_tile_shape *shape = &problem->shape;
  const sf_tile_operand *x = sf_tile_operand_of(shape, number);
  int64_t lines = sf_lines_of(shape, number), depth = shape->products[number / 2].depth;
  int64_t each = PIECE / sf_dtype_bytes(problem->operand_dtype);
  bool across = is_transposed(shape, number);
  sf_repacking r = {.from = x->data,
                    .batch_stride = shape->batch > 1 ? x->batch_stride : 0,
                    .row_stride = across ? x->depth_stride : x->line_stride,
                    .element_stride = across ? x->line_stride : x->depth_stride,
                    .rows = across ? depth : lines,
                    .length = across ? lines : depth};
  r.row_pieces = sf_ceildiv(r.length, each);
  if (sf_has_tile_operand(problem, number) &&
      (r.element_stride != 1 || (uintptr_t)x->data % PIECE || r.batch_stride % each ||
       (r.rows > 1 && r.row_stride % each)))
    r.end_piece = (r.batch_stride ? shape->batch : 1) * r.rows * r.row_pieces;
  return r;
}

static int64_t repacked_pieces(const sf_tile_problem *problem) {
  int64_t pieces = 0;
  for (int number = 0; number < SF_TILE_OPERANDS; number++)
    pieces += repacking_of(problem, number).end_piece;
  return pieces;
}

static int64_t splits_of(const sf_tile_problem *problem, const sf_tiling *tiling) {
  int64_t steps =
      problem->shape.products[0].depth * sf_dtype_bytes(problem->operand_dtype) / SF_MMA_ROW_BYTES;
  int64_t room = problem->machine->processors / sf_tile_count(&problem->shape, tiling);
  if (steps < STEPS_WORTH_SPLITTING || room < 2) return 1;
  return sf_min(sf_min(2 * room, steps / LEAST_SPLIT_STEPS), MOST_SPLITS);
}

/* The finished tile takes the place of the stages. */
static int64_t shared_bytes(const sf_tiling *tiling) {
  int planes = sf_planes_of(tiling->combination);
  return sf_max(
      (int64_t)tiling->knobs[STAGES] * (tiling->rows + planes * tiling->columns) * SF_MMA_ROW_BYTES,
      (int64_t)planes * tiling->rows * tiling->pitch * sf_dtype_bytes(tiling->result_dtype));
}

/* The largest tile that the result fills, and that leaves no processor idle; else the smallest. */
static bool choose_tile(const sf_tile_problem *problem, sf_tiling *tiling) {
  const sf_tile_shape *shape = &problem->shape;
  bool is_found = false;
  for (int i = 0; i < SF_COUNT(tiles); i++) {
    sf_tiling tried = *tiling;
    tried.rows = (uint16_t)tiles[i].rows;
    tried.columns = (uint16_t)(tiles[i].width / sf_planes_of(problem->combination));
    tried.pitch = tried.columns + PITCH_PADDING;
    tried.finishers = (uint16_t)(32 * tiles[i].warps);
    tried.knobs[WARPS] = (uint8_t)tiles[i].warps;
    tried.knobs[STAGES] = (uint8_t)tiles[i].stages;
    if (tried.columns < NARROWEST_PLANE || tried.columns % problem->column_group ||
        shared_bytes(&tried) > problem->machine->shared_per_block)
      continue;
    *tiling = tried;
    is_found = true;
    if (2 * shape->rows > tried.rows && 2 * shape->columns > tried.columns &&
        sf_tile_count(shape, &tried) >= problem->machine->processors)
      break;
  }
  return is_found;
}

/* Only sm_90 was timed. Elsewhere the figures err on the library's side. */
static double expected_time(const sf_machine *machine) {
  int family = machine->arch / 10;
  return family == 8 || family == 12 ? 1.4 : family == 9 ? 2 : 5;
}

/* With the library's as 1; or 0 if the library is at no loss. On Hopper, it reads rows that are not
 * aligned to 16 bytes in smaller pieces, and single elements at half the speed of a copy and this.
 */
static double time_beside_misaligned(const sf_tile_problem *problem) {
  enum { SHORTEST_DEPTH = 128, FEWEST_LINES = 8, MANY_ROWS = 256 };
  const sf_tile_shape *shape = &problem->shape;
  int64_t bits = 0;
  if (problem->machine->arch != 90 || !sf_is_half(problem->operand_dtype) ||
      shape->products[0].depth < SHORTEST_DEPTH ||
      sf_min(shape->rows, shape->columns) < FEWEST_LINES)
    return 0;
  for (int number = 0; number < SF_TILE_OPERANDS; number++) {
    sf_repacking r = repacking_of(problem, number);
    if (r.end_piece && r.element_stride == 1) bits |= (intptr_t)r.from | 2 * r.row_stride;
  }
  return bits & 2 ? 0.7 : bits % PIECE && shape->rows >= MANY_ROWS ? 1 : 0;
}

static double choose(const sf_tile_problem *problem, sf_tiling *tiling) {
  const sf_tile_shape *shape = &problem->shape;
  bool is_tf32 = problem->operand_dtype == SF_FLOAT32 && problem->allows_tf32;
  if (!problem->machine->is_cuda || problem->machine->arch < OLDEST_ARCH ||
      !(sf_is_half(problem->operand_dtype) || is_tf32) ||
      sf_max(shape->products[0].depth, shape->products[1].depth) > LONGEST_DEPTH ||
      !choose_tile(problem, tiling) || sf_tile_count(shape, tiling) > INT32_MAX)
    return 0;
  for (int number = 0; number < SF_TILE_OPERANDS; number++)
    if (sf_has_tile_operand(problem, number))
      tiling->knobs[TRANSPOSED] |= is_transposed(shape, number) << number;
  tiling->knobs[IS_SPLIT] = splits_of(problem, tiling) > 1;
  int extra_launches = tiling->knobs[IS_SPLIT] + (repacked_pieces(problem) > 0);
  double time = time_beside_misaligned(problem);
  return time ? time : expected_time(problem->machine) + extra_launches;
}

static int64_t scratch_bytes(const sf_tile_problem *problem, const sf_tiling *tiling) {
  int64_t sums = sf_tile_count(&problem->shape, tiling) * sf_planes_of(tiling->combination) *
                 tiling->rows * tiling->columns * splits_of(problem, tiling);
  return repacked_pieces(problem) * PIECE + tiling->knobs[IS_SPLIT] * sums * (int64_t)sizeof(float);
}

static sf_tile_operand repacked(const sf_repacking *r, int64_t each, bool across) {
  int64_t pitch = r->row_pieces * each;
  return (sf_tile_operand){r->to, across ? 1 : pitch, across ? pitch : 1,
                           r->batch_stride ? r->rows * pitch : 0};
}

static sf_status prepare(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                         sf_loop_call *out_call, sf_error *err) {
  (void)err;
  sf_mma_call call = {problem->shape, .splits = splits_of(problem, tiling)};
  int64_t pieces = 0, count = sf_tile_count(&problem->shape, tiling);
  for (int number = 0; number < SF_TILE_OPERANDS && !out_call->is_dry; number++) {
    sf_repacking *r = &call.repackings[number];
    sf_tile_product *product = &call.shape.products[number / 2];
    *r = repacking_of(problem, number);
    if (!r->end_piece) continue;
    r->to = (char *)scratch + pieces * PIECE;
    r->first_piece = pieces;
    r->end_piece = pieces += r->end_piece;
    *(number % 2 ? &product->right : &product->left) = repacked(
        r, PIECE / sf_dtype_bytes(problem->operand_dtype), is_transposed(&problem->shape, number));
  }
  if (tiling->knobs[IS_SPLIT] && !out_call->is_dry)
    call.partial_sums = (char *)scratch + pieces * PIECE;
  sf_launch *launches = out_call->launches;
  launches[REPACK] = (sf_launch){.blocks = sf_ceildiv(repacked_pieces(problem), SF_REPACK_THREADS),
                                 .threads = {SF_REPACK_THREADS, 1, 1}};
  launches[MULTIPLY] = launches[JOIN] = (sf_launch){.blocks = count * call.splits,
                                                    .threads = {tiling->finishers, 1, 1},
                                                    .shared_bytes = (size_t)shared_bytes(tiling)};
  launches[JOIN].blocks = tiling->knobs[IS_SPLIT] * count;
  out_call->params_bytes = sizeof call;
  memcpy(out_call->params, &call, sizeof call);
  return SF_OK;
}

const sf_main_loop sf_mma_loop = {.name = "mma",
                                  .entry_count = 3,
                                  .knobs = {"WARPS", "STAGES", "TRANSPOSED", "IS_SPLIT"},
                                  .choose = choose,
                                  .scratch_bytes = scratch_bytes,
                                  .prepare = prepare};
