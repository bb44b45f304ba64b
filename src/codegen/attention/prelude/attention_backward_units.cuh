/* attention_backward_units.cuh: the instructions that only the backward pass needs. */
#ifdef SF_EMULATED

#define sf_publish_shared() (void)0
#define sf_pass_turn(counter, turn) __atomic_store_n(counter, turn, __ATOMIC_RELEASE)

SF_OUTLINE void sf_await_turn(const i32 *counter, i32 turn) {
  while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) != turn) sf_gpu->yield();
}

SF_OUTLINE void sf_copy_bytes(u32 place, const void *from, u32 bytes, u32 mbarrier) {
  if ((place | (u64)from | bytes) % 16) sf_emulated_fault("a misaligned copy");
  __builtin_memcpy(SF_SHARED_MEMORY + place, from, bytes);
  sf_mbarrier_count(mbarrier, 0, -(i32)bytes);
}

typedef struct {
  const sf_tensor_map *map;
  u32 place;
  i32 x, y, z, w, adds;
} sf_box_sent;

#define sf_send_box(place, map, ...)                                                               \
  (*(sf_box_sent *)sf_enqueue(sf_gpu->thread_queue(), sizeof(sf_box_sent)) =                       \
       (sf_box_sent){map, place, __VA_ARGS__})
#define sf_await_boxes_written() (void)0

SF_HOT void sf_await_boxes_read(void) {
  sf_emulated_queue *queue = sf_gpu->thread_queue();
  for (const sf_box_sent *box = (sf_box_sent *)queue->entries; queue->count;
       queue->count--, box++) {
    sf_boxed_array to;
    __builtin_memcpy(&to, box->map, sizeof to);
    for (i32 row = 0; row < to.box_rows && box->y + row < to.sizes[1]; row++) {
      f32 *own = (f32 *)(to.data + (box->y + row) * to.stride_bytes[0] +
                         box->z * to.stride_bytes[1] + box->w * to.outer_stride_bytes);
      for (i32 i = 0; i < 32 && box->x + i < to.sizes[0]; i++) {
        const f32 term = *(f32 *)(SF_SHARED_MEMORY + sf_swizzled(box->place + 128 * row + 4 * i));
        own[box->x + i] = box->adds ? own[box->x + i] + term : term;
      }
    }
  }
}

#else

/* Lets the copy engine and the tensor cores see what this thread has stored. */
SF_INLINE void sf_publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* These two order the boxes that blocks send to one place. */
SF_INLINE void sf_await_turn(const i32 *counter, i32 turn) {
  i32 seen;
  do asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  while (seen != turn);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

SF_INLINE void sf_pass_turn(i32 *counter, i32 turn) {
  asm volatile("fence.proxy.async.global; st.release.gpu.global.b32 [%0], %1;" ::"l"(counter),
               "r"(turn)
               : "memory");
}

SF_INLINE void sf_copy_bytes(u32 place, const void *from, u32 bytes, u32 mbarrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(sf_address_of(place)),
      "l"(from), "r"(bytes), "r"(sf_address_of(mbarrier))
      : "memory");
}

/* Starts to store a box of float32, or to add it to what is there. */
SF_INLINE void sf_send_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z, i32 w,
                           b8 adds) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
               "@p cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile.bulk_group"
               " [%1, {%2, %3, %4, %5}], [%0];\n"
               "@!p cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group"
               " [%1, {%2, %3, %4, %5}], [%0]; }" ::"r"(sf_address_of(place)),
               "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"((u32)adds)
               : "memory");
}

SF_INLINE void sf_await_boxes_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

SF_INLINE void sf_await_boxes_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

#endif
