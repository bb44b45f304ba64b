#include "kernel/patterns.h"

#include <math.h>

static const sf_term *operand_of(const sf_kernel *kernel, const sf_term *term, int which) {
  return sf_term_of(kernel, term->operands[which]);
}

static bool applies(const sf_term *term, sf_op op) {
  return term->kind == SF_TERM_APPLY && term->op == op;
}

static bool reduces(const sf_term *term, sf_op op, int level) {
  return term->kind == SF_TERM_REDUCE && term->op == op && term->ref == level;
}

static bool is_real(const sf_term *term, double value) {
  return term->kind == SF_TERM_CONSTANT && sf_is_float(term->dtype) && term->constant.real == value;
}

/* abs(x) == infinity, or x == -infinity. */
static bool tests_infinity(const sf_kernel *kernel, const sf_term *test, int x) {
  for (int side = 0; side < 2 && applies(test, SF_OP_EQ); side++) {
    const sf_term *tested = operand_of(kernel, test, side),
                  *limit = operand_of(kernel, test, !side);
    if (test->operands[side] == x && is_real(limit, -INFINITY)) return true;
    if (applies(tested, SF_OP_ABS) && tested->operands[0] == x && is_real(limit, INFINITY))
      return true;
  }
  return false;
}

static sf_exponential_sum match_exponential(const sf_kernel *kernel, int id, int level) {
  const sf_term *power = sf_term_of(kernel, id), *shifted = operand_of(kernel, power, 0);
  const sf_term *shift = operand_of(kernel, shifted, 1);
  sf_exponential_sum found = {.maximum = shifted->operands[1], .exponential = id};
  if (applies(shift, SF_OP_SELECT) && is_real(operand_of(kernel, shift, 1), 0) &&
      tests_infinity(kernel, operand_of(kernel, shift, 0), shift->operands[2])) {
    found.guard = shift->operands[0];
    found.maximum = shift->operands[2];
  }
  const sf_term *maximum = sf_term_of(kernel, found.maximum);
  bool matches = applies(power, SF_OP_EXP) && applies(shifted, SF_OP_SUB) &&
                 reduces(maximum, SF_OP_MAXIMUM, level) &&
                 maximum->operands[0] == shifted->operands[0];
  return matches ? found : (sf_exponential_sum){0};
}

/* An exponential, or a softmax of it. That sum is at least 1, so it may divide last. */
static sf_exponential_sum match_scaled(const sf_kernel *kernel, int id, int level) {
  const sf_term *scaled = sf_term_of(kernel, id), *total = operand_of(kernel, scaled, 1);
  if (applies(scaled, SF_OP_MUL) && applies(total, SF_OP_RECIPROCAL))
    total = operand_of(kernel, total, 0);
  else if (!applies(scaled, SF_OP_DIV))
    return match_exponential(kernel, id, level);
  if (!reduces(total, SF_OP_ADD, level) || total->operands[0] != scaled->operands[0])
    return (sf_exponential_sum){0};
  sf_exponential_sum found = match_exponential(kernel, scaled->operands[0], level);
  found.scale = id;
  return found;
}

sf_exponential_sum sf_match_exponential_sum(const sf_kernel *kernel, int sum) {
  const sf_term *total = sf_term_of(kernel, sum), *product = operand_of(kernel, total, 0);
  if (!reduces(total, SF_OP_ADD, total->ref)) return (sf_exponential_sum){0};
  for (int side = 0; side < 2 && applies(product, SF_OP_MUL); side++) {
    sf_exponential_sum found = match_scaled(kernel, product->operands[side], total->ref);
    found.weight = product->operands[!side];
    if (found.maximum && !found.guard &&
        (sf_weighs_by_exponent(kernel, found) ||
         sf_term_of(kernel, found.weight)->pass < sf_term_of(kernel, found.maximum)->pass))
      return found;
  }
  return match_exponential(kernel, total->operands[0], total->ref);
}

int sf_match_squared_deviation(const sf_kernel *kernel, int sum) {
  const sf_term *total = sf_term_of(kernel, sum), *square = operand_of(kernel, total, 0);
  const sf_term *deviation = operand_of(kernel, square, 0);
  const sf_term *mean = operand_of(kernel, deviation, 1);
  const sf_term *plain = operand_of(kernel, mean, 0), *scale = operand_of(kernel, mean, 1);
  bool matches = reduces(total, SF_OP_ADD, SF_REDUCED) && sf_is_float(total->dtype) &&
                 applies(square, SF_OP_MUL) && square->operands[0] == square->operands[1] &&
                 applies(deviation, SF_OP_SUB) &&
                 (applies(mean, SF_OP_DIV) || applies(mean, SF_OP_MUL)) && !scale->axes &&
                 !scale->pass && reduces(plain, SF_OP_ADD, SF_REDUCED) &&
                 plain->operands[0] == deviation->operands[0];
  return matches ? square->operands[0] : 0;
}
