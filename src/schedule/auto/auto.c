/* The schedulers, in the order in which they are asked. */
#include "schedule/auto/auto.h"

static const sf_scheduler *const schedulers[] = {&sf_user_scheduler,      &sf_scan_scheduler,
                                                 &sf_transpose_scheduler, &sf_pointwise_scheduler,
                                                 &sf_cpu_row_scheduler,   &sf_narrow_row_scheduler,
                                                 &sf_row_scheduler,       &sf_long_row_scheduler,
                                                 &sf_column_scheduler,    &sf_split_scheduler};

void sf_classify(sf_geometry *geometry, sf_class *out_class) {
  sf_collapse(geometry, out_class);
  while (!schedulers[out_class->scheduler]->classify(geometry, out_class)) out_class->scheduler++;
}

const sf_scheduler *sf_scheduler_of(const sf_class *class) { return schedulers[class->scheduler]; }
