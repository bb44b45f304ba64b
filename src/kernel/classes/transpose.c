/* Pointwise kernels in which some loads are contiguous along another dimension than the stores.
 * That dimension is moved next to the innermost. */
#include "kernel/classes/classes.h"

enum { SHORTEST_SIDE = 12, MOST_TILE_BYTES = 40 << 10 };

static bool is_across(const sf_geometry *g, int form, int dimension) {
  int64_t along_stores = g->dimensions[g->count - 1].strides[form];
  return g->kernel->forms.items[form].use == SF_FORM_LOAD &&
         !g->kernel->forms.items[form].is_indirect && g->dimensions[dimension].strides[form] == 1 &&
         along_stores != 0 && along_stores != 1;
}

/* The dimension along which the most bytes are read across the stores, or -1. */
static int find_cross_dimension(const sf_geometry *g) {
  int best = -1;
  int64_t most = g->inner_size / 4;
  for (int d = 0; d < g->count - 1; d++) {
    int64_t bytes = 0;
    for (int f = 0; f < g->kernel->forms.count; f++)
      if (is_across(g, f, d)) bytes += sf_form_bytes(g, f);
    if (bytes > most && g->dimensions[d].extent >= SHORTEST_SIDE) most = bytes, best = d;
  }
  return best;
}

static void use_one_lane(const sf_geometry *g, sf_class *class) {
  class->lanes = 1;
  class->divisible = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) class->forms[f].aligned = false;
}

bool sf_classify_transpose(sf_geometry *g, sf_class *class) {
  int last = g->count - 1, cross = last - 1;
  if (g->kernel->reduces || g->kernel->is_scatter || class->is_empty ||
      g->dimensions[last].extent < SHORTEST_SIDE)
    return false;
  int found = find_cross_dimension(g);
  if (found < 0) return false;
  sf_move_dimension(g, found, cross);
  sf_classify_strides(g, class);
  sf_choose_vectors(g, last, false, class);
  if (g->machine->is_cuda && !class->divisible) use_one_lane(g, class);

  int64_t tiled_bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (!is_across(g, f, cross)) continue;
    tiled_bytes +=
        (int64_t)SF_TILE_SIDE * SF_TILE_SIDE * sf_dtype_bytes(g->kernel->forms.items[f].dtype);
    if (tiled_bytes > MOST_TILE_BYTES) break;
    class->forms[f].unit = 1U << cross;
    class->forms[f].aligned = g->machine->is_cuda && sf_is_aligned(g, f, cross, class->lanes);
  }
  return true;
}
