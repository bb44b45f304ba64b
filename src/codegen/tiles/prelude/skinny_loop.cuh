/* skinny_loop.cuh: a few rows times weights that are read once, straight into registers.
 *
 * The weights are mma.sync's wide operand. The order of a sum's terms is free, so each thread takes
 * a run of neighbouring elements, and four threads a chunk. A block's warps take turns along the
 * depth, and their sums meet in shared memory in a fixed order. */

typedef struct {
  sf_tile_shape shape;
  sf_finish_params finish;
#if SF_PROLOGUE_PARTS
  sf_unpack_params unpack[SF_PLANES];
#endif
} sf_skinny_params;

#if SF_PROLOGUE_PARTS
#define SF_RUN_WORDS (SF_PROLOGUE_PARTS * SF_PROLOGUE_LANES / 2)
#else
#define SF_RUN_WORDS 4
#endif
#define SF_LINES (SF_PLANES * SF_TILE_COLUMNS / 8) /* a thread's columns, 8 apart */
#define SF_PLANE_LINES (SF_TILE_COLUMNS / 8)
#define SF_GROUPS (SF_TILE_ROWS / 8)
#define SF_SUMS_PITCH (SF_PLANES * SF_TILE_COLUMNS + 4)
#define SF_TILE_BYTES (SF_PLANES * SF_TILE_ROWS * SF_TILE_PITCH * sizeof(sf_result))
#ifdef SF_OPERAND_f16
#define sf_mma sf_mma_f16
#else
#define sf_mma sf_mma_bf16
#endif

typedef struct {
  i64 batch, row, column;
  i32 rows, last_column; /* that exist in the tile */
} sf_corner;

SF_INLINE void sf_stream(u32 *w, const char *from) {
#ifdef SF_EMULATED
  sf_fetch(w, from, 16, 1);
#else
  asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
      : "l"(from));
#endif
}

/* For the bias. Asking early for weights slows their stream. */
SF_INLINE void sf_ask_for(const void *place) {
#ifndef SF_EMULATED
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
#endif
}

/* A column past the edge repeats the last. */
SF_INLINE void sf_fetch_right(u32 *w, const sf_skinny_params *p, i32 product, sf_corner at,
                              i32 line, i32 run) {
  const i32 plane = line / SF_PLANE_LINES, own = line % SF_PLANE_LINES * 8 + SF_THREAD_X % 32 / 4;
  const i32 column = own < at.last_column ? own : at.last_column;
  const sf_tile_product of = p->shape.products[product + plane];
#if SF_PROLOGUE_PARTS
  sf_unpack_run(p->unpack[plane], of.first_column + at.column + column, run, w);
#else
  const sf_operand *corner = (const sf_operand *)of.right.data + at.batch * of.right.batch_stride +
                             at.column * of.right.line_stride;
  sf_stream(w, (const char *)corner + (u32)(column * (i32)of.right.line_stride * 2 + run * 16));
#endif
}

/* In the order of the prologue's results, which is part by part. */
SF_INLINE void sf_fetch_left(u32 *x, const sf_tile_operand from, sf_corner at, i32 group, i32 run) {
  const i32 row = group * 8 + SF_THREAD_X % 32 / 4;
  const sf_operand *line = (const sf_operand *)from.data + at.batch * from.batch_stride +
                           (at.row + row) * from.line_stride;
  u32 plain[SF_RUN_WORDS];
  SF_EACH(SF_RUN_WORDS / 4)
  sf_fetch(plain + 4 * k, line + run * 2 * SF_RUN_WORDS + 8 * k, 16, row < at.rows);
#if SF_PROLOGUE_PARTS > 1
  SF_EACH(SF_RUN_WORDS) {
    const i32 first = 2 * k % SF_PROLOGUE_LANES * SF_PROLOGUE_PARTS + 2 * k / SF_PROLOGUE_LANES;
    x[k] = sf_pick_bytes(plain[first / 2], plain[(first + SF_PROLOGUE_PARTS) / 2],
                         first % 2 ? 0x7632 : 0x5410);
  }
#else
  SF_EACH(SF_RUN_WORDS) x[k] = plain[k];
#endif
}

/* `count` chunks from a thread's `run`. One that is not live counts as zeros. */
SF_INLINE void sf_add_chunks(f32 sums[SF_LINES / 2][SF_GROUPS][4], const sf_skinny_params *p,
                             i32 product, sf_corner at, i32 run, const i32 count,
                             const b8 is_live) {
  u32 w[SF_CHUNKS][SF_LINES][SF_RUN_WORDS], x[SF_CHUNKS][SF_GROUPS][SF_RUN_WORDS];
  SF_UNROLL for (i32 line = 0; line < SF_LINES; line++) SF_EACH(count)
      sf_fetch_right(w[k][line], p, product, at, line, run + 4 * k);
  SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) SF_EACH(count)
      sf_fetch_left(x[k][group], p->shape.products[product].left, at, group, run + 4 * k);
  SF_UNROLL for (i32 pair = 0; pair < SF_LINES / 2; pair++)
      SF_UNROLL for (i32 chunk = 0; chunk < count; chunk++)
          SF_UNROLL for (i32 word = 0; word < SF_RUN_WORDS; word += 2) {
    u32 a[4], b[2];
    SF_EACH(4) a[k] = is_live ? w[chunk][2 * pair + k % 2][word + k / 2] : 0;
    SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) {
      SF_EACH(2) b[k] = is_live ? x[chunk][group][word + k] : 0;
      sf_mma(sums[pair][group], a, b);
    }
  }
}

SF_INLINE void sf_add_product(f32 sums[SF_LINES / 2][SF_GROUPS][4], const sf_skinny_params *p,
                              i32 product, sf_corner at) {
  const i32 runs = (i32)p->shape.products[product].depth / (2 * SF_RUN_WORDS),
            own = SF_THREAD_X % 4;
  i32 run = SF_THREAD_X / 32 * 4 * SF_CHUNKS;
  SF_KEEP_LOOP for (; run + 4 * SF_CHUNKS <= runs; run += 4 * SF_CHUNKS * SF_WARPS)
      sf_add_chunks(sums, p, product, at, run + own, SF_CHUNKS, 1);
  SF_KEEP_LOOP for (; run < runs; run += 4)
      sf_add_chunks(sums, p, product, at, run + own < runs ? run + own : 0, 1, run + own < runs);
}

SF_INLINE void sf_join_warps(f32 sums[SF_LINES / 2][SF_GROUPS][4], const sf_skinny_params *p,
                             sf_corner at) {
  f32 *partial = (f32 *)(SF_SHARED_MEMORY + SF_TILE_BYTES);
  const i32 lane = SF_THREAD_X % 32, warp = SF_THREAD_X / 32;
  SF_UNROLL for (i32 pair = 0; pair < SF_LINES / 2; pair++)
      SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) SF_EACH(4) {
    const i32 row = group * 8 + lane % 4 * 2 + k % 2, column = pair * 16 + k / 2 * 8 + lane / 4;
    if (row < at.rows)
      partial[(warp * SF_TILE_ROWS + row) * SF_SUMS_PITCH + column] = sums[pair][group][k];
  }
  sf_barrier();
  for (i32 i = SF_THREAD_X; i < at.rows * 8 * SF_LINES; i += 32 * SF_WARPS) {
    const i32 row = i / (8 * SF_LINES), plane = i % (8 * SF_LINES) / SF_TILE_COLUMNS,
              column = i % SF_TILE_COLUMNS;
    const sf_result *bias =
        (const sf_result *)(plane ? p->shape.products[1].bias : p->shape.products[0].bias);
    f32 sum = 0;
    SF_EACH(SF_WARPS) sum += partial[(k * SF_TILE_ROWS + row) * SF_SUMS_PITCH + i % (8 * SF_LINES)];
    if (SF_HAS_BIAS >> plane & 1 && column <= at.last_column)
      sum += SF_WIDEN_RESULT(bias[at.column + column]);
    ((sf_result *)SF_SHARED_MEMORY)[(plane * SF_TILE_ROWS + row) * SF_TILE_PITCH + column] =
        SF_ROUND(sum);
  }
  sf_barrier();
}

/* Neighbouring blocks share their weights, through the cache. */
SF_KERNEL(32 * SF_WARPS, (SF_TILE_ROWS > 16 ? 8 : 16) / SF_WARPS)
void SF_ENTRY_0(const sf_skinny_params p, const i64 first_block) {
  const u32 across = (p.shape.columns + SF_TILE_COLUMNS - 1) / SF_TILE_COLUMNS;
  const u32 down = (p.shape.rows + SF_TILE_ROWS - 1) / SF_TILE_ROWS, block = SF_BLOCK;
  const u32 row = block % down, column = block / down % across, batch = block / down / across;
  sf_corner at = {batch, (i64)row * SF_TILE_ROWS, (i64)column * SF_TILE_COLUMNS, SF_TILE_ROWS,
                  SF_TILE_COLUMNS - 1};
  if (row == down - 1) at.rows = (i32)(p.shape.rows - at.row);
  if (column == across - 1) at.last_column = (i32)(p.shape.columns - at.column - 1);
  SF_EACH(SF_PLANES)
  if (SF_HAS_BIAS >> k & 1 && SF_THREAD_X <= at.last_column)
    sf_ask_for((const sf_result *)p.shape.products[k].bias + at.column + SF_THREAD_X);
  sf_follow_earlier_launch(first_block);

  f32 sums[SF_LINES / 2][SF_GROUPS][4] = {{{0}}};
#if SF_COMBINATION == SF_SUMMED
  sf_add_product(sums, &p, 1, at);
  SF_UNROLL for (i32 i = 0; i < SF_LINES / 2 * SF_GROUPS; i++) SF_EACH(4)
      sums[i / SF_GROUPS][i % SF_GROUPS][k] *= (f32)p.shape.factor;
#endif
  sf_add_product(sums, &p, 0, at);
  sf_join_warps(sums, &p, at);
  if (SF_THREAD_X < SF_FINISHERS)
    sf_finish_tile(p.finish, ((i64)batch * down + row) * across + column, 0, SF_THREAD_X);
  sf_outlast_earlier_launch(first_block);
}
