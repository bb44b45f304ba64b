/* Normal forms, text, facts and the flat evaluator. The prover's own tests are in Python. */
#include "check.h"
#include "sym/sym.h"

static sf_sym parse(sf_env *env, const char *text) {
  sf_sym result = {0};
  sf_error err;
  const char *end = text + strlen(text);
  CHECK_OK(sf_sym_parse(env, &text, end, &result, &err), err);
  CHECK_THAT(text == end, "left unread: %s", text);
  return result;
}

static void check(sf_env *env, const char *text) {
  sf_error err;
  CHECK_OK(sf_env_check(env, parse(env, text), NULL, &err), err);
}

static bool proves(sf_env *env, const char *text) { return sf_sym_proves(env, parse(env, text)); }

static bool prints(sf_env *env, sf_sym a, const char *expected) {
  const char *text = sf_sym_text(env, a);
  return CHECK_THAT(!strcmp(text, expected), "got %s for %s", text, expected);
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
    CHECK(prints(env, form, cases[i][1]));
    CHECK(sf_sym_same(form, parse(env, cases[i][1])));
  }
}

static bool quotient_is(sf_env *env, const char *a, const char *b, const char *expected) {
  sf_sym quotient;
  if (!sf_sym_quotient(env, parse(env, a), parse(env, b), &quotient)) return !expected;
  return expected && prints(env, quotient, expected);
}

static void test_quotients(sf_env *env) {
  CHECK(quotient_is(env, "6*a*b*(c + 1)", "2*b*c + 2*b", "3*a"));
  CHECK(quotient_is(env, "c", "32", NULL));
  CHECK(quotient_is(env, "a*c", "b", NULL));
  check(env, "c % 32 == 0");
  CHECK(quotient_is(env, "c", "32", "c//32"));
  CHECK(quotient_is(env, "c", "c//32", "32"));
  CHECK(quotient_is(env, "a*c", "32", "a*(c//32)"));
  check(env, "a == b");
  CHECK(sf_sym_equal(env, parse(env, "a"), parse(env, "b")));
  CHECK(quotient_is(env, "a*i", "b", "i"));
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
  CHECK(sf_sym_code_run(code, slots, 0, mark));
  CHECK(slots[grid] == INT64_MAX / 128 + 1 && slots[by_zero] == 0 && slots[wrapped] == INT64_MAX);
  CHECK(!sf_sym_code_run(code, slots, mark, sf_sym_code_size(code)));
  sf_arena_free(&arena);
}

static void test_clone(sf_env *env) {
  sf_sym small = parse(env, "a*b <= 64");
  check(env, "a <= 8");
  sf_env *copy = sf_env_clone(env);
  check(copy, "b <= 8");
  CHECK(sf_sym_same(parse(copy, "a*b"), parse(env, "a*b")));
  CHECK(sf_sym_proves(copy, small) && !sf_sym_proves(env, small));
  sf_env_release(copy);
}

static void test_parse_errors(sf_env *env) {
  static const struct {
    const char *text, *words;
    sf_status status;
    int position;
  } cases[] = {
      {"a + n", "unknown symbol 'n'", SF_ERR_INVALID, 4},
      {"min(a b)", "expected ','", SF_ERR_INVALID, 6},
      {"(a + \n1)", "expected a number", SF_ERR_INVALID, 5},
      {"a // (b - b)", "divides by zero", SF_ERR_INVALID, 12},
      {"1 + 9223372036854775808", "overflows", SF_ERR_LIMIT, 4},
  };
  sf_sym result;
  sf_error err;
  for (int i = 0; i < SF_COUNT(cases); i++) {
    const char *at = cases[i].text;
    CHECK_FAILS(sf_sym_parse(env, &at, at + strlen(at), &result, &err), err, cases[i].status,
                cases[i].words);
    CHECK(at - cases[i].text == cases[i].position);
  }
  char deep[5000];
  memset(deep, '(', sizeof deep);
  const char *at = deep;
  CHECK_FAILS(sf_sym_parse(env, &at, deep + sizeof deep, &result, &err), err, SF_ERR_LIMIT,
              "nests");
}

/* Until b is known, nothing has tested the facts that put a above 5. */
static void test_late_facts(sf_env *env) {
  check(env, "5 <= b <= a");
  CHECK(proves(env, "a >= 5"));
  sf_sym_mark_late(env, parse(env, "b"));
  CHECK(!proves(env, "a >= 5"));
  CHECK(proves(env, "a + b >= 10"));
}

static void test_conditions_are_kept(sf_env *env) {
  check(env, "a % 16 == 0");
  check(env, "a % 8 == 0");
  CHECK(sf_env_condition_count(env) == 1);
  CHECK(prints(env, sf_env_condition(env, 0).condition, "a % 16 == 0"));
  check(env, "c <= b and b <= a");
  check(env, "c <= a"); /* b may yet turn out to be late */
  CHECK(sf_env_condition_count(env) == 4);
}

static void test_portable_text(sf_env *env) {
  static const char *const texts[] = {"ceildiv(a*b, 128)", "i//4", "3*(i % b) - c//(a + 1)",
                                      "select(i < a and b > 2 or c == 0, a//2, 7)"};
  sf_sym symbols[4];
  for (int i = 0; i < 4; i++) symbols[i] = sf_env_symbol(env, i).symbol;
  for (int i = 0; i < SF_COUNT(texts); i++) {
    const char *portable = sf_sym_portable_text(env, parse(env, texts[i]));
    CHECK(!strpbrk(portable, "/%") && !strstr(portable, "select") && !strstr(portable, " or "));
    for (int64_t k = 0; k < 40; k++) {
      int64_t values[] = {k * 37 % 130, 1 + k % 5, k % 3 * 50, k - 20}, expected = 0, got = 1;
      sf_sym_evaluate(env, parse(env, texts[i]), 4, symbols, values, &expected, NULL);
      sf_sym_evaluate(env, parse(env, portable), 4, symbols, values, &got, NULL);
      CHECK_THAT(got == expected, "%s differs from %s", portable, texts[i]);
    }
  }
}

static bool run(void (*test)(sf_env *env)) {
  sf_env *env = create();
  test(env);
  CHECK(sf_env_status(env, NULL) == SF_OK);
  sf_env_release(env);
  return true;
}

static bool rescued(void (*test)(sf_env *env)) {
  bool finished;
  SF_RESCUED(finished, run(test), false);
  return finished;
}

int main(void) {
  void (*const tests[])(sf_env *) = {
      test_normal_forms, test_quotients,           test_code,         test_clone, test_parse_errors,
      test_late_facts,   test_conditions_are_kept, test_portable_text};
  for (int i = 0; i < SF_COUNT(tests); i++) CHECK(rescued(tests[i]));
  return check_status();
}
