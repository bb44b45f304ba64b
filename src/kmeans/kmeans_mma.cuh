/* kmeans_mma.cuh: the feed for sm_80 and later. Warps read the stages through the L1 cache. */

#define BLOCK_THREADS (128 * WARPGROUPS)
#define BLOCKS_PER_PROCESSOR 1

typedef struct {
  const char *stage;
} feed;

INLINE bool open_feed(feed *source, const km_params *p, i64 first_tile, int count) { return true; }
INLINE void start_problem(feed *source, const km_params *p, i64 problem) {
  source->stage = stages_of(p, problem);
  sync_block(); /* warps that stay together share each stage's trip from L2 */
}
INLINE const char *stage_of(const feed *source) { return source->stage; }
INLINE void release_stage(feed *source) { source->stage += STAGE_BYTES; }
INLINE void await_products(float *products) {}

#ifdef SF_EMULATED
/* mma.sync.m16n8k16 for all of a tile's centroids. `words` is the step's start. */
INLINE void multiply_step(const u32 *a, const u32 *words, float *products) {
  int quarter = THREAD % 4;
  for (int i = 0; i < 16; i++) {
    int holder = i / 4, half = i % 2, upper = i % 4 / 2;
    u32 x = exchange_word(a[i % 4], holder);
    for (int column = 0; column < TILE / 4; column++) {
      u32 c =
          words[column / 2 * 64 + upper * 32 + (quarter * 2 + column % 2) * 4 + (quarter ^ holder)];
      products[column / 2 * 4 + half * 2 + column % 2] +=
          pair_at(x, 0) * pair_at(c, 0) + pair_at(x, 1) * pair_at(c, 1);
    }
  }
}
#else
INLINE void multiply_step(const u32 *a, const u32 *words, float *products) {
  UNROLL
  for (int block = 0; block < TILE / 8; block++) {
    const u32 *b = words + block * 64 + THREAD % 32;
    float *d = products + block * 4;
    asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32 {%0, %1, %2, %3},"
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__ldg(b)), "r"(__ldg(b + 32)));
  }
}
#endif

INLINE void start_products(feed *source, fragments *points, float *products, bool adding) {
  UNROLL
  for (int i = 0; i < TILE / 2; i++) products[i] = adding ? products[i] : 0;
  UNROLL
  for (int i = 0; i < TERMS * STEPS; i++) {
    int term = i / STEPS, step = i % STEPS;
    const char *words = source->stage + (CENTROID_PLANE(term) * STEPS + step) * STEP_BYTES;
    multiply_step(points->words[POINT_PLANE(term)][step], (const u32 *)words, products);
  }
}
