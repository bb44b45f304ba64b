/* sym.h: integer expressions over sizes known only at run time.
 *
 * Expressions are interned in normal form, so equal handles mean equal values; unequal handles
 * prove nothing. A condition is an expression whose value is 0 or 1. A handle lives as long as its
 * environment. Use an environment from one thread at a time.
 *
 * A constructor that fails returns the null handle (id 0) and leaves the first such error in
 * sf_env_status. Null operands give a null result, so a caller can test once, at the end. */
#ifndef SHAPEFUSE_SYM_H
#define SHAPEFUSE_SYM_H

#include "shapefuse/core.h"

typedef struct sf_env sf_env;
typedef struct {
  uint32_t id;
} sf_sym;

typedef enum { SF_FALSE, SF_TRUE, SF_UNPROVED } sf_truth;

#define SF_NO_MIN INT64_MIN
#define SF_NO_MAX INT64_MAX

/* NULL when out of memory. Environments are reference-counted. */
SF_API sf_env *sf_env_create(void);
SF_API sf_env *sf_env_retain(sf_env *env);
SF_API void sf_env_release(sf_env *env);

/* Returns the first error since the last call, and forgets it. */
SF_API sf_status sf_env_status(sf_env *env, sf_error *err);

/* A new symbol with inclusive bounds. With a hint it is backed, with NULL unbacked. The name must
 * be an identifier that no other symbol has; NULL picks one. */
SF_API sf_sym sf_sym_symbol(sf_env *env, const char *name, int64_t min, int64_t max,
                            const int64_t *hint);
/* Narrows a symbol's declared bounds to their overlap with the given ones. */
SF_API sf_status sf_sym_narrow(sf_env *env, sf_sym symbol, int64_t min, int64_t max, sf_error *err);
/* Names a typical value of a symbol. It steers tuning and never decides a condition. */
SF_API sf_status sf_sym_suggest(sf_env *env, sf_sym symbol, int64_t typical, sf_error *err);
/* The symbol of that name, or the null handle. */
SF_API sf_sym sf_sym_find(const sf_env *env, const char *name);
SF_API sf_sym sf_sym_int(sf_env *env, int64_t value);

SF_API sf_sym sf_sym_add(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_sub(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_mul(sf_env *env, sf_sym a, sf_sym b);
/* Division floors and the remainder takes the divisor's sign, as in Python. So that empty
 * tensors need no special case, proofs and compiled programs take a // 0 as 0 and a % 0 as a. */
SF_API sf_sym sf_sym_div(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_mod(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_ceildiv(sf_env *env, sf_sym a, sf_sym b);
/* As sf_sym_div, but common factors cancel even if they may be 0, so (8*n) / n is always 8. This
 * is the size that a reshape infers. */
SF_API sf_sym sf_sym_cancel(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_min(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_max(sf_env *env, sf_sym a, sf_sym b);

SF_API sf_sym sf_sym_eq(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_ne(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_lt(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_le(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_and(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_or(sf_env *env, sf_sym a, sf_sym b);
SF_API sf_sym sf_sym_not(sf_env *env, sf_sym a);
SF_API sf_sym sf_sym_select(sf_env *env, sf_sym condition, sf_sym if_true, sf_sym if_false);

/* True, with the value, if the expression is an integer literal. */
SF_API bool sf_sym_is_int(const sf_env *env, sf_sym a, int64_t *out_value);

/* True, with its declared bounds, if the expression is a bare symbol. */
SF_API bool sf_sym_bounds(const sf_env *env, sf_sym a, int64_t *out_min, int64_t *out_max);

/* True, with the value at the hints, if every symbol in the expression is backed. */
SF_API bool sf_sym_hint(const sf_env *env, sf_sym a, int64_t *out_value);
/* True for a comparison, and for a conjunction or disjunction. */
SF_API bool sf_sym_is_condition(const sf_env *env, sf_sym a);

/* What the bounds and facts prove about a condition. Never wrong, and records nothing. */
SF_API sf_truth sf_sym_decide(sf_env *env, sf_sym condition);

/* Makes a condition a fact and a run-time assertion. `reason` may be NULL; it is quoted when the
 * assertion fails. A condition that is provably false is an error now. */
SF_API sf_status sf_env_check(sf_env *env, sf_sym condition, const char *reason, sf_error *err);

/* Decides a condition, from the hints if it is not proved; that answer becomes a fact and a guard.
 * Fails with SF_ERR_SHAPE if an unbacked symbol leaves the answer open. */
SF_API sf_status sf_env_guard(sf_env *env, sf_sym condition, bool *out_answer, sf_error *err);

/* Fails on a symbol without a value, on division by zero and on overflow. */
SF_API sf_status sf_sym_evaluate(sf_env *env, sf_sym a, int count, const sf_sym *symbols,
                                 const int64_t *values, int64_t *out_value, sf_error *err);

/* The expression as text, valid as long as the environment. */
SF_API const char *sf_sym_text(sf_env *env, sf_sym a);

#endif
