/* vector_float8.h: float8.h on vectors. */

typedef vu8 vf8e4m3, vf8e5m2;

SF_VECTOR_MEMORY(f8e4m3, 8)
SF_VECTOR_MEMORY(f8e5m2, 8)
SF_FLOAT8_WIDTHS(SF_VECTOR_BITCASTS)
#define sf_select_vf8e4m3 sf_select_vu8
#define sf_select_vf8e5m2 sf_select_vu8

SF_INLINE vf32 sf_vf32_from_vf8e4m3(vf8e4m3 x) {
  vi32 bits = sf_widen_vu8(x), rest = bits & 0x7f;
  vf32 wide = 256 * sf_vf32_from_vf16(sf_low_words((bits & 0x80) << 8 | rest << 7));
  return sf_select_vf32(rest == 0x7f, (vf32)((vu32)bits << 24 | 0xf00000), wide);
}
SF_INLINE vf32 sf_vf32_from_vf8e5m2(vf8e5m2 x) {
  return sf_vf32_from_vf16(sf_low_words(sf_widen_vu8(x) << 8));
}

SF_INLINE vu8 sf_round_to_vfloat8(vf32 x, i32 fraction_bits, i32 bias, i32 overflow) {
  const i32 dropped = 23 - fraction_bits, rounder = (128 - bias + dropped) << 23;
  vi32 size = (vi32)x & 0x7fffffff;
  vi32 small = (vi32)((vf32)size + sf_f32_bits_u32(rounder)) - rounder;
  vi32 normal =
      (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  vi32 rest = sf_select_vi32(size < (128 - bias) << 23, small,
                             sf_minimum_vi32(normal, sf_splat_vi32(overflow)));
  return sf_low_bytes(((vi32)x >> 24 & 0x80) | rest | ((x != x) & 0x7f));
}
SF_INLINE vf8e4m3 sf_vf8e4m3_from_vf32(vf32 x) { return sf_round_to_vfloat8(x, 3, 7, 0x7f); }
SF_INLINE vf8e5m2 sf_vf8e5m2_from_vf32(vf32 x) { return sf_round_to_vfloat8(x, 2, 15, 0x7c); }
