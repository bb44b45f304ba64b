/* vector_machine.h: vector types of SF_LANES lanes, and the few operations that the compilers'
 * generic vectors lack or do badly. Each has a portable form, and an instruction where the vector
 * is a register. That is inline assembly, since the intrinsics' headers take longer to read than a
 * kernel takes to compile; on x86 one text serves every width. */

#define SF_KERNEL __attribute__((visibility("default")))

#define SF_VECTOR(T) typedef T v##T __attribute__((vector_size(SF_LANES * sizeof(T))));
SF_VECTOR(u8)
SF_VECTOR(i8)
SF_VECTOR(u16)
SF_VECTOR(i16)
SF_VECTOR(u32)
SF_VECTOR(i32)
SF_VECTOR(u64)
SF_VECTOR(i64)
SF_VECTOR(f32)
SF_VECTOR(f64)
typedef vu16 vf16, vbf16;
typedef vi32 vb8; /* 0 or -1 in each lane */

/* f(x, k) for each lane k. */
#if SF_LANES == 2
#define SF_LANE_LIST(f, x) f(x, 0), f(x, 1)
#elif SF_LANES == 4
#define SF_LANE_LIST(f, x) f(x, 0), f(x, 1), f(x, 2), f(x, 3)
#elif SF_LANES == 8
#define SF_LANE_LIST(f, x) f(x, 0), f(x, 1), f(x, 2), f(x, 3), f(x, 4), f(x, 5), f(x, 6), f(x, 7)
#else
#define SF_LANE_LIST(f, x)                                                                         \
  f(x, 0), f(x, 1), f(x, 2), f(x, 3), f(x, 4), f(x, 5), f(x, 6), f(x, 7), f(x, 8), f(x, 9),        \
      f(x, 10), f(x, 11), f(x, 12), f(x, 13), f(x, 14), f(x, 15)
#endif
#define SF_SAME(x, k) x
#define SF_NUMBER_OF(x, k) k
#define SF_ALL(x) SF_LANE_LIST(SF_SAME, x)
#define SF_NUMBERS SF_LANE_LIST(SF_NUMBER_OF, )

#define SF_CONVERT __builtin_convertvector
#define SF_EACH_LANE for (int k = 0; k < SF_LANES; k++)

/* A body that returns the vector whose lane k is `value`. */
#define SF_LANEWISE(V, value)                                                                      \
  {                                                                                                \
    V lanes;                                                                                       \
    SF_EACH_LANE lanes[k] = value;                                                                 \
    return lanes;                                                                                  \
  }

#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define SF_X86 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SF_X86 32
#else
#define SF_X86 0
#endif

/* Whether a vector of elements of this size is exactly a register. */
#define SF_ON_X86(bytes) (SF_LANES * (bytes) >= 16 && SF_LANES * (bytes) <= SF_X86)
#ifdef __aarch64__
#define SF_ON_ARM(bytes) (SF_LANES * (bytes) == 16)
#else
#define SF_ON_ARM(bytes) 0
#endif

/* Given the choice of memory, clang always takes it. */
#ifdef __clang__
#define SF_SOURCE "v"
#else
#define SF_SOURCE "vm"
#endif

/* Assembly takes no vector under 16 bytes, so one travels as the float of its size. */
#if SF_LANES == 16
typedef vu8 sf_held8;
typedef vu16 sf_held16;
#elif SF_LANES == 8
typedef f64 sf_held8;
typedef vu16 sf_held16;
#elif SF_LANES == 4
typedef f32 sf_held8;
typedef f64 sf_held16;
#endif
#if SF_LANES > 2
typedef vu32 sf_held32;
typedef vu64 sf_held64;
#endif
#define SF_AS(To, From, value)                                                                     \
  (((union {                                                                                       \
     From given;                                                                                   \
     To wanted;                                                                                    \
   }){value})                                                                                      \
       .wanted)

/* Bodies of one instruction on the vector `a`. */
#define SF_X86_BODY(V, text, input)                                                                \
  {                                                                                                \
    V result;                                                                                      \
    __asm__(text " %1, %0" : "=v"(result) : "v"(input));                                           \
    return result;                                                                                 \
  }
#define SF_X86_WIDEN(text, input)                                                                  \
  {                                                                                                \
    vi32 result;                                                                                   \
    __asm__(text " %1, %0" : "=v"(result) : SF_SOURCE(input));                                     \
    return result;                                                                                 \
  }
#define SF_ARM_BODY(V, text, input)                                                                \
  {                                                                                                \
    V result;                                                                                      \
    __asm__(text : "=w"(result) : "w"(input));                                                     \
    return result;                                                                                 \
  }

/* The lanes of `a` where the mask's are all ones, and else those of `b`. GCC finds no blend in
 * bits. AVX2's takes 32 bits at a time, which is two lanes where a register has 16. */
#define SF_BLEND_BITS(V, mask, a, b) (((a) & (mask)) | ((b) & ~(mask)))
#if SF_X86 == 32 && SF_LANES <= 8
typedef f32 sf_blended __attribute__((vector_size(32)));
#define SF_BLEND(V, mask, a, b)                                                                    \
  (sizeof(V) != sizeof(sf_blended)                                                                 \
       ? SF_BLEND_BITS(V, mask, a, b)                                                              \
       : SF_AS(V, sf_blended,                                                                      \
               __builtin_ia32_blendvps256(SF_AS(sf_blended, V, b), SF_AS(sf_blended, V, a),        \
                                          SF_AS(sf_blended, V, mask))))
#else
#define SF_BLEND SF_BLEND_BITS
#endif

#define SF_SELECT(T, U, mask)                                                                      \
  SF_INLINE v##T sf_select_v##T(vb8 condition, v##T a, v##T b) {                                   \
    return (v##T)SF_BLEND(v##U, (v##U)(mask), (v##U)a, (v##U)b);                                   \
  }
SF_SELECT(f32, u32, condition)
SF_SELECT(f64, u64, SF_CONVERT(condition, vi64))

/* sf_above(a, b) is a > b ? a : b and sf_below its mirror, except that a NaN in b must come out
 * and one in a need not. sf_fma is best when c dies with it, and sf_horner when a does. */
#if SF_X86 == 64
#define SF_X86_ROUND "vrndscale"
#define SF_X86_ORDER(name, T, text, s, one_sided)                                                  \
  SF_INLINE v##T sf_##name##_v##T(v##T a, v##T b) {                                                \
    u16 ordered;                                                                                   \
    __asm__("vcmpordp" s " %1, %1, %0" : "=Yk"(ordered) : "v"(a));                                 \
    __asm__(text s " %1, %0, %0%{%2%}" : "+v"(a) : SF_SOURCE(b), "Yk"(ordered));                   \
    return a;                                                                                      \
  }
#else
#define SF_X86_ROUND "vround"
#define SF_X86_ORDER(name, T, text, s, one_sided)                                                  \
  SF_INLINE v##T sf_##name##_v##T(v##T a, v##T b) {                                                \
    __auto_type unordered = a != a;                                                                \
    return (v##T)((__typeof__(unordered))sf_##one_sided##_v##T(a, b) | unordered);                 \
  }
#endif
#define SF_X86_BINARY(name, T, text)                                                               \
  SF_INLINE v##T sf_##name##_v##T(v##T a, v##T b) {                                                \
    v##T result;                                                                                   \
    __asm__(text " %2, %1, %0" : "=v"(result) : "v"(a), SF_SOURCE(b));                             \
    return result;                                                                                 \
  }
#define SF_X86_FLOAT(T, s)                                                                         \
  SF_INLINE v##T sf_sqrt_v##T(v##T a) SF_X86_BODY(v##T, "vsqrtp" s, a)                             \
      SF_INLINE v##T sf_round_v##T(v##T a) SF_X86_BODY(v##T, SF_X86_ROUND "p" s " $8,", a)         \
          SF_INLINE v##T sf_floor_v##T(v##T a) SF_X86_BODY(v##T, SF_X86_ROUND "p" s " $9,", a)     \
              SF_INLINE v##T sf_ceil_v##T(v##T a) SF_X86_BODY(v##T, SF_X86_ROUND "p" s " $10,", a) \
                  SF_INLINE v##T sf_trunc_v##T(v##T a)                                             \
                      SF_X86_BODY(v##T, SF_X86_ROUND "p" s " $11,", a)                             \
                          SF_X86_BINARY(above, T, "vmaxp" s) SF_X86_BINARY(below, T, "vminp" s)    \
                              SF_X86_ORDER(maximum, T, "vmaxp", s, above)                          \
                                  SF_X86_ORDER(minimum, T, "vminp", s, below)                      \
                                      SF_INLINE v##T sf_fma_v##T(v##T a, v##T b, v##T c) {         \
    __asm__("vfmadd231p" s " %2, %1, %0" : "+v"(c) : "v"(a), SF_SOURCE(b));                        \
    return c;                                                                                      \
  }                                                                                                \
  SF_INLINE v##T sf_horner_v##T(v##T a, v##T b, v##T c) {                                          \
    __asm__("vfmadd213p" s " %2, %1, %0" : "+v"(a) : "v"(b), SF_SOURCE(c));                        \
    return a;                                                                                      \
  }

#define SF_ARM_UNARY(name, T, text, s)                                                             \
  SF_INLINE v##T sf_##name##_v##T(v##T a) SF_ARM_BODY(v##T, text " %0" s ", %1" s, a)
#define SF_ARM_BINARY(name, T, text, s)                                                            \
  SF_INLINE v##T sf_##name##_v##T(v##T a, v##T b) {                                                \
    __asm__(text " %0" s ", %1" s ", %2" s : "=w"(a) : "w"(a), "w"(b));                            \
    return a;                                                                                      \
  }
#define SF_ARM_FLOAT(T, s)                                                                         \
  SF_ARM_UNARY(sqrt, T, "fsqrt", s)                                                                \
  SF_ARM_UNARY(round, T, "frintn", s)                                                              \
  SF_ARM_UNARY(floor, T, "frintm", s)                                                              \
  SF_ARM_UNARY(ceil, T, "frintp", s)                                                               \
  SF_ARM_UNARY(trunc, T, "frintz", s)                                                              \
  SF_ARM_BINARY(above, T, "fmax", s)                                                               \
  SF_ARM_BINARY(below, T, "fmin", s)                                                               \
  SF_ARM_BINARY(maximum, T, "fmax", s)                                                             \
  SF_ARM_BINARY(minimum, T, "fmin", s)                                                             \
  SF_INLINE v##T sf_fma_v##T(v##T a, v##T b, v##T c) {                                             \
    __asm__("fmla %0" s ", %1" s ", %2" s : "+w"(c) : "w"(a), "w"(b));                             \
    return c;                                                                                      \
  }                                                                                                \
  SF_INLINE v##T sf_horner_v##T(v##T a, v##T b, v##T c) { return sf_fma_v##T(a, b, c); }

#define SF_UNARY_BY_LANE(name, T, linkage)                                                         \
  linkage v##T sf_##name##_v##T(v##T a) SF_LANEWISE(v##T, sf_##name##_##T(a[k]))
#define SF_BINARY_BY_LANE(name, T, linkage)                                                        \
  linkage v##T sf_##name##_v##T(v##T a, v##T b) SF_LANEWISE(v##T, sf_##name##_##T(a[k], b[k]))
#define SF_PORTABLE_FLOAT(T)                                                                       \
  SF_UNARY_BY_LANE(sqrt, T, SF_INLINE)                                                             \
  SF_UNARY_BY_LANE(round, T, SF_INLINE)                                                            \
  SF_UNARY_BY_LANE(floor, T, SF_INLINE)                                                            \
  SF_UNARY_BY_LANE(ceil, T, SF_INLINE)                                                             \
  SF_UNARY_BY_LANE(trunc, T, SF_INLINE)                                                            \
  SF_BINARY_BY_LANE(maximum, T, SF_INLINE)                                                         \
  SF_BINARY_BY_LANE(minimum, T, SF_INLINE)                                                         \
  SF_INLINE v##T sf_above_v##T(v##T a, v##T b) SF_LANEWISE(v##T, a[k] > b[k] ? a[k] : b[k])        \
      SF_INLINE v##T sf_below_v##T(v##T a, v##T b) SF_LANEWISE(v##T, a[k] < b[k] ? a[k] : b[k])    \
          SF_INLINE v##T sf_fma_v##T(v##T a, v##T b, v##T c)                                       \
              SF_LANEWISE(v##T, sf_fma_##T(a[k], b[k], c[k]))                                      \
                  SF_INLINE v##T sf_horner_v##T(v##T a, v##T b, v##T c) {                          \
    return sf_fma_v##T(a, b, c);                                                                   \
  }

#if SF_ON_X86(4)
SF_X86_FLOAT(f32, "s")
#elif SF_ON_ARM(4)
SF_ARM_FLOAT(f32, ".4s")
#else
SF_PORTABLE_FLOAT(f32)
#endif

#if SF_ON_X86(8)
SF_X86_FLOAT(f64, "d")
SF_X86_BINARY(low_product, u64, "vpmuludq")
#else
#if SF_ON_ARM(8)
SF_ARM_FLOAT(f64, ".2d")
#else
SF_PORTABLE_FLOAT(f64)
#endif
SF_INLINE vu64 sf_low_product_vu64(vu64 a, vu64 b) { return (a & 0xffffffff) * (b & 0xffffffff); }
#endif

/* GCC 12 would convert each half by itself. */
#if SF_ON_X86(4) && SF_ON_X86(8)
SF_INLINE vf64 sf_widen_vf32(vf32 a) SF_X86_BODY(vf64, "vcvtps2pd", a)
#else
SF_INLINE vf64 sf_widen_vf32(vf32 a) { return SF_CONVERT(a, vf64); }
#endif

#if SF_ON_X86(4)
    SF_INLINE vi32 sf_widen_vu8(vu8 a)
        SF_X86_WIDEN("vpmovzxbd", SF_AS(sf_held8, vu8, a)) SF_INLINE vi32 sf_widen_vi8(vi8 a)
            SF_X86_WIDEN("vpmovsxbd", SF_AS(sf_held8, vi8, a)) SF_INLINE vi32 sf_widen_vu16(vu16 a)
                SF_X86_BODY(vi32, "vpmovzxwd", SF_AS(sf_held16, vu16, a)) SF_INLINE vi32
    sf_widen_vi16(vi16 a) SF_X86_BODY(vi32, "vpmovsxwd", SF_AS(sf_held16, vi16, a)) SF_INLINE vf32
    sf_vf32_from_vf16(vf16 a)
        SF_X86_BODY(vf32, "vcvtph2ps", SF_AS(sf_held16, vu16, a)) SF_INLINE sf_held16
    sf_round_to_vf16(vf32 a) SF_X86_BODY(sf_held16, "vcvtps2ph $0,", a) SF_INLINE vf16
    sf_vf16_from_vf32(vf32 a) {
  return SF_AS(vf16, sf_held16, sf_round_to_vf16(a));
}
SF_INLINE vu32 sf_high_product_vu32(vu32 a, u32 b) {
  typedef u64 pairs __attribute__((vector_size(sizeof a)));
  pairs even = (pairs)a, odd = even >> 32;
  __asm__("vpmuludq %2, %0, %0; vpmuludq %2, %1, %1"
          : "+&v"(even), "+&v"(odd)
          : "v"((vu32){SF_ALL(b)}));
  return (vu32)(even >> 32 | (odd & 0xffffffff00000000));
}
#else
SF_INLINE vi32 sf_widen_vu16(vu16 a) { return SF_CONVERT(a, vi32); }
SF_INLINE vi32 sf_widen_vi16(vi16 a) { return SF_CONVERT(a, vi32); }
SF_INLINE vi32 sf_widen_vu8(vu8 a) { return SF_CONVERT(SF_CONVERT(a, vi16), vi32); }
SF_INLINE vi32 sf_widen_vi8(vi8 a) { return SF_CONVERT(SF_CONVERT(a, vi16), vi32); }
SF_INLINE vu32 sf_high_product_vu32(vu32 a, u32 b) SF_LANEWISE(vu32, sf_high_product_u32(a[k], b))
#if SF_ON_ARM(4)
    SF_INLINE vf32 sf_vf32_from_vf16(vf16 a)
        SF_ARM_BODY(vf32, "fcvtl %0.4s, %1.4h", a) SF_INLINE vf16 sf_vf16_from_vf32(vf32 a)
            SF_ARM_BODY(vf16, "fcvtn %0.4h, %1.4s", a)
#else
    SF_INLINE vf32 sf_vf32_from_vf16(vf16 a) SF_LANEWISE(vf32, sf_f32_from_f16(a[k])) SF_INLINE vf16
    sf_vf16_from_vf32(vf32 a) SF_LANEWISE(vf16, sf_f16_from_f32(a[k]))
#endif
#endif

#if SF_X86 == 64 && SF_LANES > 2
SF_INLINE u16 sf_mask_bits(vb8 mask) {
  u16 bits;
  __asm__("vpmovd2m %1, %0" : "=Yk"(bits) : "v"(mask));
  return bits;
}
SF_INLINE b8 sf_any(vb8 mask) { return sf_mask_bits(mask) != 0; }
SF_INLINE sf_held8 sf_held_bytes(vi32 a) SF_X86_BODY(sf_held8, "vpmovdb", a) SF_INLINE sf_held16
    sf_held_words(vi32 a) SF_X86_BODY(sf_held16, "vpmovdw", a) SF_INLINE vu8 sf_low_bytes(vi32 a) {
  return SF_AS(vu8, sf_held8, sf_held_bytes(a));
}
SF_INLINE vu16 sf_low_words(vi32 a) { return SF_AS(vu16, sf_held16, sf_held_words(a)); }
#else
                SF_INLINE u32 sf_mask_bits(vb8 mask) {
  u32 bits = 0;
#if SF_ON_X86(4)
  __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  SF_EACH_LANE bits |= mask[k] & 1 << k;
#endif
  return bits;
}
SF_INLINE b8 sf_any(vb8 mask) { return sf_mask_bits(mask) != 0; }
SF_INLINE vu16 sf_low_words(vi32 a) { return SF_CONVERT(a, vu16); }
SF_INLINE vu8 sf_low_bytes(vi32 a) { return SF_CONVERT(sf_low_words(a), vu8); }
#endif

/* a * 2^n, rounded once, for a near 1 and whole n from -160 to 160. */
#if SF_X86 == 64 && SF_LANES > 2
SF_X86_BINARY(scale, f32, "vscalefps")
#else
SF_INLINE vf32 sf_scale_vf32(vf32 a, vf32 n) {
  vi32 whole = SF_CONVERT(n, vi32), half = whole >> 1;
  return a * (vf32)((half + 127) << 23) * (vf32)((whole - half + 127) << 23);
}
#endif
