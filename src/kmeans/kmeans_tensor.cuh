/* kmeans_tensor.cuh: the assignment on tensor cores, with the argmax fused.
 *
 * A warp loads 16 points straight into operand registers, whatever their strides, and multiplies
 * them with one stage of centroids after another. A thread keeps, for each of its two points, the
 * best eight neighbouring scores and the best score outside them. A point whose best two are within
 * the rounding of the products goes to the recheck, as every tie does.
 *
 * The file before this one defines the `feed`, which multiplies with wgmma or with mma.sync. */

typedef struct {
  float best, runner_up, group[8];
  int first; /* the centroid of group[0] */
} leader;

typedef struct {
  octet rows[2][CHUNK / 32];
} loaded_chunk;

typedef struct {
  i64 problem, point;
  const element *rows[2];
} position;

/* Rows past the end repeat the last. */
INLINE void find_rows(const km_params *p, position *at) {
  UNROLL
  for (int half = 0; half < 2; half++)
    at->rows[half] = point_at(p, at->problem, LESSER(at->point + 8 * half, p->points - 1));
}

INLINE position next_position(const km_params *p, position at, int own_row) {
  at.point += BLOCK_POINTS;
  if (at.point - own_row >= p->points) {
    at.point = own_row;
    at.problem = LESSER(at.problem + 1, p->problems - 1);
  }
  find_rows(p, &at);
  return at;
}

INLINE void load_chunk(const km_params *p, const position *at, int chunk, loaded_chunk *out) {
  UNROLL
  for (int i = 0; i < CHUNK / 16; i++)
    out->rows[i % 2][i / 2] =
        load_point(p, at->rows[i % 2], chunk * CHUNK + i / 2 * 32 + THREAD % 4 * 8);
}

/* Asks L2 for a chunk. The four lanes of a point take its lines in turn. */
INLINE void prefetch_chunk(const position *at, int chunk) {
  UNROLL
  for (int line = 0; line < CHUNK * ELEMENT_BYTES; line += 256) {
    int offset = line + THREAD % 4 / 2 * 128, start = chunk * CHUNK * ELEMENT_BYTES;
    if (ALIGNMENT && offset < CHUNK * ELEMENT_BYTES && start + offset < DIMS * ELEMENT_BYTES)
      prefetch((const char *)(THREAD % 2 ? at->rows[1] : at->rows[0]) + start + offset);
  }
}

INLINE void make_fragments(const km_params *p, const position *at, int chunk,
                           const loaded_chunk *loaded, fragments *out) {
  float scale = PLANES == 2 ? (float)p->frames[at->problem].point_scale : 1;
  UNROLL
  for (int i = 0; i < CHUNK / 16; i++) {
    u32 planes[PLANES][4];
    make_operands(p, at->problem, chunk * CHUNK + i / 2 * 32 + THREAD % 4 * 8,
                  &loaded->rows[i % 2][i / 2], scale, planes);
    UNROLL
    for (int j = 0; j < 4 * PLANES; j++)
      out->words[j / 4][i / 2 * 2 + j % 4 / 2][j % 2 * 2 + i % 2] = planes[j / 4][j % 4];
  }
}

INLINE void challenge(leader *lead, const float *scores, int first) {
  float top = greater(greater(greater(scores[0], scores[1]), greater(scores[2], scores[3])),
                      greater(greater(scores[4], scores[5]), greater(scores[6], scores[7])));
  lead->runner_up = greater(lead->runner_up, lesser(lead->best, top));
#ifdef SF_EMULATED
  if (top > lead->best) {
    for (int i = 0; i < 8; i++) lead->group[i] = scores[i];
    lead->best = top, lead->first = first;
  }
#else
  /* Branches this short become predicated additions, which run on the multiply-add pipe. Written
   * in any other way they become selects, which queue behind the maxima. */
  float *kept = lead->group;
  asm("{ .reg .pred wins; setp.gt.f32 wins, %18, %9;\n"
      "@!wins bra SECOND; add.rn.f32 %0, %10, 0f00000000; add.rn.f32 %1, %11, 0f00000000;\n"
      "add.rn.f32 %2, %12, 0f00000000; add.rn.f32 %3, %13, 0f00000000; SECOND:\n"
      "@!wins bra DONE; add.rn.f32 %4, %14, 0f00000000; add.rn.f32 %5, %15, 0f00000000;\n"
      "add.rn.f32 %6, %16, 0f00000000; add.rn.f32 %7, %17, 0f00000000; DONE:\n"
      "@wins mov.b32 %8, %19; max.f32 %9, %9, %18; }"
      : "+f"(kept[0]), "+f"(kept[1]), "+f"(kept[2]), "+f"(kept[3]), "+f"(kept[4]), "+f"(kept[5]),
        "+f"(kept[6]), "+f"(kept[7]), "+r"(lead->first), "+f"(lead->best)
      : "f"(scores[0]), "f"(scores[1]), "f"(scores[2]), "f"(scores[3]), "f"(scores[4]),
        "f"(scores[5]), "f"(scores[6]), "f"(scores[7]), "f"(top), "r"(first));
#endif
}

typedef struct __attribute__((aligned(16))) {
  float values[8];
} eight_biases;

/* Scores one tile of centroids, and lets its stage go. */
INLINE void scan(feed *source, const float *products, int tile, leader *leaders) {
  const eight_biases *biases = (const eight_biases *)(stage_of(source) + BIAS_AT) + THREAD % 4;
  UNROLL
  for (int group = 0; group < TILE / 32; group++) {
    eight_biases bias = biases[group * 4];
    UNROLL
    for (int half = 0; half < 2; half++) {
      float scores[8];
      UNROLL
      for (int i = 0; i < 8; i++)
        scores[i] = products[group * 16 + i / 2 * 4 + half * 2 + i % 2] + bias.values[i];
      challenge(leaders + half, scores, tile * TILE + group * 32);
    }
  }
  release_stage(source);
}

/* A score is (|x|^2 - d^2) / 2. Its error grows with |x|^2, that is with the score itself and with
 * d^2, and the share that grows with d^2 is ordinary rounding. Split float32 also loses whatever
 * falls below the smallest float16. */
#define RELATIVE_DOUBT (0x1p-22f * (4 + CHUNKS * STEPS * TERMS))
#define ABSOLUTE_DOUBT (PLANES == 1 ? 0x1p-120f : DIMS * (SPHERICAL ? 0x1p-10f : 0x1p-26f))

INLINE void settle(const km_params *p, const position *at, const leader *leaders) {
  UNROLL
  for (int half = 0; half < 2; half++) {
    const leader *lead = leaders + half;
    float best = greater(lead->best, exchange(lead->best, 1));
    best = greater(best, exchange(best, 2));
    float bar = best - MULTIPLY_ADD(greater(best, -best), RELATIVE_DOUBT, ABSOLUTE_DOUBT);
    /* Each score that reaches the bar adds 256, and its place among the 32. */
    float own = lead->runner_up >= bar ? 256 : 0;
    UNROLL
    for (int i = 0; i < 8; i++)
      own = MULTIPLY_ADD(lead->group[i] >= bar ? 1.0f : 0.0f, 256.0f + (float)i, own);
    float all = own + exchange(own, 1);
    all += exchange(all, 2);
    i64 point = at->point + 8 * half, index = at->problem * p->points + point;
    if (point >= p->points) continue;
    if (all >= 512) {
      if (THREAD % 4 == 0) p->doubts[atomic_add(&p->state->doubts, 1)] = index;
    } else if (own > 0) {
      p->labels[index] = lead->first + THREAD % 4 * 8 + (int)own - 256;
    }
  }
}

/* Labels `count` tiles of points, from `first_tile` on. */
INLINE void consume(const km_params *p, feed *source, i64 first_tile, int count) {
  int own_row = THREAD / 32 * 16 + THREAD % 32 / 4, tiles = centroid_tiles(p);
  position at = {first_tile / point_tiles(p), first_tile % point_tiles(p) * BLOCK_POINTS + own_row};
  find_rows(p, &at);
  loaded_chunk loaded;
  load_chunk(p, &at, 0, &loaded);
  float products[TILE / 2];
  UNROLL
  for (int i = 0; i < TILE / 2; i++) products[i] = 0;
  NO_UNROLL
  for (; count > 0; count--) {
    fragments points;
    leader leaders[2] = {{-(float)INFINITE, -(float)INFINITE, {0}, 0}};
    leaders[1] = leaders[0];
    position next = next_position(p, at, own_row);
    start_problem(source, p, at.problem);
#if CHUNKS > 1
    NO_UNROLL
    for (int tile = 0; tile < tiles; tile++) {
      NO_UNROLL
      for (int chunk = 0; chunk < CHUNKS; chunk++) {
        make_fragments(p, &at, chunk, &loaded, &points);
        bool last = chunk == CHUNKS - 1;
        position coming = last && tile == tiles - 1 ? next : at;
        load_chunk(p, &coming, last ? 0 : chunk + 1, &loaded);
        start_products(source, &points, products, chunk > 0);
        int ahead = chunk + LESSER(CHUNKS, 3);
        coming = ahead >= CHUNKS && tile == tiles - 1 ? next : at;
        prefetch_chunk(&coming, ahead >= CHUNKS ? ahead - CHUNKS : ahead);
        await_products(products);
        if (!last) release_stage(source);
      }
      scan(source, products, tile, leaders);
    }
#else
    make_fragments(p, &at, 0, &loaded, &points);
    /* Wide points leave no registers for their successors until the last product is done. */
    if (LOADS_EARLY) load_chunk(p, &next, 0, &loaded);
    position far = LOADS_EARLY ? next_position(p, next, own_row) : next;
    prefetch_chunk(&far, 0);
    NO_UNROLL
    for (int tile = 0;; tile++) {
      start_products(source, &points, products, false);
      await_products(products);
      if (tile == tiles - 1) break;
      scan(source, products, tile, leaders);
    }
    if (!LOADS_EARLY) load_chunk(p, &next, 0, &loaded);
    scan(source, products, tiles - 1, leaders);
#endif
    settle(p, &at, leaders);
    at = next;
  }
}

/* Any number of blocks share the tiles. */
EACH_BLOCK(assign, BLOCK_THREADS, BLOCKS_PER_PROCESSOR) {
  if (p->state->stopped) return;
  i64 tiles = p->problems * point_tiles(p), first_tile = tiles * block / p->items;
  int count = (int)(tiles * (block + 1) / p->items - first_tile);
  feed source;
  if (open_feed(&source, p, first_tile, count)) consume(p, &source, first_tile, count);
}
