#include "graph/text/reader.h"

#include <errno.h>
#include <iconv.h>
#include <math.h>
#include <stdlib.h>

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

static bool is_name_char(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static char char_at(const sf_reader *in, const char *at) { return at < in->end ? *at : '\n'; }

static sf_status decode_utf16(sf_reader *in) {
  size_t left = (size_t)(in->end - in->at), room = 2 * left;
  char *from = (char *)in->at, *text = sf_arena_alloc(in->arena, room), *to = text;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  bool is_open = converter != (iconv_t)-1;
  bool is_read = is_open && iconv(converter, &from, &left, &to, &room) != (size_t)-1;
  if (is_open) iconv_close(converter);
  if (!is_read)
    return sf_fail(in->err, SF_ERR_INVALID,
                   "the text starts as UTF-16, but cannot be read as that. Save it as UTF-8.");
  in->at = text, in->end = to;
  return SF_OK;
}

sf_status sf_normalise_text(sf_reader *in) {
  if (in->end - in->at >= 2 && (!memcmp(in->at, "\xff\xfe", 2) || !memcmp(in->at, "\xfe\xff", 2)))
    SF_TRY(decode_utf16(in));
  size_t length = (size_t)(in->end - in->at);
  if (!memchr(in->at, '\r', length)) return SF_OK;
  char *text = sf_arena_alloc(in->arena, length), *to = text;
  for (const char *at = in->at; at < in->end; at++)
    if (*at != '\r' || char_at(in, at + 1) != '\n') *to++ = (char)(*at == '\r' ? '\n' : *at);
  in->at = text, in->end = to;
  return SF_OK;
}

const char *sf_next_token(sf_reader *in) {
  for (bool in_comment = false; in->at < in->end; in->at++) {
    char c = *in->at;
    if (c == '\n' && !in->brackets) break;
    in_comment = c == '#' || (in_comment && c != '\n');
    if (!in_comment && c != ' ' && c != '\t' && c != '\n') break;
  }
  return in->at;
}

bool sf_accept(sf_reader *in, const char *token) {
  const char *start = sf_next_token(in);
  size_t length = strlen(token);
  if ((size_t)(in->end - start) < length || memcmp(start, token, length) != 0) return false;
  char after = char_at(in, start + length);
  if (is_name_char(*token) ? is_name_char(after) : *token == '=' && length == 1 && after == '=')
    return false;
  in->at += length;
  in->brackets += (*token == '(' || *token == '[') - (*token == ')' || *token == ']');
  return true;
}

sf_name sf_accept_name(sf_reader *in) {
  const char *start = sf_next_token(in);
  if (!is_digit(char_at(in, start)))
    while (is_name_char(char_at(in, in->at))) in->at++;
  return (sf_name){start, (int)(in->at - start)};
}

sf_name sf_accept_keyword(sf_reader *in) {
  sf_name name = sf_accept_name(in);
  if (name.length && sf_accept(in, "=")) return name;
  in->at = name.chars;
  return (sf_name){name.chars, 0};
}

bool sf_name_is(sf_name name, const char *text) {
  return strlen(text) == (size_t)name.length && !memcmp(name.chars, text, (size_t)name.length);
}

bool sf_is_reserved(sf_name name) {
  return sf_name_is(name, "inf") || sf_name_is(name, "nan") || sf_name_is(name, "true") ||
         sf_name_is(name, "false");
}

bool sf_dtype_named(sf_name name, sf_dtype *out_dtype) {
  for (*out_dtype = 0; *out_dtype < SF_DTYPE_COUNT; ++*out_dtype)
    if (sf_name_is(name, sf_dtype_short_name(*out_dtype)) ||
        sf_name_is(name, sf_dtype_name(*out_dtype)))
      return true;
  return false;
}

sf_status sf_unexpected(sf_reader *in, const char *what) {
  const char *start = sf_next_token(in);
  if (start == in->end || *start == '\n')
    return sf_fail(in->err, SF_ERR_INVALID, "expected %s, found the end of the %s", what,
                   start == in->end ? "text" : "line");
  if (*start < ' ' || *start > '~')
    return sf_fail(in->err, SF_ERR_INVALID, "expected %s, found the byte 0x%02x", what,
                   (unsigned char)*start);
  int length = 1;
  while (length < 40 && is_name_char(*start) && is_name_char(char_at(in, start + length))) length++;
  return sf_fail(in->err, SF_ERR_INVALID, "expected %s, found '%.*s'", what, length, start);
}

sf_status sf_expect(sf_reader *in, const char *token) {
  return sf_accept(in, token) ? SF_OK : sf_unexpected(in, sf_format(in->arena, "'%s'", token));
}

sf_status sf_check_built(sf_reader *in, const char *where) {
  sf_status status = sf_graph_status(in->graph, in->err);
  if (status == SF_OK) status = sf_env_status(in->graph->env, in->err);
  if (status != SF_OK) in->at = where;
  return status;
}

bool sf_at_number(sf_reader *in) {
  sf_reader ahead = *in;
  sf_accept(&ahead, "-");
  char first = char_at(in, sf_next_token(&ahead));
  return is_digit(first) || first == '.' || sf_is_reserved(sf_accept_name(&ahead));
}

/* Moves past digits, letters, points, and the sign of an exponent. */
static void skip_numeral(sf_reader *in) {
  for (char previous = 0;; previous = *in->at++) {
    char c = char_at(in, in->at);
    bool is_sign = (c == '-' || c == '+') && (previous == 'e' || previous == 'E');
    if (!is_name_char(c) && c != '.' && !is_sign) return;
  }
}

sf_status sf_read_number(sf_reader *in, sf_number *out_number) {
  if (!sf_at_number(in)) return sf_unexpected(in, "a number");
  const char *start = sf_next_token(in);
  bool is_negative = sf_accept(in, "-");
  bool is_true = sf_accept(in, "true");
  if (is_true || sf_accept(in, "false")) {
    *out_number = (sf_number){.value.integer = is_negative ? -is_true : is_true};
    return SF_OK;
  }
  const char *digits = sf_next_token(in);
  skip_numeral(in);
  const char *text =
      sf_format(in->arena, "%s%.*s", is_negative ? "-" : "", (int)(in->at - digits), digits);
  char *rest;
  errno = 0;
  *out_number = (sf_number){.value.integer = strtoll(text, &rest, 10)};
  if (*rest) *out_number = (sf_number){true, {.real = strtod(text, &rest)}};
  if (*rest) return sf_fail_at(in, start, SF_ERR_INVALID, "'%.40s' is not a number", text);
  if (errno == ERANGE && (!out_number->is_real || isinf(out_number->value.real)))
    return sf_fail_at(in, start, SF_ERR_LIMIT, "%.40s does not fit in 64 bits", text);
  return SF_OK;
}

sf_status sf_read_integer(sf_reader *in, int64_t *out_value) {
  const char *start = sf_next_token(in);
  sf_number number = {0};
  SF_TRY(sf_read_number(in, &number));
  *out_value = number.value.integer;
  return number.is_real ? sf_fail_at(in, start, SF_ERR_INVALID, "expected an integer") : SF_OK;
}

static int hex_digit(char c) {
  const char *digits = "0123456789abcdef", *found = c ? strchr(digits, c | 0x20) : NULL;
  return found && c >= '0' ? (int)(found - digits) : -1;
}

/* The byte that the escape at the cursor stands for, or 0. */
static char read_escape(sf_reader *in) {
  char kind = char_at(in, in->at + 1);
  if (kind == '"' || kind == '\\') {
    in->at += 2;
    return kind;
  }
  if (kind != 'x' || in->end - in->at < 4) return 0;
  int high = hex_digit(in->at[2]), low = hex_digit(in->at[3]);
  if (high < 0 || low < 0) return 0;
  in->at += 4;
  return (char)(16 * high + low);
}

sf_status sf_read_string(sf_reader *in, const char **out_text) {
  const char *start = sf_next_token(in);
  if (!sf_accept(in, "\"")) return sf_unexpected(in, "a quoted string");
  SF_LIST(char) text = {0};
  while (char_at(in, in->at) != '"') {
    const char *here = in->at;
    if (char_at(in, here) == '\n')
      return sf_fail_at(in, start, SF_ERR_INVALID, "this string has no closing quote");
    char c = (char)(*here == '\\' ? read_escape(in) : *in->at++);
    if (!c)
      return sf_fail_at(
          in, here, SF_ERR_INVALID,
          "a string's escapes are \\\", \\\\ and \\x01 to \\xff, and it holds no NUL");
    SF_PUSH(in->arena, text, c);
  }
  in->at++;
  SF_PUSH(in->arena, text, '\0');
  *out_text = text.items;
  return SF_OK;
}

sf_status sf_read_dtype(sf_reader *in, sf_dtype *out_dtype) {
  sf_name name = sf_accept_name(in);
  if (sf_dtype_named(name, out_dtype)) return SF_OK;
  in->at = name.chars;
  return sf_unexpected(in, "a dtype (bool, u8, i8, i16, i32, i64, f16, bf16, f32 or f64)");
}

sf_status sf_read_size(sf_reader *in, sf_sym *out_size) {
  sf_next_token(in);
  return sf_sym_parse(in->graph->env, &in->at, in->end, out_size, in->err);
}

sf_status sf_read_items(sf_reader *in, const char *closing, sf_item_reader *read, void *context) {
  while (!sf_accept(in, closing)) {
    SF_TRY(read(in, context));
    if (sf_accept(in, closing)) break;
    if (!sf_accept(in, ",")) return sf_unexpected(in, sf_format(in->arena, "',' or '%s'", closing));
  }
  return SF_OK;
}

static sf_status read_listed_size(sf_reader *in, void *list) {
  sf_sym size;
  SF_TRY(sf_read_size(in, &size));
  SF_PUSH(in->arena, *(sf_size_list *)list, size);
  return SF_OK;
}

static sf_status declare_and_read_size(sf_reader *in, void *list) {
  sf_reader ahead = *in;
  sf_name name = sf_accept_name(&ahead);
  if (name.length && !strchr("(+-*/%<>=!", char_at(in, sf_next_token(&ahead)))) {
    const char *text = sf_format(in->arena, "%.*s", name.length, name.chars);
    if (!sf_sym_find(in->graph->env, text).id)
      sf_sym_symbol(in->graph->env, text, 0, SF_NO_MAX, NULL);
    SF_TRY(sf_check_built(in, name.chars));
  }
  return read_listed_size(in, list);
}

sf_status sf_read_sizes(sf_reader *in, bool declares, sf_size_list *out_sizes) {
  *out_sizes = (sf_size_list){0};
  SF_TRY(sf_expect(in, "["));
  return sf_read_items(in, "]", declares ? declare_and_read_size : read_listed_size, out_sizes);
}

sf_status sf_check_per_axis(sf_reader *in, const char *where, int count, int rank) {
  if (count == rank) return SF_OK;
  return sf_fail_at(in, where, SF_ERR_SHAPE,
                    "this list has %d item%s, but needs one for each of %d ax%ss", count,
                    count == 1 ? "" : "s", rank, rank == 1 ? "i" : "e");
}
