/* kmeans_packed.cuh: centroids laid out for the tensor cores, and the recheck of close calls.
 *
 * A stage is TILE centroids by CHUNK features, as shared memory will hold them: for each plane, for
 * each step of 16 features, for each 8 centroids, two 8 x 8 matrices; and then a step of biases.
 * Float32 has two planes, its high and low float16 parts. Features and centroids are permuted
 * within each 32, so that a thread's fragments hold 8 neighbouring features and 8 neighbouring
 * centroids. */

#define PLANES (ELEMENT_BYTES / 2)
#define CHUNKS ((DIMS + CHUNK - 1) / CHUNK)
#define STEPS (CHUNK / 16)
#define STEP_BYTES (TILE * 32)
#define BIAS_AT (PLANES * STEPS * STEP_BYTES)
#define STAGE_BYTES (BIAS_AT + STEP_BYTES)

/* The biases are one more step, in bfloat16 for its range: three parts of each, against ones. */
#define BFLOAT_ONES 0x3f803f80u

/* Shared memory holds the queue of wide points, and then the ring of stages. */
#define RING (SF_SHARED_MEMORY + SLOTS * WARPGROUPS * 128 * PLANES * CHUNK)

#define BLOCK_POINTS (64 * WARPGROUPS)

/* A warp's 16 points by CHUNK features, as the tensor cores take them. */
typedef struct {
  u32 words[PLANES][STEPS][4];
} fragments;

/* The products of planes that are worth adding: low by high, high by low, and high by high. */
#define TERMS (2 * PLANES - 1)
#define POINT_PLANE(term) (PLANES == 2 && (term) == 0)
#define CENTROID_PLANE(term) (PLANES == 2 && (term) == 1)

#ifdef SF_EMULATED
INLINE u32 make_pair(float even, float odd) {
  if (BFLOAT) return sf_bf16_from_f32(even) | (u32)sf_bf16_from_f32(odd) << 16;
  return sf_f16_from_f32(even) | (u32)sf_f16_from_f32(odd) << 16;
}
INLINE u32 subtract_pair(u32 a, u32 b) {
  return make_pair(pair_at(a, 0) - pair_at(b, 0), pair_at(a, 1) - pair_at(b, 1));
}
#define prefetch __builtin_prefetch
#define START_COPY(to, from, bytes, exists, cached)                                                \
  ((exists) ? __builtin_memcpy(to, from, bytes) : __builtin_memset(to, 0, bytes))
#define AWAIT_COPIES(groups_left)
INLINE void group_copies(void) {}
#else
#define make_pair sf_pack_f16
INLINE u32 subtract_pair(u32 a, u32 b) { return BFLOAT ? sf_sub_bf16x2(a, b) : sf_sub_f16x2(a, b); }
INLINE void prefetch(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
INLINE u32 shared_address(const void *at) { return (u32)__cvta_generic_to_shared(at); }

/* To shared memory, or zeros unless the source `exists`. Only 16 bytes can pass by the L1 cache. */
#define COPY_THROUGH(level, to, from, bytes, exists)                                               \
  asm volatile("cp.async." level ".shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),   \
               "l"(from), "n"(bytes), "r"((exists) ? (bytes) : 0)                                  \
               : "memory")
#define START_COPY(to, from, bytes, exists, cached)                                                \
  if constexpr (cached)                                                                            \
    COPY_THROUGH("ca", to, from, bytes, exists);                                                   \
  else                                                                                             \
    COPY_THROUGH("cg", to, from, bytes, exists)
#define AWAIT_COPIES(groups_left)                                                                  \
  asm volatile("cp.async.wait_group %0;" ::"n"(groups_left) : "memory")
INLINE void group_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#endif

INLINE i64 point_tiles(const km_params *p) { return (p->points + BLOCK_POINTS - 1) / BLOCK_POINTS; }
INLINE int centroid_tiles(const km_params *p) { return (int)((p->clusters + TILE - 1) / TILE); }

INLINE char *stages_of(const km_params *p, i64 problem) {
  return (char *)p->packed + problem * centroid_tiles(p) * CHUNKS * STAGE_BYTES;
}

/* The features of a tile's stage. Every other tile runs backwards, and so starts with the part of
 * the points that is most surely still in L2. */
INLINE int chunk_of(int tile, int stage) { return tile % 2 ? CHUNKS - 1 - stage : stage; }

/* The stages that a block's tiles of points meet, in order. */
typedef struct {
  const char *problem;
  int stage, tiles_in_problem, tiles;
} stage_list;

INLINE stage_list list_stages(const km_params *p, i64 first_tile, int count) {
  stage_list list = {stages_of(p, first_tile / point_tiles(p)), 0,
                     (int)(point_tiles(p) - first_tile % point_tiles(p)), count};
  return list;
}

/* Only a tile's last stage has biases. */
INLINE int next_stage_bytes(const stage_list *list) {
  return list->stage % CHUNKS == CHUNKS - 1 ? STAGE_BYTES : BIAS_AT;
}

/* Call only while `tiles` is above zero. */
INLINE const char *take_stage(const km_params *p, stage_list *list) {
  const char *stage = list->problem + (i64)list->stage * STAGE_BYTES;
  if (++list->stage < centroid_tiles(p) * CHUNKS) return stage;
  list->stage = 0, list->tiles--;
  if (--list->tiles_in_problem == 0)
    list->problem = stage + STAGE_BYTES, list->tiles_in_problem = (int)point_tiles(p);
  return stage;
}

/* Eight values as operands: less their origins, which is exact, and for float32 scaled and split.
 */
INLINE void make_operands(const km_params *p, i64 problem, int first, const octet *values,
                          float scale, u32 planes[PLANES][4]) {
  octet origins = {{0}};
  if (CENTRED) origins = ((const octet *)p->origins)[(problem * p->pitch + first) / 8];
  UNROLL
  for (int i = 0; i < 4; i++) {
#if PLANES == 1
    planes[0][i] = CENTRED ? subtract_pair(values->words[i], origins.words[i]) : values->words[i];
#else
    float even = (octet_at(values, 2 * i) - octet_at(&origins, 2 * i)) * scale;
    float odd = (octet_at(values, 2 * i + 1) - octet_at(&origins, 2 * i + 1)) * scale;
    planes[0][i] = make_pair(even, odd);
    planes[1][i] = make_pair(even - pair_at(planes[0][i], 0), odd - pair_at(planes[0][i], 1));
#endif
  }
}

/* A team packs eight centroids, four lanes to each. The bias is -|c|^2 / 2, so that the highest
 * x.c + bias is the nearest; padding never wins. */
EACH_TEAM(pack) {
  if (p->state->stopped) return;
  int tiles = centroid_tiles(p), quarter = lane % 4;
  i64 problem = item / (tiles * (TILE / 8));
  int slot = (int)(item % (tiles * (TILE / 8))) * 8 + lane / 4;
  int cluster = slot / 32 * 32 + slot % 8 / 2 * 8 + slot % 32 / 8 * 2 + slot % 2;
  const element *centroid = centroid_at(p, problem, LESSER(cluster, p->clusters - 1));
  char *stages = stages_of(p, problem) + (i64)(slot / TILE) * CHUNKS * STAGE_BYTES;
  float scale = (float)p->frames[problem].centroid_scale;
  double squares = 0;
  UNROLL_BY_4
  for (int first = 0; first < CHUNKS * CHUNK; first += 32) {
    octet values = load_centroid(centroid, first + quarter * 8);
    u32 planes[PLANES][4];
    make_operands(p, problem, first + quarter * 8, &values, scale, planes);
    char *to = stages + (i64)chunk_of(slot / TILE, first / CHUNK) * STAGE_BYTES +
               first % CHUNK / 16 * STEP_BYTES + slot % TILE / 8 * 256 + lane * 4;
    UNROLL
    for (int i = 0; i < 4 * PLANES; i++)
      *(u32 *)(to + (i / 4 * STEPS + i % 4 / 2) * STEP_BYTES + i % 2 * 128) = planes[i / 4][i % 4];
    UNROLL
    for (int i = 0; i < 8; i++) {
      double value = pair_at(planes[0][i / 2], i % 2);
      if (PLANES == 2) value += pair_at(planes[PLANES - 1][i / 2], i % 2);
      squares += value * value;
    }
  }
  squares += exchange_double(squares, 1);
  squares += exchange_double(squares, 2);
  float bias = (float)(cluster >= p->clusters ? -INFINITE : SPHERICAL ? 0 : -squares / 2);
  u32 parts[3];
  UNROLL
  for (int i = 0; i < 3; i++) {
    parts[i] = sf_u32_bits_f32(bias) >> 16;
    bias = cluster < p->clusters ? bias - sf_f32_from_bf16((bf16)parts[i]) : 0;
  }
  u32 *to =
      (u32 *)(stages + (i64)(CHUNKS - 1) * STAGE_BYTES + BIAS_AT + slot % TILE / 8 * 256) + lane;
  to[0] = quarter == 0 ? parts[0] | parts[1] << 16 : quarter == 1 ? parts[2] : 0;
  to[32] = 0;
}

#define RECHECK_LANES (OCTETS >= 16 ? 8 : OCTETS >= 4 ? 4 : 1)
#define RECHECK_SHARE ((OCTETS + RECHECK_LANES - 1) / RECHECK_LANES)

/* The nearest centroid by direct differences, among those that this warp of `threads` takes. */
INLINE choice choose_directly(const km_params *p, i64 at, int threads) {
  i64 problem = at / p->points;
  const element *row = point_at(p, problem, at % p->points);
  int part = THREAD % RECHECK_LANES;
  choice best = no_choice();
  UNROLL_BY_4
  for (int first = 0; first < p->clusters; first += threads / RECHECK_LANES) {
    int cluster = (int)LESSER(first + THREAD % threads / RECHECK_LANES, p->clusters - 1);
    real cost = 0;
    UNROLL_BY_4
    for (int share = 0; share < RECHECK_SHARE; share++) {
      real x[8], c[8];
      read_point(p, row, (share * RECHECK_LANES + part) * 8, x);
      read_centroid(p, centroid_at(p, problem, cluster), (share * RECHECK_LANES + part) * 8, c);
      UNROLL
      for (int i = 0; i < 8; i++) cost = add_cost(cost, x[i], c[i]);
    }
    UNROLL
    for (int apart = 1; apart < RECHECK_LANES; apart *= 2) cost += exchange(cost, apart);
    consider(&best, cost, cluster);
  }
  choose_among_lanes(&best, 32);
  return best;
}

/* Any number of blocks share the doubts. A block settles one, or if there are many a warp does. */
EACH_BLOCK(recheck, KM_RECHECK_THREADS, 1) {
  enum { WARPS = KM_RECHECK_THREADS / 32 };
  choice *winners = (choice *)SF_SHARED_MEMORY;
  if (p->state->stopped) return;
  i64 doubts = p->state->doubts;
  int teams = doubts > p->items * WARPS ? WARPS : 1, threads = KM_RECHECK_THREADS / teams;
  for (i64 doubt = block * teams + THREAD / threads; doubt < doubts; doubt += p->items * teams) {
    choice best = choose_directly(p, p->doubts[doubt], threads);
    if (teams == 1) {
      if (THREAD % 32 == 0) winners[THREAD / 32] = best;
      sync_block();
      best = winners[THREAD % WARPS];
      choose_among_lanes(&best, WARPS);
      sync_block();
    }
    if (THREAD % threads == 0) p->labels[p->doubts[doubt]] = best.cluster;
  }
}
