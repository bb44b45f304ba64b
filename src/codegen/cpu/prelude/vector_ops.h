/* vector_ops.h: the primitives of scalar.h on vectors, as sf_<operator>_v<type>. */

#define SF_VECTOR_UNARY(name, T, value)                                                            \
  SF_INLINE v##T sf_##name##_v##T(v##T a) { return (v##T)(value); }
#define SF_VECTOR_BINARY(name, T, value)                                                           \
  SF_INLINE v##T sf_##name##_v##T(v##T a, v##T b) { return (v##T)(value); }

/* Turn a comparison of elements of each width into a vb8. */
#define SF_MASK8(compared) sf_widen_vi8((vi8)(compared))
#define SF_MASK16(compared) sf_widen_vi16(compared)
#define SF_MASK32(compared) (compared)
#define SF_MASK64(compared) SF_CONVERT(compared, vb8)

#define SF_VECTOR_NUMBER(T, bits)                                                                  \
  SF_INLINE vb8 sf_eq_v##T(v##T a, v##T b) { return SF_MASK##bits(a == b); }                       \
  SF_INLINE vb8 sf_ne_v##T(v##T a, v##T b) { return SF_MASK##bits(a != b); }                       \
  SF_INLINE vb8 sf_lt_v##T(v##T a, v##T b) { return SF_MASK##bits(a < b); }                        \
  SF_INLINE vb8 sf_le_v##T(v##T a, v##T b) { return SF_MASK##bits(a <= b); }                       \
  SF_VECTOR_UNARY(neg, T, -a)                                                                      \
  SF_VECTOR_BINARY(add, T, a + b)                                                                  \
  SF_VECTOR_BINARY(sub, T, a - b)                                                                  \
  SF_VECTOR_BINARY(mul, T, (a * b))                                                                \
  SF_BINARY_BY_LANE(pow, T, SF_OUTLINE)

#define SF_DIVISIONS_BY_LANE(T)                                                                    \
  SF_BINARY_BY_LANE(floor_div, T, SF_OUTLINE)                                                      \
  SF_BINARY_BY_LANE(mod, T, SF_OUTLINE)                                                            \
  SF_BINARY_BY_LANE(rem, T, SF_OUTLINE)

#define SF_VECTOR_BITWISE(T)                                                                       \
  SF_VECTOR_UNARY(not, T, ~a)                                                                      \
  SF_VECTOR_BINARY(and, T, (a & b))                                                                \
  SF_VECTOR_BINARY(or, T, a | b)                                                                   \
  SF_VECTOR_BINARY(xor, T, a ^ b)

#define SF_VECTOR_INTEGER(T, bits, mask)                                                           \
  SF_VECTOR_NUMBER(T, bits)                                                                        \
  SF_VECTOR_BITWISE(T)                                                                             \
  SF_SELECT(T, u##bits, mask)                                                                      \
  SF_VECTOR_BINARY(shift_left, T, (a << (b & (bits - 1))) & (v##T)((vu##bits)b < bits))            \
  SF_INLINE v##T sf_shift_right_v##T(v##T a, v##T b) {                                             \
    v##T fits = (v##T)((vu##bits)b < bits);                                                        \
    return (a >> (b & (bits - 1)) & fits) | ((v##T)(a < 0) & ~fits);                               \
  }

#define SF_VECTOR_ORDER(T)                                                                         \
  SF_VECTOR_UNARY(abs, T, (a ^ (v##T)(a < 0)) - (v##T)(a < 0))                                     \
  SF_VECTOR_BINARY(maximum, T, b ^ ((a ^ b) & (v##T)(a > b)))                                      \
  SF_VECTOR_BINARY(minimum, T, b ^ ((a ^ b) & (v##T)(a < b)))

#define SF_VECTOR_FLOAT(T, bits)                                                                   \
  SF_VECTOR_NUMBER(T, bits)                                                                        \
  SF_DIVISIONS_BY_LANE(T)                                                                          \
  SF_RARE_MATH(SF_UNARY_BY_LANE, T, SF_OUTLINE)                                                    \
  SF_UNARY_BY_LANE(erfinv, T, SF_OUTLINE)                                                          \
  SF_BINARY_BY_LANE(atan2, T, SF_OUTLINE)                                                          \
  SF_BINARY_BY_LANE(logaddexp, T, SF_OUTLINE)                                                      \
  SF_BINARY_BY_LANE(chebyshev_u, T, SF_OUTLINE)                                                    \
  SF_BINARY_BY_LANE(hermite_h, T, SF_OUTLINE)                                                      \
  SF_BINARY_BY_LANE(hermite_he, T, SF_OUTLINE)                                                     \
  SF_BINARY_BY_LANE(laguerre, T, SF_OUTLINE)                                                       \
  SF_BINARY_BY_LANE(legendre, T, SF_OUTLINE)                                                       \
  SF_VECTOR_UNARY(abs, T, (vu##bits)a &(u##bits) - 1 / 2)                                          \
  SF_VECTOR_UNARY(reciprocal, T, 1 / a)                                                            \
  SF_VECTOR_UNARY(rsqrt, T, 1 / sf_sqrt_v##T(a))                                                   \
  SF_VECTOR_BINARY(div, T, a / b)                                                                  \
  SF_VECTOR_BINARY(copysign, T, (vu##bits)sf_abs_v##T(a) | ((vu##bits)b & ~((u##bits) - 1 / 2)))

SF_VECTOR_INTEGER(u8, 8, sf_low_bytes(condition))
SF_VECTOR_INTEGER(i8, 8, sf_low_bytes(condition))
SF_VECTOR_INTEGER(i16, 16, sf_low_words(condition))
SF_VECTOR_INTEGER(i32, 32, condition)
SF_VECTOR_INTEGER(i64, 64, SF_CONVERT(condition, vi64))
SF_VECTOR_ORDER(u8)
SF_VECTOR_ORDER(i8)
SF_VECTOR_ORDER(i16)
SF_VECTOR_ORDER(i64)
#if SF_ON_X86(4)
SF_X86_BINARY(maximum, i32, "vpmaxsd")
SF_X86_BINARY(minimum, i32, "vpminsd")
SF_VECTOR_UNARY(abs, i32, sf_maximum_vi32(a, -a))
#else
SF_VECTOR_ORDER(i32)
#endif
#define SF_QUOTIENTS_BY_LANE(T) SF_BINARY_BY_LANE(div, T, SF_OUTLINE) SF_DIVISIONS_BY_LANE(T)
SF_QUOTIENTS_BY_LANE(u8)
SF_QUOTIENTS_BY_LANE(i8)
SF_QUOTIENTS_BY_LANE(i16)
SF_QUOTIENTS_BY_LANE(i64)

/* A quotient of 32-bit integers cannot round to the next whole number in float64. */
SF_INLINE vi32 sf_div_vi32(vi32 a, vi32 b) {
  vb8 is_special = (b == 0) | (b == -1);
  vf64 exact =
      SF_CONVERT(a, vf64) / SF_CONVERT(sf_select_vi32(is_special, (vi32){SF_ALL(1)}, b), vf64);
  return sf_select_vi32(is_special, a * b, SF_CONVERT(exact, vi32));
}
SF_VECTOR_BINARY(rem, i32, (a - sf_div_vi32(a, b) * b) & (b != 0))
#define SF_WAS_ROUNDED_UP(a, b) ((sf_rem_vi32(a, b) != 0) & ((a ^ b) < 0))
SF_VECTOR_BINARY(floor_div, i32, sf_div_vi32(a, b) + SF_WAS_ROUNDED_UP(a, b))
SF_VECTOR_BINARY(mod, i32, sf_rem_vi32(a, b) + (b & SF_WAS_ROUNDED_UP(a, b)))

SF_VECTOR_FLOAT(f32, 32)
SF_VECTOR_FLOAT(f64, 64)
SF_COMMON_MATH(SF_UNARY_BY_LANE, f64, SF_OUTLINE)
SF_UNARY_BY_LANE(sigmoid, f64, SF_OUTLINE)
SF_SELECT(f16, u16, sf_low_words(condition))
SF_SELECT(bf16, u16, sf_low_words(condition))

SF_VECTOR_BITWISE(b8)
SF_SELECT(b8, u32, condition)
SF_VECTOR_BINARY(add, b8, a | b)
SF_VECTOR_BINARY(maximum, b8, a | b)
SF_VECTOR_BINARY(mul, b8, (a & b))
SF_VECTOR_BINARY(minimum, b8, (a & b))
SF_VECTOR_BINARY(eq, b8, ~(a ^ b))
SF_VECTOR_BINARY(ne, b8, a ^ b)
SF_VECTOR_BINARY(lt, b8, ~a &b)
SF_VECTOR_BINARY(le, b8, ~a | b)

/* The machine's conversion is right only where the result fits. */
#define SF_VECTOR_TRUNCATION(T, I, limit)                                                          \
  SF_OUTLINE v##I sf_##I##_by_lane_v##T(v##T x) SF_LANEWISE(v##I, sf_##I##_from_##T(x[k]))         \
      SF_INLINE v##I sf_##I##_truncated_v##T(v##T x) {                                             \
    if (sf_any(~sf_lt_v##T(sf_abs_v##T(x), sf_splat_v##T(limit))))                                 \
      return sf_##I##_by_lane_v##T(x);                                                             \
    return SF_HIDDEN("m", SF_CONVERT(x, v##I));                                                    \
  }
SF_VECTOR_TRUNCATION(f32, i32, 0x1p31f)
SF_VECTOR_TRUNCATION(f32, i64, 0x1p63f)
SF_VECTOR_TRUNCATION(f64, i32, 0x1p31)
SF_VECTOR_TRUNCATION(f64, i64, 0x1p63)

/* `narrow` is x as a vi32, `wide` is x as a vi64, and `exact` has x's value in 32 or 64 bits. */
#define SF_VECTOR_CAST(to, from, value)                                                            \
  SF_INLINE v##to sf_v##to##_from_v##from(v##from x) { return (v##to)(value); }
#define SF_VECTOR_CASTS_FROM(T, narrow, wide, exact)                                               \
  SF_VECTOR_CAST(b8, T, sf_ne_v##T(x, sf_splat_v##T(0)))                                           \
  SF_VECTOR_CAST(u8, T, sf_low_bytes(narrow))                                                      \
  SF_VECTOR_CAST(i8, T, sf_low_bytes(narrow))                                                      \
  SF_VECTOR_CAST(i16, T, sf_low_words(narrow))                                                     \
  SF_VECTOR_CAST(i32, T, narrow)                                                                   \
  SF_VECTOR_CAST(i64, T, wide)                                                                     \
  SF_VECTOR_CAST(f32, T, SF_CONVERT(exact, vf32))                                                  \
  SF_VECTOR_CAST(f64, T,                                                                           \
                 _Generic(x, vf32                                                                  \
                          : sf_widen_vf32(SF_AS(vf32, v##T, x)), default                           \
                          : SF_CONVERT(exact, vf64)))
#define SF_VECTOR_CASTS_THROUGH(T, narrow)                                                         \
  SF_VECTOR_CASTS_FROM(T, narrow, SF_CONVERT(narrow, vi64), narrow)
SF_VECTOR_CASTS_THROUGH(b8, -x)
SF_VECTOR_CASTS_THROUGH(u8, sf_widen_vu8(x))
SF_VECTOR_CASTS_THROUGH(i8, sf_widen_vi8(x))
SF_VECTOR_CASTS_THROUGH(i16, sf_widen_vi16(x))
SF_VECTOR_CASTS_THROUGH(i32, x)
SF_VECTOR_CASTS_FROM(i64, SF_CONVERT(x, vi32), x, x)
SF_VECTOR_CASTS_FROM(f32, sf_i32_truncated_vf32(x), sf_i64_truncated_vf32(x), x)
SF_VECTOR_CASTS_FROM(f64, sf_i32_truncated_vf64(x), sf_i64_truncated_vf64(x), x)

SF_VECTOR_CAST(f32, bf16, (vu32)sf_widen_vu16(x) << 16)
SF_INLINE vbf16 sf_vbf16_from_vf32(vf32 x) {
  vu32 bits = (vu32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return sf_low_words(sf_select_vi32(x != x, sf_splat_vi32(0x7fc0), (vi32)rounded));
}

#define SF_VECTOR_BITCASTS(A, B)                                                                   \
  SF_INLINE v##A sf_v##A##_bits_v##B(v##B x) { return (v##A)x; }                                   \
  SF_INLINE v##B sf_v##B##_bits_v##A(v##A x) { return (v##B)x; }
SF_EQUAL_WIDTHS(SF_VECTOR_BITCASTS)

SF_INLINE vi32 sf_divide_vi32(vi32 n, i32 magic, i32 shift) {
  return (vi32)((sf_high_product_vu32((vu32)n, (u32)magic) + (vu32)n) >> shift);
}

SF_INLINE vi64 sf_divide_vi64(vi64 n, i64 magic, i64 shift) {
  vu64 a = (vu64)n, b = (vu64)sf_splat_vi64(magic);
  vu64 middle = sf_low_product_vu64(a >> 32, b) + (sf_low_product_vu64(a, b) >> 32);
  vu64 carried = sf_low_product_vu64(a, b >> 32) + (middle & 0xffffffff);
  vu64 high = sf_low_product_vu64(a >> 32, b >> 32) + (middle >> 32) + (carried >> 32);
  return (vi64)((high + a) >> shift);
}

/* Each word is the low half of a lane; the high halves hold leftovers until the end. */
SF_INLINE vi64 sf_random_bits_vi64(vi64 seed, vi64 counter) {
  vu64 low_key = (vu64)seed, high_key = low_key >> 32;
  vu64 a = (vu64)counter >> 2, b = a >> 32, c = {0}, d = {0};
  for (int round = 0; round < 10; round++, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    vu64 first = sf_low_product_vu64(a, (vu64){SF_ALL(0xd2511f53)});
    vu64 second = sf_low_product_vu64(c, (vu64){SF_ALL(0xcd9e8d57)});
    a = second >> 32 ^ b ^ low_key, b = second;
    c = first >> 32 ^ d ^ high_key, d = first;
  }
  vu64 odd = -((vu64)counter & 1), late = -((vu64)counter >> 1 & 1);
  a ^= (a ^ b) & odd, c ^= (c ^ d) & odd;
  return (vi64)((a ^ ((a ^ c) & late)) & 0xffffffff);
}
