/* ops.h: the primitives. Everything else about an operator derives from this table. */
#ifndef SHAPEFUSE_OPS_H
#define SHAPEFUSE_OPS_H

#include "shapefuse/core.h"

typedef enum {
  SF_POINTWISE = 1, /* each element depends on the operands' elements at the same index */
  SF_VIEW = 2,      /* an index map: moves no data by itself */
  SF_COMMUTES = 4,
  SF_COMPARES = 8, /* the result is bool */
  SF_COSTLY = 16,  /* worth storing rather than computing twice */
  SF_PRODUCT = 32  /* see products.h */
} sf_op_flag;

#define SF_MATH (SF_POINTWISE | SF_COSTLY)

/* Results round or wrap to their dtype after every operator. On bool, add and maximum are "or", mul
 * and minimum are "and", and `not` is logical. maximum and minimum propagate NaN. On integers div
 * truncates and rem takes the dividend's sign; floor_div floors and mod takes the divisor's sign;
 * a zero divisor gives 0 and MIN / -1 wraps. round ties to even. Shifts by a negative count or by
 * the width or more shift everything out. random_bits(seed, counter) is word counter % 4 of the
 * Philox4x32-10 block counter / 4, from 0 to 2^32 - 1. logaddexp is log(exp(a) + exp(b)). The
 * polynomials, from chebyshev_u to legendre, take x and a degree, which is truncated. They are 0
 * for a negative degree and NaN above 2^15, and have no gradient.
 *
 *  id  name  operands (-1: varies)  operand kinds  flags */
#define SF_OPS(X)                                                                                  \
  X(INPUT, "input", 0, SF_KIND_ANY, 0)                                                             \
  X(SCALAR, "scalar", 0, SF_KIND_ANY, 0)                                                           \
  X(CONSTANT, "constant", 0, SF_KIND_ANY, 0)                                                       \
  X(SIZE, "size", 0, SF_KIND_ANY, 0)                                                               \
  X(IOTA, "iota", 0, SF_KIND_ANY, 0)                                                               \
  X(COPY, "copy", 1, SF_KIND_ANY, SF_POINTWISE)                                                    \
  X(CAST, "cast", 1, SF_KIND_ANY, SF_POINTWISE)                                                    \
  X(BITCAST, "bitcast", 1, SF_KIND_NUMBER, SF_POINTWISE)                                           \
  X(NEG, "neg", 1, SF_KIND_NUMBER, SF_POINTWISE)                                                   \
  X(ABS, "abs", 1, SF_KIND_NUMBER, SF_POINTWISE)                                                   \
  X(NOT, "not", 1, SF_KIND_BITS, SF_POINTWISE)                                                     \
  X(FLOOR, "floor", 1, SF_KIND_FLOAT, SF_POINTWISE)                                                \
  X(CEIL, "ceil", 1, SF_KIND_FLOAT, SF_POINTWISE)                                                  \
  X(TRUNC, "trunc", 1, SF_KIND_FLOAT, SF_POINTWISE)                                                \
  X(ROUND, "round", 1, SF_KIND_FLOAT, SF_POINTWISE)                                                \
  X(RECIPROCAL, "reciprocal", 1, SF_KIND_FLOAT, SF_MATH)                                           \
  X(SQRT, "sqrt", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(RSQRT, "rsqrt", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(EXP, "exp", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(EXP2, "exp2", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(EXPM1, "expm1", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(LOG, "log", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(LOG2, "log2", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(LOG10, "log10", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(LOG1P, "log1p", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(SIGMOID, "sigmoid", 1, SF_KIND_FLOAT, SF_MATH)                                                 \
  X(SIN, "sin", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(COS, "cos", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(TAN, "tan", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(ASIN, "asin", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(ACOS, "acos", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(ATAN, "atan", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(SINH, "sinh", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(COSH, "cosh", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(TANH, "tanh", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(ASINH, "asinh", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(ACOSH, "acosh", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(ATANH, "atanh", 1, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(ERF, "erf", 1, SF_KIND_FLOAT, SF_MATH)                                                         \
  X(ERFC, "erfc", 1, SF_KIND_FLOAT, SF_MATH)                                                       \
  X(ERFINV, "erfinv", 1, SF_KIND_FLOAT, SF_MATH)                                                   \
  X(LGAMMA, "lgamma", 1, SF_KIND_FLOAT, SF_MATH)                                                   \
  X(ADD, "add", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMMUTES)                                        \
  X(SUB, "sub", 2, SF_KIND_NUMBER, SF_POINTWISE)                                                   \
  X(MUL, "mul", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMMUTES)                                        \
  X(DIV, "div", 2, SF_KIND_NUMBER, SF_POINTWISE)                                                   \
  X(FLOOR_DIV, "floor_div", 2, SF_KIND_NUMBER, SF_MATH)                                            \
  X(MOD, "mod", 2, SF_KIND_NUMBER, SF_MATH)                                                        \
  X(REM, "rem", 2, SF_KIND_NUMBER, SF_MATH)                                                        \
  X(POW, "pow", 2, SF_KIND_NUMBER, SF_MATH)                                                        \
  X(MAXIMUM, "maximum", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMMUTES)                                \
  X(MINIMUM, "minimum", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMMUTES)                                \
  X(ATAN2, "atan2", 2, SF_KIND_FLOAT, SF_MATH)                                                     \
  X(COPYSIGN, "copysign", 2, SF_KIND_FLOAT, SF_POINTWISE)                                          \
  X(AND, "and", 2, SF_KIND_BITS, SF_POINTWISE | SF_COMMUTES)                                       \
  X(OR, "or", 2, SF_KIND_BITS, SF_POINTWISE | SF_COMMUTES)                                         \
  X(XOR, "xor", 2, SF_KIND_BITS, SF_POINTWISE | SF_COMMUTES)                                       \
  X(SHIFT_LEFT, "shift_left", 2, SF_KIND_INTEGER, SF_POINTWISE)                                    \
  X(SHIFT_RIGHT, "shift_right", 2, SF_KIND_INTEGER, SF_POINTWISE)                                  \
  X(RANDOM_BITS, "random_bits", 2, SF_KIND_SIGNED, SF_MATH)                                        \
  X(EQ, "eq", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMPARES | SF_COMMUTES)                            \
  X(NE, "ne", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMPARES | SF_COMMUTES)                            \
  X(LT, "lt", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMPARES)                                          \
  X(LE, "le", 2, SF_KIND_ANY, SF_POINTWISE | SF_COMPARES)                                          \
  X(SELECT, "select", 3, SF_KIND_ANY, SF_POINTWISE)                                                \
  X(CHECKED, "checked", 2, SF_KIND_ANY, SF_POINTWISE)                                              \
  X(LOGADDEXP, "logaddexp", 2, SF_KIND_FLOAT, SF_MATH)                                             \
  X(CHEBYSHEV_U, "chebyshev_u", 2, SF_KIND_FLOAT, SF_MATH)                                         \
  X(HERMITE_H, "hermite_h", 2, SF_KIND_FLOAT, SF_MATH)                                             \
  X(HERMITE_HE, "hermite_he", 2, SF_KIND_FLOAT, SF_MATH)                                           \
  X(LAGUERRE, "laguerre", 2, SF_KIND_FLOAT, SF_MATH)                                               \
  X(LEGENDRE, "legendre", 2, SF_KIND_FLOAT, SF_MATH)                                               \
  X(RESHAPE, "reshape", 1, SF_KIND_ANY, SF_VIEW)                                                   \
  X(PERMUTE, "permute", 1, SF_KIND_ANY, SF_VIEW)                                                   \
  X(EXPAND, "expand", 1, SF_KIND_ANY, SF_VIEW)                                                     \
  X(SLICE, "slice", 1, SF_KIND_ANY, SF_VIEW)                                                       \
  X(STRIDED, "strided", 1, SF_KIND_ANY, SF_VIEW)                                                   \
  X(PAD, "pad", 2, SF_KIND_ANY, 0)                                                                 \
  X(CAT, "cat", -1, SF_KIND_ANY, 0)                                                                \
  X(GATHER, "gather", -1, SF_KIND_ANY, 0)                                                          \
  X(SCATTER, "scatter", -1, SF_KIND_ANY, 0)                                                        \
  X(REDUCE, "reduce", 1, SF_KIND_ANY, 0)                                                           \
  X(ARG_REDUCE, "arg_reduce", 1, SF_KIND_ANY, 0)                                                   \
  X(SCAN, "scan", 1, SF_KIND_ANY, 0)                                                               \
  X(LAYOUT, "layout", 1, SF_KIND_ANY, 0)                                                           \
  X(ITEM, "item", 1, SF_KIND_BITS, 0)                                                              \
  X(CALL, "call", -1, SF_KIND_ANY, 0)                                                              \
  X(RESULT, "result", 1, SF_KIND_ANY, 0)                                                           \
  X(MATMUL, "matmul", -1, SF_KIND_ANY, SF_PRODUCT)                                                 \
  X(ATTENTION, "attention", -1, SF_KIND_FLOAT, SF_PRODUCT)                                         \
  X(ATTENTION_BACKWARD, "attention_backward", -1, SF_KIND_FLOAT, SF_PRODUCT)                       \
  X(CONVOLUTION, "convolution", -1, SF_KIND_ANY, SF_PRODUCT)                                       \
  X(CONVOLUTION_BACKWARD, "convolution_backward", -1, SF_KIND_ANY, SF_PRODUCT)                     \
  X(SCALED_MATMUL, "scaled_matmul", -1, SF_KIND_NUMBER, SF_PRODUCT)                                \
  X(GROUPED_MATMUL, "grouped_matmul", -1, SF_KIND_FLOAT, SF_PRODUCT)                               \
  X(SORT, "sort", -1, SF_KIND_ANY, SF_PRODUCT)

#define SF_OP_ENUM(id, ...) SF_OP_##id,
typedef enum { SF_OPS(SF_OP_ENUM) SF_OP_COUNT } sf_op;

typedef struct {
  const char *name;
  int operands;
  sf_kind kinds;
  unsigned flags;
} sf_op_info;

SF_API const sf_op_info *sf_op_describe(sf_op op);

#endif
