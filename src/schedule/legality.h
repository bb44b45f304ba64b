/* legality.h: what legality.c asks of loops. */
#ifndef SF_LEGALITY_H
#define SF_LEGALITY_H

#include "schedule/schedule.h"

/* NULL, or what is wrong with a stage's loops. Adds the limits on their extents. */
const char *sf_check_nest(sf_schedule *s, const sf_stage *stage);
/* Whether two nests visit the same points, each once. */
bool sf_cover_alike(const sf_schedule *s, sf_nest a, sf_nest b);
/* Whether the loops count through their dimensions in row-major order. */
bool sf_runs_in_order(const sf_schedule *s, sf_nest nest);
bool sf_is_peeled(const sf_schedule *s, const sf_nest *nest);

#endif
