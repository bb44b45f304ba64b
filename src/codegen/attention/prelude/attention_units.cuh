/* attention_units.cuh: the instructions that attention needs besides those of wgmma.cuh. */
#ifdef SF_EMULATED

#define sf_from_lane(value, lane) ((u32)sf_gpu->shuffle(value, lane))
#define sf_take_ticket(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
#define sf_lowest_bit __builtin_ctz
#define sf_count_bits __builtin_popcount
#define sf_highest_bit(bits) (31 - __builtin_clz(bits))
#define SF_PIN_PAIR(pair) (void)0

SF_OUTLINE u32 sf_ballot(b8 vote) {
  u32 votes = (u32)vote << sf_place()->lane;
  SF_EACH(5) votes |= SF_SHUFFLE_XOR(votes, 1 << k);
  return votes;
}

SF_OUTLINE void sf_copy_deep_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z, i32 w,
                                 u32 mbarrier) {
  sf_tensor_map inner = *map;
  sf_boxed_array array;
  __builtin_memcpy(&array, map, sizeof array);
  if (w >= array.outer_size) sf_emulated_fault("a box beyond the outermost axis");
  array.data += w * array.outer_stride_bytes;
  __builtin_memcpy(&inner, &array, sizeof array);
  sf_copy_box(place, &inner, x, y, z, mbarrier);
}

/* Unlike a product from shared memory, it takes effect at once. */
SF_HOT void sf_add_product_of_pairs(u8 type, i32 width, f32 *sums, const u32 *pairs, u32 right) {
  const sf_product_step step = {sums, {0, right}, width, type, 1, {0, 1}};
  const i32 lane = sf_place()->lane;
  f32 rows[2][16], column[16];
  for (i32 holder = 0; holder < 4; holder++)
    for (i32 row = 0; row < 2; row++) {
      u64 four = sf_gpu->shuffle((u64)pairs[row + 2] << 32 | pairs[row], lane / 4 * 4 + holder);
      SF_EACH(4)
      rows[row][k / 2 * 8 + holder * 2 + k % 2] =
          type == SF_TYPE_f16 ? sf_f32_from_f16(four >> 16 * k) : sf_f32_from_bf16(four >> 16 * k);
    }
  for (i32 i = 0; i < width / 4; i++) {
    f32 *own = sums + i / 2 * 4 + i % 2;
    sf_read_line(&step, 1, i / 2 * 8 + lane % 4 * 2 + i % 2, column);
    SF_EACH(16) own[0] += rows[0][k] * column[k], own[2] += rows[1][k] * column[k];
  }
}
#define SF_WGMMA_PAIRS_AS(type, ...) sf_add_product_of_pairs(SF_TYPE_##type, __VA_ARGS__)

#else

#define sf_from_lane(value, lane) __shfl_sync(~0U, (u32)(value), lane)
#define sf_take_ticket(counter) atomicAdd(counter, 1)
#define sf_lowest_bit(bits) (__ffs(bits) - 1)
#define sf_count_bits __popc
#define sf_highest_bit(bits) (31 - __clz(bits))
#define sf_ballot(vote) __ballot_sync(~0U, vote)
#define SF_PIN_PAIR(pair) asm volatile("" : "+r"(pair)::"memory")

SF_INLINE void sf_copy_deep_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z, i32 w,
                                u32 mbarrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
               "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(sf_address_of(place)),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(sf_address_of(mbarrier))
               : "memory");
}

/* clang-format off */
#define SF_PAIRS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20"
#define SF_PAIRS_64 SF_FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36"
#define SF_PAIRS_128 SF_FIRST_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68"
#define SF_HALF_OF_32 SF_SUMS_16
#define SF_HALF_OF_64 SF_SUMS_32
#define SF_HALF_OF_128 SF_SUMS_64
#define SF_WGMMA_PAIRS_AS(type, width, sums, pairs, right)                                         \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0;\n"                                            \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type " {"          \
               SF_PAIRS_##width ", p, 1, 1, 1; }"                                                  \
               : SF_HALF_OF_##width((sums), 0)                                                     \
               : "r"((pairs)[0]), "r"((pairs)[1]), "r"((pairs)[2]), "r"((pairs)[3]), "l"(right))
/* clang-format on */

#endif

/* Starts to add the product of 64 rows in registers, 16 deep, and a transposed right operand:
 *     SF_WGMMA_PAIRS(type, width, sums, pairs, right) */
#define SF_WGMMA_PAIRS(...) SF_WGMMA_PAIRS_AS(__VA_ARGS__)
