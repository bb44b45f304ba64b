/* attention_decoding.cuh: a few rows against keys and values that are read once.
 *
 * A cluster takes the rows that share their keys, and its warps take turns along the tiles. They
 * load straight into mma.sync's operands, 16 bytes a thread, since the order of a sum's terms is
 * free. Four neighbouring threads have a row's scores, and threads four apart have its sums.
 *
 * Faint tiles are skipped at first. If a row then has no moderate score, the cluster starts again.
 *
 * Shared memory has two mailboxes, a doubt for each 64 columns of a row, each warp's part of each
 * row, and each block's part of the rows that this block stores. */

#define CHUNKS (SF_STEPS / 2) /* of 32 columns, in a query or key */
#define OCTETS (SF_KEYS / 8)
#define JUDGED 8 /* tiles at a time */
#define DOUBTS ((i32 *)(SF_SHARED_MEMORY + 16))
#define PARTS ((f32 *)(SF_SHARED_MEMORY + SF_DECODING_NOTE_BYTES))

typedef struct {
  u32 keys[OCTETS][CHUNKS][4];
  u32 values[OCTETS][2][SF_VALUE_BOXES][4];
} tile_operands;

/* A thread's scores are those of `row`. Its sums are of the rows from LANE % 4 * 2. */
typedef struct {
  row_place row;
  u32 query[CHUNKS][4];
  const char *pieces[2]; /* its first of the keys and of the values, unless they are paged */
  f32 top, total;
  f32 sums[SF_VALUE_BOXES][4][4];
} reader;

#ifdef SF_EMULATED
#define work_out_now(address) (void)0

SF_INLINE void stream_piece(u32 *w, const char *from, u32 is_live) {
  SF_EACH(4) w[k] = 0;
  if (is_live) sf_fetch(w, from, 16, 1);
}
#else
#define work_out_now(address) asm volatile("" : "+l"(address))

/* The cache drops these first, and so keeps the small tensors and the code of a whole model. */
SF_INLINE void stream_piece(u32 *w, const char *from, u32 is_live) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  SF_EACH(4) w[k] = 0;
  if (is_live)
    asm volatile(
        "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
        : "l"(from), "l"(policy));
}
#endif

/* A row past the last repeats it. */
SF_INLINE row_place row_of(const sf_attention_call *p, sf_job job, i32 number) {
  const i32 rows = p->tile_heads * p->queries, own = sf_minimum_i32(number, rows - 1);
  const i32 head = sf_quotient(own, p->by.tile_queries);
  const row_place row = {job.batch, job.head + head, own - head * p->queries, number < rows};
  return row;
}

/* A bit for each of the warp's tiles from `first` on that has a score to take. */
SF_INLINE u32 judge_tiles(const sf_attention_call *p, sf_job job, i32 first, sf_truth takes_faint) {
  const i32 team = p->splits * p->warps;
  u32 found = 0;
  SF_KEEP_LOOP
  for (i32 query = 0; query < p->queries; query++) SF_EACH(JUDGED) {
      const i32 key = (first + k * team) * SF_KEYS + LANE % SF_KEYS;
      const i32 known = sf_minimum_i32(key, p->keys - 1);
      const sf_truth is_taken = takes_faint ? sf_is_live(p, job.batch, job.head, query, known)
                                            : sf_is_clear(p, job.batch, job.head, query, known);
      found |= (is_taken & (key < p->keys)) << k;
    }
  return sf_or_across_lanes(found);
}

SF_INLINE const char *line_of(const sf_attention_call *p, i32 which, sf_job job, i32 key) {
  const i32 head = sf_quotient(job.head, p->by.groups[which]);
  const sf_place_of_key place = sf_locate_key(p, which, job.batch, key);
  return sf_row_of(which ? &p->value : &p->key, place.outer, head, place.row);
}

SF_INLINE void prefetch_tile(const sf_attention_call *p, sf_job job, i32 tile) {
  const i32 key = tile * SF_KEYS + LANE % SF_KEYS, column = LANE / SF_KEYS * 64;
  SF_EACH(2)
  sf_prefetch(line_of(p, k, job, key) + 2 * column,
              key < p->keys && column < (k ? p->value_width : p->width));
}

SF_INLINE u32 pitch_of(const sf_attention_call *p, i32 which) {
  return 2 * (u32)(which ? &p->value : &p->key)->strides[2];
}

/* A thread's first among the eight keys or values from `key` on, which lie in one page. */
SF_INLINE const char *piece_of(const sf_attention_call *p, i32 which, sf_job job, i32 key) {
  const u32 line = which ? LANE % 4 * 2 : LANE / 4, piece = which ? LANE / 4 : LANE % 4;
  return line_of(p, which, job, key) + (line * pitch_of(p, which) + 16 * piece);
}

/* What is past an edge is zero. */
SF_INLINE void load_pieces(const sf_attention_call *p, sf_job job, const reader *r, u32 first,
                           const b8 is_whole, tile_operands *own) {
  const i32 left = p->keys - first, quad = LANE / 4, member = LANE % 4;
  SF_UNROLL
  for (i32 i = 0; i < 2 * OCTETS; i++) {
    const i32 which = i / OCTETS, octet = i % OCTETS;
    const char *piece = SF_IS_PAGED
                            ? piece_of(p, which, job, first + (8 * octet < left ? 8 * octet : 0))
                            : r->pieces[which] + (u64)(first + 8 * octet) * pitch_of(p, which);
    if (which == SF_OF_KEYS) {
      SF_EACH(CHUNKS)
      stream_piece(own->keys[octet][k], piece + 64 * k,
                   is_whole || (8 * octet + quad < left && 32 * k + 8 * member < p->width));
    } else {
      SF_EACH(2 * SF_VALUE_BOXES)
      stream_piece(own->values[octet][k % 2][k / 2], piece + k % 2 * pitch_of(p, 1) + k / 2 * 128,
                   is_whole || (8 * octet + 2 * member + k % 2 < left &&
                                k / 2 * 64 + 8 * quad < p->value_width));
    }
  }
}

/* A short call's time is mostly that of one warp's instructions, so a whole tile gets its own. */
SF_INLINE void load_tile(const sf_attention_call *p, sf_job job, const reader *r, i32 tile,
                         tile_operands *own) {
  if ((tile + 1) * SF_KEYS <= p->keys && p->width == 32 * CHUNKS &&
      p->value_width == 64 * SF_VALUE_BOXES)
    load_pieces(p, job, r, tile * SF_KEYS, 1, own);
  else
    load_pieces(p, job, r, tile * SF_KEYS, 0, own);
}

SF_INLINE void score_tile(const sf_attention_call *p, const reader *r, const tile_operands *own,
                          i32 first_key, f32 *scores) {
  SF_UNROLL
  for (i32 octet = 0; octet < OCTETS; octet++) {
    f32 products[4] = {0};
    SF_EACH(2 * CHUNKS) {
      const u32 *pairs = r->query[k / 2] + k % 2 * 2, left[4] = {pairs[0], 0, pairs[1], 0};
      SF_MMA_STEP(products, left, own->keys[octet][k / 2] + k % 2 * 2);
    }
    SF_EACH(2) {
      const i32 key = first_key + 8 * octet + k, known = sf_minimum_i32(key, p->keys - 1);
      const f32 score = sf_score(p, r->row.batch, r->row.head, r->row.query, known, products[k]);
      const sf_truth is_live = sf_is_live(p, r->row.batch, r->row.head, r->row.query, known);
      scores[2 * octet + k] = is_live & (key < p->keys) ? score : SF_MINUS_INFINITY;
    }
  }
}

/* A NaN passes the top by, and shows in the total. */
SF_INLINE void take_tile(const sf_attention_call *p, reader *r, i32 tile,
                         const tile_operands *own) {
  const i32 first_key = tile * SF_KEYS + LANE % 4 * 2;
  f32 scores[2 * OCTETS], rescales[2], top = r->top;
  score_tile(p, r, own, first_key, scores);
  SF_EACH(2 * OCTETS) top = SF_LIBM(fmaxf)(top, scores[k]);
  SF_EACH(2) top = SF_LIBM(fmaxf)(top, sf_shuffle_xor_f32(top, 1 << k));
  const f32 factor = p->factor * LOG2_E, base = base_of(top);
  const f32 rescale = sf_fast_exp2_f32((r->top - base) * factor);
  r->top = top, r->total *= rescale;
  SF_EACH(2) rescales[k] = sf_shuffle_from_f32(rescale, LANE % 4 * 8 + 4 * k);
  SF_EACH(2 * OCTETS) {
    const i32 key = sf_minimum_i32(first_key + k / 2 * 8 + k % 2, p->keys - 1);
    scores[k] = sf_fast_exp2_f32((scores[k] - base) * factor);
    r->total += scores[k];
    if (SF_KEEPS_SOME) scores[k] *= sf_kept(p, r->row.batch, r->row.head, r->row.query, key);
  }
  SF_UNROLL
  for (i32 word = 0; word < 4 * SF_VALUE_BOXES; word++) {
    f32 *sums = r->sums[word / 4][word % 4];
    SF_EACH(4) sums[k] *= rescales[k % 2];
    SF_UNROLL
    for (i32 octet = 0; octet < OCTETS; octet += 2) {
      u32 values[4], weights[2];
      SF_EACH(4)
      values[k] = sf_pick_halves(own->values[octet + k / 2][0][word / 4][word % 4],
                                 own->values[octet + k / 2][1][word / 4][word % 4], k % 2);
      SF_EACH(2) weights[k] = SF_PACK_PAIR(scores[2 * (octet + k)], scores[2 * (octet + k) + 1]);
      SF_MMA_STEP(sums, values, weights);
    }
  }
}

/* Until the launch before has ended, the mask may be stale. It is only a guess at the first tile
 * to load. Returns that one, or -1. */
SF_INLINE i32 start_reading(const sf_attention_call *p, sf_job job, i32 first, reader *r,
                            tile_operands *own, i64 first_block) {
  const i32 team = p->splits * p->warps;
  const u32 guessed = SF_IS_PAGED ? 0 : judge_tiles(p, job, first, 0);
  const i32 loaded = guessed ? first + sf_lowest_bit(guessed) * team : -1;
  if (guessed && p->prefetches) prefetch_tile(p, job, loaded);
  const char *query = sf_row_of(&p->query, job.batch, r->row.head, r->row.query) + LANE % 4 * 16;
  SF_EACH(SF_IS_PAGED ? 0 : 2) r->pieces[k] = sf_as_computed(piece_of(p, k, job, 0));
  sf_cluster_wait();
  sf_follow_earlier_launch(first_block);
  SF_EACH(CHUNKS) stream_piece(r->query[k], query + 64 * k, 32 * k + LANE % 4 * 8 < p->width);
  if (loaded >= 0) load_tile(p, job, r, loaded, own);
  return loaded;
}

SF_INLINE void read_tiles(const sf_attention_call *p, sf_job job, i32 first, sf_truth takes_faint,
                          reader *r, tile_operands *own, i32 loaded) {
  const i32 team = p->splits * p->warps;
  r->top = SF_MINUS_INFINITY, r->total = 0;
  SF_EACH(16 * SF_VALUE_BOXES) r->sums[k / 16][k / 4 % 4][k % 4] = 0;
  SF_KEEP_LOOP
  for (; first < p->key_tiles; first += JUDGED * team) {
    SF_KEEP_LOOP
    for (u32 left = judge_tiles(p, job, first, takes_faint); left; left &= left - 1, loaded = -1) {
      const i32 tile = first + sf_lowest_bit(left) * team;
      if (tile != loaded) load_tile(p, job, r, tile, own);
      if (!SF_IS_PAGED && left & (left - 1))
        prefetch_tile(p, job, first + sf_lowest_bit(left & (left - 1)) * team);
      take_tile(p, r, tile, own);
    }
  }
}

SF_INLINE void share_rows(const sf_attention_call *p, reader *r, i32 warp) {
  f32 *parts = PARTS + warp * PART_FLOATS;
  const i32 pitch = p->warps * PART_FLOATS;
  SF_EACH(2) r->total += sf_shuffle_xor_f32(r->total, 1 << k);
  if (r->row.exists && LANE % 4 == 0)
    put_pair(parts + LANE / 4 * pitch + PART_FLOATS - 2, r->top, r->total);
  SF_UNROLL
  for (i32 i = 0; i < 2; i++) {
    const i32 row = LANE % 4 * 2 + i;
    if (row < p->tile_heads * p->queries) SF_EACH(4 * SF_VALUE_BOXES)
    put_pair(parts + row * pitch + k / 4 * 64 + LANE / 4 * 8 + k % 4 * 2, r->sums[k / 4][k % 4][i],
             r->sums[k / 4][k % 4][2 + i]);
  }
  sf_barrier();
}

SF_INLINE void send_pair(f32 *place, f32 a, f32 b, i32 block) {
  sf_send_i64((i64 *)place, (u64)sf_u32_bits_f32(b) << 32 | sf_u32_bits_f32(a), block, 0);
}

/* A warp takes 64 columns of a row. The blocks take turns at storing the rows. */
SF_INLINE void merge_rows(const sf_attention_call *p, sf_job job, i32 warp, sf_truth takes_faint) {
  const i32 rows = p->tile_heads * p->queries;
  const i32 own_rows = sf_quotient(rows + p->splits - 1 - job.split, p->by.splits);
  f32 *of_blocks = PARTS + rows * p->warps * PART_FLOATS;
  SF_KEEP_LOOP
  for (u32 box = warp; box < rows * SF_VALUE_BOXES; box += p->warps) {
    const i32 row = box / SF_VALUE_BOXES, column = box % SF_VALUE_BOXES * 64 + 2 * LANE;
    const i32 turn = sf_quotient(row, p->by.splits), block = row - turn * p->splits;
    const part_columns own =
        merge_parts(p, PARTS + row * p->warps * PART_FLOATS, p->warps, column, 4, 1);
    f32 *part = of_blocks + (turn * p->splits + job.split) * PART_FLOATS;
    send_pair(part + column, own.sums[0], own.sums[1], block);
    if (!column) send_pair(part + PART_FLOATS - 2, own.top, own.total, block);
  }
  SF_KEEP_LOOP
  for (u32 box = warp;; box += p->warps) {
    const i32 turn = box / SF_VALUE_BOXES, column = box % SF_VALUE_BOXES * 64 + 2 * LANE;
    const i32 number = turn * p->splits + job.split;
    const row_place row = row_of(p, job, number);
    sf_operand *place = place_of(p, row, column);
    work_out_now(place); /* while the parts are on their way */
    if (box == warp) sf_receive(0, own_rows * p->splits * PART_FLOATS * 4, takes_faint);
    if (turn >= own_rows) return;
    const f32 *parts = of_blocks + turn * p->splits * PART_FLOATS;
    const part_columns all = p->splits % 8 ? merge_parts(p, parts, p->splits, column, 2, 0)
                                           : merge_parts(p, parts, p->splits, column, 8, 1);
    if (SF_HAS_FAINT && !takes_faint && LANE < p->splits)
      sf_send_i32(DOUBTS + number * SF_VALUE_BOXES + column / 64, !is_moderate(p, all.top), LANE,
                  1);
    store_columns(p, row, column, place, all);
    if (box + p->warps >= own_rows * SF_VALUE_BOXES) return;
  }
}

SF_INLINE sf_truth has_doubts(const sf_attention_call *p) {
  const i32 count = p->tile_heads * p->queries * SF_VALUE_BOXES;
  sf_receive(1, 4 * count, 0);
  return sf_ballot(LANE < count && DOUBTS[LANE]);
}

SF_KERNEL(256, SF_RESIDENT)
void SF_ATTEND(const SF_GRID_CONSTANT sf_attention_call call, const i64 first_block) {
  const sf_attention_call *p = &call;
  const i32 warp = sf_uniform(SF_THREAD_X / 32), cluster = sf_quotient(SF_BLOCK, p->by.splits);
  const i32 batch = sf_quotient(cluster, p->by.head_tiles);
  const sf_job job = {batch, (cluster - batch * p->head_tiles) * p->tile_heads, 0,
                      SF_BLOCK - cluster * p->splits};
  const i32 first = warp * p->splits + job.split;
  reader r = {row_of(p, job, LANE / 4)};
  tile_operands own;
  sf_open_mailboxes(2);
  i32 loaded = start_reading(p, job, first, &r, &own, first_block);
  SF_KEEP_LOOP
  for (sf_truth takes_faint = 0;; takes_faint = 1, loaded = -1) {
    read_tiles(p, job, first, takes_faint, &r, &own, loaded);
    share_rows(p, &r, warp);
    merge_rows(p, job, warp, takes_faint);
    if (!SF_HAS_FAINT || takes_faint || !has_doubts(p)) break;
    sf_barrier();
  }
  sf_outlast_earlier_launch(first_block);
}
