/* kmeans_tensor.cuh: the assignment on tensor cores, with the argmax fused.
 *
 * A warp multiplies 16 points with one stage of centroids after another. A thread keeps, for each
 * of its two points, the best eight neighbouring scores and the best score outside them. A point
 * whose best two are within the rounding of the products goes to the recheck, as every tie does.
 *
 * The file before this one defines the `feed`, which multiplies with wgmma or with mma.sync. */

typedef struct {
  float best, runner_up, group[8];
  int first; /* the centroid of group[0] */
} leader;

INLINE void challenge(leader *lead, const float *scores, int first) {
  float top = greater(greater(greater(scores[0], scores[1]), greater(scores[2], scores[3])),
                      greater(greater(scores[4], scores[5]), greater(scores[6], scores[7])));
  lead->runner_up = greater(lead->runner_up, lesser(lead->best, top));
#ifdef SF_EMULATED
  if (top >= lead->best) {
    for (int i = 0; i < 8; i++) lead->group[i] = scores[i];
    lead->best = top, lead->first = first;
  }
#else
  /* Branches this short become predicated additions, which run on the multiply-add pipe. Written
   * in any other way they become selects, which queue behind the maxima. */
  float *kept = lead->group;
  asm("{ .reg .pred wins; setp.ge.f32 wins, %18, %9;\n"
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

INLINE void scan(const float *products, int tile, leader *leaders) {
  UNROLL
  for (int group = 0; group < TILE / 32; group++) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      float scores[8];
      UNROLL
      for (int i = 0; i < 8; i++) scores[i] = products[group * 16 + i / 2 * 4 + half * 2 + i % 2];
      challenge(leaders + half, scores, tile * TILE + group * 32);
    }
  }
}

/* A score is (|x|^2 - d^2) / 2. Its error grows with |x|^2, that is with the score itself and with
 * d^2, and the share that grows with d^2 is ordinary rounding. Split float32 also loses whatever
 * falls below the smallest float16. */
#define RELATIVE_DOUBT (0x1p-22f * (4 + CHUNKS * STEPS * TERMS))
#define ABSOLUTE_DOUBT (PLANES == 1 ? 0x1p-120f : DIMS * (SPHERICAL ? 0x1p-10f : 0x1p-26f))

INLINE void settle(const km_params *p, const position *at, const leader *leaders) {
  float own[2], all[2];
  ASSUME(__isGlobal(at->label));
  UNROLL
  for (int half = 0; half < 2; half++) {
    const leader *lead = leaders + half;
    float best = greater(lead->best, exchange(lead->best, 1));
    best = greater(best, exchange(best, 2));
    float bar = best - MULTIPLY_ADD(magnitude(best), RELATIVE_DOUBT, ABSOLUTE_DOUBT);
    /* Each score that reaches the bar adds 256, and its place among the eight. */
    own[half] = lead->runner_up >= bar ? 256 : 0;
    UNROLL
    for (int i = 0; i < 8; i++)
      own[half] = MULTIPLY_ADD(lead->group[i] >= bar ? 1.0f : 0.0f, 256.0f + (float)i, own[half]);
    all[half] = own[half] + exchange(own[half], 1);
    all[half] += exchange(all[half], 2);
  }
  UNROLL
  for (int half = 0; half < 2; half++) {
    int label = leaders[half].first + THREAD % 4 * 8 + (int)own[half] - 256;
    if (own[half] > 0 && at->left > 8 * half) at->label[8 * half] = label;
  }
  if (greater(all[0], all[1]) < 512) return;
  int half = THREAD % 4;
  if (half < 2 && (half ? all[1] : all[0]) >= 512 && at->left > 8 * half)
    p->doubts[atomic_add(&p->state->doubts, 1)] = at->label + 8 * half - p->labels;
}

/* meet_centroids scans the scores of a tile of points for every centroid. */
#if CHUNKS == 1
INLINE void meet_centroids(const km_params *p, feed *source, const position *at, point_queue *queue,
                           float *products, leader *leaders) {
  int tiles = centroid_tiles(p);
  position next = next_position(p, *at);
  fragments points;
  make_fragments(p, at, 0, queue, &points);
  prefetch_points(p, &next);
  NO_UNROLL
  for (int tile = 0;; tile++) {
    start_products(source, &points, products, true, true);
    finish_products(source, products);
    if (tile == tiles - 1) break;
    scan(products, tile, leaders);
  }
  /* Only now are there registers for the next points. */
  load_chunk(p, &next, 0, queue);
  scan(products, tiles - 1, leaders);
}
#else
INLINE void multiply_chunk(const km_params *p, feed *source, const position *at, point_queue *queue,
                           int chunk, bool first, bool last, float *products) {
  loaded_chunk loaded;
  fragments points;
  take_chunk(queue, &loaded);
  make_fragments(p, at, chunk, &loaded, &points);
  start_products(source, &points, products, first, last);
  request_chunk(p, queue);
  finish_products(source, products);
}

INLINE void meet_centroids(const km_params *p, feed *source, const position *at, point_queue *queue,
                           float *products, leader *leaders) {
  NO_UNROLL
  for (int tile = 0; tile < centroid_tiles(p); tile++) {
    NO_UNROLL
    for (int stage = 0; stage < CHUNKS - 1; stage++)
      multiply_chunk(p, source, at, queue, chunk_of(tile, stage), stage == 0, false, products);
    multiply_chunk(p, source, at, queue, chunk_of(tile, CHUNKS - 1), false, true, products);
    scan(products, tile, leaders);
  }
}
#endif

/* Labels `count` tiles of points, from `first_tile` on. */
INLINE void consume(const km_params *p, feed *source, i64 first_tile, int count) {
  position at = position_of(p, (int)(first_tile / point_tiles(p)),
                            first_tile % point_tiles(p) * BLOCK_POINTS);
  point_queue queue;
  open_points(p, &at, &queue);
  float products[TILE / 2] = {0};
  leader leaders[2] = {{0}};
  NO_UNROLL
  for (; count > 0; count--) {
    UNROLL
    for (int half = 0; half < 2; half++)
      leaders[half].best = leaders[half].runner_up = -(float)INFINITE;
    meet_centroids(p, source, &at, &queue, products, leaders);
    settle(p, &at, leaders);
    at = next_position(p, at);
  }
  AWAIT_COPIES(0);
}

/* Any number of blocks share the tiles. */
EACH_BLOCK(assign, BLOCK_THREADS, BLOCKS_PER_PROCESSOR) {
  if (p->state->stopped) return;
  i64 tiles = p->problems * point_tiles(p), first_tile = tiles * block / p->items;
  int count = (int)(tiles * (block + 1) / p->items - first_tile);
  feed source;
  if (open_feed(&source, p, first_tile, count)) consume(p, &source, first_tile, count);
}
