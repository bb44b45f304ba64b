/* host.h: what scalar.h builds on, for the host's compiler. gpu.cuh is its twin for NVRTC. */

#if defined(__F16C__)
SF_INLINE f32 sf_f32_from_f16(f16 x) {
  f32 wide = sf_f32_bits_u32(x);
  __asm__("vcvtph2ps %0, %0" : "+x"(wide));
  return wide;
}
SF_INLINE f16 sf_f16_from_f32(f32 x) {
  __asm__("vcvtps2ph $0, %0, %0" : "+x"(x));
  return (f16)sf_u32_bits_f32(x);
}
#else
SF_INLINE f32 sf_f32_from_f16(f16 x) {
  u32 size = x & 0x7fff, bits = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  if (size < 0x400) bits = sf_u32_bits_f32((f32)(i32)size * 0x1p-24f);
  return sf_f32_bits_u32(bits | (u32)(x & 0x8000) << 16);
}
SF_INLINE f16 sf_f16_from_f32(f32 x) {
  u32 size = sf_u32_bits_f32(x) & 0x7fffffff, sign = sf_u32_bits_f32(x) >> 16 & 0x8000;
  if (size >= 0x47800000) return sign | (x != x ? 0x7e00 : 0x7c00);
  /* The last place of a half is that of a subnormal result, so the addition does the rounding. */
  if (size < 0x38800000) return sign | (u16)sf_u32_bits_f32(sf_f32_bits_u32(size) + 0.5f);
  return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}
#endif

#define sf_bf16_from_f32 sf_round_to_bf16

SF_INLINE u32 sf_high_product_u32(u32 a, u32 b) { return (u64)a * b >> 32; }
SF_INLINE u64 sf_high_product_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

/* Newton's method: on erf near 0, and on log(erfc) in the tails, where erf has no digits left. */
SF_OUTLINE f64 sf_erfinv_f64(f64 y) {
  f64 size = __builtin_fabs(y), tail = 1 - size;
  if (!(size < 1)) return size == 1 ? y * __builtin_inf() : __builtin_nan("");
  f64 x = size > 0.5 ? __builtin_sqrt(-__builtin_log(tail)) : size, step = 1;
  for (int i = 0; i < 8 && __builtin_fabs(step) > 0x1p-30 * x; i++) {
    f64 gap = size > 0.5 ? __builtin_erfc(x) : size - __builtin_erf(x);
    if (size > 0.5) gap *= __builtin_log(gap / tail);
    x += step = gap * __builtin_exp(x * x) * 0.886226925452758;
  }
  return __builtin_copysign(x, y);
}
SF_INLINE f32 sf_erfinv_f32(f32 y) { return (f32)sf_erfinv_f64(y); }

#define SF_HOST_FLOAT(T, f)                                                                        \
  SF_INLINE T sf_rsqrt_##T(T x) { return 1 / __builtin_sqrt##f(x); }                               \
  SF_INLINE T sf_maximum_##T(T a, T b) {                                                           \
    T larger = a > b ? a : b;                                                                      \
    return a != a ? a : larger;                                                                    \
  }                                                                                                \
  SF_INLINE T sf_minimum_##T(T a, T b) {                                                           \
    T smaller = a < b ? a : b;                                                                     \
    return a != a ? a : smaller;                                                                   \
  }
SF_HOST_FLOAT(f32, f)
SF_HOST_FLOAT(f64, )

/* Stores `wanted` if `*p` is `expected`. Gives what `*p` was. */
#define sf_compare_swap __sync_val_compare_and_swap
#define SF_ATOMIC_ADD SF_ATOMIC
#define SF_ATOMIC_ORDER SF_ATOMIC
