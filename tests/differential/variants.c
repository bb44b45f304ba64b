#include "detours.h"

#include "schedule/auto.h"

static variants chosen;

void choose_variants(variants wanted) { chosen = wanted; }

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_sf_classify(sf_geometry *geometry, sf_class *out_class);

void __wrap_sf_classify(sf_geometry *geometry, sf_class *out_class) {
  __real_sf_classify(geometry, out_class);
  /* NOLINTEND(bugprone-reserved-identifier) */
  out_class->is_wide |= chosen == WIDE_VARIANTS;
  if (chosen != GENERAL_VARIANTS) return;
  sf_general_class(geometry->kernel, geometry->machine, out_class);
  sf_arrange_generally(geometry);
}
