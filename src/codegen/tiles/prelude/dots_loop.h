/* dots_loop.h: a few rows on a CPU, as dot products with the lanes along the depth.
 *
 * The weights come from memory once, SF_OWN_COLUMNS lines at a time. Further passes over the rows
 * find each step of them in the first cache. The left operand is copied, with its rows interleaved
 * a register at a time. */

#if SF_PROLOGUE_PARTS
typedef sf_sum sf_weight;
#define SF_LOAD_WEIGHTS(from) (*(const sf_register *)(from))
#else
typedef sf_operand sf_weight;
#define SF_LOAD_WEIGHTS sf_load_operands
#endif

/* The columns that are summed together. Where memory is the limit they lie far apart, so that each
 * continues a stream of its own: a processor fetches ahead in each stream, and one alone gets only
 * two thirds of its bandwidth. */
typedef struct {
  i64 first, spread, end;
  i64 next; /* the first of the following group */
} sf_columns;

/* The streams that are prefetched in turn, and how far each then moves. */
#define SF_STREAMS (SF_PROLOGUE_PARTS ? 1 : SF_OWN_COLUMNS)
typedef struct {
  const char *places[SF_STREAMS];
  i64 advance;
} sf_lookahead;

SF_INLINE void sf_look_ahead(sf_lookahead *ahead, const int bytes) {
  const char *place = ahead->places[0];
  SF_UNROLLED (i, (bytes + SF_CACHE_LINE - 1) / SF_CACHE_LINE)
    __builtin_prefetch(place + i * SF_CACHE_LINE);
  SF_UNROLLED (j, SF_STREAMS - 1) ahead->places[j] = ahead->places[j + 1];
  ahead->places[SF_STREAMS - 1] = place + ahead->advance;
}

#define SF_RUN_ELEMENT(k, from) SF_WIDEN((from)[k * SF_PROLOGUE_PARTS])
SF_OUTLINE void sf_copy_rows(const sf_tile_product *of, i64 batch, i64 rows, sf_register *to) {
  const i64 depth = of->depth, stride = of->left.depth_stride;
  for (i64 row = 0; row < rows; row++) {
    const sf_operand *from = sf_element(&of->left, batch, row, 0);
    i64 k = 0;
    for (; SF_PROLOGUE_PARTS < 2 && stride == 1 && k + SF_WIDTH <= depth; k += SF_WIDTH)
      to[k / SF_WIDTH * rows + row] = sf_load_operands(from + k);
#if SF_PROLOGUE_PARTS > 1
    for (; stride == 1 && k < depth; k += SF_RUN)
      SF_UNROLLED (part, SF_PROLOGUE_PARTS)
        to[(k / SF_WIDTH + part) * rows + row] =
            (sf_register){SF_FOR_LANES(SF_RUN_ELEMENT, from + k + part)};
#endif
    for (; k < depth; k++)
      ((sf_sum *)(to + sf_place_of(k) / SF_WIDTH * rows + row))[sf_place_of(k) % SF_WIDTH] =
          SF_WIDEN(from[k * stride]);
  }
}

SF_INLINE void sf_multiply_rows(const int rows, const sf_register *left, i64 pitch,
                                const sf_weight *const *lines, i64 count, sf_lookahead *ahead,
                                sf_register sums[][SF_OWN_COLUMNS]) {
  sf_register own[SF_OWN_ROWS][SF_OWN_COLUMNS];
  SF_UNROLLED (i, rows)
    SF_UNROLLED (j, SF_OWN_COLUMNS) own[i][j] = sf_broadcast(0);
  for (i64 k = 0; k < count; k += SF_WIDTH, left += pitch) {
    if (rows > 1) sf_look_ahead(ahead, SF_PROLOGUE_PARTS ? 1 : 2 * SF_WIDTH * sizeof(sf_weight));
    SF_UNROLLED (j, SF_OWN_COLUMNS) {
      const sf_register right = SF_LOAD_WEIGHTS(lines[j] + k);
      SF_UNROLLED (i, rows) own[i][j] = sf_multiply_add(left[i], right, own[i][j]);
    }
  }
  SF_UNROLLED (i, rows)
    SF_UNROLLED (j, SF_OWN_COLUMNS) sums[i][j] += own[i][j];
}

#if SF_PROLOGUE_PARTS
#define SF_FURTHER_AHEAD                                                                           \
  4096 /* bytes: one row takes less time over its lines than memory to answer */

/* The lines after these, in steps that reach their end together with the sums. */
SF_INLINE sf_lookahead sf_next_lines(const sf_tile_product *of, i64 column, i64 rows, i32 passes) {
  const i64 stride = of->right.line_stride;
  const i32 steps = rows == 1 ? of->depth / SF_RUN : of->depth / SF_WIDTH * passes;
  const b8 is_dense = steps && stride <= 2 * of->depth * (i64)sizeof(sf_operand);
  return (sf_lookahead){{of->right.data + column * stride + (rows == 1) * SF_FURTHER_AHEAD},
                        is_dense ? sf_parts_of(SF_OWN_COLUMNS * stride, steps) : 0};
}
#else
/* The next step, for which memory would otherwise idle until the last pass is over. A single pass
 * is faster with no prefetching. */
SF_INLINE sf_lookahead sf_next_step(const sf_tile_product *of, i64 batch, const sf_columns *own,
                                    i64 depth, i32 passes) {
  const b8 is_last = depth + SF_WIDTH > of->depth;
  sf_lookahead ahead = {
      .advance = passes > 1 ? (i32)(SF_STREAMS * SF_WIDTH * sizeof(sf_weight)) / passes : 0};
  SF_UNROLLED (j, SF_STREAMS)
    ahead.places[j] =
        passes == 1 ? (const char *)of
                    : (const char *)sf_element(&of->right, batch,
                                               (is_last ? own->next : own->first) + j * own->spread,
                                               is_last ? 0 : depth);
  return ahead;
}
#endif

#define SF_OTHER_LANE(k, distance) ((k ^ distance) % SF_WIDTH)
#define SF_FOLD(a, b, d) (SF_SHUFFLE(a, b, SF_LOW, d) + SF_SHUFFLE(a, b, SF_HIGH, d))

/* The sum of each register's lanes. */
SF_INLINE void sf_sum_lanes(const sf_register of[SF_OWN_COLUMNS], sf_sum *to) {
#if SF_WIDTH == 2
  SF_UNROLLED (j, SF_OWN_COLUMNS) to[j] = of[j][0] + of[j][1];
#else
  const sf_register even = SF_FOLD(of[0], of[2], 2), odd = SF_FOLD(of[1], of[3], 2);
  sf_register v = SF_FOLD(even, odd, 1);
  if (SF_WIDTH > 8) v += SF_SHUFFLE(v, v, SF_OTHER_LANE, 8);
  if (SF_WIDTH > 4) v += SF_SHUFFLE(v, v, SF_OTHER_LANE, 4);
  SF_UNROLLED (j, SF_OWN_COLUMNS) to[j] = v[j];
#endif
}

/* Adds `factor` times some columns of a product to the sums of the first, at `to`. */
SF_OUTLINE void sf_add_columns(const sf_cpu_params *restrict p, int product, i64 batch,
                               const sf_columns *restrict own, sf_sum factor, sf_sum *to,
                               char *scratch) {
  const sf_tile_product *of = &p->shape.products[product];
  const i64 step = p->blocking.depth_step, whole = of->depth / SF_WIDTH * SF_WIDTH;
  const i32 rows = p->shape.rows, passes = (rows + SF_OWN_ROWS - 1) / SF_OWN_ROWS;
  const sf_register *left = (sf_register *)(scratch + p->blocking.left[product % SF_PRODUCTS]);
  sf_register sums[SF_TILE_ROWS][SF_OWN_COLUMNS];
  for (i64 i = 0; i < rows; i++)
    SF_UNROLLED (j, SF_OWN_COLUMNS) sums[i][j] = sf_broadcast(0);
  const sf_weight *lines[SF_OWN_COLUMNS];
#if SF_PROLOGUE_PARTS
  sf_lookahead ahead = sf_next_lines(of, own->next, rows, passes);
#endif
  for (i64 first = 0, count; first < whole; first += count, left += count / SF_WIDTH * rows) {
    count = sf_least(step, whole - first);
#if SF_PROLOGUE_PARTS
    sf_sum *staged = (sf_sum *)(scratch + p->blocking.right);
    sf_unpack_lines(p, product, own->first, first, count, staged, step);
    SF_UNROLLED (j, SF_OWN_COLUMNS) lines[j] = staged + j * step;
#else
    sf_lookahead ahead = sf_next_step(of, batch, own, first + count, passes);
    SF_UNROLLED (j, SF_OWN_COLUMNS)
      lines[j] = sf_element(&of->right, batch, sf_least(own->first + j * own->spread, own->end - 1),
                            first);
#endif
    for (i32 pass = passes, i = 0, taken; pass; pass--, i += taken) {
      taken = (rows - i) / pass;
      SF_UNROLLED (fewer, SF_OWN_ROWS - (SF_PROLOGUE_PARTS > 0))
        if (taken == SF_OWN_ROWS - fewer)
          sf_multiply_rows(SF_OWN_ROWS - fewer, left + i, rows, lines, count, &ahead, sums + i);
    }
  }
  for (i64 i = 0; i < rows; i++) {
    sf_sum dots[SF_OWN_COLUMNS];
    sf_sum_lanes(sums[i], dots);
    SF_UNROLLED (j, SF_OWN_COLUMNS) to[i * SF_TILE_PITCH + j * own->spread] += factor * dots[j];
  }
  for (i64 k = whole; !SF_PROLOGUE_PARTS && k < of->depth; k++)
    for (i64 j = 0; own->first + j < own->end; j += own->spread) {
      const sf_sum weight = SF_WIDEN(*sf_element(&of->right, batch, own->first + j, k));
      for (i64 i = 0; i < rows; i++)
        to[i * SF_TILE_PITCH + j] += factor * (left[i][k - whole] * weight);
    }
}

#if SF_PROLOGUE_PARTS
/* For one row, the weights go from the prologue to the sum in registers. */
SF_INLINE void sf_multiply_unpacking(const int columns, const sf_cpu_params *p, int product,
                                     i64 column, const sf_register *left, sf_lookahead ahead,
                                     sf_sum *dots) {
  const sf_unpack_params from = p->unpack[product];
  const i64 step = p->blocking.depth_step, depth = p->shape.products[product].depth;
  sf_register sums[SF_OWN_COLUMNS] = {0};
  for (i64 first = 0; first < depth; first += step) {
    sf_register own[SF_OWN_COLUMNS] = {0};
    SF_EACH_RUN (p, product, first, sf_least(step, depth - first)) {
      SF_UNROLLED (j, columns) {
        sf_part parts[SF_PROLOGUE_PARTS];
        sf_unpack_sums(&from, column + j, segment, run, parts);
        SF_UNROLLED (part, SF_PROLOGUE_PARTS)
          own[j] = sf_multiply_add(left[part], parts[part], own[j]);
      }
      sf_look_ahead(&ahead, SF_OWN_COLUMNS * SF_WIDTH);
      left += SF_PROLOGUE_PARTS;
    }
    SF_UNROLLED (j, columns) sums[j] += own[j];
  }
  sf_sum_lanes(sums, dots);
}

/* As sf_add_columns, for one row and all of a tile's columns. */
SF_OUTLINE void sf_add_unpacking(const sf_cpu_params *restrict p, int product, i64 column,
                                 i64 columns, sf_sum factor, sf_sum *restrict to, char *scratch) {
  const sf_tile_product *of = &p->shape.products[product];
  const sf_register *left = (sf_register *)(scratch + p->blocking.left[product % SF_PRODUCTS]);
  sf_lookahead ahead = sf_next_lines(of, column + SF_OWN_COLUMNS, 1, 1);
  sf_sum dots[SF_OWN_COLUMNS];
  i64 done = 0;
  for (column += of->first_column; done + SF_OWN_COLUMNS <= columns; done += SF_OWN_COLUMNS) {
    sf_multiply_unpacking(SF_OWN_COLUMNS, p, product, column + done, left, ahead, dots);
    SF_UNROLLED (j, SF_OWN_COLUMNS) to[done + j] += factor * dots[j];
    *ahead.places += SF_OWN_COLUMNS * of->right.line_stride;
  }
  for (; done < columns; done++) {
    sf_multiply_unpacking(1, p, product, column + done, left, ahead, dots);
    to[done] += factor * *dots;
  }
}
#endif

SF_KERNEL void SF_ENTRY_0(const void *params, i64 first_block, i64 end_block, char *scratch) {
  const sf_cpu_params *p = params;
  const i64 across = sf_parts_of(p->shape.columns, SF_TILE_COLUMNS), rows = p->shape.rows;
  for (i64 number = first_block; number < end_block; number++) {
    const i64 batch = number / across, column = number % across * SF_TILE_COLUMNS;
    const i64 columns = sf_least(SF_TILE_COLUMNS, p->shape.columns - column);
    const i64 groups = sf_parts_of(columns, SF_OWN_COLUMNS);
    const i64 spread = SF_PROLOGUE_PARTS ? 1 : groups,
              apart = SF_PROLOGUE_PARTS ? SF_OWN_COLUMNS : 1;
    for (int product = 0; (number == first_block || !column) && product < SF_PRODUCTS; product++)
      sf_copy_rows(&p->shape.products[product], batch, rows,
                   (sf_register *)(scratch + p->blocking.left[product]));
    for (int plane = 0; plane < SF_PLANES; plane++) {
      sf_sum *tile = (sf_sum *)scratch + plane * SF_PLANE_SIZE;
      for (i64 j = 0; j < SF_TILE_COLUMNS; j++) tile[j] = sf_bias_of(p, plane, column + j);
      for (i64 i = 1; i < rows; i++)
        __builtin_memcpy(tile + i * SF_TILE_PITCH, tile, SF_TILE_COLUMNS * sizeof *tile);
      for (int product = 0; product < SF_PRODUCTS; product++) {
        const sf_sum factor = product ? (sf_sum)p->shape.factor : 1;
#if SF_PROLOGUE_PARTS
        if (rows == 1) {
          sf_add_unpacking(p, plane + product, column, columns, factor, tile, scratch);
          continue;
        }
#endif
        for (i64 j = 0; j < groups * apart; j += apart) {
          const i64 next = j + apart < groups * apart ? j + apart : SF_TILE_COLUMNS;
          const sf_columns own = {column + j, spread, column + columns, column + next};
          sf_add_columns(p, plane + product, batch, &own, factor, tile + j, scratch);
        }
      }
    }
    sf_round_and_finish(p, number, rows, scratch);
  }
}
