/* kmeans_measure.h: squared distances by direct differences, in float64. */

/* To a point's own centroid. */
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

INLINE void measure_columns(const km_params *p, const element *row, const double *columns,
                            double *totals) {
  UNROLL
  for (int t = 0; t < KM_TRIALS; t++) totals[t] = 0;
  for (int first = 0; first < DIMS; first += 8) {
    real values[8];
    read_point(p, row, first, values);
    UNROLL
    for (int i = 0; i < 8; i++) {
      if (first + i >= DIMS) break;
      SIMD
      for (int t = 0; t < KM_TRIALS; t++) {
        double difference = values[i] - columns[(first + i) * KM_TRIALS + t];
        totals[t] += difference * difference;
      }
    }
  }
}

#define GROUPS ((p->clusters + KM_TRIALS - 1) / KM_TRIALS)

EACH_ITEM(transpose_centroids) {
  i64 group = item / KM_TRIALS / DIMS, cluster = group % GROUPS * KM_TRIALS + item % KM_TRIALS;
  const element *centroid = centroid_at(p, group / GROUPS, LESSER(cluster, p->clusters - 1));
  p->columns[item] = widen(centroid[item / KM_TRIALS % DIMS]);
}

/* An item is one point against one group of centroids. */
EACH_ITEM(measure_all) {
  i64 point = item % p->points, group = item / p->points, problem = group / GROUPS;
  i64 first = group % GROUPS * KM_TRIALS;
  double totals[KM_TRIALS];
  measure_columns(p, point_at(p, problem, point), p->columns + group * DIMS * KM_TRIALS, totals);
  element *out = (element *)p->out + (problem * p->points + point) * p->clusters + first;
  UNROLL
  for (int t = 0; t < KM_TRIALS; t++)
    if (first + t < p->clusters) out[t] = narrow(root(totals[t]));
}
