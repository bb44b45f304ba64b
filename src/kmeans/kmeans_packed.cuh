/* kmeans_packed.cuh: centroids laid out for the tensor cores, and the recheck of close calls.
 *
 * A stage is TILE centroids by CHUNK features, as shared memory will hold them: for each plane, for
 * each step of 16 features, for each 8 centroids, two 8 x 8 matrices; and then the biases. Float32
 * has two planes, its high and low float16 parts. Features and centroids are permuted within each
 * 32, so that a thread's fragments hold 8 neighbouring features and 8 neighbouring centroids. */

#define PLANES (ELEMENT_BYTES / 2)
#define CHUNKS ((DIMS + CHUNK - 1) / CHUNK)
#define STEPS (CHUNK / 16)
#define STEP_BYTES (TILE * 32)
#define BIAS_AT (PLANES * STEPS * STEP_BYTES)
#define STAGE_BYTES (BIAS_AT + TILE * 4)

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
#else
#define make_pair sf_pack_f16
INLINE u32 subtract_pair(u32 a, u32 b) { return BFLOAT ? sf_sub_bf16x2(a, b) : sf_sub_f16x2(a, b); }
INLINE void prefetch(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
#endif

INLINE i64 point_tiles(const km_params *p) { return (p->points + BLOCK_POINTS - 1) / BLOCK_POINTS; }
INLINE int centroid_tiles(const km_params *p) { return (int)((p->clusters + TILE - 1) / TILE); }

INLINE char *stages_of(const km_params *p, i64 problem) {
  return (char *)p->packed + problem * centroid_tiles(p) * CHUNKS * STAGE_BYTES;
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
    char *to = stages + (i64)(first / CHUNK) * STAGE_BYTES + first % CHUNK / 16 * STEP_BYTES +
               slot % TILE / 8 * 256 + lane * 4;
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
  float *biases = (float *)(stages + (i64)(CHUNKS - 1) * STAGE_BYTES + BIAS_AT);
  if (quarter == 0)
    biases[cluster % TILE] = (float)(cluster >= p->clusters ? -INFINITE
                                     : SPHERICAL            ? 0
                                                            : -squares / 2);
}

#define RECHECK_LANES (OCTETS >= 16 ? 8 : OCTETS >= 4 ? 4 : 1)
#define RECHECK_SHARE ((OCTETS + RECHECK_LANES - 1) / RECHECK_LANES)

/* Any number of blocks share the doubts. A block settles one by direct differences. */
EACH_BLOCK(recheck, KM_RECHECK_THREADS, 1) {
  choice *winners = (choice *)SF_SHARED_MEMORY;
  if (p->state->stopped) return;
  int lane = THREAD % 32, part = THREAD % RECHECK_LANES;
  for (i64 doubt = block; doubt < p->state->doubts; doubt += p->items) {
    i64 at = p->doubts[doubt], problem = at / p->points;
    const element *row = point_at(p, problem, at % p->points);
    choice best = no_choice();
    UNROLL_BY_4
    for (int first = 0; first < p->clusters; first += KM_RECHECK_THREADS / RECHECK_LANES) {
      int cluster = (int)LESSER(first + THREAD / RECHECK_LANES, p->clusters - 1);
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
    if (lane == 0) winners[THREAD / 32] = best;
    sync_block();
    best = winners[lane % (KM_RECHECK_THREADS / 32)];
    choose_among_lanes(&best, 32);
    if (THREAD == 0) p->labels[at] = best.cluster;
    sync_block();
  }
}
