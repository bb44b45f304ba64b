/* tiles.h: generated matmuls. A main loop computes tiles, and a fused kernel finishes each.
 *
 * A main loop has a half here, which runs on every call and needs no compiler, and a text in
 * codegen/tiles. The text follows tile_params.h, the epilogue and these definitions:
 *
 *     sf_operand, sf_result                 the element types
 *     SF_OPERAND_bf16, SF_RESULT_f32, ...   defined for those two
 *     SF_WIDEN(x), SF_WIDEN_RESULT(x)       to sf_sum, which is f32, f64 or i32
 *     SF_WIDEN_RIGHT(x), SF_RIGHT_f8e5m2    the same for the right operand, whose type may differ
 *     SF_MULTIPLY_ADD(a, b, c)              in sf_sum
 *     SF_ROUND(x)                           from sf_sum to sf_result
 *     SF_TILE_ROWS, SF_TILE_COLUMNS, SF_TILE_PITCH, SF_FINISHERS, SF_PLANES
 *     SF_COMBINATION, SF_HAS_BIAS           the latter has a bit for each product
 *     SF_GROUPING, SF_HAS_SCALES
 *     SF_PROLOGUE_PARTS, SF_PROLOGUE_LANES  0 without a prologue
 *     SF_<KNOB>                             for each of its knobs
 *     SF_ENTRY_0, SF_ENTRY_1, ...           the names of its entry points
 *
 * Every entry takes a struct of the loop's own parameters, with `sf_finish_params finish` right
 * after their `params_bytes`, and then any `sf_unpack_params unpack[SF_PLANES]`. */
#ifndef SF_TILES_H
#define SF_TILES_H

#include "device/target.h"
#include "kernel/geometry.h"
#include "runtime/tiles/prelude/cpu_blocking.h"
#include "runtime/tiles/prelude/tile_params.h"

/* The first that takes a problem gets it. The last takes any single product. */
#define SF_MAIN_LOOPS(X)                                                                           \
  X(unpacking) X(skinny) X(wgmma) X(mma) X(dots) X(axpy) X(stencil) X(packed) X(general)

typedef struct {
  const sf_machine *machine;
  int workers; /* CPU threads */
  sf_tile_shape shape;
  int combination;
  sf_dtype operand_dtype, result_dtype;
  sf_dtype right_dtype; /* differs from operand_dtype only among 8-bit floats */
  int grouping;
  int has_bias;                       /* a bit for each product */
  int prologue_parts, prologue_lanes; /* the most lanes that it can take */
  int64_t prologue_segments[2];       /* for each plane, the extent of its last axis */
  int staged_lane_bytes;              /* if not 0, `right` is what the prologue lets a loop stage */
  bool may_fault;                     /* the prologue or the epilogue checks values */
  int changing_rights;                /* a bit for each that a kernel of the run may write */
  bool is_first;                      /* no kernel of the run comes before it */
  bool has_windows;                   /* they stand in for the strides of the right operand */
  sf_windows windows;
  bool allows_tf32, allows_fast_sums;
  int column_group; /* a tile's columns must be a multiple of this */
  bool reduces;     /* the epilogue does */
  int extreme;      /* that the epilogue keeps of a row */
  int finish_cost;  /* about how many instructions the epilogue spends on an element */
} sf_tile_problem;

enum { SF_MAX_LOOP_ENTRIES = 3, SF_MAX_LOOP_PARAMS = 1280 };

typedef struct {
  /* The caller sets their streams and parameters. One with no blocks is left out. */
  sf_launch launches[SF_MAX_LOOP_ENTRIES];
  size_t params_bytes; /* a multiple of 8 */
  size_t alignment;    /* of the whole struct, if more than 8 */
  bool is_dry;         /* given: only the launches are wanted, and no address is real */
  _Alignas(64) char params[SF_MAX_LOOP_PARAMS];
} sf_loop_call;

typedef struct {
  const char *name;
  int entry_count;
  bool follows; /* for every entry, as in an sf_launch */
  bool takes_prologues, takes_windows;
  bool takes_bytes, takes_groups;  /* 8-bit operands, with their scales; any grouping */
  const char *knobs[SF_MAX_KNOBS]; /* their names in the text, less "SF_" */
  /* Sets the tile's figures and the knobs. Returns the time that it expects for the bare product,
   * with a library's as 1, or 0 to leave the problem to the next. */
  double (*choose)(const sf_tile_problem *problem, sf_tiling *tiling);
  /* Global memory for one call, which starts with any contents. May be NULL. */
  int64_t (*scratch_bytes)(const sf_tile_problem *problem, const sf_tiling *tiling);
  /* `out_call` starts with its launches and sizes zero. */
  sf_status (*prepare)(const sf_tile_problem *problem, const sf_tiling *tiling, void *scratch,
                       sf_loop_call *out_call, sf_error *err);
} sf_main_loop;

#define SF_DECLARE_LOOP(stem) extern const sf_main_loop sf_##stem##_loop;
SF_MAIN_LOOPS(SF_DECLARE_LOOP)

const sf_main_loop *sf_main_loop_of(const sf_tiling *tiling);
/* A bit for each loop that SHAPEFUSE_MAIN_LOOPS allows. */
sf_status sf_allowed_loops(uint32_t *out_loops, sf_error *err);
bool sf_may_use_wgmma(const sf_machine *machine, uint32_t allowed);
/* Asks those loops in turn, and then the last. Returns as their `choose` does. */
double sf_choose_tiling(const sf_tile_problem *problem, uint32_t allowed, sf_tiling *out_tiling);

/* Has a problem read what this kernel copies into its right operand, which has so many matrices and
 * columns. False if their axes do not line up. */
bool sf_read_through_windows(const sf_geometry *copy, int64_t batch, int64_t columns,
                             sf_tile_problem *problem);

/* The elements from the first that they read to the last. */
int64_t sf_windows_reach(const sf_windows *windows);

/* A multiple of 256. */
static inline int64_t sf_loop_scratch_bytes(const sf_tile_problem *problem,
                                            const sf_tiling *tiling) {
  const sf_main_loop *loop = sf_main_loop_of(tiling);
  return loop->scratch_bytes ? sf_ceildiv(loop->scratch_bytes(problem, tiling), 256) * 256 : 0;
}

static inline int sf_planes_of(int combination) { return combination == SF_PAIRED ? 2 : 1; }

/* Operands are numbered left, right, left, right. A pair has one left operand. */
enum { SF_TILE_OPERANDS = 4 };

static inline bool sf_has_tile_operand(const sf_tile_problem *problem, int number) {
  return number < 2 || problem->combination == SF_SUMMED ||
         (problem->combination == SF_PAIRED && number == 3);
}

static inline const sf_tile_operand *sf_tile_operand_of(const sf_tile_shape *shape, int number) {
  const sf_tile_product *product = &shape->products[number / 2];
  return number % 2 ? &product->right : &product->left;
}

static inline int64_t sf_lines_of(const sf_tile_shape *shape, int number) {
  return number % 2 ? shape->columns : shape->rows;
}

static inline int64_t sf_tile_count(const sf_tile_shape *shape, const sf_tiling *tiling) {
  return shape->batch * sf_ceildiv(shape->rows, tiling->rows) *
         sf_ceildiv(shape->columns, tiling->columns);
}

#endif
