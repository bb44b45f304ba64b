/* The calls that record primitives for a kernel. */
#include "schedule/user/tensors.h"

const sf_primitive_list *sf_recorded_primitives(const sf_sched *sched) { return &sched->recorded; }

sf_status sf_sched_record(sf_sched *sched, sf_primitive *primitive, sf_error *err) {
  SF_SCHEDULING(sched, err, sf_append_primitive(&sched->recorded, primitive, err));
}

sf_status sf_sched_read(sf_sched *sched, const char *text, sf_error *err) {
  if (!text) return sf_fail(err, SF_ERR_INVALID, "sf_sched_read got NULL. Pass it text.");
  SF_SCHEDULING(sched, err, sf_read_primitives(&sched->recorded, text, err));
}
