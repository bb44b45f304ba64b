/* general_loop.h: a tile by ordinary arithmetic, for any strides. A GPU's thread, or a CPU's block,
 * sums SF_OWN_ROWS by SF_OWN_COLUMNS elements from panels that are staged behind the tile. */

typedef struct {
  sf_tile_shape shape;
  sf_finish_params finish;
} sf_general_params;

#define SF_ACROSS (SF_FINISHERS > 1 ? 16 : 1)
#define SF_DOWN (SF_FINISHERS / SF_ACROSS)
#define SF_OWN_ROWS (SF_TILE_ROWS / SF_DOWN)
#define SF_OWN_COLUMNS (SF_TILE_COLUMNS / SF_ACROSS)
#define SF_PANEL_PITCH (SF_TILE_COLUMNS + 1)
#define SF_TILE_BYTES (SF_PLANES * SF_TILE_ROWS * SF_TILE_PITCH * sizeof(sf_result))

#if SF_FINISHERS > 1
#define SF_SYNC() sf_barrier()
#else
#define SF_SYNC()
#endif

typedef struct {
  i64 batch, row, column;
} sf_corner;

/* Neighbouring threads read neighbouring elements, whichever way the operand lies. */
SF_INLINE void sf_stage_panel(sf_sum *panel, const sf_tile_operand from, i64 batch, i64 first_line,
                              i64 lines, i32 width, i64 first_depth, i64 depth, b8 is_right,
                              i32 thread) {
  const sf_operand *data = (const sf_operand *)from.data + batch * from.batch_stride;
  for (i32 i = thread; i < width * SF_DEPTH_STEP; i += SF_FINISHERS) {
    const i32 line = from.depth_stride == 1 ? i / SF_DEPTH_STEP : i % width;
    const i32 step = from.depth_stride == 1 ? i % SF_DEPTH_STEP : i / width;
    const i64 across = first_line + line, along = first_depth + step;
    const sf_operand x = across < lines && along < depth
                             ? data[across * from.line_stride + along * from.depth_stride]
                             : 0;
    panel[step * SF_PANEL_PITCH + line] = is_right ? SF_WIDEN_RIGHT(x) : SF_WIDEN(x);
  }
}

/* Each step's terms are summed by themselves, so that a long sum drifts less. */
SF_INLINE void sf_add_product(sf_sum sums[SF_OWN_ROWS][SF_OWN_COLUMNS], const sf_tile_product of,
                              i64 rows, i64 columns, sf_corner at, char *memory, i32 thread) {
  sf_sum *left = (sf_sum *)(memory + SF_TILE_BYTES), *right = left + SF_DEPTH_STEP * SF_PANEL_PITCH;
  for (i64 depth = 0; depth < of.depth; depth += SF_DEPTH_STEP) {
    sf_stage_panel(left, of.left, at.batch, at.row, rows, SF_TILE_ROWS, depth, of.depth, 0, thread);
    sf_stage_panel(right, of.right, at.batch, at.column, columns, SF_TILE_COLUMNS, depth, of.depth,
                   1, thread);
    SF_SYNC();
    sf_sum own[SF_OWN_ROWS][SF_OWN_COLUMNS] = {{0}};
    for (i32 step = 0; step < SF_DEPTH_STEP; step++)
      for (i32 i = 0; i < SF_OWN_ROWS; i++)
        for (i32 j = 0; j < SF_OWN_COLUMNS; j++)
          own[i][j] = SF_MULTIPLY_ADD(
              left[step * SF_PANEL_PITCH + i * SF_DOWN + thread / SF_ACROSS],
              right[step * SF_PANEL_PITCH + j * SF_ACROSS + thread % SF_ACROSS], own[i][j]);
    for (i32 i = 0; i < SF_OWN_ROWS; i++)
      for (i32 j = 0; j < SF_OWN_COLUMNS; j++) sums[i][j] += own[i][j];
    SF_SYNC();
  }
}

/* With groups of rows or columns, it leaves alone those before the tile's line `first`. */
SF_INLINE void sf_make_plane(const sf_tile_shape shape, i32 plane, sf_corner at, i32 first,
                             char *memory, i32 thread) {
  sf_sum sums[SF_OWN_ROWS][SF_OWN_COLUMNS] = {{0}};
  if (SF_COMBINATION == SF_SUMMED) {
    sf_add_product(sums, shape.products[1], shape.rows, shape.columns, at, memory, thread);
    for (i32 i = 0; i < SF_OWN_ROWS; i++)
      for (i32 j = 0; j < SF_OWN_COLUMNS; j++) sums[i][j] *= (sf_sum)shape.factor;
  }
  sf_add_product(sums, shape.products[plane], shape.rows, shape.columns, at, memory, thread);
  const sf_result *bias = (const sf_result *)shape.products[plane].bias;
  sf_result *tile = (sf_result *)memory + plane * SF_TILE_ROWS * SF_TILE_PITCH;
  for (i32 j = 0; j < SF_OWN_COLUMNS; j++) {
    const i32 column = j * SF_ACROSS + thread % SF_ACROSS;
    const b8 has_bias = SF_HAS_BIAS >> plane & 1 && at.column + column < shape.columns;
    const sf_sum added = has_bias ? SF_WIDEN_RESULT(bias[at.column + column]) : 0;
    for (i32 i = 0; i < SF_OWN_ROWS; i++) {
      const i32 row = i * SF_DOWN + thread / SF_ACROSS;
      if (SF_HAS_SCALES)
        sums[i][j] = sums[i][j] * sf_scale_of(shape.row_scales, at.row + row, shape.rows) *
                     sf_scale_of(shape.column_scales, at.column + column, shape.columns);
      if ((SF_GROUPING == SF_GROUPED_ROWS ? row : column) >= first)
        tile[row * SF_TILE_PITCH + column] = SF_ROUND(sums[i][j] + added);
    }
  }
}

/* Each group that meets the tile makes all of it from its own first line on. */
SF_INLINE void sf_make_groups(sf_tile_shape shape, sf_corner at, char *memory, i32 thread) {
  const b8 has_rows = SF_GROUPING == SF_GROUPED_ROWS;
  const i64 start = has_rows ? at.row : at.column;
  const i64 end = has_rows ? sf_minimum_i64(start + SF_TILE_ROWS, shape.rows)
                           : sf_minimum_i64(start + SF_TILE_COLUMNS, shape.columns);
  at.batch = sf_group_at(shape.groups, start);
  for (i64 line = start, next; line < end; line = next, at.batch++) {
    next = sf_group_end(shape.groups, at.batch, line, end);
    if (at.batch == shape.groups.count) shape.products[0].depth = 0;
    if (next > line) sf_make_plane(shape, 0, at, (i32)(line - start), memory, thread);
  }
}

SF_INLINE sf_tile_shape sf_within_group(sf_tile_shape shape, i64 group) {
  sf_tile_product *of = shape.products;
  const i64 start = sf_group_end(shape.groups, group - 1, 0, of->depth);
  of->left.data += start * of->left.depth_stride * (i64)sizeof(sf_operand);
  of->right.data += start * of->right.depth_stride * (i64)sizeof(sf_operand);
  of->depth = sf_group_end(shape.groups, group, start, of->depth) - start;
  return shape;
}

SF_INLINE void sf_make_tile(const sf_tile_shape shape, i64 number, char *memory, i32 thread) {
  const i64 across = (shape.columns + SF_TILE_COLUMNS - 1) / SF_TILE_COLUMNS;
  const i64 down = (shape.rows + SF_TILE_ROWS - 1) / SF_TILE_ROWS;
  const sf_corner at = {number / across / down, number / across % down * SF_TILE_ROWS,
                        number % across * SF_TILE_COLUMNS};
#if SF_GROUPING == SF_UNGROUPED
  sf_make_plane(shape, 0, at, 0, memory, thread);
  if (SF_PLANES > 1) sf_make_plane(shape, 1, at, 0, memory, thread);
#elif SF_GROUPING == SF_GROUPED_DEPTH
  sf_make_plane(sf_within_group(shape, at.batch), 0, at, 0, memory, thread);
#else
  sf_make_groups(shape, at, memory, thread);
#endif
  SF_SYNC();
}

#if SF_FINISHERS > 1
SF_KERNEL(SF_FINISHERS, 1) void SF_ENTRY_0(const sf_general_params p, const i64 first_block) {
  sf_make_tile(p.shape, first_block + SF_BLOCK, SF_SHARED_MEMORY, SF_THREAD_X);
  sf_finish_tile(p.finish, first_block + SF_BLOCK, 0, SF_THREAD_X);
}
#else
SF_KERNEL void SF_ENTRY_0(const void *params, i64 first_block, i64 end_block, char *scratch) {
  const sf_general_params *p = params;
  for (i64 number = first_block; number < end_block; number++) {
    sf_make_tile(p->shape, number, scratch, 0);
    sf_finish_tile(&p->finish, number, 0, scratch);
  }
}
#endif
