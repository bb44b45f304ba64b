/* attention_producer.cuh: the planner, the maskers and the fetcher. */

SF_INLINE const i64 *strides_of(const sf_attention_call *p, i32 map) {
  return (map == QUERY_MAP ? &p->query : map == KEY_MAP ? &p->key : &p->value)->strides;
}

SF_INLINE i32 boxes_of(i32 map) { return map == VALUE_MAP ? SF_VALUE_BOXES : BOXES; }

/* The planner. */

/* One consumer's part of a job. */
SF_INLINE sf_job part_of(const sf_attention_call *p, sf_job job, i32 number) {
  job.query += number * p->tile_queries;
  return job;
}

SF_INLINE i32 consumers_of(const sf_attention_call *p, sf_job job) {
  i32 count = 1;
  SF_EACH(SF_CONSUMERS - 1) count += part_of(p, job, k + 1).query < p->queries;
  return count;
}

SF_INLINE sf_truth has_clear_tile(const sf_attention_call *p, sf_job part) {
  return SF_HAS_FAINT && (!SF_SUMMARIES || p->summaries) &&
         sf_ballot(sf_has_clear_tile(p, part, LANE, 32));
}

/* A bit for each consumer that may skip its faint tiles. */
SF_INLINE u32 with_clear_tiles(const sf_attention_call *p, sf_job job) {
  u32 found = 0;
  for (i32 i = 0; SF_HAS_FAINT && i < consumers_of(p, job); i++)
    found |= has_clear_tile(p, part_of(p, job, i)) << i;
  return found;
}

/* A job's tiles in the order that it takes them. A bias mostly favours the last keys, and scores
 * that fall need not be weighed again. */
SF_INLINE i32 tile_in_turn(const sf_attention_call *p, i32 turn) {
  turn = sf_minimum_i32(turn, p->key_tiles - 1);
  return SF_HAS_PLAIN_SCORES ? turn : p->key_tiles - 1 - turn;
}

/* A tile's note, or 0 if it is empty for every consumer. */
SF_INLINE i32 judge(const sf_attention_call *p, sf_job job, i32 turn, u32 skips_faint) {
  const i32 number = tile_in_turn(p, turn);
  const b8 lacks_summaries = SF_SUMMARIES && !p->summaries;
  i32 kinds = lacks_summaries ? (1 << 2 * consumers_of(p, job)) - 1 : 0;
  SF_KEEP_LOOP
  for (i32 i = 0; !lacks_summaries && i < consumers_of(p, job); i++) {
    const sf_tile tile = sf_tile_at(p, part_of(p, job, i), number);
    const b8 is_full = sf_bound_live(p, tile).low, needs_data = !sf_data_hides_none(p, tile);
    const i32 kind = is_full ? IS_FULL : needs_data ? MASKED_BY_DATA : MASKED_BY_INDICES;
    kinds |= sf_is_empty(p, tile, skips_faint >> i & 1) ? IS_EMPTY : kind << 2 * i;
  }
  return kinds && turn < p->key_tiles ? number * NOTE_FLAGS + kinds : 0;
}

SF_INLINE void hand_over(const sf_attention_call *p, sf_job job, i32 note, b8 is_last,
                         u32 *parity) {
  sf_mbarrier_wait(PLAN_EMPTY, *parity ^= 1);
  PLAN->notes[LANE] = note;
  if (LANE == 0) {
    PLAN->job = job, PLAN->is_last = is_last;
    SF_EACH(2) PLAN->heads[k] = sf_quotient(job.head, p->by.groups[k]);
  }
  sf_sync_warp();
  release_together(PLAN_FULL);
}

/* The job has no tiles outside these. `held` has the notes of any that come before. */
SF_INLINE void plan_job(const sf_attention_call *p, sf_job job, i32 held, i32 first, i32 end,
                        u32 *parity) {
  const u32 skips_faint = first < end ? with_clear_tiles(p, job) : 0;
  SF_KEEP_LOOP
  for (;; first += 32 * p->splits) {
    const b8 is_over = first >= end;
    const i32 note = is_over ? 0 : judge(p, job, first + LANE * p->splits, skips_faint);
    if (!is_over && !sf_ballot(note != 0)) continue;
    if (is_over || sf_ballot(held != 0)) hand_over(p, job, held, is_over, parity);
    if (is_over) return;
    held = note;
  }
}

/* Only this warp waits for the launch before, since the others do nothing until it tells them. */
SF_INLINE void make_plans(const sf_attention_call *p, i64 first_block) {
  const b8 is_ranked = MASKERS && p->ranking;
  u32 parity = 0;
  SF_KEEP_LOOP
  for (i32 number = SF_BLOCK;;) {
    const i32 rank = sf_quotient(number, p->by.head_tiles);
    sf_job job = {-1};
    if (number < p->jobs && !is_ranked) job = sf_locate_job(p, number, SF_CONSUMERS);
    i32 held = 0, first = job.split, end = number < p->jobs ? p->key_tiles : 0;
    if (number == SF_BLOCK) sf_follow_earlier_launch(first_block);
    if (number < p->jobs && is_ranked) {
      const sf_span rows = p->ranking[rank].span;
      held = p->ranking[rank].notes[LANE];
      job.batch = rows.batch, job.query = rows.query, first = rows.first + 32, end = rows.end;
      job.head = (number - rank * p->head_tiles) * p->tile_heads;
    }
    plan_job(p, job, held, first, end, &parity);
    if (job.batch < 0) return;
    if (p->tickets) {
      sf_mbarrier_wait(PLAN_EMPTY, parity ^ 1);
      number = sf_from_lane(LANE ? 0 : sf_take_ticket(p->tickets), 0);
    }
    number += p->blocks;
  }
}

/* The maskers take turns. Rows that agree in their summarised terms see the same keys, so the lanes
 * test a tile's keys once for each kind of row. A row's bits are in the order of the consumer's. */

SF_INLINE void find_mask(const sf_attention_call *p, sf_job job, i32 first_key, u32 *mask) {
  enum { BITS = SF_KEYS / 4, WORDS = SF_KEYS / 32 };
  const i32 first = first_key + LANE % BITS / 2 * 8 + LANE / BITS * 2 + LANE % 2;
  i32 queries[2];
  u32 left[2] = {~0U, ~0U};
  SF_EACH(2) {
    const i32 row = LANE + 32 * k;
    queries[k] = sf_minimum_i32(
        job.query + row - sf_quotient(row, p->by.tile_queries) * p->tile_queries, p->queries - 1);
  }
  SF_KEEP_LOOP
  do {
    const i32 query =
        sf_from_lane(left[0] ? queries[0] : queries[1], sf_lowest_bit(left[0] ? left[0] : left[1]));
    sf_truth agrees[2] = {1, 1}, shows[WORDS];
    SF_EACH(2 * SF_SUMMARIES)
    if (SF_SUMMARY_AXES >> k / 2 * 4 & 4)
      agrees[k % 2] &= sf_summarised(p, k / 2, job.batch, job.head, queries[k % 2], 0) ==
                       sf_summarised(p, k / 2, job.batch, job.head, query, 0);
    SF_EACH(WORDS) {
      const i32 key = first + 64 / BITS * k;
      shows[k] = sf_data_shows(p, job.batch, job.head, query, sf_minimum_i32(key, p->keys - 1)) &
                 (key < p->keys);
    }
    u32 hidden[WORDS];
    SF_EACH(WORDS) hidden[k] = sf_ballot(!shows[k]);
    SF_EACH(2) {
      for (i32 i = 0; agrees[k] && i < WORDS; i++) mask[(LANE + 32 * k) * WORDS + i] = hidden[i];
      left[k] &= ~sf_ballot(agrees[k]);
    }
  } while (left[0] | left[1]);
}

SF_INLINE void send_masks(const sf_attention_call *p, sf_job job, i32 note, ring_place ring) {
  sf_mbarrier_wait(EMPTY(KEY_MAP, ring.stage), ring.parity ^ 1);
  SF_KEEP_LOOP
  for (i32 i = 0; i < SF_CONSUMERS; i++)
    if ((note >> 2 * i & 3) == MASKED_BY_DATA)
      find_mask(p, part_of(p, job, i), (u32)note / NOTE_FLAGS * SF_KEYS,
                (u32 *)(SF_SHARED_MEMORY + MASK(ring.stage, i)));
  sf_sync_warp();
  release_together(FULL(KEY_MAP, ring.stage));
}

/* The fetcher. */

SF_INLINE void fetch(const attention_params *all, i32 map, u32 place, i32 outer, i32 head, i32 row,
                     u32 stage) {
  const i64 *strides = strides_of(&all->call, map);
  SF_EACH(boxes_of(map))
  sf_copy_deep_box(place + k * (map == QUERY_MAP ? QUERY_BOX_BYTES : KEY_BOX_BYTES),
                   &all->maps[map], 64 * k, row, strides[1] ? head : 0, strides[0] ? outer : 0,
                   FULL(map, stage));
}

SF_INLINE void send_job(const attention_params *all, sf_job job, b8 has_tiles, ring_place *ring) {
  const sf_attention_call *p = &all->call;
  const i32 count = has_tiles ? consumers_of(p, job) : 0;
  sf_mbarrier_wait(EMPTY(QUERY_MAP, ring->stage), ring->parity ^ 1);
  sf_sync_warp();
  if (sf_is_elected()) {
    *JOB(ring->stage) = job;
    sf_mbarrier_expect(FULL(QUERY_MAP, ring->stage),
                       count * BOXES * p->tile_heads * p->tile_queries * 128);
    SF_KEEP_LOOP
    for (i32 i = 0; i < count; i++)
      fetch(all, QUERY_MAP, QUERIES(ring->stage, i), job.batch, job.head, part_of(p, job, i).query,
            ring->stage);
  }
  advance(ring, SF_QUERY_STAGES);
}

/* From a cache, each lane fetches a piece that lies within a page. Any past the end repeat the
 * last. */
SF_INLINE void send_tile(const attention_params *all, i32 batch, const i32 *heads, i32 note,
                         ring_place ring) {
  const sf_attention_call *p = &all->call;
  const u32 stage = ring.stage, key = (u32)note / NOTE_FLAGS * SF_KEYS;
  const b8 has_keys = note & (IS_LAST - 1) ? 1 : 0;
  sf_place_of_key places[2];
  i32 firsts[2];
  SF_EACH(2) {
    const i32 piece =
        SF_IS_PAGED ? sf_minimum_i32(p->pages[k].rows & -p->pages[k].rows, SF_KEYS) : SF_KEYS;
    firsts[k] = SF_IS_PAGED ? LANE * piece : 0;
    places[k] = sf_locate_key(p, k, batch,
                              SF_IS_PAGED ? sf_minimum_i32(key + firsts[k], p->keys - piece) : key);
  }
  SF_EACH(2) {
    sf_mbarrier_wait(EMPTY(KEY_MAP + k, stage), ring.parity ^ 1);
    sf_sync_warp();
    const b8 is_elected = sf_is_elected();
    if (is_elected) {
      if (k == SF_OF_KEYS) *NOTE(stage) = note;
      sf_mbarrier_expect(FULL(KEY_MAP + k, stage),
                         has_keys * boxes_of(KEY_MAP + k) * KEY_BOX_BYTES);
    }
    if (SF_IS_PAGED) sf_sync_warp();
    if (has_keys && (SF_IS_PAGED ? firsts[k] < SF_KEYS : is_elected))
      fetch(all, KEY_MAP + k, (k ? VALUES(stage) : KEYS(stage)) + firsts[k] * 128, places[k].outer,
            heads[k], places[k].row, stage);
  }
}

/* The fetcher is a negative `masker`. A job whose tiles are all empty gets one note, with no keys.
 */
SF_INLINE void follow_plans(const attention_params *all, i32 masker) {
  /* The next job is taken when this many tiles are still to be fetched. Later is more even. */
  const i32 ahead = MASKERS && all->call.ranking ? 1 : 2;
  u32 count = 0;
  ring_place queries = {0, 0}, keys = {0, 0};
  SF_KEEP_LOOP
  for (u32 parity = 0, is_last = 1;; parity ^= 1) {
    sf_mbarrier_wait(PLAN_FULL, parity);
    const sf_job job = {sf_uniform(PLAN->job.batch), sf_uniform(PLAN->job.head),
                        sf_uniform(PLAN->job.query), PLAN->job.split};
    const i32 heads[2] = {sf_uniform(PLAN->heads[0]), sf_uniform(PLAN->heads[1])};
    const i32 note = PLAN->notes[LANE];
    const b8 is_first = is_last;
    is_last = sf_uniform(PLAN->is_last);
    u32 left = sf_ballot(note != 0);
    if (sf_count_bits(left) <= ahead) release_together(PLAN_EMPTY);
    if (is_first && masker < 0) send_job(all, job, left != 0, &queries);
    if (job.batch < 0) return;
    SF_KEEP_LOOP
    do {
      const i32 own = sf_from_lane(note, sf_lowest_bit(left | 1U << 31));
      left &= left - 1;
      if (sf_count_bits(left) == ahead) release_together(PLAN_EMPTY);
      if (masker < 0)
        send_tile(all, job.batch, heads, is_last && !left ? own | IS_LAST : own, keys);
      else if (count++ % 2 == masker)
        send_masks(&all->call, job, own, keys);
      advance(&keys, SF_STAGES);
    } while (left);
  }
}
