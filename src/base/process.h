/* process.h: what the whole process shares: one lock, its settings and its cores. */
#ifndef SF_PROCESS_H
#define SF_PROCESS_H

#include "base/base.h"

/* Guards the library's global tables. It is not recursive, and a forked child finds it free. */
void sf_lock(void);
void sf_unlock(void);
/* With the lock held: gives it up until some thread calls sf_announce. May return early. */
void sf_await(void);
void sf_announce(void);

/* Rises in the child at each fork, and is never 0. State that records an older one is inherited. */
int sf_generation(void);
/* Whether the calling thread is the one that came through a fork. */
bool sf_thread_was_forked(void);

/* An environment variable, or NULL if it is unset or empty. */
const char *sf_setting(const char *name);
/* One that holds a number, 0 or more. */
sf_status sf_number_setting(const char *name, double otherwise, double *out_value, sf_error *err);

/* On a clock that never goes back. */
double sf_seconds(void);

/* The cores that the process may run on. */
int sf_core_count(void);

#endif
