/* wgmma_loop.cuh: Hopper's main loop. Each block stays for many jobs, and its warps have roles.
 *
 * One thread, the producer, keeps a ring of stages full through the copy engine. Two warpgroups,
 * the consumers, multiply from it, either one above the other from the same stages, or taking turns
 * with whole jobs. Each leaves its tile in a slot of its own, where helper warps finish it while
 * the tensor cores go on. If the depth is split, the consumers store partial sums instead, and a
 * second kernel finishes. */

#define STACKED (SF_TAKES_TURNS ? 1 : SF_CONSUMERS) /* the consumers that read a stage */
#define WIDTH (SF_RIGHT_BOXES * SF_BOX_LINES)
#define HEIGHT (SF_LEFT_BOXES * SF_BOX_LINES)
#define PLANE_WIDTH (WIDTH / SF_PLANES)
#define BOX_DEPTH (SF_BOX_DEPTH_BYTES / (i32)sizeof(sf_operand))
#define STEPS 4 /* instructions along a box's depth */
#define IS_TRANSPOSED(map) (SF_TRANSPOSED_MAPS >> (map)&1)
#define IS_SUMMED (SF_COMBINATION == SF_SUMMED)
#define STAGES_BIAS ((SF_HAS_BIAS || SF_HAS_SCALES) && !SF_SPLITS_DEPTH)
#define GROUPS_ROWS (SF_GROUPING == SF_GROUPED_ROWS)

#define RIGHT_OFFSET (STACKED * SF_LEFT_BOXES * SF_BOX_BYTES)
#define STAGE_BYTES (RIGHT_OFFSET + SF_RIGHT_BOXES * SF_BOX_BYTES)
#define ROW_BYTES (SF_TILE_PITCH * (i32)sizeof(sf_result))
#define SLOT_BYTES (SF_PLANES * SF_TILE_ROWS * ROW_BYTES)

/* Shared memory: the stages, the mbarriers, the slots, and either the groups or, for each slot, a
 * bias and the columns' scales. */
#define STAGE_FULL(stage) (SF_STAGES * STAGE_BYTES + 8 * (stage))
#define STAGE_EMPTY(stage) STAGE_FULL(SF_STAGES + (stage))
#define SLOT_FULL(consumer) STAGE_EMPTY(SF_STAGES + (consumer))
#define SLOT_EMPTY(consumer) SLOT_FULL(SF_CONSUMERS + (consumer))
#define TURN(consumer) SLOT_EMPTY(SF_CONSUMERS + (consumer))
#define SLOT(consumer) (STAGE_FULL(0) + SF_BARRIER_BYTES + (consumer)*SLOT_BYTES)
#define BIAS(consumer) ((f32 *)(SF_SHARED_MEMORY + SLOT(SF_CONSUMERS)) + (consumer)*WIDTH)
#define COLUMN_SCALES(consumer) BIAS(SF_CONSUMERS + (consumer))
#define GROUP_TABLE ((sf_group_table *)BIAS(0))

/* Warps: the helpers, the producer's, and the consumers'. A team finishes one tile. */
#define TEAM (SF_FINISHERS / 32)
#define HAS_TWO_TEAMS (SF_HELPERS == 2 * TEAM)
#define HELPING_GROUPS (SF_HELPERS / 4 + 1)
#define GROUPS (HELPING_GROUPS + SF_CONSUMERS)
#define LANE (SF_THREAD_X & 31)

/* ptxas refuses 256 columns in a block whose threads start with under 154 registers. */
#if SF_RIGHT_BOXES == 4 && GROUPS == 3 && !SF_PROMOTES
#define WGMMA_WIDTH 256
#elif SF_RIGHT_BOXES >= 2
#define WGMMA_WIDTH 128
#else
#define WGMMA_WIDTH 64
#endif

#if defined(SF_OPERAND_bf16)
#define WGMMA_TYPE bf16
#elif defined(SF_OPERAND_f16)
#define WGMMA_TYPE f16
#elif defined(SF_OPERAND_i8)
#define WGMMA_TYPE i8
#elif SF_HAS_SCALES
#define WGMMA_TYPE float8
#else
#define WGMMA_TYPE f32
#endif

#ifdef SF_OPERAND_i8
#define BITS_OF(sum) ((u32)(sum))
#define SUM_OF(bits) ((i32)(bits))
#else
#define BITS_OF sf_u32_bits_f32
#define SUM_OF sf_f32_bits_u32
#endif

/* Where the block starts with too few registers for the sums, the other warps give some up. */
#define MOVES_REGISTERS (SF_LEFT_BOXES * SF_RIGHT_BOXES == 4 && (GROUPS > 3 || SF_PROMOTES))
#define CONSUMER_REGISTERS (SF_PROMOTES ? 216 : 160)
#define HELPER_REGISTERS (SF_PROMOTES ? 72 : 64)
#define PRODUCER_REGISTERS 32

typedef struct {
  sf_wgmma_params loop;
  sf_finish_params finish;
} wgmma_params;

typedef struct {
  i32 split, batch, row, column; /* the last two are where the block's part begins */
  i32 end_row;
  i32 first_depth, end_depth; /* only with groups, of which `batch` is the number */
} job_place;

typedef struct {
  u32 stage, parity;
  b8 has_come_round;
} ring_place;

typedef sf_sum tile_sums[SF_LEFT_BOXES][WIDTH / 2];

/* Leaves the remainder. */
SF_INLINE i32 divide(i32 *n, sf_job_divisor by) {
  i32 whole = SF_QUOTIENT(*n, by);
  *n -= whole * by.value;
  return whole;
}

SF_INLINE i32 job_rows(const sf_wgmma_params *p) {
  return GROUP_TABLE->first_job_rows[p->groups.count + 1];
}

SF_INLINE i32 job_count(const sf_wgmma_params *p) {
  return GROUPS_ROWS ? job_rows(p) * p->column_tiles : p->jobs;
}

/* A wave may go backwards, so that the blocks with the last jobs of one get the first of the next.
 * Those at the very end are often short. */
SF_INLINE i32 job_in(const sf_wgmma_params *p, i32 wave) {
  const i32 blocks = p->blocks.value;
  return wave * blocks + (wave & p->odd_waves_turn ? blocks - 1 - SF_BLOCK : SF_BLOCK);
}

/* The rows past the last group have no depth, which makes them 0. */
SF_INLINE job_place locate_in_groups(const sf_wgmma_params *p, i32 job) {
  const i32 *firsts = GROUP_TABLE->first_job_rows;
  const i32 top = divide(&job, p->jobs_per_band) * p->band_height.value;
  const u32 height = sf_minimum_i32(job_rows(p) - top, p->band_height.value);
  const i32 down = top + job % height;
  const sf_tile_groups by_job_rows = {firsts + 1, 1, p->groups.count};
  job_place at = {0, (i32)sf_group_at(by_job_rows, down)};
  at.row = GROUP_TABLE->starts[at.batch] + (down - firsts[at.batch]) * STACKED * HEIGHT;
  at.end_row = GROUP_TABLE->starts[at.batch + 1];
  at.column = job / height * PLANE_WIDTH;
  at.end_depth = down < firsts[p->groups.count] ? p->depths[0] : 0;
  return at;
}

SF_INLINE job_place locate(const sf_wgmma_params *p, i32 job) {
  if (GROUPS_ROWS) return locate_in_groups(p, job);
  job_place at;
  at.split = SF_SPLITS_DEPTH ? divide(&job, p->jobs_per_split) : 0;
  at.batch = divide(&job, p->jobs_per_batch);
  i32 band = divide(&job, p->jobs_per_band);
  i32 across = divide(&job, band == p->last_band ? p->last_band_height : p->band_height);
  i32 down = band * p->band_height.value + job;
  at.row = down * STACKED * HEIGHT;
  at.column = across * PLANE_WIDTH;
  at.end_row = p->rows;
  at.first_depth = SF_GROUPING ? GROUP_TABLE->starts[at.batch] : 0;
  at.end_depth = SF_GROUPING ? GROUP_TABLE->starts[at.batch + 1] : 0;
  return at;
}

SF_INLINE job_place locate_tile(const sf_wgmma_params *p, i32 job, i32 consumer) {
  job_place at = locate(p, job);
  if (!SF_TAKES_TURNS) at.row += consumer * HEIGHT;
  return at;
}

/* Where a split's share of a product's depth begins, counted in boxes. */
SF_INLINE i32 split_start(const sf_wgmma_params *p, i32 product, i32 split) {
  i32 boxes = (u32)(p->depths[product] + BOX_DEPTH - 1) / BOX_DEPTH;
  return SF_SPLITS_DEPTH ? SF_QUOTIENT(boxes * split, p->splits) : boxes * split;
}

SF_INLINE void advance(ring_place *ring) {
  if (++ring->stage == SF_STAGES) ring->stage = 0, ring->parity ^= 1, ring->has_come_round = 1;
}

/* The producer. */

/* How many of a plane's lines in a stage are fetched. The rest are left as they were, because the
 * copy engine is slow to make up lines beyond the edge. */
SF_INLINE i32 live_lines(const sf_wgmma_params *p, i32 map, job_place at) {
  if (GROUPS_ROWS && map == 0) return STACKED * HEIGHT;
  i32 lines = map % 2 ? sf_minimum_i32(p->columns - at.column, PLANE_WIDTH)
                      : sf_minimum_i32(p->rows - at.row, STACKED * HEIGHT);
  return IS_TRANSPOSED(map) ? (lines + SF_BOX_LINES - 1) & -SF_BOX_LINES : lines;
}

SF_INLINE void fetch_plane(const sf_wgmma_params *p, i32 map, job_place at, i32 lines, i32 depth,
                           u32 place, u32 full) {
  const i32 most = map % 2 ? PLANE_WIDTH : STACKED * HEIGHT, line = map % 2 ? at.column : at.row;
  i32 batch = p->batched_maps >> map & 1 ? at.batch : 0;
  if (SF_GROUPING == SF_GROUPED_DEPTH) { /* see as_sliding_window in runtime/tiles/wgmma.c */
    batch = sf_minimum_i32(depth + BOX_DEPTH, at.end_depth);
    depth += BOX_DEPTH - batch;
  }
  if (!IS_TRANSPOSED(map))
    sf_copy_box(place, &p->maps[map][lines < most], depth, line, batch, full);
  else
    SF_EACH(most / SF_BOX_LINES) {
      if (k && k * SF_BOX_LINES >= lines) return;
      sf_copy_box(place + k * SF_BOX_BYTES, p->maps[map], line + k * SF_BOX_LINES, depth, batch,
                  full);
    }
}

/* Weights that no kernel writes can start to fill the ring before the launch before has ended. */
typedef enum { FETCH_ALL, FETCH_EARLY, FETCH_REST } fetch_kind;

SF_INLINE void fetch_product(const sf_wgmma_params *p, i32 product, job_place at, fetch_kind kind,
                             ring_place *ring) {
  const i32 rows = live_lines(p, 2 * product, at), columns = live_lines(p, 2 * product + 1, at);
  const i32 first = SF_GROUPING ? at.first_depth : split_start(p, product, at.split) * BOX_DEPTH;
  const i32 end = SF_GROUPING ? at.end_depth : split_start(p, product, at.split + 1) * BOX_DEPTH;
  SF_KEEP_LOOP
  for (i32 depth = first; depth < end; depth += BOX_DEPTH) {
    const u32 place = ring->stage * STAGE_BYTES, full = STAGE_FULL(ring->stage);
    if (kind == FETCH_EARLY && ring->has_come_round) return;
    if (kind != FETCH_EARLY) sf_mbarrier_wait(STAGE_EMPTY(ring->stage), ring->parity ^ 1);
    const b8 has_right = ring->has_come_round ? p->keeps_right : kind == FETCH_REST;
    if (ring->has_come_round || kind != FETCH_REST)
      sf_mbarrier_expect(full, (rows + (has_right ? 0 : SF_PLANES * columns)) * SF_BOX_DEPTH_BYTES);
    if (!has_right) SF_EACH(SF_PLANES)
    fetch_plane(p, 2 * (product + k) + 1, at, columns, depth,
                place + RIGHT_OFFSET + k * PLANE_WIDTH * SF_BOX_DEPTH_BYTES, full);
    if (kind != FETCH_EARLY) fetch_plane(p, 2 * product, at, rows, depth, place, full);
    advance(ring);
  }
}

SF_INLINE void fetch_job(const sf_wgmma_params *p, i32 job, fetch_kind kind, ring_place *ring) {
  const job_place at = locate(p, job);
  if (IS_SUMMED) fetch_product(p, 1, at, kind, ring);
  fetch_product(p, 0, at, kind, ring);
}

SF_INLINE void open_mbarriers(void) {
  const i32 finishers = HAS_TWO_TEAMS ? SF_FINISHERS : 32 * SF_HELPERS;
  SF_EACH(SF_STAGES) {
    sf_mbarrier_init(STAGE_FULL(k), 1);
    sf_mbarrier_init(STAGE_EMPTY(k), 4 * STACKED);
  }
  SF_EACH(SF_CONSUMERS) {
    sf_mbarrier_init(SLOT_FULL(k), 128);
    sf_mbarrier_init(SLOT_EMPTY(k), finishers + 128 * STAGES_BIAS);
    sf_mbarrier_init(TURN(k), 4);
  }
  sf_publish_mbarriers();
}

/* All that the producer can do before the launch before has ended. */
SF_INLINE void prepare_to_produce(const sf_wgmma_params *p) {
  ring_place ring = {0, 0};
  SF_EACH(4) if (k < 2 || IS_SUMMED || (k == 3 && SF_PLANES > 1)) sf_prefetch_map(p->maps[k]);
  open_mbarriers();
  if (!SF_GROUPING && p->fetches_early) fetch_job(p, SF_BLOCK, FETCH_EARLY, &ring);
}

SF_INLINE void produce(const sf_wgmma_params *p) {
  ring_place ring = {0, 0};
  SF_KEEP_LOOP
  for (i32 wave = 0; job_in(p, wave) < job_count(p); wave++)
    fetch_job(p, job_in(p, wave), p->fetches_early && !wave ? FETCH_REST : FETCH_ALL, &ring);
}

/* Finishing. */

#if GROUPS_ROWS
#define ROW_WINDOW(at) , (at).row, (at).end_row
#else
#define ROW_WINDOW(at)
#endif

/* The block's tiles are numbered in order, and the consumers have every other one. */
SF_INLINE i32 block_tiles(const sf_wgmma_params *p) {
  const i32 whole_waves = SF_QUOTIENT(job_count(p), p->blocks);
  return (whole_waves + (job_in(p, whole_waves) < job_count(p))) * STACKED;
}

/* The helpers leave each consumer its last tile, as it has nothing else to do by then. The epilogue
 * has no barrier, so any warp can stand for any of its four parts; three helpers take them in turn.
 *
 * The warp's number is asked for afresh. Where each role set these values in its own branch, ptxas
 * (seen with CUDA 13.0) read a register for its old value after it had been given the new one. */
SF_INLINE void finish_tiles(const wgmma_params *all) {
  const sf_wgmma_params *p = &all->loop;
  const i32 warp = sf_uniform(SF_THREAD_X / 32), helped = block_tiles(p) - SF_CONSUMERS;
  const b8 is_helper = warp < SF_HELPERS;
  i32 tile = is_helper ? warp / TEAM : helped + ((helped ^ (warp / 4 - HELPING_GROUPS)) & 1);
  i32 part = warp & (TEAM - 1);
  const i32 end = is_helper ? helped : tile + 1, stride = is_helper ? SF_HELPERS : TEAM;
  if (!is_helper && warp % 4 >= TEAM) return;
  SF_KEEP_LOOP
  for (; tile < end; tile += 1 + HAS_TWO_TEAMS) {
    const i32 consumer = tile & 1;
    job_place at = locate_tile(p, job_in(p, (u32)tile / STACKED), consumer);
    u32 number = (u32)at.column / PLANE_WIDTH;
    if (!GROUPS_ROWS) number += (at.batch * p->row_tiles + (u32)at.row / HEIGHT) * p->column_tiles;
    sf_mbarrier_wait(SLOT_FULL(consumer), tile >> 1 & 1);
    SF_KEEP_LOOP
    do {
      if (SF_TAKES_TURNS || at.row < at.end_row)
        sf_finish_tile(all->finish, number, SLOT(consumer),
                       (part & (TEAM - 1)) * 32 + LANE ROW_WINDOW(at));
    } while (!HAS_TWO_TEAMS && (part += stride) < TEAM);
    if (!HAS_TWO_TEAMS) part -= TEAM;
    sf_mbarrier_arrive(SLOT_EMPTY(consumer));
  }
}

/* The consumers. */

#define SUM_COUNT (SF_LEFT_BOXES * WIDTH / 2)
#define SUM(k) sums[(k) / (WIDTH / 2)][(k) % (WIDTH / 2)]

SF_INLINE void release(u32 stage) {
  if (LANE == 0) sf_mbarrier_arrive(STAGE_EMPTY(stage));
}

SF_INLINE u64 describe_step(u32 place, i32 map, i32 step) {
  i32 step_bytes = IS_TRANSPOSED(map) ? SF_BOX_BYTES / STEPS : SF_BOX_DEPTH_BYTES / STEPS;
  return sf_describe_operand(place, SF_BOX_BYTES) + step * (step_bytes >> 4);
}

SF_INLINE void start_step(tile_sums sums, i32 product, u32 left, u32 right, i32 step, b8 adds) {
  SF_EACH(SF_LEFT_BOXES * WIDTH / WGMMA_WIDTH) {
    const i32 box = k * WGMMA_WIDTH / WIDTH, column = k * WGMMA_WIDTH % WIDTH;
    sf_sum *own = sums[box] + column / 2;
    u64 a = describe_step(left, 2 * product, step) + box * (SF_BOX_BYTES >> 4);
    u64 b = describe_step(right, 2 * product + 1, step) + column * (SF_BOX_DEPTH_BYTES >> 4);
    if (product)
      SF_WGMMA(WGMMA_TYPE, WGMMA_WIDTH, own, a, b, adds, IS_TRANSPOSED(2), IS_TRANSPOSED(3));
    else
      SF_WGMMA(WGMMA_TYPE, WGMMA_WIDTH, own, a, b, adds, IS_TRANSPOSED(0), IS_TRANSPOSED(1));
  }
}

SF_INLINE void await_turn(i32 consumer, u32 parity) {
  sf_mbarrier_wait(TURN(consumer), parity ^ !consumer);
}

SF_INLINE void end_turn(i32 consumer) {
  sf_sync_warp();
  if (LANE == 0) sf_mbarrier_arrive(TURN(consumer ^ 1));
}

/* Takes at least one stage, and releases each once the next one's products are under way. Returns
 * the last, which is still being read. */
SF_INLINE u32 start_product(tile_sums sums, i32 product, i32 boxes, b8 adds, i32 consumer,
                            u32 parity, ring_place *ring) {
  const i32 first_in_turn = boxes > SF_BOXES_IN_TURN ? boxes - SF_BOXES_IN_TURN : 0;
  u32 held = 0;
  i32 box = 0;
  SF_KEEP_LOOP
  do {
    u32 place = ring->stage * STAGE_BYTES;
    u32 left = place + (SF_TAKES_TURNS ? 0 : consumer * SF_LEFT_BOXES * SF_BOX_BYTES);
    sf_mbarrier_wait(STAGE_FULL(ring->stage), ring->parity);
    if (SF_BOXES_IN_TURN && !product && box == first_in_turn) await_turn(consumer, parity);
    sf_wgmma_fence();
    SF_UNROLL
    for (i32 step = 0; step < (product ? SF_SECOND_STEPS : STEPS); step++)
      start_step(sums, product, left, place + RIGHT_OFFSET, step, adds || box || step);
    sf_wgmma_commit();
    if ((SF_TAKES_TURNS || SF_BOXES_IN_TURN) && !product && box == boxes - 1) end_turn(consumer);
    SF_WGMMA_WAIT(1);
    if (box) release(held);
    held = ring->stage;
    advance(ring);
  } while (++box < boxes);
  return held;
}

SF_INLINE void end_product(tile_sums sums, u32 held) {
  SF_WGMMA_WAIT(0);
  SF_EACH(SUM_COUNT) SF_PIN(SUM(k));
  release(held);
}

SF_INLINE i32 boxes_of(const sf_wgmma_params *p, i32 product, job_place at) {
  if (SF_GROUPING)
    return sf_uniform((u32)(at.end_depth - at.first_depth + BOX_DEPTH - 1) / BOX_DEPTH);
  return split_start(p, product, at.split + 1) - split_start(p, product, at.split);
}

SF_INLINE sf_result bias_at(const sf_wgmma_params *p, i32 plane, i32 column) {
  if (!(SF_HAS_BIAS >> plane & 1) || column >= p->columns) return 0;
  return ((const sf_result *)p->biases[plane])[column];
}

/* A thread's share of a tile's bias and scales. */
#define OWN_COLUMN (SF_THREAD_X & (WIDTH - 1) & 127)
#define OWN_COLUMNS ((WIDTH + 127) / 128)
typedef struct {
  sf_result biases[OWN_COLUMNS];
  f32 scales[OWN_COLUMNS];
} column_terms;

SF_INLINE column_terms fetch_bias(const sf_wgmma_params *p, i32 first) {
  column_terms terms;
  SF_EACH(OWN_COLUMNS) {
    const u32 own = OWN_COLUMN + 128 * k;
    terms.biases[k] = bias_at(p, own / PLANE_WIDTH, first + own % PLANE_WIDTH);
    terms.scales[k] = sf_scale_of(p->column_scales, first + own, p->columns);
  }
  return terms;
}

/* Lays them beside the slot, in the order that fill_slot reads. The slot counts as empty only once
 * that is done. */
SF_INLINE void stage_bias(column_terms terms, i32 consumer, u32 parity) {
  const u32 own = OWN_COLUMN, position = (own & ~14) | (own & 6) << 1 | (own & 8) >> 2;
  sf_mbarrier_wait(SLOT_FULL(consumer), parity ^ 1);
  if ((SF_THREAD_X & 127) < WIDTH) SF_EACH(OWN_COLUMNS) {
      if (SF_HAS_BIAS) BIAS(consumer)[position + 128 * k] = SF_WIDEN_RESULT(terms.biases[k]);
      if (SF_HAS_SCALES) COLUMN_SCALES(consumer)[position + 128 * k] = terms.scales[k];
    }
  sf_mbarrier_arrive(SLOT_EMPTY(consumer));
}

/* Tensor cores keep a sum of 8-bit floats in about 14 bits, so here they sum only one box. There
 * are registers for 128 columns of such sums. */
SF_INLINE void promote_boxes(tile_sums sums, i32 boxes, i32 consumer, ring_place *ring) {
  SF_EACH(SUM_COUNT) SUM(k) = 0;
  SF_KEEP_LOOP
  do {
    const u32 place = ring->stage * STAGE_BYTES, left = place + consumer * SF_BOX_BYTES;
    sf_mbarrier_wait(STAGE_FULL(ring->stage), ring->parity);
    SF_UNROLL
    for (i32 column = 0; column < WIDTH; column += WGMMA_WIDTH) {
      const u32 right = place + RIGHT_OFFSET + column * SF_BOX_DEPTH_BYTES;
      sf_sum of_box[WGMMA_WIDTH / 2];
      sf_wgmma_fence();
      SF_EACH(STEPS)
      SF_WGMMA(WGMMA_TYPE, WGMMA_WIDTH, of_box, describe_step(left, 0, k),
               describe_step(right, 1, k), k, 0, 0);
      sf_wgmma_commit();
      SF_WGMMA_WAIT(0);
      SF_EACH(WGMMA_WIDTH / 2) SF_PIN(of_box[k]);
      if (column + WGMMA_WIDTH == WIDTH) release(ring->stage);
      SF_EACH(WGMMA_WIDTH / 2) sums[0][column / 2 + k] += of_box[k];
      SF_EACH(WGMMA_WIDTH / 2) SF_PIN(sums[0][column / 2 + k]);
    }
    advance(ring);
  } while (--boxes);
}

/* The second product of a sum comes first, so that its factor can be applied in place. */
SF_INLINE u32 start_tile(const sf_wgmma_params *p, tile_sums sums, job_place at, i32 consumer,
                         u32 parity, ring_place *ring) {
  b8 has_second = IS_SUMMED && (!SF_SPLITS_DEPTH || boxes_of(p, 1, at));
  if (has_second) {
    end_product(sums, start_product(sums, 1, boxes_of(p, 1, at), 0, consumer, parity, ring));
    SF_EACH(SUM_COUNT) SUM(k) *= p->factor;
    SF_EACH(SUM_COUNT) SF_PIN(SUM(k));
  }
  return start_product(sums, 0, boxes_of(p, 0, at), has_second, consumer, parity, ring);
}

SF_INLINE i32 stages_of(const sf_wgmma_params *p, job_place at) {
  return boxes_of(p, 0, at) + (IS_SUMMED ? boxes_of(p, 1, at) : 0);
}

/* All jobs are equally deep where the consumers have their own. */
SF_INLINE void skip_job(const sf_wgmma_params *p, job_place at, ring_place *ring) {
  u32 stages = ring->stage + stages_of(p, at);
  ring->stage = stages % SF_STAGES;
  ring->parity ^= stages / SF_STAGES % 2;
}

SF_INLINE u32 round_pair(f32 low, f32 high) {
#ifdef SF_RESULT_f16
  return sf_pack_f16(low, high);
#else
  return sf_pack_bf16(low, high);
#endif
}

#define WORST_BITS (SF_EXTREME == SF_KEEPS_LARGEST ? 0xff800000U : 0x7f800000U)

SF_INLINE f32 extreme_of(f32 a, f32 b, b8 by_bits) {
  if (by_bits) return sf_larger_by_bits(a, b);
  return SF_EXTREME == SF_KEEPS_LARGEST ? sf_maximum_f32(a, b) : sf_minimum_f32(a, b);
}

/* Of each 8 columns, a lane has two neighbours in row LANE / 4 of its warp's 16, then the two that
 * are 8 rows below. An extreme is one of the first `columns`. Returns false if it was sought
 * by its bits, and is negative. */
SF_INLINE b8 fill_slot(tile_sums sums, const f32 *row_scales, i32 consumer, i32 columns,
                       b8 by_bits) {
  b8 is_right = 1;
  const u32 warp_place = SLOT(consumer) + (u32)SF_THREAD_X % 128 / 32 * 16 * ROW_BYTES;
  const i32 ahead = 32; /* the compiler moves no load of a bias above a store */
  u32 biases[WIDTH / 16][4], scales[WIDTH / 16][4];
  f32 extremes[SF_LEFT_BOXES][8];
  SF_UNROLL
  for (i32 column = -ahead; column < WIDTH; column += 16) {
    if (SF_HAS_BIAS && column + ahead < WIDTH)
      sf_get_shared(biases[(column + ahead) / 16], BIAS(consumer) + column + ahead + LANE % 4 * 4,
                    16);
    if (SF_HAS_SCALES && column + ahead < WIDTH)
      sf_get_shared(scales[(column + ahead) / 16],
                    COLUMN_SCALES(consumer) + column + ahead + LANE % 4 * 4, 16);
    if (column < 0) continue;
    const u32 *bias = biases[column / 16], *scale = scales[column / 16];
    SF_UNROLL
    for (i32 box = 0; box < SF_LEFT_BOXES; box++) {
      u32 place = warp_place + (column / PLANE_WIDTH * HEIGHT + box * SF_BOX_LINES) * ROW_BYTES +
                  column % PLANE_WIDTH * sizeof(sf_result);
      sf_sum values[8];
      SF_EACH(8) values[k] = sums[box][column / 2 + k];
      if (SF_HAS_SCALES) SF_EACH(8)
      values[k] =
          values[k] * row_scales[2 * box + k / 2 % 2] * sf_f32_bits_u32(scale[k / 4 * 2 + k % 2]);
      if (SF_HAS_BIAS) SF_EACH(8) values[k] += sf_f32_bits_u32(bias[k / 4 * 2 + k % 2]);
#if SF_EXTREME
      SF_EACH(8) {
        const b8 exists = columns == WIDTH || column + k / 4 * 8 + k % 2 < columns - LANE % 4 * 2;
        const f32 value = exists ? values[k] : sf_f32_bits_u32(WORST_BITS);
        extremes[box][k] = column ? extreme_of(extremes[box][k], value, by_bits) : value;
      }
      if (column == WIDTH - 16) SF_EACH(2) {
          const f32 *own = extremes[box] + 2 * k;
          const f32 best = extreme_of(extreme_of(own[0], own[1], by_bits),
                                      extreme_of(own[4], own[5], by_bits), by_bits);
          const u32 pair = round_pair(best, best);
          is_right &= !by_bits || (i32)sf_u32_bits_f32(best) >= 0;
          place = warp_place + (box * SF_BOX_LINES + k * 8 + LANE / 4) * ROW_BYTES + LANE % 4 * 4;
          sf_put_shared(SF_SHARED_MEMORY + place, &pair, 4);
        }
#elif defined(SF_RESULT_f32) || defined(SF_RESULT_i32)
      SF_EACH(4) {
        u32 pair[2] = {BITS_OF(values[2 * k]), BITS_OF(values[2 * k + 1])};
        u32 offset = (k % 2 * 8 + LANE / 4) * ROW_BYTES + k / 2 * 32 + LANE % 4 * 8;
        sf_put_shared(SF_SHARED_MEMORY + place + offset, pair, 8);
      }
#else
      u32 pairs[4];
      SF_EACH(4) pairs[k] = round_pair(values[2 * k], values[2 * k + 1]);
      sf_store_matrices(place + LANE % 16 * ROW_BYTES + LANE / 16 * 16, pairs);
#endif
    }
  }
  return is_right;
}

/* Partial sums stay in the order of the registers: 16 rows by 8 columns are four for each lane. */
SF_INLINE u32 *partial_sums_at(const sf_wgmma_params *p, job_place at, i32 plane) {
  i64 strip = ((i64)at.split * p->batch + at.batch) * p->row_tiles + (u32)at.row / SF_STRIP_ROWS;
  return (u32 *)p->partial_sums +
         ((strip * SF_PLANES + plane) * p->padded_columns + at.column) * SF_STRIP_ROWS;
}

SF_INLINE void store_partial_sums(const sf_wgmma_params *p, tile_sums sums, job_place at) {
  at.row += (SF_THREAD_X & 127) / 32 * SF_STRIP_ROWS;
  SF_UNROLL
  for (i32 box = 0; box < SF_LEFT_BOXES; box++, at.row += SF_BOX_LINES) {
    if (at.row >= p->rows) return;
    SF_UNROLL
    for (i32 column = 0; column < WIDTH; column += 8) {
      u32 *to = partial_sums_at(p, at, column / PLANE_WIDTH) + column % PLANE_WIDTH * SF_STRIP_ROWS;
      u32 words[4];
      SF_EACH(4) words[k] = BITS_OF(sums[box][column / 2 + k]);
      sf_put(to + 4 * LANE, words, 16);
    }
  }
}

/* For a tile with no depth, or with no rows, which leaves the tensor cores to the other consumer.
 * Setting the sums to 0 in a branch would double their registers. */
SF_INLINE void pass_tile(const sf_wgmma_params *p, job_place at, column_terms terms, i32 consumer,
                         u32 parity, ring_place *ring) {
  const u32 zeros[4] = {0};
  SF_KEEP_LOOP
  for (i32 stages = stages_of(p, at); stages; stages--) {
    sf_mbarrier_wait(STAGE_FULL(ring->stage), ring->parity);
    sf_sync_warp();
    release(ring->stage);
    advance(ring);
  }
  if (SF_SPLITS_DEPTH) return;
  if (SF_BOXES_IN_TURN) await_turn(consumer, parity), end_turn(consumer);
  if (STAGES_BIAS) stage_bias(terms, consumer, parity);
  sf_mbarrier_wait(SLOT_EMPTY(consumer), parity);
  SF_KEEP_LOOP
  for (i32 offset = (SF_THREAD_X & 127) * 16; SF_GROUPING && offset < SLOT_BYTES;
       offset += 128 * 16)
    sf_put_shared(SF_SHARED_MEMORY + SLOT(consumer) + offset, zeros, 16);
  sf_mbarrier_arrive(SLOT_FULL(consumer));
}

/* The place of a consumer's tile, asked for in order; any will do past its last. To locate one
 * takes hundreds of cycles, so the lanes each locate one of 32. */
SF_INLINE job_place own_tile(const sf_wgmma_params *p, i32 consumer, u32 number, job_place *lanes) {
  const b8 is_by_lanes = !SF_GROUPING && !SF_SPLITS_DEPTH;
  if (!is_by_lanes || number % 32 == 0) {
    const i32 own = number + (is_by_lanes ? LANE : 0);
    const i32 job = job_in(p, SF_TAKES_TURNS ? SF_CONSUMERS * own + consumer : own);
    *lanes = locate_tile(p, SF_GROUPING && job >= job_count(p) ? 0 : job, consumer);
  }
  if (!is_by_lanes) return *lanes;
  job_place at = {0};
  at.row = sf_from_lane(lanes->row, number % 32);
  if (STAGES_BIAS || SF_EXTREME) at.column = sf_from_lane(lanes->column, number % 32);
  at.end_row = p->rows;
  return at;
}

/* What a tile needs besides its sums is worked out while the tensor cores are busy. */
SF_INLINE void consume(const sf_wgmma_params *p, i32 consumer) {
  const u32 tiles = sf_uniform((block_tiles(p) + 1 - consumer) / SF_CONSUMERS);
  ring_place ring = {0, 0};
  job_place lanes, next = own_tile(p, consumer, 0, &lanes);
  if (SF_TAKES_TURNS && consumer) skip_job(p, next, &ring);
  SF_KEEP_LOOP
  for (u32 number = 0; number < tiles; number++) {
    const u32 parity = number % 2;
    const job_place at = next;
    const column_terms terms = fetch_bias(p, at.column);
    const b8 has_no_rows = !SF_TAKES_TURNS && at.row >= at.end_row;
    if (SF_GROUPING ? sf_uniform(has_no_rows || !boxes_of(p, 0, at)) : has_no_rows) {
      pass_tile(p, at, terms, consumer, parity, &ring);
      next = own_tile(p, consumer, number + 1, &lanes);
      continue;
    }
    tile_sums sums;
    f32 row_scales[2 * SF_LEFT_BOXES];
    const i32 row = at.row + (SF_THREAD_X & 127) / 32 * 16 + LANE / 4;
    SF_EACH(2 * SF_LEFT_BOXES)
    row_scales[k] = sf_scale_of(p->row_scales, row + k / 2 * SF_BOX_LINES + k % 2 * 8, p->rows);
    if (SF_TAKES_TURNS) await_turn(consumer, parity);
    if (SF_PROMOTES) promote_boxes(sums, boxes_of(p, 0, at), consumer, &ring);
    const u32 held = SF_PROMOTES ? 0 : start_tile(p, sums, at, consumer, parity, &ring);
    next = own_tile(p, consumer, number + 1, &lanes);
    if (STAGES_BIAS) stage_bias(terms, consumer, parity);
    if (SF_EXTREME) sf_mbarrier_wait(SLOT_EMPTY(consumer), parity); /* it is seldom in use */
    if (!SF_PROMOTES) end_product(sums, held);
    if (SF_TAKES_TURNS) skip_job(p, at, &ring);
#if SF_SPLITS_DEPTH
    store_partial_sums(p, sums, at);
#else
    if (!SF_EXTREME) sf_mbarrier_wait(SLOT_EMPTY(consumer), parity);
    if (SF_EXTREME && p->columns - at.column < WIDTH)
      fill_slot(sums, row_scales, consumer, p->columns - at.column, 0);
    else if (SF_EXTREME != SF_KEEPS_LARGEST || !fill_slot(sums, row_scales, consumer, WIDTH, 1))
      fill_slot(sums, row_scales, consumer, WIDTH, 0);
    sf_mbarrier_arrive(SLOT_FULL(consumer));
#endif
  }
}

SF_KERNEL(128 * GROUPS, 1)
void SF_ENTRY_0(const SF_GRID_CONSTANT wgmma_params all, const i64 first_block) {
  const sf_wgmma_params *p = &all.loop;
  const i32 warp = sf_uniform(SF_THREAD_X / 32), consumer = warp / 4 - HELPING_GROUPS;
  if (warp == SF_HELPERS && sf_is_elected()) prepare_to_produce(p);
  sf_follow_earlier_launch(first_block);
  if (SF_GROUPING && warp == 1)
    sf_fill_group_table(GROUP_TABLE, p->groups, GROUPS_ROWS ? p->rows : p->depths[0],
                        STACKED * HEIGHT);
  sf_barrier();
  if (GROUPS_ROWS && SF_BLOCK >= job_count(p)) return sf_outlast_earlier_launch(first_block);
  /* The slots start empty. */
  if (!SF_SPLITS_DEPTH && warp < TEAM && warp < SF_HELPERS)
    SF_EACH(SF_CONSUMERS) sf_mbarrier_arrive(SLOT_EMPTY(k));
  if (consumer >= 0) {
    if (consumer >= block_tiles(p)) return;
    if (MOVES_REGISTERS) SF_RAISE_REGISTERS(CONSUMER_REGISTERS);
    consume(p, consumer);
    if (MOVES_REGISTERS) SF_LOWER_REGISTERS(HELPER_REGISTERS);
  } else if (warp >= SF_HELPERS && HAS_TWO_TEAMS) {
    if (MOVES_REGISTERS) SF_LOWER_REGISTERS(PRODUCER_REGISTERS);
    if (warp == SF_HELPERS && sf_is_elected()) produce(p);
    return sf_outlast_earlier_launch(first_block);
  } else {
    if (MOVES_REGISTERS) SF_LOWER_REGISTERS(HELPER_REGISTERS);
    if (!HAS_TWO_TEAMS && warp == SF_HELPERS) {
      if (sf_is_elected()) produce(p);
      return sf_outlast_earlier_launch(first_block);
    }
  }
  if (!SF_SPLITS_DEPTH) finish_tiles(&all);
}

/* Adds up the splits of one tile in their order, and finishes it. */
SF_KERNEL(SF_FINISHERS, 1)
void SF_ENTRY_1(const SF_GRID_CONSTANT wgmma_params all, const i64 first_block) {
#if SF_SPLITS_DEPTH
  enum { PLANE_VECTORS = SF_TILE_ROWS * SF_TILE_COLUMNS / 4 / SF_FINISHERS };
  const sf_wgmma_params *p = &all.loop;
  const u32 strip = (u32)SF_BLOCK / p->column_tiles;
  job_place at = {0, (i32)(strip / p->row_tiles), (i32)(strip % p->row_tiles * SF_TILE_ROWS),
                  (i32)((u32)SF_BLOCK % p->column_tiles * SF_TILE_COLUMNS)};
  sf_sum sums[SF_PLANES * PLANE_VECTORS][4] = {{0}};
  sf_follow_earlier_launch(first_block);
  _Pragma("unroll 4") for (; at.split < p->splits.value; at.split++) {
    SF_UNROLL
    for (i32 i = 0; i < SF_PLANES * PLANE_VECTORS; i++) {
      const u32 *from = partial_sums_at(p, at, i / PLANE_VECTORS);
      u32 words[4]; /* by an ordinary load, which cannot move above the wait */
      sf_get_shared(words, from + 4 * (i % PLANE_VECTORS * SF_FINISHERS + SF_THREAD_X), 16);
      SF_EACH(4) sums[i][k] += SUM_OF(words[k]);
    }
  }
  SF_UNROLL
  for (i32 i = 0; i < SF_PLANES * PLANE_VECTORS; i++) {
    const i32 plane = i / PLANE_VECTORS, row = plane * SF_TILE_ROWS + LANE / 4;
    const i32 column = (i % PLANE_VECTORS * SF_FINISHERS + SF_THREAD_X) / 32 * 8 + LANE % 4 * 2;
    sf_result *to = (sf_result *)SF_SHARED_MEMORY + row * SF_TILE_PITCH + column;
    if (SF_HAS_SCALES) SF_EACH(4)
    sums[i][k] = sums[i][k] * sf_scale_of(p->row_scales, at.row + row + k / 2 * 8, p->rows) *
                 sf_scale_of(p->column_scales, at.column + column + k % 2, p->columns);
    SF_EACH(4)
    to[k / 2 * 8 * SF_TILE_PITCH + k % 2] =
        SF_ROUND(sums[i][k] + SF_WIDEN_RESULT(bias_at(p, plane, at.column + column + k % 2)));
  }
  sf_barrier();
  sf_finish_tile(all.finish, SF_BLOCK, 0, SF_THREAD_X);
#endif
}
