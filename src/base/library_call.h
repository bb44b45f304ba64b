/* library_call.h: a product as a step of a program. It is plain data. */
#ifndef SF_LIBRARY_CALL_H
#define SF_LIBRARY_CALL_H

#include "base/score.h"
#include "shapefuse/products.h"

/* The slots of the three kinds of matmul. */
enum { SF_LEFT, SF_RIGHT, SF_BIAS, SF_LEFT_SCALE, SF_RIGHT_SCALE, SF_OFFSETS = SF_BIAS };
enum { SF_SORTED_VALUES, SF_SORTED_PLACES }; /* the results of a sort */

static inline bool sf_is_matmul(sf_op op) {
  return op == SF_OP_MATMUL || op == SF_OP_SCALED_MATMUL || op == SF_OP_GROUPED_MATMUL;
}

static inline bool sf_adds_bias(const sf_product *matmul) {
  return matmul->op != SF_OP_GROUPED_MATMUL && matmul->operands >> SF_BIAS & 1;
}

typedef struct {
  sf_product product;
  sf_library library;
  /* A bit for each operand that the library can use where it lies only in some runs. A copy of each
   * follows the operands, and takes its place unless the copy's last size is 0. */
  uint32_t copies;
  /* Of attention that can be generated, or NULL. Its operands follow the value, and all have four
   * axes. In an image, the step's family has it instead. */
  const sf_score *score;
} sf_library_call;

#endif
