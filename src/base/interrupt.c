#include "base/interrupt.h"

#include "base/process.h"
#include "shapefuse/system.h"

typedef bool interrupt_check(void);

static _Atomic(interrupt_check *) installed;
static _Thread_local sf_interrupt *heeded;

void sf_set_interrupt_check(bool (*should_stop)(void)) { installed = should_stop; }

void sf_heed(sf_interrupt *interrupt) { heeded = interrupt; }

bool sf_is_interrupted(void) {
  sf_interrupt *own = heeded;
  interrupt_check *should_stop = installed;
  if (!own) return false;
  if (own->is_raised || !should_stop || !pthread_equal(own->caller, pthread_self()) ||
      sf_seconds() < own->next_ask)
    return own->is_raised;
  own->is_raised = should_stop();
  own->next_ask = sf_seconds() + 0.05;
  heeded = own; /* the check may itself have built something */
  return own->is_raised;
}
