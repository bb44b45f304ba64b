/* kmeans_types.h: `element` is how values are stored, `real` what distances are computed in, and
 * `term` what a value is multiplied in on its way into a sum. The host defines the three. */

#ifndef __CUDACC__
typedef _Bool bool;
#define true 1
#define false 0
#endif

#ifdef SF_EMULATED
#define INLINE static inline
#else
#define INLINE SF_INLINE
#endif

#define root SF_LIBM(sqrt)
#define logarithm SF_LIBM(log)

INLINE i64 bits_of(double value) { return (i64)sf_u64_bits_f64(value); }
INLINE double double_of(i64 bits) { return sf_f64_bits_u64((u64)bits); }

#if ELEMENT_BYTES > 2
INLINE real widen(element value) { return value; }
INLINE element narrow(double value) { return (element)value; }
#elif BFLOAT
INLINE real widen(element value) { return sf_f32_from_bf16(value); }
INLINE element narrow(double value) { return sf_bf16_from_f32((float)value); }
#else
INLINE real widen(element value) { return sf_f32_from_f16(value); }
INLINE element narrow(double value) { return sf_f16_from_f32((float)value); }
#endif

#ifdef __CUDACC__
#define MULTIPLY_ADD fma
INLINE real greater(real a, real b) { return fmax(a, b); }
INLINE real lesser(real a, real b) { return fmin(a, b); }
INLINE real magnitude(real a) { return fabs(a); }
INLINE term nearest_whole(term value) { return rint(value); }
INLINE i64 nearest_integer(term value) { return llrint(value); }

INLINE i64 atomic_add(i64 *to, i64 value) { return (i64)atomicAdd((u64 *)to, (u64)value); }
INLINE u32 atomic_count(u32 *to, u32 value) { return atomicAdd(to, value); }
INLINE void atomic_or(i64 *to, i64 value) { atomicOr((u64 *)to, (u64)value); }
INLINE void raise_to(i64 *to, i64 value) {
  if (value > __ldcg(to)) atomicMax(to, value);
}
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
INLINE real greater(real a, real b) { return a > b ? a : b; }
INLINE real lesser(real a, real b) { return a < b ? a : b; }
INLINE real magnitude(real a) { return greater(a, -a); }
/* Below 2^51, adding this leaves the nearest integer in the low bits. Unlike rint, it vectorises.
 */
#define ROUNDER 0x1.8p52
INLINE term nearest_whole(term value) { return (term)(value + ROUNDER - ROUNDER); }
INLINE i64 nearest_integer(term value) { return bits_of(value + ROUNDER) - bits_of(ROUNDER); }

#define atomic_add(to, value) __atomic_fetch_add(to, value, __ATOMIC_RELAXED)
#define atomic_count atomic_add
#define atomic_or(to, value) __atomic_fetch_or(to, value, __ATOMIC_RELAXED)
INLINE void raise_to(i64 *to, i64 value) {
  i64 old = __atomic_load_n(to, __ATOMIC_RELAXED);
  while (value > old &&
         !__atomic_compare_exchange_n(to, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}
#endif
