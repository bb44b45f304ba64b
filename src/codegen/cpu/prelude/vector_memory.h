/* vector_memory.h: loads, stores and moves between lanes. A masked-off lane cannot fault,
 * is not written, and loads as 0. The work is done once for each width, on the unsigned type. */

#define SF_STORE_PLAINLY(p, v)                                                                     \
  (((struct __attribute__((packed)) { __typeof__(v) all; } *)(p))->all = (v))

#define SF_BY_LANE(bits)                                                                           \
  SF_OUTLINE vu##bits sf_load_by_lane##bits(const u##bits *p, vb8 mask)                            \
      SF_LANEWISE(vu##bits, mask[k] ? p[k] : 0)                                                    \
          SF_OUTLINE void sf_store_by_lane##bits(u##bits *p, vu##bits v, vb8 mask) {               \
    SF_EACH_LANE if (mask[k]) p[k] = v[k];                                                         \
  }
SF_BY_LANE(8)
SF_BY_LANE(16)
SF_BY_LANE(32)
SF_BY_LANE(64)

/* The end of a row is stored in pieces of half a vector, a quarter and so on. AVX2's own masked
 * store takes AMD's processors longer than all of those. */
#define SF_STORE_PIECE(lanes)                                                                      \
  if (lanes < SF_LANES && count & lanes)                                                           \
    __builtin_memcpy(p + (count & -2 * lanes), all + (count & -2 * lanes), lanes * sizeof *p);
#define SF_STORE_IN_PIECES(bits)                                                                   \
  SF_INLINE void sf_store_some##bits(u##bits *p, vu##bits v, vb8 mask) {                           \
    const u32 set = sf_mask_bits(mask), count = __builtin_ctz(~set);                               \
    if (set >> count || count == SF_LANES) return sf_store_by_lane##bits(p, v, mask);              \
    u##bits all[SF_LANES];                                                                         \
    SF_STORE_PLAINLY(all, v);                                                                      \
    SF_STORE_PIECE(8) SF_STORE_PIECE(4) SF_STORE_PIECE(2) SF_STORE_PIECE(1)                        \
  }

#define SF_MASKED_BY_LANE(bits)                                                                    \
  SF_INLINE vu##bits sf_load_some##bits(const u##bits *p, vb8 mask) {                              \
    return sf_load_by_lane##bits(p, mask);                                                         \
  }                                                                                                \
  SF_STORE_IN_PIECES(bits)

/* AVX2 masks no loads of small elements. But a page that holds one live lane can be read. */
#define SF_MASKED_IN_PAGE(bits, narrowed)                                                          \
  SF_INLINE vu##bits sf_load_some##bits(const u##bits *p, vb8 mask) {                              \
    if (!sf_any(mask)) return (vu##bits){0};                                                       \
    if (__builtin_expect(((u64)p & 4095) > 4096 - sizeof(vu##bits), 0))                            \
      return sf_load_by_lane##bits(p, mask);                                                       \
    typedef vu##bits unaligned __attribute__((aligned(1)));                                        \
    return *(const unaligned *)p & narrowed(mask);                                                 \
  }                                                                                                \
  SF_STORE_IN_PIECES(bits)

#define SF_MASKED_AVX512(bits)                                                                     \
  SF_INLINE vu##bits sf_load_some##bits(const u##bits *p, vb8 mask) {                              \
    sf_held##bits v;                                                                               \
    __asm__("vmovdqu" #bits " %1, %0%{%2%}%{z%}"                                                   \
            : "=v"(v)                                                                              \
            : "m"(*(const u##bits(*)[SF_LANES])p), "Yk"(sf_mask_bits(mask)));                      \
    return SF_AS(vu##bits, sf_held##bits, v);                                                      \
  }                                                                                                \
  SF_INLINE void sf_store_some##bits(u##bits *p, vu##bits v, vb8 mask) {                           \
    __asm__("vmovdqu" #bits " %1, %0%{%2%}"                                                        \
            : "+m"(*(u##bits(*)[SF_LANES])p)                                                       \
            : "v"(SF_AS(sf_held##bits, vu##bits, v)), "Yk"(sf_mask_bits(mask)));                   \
  }

#define SF_MASKED_AVX2(bits, s)                                                                    \
  SF_INLINE vu##bits sf_load_some##bits(const u##bits *p, vb8 mask) {                              \
    vu##bits v;                                                                                    \
    __asm__("vmaskmovp" s " %1, %2, %0"                                                            \
            : "=x"(v)                                                                              \
            : "m"(*(const u##bits(*)[SF_LANES])p), "x"(SF_CONVERT(mask, vi##bits)));               \
    return v;                                                                                      \
  }                                                                                                \
  SF_STORE_IN_PIECES(bits)

#if SF_X86 == 64 && SF_LANES > 2
SF_MASKED_AVX512(8)
SF_MASKED_AVX512(16)
SF_MASKED_AVX512(32)
#elif SF_ON_X86(4)
SF_MASKED_IN_PAGE(8, sf_low_bytes)
SF_MASKED_IN_PAGE(16, sf_low_words)
SF_MASKED_AVX2(32, "s")
#else
SF_MASKED_BY_LANE(8)
SF_MASKED_BY_LANE(16)
SF_MASKED_BY_LANE(32)
#endif
#if SF_ON_X86(8) && SF_X86 == 64 && SF_LANES > 2
SF_MASKED_AVX512(64)
#elif SF_ON_X86(8)
SF_MASKED_AVX2(64, "d")
#else
SF_MASKED_BY_LANE(64)
#endif

#ifdef __clang__
#define SF_SHUFFLED(V, places) SF_LANEWISE(V, v[(places)[k] % SF_LANES])
#else
#define SF_SHUFFLED(V, places)                                                                     \
  { return __builtin_shuffle(v, places); }
#endif

#define SF_AT_PLACE(p, k) p[(u32)places[k]]

/* Lane k takes p[places[k]], and only the elements up to `last` exist. If those fill at most one
 * vector, `exist` marks them. If two, a place past the first counts in the two that end at `last`.
 */
#define SF_WINDOWS(bits, resized)                                                                  \
  SF_INLINE vu##bits sf_shuffle##bits(vu##bits v, vu##bits places) SF_SHUFFLED(vu##bits, places)   \
      SF_INLINE vu##bits sf_load_window##bits(const u##bits *p, vi32 places, i32 last,             \
                                              vb8 exist) {                                         \
    typedef vu##bits unaligned __attribute__((aligned(1)));                                        \
    if (last < SF_LANES) return sf_shuffle##bits(sf_load_some##bits(p, exist), resized(places));   \
    if (__builtin_expect(last >= 2 * SF_LANES, 0))                                                 \
      return (vu##bits){SF_LANE_LIST(SF_AT_PLACE, p)};                                             \
    vu##bits early = sf_shuffle##bits(*(const unaligned *)p, resized(places));                     \
    vu##bits late =                                                                                \
        sf_shuffle##bits(*(const unaligned *)(p + last - (SF_LANES - 1)), resized(places));        \
    return SF_BLEND(vu##bits, resized(places >= SF_LANES), late, early);                           \
  }
#define SF_AS_WIDE(x) ((vu64)SF_CONVERT(x, vi64))
SF_WINDOWS(8, sf_low_bytes)
SF_WINDOWS(16, sf_low_words)
SF_WINDOWS(32, (vu32))
SF_WINDOWS(64, SF_AS_WIDE)

/* Lane k takes lane places[k] % SF_LANES. Clang would not find the instruction. */
SF_INLINE vf32 sf_look_up_vf32(vf32 v, vi32 places) {
#if SF_LANES >= 8 && SF_X86 >= 4 * SF_LANES
  __asm__("vpermps %2, %1, %0" : "=v"(v) : "v"(places), "v"(v));
  return v;
#else
  return (vf32)sf_shuffle32((vu32)v, (vu32)places);
#endif
}
SF_INLINE vu16 sf_look_up_vf16(vu16 v, vi32 places) {
  return sf_low_words((vi32)sf_look_up_vf32((vf32)SF_CONVERT(v, vi32), places));
}
#define sf_look_up_vbf16 sf_look_up_vf16

#define SF_VECTOR_MEMORY(T, bits)                                                                  \
  SF_INLINE v##T sf_splat_v##T(T x) { return (v##T){SF_ALL(x)}; }                                  \
  SF_INLINE v##T sf_load_v##T(const T *p) {                                                        \
    typedef v##T unaligned __attribute__((aligned(1)));                                            \
    return *(const unaligned *)p;                                                                  \
  }                                                                                                \
  SF_INLINE void sf_store_v##T(T *p, v##T v) { SF_STORE_PLAINLY(p, v); }                           \
  SF_INLINE v##T sf_load_masked_v##T(const T *p, vb8 mask) {                                       \
    return (v##T)sf_load_some##bits((const u##bits *)p, mask);                                     \
  }                                                                                                \
  SF_INLINE void sf_store_masked_v##T(T *p, v##T v, vb8 mask) {                                    \
    sf_store_some##bits((u##bits *)p, (vu##bits)v, mask);                                          \
  }                                                                                                \
  SF_INLINE v##T sf_load_window_v##T(const T *p, vi32 places, i32 last, vb8 exist) {               \
    return (v##T)sf_load_window##bits((const u##bits *)p, places, last, exist);                    \
  }                                                                                                \
  SF_INLINE v##T sf_swap_lanes_v##T(v##T v, int distance)                                          \
      SF_SHUFFLED(v##T, (vu##bits){SF_NUMBERS} ^ (u##bits)distance)

SF_VECTOR_MEMORY(u8, 8)
SF_VECTOR_MEMORY(i8, 8)
SF_VECTOR_MEMORY(i16, 16)
SF_VECTOR_MEMORY(f16, 16)
SF_VECTOR_MEMORY(bf16, 16)
SF_VECTOR_MEMORY(i32, 32)
SF_VECTOR_MEMORY(f32, 32)
SF_VECTOR_MEMORY(i64, 64)
SF_VECTOR_MEMORY(f64, 64)

SF_INLINE vi32 sf_lane_numbers_vi32(void) { return (vi32){SF_NUMBERS}; }
SF_INLINE vi64 sf_lane_numbers_vi64(void) { return (vi64){SF_NUMBERS}; }

/* In memory, a mask is bytes of 0 or 1. */
SF_INLINE vb8 sf_splat_vb8(b8 x) { return sf_splat_vi32(-(x != 0)); }
SF_INLINE vb8 sf_load_vb8(const b8 *p) { return sf_widen_vu8(sf_load_vu8(p)) != 0; }
SF_INLINE void sf_store_vb8(b8 *p, vb8 v) { sf_store_vu8(p, sf_low_bytes(-v)); }
SF_INLINE vb8 sf_load_masked_vb8(const b8 *p, vb8 mask) {
  return sf_widen_vu8(sf_load_masked_vu8(p, mask)) != 0;
}
SF_INLINE vb8 sf_load_window_vb8(const b8 *p, vi32 places, i32 last, vb8 exist) {
  return sf_widen_vu8(sf_load_window_vu8(p, places, last, exist)) != 0;
}
SF_INLINE void sf_store_masked_vb8(b8 *p, vb8 v, vb8 mask) {
  sf_store_masked_vu8(p, sf_low_bytes(-v), mask);
}
SF_INLINE vb8 sf_swap_lanes_vb8(vb8 v, int distance) { return sf_swap_lanes_vi32(v, distance); }

/* The lanes from `low` up to `high`. */
SF_INLINE vb8 sf_lane_range(i64 low, i64 high) {
  vi32 lanes = sf_lane_numbers_vi32();
  vb8 below = lanes < (i32)(high < 0 ? 0 : high > SF_LANES ? SF_LANES : high);
  return low > 0 ? below & (lanes >= (i32)(low > SF_LANES ? SF_LANES : low)) : below;
}
