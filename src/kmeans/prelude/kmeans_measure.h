/* kmeans_measure.h: squared distances by direct differences. */

/* To a point's own centroid, in float64. */
EACH_ITEM(measure) {
  i64 problem = item / p->points;
  const element *row = point_at(p, problem, item % p->points);
  const element *own = centroid_at(p, problem, p->labels[item]);
  double parts[8] = {0}, total = 0;
  for (int first = 0; first < DIMS; first += 8) {
    real values[8], centre[8];
    read_point(p, row, first, values);
    read_centroid(p, own, first, centre);
    UNROLL
    for (int i = 0; i < 8; i++) {
      double difference = (double)values[i] - centre[i];
      parts[i] += difference * difference;
    }
  }
  UNROLL
  for (int i = 0; i < 8; i++) total += parts[i];
  p->distances[item] = total;
}

/* Weighted sums of runs of the first `steps` distances. */
EACH_ITEM(add_runs) {
  double total = 0;
  for (i64 at = item * KM_RUN; at < LESSER((item + 1) * KM_RUN, p->steps); at++)
    total += weight_of(p, at) * p->distances[at];
  ((double *)p->out)[item] = total;
}

#if ON_GPU
typedef struct __attribute__((aligned(16))) {
  real values[8];
} eight_reals;

/* To eight neighbouring columns. Even and odd features add up apart, for a shorter chain. */
INLINE void measure_columns(const km_params *p, const element *row, const real *columns,
                            real *totals) {
  real even[8] = {0}, odd[8] = {0};
  for (int first = 0; first < DIMS; first += 8) {
    real values[8];
    read_point(p, row, first, values);
    UNROLL
    for (int i = 0; i < 8; i += 2) {
      const eight_reals *pair = (const eight_reals *)(columns + (first + i) * KM_TRIALS);
      eight_reals a = pair[0], b = pair[KM_TRIALS / 8];
      UNROLL
      for (int t = 0; t < 8; t++) {
        real apart = values[i] - a.values[t], next_apart = values[i + 1] - b.values[t];
        even[t] = MULTIPLY_ADD(apart, apart, even[t]),
        odd[t] = MULTIPLY_ADD(next_apart, next_apart, odd[t]);
      }
    }
  }
  UNROLL
  for (int t = 0; t < 8; t++) totals[t] = even[t] + odd[t];
}
#else
#define PARTS (int)(sizeof(real) / 4)
typedef real part __attribute__((vector_size(32), aligned(16)));

INLINE void measure_columns(const km_params *p, const element *row, const real *columns,
                            real *totals) {
  part sums[4][PARTS] = {{{0}}};
  for (i64 first = 0; first < DIMS; first += 4) {
    EVERY
    for (int i = 0; i < 4 * PARTS; i++) {
      i64 d = first + i / PARTS;
      if (d >= DIMS) break;
      part apart =
          widen(row[d * FEATURE_STRIDE]) - ((const part *)(columns + d * KM_TRIALS))[i % PARTS];
      sums[i / PARTS][i % PARTS] += apart * apart;
    }
  }
  EVERY
  for (int i = 0; i < PARTS; i++) {
    part total = sums[0][i] + sums[1][i] + (sums[2][i] + sums[3][i]);
    __builtin_memcpy(totals + i * 8 / PARTS, &total, sizeof total);
  }
}
#endif

#define COLUMN_VALUES ((real *)p->columns)
#define GROUPS ((p->clusters + KM_TRIALS - 1) / KM_TRIALS)

EACH_ITEM(transpose_centroids) {
  i64 group = item / KM_TRIALS / p->pitch, cluster = group % GROUPS * KM_TRIALS + item % KM_TRIALS;
  i64 d = item / KM_TRIALS % p->pitch;
  const element *centroid = centroid_at(p, group / GROUPS, LESSER(cluster, p->clusters - 1));
  COLUMN_VALUES[item] = d < DIMS ? widen(centroid[d]) : 0;
}

/* An item is one point against one group of centroids. */
EACH_ITEM(measure_all) {
  /* A warp shares its centroids, and a CPU's thread keeps its point in the cache. */
  i64 group = ON_GPU ? item / (p->problems * p->points) : item % GROUPS;
  i64 at = ON_GPU ? item % (p->problems * p->points) : item / GROUPS, problem = at / p->points;
  const real *columns = COLUMN_VALUES + (problem * GROUPS + group) * p->pitch * KM_TRIALS;
  for (i64 first = group * KM_TRIALS; first < LESSER((group + 1) * KM_TRIALS, p->clusters);
       first += 8) {
    real totals[8];
    measure_columns(p, point_at(p, problem, at % p->points), columns + first % KM_TRIALS, totals);
    UNROLL
    for (int t = 0; t < 8; t++)
      if (first + t < p->clusters)
        ((element *)p->out)[at * p->clusters + first + t] = narrow(root(totals[t]));
  }
}
