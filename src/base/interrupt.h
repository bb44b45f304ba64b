/* interrupt.h: stopping a build when the program that embeds the library asks. */
#ifndef SF_INTERRUPT_H
#define SF_INTERRUPT_H

#include "base/base.h"

#include <pthread.h>

/* What the threads that work on one call share. Only the caller's asks the embedding program. */
typedef struct {
  pthread_t caller;
  double next_ask; /* asking may wait for a lock, such as Python's */
  _Atomic bool is_raised;
} sf_interrupt;

/* Makes this thread's work part of that call, or with NULL of none. */
void sf_heed(sf_interrupt *interrupt);
bool sf_is_interrupted(void);

#define sf_interrupted(err) sf_fail(err, SF_ERR_INTERRUPTED, "the build was interrupted")

#endif
