/* attention_one_row.cuh: a row of attention by one warp, at any width and strides, with no tiles.
 */

/* Each lane takes `count` columns, 32 apart, and at most 8. */
SF_INLINE void sf_attend_to_row(const sf_attention_call *p, i32 batch, i32 head, i32 query,
                                i32 first_column, i32 count) {
  const i32 lane = SF_THREAD_X & 31, column = first_column + lane;
  const sf_operand *own = (const sf_operand *)sf_row_of(&p->query, batch, head, query);
  f32 top = SF_MINUS_INFINITY, total = 0, sums[8] = {0};
  SF_KEEP_LOOP
  for (i32 first = 0; first < p->keys; first += 32) {
    const i32 key = first + lane;
    f32 score = SF_MINUS_INFINITY;
    if (key < p->keys && sf_is_live(p, batch, head, query, key)) {
      const sf_operand *other =
          sf_key_at(p, SF_OF_KEYS, head, sf_locate_key(p, SF_OF_KEYS, batch, key));
      f32 product = 0;
      SF_KEEP_LOOP
      for (i32 i = 0; i < p->width; i++)
        product = sf_fma_f32(SF_WIDEN(own[i * p->query.strides[3]]),
                             SF_WIDEN(other[i * p->key.strides[3]]), product);
      score = sf_score(p, batch, head, query, key, product);
    }
    f32 highest = SF_LIBM(fmaxf)(top, score);
    SF_EACH(5) highest = SF_LIBM(fmaxf)(highest, sf_shuffle_xor_f32(highest, 1 << k));
    const f32 base = highest == SF_MINUS_INFINITY ? 0 : highest;
    const f32 rescale = sf_exp_f32((top - base) * p->factor);
    const f32 weight = sf_exp_f32((score - base) * p->factor);
    const f32 kept = score == SF_MINUS_INFINITY ? 0 : weight * sf_kept(p, batch, head, query, key);
    top = highest;
    total *= rescale;
    SF_EACH(count) sums[k] *= rescale;
    SF_KEEP_LOOP
    for (i32 i = 0; i < 32; i++) {
      const f32 share = sf_f32_bits_u32(sf_from_lane(sf_u32_bits_f32(kept), i));
      total += sf_f32_bits_u32(sf_from_lane(sf_u32_bits_f32(weight), i));
      if (!sf_from_lane(score != SF_MINUS_INFINITY, i)) continue;
      const sf_operand *value =
          sf_key_at(p, SF_OF_VALUES, head, sf_locate_key(p, SF_OF_VALUES, batch, first + i));
      SF_EACH(count)
      if (column + 32 * k < p->value_width)
        sums[k] += share * SF_WIDEN(value[(column + 32 * k) * p->value.strides[3]]);
    }
  }
  total = sf_with_sink(p, batch, head, query, top, total);
  if (!column) sf_store_log_sum_exp(p, batch, head, query, top, total);
  sf_operand *output = (sf_operand *)sf_row_of(&p->output, batch, head, query);
  SF_EACH(count)
  if (column + 32 * k < p->value_width)
    output[(column + 32 * k) * p->output.strides[3]] = SF_ROUND(total == 0 && p->keys ? SF_BLIND
                                                                : total == 0          ? 0
                                                                             : sums[k] / total);
}
