/* by_hand.h: giving a plan's kernels the schedules that a user wrote. */
#ifndef SF_BY_HAND_H
#define SF_BY_HAND_H

#include "fuse/plan.h"

/* Sets `schedule` and `assumptions` in each kernel that has one. `env` is that of the plan's sizes.
 * Needs a rescuer. */
sf_status sf_attach_schedules(sf_arena *arena, const sf_sched *sched, const sf_machine *machine,
                              const sf_env *env, sf_plan *plan, sf_error *err);

#endif
