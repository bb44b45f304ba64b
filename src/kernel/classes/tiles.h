/* tiles.h: the class of a kernel that finishes the tiles of a matmul.
 *
 * Its dimensions are the batch's, the rows' and the columns', in that order. In a form that reads
 * a tile, only the origin counts: it becomes the distance from the point's own element. */
#ifndef SF_CLASSES_TILES_H
#define SF_CLASSES_TILES_H

#include "kernel/classes/classes.h"

/* Of the vectors in the source of a CPU kernel that has none of its own. */
enum { SF_SCALAR_LANES = 4 };

enum { SF_MAX_TILE_AXES = SF_MAX_AXES / 2 };
enum { SF_BATCH, SF_ROWS, SF_COLUMNS, SF_SIDES };

/* Modes: how many partial results a reduction has for each of its own. */
enum { SF_FEW_TILES, SF_MANY_TILES, SF_ONE_TILE, SF_VERY_MANY_TILES };

/* The result as the kernel's forms address it, and the part of it that they read. */
typedef struct {
  int64_t sizes[SF_SIDES], strides[SF_SIDES]; /* no size is 0 */
  bool may_pair;                              /* one product may become two planes */

  int64_t covered[SF_SIDES];
  int64_t second_column; /* where that second plane starts, or 0 */
  int64_t column_group;  /* no read leaves its group of this many columns */
} sf_tile_domain;

/* Arranges the dimensions, and fills in the rest of the domain. False if the kernel does not meet
 * each element once, in its own tile. */
bool sf_arrange_on_tiles(sf_geometry *g, sf_tile_domain *domain, sf_class *out_class);
/* Completes the class once it has its tiling. False if the kernel cannot take that. */
bool sf_classify_tiles(sf_geometry *g, const sf_tile_domain *domain, sf_class *class);
/* For a kernel that only stores the tiles: the class that is right for every call. */
void sf_arrange_tiles_generally(sf_geometry *g, sf_class *out_class);

/* The maximum or the minimum, if that of each row is all that an arranged kernel takes from its
 * columns. Otherwise a copy. */
sf_op sf_sole_extreme(const sf_geometry *g, const sf_class *class);
/* For the nth load of a kind under one mask: the nth under the opposite mask, or none. */
int sf_twin_load(const sf_kernel *kernel, int load);
/* About how many instructions a kernel spends on a point. */
int sf_finish_cost(const sf_kernel *kernel);

/* prologue.c */

/* Returns the lanes of a run, or 0 if this call cannot have the prologue. */
int sf_arrange_prologue(sf_geometry *g);
/* The form that holds the packed weights, whose loads a main loop may do itself; or -1. */
int sf_staged_form(const sf_kernel *kernel);
/* The bytes of that form for each lane of a run, if a column's runs follow one another; or 0. */
int sf_staged_lane_bytes(const sf_geometry *g);
void sf_prologue_class(const sf_kernel *kernel, const sf_machine *machine, int lanes,
                       sf_class *out_class);

#endif
