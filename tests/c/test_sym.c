/* Normal forms, text, facts and the flat evaluator. The prover's own tests are in Python. */
#include "sym/sym.h"

#include <stdio.h>

static int failures;

#define EXPECT(condition) expect(condition, #condition, __LINE__)

static void expect(bool holds, const char *text, int line) {
  if (!holds) printf("line %d: %s\n", line, text);
  failures += !holds;
}

static sf_sym parse(sf_env *env, const char *text) {
  sf_sym result = {0};
  sf_error err = {0};
  const char *end = text + strlen(text);
  expect(sf_sym_parse(env, &text, end, &result, &err) == SF_OK && text == end, err.message, 0);
  return result;
}

static void check(sf_env *env, const char *text) {
  expect(sf_env_check(env, parse(env, text), NULL, NULL) == SF_OK, text, 0);
}

static bool prints(sf_env *env, sf_sym a, const char *expected) {
  bool same = !strcmp(sf_sym_text(env, a), expected);
  if (!same) printf("got %s for %s\n", sf_sym_text(env, a), expected);
  return same;
}

/* Sizes a, b and c, and an integer i. */
static sf_env *create(void) {
  sf_env *env = sf_env_create();
  for (int i = 0; i < 3; i++) sf_sym_symbol(env, (char[]){"abc"[i], 0}, 0, SF_NO_MAX, NULL);
  sf_sym_symbol(env, "i", SF_NO_MIN, SF_NO_MAX, NULL);
  return env;
}

static void test_normal_forms(sf_env *env) {
  static const char *const cases[][2] = {
      {"(a + b)*(a - b)", "a*a - b*b"},
      {"b*((c + 7)//8*8)", "8*b*ceildiv(c, 8)"},
      {"-(c // -8)", "ceildiv(c, 8)"},
      {"(c - 1)//2 + 1", "ceildiv(c, 2)"},
      {"ceildiv(ceildiv(c, 4), 32)", "ceildiv(c, 128)"},
      {"i//2//3", "i//6"},
      {"(4*a + 2) % 4", "2"},
      {"(i % 16) % 4", "i % 4"},
      {"(a*b + a)//(b + 1)", "a"},
      {"a*b//b", "(a*b)//b"},
      {"max(a, 0) + min(a + b, a)", "2*a"},
      {"not 2*a < 5", "a >= 3"},
      {"0 <= i < a", "i >= 0 and i < a"},
      {"select(i < 0, i + a, i)", "i + select(i <= -1, a, 0)"},
  };
  for (int i = 0; i < SF_COUNT(cases); i++) {
    sf_sym form = parse(env, cases[i][0]);
    EXPECT(prints(env, form, cases[i][1]));
    EXPECT(sf_sym_same(form, parse(env, cases[i][1])));
  }
}

static bool quotient_is(sf_env *env, const char *a, const char *b, const char *expected) {
  sf_sym quotient;
  if (!sf_sym_quotient(env, parse(env, a), parse(env, b), &quotient)) return !expected;
  return expected && prints(env, quotient, expected);
}

static void test_quotients(sf_env *env) {
  EXPECT(quotient_is(env, "6*a*b*(c + 1)", "2*b*c + 2*b", "3*a"));
  EXPECT(quotient_is(env, "c", "32", NULL));
  EXPECT(quotient_is(env, "a*c", "b", NULL));
  check(env, "c % 32 == 0");
  EXPECT(quotient_is(env, "c", "32", "c//32"));
  EXPECT(quotient_is(env, "c", "c//32", "32"));
  EXPECT(quotient_is(env, "a*c", "32", "a*(c//32)"));
  check(env, "a == b");
  EXPECT(sf_sym_equal(env, parse(env, "a"), parse(env, "b")));
  EXPECT(quotient_is(env, "a*i", "b", "i"));
}

static void test_code(sf_env *env) {
  sf_arena arena = {0};
  sf_sym_code *code = sf_sym_code_create(&arena, env);
  int grid = sf_sym_code_slot(code, parse(env, "ceildiv(a, 128)"));
  int by_zero = sf_sym_code_slot(code, parse(env, "c//b"));
  int wrapped = sf_sym_code_slot(code, parse(env, "select(i < 0, i + c, i)"));
  int mark = sf_sym_code_size(code);
  sf_sym_code_slot(code, parse(env, "a*c"));
  int64_t slots[64] = {INT64_MAX, 0, 5, INT64_MAX};
  EXPECT(sf_sym_code_run(code, slots, 0, mark));
  EXPECT(slots[grid] == INT64_MAX / 128 + 1 && slots[by_zero] == 0 && slots[wrapped] == INT64_MAX);
  EXPECT(!sf_sym_code_run(code, slots, mark, sf_sym_code_size(code)));
  sf_arena_free(&arena);
}

static void test_clone(sf_env *env) {
  sf_sym small = parse(env, "a*b <= 64");
  check(env, "a <= 8");
  sf_env *copy = sf_env_clone(env);
  check(copy, "b <= 8");
  EXPECT(sf_sym_same(parse(copy, "a*b"), parse(env, "a*b")));
  EXPECT(sf_sym_proves(copy, small) && !sf_sym_proves(env, small));
  sf_env_release(copy);
}

static bool run(void (*test)(sf_env *env)) {
  sf_env *env = create();
  test(env);
  EXPECT(sf_env_status(env, NULL) == SF_OK);
  sf_env_release(env);
  return true;
}

static bool rescued(void (*test)(sf_env *env)) {
  bool finished;
  SF_RESCUED(finished, run(test), false);
  return finished;
}

int main(void) {
  void (*const tests[])(sf_env *) = {test_normal_forms, test_quotients, test_code, test_clone};
  for (int i = 0; i < SF_COUNT(tests); i++) EXPECT(rescued(tests[i]));
  return failures != 0;
}
