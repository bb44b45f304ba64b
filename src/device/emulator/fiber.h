/* fiber.h: stacks that take turns on one thread. */
#ifndef SF_FIBER_H
#define SF_FIBER_H

#include "base/base.h"

/* For code that runs on a fiber: the sanitizers cannot follow a change of stack. */
#define SF_ON_FIBER __attribute__((no_sanitize("address", "thread")))

#if defined(__x86_64__) || defined(__aarch64__)
#define SF_HAS_OWN_SWITCH 1
typedef struct {
  void *stack_pointer;
} sf_fiber;
#else
#include <ucontext.h>
typedef ucontext_t sf_fiber;
#endif

/* The first switch to the fiber calls `body`, which must never return. */
void sf_fiber_prepare(sf_fiber *fiber, char *stack, size_t stack_bytes, void (*body)(void));

/* Saves the running code as `from`, and continues `to`. */
void sf_fiber_switch(sf_fiber *from, sf_fiber *to);

#endif
