/* stencil_loop.h: a few rows on a CPU times a view of windows, as in a depthwise convolution.
 *
 * The lanes run along the columns, which are neighbouring places. Where a line of places ends
 * within a register, the other lanes are summed too, and the next register overwrites them. */

#define SF_OWN_VECTORS 8

#define SF_EVEN_LANE(k, x) 2 * k
SF_INLINE sf_register sf_load_places(const sf_operand *from) {
  const sf_register low = sf_load_operands(from);
  if (SF_PLACE_STRIDE == 1) return low;
  return SF_SHUFFLE(low, sf_load_operands(from + SF_WIDTH), SF_EVEN_LANE, 0);
}

/* Some neighbours in one line of places. */
typedef struct {
  const sf_operand *from;
  i64 column, lanes;
} sf_places;

/* One row of the left operand, over one step of the depth. */
typedef struct {
  const sf_operand *weights;
  const i64 *offsets;
  i64 stride, count;
} sf_taps;

SF_INLINE void sf_sum_registers(const sf_places *places, const sf_taps *taps, sf_sum *to) {
  sf_register sums[SF_OWN_VECTORS] = {0};
  for (i64 k = 0; k < taps->count; k++) {
    const sf_register weight = sf_broadcast(taps->weights[k * taps->stride]);
    SF_UNROLLED (v, SF_OWN_VECTORS)
      sums[v] = sf_multiply_add(weight, sf_load_places(places[v].from + taps->offsets[k]), sums[v]);
  }
  SF_UNROLLED (v, SF_OWN_VECTORS) *(sf_unaligned *)(to + places[v].column) = sums[v];
}

/* The same sums, for places whose registers would reach past the end of memory. */
SF_OUTLINE void sf_sum_lanes(const sf_places *places, const sf_taps *taps, sf_sum *to) {
  sf_register sum = {0}, given = {0};
  for (i64 k = 0; k < taps->count; k++) {
    for (i64 i = 0; i < places->lanes; i++)
      given[i] = places->from[taps->offsets[k] + i * SF_PLACE_STRIDE];
    sum = sf_multiply_add(sf_broadcast(taps->weights[k * taps->stride]), given, sum);
  }
  *(sf_unaligned *)(to + places->column) = sum;
}

/* Cuts a tile's columns into registers, and returns how many. */
SF_OUTLINE i64 sf_list_places(const sf_window_axes *axes, const sf_operand *origin, i64 first,
                              i64 columns, sf_places *to) {
  sf_cursor at = sf_seek(axes, first);
  i64 count = 0;
  for (i64 column = 0, line; column < columns; column += line, sf_advance(axes, &at, line)) {
    line = sf_least(*axes->extents - *at.indices, columns - column);
    for (i64 j = 0; j < line; j += SF_WIDTH)
      to[count++] = (sf_places){origin + at.offset + j * SF_PLACE_STRIDE, column + j,
                                sf_least(line - j, SF_WIDTH)};
  }
  return count;
}

SF_OUTLINE void sf_sum_row(const sf_places *places, i64 count, const sf_operand *last_safe,
                           const sf_taps *restrict taps, sf_sum *restrict to) {
  for (i64 i = 0; i < count;) {
    sf_places own[SF_OWN_VECTORS];
    b8 is_safe = 1;
    SF_UNROLLED (v, SF_OWN_VECTORS) {
      own[v] = places[sf_least(i + v, count - 1)];
      is_safe &= own[v].from <= last_safe;
    }
    if (is_safe)
      sf_sum_registers(own, taps, to), i += SF_OWN_VECTORS;
    else
      sf_sum_lanes(places + i++, taps, to);
  }
}

SF_KERNEL void SF_ENTRY_0(const void *params, i64 first_block, i64 end_block, char *scratch) {
  const sf_cpu_params *p = params;
  const sf_tile_product *of = p->shape.products;
  const sf_windows *windows = &p->blocking.windows;
  const sf_operand *const source = (const sf_operand *)of->right.data;
  const sf_operand *const last_safe =
      source + windows->last_window + 1 - SF_WIDTH * SF_PLACE_STRIDE;
  const i64 across = sf_parts_of(p->shape.columns, SF_TILE_COLUMNS), step = p->blocking.depth_step;
  i64 *const offsets = (i64 *)(scratch + p->blocking.right);
  sf_sum *const part = (sf_sum *)(scratch + p->blocking.sums);
  sf_places places[SF_TILE_COLUMNS];
  sf_list_offsets(&windows->depth, 0, of->depth, offsets);
  for (i64 number = first_block; number < end_block; number++) {
    const i64 batch = number / across, column = number % across * SF_TILE_COLUMNS;
    const i64 columns = sf_least(SF_TILE_COLUMNS, p->shape.columns - column);
    const i64 count =
        sf_list_places(&windows->columns, source + sf_seek(&windows->batch, batch).offset, column,
                       columns, places);
    for (i64 first = 0; first < of->depth; first += step)
      for (i64 row = 0; row < p->shape.rows; row++) {
        const sf_taps taps = {sf_element(&of->left, batch, row, first), offsets + first,
                              of->left.depth_stride, sf_least(step, of->depth - first)};
        sf_sum *to = (sf_sum *)scratch + row * SF_TILE_PITCH;
        sf_sum_row(places, count, last_safe, &taps, first ? part : to);
        for (i64 j = 0; first && j < columns; j += SF_WIDTH)
          *(sf_register *)(to + j) += *(sf_register *)(part + j);
      }
    sf_round_and_finish(p, number, p->shape.rows, scratch);
  }
}
