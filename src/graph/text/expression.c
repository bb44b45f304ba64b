/* expression.c: tensor expressions, by precedence climbing. Precedence is Python's. */
#include "base/scalar.h"
#include "graph/text/reader.h"

enum { MAX_NESTING = 100, COMPARISON = 1, PREFIX = 8 };

/* A token comes before any that it starts with. */
static const struct {
  const char *token;
  sf_op op;
  int strength;
  bool swaps;
} infixes[] = {
    {"<<", SF_OP_SHIFT_LEFT, 5, false},  {">>", SF_OP_SHIFT_RIGHT, 5, false},
    {"==", SF_OP_EQ, COMPARISON, false}, {"!=", SF_OP_NE, COMPARISON, false},
    {"<=", SF_OP_LE, COMPARISON, false}, {">=", SF_OP_LE, COMPARISON, true},
    {"<", SF_OP_LT, COMPARISON, false},  {">", SF_OP_LT, COMPARISON, true},
    {"|", SF_OP_OR, 2, false},           {"^", SF_OP_XOR, 3, false},
    {"&", SF_OP_AND, 4, false},          {"+", SF_OP_ADD, 6, false},
    {"-", SF_OP_SUB, 6, false},          {"*", SF_OP_MUL, 7, false},
    {"//", SF_OP_FLOOR_DIV, 7, false},   {"/", SF_OP_DIV, 7, false},
    {"%", SF_OP_MOD, 7, false},
};

static sf_value converted(sf_graph *graph, sf_text_operand term, sf_dtype dtype) {
  if (term.value.id) return sf_cast(graph, term.value, dtype);
  if (term.size.id) return sf_cast(graph, sf_size_value(graph, term.size), dtype);
  if (term.number.is_real) return sf_real(graph, dtype, term.number.value.real);
  return sf_integer(graph, dtype, term.number.value.integer);
}

sf_status sf_operand_value(sf_reader *in, sf_text_operand term, sf_dtype dtype,
                           sf_value *out_value) {
  *out_value = term.value;
  if (term.value.id) return SF_OK;
  sf_number number = term.number;
  if (dtype == SF_DTYPE_COUNT) dtype = number.is_real ? SF_FLOAT32 : SF_INT64;
  if (!sf_is_float(dtype) &&
      (number.is_real ||
       sf_scalar_cast(number.value, SF_INT64, dtype).integer != number.value.integer))
    return sf_fail_at(in, term.where, SF_ERR_DTYPE,
                      "this number is not a value of %s. Cast the other operand to a type that "
                      "holds it.",
                      sf_dtype_name(dtype));
  *out_value = converted(in->graph, term, dtype);
  return sf_check_built(in, term.where);
}

static sf_dtype shared_dtype(const sf_reader *in, sf_op op, int count,
                             const sf_text_operand *terms) {
  bool is_real = op == SF_OP_DIV || sf_op_describe(op)->kinds == SF_KIND_FLOAT;
  for (int i = op == SF_OP_SELECT; i < count; i++) {
    if (terms[i].value.id) return sf_value_dtype(in->graph, terms[i].value);
    is_real |= terms[i].number.is_real;
  }
  return is_real ? SF_FLOAT32 : SF_INT64;
}

static sf_status apply(sf_reader *in, const char *where, sf_op op, int count,
                       const sf_text_operand *terms, sf_text_operand *out_term) {
  sf_dtype dtype = shared_dtype(in, op, count, terms);
  sf_value *values = SF_NEW(in->arena, sf_value, count);
  for (int i = 0; i < count; i++)
    SF_TRY(sf_operand_value(in, terms[i], op == SF_OP_SELECT && !i ? SF_BOOL : dtype, &values[i]));
  *out_term = (sf_text_operand){.where = where, .value = sf_apply(in->graph, op, count, values)};
  return sf_check_built(in, where);
}

typedef SF_LIST(sf_text_operand) term_list;

static sf_status read_listed_term(sf_reader *in, void *list) {
  sf_text_operand term;
  SF_TRY(sf_read_operand(in, &term));
  SF_PUSH(in->arena, *(term_list *)list, term);
  return SF_OK;
}

static sf_status read_call(sf_reader *in, sf_name name, sf_text_operand *out_term) {
  sf_dtype dtype;
  if (sf_dtype_named(name, &dtype)) {
    SF_TRY(sf_read_operand(in, out_term));
    *out_term =
        (sf_text_operand){.where = name.chars, .value = converted(in->graph, *out_term, dtype)};
    SF_TRY(sf_check_built(in, name.chars));
    return sf_expect(in, ")");
  }
  for (sf_op op = 0; op < SF_OP_COUNT; op++) {
    const sf_op_info *info = sf_op_describe(op);
    if (!(info->flags & SF_POINTWISE) || op == SF_OP_CAST || op == SF_OP_BITCAST ||
        op == SF_OP_CHECKED || !sf_name_is(name, info->name))
      continue;
    term_list terms = {0};
    SF_TRY(sf_read_items(in, ")", read_listed_term, &terms));
    return apply(in, name.chars, op, terms.count, terms.items, out_term);
  }
  return sf_read_function(in, name, &out_term->value);
}

static sf_status read_named(sf_reader *in, sf_text_operand *out_term) {
  sf_name name = sf_accept_name(in);
  if (!name.length) return sf_unexpected(in, "a value");
  if (sf_accept(in, "(")) return read_call(in, name, out_term);
  const int64_t *id = sf_map_get(&in->values, name.chars, (size_t)name.length);
  if (id) {
    out_term->value.id = (uint32_t)*id;
    return SF_OK;
  }
  const char *text = sf_format(in->arena, "%.*s", name.length, name.chars);
  out_term->size = sf_sym_find(in->graph->env, text);
  if (out_term->size.id) return SF_OK;
  return sf_fail_at(in, name.chars, SF_ERR_INVALID,
                    "unknown name '%.100s'. Define it on an earlier line.", text);
}

static sf_status climb(sf_reader *in, int least, sf_text_operand *out_term);

static sf_status read_operand(sf_reader *in, sf_text_operand *out_term) {
  const char *start = sf_next_token(in);
  *out_term = (sf_text_operand){.where = start};
  if (sf_at_number(in)) return sf_read_number(in, &out_term->number);
  if (sf_accept(in, "(")) {
    SF_TRY(sf_read_operand(in, out_term));
    return sf_expect(in, ")");
  }
  bool negates = sf_accept(in, "-");
  if (!negates && !sf_accept(in, "~")) return read_named(in, out_term);
  sf_text_operand operand;
  SF_TRY(climb(in, PREFIX, &operand));
  return apply(in, start, negates ? SF_OP_NEG : SF_OP_NOT, 1, &operand, out_term);
}

/* The position in `infixes` of the next token, or -1. */
static int next_infix(const sf_reader *in) {
  for (int i = 0; i < SF_COUNT(infixes); i++) {
    sf_reader ahead = *in;
    if (sf_accept(&ahead, infixes[i].token)) return i;
  }
  return -1;
}

static sf_status climb(sf_reader *in, int least, sf_text_operand *out_term) {
  if (++in->nesting > MAX_NESTING)
    return sf_fail(in->err, SF_ERR_LIMIT, "an expression nests deeper than %d. Name its parts.",
                   MAX_NESTING);
  SF_TRY(read_operand(in, out_term));
  for (bool has_compared = false;;) {
    const char *where = sf_next_token(in);
    int found = next_infix(in);
    if (found < 0 || infixes[found].strength < least) break;
    if (has_compared)
      return sf_fail(in->err, SF_ERR_INVALID, "comparisons do not chain. Write (a < b) & (b < c).");
    has_compared = infixes[found].strength == COMPARISON;
    sf_accept(in, infixes[found].token);
    sf_text_operand pair[2];
    pair[infixes[found].swaps] = *out_term;
    SF_TRY(climb(in, infixes[found].strength + 1, &pair[!infixes[found].swaps]));
    SF_TRY(apply(in, where, infixes[found].op, 2, pair, out_term));
  }
  in->nesting--;
  return SF_OK;
}

sf_status sf_read_operand(sf_reader *in, sf_text_operand *out_term) {
  return climb(in, 0, out_term);
}

sf_status sf_read_value(sf_reader *in, sf_value *out_value) {
  sf_text_operand term;
  SF_TRY(sf_read_operand(in, &term));
  return sf_operand_value(in, term, SF_DTYPE_COUNT, out_value);
}

sf_status sf_read_listed_value(sf_reader *in, void *list) {
  sf_value value;
  SF_TRY(sf_read_value(in, &value));
  SF_PUSH(in->arena, *(sf_value_list *)list, value);
  return SF_OK;
}
