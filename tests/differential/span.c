#include "span.h"

#include <float.h>
#include <math.h>

static bool precedes(sf_scalar a, sf_scalar b, sf_dtype dtype) {
  if (!sf_is_float(dtype)) return a.integer < b.integer;
  return a.real < b.real || (a.real == b.real && signbit(a.real) && !signbit(b.real));
}

span span_of(sf_scalar value, sf_dtype dtype) {
  if (sf_is_float(dtype) && isnan(value.real)) return (span){.has_nan = true};
  return (span){value, value, .has_numbers = true};
}

span span_of_reals(double low, double high) {
  return (span){{.real = low}, {.real = high}, .has_numbers = true};
}

span span_of_anything(sf_dtype dtype) {
  return (span){sf_identity(SF_OP_MAXIMUM, dtype), sf_identity(SF_OP_MINIMUM, dtype),
                .has_numbers = true, .has_nan = sf_is_float(dtype)};
}

span span_join(span a, span b, sf_dtype dtype) {
  span both = a.has_numbers ? a : b;
  both.has_nan = a.has_nan || b.has_nan;
  both.is_rounded_product = a.is_rounded_product || b.is_rounded_product;
  if (b.has_numbers && precedes(b.low, both.low, dtype)) both.low = b.low;
  if (b.has_numbers && precedes(both.high, b.high, dtype)) both.high = b.high;
  return both;
}

bool span_is_single(span a) {
  return !a.has_numbers || (!a.has_nan && a.low.integer == a.high.integer);
}

bool span_is_anything(span a, sf_dtype dtype) {
  span all = span_of_anything(dtype);
  return a.has_numbers && a.low.integer == all.low.integer && a.high.integer == all.high.integer;
}

bool span_holds(span a, sf_scalar value, sf_dtype dtype) {
  if (sf_is_float(dtype) && isnan(value.real)) return a.has_nan;
  return a.has_numbers && !precedes(value, a.low, dtype) && !precedes(a.high, value, dtype);
}

/* A span's ends, and the points within it at which some function turns or leaves its domain. */
typedef struct {
  sf_scalar items[8];
  int count;
} samples;

static void sample(const span *a, sf_dtype dtype, samples *taken) {
  static const double landmarks[] = {-1, -0.0, 0, 1, /* lgamma's least */ 1.4616321449683623};
  taken->items[0].real = NAN;
  taken->count = a->has_nan;
  if (!a->has_numbers) return;
  taken->items[taken->count++] = a->low;
  if (a->low.integer == a->high.integer) return;
  taken->items[taken->count++] = a->high;
  if (sf_is_float(dtype) && (a->low.real > 2 || a->high.real < -1)) return;
  for (int i = 0; i < SF_COUNT(landmarks); i++) {
    sf_scalar landmark = sf_scalar_cast((sf_scalar){.real = landmarks[i]}, SF_FLOAT64, dtype);
    if (precedes(a->low, landmark, dtype) && precedes(landmark, a->high, dtype))
      taken->items[taken->count++] = landmark;
  }
}

typedef struct {
  double relative, absolute;
} tolerance;

static tolerance approximate_error(sf_op op, double x) {
  switch (op) {
  case SF_OP_EXP:
  case SF_OP_EXP2:
  case SF_OP_SIGMOID: return (tolerance){(6 + 2 * fmin(fabs(x), 160)) * FLT_EPSILON, FLT_MIN};
  case SF_OP_DIV:
  case SF_OP_RECIPROCAL: return (tolerance){3 * FLT_EPSILON, FLT_MIN};
  case SF_OP_RSQRT:
  case SF_OP_SQRT: return (tolerance){3 * FLT_EPSILON, 0};
  case SF_OP_ERF: return (tolerance){0x1p-13, FLT_MIN};
  case SF_OP_TANH: return (tolerance){0x1p-10, FLT_MIN};
  default: return (tolerance){0, 0};
  }
}

/* Includes the error of the reference itself, which shows in float64. */
static tolerance allowed_error(sf_op op, sf_dtype dtype, sf_scalar x, double result,
                               bool approximate) {
  if (approximate && dtype != SF_FLOAT64 && approximate_error(op, x.real).relative)
    return approximate_error(op, x.real);
  double unit = dtype == SF_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
  double least = dtype == SF_FLOAT64 ? DBL_TRUE_MIN : FLT_TRUE_MIN;
  switch (op) {
  case SF_OP_RECIPROCAL:
  case SF_OP_SQRT:
  case SF_OP_MOD:
  case SF_OP_REM: return (tolerance){0, 0};
  case SF_OP_FLOOR_DIV: return (tolerance){fabs(result) * unit >= 0.125 ? 2 * unit : 0, 0};
  case SF_OP_LGAMMA: return (tolerance){8 * unit, x.real < 0 ? 64 * unit : 0};
  case SF_OP_ERFINV: return (tolerance){8 * unit, 8 * least};
  case SF_OP_SIGMOID: return (tolerance){5 * unit, least / unit}; /* e^-x overflows first */
  default:
    return sf_op_describe(op)->flags & SF_COSTLY ? (tolerance){5 * unit, 5 * least}
                                                 : (tolerance){0, 0};
  }
}

static sf_scalar rounded(double value, sf_dtype dtype) {
  return sf_scalar_cast((sf_scalar){.real = value}, SF_FLOAT64, dtype);
}

static span at_point(sf_op op, sf_dtype from, sf_dtype to, const sf_scalar *x, bool approximate) {
  if (op == SF_OP_COPYSIGN && isnan(x[1].real) && !isnan(x[0].real)) /* a NaN has either sign */
    return span_of_reals(-fabs(x[0].real), fabs(x[0].real));
  if ((op == SF_OP_MAXIMUM || op == SF_OP_MINIMUM) && sf_is_float(to) && x[0].real == x[1].real)
    return span_join(span_of(x[0], to), span_of(x[1], to), to);
  bool may_err = sf_is_float(to) && (sf_op_describe(op)->flags & SF_COSTLY || op == SF_OP_DIV);
  double exact = may_err ? sf_scalar_apply(op, SF_FLOAT64, SF_FLOAT64, x).real : NAN;
  tolerance error = {0, 0};
  if (isfinite(exact)) error = allowed_error(op, to, x[0], exact, approximate);
  if (!error.relative) {
    span result = span_of(sf_scalar_apply(op, from, to, x), to);
    result.is_rounded_product = op == SF_OP_MUL && sf_is_float(to) && isfinite(x[0].real) &&
                                isfinite(x[1].real) &&
                                fma(x[0].real, x[1].real, -result.low.real) != 0;
    return result;
  }
  double margin = fabs(exact) * error.relative + error.absolute;
  double least = fabs(exact) - margin, most = fabs(exact) + margin;
  if (op != SF_OP_LGAMMA && !(least > 0)) least = 0;
  if (approximate && op == SF_OP_RECIPROCAL && fabs(x[0].real) < FLT_MIN && to != SF_FLOAT64)
    most = INFINITY;
  return signbit(exact) ? (span){rounded(-most, to), rounded(-least, to), .has_numbers = true}
                        : (span){rounded(least, to), rounded(most, to), .has_numbers = true};
}

/* Right for a function that is monotonic between the samples. */
static span over_samples(sf_op op, sf_dtype from, sf_dtype to, const span *operands,
                         bool approximate) {
  samples first, second;
  sample(&operands[0], from, &first);
  sample(&operands[sf_op_describe(op)->operands - 1], from, &second);
  if (sf_op_describe(op)->operands == 1) second.count = 1;
  span all = {0};
  for (int i = 0; i < first.count; i++)
    for (int k = 0; k < second.count; k++) {
      const sf_scalar x[2] = {first.items[i], second.items[k]};
      all = span_join(all, at_point(op, from, to, x, approximate), to);
    }
  return all;
}

static bool fits(span a, sf_dtype from, sf_dtype to) {
  span room = span_of_anything(to);
  if (!sf_is_float(from))
    return a.low.integer >= room.low.integer && a.high.integer <= room.high.integer;
  return !a.has_nan && trunc(a.low.real) >= (double)room.low.integer &&
         a.high.real < (double)room.high.integer + 1;
}

static bool overlap(span a, span b, sf_dtype dtype) {
  return a.has_numbers && b.has_numbers &&
         sf_scalar_apply(SF_OP_LE, dtype, SF_BOOL, (sf_scalar[]){a.low, b.high}).integer &&
         sf_scalar_apply(SF_OP_LE, dtype, SF_BOOL, (sf_scalar[]){b.low, a.high}).integer;
}

static bool has_two_values_at_most(span a) {
  return (uint64_t)a.high.integer - (uint64_t)a.low.integer <= 1;
}

static bool cannot_wrap(sf_op op, sf_dtype dtype, const span *x) {
  if (!fits(x[0], dtype, SF_INT32) || !fits(x[1], dtype, SF_INT32)) return false;
  return fits(over_samples(op, SF_INT64, SF_INT64, x, false), SF_INT64, dtype);
}

static span uncertain_integers(sf_op op, sf_dtype dtype, const span *x) {
  bool is_unary = sf_op_describe(op)->operands == 1;
  bool has_fixed_divisor = !is_unary && span_is_single(x[1]) && x[1].low.integer > 0;
  if ((has_two_values_at_most(x[0]) && (is_unary || has_two_values_at_most(x[1]))) ||
      op == SF_OP_MAXIMUM || op == SF_OP_MINIMUM ||
      ((op == SF_OP_ADD || op == SF_OP_SUB || op == SF_OP_MUL) && cannot_wrap(op, dtype, x)) ||
      ((op == SF_OP_DIV || op == SF_OP_FLOOR_DIV) && has_fixed_divisor))
    return over_samples(op, dtype, dtype, x, false);
  if (op == SF_OP_MOD && has_fixed_divisor)
    return (span){{0}, {x[1].low.integer - 1}, .has_numbers = true};
  return span_of_anything(dtype);
}

static span uncertain_reals(sf_op op, sf_dtype dtype, const span *x, bool approximate) {
  span found = over_samples(op, dtype, dtype, x, approximate);
  double width = x[0].high.real - x[0].low.real;
  switch (op) {
  case SF_OP_SIN:
  case SF_OP_COS: /* a peak between the ends rises by less than this */
    if (!(width < 1)) return span_join(found, span_of_reals(-2, 2), dtype);
    return (span){rounded(found.low.real - width * width, dtype),
                  rounded(found.high.real + width * width, dtype), .has_numbers = true,
                  .has_nan = found.has_nan};
  case SF_OP_TAN:
    return width < 1 && tan(x[0].low.real) <= tan(x[0].high.real) ? found : span_of_anything(dtype);
  case SF_OP_LGAMMA: return x[0].low.real > 0 ? found : span_of_anything(dtype);
  case SF_OP_POW:
    return x[0].low.real > 0 || (span_is_single(x[1]) && x[1].low.real == rint(x[1].low.real))
               ? found
               : span_of_anything(dtype);
  case SF_OP_FLOOR_DIV:
  case SF_OP_MOD:
  case SF_OP_REM: return span_of_anything(dtype);
  default: return found;
  }
}

span span_apply(sf_op op, sf_dtype from, sf_dtype to, const span *operands, bool approximate) {
  const sf_op_info *info = sf_op_describe(op);
  span a = operands[0];
  if (op == SF_OP_SELECT)
    return span_join(operands[a.low.integer ? 1 : 2], operands[a.high.integer ? 1 : 2], to);
  bool is_certain = span_is_single(a) && span_is_single(operands[info->operands - 1]);
  if (op == SF_OP_BITCAST && (!is_certain || a.has_nan)) return span_of_anything(to);
  if (op == SF_OP_CAST && sf_dtype_kind(to) & SF_KIND_INTEGER && !fits(a, from, to) &&
      (!is_certain || sf_is_float(from)))
    return span_of_anything(to);
  if ((op == SF_OP_EQ || op == SF_OP_NE) && !is_certain && overlap(a, operands[1], from))
    return span_of_anything(SF_BOOL);
  if (is_certain && !a.has_nan && !operands[info->operands - 1].has_nan)
    return at_point(op, from, to, (sf_scalar[]){a.low, operands[info->operands - 1].low},
                    approximate);
  if (is_certain || op == SF_OP_CAST || info->flags & SF_COMPARES)
    return over_samples(op, from, to, operands, approximate);
  return sf_is_float(to) ? uncertain_reals(op, to, operands, approximate)
                         : uncertain_integers(op, to, operands);
}
