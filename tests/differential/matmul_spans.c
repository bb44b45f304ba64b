#include "matmul_spans.h"

#include <float.h>
#include <math.h>

/* A row of the left operand or a column of the right one. */
typedef struct {
  span *spans;
  double grain; /* a power of two that divides each element */
  bool is_finite, is_single;
} line;

static span with_tf32_neighbours(span x) {
  enum { BITS = 11 };
  double *ends[] = {&x.low.real, &x.high.real};
  for (int i = 0; x.has_numbers && i < 2; i++) {
    if (!isfinite(*ends[i])) continue;
    int exponent;
    frexp(fmax(fabs(*ends[i]), FLT_MIN), &exponent);
    *ends[i] = (float)ldexp((i ? ceil : floor)(ldexp(*ends[i], BITS - exponent)), exponent - BITS);
  }
  return x;
}

static line take_line(const products *all, sf_arena *scratch, const field *x, int64_t first,
                      int64_t step, int64_t depth) {
  line taken = {SF_NEW(scratch, span, depth), INFINITY, true, true};
  for (int64_t k = 0; k < depth; k++) {
    span own = x->spans[first + k * step];
    if (all->allows_tf32 && x->shape.dtype == SF_FLOAT32) own = with_tf32_neighbours(own);
    taken.spans[k] = own;
    taken.is_finite &= !own.has_nan && isfinite(own.low.real) && isfinite(own.high.real);
    taken.is_single &= span_is_single(own);
    if (taken.is_finite && own.low.real != 0)
      taken.grain = fmin(taken.grain, grain_of(own.low.real));
  }
  return taken;
}

static span exact_product(span a, span b) {
  return span_apply(SF_OP_MUL, SF_FLOAT64, SF_FLOAT64, (span[]){a, b}, false);
}

static total dot(const line *a, const line *b, int64_t depth, sf_dtype dtype) {
  total sum = {SF_OP_ADD, dtype, .accumulator = dtype == SF_FLOAT64 ? dtype : SF_FLOAT32};
  total_add(&sum, span_of_reals(0, 0));
  bool is_finite = a->is_finite && b->is_finite, is_single = a->is_single && b->is_single;
  for (int64_t k = 0; !is_finite && k < depth && sum.folded.has_numbers; k++)
    total_add(&sum, exact_product(a->spans[k], b->spans[k]));
  for (int64_t k = 0; is_finite && k < depth; k++) {
    const span *x = &a->spans[k], *y = &b->spans[k];
    long double low = (long double)x->low.real * y->low.real, high = low;
    for (int corner = 1; !is_single && corner < 4; corner++) {
      long double other =
          (long double)(corner & 1 ? x->high : x->low).real * (corner & 2 ? y->high : y->low).real;
      if (other < low) low = other;
      if (other > high) high = other;
    }
    sum.low += low;
    sum.high += high;
    sum.magnitude += -low > high ? -low : high;
  }
  double least = dtype == SF_FLOAT64 ? DBL_MIN : FLT_MIN;
  sum.grain = isinf(a->grain * b->grain) ? 0 : a->grain * b->grain;
  sum.rounds |= !is_finite || !is_single;
  if (sum.rounds || (sum.magnitude && sum.grain < least)) sum.slack += depth * least;
  /* A tensor core truncates, which costs two roundings for each term. */
  sum.count = 2 * (depth + 1);
  return sum;
}

static total scaled(total sum, double factor) {
  long double low = sum.low * factor, high = sum.high * factor;
  sum.low = fminl(low, high);
  sum.high = fmaxl(low, high);
  /* Either the sum or its multiple may be the one that overflows. */
  sum.magnitude *= fmax(fabs(factor), sum.magnitude > FLT_MAX / 2);
  sum.grain *= factor == 0 ? 0 : grain_of(factor);
  sum.slack = sum.slack * fabs(factor) + (fabs(factor) < 1 && sum.grain < FLT_MIN) * FLT_MIN;
  sum.folded = exact_product(sum.folded, span_of_reals(factor, factor));
  sum.count += 2;
  return sum;
}

static total added(total a, const total *b) {
  a.low += b->low;
  a.high += b->high;
  a.magnitude += b->magnitude;
  a.grain = a.grain && b->grain ? fmin(a.grain, b->grain) : a.grain + b->grain;
  a.slack += b->slack;
  a.rounds |= b->rounds;
  a.folded = span_apply(SF_OP_ADD, SF_FLOAT64, SF_FLOAT64, (span[]){a.folded, b->folded}, false);
  a.count += b->count;
  return a;
}

static span remembered(products *all, span element, total sum) {
  element.product = 1 + SF_PUSH(all->arena, all->sums, sum);
  return element;
}

static span bias_at(const field *bias, const sf_tensor *result, int64_t position) {
  sf_tensor spread = *result;
  for (int axis = 0; axis < spread.rank; axis++) {
    int own = axis - spread.rank + bias->shape.rank;
    spread.strides[axis] = own < 0 || bias->shape.sizes[own] == 1 ? 0 : bias->shape.strides[own];
  }
  return bias->spans[offset_of(&spread, position)];
}

void multiply(products *all, const sf_matmul_attributes *by, const field *left, const field *right,
              const field *bias, const field *result) {
  const sf_tensor *shape = &result->shape;
  int64_t m = shape->sizes[shape->rank - 2], n = shape->sizes[shape->rank - 1];
  int64_t depth = left->shape.sizes[shape->rank - 1];
  double beta = by->beta.is_given ? by->beta.value : 1;
  for (int64_t at = 0, count = count_elements(shape); at < count;) {
    sf_arena scratch = {0};
    line *columns = SF_NEW(&scratch, line, n);
    for (int64_t j = 0; j < n; j++)
      columns[j] = take_line(all, &scratch, right, at / m * depth + j, n, depth);
    for (int64_t i = 0; i < m; i++) {
      line row = take_line(all, &scratch, left, at / n * depth, 1, depth);
      for (int64_t j = 0; j < n; j++, at++) {
        total sum = dot(&row, &columns[j], depth, shape->dtype);
        if (by->alpha.is_given) sum = scaled(sum, by->alpha.value);
        if (bias && beta != 0)
          total_add(&sum, exact_product(bias_at(bias, shape, at), span_of_reals(beta, beta)));
        span element = total_result(&sum, INT64_MAX);
        if (element.has_numbers && element.high.real == 0) element.high.real = 0;
        result->spans[at] = remembered(all, element, sum);
      }
    }
    sf_arena_free(&scratch);
  }
}

span allow_one_rounding(products *all, sf_op op, sf_dtype dtype, const span *operands,
                        span result) {
  int first = operands[0].product, second = operands[1].product;
  if (!first && !second) return result;
  total sum = all->sums.items[(first ? first : second) - 1];
  if (op == SF_OP_NEG) return remembered(all, result, scaled(sum, -1));
  span other = operands[!!first];
  bool is_number = span_is_single(other) && other.has_numbers && isfinite(other.low.real);
  if ((op == SF_OP_MUL || op == SF_OP_DIV) && !other.product && is_number) {
    double factor = op == SF_OP_MUL ? other.low.real : 1 / other.low.real;
    return isfinite(factor) ? remembered(all, result, scaled(sum, factor)) : result;
  }
  if ((op != SF_OP_ADD && op != SF_OP_SUB) || !first || !second) return result;
  total rest = scaled(all->sums.items[second - 1], op == SF_OP_SUB ? -1 : 1);
  sum = added(sum, &rest);
  result = span_join(result, total_result(&sum, INT64_MAX), dtype);
  result.product = 0;
  return result;
}
