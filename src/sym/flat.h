/* flat.h: size expressions as a flat program over an array of int64 slots.
 *
 * The first slots are the symbols, which the caller sets. Each step fills one later slot. Running
 * needs no environment, and any number of threads may run one program. sym.h writes them. */
#ifndef SF_SYM_FLAT_H
#define SF_SYM_FLAT_H

#include "base/map.h"

/* Inclusive, with SF_NO_MIN and SF_NO_MAX for an open end. */
typedef struct {
  int64_t min, max;
} sf_range;

typedef enum {
  SF_CODE_LITERAL,    /* k */
  SF_CODE_OFFSET,     /* a + k */
  SF_CODE_SCALE,      /* a * k */
  SF_CODE_ADD_SCALED, /* a + b * k */
  SF_CODE_MUL,        /* a * b */
  SF_CODE_SHIFT,      /* a // 2^k */
  SF_CODE_SHIFT_UP,   /* ceildiv(a, 2^k) */
  SF_CODE_MASK,       /* a & k */
  SF_CODE_SELECT,     /* slot k ? a : b */
  SF_CODE_MAX,        /* max(a, b) */
  SF_CODE_APPLY,      /* the atom of form k */
  SF_CODE_FAIL        /* an expression that could not be built */
} sf_code_op;

typedef struct {
  sf_code_op op;
  int a, b;
  int64_t k;
} sf_code_step;

typedef struct {
  int symbol_count;
  SF_LIST(sf_code_step) steps;
  struct sf_code_writer *writer; /* while steps may be added */
} sf_sym_code;

/* Slots so far, symbols included: a mark at which a run can pause for more symbols. */
static inline int sf_sym_code_size(const sf_sym_code *code) {
  return code->symbol_count + code->steps.count;
}

/* Fills the slots from `begin` up to `end`, leaving the symbols alone. Division by zero gives 0,
 * since an empty tensor makes it harmless. Returns false on overflow. */
bool sf_sym_code_run(const sf_sym_code *code, int64_t *slots, int begin, int end);

#endif
