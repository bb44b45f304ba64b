/* attention_results.cuh: from a row's sums to its output.
 *
 * Where the keys are split, each part of a row is its sums, its top and its total. A last launch
 * merges them in their order. */

#define PART_FLOATS (64 * SF_VALUE_BOXES + 2)

SF_INLINE f32 base_of(f32 top) { return top == SF_MINUS_INFINITY ? 0 : top; }

typedef struct {
  i32 batch, head, query;
  sf_truth exists;
} row_place;

typedef struct __attribute__((aligned(8), may_alias)) {
  f32 a, b;
} float_pair;

SF_INLINE void put_pair(f32 *place, f32 a, f32 b) {
  const float_pair pair = {a, b};
  *(float_pair *)place = pair;
}

SF_INLINE void store_part(const sf_attention_call *p, row_place row, i32 split, f32 top, f32 total,
                          const f32 *sums) {
  const i32 column = LANE % 4 * 2;
  if (!row.exists) return;
  const i64 number = ((i64)row.batch * p->heads + row.head) * p->queries + row.query;
  f32 *own = p->partials + (number * p->splits + split) * PART_FLOATS;
  SF_EACH(SUMS / 4) put_pair(own + column + 8 * k, sums[4 * k], sums[4 * k + 1]);
  if (!column) put_pair(own + PART_FLOATS - 2, top, total);
}

/* Where a row goes, and the factor for its sums. Those are 0 if it sees nothing. */
typedef struct {
  sf_operand *output;
  f32 inverse;
} row_result;

SF_INLINE row_result result_of(const sf_attention_call *p, row_place row, f32 top, f32 total) {
  total = sf_with_sink(p, row.batch, row.head, row.query, top, total);
  const row_result result = {(sf_operand *)sf_row_of(&p->output, row.batch, row.head, row.query),
                             total == 0 ? SF_BLIND : sf_fast_reciprocal_f32(total)};
  return result;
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

SF_INLINE sf_truth is_moderate(const sf_attention_call *p, f32 top) {
  return !SF_TESTS_TOPS || sf_abs_f32(top * p->factor) < 1e8f;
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
  enum { TOGETHER = 16 };
  const i32 column = 64 * box + 2 * LANE;
  const f32 factor = p->factor * LOG2_E;
  f32 top = SF_MINUS_INFINITY, total = 0, sums[2] = {0};
  SF_KEEP_LOOP
  for (i32 first = 0; first < p->splits; first += TOGETHER) {
    float_pair own[TOGETHER][2];
    f32 highest = top;
    SF_EACH(TOGETHER) {
      const f32 *part = parts + sf_minimum_i32(first + k, p->splits - 1) * PART_FLOATS;
      own[k][0] = *(const float_pair *)(part + column % (2 * SUMS));
      own[k][1] = *(const float_pair *)(part + PART_FLOATS - 2);
      highest = SF_LIBM(fmaxf)(highest, own[k][1].a);
    }
    const f32 base = base_of(highest), rescale = sf_fast_exp2_f32((top - base) * factor);
    top = highest, total *= rescale, sums[0] *= rescale, sums[1] *= rescale;
    SF_EACH(TOGETHER) {
      const f32 weight = sf_fast_exp2_f32((own[k][1].a - base) * factor);
      if (first + k < p->splits && own[k][1].b != 0)
        total += weight * own[k][1].b, sums[0] += weight * own[k][0].a,
            sums[1] += weight * own[k][0].b;
    }
  }
  if (!column) sf_store_log_sum_exp(p, row.batch, row.head, row.query, top, total);
  const row_result result = result_of(p, row, top, total);
  SF_EACH(2)
  if (column + k < p->value_width)
    result.output[(column + k) * p->output.strides[3]] = SF_ROUND(sums[k] * result.inverse);
  if (!is_moderate(p, top)) mend_row(p, row, box, 1);
}
