/* kmeans_onchip.cuh: a block runs every iteration of one small problem in shared memory.
 *
 * It stops early once no point moves. `steps` iterations are allowed, and `value` of them update
 * the centroids. `out` collects each iteration's longest squared move over the batch. */

#define ROW_OCTETS (OCTETS | 1) /* odd, so that neighbouring rows start in different banks */
#define FEATURES_PER_LANE ((DIMS + 31) / 32)

typedef struct __attribute__((aligned(16))) {
  float values[4];
} quartet;

typedef struct {
  int points, clusters;
  octet *rows;
  quartet *centroids;       /* (K rounded up to 8, 2, OCTETS): the two halves of each octet */
  float *factors, *reaches; /* for each point, and for each warp */
  int *labels, *changed;    /* the iteration in which a cluster last changed; then any cluster */
} chip;

#ifdef SF_EMULATED
INLINE u32 vote(bool yes) { return (u32)team_sum_integers((i64)yes << THREAD % 32); }
#define lowest_bit __builtin_ctz
#else
INLINE u32 vote(bool yes) { return __ballot_sync(~0u, yes); }
INLINE int lowest_bit(u32 mask) { return __ffs((int)mask) - 1; }
#endif

INLINE float *feature_of(const chip *on, int cluster, int d) {
  return on->centroids[(cluster * 2 + d % 8 / 4) * OCTETS + d / 8].values + d % 4;
}

/* Whether float32 holds the squares of these values. If not, the host takes the general path. */
INLINE bool load_problem(const km_params *p, i64 problem, const chip *on) {
  float reach = 0, poison = 0, least = (float)INFINITE;
  UNROLL_BY_4
  for (int i = THREAD; i < on->points * OCTETS; i += ONCHIP_THREADS) {
    octet values = load_point(p, point_at(p, problem, i / OCTETS), i % OCTETS * 8);
    on->rows[i / OCTETS * ROW_OCTETS + i % OCTETS] = values;
    UNROLL
    for (int j = 0; j < 8; j++) {
      reach = greater(reach, magnitude(octet_at(&values, j)));
      poison = MULTIPLY_ADD(octet_at(&values, j), 0.0f, poison);
      if (!IS_FLOAT16) least = lesser_size(least, octet_at(&values, j));
    }
  }
  for (int i = THREAD; i < (on->clusters + 7) / 8 * 8 * OCTETS; i += ONCHIP_THREADS) {
    float values[8];
    read_centroid(p, centroid_at(p, problem, LESSER(i / OCTETS, on->clusters - 1)), i % OCTETS * 8,
                  values);
    UNROLL
    for (int j = 0; j < 8; j++) {
      *feature_of(on, i / OCTETS, i % OCTETS * 8 + j) = values[j];
      poison = MULTIPLY_ADD(values[j] * values[j] * 1e8f, 0.0f, poison);
      if (!IS_FLOAT16) least = lesser_size(least, values[j]);
    }
  }
  for (int i = THREAD; i < on->points; i += ONCHIP_THREADS) on->labels[i] = -1;
  for (int i = THREAD; i <= on->clusters; i += ONCHIP_THREADS) on->changed[i] = 0;
  reach = (float)team_max(poison == 0 && least >= (float)LEAST_SQUARABLE ? reach : INFINITE);
  if (THREAD % 32 == 0) on->reaches[THREAD / 32] = reach;
  sync_block();
  for (int warp = 0; warp < ONCHIP_THREADS / 32; warp++) reach = greater(reach, on->reaches[warp]);
  return suits_float(reach);
}

INLINE float row_at(const chip *on, int point, int d) {
  return widen(((const element *)(on->rows + point * ROW_OCTETS))[d]);
}

INLINE void invert_norms(const chip *on) {
  for (int point = THREAD / 32; point < on->points; point += ONCHIP_THREADS / 32) {
    double squares = 0;
    for (int d = THREAD % 32; d < DIMS; d += 32)
      squares += (double)row_at(on, point, d) * row_at(on, point, d);
    squares = team_sum(squares);
    if (THREAD % 32 == 0) on->factors[point] = (float)LESSER(inverse_root(squares), 1e38);
  }
}

/* SPLIT lanes share a point's features. */
INLINE void label_points(const chip *on, int iteration) {
  for (int first_point = 0; first_point < on->points; first_point += ONCHIP_THREADS / SPLIT) {
    if (first_point + THREAD / 32 * (32 / SPLIT) >= on->points) break;
    int own = first_point + THREAD / SPLIT, point = LESSER(own, on->points - 1);
    choice best = no_choice();
    for (int first = 0; first < on->clusters; first += 8) {
      float costs[8] = {0};
      UNROLL_BY_4
      for (int at = THREAD % SPLIT; at < OCTETS; at += SPLIT) {
        octet x = on->rows[point * ROW_OCTETS + at];
        UNROLL
        for (int i = 0; i < 16; i++) {
          quartet c = on->centroids[(first * 2 + i) * OCTETS + at];
          UNROLL
          for (int j = 0; j < 4; j++)
            if (i % 2 * 4 + j < DIMS)
              costs[i / 2] = add_cost(costs[i / 2], octet_at(&x, i % 2 * 4 + j), c.values[j]);
        }
      }
      UNROLL
      for (int i = 0; i < 8; i++) {
        UNROLL
        for (int apart = 1; apart < SPLIT; apart *= 2) costs[i] += exchange(costs[i], apart);
        if (first + i < on->clusters && costs[i] < best.cost)
          best.cost = costs[i], best.cluster = first + i;
      }
    }
    if (THREAD % SPLIT != 0 || own != point || on->labels[point] == best.cluster) continue;
    if (iteration > 0) on->changed[on->labels[point]] = iteration;
    on->changed[best.cluster] = on->changed[on->clusters] = iteration;
    on->labels[point] = best.cluster;
  }
}

/* A warp moves one centroid, and gives the squared move. */
INLINE double move_centroid(const chip *on, int cluster, int iteration) {
  int lane = THREAD % 32, members = 0;
  double sums[FEATURES_PER_LANE] = {0}, squares = 0;
  for (int first = 0; first < on->points; first += 32) {
    u32 mask = vote(first + lane < on->points && on->labels[first + lane] == cluster);
    for (; mask; mask &= mask - 1, members++) {
      int point = first + lowest_bit(mask);
      UNROLL
      for (int i = 0; i < FEATURES_PER_LANE; i++)
        if (i * 32 + lane < DIMS)
          sums[i] += row_at(on, point, i * 32 + lane) * (COSINE ? on->factors[point] : 1);
    }
  }
  if (members == 0 && !(SPHERICAL && iteration == 0)) return 0;
  UNROLL
  for (int i = 0; i < FEATURES_PER_LANE; i++) {
    if (members == 0 && i * 32 + lane < DIMS) sums[i] = *feature_of(on, cluster, i * 32 + lane);
    squares += sums[i] * sums[i];
  }
  double divisor = members, moved = 0;
  if (SPHERICAL) {
    squares = team_sum(squares);
    divisor = squares > 0 ? root(squares) : 1;
  }
  UNROLL
  for (int i = 0; i < FEATURES_PER_LANE; i++) {
    if (i * 32 + lane >= DIMS) continue;
    float *feature = feature_of(on, cluster, i * 32 + lane),
          mean = widen(narrow(sums[i] / divisor));
    moved += (double)(mean - *feature) * (mean - *feature);
    *feature = mean;
  }
  return moved;
}

EACH_BLOCK(iterate, ONCHIP_THREADS, ONCHIP_THREADS == 128 ? 6 : 1) {
  chip on = {(int)p->points, (int)p->clusters, (octet *)SF_SHARED_MEMORY};
  on.centroids = (quartet *)(on.rows + on.points * ROW_OCTETS);
  on.factors = (float *)(on.centroids + (on.clusters + 7) / 8 * 16 * OCTETS);
  on.reaches = on.factors + on.points;
  on.labels = (int *)(on.reaches + 32);
  on.changed = on.labels + on.points;
  if (!load_problem(p, block, &on)) {
    if (THREAD == 0) set_flags(p, KM_NEEDS_DOUBLE);
    return;
  }
  if (COSINE) invert_norms(&on);
  for (int iteration = 0; iteration < p->steps; iteration++) {
    label_points(&on, iteration);
    sync_block();
    if (on.changed[on.clusters] != iteration || iteration == p->value) break;
    for (int cluster = THREAD / 32; cluster < on.clusters; cluster += ONCHIP_THREADS / 32) {
      if (on.changed[cluster] != iteration) continue;
      double moved = move_centroid(&on, cluster, iteration);
      if (!p->out) continue;
      moved = team_sum(moved);
      if (THREAD % 32 == 0) raise_to((i64 *)p->out + iteration, bits_of(moved));
    }
    sync_block();
  }
  for (int i = THREAD; i < on.points; i += ONCHIP_THREADS)
    p->labels[block * on.points + i] = on.labels[i];
  element *out = (element *)p->next_centroids + block * on.clusters * DIMS;
  for (int i = THREAD; i < on.clusters * DIMS; i += ONCHIP_THREADS)
    out[i] = narrow(*feature_of(&on, i / DIMS, i % DIMS));
}
