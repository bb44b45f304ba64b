/* kmeans_mma.cuh: the feed for sm_80 and later. A block copies the next stage into shared memory
 * while it multiplies with this one. */

#define BLOCK_THREADS (128 * WARPGROUPS)
#define BLOCKS_PER_PROCESSOR (PLANES * CHUNK <= 128 ? 2 : 1)

typedef struct {
  const km_params *p;
  stage_list list;
  int stage;
} feed;

INLINE void request_stage(feed *source, int stage) {
  if (source->list.tiles == 0) return;
  int bytes = next_stage_bytes(&source->list);
  const char *from = take_stage(source->p, &source->list) + THREAD * 16;
  char *to = RING + stage * STAGE_BYTES + THREAD * 16;
  UNROLL
  for (int at = 0; at < STAGE_BYTES; at += BLOCK_THREADS * 16)
    if (at + BLOCK_THREADS * 16 <= BIAS_AT || at + THREAD * 16 < bytes) {
      START_COPY(to + at, from + at, 16, true, false);
    }
  group_copies();
}

INLINE bool open_feed(feed *source, const km_params *p, i64 first_tile, int count) {
  source->p = p, source->list = list_stages(p, first_tile, count), source->stage = 0;
  request_stage(source, 0);
  return true;
}

#ifdef SF_EMULATED
/* mma.sync.m16n8k16 for all of a tile's centroids. `words` is the step's start. */
INLINE void multiply_step(const u32 *a, const u32 *words, float *products, bool bfloat) {
  int quarter = THREAD % 4;
  for (int i = 0; i < 16; i++) {
    int holder = i / 4, half = i % 2, upper = i % 4 / 2;
    u32 x = exchange_word(a[i % 4], holder);
    for (int column = 0; column < TILE / 4; column++) {
      u32 c =
          words[column / 2 * 64 + upper * 32 + (quarter * 2 + column % 2) * 4 + (quarter ^ holder)];
      for (int shift = 0; shift < 32; shift += 16)
        products[column / 2 * 4 + half * 2 + column % 2] +=
            bfloat ? sf_f32_from_bf16((bf16)(x >> shift)) * sf_f32_from_bf16((bf16)(c >> shift))
                   : sf_f32_from_f16((f16)(x >> shift)) * sf_f32_from_f16((f16)(c >> shift));
    }
  }
}
#else
#define MMA(type, d, a, b)                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3},"              \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                              \
      : "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])                                     \
      : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))

INLINE void multiply_step(const u32 *a, const u32 *words, float *products, bool bfloat) {
  UNROLL
  for (int pair = 0; pair < TILE / 16; pair++) {
    u32 b[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(shared_address(words) + pair * 512 + THREAD % 32 * 16));
    UNROLL
    for (int i = 0; i < 2; i++) {
      if (bfloat)
        MMA("bf16", products + pair * 8 + i * 4, a, b + 2 * i);
      else
        MMA("f16", products + pair * 8 + i * 4, a, b + 2 * i);
    }
  }
}
#endif

INLINE void start_products(feed *source, fragments *points, float *products, bool first,
                           bool last) {
  const u32 ones[4] = {BFLOAT_ONES, BFLOAT_ONES, BFLOAT_ONES, BFLOAT_ONES};
  const char *stage = RING + source->stage * STAGE_BYTES;
  AWAIT_COPIES(0);
  sync_block();
  request_stage(source, source->stage ^ 1);
  UNROLL
  for (int i = 0; i < TILE / 2; i++) products[i] = first ? 0 : products[i];
  UNROLL
  for (int i = 0; i < TERMS * STEPS; i++) {
    int term = i / STEPS, step = i % STEPS;
    const char *words = stage + (CENTROID_PLANE(term) * STEPS + step) * STEP_BYTES;
    multiply_step(points->words[POINT_PLANE(term)][step], (const u32 *)words, products, BFLOAT);
  }
  if (last) multiply_step(ones, (const u32 *)(stage + BIAS_AT), products, true);
}

INLINE void finish_products(feed *source, float *products) { source->stage ^= 1; }
