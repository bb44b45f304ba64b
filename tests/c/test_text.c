/* The .sf text form: round trips, and errors that point at the fault. */
#include "base/base.h"
#include "support/programs.h"

#include <stdio.h>
#include <stdlib.h>

#define CORPUS SF_SOURCE_DIR "/tests/fuzz/corpus/text/"

/* Destroys the graph. */
static char *printed(sf_graph *graph) {
  char *text = NULL;
  sf_error err;
  if (!CHECK_OK(sf_graph_print(graph, &text, &err), err)) exit(1);
  sf_graph_destroy(graph);
  return text;
}

static char *reprinted(const char *text) {
  sf_graph *graph = NULL;
  sf_error err;
  if (!CHECK_OK(sf_graph_parse(text, strlen(text), NULL, &graph, &err), err)) exit(1);
  return printed(graph);
}

static char *loaded(const char *path) {
  sf_graph *graph = NULL;
  sf_error err;
  if (!CHECK_OK(sf_graph_load(path, &graph, &err), err)) exit(1);
  return printed(graph);
}

static void test_every_statement_round_trips(void) {
  char *text = loaded(CORPUS "every_statement.sf"), *again = reprinted(text), line[256];
  CHECK_THAT(!strcmp(text, again), "%s\nbecame\n%s", text, again);
  FILE *file = fopen(CORPUS "every_statement.sf", "r");
  while (fgets(line, sizeof line, file))
    CHECK_THAT(strstr(text, line), "%s is not in\n%s", line, text);
  fclose(file);
  free(text);
  free(again);
}

static void test_printing_is_explicit(void) {
  char *text = loaded(CORPUS "by_hand.sf"), *again = reprinted(text);
  CHECK_THAT(strstr(text, "t0 = f32(x)\nt1 = max(t0, [1])\nt2 = reshape(t1, [rows, 1])\n"
                          "t3 = sub(t0, t2)\n") &&
                 strstr(again, "f32(1e-05)") && strstr(again, "output softmax = "),
             "%s", text);
  free(text);
  free(again);
}

static void test_constants_keep_their_bits(void) {
  static const char *const constants[] = {
      "f64(0.1)",    "f64(0.30000000000000004)",  "f32(-0.0)", "f32(100)", "f32(1e+30)",
      "f64(5e-324)", "i64(-9223372036854775808)", "f16(-inf)", "f32(nan)", "b8(1)"};
  for (int i = 0; i < SF_COUNT(constants); i++) {
    char body[64];
    snprintf(body, sizeof body, "output _ = %s\n", constants[i]);
    char *text = printed(graph_of(body));
    CHECK_THAT(strstr(text, body), "%s", text);
    free(text);
  }
}

static void test_precedence(void) {
  const char *found =
      interpreted("output 1 + 2 * 3 - 4; output 1 << 2 + 1 | 1; output -iota(2) * 2;"
                  "output 3 > 2 & 1; output 1 / 2; output 2 - -3 -1",
                  NULL, 0, NULL);
  CHECK_THAT(!strcmp(found, "3; 9; [2] 0 -2; 1; 0.5; 4"), "%s", found);
}

static void expect_error(const char *text, sf_status status, const char *words) {
  sf_graph *graph = NULL;
  sf_error err;
  CHECK_FAILS(sf_graph_parse(text, strlen(text), "a.sf", &graph, &err), err, status, words);
  sf_graph_destroy(graph);
}

static void test_errors(void) {
  expect_error("shapefuse 1\ninput x: f32[n]\ny = x + z  # typo\n", SF_ERR_INVALID,
               "a.sf:3:9: unknown name 'z'. Define it on an earlier line.\n"
               "  y = x + z  # typo\n"
               "          ^");
  expect_error("\xef\xbb\xbfshapefuse 1\r\n\r\ninput x: f32[n]\r\noutput x\r\n", SF_OK, "");
  expect_error("", SF_ERR_INVALID, "1:1: expected the header line 'shapefuse 1'");
  expect_error("shapefuse 2", SF_ERR_INVALID, "1:11: this is version 2");
  static const char *const cases[][2] = {
      {"input x: float[n]", "2:10: expected a dtype"},
      {"input x: f32[n", "2:15: expected ',' or ']', found the end of the text"},
      {"input x: f32[2] strides [1, 1]", "2:25: this list has 2 items"},
      {"input x: f32; input x: f32", "3:8: an earlier input has this name"},
      {"input a \"\xc3\xa9\" f32", "2:13: expected ':'"},
      {"x = iota(2) + 0.5", "2:15: this number is not a value of int64"},
      {"x = iota(2) + f32(1)", "2:13: add: one operand is int64"},
      {"x = 1 < 2 < 3", "2:11: comparisons do not chain"},
      {"x = 1.2.3", "2:5: '1.2.3' is not a number"},
      {"x = 99999999999999999999", "2:5: 99999999999999999999 does not fit"},
      {"x = sum(1, axis=0)", "2:12: this argument is not one of sum(x[, axes, keep])"},
      {"x = reshape(1)", "2:5: 'sizes' is missing from reshape(x, sizes)"},
      {"x = softmax(1)", "2:5: unknown function 'softmax'"},
      {"x = 1 2", "2:7: expected the end of the line, found '2'"},
      {"nan = 1", "2:1: expected 'name =', symbol"},
      {"check 1 < 0 \"open", "2:13: this string has no closing quote"},
      {"update x = 1", "2:8: expected the name of a tensor input"},
      {"input n: size; item n = 1", "3:7: item: 'n' already has a value"},
  };
  for (int i = 0; i < SF_COUNT(cases); i++) {
    sf_graph *graph = NULL;
    sf_error err = {0};
    CHECK(parse_body(cases[i][0], &graph, &err) != SF_OK);
    CHECK_THAT(strstr(err.message, cases[i][1]), "%s gave %s", cases[i][0], err.message);
  }
}

static void test_limits(void) {
  char text[4096] = "shapefuse 1\nx = ";
  memset(text + strlen(text), '(', 4000);
  expect_error(text, SF_ERR_LIMIT, "nests deeper than 100");
  sf_graph *graph = NULL;
  sf_error err;
  CHECK_FAILS(sf_graph_parse(text, (size_t)SF_MAX_TEXT_BYTES + 1, NULL, &graph, &err), err,
              SF_ERR_LIMIT, "256 MiB");
  CHECK_FAILS(sf_graph_load(CORPUS "absent.sf", &graph, &err), err, SF_ERR_IO, "No such file");
  CHECK_FAILS(sf_graph_load(CORPUS, &graph, &err), err, SF_ERR_IO, "directory");
}

int main(void) {
  test_every_statement_round_trips();
  test_printing_is_explicit();
  test_constants_keep_their_bits();
  test_precedence();
  test_errors();
  test_limits();
  return check_status();
}
