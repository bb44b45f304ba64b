#include "detours.h"

#include "kernel/classes/classes.h"

static variants chosen;

void choose_variants(variants wanted) { chosen = wanted; }

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_sf_classify(sf_geometry *geometry, sf_class *out_class);

void __wrap_sf_classify(sf_geometry *geometry, sf_class *out_class) {
  __real_sf_classify(geometry, out_class);
  /* NOLINTEND(bugprone-reserved-identifier) */
  if (chosen == LONG_VARIANTS && out_class->scheduler == SF_SCHEDULER_ROWS)
    sf_classify_from(SF_SCHEDULER_ROWS + 1, geometry, out_class);
  if (chosen == LONG_VARIANTS && out_class->scheduler == SF_SCHEDULER_NESTED &&
      !out_class->is_empty)
    out_class->mode |=
        SF_LONG_NESTED | (geometry->outer_size % 3 ? SF_SHARES_REDUCED : SF_SHARES_NESTED);
  out_class->is_wide |= chosen == WIDE_VARIANTS;
  if (chosen != GENERAL_VARIANTS) return;
  sf_general_class(geometry->kernel, geometry->machine, out_class);
  sf_arrange_generally(geometry);
}
