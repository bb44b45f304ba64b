/* attention_wgmma.cuh: attention on Hopper's tensor cores.
 *
 * One warp, the producer, takes jobs, finds the tiles of keys that are not empty, and fetches them
 * with a note for each. Each consumer is a warpgroup that keeps 64 rows' sums in registers. */

#define LANE (SF_THREAD_X & 31)
#define LOG2_E 1.44269504f
#define MOST_EXCESS 6

#define BOXES ((SF_STEPS + 3) / 4) /* of 64 columns, in a query or key */
#define QUERY_BOX_BYTES (SF_ROWS * 128)
#define KEY_BOX_BYTES (SF_KEYS * 128)
#define SCORES (SF_KEYS / 2) /* in a thread */
#define SUMS (SF_VALUE_BOXES * 32)

/* Shared memory: the stages of queries, keys and values, their mbarriers, and their notes. */
#define QUERIES(stage) ((stage)*BOXES * QUERY_BOX_BYTES)
#define KEYS(stage) (QUERIES(SF_QUERY_STAGES) + (stage)*BOXES * KEY_BOX_BYTES)
#define VALUES(stage) (KEYS(SF_STAGES) + (stage)*SF_VALUE_BOXES * KEY_BOX_BYTES)
#define FULL(map, stage) (VALUES(SF_STAGES) + 16 * (3 * (stage) + (map)))
#define EMPTY(map, stage) (FULL(map, stage) + 8)
#define JOB(stage) ((sf_job *)(SF_SHARED_MEMORY + FULL(0, SF_STAGES)) + (stage))
#define NOTE(stage) ((i32 *)JOB(SF_QUERY_STAGES) + (stage))

/* Each thread starts with an equal share of the registers, and the producer's group gives most up.
 */
#define GROUPS (SF_CONSUMERS + 1)
#define SHARE (512 / (GROUPS * SF_RESIDENT) / 8 * 8)
#define PRODUCER_REGISTERS (GROUPS * SF_RESIDENT > 4 || SF_CONSUMERS > 2 ? 32 : 56)
#define CONSUMER_REGISTERS ((SHARE * GROUPS - PRODUCER_REGISTERS) / SF_CONSUMERS / 8 * 8)

enum { QUERY_MAP, KEY_MAP, VALUE_MAP };
enum { IS_PARTIAL = 1, IS_LAST = 2, NOTE_FLAGS = 4 }; /* a note is a tile's number, and these */

typedef struct {
  sf_attention_call call;
  sf_tensor_map maps[3];
} attention_params;

typedef struct {
  u32 stage, parity;
} ring_place;

SF_INLINE void advance(ring_place *ring, u32 stages) {
  if (++ring->stage == stages) ring->stage = 0, ring->parity ^= 1;
}

SF_INLINE f32 base_of(f32 top) { return top == SF_MINUS_INFINITY ? 0 : top; }

/* The producer. */

SF_INLINE void fetch(const attention_params *all, i32 map, u32 place, i32 outer, i32 head, i32 row,
                     u32 stage) {
  const sf_attention_call *p = &all->call;
  const i64 *strides = (map == QUERY_MAP ? &p->query
                        : map == KEY_MAP ? &p->key
                                         : &p->value)
                           ->strides;
  SF_EACH(map == VALUE_MAP ? SF_VALUE_BOXES : BOXES)
  sf_copy_deep_box(place + k * (map == QUERY_MAP ? QUERY_BOX_BYTES : KEY_BOX_BYTES),
                   &all->maps[map], 64 * k, row, strides[1] ? head : 0, strides[0] ? outer : 0,
                   FULL(map, stage));
}

/* From a cache, each lane fetches a piece that lies within a page. Any past the end repeat the
 * last. */
SF_INLINE void send_tile(const attention_params *all, i32 batch, const i32 *heads, i32 note,
                         ring_place *ring) {
  const sf_attention_call *p = &all->call;
  const u32 stage = ring->stage, key = (u32)note / NOTE_FLAGS * SF_KEYS;
  sf_place_of_key places[2];
  i32 firsts[2];
  SF_EACH(2) {
    const i32 piece =
        SF_IS_PAGED ? sf_minimum_i32(p->pages[k].rows & -p->pages[k].rows, SF_KEYS) : SF_KEYS;
    firsts[k] = LANE * piece;
    places[k] = sf_locate_key(p, k, batch,
                              SF_IS_PAGED ? sf_minimum_i32(key + firsts[k], p->keys - piece) : key);
  }
  SF_EACH(2) {
    if (LANE == 0) {
      sf_mbarrier_wait(EMPTY(KEY_MAP + k, stage), ring->parity ^ 1);
      if (k == SF_OF_KEYS) *NOTE(stage) = note;
      sf_mbarrier_expect(FULL(KEY_MAP + k, stage), (k ? SF_VALUE_BOXES : BOXES) * KEY_BOX_BYTES);
    }
    if (SF_IS_PAGED) sf_sync_warp();
    if (firsts[k] < SF_KEYS)
      fetch(all, KEY_MAP + k, (k ? VALUES(stage) : KEYS(stage)) + firsts[k] * 128, places[k].outer,
            heads[k], places[k].row, stage);
  }
  advance(ring, SF_STAGES);
}

/* Each lane judges a tile. A job whose tiles are all empty still gets one. */
SF_INLINE void send_tiles(const attention_params *all, sf_job job, ring_place *ring) {
  const sf_attention_call *p = &all->call;
  const i32 heads[2] = {(i32)((u32)job.head / p->key_group), (i32)((u32)job.head / p->value_group)};
  i32 held = -1;
  const b8 has_clear_tile = SF_HAS_FAINT && sf_ballot(sf_has_clear_tile(p, job, LANE, 32));
  SF_KEEP_LOOP
  for (i32 first = job.split; first < p->key_tiles; first += 32 * p->splits) {
    const i32 own = first + LANE * p->splits;
    const sf_tile tile = sf_tile_at(p, job, sf_minimum_i32(own, p->key_tiles - 1));
    const u32 partial = sf_ballot(!sf_bound_live(p, tile).low);
    const b8 is_taken = own < p->key_tiles && !sf_is_empty(p, tile, has_clear_tile);
    SF_KEEP_LOOP
    for (u32 left = sf_ballot(is_taken); left; left &= left - 1) {
      const i32 lane = sf_lowest_bit(left);
      if (held >= 0) send_tile(all, job.batch, heads, held, ring);
      held = (first + lane * p->splits) * NOTE_FLAGS + (partial >> lane & 1);
    }
  }
  if (held < 0) held = job.split * NOTE_FLAGS + IS_PARTIAL;
  send_tile(all, job.batch, heads, held | IS_LAST, ring);
}

/* Only the first lane's answer counts. */
SF_INLINE i32 job_after(const sf_attention_call *p, i32 number) {
  if (!p->tickets || LANE) return number + p->blocks;
  return p->blocks + sf_take_ticket(p->tickets);
}

/* A job with a negative batch ends the block. */
SF_INLINE void produce(const attention_params *all) {
  const sf_attention_call *p = &all->call;
  ring_place queries = {0, 0}, keys = {0, 0};
  SF_KEEP_LOOP
  for (i32 number = SF_BLOCK; number < p->jobs; advance(&queries, SF_QUERY_STAGES)) {
    const sf_job job = sf_locate_job(p, number);
    if (LANE == 0) {
      sf_mbarrier_wait(EMPTY(QUERY_MAP, queries.stage), queries.parity ^ 1);
      *JOB(queries.stage) = job;
      sf_mbarrier_expect(FULL(QUERY_MAP, queries.stage),
                         BOXES * p->tile_heads * p->tile_queries * 128);
      fetch(all, QUERY_MAP, QUERIES(queries.stage), job.batch, job.head, job.query, queries.stage);
    }
    /* Asking early hides the wait from a small job, and asking late shares out large ones evenly.
     */
    const b8 asks_early = SF_SUMMARIES && SF_CONSUMERS == 1;
    if (asks_early) number = job_after(p, number);
    send_tiles(all, job, &keys);
    number = sf_from_lane(asks_early ? number : job_after(p, number), 0);
  }
  if (LANE) return;
  sf_mbarrier_wait(EMPTY(QUERY_MAP, queries.stage), queries.parity ^ 1);
  JOB(queries.stage)->batch = -1;
  sf_mbarrier_arrive(FULL(QUERY_MAP, queries.stage));
}

/* The consumers. A thread has two rows, 8 apart, and two neighbours of each 8 columns. */

#define ROW_OF(k) ((k) / 2 % 2)
#define COLUMN_OF(k) ((k) / 4 * 8 + (k) % 2)

typedef struct {
  i32 number;
  ring_place queries, keys, values;
  i32 batch, heads[2], rows[2];
  sf_truth exists[2], has_large_top;
  f32 tops[2], totals[2], rescales[2];
} consumer;

SF_INLINE void release(u32 mbarrier) {
  if (LANE == 0) sf_mbarrier_arrive(mbarrier);
}

SF_INLINE i32 start_scores(consumer *c, f32 *scores) {
  const u64 left = sf_describe_operand(QUERIES(c->queries.stage) + c->number * 64 * 128, 16);
  const u64 right = sf_describe_operand(KEYS(c->keys.stage), 16);
  sf_mbarrier_wait(FULL(KEY_MAP, c->keys.stage), c->keys.parity);
  const i32 note = sf_uniform(*NOTE(c->keys.stage));
  sf_wgmma_fence();
  SF_EACH(SF_STEPS)
  SF_WGMMA(SF_OPERAND, SF_KEYS, scores, left + (k / 4 * QUERY_BOX_BYTES + k % 4 * 32) / 16,
           right + (k / 4 * KEY_BOX_BYTES + k % 4 * 32) / 16, k > 0, 0, 0);
  sf_wgmma_commit();
  return note;
}

SF_INLINE void end_scores(consumer *c, f32 *scores, i32 note) {
  SF_EACH(SCORES) SF_PIN(scores[k]);
  release(EMPTY(KEY_MAP, c->keys.stage));
  advance(&c->keys, SF_STAGES);
  if (note & IS_LAST) release(EMPTY(QUERY_MAP, c->queries.stage));
}

#if SF_VALUE_BOXES % 2
#define VALUE_WIDTH 64
#else
#define VALUE_WIDTH 128
#endif

SF_INLINE void start_sums(const consumer *c, f32 *sums, const u32 *weights) {
  const u64 right = sf_describe_operand(VALUES(c->values.stage), KEY_BOX_BYTES);
  sf_mbarrier_wait(FULL(VALUE_MAP, c->values.stage), c->values.parity);
  sf_wgmma_fence();
  SF_UNROLL
  for (i32 step = 0; step < SF_KEYS / 16; step++) SF_EACH(2 * SUMS / VALUE_WIDTH)
  SF_WGMMA_PAIRS(SF_OPERAND, VALUE_WIDTH, sums + k * VALUE_WIDTH / 2, weights + 4 * step,
                 right + (k * VALUE_WIDTH / 64 * KEY_BOX_BYTES + step * 16 * 128) / 16);
  sf_wgmma_commit();
}

SF_INLINE void end_sums(consumer *c, f32 *sums) {
  SF_WGMMA_WAIT(0);
  SF_EACH(SUMS) SF_PIN(sums[k]);
  release(EMPTY(VALUE_MAP, c->values.stage));
  advance(&c->values, SF_STAGES);
}

SF_INLINE void score_tile(const sf_attention_call *p, const consumer *c, f32 *scores, i32 note) {
  const i32 key = (u32)note / NOTE_FLAGS * SF_KEYS + LANE % 4 * 2, left = p->keys - key;
#define POINT(column) p, c->batch, c->heads[ROW_OF(k)], c->rows[ROW_OF(k)], key + (column)
  if (((u32)note / NOTE_FLAGS + 1) * SF_KEYS > p->keys) {
    SF_EACH(SCORES) {
      const i32 column = sf_minimum_i32(COLUMN_OF(k), left - 1);
      const f32 score = sf_score(POINT(column), scores[k]);
      scores[k] = sf_is_live(POINT(column)) & (COLUMN_OF(k) < left) ? score : SF_MINUS_INFINITY;
    }
    return;
  }
  SF_EACH(SCORES) scores[k] = sf_score(POINT(COLUMN_OF(k)), scores[k]);
  if (note & IS_PARTIAL)
    SF_EACH(SCORES) scores[k] = sf_is_live(POINT(COLUMN_OF(k))) ? scores[k] : SF_MINUS_INFINITY;
}

/* Moves each row's top up to its largest score. */
SF_INLINE void raise_tops(consumer *c, const f32 *largest, f32 factor) {
  sf_truth is_large = 0;
  SF_EACH(2) {
    f32 top = SF_LIBM(fmaxf)(largest[k], c->tops[k]);
    top = SF_LIBM(fmaxf)(top, sf_shuffle_xor_f32(top, 1));
    top = SF_LIBM(fmaxf)(top, sf_shuffle_xor_f32(top, 2));
    c->rescales[k] = sf_fast_exp2_f32((c->tops[k] - base_of(top)) * factor);
    c->totals[k] *= c->rescales[k];
    c->tops[k] = top;
    is_large |= c->exists[k] && sf_abs_f32(base_of(top) * factor) > 1024;
  }
  c->has_large_top = sf_ballot(is_large);
}

/* Turns products into weights, and tells whether the tops have moved. They stay while no weight
 * would pass 2^MOST_EXCESS. A NaN passes them by, and shows in the total. */
SF_INLINE sf_truth weigh(const sf_attention_call *p, consumer *c, f32 *scores, i32 note) {
  const f32 factor = p->factor * LOG2_E;
  f32 parts[4], largest[2], offsets[2];
  sf_truth exceeds = 0;
  score_tile(p, c, scores, note);
  SF_EACH(SCORES) parts[k % 4] = k < 4 ? scores[k] : SF_LIBM(fmaxf)(parts[k % 4], scores[k]);
  SF_EACH(2) {
    largest[k] = SF_LIBM(fmaxf)(parts[2 * k], parts[2 * k + 1]);
    exceeds |= c->exists[k] && (largest[k] - c->tops[k]) * factor > MOST_EXCESS;
  }
  const sf_truth moves = sf_ballot(exceeds);
  if (moves) raise_tops(c, largest, factor);
  SF_EACH(2) offsets[k] = -base_of(c->tops[k]) * factor;
  if (c->has_large_top) { /* the rounding of its offset would show in the weights */
    SF_EACH(SCORES) scores[k] -= base_of(c->tops[ROW_OF(k)]);
    offsets[0] = offsets[1] = 0;
  }
  SF_EACH(SCORES) scores[k] = sf_fast_exp2_f32(sf_fma_f32(scores[k], factor, offsets[ROW_OF(k)]));
  SF_EACH(SCORES) parts[k % 4] = k < 4 ? scores[k] : parts[k % 4] + scores[k];
  SF_EACH(2) c->totals[k] += parts[2 * k] + parts[2 * k + 1];
  return moves;
}

SF_INLINE void prepare_sums(const consumer *c, sf_truth rescales, const f32 *scores, f32 *sums,
                            u32 *weights) {
  if (rescales) SF_EACH(SUMS) sums[k] *= c->rescales[ROW_OF(k)];
  SF_EACH(SCORES / 2) weights[k] = SF_PACK_PAIR(scores[2 * k], scores[2 * k + 1]);
  SF_EACH(SUMS) SF_PIN(sums[k]);
  SF_EACH(SCORES / 2) SF_PIN_PAIR(weights[k]);
}

/* A tile's weights are worked out while those before them are multiplied. */
SF_INLINE void attend(const sf_attention_call *p, consumer *c, f32 *sums) {
  u32 weights[SCORES / 2];
  f32 scores[SCORES];
  i32 note = start_scores(c, scores);
  SF_WGMMA_WAIT(0);
  end_scores(c, scores, note);
  weigh(p, c, scores, note);
  prepare_sums(c, 0, scores, sums, weights);
  SF_KEEP_LOOP
  while (!(note & IS_LAST)) {
    note = start_scores(c, scores);
    start_sums(c, sums, weights);
    SF_WGMMA_WAIT(1);
    end_scores(c, scores, note);
    const sf_truth moves = weigh(p, c, scores, note);
    SF_EACH(SCORES) SF_PIN(scores[k]);
    end_sums(c, sums);
    prepare_sums(c, moves, scores, sums, weights);
  }
  start_sums(c, sums, weights);
  end_sums(c, sums);
}

SF_INLINE f32 *partials_of(const sf_attention_call *p, i64 row, i32 split) {
  return p->partials + (row * p->splits + split) * (SUMS * 2 + 2);
}

/* `sums` starts at the thread's first or second row. */
SF_INLINE void store_row(const sf_attention_call *p, const consumer *c, i32 half, i32 split,
                         const f32 *sums) {
  const sf_truth exists = c->exists[half];
  const i32 head = c->heads[half], query = c->rows[half], column = LANE % 4 * 2;
  f32 total = c->totals[half];
  SF_EACH(2) total += sf_shuffle_xor_f32(total, 1 << k);
  if (p->splits > 1) {
    f32 *own = partials_of(p, ((i64)c->batch * p->heads + head) * p->queries + query, split);
    if (!exists) return;
    SF_EACH(SUMS / 2) own[column + k / 2 * 8 + k % 2] = sums[k / 2 * 4 + k % 2];
    if (!column) own[2 * SUMS] = c->tops[half], own[2 * SUMS + 1] = total;
    return;
  }
  if (exists && !column) sf_store_log_sum_exp(p, c->batch, head, query, c->tops[half], total);
  const f32 inverse = sf_fast_reciprocal_f32(total);
  sf_operand *output = (sf_operand *)sf_row_of(&p->output, c->batch, head, query);
  u32 pairs[SUMS / 4];
  SF_EACH(SUMS / 4)
  pairs[k] = total == 0 ? SF_PACK_PAIR(SF_BLIND, SF_BLIND)
                        : SF_PACK_PAIR(sums[4 * k] * inverse, sums[4 * k + 1] * inverse);
  if (!p->stores_vectors) {
    SF_EACH(SUMS / 2) {
      const i32 own = column + k / 2 * 8 + k % 2;
      if (exists && own < p->value_width)
        output[own * p->output.strides[3]] = pairs[k / 2] >> k % 2 * 16;
    }
    return;
  }
  /* Neighbouring lanes trade pairs, so that a row is written in whole sectors. */
  const b8 is_odd = LANE & 1;
  SF_EACH(SUMS / 8) {
    const u32 given = sf_shuffle_xor_u32(is_odd ? pairs[2 * k] : pairs[2 * k + 1], 1);
    const u32 four[2] = {is_odd ? given : pairs[2 * k], is_odd ? pairs[2 * k + 1] : given};
    const i32 own = 16 * k + is_odd * 8 + (LANE & 2) * 2;
    if (exists && own < p->value_width) sf_put(output + own, four, 8);
  }
}

SF_INLINE void consume(const sf_attention_call *p, i32 number) {
  consumer c = {number};
  const u32 first_row = number * 64 + SF_THREAD_X % 128 / 32 * 16 + LANE / 4;
  i32 places[2]; /* each row's head and query in the tile */
  SF_EACH(2) {
    const u32 row = first_row + 8 * k;
    places[k] = row / p->tile_queries << 8 | row % p->tile_queries;
  }
  SF_KEEP_LOOP
  for (;; advance(&c.queries, SF_QUERY_STAGES)) {
    sf_mbarrier_wait(FULL(QUERY_MAP, c.queries.stage), c.queries.parity);
    const sf_job job = *JOB(c.queries.stage);
    c.batch = sf_uniform(job.batch);
    if (c.batch < 0) return;
    SF_EACH(2) {
      const i32 head = places[k] >> 8, query = job.query + (places[k] & 255);
      c.exists[k] = head < p->tile_heads && query < p->queries;
      c.heads[k] = job.head + sf_minimum_i32(head, p->tile_heads - 1);
      c.rows[k] = sf_minimum_i32(query, p->queries - 1);
      c.tops[k] = SF_MINUS_INFINITY;
      c.totals[k] = 0;
    }
    c.has_large_top = 0;
    f32 sums[SUMS] = {0};
    attend(p, &c, sums);
    SF_EACH(2) store_row(p, &c, k, job.split, sums + 2 * k);
  }
}

SF_KERNEL(128 * GROUPS, SF_RESIDENT)
void SF_ATTEND(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  if (SF_THREAD_X == 0) {
    SF_EACH(3) sf_prefetch_map(&all.maps[k]);
    SF_EACH(3 * SF_STAGES) {
      sf_mbarrier_init(FULL(k, 0), 1);
      sf_mbarrier_init(EMPTY(k, 0), 4 * SF_CONSUMERS);
    }
    sf_publish_mbarriers();
  }
  sf_follow_earlier_launch(first_block);
  sf_barrier();
  const i32 warp = sf_uniform(SF_THREAD_X / 32);
  if (warp < 4) {
#if SHARE < 256
    SF_LOWER_REGISTERS(PRODUCER_REGISTERS);
#endif
    if (warp == 0) produce(&all);
    sf_outlast_earlier_launch(first_block);
  } else {
#if SHARE < 256
    SF_RAISE_REGISTERS(CONSUMER_REGISTERS);
#endif
    consume(&all.call, warp / 4 - 1);
  }
}

/* Runs first. A warp finds each entry of the summaries. */
SF_KERNEL(128, 1)
void SF_SUMMARISE(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  const sf_attention_call *p = &all.call;
  const i64 entry = (first_block + SF_BLOCK) * 4 + SF_THREAD_X / 32;
  sf_let_next_launch_start();
  if (p->tickets && !entry && !LANE) *p->tickets = 0;
  if (entry >= p->summary_starts[SF_SUMMARIES]) return;
  sf_bounds found = sf_summarise_share(p, entry, LANE, 32);
  SF_EACH(5)
  found = sf_either(found, sf_between(sf_shuffle_xor_i64(found.low, 1 << k),
                                      sf_shuffle_xor_i64(found.high, 1 << k)));
  if (!LANE) p->summaries[entry] = found;
}

/* Runs last if the keys were split. A block takes a row, and a thread a column. */
SF_KERNEL(2 * SUMS, 1)
void SF_MERGE(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  const sf_attention_call *p = &all.call;
  const u32 row = SF_BLOCK, column = SF_THREAD_X, head = row / p->queries;
  const f32 factor = p->factor * LOG2_E;
  f32 top = SF_MINUS_INFINITY, total = 0, sum = 0;
  sf_follow_earlier_launch(first_block);
  for (i32 first = 0; first < p->splits; first += 8) {
    f32 tops[8], totals[8], sums[8], highest = top;
    SF_EACH(8) {
      const f32 *own = partials_of(p, row, sf_minimum_i32(first + k, p->splits - 1));
      sums[k] = own[column], tops[k] = own[2 * SUMS], totals[k] = own[2 * SUMS + 1];
      highest = SF_LIBM(fmaxf)(highest, tops[k]);
    }
    const f32 base = base_of(highest);
    const f32 rescale = sf_fast_exp2_f32((top - base) * factor);
    top = highest, total *= rescale, sum *= rescale;
    SF_EACH(8) {
      const f32 weight = sf_fast_exp2_f32((tops[k] - base) * factor);
      if (first + k < p->splits && totals[k] != 0)
        total += weight * totals[k], sum += weight * sums[k];
    }
  }
  sf_operand *output =
      (sf_operand *)sf_row_of(&p->output, head / p->heads, head % p->heads, row % p->queries);
  if (!column)
    sf_store_log_sum_exp(p, head / p->heads, head % p->heads, row % p->queries, top, total);
  if (column < p->value_width)
    output[column * p->output.strides[3]] = SF_ROUND(total == 0 ? SF_BLIND : sum / total);
}
