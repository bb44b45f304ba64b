/* The one class of each kernel that is right for every call: it joins and reorders no axes, and
 * assumes nothing of strides, alignment or emptiness. */
#include "kernel/classes/classes.h"

static int64_t append_level(sf_geometry *g, sf_levels level) {
  int first = g->count;
  int64_t size = 1;
  SF_EACH_BIT (axis, sf_level_axes(g->kernel, level)) {
    g->dimensions[g->count++] = (sf_dimension){g->extents[axis], g->strides[axis], 1U << axis};
    size *= g->extents[axis];
  }
  if (g->count == first) g->dimensions[g->count++] = (sf_dimension){1, sf_no_strides, 0};
  return size;
}

void sf_arrange_generally(sf_geometry *g) {
  g->inner_level = sf_deepest_level(g->kernel);
  g->count = g->first_middle = 0;
  g->outer_size = 1;
  for (sf_levels level = SF_KEPT; level < g->inner_level; level <<= 1) {
    g->first_middle = g->count;
    g->outer_size *= append_level(g, level);
  }
  g->first_inner = g->count;
  g->inner_size = append_level(g, g->inner_level);
}

void sf_general_class(const sf_kernel *kernel, const sf_machine *machine, sf_class *out_class) {
  enum { TYPICAL_EXTENT = 1024 };
  sf_geometry g = {.kernel = kernel, .machine = machine, .workers = 1};
  for (int axis = 0; axis < kernel->axis_count; axis++) g.extents[axis] = 1;
  sf_arrange_generally(&g);
  g.outer_size = g.inner_size = TYPICAL_EXTENT;
  *out_class = (sf_class){.count = (uint8_t)g.count,
                          .first_middle = (uint8_t)g.first_middle,
                          .first_inner = (uint8_t)g.first_inner,
                          .inner_level = (uint8_t)g.inner_level,
                          .is_wide = true,
                          .is_empty = true,
                          .lanes = 1};
  sf_classify_strides(&g, out_class);
  if (sf_classify_nested(&g, out_class))
    out_class->scheduler = SF_SCHEDULER_NESTED;
  else if (sf_classify_scan(&g, out_class))
    out_class->scheduler = SF_SCHEDULER_SCAN;
  else if (sf_classify_pointwise(&g, out_class))
    out_class->scheduler = SF_SCHEDULER_POINTWISE;
  else if (sf_classify_split(&g, out_class))
    out_class->scheduler = SF_SCHEDULER_SPLIT;
}
