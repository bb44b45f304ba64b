/* total.c: the spans of reductions, by the standard bounds for sums and products in any order. */
#include "span.h"

#include <float.h>
#include <math.h>

typedef struct {
  double unit, least_normal, largest;
} format;

static format format_of(sf_dtype dtype) {
  switch (dtype) {
  case SF_FLOAT8_E5M2: return (format){0x1p-3, 0x1p-14, 57344};
  case SF_FLOAT16: return (format){0x1p-11, 0x1p-14, 65504};
  case SF_BFLOAT16: return (format){0x1p-8, FLT_MIN, 0x1.fep127};
  case SF_FLOAT32: return (format){0x1p-24, FLT_MIN, FLT_MAX};
  default: return (format){0x1p-53, DBL_MIN, DBL_MAX};
  }
}

double grain_of(double x) {
  int exponent;
  int64_t digits = (int64_t)ldexp(frexp(fabs(x), &exponent), DBL_MANT_DIG);
  return ldexp((double)(digits & -digits), exponent - DBL_MANT_DIG);
}

static double finite_or_zero(double x) { return isfinite(x) ? x : 0; }

static void fold(total *running, span term, sf_dtype dtype) {
  running->folded =
      span_apply(running->combine, dtype, dtype, (span[]){running->folded, term}, false);
}

static void add_to_sum(total *running, span term) {
  if (term.is_rounded_product) { /* it may have underflowed, or overflowed only by rounding */
    format kept = format_of(running->accumulator);
    running->slack += (long double)kept.least_normal * 2 * kept.unit;
    if (term.low.real == INFINITY) term.low.real = 0;
    if (term.high.real == -INFINITY) term.high.real = 0;
  }
  double low = term.low.real, high = term.high.real;
  running->rounds |= !span_is_single(term) || term.is_rounded_product;
  if (term.has_nan || isinf(low) || isinf(high)) {
    term.low.real = isinf(low) ? low : 0;
    term.high.real = isinf(high) ? high : 0;
    fold(running, term, SF_FLOAT64);
  }
  if (!term.has_numbers) return;
  running->low += finite_or_zero(low);
  running->high += finite_or_zero(high);
  running->magnitude += low == high ? fabs(finite_or_zero(low)) : fmax(fabs(low), fabs(high));
  if (finite_or_zero(low) != 0)
    running->grain = running->grain ? fmin(running->grain, grain_of(low)) : grain_of(low);
}

static void add_to_product(total *running, span term) {
  double low = term.low.real, high = term.high.real;
  if (!term.has_numbers || (low == high && finite_or_zero(low) == 0)) {
    fold(running, term, SF_FLOAT64);
    return;
  }
  running->rounds |= low != high || grain_of(low) != fabs(low);
  running->low *= low <= 0 && high >= 0 ? 0 : fmin(fmin(fabs(low), fabs(high)), 1);
  running->high *= fmax(fmax(fabs(low), fabs(high)), 1);
  /* An overflow or underflow in this order must not make NaN look certain in every order. */
  if (running->low > DBL_MIN && running->high < DBL_MAX) fold(running, term, SF_FLOAT64);
}

void total_add(total *running, span term) {
  if (!running->count++) {
    running->folded = span_of(sf_identity(running->combine, running->dtype), running->dtype);
    running->low = running->high = running->combine == SF_OP_MUL;
  }
  if (sf_is_float(running->dtype) && running->combine == SF_OP_ADD)
    add_to_sum(running, term);
  else if (sf_is_float(running->dtype) && running->combine == SF_OP_MUL)
    add_to_product(running, term);
  else
    fold(running, term, running->dtype);
}

static double growth(double unit, int64_t steps) { return expm1((double)steps * log1p(unit)); }

static span sum_result(const total *running, int64_t depth) {
  format kept = format_of(running->accumulator);
  bool is_exact = !running->rounds && running->magnitude * kept.unit <= running->grain;
  double relative = growth(kept.unit, sf_min(running->count, depth)) + DBL_EPSILON;
  long double margin = running->slack + (is_exact ? 0 : relative * running->magnitude);
  if (!(running->magnitude + margin < kept.largest)) return span_of_anything(SF_FLOAT64);
  span sum = running->folded;
  sum.low.real += (double)(running->low - margin);
  sum.high.real += (double)(running->high + margin);
  if (sum.low.real == 0) sum.low.real = -0.0;
  return sum;
}

static span product_result(const total *running) {
  format kept = format_of(running->accumulator);
  double error = running->rounds ? growth(kept.unit + DBL_EPSILON, running->count + 1) : 0;
  if (!(error < 0.5 && running->low > 2 * kept.least_normal && running->high < kept.largest / 2))
    return span_of_anything(SF_FLOAT64);
  span factors[2] = {running->folded, span_of_reals(1 - error, 1 + error)};
  return span_apply(SF_OP_MUL, SF_FLOAT64, SF_FLOAT64, factors, false);
}

span total_result(const total *running, int64_t depth) {
  sf_op combine = running->combine;
  if (!running->count) return span_of(sf_identity(combine, running->dtype), running->dtype);
  if (!sf_is_float(running->dtype) || !running->folded.has_numbers) return running->folded;
  span wide = combine == SF_OP_ADD   ? sum_result(running, depth)
              : combine == SF_OP_MUL ? product_result(running)
                                     : running->folded;
  return span_apply(SF_OP_CAST, SF_FLOAT64, running->dtype, &wide, false);
}

static bool beats(sf_op combine, sf_dtype dtype, sf_scalar a, sf_scalar b) {
  sf_scalar pair[2] = {combine == SF_OP_MAXIMUM ? b : a, combine == SF_OP_MAXIMUM ? a : b};
  return sf_scalar_apply(SF_OP_LT, dtype, SF_BOOL, pair).integer;
}

span extreme_position(sf_op combine, sf_dtype dtype, int64_t count, const span *terms) {
  bool wants_largest = combine == SF_OP_MAXIMUM;
  span positions = {0};
  int64_t leader = 0; /* the first whose worst case is best */
  sf_scalar assured = {0};
  for (int64_t i = 0; i < count; i++) {
    if (terms[i].has_nan)
      positions = span_join(positions, span_of((sf_scalar){i}, SF_INT64), SF_INT64);
    if (!terms[i].has_numbers) return positions;
    sf_scalar worst = wants_largest ? terms[i].low : terms[i].high;
    if (!i || beats(combine, dtype, worst, assured)) leader = i, assured = worst;
  }
  for (int64_t i = 0; i < count; i++) {
    sf_scalar best = wants_largest ? terms[i].high : terms[i].low;
    if (i <= leader ? !beats(combine, dtype, assured, best) : beats(combine, dtype, best, assured))
      positions = span_join(positions, span_of((sf_scalar){i}, SF_INT64), SF_INT64);
  }
  return count ? positions : span_of((sf_scalar){0}, SF_INT64);
}
