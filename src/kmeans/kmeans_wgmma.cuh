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

INLINE u32 ring_address(u32 offset) { return shared_address(RING) + offset; }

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

INLINE void fetch_stage(u32 stage, const char *from, int bytes) {
  u32 full = ring_address(FULL_AT + 8 * stage), to = ring_address(stage * STAGE_BYTES);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%1], [%2], %3, [%0];" ::"r"(full),
               "r"(to), "l"(from), "r"(bytes)
               : "memory");
}

/* A stage that still holds the right centroids is not copied again. */
INLINE void produce(const km_params *p, i64 first_tile, int count) {
  const char **held = (const char **)(RING + HELD_AT);
  for (int stage = 0; stage < STAGES; stage++) held[stage] = 0;
  feed to = {0, 1};
  NO_UNROLL
  for (stage_list list = list_stages(p, first_tile, count); list.tiles > 0; advance(&to)) {
    int bytes = next_stage_bytes(&list);
    const char *from = take_stage(p, &list);
    await_barrier(EMPTY_AT + 8 * to.stage, to.phase);
    if (held[to.stage] == from)
      arrive(FULL_AT + 8 * to.stage);
    else
      fetch_stage(to.stage, from, bytes);
    held[to.stage] = from;
  }
}

/* The warpgroups take the tensor cores in turn. Left to share them, they would finish together and
 * then all scan at once. Barrier 1 + n lets warpgroup n begin. */
INLINE void await_turn(void) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + THREAD / 128) : "memory");
}
INLINE void pass_turn(void) {
  asm volatile("bar.arrive %0, 256;" ::"r"(THREAD / 128 == WARPGROUPS - 1 ? 1 : 2 + THREAD / 128)
               : "memory");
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
  if (THREAD / 128 == WARPGROUPS - 1) pass_turn();
  return true;
}

/* Keeps the compiler from moving a register's uses across the asynchronous products. */
#define PIN(constraint, value) asm volatile("" : constraint(value)::"memory")

#define MULTIPLY_STEP(type, a, descriptor, adding)                                                 \
  asm volatile(WGMMA(type)                                                                         \
               : WGMMA_ACCUMULATORS(products)                                                      \
               : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "l"(descriptor),              \
                 "r"((int)(adding)))

/* Unswizzled: the next 8 features are 128 bytes on, and the next 8 centroids 256. */
INLINE u64 describe_step(const feed *source, int step) {
  u32 start = (ring_address(source->stage * STAGE_BYTES) & 0x3ffff) >> 4 | (128 >> 4) << 16;
  return (u64)(256 >> 4) << 32 | (start + step * (STEP_BYTES >> 4));
}

INLINE void start_products(feed *source, fragments *points, float *products, bool first,
                           bool last) {
  u32 ones[4] = {BFLOAT_ONES, BFLOAT_ONES, BFLOAT_ONES, BFLOAT_ONES};
  UNROLL
  for (int i = 0; i < PLANES * STEPS * 4; i++)
    PIN("+r", points->words[i / 4 / STEPS][i / 4 % STEPS][i % 4]);
  UNROLL
  for (int i = 0; i < 4; i++) PIN("+r", ones[i]);
  await_barrier(FULL_AT + 8 * source->stage, source->phase);
  await_turn();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL
  for (int i = 0; i < TERMS * STEPS; i++) {
    int term = i / STEPS, step = i % STEPS;
    MULTIPLY_STEP(OPERAND, points->words[POINT_PLANE(term)][step],
                  describe_step(source, CENTROID_PLANE(term) * STEPS + step), !first || i > 0);
  }
  if (last) MULTIPLY_STEP("bf16", ones, describe_step(source, PLANES * STEPS), true);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  pass_turn();
}

/* Waits for them, and lets their stage go. */
INLINE void finish_products(feed *source, float *products) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL
  for (int i = 0; i < TILE / 2; i++) PIN("+f", products[i]);
  if (THREAD % 32 == 0) arrive(EMPTY_AT + 8 * source->stage);
  advance(source);
}
