/* lines.h: the scale and the group of a matmul's row or column. */

SF_INLINE f32 sf_scale_of(const sf_tile_scales scales, i64 line, i64 lines) {
  return SF_HAS_SCALES && line < lines ? scales.data[line * scales.stride] : 0;
}

/* Where a group ends, kept between `low` and `high`. An extra one has what the others leave. */
SF_INLINE i64 sf_group_end(const sf_tile_groups groups, i64 group, i64 low, i64 high) {
  if (group < 0 || group >= groups.count) return group < 0 ? low : high;
  const i64 end = groups.ends[group * groups.stride];
  return end < low ? low : end < high ? end : high;
}

/* The first group that ends after a position. */
SF_INLINE i64 sf_group_at(const sf_tile_groups groups, i64 position) {
  i64 first = 0;
  for (i64 count = groups.count; count;) {
    const b8 is_later = groups.ends[(first + count / 2) * groups.stride] <= position;
    if (is_later) first += count / 2 + 1;
    count = (count - is_later) / 2;
  }
  return first;
}
