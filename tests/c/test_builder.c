/* The builders: what they refuse, what they rewrite, and their limits. */
#include "graph/graph.h"
#include "support/programs.h"

#include <stdio.h>

static const char inputs[] = "input x: f32[m, n] strides [n, 1]; input v: f32[n]; input i: i32[n];"
                             "input h: f16[n]; input s: f32; input e: f32[0, n];";

static sf_status parse_output(const char *expression, sf_graph **out_graph, sf_error *err) {
  char body[1024];
  snprintf(body, sizeof body, "%s output %s", inputs, expression);
  return parse_body(body, out_graph, err);
}

static void test_refusals(void) {
  static const struct {
    const char *expression;
    sf_status status;
    const char *words;
  } cases[] = {
      {"v + i", SF_ERR_DTYPE, "add: one operand is float32 and another is int32"},
      {"exp(i)", SF_ERR_DTYPE, "exp is not defined on int32"},
      {"exp(v, v)", SF_ERR_INVALID, "exp takes 1 operand, not 2"},
      {"select(v, v, v)", SF_ERR_DTYPE, "the condition is float32"},
      {"bitcast(v, i64)", SF_ERR_DTYPE, "differ in width"},
      {"iota(2) + iota(3)", SF_ERR_SHAPE, "add: the sizes 2 and 3 on axis 0 must be equal"},
      {"iota(-1)", SF_ERR_SHAPE, "-1 must not be negative"},
      {"reshape(iota(6), [4])", SF_ERR_SHAPE, "6 elements and the new shape's 4"},
      {"permute(x, [1, -1])", SF_ERR_SHAPE, "axis 1 appears twice"},
      {"expand(x, [n])", SF_ERR_SHAPE, "rank 2 cannot broadcast to rank 1"},
      {"sum(x, 2)", SF_ERR_SHAPE, "rank 2 has no axis 2"},
      {"slice(x, 0, step=0)", SF_ERR_SHAPE, "must not be zero"},
      {"narrow(iota(4), 0, 2, 3)", SF_ERR_SHAPE, "from 2 to 4 must lie in the axis"},
      {"pad(v, [0], [0], v)", SF_ERR_SHAPE, "the fill has rank 1"},
      {"cat([x, v])", SF_ERR_SHAPE, "ranks 2 and 1"},
      {"cat([])", SF_ERR_INVALID, "at least one part"},
      {"strided(-v, [1], [1])", SF_ERR_INVALID, "neg has no memory of its own"},
      {"strided(layout(iota(4), [1]), [3], [2])", SF_ERR_SHAPE, "ends at element 4"},
      {"gather(v, [v], [n])", SF_ERR_DTYPE, "the index for axis 0 is float32"},
      {"scatter(v, [i], v, sub)", SF_ERR_INVALID, "cannot combine by sub"},
      {"expand(s, [1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1])", SF_ERR_LIMIT, "rank 17 is over the limit"},
      {"x; item k = i64(3); input late: f32[k]", SF_ERR_INVALID, "'k', which is known only part"},
      {"x; output _: view(0, [1], [1])", SF_ERR_INVALID, "leaves its strides open"},
  };
  for (int i = 0; i < SF_COUNT(cases); i++) {
    sf_graph *graph = NULL;
    sf_error err;
    CHECK_FAILS(parse_output(cases[i].expression, &graph, &err), err, cases[i].status,
                cases[i].words);
    sf_graph_destroy(graph);
  }
}

/* The simplified graph's operators, after its inputs. */
static void spell_operators(const sf_graph *graph, char *out_text, size_t room) {
  sf_graph *simple = NULL;
  sf_error err;
  *out_text = '\0';
  if (!CHECK_OK(sf_graph_simplified(graph, (sf_followed){0}, &simple, &err), err)) return;
  for (int i = 1 + simple->parameters.count, used = 0; i < simple->nodes.count; i++)
    used += snprintf(out_text + used, room - (size_t)used, "%s%s", used ? " " : "",
                     sf_op_describe(simple->nodes.items[i].op)->name);
  sf_graph_destroy(simple);
}

static void test_rewrites(void) {
  static const char *const cases[][2] = {
      {"v * exp(v) - exp(v) * v", "exp mul sub"},
      {"copy(v * (f32(3) - 2) / 1 - 0 + -0.0)", ""},
      {"v + 0", "constant reshape expand add"},
      {"v * 0", "constant reshape expand mul"},
      {"i * 0 + i", ""},
      {"v / 4", "constant reshape expand mul"},
      {"v / 3", "constant reshape expand div"},
      {"h / 5.9604644775390625e-8", "constant reshape expand div"},
      {"pow(-(-v), 2)", "mul"},
      {"select(f32(1) < 2, v, exp(v))", ""},
      {"f16(f32(h))", ""},
      {"f32(f16(v))", "cast cast"},
      {"i8(f64(i))", "cast cast"},
      {"bitcast(bitcast(v, i32), f32)", ""},
      {"bitcast(i32(2139095041), f32)", "constant bitcast"},
      {"reshape(reshape(x, [m * n]), [m, n])", ""},
      {"permute(permute(x, [1, 0]), [1, 0])", ""},
      {"exp(expand(v, [m, n]))", "reshape exp expand"},
      {"exp(permute(expand(v, [m, n]), [1, 0]))", "reshape permute exp expand"},
      {"x * exp(expand(s, [m, n]) + s)", "add exp reshape expand mul"},
      {"slice(x, 1, 0, 9223372036854775807)", ""},
      {"slice(slice(x, 0, 1), 1, step=2)", "slice"},
      {"pad(x, [0, 0], [0, 0])", ""},
      {"pad(iota(5), [-1], [-1])", "iota slice"},
      {"cat([e, x, e])", ""},
      {"sum(x, [])", ""},
      {"max(exp(e), 0)", "constant reshape expand"},
      {"layout(layout(x, [1, m]), [n, 1])", ""},
      {"narrow(v, 0, 0, m); check n == m", ""},
  };
  for (int i = 0; i < SF_COUNT(cases); i++) {
    sf_graph *graph = NULL;
    sf_error err;
    char found[256];
    if (!CHECK_OK(parse_output(cases[i][0], &graph, &err), err)) continue;
    spell_operators(graph, found, sizeof found);
    CHECK_THAT(!strcmp(found, cases[i][1]), "%s became \"%s\"", cases[i][0], found);
    sf_graph_destroy(graph);
  }
}

static void test_first_error_is_kept(void) {
  sf_graph *graph = graph_of(inputs), *simple = NULL;
  sf_error err;
  sf_value bad = sf_unary(graph, SF_OP_EXP, sf_integer(graph, SF_INT8, 1));
  CHECK(!bad.id && !sf_cast(graph, bad, SF_BOOL).id && sf_output(graph, bad, NULL) == -1);
  CHECK_FAILS(sf_graph_simplified(graph, (sf_followed){0}, &simple, &err), err, SF_ERR_DTYPE,
              "exp is not defined");
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_DTYPE, "exp is not defined");
  CHECK(sf_graph_status(graph, NULL) == SF_OK);
  sf_unary(graph, SF_OP_EXP, (sf_value){1000});
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_INVALID, "not a value of this graph");
  sf_sym failed = sf_sym_symbol(graph->env, "n", 0, 1, NULL);
  sf_slice(graph, (sf_value){1}, 0, failed, (sf_sym){0}, (sf_sym){0});
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_INVALID, "exists already");
  sf_graph_destroy(graph);
}

static void test_ports(void) {
  sf_graph *graph = graph_of("input x: i8[n]; input k: size; update x = x + 1;"
                             "output y = x < 0; output _: view(0, [n], [1])");
  sf_port port;
  CHECK(sf_graph_input_count(graph) == 2 && sf_graph_output_count(graph) == 2);
  CHECK(sf_graph_input(graph, 0, &port) && port.dtype == SF_INT8 && port.is_updated);
  CHECK(sf_graph_input(graph, 1, &port) && port.kind == SF_PORT_SIZE && !strcmp(port.name, "k"));
  CHECK(sf_graph_output(graph, 0, &port) && !strcmp(port.name, "y") && !port.strides);
  CHECK(sf_graph_output(graph, 1, &port) && port.dtype == SF_BOOL && !port.name);
  CHECK(!sf_graph_input(graph, 2, &port) && !sf_graph_output(graph, -1, &port));
  sf_graph_destroy(graph);
}

static void test_input_limit(void) {
  sf_graph *graph = graph_of("");
  sf_error err;
  for (int i = 0; i < SF_MAX_INPUTS; i++) sf_scalar_input(graph, NULL, SF_INT32);
  CHECK_OK(sf_graph_status(graph, &err), err);
  CHECK(!sf_scalar_input(graph, NULL, SF_INT32).id);
  CHECK_FAILS(sf_graph_status(graph, &err), err, SF_ERR_LIMIT, "limit of 65536 inputs");
  sf_graph_destroy(graph);
}

/* Too deep for any pass that recurses, and too long for one that is quadratic. */
static void test_long_chain(void) {
  enum { LENGTH = 100000 };
  sf_graph *graph = graph_of("input x: i64"), *simple = NULL;
  sf_value x = {1}, total = x;
  for (int i = 0; i < LENGTH; i++) total = sf_binary(graph, SF_OP_ADD, total, x);
  sf_output(graph, total, NULL);
  sf_datum result;
  sf_error err;
  if (CHECK_OK(sf_graph_simplified(graph, (sf_followed){0}, &simple, &err), err) &&
      CHECK_OK(sf_interpret(simple, NULL, 1, &INTEGER(2), &result, &err), err)) {
    CHECK(element_value(&result.tensor, 0) == 2 * (LENGTH + 1));
    sf_release(&result.tensor);
  }
  sf_graph_destroy(simple);
  sf_graph_destroy(graph);
}

int main(void) {
  test_refusals();
  test_rewrites();
  test_first_error_is_kept();
  test_ports();
  test_input_limit();
  test_long_chain();
  return check_status();
}
