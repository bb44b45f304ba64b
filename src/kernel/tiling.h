/* tiling.h: the part of a class that says how a matmul is cut into tiles. */
#ifndef SF_TILING_H
#define SF_TILING_H

#include <stdint.h>

enum { SF_MAX_KNOBS = 12 };

/* Code is made for each different one, so it holds no size of a call. */
typedef struct {
  /* Of a tile. On a GPU they are powers of two, with a row or more for each warp of finishers
   * and an element or more for each finisher. On a CPU the columns are a multiple of 16. */
  uint16_t rows, columns;
  uint16_t pitch;     /* the elements from one row of a finished tile to the next */
  uint16_t finishers; /* the threads that run the epilogue, in whole warps; 1 on a CPU */
  uint8_t loop;       /* a position in SF_MAIN_LOOPS */
  uint8_t combination, operand_dtype, result_dtype, has_bias;
  uint8_t knobs[SF_MAX_KNOBS];            /* the main loop's own */
  uint8_t prologue_parts, prologue_lanes; /* 0 without one */
  uint8_t right_dtype, grouping;
  uint8_t has_row_window; /* a tile may start at any row: see tile_params.h */
  uint8_t thinning;       /* a tile spans this many times its columns, or 0: see tile_params.h */
  uint8_t unused;
} sf_tiling;

/* How one or two matmuls and the kernel after them run as one. */
typedef struct {
  int combination; /* as in tile_params.h */
  unsigned kept;   /* a bit for each result that is stored as well */
  double factor;
} sf_fusion;

static inline int sf_fused_steps(const sf_fusion *fusion) { return fusion->combination ? 3 : 2; }

#endif
