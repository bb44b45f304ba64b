/* lower.h: from a schedule to the loop IR of its launches. */
#ifndef SF_LOWER_H
#define SF_LOWER_H

#include "lower/ir.h"

typedef struct {
  SF_LIST(sf_ir *) launches;
  sf_sym scratch_bytes; /* global memory that they share */
} sf_lowered;

sf_status sf_lower(sf_schedule *s, const sf_order *order, sf_lowered *out_lowered, sf_error *err);

#endif
