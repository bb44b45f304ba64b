/* attention_units.cuh: the instructions that attention needs besides those of wgmma.cuh. */
#ifdef SF_EMULATED

#define sf_from_lane(value, lane) ((u32)sf_gpu->shuffle(value, lane))
#define sf_take_ticket(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
#define sf_lowest_bit __builtin_ctz
#define sf_count_bits __builtin_popcount
#define sf_highest_bit(bits) (31 - __builtin_clz(bits))

SF_OUTLINE u32 sf_or_across_lanes(u32 bits) {
  SF_EACH(5) bits |= SF_SHUFFLE_XOR(bits, 1 << k);
  return bits;
}
SF_INLINE u32 sf_ballot(b8 vote) { return sf_or_across_lanes((u32)vote << sf_place()->lane); }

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

#else

#define sf_from_lane(value, lane) __shfl_sync(~0U, (u32)(value), lane)
#define sf_take_ticket(counter) atomicAdd(counter, 1)
#define sf_lowest_bit(bits) (__ffs(bits) - 1)
#define sf_count_bits __popc
#define sf_highest_bit(bits) (31 - __clz(bits))
#define sf_or_across_lanes(bits) __reduce_or_sync(~0U, bits)
#define sf_ballot(vote) __ballot_sync(~0U, vote)

SF_INLINE void sf_copy_deep_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z, i32 w,
                                u32 mbarrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
               "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(sf_address_of(place)),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(sf_address_of(mbarrier))
               : "memory");
}

#endif

/* Starts to add the product of 64 rows in registers, 16 deep, and a transposed right operand:
 *     SF_WGMMA_PAIRS(type, width, sums, pairs, right) */
#define SF_WGMMA_PAIRS(...) SF_WGMMA_PAIRS_OF(__VA_ARGS__, 1)
