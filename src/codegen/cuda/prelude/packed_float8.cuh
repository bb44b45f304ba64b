/* packed_float8.cuh: 8-bit floats in the words of a vector. */

SF_ELEMENT(f8e4m3, u8, , )
SF_ELEMENT(f8e5m2, u8, , )
SF_SHUFFLE(f8e4m3, u32, , )
SF_SHUFFLE(f8e5m2, u32, , )

/* Lane k as an f32. Two neighbours share the instruction that makes halves of them. */
#ifdef SF_HAS_FLOAT8_CONVERSIONS
SF_INLINE f32 sf_widen_f8e4m3(const u32 *w, int k) {
  u32 halves = sf_halves_from_f8e4m3(sf_unpack_i16(w, k / 2));
  return k % 2 ? sf_high_f16(halves) : sf_low_f16(halves);
}
#else
#define sf_widen_f8e4m3(w, k) sf_f32_from_f8e4m3(sf_unpack_u8(w, k))
#endif

SF_INLINE f32 sf_widen_f8e5m2(const u32 *w, int k) {
  u32 halves = w[k / 4] << (k % 2 ? 0 : 8) & 0xff00ff00;
  return k & 2 ? sf_high_f16(halves) : sf_low_f16(halves);
}
