/* attention_wgmma.cuh: the kernels of attention on Hopper's tensor cores. */

/* Each thread starts with an equal share of the registers, and the producer's group gives most up.
 */
#define GROUPS (SF_CONSUMERS + 1)
#define SHARE (512 / (GROUPS * SF_RESIDENT) / 8 * 8)
#define PRODUCER_REGISTERS (GROUPS * SF_RESIDENT > 4 || SF_CONSUMERS > 2 ? 32 : 56)
#define CONSUMER_REGISTERS ((SHARE * GROUPS - PRODUCER_REGISTERS) / SF_CONSUMERS / 8 * 8)

SF_KERNEL(128 * GROUPS, SF_RESIDENT)
void SF_ATTEND(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  const i32 warp = sf_uniform(SF_THREAD_X / 32);
  if (SF_THREAD_X == 96) SF_EACH(3) sf_prefetch_map(&all.maps[k]);
  if (SF_THREAD_X == 32) open_mbarriers();
  sf_barrier();
  if (warp < 4) {
#if SHARE < 256
    SF_LOWER_REGISTERS(PRODUCER_REGISTERS);
#endif
    if (warp == 0) make_plans(&all.call, first_block);
    if (warp == 1) follow_plans(&all, -1);
    if (MASKERS && warp > 1) follow_plans(&all, warp - 2);
    sf_outlast_earlier_launch(first_block);
  } else {
#if SHARE < 256
    SF_RAISE_REGISTERS(CONSUMER_REGISTERS);
#endif
    consume(&all.call, SF_CONSUMERS == 1 ? 0 : warp / 4 - 1);
  }
}

/* Half a warp finds an entry of the summaries. */
SF_INLINE sf_bounds summarise(const sf_attention_call *p, i64 entry) {
  sf_bounds found = sf_summarise_share(p, entry, LANE % 16, 16);
  SF_EACH(4)
  found = sf_either(found, sf_between(sf_shuffle_xor_i64(found.low, 1 << k),
                                      sf_shuffle_xor_i64(found.high, 1 << k)));
  if (LANE % 16 == 0 && entry < p->summary_starts[SF_SUMMARIES]) p->summaries[entry] = found;
  return found;
}

/* Gives the number of tiles that are not empty. */
SF_INLINE i32 find_span(const sf_attention_call *p, sf_span *rows, u32 skips_faint) {
  enum { TOGETHER = SF_CONSUMERS == 1 ? 5 : 2 };
  const sf_job job = {rows->batch, 0, rows->query};
  i32 tiles = 0;
  SF_KEEP_LOOP
  for (i32 first = 0; first < p->key_tiles; first += 32 * TOGETHER) {
    sf_truth is_taken[TOGETHER] = {0};
    SF_EACH(TOGETHER * SF_CONSUMERS) {
      const i32 own = first + k % TOGETHER * 32 + LANE;
      const i32 number = sf_minimum_i32(k / TOGETHER, consumers_of(p, job) - 1);
      const sf_tile tile = sf_tile_at(p, part_of(p, job, number), tile_in_turn(p, own));
      is_taken[k % TOGETHER] |=
          !sf_is_empty(p, tile, skips_faint >> number & 1) & (own < p->key_tiles);
    }
    SF_EACH(TOGETHER) {
      const u32 taken = sf_ballot(is_taken[k]);
      if (taken && !tiles) rows->first = first + 32 * k + sf_lowest_bit(taken);
      if (taken) rows->end = first + 32 * k + sf_highest_bit(taken) + 1;
      tiles += sf_count_bits(taken);
    }
  }
  return tiles;
}

/* Puts the rows with the most tiles first, so that short jobs fill the gaps at the end. The launch
 * is one cluster, with a warp for each rank. Each block is sent all the summaries and marks. */
SF_INLINE void rank_rows(sf_attention_call call, i32 warp, sf_bounds found) {
  const sf_attention_call *p = &call;
  const i32 entry = 2 * warp + LANE / 16, entries = p->summary_starts[SF_SUMMARIES];
  call.summaries = (sf_bounds *)(SF_SHARED_MEMORY + 16);
  if (entry < entries)
    sf_send_i64(LANE % 2 ? &p->summaries[entry].high : &p->summaries[entry].low,
                LANE % 2 ? found.high : found.low, LANE % 16 / 2, 0);
  const i32 count = p->batch * p->query_jobs, own = sf_minimum_i32(warp, count - 1);
  const i32 batch = (u32)own / p->query_jobs;
  const sf_job job = {batch, 0, (own - batch * p->query_jobs) * SF_CONSUMERS * p->tile_queries};
  sf_span span = {batch, job.query};
  i32 *marks = (i32 *)(p->summaries + 2 * SF_MOST_RANKED), rank = 0;
  sf_receive(0, entries * sizeof(sf_bounds), 0);
  const u32 skips_faint = with_clear_tiles(p, job);
  const i32 mark = find_span(p, &span, skips_faint) * SF_MOST_RANKED + own;
  if (LANE < SF_RANKING_BLOCKS && warp < count) sf_send_i32(marks + own, mark, LANE, 1);
  const i32 note = judge(p, job, span.first + LANE, skips_faint);
  sf_receive(1, 4 * count, 0);
  for (i32 i = LANE; i < count; i += 32) rank += marks[i] > mark;
  SF_EACH(5) rank += sf_shuffle_xor_i32(rank, 1 << k);
  if (warp >= count) return;
  p->ranking[rank].notes[LANE] = note;
  if (!LANE) p->ranking[rank].span = span;
}

/* Runs first. */
SF_KERNEL(1024, 1)
void SF_SUMMARISE(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  const sf_attention_call *p = &all.call;
  const i64 warp =
      (sf_maximum_i64(first_block, 0) + SF_BLOCK) * p->summary_warps + SF_THREAD_X / 32;
  if (MASKERS && p->ranking) sf_open_mailboxes(2), sf_cluster_wait();
  sf_follow_earlier_launch(first_block);
  if (p->tickets && !warp && !LANE) *p->tickets = 0;
  if (!p->summaries) return;
  const sf_bounds found = summarise(p, 2 * warp + LANE / 16);
  if (MASKERS && p->ranking) rank_rows(*p, warp, found);
}

/* Runs last if the keys were split. A block takes a row. */
SF_KERNEL(32 * SF_VALUE_BOXES, 1)
void SF_MERGE(const SF_GRID_CONSTANT attention_params all, const i64 first_block) {
  const sf_attention_call *p = &all.call;
  const u32 head = (u32)SF_BLOCK / p->queries;
  const row_place row = {(i32)(head / p->heads), (i32)(head % p->heads),
                         (i32)((u32)SF_BLOCK % p->queries)};
  sf_follow_earlier_launch(first_block);
  merge_box(p, row, p->partials + (i64)SF_BLOCK * p->splits * PART_FLOATS, SF_THREAD_X / 32);
}
