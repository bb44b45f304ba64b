/* sym.h: what the compiler asks of size expressions, beyond the public constructors.
 *
 * These functions allocate from arenas, so they run under an SF_RESCUED. */
#ifndef SF_SYM_H
#define SF_SYM_H

#include "base/text.h"
#include "shapefuse/sym.h"
#include "sym/flat.h"

/* An independent environment in which every handle keeps its meaning. NULL when out of memory. */
sf_env *sf_env_clone(const sf_env *env);

/* Fails unless `a` is a handle of this environment. */
sf_status sf_env_require(const sf_env *env, sf_sym a, sf_error *err);

static inline bool sf_sym_same(sf_sym a, sf_sym b) { return a.id == b.id; }

bool sf_sym_is(const sf_env *env, sf_sym a, int64_t value);
bool sf_sym_is_symbol(const sf_env *env, sf_sym a);
/* False means "not proved" in these three. */
bool sf_sym_proves(sf_env *env, sf_sym condition);
bool sf_sym_equal(sf_env *env, sf_sym a, sf_sym b);
/* True only if a == quotient * b for every allowed value, b == 0 included. */
bool sf_sym_quotient(sf_env *env, sf_sym a, sf_sym b, sf_sym *out_quotient);

sf_sym sf_sym_product(sf_env *env, int count, const sf_sym *factors);

sf_range sf_sym_range(sf_env *env, sf_sym a);
/* The value at the hints, taking a middling size for a symbol without one. It may steer a choice
 * between right answers, and nothing else. */
int64_t sf_sym_estimate(sf_env *env, sf_sym a);

/* As sf_sym_text, but with the same value in C and in Python, given ceildiv, min and max. */
const char *sf_sym_portable_text(sf_env *env, sf_sym a);

/* Reads the longest expression at `*cursor`, in the syntax of sf_sym_text, over the environment's
 * symbols; a line break ends it. Leaves `*cursor` just after it, or on failure at the fault. */
sf_status sf_sym_parse(sf_env *env, const char **cursor, const char *end, sf_sym *out_expression,
                       sf_error *err);

/* A symbol as it was declared. */
typedef struct {
  sf_sym symbol;
  const char *name;
  sf_range bounds;
  bool is_backed;
  int64_t hint;
} sf_symbol_info;

/* Says that a symbol gets its value part-way through a run. Until then the conditions on it are
 * untested, so they serve only to decide questions that mention it. */
void sf_sym_mark_late(sf_env *env, sf_sym symbol);

int sf_env_symbol_count(const sf_env *env);
sf_symbol_info sf_env_symbol(const sf_env *env, int position);
/* The position of a bare symbol. */
int sf_sym_symbol_position(const sf_env *env, sf_sym symbol);
/* Calls `visit` at least once with the position of each symbol in the expression. */
void sf_sym_each_symbol(const sf_env *env, sf_sym a, void (*visit)(void *context, int position),
                        void *context);

/* A check or guard. Its form relies on the declared bounds and on earlier conditions only, so a
 * run tests the bounds first and then the conditions in order. */
typedef struct {
  sf_sym condition;
  bool is_guard;
  const char *reason;
} sf_condition;

int sf_env_condition_count(const sf_env *env);
sf_condition sf_env_condition(const sf_env *env, int position);
/* Adds a check or guard that was saved earlier, whatever the hints say. */
sf_status sf_env_restore(sf_env *env, sf_condition condition, sf_error *err);

/* A flat program whose symbols are those that the environment has now. */
sf_sym_code *sf_sym_code_create(sf_arena *arena, sf_env *env);
/* The slot that holds `a`, or this step's result, appending the steps that are missing. */
int sf_sym_code_slot(sf_sym_code *code, sf_sym a);
int sf_sym_code_emit(sf_sym_code *code, sf_code_step step);

#endif
