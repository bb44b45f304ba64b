/* library_call.h: a product as a step of a program. It is plain data. */
#ifndef SF_LIBRARY_CALL_H
#define SF_LIBRARY_CALL_H

#include "shapefuse/products.h"

typedef struct {
  sf_product product;
  sf_library library;
  /* A bit for each operand that the library can use where it lies only in some runs. A copy of each
   * follows the operands, and takes its place unless the copy's last size is 0. */
  uint32_t copies;
} sf_library_call;

#endif
