/* legality.h: what legality.c asks of loops. */
#ifndef SF_LEGALITY_H
#define SF_LEGALITY_H

#include "schedule/schedule.h"

/* NULL, or what is wrong with a stage's loops. Adds the limits on their extents. */
const char *sf_check_nest(sf_schedule *s, const sf_stage *stage);
bool sf_is_peeled(const sf_schedule *s, const sf_nest *nest);

#endif
