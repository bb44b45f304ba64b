#include "detours.h"

#include "schedule/auto/auto.h"

static variants chosen;

void choose_variants(variants wanted) { chosen = wanted; }

/* Asks the schedulers after the one that took the call. */
static void pass_on(sf_geometry *geometry, sf_class *class) {
  int next = class->scheduler + 1;
  sf_collapse(geometry, class);
  class->scheduler = (uint8_t)next;
  while (!sf_scheduler_of(class)->classify(geometry, class)) class->scheduler++;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_sf_classify(sf_geometry *geometry, sf_class *out_class);

void __wrap_sf_classify(sf_geometry *geometry, sf_class *out_class) {
  __real_sf_classify(geometry, out_class);
  /* NOLINTEND(bugprone-reserved-identifier) */
  if (chosen == LONG_VARIANTS && sf_scheduler_of(out_class) == &sf_row_scheduler)
    pass_on(geometry, out_class);
  out_class->is_wide |= chosen == WIDE_VARIANTS;
  if (chosen != GENERAL_VARIANTS) return;
  sf_general_class(geometry->kernel, geometry->machine, out_class);
  sf_arrange_generally(geometry);
}
