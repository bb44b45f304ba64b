/* spawn.h: running another program, with no shell and no fork. */
#ifndef SF_SPAWN_H
#define SF_SPAWN_H

#include "base/base.h"

typedef struct {
  enum { SF_SUCCEEDED, SF_FAILED, SF_TIMED_OUT, SF_INTERRUPTED, SF_NOT_STARTED } outcome;
  int cause;      /* the errno, if it did not start */
  char log[1500]; /* the start of what it printed */
} sf_spawned;

/* Runs the program at arguments[0] with TMPDIR set to `temporary`. After `seconds`, kills it and
 * all that it started. */
void sf_spawn(char *const *arguments, const char *temporary, double seconds, sf_spawned *out);

#endif
