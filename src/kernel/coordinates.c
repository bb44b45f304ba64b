/* Bounding a call's coordinates by interval arithmetic. Rounding is monotonic, so the ends of a
 * float's interval are rounded as its values are. */
#include "kernel/geometry.h"

#include <math.h>

enum { MOST_TERMS = 1024 };

typedef struct {
  double low, high;
} interval;

static const interval unbounded = {-INFINITY, INFINITY};

static double least(double a, double b) { return a < b ? a : b; }
static double most(double a, double b) { return a < b ? b : a; }

static bool fits(interval x) { return x.low >= -SF_NARROW_LIMIT && x.high <= SF_NARROW_LIMIT; }

static interval of_number(sf_scalar value, sf_dtype dtype) {
  double number = sf_is_float(dtype) ? value.real : (double)value.integer;
  return (interval){number, number};
}

static interval of_form(const sf_geometry *g, int form, double origin) {
  interval x = {origin, origin};
  for (int d = 0; d < g->count; d++) {
    double reach = (double)g->dimensions[d].strides[form] * (double)(g->dimensions[d].extent - 1);
    *(reach < 0 ? &x.low : &x.high) += reach;
  }
  return x;
}

static interval hull(double a, double b, double c, double d) {
  return (interval){least(least(a, b), least(c, d)), most(most(a, b), most(c, d))};
}

static interval quotients(interval a, interval b) {
  if (b.low <= 0) return unbounded;
  return hull(a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high);
}

static interval truncated(interval x) {
  return fits(x) ? (interval){(double)(int64_t)x.low, (double)(int64_t)x.high} : unbounded;
}

static interval floored(interval x) {
  interval whole = truncated(x);
  return (interval){whole.low - (whole.low > x.low), whole.high - (whole.high > x.high)};
}

static interval of_division(sf_op op, interval a, interval b) {
  if (b.low <= 0) return unbounded;
  if (op == SF_OP_DIV) return truncated(quotients(a, b));
  if (op == SF_OP_FLOOR_DIV) return floored(quotients(a, b));
  return (interval){op == SF_OP_REM && a.low < 0 ? 1 - b.high : 0, b.high - 1};
}

static interval of_shift(interval a, interval bits) {
  if (bits.low < 0 || bits.high > 30) return unbounded;
  return floored(quotients(a, (interval){1 << (int)bits.low, 1 << (int)bits.high}));
}

static interval of_operator(const sf_term *term, interval a, interval b, interval c) {
  bool is_float = sf_is_float(term->dtype);
  switch (term->op) {
  case SF_OP_CAST: return is_float ? a : truncated(a);
  case SF_OP_TRUNC: return truncated(a);
  case SF_OP_FLOOR: return floored(a);
  case SF_OP_NEG: return (interval){-a.high, -a.low};
  case SF_OP_ABS: return (interval){most(most(a.low, -a.high), 0), most(-a.low, a.high)};
  case SF_OP_ADD: return (interval){a.low + b.low, a.high + b.high};
  case SF_OP_SUB: return (interval){a.low - b.high, a.high - b.low};
  case SF_OP_MUL: return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
  case SF_OP_MINIMUM: return (interval){least(a.low, b.low), least(a.high, b.high)};
  case SF_OP_MAXIMUM: return (interval){most(a.low, b.low), most(a.high, b.high)};
  case SF_OP_SELECT: return hull(b.low, b.high, c.low, c.high);
  case SF_OP_DIV: return is_float ? quotients(a, b) : of_division(term->op, a, b);
  case SF_OP_AND: return b.low >= 0 ? (interval){0, b.high} : unbounded;
  case SF_OP_SHIFT_RIGHT: return of_shift(a, b);
  case SF_OP_FLOOR_DIV:
  case SF_OP_MOD:
  case SF_OP_REM: return is_float ? unbounded : of_division(term->op, a, b);
  default: return unbounded;
  }
}

static interval of_term(const sf_geometry *g, const sf_term *term, const interval *known) {
  interval a = known[term->operands[0]], b = known[term->operands[1]], c = known[term->operands[2]];
  if (term->dtype == SF_BOOL) return (interval){0, 1};
  if (sf_dtype_bytes(term->dtype) < 4 || !fits(a) || !fits(b) || !fits(c)) return unbounded;
  switch (term->kind) {
  case SF_TERM_CONSTANT: return of_number(term->constant, term->dtype);
  case SF_TERM_SCALAR: return of_number(g->scalars[term->ref], term->dtype);
  case SF_TERM_FORM: return of_form(g, term->ref, (double)g->origins[term->ref]);
  case SF_TERM_QUOTIENT:
    b = of_number(g->scalars[term->ref], SF_INT64);
    return a.low >= 0 && fits(b) ? of_division(SF_OP_DIV, a, b) : unbounded;
  default: break;
  }
  interval x = of_operator(term, a, b, c);
  return term->dtype == SF_FLOAT32 && fits(x) ? (interval){(float)x.low, (float)x.high} : x;
}

static bool is_bounded(const sf_kernel *kernel, int id, const interval *known) {
  return sf_term_of(kernel, id)->dtype != SF_INT64 || fits(known[id]);
}

static bool is_narrow_coordinate(const sf_geometry *g, int id, const interval *known) {
  const sf_term *term = sf_term_of(g->kernel, id);
  interval index = known[term->operands[0]], limit = known[term->operands[1]];
  if (term->kind == SF_TERM_IN_RANGE &&
      !(index.low >= (term->ref && !g->machine->is_cuda ? -limit.low : 0) &&
        index.high < limit.low))
    return false;
  if (term->kind == SF_TERM_NEGATIVE)
    return fits(of_form(g, term->ref, (double)g->origins[term->ref]));
  bool is_narrow = is_bounded(g->kernel, id, known);
  for (int i = 0; i < SF_COUNT(term->operands); i++)
    is_narrow &= is_bounded(g->kernel, term->operands[i], known);
  return is_narrow || !term->axes;
}

static bool is_narrow_load(const sf_geometry *g, const sf_term *load, const interval *known) {
  interval places = of_form(g, load->ref, 0), offset = {0, 0};
  if (sf_term_of(g->kernel, load->operands[0])->is_coordinate) offset = known[load->operands[0]];
  /* A GPU adds them up in 32 bits as well. */
  if (g->machine->is_cuda && !fits((interval){places.low + offset.low, places.high + offset.high}))
    return false;
  return places.high - places.low + offset.high - offset.low <= SF_NARROW_LIMIT;
}

bool sf_has_narrow_coordinates(const sf_geometry *g) {
  const sf_kernel *kernel = g->kernel;
  if (kernel->terms.count > MOST_TERMS || g->outer_size * g->inner_size > SF_NARROW_LIMIT)
    return false;
  interval known[MOST_TERMS];
  known[0] = (interval){0, 0};
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    known[id] = term->is_coordinate ? of_term(g, term, known) : unbounded;
    if (term->is_coordinate && !is_narrow_coordinate(g, id, known)) return false;
    if (term->kind == SF_TERM_LOAD && !is_narrow_load(g, term, known)) return false;
  }
  return true;
}
