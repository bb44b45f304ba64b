/* epilogues.h: the kernels that finish a generated matmul's tiles. */
#ifndef SF_EPILOGUES_H
#define SF_EPILOGUES_H

#include "base/machine.h"
#include "fuse/plan.h"

/* Gives each matmul that can be generated the kernel that stores its tiles. With `may_fuse`, it
 * also moves matmuls to just before the group that first reads them, and gives the first of them
 * that group as an epilogue. A group that only computes a matmul's right operand moves along, as
 * its prologue. The steps stay right by themselves, so each call can choose. */
void sf_plan_epilogues(sf_arena *arena, const sf_graph *graph, const sf_machine *machine,
                       bool may_fuse, sf_plan *plan);

/* tile_kernel.c */

/* The results of one or two matmuls that a group reads. */
typedef struct {
  int count, buffers[2];
  bool is_kept[2];  /* something else reads it too */
  bool has_bias[2]; /* which rules out scaling it */
} sf_tile_sources;

/* The group, reading those results from tiles; NULL if it cannot. It may swap the sources. */
sf_group *sf_group_on_tiles(sf_arena *arena, sf_env *env, const sf_group *group,
                            sf_tile_sources *sources, sf_fusion *out_fusion);
/* Copies tiles to a buffer of rank 2 or 3. */
sf_group *sf_storing_group(sf_arena *arena, const sf_graph *graph, const sf_plan *plan, int buffer);

/* prologue_kernel.c */

/* The group, giving runs of the operand that it stores at this location; NULL if it cannot. */
sf_group *sf_group_as_prologue(sf_arena *arena, sf_env *env, const sf_group *group,
                               const sf_node *operand, const sf_location *location);

#endif
