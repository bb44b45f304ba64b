#include "schedule/auto/auto.h"

/* A kernel that is scheduled by hand carries its list. */
void sf_schedule_user(sf_schedule *s) {
  sf_primitive_list list = {.arena = s->arena};
  if (sf_read_primitives(&list, s->kernel->schedule, &s->error) == SF_OK)
    sf_apply_list(s, &list, 0);
}

#define SF_SCHEDULER(id, stem, name) sf_schedule_##stem,
void sf_run_scheduler(sf_schedule *s) {
  static void (*const schedulers[])(sf_schedule *) = {SF_ALL_SCHEDULERS(SF_SCHEDULER)};
  schedulers[s->class->scheduler](s);
}
