/* stencils.h: a GPU's pointwise kernels in which a thread keeps its place, and goes through the
 * planes or slides down a column: pooling, padding, resampling and short convolutions. */
#ifndef SF_STENCILS_H
#define SF_STENCILS_H

#include "kernel/classes/classes.h"

static inline bool sf_has_indirect_form(const sf_kernel *kernel) {
  for (int f = 0; f < kernel->forms.count; f++)
    if (kernel->forms.items[f].is_indirect) return true;
  return false;
}

/* The loads that look their places up by coordinates alone. */
int sf_count_coordinate_loads(const sf_kernel *kernel);

/* Whether the outermost dimension plays no part in the indices and masks of loads. */
bool sf_has_alike_planes(const sf_geometry *g);

/* False, with the class unchanged, for any other kernel. */
bool sf_classify_stencil(const sf_geometry *g, sf_class *class);

#endif
