/* wgmma.h: the ways in which Hopper's main loop can lay out a block, and what each costs. */
#ifndef SF_WGMMA_H
#define SF_WGMMA_H

#include "runtime/tiles/tiles.h"

#include "runtime/tiles/prelude/wgmma_params.h"

enum { SF_WARPGROUP = 128, SF_WGMMA_LAYOUTS = 5 };

typedef struct {
  uint8_t left_boxes, right_boxes; /* of a consumer; the latter over all planes */
  uint8_t takes_turns;             /* each consumer has jobs of its own */
  uint8_t helpers;      /* warps that only finish tiles: 3, or a team for each consumer */
  uint8_t splits_depth; /* a second kernel adds up partial sums */
} sf_wgmma_layout;

static inline bool sf_wgmma_runs_on(const sf_machine *machine) {
  return machine->is_cuda && machine->arch == 90;
}

static inline sf_job_divisor sf_divisor_of(int64_t value) {
  unsigned shift = 31;
  while (INT64_C(1) << (shift - 31) < value) shift++;
  uint64_t multiplier = ((UINT64_C(1) << shift) + (uint64_t)value - 1) / (uint64_t)value;
  return (sf_job_divisor){(unsigned)value, (unsigned)multiplier, shift};
}

/* Whether sums move to float32 after each box. */
static inline bool sf_wgmma_promotes(const sf_tile_problem *problem) {
  return sf_is_float8(problem->operand_dtype) && !problem->allows_fast_sums;
}

/* Whether a consumer leaves only a few columns of each tile, which hold its rows' extremes. */
static inline bool sf_wgmma_thins(const sf_tile_problem *problem) {
  return problem->extreme && problem->combination != SF_PAIRED && sf_is_half(problem->result_dtype);
}

/* A job's rows, and its columns in one plane. */
static inline int sf_wgmma_height(const sf_wgmma_layout *layout) {
  return (layout->takes_turns ? 1 : SF_CONSUMERS) * layout->left_boxes * SF_BOX_LINES;
}
static inline int sf_wgmma_width(const sf_tile_problem *problem, const sf_wgmma_layout *layout) {
  return layout->right_boxes * SF_BOX_LINES / sf_planes_of(problem->combination);
}

/* Those worth weighing. Only one depends on the rows, so a layer has six variants at most. */
void sf_wgmma_layouts(const sf_tile_problem *problem, sf_wgmma_layout out[SF_WGMMA_LAYOUTS]);

typedef struct {
  int64_t down, across; /* in one batch and split */
  int64_t splits, count, blocks;
} sf_wgmma_jobs;

sf_wgmma_jobs sf_count_jobs(const sf_tile_problem *problem, const sf_wgmma_layout *layout);
int64_t sf_partial_sum_bytes(const sf_tile_problem *problem, const sf_wgmma_layout *layout);

/* In microseconds. */
typedef struct {
  double bare, with_epilogue;
} sf_wgmma_time;

sf_wgmma_time sf_time_wgmma(const sf_tile_problem *problem, const sf_wgmma_layout *layout);
/* A bare product's time, with cuBLAS's as 1. */
double sf_beside_library(const sf_tile_problem *problem, double time);

#endif
