/* warp_math.cuh: shuffles, pairs of halves and fast math, alike for a GPU and the emulator. */

/* The lane counts modulo 32. */
#ifdef SF_EMULATED
#define SF_SHUFFLE_FROM(value, lane) sf_gpu->shuffle(value, (lane)&31)
#else
#define SF_SHUFFLE_FROM(value, lane) __shfl_sync(0xffffffff, value, lane)
#endif

/* A T travels as a `carrier`. */
#define SF_SHUFFLE(T, carrier, pack, unpack)                                                       \
  SF_INLINE T sf_shuffle_xor_##T(T value, i32 lane_mask) {                                         \
    return (T)unpack((carrier)SF_SHUFFLE_XOR((carrier)pack(value), lane_mask));                    \
  }                                                                                                \
  SF_INLINE T sf_shuffle_from_##T(T value, i32 lane) {                                             \
    return (T)unpack((carrier)SF_SHUFFLE_FROM((carrier)pack(value), lane));                        \
  }
SF_SHUFFLE(b8, u32, , )
SF_SHUFFLE(u8, u32, , )
SF_SHUFFLE(i8, u32, , )
SF_SHUFFLE(i16, u32, , )
SF_SHUFFLE(f16, u32, , )
SF_SHUFFLE(bf16, u32, , )
SF_SHUFFLE(i32, u32, , )
SF_SHUFFLE(u32, u32, , )
SF_SHUFFLE(i64, u64, , )
SF_SHUFFLE(u64, u64, , )
SF_SHUFFLE(f32, u32, sf_u32_bits_f32, sf_f32_bits_u32)
SF_SHUFFLE(f64, u64, sf_u64_bits_f64, sf_f64_bits_u64)

SF_INLINE f32 sf_low_f16(u32 pair) { return sf_f32_from_f16((f16)pair); }
SF_INLINE f32 sf_high_f16(u32 pair) { return sf_f32_from_f16((f16)(pair >> 16)); }
SF_INLINE f32 sf_low_bf16(u32 pair) { return sf_f32_bits_u32(pair << 16); }
SF_INLINE f32 sf_high_bf16(u32 pair) { return sf_f32_bits_u32(pair & 0xffff0000); }
SF_INLINE u32 sf_neg_f16x2(u32 pair) { return pair ^ 0x80008000; }
SF_INLINE u32 sf_abs_f16x2(u32 pair) { return pair & 0x7fff7fff; }
#define sf_neg_bf16x2 sf_neg_f16x2
#define sf_abs_bf16x2 sf_abs_f16x2

/* Where there is no packed instruction. Rounding to f32 first never changes these results. */
#define SF_PACK(H)                                                                                 \
  SF_INLINE u32 sf_pack_##H(f32 low, f32 high) {                                                   \
    return sf_##H##_from_f32(low) | (u32)sf_##H##_from_f32(high) << 16;                            \
  }
#define SF_PAIRWISE(name, H)                                                                       \
  SF_INLINE u32 sf_##name##_##H##x2(u32 a, u32 b) {                                                \
    return sf_pack_##H(sf_##name##_f32(sf_low_##H(a), sf_low_##H(b)),                              \
                       sf_##name##_f32(sf_high_##H(a), sf_high_##H(b)));                           \
  }
#ifndef SF_HAS_ALL_PAIRS
SF_PACK(f16)
SF_PACK(bf16)
SF_PAIRWISE(maximum, f16)
SF_PAIRWISE(minimum, f16)
SF_PAIRWISE(maximum, bf16)
SF_PAIRWISE(minimum, bf16)
SF_PAIRWISE(add, bf16)
SF_PAIRWISE(sub, bf16)
SF_PAIRWISE(mul, bf16)
#endif
#ifndef SF_HAS_F16_ARITHMETIC
SF_PAIRWISE(add, f16)
SF_PAIRWISE(sub, f16)
SF_PAIRWISE(mul, f16)
#endif

#ifdef SF_EMULATED
SF_INLINE u32 sf_pair_of(u16 low, u16 high) { return low | (u32)high << 16; }
#else
SF_INLINE u32 sf_pair_of(u16 low, u16 high) {
  u32 pair;
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(low), "h"(high));
  return pair;
}
#endif

/* One half alone takes the same instruction as a pair. */
#define SF_LONE(name, H)                                                                           \
  SF_INLINE H sf_##name##_##H(H a, H b) {                                                          \
    return (H)sf_##name##_##H##x2(sf_pair_of(a, a), sf_pair_of(b, b));                             \
  }
#define SF_LONE_HALVES(name) SF_LONE(name, f16) SF_LONE(name, bf16)
SF_LONE_HALVES(add)
SF_LONE_HALVES(sub)
SF_LONE_HALVES(mul)
SF_LONE_HALVES(maximum)
SF_LONE_HALVES(minimum)

/* For results that end in 16 bits. docs/numerics.md has their errors. */
SF_INLINE f32 sf_fast_exp_f32(f32 x) { return sf_fast_exp2_f32(x * 1.44269504f); }
SF_INLINE f32 sf_fast_sigmoid_f32(f32 x) { return sf_fast_reciprocal_f32(1 + sf_fast_exp_f32(-x)); }

/* log2(erfc(t)) / t. It falls without end, so a large t needs no clamp. */
SF_INLINE f32 sf_erfc_slope(f32 t) {
  f32 p = sf_fma_f32(-0.00294420496f, t, 0.0295902584f);
  return sf_fma_f32(sf_fma_f32(sf_fma_f32(p, t, -0.14866595f), t, -0.918509185f), t, -1.62788904f);
}

SF_INLINE f32 sf_fast_erf_f32(f32 x) {
  f32 t = sf_abs_f32(x), far = sf_copysign_f32(1 - sf_fast_exp2_f32(sf_erfc_slope(t) * t), x);
  return t < 0.015625f ? x * 1.12833f : far;
}

/* erf(x) / 2 + 1 / 2, as in a GELU. */
SF_INLINE f32 sf_fast_raised_erf_f32(f32 x) {
  f32 t = sf_abs_f32(x), tail = sf_fast_exp2_f32(sf_fma_f32(sf_erfc_slope(t), t, -1));
  return x < 0 ? tail : 1 - tail;
}

/* From sm_90, ptxas fuses max(min(x, n), 0) into one instruction, and then gets a test of its
 * result for equality wrong (seen with CUDA 13.0). It leaves an unsigned maximum alone. */
#if !defined(SF_EMULATED) && __CUDA_ARCH__ >= 900
SF_INLINE i32 sf_guarded_maximum(i32 a, i32 b) {
  u32 larger;
  asm("max.u32 %0, %1, %2;" : "=r"(larger) : "r"(a ^ 0x80000000), "r"(b ^ 0x80000000));
  return larger ^ 0x80000000;
}
#define sf_maximum_i8(a, b) ((i8)sf_guarded_maximum(a, b))
#define sf_maximum_i16(a, b) ((i16)sf_guarded_maximum(a, b))
#define sf_maximum_i32 sf_guarded_maximum
#endif
