/* vector_math.h: the common float32 functions, with no table and no call. Each polynomial is a
 * minimax fit on the stated range. docs/numerics.md has the errors. */

#define SF_F32(x) sf_splat_vf32(x)
#define SF_STEP(p, x, c) sf_horner_vf32(p, x, SF_F32(c))

/* Adding this rounds to a whole number, and leaves that number plus 127 in the low bits. */
#define SF_ROUNDER 0x1.8000fep23f
#define SF_LN2_HIGH 0x1.62e43p-1f
#define SF_LN2_LOW (-0x1.05c61p-29f)

/* x = n log(2) + r, and e^r = 1 + r + r^2 p. */
typedef struct {
  vf32 shifted, n, r, p;
} sf_exp_parts;

SF_INLINE sf_exp_parts sf_split_exp(vf32 x) {
  vf32 shifted = sf_fma_vf32(x, SF_F32(1.44269504f), SF_F32(SF_ROUNDER)), n = shifted - SF_ROUNDER;
  vf32 r = sf_fma_vf32(n, SF_F32(-SF_LN2_LOW), sf_fma_vf32(n, SF_F32(-SF_LN2_HIGH), x));
  vf32 p = SF_STEP(SF_STEP(SF_F32(0.00138706958f), r, 0.00836627185f), r, 0.0416674353f);
  return (sf_exp_parts){shifted, n, r, SF_STEP(SF_STEP(p, r, 0.166665465f), r, 0.49999997f)};
}

/* Zeroes the lanes whose result would underflow. Many processors take a slow path on underflow, and
 * masked softmax rows are full of -inf. */
SF_INLINE vf32 sf_zero_where(vb8 mask, vf32 x) { return (vf32)((vb8)x & ~mask); }

SF_INLINE vf32 sf_exp_vf32(vf32 x) {
#if SF_X86 != 64
  /* The same bits in half the instructions, while 2^n and the result are normal numbers. */
  if (__builtin_expect(!sf_any(sf_abs_vf32(x) > 87.0f), 1)) {
    sf_exp_parts e = sf_split_exp(x);
    return SF_STEP(SF_STEP(e.p, e.r, 1), e.r, 1) * (vf32)((vu32)e.shifted << 23);
  }
#endif
  vb8 vanishes = x < -103.97f;
  sf_exp_parts e = sf_split_exp(sf_below_vf32(SF_F32(89), sf_zero_where(vanishes, x)));
  return sf_zero_where(vanishes, sf_scale_vf32(SF_STEP(SF_STEP(e.p, e.r, 1), e.r, 1), e.n));
}

SF_INLINE vf32 sf_exp2_vf32(vf32 x) {
  vb8 vanishes = x <= -150.0f;
  x = sf_below_vf32(SF_F32(129), sf_zero_where(vanishes, x));
  vf32 n = x + SF_ROUNDER - SF_ROUNDER, r = x - n;
  vf32 p = SF_STEP(SF_STEP(SF_F32(0.000153293106f), r, 0.00133909704f), r, 0.00961849932f);
  p = SF_STEP(SF_STEP(SF_STEP(p, r, 0.0555035956f), r, 0.240226477f), r, 0.693147182f);
  return sf_zero_where(vanishes, sf_scale_vf32(SF_STEP(p, r, 1), n));
}

/* (e^x - 1) / 2^halvings, for x from -80 to 88, or to 89 if halved. */
SF_INLINE vf32 sf_bounded_expm1(vf32 x, int halvings) {
  sf_exp_parts e = sf_split_exp(x);
  vf32 scale = (vf32)(((vu32)e.shifted - halvings) << 23);
  return sf_horner_vf32(sf_horner_vf32(e.p, e.r * e.r, e.r), scale, scale - 1.0f / (1 << halvings));
}

SF_INLINE vf32 sf_expm1_vf32(vf32 x) {
  vf32 half = sf_bounded_expm1(sf_below_vf32(SF_F32(89), sf_above_vf32(SF_F32(-20), x)), 1);
  return sf_select_vf32(sf_abs_vf32(x) < 0x1p-25f, x, half + half);
}

SF_INLINE vf32 sf_sigmoid_vf32(vf32 x) { return 1 / (1 + sf_exp_vf32(-x)); }

SF_INLINE vf32 sf_tanh_vf32(vf32 x) {
  vf32 t = sf_below_vf32(SF_F32(10), sf_abs_vf32(x)), grown = sf_bounded_expm1(t + t, 0);
  return sf_copysign_vf32(grown / (grown + 2), x);
}

/* The polynomial is 1 + log(erfc(t)) / t, for t up to 4. */
SF_INLINE vf32 sf_erf_vf32(vf32 x) {
  vf32 t = sf_below_vf32(SF_F32(4), sf_abs_vf32(x));
  vf32 p = SF_STEP(SF_STEP(SF_F32(-4.03797276e-05f), t, 0.000378815865f), t, -0.00124616781f);
  p = SF_STEP(SF_STEP(SF_STEP(p, t, -0.000212623549f), t, 0.0193260293f), t, -0.102815688f);
  p = SF_STEP(SF_STEP(p, t, -0.636616349f), t, -0.128379211f);
  return sf_copysign_vf32(sf_bounded_expm1(sf_horner_vf32(p, t, -t), 0), x);
}

/* log(x) + small, by x = 2^n (1 + r) with r within 1/3 of 0. */
SF_INLINE vf32 sf_log_plus(vf32 x, vf32 small) {
  vb8 subnormal = x < 0x1p-126f;
  vi32 bits = (vi32)(x * sf_select_vf32(subnormal, SF_F32(0x1p23f), SF_F32(1)));
  vi32 exponent = (bits - 0x3f2aaaab) >> 23;
  vf32 r = (vf32)(bits - (exponent << 23)) - 1, n = SF_CONVERT(exponent - (subnormal & 23), vf32);
  vf32 p = SF_STEP(SF_STEP(SF_F32(0.14020583f), r, -0.153835982f), r, 0.139971346f);
  p = SF_STEP(SF_STEP(SF_STEP(p, r, -0.164170295f), r, 0.200110734f), r, -0.250077486f);
  p = SF_STEP(SF_STEP(p, r, 0.333332002f), r, -0.499999374f);
  vf32 rest = sf_horner_vf32(p, r * r, sf_fma_vf32(n, SF_F32(SF_LN2_LOW), small)) + r;
  vf32 result = sf_fma_vf32(n, SF_F32(SF_LN2_HIGH), rest), infinity = SF_F32(__builtin_inff());
  result = sf_select_vf32(x < infinity, sf_select_vf32(x == 0, -infinity, result), x);
  return (vf32)((vb8)result | (x < 0));
}

SF_INLINE vf32 sf_log_vf32(vf32 x) { return sf_log_plus(x, SF_F32(0)); }

SF_INLINE vf32 sf_log1p_vf32(vf32 x) {
  vf32 sum = 1 + x, lost = x - (sum - 1);
  return sf_copysign_vf32(sf_log_plus(sum, lost / sum), x);
}

/* sin(x - n pi), negated where `turns` is odd. Three floats hold enough of pi for x up to 2^17. */
SF_INLINE vf32 sf_reduced_sin(vf32 x, vf32 n, vu32 turns) {
  vf32 r = sf_fma_vf32(n, SF_F32(0x1.777a5cp-24f), sf_fma_vf32(n, SF_F32(-0x1.921fb6p1f), x));
  r = sf_fma_vf32(n, SF_F32(0x1.ee59dap-49f), r);
  vf32 s = r * r, p = SF_STEP(SF_F32(2.59946614e-06f), s, -0.000198068417f);
  p = SF_STEP(SF_STEP(p, s, 0.00833303016f), s, -0.166666582f);
  return (vf32)((vu32)sf_horner_vf32(p * s, r, r) ^ turns << 31);
}

#define SF_FAR_ANGLE 0x1p17f

SF_OUTLINE vf32 sf_mend_far_angles(vf32 near, vf32 x, b8 is_cosine) {
  SF_EACH_LANE if (sf_abs_f32(x[k]) > SF_FAR_ANGLE) near[k] =
      is_cosine ? __builtin_cosf(x[k]) : __builtin_sinf(x[k]);
  return near;
}

SF_INLINE vf32 sf_sin_vf32(vf32 x) {
  vf32 t = sf_abs_vf32(x), shifted = sf_fma_vf32(t, SF_F32(0.318309886f), SF_F32(0x1.8p23f));
  vf32 y = sf_reduced_sin(t, shifted - 0x1.8p23f, (vu32)shifted + ((vu32)x >> 31));
  return __builtin_expect(sf_any(t > SF_FAR_ANGLE), 0) ? sf_mend_far_angles(y, x, 0) : y;
}

SF_INLINE vf32 sf_cos_vf32(vf32 x) {
  vf32 t = sf_abs_vf32(x), shifted = sf_fma_vf32(t, SF_F32(0.318309886f), SF_F32(0.5f)) + 0x1.8p23f;
  vf32 y = sf_reduced_sin(t, shifted - 0x1.8p23f - 0.5f, (vu32)shifted);
  return __builtin_expect(sf_any(t > SF_FAR_ANGLE), 0) ? sf_mend_far_angles(y, x, 1) : y;
}

/* A single element takes the same path, so that a result does not depend on the loop it is in. */
#define SF_FROM_VECTOR(name, T) SF_UNARY(name, T, sf_##name##_v##T(sf_splat_v##T(a))[0])
SF_COMMON_MATH(SF_FROM_VECTOR, f32)
SF_FROM_VECTOR(sigmoid, f32)
