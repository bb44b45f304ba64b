/* mma_twins.h: mma.cuh for the emulator. A copy spoils its destination at once, and lands only
 * when its own thread waits for it. */
#ifdef SF_EMULATED

typedef struct {
  const char *from;
  u32 place;
  i32 bytes; /* -1 for the end of a group */
} sf_piece_copy;

SF_OUTLINE void sf_start_copy(sf_piece_copy copy) {
  *(sf_piece_copy *)sf_enqueue(sf_gpu->thread_queue(), sizeof copy) = copy;
}

SF_OUTLINE void sf_copy_piece(u32 place, const char *from, i32 bytes) {
  if (place % 16 || (bytes && (u64)from % 16)) sf_emulated_fault("a misaligned address");
  __builtin_memset(SF_SHARED_MEMORY + place, 0xff, 16);
  sf_start_copy((sf_piece_copy){from, place, bytes});
}

#define sf_end_copy_group() sf_start_copy((sf_piece_copy){.bytes = -1})

#define SF_AWAIT_COPIES sf_land_pieces
SF_OUTLINE void sf_land_pieces(i32 pending_groups) {
  sf_emulated_queue *queue = sf_gpu->thread_queue();
  sf_piece_copy *copies = (sf_piece_copy *)queue->entries, *next = copies;
  i32 groups = 0;
  SF_EACH(queue->count) groups += copies[k].bytes < 0;
  for (; groups > pending_groups; groups -= next++->bytes < 0) {
    if (next->bytes >= 0) __builtin_memset(SF_SHARED_MEMORY + next->place, 0, 16);
    if (next->bytes > 0) __builtin_memcpy(SF_SHARED_MEMORY + next->place, next->from, next->bytes);
  }
  queue->count -= next - copies;
  __builtin_memmove(copies, next, queue->count * sizeof *copies);
}

SF_OUTLINE void sf_load_matrices(u32 *w, u32 place, b8 transposes) {
  const i32 group = sf_place()->lane / 4, own = sf_place()->lane % 4;
  if (place % 16) sf_emulated_fault("a misaligned address");
  SF_EACH(4) {
    u16 pair[2];
    for (i32 i = 0; i < 2; i++) {
      const u32 row = sf_gpu->shuffle(place, 8 * k + (transposes ? 2 * own + i : group));
      pair[i] = ((const u16 *)(SF_SHARED_MEMORY + row))[transposes ? group : 2 * own + i];
    }
    w[k] = (u32)pair[1] << 16 | pair[0];
  }
}

SF_INLINE u32 sf_round_to_tf32(u32 bits) {
  return bits << 1 > 0xff000000 ? 0x7fffe000 : (bits + 0x1000) & ~0x1fff;
}

SF_OUTLINE void sf_mma_tf32(f32 *sums, const u32 *a, const u32 *b) {
  const i32 lane = sf_place()->lane;
  for (i32 holder = 0; holder < 4; holder++) {
    u64 rows[2], columns[2];
    SF_EACH(2) rows[k] = sf_gpu->shuffle((u64)a[k + 2] << 32 | a[k], lane / 4 * 4 + holder);
    SF_EACH(2)
    columns[k] = sf_gpu->shuffle((u64)b[1] << 32 | b[0], (lane % 4 * 2 + k) * 4 + holder);
    for (i32 bit = 0; bit < 64; bit += 32) SF_EACH(4)
    sums[k] += sf_f32_bits_u32(rows[k / 2] >> bit) * sf_f32_bits_u32(columns[k % 2] >> bit);
  }
}

#endif
