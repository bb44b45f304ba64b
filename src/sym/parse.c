/* Reads the text that print.c writes, by precedence climbing. */
#include "sym/node.h"

enum { MAX_NESTING = 200, NOT_STRENGTH = 3, COMPARE_STRENGTH = 4, SIGN_STRENGTH = 7 };

typedef sf_sym (*builder)(sf_env *env, sf_sym a, sf_sym b);

typedef struct {
  const char *token;
  builder build;
  int strength;
  bool swaps;
} infix;

/* A token comes before any that it starts with. */
static const infix operators[] = {
    {"or", sf_form_or, 1, false},
    {"and", sf_form_and, 2, false},
    {"==", sf_form_eq, COMPARE_STRENGTH, false},
    {"!=", sf_form_ne, COMPARE_STRENGTH, false},
    {"<=", sf_form_le, COMPARE_STRENGTH, false},
    {">=", sf_form_le, COMPARE_STRENGTH, true},
    {"<", sf_form_lt, COMPARE_STRENGTH, false},
    {">", sf_form_lt, COMPARE_STRENGTH, true},
    {"+", sf_form_add, 5, false},
    {"-", sf_form_sub, 5, false},
    {"*", sf_form_mul, 6, false},
    {"//", sf_form_div, 6, false},
    {"%", sf_form_mod, 6, false},
};

static const struct {
  const char *name;
  builder build; /* NULL for select */
} functions[] = {
    {"ceildiv", sf_form_ceildiv}, {"min", sf_form_min}, {"max", sf_form_max}, {"select", NULL}};

typedef struct {
  sf_env *env;
  const char *at, *end;
  int nesting;
  sf_error *err;
} parser;

static sf_status parse(parser *in, int least, sf_sym *out);

static void skip_blanks(parser *in) {
  while (in->at < in->end && (*in->at == ' ' || *in->at == '\t')) in->at++;
}

/* Moves past the token, and the blanks before it, only if it is next. */
static bool accept(parser *in, const char *token) {
  parser ahead = *in;
  skip_blanks(&ahead);
  size_t length = strlen(token), left = (size_t)(in->end - ahead.at);
  if (left < length || memcmp(ahead.at, token, length) != 0) return false;
  if (left > length && sf_is_name_char(*token) && sf_is_name_char(ahead.at[length])) return false;
  in->at = ahead.at + length;
  return true;
}

static sf_status expect(parser *in, const char *token) {
  if (accept(in, token)) return SF_OK;
  skip_blanks(in);
  return sf_fail(in->err, SF_ERR_INVALID, "expected '%s' in a size expression", token);
}

static sf_status within_limits(parser *in, sf_sym result) {
  if (result.id) return SF_OK;
  return sf_fail(in->err, SF_ERR_LIMIT, "a size expression overflows 64 bits or is too large");
}

static sf_status apply(parser *in, builder build, sf_sym a, sf_sym b, sf_sym *out) {
  bool divides = build == sf_form_div || build == sf_form_mod || build == sf_form_ceildiv;
  if (divides && sf_sym_is(in->env, b, 0))
    return sf_fail(in->err, SF_ERR_INVALID, "a size expression divides by zero");
  *out = build(in->env, a, b);
  return within_limits(in, *out);
}

static bool at_digit(const parser *in) {
  return in->at < in->end && *in->at >= '0' && *in->at <= '9';
}

static sf_status parse_number(parser *in, int sign, sf_sym *out) {
  const char *start = in->at;
  int64_t value = 0;
  for (; at_digit(in); in->at++) {
    if (__builtin_mul_overflow(value, 10, &value) ||
        __builtin_add_overflow(value, sign * (*in->at - '0'), &value)) {
      in->at = start;
      return sf_fail(in->err, SF_ERR_LIMIT, "a number in a size expression overflows 64 bits");
    }
  }
  *out = sf_form_int(in->env, value);
  return SF_OK;
}

static sf_status parse_arguments(parser *in, builder build, sf_sym *out) {
  sf_sym arguments[3];
  for (int i = 0; i < (build ? 2 : 3); i++) {
    if (i) SF_TRY(expect(in, ","));
    SF_TRY(parse(in, 0, &arguments[i]));
  }
  SF_TRY(expect(in, ")"));
  if (build) return apply(in, build, arguments[0], arguments[1], out);
  *out = sf_form_select(in->env, arguments[0], arguments[1], arguments[2]);
  return within_limits(in, *out);
}

static sf_status parse_name(parser *in, sf_sym *out) {
  const char *start = in->at;
  for (int i = 0; i < SF_COUNT(functions); i++) {
    if (accept(in, functions[i].name) && accept(in, "("))
      return parse_arguments(in, functions[i].build, out);
    in->at = start;
  }
  size_t length = 0;
  while (start + length < in->end && sf_is_name_char(start[length])) length++;
  if (!length) return sf_fail(in->err, SF_ERR_INVALID, "expected a number, a symbol or '('");
  const int64_t *id = sf_map_get(&in->env->names, start, length);
  if (!id)
    return sf_fail(in->err, SF_ERR_INVALID, "unknown symbol '%.*s': declare it before its use",
                   (int)sf_min((int64_t)length, 100), start);
  in->at += length;
  *out = (sf_sym){(uint32_t)*id};
  return SF_OK;
}

static sf_status parse_operand(parser *in, sf_sym *out) {
  skip_blanks(in);
  if (at_digit(in)) return parse_number(in, 1, out);
  if (accept(in, "(")) {
    SF_TRY(parse(in, 0, out));
    return expect(in, ")");
  }
  if (accept(in, "-")) {
    if (at_digit(in)) return parse_number(in, -1, out);
    SF_TRY(parse(in, SIGN_STRENGTH, out));
    return apply(in, sf_form_sub, sf_form_int(in->env, 0), *out, out);
  }
  if (!accept(in, "not")) return parse_name(in, out);
  SF_TRY(parse(in, NOT_STRENGTH, out));
  *out = sf_form_not(in->env, *out);
  return within_limits(in, *out);
}

static const infix *accept_operator(parser *in, int least) {
  parser ahead = *in;
  if (accept(&ahead, "->")) return NULL;
  for (int i = 0; i < SF_COUNT(operators); i++)
    if (operators[i].strength >= least && accept(in, operators[i].token)) return &operators[i];
  return NULL;
}

static sf_status parse(parser *in, int least, sf_sym *out) {
  if (++in->nesting > MAX_NESTING)
    return sf_fail(in->err, SF_ERR_LIMIT, "a size expression nests deeper than %d", MAX_NESTING);
  SF_TRY(parse_operand(in, out));
  sf_sym compared = SF_NULL_SYM; /* a < b < c means a < b and b < c */
  for (const infix *op = accept_operator(in, least); op; op = accept_operator(in, least)) {
    bool chains = op->strength == COMPARE_STRENGTH && compared.id;
    sf_sym left = chains ? compared : *out, right, result;
    SF_TRY(parse(in, op->strength + 1, &right));
    SF_TRY(apply(in, op->build, op->swaps ? right : left, op->swaps ? left : right, &result));
    if (chains) SF_TRY(apply(in, sf_form_and, *out, result, &result));
    compared = op->strength == COMPARE_STRENGTH ? right : SF_NULL_SYM;
    *out = result;
  }
  in->nesting--;
  return SF_OK;
}

sf_status sf_sym_parse(sf_env *env, const char **cursor, const char *end, sf_sym *out_expression,
                       sf_error *err) {
  parser in = {env, *cursor, end, 0, err};
  sf_status status = parse(&in, 0, out_expression);
  *cursor = in.at;
  return status;
}
