/* forms.h: the forms that an expression takes, and their arithmetic. */
#ifndef SF_SYM_FORMS_H
#define SF_SYM_FORMS_H

#include "base/base.h"

typedef enum {
  SF_FORM_NULL,
  SF_FORM_SUM,     /* value + the sum of scale * monomial, by rising id; a literal has no parts */
  SF_FORM_PRODUCT, /* two or more atoms, by rising id; a power repeats its atom */
  SF_FORM_SYMBOL,  /* value is the position */
  SF_FORM_GROUP,   /* a polynomial too large to expand */
  SF_FORM_DIV,
  SF_FORM_CEILDIV, /* only by a divisor that is no literal */
  SF_FORM_MOD,
  SF_FORM_MIN,
  SF_FORM_MAX,
  SF_FORM_SELECT,
  SF_FORM_EQ,
  SF_FORM_NE,
  SF_FORM_LT,
  SF_FORM_LE,
  SF_FORM_AND,
  SF_FORM_OR
} sf_form;

/* For b other than 0, and not INT64_MIN by -1. */
static inline int64_t sf_floor_div(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* The value of an atom with two operands. False on overflow. */
static inline bool sf_form_apply(sf_form form, int64_t a, int64_t b, int64_t *out) {
  switch (form) {
  case SF_FORM_DIV:
  case SF_FORM_CEILDIV:
    if (b == -1) return !__builtin_sub_overflow(0, a, out);
    *out = b ? sf_floor_div(a, b) + (form == SF_FORM_CEILDIV && a % b) : 0;
    break;
  case SF_FORM_MOD:
    *out = b == -1 ? 0 : b ? a % b : a;
    if (*out && (*out < 0) != (b < 0)) *out += b;
    break;
  case SF_FORM_MIN: *out = sf_min(a, b); break;
  case SF_FORM_MAX: *out = sf_max(a, b); break;
  case SF_FORM_EQ: *out = a == b; break;
  case SF_FORM_NE: *out = a != b; break;
  case SF_FORM_LT: *out = a < b; break;
  case SF_FORM_LE: *out = a <= b; break;
  case SF_FORM_AND: *out = a && b; break;
  default: *out = a || b; break;
  }
  return true;
}

#endif
