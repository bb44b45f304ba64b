/* kmeans_wgmma.cuh: Hopper's feed. One thread keeps a ring of stages full through the copy engine,
 * and the warpgroups multiply from it out of step, so that one's scan hides under another's wgmma.
 */

#define BLOCK_THREADS (128 * (WARPGROUPS + 1))
#define BLOCKS_PER_PROCESSOR 1
#define CONSUMER_REGISTERS (WARPGROUPS == 2 ? 240 : WARPGROUPS == 3 ? 160 : 112)

/* After the ring come a `full` and an `empty` barrier for each stage, and what it holds. */
#define FULL_AT (STAGES * STAGE_BYTES)
#define EMPTY_AT (FULL_AT + 8 * STAGES)
#define HELD_AT (EMPTY_AT + 8 * STAGES)

typedef struct {
  u32 stage, phase;
} feed;

INLINE u32 ring_address(u32 offset) {
  return (u32)__cvta_generic_to_shared(SF_SHARED_MEMORY) + offset;
}

INLINE void await_barrier(u32 offset, u32 phase) {
  u32 passed;
  do {
    asm volatile("{ .reg .pred passed; mbarrier.try_wait.parity.shared::cta.b64 passed, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, passed; }"
                 : "=r"(passed)
                 : "r"(ring_address(offset)), "r"(phase)
                 : "memory");
  } while (!passed);
}

INLINE void arrive(u32 offset) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(ring_address(offset)) : "memory");
}

INLINE void advance(feed *source) {
  if (++source->stage < STAGES) return;
  source->stage = 0;
  source->phase ^= 1;
}

/* A stage that still holds the right centroids is not copied again. */
INLINE void produce(const km_params *p, i64 first_tile, int count) {
  const char **held = (const char **)(SF_SHARED_MEMORY + HELD_AT);
  for (int stage = 0; stage < STAGES; stage++) held[stage] = 0;
  feed to = {0, 1};
  i64 problem = first_tile / point_tiles(p), tile = first_tile % point_tiles(p);
  NO_UNROLL
  for (; count > 0; count--) {
    const char *from = stages_of(p, problem);
    NO_UNROLL
    for (int left = centroid_tiles(p) * CHUNKS; left > 0; left--) {
      await_barrier(EMPTY_AT + 8 * to.stage, to.phase);
      if (held[to.stage] == from)
        arrive(FULL_AT + 8 * to.stage);
      else
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%1], [%2], %3, [%0];" ::"r"(ring_address(FULL_AT + 8 * to.stage)),
                     "r"(ring_address(to.stage * STAGE_BYTES)), "l"(from), "n"(STAGE_BYTES)
                     : "memory");
      held[to.stage] = from;
      from += STAGE_BYTES;
      advance(&to);
    }
    if (++tile == point_tiles(p)) tile = 0, problem++;
  }
}

/* False for the producer's warpgroup, once its work is done. */
INLINE bool open_feed(feed *source, const km_params *p, i64 first_tile, int count) {
  if (THREAD < 2 * STAGES) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(ring_address(FULL_AT + 8 * THREAD)),
        "r"(THREAD < STAGES ? 1 : 4 * WARPGROUPS));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  sync_block();
  source->stage = source->phase = 0;
  if (__shfl_sync(~0u, THREAD / 128, 0) == WARPGROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (THREAD % 128 == 0) produce(p, first_tile, count);
    return false;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  return true;
}

INLINE void start_problem(feed *, const km_params *, i64) {}
INLINE const char *stage_of(const feed *source) {
  return SF_SHARED_MEMORY + source->stage * STAGE_BYTES;
}

INLINE void release_stage(feed *source) {
  __syncwarp();
  if (THREAD % 32 == 0) arrive(EMPTY_AT + 8 * source->stage);
  advance(source);
}

/* Keeps the compiler from moving a use of the accumulators across the asynchronous products. */
INLINE void pin(float *products) {
  UNROLL
  for (int i = 0; i < TILE / 2; i++) asm volatile("" : "+f"(products[i])::"memory");
}

INLINE void start_products(feed *source, fragments *points, float *products, bool adding) {
  UNROLL
  for (int i = 0; i < PLANES * STEPS * 4; i++)
    asm volatile("" : "+r"(points->words[i / 4 / STEPS][i / 4 % STEPS][i % 4])::"memory");
  await_barrier(FULL_AT + 8 * source->stage, source->phase);
  /* Unswizzled: the next 8 features are 128 bytes on, and the next 8 centroids 256. */
  u32 start = (ring_address(source->stage * STAGE_BYTES) & 0x3ffff) >> 4 | (128 >> 4) << 16;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL
  for (int i = 0; i < TERMS * STEPS; i++) {
    int term = i / STEPS, step = i % STEPS;
    const u32 *a = points->words[POINT_PLANE(term)][step];
    u32 low = start + (CENTROID_PLANE(term) * STEPS + step) * (STEP_BYTES >> 4);
    u64 descriptor = (u64)(256 >> 4) << 32 | low;
    asm volatile(WGMMA
                 : WGMMA_ACCUMULATORS(products)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor),
                   "r"((int)(adding || i > 0)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void await_products(float *products) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(products);
}
