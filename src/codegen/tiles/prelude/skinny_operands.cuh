/* skinny_operands.cuh: how the operands of skinny_loop.cuh reach its threads.
 *
 * The order of a sum's terms is free, so each thread takes a run of neighbouring elements, and four
 * threads a chunk. A thread copies its runs of weights SF_STAGES steps ahead, to places in shared
 * memory that no other reads. Constant weights are asked for while the kernel before still runs.
 *
 * A block spans SF_SPAN tiles. Shared memory has a mailbox, those, the sums of each block, and a
 * room for each warp. That holds its stages and any copy of the left operand, and then its sums. */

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
#define SF_RUN_SCALARS 0
#define SF_HAS_QUICK_PASS 0
#endif
#define SF_LANE ((i32)((u32)SF_THREAD_X % 32))
#define SF_COLUMNS (SF_SPAN * SF_TILE_COLUMNS) /* of a block, in each plane */
#define SF_WIDTH (SF_PLANES * SF_COLUMNS)
#define SF_LINES (SF_WIDTH / 8) /* a thread's columns, 8 apart */
#define SF_PLANE_LINES (SF_COLUMNS / 8)
#define SF_GROUPS (SF_TILE_ROWS / 8)
#define SF_STEP_RUNS (4 * SF_CHUNKS * SF_WARPS * SF_SPLITS)
#define SF_STAGE_BYTES (SF_LINES * SF_CHUNKS * 32 * 16)
#define SF_SUMS_PITCH (SF_WIDTH + 4)
#define SF_SUMS_BYTES (SF_TILE_ROWS * SF_SUMS_PITCH * 4)
#define SF_ROW_BYTES 256 /* of the left operand in a step, if it is copied */
#define SF_RING_BYTES (SF_STAGES * SF_STAGE_BYTES)
#define SF_COPIED_BYTES (SF_RING_BYTES + SF_COPIES_LEFT * SF_TILE_ROWS * SF_ROW_BYTES)
#define SF_ROOM_BYTES (SF_COPIED_BYTES > SF_SUMS_BYTES ? SF_COPIED_BYTES : SF_SUMS_BYTES)
#define SF_TILE_PLACE(number)                                                                      \
  (16 + (number)*SF_PLANES * SF_TILE_ROWS * SF_TILE_PITCH * (i32)sizeof(sf_result))
#define SF_PEERS_PLACE SF_TILE_PLACE(SF_SPAN)
#define SF_ROOMS_PLACE                                                                             \
  ((SF_PEERS_PLACE + (SF_SPLITS > 1) * SF_SPLITS * SF_SUMS_BYTES + 127) / 128 * 128)

typedef struct {
  i64 batch, row, column;
  i32 rows, last_column; /* that exist in the tile */
  i32 first_run;         /* the warp's, as is the room */
  u32 room;
} sf_corner;

/* Where a thread's rows and columns of one product start. */
typedef struct {
  const char *lefts[SF_GROUPS], *rights[SF_PLANES];
  const char *left_piece; /* the first that it copies */
  u32 left_pitch;
  u32 offsets[SF_LINES]; /* from their plane's start */
  i32 columns[SF_LINES]; /* as a prologue counts them */
  i32 runs;
} sf_lines;

/* A thread's operands for one step. All but `right` are read a step ahead. */
typedef struct {
  u32 right[SF_CHUNKS][SF_LINES][4];
  u32 left[SF_CHUNKS][SF_GROUPS][SF_RUN_WORDS];
  u32 scalars[SF_CHUNKS][SF_LINES][SF_RUN_SCALARS + 1];
} sf_step;

#ifdef SF_EMULATED
#define sf_stream(place, from) sf_copy_piece(place, from, 16)
#define sf_ask_for(place) (void)0
#define sf_sync_warp() (void)SF_SHUFFLE_XOR(0, 0)
#define sf_uniform(x) (x)
#define sf_kept(x) (x)
#define sf_hold(x) (void)0
#define sf_destination(place) (place)
#else
/* The cache drops these first, and so keeps the small tensors and the code of a whole model. */
SF_INLINE void sf_stream(u32 place, const char *from) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(place),
               "l"(from), "l"(policy)
               : "memory");
}
SF_INLINE void sf_ask_for(const void *place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}
#define sf_sync_warp __syncwarp
#define sf_uniform(x) __shfl_sync(0xffffffff, x, 0)
/* Keeps the compiler from working a value out again, or from seeing where it came from. */
SF_INLINE u32 sf_kept(u32 x) {
  asm("" : "+r"(x));
  return x;
}
/* Has it worked out by here. */
#define sf_hold(x) asm volatile("" : "+r"(x))
/* ptxas makes an illegal instruction of a copy that has a policy and a uniform register in its
 * destination. It cannot take a minimum apart. */
SF_INLINE u32 sf_destination(u32 place) {
  place = sf_shared_address(place);
  asm("min.u32 %0, %0, 0x7fffffff;" : "+r"(place));
  return place;
}
#endif

/* A column past the edge repeats the last. */
SF_INLINE sf_lines sf_find_lines(const sf_skinny_params *p, i32 product, sf_corner at) {
  const sf_tile_product *of = &p->shape.products[product];
  const i32 own = SF_LANE / 4, size = SF_PROLOGUE_PARTS ? 1 : 2;
  sf_lines lines;
  lines.runs = (u32)of->depth / (2 * SF_RUN_WORDS);
  lines.left_pitch = 2 * (u32)of->left.line_stride;
  const char *left =
      of->left.data + 2 * (at.batch * of->left.batch_stride + at.row * of->left.line_stride);
  SF_EACH(SF_GROUPS) lines.lefts[k] = sf_as_computed(left + (8 * k + own) * lines.left_pitch);
  lines.left_piece = sf_as_computed(left + SF_LANE / 16 * lines.left_pitch + SF_LANE % 16 * 16);
  SF_EACH(SF_PLANES)
  lines.rights[k] = sf_as_computed(of[k].right.data + size * (at.batch * of[k].right.batch_stride +
                                                              at.column * of[k].right.line_stride));
  SF_EACH(SF_LINES) {
    const i32 plane = k / SF_PLANE_LINES, wanted = k % SF_PLANE_LINES * 8 + own;
    const i32 column = wanted < at.last_column ? wanted : at.last_column;
    lines.offsets[k] = sf_kept(column * (i32)of[plane].right.line_stride * size);
    lines.columns[k] = sf_kept(of[plane].first_column + at.column + column);
  }
  return lines;
}

/* The thread's own among the four from `run`. One past the end repeats the last. */
SF_INLINE u32 sf_own_run(const sf_lines *lines, i32 run) {
  run += (u32)SF_THREAD_X % 4;
  return SF_IS_RAGGED && run >= lines->runs ? lines->runs - 1 : run;
}

SF_INLINE const char *sf_right_run(const sf_lines *lines, i32 line, i32 run, i32 chunk) {
  const u64 first = sf_own_run(lines, run + (SF_IS_RAGGED ? 4 * chunk : 0));
  return sf_as_computed(lines->rights[line / SF_PLANE_LINES] + first * 16) + lines->offsets[line] +
         (SF_IS_RAGGED ? 0 : 64 * chunk);
}

SF_INLINE u32 sf_piece_place(i32 line, i32 chunk) { return (line * SF_CHUNKS + chunk) * 32 * 16; }

SF_INLINE void sf_fill_stage(u32 stage, const sf_lines *lines, i32 run) {
  if (run < lines->runs)
    SF_UNROLL for (i32 line = 0; line < SF_LINES; line++) SF_EACH(SF_CHUNKS) sf_stream(
        sf_destination(stage) + sf_piece_place(line, k), sf_right_run(lines, line, run, k));
  sf_end_copy_group();
}

SF_INLINE b8 sf_unpack(u32 *w, sf_step *step, i32 pass, const sf_skinny_params *p,
                       const sf_lines *lines, i32 line, i32 run, i32 chunk) {
#if SF_PROLOGUE_PARTS
  const u32 *staged = SF_STAGES && w ? step->right[chunk][line] : 0;
  u32 unused[SF_RUN_WORDS];
  return sf_unpack_run(p->unpack[line / SF_PLANE_LINES], lines->columns[line],
                       sf_own_run(lines, run + 4 * chunk), staged, step->scalars[chunk][line], pass,
                       w ? w : unused);
#else
  SF_EACH(4) w[k] = step->right[chunk][line][k];
  return 0;
#endif
}

/* For the passes whose weights are not wanted. */
SF_INLINE b8 sf_pass_over(sf_step *step, i32 pass, const sf_skinny_params *p, const sf_lines *lines,
                          i32 run) {
  b8 may_hurry = 1;
  SF_UNROLL for (i32 line = 0; line < SF_LINES; line++) SF_EACH(SF_CHUNKS) may_hurry &=
      sf_unpack(0, step, pass, p, lines, line, run, k);
  return may_hurry;
}

SF_INLINE void sf_fetch_left(sf_step *step, const sf_lines *lines, sf_corner at, i32 run) {
  SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++)
      SF_UNROLL for (i32 chunk = 0; chunk < SF_CHUNKS; chunk++) SF_EACH(SF_RUN_WORDS / 4) {
    const char *first =
        lines->lefts[group] + (u64)sf_own_run(lines, run + 4 * chunk) * 4 * SF_RUN_WORDS;
    sf_fetch(step->left[chunk][group] + 4 * k, first + 16 * k, 16,
             8 * group + SF_LANE / 4 < at.rows);
  }
}

/* Swizzled, so that neither the copies nor the reads of whole runs meet in a bank. */
SF_INLINE u32 sf_left_place(sf_corner at, u32 row, u32 piece) {
  return at.room + SF_RING_BYTES + row * SF_ROW_BYTES + 16 * (piece ^ piece / 8 ^ row % 2 * 2);
}

/* Many rows of long runs would choke the first cache if each thread fetched its own. So the warp
 * copies whole rows, two at a time. */
SF_INLINE void sf_copy_left(const sf_lines *lines, sf_corner at, i32 run) {
  const i32 row = SF_LANE / 16, piece = SF_LANE % 16;
  const char *from = lines->left_piece + (u64)(u32)run * 64;
  const i32 rows = SF_IS_RAGGED && run + piece / 4 >= lines->runs ? 0 : at.rows - row;
  SF_EACH(SF_TILE_ROWS / 2)
  if (2 * k < rows) {
    sf_copy_piece(sf_left_place(at, row, piece) + 2 * k * SF_ROW_BYTES,
                  from + (u64)(2 * k) * lines->left_pitch, 16);
  }
}

SF_INLINE void sf_take_left(sf_step *step, sf_corner at) {
  sf_sync_warp();
  SF_UNROLL for (i32 group = 0; group < SF_GROUPS; group++) SF_EACH(SF_RUN_WORDS / 4) {
    const u32 place = sf_left_place(at, SF_LANE / 4, SF_LANE % 4 * 4 + k);
    sf_get_shared(step->left[0][group] + 4 * k, SF_SHARED_MEMORY + place + 8 * group * SF_ROW_BYTES,
                  16);
  }
  sf_sync_warp();
}

SF_INLINE void sf_ask_for_left(sf_step *step, const b8 is_copied, const sf_lines *lines,
                               sf_corner at, i32 run) {
  if (is_copied)
    sf_copy_left(lines, at, run);
  else
    sf_fetch_left(step, lines, at, run);
}

/* Word `k` of a left run in the order of the prologue's results, which is part by part. */
SF_INLINE u32 sf_left_word(const u32 *plain, i32 k) {
#if SF_PROLOGUE_PARTS > 1
  return sf_pair_by_parts(plain, k, SF_PROLOGUE_PARTS, SF_PROLOGUE_LANES, SF_CROSSES_LANES);
#else
  return plain[k];
#endif
}

/* Done before the next step's are asked for, this also spares copying them. */
SF_INLINE void sf_order_left(sf_step *step) {
  SF_UNROLL for (i32 i = 0; SF_PROLOGUE_PARTS > 1 && i < SF_CHUNKS * SF_GROUPS; i++) {
    u32 *run = step->left[i / SF_GROUPS][i % SF_GROUPS], ordered[SF_RUN_WORDS];
    SF_EACH(SF_RUN_WORDS) ordered[k] = sf_left_word(run, k);
    SF_EACH(SF_RUN_WORDS) {
      run[k] = ordered[k];
      if (!SF_COPIES_LEFT) sf_hold(run[k]);
    }
  }
}

SF_INLINE void sf_take_piece(sf_step *step, u32 stage, i32 line, i32 chunk) {
  sf_get_shared(step->right[chunk][line], SF_SHARED_MEMORY + stage + sf_piece_place(line, chunk),
                16);
}

SF_INLINE void sf_take_right(sf_step *step, const b8 is_staged, u32 stage, const sf_lines *lines,
                             i32 run) {
  SF_UNROLL for (i32 line = 0; line < SF_LINES; line++) SF_EACH(SF_CHUNKS) {
    if (is_staged)
      sf_take_piece(step, stage, line, k);
    else if (!SF_PROLOGUE_PARTS)
      sf_fetch(step->right[k][line], sf_right_run(lines, line, run, k), 16, 1);
  }
}

/* Asks for the first steps, and waits for the launch before, unless they are to be held first. */
SF_INLINE void sf_start_product(sf_step *first, const sf_skinny_params *p, const sf_lines *lines,
                                sf_corner at, i64 first_block) {
  const b8 has_runs = at.first_run < lines->runs;
  if (!SF_FETCHES_EARLY) sf_follow_earlier_launch(first_block);
  if (!SF_FETCHES_EARLY && has_runs)
    sf_ask_for_left(first, SF_COPIES_LEFT, lines, at, at.first_run);
  if (SF_RUN_SCALARS && has_runs) sf_pass_over(first, SF_AHEAD_PASS, p, lines, at.first_run);
  sf_issue_loads();
  sf_sync_warp();
  SF_EACH(SF_STAGES)
  sf_fill_stage(at.room + 16 * SF_LANE + k * SF_STAGE_BYTES, lines,
                at.first_run + k * SF_STEP_RUNS);
  SF_EACH(SF_PLANES)
  if (SF_HAS_BIAS >> k & 1 && SF_THREAD_X <= at.last_column)
    sf_ask_for((const sf_result *)p->shape.products[k].bias + at.column + SF_THREAD_X);
  if (SF_SPLITS > 1) sf_cluster_wait(); /* for its mailboxes, while there is time */
  if (SF_HOLDS_RIGHT) return sf_give_way(first_block);
  if (SF_FETCHES_EARLY) sf_follow_earlier_launch(first_block);
  if (SF_FETCHES_EARLY && has_runs) sf_ask_for_left(first, SF_COPIES_LEFT, lines, at, at.first_run);
  /* A step waits for all groups but the last. */
  if (SF_COPIES_LEFT && (SF_FETCHES_EARLY || !SF_STAGES)) SF_EACH(2) sf_end_copy_group();
}
