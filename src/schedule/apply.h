/* apply.h: what the parts of the primitives' interpreter share.
 *
 * Its functions return NULL, or else why a primitive cannot be applied. The loops and stages that a
 * primitive names exist, and `size` is its text, if that is a size. */
#ifndef SF_SCHEDULE_APPLY_H
#define SF_SCHEDULE_APPLY_H

#include "schedule/schedule.h"

/* loops.c */
const char *sf_apply_to_loops(sf_schedule *s, sf_primitive *p, sf_sym size);

/* stages.c */
void sf_add_first_stages(sf_schedule *s);
const char *sf_apply_to_stages(sf_schedule *s, sf_primitive *p, sf_sym size);

/* stated_class.c: records the class's assumptions. */
void sf_record_class(sf_schedule *s);

#endif
