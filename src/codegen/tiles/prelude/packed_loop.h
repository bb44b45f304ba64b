/* packed_loop.h: register tiles on a CPU, with the lanes along the rows.
 *
 * Only the left operand is packed, in panels of SF_OWN_VECTORS registers' rows. The right one is
 * broadcast an element at a time, so weights are read where they lie. A thread sums a block of
 * tiles, a step of the depth at a time: the step's panels stay in the second cache, and
 * SF_OWN_COLUMNS lines of weights in the first. Sums lie column by column until a tile is whole. */

#define SF_OWN_VECTORS 3
#define SF_PANEL_ROWS (SF_OWN_VECTORS * SF_WIDTH)
#define SF_LINE_STEPS (SF_CACHE_LINE / SF_SUM_BYTES)
#define SF_STAGED_PITCH (SF_TILE_COLUMNS + SF_LINE_STEPS)

typedef struct {
  i64 batch, row, rows, column, columns;
  i64 height; /* its rows, in whole panels */
  i64 origin; /* of its batch's windows */
} sf_block;

#define SF_EXCHANGE(v, d)                                                                          \
  SF_UNROLLED (i, SF_WIDTH)                                                                        \
    if (!(i & d)) {                                                                                \
      const sf_register a = v[i], b = v[i + d];                                                    \
      v[i] = SF_SHUFFLE(a, b, SF_LOW, d), v[i + d] = SF_SHUFFLE(a, b, SF_HIGH, d);                 \
    }

SF_INLINE void sf_transpose(sf_register v[SF_WIDTH]) {
#if SF_WIDTH > 8
  SF_EXCHANGE(v, 8)
#endif
#if SF_WIDTH > 4
  SF_EXCHANGE(v, 4)
#endif
#if SF_WIDTH > 2
  SF_EXCHANGE(v, 2)
#endif
  SF_EXCHANGE(v, 1)
}

/* Packs one register's rows, of which `rows` exist. The last stands in for the others. */
SF_OUTLINE void sf_pack_rows(sf_register *restrict to, const sf_operand *from, i64 line_stride,
                             i64 depth_stride, i64 rows, i64 count) {
  i64 k = 0;
  if (depth_stride == 1)
    for (; k + SF_WIDTH <= count; k += SF_WIDTH) {
      sf_register v[SF_WIDTH];
      SF_UNROLLED (i, SF_WIDTH) {
        const sf_operand *row = from + sf_least(i, rows - 1) * line_stride + k;
        v[i] = sf_load_operands(row);
        __builtin_prefetch(row + SF_WIDTH * line_stride);
      }
      sf_transpose(v);
      SF_UNROLLED (i, SF_WIDTH) to[sf_place_of(k + i) * SF_OWN_VECTORS] = v[i];
    }
  else if (line_stride == 1 && rows >= SF_WIDTH)
    for (; k < count; k++)
      to[sf_place_of(k) * SF_OWN_VECTORS] = sf_load_operands(from + k * depth_stride);
  for (; k < count; k++)
    for (i64 i = 0; i < SF_WIDTH; i++)
      to[sf_place_of(k) * SF_OWN_VECTORS][i] =
          i < rows ? SF_WIDEN(from[i * line_stride + k * depth_stride]) : 0;
}

/* Widens `count` elements that lie `stride` apart. */
SF_INLINE void sf_stage(sf_sum *to, const sf_operand *from, i64 stride, i64 count) {
  i64 i = 0;
  for (; stride == 1 && i + SF_WIDTH <= count; i += SF_WIDTH)
    *(sf_unaligned *)(to + i) = sf_load_operands(from + i);
  for (; i < count; i++) to[i] = SF_WIDEN(from[i * stride]);
}

/* SF_OWN_COLUMNS lines of weights over one step of the depth. */
typedef struct {
  const sf_sum *lines[SF_OWN_COLUMNS];
  i64 stride, count;
  const i64 *offsets; /* of windows, in place of the stride */
  i64 ahead;          /* the elements from each to one that is wanted soon */
  sf_sum factor;
  b8 is_first;
} sf_weights;

SF_INLINE void sf_multiply_panel(const int vectors, const sf_register *panel, const sf_weights *w,
                                 sf_register *sums, i64 pitch) {
  sf_register own[SF_OWN_COLUMNS][SF_OWN_VECTORS];
  SF_UNROLLED (j, SF_OWN_COLUMNS)
    SF_UNROLLED (i, vectors) own[j][i] = sf_broadcast(0);
  const i64 stride = w->stride;
  const sf_register *const end = panel + w->count * SF_OWN_VECTORS;
  const i64 *offsets = w->offsets;
  for (i64 at = 0; panel < end;) {
    SF_UNROLLED (j, SF_HAS_WINDOWS ? 0 : SF_OWN_COLUMNS)
      __builtin_prefetch(w->lines[j] + at + w->ahead);
    const sf_register *stop = panel + SF_LINE_STEPS * SF_OWN_VECTORS;
    if (SF_HAS_WINDOWS || stop > end) stop = end;
    do {
      if (SF_HAS_WINDOWS) at = *offsets++, __builtin_prefetch(w->lines[0] + at + SF_LINE_STEPS);
      sf_register left[SF_OWN_VECTORS];
      SF_UNROLLED (i, vectors) left[i] = panel[i];
      SF_UNROLLED (j, SF_OWN_COLUMNS) {
        const sf_register right = sf_broadcast(w->lines[j][at]);
        SF_UNROLLED (i, vectors) own[j][i] = sf_multiply_add(left[i], right, own[j][i]);
      }
      at += stride, panel += SF_OWN_VECTORS;
    } while (panel < stop);
  }
  const sf_register factor = sf_broadcast(w->factor);
  if (!w->is_first)
    SF_UNROLLED (j, SF_OWN_COLUMNS)
      SF_UNROLLED (i, vectors)
        own[j][i] = sums[j * pitch + i] + (SF_PRODUCTS > 1 ? own[j][i] * factor : own[j][i]);
  SF_UNROLLED (j, SF_OWN_COLUMNS)
    SF_UNROLLED (i, vectors) sums[j * pitch + i] = own[j][i];
}

SF_OUTLINE void sf_multiply_panels(const sf_register *panel, const sf_weights *restrict w,
                                   sf_register *restrict sums, i64 rows, i64 pitch) {
  for (; rows > 2 * SF_WIDTH; rows -= SF_PANEL_ROWS) {
    sf_multiply_panel(3, panel, w, sums, pitch);
    panel += w->count * SF_OWN_VECTORS, sums += SF_OWN_VECTORS;
  }
  if (rows > SF_WIDTH)
    sf_multiply_panel(2, panel, w, sums, pitch);
  else if (rows > 0)
    sf_multiply_panel(1, panel, w, sums, pitch);
}

/* Points `w` at the block's columns from `column` on, in memory or in a copy that it makes. */
SF_INLINE void sf_find_weights(const sf_cpu_params *p, int product, const sf_block *b, i64 column,
                               i64 first, sf_sum *staged, sf_weights *w) {
  const sf_tile_operand *x = &p->shape.products[product].right;
  const i64 left = b->columns - column, pitch = p->blocking.depth_step + SF_LINE_STEPS;
  const b8 is_last = left <= SF_OWN_COLUMNS;
  const i64 next_column = b->column + (is_last ? 0 : column + SF_OWN_COLUMNS);
  const i64 next_first = is_last ? first + w->count : first;
  w->stride = 1, w->ahead = 0;
  SF_UNROLLED (j, SF_OWN_COLUMNS) w->lines[j] = staged + j * pitch;
#if SF_PROLOGUE_PARTS
  const f32 bytes = (f32)x->line_stride / (f32)p->shape.products[product].depth;
  const char *next = x->data + next_column * x->line_stride + (i64)((f32)next_first * bytes);
  for (i64 i = 0; i < (i64)((f32)w->count * sf_minimum_f32(bytes, 8)); i += SF_CACHE_LINE)
    SF_UNROLLED (j, SF_OWN_COLUMNS) __builtin_prefetch(next + j * x->line_stride + i);
  sf_unpack_lines(p, product, b->column + column, first, w->count, staged, pitch);
#elif SF_HAS_WINDOWS
  i64 *const steps = (i64 *)staged, *const places = steps + p->blocking.depth_step;
  if (!column) sf_list_offsets(&p->blocking.windows.depth, first, w->count, steps);
  if (!column && !first)
    sf_list_offsets(&p->blocking.windows.columns, b->column, b->columns, places);
  w->offsets = steps;
  SF_UNROLLED (j, SF_OWN_COLUMNS)
    w->lines[j] = (const sf_sum *)x->data + b->origin + places[column + sf_least(j, left - 1)];
#else
  const sf_operand *from = sf_element(x, b->batch, b->column + column, first);
  if (x->line_stride == 1 && x->depth_stride != 1) {
    for (i64 k = 0; column % SF_TILE_COLUMNS == 0 && k < w->count; k++) {
      for (i64 i = 0; i < SF_TILE_COLUMNS; i += SF_CACHE_LINE / sizeof *from)
        __builtin_prefetch(from + (k + 8) * x->depth_stride + i);
      sf_stage(staged + k * SF_STAGED_PITCH, from + k * x->depth_stride, 1,
               sf_least(left, SF_TILE_COLUMNS));
    }
    w->stride = SF_STAGED_PITCH;
    SF_UNROLLED (j, SF_OWN_COLUMNS)
      w->lines[j] = staged + column % SF_TILE_COLUMNS + sf_least(j, left - 1);
    return;
  }
  const i64 ahead = sf_element(x, b->batch, next_column, next_first) - from;
  if (sizeof(sf_operand) == sizeof(sf_sum)) {
    w->stride = x->depth_stride, w->ahead = ahead;
    SF_UNROLLED (j, SF_OWN_COLUMNS)
      w->lines[j] = (const sf_sum *)from + sf_least(j, left - 1) * x->line_stride;
    return;
  }
  for (i64 j = 0; j < SF_OWN_COLUMNS; j++) {
    const sf_operand *line = from + sf_least(j, left - 1) * x->line_stride;
    for (i64 i = 0; i < w->count; i += SF_CACHE_LINE / sizeof *line)
      __builtin_prefetch(line + ahead + i);
    sf_stage(staged + j * pitch, line, x->depth_stride, w->count);
  }
#endif
}

SF_INLINE sf_register *sf_sums_of(const sf_cpu_params *p, const sf_block *b, int plane, i64 column,
                                  char *scratch) {
  const i64 line = plane * p->blocking.column_tiles * SF_TILE_COLUMNS + column;
  return (sf_register *)(scratch + p->blocking.sums) + line * (b->height / SF_WIDTH);
}

SF_OUTLINE void sf_sum_block(const sf_cpu_params *p, const sf_block *b, b8 is_packed,
                             char *scratch) {
  const sf_cpu_blocking *blocking = &p->blocking;
  for (int product = 0; product < SF_PRODUCTS; product++) {
    const sf_tile_product *of = &p->shape.products[product];
    for (i64 first = 0; first < of->depth || !first; first += blocking->depth_step) {
      sf_weights w = {.count = sf_least(blocking->depth_step, of->depth - first),
                      .factor = product ? (sf_sum)p->shape.factor : 1,
                      .is_first = !product && !first};
      sf_register *panels = (sf_register *)(scratch + blocking->left[product]);
      if (blocking->keeps_left) panels += first * (b->height / SF_WIDTH);
      for (i64 row = 0; !is_packed && row < b->rows; row += SF_WIDTH)
        sf_pack_rows(panels + row / SF_PANEL_ROWS * SF_OWN_VECTORS * w.count +
                         row % SF_PANEL_ROWS / SF_WIDTH,
                     sf_element(&of->left, b->batch, b->row + row, first), of->left.line_stride,
                     of->left.depth_stride, b->rows - row, w.count);
      for (int plane = 0; plane < SF_PLANES; plane++)
        for (i64 column = 0; column < b->columns; column += SF_OWN_COLUMNS) {
          sf_find_weights(p, product + plane, b, column, first,
                          (sf_sum *)(scratch + blocking->right), &w);
          sf_multiply_panels(panels, &w, sf_sums_of(p, b, plane, column, scratch), b->rows,
                             b->height / SF_WIDTH);
        }
    }
  }
}

/* Turns the sums at a place in the block into a tile. */
SF_OUTLINE void sf_make_tile(const sf_cpu_params *p, const sf_block *b, i64 row, i64 column,
                             char *scratch) {
  const i64 rows = sf_least(b->rows - row, SF_TILE_ROWS), pitch = b->height / SF_WIDTH;
  const i64 columns = sf_least(b->columns - column, SF_TILE_COLUMNS);
  for (int plane = 0; plane < SF_PLANES; plane++)
    for (i64 j = 0; j < columns; j += SF_WIDTH) {
      const sf_register *from = sf_sums_of(p, b, plane, column + j, scratch) + row / SF_WIDTH;
      sf_sum *to = (sf_sum *)scratch + plane * SF_PLANE_SIZE + j;
      sf_register bias = {0};
      for (int k = 0; SF_HAS_BIAS && k < SF_WIDTH; k++)
        bias[k] = sf_bias_of(p, plane, b->column + column + j + k);
      for (i64 i = 0; i < rows; i += SF_WIDTH, from++) {
        sf_register v[SF_WIDTH];
        SF_UNROLLED (k, SF_WIDTH) v[k] = from[k * pitch];
        sf_transpose(v);
        SF_UNROLLED (k, SF_WIDTH)
          *(sf_register *)(to + (i + k) * SF_TILE_PITCH) = SF_HAS_BIAS ? v[k] + bias : v[k];
      }
    }
}

/* A block of the launch is one thread's rectangle of tiles. */
SF_KERNEL void SF_ENTRY_0(const void *params, i64 first_block, i64 end_block, char *scratch) {
  const sf_cpu_params *p = params;
  const sf_cpu_blocking *blocking = &p->blocking;
  const i64 down = sf_parts_of(p->shape.rows, SF_TILE_ROWS), strips = p->shape.batch * down;
  const i64 across = sf_parts_of(p->shape.columns, SF_TILE_COLUMNS);
  for (i64 share = first_block; share < end_block; share++) {
    const i64 y = share / blocking->across, x = share % blocking->across;
    const i64 first = across * x / blocking->across, end = across * (x + 1) / blocking->across;
    const i64 end_strip = strips * (y + 1) / blocking->down;
    for (i64 strip = strips * y / blocking->down, tall; strip < end_strip; strip += tall) {
      const i64 remaining = sf_least(end_strip - strip, down - strip % down);
      tall = sf_parts_of(remaining, sf_parts_of(remaining, blocking->row_tiles));
      sf_block b = {.batch = strip / down, .row = strip % down * SF_TILE_ROWS};
      b.rows = sf_least(tall * SF_TILE_ROWS, p->shape.rows - b.row);
      b.height = sf_parts_of(b.rows, SF_PANEL_ROWS) * SF_PANEL_ROWS;
      if (SF_HAS_WINDOWS) b.origin = sf_seek(&blocking->windows.batch, b.batch).offset;
      for (i64 tile = first; tile < end; tile += blocking->column_tiles) {
        const i64 wide = sf_least(blocking->column_tiles, end - tile);
        b.column = tile * SF_TILE_COLUMNS;
        b.columns = sf_least(wide * SF_TILE_COLUMNS, p->shape.columns - b.column);
        sf_sum_block(p, &b, blocking->keeps_left && tile > first, scratch);
        for (i64 i = 0; i < tall; i++)
          for (i64 j = 0; j < wide; j++) {
            sf_make_tile(p, &b, i * SF_TILE_ROWS, j * SF_TILE_COLUMNS, scratch);
            sf_round_and_finish(p, (strip + i) * across + tile + j,
                                sf_least(b.rows - i * SF_TILE_ROWS, SF_TILE_ROWS), scratch);
          }
      }
    }
  }
}
