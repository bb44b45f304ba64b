/* A libFuzzer target for size expressions. Each line of the input is parsed, decided, printed and
 * then made a fact. It aborts if an answer, a range or the printed text disagrees with evaluation.
 *
 *   clang -g -O1 -fsanitize=fuzzer,address,undefined -D_GNU_SOURCE -Iinclude -Isrc \
 *     tests/fuzz/fuzz_sym.c $(find src/sym -name '*.c') src/base/{arena,error,heap,map,text}.c
 *   ./a.out -max_len=300 scratch tests/fuzz/corpus/sym
 */
#include "sym/sym.h"

#include <stdlib.h>

enum { SYMBOLS = 4, POINTS = 300, MAX_LINES = 6 };

static const sf_range bounds[SYMBOLS] = {
    {0, SF_NO_MAX}, {1, SF_NO_MAX}, {2, 64}, {SF_NO_MIN, SF_NO_MAX}};

static void pick_point(uint64_t *state, int64_t *slots) {
  for (int i = 0; i < SYMBOLS; i++) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    int64_t size = (int64_t)(*state >> 40) % (2 << (*state >> 61));
    slots[i] = bounds[i].min == SF_NO_MIN ? (*state >> 39 & 1 ? size : -size)
                                          : sf_min(bounds[i].min + size, bounds[i].max);
  }
}

static void compare(sf_arena *arena, sf_env *env, sf_sym a) {
  sf_truth truth = sf_sym_decide(env, a);
  sf_range range = sf_sym_range(env, a);
  const char *text = sf_sym_text(env, a), *end = text + strlen(text);
  sf_sym again;
  sf_status status = sf_sym_parse(env, &text, end, &again, NULL);
  if (status != SF_OK || text != end) again = a; /* a limit, or a divisor now known to be 0 */

  sf_sym_code *code = sf_sym_code_create(arena, env);
  int facts[2 * MAX_LINES], fact_count = sf_env_condition_count(env);
  if (fact_count > SF_COUNT(facts)) return;
  for (int i = 0; i < fact_count; i++)
    facts[i] = sf_sym_code_slot(code, sf_env_condition(env, i).condition);
  int first = sf_sym_code_slot(code, a), second = sf_sym_code_slot(code, again);
  int64_t *slots = SF_NEW(arena, int64_t, sf_sym_code_size(code));
  uint64_t state = 1;
  for (int point = 0; point < POINTS; point++) {
    pick_point(&state, slots);
    bool is_allowed = sf_sym_code_run(code, slots, 0, sf_sym_code_size(code));
    for (int i = 0; i < fact_count; i++) is_allowed = is_allowed && slots[facts[i]];
    int64_t value = slots[first];
    if (is_allowed && (value != slots[second] || value < range.min || value > range.max ||
                       truth == (value ? SF_FALSE : SF_TRUE)))
      abort();
  }
}

static bool run(sf_arena *arena, sf_env *env, const char *at, const char *end) {
  for (int i = 0; i < SYMBOLS; i++)
    sf_sym_symbol(env, (char[]){"abci"[i], 0}, bounds[i].min, bounds[i].max, NULL);
  sf_sym a;
  for (int line = 0; line < MAX_LINES && sf_sym_parse(env, &at, end, &a, NULL) == SF_OK; line++) {
    compare(arena, env, a);
    sf_env_check(env, a, NULL, NULL);
    at += at < end;
  }
  return true;
}

static bool rescued(sf_arena *arena, sf_env *env, const char *text, size_t size) {
  bool finished;
  SF_RESCUED(finished, run(arena, env, text, text + size), false);
  return finished;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  sf_arena arena = {0};
  sf_env *env = sf_env_create();
  if (env) rescued(&arena, env, (const char *)data, size);
  sf_env_release(env);
  sf_arena_free(&arena);
  return 0;
}
