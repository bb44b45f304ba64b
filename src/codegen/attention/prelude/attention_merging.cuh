/* attention_merging.cuh: where the keys are split, each part of a row is its sums, its top and its
 * total. Parts are merged in their order. */

#define LANE (SF_THREAD_X & 31)
#define LOG2_E 1.44269504f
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

SF_INLINE sf_truth is_moderate(const sf_attention_call *p, f32 top) {
  return sf_abs_f32(top * p->factor) < 1e8f;
}

/* Two neighbouring columns of a part. */
typedef struct {
  f32 top, total, sums[2];
} part_columns;

/* Reads `together` parts at a time, which is at most 16, and divides their count if `is_even`. */
SF_INLINE part_columns merge_parts(const sf_attention_call *p, const f32 *parts, i32 count,
                                   i32 column, const i32 together, const b8 is_even) {
  const f32 factor = p->factor * LOG2_E;
  part_columns all = {SF_MINUS_INFINITY};
  SF_KEEP_LOOP
  for (i32 first = 0; first < count; first += together) {
    float_pair own[16][2];
    f32 highest = all.top;
    SF_EACH(together) {
      const f32 *part =
          parts + (is_even ? first + k : sf_minimum_i32(first + k, count - 1)) * PART_FLOATS;
      own[k][0] = *(const float_pair *)(part + column);
      own[k][1] = *(const float_pair *)(part + PART_FLOATS - 2);
      highest = SF_LIBM(fmaxf)(highest, own[k][1].a);
    }
    const f32 base = base_of(highest), rescale = sf_fast_exp2_f32((all.top - base) * factor);
    all.top = highest, all.total *= rescale, all.sums[0] *= rescale, all.sums[1] *= rescale;
    SF_EACH(together) {
      const f32 weight = sf_fast_exp2_f32((own[k][1].a - base) * factor);
      if ((!is_even && first + k >= count) || own[k][1].b == 0) continue;
      all.total = sf_fma_f32(weight, own[k][1].b, all.total);
      all.sums[0] = sf_fma_f32(weight, own[k][0].a, all.sums[0]);
      all.sums[1] = sf_fma_f32(weight, own[k][0].b, all.sums[1]);
    }
  }
  return all;
}

SF_INLINE sf_operand *place_of(const sf_attention_call *p, row_place row, i32 column) {
  return (sf_operand *)sf_row_of(&p->output, row.batch, row.head, row.query) +
         column * p->output.strides[3];
}

SF_INLINE void store_columns(const sf_attention_call *p, row_place row, i32 column,
                             sf_operand *place, part_columns all) {
  const f32 inverse = result_of(p, row, all.top, all.total).inverse;
  SF_EACH(2)
  if (column + k < p->value_width)
    place[k * p->output.strides[3]] = SF_ROUND(all.sums[k] * inverse);
  if (!column) sf_store_log_sum_exp(p, row.batch, row.head, row.query, all.top, all.total);
}
