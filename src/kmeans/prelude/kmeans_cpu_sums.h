/* kmeans_cpu_sums.h: adds the points that moved to their new clusters, and takes them from their
 * old. Each thread owns a range of clusters, so it needs neither atomics nor sums of its own. */

INLINE void add_point(const km_params *p, i64 problem, i64 point, int cluster, term sign) {
  i64 at = problem * p->points + point;
  i64 *high = p->sums + (problem * p->clusters + cluster) * LIMBS * COLUMNS, *low = high + COLUMNS;
  const double *scales = p->scales + problem * p->pitch;
  term factor = sign * factor_of(p, at), limb_size = power_of_two((int)p->limb_bits);
  for (int first = 0; first < DIMS; first += 8) {
    real values[8];
    i64 highs[8] = {0}, lows[8] = {0};
    read_point(p, point_at(p, problem, point), first, values);
    for (int i = 0; i < 8; i++)
      add_term(values[i] * factor * scales[first + i], limb_size, highs + i, lows + i);
    for (int i = 0; i < 8; i++) high[first + i] += highs[i];
    for (int i = 0; i < 8 && LIMBS == 2; i++) low[first + i] += lows[i];
  }
  add_term(sign * weight_of(p, at) * p->frames[problem].weight_scale, limb_size,
           high + WEIGHT_COLUMN, low + WEIGHT_COLUMN);
}

/* An item is one of the `steps` ranges of a problem's clusters. */
EACH_ITEM(sum_moves) {
  enum { BATCH = 1024 };
  i64 problem = item / p->steps, part = item % p->steps;
  u32 first = (u32)(p->clusters * part / p->steps);
  u32 count = (u32)(p->clusters * (part + 1) / p->steps) - first;
  const int *now = p->labels + problem * p->points, *before = p->previous + problem * p->points;
  for (i64 begin = 0; begin < p->points; begin += BATCH) {
    /* Listing the moves first spares a mispredicted branch for each. */
    int moves[2 * BATCH], listed = 0;
    for (int i = 0; i < LESSER(BATCH, p->points - begin); i++) {
      int joins = now[begin + i], leaves = before[begin + i];
      moves[listed] = 2 * i, listed += (joins != leaves) & ((u32)joins - first < count);
      moves[listed] = 2 * i + 1, listed += (joins != leaves) & ((u32)leaves - first < count);
    }
    for (int i = 0; i < listed; i++) {
      i64 point = begin + moves[i] / 2;
      __builtin_prefetch(point_at(p, problem, begin + moves[LESSER(i + 8, listed - 1)] / 2));
      add_point(p, problem, point, (moves[i] % 2 ? before : now)[point], 1 - moves[i] % 2 * 2);
    }
  }
}

EACH_ITEM(count_moves) {
  i64 moved = 0, end = LESSER((item + 1) * KM_SORT_POINTS, p->problems * p->points);
  bool bad = false;
  for (i64 at = item * KM_SORT_POINTS; at < end; at++) {
    moved += p->labels[at] != p->previous[at];
    bad |= (u32)p->labels[at] >= (u32)p->clusters;
    p->previous[at] = p->labels[at];
  }
  atomic_add(p->sums + p->sums_count, moved);
  if (bad) set_flags(p, KM_BAD_LABELS);
}
