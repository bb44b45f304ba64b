/* Environments: their lifetime, symbols and conditions. */
#include "sym/node.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void add_name(sf_env *env, const sf_symbol_info *info) {
  sf_map_put(&env->names, &env->arena, info->name, strlen(info->name), info->symbol.id);
}

static bool fill(sf_env *env, const sf_env *original) {
  sf_sym_node *null = SF_NEW(&env->arena, sf_sym_node, 1);
  null->range = (sf_range){SF_NO_MIN, SF_NO_MAX};
  SF_PUSH(&env->arena, env->nodes, null);
  env->revision = 1;
  if (!original) return true;
  env->revision = original->revision;
  env->proofs_from = original->proofs_from;
  sf_form_copy_all(env, original);
  for (int i = 0; i < original->symbols.count; i++) {
    sf_symbol symbol = original->symbols.items[i];
    symbol.info.name = sf_arena_string(&env->arena, symbol.info.name);
    SF_PUSH(&env->arena, env->symbols, symbol);
    add_name(env, &symbol.info);
  }
  for (int i = 0; i < original->conditions.count; i++) {
    sf_condition condition = original->conditions.items[i];
    if (condition.reason) condition.reason = sf_arena_string(&env->arena, condition.reason);
    SF_PUSH(&env->arena, env->conditions, condition);
  }
  return true;
}

static bool try_fill(sf_env *env, const sf_env *original) {
  bool filled;
  SF_RESCUED(filled, fill(env, original), false);
  return filled;
}

sf_env *sf_env_clone(const sf_env *env) {
  sf_env *copy = sf_heap_alloc(sizeof *copy);
  if (!copy) return NULL;
  atomic_init(&copy->references, 1);
  if (try_fill(copy, env)) return copy;
  sf_env_release(copy);
  return NULL;
}

sf_env *sf_env_create(void) { return sf_env_clone(NULL); }

sf_env *sf_env_retain(sf_env *env) {
  if (env) atomic_fetch_add(&env->references, 1);
  return env;
}

void sf_env_release(sf_env *env) {
  if (!env || atomic_fetch_sub(&env->references, 1) > 1) return;
  sf_arena_free(&env->arena);
  sf_arena_free(&env->scratch);
  free(env);
}

sf_sym sf_env_fail(sf_env *env, sf_status status, const char *format, ...) {
  if (env->error.status != SF_OK) return SF_NULL_SYM;
  env->error.status = status;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(env->error.message, sizeof env->error.message, format, arguments);
  va_end(arguments);
  return SF_NULL_SYM;
}

sf_status sf_env_status(sf_env *env, sf_error *err) {
  sf_status status = env->error.status;
  if (status != SF_OK && err) *err = env->error;
  env->error.status = SF_OK;
  return status;
}

sf_status sf_env_require(const sf_env *env, sf_sym a, sf_error *err) {
  if (sf_sym_exists(env, a)) return SF_OK;
  if (!a.id && env->error.status != SF_OK)
    return sf_fail(err, env->error.status, "%s", env->error.message);
  return sf_fail(err, SF_ERR_INVALID, "handle %" PRIu32 " is no expression of this environment",
                 a.id);
}

sf_sym sf_sym_find(const sf_env *env, const char *name) {
  const int64_t *id = sf_map_get(&env->names, name, strlen(name));
  return (sf_sym){id ? (uint32_t)*id : 0};
}

static bool is_identifier(const char *name) {
  for (const char *at = name; *at; at++)
    if (!sf_is_name_char(*at)) return false;
  return *name && !isdigit((unsigned char)*name) && strcmp(name, "not") != 0;
}

static sf_sym declare(sf_env *env, const char *name, sf_range bounds, const int64_t *hint) {
  for (int number = env->symbols.count; !name; number++) {
    name = sf_format(&env->arena, "%c%d", hint ? 's' : 'u', number);
    if (sf_sym_find(env, name).id) name = NULL;
  }
  if (!is_identifier(name))
    return sf_env_fail(
        env, SF_ERR_INVALID,
        "'%s' cannot name a symbol: use a letter or '_', then letters, digits or '_'", name);
  if (sf_sym_find(env, name).id)
    return sf_env_fail(env, SF_ERR_INVALID, "symbol '%s' exists already: pick another name", name);
  if (bounds.min > bounds.max)
    return sf_env_fail(env, SF_ERR_INVALID,
                       "symbol '%s' has min %" PRId64 " above max %" PRId64 ": swap or widen them",
                       name, bounds.min, bounds.max);
  if (hint && (*hint < bounds.min || *hint > bounds.max))
    return sf_env_fail(env, SF_ERR_SHAPE,
                       "symbol '%s' is %" PRId64 ", %s %" PRId64 ": widen its bounds", name, *hint,
                       *hint < bounds.min ? "below its min" : "above its max",
                       *hint < bounds.min ? bounds.min : bounds.max);
  sf_symbol symbol = {.info = {.name = sf_arena_string(&env->arena, name),
                               .bounds = bounds,
                               .is_backed = hint != NULL,
                               .hint = hint ? *hint : 0}};
  int position = SF_PUSH(&env->arena, env->symbols, symbol);
  sf_symbol_info *info = &env->symbols.items[position].info;
  info->symbol = sf_form_intern(env, SF_FORM_SYMBOL, position, 0, NULL);
  add_name(env, info);
  return info->symbol;
}

sf_sym sf_sym_symbol(sf_env *env, const char *name, int64_t min, int64_t max, const int64_t *hint) {
  sf_sym result;
  const sf_range bounds = {min, max};
  SF_RESCUED(result, declare(env, name, bounds, hint), sf_env_exhausted(env));
  return result;
}

static sf_status find_symbol(sf_env *env, sf_sym a, sf_symbol **out_symbol, sf_error *err) {
  SF_TRY(sf_env_require(env, a, err));
  if (!sf_sym_is_symbol(env, a))
    return sf_fail(err, SF_ERR_INVALID, "%s is not a bare symbol: state a check on it instead",
                   sf_sym_text(env, a));
  *out_symbol = &env->symbols.items[sf_sym_symbol_position(env, a)];
  return SF_OK;
}

sf_status sf_sym_narrow(sf_env *env, sf_sym symbol, int64_t min, int64_t max, sf_error *err) {
  sf_symbol *found;
  SF_TRY(find_symbol(env, symbol, &found, err));
  sf_symbol_info *info = &found->info;
  sf_range wanted = {min, max}, known = sf_node_of(env, symbol)->range;
  sf_range left = sf_range_overlap(info->is_backed ? sf_range_point(info->hint) : known, wanted);
  if (left.min > left.max)
    return sf_fail(err, SF_ERR_SHAPE,
                   "symbol '%s' cannot lie in [%" PRId64 ", %" PRId64 "], given its %s: widen "
                   "the new bounds",
                   info->name, min, max, info->is_backed ? "hint" : "bounds and checks");
  info->bounds = sf_range_overlap(info->bounds, wanted);
  sf_form_refresh(env, symbol);
  return SF_OK;
}

sf_status sf_sym_suggest(sf_env *env, sf_sym symbol, int64_t typical, sf_error *err) {
  sf_symbol *found;
  SF_TRY(find_symbol(env, symbol, &found, err));
  found->typical = typical;
  sf_form_refresh(env, symbol);
  return SF_OK;
}

void sf_sym_mark_late(sf_env *env, sf_sym symbol) {
  int position = sf_sym_symbol_position(env, symbol);
  env->symbols.items[position].is_late = true;
  for (int i = 0; i < env->conditions.count; i++) {
    const sf_sym_node *fact = sf_node_of(env, env->conditions.items[i].condition);
    for (int j = 0; j < fact->symbol_count; j++)
      if (fact->symbols[j] == position) env->proofs_from = ++env->revision;
  }
}

int sf_env_symbol_count(const sf_env *env) { return env->symbols.count; }
sf_symbol_info sf_env_symbol(const sf_env *env, int position) {
  return env->symbols.items[position].info;
}

bool sf_sym_bounds(const sf_env *env, sf_sym a, int64_t *out_min, int64_t *out_max) {
  if (!sf_sym_is_symbol(env, a)) return false;
  sf_range bounds = sf_env_symbol(env, sf_sym_symbol_position(env, a)).bounds;
  *out_min = bounds.min;
  *out_max = bounds.max;
  return true;
}

int sf_env_condition_count(const sf_env *env) { return env->conditions.count; }
sf_condition sf_env_condition(const sf_env *env, int position) {
  return env->conditions.items[position];
}

static void narrow_node(sf_env *env, sf_sym a, sf_range range) {
  sf_sym_node *node = sf_node_of(env, a);
  range = sf_range_overlap(node->range, range);
  if (range.min > range.max || (range.min == node->range.min && range.max == node->range.max))
    return;
  node->range = range;
  sf_form_refresh(env, a);
}

/* Narrows the range of whatever a fact compares with a literal. That range then rests only on a
 * fact about the node's own symbols, which is tested as soon as the node has a value. */
static void learn_range(sf_env *env, sf_sym fact) {
  const sf_sym_node *node = sf_node_of(env, fact);
  if (!sf_form_is_comparison(node->form)) return;
  sf_sym left = node->parts[0].of, right = node->parts[1].of;
  int64_t limit;
  bool limit_is_left = sf_sym_is_int(env, left, &limit);
  if (!limit_is_left && !sf_sym_is_int(env, right, &limit)) return;
  if (limit == SF_NO_MIN || limit == SF_NO_MAX) return;
  sf_sym subject = limit_is_left ? right : left;
  sf_range range = sf_node_of(env, subject)->range;
  if (node->form == SF_FORM_EQ)
    range = sf_range_point(limit);
  else if (node->form == SF_FORM_NE)
    range = (sf_range){range.min + (range.min == limit), range.max - (range.max == limit)};
  else if (limit_is_left)
    range.min = limit;
  else
    range.max = limit;
  narrow_node(env, subject, range);
}

static void record(sf_env *env, sf_sym condition, bool is_guard, const char *reason) {
  const sf_sym_node *node = sf_node_of(env, condition);
  if (node->form == SF_FORM_AND) {
    record(env, node->parts[0].of, is_guard, reason);
    record(env, node->parts[1].of, is_guard, reason);
    return;
  }
  if (sf_sym_is_implied(env, condition)) return;
  if (reason) reason = sf_arena_string(&env->arena, reason);
  SF_PUSH(&env->arena, env->conditions, (sf_condition){condition, is_guard, reason});
  env->revision++;
  learn_range(env, condition);
}

static sf_status too_deep(sf_error *err) {
  return sf_fail(err, SF_ERR_LIMIT, "a condition nests deeper than %d: simplify it", SF_MAX_DEPTH);
}

static sf_status check(sf_env *env, sf_sym condition, const char *reason, sf_error *err) {
  condition = sf_form_condition(env, condition);
  if (!condition.id) return too_deep(err);
  if (sf_sym_proves(env, sf_form_not(env, condition))) {
    const char *text = sf_sym_is(env, condition, 0) ? "a condition" : sf_sym_text(env, condition);
    return sf_fail(err, SF_ERR_SHAPE,
                   "%s%s%s is false for every size that the bounds and earlier "
                   "checks allow",
                   reason ? reason : "", reason ? ": " : "", text);
  }
  record(env, condition, false, reason);
  return SF_OK;
}

sf_status sf_env_check(sf_env *env, sf_sym condition, const char *reason, sf_error *err) {
  SF_TRY(sf_env_require(env, condition, err));
  sf_status status;
  SF_RESCUED(status, check(env, condition, reason, err), sf_out_of_memory(err));
  return status;
}

/* The part of a condition that backed symbols settle, as it stands at the hints. Null if none. */
static sf_sym settle(sf_env *env, sf_sym condition, bool *out_answer) {
  int64_t hint;
  if (sf_sym_hint(env, condition, &hint)) {
    *out_answer = hint != 0;
    return hint ? condition : sf_form_not(env, condition);
  }
  const sf_sym_node *node = sf_node_of(env, condition);
  if (node->form != SF_FORM_AND && node->form != SF_FORM_OR) return SF_NULL_SYM;
  for (int i = 0; i < 2; i++) {
    sf_sym part = settle(env, node->parts[i].of, out_answer);
    if (part.id && *out_answer == (node->form == SF_FORM_OR)) return part;
  }
  return SF_NULL_SYM;
}

static sf_status guard(sf_env *env, sf_sym condition, bool *out_answer, sf_error *err) {
  condition = sf_form_condition(env, condition);
  if (!condition.id) return too_deep(err);
  sf_truth truth = sf_sym_decide(env, condition);
  *out_answer = truth == SF_TRUE;
  if (truth != SF_UNPROVED) return SF_OK;
  sf_sym settled = settle(env, condition, out_answer);
  if (!settled.id)
    return sf_fail(err, SF_ERR_SHAPE,
                   "cannot tell whether %s: it depends on a size that has no hint (an unbacked "
                   "symbol). Give that size bounds, or state the answer with a check.",
                   sf_sym_text(env, condition));
  record(env, settled, true, NULL);
  return SF_OK;
}

sf_status sf_env_guard(sf_env *env, sf_sym condition, bool *out_answer, sf_error *err) {
  SF_TRY(sf_env_require(env, condition, err));
  sf_status status;
  SF_RESCUED(status, guard(env, condition, out_answer, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_env_restore(sf_env *env, sf_condition condition, sf_error *err) {
  SF_TRY(sf_env_require(env, condition.condition, err));
  sf_sym normal = sf_form_condition(env, condition.condition);
  if (!normal.id) return too_deep(err);
  record(env, normal, condition.is_guard, condition.reason);
  return SF_OK;
}
