/* assumptions.h: what a call needs to know of a schedule by hand.
 *
 * The records hold no pointers, so that a program can be written out with them. */
#ifndef SF_ASSUMPTIONS_H
#define SF_ASSUMPTIONS_H

#include "kernel/geometry.h"
#include "sym/flat.h"

enum { SF_MAX_REQUIREMENT_SLOTS = 1024 };

/* A vector loop whose lanes are neighbours along `dimension`. */
typedef struct {
  int width, dimension;
  uint32_t run;    /* the dimensions whose flat index it is a piece of */
  bool is_regular; /* each piece starts at a multiple of the width */
  uint64_t forms;  /* those that must be aligned for it */
  char name[80];   /* such as "axis 2 of t1" */
} sf_vector_use;

/* A condition on the extents. Its slots are those of the assumptions' code. */
typedef struct {
  int holds, values[4];
  int end;           /* the code runs this far for it */
  char message[320]; /* each {} stands for the next value */
} sf_requirement;

typedef struct sf_assumptions {
  struct {
    /* Primitives state the very class, and a call outside it is scheduled automatically or refused.
     * For tensors' loops it is what holds of every call, and each call's class adds to it. */
    sf_class class;
    bool is_stated, refuses_others;
    int points; /* unless it is stated: the slot that holds how far the longest nest counts */
  } head;
  sf_sym_code *code; /* over the slots that sf_bind_dimensions fills */
  SF_LIST(sf_requirement) requirements;
  SF_LIST(sf_vector_use) vectors;
} sf_assumptions;

/* Arranges a call's dimensions as the stated class has them, or says how the call differs. */
sf_status sf_fit_stated_class(sf_geometry *g, sf_error *err);
/* Whether a call fell in this class because it differs from one that was stated. */
bool sf_breaks_assumptions(const sf_geometry *g, const sf_class *class, sf_error *out_reason);

/* For a call of a kernel that has assumptions: fails on what only its numbers show. */
sf_status sf_check_assumptions(const sf_geometry *g, const sf_class *class, sf_error *err);
sf_status sf_check_vector(const sf_geometry *g, const sf_vector_use *use, sf_error *err);

#endif
