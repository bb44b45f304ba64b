#include "schedule/auto/auto.h"

#define SF_SCHEDULER(id, stem, name) sf_schedule_##stem,
void sf_run_scheduler(sf_schedule *s) {
  static void (*const schedulers[])(sf_schedule *) = {SF_SCHEDULERS(SF_SCHEDULER)};
  schedulers[s->class->scheduler](s);
}
