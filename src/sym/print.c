/* Expressions as text, in Python's syntax with the functions ceildiv, min, max and select. */
#include "sym/node.h"

/* Shared subexpressions are written out in full, so text can be exponentially long. */
enum { MAX_TEXT_BYTES = 1 << 20 };

typedef enum { BIND_ANY, BIND_OR, BIND_AND, BIND_COMPARE, BIND_SUM, BIND_TERM, BIND_ATOM } binding;

typedef struct {
  sf_env *env;
  sf_text text;
  bool is_portable;
} printer;

static void print(printer *out, sf_sym a, binding least);

static void print_call(printer *out, const char *name, int count, const sf_part *arguments) {
  sf_text_add(&out->text, "%s(", name);
  for (int i = 0; i < count; i++) {
    if (i) sf_text_add(&out->text, ", ");
    print(out, arguments[i].of, BIND_ANY);
  }
  sf_text_add(&out->text, ")");
}

static void print_product(printer *out, const sf_sym_node *node) {
  const char *separator = "";
  for (int symbols = 1; symbols >= 0; symbols--) {
    for (int i = 0; i < node->count; i++) {
      if (sf_sym_is_symbol(out->env, node->parts[i].of) != symbols) continue;
      sf_text_add(&out->text, "%s", separator);
      print(out, node->parts[i].of, BIND_ATOM);
      separator = "*";
    }
  }
}

static void print_term(printer *out, sf_part term, bool is_first) {
  uint64_t size = term.scale < 0 ? -(uint64_t)term.scale : (uint64_t)term.scale;
  if (term.scale < 0 || !is_first)
    sf_text_add(&out->text, "%s", is_first ? "-" : term.scale < 0 ? " - " : " + ");
  if (!term.of.id || size != 1)
    sf_text_add(&out->text, "%" PRIu64 "%s", size, term.of.id ? "*" : "");
  if (!term.of.id) return;
  bool stands_alone = size == 1 && !(is_first && term.scale < 0);
  bool is_product = sf_node_of(out->env, term.of)->form == SF_FORM_PRODUCT;
  print(out, term.of, stands_alone || is_product ? BIND_TERM : BIND_ATOM);
}

/* Added terms come before subtracted ones. */
static void print_sum(printer *out, const sf_sym_node *node) {
  bool is_first = true;
  for (int added = 1; added >= 0; added--) {
    for (int i = 0; i <= node->count; i++) {
      sf_part term = i < node->count ? node->parts[i] : (sf_part){node->value, SF_NULL_SYM};
      if (!term.scale || (term.scale > 0) != added) continue;
      print_term(out, term, is_first);
      is_first = false;
    }
  }
  if (is_first) sf_text_add(&out->text, "0");
}

/* C has no operator for these that agrees with Python's, so they go through ceildiv or arithmetic.
 * $0, $1 and $2 stand for the operands. */
static const char *portable_pattern(sf_form form) {
  switch (form) {
  case SF_FORM_DIV: return "(-ceildiv(-$0, $1))";
  case SF_FORM_MOD: return "($0 + $1*ceildiv(-$0, $1))";
  case SF_FORM_SELECT: return "($0*$1 + (1 - $0)*$2)";
  case SF_FORM_AND: return "min($0, $1)";
  case SF_FORM_OR: return "max($0, $1)";
  default: return NULL;
  }
}

static void print_pattern(printer *out, const char *pattern, const sf_sym_node *node) {
  for (; *pattern; pattern++) {
    if (*pattern == '$')
      print(out, node->parts[*++pattern - '0'].of, BIND_ATOM);
    else
      sf_text_add(&out->text, "%c", *pattern);
  }
}

static const struct {
  const char *name, *mirrored;
  binding strength, operands;
} notations[] = {
    [SF_FORM_NULL] = {"?", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_SUM] = {NULL, NULL, BIND_SUM, BIND_ANY},
    [SF_FORM_PRODUCT] = {NULL, NULL, BIND_TERM, BIND_ANY},
    [SF_FORM_SYMBOL] = {NULL, NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_GROUP] = {"", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_DIV] = {"//", NULL, BIND_TERM, BIND_ATOM},
    [SF_FORM_CEILDIV] = {"ceildiv", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_MOD] = {" % ", NULL, BIND_TERM, BIND_ATOM},
    [SF_FORM_MIN] = {"min", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_MAX] = {"max", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_SELECT] = {"select", NULL, BIND_ATOM, BIND_ANY},
    [SF_FORM_EQ] = {" == ", " == ", BIND_COMPARE, BIND_SUM},
    [SF_FORM_NE] = {" != ", " != ", BIND_COMPARE, BIND_SUM},
    [SF_FORM_LT] = {" < ", " > ", BIND_COMPARE, BIND_SUM},
    [SF_FORM_LE] = {" <= ", " >= ", BIND_COMPARE, BIND_SUM},
    [SF_FORM_AND] = {" and ", NULL, BIND_AND, BIND_AND},
    [SF_FORM_OR] = {" or ", NULL, BIND_OR, BIND_OR},
};

static void print_plain(printer *out, const sf_sym_node *node) {
  const char *name = notations[node->form].name, *mirrored = notations[node->form].mirrored;
  binding operands = notations[node->form].operands;
  if (node->form == SF_FORM_SUM) {
    print_sum(out, node);
  } else if (node->form == SF_FORM_PRODUCT) {
    print_product(out, node);
  } else if (node->form == SF_FORM_SYMBOL) {
    sf_text_add(&out->text, "%s", out->env->symbols.items[node->value].info.name);
  } else if (operands == BIND_ANY) {
    print_call(out, name, node->count, node->parts);
  } else {
    bool swap = mirrored && sf_sym_is_int(out->env, node->parts[0].of, NULL);
    print(out, node->parts[swap].of, operands);
    sf_text_add(&out->text, "%s", swap ? mirrored : name);
    print(out, node->parts[!swap].of, operands);
  }
}

static void print(printer *out, sf_sym a, binding least) {
  if (out->text.length > MAX_TEXT_BYTES) return;
  const sf_sym_node *node = sf_node_of(out->env, a);
  sf_sym dividend;
  if (sf_form_rounds_up(out->env, a, &dividend)) {
    print_call(out, "ceildiv", 2, (sf_part[]){{1, dividend}, node->parts[1]});
  } else if (out->is_portable && portable_pattern(node->form)) {
    print_pattern(out, portable_pattern(node->form), node);
  } else {
    bool is_natural = node->form == SF_FORM_SUM && !node->count && node->value >= 0;
    bool wraps = notations[node->form].strength < least && !is_natural;
    if (wraps) sf_text_add(&out->text, "(");
    print_plain(out, node);
    if (wraps) sf_text_add(&out->text, ")");
  }
}

static const char *write_text(sf_env *env, sf_sym a, bool is_portable) {
  printer out = {env, {.arena = &env->arena}, is_portable};
  print(&out, a, BIND_ANY);
  if (out.text.length > MAX_TEXT_BYTES) sf_text_add(&out.text, " ...");
  return sf_text_string(&out.text);
}

const char *sf_sym_portable_text(sf_env *env, sf_sym a) { return write_text(env, a, true); }

static const char *try_text(sf_env *env, sf_sym a) {
  const char *text;
  SF_RESCUED(text, write_text(env, a, false), NULL);
  return text;
}

const char *sf_sym_text(sf_env *env, sf_sym a) {
  if (!sf_sym_exists(env, a)) return "?";
  sf_sym_node *node = sf_node_of(env, a);
  if (!node->text) node->text = try_text(env, a);
  if (!node->text) sf_env_exhausted(env);
  return node->text ? node->text : "?";
}
