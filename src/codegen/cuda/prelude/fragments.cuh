/* fragments.cuh: pairs of halves for mma.sync, and that instruction. */

#ifdef SF_EMULATED

SF_INLINE u32 sf_pick_bytes(u32 low, u32 high, u32 picks) {
  u32 picked = 0;
  SF_EACH(4) picked |= (u32)(((u64)high << 32 | low) >> (picks >> 4 * k & 7) * 8 & 255) << 8 * k;
  return picked;
}

#define sf_spread sf_twice

SF_INLINE u32 sf_mask_and_flip(u32 x, u32 mask, u32 flips) { return (x & mask) ^ flips; }

SF_INLINE u32 sf_multiply_add_pair(u32 a, u32 b, u32 c) {
  return sf_pack_bf16(sf_fma_f32(sf_low_bf16(a), sf_low_bf16(b), sf_low_bf16(c)),
                      sf_fma_f32(sf_high_bf16(a), sf_high_bf16(b), sf_high_bf16(c)));
}

SF_INLINE b8 sf_holds_in_all_lanes(u32 condition) {
  SF_EACH(5) condition &= SF_SHUFFLE_XOR(condition, 1 << k);
  return condition;
}

/* m16n8k16: each thread fetches the rows and columns of its four sums from their holders. */
#define SF_MMA(H)                                                                                  \
  SF_OUTLINE void sf_mma_##H(f32 *sums, const u32 *a, const u32 *b) {                              \
    const i32 lane = sf_place()->lane;                                                             \
    for (i32 holder = 0; holder < 4; holder++) {                                                   \
      u64 rows[2], columns[2];                                                                     \
      SF_EACH(2) rows[k] = sf_gpu->shuffle((u64)a[k + 2] << 32 | a[k], lane / 4 * 4 + holder);     \
      SF_EACH(2)                                                                                   \
      columns[k] = sf_gpu->shuffle((u64)b[1] << 32 | b[0], (lane % 4 * 2 + k) * 4 + holder);       \
      for (i32 bit = 0; bit < 64; bit += 16) SF_EACH(4)                                            \
      sums[k] +=                                                                                   \
          sf_f32_from_##H((H)(rows[k / 2] >> bit)) * sf_f32_from_##H((H)(columns[k % 2] >> bit));  \
    }                                                                                              \
  }

#else

#define sf_pick_bytes __byte_perm
#define sf_holds_in_all_lanes(condition) __all_sync(0xffffffff, condition)

/* sf_twice would clear the upper half first. */
SF_INLINE u32 sf_spread(u16 half) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

/* With two literals, the compiler would take two instructions. */
SF_INLINE u32 sf_mask_and_flip(u32 x, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flips));
  return x;
}

SF_INLINE u32 sf_multiply_add_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#define SF_MMA(H)                                                                                  \
  SF_INLINE void sf_mma_##H(f32 *sums, const u32 *a, const u32 *b) {                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #H "." #H ".f32 {%0, %1, %2, %3}, "               \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                       \
  }

#endif

#if defined(SF_EMULATED) || __CUDA_ARCH__ >= 800
SF_MMA(f16)
SF_MMA(bf16)
#endif

/* The passes and loads of a prologue, which tile_params.h describes. */
enum { SF_PREFETCH_PASS, SF_AHEAD_PASS, SF_PLAIN_PASS, SF_QUICK_PASS };
#define SF_LOAD_RUN(w, place, size, lanes, live)                                                   \
  if (staged)                                                                                      \
    SF_EACH(size *lanes / 4) w[k] = staged[k];                                                     \
  else                                                                                             \
    sf_load_aligned(w, place, size, lanes, live)
#define SF_RUN_SCALAR(T, number, place, is_live)                                                   \
  (pass == SF_PREFETCH_PASS ? sf_prefetch(place, is_live) : (void)0,                               \
   pass == SF_AHEAD_PASS ? sf_fetch(scalars + number, place, sizeof(T), is_live) : (void)0,        \
   sf_unpack_##T(scalars + number, 0))

/* Two bytes that are two apart take one instruction to become a pair. So a prologue that
 * SF_CROSSES_LANES keeps each four lanes in the order 0, 2, 1, 3. */
SF_INLINE int sf_lane_in(int place, b8 crosses) {
  return crosses && (place + 1) & 2 ? place ^ 3 : place;
}

/* Pair `k` of some neighbouring halves, in the order of a prologue's results: part by part. */
SF_INLINE u32 sf_pair_by_parts(const u32 *plain, int k, int parts, int lanes, b8 crosses) {
  int at[2];
  for (int i = 0; i < 2; i++)
    at[i] = sf_lane_in((2 * k + i) % lanes, crosses) * parts + 2 * k / lanes;
  if (parts == 1) return plain[k];
  return sf_pick_bytes(plain[at[0] / 2], plain[at[1] / 2], at[0] % 2 ? 0x7632 : 0x5410);
}

/* Where the elements of pair `k` begin, as the next functions take it. */
#define SF_PAIR_BYTES(k, size)                                                                     \
  sf_lane_in(2 * (k), SF_CROSSES_LANES) * (size), sf_lane_in(2 * (k) + 1, SF_CROSSES_LANES) * (size)

/* `width` bits of one byte of each of two elements, moved to bit `to`, with the bits of `flips`
 * inverted. Every figure is a literal. */
SF_INLINE u32 sf_field_bits(const u32 *w, int low, int high, int first, int width, int to,
                            u16 flips) {
  low += first / 8, high += first / 8;
  const b8 are_in_place = high == low + 2;
  const b8 is_masked_first = high == low + 1 && flips < 256; /* which four lanes then share */
  const int up = to - first % 8 - (are_in_place ? low % 4 * 8 : 0);
  const u32 mask = ((1 << width) - 1) << to;
  u32 bytes =
      are_in_place || is_masked_first
          ? w[low / 4]
          : sf_pick_bytes(w[low / 4], w[high / 4], low % 4 * 0x11 | (4 + high % 4) * 0x1100);
  bytes = up < 0 ? bytes >> -up : bytes << up;
  if (!is_masked_first) return sf_mask_and_flip(bytes, sf_twice(mask), sf_twice(flips));
  return sf_pick_bytes(sf_mask_and_flip(bytes, mask * 0x1010101, flips * 0x1010101U), 0,
                       0x4040 | low % 4 | high % 4 << 8);
}

/* The same as numbers from `least` up. */
SF_INLINE u32 sf_field_f16(const u32 *w, int low, int high, int first, int width, int least,
                           b8 is_signed) {
  const u32 bits = sf_field_bits(w, low, high, first, width, 0, 0x6400 | is_signed << (width - 1));
  return sf_sub_f16x2(bits, sf_twice(least <= 0 ? 0x6400 - least : 0x6400 - 2 * least));
}

SF_INLINE u32 sf_exact_pair(f32 x) { return sf_twice(sf_u32_bits_f32(x) >> 16); }

/* Eight bits overflow its mantissa. But a byte by itself is a bfloat16 that counts units of 2^-133.
 */
SF_INLINE u32 sf_field_bf16(const u32 *w, int low, int high, int first, int width, int least,
                            b8 is_signed) {
  const u16 flips = (width < 8 ? 0x4300 : 0) | is_signed << (width - 1);
  const u32 bits = sf_field_bits(w, low, high, first, width, 0, flips);
  if (width < 8) return sf_sub_bf16x2(bits, sf_exact_pair(128 - least));
  return sf_mul_bf16x2(
      sf_multiply_add_pair(bits, sf_exact_pair(0x1p127f), sf_exact_pair(least / 64.0f)),
      sf_exact_pair(64));
}

SF_INLINE b8 sf_is_small_scale(bf16 scale) {
  return sf_abs_f32(sf_f32_bits_u32(sf_spread(scale))) < 0x1p-5f;
}

/* A field times a small scale, rounded once, in one instruction where two are the most that a GPU
 * has time for. The field stays where it is in its byte. `least` is 0 or minus a power of two, so
 * both factors are exact. Two nibbles share all but one of the products that make them. */
SF_INLINE u32 sf_scaled_field(const u32 *w, int low, int high, int first, int width, int least,
                              b8 is_signed, bf16 scale) {
  const int to = first % 8, factor = least < -2 ? least : 4;
  const u32 bits = sf_field_bits(w, low, high, first, width, to, is_signed << (to + width - 1));
  u32 slope = sf_mul_bf16x2(sf_mul_bf16x2(sf_spread(scale), sf_exact_pair(factor)),
                            sf_exact_pair(4.0f / factor * 0x1p127f));
  if (to != 4) slope = sf_mul_bf16x2(slope, sf_exact_pair(16.0f / (1 << to)));
  return sf_multiply_add_pair(bits, slope, sf_mul_bf16x2(sf_spread(scale), sf_exact_pair(least)));
}
