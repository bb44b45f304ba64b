/* gpu.cuh: a real GPU's instructions. The emulator brings host.h and emulator.h in its place. */
#ifndef SF_EMULATED

#define SF_KERNEL(max_threads, min_blocks)                                                         \
  extern "C" __global__ __launch_bounds__(max_threads, min_blocks)
#define SF_UNROLL _Pragma("unroll")
#define SF_BLOCK ((i32)blockIdx.x)
#define SF_THREAD_X ((i32)threadIdx.x)
#define SF_THREAD_Y ((i32)threadIdx.y)
#define SF_THREAD_Z ((i32)threadIdx.z)
#define SF_SHARED_MEMORY ((char *)sf_shared_memory)

extern __shared__ __attribute__((aligned(16))) char sf_shared_memory[];

#define sf_barrier __syncthreads
#define SF_SHUFFLE_XOR(value, lane_mask) __shfl_xor_sync(0xffffffff, value, lane_mask)

#if __CUDA_ARCH__ >= 900
SF_INLINE void sf_cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
SF_INLINE void sf_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
#else /* every cluster is one block */
SF_INLINE void sf_cluster_arrive() {}
#define sf_cluster_wait sf_barrier
#define sf_cluster_barrier sf_barrier
SF_INLINE void *sf_cluster_peer(void *shared_pointer, i32) { return shared_pointer; }
#endif

/* A function that is one instruction. `in` and `out` are the registers' constraint letters. */
#define SF_PTX1(name, R, out, T, in, text)                                                         \
  SF_INLINE R name(T a) {                                                                          \
    R result;                                                                                      \
    asm(text " %0, %1;" : "=" out(result) : in(a));                                                \
    return result;                                                                                 \
  }
#define SF_PTX2(name, R, out, T, in, text)                                                         \
  SF_INLINE R name(T a, T b) {                                                                     \
    R result;                                                                                      \
    asm(text : "=" out(result) : in(a), in(b));                                                    \
    return result;                                                                                 \
  }
#define SF_PTX_PAIR(name, text) SF_PTX2(name, u32, "r", u32, "r", text " %0, %1, %2;")
#define SF_PTX_APPROXIMATE(name, text) SF_PTX1(name, f32, "f", f32, "f", text)

SF_PTX1(sf_f32_from_f16, f32, "f", f16, "h", "cvt.f32.f16")
SF_PTX1(sf_f16_from_f32, f16, "h", f32, "f", "cvt.rn.f16.f32")

/* The explicit .rn keeps ptxas from fusing a product into a sum. */
#define SF_HAS_F16_ARITHMETIC
SF_PTX_PAIR(sf_add_f16x2, "add.rn.f16x2")
SF_PTX_PAIR(sf_sub_f16x2, "sub.rn.f16x2")
SF_PTX_PAIR(sf_mul_f16x2, "mul.rn.f16x2")

#if __CUDA_ARCH__ >= 900
SF_PTX_PAIR(sf_add_bf16x2, "add.rn.bf16x2")
SF_PTX_PAIR(sf_sub_bf16x2, "sub.rn.bf16x2")
SF_PTX_PAIR(sf_mul_bf16x2, "mul.rn.bf16x2")
#elif __CUDA_ARCH__ >= 800
SF_INLINE u32 sf_fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
/* The constants are pairs of 1, of -1 and of -0. */
SF_INLINE u32 sf_add_bf16x2(u32 a, u32 b) { return sf_fma_bf16x2(b, 0x3f803f80, a); }
SF_INLINE u32 sf_sub_bf16x2(u32 a, u32 b) { return sf_fma_bf16x2(b, 0xbf80bf80, a); }
SF_INLINE u32 sf_mul_bf16x2(u32 a, u32 b) { return sf_fma_bf16x2(a, b, 0x80008000); }
#endif

#define SF_ORDER_BY_COMPARING(T)                                                                   \
  SF_INLINE T sf_maximum_##T(T a, T b) { return a > b || a != a ? a : b; }                         \
  SF_INLINE T sf_minimum_##T(T a, T b) { return a < b || a != a ? a : b; }
SF_ORDER_BY_COMPARING(f64)

#if __CUDA_ARCH__ >= 800
#define SF_HAS_ALL_PAIRS
SF_PTX2(sf_pack_f16, u32, "r", f32, "f", "cvt.rn.f16x2.f32 %0, %2, %1;")
SF_PTX2(sf_pack_bf16, u32, "r", f32, "f", "cvt.rn.bf16x2.f32 %0, %2, %1;")
/* Converting one value alone can take the slow unit that exponentials use. */
SF_INLINE bf16 sf_bf16_from_f32(f32 x) { return sf_pack_bf16(x, 0); }
SF_PTX2(sf_maximum_f32, f32, "f", f32, "f", "max.NaN.f32 %0, %1, %2;")
SF_PTX2(sf_minimum_f32, f32, "f", f32, "f", "min.NaN.f32 %0, %1, %2;")
SF_PTX_PAIR(sf_maximum_f16x2, "max.NaN.f16x2")
SF_PTX_PAIR(sf_minimum_f16x2, "min.NaN.f16x2")
SF_PTX_PAIR(sf_maximum_bf16x2, "max.NaN.bf16x2")
SF_PTX_PAIR(sf_minimum_bf16x2, "min.NaN.bf16x2")
#else
#define sf_bf16_from_f32 sf_round_to_bf16
SF_ORDER_BY_COMPARING(f32)
#endif

/* .ftz saves three instructions, and is used where a flushed subnormal stays a small error. */
SF_PTX_APPROXIMATE(sf_fast_exp2_f32, "ex2.approx.ftz.f32")
SF_PTX_APPROXIMATE(sf_fast_reciprocal_f32, "rcp.approx.ftz.f32")
SF_PTX_APPROXIMATE(sf_fast_rsqrt_f32, "rsqrt.approx.f32")
SF_PTX_APPROXIMATE(sf_fast_sqrt_f32, "sqrt.approx.f32")
SF_PTX_APPROXIMATE(sf_fast_tanh_f32, "tanh.approx.f32")
SF_PTX2(sf_fast_div_f32, f32, "f", f32, "f", "div.full.f32 %0, %1, %2;")

#define sf_high_product_u32 __umulhi
#define sf_high_product_u64 __umul64hi
#define sf_rsqrt_f32 rsqrtf
#define sf_rsqrt_f64 rsqrt
#define sf_erfinv_f32 erfinvf
#define sf_erfinv_f64 erfinv

/* Stores `wanted` if `*p` is `expected`. Gives what `*p` was. */
template <typename U> SF_INLINE U sf_compare_swap(U *p, U expected, U wanted) {
  return atomicCAS(p, expected, wanted);
}
SF_INLINE u8 sf_compare_swap(u8 *p, u8 expected, u8 wanted) {
  u32 *word = (u32 *)((u64)p & ~3ULL), shift = 8 * ((u64)p & 3), old = *(volatile u32 *)word;
  while ((u8)(old >> shift) == expected) {
    u32 found = atomicCAS(word, old, old ^ (u32)(expected ^ wanted) << shift);
    if (found == old) break;
    old = found;
  }
  return (u8)(old >> shift);
}

SF_INLINE void atomicAdd(i64 *p, i64 value) { atomicAdd((u64 *)p, (u64)value); }
#define SF_NATIVE_add atomicAdd
#define SF_NATIVE_maximum atomicMax
#define SF_NATIVE_minimum atomicMin
#define SF_ATOMIC_ADD(name, T, U)                                                                  \
  SF_INLINE void sf_atomic_##name##_##T(T *p, T value) { SF_NATIVE_##name(p, value); }
#define SF_ATOMIC_ORDER SF_ATOMIC_ADD

#endif
