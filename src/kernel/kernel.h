/* kernel.h: what a fused group computes, with no sizes in it.
 *
 * A kernel ranges over a few axes. Its terms are scalar expressions of a point in that domain, and
 * every position they need is a form: origin + sum of stride * index, with the numbers supplied by
 * each call. So equal layers of a model are one kernel, whatever their sizes and strides. */
#ifndef SF_KERNEL_H
#define SF_KERNEL_H

#include "base/map.h"
#include "base/text.h"
#include "kernel/reducer.h"

enum { SF_MAX_AXES = 24, SF_MAX_FORMS = 64, SF_MAX_SCALARS = 64 };

/* The axes are divided into levels, each inside the one before, and this is a set of those.
 *
 * A reduction runs over one level. Its operand may vary along that level and the ones outside it,
 * and its result along the latter: so one over SF_NESTED, such as the sum of a product, gives the
 * elements for one over SF_REDUCED. Without a nested level, a reduction that only stores read may
 * also run over SF_KEPT, and gives a result for each point of SF_REDUCED. */
typedef enum {
  SF_KEPT = 1,
  SF_REDUCED = 2,
  SF_TOP_LEVELS = 3,
  SF_NESTED = 4,
  SF_ALL_LEVELS = 7
} sf_levels;

static inline const char *sf_level_name(sf_levels level) {
  return level == SF_KEPT ? "kept" : level == SF_REDUCED ? "reduced" : "nested";
}

/* The levels that the operand, and the result, of a reduction over this level range over. */
static inline sf_levels sf_operand_levels(sf_levels level) { return level | SF_TOP_LEVELS; }
static inline sf_levels sf_result_levels(sf_levels level) { return SF_TOP_LEVELS & ~level; }

typedef enum {
  SF_TERM_CONSTANT,
  SF_TERM_SCALAR,     /* the call's scalar `ref`: an int64 or a float64 */
  SF_TERM_FORM,       /* form `ref`, as an int64 */
  SF_TERM_NEGATIVE,   /* whether form `ref` is below zero */
  SF_TERM_LOAD,       /* (offset, mask): memory at form `ref` + offset, where the mask holds */
  SF_TERM_APPLY,      /* pointwise `op` */
  SF_TERM_QUOTIENT,   /* (n): n / scalar `ref`, for n >= 0 */
  SF_TERM_IN_RANGE,   /* (index, limit, mask): tests, and reports; `ref` allows negative indices */
  SF_TERM_CHECK,      /* (condition, none, mask): tests, and reports the reason of code `ref` */
  SF_TERM_REDUCE,     /* (x): combined by `op` over level `ref` */
  SF_TERM_ARG_REDUCE, /* (x, position) */
  SF_TERM_SCAN        /* (x) */
} sf_term_kind;

/* Terms are positions in the kernel's list, where 0 stands for none. */
typedef struct {
  /* Of a test: the axes that what it tests is repeated along. Of a scan: whether it is in float64
   * only so as not to drift. */
  sf_scalar constant;
  sf_term_kind kind;
  sf_op op;
  sf_dtype dtype;
  int operands[3];
  int ref;
  uint32_t axes;        /* those that it varies along */
  sf_levels follows;    /* the levels of the reductions that it is or needs */
  int pass;             /* how many of those, but for nested ones, must finish one after another */
  int reducer;          /* of a reduction: its own */
  bool fits_first_pass; /* of a reduction: some reducer finds it without waiting for another */
  bool is_coordinate;   /* it follows from the point and the call's numbers, and from no tensor */
  int16_t approximate;  /* a few units of float32 error cannot show in any result */
} sf_term;

typedef struct {
  uint64_t pitches; /* the scalars that a data-dependent offset is a sum of multiples of */
  /* An epilogue loads from a tile, and a prologue stores to its main loop's fragment. */
  enum { SF_FORM_INDEX, SF_FORM_LOAD, SF_FORM_STORE, SF_FORM_TILE, SF_FORM_FRAGMENT } use;
  sf_dtype dtype;
  uint32_t axes; /* those whose stride is not always zero */
  bool is_indirect;
  bool rereads;        /* an earlier form loads from the same tensor */
  bool starts_at_zero; /* of an index: in every call */
  int8_t product;      /* of a form that loads from a tile: the first matmul's, or the second's */
  /* Of an index that counts along one axis, as the masks of a narrow padding do: it is negative
   * only at the first `before` places, or at all but the last `after`. 0 says nothing. */
  int before, after;
} sf_form;

typedef struct {
  int value, form, offset, mask;
  sf_op combine; /* with what is there already: copy for a plain store */
  sf_levels span;
} sf_store;

typedef struct {
  int axis_count, scalar_count;
  uint32_t reduced, nested; /* the axes of those levels; the rest are kept */
  unsigned reduces;         /* the levels that are reduced or scanned over */
  bool is_scan;             /* has a scan, and no reduction */
  bool is_scatter;          /* may store twice to one place */
  SF_LIST(sf_term) terms;
  SF_LIST(sf_form) forms;
  SF_LIST(sf_store) stores;
  SF_LIST(sf_reducer) reducers; /* 0 stands for none */
  SF_LIST(sf_formula) formulas;
  sf_map interned;
  const char *schedule;                     /* a user's primitives as text, or NULL */
  const struct sf_assumptions *assumptions; /* what a call needs to know of that */
} sf_kernel;

static inline const sf_term *sf_term_of(const sf_kernel *kernel, int term) {
  return &kernel->terms.items[term];
}

static inline const sf_reducer *sf_reducer_of(const sf_kernel *kernel, int reducer) {
  return &kernel->reducers.items[reducer];
}

static inline const sf_formula *sf_formula_of(const sf_kernel *kernel, int formula) {
  return &kernel->formulas.items[formula];
}

static inline bool sf_is_reduction(const sf_term *term) {
  return term->kind == SF_TERM_REDUCE || term->kind == SF_TERM_ARG_REDUCE ||
         term->kind == SF_TERM_SCAN;
}

static inline bool sf_may_fault(const sf_term *term) {
  return term->kind == SF_TERM_IN_RANGE || term->kind == SF_TERM_CHECK;
}

/* What stands for a check's reason in a kernel, which holds no text. */
static inline int sf_reason_code(const char *reason) {
  return (int)(sf_hash(reason, strlen(reason), 0) & INT32_MAX);
}

/* Whether a GPU's thread would need more than its usual share of registers. */
static inline bool sf_is_large(const sf_kernel *kernel) { return kernel->terms.count > 96; }

static inline bool sf_is_plain_load(const sf_term *term) {
  return term->kind == SF_TERM_LOAD && !term->operands[0] && !term->operands[1];
}

static inline bool sf_has_form(const sf_term *term) {
  return term->kind == SF_TERM_FORM || term->kind == SF_TERM_NEGATIVE || term->kind == SF_TERM_LOAD;
}

static inline sf_levels sf_deepest_level(const sf_kernel *kernel) {
  return kernel->nested ? SF_NESTED : kernel->reduces ? SF_REDUCED : SF_KEPT;
}

static inline sf_levels sf_levels_of(const sf_kernel *kernel) {
  return kernel->nested ? SF_ALL_LEVELS : SF_TOP_LEVELS;
}

uint32_t sf_level_axes(const sf_kernel *kernel, sf_levels level);

/* The term, with the `axes`, `follows` and `pass` that follow from its form, operands and level. */
sf_term sf_with_dependences(const sf_kernel *kernel, sf_term term);
/* Interns a term, with those. */
int sf_kernel_add(sf_kernel *kernel, sf_arena *arena, sf_term term);

/* Sets `approximate` on every term, once the stores are known. */
void sf_mark_approximations(sf_kernel *kernel, sf_arena *arena);

/* Writes the reducers and their formulas afresh. They follow from the terms. */
void sf_write_reducers(sf_kernel *kernel, sf_arena *arena);

/* Whether anything that ranges over the top levels needs a finished reduction over them, with or
 * without the reducers that find several in one pass. */
bool sf_has_later_pass(const sf_kernel *kernel, bool folds);
/* Whether one sweep computes a nested kernel, so that no nested result is needed twice. */
bool sf_takes_one_sweep(const sf_kernel *kernel);

/* Bytes that are equal for two kernels exactly when they compute the same. */
const void *sf_kernel_key(const sf_kernel *kernel, sf_arena *arena, size_t *out_bytes);

/* Such as "exp_sum_max": what a profiler shows. */
const char *sf_kernel_name(const sf_kernel *kernel, sf_arena *arena);

void sf_print_kernel(sf_text *text, const sf_kernel *kernel);
sf_status sf_verify_kernel(const sf_kernel *kernel, sf_error *err);

#endif
