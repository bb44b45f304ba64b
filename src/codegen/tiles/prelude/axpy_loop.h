/* axpy_loop.h: a few rows on a CPU, times weights that are contiguous along the columns.
 *
 * A thread sums a span of tiles at once, so that it reads long stretches of memory. It adds
 * SF_OWN_DEPTH of those at a time to every row's sums, which stay in the cache. */

#define SF_OWN_DEPTH 4
#define SF_OWN_VECTORS 2
#define SF_OWN_WIDTH (SF_OWN_VECTORS * SF_WIDTH)

SF_INLINE void sf_add_stretches(const int count, const sf_operand *from, i64 stride,
                                const sf_sum *left, i64 rows, i64 columns, sf_sum factor,
                                sf_sum *sums, i64 pitch) {
  i64 j = 0;
  for (; j + SF_OWN_WIDTH <= columns; j += SF_OWN_WIDTH) {
    sf_register right[SF_OWN_DEPTH][SF_OWN_VECTORS];
    SF_UNROLLED (k, count)
      SF_UNROLLED (v, SF_OWN_VECTORS) {
        const sf_operand *place = from + k * stride + j + v * SF_WIDTH;
        right[k][v] = sf_load_operands(place);
        if (v * SF_WIDTH * sizeof *place % SF_CACHE_LINE == 0)
          __builtin_prefetch(place + SF_OWN_DEPTH * stride);
      }
    for (i64 i = 0; i < rows; i++) {
      sf_register own[SF_OWN_VECTORS], *to = (sf_register *)(sums + i * pitch + j);
      SF_UNROLLED (k, count) {
        const sf_register x = sf_broadcast(left[i * SF_OWN_DEPTH + k]);
        SF_UNROLLED (v, SF_OWN_VECTORS)
          own[v] = k ? sf_multiply_add(x, right[k][v], own[v]) : x * right[k][v];
      }
      SF_UNROLLED (v, SF_OWN_VECTORS) to[v] += SF_PRODUCTS > 1 ? own[v] * factor : own[v];
    }
  }
  for (; j < columns; j++)
    for (i64 i = 0; i < rows; i++) {
      sf_sum own = 0;
      for (int k = 0; k < count; k++)
        own += left[i * SF_OWN_DEPTH + k] * SF_WIDEN(from[k * stride + j]);
      sums[i * pitch + j] += own * factor;
    }
}

/* Each step of the depth is summed in `part`, so that a long sum drifts less. */
SF_OUTLINE void sf_add_span(const sf_cpu_params *p, int product, i64 batch, i64 column, i64 columns,
                            sf_sum factor, sf_sum *restrict sums, sf_sum *restrict part,
                            i64 pitch) {
  const sf_tile_product *of = &p->shape.products[product];
  const i64 rows = p->shape.rows, stride = of->right.depth_stride;
  for (i64 k = 0; k < of->depth;) {
    __builtin_memset(part, 0, rows * pitch * sizeof *part);
    for (const i64 end = sf_least(k + p->blocking.depth_step, of->depth); k < end;) {
      const int count = end - k < SF_OWN_DEPTH ? 1 : SF_OWN_DEPTH;
      const sf_operand *from = sf_element(&of->right, batch, column, k);
      sf_sum left[SF_TILE_ROWS * SF_OWN_DEPTH];
      for (i64 i = 0; i < rows; i++)
        for (int own = 0; own < count; own++)
          left[i * SF_OWN_DEPTH + own] = SF_WIDEN(*sf_element(&of->left, batch, i, k + own));
      if (count == 1)
        sf_add_stretches(1, from, stride, left, rows, columns, factor, part, pitch);
      else
        sf_add_stretches(SF_OWN_DEPTH, from, stride, left, rows, columns, factor, part, pitch);
      k += count;
    }
    for (i64 i = 0; i < rows * pitch / SF_WIDTH; i++)
      ((sf_register *)sums)[i] += ((sf_register *)part)[i];
  }
}

SF_KERNEL void SF_ENTRY_0(const void *params, i64 first_block, i64 end_block, char *scratch) {
  const sf_cpu_params *p = params;
  const i64 across = sf_parts_of(p->shape.columns, SF_TILE_COLUMNS), rows = p->shape.rows;
  sf_sum *const sums = (sf_sum *)(scratch + p->blocking.sums);
  for (i64 number = first_block, wide; number < end_block; number += wide) {
    const i64 batch = number / across, column = number % across * SF_TILE_COLUMNS;
    const i64 remaining = sf_least(end_block - number, across - number % across);
    wide = sf_parts_of(remaining, sf_parts_of(remaining, p->blocking.column_tiles));
    const i64 pitch = wide * SF_TILE_COLUMNS + SF_CACHE_LINE / SF_SUM_BYTES, size = rows * pitch;
    const i64 columns = sf_least(wide * SF_TILE_COLUMNS, p->shape.columns - column);
    for (int plane = 0; plane < SF_PLANES; plane++) {
      for (i64 j = 0; j < pitch; j++) sums[plane * size + j] = sf_bias_of(p, plane, column + j);
      for (i64 i = 1; i < rows; i++)
        __builtin_memcpy(sums + plane * size + i * pitch, sums + plane * size,
                         pitch * sizeof *sums);
      for (int product = 0; product < SF_PRODUCTS; product++)
        sf_add_span(p, plane + product, batch, column, columns,
                    product ? (sf_sum)p->shape.factor : 1, sums + plane * size,
                    sums + SF_PLANES * size, pitch);
    }
    for (i64 tile = 0; tile < wide; tile++) {
      for (int plane = 0; plane < SF_PLANES; plane++)
        for (i64 i = 0; i < rows; i++)
          __builtin_memcpy((sf_sum *)scratch + plane * SF_PLANE_SIZE + i * SF_TILE_PITCH,
                           sums + plane * size + i * pitch + tile * SF_TILE_COLUMNS,
                           SF_TILE_COLUMNS * sizeof *sums);
      sf_round_and_finish(p, number + tile, rows, scratch);
    }
  }
}
