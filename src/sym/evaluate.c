/* Evaluating one expression, with errors explained. */
#include "sym/node.h"

typedef struct {
  sf_env *env;
  sf_map values;
  sf_error *err;
} evaluation;

static sf_status value_of(evaluation *state, sf_sym a, int64_t *out_value) {
  sf_env *env = state->env;
  const int64_t *known = sf_map_get(&state->values, &a, sizeof a);
  if (known) {
    *out_value = *known;
    return SF_OK;
  }
  const sf_sym_node *node = sf_node_of(env, a);
  if (node->form == SF_FORM_SYMBOL)
    return sf_fail(state->err, SF_ERR_INVALID, "symbol '%s' has no value: pass one",
                   sf_sym_text(env, a));
  sf_sym_node rounded = {.form = SF_FORM_CEILDIV, .count = 2};
  sf_part operands[2];
  if (sf_form_rounds_up(env, a, &operands[0].of)) { /* (n + 7) // 8 could overflow */
    operands[1] = node->parts[1];
    rounded.parts = operands;
    node = &rounded;
  }
  int64_t *parts = SF_NEW(&env->scratch, int64_t, node->count);
  for (int i = 0; i < node->count; i++) {
    bool is_skipped = i > 0 && (node->form == SF_FORM_SELECT ? (i == 1) == !parts[0]
                                : node->form == SF_FORM_AND  ? !parts[0]
                                                            : node->form == SF_FORM_OR && parts[0]);
    if (!is_skipped) SF_TRY(value_of(state, node->parts[i].of, &parts[i]));
  }
  bool divides =
      node->form == SF_FORM_DIV || node->form == SF_FORM_CEILDIV || node->form == SF_FORM_MOD;
  if (divides && !parts[1])
    return sf_fail(state->err, SF_ERR_INVALID, "%s divides by zero at these values",
                   sf_sym_text(env, a));
  if (!sf_form_value(node, parts, out_value))
    return sf_fail(state->err, SF_ERR_LIMIT, "%s overflows 64 bits at these values",
                   sf_sym_text(env, a));
  sf_map_put(&state->values, &env->scratch, &a, sizeof a, *out_value);
  return SF_OK;
}

static sf_status evaluate(sf_env *env, sf_sym a, int count, const sf_sym *symbols,
                          const int64_t *values, int64_t *out_value, sf_error *err) {
  sf_arena_free(&env->scratch);
  evaluation state = {.env = env, .err = err};
  for (int i = 0; i < count; i++) {
    if (!sf_sym_is_symbol(env, symbols[i]))
      return sf_fail(err, SF_ERR_INVALID, "value %d is given for something that is no symbol", i);
    /* Normal forms lean on the bounds, so outside them the answer could be wrong. */
    sf_symbol_info info = sf_env_symbol(env, sf_sym_symbol_position(env, symbols[i]));
    bool is_low = values[i] < info.bounds.min;
    if (is_low || values[i] > info.bounds.max)
      return sf_fail(err, SF_ERR_SHAPE, "symbol '%s' is %" PRId64 ", %s %" PRId64, info.name,
                     values[i], is_low ? "below its min" : "above its max",
                     is_low ? info.bounds.min : info.bounds.max);
    sf_map_put(&state.values, &env->scratch, &symbols[i], sizeof *symbols, values[i]);
  }
  return value_of(&state, a, out_value);
}

sf_status sf_sym_evaluate(sf_env *env, sf_sym a, int count, const sf_sym *symbols,
                          const int64_t *values, int64_t *out_value, sf_error *err) {
  SF_TRY(sf_env_require(env, a, err));
  sf_status status;
  SF_RESCUED(status, evaluate(env, a, count, symbols, values, out_value, err),
             sf_out_of_memory(err));
  return status;
}
