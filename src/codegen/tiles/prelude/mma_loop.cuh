/* mma_loop.cuh: a block multiplies one tile, while cp.async fills a ring of stages ahead of it.
 *
 * A stage holds one step along the depth, as rows of 128 bytes whose pieces are swizzled: the left
 * operand's panel, and then each plane's. A row is a line's step. In a transposed operand it is
 * neighbouring lines at one depth, and a step's rows make a square. */

typedef struct {
  sf_mma_call call;
  sf_finish_params finish;
} sf_mma_params;

#define SF_THREADS (32 * SF_WARPS)
#define SF_SIZE ((i32)sizeof(sf_operand))
#define SF_STEP (SF_MMA_ROW_BYTES / SF_SIZE)
#define SF_SLICES 4 /* of a step, each as deep as one instruction */
#define SF_STAGE_BYTES ((SF_TILE_ROWS + SF_PLANES * SF_TILE_COLUMNS) * SF_MMA_ROW_BYTES)
/* The warps stand two down. Each takes strips of 16 lines of both operands. */
#define SF_DOWN (SF_TILE_ROWS / 32)
#define SF_ACROSS (SF_PLANES * SF_TILE_COLUMNS / (8 * SF_WARPS))
#define SF_WARP_ROW (SF_THREAD_X / 32 % 2 * 16 * SF_DOWN)
#define SF_WARP_COLUMN (SF_THREAD_X / 64 * 16 * SF_ACROSS)
#define SF_QUADS (SF_DOWN * 2 * SF_ACROSS) /* of sums, in a thread */
#ifdef SF_OPERAND_f32
#define sf_mma sf_mma_tf32
#elif defined(SF_OPERAND_f16)
#define sf_mma sf_mma_f16
#else
#define sf_mma sf_mma_bf16
#endif

SF_KERNEL(SF_REPACK_THREADS, 1) void SF_ENTRY_0(const sf_mma_params p, const i64 first_block) {
  const i64 number = (first_block + SF_BLOCK) * SF_REPACK_THREADS + SF_THREAD_X;
  SF_UNROLL for (i32 operand = 0; operand < 4; operand++) {
    const sf_repacking r = p.call.repackings[operand];
    if (number < r.first_piece || number >= r.end_piece) continue;
    const u64 piece = number - r.first_piece, row = piece / r.row_pieces, batch = row / r.rows;
    const i64 first = (piece - row * r.row_pieces) * (16 / SF_SIZE);
    const sf_operand *from = (const sf_operand *)r.from + (i64)batch * r.batch_stride +
                             (i64)(row - batch * r.rows) * r.row_stride;
    u32 words[4] = {0}, elements[16 / SF_SIZE];
    SF_EACH(16 / SF_SIZE)
    sf_fetch(elements + k, from + (first + k) * r.element_stride, SF_SIZE, first + k < r.length);
    SF_EACH(16 / SF_SIZE) words[k * SF_SIZE / 4] |= elements[k] << k * SF_SIZE % 4 * 8;
    sf_put(r.to + 16 * piece, words, 16);
  }
}

typedef struct {
  i64 batch, row, column, number;
} sf_corner;

/* Blocks that run together lie in a band of a few rows of tiles, and share the cache. */
SF_INLINE sf_corner sf_corner_of(const sf_tile_shape *shape, u32 tile) {
  enum { BAND = 8 };
  const u32 across = (shape->columns + SF_TILE_COLUMNS - 1) / SF_TILE_COLUMNS;
  const u32 down = (shape->rows + SF_TILE_ROWS - 1) / SF_TILE_ROWS;
  const u32 batch = tile / (across * down), own = tile % (across * down);
  const u32 top = own / across / BAND * BAND, height = down - top < BAND ? down - top : BAND;
  const u32 row = top + (own - top * across) % height, column = (own - top * across) / height;
  const sf_corner at = {batch, (i64)row * SF_TILE_ROWS, (i64)column * SF_TILE_COLUMNS,
                        ((i64)batch * down + row) * across + column};
  return at;
}

/* So that the eight rows of a matrix, or the four of a transposed one of TF32, share no bank. */
SF_INLINE u32 sf_piece_place(u32 row, u32 piece, const b8 is_transposed) {
  return row * SF_MMA_ROW_BYTES +
         16 * (piece ^ (is_transposed && SF_SIZE == 4 ? 2 * row : row) % 8);
}

/* A thread's first piece of a panel, and how much of the operand lies from there on. */
typedef struct {
  const char *from;
  i64 pitch;
  i32 rows, bytes;
} sf_feed;

SF_INLINE sf_feed sf_open_feed(const sf_tile_operand x, const b8 is_transposed, i64 batch,
                               i64 first_line, i64 all_lines, i32 first_depth, i32 depth) {
  const i32 row = SF_THREAD_X / 8, byte = SF_THREAD_X % 8 * 16;
  const i32 lines = all_lines - first_line < 256 ? (i32)(all_lines - first_line) : 256;
  const i64 pitch = (is_transposed ? x.depth_stride : x.line_stride) * SF_SIZE;
  const sf_feed feed = {x.data + batch * x.batch_stride * SF_SIZE +
                            ((is_transposed ? first_depth : first_line) + row) * pitch +
                            (is_transposed ? first_line : first_depth) * SF_SIZE + byte,
                        pitch, (is_transposed ? depth - first_depth : lines) - row,
                        (is_transposed ? lines : depth - first_depth) * SF_SIZE - byte};
  return feed;
}

SF_INLINE void sf_request_panel(sf_feed *feed, const b8 is_transposed, u32 panel, const i32 lines) {
  const u32 place = panel + sf_piece_place(SF_THREAD_X / 8, SF_THREAD_X % 8, is_transposed);
  SF_EACH(lines * 8 / SF_THREADS) {
    const i32 own = k * SF_THREADS / 8, row = is_transposed ? own % SF_STEP : own;
    const i32 byte = is_transposed ? own / SF_STEP * SF_MMA_ROW_BYTES : 0,
              rest = feed->bytes - byte;
    const i32 live = rest < 0 ? 0 : rest > 16 ? 16 : rest;
    sf_copy_piece(place + own * SF_MMA_ROW_BYTES, feed->from + row * feed->pitch + byte,
                  row < feed->rows ? live : 0);
  }
  feed->from += is_transposed ? SF_STEP * feed->pitch : SF_MMA_ROW_BYTES;
  feed->rows -= is_transposed ? SF_STEP : 0;
  feed->bytes -= is_transposed ? 0 : SF_MMA_ROW_BYTES;
}

/* `transposed` has a bit for the left operand and one for the right. */
SF_INLINE void sf_request_stage(sf_feed *feeds, const i32 transposed, u32 stage, b8 is_live) {
  if (is_live) {
    sf_request_panel(feeds, transposed & 1, stage, SF_TILE_ROWS);
    SF_EACH(SF_PLANES)
    sf_request_panel(feeds + 1 + k, transposed >> 1 & 1,
                     stage + (SF_TILE_ROWS + k * SF_TILE_COLUMNS) * SF_MMA_ROW_BYTES,
                     SF_TILE_COLUMNS);
  }
  sf_end_copy_group();
}

/* One slice of the 16 lines from `first`, as four matrices of 8 lines by 16 bytes. They go down
 * the lines first for a left operand, and along the depth first for a right one. */
SF_INLINE void sf_load_strip(u32 *w, u32 stage, u32 first, i32 slice, const b8 is_right,
                             const b8 is_transposed) {
  const u32 lane = SF_THREAD_X % 32, square = first / SF_STEP * SF_STEP;
  if (is_transposed && SF_SIZE == 4) {
    SF_EACH(4) {
      const u32 line = first % SF_STEP + 8 * (is_right ? k / 2 : k % 2) + lane / 4;
      const u32 row = square + 8 * slice + 4 * (is_right ? k % 2 : k / 2) + lane % 4;
      sf_get_shared(w + k,
                    SF_SHARED_MEMORY + stage + sf_piece_place(row, line / 4, 1) + line % 4 * 4, 4);
    }
  } else {
    const u32 lower = is_right ? lane / 16 : lane / 8 % 2,
              deeper = is_right ? lane / 8 % 2 : lane / 16;
    const u32 place = is_transposed ? sf_piece_place(lane % 8, first % SF_STEP / 8 + lower, 1) +
                                          (square + 16 * slice + 8 * deeper) * SF_MMA_ROW_BYTES
                                    : sf_piece_place(lane % 8, 2 * slice + deeper, 0) +
                                          (first + 8 * lower) * SF_MMA_ROW_BYTES;
    sf_load_matrices(w, stage + place, is_transposed);
  }
  if (SF_SIZE == 4) SF_EACH(4) w[k] = sf_round_to_tf32(w[k]);
}

typedef struct {
  u32 left[SF_DOWN][4], right[SF_ACROSS][4];
} sf_slice;

SF_INLINE void sf_load_slice(sf_slice *to, const i32 transposed, u32 stage, i32 slice) {
  SF_EACH(SF_DOWN)
  sf_load_strip(to->left[k], stage, SF_WARP_ROW + 16 * k, slice, 0, transposed & 1);
  SF_EACH(SF_ACROSS)
  sf_load_strip(to->right[k], stage + SF_TILE_ROWS * SF_MMA_ROW_BYTES, SF_WARP_COLUMN + 16 * k,
                slice, 1, transposed >> 1 & 1);
}

/* A warp loads each slice while it multiplies the one before, also across the barrier. */
SF_INLINE void sf_add_product(f32 sums[SF_QUADS][4], const sf_mma_call *call, const i32 product,
                              sf_corner at, i32 split) {
  const sf_tile_shape *shape = &call->shape;
  const i32 transposed = SF_TRANSPOSED >> 2 * product, depth = (i32)shape->products[product].depth;
  const i32 all = (depth + SF_STEP - 1) / SF_STEP, splits = SF_IS_SPLIT ? (i32)call->splits : 1;
  const i32 first = all * split / splits, steps = all * (split + 1) / splits - first;
  sf_feed feeds[1 + SF_PLANES];
  feeds[0] = sf_open_feed(shape->products[product].left, transposed & 1, at.batch, at.row,
                          shape->rows, first * SF_STEP, depth);
  SF_EACH(SF_PLANES)
  feeds[1 + k] = sf_open_feed(shape->products[product + k].right, transposed >> 1 & 1, at.batch,
                              at.column, shape->columns, first * SF_STEP, depth);
  SF_KEEP_LOOP for (i32 step = 0; step < SF_STAGES - 1; step++)
      sf_request_stage(feeds, transposed, step * SF_STAGE_BYTES, step < steps);
  SF_AWAIT_COPIES(SF_STAGES - 2);
  sf_barrier();
  u32 stage = 0, spare = (SF_STAGES - 1) * SF_STAGE_BYTES;
  sf_slice slices[2];
  sf_load_slice(slices, transposed, stage, 0);
  SF_KEEP_LOOP for (i32 step = 0; step < steps; step++) {
    SF_UNROLL for (i32 slice = 0; slice < SF_SLICES; slice++) {
      if (slice == SF_SLICES - 1) {
        SF_AWAIT_COPIES(SF_STAGES - 2);
        sf_barrier();
        spare = stage;
        stage = stage == (SF_STAGES - 1) * SF_STAGE_BYTES ? 0 : stage + SF_STAGE_BYTES;
      }
      const sf_slice *now = slices + slice % 2;
      sf_load_slice(slices + (slice + 1) % 2, transposed, stage, (slice + 1) % SF_SLICES);
      SF_EACH(SF_QUADS)
      sf_mma(sums[k], now->left[k % SF_DOWN], now->right[k / SF_DOWN / 2] + k / SF_DOWN % 2 * 2);
      if (slice == 0) sf_request_stage(feeds, transposed, spare, step + SF_STAGES - 1 < steps);
    }
  }
  sf_barrier();
}

SF_INLINE void sf_finish_sums(f32 sums[SF_QUADS][4], const sf_mma_params *p, sf_corner at) {
  const sf_tile_shape *shape = &p->call.shape;
  const i32 lane = SF_THREAD_X % 32, plane = SF_PLANES > 1 && SF_WARP_COLUMN >= SF_TILE_COLUMNS;
  const sf_result *bias =
      (const sf_result *)(plane ? shape->products[1].bias : shape->products[0].bias);
  sf_result *tile = (sf_result *)SF_SHARED_MEMORY +
                    (plane * SF_TILE_ROWS + SF_WARP_ROW + lane / 4) * SF_TILE_PITCH;
  SF_UNROLL for (i32 j = 0; j < 2 * SF_ACROSS; j++) {
    const i32 column = SF_WARP_COLUMN % SF_TILE_COLUMNS + 8 * j + lane % 4 * 2;
    f32 added[2] = {-0.0f, -0.0f};
    SF_EACH(2)
    if (SF_HAS_BIAS >> plane & 1 && at.column + column + k < shape->columns)
      added[k] = SF_WIDEN_RESULT(bias[at.column + column + k]);
    SF_EACH(2 * SF_DOWN) {
      const f32 *own = sums[j * SF_DOWN + k / 2] + k % 2 * 2;
      const f32 low = SF_HAS_BIAS ? own[0] + added[0] : own[0],
                high = SF_HAS_BIAS ? own[1] + added[1] : own[1];
#ifdef SF_RESULT_f32
      const u32 pair[] = {sf_u32_bits_f32(low), sf_u32_bits_f32(high)};
#elif defined(SF_RESULT_f16)
      const u32 pair[] = {sf_pack_f16(low, high)};
#else
      const u32 pair[] = {sf_pack_bf16(low, high)};
#endif
      sf_put_shared(tile + 8 * k * SF_TILE_PITCH + column, pair, sizeof pair);
    }
  }
  sf_barrier();
  sf_finish_tile(p->finish, at.number, 0, SF_THREAD_X);
}

/* Partial sums stay in the order of their threads. */
SF_INLINE char *sf_partial_quad(const sf_mma_call *call, i64 block, i32 quad) {
  return call->partial_sums + ((block * SF_QUADS + quad) * SF_THREADS + SF_THREAD_X) * 16;
}

SF_KERNEL(SF_THREADS, 1) void SF_ENTRY_1(const sf_mma_params p, const i64 first_block) {
  const u32 block = SF_BLOCK, splits = SF_IS_SPLIT ? (u32)p.call.splits : 1;
  const sf_corner at = sf_corner_of(&p.call.shape, block / splits);
  f32 sums[SF_QUADS][4] = {{0}};
#if SF_COMBINATION == SF_SUMMED
  sf_add_product(sums, &p.call, 1, at, block % splits);
  SF_EACH(4 * SF_QUADS) sums[k / 4][k % 4] *= (f32)p.call.shape.factor;
#endif
  sf_add_product(sums, &p.call, 0, at, block % splits);
#if SF_IS_SPLIT
  SF_UNROLL for (i32 quad = 0; quad < SF_QUADS; quad++) {
    u32 words[4];
    SF_EACH(4) words[k] = sf_u32_bits_f32(sums[quad][k]);
    sf_put(sf_partial_quad(&p.call, block, quad), words, 16);
  }
#else
  sf_finish_sums(sums, &p, at);
#endif
}

SF_KERNEL(SF_THREADS, 1) void SF_ENTRY_2(const sf_mma_params p, const i64 first_block) {
#if SF_IS_SPLIT
  f32 sums[SF_QUADS][4] = {{0}};
  for (i32 split = 0; split < (i32)p.call.splits; split++)
    SF_UNROLL for (i32 quad = 0; quad < SF_QUADS; quad++) {
      u32 words[4];
      sf_fetch(words, sf_partial_quad(&p.call, SF_BLOCK * p.call.splits + split, quad), 16, 1);
      SF_EACH(4) sums[quad][k] += sf_f32_bits_u32(words[k]);
    }
  sf_finish_sums(sums, &p, sf_corner_of(&p.call.shape, SF_BLOCK));
#endif
}
