/* argument.h: what a launch passes to a kernel. */
#ifndef SF_ARGUMENT_H
#define SF_ARGUMENT_H

#include "shapefuse/sym.h"

/* Eight bytes that the host works out for each launch. */
typedef struct {
  enum {
    SF_ARG_SIZE,    /* `size` */
    SF_ARG_SCALAR,  /* the call's scalar `ref` */
    SF_ARG_STRIDE,  /* of form `ref` along `dimension` */
    SF_ARG_ORIGIN,  /* of form `ref`, in elements */
    SF_ARG_ADDRESS, /* of form `ref`. This and the later kinds are pointers. */
    SF_ARG_SCRATCH, /* `size` bytes into the variant's global scratch */
    SF_ARG_FAULTS
  } kind;
  enum { SF_AS_IS, SF_AS_MAGIC32, SF_AS_MAGIC64, SF_AS_SHIFT } as; /* for dividing by it */
  int ref, dimension;
  sf_sym size;
} sf_argument;

#endif
