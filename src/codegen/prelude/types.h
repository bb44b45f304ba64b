/* types.h: the element types of generated code, which includes no header. */
#ifndef SF_PRELUDE_TYPES_H
#define SF_PRELUDE_TYPES_H

typedef unsigned char b8, u8; /* a b8 is 0 or 1 */
typedef signed char i8;
typedef short i16;
typedef unsigned short u16, f16, bf16; /* the halves are storage: arithmetic goes through f32 */
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#ifdef __CUDACC__
#define SF_INLINE static __device__ __forceinline__
#define SF_OUTLINE static __device__ __noinline__
#define SF_LIBM(name) name
#else
#define SF_INLINE static inline __attribute__((always_inline, unused))
#define SF_OUTLINE static __attribute__((noinline, unused))
#define SF_LIBM(name) __builtin_##name
#endif

#define SF_BITCAST(to, from)                                                                       \
  SF_INLINE to sf_##to##_bits_##from(from x) {                                                     \
    union {                                                                                        \
      from given;                                                                                  \
      to wanted;                                                                                   \
    } both = {x};                                                                                  \
    return both.wanted;                                                                            \
  }

SF_BITCAST(u32, f32)
SF_BITCAST(f32, u32)
SF_BITCAST(u64, f64)
SF_BITCAST(f64, u64)

SF_INLINE f32 sf_f32_from_bf16(bf16 x) { return sf_f32_bits_u32((u32)x << 16); }

SF_INLINE bf16 sf_round_to_bf16(f32 x) {
  u32 bits = sf_u32_bits_f32(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#endif
