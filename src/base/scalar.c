#include "base/scalar.h"

#include <math.h>

static uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static float bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Drops the low bits of a float's pattern, rounding to nearest even. */
static uint32_t drop_bits(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t encode_bfloat16(float value) {
  return isnan(value) ? 0x7fc0 : (uint16_t)drop_bits(float_bits(value), 16);
}

static float decode_bfloat16(uint16_t bits) { return bits_float((uint32_t)bits << 16); }

enum { FLOAT16_REBIAS = (127 - 15) << 10, FLOAT16_INFINITY = 0x7c00, FLOAT16_NORMAL = 0x400 };

static uint16_t encode_float16(float value) {
  if (isnan(value)) return 0x7e00;
  uint32_t sign = float_bits(value) >> 16 & 0x8000;
  float size = fabsf(value);
  if (size >= 65520) return (uint16_t)(sign | FLOAT16_INFINITY);
  if (size < 0x1p-14F) return (uint16_t)(sign | (uint32_t)rintf(size * 0x1p24F));
  return (uint16_t)(sign | (drop_bits(float_bits(size), 13) - FLOAT16_REBIAS));
}

static float decode_float16(uint16_t bits) {
  uint32_t rest = bits & 0x7fffU;
  if (rest > FLOAT16_INFINITY) return NAN;
  float size = rest == FLOAT16_INFINITY ? INFINITY
               : rest < FLOAT16_NORMAL  ? (float)rest * 0x1p-24F
                                        : bits_float((rest + FLOAT16_REBIAS) << 13);
  return bits & 0x8000 ? -size : size;
}

/* `overflow` is the pattern of infinity, or of NaN in a format that has none. */
typedef struct {
  int fraction_bits, bias;
  uint32_t overflow;
} float8_format;

enum { FLOAT8_NAN = 0x7f, FLOAT8_SIGN = 0x80 };

static float8_format format_of(sf_dtype dtype) {
  return dtype == SF_FLOAT8_E5M2 ? (float8_format){2, 15, 0x7c} : (float8_format){3, 7, FLOAT8_NAN};
}

static uint8_t encode_float8(float value, float8_format to) {
  uint32_t sign = signbit(value) ? FLOAT8_SIGN : 0;
  if (isnan(value)) return (uint8_t)(sign | FLOAT8_NAN);
  float size = fabsf(value);
  if (size < ldexpf(1, 1 - to.bias))
    return (uint8_t)(sign | (uint32_t)rintf(ldexpf(size, to.bias - 1 + to.fraction_bits)));
  uint32_t rest = drop_bits(float_bits(size), 23 - to.fraction_bits) -
                  ((uint32_t)(127 - to.bias) << to.fraction_bits);
  return (uint8_t)(sign | (rest < to.overflow ? rest : to.overflow));
}

static float decode_float8(uint8_t bits, float8_format from) {
  uint32_t rest = bits & FLOAT8_NAN, unit = 1U << from.fraction_bits;
  int exponent = (int)(rest / unit);
  float size = rest == FLOAT8_NAN || rest > from.overflow ? NAN
               : rest == from.overflow                    ? INFINITY
                                       : ldexpf((float)(exponent ? unit + rest % unit : 2 * rest),
                                                exponent - from.bias - from.fraction_bits);
  return bits & FLOAT8_SIGN ? -size : size;
}

static double rounded(double value, sf_dtype dtype) {
  switch (dtype) {
  case SF_FLOAT16: return decode_float16(encode_float16((float)value));
  case SF_BFLOAT16: return decode_bfloat16(encode_bfloat16((float)value));
  case SF_FLOAT8_E4M3FN:
  case SF_FLOAT8_E5M2:
    return decode_float8(encode_float8((float)value, format_of(dtype)), format_of(dtype));
  case SF_FLOAT32: return (float)value;
  default: return value;
  }
}

static int64_t wrapped(int64_t value, sf_dtype dtype) {
  switch (dtype) {
  case SF_BOOL: return value != 0;
  case SF_UINT8: return (uint8_t)value;
  case SF_INT8: return (int8_t)value;
  case SF_INT16: return (int16_t)value;
  case SF_INT32: return (int32_t)value;
  default: return value;
  }
}

/* Elements go through this union, so that an address need not be aligned. */
typedef union {
  uint8_t u8;
  uint16_t u16;
  uint32_t u32;
  int64_t i64;
  float f32;
  double f64;
} element;

sf_scalar sf_scalar_load(const void *address, sf_dtype dtype) {
  element in = {.i64 = 0};
  memcpy(&in, address, (size_t)sf_dtype_bytes(dtype));
  switch (dtype) {
  case SF_FLOAT16: return (sf_scalar){.real = decode_float16(in.u16)};
  case SF_BFLOAT16: return (sf_scalar){.real = decode_bfloat16(in.u16)};
  case SF_FLOAT8_E4M3FN:
  case SF_FLOAT8_E5M2: return (sf_scalar){.real = decode_float8(in.u8, format_of(dtype))};
  case SF_FLOAT32: return (sf_scalar){.real = in.f32};
  case SF_FLOAT64: return (sf_scalar){.real = in.f64};
  case SF_INT64: return (sf_scalar){.integer = in.i64};
  case SF_INT32: return (sf_scalar){.integer = wrapped(in.u32, dtype)};
  case SF_INT16: return (sf_scalar){.integer = wrapped(in.u16, dtype)};
  default: return (sf_scalar){.integer = wrapped(in.u8, dtype)};
  }
}

void sf_scalar_store(void *address, sf_dtype dtype, sf_scalar value) {
  element out;
  switch (dtype) {
  case SF_FLOAT16: out.u16 = encode_float16((float)value.real); break;
  case SF_BFLOAT16: out.u16 = encode_bfloat16((float)value.real); break;
  case SF_FLOAT8_E4M3FN:
  case SF_FLOAT8_E5M2: out.u8 = encode_float8((float)value.real, format_of(dtype)); break;
  case SF_FLOAT32: out.f32 = (float)value.real; break;
  case SF_FLOAT64: out.f64 = value.real; break;
  case SF_INT64: out.i64 = value.integer; break;
  case SF_INT32: out.u32 = (uint32_t)value.integer; break;
  case SF_INT16: out.u16 = (uint16_t)value.integer; break;
  default: out.u8 = (uint8_t)value.integer;
  }
  memcpy(address, &out, (size_t)sf_dtype_bytes(dtype));
}

static int64_t truncated(double value) {
  if (isnan(value)) return 0;
  if (fabs(value) >= 0x1p63) return value < 0 ? INT64_MIN : INT64_MAX;
  return (int64_t)value;
}

sf_scalar sf_scalar_cast(sf_scalar value, sf_dtype from, sf_dtype to) {
  if (sf_is_float(to)) {
    if (!sf_is_float(from))
      value.real = to == SF_FLOAT64 ? (double)value.integer : (double)(float)value.integer;
    return (sf_scalar){.real = rounded(value.real, to)};
  }
  if (sf_is_float(from)) value.integer = to == SF_BOOL ? value.real != 0 : truncated(value.real);
  return (sf_scalar){.integer = wrapped(value.integer, to)};
}

/* Newton's method, on erfc near the ends so that they keep their precision. */
static double inverse_erf(double y) {
  double size = fabs(y);
  if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
  bool is_tail = size > 0.5;
  double x = is_tail ? sqrt(-log(1 - size)) : size / M_2_SQRTPI;
  for (int i = 0; i < 7; i++) {
    double slope = M_2_SQRTPI * exp(-x * x);
    x += is_tail ? log(erfc(x) / (1 - size)) * erfc(x) / slope : (size - erf(x)) / slope;
  }
  return copysign(x, y);
}

static double real_unary(sf_op op, double x) {
  int sign;
  switch (op) {
  case SF_OP_NEG: return -x;
  case SF_OP_ABS: return fabs(x);
  case SF_OP_FLOOR: return floor(x);
  case SF_OP_CEIL: return ceil(x);
  case SF_OP_TRUNC: return trunc(x);
  case SF_OP_ROUND: return rint(x);
  case SF_OP_RECIPROCAL: return 1 / x;
  case SF_OP_SQRT: return sqrt(x);
  case SF_OP_RSQRT: return 1 / sqrt(x);
  case SF_OP_EXP: return exp(x);
  case SF_OP_EXP2: return exp2(x);
  case SF_OP_EXPM1: return expm1(x);
  case SF_OP_LOG: return log(x);
  case SF_OP_LOG2: return log2(x);
  case SF_OP_LOG10: return log10(x);
  case SF_OP_LOG1P: return log1p(x);
  case SF_OP_SIGMOID: return 1 / (1 + exp(-x));
  case SF_OP_SIN: return sin(x);
  case SF_OP_COS: return cos(x);
  case SF_OP_TAN: return tan(x);
  case SF_OP_ASIN: return asin(x);
  case SF_OP_ACOS: return acos(x);
  case SF_OP_ATAN: return atan(x);
  case SF_OP_SINH: return sinh(x);
  case SF_OP_COSH: return cosh(x);
  case SF_OP_TANH: return tanh(x);
  case SF_OP_ASINH: return asinh(x);
  case SF_OP_ACOSH: return acosh(x);
  case SF_OP_ATANH: return atanh(x);
  case SF_OP_ERF: return erf(x);
  case SF_OP_ERFC: return erfc(x);
  case SF_OP_ERFINV: return inverse_erf(x);
  default: return lgamma_r(x, &sign);
  }
}

/* The remainder is exact, so the quotient that goes with it never lands on the wrong integer. */
static double floor_quotient(double a, double b) {
  if (b == 0) return a / b;
  double rest = fmod(a, b), quotient = rint((a - rest) / b);
  if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
  return quotient == 0 ? copysign(0, a / b) : quotient;
}

static double log_add_exp(double a, double b) {
  if (a == b) return a + M_LN2; /* infinities have no difference */
  return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

/* The polynomial of degree k + 1, from those of degrees k and k - 1. */
static double next_polynomial(sf_op op, double x, double k, double now, double before) {
  switch (op) {
  case SF_OP_CHEBYSHEV_U: return 2 * x * now - before;
  case SF_OP_HERMITE_H: return 2 * x * now - 2 * k * before;
  case SF_OP_HERMITE_HE: return x * now - k * before;
  case SF_OP_LAGUERRE: return ((2 * k + 1 - x) * now - k * before) / (k + 1);
  default: return ((2 * k + 1) * x * now - k * before) / (k + 1);
  }
}

static double polynomial(sf_op op, double x, double degree) {
  if (!(degree <= 0x1p15)) return NAN;
  double now = degree > -1, before = 0;
  for (int k = 0; k + 1 <= degree; k++) {
    double next = next_polynomial(op, x, k, now, before);
    before = now;
    now = next;
  }
  return now;
}

static double real_binary(sf_op op, double a, double b) {
  switch (op) {
  case SF_OP_ADD: return a + b;
  case SF_OP_SUB: return a - b;
  case SF_OP_MUL: return a * b;
  case SF_OP_DIV: return a / b;
  case SF_OP_FLOOR_DIV: return floor_quotient(a, b);
  case SF_OP_REM: return fmod(a, b);
  case SF_OP_MOD: a = fmod(a, b); return a != 0 && (a < 0) != (b < 0) ? a + b : a;
  case SF_OP_POW: return pow(a, b);
  case SF_OP_MAXIMUM: return a > b || isnan(a) ? a : b;
  case SF_OP_MINIMUM: return a < b || isnan(a) ? a : b;
  case SF_OP_ATAN2: return atan2(a, b);
  case SF_OP_COPYSIGN: return copysign(a, b);
  case SF_OP_LOGADDEXP: return log_add_exp(a, b);
  default: return polynomial(op, a, b);
  }
}

static int64_t negated(int64_t x) { return (int64_t)(0 - (uint64_t)x); }

static int64_t integer_unary(sf_op op, sf_dtype dtype, int64_t x) {
  if (op == SF_OP_NOT) return dtype == SF_BOOL ? !x : ~x;
  return op == SF_OP_NEG || x < 0 ? negated(x) : x;
}

static int64_t integer_division(sf_op op, int64_t a, int64_t b) {
  if (b == 0) return 0;
  int64_t quotient = b == -1 ? negated(a) : a / b, rest = b == -1 ? 0 : a % b;
  bool floors = (op == SF_OP_FLOOR_DIV || op == SF_OP_MOD) && rest && (rest < 0) != (b < 0);
  if (op == SF_OP_DIV || op == SF_OP_FLOOR_DIV) return quotient - floors;
  return floors ? rest + b : rest;
}

static int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1, square = (uint64_t)base;
  for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) power *= square;
  return (int64_t)power;
}

static uint32_t philox_word(uint64_t seed, uint64_t counter) {
  uint32_t key[2] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
  uint32_t block[4] = {(uint32_t)(counter >> 2), (uint32_t)(counter >> 34), 0, 0};
  for (int round = 0; round < 10; round++) {
    uint64_t first = (uint64_t)0xD2511F53U * block[0], second = (uint64_t)0xCD9E8D57U * block[2];
    block[0] = (uint32_t)(second >> 32) ^ block[1] ^ key[0];
    block[1] = (uint32_t)second;
    block[2] = (uint32_t)(first >> 32) ^ block[3] ^ key[1];
    block[3] = (uint32_t)first;
    key[0] += 0x9E3779B9U;
    key[1] += 0xBB67AE85U;
  }
  return block[counter & 3];
}

static int64_t integer_binary(sf_op op, sf_dtype dtype, int64_t a, int64_t b) {
  bool shifts_out = b < 0 || b / 8 >= sf_dtype_bytes(dtype);
  switch (op) {
  case SF_OP_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
  case SF_OP_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
  case SF_OP_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
  case SF_OP_POW: return integer_power(a, b);
  case SF_OP_MAXIMUM: return sf_max(a, b);
  case SF_OP_MINIMUM: return sf_min(a, b);
  case SF_OP_AND: return a & b;
  case SF_OP_OR: return a | b;
  case SF_OP_XOR: return a ^ b;
  case SF_OP_SHIFT_LEFT: return shifts_out ? 0 : (int64_t)((uint64_t)a << b);
  case SF_OP_SHIFT_RIGHT: return a >> (shifts_out ? 63 : b);
  case SF_OP_RANDOM_BITS: return philox_word((uint64_t)a, (uint64_t)b);
  default: return integer_division(op, a, b);
  }
}

static bool compare(sf_op op, sf_dtype dtype, sf_scalar a, sf_scalar b) {
  bool equal = sf_is_float(dtype) ? a.real == b.real : a.integer == b.integer;
  bool less = sf_is_float(dtype) ? a.real < b.real : a.integer < b.integer;
  switch (op) {
  case SF_OP_EQ: return equal;
  case SF_OP_NE: return !equal;
  case SF_OP_LT: return less;
  default: return less || equal;
  }
}

sf_scalar sf_scalar_apply(sf_op op, sf_dtype from, sf_dtype to, const sf_scalar *operands) {
  const sf_op_info *info = sf_op_describe(op);
  sf_scalar x = operands[0];
  if (op == SF_OP_COPY) return x;
  if (op == SF_OP_CAST) return sf_scalar_cast(x, from, to);
  if (op == SF_OP_SELECT) return operands[x.integer ? 1 : 2];
  if (op == SF_OP_BITCAST) {
    element bits = {.i64 = 0};
    sf_scalar_store(&bits, from, x);
    return sf_scalar_load(&bits, to);
  }
  if (info->flags & SF_COMPARES) return (sf_scalar){.integer = compare(op, from, x, operands[1])};
  bool is_unary = info->operands == 1;
  if (sf_is_float(to)) {
    double real = is_unary ? real_unary(op, x.real) : real_binary(op, x.real, operands[1].real);
    return (sf_scalar){.real = rounded(real, to)};
  }
  int64_t integer = is_unary ? integer_unary(op, to, x.integer)
                             : integer_binary(op, to, x.integer, operands[1].integer);
  return (sf_scalar){.integer = wrapped(integer, to)};
}

sf_scalar sf_identity(sf_op combine, sf_dtype dtype) {
  if (combine == SF_OP_ADD || combine == SF_OP_MUL)
    return sf_scalar_cast((sf_scalar){.integer = combine == SF_OP_MUL}, SF_INT64, dtype);
  bool is_lowest = combine != SF_OP_MINIMUM;
  if (sf_is_float(dtype)) return (sf_scalar){.real = is_lowest ? -INFINITY : INFINITY};
  if (sf_dtype_kind(dtype) != SF_KIND_SIGNED)
    return (sf_scalar){.integer = is_lowest ? 0 : wrapped(-1, dtype)};
  int64_t highest = INT64_MAX >> (64 - 8 * sf_dtype_bytes(dtype));
  return (sf_scalar){.integer = is_lowest ? -highest - 1 : highest};
}

sf_total sf_total_start(sf_op combine, sf_dtype dtype) {
  return (sf_total){combine, dtype, sf_identity(combine, sf_is_float(dtype) ? SF_FLOAT64 : dtype),
                    0};
}

void sf_total_add(sf_total *running, sf_scalar term) {
  sf_dtype wide = sf_is_float(running->dtype) ? SF_FLOAT64 : running->dtype;
  sf_scalar before = running->total;
  running->total = sf_scalar_apply(running->combine, wide, wide, (sf_scalar[]){before, term});
  double sum = running->total.real;
  if (running->combine != SF_OP_ADD || wide != SF_FLOAT64 || !isfinite(sum)) return;
  running->lost += fabs(before.real) >= fabs(term.real) ? before.real - sum + term.real
                                                        : term.real - sum + before.real;
}

sf_scalar sf_total_result(const sf_total *running) {
  sf_scalar total = running->total;
  if (!sf_is_float(running->dtype)) return total;
  if (running->lost != 0) total.real += running->lost;
  return sf_scalar_cast(total, SF_FLOAT64, running->dtype);
}
