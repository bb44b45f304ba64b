/* epilogue_math.cuh: functions for epilogues, which are bound by their instructions. */

/* CUDA's tanh works out both of its ranges for every value. These are within 4 ulp. */
#undef sf_tanh_f32
#define sf_tanh_f32 sf_ranged_tanh
#define SF_IS_NEAR_ZERO(x) (sf_abs_f32(x) < 0.6f)

SF_INLINE f32 sf_near_tanh(f32 x) {
  const f32 square = x * x, high = sf_fma_f32(0.0156124141f, square, -0.0522116758f);
  const f32 excess = sf_fma_f32(sf_fma_f32(high, square, 0.133131146f), square, -0.333325982f);
  return sf_fma_f32(sf_fma_f32(excess, square, 0), x, x); /* the 0 keeps the sign of a zero */
}

SF_INLINE f32 sf_ranged_tanh(f32 x) {
  const f32 share = sf_fast_reciprocal_f32(1 + sf_fast_exp2_f32(sf_abs_f32(x) * 2.88539008f));
  const f32 far = sf_copysign_f32(sf_fma_f32(share, -2, 1), x), near = sf_near_tanh(x);
  return SF_IS_NEAR_ZERO(x) ? near : far;
}

#ifdef SF_EMULATED
#define sf_holds_in_warp(condition) (condition)
#else
#define sf_holds_in_warp(condition) __all_sync(__activemask(), condition)
#endif

/* The same bits, in half the time where a warp has only small values, as under a soft cap. */
SF_INLINE void sf_tanh_lanes(f32 *out, const f32 *x, int lanes) {
  b8 are_near = 1;
  SF_EACH(lanes) are_near &= SF_IS_NEAR_ZERO(x[k]);
  if (sf_holds_in_warp(are_near))
    SF_EACH(lanes) out[k] = sf_near_tanh(x[k]);
  else
    SF_EACH(lanes) out[k] = sf_ranged_tanh(x[k]);
}
