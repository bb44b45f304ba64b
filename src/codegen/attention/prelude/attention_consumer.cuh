/* attention_consumer.cuh: a thread has two rows, 8 apart, and two neighbours of each 8 columns. */

#define FIRST_ROW ((u32)SF_THREAD_X % 128 / 32 * 16 + LANE / 4)
#define ROW_OF(k) ((k) / 2 % 2)
#define COLUMN_OF(k) ((k) / 4 * 8 + (k) % 2)
#define BIT_OF(k) ((k) / 4 * 2 + (k) % 2) /* among those of its row */

#define MOST_WEIGHT 16384 /* which float16 can hold */

typedef struct {
  i32 number;
  ring_place queries, keys;
  u32 places; /* a byte for each row's query and head in the tile */
  row_place rows[2];
  sf_row_loads loads[2];
  row_result results[2];
  i32 split;
  sf_truth is_wary; /* it looks for the next tile's largest scores */
  f32 tops[2], totals[2], offsets[2];
} consumer;

SF_INLINE i32 await_note(const consumer *c) {
  sf_mbarrier_wait(FULL(KEY_MAP, c->keys.stage), c->keys.parity);
  return sf_uniform(*NOTE(c->keys.stage));
}

SF_INLINE i32 kind_of(const consumer *c, i32 note) { return note >> 2 * c->number & 3; }

SF_INLINE void release_keys(consumer *c, i32 note) {
  release_together(EMPTY(KEY_MAP, c->keys.stage));
  if (note & IS_LAST) release_together(EMPTY(QUERY_MAP, c->queries.stage));
  advance(&c->keys, SF_STAGES);
}

SF_INLINE void start_scores(const consumer *c, f32 *scores) {
  const u64 left = sf_describe_operand(QUERIES(c->queries.stage, c->number), 16);
  const u64 right = sf_describe_operand(KEYS(c->keys.stage), 16);
  sf_wgmma_fence();
  SF_EACH(SF_STEPS)
  SF_WGMMA(SF_OPERAND, SF_KEYS, scores, left + (k / 4 * QUERY_BOX_BYTES + k % 4 * 32) / 16,
           right + (k / 4 * KEY_BOX_BYTES + k % 4 * 32) / 16, k > 0, 0, 0);
  sf_wgmma_commit();
}

#if SF_HAS_HALF_BOX
#define VALUE_WIDTH 32
#elif SF_VALUE_BOXES % 2
#define VALUE_WIDTH 64
#else
#define VALUE_WIDTH 128
#endif

SF_INLINE void start_sums(ring_place values, f32 *sums, const u32 *weights) {
  const u64 right = sf_describe_operand(VALUES(values.stage), KEY_BOX_BYTES);
  sf_mbarrier_wait(FULL(VALUE_MAP, values.stage), values.parity);
  sf_wgmma_fence();
  SF_UNROLL
  for (i32 step = 0; step < SF_KEYS / 16; step++) SF_EACH(2 * SUMS / VALUE_WIDTH)
  SF_WGMMA_PAIRS(SF_OPERAND, VALUE_WIDTH, sums + k * VALUE_WIDTH / 2, weights + 4 * step,
                 right + (k * VALUE_WIDTH / 64 * KEY_BOX_BYTES + step * 16 * 128) / 16);
  sf_wgmma_commit();
}

SF_INLINE void end_sums(f32 *sums) {
  SF_WGMMA_WAIT(0);
  SF_EACH(SUMS) SF_PIN(sums[k]);
}

/* Scores. Each function takes the thread's first key, and the keys from there on. */

#define POINT(row, key) p, c->rows[0].batch, c->rows[row].head, c->rows[row].query, key
#define CLAMPED(key) sf_minimum_i32(key, p->keys - 1)

SF_INLINE i32 first_key(i32 note) { return (u32)note / NOTE_FLAGS * SF_KEYS + LANE % 4 * 2; }

SF_INLINE sf_truth is_cut_short(const sf_attention_call *p, i32 note) {
  return ((u32)note / NOTE_FLAGS + 1) * SF_KEYS > p->keys;
}

/* A bit for each score that the data or the end of the keys hides. The products hide the loads. */
SF_INLINE void find_hidden(const sf_attention_call *p, const consumer *c, i32 note, u32 *hidden) {
  const i32 key = first_key(note), left = p->keys - key;
  const sf_truth needs_data = SF_SUMMARIES && kind_of(c, note) == MASKED_BY_DATA;
  hidden[0] = hidden[1] = 0;
  if (MASKERS && needs_data) {
    const char *mask =
        SF_SHARED_MEMORY + MASK(c->keys.stage, c->number) + FIRST_ROW * (SF_KEYS / 8);
    SF_EACH(2) hidden[k] = ((const u16 *)(mask + k * SF_KEYS))[LANE % 4];
  } else if (is_cut_short(p, note)) {
    const i32 count = left <= 0 ? 0 : left / 8 * 2 + sf_minimum_i32(left % 8, 2);
    hidden[0] = hidden[1] = count < 32 ? ~0U << count : 0;
    SF_KEEP_LOOP
    for (i32 first = 0; !MASKERS && needs_data && 4 * first < left; first += 4) SF_EACH(8)
    if (!sf_data_shows(POINT(ROW_OF(k), CLAMPED(key + 4 * first + COLUMN_OF(k)))))
      hidden[ROW_OF(k)] |= 1U << BIT_OF(k) << first;
  } else if (!MASKERS && needs_data) {
    SF_EACH(SCORES)
    if (!sf_data_shows(POINT(ROW_OF(k), key + COLUMN_OF(k)))) hidden[ROW_OF(k)] |= 1U << BIT_OF(k);
  }
  SF_EACH(2) SF_PIN_PAIR(hidden[k]);
}

/* Whether data hides all of a warp's scores. Asking pays only where the weights are most of the
 * work. */
SF_INLINE sf_truth sees_nothing(const consumer *c, i32 note, const u32 *hidden) {
  return SF_HAS_HALF_BOX && MASKERS && kind_of(c, note) == MASKED_BY_DATA &&
         !sf_ballot((u16) ~(hidden[0] & hidden[1]) != 0);
}

SF_INLINE void score_tile(const sf_attention_call *p, const consumer *c, i32 note,
                          const u32 *hidden, f32 *scores) {
  const i32 key = first_key(note), kind = kind_of(c, note);
  if (SF_SCORE_READS_KEYS && is_cut_short(p, note)) SF_EACH(SCORES)
  scores[k] = sf_score_in_row(POINT(ROW_OF(k), CLAMPED(key + COLUMN_OF(k))), c->loads[ROW_OF(k)],
                              scores[k]);
  else SF_EACH(SCORES) scores[k] =
      sf_score_in_row(POINT(ROW_OF(k), key + COLUMN_OF(k)), c->loads[ROW_OF(k)], scores[k]);
  if (kind >= MASKED_BY_INDICES) {
    /* If the compiler knew this for the same key, it would keep every term that the mask shares
     * with the scores, and run out of registers. */
    const i32 same = sf_shuffle_xor_i32(key, 4) & ~(SF_KEYS - 7);
    SF_EACH(SCORES)
    if (!sf_indices_show(POINT(ROW_OF(k), same + COLUMN_OF(k)), c->loads[ROW_OF(k)]))
      scores[k] = SF_MINUS_INFINITY;
  }
  if ((SF_SUMMARIES && kind == MASKED_BY_DATA) || is_cut_short(p, note))
    SF_EACH(SCORES) scores[k] = hidden[ROW_OF(k)] & 1U << BIT_OF(k) ? SF_MINUS_INFINITY : scores[k];
}

/* Weights. */

/* Moves each row's top up to its largest score. It stays wary while a top is missing or climbs, or
 * is so large that the rounding of its offset would show in the weights. */
SF_INLINE void raise_tops(consumer *c, f32 factor, f32 *scores, f32 *sums) {
  f32 parts[4], rescales[2];
  sf_truth is_large = 0, is_unsettled = 0;
  SF_EACH(SCORES) parts[k % 4] = k < 4 ? scores[k] : SF_LIBM(fmaxf)(parts[k % 4], scores[k]);
  SF_EACH(2) {
    const sf_truth exists = c->rows[k].exists;
    f32 top = SF_LIBM(fmaxf)(SF_LIBM(fmaxf)(parts[2 * k], parts[2 * k + 1]), c->tops[k]);
    top = SF_LIBM(fmaxf)(top, sf_shuffle_xor_f32(top, 1));
    top = SF_LIBM(fmaxf)(top, sf_shuffle_xor_f32(top, 2));
    rescales[k] = sf_fast_exp2_f32((c->tops[k] - base_of(top)) * factor);
    c->offsets[k] = -base_of(top) * factor;
    is_large |= exists & (sf_abs_f32(c->offsets[k]) > 1024);
    is_unsettled |= exists & (c->tops[k] == SF_MINUS_INFINITY ? top == SF_MINUS_INFINITY
                                                              : rescales[k] < 1.0f / 256);
    c->totals[k] *= rescales[k];
    c->tops[k] = top;
  }
  c->is_wary = sf_ballot(is_large | is_unsettled);
  SF_EACH(SUMS) sums[k] *= rescales[ROW_OF(k)];
  if (!sf_ballot(is_large)) return;
  SF_EACH(SCORES) scores[k] -= base_of(c->tops[ROW_OF(k)]);
  c->offsets[0] = c->offsets[1] = 0;
}

/* Most tiles are weighed against the tops as they stand, and again only if their weights come out
 * too large. A NaN passes the tops by, and shows in the total. */
SF_INLINE void weigh(const sf_attention_call *p, consumer *c, i32 note, sf_truth is_blind,
                     f32 *scores, f32 *sums, u32 *weights) {
  const f32 factor = p->factor * LOG2_E;
  f32 parts[4];
  SF_KEEP_LOOP
  for (sf_truth is_wary = (c->is_wary && !is_blind) || SF_KEEPS_SOME;; is_wary = 1) {
    if (is_wary) raise_tops(c, factor, scores, sums);
    if (is_blind) {
      SF_EACH(SCORES / 2) weights[k] = 0;
      SF_EACH(SCORES / 2) SF_PIN_PAIR(weights[k]);
      return;
    }
    SF_EACH(SCORES / 2) {
      f32 pair[2];
      SF_UNROLL
      for (i32 i = 0; i < 2; i++) {
        pair[i] = sf_fast_exp2_f32(sf_fma_f32(scores[2 * k + i], factor, c->offsets[k % 2]));
        parts[k % 2 * 2 + i] = k < 2 ? pair[i] : parts[k % 2 * 2 + i] + pair[i];
        if (SF_KEEPS_SOME)
          pair[i] *= sf_kept(POINT(k % 2, CLAMPED(first_key(note) + COLUMN_OF(2 * k + i))));
      }
      weights[k] = SF_PACK_PAIR(pair[0], pair[1]);
    }
    SF_EACH(SCORES / 2) SF_PIN_PAIR(weights[k]);
    sf_truth exceeds = 0;
    SF_EACH(2) parts[k] = parts[2 * k] + parts[2 * k + 1];
    SF_EACH(2) exceeds |= c->rows[k].exists & (parts[k] > MOST_WEIGHT);
    if (!sf_ballot(exceeds) || is_wary) break;
  }
  SF_EACH(2) c->totals[k] += parts[k];
}

/* Jobs. These two run while the tensor cores work. */

SF_INLINE void place_rows(const sf_attention_call *p, consumer *c) {
  const sf_job job = *JOB(c->queries.stage);
  const i32 batch = sf_uniform(job.batch);
  c->split = job.split;
  SF_EACH(2) {
    const i32 head = c->places >> (16 * k + 8) & 255;
    const i32 query = job.query + c->number * p->tile_queries + (c->places >> 16 * k & 255);
    const row_place row = {batch, job.head + sf_minimum_i32(head, p->tile_heads - 1),
                           sf_minimum_i32(query, p->queries - 1),
                           head < p->tile_heads && query < p->queries};
    c->rows[k] = row;
    c->loads[k] = sf_load_row(p, batch, row.head, row.query, 0);
  }
}

SF_INLINE void finish_totals(const sf_attention_call *p, consumer *c) {
  SF_EACH(4) c->totals[k % 2] += sf_shuffle_xor_f32(c->totals[k % 2], 1 << k / 2);
  SF_EACH(2) c->results[k] = result_of(p, c->rows[k], c->tops[k], c->totals[k]);
  const row_place row = LANE % 2 ? c->rows[1] : c->rows[0];
  if (p->log_sum_exp.data && p->splits == 1 && LANE % 4 < 2 && row.exists)
    sf_store_log_sum_exp(p, row.batch, row.head, row.query, LANE % 2 ? c->tops[1] : c->tops[0],
                         LANE % 2 ? c->totals[1] : c->totals[0]);
}

/* Takes the tiles up to the job's end or an empty one, and tells which it was. A tile's products
 * start together with the sums of the one before. */
SF_INLINE sf_truth take_run(const sf_attention_call *p, consumer *c, i32 note, f32 *sums) {
  u32 weights[SCORES / 2], hidden[2];
  f32 scores[SCORES];
  ring_place values = {SF_STAGES};
  SF_EACH(SUMS) SF_PIN(sums[k]);
  start_scores(c, scores);
  sf_wgmma_commit();
  place_rows(p, c);
  SF_KEEP_LOOP
  for (;;) {
    find_hidden(p, c, note, hidden);
    const sf_truth is_blind = sees_nothing(c, note, hidden);
    SF_WGMMA_WAIT(1);
    SF_EACH(SCORES) SF_PIN(scores[k]);
    const ring_place own = c->keys;
    release_keys(c, note);
    score_tile(p, c, note, hidden, scores);
    SF_EACH(SCORES) SF_PIN(scores[k]);
    end_sums(sums);
    if (values.stage < SF_STAGES) release(EMPTY(VALUE_MAP, values.stage));
    values = own;
    weigh(p, c, note, is_blind, scores, sums, weights);
    SF_EACH(SUMS) SF_PIN(sums[k]);
    if (note & IS_LAST) break;
    const i32 next = await_note(c);
    if (SF_CONSUMERS > 1 && kind_of(c, next) == IS_EMPTY) break;
    note = next;
    start_scores(c, scores);
    start_sums(values, sums, weights);
  }
  start_sums(values, sums, weights);
  if (SF_CONSUMERS == 1 || note & IS_LAST) finish_totals(p, c);
  end_sums(sums);
  release(EMPTY(VALUE_MAP, values.stage));
  return note & IS_LAST;
}

SF_INLINE sf_truth skip_tile(const sf_attention_call *p, consumer *c, i32 note) {
  if (SF_CONSUMERS == 1 || note & IS_LAST) place_rows(p, c), finish_totals(p, c);
  sf_mbarrier_wait(FULL(VALUE_MAP, c->keys.stage), c->keys.parity);
  sf_sync_warp();
  release(EMPTY(VALUE_MAP, c->keys.stage));
  release_keys(c, note);
  return note & IS_LAST;
}

/* Each of the first two of a row's lanes speaks for one of their rows. */
SF_INLINE void mend_rows(const sf_attention_call *p, const consumer *c) {
  const row_place own = LANE % 2 ? c->rows[1] : c->rows[0];
  const f32 top = LANE % 2 ? c->tops[1] : c->tops[0];
  SF_KEEP_LOOP
  for (u32 left = sf_ballot(LANE % 4 < 2 && own.exists && !is_moderate(p, top)); left;
       left &= left - 1) {
    const row_place row = {own.batch, (i32)sf_from_lane(own.head, sf_lowest_bit(left)),
                           (i32)sf_from_lane(own.query, sf_lowest_bit(left))};
    mend_row(p, row, 0, SF_VALUE_BOXES);
  }
}

SF_INLINE void consume(const sf_attention_call *p, i32 number) {
  consumer c = {number};
  SF_EACH(2) {
    const u32 row = FIRST_ROW + 8 * k, head = sf_quotient(row, p->by.tile_queries);
    c.places |= (head << 8 | (row - head * p->tile_queries)) << 16 * k;
  }
  SF_KEEP_LOOP
  for (;; advance(&c.queries, SF_QUERY_STAGES)) {
    sf_mbarrier_wait(FULL(QUERY_MAP, c.queries.stage), c.queries.parity);
    if (sf_uniform(JOB(c.queries.stage)->batch) < 0) return;
    SF_EACH(2) c.tops[k] = SF_MINUS_INFINITY, c.totals[k] = 0;
    c.is_wary = 1;
    f32 sums[SUMS] = {0};
    SF_KEEP_LOOP
    for (sf_truth is_over = 0; !is_over;) {
      const i32 note = await_note(&c);
      is_over =
          kind_of(&c, note) == IS_EMPTY ? skip_tile(p, &c, note) : take_run(p, &c, note, sums);
      is_over |= SF_CONSUMERS == 1;
    }
    if (p->splits > 1) {
      SF_EACH(2) store_part(p, c.rows[k], c.split, c.tops[k], c.totals[k], sums + 2 * k);
    } else {
      store_rows(p, c.rows, c.results, sums);
      if (SF_TESTS_TOPS) mend_rows(p, &c);
    }
  }
}
