/* fragments.cuh: pairs of halves for mma.sync, and that instruction. */

#ifdef SF_EMULATED

SF_INLINE u32 sf_pick_bytes(u32 low, u32 high, u32 picks) {
  u32 picked = 0;
  SF_EACH(4) picked |= (u32)(((u64)high << 32 | low) >> (picks >> 4 * k & 7) * 8 & 255) << 8 * k;
  return picked;
}

SF_INLINE u32 sf_mask_and_flip(u32 x, u32 mask, u32 flips) { return (x & mask) ^ flips; }

SF_INLINE u32 sf_multiply_add_pair(u32 a, u32 b, u32 c) {
  return sf_pack_bf16(sf_fma_f32(sf_low_bf16(a), sf_low_bf16(b), sf_low_bf16(c)),
                      sf_fma_f32(sf_high_bf16(a), sf_high_bf16(b), sf_high_bf16(c)));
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
enum { SF_AHEAD_PASS, SF_PLAIN_PASS, SF_QUICK_PASS };
#define SF_LOAD_RUN(w, place, size, lanes, live)                                                   \
  if (staged)                                                                                      \
    SF_EACH(size *lanes / 4) w[k] = staged[k];                                                     \
  else                                                                                             \
    sf_load_aligned(w, place, size, lanes, live)
#define SF_RUN_SCALAR(T, number, place, is_live)                                                   \
  (pass == SF_AHEAD_PASS ? sf_fetch(scalars + number, place, sizeof(T), is_live) : (void)0,        \
   sf_unpack_##T(scalars + number, 0))

/* Lanes 2k and 2k + 1 of a vector of `size`-byte elements: `width` bits of one byte of each, moved
 * to bit `to`, with the bits of `flips` inverted. Every figure is a literal. */
SF_INLINE u32 sf_field_bits(const u32 *w, int k, int size, int first, int width, int to,
                            u16 flips) {
  const int low = 2 * k * size + first / 8, high = low + size, up = to - first % 8;
  const u32 mask = ((1 << width) - 1) << to;
  const b8 is_masked_first = size == 1 && flips < 256; /* which four lanes then share */
  u32 bytes = is_masked_first ? w[low / 4]
                              : sf_pick_bytes(w[low / 4], w[high / 4],
                                              low % 4 * 0x11 | (4 + high % 4) * 0x1100);
  bytes = up < 0 ? bytes >> -up : bytes << up;
  if (!is_masked_first) return sf_mask_and_flip(bytes, sf_twice(mask), sf_twice(flips));
  return sf_pick_bytes(sf_mask_and_flip(bytes, mask * 0x1010101, flips * 0x1010101U), 0,
                       0x4040 | low % 4 | high % 4 << 8);
}

/* The same as numbers from `least` up. */
SF_INLINE u32 sf_field_f16(const u32 *w, int k, int size, int first, int width, int least,
                           b8 is_signed) {
  const u32 bits = sf_field_bits(w, k, size, first, width, 0, 0x6400 | is_signed << (width - 1));
  return sf_sub_f16x2(bits, sf_twice(least <= 0 ? 0x6400 - least : 0x6400 - 2 * least));
}

SF_INLINE u32 sf_exact_pair(f32 x) { return sf_twice(sf_u32_bits_f32(x) >> 16); }

/* Eight bits overflow its mantissa. The top one can choose between subtracting 128 and 256; other
 * ranges go by float32, whose upper half is then exact. */
SF_INLINE u32 sf_field_bf16(const u32 *w, int k, int size, int first, int width, int least,
                            b8 is_signed) {
  if (width < 8) {
    const u32 bits = sf_field_bits(w, k, size, first, width, 0, 0x4300 | is_signed << (width - 1));
    return sf_sub_bf16x2(bits, sf_exact_pair(128 - least));
  }
  if (least == -128)
    return sf_sub_bf16x2(sf_field_bits(w, k, size, first, 7, 0, 0x4300),
                         sf_field_bits(w, k, size, first + 7, 1, 7, is_signed ? 0x4300 : 0x4380));
  u32 wide[2];
  for (int i = 0; i < 2; i++) {
    const int at = (2 * k + i) * size + first / 8;
    const u32 bits =
        sf_pick_bytes(w[at / 4] ^ (is_signed ? 0x80808080 : 0), 0x4b000000, 0x7440 | at % 4);
    wide[i] = sf_u32_bits_f32(sf_f32_bits_u32(bits) - (f32)(0x800000 - least));
  }
  return sf_pick_bytes(wide[0], wide[1], 0x7632);
}

SF_INLINE b8 sf_is_small_scale(bf16 scale) { return sf_abs_f32(sf_f32_from_bf16(scale)) < 0.5f; }

/* A field of up to 4 bits times a small scale, rounded once, in one instruction where two are the
 * most that a GPU has time for. At the top of a byte, the field is a bfloat16 that counts units of
 * 2^-(125 + width). `least` is 0 or minus a power of two, so both factors are exact. */
SF_INLINE u32 sf_scaled_field(const u32 *w, int k, int size, int first, int width, int least,
                              b8 is_signed, bf16 scale) {
  const u32 scales = sf_pick_bytes(scale, 0, 0x1010);
  const u32 slope =
      sf_mul_bf16x2(sf_mul_bf16x2(scales, sf_exact_pair(0x1p125f)), sf_exact_pair(1 << width));
  return sf_multiply_add_pair(sf_field_bits(w, k, size, first, width, 8 - width, is_signed << 7),
                              slope, sf_mul_bf16x2(scales, sf_exact_pair(least)));
}
