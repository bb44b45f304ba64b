/* attention_results.cuh: from a consumer's sums to its rows of the output, or to their parts. */

SF_INLINE void store_part(const sf_attention_call *p, row_place row, i32 split, f32 top, f32 total,
                          const f32 *sums) {
  const i32 column = LANE % 4 * 2;
  if (!row.exists) return;
  const i64 number = ((i64)row.batch * p->heads + row.head) * p->queries + row.query;
  f32 *own = p->partials + (number * p->splits + split) * PART_FLOATS;
  SF_EACH(SUMS / 4) put_pair(own + column + 8 * k, sums[4 * k], sums[4 * k + 1]);
  if (!column) put_pair(own + PART_FLOATS - 2, top, total);
}

/* Four lanes hold two rows. */
SF_INLINE void store_rows(const sf_attention_call *p, const row_place *rows,
                          const row_result *results, const f32 *sums) {
  const i32 column = LANE % 4 * 2;
  u32 pairs[2][SUMS / 4];
  SF_EACH(SUMS / 2)
  pairs[k % 2][k / 2] =
      SF_PACK_PAIR(sums[2 * k] * results[k % 2].inverse, sums[2 * k + 1] * results[k % 2].inverse);
  if (p->stores_vectors) {
    /* Neighbouring lanes trade pairs, so that a row is written in whole sectors. */
    const b8 is_odd = LANE & 1;
    const i32 first = is_odd * 8 + (LANE & 2) * 2;
    u32 given[SUMS / 4];
    SF_EACH(SUMS / 4) {
      const u32 *own = pairs[k % 2] + k / 2 * 2;
      given[k] = sf_shuffle_xor_u32(is_odd ? own[0] : own[1], 1);
    }
    SF_EACH(SUMS / 4) {
      const u32 *own = pairs[k % 2] + k / 2 * 2;
      const u32 four[2] = {is_odd ? given[k] : own[0], is_odd ? own[1] : given[k]};
      if (k / 2 * 16 < (!rows[k % 2].exists ? 0 : p->value_width - first))
        sf_put(results[k % 2].output + first + k / 2 * 16, four, 8);
    }
  } else {
    SF_KEEP_LOOP
    for (i32 own = column; own < p->value_width; own += 8) {
      SF_EACH(4)
      if (rows[k / 2].exists && own + k % 2 < p->value_width)
        results[k / 2].output[(own + k % 2) * p->output.strides[3]] = pairs[k / 2][0] >> k % 2 * 16;
      SF_EACH(SUMS / 2 - 2) pairs[k % 2][k / 2] = pairs[k % 2][k / 2 + 1];
    }
  }
}

/* For a row whose top is not moderate: the faint tiles that were skipped may have had weight. */
SF_INLINE void mend_row(const sf_attention_call *p, row_place row, i32 box, i32 boxes) {
  const sf_job job = {row.batch, row.head / p->tile_heads * p->tile_heads,
                      row.query / p->tile_queries * p->tile_queries};
  if (!has_clear_tile(p, job)) return;
  sf_sync_warp();
  sf_attend_to_row(p, row.batch, row.head, row.query, 64 * box, 2 * boxes);
}

/* A warp merges 64 columns of a row. */
SF_INLINE void merge_box(const sf_attention_call *p, row_place row, const f32 *parts, i32 box) {
  const i32 column = 64 * box + 2 * LANE;
  const part_columns all = merge_parts(p, parts, p->splits, column % (2 * SUMS), 16, 0);
  store_columns(p, row, column, place_of(p, row, column), all);
  if (SF_TESTS_TOPS && !is_moderate(p, all.top)) mend_row(p, row, box, 1);
}
