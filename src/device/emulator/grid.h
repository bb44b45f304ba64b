/* grid.h: runs a CUDA kernel's threads as fibers, one cluster at a time. */
#ifndef SF_GRID_H
#define SF_GRID_H

#include "device/emulator/prelude/emulator_link.h"
#include "device/target.h"

enum { SF_MOST_EMULATED_CLUSTER = 16 };

/* The launch is within CUDA's limits, and its cluster and block sizes are all 1 or more. */
sf_status sf_run_grid(const sf_emulated_kernel *kernel, const sf_launch *launch,
                      int64_t first_block, sf_error *err);

#endif
