/* float8.h: the 8-bit floats, which are storage as the halves are. Nothing saturates: what is too
 * large becomes infinity or, in e4m3, which has none, NaN. */

typedef u8 f8e4m3, f8e5m2;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define SF_HAS_FLOAT8_CONVERSIONS
SF_PTX1(sf_halves_from_f8e4m3, u32, "r", u16, "h", "cvt.rn.f16x2.e4m3x2")
SF_PTX2(sf_saturated_f8e4m3, u16, "h", f32, "f", "cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;")
SF_PTX2(sf_saturated_f8e5m2, u16, "h", f32, "f", "cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;")

SF_INLINE f32 sf_f32_from_f8e4m3(f8e4m3 x) { return sf_f32_from_f16(sf_halves_from_f8e4m3(x)); }
SF_INLINE f8e4m3 sf_f8e4m3_from_f32(f32 x) {
  return sf_abs_f32(x) <= 464 ? sf_saturated_f8e4m3(x, 0) : sf_u32_bits_f32(x) >> 24 | 0x7f;
}
SF_INLINE f8e5m2 sf_f8e5m2_from_f32(f32 x) {
  u32 beyond = (sf_u32_bits_f32(x) >> 24 & 0x80) | (x != x ? 0x7f : 0x7c);
  return sf_abs_f32(x) < 61440 ? sf_saturated_f8e5m2(x, 0) : beyond;
}
#else
/* Its bits, placed in a half, give 2^-8 of its value. */
SF_INLINE f32 sf_f32_from_f8e4m3(f8e4m3 x) {
  f32 wide = 256 * sf_f32_from_f16((x & 0x80) << 8 | (x & 0x7f) << 7);
  return (x & 0x7f) == 0x7f ? sf_f32_bits_u32((u32)x << 24 | 0xf00000) : wide;
}

SF_INLINE u8 sf_round_to_float8(f32 x, u32 fraction_bits, u32 bias, u32 overflow) {
  const u32 size = sf_u32_bits_f32(x) & 0x7fffffff, dropped = 23 - fraction_bits;
  /* The last place of this number is that of a subnormal result, so adding it does the rounding. */
  const u32 rounder = (128 - bias + dropped) << 23;
  u32 small = sf_u32_bits_f32(sf_f32_bits_u32(size) + sf_f32_bits_u32(rounder)) - rounder;
  u32 normal =
      (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  u32 rest = size < (128 - bias) << 23 ? small : normal < overflow ? normal : overflow;
  return (sf_u32_bits_f32(x) >> 24 & 0x80) | (x != x ? 0x7f : rest);
}
SF_INLINE f8e4m3 sf_f8e4m3_from_f32(f32 x) { return sf_round_to_float8(x, 3, 7, 0x7f); }
SF_INLINE f8e5m2 sf_f8e5m2_from_f32(f32 x) { return sf_round_to_float8(x, 2, 15, 0x7c); }
#endif

SF_INLINE f32 sf_f32_from_f8e5m2(f8e5m2 x) { return sf_f32_from_f16(x << 8); }

#define sf_select_f8e4m3 sf_select_u8
#define sf_select_f8e5m2 sf_select_u8
#define SF_FLOAT8_WIDTHS(X)                                                                        \
  X(u8, f8e4m3) X(i8, f8e4m3) X(u8, f8e5m2) X(i8, f8e5m2) X(f8e4m3, f8e5m2)
SF_FLOAT8_WIDTHS(SF_BITCASTS)
SF_ATOMICS(f8e4m3, u8, SF_HALF_ATOMIC, SF_HALF_ATOMIC, SF_HALF_ATOMIC)
SF_ATOMICS(f8e5m2, u8, SF_HALF_ATOMIC, SF_HALF_ATOMIC, SF_HALF_ATOMIC)
