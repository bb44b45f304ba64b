/* unpacking_loop.cuh: Hopper's loop for weights in few bits, which are unpacked in registers.
 *
 * Only wgmma's first operand can be in registers, so a block computes its result transposed: the
 * columns are the 64 lines of each consumer, and the rows are the instruction's width. A thread
 * unpacks whole runs, so four warps sort the left operand's elements into the order that this
 * gives. The blocks of a cluster share the depth, and each adds up and finishes some of the tiles.
 */

#define RUN_WORDS (SF_PROLOGUE_PARTS * SF_PROLOGUE_LANES / 2)
#define LEFT_BOXES (RUN_WORDS / 8)
#define LEFT_BOX_BYTES (SF_HEIGHT * 128)
#define TILES (SF_HEIGHT / SF_TILE_ROWS)
#define LANE (SF_THREAD_X & 31)

/* Threads: two warpgroups that consume, one that sorts, and the producer's warp. */
#define CONSUMERS 256
#define SORTERS 128

#define LEFT_LANDED(stage) (8 + 8 * (stage))
#define CHUNK_READY(stage) LEFT_LANDED(SF_LEFT_STAGES + (stage))
#define CHUNK_DONE(stage) CHUNK_READY(SF_LEFT_STAGES + (stage))
#define RIGHT_LANDED(stage) CHUNK_DONE(SF_LEFT_STAGES + (stage))
#define RIGHT(stage) (SF_HEAD_BYTES + (stage)*SF_RIGHT_STAGE_BYTES)
#define LEFT(stage) (RIGHT(SF_RIGHT_STAGES) + (stage)*LEFT_BOXES * LEFT_BOX_BYTES)
/* In the end, the stages make way for the tiles and their partial sums. */
#define TILE(number)                                                                               \
  (SF_HEAD_BYTES + (number)*SF_PLANES * SF_TILE_ROWS * SF_TILE_PITCH * (i32)sizeof(sf_result))
#define PARTIAL_SUMS(number) ((i64 *)(SF_SHARED_MEMORY + TILE(TILES)) + (number)*2 * CONSUMERS)

#ifdef SF_OPERAND_f16
#define WGMMA_TYPE f16
#else
#define WGMMA_TYPE bf16
#endif

typedef struct {
  sf_unpacking_params loop;
  sf_finish_params finish;
  sf_unpack_params unpack[SF_PLANES];
} unpacking_params;

typedef struct {
  i32 row, column, rows; /* the last are those that exist */
  i32 split, first_chunk, chunks;
} block_place;

typedef struct {
  u32 stage, parity;
} ring_place;

SF_INLINE void advance(ring_place *ring, const u32 stages) {
  if (++ring->stage == stages) ring->stage = 0, ring->parity ^= 1;
}

/* Neighbouring clusters share their weights, through the cache. */
SF_INLINE block_place locate(const sf_unpacking_params *p) {
  const i32 cluster = SF_QUOTIENT(SF_BLOCK, p->splits), across = SF_QUOTIENT(cluster, p->down);
  const i32 stages = (u32)(p->runs + 7) / 8;
  block_place at = {(cluster - across * (i32)p->down.value) * SF_HEIGHT, across * SF_TILE_COLUMNS};
  at.rows = sf_minimum_i32(p->rows - at.row, SF_HEIGHT);
  at.split = SF_BLOCK - cluster * p->splits.value;
  at.first_chunk = 2 * SF_QUOTIENT(stages * at.split, p->splits);
  at.chunks = 2 * SF_QUOTIENT(stages * (at.split + 1), p->splits) - at.first_chunk;
  return at;
}

/* The producer. */

SF_INLINE void fetch_right(const sf_unpacking_params *p, block_place at, i32 chunk, u32 stage) {
  if (chunk >= at.chunks) return;
  sf_mbarrier_expect(RIGHT_LANDED(stage), SF_RIGHT_STAGE_BYTES);
  SF_EACH(SF_PLANES)
  sf_copy_box(RIGHT(stage) + k * SF_RIGHT_STAGE_BYTES / 2, &p->rights[k],
              (at.first_chunk + chunk) * SF_CHUNK_RUNS * SF_RUN_BYTES, at.column, 0,
              RIGHT_LANDED(stage));
}

SF_INLINE void fetch_left(const sf_unpacking_params *p, block_place at, i32 chunk, u32 stage) {
  if (chunk >= at.chunks) return;
  sf_mbarrier_expect(LEFT_LANDED(stage), LEFT_BOXES * at.rows * 128);
  SF_EACH(LEFT_BOXES)
  sf_copy_box(LEFT(stage) + k * LEFT_BOX_BYTES, &p->lefts[at.rows < SF_HEIGHT],
              ((at.first_chunk + chunk) * LEFT_BOXES + k) * 64, at.row, 0, LEFT_LANDED(stage));
}

SF_INLINE void prepare_to_produce(const sf_unpacking_params *p, block_place at) {
  SF_EACH(SF_PLANES) sf_prefetch_map(&p->rights[k]);
  sf_prefetch_map(&p->lefts[at.rows < SF_HEIGHT]);
  SF_EACH(SF_RIGHT_STAGES) sf_mbarrier_init(RIGHT_LANDED(k), 1);
  SF_EACH(SF_LEFT_STAGES) {
    sf_mbarrier_init(LEFT_LANDED(k), 1);
    sf_mbarrier_init(CHUNK_READY(k), SORTERS);
    sf_mbarrier_init(CHUNK_DONE(k), CONSUMERS);
  }
  sf_publish_mbarriers();
}

/* Weights that no kernel writes can fill their stages before the launch before has ended. */
SF_INLINE void produce(const sf_unpacking_params *p, block_place at, i64 first_block) {
  SF_KEEP_LOOP
  for (i32 stage = 0; p->fetches_early && stage < SF_RIGHT_STAGES; stage++)
    fetch_right(p, at, 2 * stage, stage);
  sf_follow_earlier_launch(first_block);
  SF_KEEP_LOOP
  for (i32 chunk = 0; chunk < 2 * SF_RIGHT_STAGES || chunk < SF_LEFT_STAGES; chunk++) {
    if (!p->fetches_early && chunk % 2 == 0 && chunk < 2 * SF_RIGHT_STAGES)
      fetch_right(p, at, chunk, chunk / 2);
    if (chunk < SF_LEFT_STAGES) fetch_left(p, at, chunk, chunk);
  }
  ring_place left = {0, 0}, right = {0, 0};
  SF_KEEP_LOOP
  for (i32 chunk = 0; chunk < at.chunks; chunk++, advance(&left, SF_LEFT_STAGES)) {
    sf_mbarrier_wait(CHUNK_DONE(left.stage), left.parity);
    fetch_left(p, at, chunk + SF_LEFT_STAGES, left.stage);
    if (chunk % 2 == 0) continue;
    fetch_right(p, at, chunk - 1 + 2 * SF_RIGHT_STAGES, right.stage);
    advance(&right, SF_RIGHT_STAGES);
  }
}

/* The sorters. */

/* Of a row's 16 bytes in a stage. */
SF_INLINE u32 piece_place(u32 row, u32 piece) {
  return piece / 8 * LEFT_BOX_BYTES + row * 128 + (piece % 8 ^ row % 8) * 16;
}

/* In place: word `k` of run `r`, in the order of the prologue's results, becomes word `r` of piece
 * `k`. A thread takes 8 elements: whole lanes, or else half the parts of two.
 *
 * They also wait for the weights, so that a consumer has only one mbarrier to wait for. */
SF_INLINE void sort_left(block_place at) {
  enum { ROWS = SORTERS / RUN_WORDS, BATCH = SF_HEIGHT / ROWS < 4 ? 2 : 4 };
  enum { HALVES = SF_PROLOGUE_PARTS > 4 ? 2 : 1, PARTS = SF_PROLOGUE_PARTS / HALVES };
  enum { RUN_PIECES = RUN_WORDS / 4, PAIRS = 4 / PARTS };
  const u32 row = (u32)SF_THREAD_X % SORTERS / RUN_WORDS, piece = (u32)SF_THREAD_X % RUN_WORDS;
  const u32 half = piece % HALVES, first_pair = piece % RUN_PIECES / HALVES * PAIRS;
  u32 from[HALVES], to[4];
  SF_EACH(HALVES) from[k] = piece_place(row, piece - half + k) + 8 * half;
  SF_EACH(4) {
    const u32 word = (half * PARTS + k / PAIRS) * SF_PROLOGUE_LANES / 2 + first_pair + k % PAIRS;
    to[k] = piece_place(row, word) + piece / RUN_PIECES * 4;
  }
  ring_place left = {0, 0}, right = {0, 0};
  SF_KEEP_LOOP
  for (i32 chunk = 0; chunk < at.chunks; chunk++, advance(&left, SF_LEFT_STAGES)) {
    sf_mbarrier_wait(LEFT_LANDED(left.stage), left.parity);
    SF_UNROLL
    for (i32 first = 0; first < SF_HEIGHT; first += BATCH * ROWS) {
      char *rows = SF_SHARED_MEMORY + LEFT(left.stage) + first * 128;
      u32 plain[BATCH][4];
      if (first && first >= at.rows) break;
      SF_UNROLL for (i32 i = 0; i < BATCH; i++) SF_EACH(HALVES)
          sf_get_shared(plain[i] + 2 * k, rows + i * ROWS * 128 + from[k], 16 / HALVES);
      sf_sync_warp();
      SF_UNROLL for (i32 i = 0; i < BATCH; i++) SF_EACH(4) {
        const u32 pair = sf_pair_by_parts(plain[i], k, PARTS, 2 * PAIRS, SF_CROSSES_LANES);
        sf_put_shared(rows + i * ROWS * 128 + to[k], &pair, 4);
      }
    }
    sf_publish_mbarriers();
    if (chunk % 2 == 0) sf_mbarrier_wait(RIGHT_LANDED(right.stage), right.parity);
    if (chunk % 2) advance(&right, SF_RIGHT_STAGES);
    sf_mbarrier_arrive(CHUNK_READY(left.stage));
  }
}

/* The consumers. */

typedef f32 block_sums[SF_HEIGHT / 2];
typedef u32 run_scalars[2][SF_RUN_SCALARS + 1];

/* A thread has two columns, which are 8 apart. */
typedef struct {
  i32 plane, line; /* of the first, in the block */
  i32 columns[2];  /* as the prologue counts them; one past the edge repeats the last */
} own_columns;

/* The quads that read shared memory together are four lines apart, which is half the banks. */
SF_INLINE own_columns find_columns(const sf_unpacking_params *p, block_place at) {
  const u32 warp = sf_uniform((u32)SF_THREAD_X % CONSUMERS / 32);
  own_columns own = {(i32)(warp * 16 / SF_TILE_COLUMNS),
                     (i32)(warp * 16 + LANE / 8 + LANE / 4 % 2 * 4)};
  SF_EACH(2)
  own.columns[k] = p->first_columns[own.plane] +
                   sf_minimum_i32(at.column + own.line % SF_TILE_COLUMNS + 8 * k, p->columns - 1);
  return own;
}

SF_INLINE b8 unpack(const unpacking_params *all, own_columns own, i32 run, i32 pass,
                    u32 (*packed)[4], run_scalars scalars, u32 (*pairs)[RUN_WORDS]) {
  b8 may_hurry = 1;
  if (SF_IS_RAGGED) run = sf_minimum_i32(run, all->loop.runs - 1);
  SF_EACH(2)
  may_hurry &= sf_unpack_run(all->unpack[SF_PLANES > 1 ? own.plane : 0], own.columns[k], run,
                             packed ? packed[k] : 0, scalars[k], pass, pairs[k]);
  return may_hurry;
}

SF_INLINE b8 pass_over(const unpacking_params *all, own_columns own, i32 run, i32 pass,
                       run_scalars scalars) {
  u32 unused[2][RUN_WORDS];
  return unpack(all, own, run, pass, 0, scalars, unused);
}

/* Else a miss would stall every warp, for as long as the weights that are queued before it take. */
SF_INLINE void prefetch_scalars(const unpacking_params *all, block_place at, own_columns own) {
  enum { STRIDE = 16 }; /* runs, whose scalars seldom fill a sector */
  const i32 first = at.first_chunk * SF_CHUNK_RUNS;
  const i32 end = sf_minimum_i32(first + at.chunks * SF_CHUNK_RUNS, all->loop.runs);
  run_scalars unused = {{0}};
  SF_KEEP_LOOP
  for (i32 run = first + LANE % 4 * STRIDE; run < end; run += 4 * STRIDE)
    pass_over(all, own, run, SF_PREFETCH_PASS, unused);
}

SF_INLINE void add_chunk(block_sums sums, u32 (*pairs)[RUN_WORDS], u32 left) {
  SF_EACH(2 * RUN_WORDS) SF_PIN_PAIR(pairs[k % 2][k / 2]);
  sf_wgmma_fence();
  SF_UNROLL
  for (i32 word = 0; word < RUN_WORDS; word += 2) {
    u32 fragment[4];
    SF_EACH(4) fragment[k] = pairs[k % 2][word + k / 2];
    SF_WGMMA_PAIRS_OF(WGMMA_TYPE, SF_HEIGHT, sums, fragment,
                      sf_describe_operand(left, 0) + (word / 8 * LEFT_BOX_BYTES >> 4) + word % 8,
                      0);
  }
  sf_wgmma_commit();
  SF_WGMMA_WAIT(0);
}

SF_INLINE void consume(const unpacking_params *all, block_place at, own_columns own, i32 run,
                       run_scalars next, block_sums sums) {
  const u32 own_place = own.line * 128 + (LANE % 4 ^ own.line % 8) * 16;
  ring_place left = {0, 0}, right = {0, 0};
  SF_KEEP_LOOP
  for (i32 chunk = 0; chunk < at.chunks; chunk += 2, advance(&right, SF_RIGHT_STAGES)) {
    SF_UNROLL
    for (i32 step = 0; step < 2; step++, run += SF_CHUNK_RUNS) {
      run_scalars scalars;
      u32 packed[2][4], pairs[2][RUN_WORDS];
      SF_EACH(2 * SF_RUN_SCALARS) scalars[k % 2][k / 2] = next[k % 2][k / 2];
      if (SF_RUN_SCALARS && (!step || chunk + 2 < at.chunks))
        pass_over(all, own, run + SF_CHUNK_RUNS, SF_AHEAD_PASS, next);
      const b8 may_hurry = SF_HAS_QUICK_PASS &&
                           sf_holds_in_all_lanes(pass_over(all, own, run, SF_PLAIN_PASS, scalars));
      sf_mbarrier_wait(CHUNK_READY(left.stage), left.parity);
      SF_EACH(2)
      sf_get_shared(packed[k],
                    SF_SHARED_MEMORY + RIGHT(right.stage) + (own_place ^ 64 * step) + k * 8 * 128,
                    16);
      if (may_hurry)
        unpack(all, own, run, SF_QUICK_PASS, packed, scalars, pairs);
      else
        unpack(all, own, run, SF_PLAIN_PASS, packed, scalars, pairs);
      if (SF_IS_RAGGED && run >= all->loop.runs) SF_EACH(2 * RUN_WORDS) pairs[k % 2][k / 2] = 0;
      add_chunk(sums, pairs, LEFT(left.stage));
      sf_mbarrier_arrive(CHUNK_DONE(left.stage));
      advance(&left, SF_LEFT_STAGES);
    }
  }
  SF_EACH(SF_HEIGHT / 2) SF_PIN(sums[k]);
}

/* Finishing. The blocks of a cluster take the tiles in turn. */

/* Partial sums stay in the order of the registers: a thread has two rows of a tile. */
SF_INLINE void send_sums(const sf_unpacking_params *p, block_place at, block_sums sums) {
  i64 *to = PARTIAL_SUMS(at.split) + SF_THREAD_X;
  i32 block = 0;
  SF_UNROLL
  for (i32 tile = 0; tile < TILES; tile++) {
    if (tile && tile * SF_TILE_ROWS >= at.rows) return;
    SF_EACH(2) {
      const f32 *two = sums + 4 * tile + 2 * k;
      sf_send_i64(to + k * CONSUMERS, (u64)sf_u32_bits_f32(two[1]) << 32 | sf_u32_bits_f32(two[0]),
                  block, 0);
    }
    if (++block == p->splits.value) block = 0, to += p->splits.value * 2 * CONSUMERS;
  }
}

SF_INLINE void round_sums(own_columns own, const f32 *sums, const f32 *biases, i32 tile) {
  sf_result *to = (sf_result *)(SF_SHARED_MEMORY + TILE(tile)) + own.line % SF_TILE_COLUMNS +
                  (own.plane * SF_TILE_ROWS + LANE % 4 * 2) * SF_TILE_PITCH;
  SF_EACH(4) to[k % 2 * SF_TILE_PITCH + k / 2 * 8] = SF_ROUND(sums[k] + biases[k / 2]);
}

SF_INLINE void add_up_tile(const sf_unpacking_params *p, own_columns own, const f32 *biases,
                           i32 tile) {
  const i64 *from = PARTIAL_SUMS(tile * p->splits.value) + SF_THREAD_X;
  f32 sums[4] = {0};
  SF_KEEP_LOOP
  for (i32 source = 0; source < p->splits.value; source++) SF_EACH(2) {
      u32 words[2];
      sf_get_shared(words, from + (2 * source + k) * CONSUMERS, 8);
      sums[2 * k] += sf_f32_bits_u32(words[0]), sums[2 * k + 1] += sf_f32_bits_u32(words[1]);
    }
  round_sums(own, sums, biases, tile);
}

SF_KERNEL(SF_UNPACKING_THREADS, 1)
void SF_ENTRY_0(const SF_GRID_CONSTANT unpacking_params all, const i64 first_block) {
  const sf_unpacking_params *p = &all.loop;
  const i32 warp = sf_uniform(SF_THREAD_X / 32);
  const b8 is_consumer = warp < CONSUMERS / 32, produces = warp == (CONSUMERS + SORTERS) / 32;
  const block_place at = locate(p);
  const own_columns own = find_columns(p, at);
  const i32 first_run = at.first_chunk * SF_CHUNK_RUNS + LANE % 4;
  run_scalars scalars = {{0}};
  if (produces && sf_is_elected()) prepare_to_produce(p, at);
  sf_barrier();

  block_sums sums;
  f32 biases[2] = {0};
  if (is_consumer) {
    sf_result given[2] = {0};
    if (!p->fetches_early) sf_follow_earlier_launch(first_block);
    if (SF_RUN_SCALARS) pass_over(&all, own, first_run, SF_AHEAD_PASS, scalars);
    if (SF_RUN_SCALARS) prefetch_scalars(&all, at, own);
    if (p->fetches_early) sf_follow_earlier_launch(first_block);
    if (SF_HAS_BIAS >> own.plane & 1) SF_EACH(2)
    given[k] =
        ((const sf_result *)p->biases[own.plane])[own.columns[k] - p->first_columns[own.plane]];
    SF_EACH(SF_HEIGHT / 2) sums[k] = 0;
    SF_EACH(SF_HEIGHT / 2) SF_PIN(sums[k]);
    consume(&all, at, own, first_run, scalars, sums);
    SF_EACH(2) biases[k] = SF_WIDEN_RESULT(given[k]);
  } else if (!produces) {
    sf_follow_earlier_launch(first_block);
    sort_left(at);
  } else {
    if (sf_is_elected()) produce(p, at, first_block);
    sf_sync_warp();
  }

  const i32 live_tiles = (u32)(at.rows + SF_TILE_ROWS - 1) / SF_TILE_ROWS;
  const i32 tiles = SF_QUOTIENT(live_tiles + p->splits.value - 1 - at.split, p->splits);
  if (p->splits.value == 1) {
    sf_barrier();
    if (is_consumer) SF_EACH(TILES) round_sums(own, sums + 4 * k, biases, k);
  } else {
    sf_open_mailboxes(1);
    sf_cluster_wait();
    if (is_consumer) send_sums(p, at, sums);
    sf_receive(0, tiles * p->splits.value * CONSUMERS * 16, 0);
    SF_KEEP_LOOP
    for (i32 tile = 0; is_consumer && tile < tiles; tile++) add_up_tile(p, own, biases, tile);
  }
  sf_barrier();
  SF_KEEP_LOOP
  for (i32 tile = warp / 4; !produces && tile < tiles; tile += 3) {
    const i32 down = (u32)at.row / SF_TILE_ROWS + tile * p->splits.value + at.split;
    sf_finish_tile(all.finish, down * p->across + (u32)at.column / SF_TILE_COLUMNS, TILE(tile),
                   (u32)SF_THREAD_X % SF_FINISHERS);
  }
  sf_outlast_earlier_launch(first_block);
}
