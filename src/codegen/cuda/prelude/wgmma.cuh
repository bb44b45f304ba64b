/* wgmma.cuh: Hopper's asynchronous units: mbarriers, the copy engine and the tensor cores.
 *
 * A `place` is an offset in the block's shared memory. wgmma_twins.h is this for the emulator. */
#ifndef SF_EMULATED

#define SF_GRID_CONSTANT __grid_constant__

/* The same memory as SF_SHARED_MEMORY. A swizzle's pattern repeats every 1024 bytes. */
extern __shared__ __attribute__((aligned(1024))) char sf_swizzled_memory[];

SF_INLINE u32 sf_address_of(u32 place) {
  return (u32)__cvta_generic_to_shared(sf_swizzled_memory) + place;
}

/* Tells the compiler that a warp's lanes agree. */
SF_INLINE i32 sf_uniform(i32 value) { return __shfl_sync(~0U, value, 0); }
#define sf_from_lane(value, lane) __shfl_sync(~0U, value, lane)
#define sf_sync_warp __syncwarp

SF_INLINE b8 sf_is_elected() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

/* For a whole warpgroup. One that asks for more waits until others have given them up. */
#define SF_RAISE_REGISTERS(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count))
#define SF_LOWER_REGISTERS(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count))

SF_INLINE void sf_let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }

SF_INLINE void sf_mbarrier_init(u32 place, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(sf_address_of(place)), "r"(arrivals)
               : "memory");
}

SF_INLINE void sf_publish_mbarriers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

SF_INLINE void sf_mbarrier_arrive(u32 place) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(sf_address_of(place)) : "memory");
}

/* Arrives, and makes the phase last until that many bytes have been copied. */
SF_INLINE void sf_mbarrier_expect(u32 place, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(sf_address_of(place)),
               "r"(bytes)
               : "memory");
}

/* Waits for the end of a phase of this parity. The one before the first counts as odd. */
SF_INLINE void sf_mbarrier_wait(u32 place, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@!p bra again; }" ::"r"(sf_address_of(place)),
               "r"(parity)
               : "memory");
}

SF_INLINE void sf_prefetch_map(const sf_tensor_map *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* Starts a copy, whose bytes the mbarrier counts as they land. */
SF_INLINE void sf_copy_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z, u32 mbarrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(sf_address_of(place)),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(sf_address_of(mbarrier))
               : "memory");
}

/* Stores four 8 x 8 matrices of halves. Lane 8m + r gives the place of row r of matrix m. */
SF_INLINE void sf_store_matrices(u32 place, const u32 *pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   sf_address_of(place)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

/* The maximum of two results of arithmetic, whose NaNs are positive, unless both are negative. Two
 * of these take one instruction. */
SF_INLINE f32 sf_larger_by_bits(f32 a, f32 b) {
  return __int_as_float(max(__float_as_int(a), __float_as_int(b)));
}

/* An operand in rows of 128 swizzled bytes. If it is transposed, a row runs along 64 lines, and the
 * next 64 are `box_bytes` on. */
SF_INLINE u64 sf_describe_operand(u32 place, u32 box_bytes) {
  u32 low = ((sf_address_of(0) & 0x3ffff) >> 4) + (box_bytes >> 4 << 16) + (place >> 4);
  return (u64)(1 << 30 | 1024 >> 4) << 32 | low;
}

SF_INLINE void sf_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SF_INLINE void sf_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define SF_WGMMA_WAIT(pending)                                                                     \
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

#ifdef SF_OPERAND_i8
#define SF_SUM_REGISTER "+r"
#else
#define SF_SUM_REGISTER "+f"
#endif

/* Keeps the compiler from moving a sum's uses across the asynchronous products. */
#define SF_PIN(sum) asm volatile("" : SF_SUM_REGISTER(sum)::"memory")
#define SF_PIN_PAIR(pair) asm volatile("" : "+r"(pair)::"memory")

/* clang-format off */
#define SF_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define SF_FIRST_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" SF_TEN(1) SF_TEN(2)
#define SF_FIRST_60 SF_FIRST_30 SF_TEN(3) SF_TEN(4) SF_TEN(5)
#define SF_FIRST_120 SF_FIRST_60 SF_TEN(6) SF_TEN(7) SF_TEN(8) SF_TEN(9) SF_TEN(10) SF_TEN(11)
#define SF_SUMS_4(d, i) SF_SUM_REGISTER(d[i]), SF_SUM_REGISTER(d[i + 1]), SF_SUM_REGISTER(d[i + 2]), SF_SUM_REGISTER(d[i + 3])
#define SF_SUMS_8(d, i) SF_SUMS_4(d, i), SF_SUMS_4(d, i + 4)
#define SF_SUMS_16(d, i) SF_SUMS_8(d, i), SF_SUMS_8(d, i + 8)
#define SF_SUMS_32(d, i) SF_SUMS_16(d, i), SF_SUMS_16(d, i + 16)
#define SF_SUMS_64(d, i) SF_SUMS_32(d, i), SF_SUMS_32(d, i + 32)
#define SF_SUMS_128(d, i) SF_SUMS_64(d, i), SF_SUMS_64(d, i + 64)

/* For each width: the sums' list, their names, and the names of the operands that follow. */
#define SF_WIDTH_64 SF_SUMS_32, SF_FIRST_30 ",%30,%31", "%32, %33", "%34", ", %35, %36"
#define SF_WIDTH_128 SF_SUMS_64, SF_FIRST_60 ",%60,%61,%62,%63", "%64, %65", "%66", ", %67, %68"
#define SF_WIDTH_256 SF_SUMS_128, SF_FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127", "%128, %129", "%130", ", %131, %132"

/* For each type: the instruction's ending, its operands' signs, and whether it can transpose. */
#define SF_TYPE_bf16 "k16.f32.bf16.bf16", ", 1, 1", SF_KEEP
#define SF_TYPE_f16 "k16.f32.f16.f16", ", 1, 1", SF_KEEP
#define SF_TYPE_f32 "k8.f32.tf32.tf32", ", 1, 1", SF_DROP
#define SF_TYPE_i8 "k32.s32.s8.s8", "", SF_DROP
#define SF_TYPE_float8 "k32.f32." SF_LEFT_FORMAT "." SF_RIGHT_FORMAT, ", 1, 1", SF_DROP
#ifdef SF_OPERAND_f8e5m2
#define SF_LEFT_FORMAT "e5m2"
#else
#define SF_LEFT_FORMAT "e4m3"
#endif
#ifdef SF_RIGHT_f8e5m2
#define SF_RIGHT_FORMAT "e5m2"
#else
#define SF_RIGHT_FORMAT "e4m3"
#endif
#define SF_KEEP(text) text
#define SF_DROP(text)

/* Starts a warpgroup's product of 64 rows, `width` columns and 32 bytes of depth:
 *     SF_WGMMA(type, width, sums, left, right, adds, left_is_transposed, right_is_transposed) */
#define SF_WGMMA(type, width, ...) SF_WGMMA_LOOK_UP(type, width, __VA_ARGS__)
#define SF_WGMMA_LOOK_UP(type, width, ...) SF_WGMMA_SPREAD(#width, SF_TYPE_##type, SF_WIDTH_##width, __VA_ARGS__)
#define SF_WGMMA_SPREAD(...) SF_WGMMA_TEXT(__VA_ARGS__)
#define SF_WGMMA_TEXT(width, ending, signs, IF_TRANSPOSES, SUMS, sum_names, operand_names, adds_name, flag_names, sums, left, right, adds, left_flag, right_flag) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds_name ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" width ending " {" sum_names "}, " operand_names \
               ", p" signs IF_TRANSPOSES(flag_names) "; }"                                         \
               : SUMS((sums), 0)                                                                   \
               : "l"(left), "l"(right), "r"((u32)(adds)), "n"(left_flag), "n"(right_flag))

#define SF_PAIRS_16 "%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12"
#define SF_PAIRS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20"
#define SF_PAIRS_64 SF_FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36"
#define SF_PAIRS_128 SF_FIRST_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68"
#define SF_HALF_OF_16 SF_SUMS_8
#define SF_HALF_OF_32 SF_SUMS_16
#define SF_HALF_OF_64 SF_SUMS_32
#define SF_HALF_OF_128 SF_SUMS_64

/* Starts to add the product of 64 rows in registers, 16 deep, and a right operand:
 *     SF_WGMMA_PAIRS_OF(type, width, sums, pairs, right, right_is_transposed) */
#define SF_WGMMA_PAIRS_OF(...) SF_WGMMA_PAIRS_AS(__VA_ARGS__)
#define SF_WGMMA_PAIRS_AS(type, width, sums, pairs, right, right_flag)                             \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0;\n"                                            \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type " {"          \
               SF_PAIRS_##width ", p, 1, 1, " #right_flag "; }"                                    \
               : SF_HALF_OF_##width((sums), 0)                                                     \
               : "r"((pairs)[0]), "r"((pairs)[1]), "r"((pairs)[2]), "r"((pairs)[3]), "l"(right))
/* clang-format on */

#endif
