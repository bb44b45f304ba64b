/* node.h: how expressions are stored, shared by the files of src/sym.
 *
 * An expression is a polynomial with integer coefficients over atoms. The sf_form_ functions build
 * normal forms using ranges alone. They give the null handle for a null operand or a passed limit,
 * and record no error, so they can be tried speculatively. */
#ifndef SF_SYM_NODE_H
#define SF_SYM_NODE_H

#include "base/map.h"
#include "sym/forms.h"
#include "sym/sym.h"

#include <stdatomic.h>

enum { SF_MAX_TERMS = 256, SF_MAX_DEGREE = 64, SF_MAX_DEPTH = 1000 };
enum { SF_ESTIMATE_SAMPLE, SF_HINT_SAMPLE, SF_SAMPLES = 6 };

typedef struct {
  int64_t scale; /* 1 outside a sum */
  sf_sym of;
} sf_part;

typedef struct {
  sf_form form;
  int count, depth, symbol_count;
  int64_t value;
  const sf_part *parts;
  const int *symbols; /* positions, rising */
  sf_range range;     /* from the bounds, and from facts about this node or its parts */
  /* Values at a few fixed points. They refute without a search. */
  int64_t samples[SF_SAMPLES];
  unsigned overflowed; /* a bit for each sample without a value */
  bool is_proved;      /* as of the revision `decided_at` */
  int decided_at;
  sf_sym negation; /* of a condition, once it is asked for */
  const char *text;
} sf_sym_node;

typedef struct {
  sf_symbol_info info;
  int64_t typical;
  bool is_late;
} sf_symbol;

struct sf_env {
  atomic_int references;
  sf_arena arena;
  sf_arena scratch; /* for one proof or printout at a time */
  SF_LIST(sf_sym_node *) nodes;
  SF_LIST(sf_symbol) symbols;
  SF_LIST(sf_condition) conditions;
  sf_map interned, names, pairs;
  int revision;    /* from 1; rises whenever more may have become provable */
  int proofs_from; /* what was proved at this revision or later stays proved */
  sf_error error;
};

#define SF_NULL_SYM ((sf_sym){0})

static inline sf_sym_node *sf_node_of(const sf_env *env, sf_sym a) {
  return env->nodes.items[a.id];
}
static inline bool sf_sym_exists(const sf_env *env, sf_sym a) {
  return a.id && a.id < (uint32_t)env->nodes.count;
}
static inline bool sf_form_is_comparison(sf_form form) {
  return form == SF_FORM_EQ || form == SF_FORM_NE || form == SF_FORM_LT || form == SF_FORM_LE;
}

/* Bytes outside ASCII count as letters. */
static inline bool sf_is_name_char(char c) {
  return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
         (unsigned char)c > 127;
}

static inline uint64_t sf_gcd(uint64_t a, int64_t signed_b) {
  uint64_t b = signed_b < 0 ? -(uint64_t)signed_b : (uint64_t)signed_b;
  while (b && a != 1) {
    uint64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

/* node.c */
sf_sym sf_form_intern(sf_env *env, sf_form form, int64_t value, int count, const sf_part *parts);
/* A node's value given those of its parts. False on overflow. */
bool sf_form_value(const sf_sym_node *node, const int64_t *parts, int64_t *out_value);
/* Recomputes ranges and samples from `first` on, after a change to it. */
void sf_form_refresh(sf_env *env, sf_sym first);
void sf_form_copy_all(sf_env *copy, const sf_env *env);

/* range.c */
sf_range sf_range_add(sf_range a, sf_range b);
sf_range sf_range_mul(sf_range a, sf_range b);
sf_range sf_range_scale(sf_range a, int64_t scale);
sf_range sf_range_square(sf_range a);
sf_range sf_range_of_node(const sf_env *env, const sf_sym_node *node);
static inline sf_range sf_range_point(int64_t value) { return (sf_range){value, value}; }
static inline sf_range sf_range_overlap(sf_range a, sf_range b) {
  return (sf_range){sf_max(a.min, b.min), sf_min(a.max, b.max)};
}
static inline bool sf_range_is_point(sf_range a) {
  return a.min == a.max && a.min != SF_NO_MIN && a.max != SF_NO_MAX;
}

/* polynomial.c */
typedef struct {
  int count;
  int64_t constant;
  sf_part terms[SF_MAX_TERMS];
} sf_sum;

void sf_sum_read(const sf_env *env, sf_sym a, sf_sum *out_sum);
/* The terms must be in order; those with scale 0 are dropped. */
sf_sym sf_form_sum(sf_env *env, sf_sum *sum);
sf_sym sf_form_int(sf_env *env, int64_t value);
/* a + scale * b */
sf_sym sf_form_add_scaled(sf_env *env, sf_sym a, int64_t scale, sf_sym b);
sf_sym sf_form_add(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_sub(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_offset(sf_env *env, sf_sym a, int64_t offset);
sf_sym sf_form_scale(sf_env *env, sf_sym a, int64_t scale);
sf_sym sf_form_mul(sf_env *env, sf_sym a, sf_sym b);
/* Splits a into quotient * b + rest, taking as many whole terms as it can. */
bool sf_form_long_divide(sf_env *env, sf_sym a, sf_sym b, sf_sym *out_quotient, sf_sym *out_rest);
/* The quotient if long division leaves no rest, or else the null handle. */
sf_sym sf_form_divide_exactly(sf_env *env, sf_sym a, sf_sym b);
/* Replaces an atom in a polynomial, but not inside other atoms. */
sf_sym sf_form_replace(sf_env *env, sf_sym a, sf_sym atom, sf_sym replacement);

/* atoms.c */
sf_sym sf_form_div(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_ceildiv(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_mod(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_min(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_max(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_eq(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_ne(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_lt(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_le(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_and(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_or(sf_env *env, sf_sym a, sf_sym b);
sf_sym sf_form_not(sf_env *env, sf_sym a);
/* a != 0, unless a is a condition already. */
sf_sym sf_form_condition(sf_env *env, sf_sym a);
sf_sym sf_form_select(sf_env *env, sf_sym condition, sf_sym if_true, sf_sym if_false);
/* True if an atom is ceildiv(dividend, its divisor), as (n + 7) // 8 is. */
bool sf_form_rounds_up(sf_env *env, sf_sym a, sf_sym *out_dividend);

/* env.c: keeps the first error for sf_env_status, and gives the null handle. */
sf_sym sf_env_fail(sf_env *env, sf_status status, const char *format, ...) SF_PRINTF(3, 4);
static inline sf_sym sf_env_exhausted(sf_env *env) {
  return sf_env_fail(env, SF_ERR_MEMORY, "out of host memory");
}

/* decide.c */
/* True if it holds using only facts whose symbols are all in the condition. */
bool sf_sym_is_implied(sf_env *env, sf_sym condition);

#endif
