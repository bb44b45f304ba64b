#include "number.h"

#include <ctype.h>
#include <float.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_NUMBER = 400 };

static bool take(cell *text, const char *prefix) {
  if (!text->length || *text->chars != *prefix) return false;
  size_t length = strlen(prefix);
  if (text->length < length || memcmp(text->chars, prefix, length) != 0) return false;
  *text = (cell){text->chars + length, text->length - length};
  return true;
}

static bool take_space(cell *text) {
  return take(text, " ") || take(text, "\xc2\xa0") || take(text, "\xe2\x80\xaf") ||
         take(text, "\xa0");
}

static bool take_currency(cell *text) {
  return take(text, "$") || take(text, "\xe2\x82\xac") || take(text, "\xc2\xa3") ||
         take(text, "\xc2\xa5");
}

static bool take_minus(cell *text) { return take(text, "-") || take(text, "\xe2\x88\x92"); }

/* Moves digits to `*to`, and gives their count. */
static int take_digits(cell *text, char **to) {
  int count = 0;
  for (; text->length && *text->chars >= '0' && *text->chars <= '9'; text->length--, count++)
    *(*to)++ = *text->chars++;
  return count;
}

static int take_whole_part(cell *text, char decimal, char **to) {
  const char *first = *to;
  int count = take_digits(text, to);
  if (count < 1 || count > 3 || *first == '0') return count;
  for (;;) {
    cell rest = *text;
    char *end = *to;
    bool is_grouped = take(&rest, decimal == '.' ? "," : ".") || take_space(&rest) ||
                      take(&rest, "'") || take(&rest, "\xe2\x80\x99");
    if (!is_grouped || take_digits(&rest, &end) != 3) return count;
    *text = rest;
    *to = end;
  }
}

static bool take_magnitude(cell *text, char decimal, char **to) {
  int digits = take_whole_part(text, decimal, to);
  if (take(text, decimal == '.' ? "." : ",")) {
    *(*to)++ = '.';
    int fraction = take_digits(text, to);
    if (!fraction && decimal == ',') return false;
    digits += fraction;
  }
  if (!digits || !(take(text, "e") || take(text, "E"))) return digits;
  *(*to)++ = 'e';
  if (!take(text, "+") && take_minus(text)) *(*to)++ = '-';
  return take_digits(text, to);
}

/* Most cells are a few digits and at most one mark. Both the digits and the power of ten are then
 * exact in a double, so one division rounds as strtod would. */
typedef struct {
  char mark; /* 0 for none */
  bool may_group;
  double value;
} simple_number;

static bool read_simple(cell text, simple_number *out) {
  enum { EXACT_DIGITS = 15 };
  bool is_negative = take(&text, "-");
  if (!text.length || text.length > EXACT_DIGITS) return false;
  int64_t digits = 0, scale = 1;
  out->mark = 0;
  for (size_t i = 0; i < text.length; i++) {
    char c = text.chars[i];
    if (c >= '0' && c <= '9') {
      digits = 10 * digits + (c - '0');
      if (out->mark) scale *= 10;
    } else if ((c == '.' || c == ',') && !out->mark && i + 1 < text.length) {
      out->mark = c;
    } else {
      return false;
    }
  }
  out->may_group = scale == 1000 && text.length > 4 && text.length < 8 && *text.chars != '0';
  out->value = (double)digits / (double)(is_negative ? -scale : scale);
  return true;
}

/* Digits in the form that strtod reads, and what to divide them by for a sign and a % mark. */
typedef struct {
  char digits[LONGEST_NUMBER + 1];
  int divisor;
} plain_number;

static bool make_plain(cell text, char decimal, plain_number *out) {
  char *to = out->digits;
  if (text.length > LONGEST_NUMBER) return false;
  bool is_bracketed = take(&text, "("); /* an accountant's negative */
  bool is_negative = is_bracketed || (!take(&text, "+") && take_minus(&text));
  if (take_currency(&text)) {
    take_space(&text);
    is_negative = is_negative || take_minus(&text);
  }
  if (!take_magnitude(&text, decimal, &to)) return false;
  is_negative = is_negative || take_minus(&text); /* as SAP writes it */
  take_space(&text);
  bool is_percentage = !take_currency(&text) && take(&text, "%");
  out->divisor = (is_percentage ? 100 : 1) * (is_negative ? -1 : 1);
  *to = '\0';
  return (!is_bracketed || take(&text, ")")) && !text.length;
}

bool read_number(cell text, char decimal, double *out_value) {
  simple_number simple;
  if (out_value && read_simple(text, &simple) && (!simple.mark || simple.mark == decimal)) {
    *out_value = simple.value;
    return true;
  }
  plain_number plain;
  if (!make_plain(text, decimal, &plain)) return false;
  if (out_value) *out_value = strtod(plain.digits, NULL) / plain.divisor;
  return true;
}

_Static_assert(LDBL_MANT_DIG >= 64, "a long double holds every int64");

bool read_integer(cell text, char decimal, int64_t *out_value) {
  plain_number plain;
  if (!make_plain(text, decimal, &plain)) return false;
  long double value = strtold(plain.digits, NULL) / plain.divisor;
  if (!(value >= -0x1p63L && value < 0x1p63L)) return false;
  *out_value = (int64_t)value;
  return *out_value == value;
}

static bool is_missing(cell text) {
  return is_among(text, "|na|n/a|nan|-nan|null|none|-|?|inf|-inf|infinity|-infinity|#n/a");
}

cell_kind kind_of(cell text) {
  simple_number simple;
  if (read_simple(text, &simple))
    return !simple.mark         ? CELL_WHOLE
           : simple.may_group   ? CELL_EITHER
           : simple.mark == '.' ? CELL_POINT
                                : CELL_COMMA;
  bool has_comma = memchr(text.chars, ',', text.length),
       has_point = memchr(text.chars, '.', text.length);
  bool by_point = read_number(text, '.', NULL);
  if (by_point && !has_comma && !has_point) return CELL_WHOLE;
  if (read_number(text, ',', NULL)) return by_point ? CELL_EITHER : CELL_COMMA;
  return by_point ? CELL_POINT : is_missing(text) ? CELL_MISSING : CELL_TEXT;
}

bool is_quantity(cell text) {
  enum { LONGEST_UNIT = 6 };
  cell number = text;
  while (number.length && !isdigit((unsigned char)number.chars[number.length - 1])) number.length--;
  cell unit = {text.chars + number.length, text.length - number.length};
  if (!unit.length || unit.length > LONGEST_UNIT) return false;
  return kind_of(number) >= (take_space(&unit) ? CELL_WHOLE : CELL_POINT);
}
