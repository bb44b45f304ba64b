/* wgmma_twins.h: wgmma.cuh for the emulator. Work takes effect as late as a GPU may let it: a copy
 * spoils its destination at once and lands when a thread waits for it, and a product reads its
 * operands when it is waited for. So a kernel that lacks a wait gets a wrong result. */
#ifdef SF_EMULATED

#define SF_GRID_CONSTANT
#define SF_RAISE_REGISTERS(count) (void)0
#define SF_LOWER_REGISTERS(count) (void)0
#define SF_PIN(sum) (void)0
#define SF_PIN_PAIR(pair) (void)0
#define sf_uniform(value) (value)
#define sf_from_lane(value, lane) (i32) sf_gpu->shuffle(value, lane)
#define sf_sync_warp() (void)SF_SHUFFLE_XOR(0, 0)
#define sf_is_elected() (sf_place()->lane == 0)
#define sf_let_next_launch_start() (void)0
#define sf_publish_mbarriers() (void)0
#define sf_prefetch_map(map) (void)0
#define sf_wgmma_fence() (void)0

#define SF_HOT static __attribute__((noinline, unused, optimize("O2")))

SF_INLINE u32 sf_swizzled(u32 place) { return place ^ (place >> 7 & 7) << 4; }

typedef struct {
  u32 parity : 2, arrivals : 10, missing : 10;
  u32 copies : 10; /* those under way */
  i32 bytes;
} sf_mbarrier;

SF_OUTLINE sf_mbarrier *sf_mbarrier_at(u32 place) {
  sf_mbarrier *mbarrier = (sf_mbarrier *)(SF_SHARED_MEMORY + place);
  if (mbarrier->parity > 1) sf_emulated_fault("an mbarrier that is not set up");
  return mbarrier;
}

SF_OUTLINE void sf_mbarrier_count(u32 place, i32 arrivals, i32 bytes) {
  sf_mbarrier *mbarrier = sf_mbarrier_at(place);
  if (mbarrier->missing < arrivals) sf_emulated_fault("an arrival too many at an mbarrier");
  mbarrier->missing -= arrivals;
  mbarrier->bytes += bytes;
  if (mbarrier->missing || mbarrier->bytes) return;
  mbarrier->parity ^= 1;
  mbarrier->missing = mbarrier->arrivals;
}

SF_INLINE void sf_mbarrier_init(u32 place, u32 arrivals) {
  if (arrivals > 1023) sf_emulated_fault("an mbarrier for more than 1023 arrivals");
  *(sf_mbarrier *)(SF_SHARED_MEMORY + place) = (sf_mbarrier){0, arrivals, arrivals};
}

#define sf_mbarrier_expect(place, bytes) sf_mbarrier_count(place, 1, bytes)

/* Whoever this releases goes first. */
#define sf_mbarrier_arrive(place) (sf_mbarrier_expect(place, 0), sf_gpu->yield())

typedef struct {
  sf_boxed_array array;
  u32 place, mbarrier;
  i32 x, y, z;
} sf_box_copy;

SF_OUTLINE void sf_copy_box(u32 place, const sf_tensor_map *map, i32 x, i32 y, i32 z,
                            u32 mbarrier) {
  sf_box_copy copy = {.place = place, mbarrier, x, y, z};
  __builtin_memcpy(&copy.array, map, sizeof copy.array);
  if (!copy.array.outer_size) copy.array.box_planes = 1;
  if (place % 128 || x * copy.array.element_bytes % 16) sf_emulated_fault("a misaligned box");
  __builtin_memset(SF_SHARED_MEMORY + place, 0xff,
                   128 * copy.array.box_rows * copy.array.box_planes);
  sf_mbarrier_at(mbarrier)->copies++;
  *(sf_box_copy *)sf_enqueue(sf_gpu->block_queue(), sizeof copy) = copy;
}

SF_HOT void sf_land_copy(const sf_box_copy *copy) {
  const sf_boxed_array *array = &copy->array;
  const i32 size = array->element_bytes;
  const i64 live_bytes = sf_minimum_i64((array->sizes[0] - copy->x) * size, 128);
  for (i32 row = 0; row < array->box_rows * array->box_planes; row++) {
    const i32 y = copy->y + row % array->box_rows, z = copy->z + row / array->box_rows;
    u32 words[32] = {0};
    if (live_bytes > 0 && y < array->sizes[1] && z < array->sizes[2])
      __builtin_memcpy(words,
                       array->data + (i64)copy->x * size + y * array->stride_bytes[0] +
                           z * array->stride_bytes[1],
                       live_bytes);
    if (size == 4) SF_EACH(32) {
        b8 is_nan = words[k] << 1 > 0xff000000;
        words[k] = is_nan ? 0x7fffe000 : (words[k] + 0x1000) & ~0x1fff;
      }
    SF_EACH(8)
    __builtin_memcpy(SF_SHARED_MEMORY + sf_swizzled(copy->place + 128 * row + 16 * k),
                     words + 4 * k, 16);
  }
  sf_mbarrier_at(copy->mbarrier)->copies--;
  sf_mbarrier_count(copy->mbarrier, 0, -128 * array->box_rows * array->box_planes);
}

SF_OUTLINE void sf_land_copies(u32 mbarrier) {
  sf_emulated_queue *queue = sf_gpu->block_queue();
  sf_box_copy *copies = (sf_box_copy *)queue->entries;
  i32 kept = 0;
  SF_EACH(queue->count) {
    if (copies[k].mbarrier == mbarrier)
      sf_land_copy(&copies[k]);
    else
      copies[kept++] = copies[k];
  }
  queue->count = kept;
}

SF_OUTLINE void sf_mbarrier_wait(u32 place, u32 parity) {
  const sf_mbarrier *mbarrier = sf_mbarrier_at(place);
  while (mbarrier->parity == parity) {
    if (mbarrier->copies)
      sf_land_copies(place);
    else
      sf_gpu->await_change(mbarrier);
  }
  /* Now and then a warp dawdles, so that any warp that does not wait for it gets ahead. */
  u32 chance = (((SF_BLOCK * 32 + SF_THREAD_X / 32) * 2 + parity) * 977 + place) * 0x9e3779b9U;
  if (chance >> 29 == 0) SF_EACH(24) sf_gpu->yield();
}

SF_OUTLINE void sf_store_matrices(u32 place, const u32 *pairs) {
  const i32 lane = sf_place()->lane;
  if (place % 16) sf_emulated_fault("a misaligned address");
  SF_EACH(4)
  ((u32 *)(SF_SHARED_MEMORY + sf_gpu->shuffle(place, 8 * k + lane / 4)))[lane % 4] = pairs[k];
}

SF_INLINE f32 sf_larger_by_bits(f32 a, f32 b) {
  if (a != a || b != b) return sf_f32_bits_u32(0x7fffffff);
  return (i32)sf_u32_bits_f32(a) > (i32)sf_u32_bits_f32(b) ? a : b;
}

SF_INLINE u64 sf_describe_operand(u32 place, u32 box_bytes) {
  return (place >> 4) + (box_bytes >> 4 << 16);
}

enum { SF_TYPE_bf16, SF_TYPE_f16, SF_TYPE_f32, SF_TYPE_i8, SF_TYPE_float8 };

typedef struct {
  void *sums; /* null for the end of a group */
  u32 operands[2];
  u16 width;
  u8 type, adds, is_transposed[2];
} sf_product_step;

#define SF_WGMMA(type, ...) SF_WGMMA_OF(type, __VA_ARGS__)
#define SF_WGMMA_OF(type, width, sums, left, right, adds, ...)                                     \
  sf_start_step((sf_product_step){sums, {left, right}, width, SF_TYPE_##type, adds, {__VA_ARGS__}})
#define sf_wgmma_commit() sf_start_step((sf_product_step){0})

SF_OUTLINE void sf_start_step(sf_product_step step) {
  *(sf_product_step *)sf_enqueue(sf_gpu->thread_queue(), sizeof step) = step;
}

/* A line's 32 bytes of depth. */
SF_HOT void sf_read_line(const sf_product_step *step, i32 side, u32 line, f32 *values) {
  const u32 start = (step->operands[side] & 0x3fff) << 4,
            box_bytes = step->operands[side] >> 16 << 4;
  const char *shared = SF_SHARED_MEMORY;
  u16 halves[16];
  if (step->is_transposed[side]) {
    u32 first = start + line / 64 * box_bytes + line % 64 * 2;
    SF_EACH(16) __builtin_memcpy(halves + k, shared + sf_swizzled(first + 128 * k), 2);
  } else {
    SF_EACH(2)
    __builtin_memcpy(halves + 8 * k, shared + sf_swizzled(start + 128 * line + 16 * k), 16);
  }
  if (step->type == SF_TYPE_bf16) SF_EACH(16) values[k] = sf_f32_from_bf16(halves[k]);
  if (step->type == SF_TYPE_f16) SF_EACH(16) values[k] = sf_f32_from_f16(halves[k]);
  if (step->type == SF_TYPE_f32) __builtin_memcpy(values, halves, sizeof halves);
  if (step->type == SF_TYPE_i8) SF_EACH(32) values[k] = ((const i8 *)halves)[k];
#if SF_HAS_SCALES
  const u8 *bytes = (const u8 *)halves;
  SF_EACH(32) values[k] = side ? SF_WIDEN_RIGHT(bytes[k]) : SF_WIDEN(bytes[k]);
#endif
}

/* A sum of 8-bit floats keeps only 14 bits. */
SF_INLINE void sf_add_to_sum(const sf_product_step *step, i32 number, f32 term) {
  u32 *sum = (u32 *)step->sums + number, bits;
  __builtin_memcpy(&bits, sum, 4);
  if (step->type == SF_TYPE_i8)
    bits = (step->adds ? bits : 0) + (i32)term;
  else
    bits = sf_u32_bits_f32(step->adds ? sf_f32_bits_u32(bits) + term : term);
  if (step->type == SF_TYPE_float8) bits &= ~0x3ff;
  __builtin_memcpy(sum, &bits, 4);
}

SF_HOT void sf_take_step(const sf_product_step *step) {
  const i32 lane = sf_place()->lane, depth = step->type == SF_TYPE_f32  ? 8
                                             : step->type < SF_TYPE_f32 ? 16
                                                                        : 32;
  f32 rows[2][32], column[32];
  SF_EACH(2) sf_read_line(step, 0, SF_THREAD_X % 128 / 32 * 16 + lane / 4 + 8 * k, rows[k]);
  for (i32 i = 0; i < step->width / 4; i++) {
    f32 upper = 0, lower = 0;
    sf_read_line(step, 1, i / 2 * 8 + lane % 4 * 2 + i % 2, column);
    SF_EACH(depth) upper += rows[0][k] * column[k], lower += rows[1][k] * column[k];
    sf_add_to_sum(step, i / 2 * 4 + i % 2, upper);
    sf_add_to_sum(step, i / 2 * 4 + i % 2 + 2, lower);
  }
}

/* Unlike a product from shared memory, it takes effect at once. */
SF_HOT void sf_add_product_of_pairs(u8 type, i32 width, f32 *sums, const u32 *pairs, u32 right,
                                    b8 is_transposed) {
  const sf_product_step step = {sums, {0, right}, width, type, 1, {0, is_transposed}};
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
#define SF_WGMMA_PAIRS_OF(...) SF_WGMMA_PAIRS_AS(__VA_ARGS__)

#define SF_WGMMA_WAIT sf_wait_for_steps
SF_OUTLINE void sf_wait_for_steps(i32 pending_groups) {
  sf_emulated_queue *queue = sf_gpu->thread_queue();
  sf_product_step *steps = (sf_product_step *)queue->entries;
  i32 groups = 0, done = 0;
  SF_EACH(queue->count) groups += !steps[k].sums;
  for (; groups > pending_groups; done++) {
    if (steps[done].sums)
      sf_take_step(&steps[done]);
    else
      groups--;
  }
  queue->count -= done;
  __builtin_memmove(steps, steps + done, queue->count * sizeof *steps);
  sf_sync_warp();
}

#endif
