/* skinny_loop.cuh: a few rows times weights that are read once.
 *
 * The weights are mma.sync's wide operand. The warps of a cluster take turns along the depth, and
 * their sums meet in a fixed order. */

#ifdef SF_OPERAND_f16
#define sf_mma sf_mma_f16
#else
#define sf_mma sf_mma_bf16
#endif

/* Where registers are scarce, weights stay in their stage until they are unpacked. */
#define SF_TAKES_LATE (SF_PROLOGUE_PARTS && SF_STAGES && SF_GROUPS * SF_LINES > 16)

typedef f32 sf_sums[SF_LINES / 2][SF_GROUPS][4];

/* `w` has a pair of lines' runs, and `run` is the first of their chunk. */
SF_INLINE void sf_add_pair(f32 (*sums)[4], u32 (*w)[SF_RUN_WORDS], u32 (*left)[SF_RUN_WORDS],
                           const sf_lines *lines, i32 run) {
  const b8 is_live = !SF_IS_RAGGED || run + SF_THREAD_X % 4 < lines->runs;
  SF_UNROLL for (i32 word = 0; word < SF_RUN_WORDS; word += 2) {
    u32 a[4], b[2];
    SF_EACH(4) a[k] = is_live ? w[k % 2][word + k / 2] : 0;
    SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) {
      SF_EACH(2) b[k] = is_live ? left[group][word + k] : 0;
      sf_mma(sums[group], a, b);
    }
  }
}

SF_INLINE void sf_add_step(sf_sums sums, sf_step *step, const i32 pass, const sf_skinny_params *p,
                           const sf_lines *lines, i32 run, u32 stage) {
  SF_UNROLL for (i32 chunk = 0; chunk < SF_CHUNKS; chunk++)
      SF_UNROLL for (i32 pair = 0; pair < SF_LINES / 2; pair++) {
    u32 w[2][SF_RUN_WORDS];
    if (SF_TAKES_LATE) SF_EACH(2) sf_take_piece(step, stage, 2 * pair + k, chunk);
    SF_EACH(2) sf_unpack(w[k], step, pass, p, lines, 2 * pair + k, run, chunk);
    sf_add_pair(sums[pair], w, step->left[chunk], lines, run + 4 * chunk);
  }
}

/* The only step. Its weights are unpacked while the kernel before still runs. */
SF_INLINE void sf_add_held(sf_sums sums, sf_step *step, const sf_skinny_params *p,
                           const sf_lines *lines, sf_corner at, i64 first_block) {
  const i32 run = at.first_run;
  u32 w[SF_CHUNKS][SF_LINES][SF_RUN_WORDS];
  if (run >= lines->runs) return sf_follow_earlier_launch(first_block);
  SF_AWAIT_COPIES(0);
  sf_take_right(step, 1, at.room + 16 * SF_LANE, lines, run);
  SF_UNROLL for (i32 i = 0; i < SF_CHUNKS * SF_LINES; i++) {
    u32 *own = w[i / SF_LINES][i % SF_LINES];
    sf_unpack(own, step, SF_PLAIN_PASS, p, lines, i % SF_LINES, run, i / SF_LINES);
    SF_EACH(SF_RUN_WORDS) sf_hold(own[k]);
  }
  sf_follow_earlier_launch(first_block);
  sf_fetch_left(step, lines, at, run);
  sf_sync_warp();
  sf_order_left(step);
  SF_UNROLL for (i32 chunk = 0; chunk < SF_CHUNKS; chunk++) SF_EACH(SF_LINES / 2)
      sf_add_pair(sums[k], w[chunk] + 2 * k, step->left[chunk], lines, run + 4 * chunk);
}

/* `next` has the first step. A sum's second product is short, and is not `is_main`. */
SF_INLINE void sf_add_product(sf_sums sums, sf_step next, const b8 is_main,
                              const sf_skinny_params *p, const sf_lines *lines, sf_corner at) {
  const b8 is_staged = is_main && SF_STAGES, is_copied = is_main && SF_COPIES_LEFT;
  const u32 first_stage = at.room + 16 * SF_LANE;
  u32 stage = first_stage;
  SF_KEEP_LOOP for (i32 run = at.first_run; run < lines->runs; run += SF_STEP_RUNS) {
    sf_step now = next;
    if (is_copied) {
      SF_AWAIT_COPIES(SF_STAGES > 1 ? 1 : 0);
      sf_take_left(&now, at);
    }
    sf_order_left(&now);
    /* Loads return in order, so the small ones go before the weights. Were this seen to be the
     * loop's own test, the last step would get its own copy of the code. */
    if (run + SF_STEP_RUNS <= (i32)sf_kept(lines->runs - 1)) {
      sf_ask_for_left(&next, is_copied, lines, at, run + SF_STEP_RUNS);
      if (SF_RUN_SCALARS) sf_pass_over(&next, SF_AHEAD_PASS, p, lines, run + SF_STEP_RUNS);
    }
    if (is_copied) sf_end_copy_group();
    sf_sync_warp();
    if (is_staged && !is_copied) SF_AWAIT_COPIES(SF_STAGES ? SF_STAGES - 1 : 0);
    if (!SF_TAKES_LATE) sf_take_right(&now, is_staged, stage, lines, run);
    if (SF_HAS_QUICK_PASS &&
        sf_holds_in_all_lanes(sf_pass_over(&now, SF_PLAIN_PASS, p, lines, run)))
      sf_add_step(sums, &now, SF_QUICK_PASS, p, lines, run, stage);
    else
      sf_add_step(sums, &now, SF_PLAIN_PASS, p, lines, run, stage);
    if (is_staged) sf_fill_stage(stage, lines, run + SF_STAGES * SF_STEP_RUNS);
    stage += SF_STAGE_BYTES;
    if (stage == first_stage + SF_RING_BYTES) stage = first_stage;
  }
}

/* Two neighbouring sums of `count` arrays, which are `distance` bytes apart. */
SF_INLINE void sf_add_up(f32 *two, const char *first, const i32 count, i32 distance) {
  two[0] = two[1] = 0;
  SF_EACH(count) {
    u32 w[2];
    sf_get_shared(w, first + k * distance, 8);
    two[0] += sf_f32_bits_u32(w[0]), two[1] += sf_f32_bits_u32(w[1]);
  }
}

SF_INLINE i32 sf_sum_place(u32 element) {
  return (element / SF_WIDTH * SF_SUMS_PITCH + element % SF_WIDTH) * 4;
}

SF_INLINE void sf_send_to_first_block(sf_corner at, i32 split) {
  SF_KEEP_LOOP for (u32 i = 2 * SF_THREAD_X; i < at.rows * SF_WIDTH; i += 64 * SF_WARPS) {
    f32 two[2];
    sf_add_up(two, SF_SHARED_MEMORY + SF_ROOMS_PLACE + sf_sum_place(i), SF_WARPS, SF_ROOM_BYTES);
    sf_send_i64(
        (i64 *)(SF_SHARED_MEMORY + SF_PEERS_PLACE + split * SF_SUMS_BYTES + sf_sum_place(i)),
        (u64)sf_u32_bits_f32(two[1]) << 32 | sf_u32_bits_f32(two[0]), 0, 0);
  }
  sf_receive(0, split ? 0 : SF_SPLITS * at.rows * SF_WIDTH * 4, 0);
}

SF_INLINE void sf_round_tile(const sf_skinny_params *p, sf_corner at) {
  SF_KEEP_LOOP for (u32 i = 2 * SF_THREAD_X; i < at.rows * SF_WIDTH; i += 64 * SF_WARPS) {
    const i32 row = i / SF_WIDTH, plane = i % SF_WIDTH / SF_COLUMNS, column = i % SF_COLUMNS;
    const sf_result *bias =
        (const sf_result *)(plane ? p->shape.products[1].bias : p->shape.products[0].bias);
    sf_result *tile = (sf_result *)(SF_SHARED_MEMORY + SF_TILE_PLACE(column / SF_TILE_COLUMNS));
    f32 two[2];
    if (SF_SPLITS > 1)
      sf_add_up(two, SF_SHARED_MEMORY + SF_PEERS_PLACE + sf_sum_place(i), SF_SPLITS, SF_SUMS_BYTES);
    else
      sf_add_up(two, SF_SHARED_MEMORY + SF_ROOMS_PLACE + sf_sum_place(i), SF_WARPS, SF_ROOM_BYTES);
    SF_EACH(2)
    if (SF_HAS_BIAS >> plane & 1 && column + k <= at.last_column)
      two[k] += SF_WIDEN_RESULT(bias[at.column + column + k]);
    SF_EACH(2)
    tile[(plane * SF_TILE_ROWS + row) * SF_TILE_PITCH + column % SF_TILE_COLUMNS + k] =
        SF_ROUND(two[k]);
  }
  sf_barrier();
}

SF_INLINE void sf_share_sums(sf_sums sums, u32 room) {
  f32 *own = (f32 *)(SF_SHARED_MEMORY + room) + SF_LANE % 4 * 2 * SF_SUMS_PITCH + SF_LANE / 4;
  sf_sync_warp();
  SF_UNROLL for (i32 pair = 0; pair < SF_LINES / 2; pair++)
      SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) SF_EACH(4)
          own[(group * 8 + k % 2) * SF_SUMS_PITCH + pair * 16 + k / 2 * 8] = sums[pair][group][k];
  sf_barrier();
}

/* Neighbouring clusters share their weights, through the cache. */
SF_KERNEL(32 * SF_WARPS, SF_RESIDENT)
void SF_ENTRY_0(const sf_skinny_params p, const i64 first_block) {
  const u32 across = ((u32)p.shape.columns + SF_COLUMNS - 1) / SF_COLUMNS;
  const u32 down = ((u32)p.shape.rows + SF_TILE_ROWS - 1) / SF_TILE_ROWS;
  const u32 tile = (u32)SF_BLOCK / SF_SPLITS, split = (u32)SF_BLOCK % SF_SPLITS;
  u32 row = 0, column = tile, batch = 0;
  /* These would delay the first loads by a quarter of a microsecond. */
  if (!SF_IS_ONE_BAND && (down > 1 || tile >= across))
    row = tile % down, column = tile / down % across, batch = tile / down / across;
  const u32 warp = sf_uniform((u32)SF_THREAD_X / 32);
  sf_corner at = {batch,
                  (i64)row * SF_TILE_ROWS,
                  (i64)column * SF_COLUMNS,
                  SF_TILE_ROWS,
                  SF_COLUMNS - 1,
                  (i32)((split * SF_WARPS + warp) * 4 * SF_CHUNKS),
                  SF_ROOMS_PLACE + warp * SF_ROOM_BYTES};
  if (row == down - 1) at.rows = (i32)(p.shape.rows - at.row);
  if (column == across - 1) at.last_column = (i32)(p.shape.columns - at.column - 1);
  if (SF_SPLITS > 1) sf_open_mailboxes(1);

  const sf_lines lines = sf_find_lines(&p, 0, at);
  sf_step first = {{{{0}}}};
  sf_start_product(&first, &p, &lines, at, first_block);

  sf_sums sums = {{{0}}};
#if SF_COMBINATION == SF_SUMMED
  const sf_lines second = sf_find_lines(&p, 1, at);
  sf_step other = first;
  if (at.first_run < second.runs) sf_fetch_left(&other, &second, at, at.first_run);
  sf_add_product(sums, other, 0, &p, &second, at);
  SF_UNROLL for (i32 i = 0; i < SF_LINES / 2 * SF_GROUPS; i++) SF_EACH(4)
      sums[i / SF_GROUPS][i % SF_GROUPS][k] *= (f32)p.shape.factor;
#endif
  if (SF_HOLDS_RIGHT)
    sf_add_held(sums, &first, &p, &lines, at, first_block);
  else
    sf_add_product(sums, first, 1, &p, &lines, at);
  sf_share_sums(sums, at.room);
  if (SF_SPLITS > 1) sf_send_to_first_block(at, split);
  if (split) return;
  sf_round_tile(&p, at);
  const u32 tiles_across = ((u32)p.shape.columns + SF_TILE_COLUMNS - 1) / SF_TILE_COLUMNS;
  SF_KEEP_LOOP
  for (i32 own = warp / (SF_FINISHERS / 32);
       own < SF_SPAN && own * SF_TILE_COLUMNS <= at.last_column; own += SF_WARPS)
    sf_finish_tile(p.finish, ((i64)batch * down + row) * tiles_across + column * SF_SPAN + own,
                   SF_TILE_PLACE(own), (u32)SF_THREAD_X % SF_FINISHERS);
  sf_outlast_earlier_launch(first_block);
}
