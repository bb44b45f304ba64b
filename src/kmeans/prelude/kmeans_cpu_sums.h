/* kmeans_cpu_sums.h: adds the points that moved to their new clusters, and takes them from their
 * old. Each thread owns a range of clusters, so it needs neither atomics nor sums of its own. */

typedef f64 four_terms __attribute__((vector_size(32), aligned(8)));
typedef i64 four_limbs __attribute__((vector_size(32), aligned(8)));

/* add_term, four at a time. */
INLINE void add_terms(four_terms values, term limb_size, i64 *high, i64 *low) {
  four_terms rounded = values + ROUNDER;
  *(four_limbs *)high += (four_limbs)rounded - bits_of(ROUNDER);
  if (LIMBS == 1) return;
  rounded = (values - (rounded - ROUNDER)) * limb_size + ROUNDER;
  *(four_limbs *)low += (four_limbs)rounded - bits_of(ROUNDER);
}

INLINE void add_point(const km_params *p, i64 problem, i64 point, int cluster, term sign) {
  i64 at = problem * p->points + point;
  i64 *high = p->sums + limbs_at(p, problem * p->clusters + cluster, p->band),
      *low = high + COLUMNS;
  const double *scales = p->scales + problem * p->pitch;
  const element *row = point_at(p, problem, point);
  term factor = sign * factor_of(p, at), limb_size = power_of_two((int)p->limb_bits);
  int d = 0;
  for (; !BANDED && d + 4 <= DIMS; d += 4) {
#define FEATURE(i) widen(row[((i64)d + (i)) * FEATURE_STRIDE])
    four_terms values = {FEATURE(0), FEATURE(1), FEATURE(2), FEATURE(3)};
    add_terms(values * factor * *(const four_terms *)(scales + d), limb_size, high + d, low + d);
  }
  for (; d < DIMS; d++)
    add_term(in_band(p, FEATURE(0) * factor * scales[d]), limb_size, high + d, low + d);
  add_term(in_band(p, sign * summed_weight(p, at) * p->frames[problem].weight_scale), limb_size,
           high + WEIGHT_COLUMN, low + WEIGHT_COLUMN);
}

/* The hardware follows a longer row by itself. */
INLINE void prefetch_point(const km_params *p, i64 problem, i64 point) {
  const char *row = (const char *)point_at(p, problem, point);
  for (int at = 0; at < LESSER(DIMS * ELEMENT_BYTES + 60, 512); at += 64)
    __builtin_prefetch(row + at);
}

/* An item is one of the `steps` ranges of a problem's clusters. */
EACH_ITEM(sum_moves) {
  enum { BATCH = 1024 };
  i64 problem = item / p->steps, part = item % p->steps;
  u32 first = (u32)(p->clusters * part / p->steps);
  u32 count = (u32)(p->clusters * (part + 1) / p->steps) - first;
  const int *now = p->labels + problem * p->points, *before = p->previous + problem * p->points;
  const int *sides[] = {now, before};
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
      prefetch_point(p, problem, begin + moves[LESSER(i + 8, listed - 1)] / 2);
      add_point(p, problem, point, sides[moves[i] & 1][point], 1 - (moves[i] & 1) * 2);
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
