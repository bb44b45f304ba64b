/* shrink.h: making a failing case small, by edits to its text. */
#ifndef SF_DIFFERENTIAL_SHRINK_H
#define SF_DIFFERENTIAL_SHRINK_H

#include "compare.h"

/* compare_case in a process of its own, so that a crash or a hang is a finding too. */
finding compare_apart(const char *text, unsigned targets, tally *counts, bool is_quiet);

/* A case that fails in the same way, with its finding. Stops trying after `seconds`. */
const char *shrink(sf_arena *arena, const char *text, finding *found, int seconds);

/* Memory that forked processes share. */
void *shared_memory(size_t bytes);

/* Ends this process if the case that it now starts takes too long. */
void start_watchdog(void);

#endif
