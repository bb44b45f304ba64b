/* scalar.h: the primitives of ops.h on single elements, as sf_<operator>_<type>. This is C, and
 * CUDA C++ too. Signed arithmetic goes through the unsigned type U, so that it wraps. */

#define SF_UNARY(name, T, value)                                                                   \
  SF_INLINE T sf_##name##_##T(T a) { return (T)(value); }
#define SF_BINARY(name, T, value)                                                                  \
  SF_INLINE T sf_##name##_##T(T a, T b) { return (T)(value); }
#define SF_COMPARE(name, T, value)                                                                 \
  SF_INLINE b8 sf_##name##_##T(T a, T b) { return value; }

#define SF_ANY_OPS(T)                                                                              \
  SF_COMPARE(eq, T, a == b)                                                                        \
  SF_COMPARE(ne, T, a != b)                                                                        \
  SF_COMPARE(lt, T, a < b)                                                                         \
  SF_COMPARE(le, T, a <= b)                                                                        \
  SF_INLINE T sf_select_##T(b8 condition, T a, T b) { return condition ? a : b; }

#define SF_BITS_OPS(T)                                                                             \
  SF_ANY_OPS(T)                                                                                    \
  SF_BINARY(and, T, (a & b))                                                                       \
  SF_BINARY(or, T, a | b)                                                                          \
  SF_BINARY(xor, T, a ^ b)                                                                         \
  SF_BINARY(maximum, T, a > b ? a : b)                                                             \
  SF_BINARY(minimum, T, a < b ? a : b)

#define SF_IS_MINUS_ONE(x) ((x) < 0 && ~(x) == 0)

/* GCC 12 drops a lane of a vectorised reduction that converts at each step (its bug 107212), so
 * sums and products stay signed where the compiler is told to wrap them. */
#ifdef SF_SIGNED_WRAPS
#define SF_WRAP(U, x) (x)
#else
#define SF_WRAP(U, x) ((U)(x))
#endif

#define SF_INTEGER_OPS(T, U)                                                                       \
  SF_BITS_OPS(T)                                                                                   \
  SF_UNARY(neg, T, 0 - (U)a)                                                                       \
  SF_UNARY(abs, T, a < 0 ? 0 - (U)a : (U)a)                                                        \
  SF_UNARY(not, T, ~a)                                                                             \
  SF_BINARY(add, T, SF_WRAP(U, a) + SF_WRAP(U, b))                                                 \
  SF_BINARY(sub, T, (U)a - (U)b)                                                                   \
  SF_BINARY(mul, T, SF_WRAP(U, a) * SF_WRAP(U, b))                                                 \
  SF_BINARY(div, T, b == 0 ? 0 : SF_IS_MINUS_ONE(b) ? sf_neg_##T(a) : a / b)                       \
  SF_BINARY(rem, T, b == 0 || SF_IS_MINUS_ONE(b) ? 0 : a % b)                                      \
  SF_BINARY(floor_div, T, sf_div_##T(a, b) - (sf_rem_##T(a, b) && (a < 0) != (b < 0)))             \
  SF_BINARY(mod, T, sf_rem_##T(a, b) + (sf_rem_##T(a, b) && (a < 0) != (b < 0) ? b : 0))           \
  SF_BINARY(shift_left, T, (U)b < 8 * sizeof(T) ? (U)a << b : 0)                                   \
  SF_BINARY(shift_right, T, a >> ((U)b < 8 * sizeof(U) ? (U)b : 8 * sizeof(U) - 1))                \
  SF_INLINE T sf_pow_##T(T a, T b) {                                                               \
    if (b < 0) return a == 1 || SF_IS_MINUS_ONE(a) ? (b & 1 ? a : 1) : 0;                          \
    U power = 1;                                                                                   \
    for (U square = (U)a, rest = (U)b; rest; rest >>= 1, square *= square)                         \
      if (rest & 1) power *= square;                                                               \
    return (T)power;                                                                               \
  }

#define SF_FROM_LIBM(name, T, f) SF_UNARY(name, T, SF_LIBM(name##f)(a))

/* The CPU has float32 versions of these of its own, in vector_math.h. */
#define SF_COMMON_MATH(X, ...)                                                                     \
  X(exp, __VA_ARGS__)                                                                              \
  X(exp2, __VA_ARGS__)                                                                             \
  X(expm1, __VA_ARGS__)                                                                            \
  X(log, __VA_ARGS__)                                                                              \
  X(log1p, __VA_ARGS__)                                                                            \
  X(sin, __VA_ARGS__)                                                                              \
  X(cos, __VA_ARGS__)                                                                              \
  X(tanh, __VA_ARGS__)                                                                             \
  X(erf, __VA_ARGS__)

#define SF_RARE_MATH(X, ...)                                                                       \
  X(log2, __VA_ARGS__)                                                                             \
  X(log10, __VA_ARGS__)                                                                            \
  X(tan, __VA_ARGS__)                                                                              \
  X(asin, __VA_ARGS__)                                                                             \
  X(acos, __VA_ARGS__)                                                                             \
  X(atan, __VA_ARGS__)                                                                             \
  X(sinh, __VA_ARGS__)                                                                             \
  X(cosh, __VA_ARGS__)                                                                             \
  X(asinh, __VA_ARGS__)                                                                            \
  X(acosh, __VA_ARGS__)                                                                            \
  X(atanh, __VA_ARGS__)                                                                            \
  X(erfc, __VA_ARGS__)                                                                             \
  X(lgamma, __VA_ARGS__)

/* `next` has degree k + 1, where `now` has k and `before` k - 1. */
#define SF_POLYNOMIAL(name, T, next)                                                               \
  SF_INLINE T sf_##name##_##T(T a, T degree) {                                                     \
    if (!(degree <= 32768)) return (T)SF_LIBM(sqrt)(-1.0);                                         \
    f64 x = a, now = degree > -1, before = 0;                                                      \
    for (f64 k = 0; k + 1 <= degree; k++) {                                                        \
      f64 after = next;                                                                            \
      before = now, now = after;                                                                   \
    }                                                                                              \
    return (T)now;                                                                                 \
  }

/* `f` is libm's suffix for the type. */
#define SF_FLOAT_OPS(T, f)                                                                         \
  SF_ANY_OPS(T)                                                                                    \
  SF_RARE_MATH(SF_FROM_LIBM, T, f)                                                                 \
  SF_FROM_LIBM(floor, T, f)                                                                        \
  SF_FROM_LIBM(ceil, T, f)                                                                         \
  SF_FROM_LIBM(trunc, T, f)                                                                        \
  SF_FROM_LIBM(sqrt, T, f)                                                                         \
  SF_UNARY(round, T, SF_LIBM(rint##f)(a))                                                          \
  SF_UNARY(abs, T, SF_LIBM(fabs##f)(a))                                                            \
  SF_UNARY(neg, T, -a)                                                                             \
  SF_UNARY(reciprocal, T, 1 / a)                                                                   \
  SF_BINARY(add, T, a + b)                                                                         \
  SF_BINARY(sub, T, a - b)                                                                         \
  SF_BINARY(mul, T, (a * b))                                                                       \
  SF_BINARY(div, T, a / b)                                                                         \
  SF_BINARY(rem, T, SF_LIBM(fmod##f)(a, b))                                                        \
  SF_BINARY(pow, T, SF_LIBM(pow##f)(a, b))                                                         \
  SF_BINARY(atan2, T, SF_LIBM(atan2##f)(a, b))                                                     \
  SF_BINARY(copysign, T, SF_LIBM(copysign##f)(a, b))                                               \
  SF_BINARY(logaddexp, T,                                                                          \
            a == b ? a + 0.6931471805599453                                                        \
                   : (a > b ? a : b) + SF_LIBM(log1p)(SF_LIBM(exp)(-SF_LIBM(fabs)((f64)a - b))))   \
  SF_POLYNOMIAL(chebyshev_u, T, (2 * x * now - before))                                            \
  SF_POLYNOMIAL(hermite_h, T, (2 * x * now - 2 * k * before))                                      \
  SF_POLYNOMIAL(hermite_he, T, (x * now - k * before))                                             \
  SF_POLYNOMIAL(laguerre, T, ((2 * k + 1 - x) * now - k * before) / (k + 1))                       \
  SF_POLYNOMIAL(legendre, T, ((2 * k + 1) * x * now - k * before) / (k + 1))                       \
  SF_INLINE T sf_fma_##T(T a, T b, T c) { return SF_LIBM(fma##f)(a, b, c); }                       \
  SF_INLINE T sf_mod_##T(T a, T b) {                                                               \
    T rest = sf_rem_##T(a, b);                                                                     \
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                                   \
  }                                                                                                \
  SF_INLINE T sf_floor_div_##T(T a, T b) {                                                         \
    if (b == 0) return a / b;                                                                      \
    T rest = sf_rem_##T(a, b), near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));       \
    T whole = sf_floor_##T(near);                                                                  \
    return near == 0 ? sf_copysign_##T(0, a / b) : whole + (near - whole > (T)0.5);                \
  }

SF_INLINE f16 sf_select_f16(b8 condition, f16 a, f16 b) { return condition ? a : b; }
#define sf_select_bf16 sf_select_f16
SF_BITS_OPS(b8)
SF_UNARY(not, b8, !a)
SF_BINARY(add, b8, a | b)
SF_BINARY(mul, b8, (a & b))
SF_INTEGER_OPS(u8, u32)
SF_INTEGER_OPS(i8, u32)
SF_INTEGER_OPS(i16, u32)
SF_INTEGER_OPS(i32, u32)
SF_INTEGER_OPS(i64, u64)
SF_FLOAT_OPS(f32, f)
SF_FLOAT_OPS(f64, )
SF_COMMON_MATH(SF_FROM_LIBM, f64, )
SF_UNARY(sigmoid, f64, 1 / (1 + sf_exp_f64(-a)))
#ifndef SF_LANES
SF_COMMON_MATH(SF_FROM_LIBM, f32, f)
SF_UNARY(sigmoid, f32, 1 / (1 + sf_exp_f32(-a)))
#endif

/* Without trapping math, GCC 12 turns (float)(int)x into trunc(x), which can be -0. This hides
 * where an integer came from. */
#ifdef __CUDACC__
#define SF_HIDDEN(place, x) (x)
#else
#define SF_HIDDEN(place, x)                                                                        \
  ({                                                                                               \
    __auto_type hidden = (x);                                                                      \
    __asm__("" : "+" place(hidden));                                                               \
    hidden;                                                                                        \
  })
#endif

/* A float becomes an integer by truncating to i64, saturated and with 0 for NaN, then wrapping. */
#define SF_TRUNCATION(T)                                                                           \
  SF_INLINE i64 sf_truncated_##T(T x) {                                                            \
    if (sf_abs_##T(x) < (T)9223372036854775808.0) return SF_HIDDEN("r", (i64)x);                   \
    return x != x ? 0 : (i64)(0x7fffffffffffffffULL + (x < 0));                                    \
  }
SF_TRUNCATION(f32)
SF_TRUNCATION(f64)

#define SF_CAST(to, from, value)                                                                   \
  SF_INLINE to sf_##to##_from_##from(from x) { return (to)(value); }
#define SF_CASTS_FROM(T, integer)                                                                  \
  SF_CAST(b8, T, x != 0)                                                                           \
  SF_CAST(u8, T, integer)                                                                          \
  SF_CAST(i8, T, integer)                                                                          \
  SF_CAST(i16, T, integer)                                                                         \
  SF_CAST(i32, T, integer)                                                                         \
  SF_CAST(i64, T, integer)                                                                         \
  SF_CAST(f32, T, x)                                                                               \
  SF_CAST(f64, T, x)
SF_CASTS_FROM(b8, x)
SF_CASTS_FROM(u8, x)
SF_CASTS_FROM(i8, x)
SF_CASTS_FROM(i16, x)
SF_CASTS_FROM(i32, x)
SF_CASTS_FROM(i64, x)
SF_CASTS_FROM(f32, sf_truncated_f32(x))
SF_CASTS_FROM(f64, sf_truncated_f64(x))

#define SF_EQUAL_WIDTHS(X) X(u8, i8) X(i16, f16) X(i16, bf16) X(f16, bf16) X(i32, f32) X(i64, f64)
#define SF_BITCASTS(A, B) SF_BITCAST(A, B) SF_BITCAST(B, A)
SF_EQUAL_WIDTHS(SF_BITCASTS)

/* n / d for n >= 0, where the host has worked out `magic` and `shift` from d. */
SF_INLINE i32 sf_divide_i32(i32 n, i32 magic, i32 shift) {
  return (i32)((sf_high_product_u32((u32)n, (u32)magic) + (u32)n) >> shift);
}
SF_INLINE i64 sf_divide_i64(i64 n, i64 magic, i64 shift) {
  return (i64)((sf_high_product_u64((u64)n, (u64)magic) + (u64)n) >> shift);
}

SF_INLINE i64 sf_random_word(i64 seed, u64 block, int word) {
  u32 low_key = (u32)seed, high_key = (u32)((u64)seed >> 32);
  u32 a = (u32)block, b = (u32)(block >> 32), c = 0, d = 0;
  for (int round = 0; round < 10; round++, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    u64 first = (u64)a * 0xd2511f53, second = (u64)c * 0xcd9e8d57;
    a = (u32)(second >> 32) ^ b ^ low_key, b = (u32)second;
    c = (u32)(first >> 32) ^ d ^ high_key, d = (u32)first;
  }
  return word & 2 ? (word & 1 ? d : c) : (word & 1 ? b : a);
}
SF_INLINE i64 sf_random_bits_i64(i64 seed, i64 counter) {
  return sf_random_word(seed, (u64)counter >> 2, counter & 3);
}

/* Updates *p, whose bits are a U, to `value`: an expression of its old value `a` and of `b`. */
#define SF_ATOMIC_AS(name, T, U, value)                                                            \
  SF_INLINE void sf_atomic_##name##_##T(T *p, T b) {                                               \
    union {                                                                                        \
      U bits;                                                                                      \
      T element;                                                                                   \
    } old = {*(volatile U *)p}, updated;                                                           \
    for (U found;; old.bits = found) {                                                             \
      T a = old.element;                                                                           \
      updated.element = value;                                                                     \
      found = sf_compare_swap((U *)p, old.bits, updated.bits);                                     \
      if (found == old.bits) return;                                                               \
    }                                                                                              \
  }
#define SF_ATOMIC(name, T, U) SF_ATOMIC_AS(name, T, U, sf_##name##_##T(a, b))
#define SF_HALF_ATOMIC(name, T, U)                                                                 \
  SF_ATOMIC_AS(name, T, U,                                                                         \
               sf_##T##_from_f32(sf_##name##_f32(sf_f32_from_##T(a), sf_f32_from_##T(b))))
#define SF_ATOMICS(T, U, ADD, MUL, ORDER)                                                          \
  ADD(add, T, U) MUL(mul, T, U) ORDER(maximum, T, U) ORDER(minimum, T, U)
SF_ATOMICS(b8, u8, SF_ATOMIC, SF_ATOMIC, SF_ATOMIC)
SF_ATOMICS(u8, u8, SF_ATOMIC, SF_ATOMIC, SF_ATOMIC)
SF_ATOMICS(i8, u8, SF_ATOMIC, SF_ATOMIC, SF_ATOMIC)
SF_ATOMICS(i16, u16, SF_ATOMIC, SF_ATOMIC, SF_ATOMIC)
SF_ATOMICS(i32, u32, SF_ATOMIC_ADD, SF_ATOMIC, SF_ATOMIC_ORDER)
SF_ATOMICS(i64, u64, SF_ATOMIC_ADD, SF_ATOMIC, SF_ATOMIC_ORDER)
SF_ATOMICS(f16, u16, SF_HALF_ATOMIC, SF_HALF_ATOMIC, SF_HALF_ATOMIC)
SF_ATOMICS(bf16, u16, SF_HALF_ATOMIC, SF_HALF_ATOMIC, SF_HALF_ATOMIC)
SF_ATOMICS(f32, u32, SF_ATOMIC_ADD, SF_ATOMIC, SF_ATOMIC)
SF_ATOMICS(f64, u64, SF_ATOMIC_ADD, SF_ATOMIC, SF_ATOMIC)

/* The host reads the record as [is set, index, limit]. Nothing waits for a GPU's kernel, so it must
 * stop the device, or its results could be read as if they were right. */
SF_INLINE void sf_report_index(char *record, i64 index, i64 limit) {
  volatile i64 *words = (volatile i64 *)record;
  words[1] = index, words[2] = limit, words[0] = 1;
#ifdef __CUDA_ARCH__
  __threadfence_system();
#ifdef SF_MAKES_NO_CALLS
  asm volatile("trap;");
#else
  __assertfail(limit < 0 ? "every value is in its operator's domain" : "every index is in range",
               "shapefuse", 0, "", 1);
#endif
  __builtin_unreachable();
#endif
}
