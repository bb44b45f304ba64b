/* kmeans_seed.h: greedy k-means++, as six kernels a centroid.
 *
 * A point's mass is its weight times its squared distance to the nearest centroid so far. A trial
 * draws a bucket by mass, and then a point of that bucket by a race of exponential clocks. Points
 * hash to buckets by their contents and masses add as integers, so that the draw needs no prefix
 * sum and does not depend on how the points are split. `value` is the seed. */

INLINE u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  return bits ^ bits >> 31;
}

/* In (0, 1). */
INLINE double uniform(const km_params *p, int trial, i64 counter) {
  u64 stream = scramble(scramble((u64)p->value) + (u64)(p->step * KM_TRIALS + trial));
  return ((double)(scramble(stream + (u64)counter * 0x9e3779b97f4a7c15ULL) >> 12) + 0.5) * 0x1p-52;
}

INLINE double scaled_weight(const km_params *p, i64 point) {
  return WEIGHTED ? p->weights[point] * p->frames->weight_scale : 1;
}

/* Once every point lies on a centroid, and before the first, mass is weight alone. */
INLINE i64 mass_of(const km_params *p, i64 point) {
  if (!p->seeding->has_potential) return (i64)scaled_weight(p, point);
  return (i64)(scaled_weight(p, point) * p->distances[point] * p->seeding->scale);
}

/* Sets `labels` to buckets. */
EACH_ITEM(seed_hash) {
  const element *row = point_at(p, 0, item);
  u64 hash = (u64)p->value;
  for (int d = 0; d < DIMS; d++)
    hash = scramble(hash + (u64)bits_of(widen(row[d * p->feature_stride])));
  p->labels[item] = (int)(hash % KM_BUCKETS);
}

/* Over all of this rank's `steps` points, and on a CPU by one thread. */
EACH_ITEM(seed_weigh) {
  if (p->step > 0)
    p->distances[item] = ((real *)p->trial_distances)[p->seeding->winner * p->steps + item];
  i64 *bucket = p->seeding->buckets + p->labels[item];
  if (ON_GPU)
    atomic_add(bucket, mass_of(p, item));
  else
    *bucket += mass_of(p, item);
}

EACH_ITEM(seed_draw) {
  km_seeding *seeding = p->seeding;
  i64 total = 0, bucket = 0;
  for (int i = 0; i < KM_BUCKETS; i++) total += seeding->buckets[i];
  i64 target = LESSER((i64)(uniform(p, (int)item, -1) * (double)total), total - 1);
  for (int i = 0; i < KM_BUCKETS - 1; i++) {
    target -= seeding->buckets[i];
    bucket += target >= 0;
  }
  seeding->drawn[item] = bucket;
  seeding->tickets[item] = seeding->potentials[item] = seeding->largest[item] = 0;
}

EACH_ITEM(seed_race) {
  for (int trial = 0; trial < p->trials; trial++) {
    if (p->labels[item] != p->seeding->drawn[trial]) continue;
    i64 point = p->first_point + item;
    double key = (double)mass_of(p, item) / -logarithm(uniform(p, trial, point));
    raise_to(p->seeding->tickets + trial, bits_of(key) >> 32 << 32 | point);
  }
}

/* Copies the drawn points that lie in this window into `columns`, which was zero. */
EACH_ITEM(seed_fetch) {
  i64 trial = item % KM_TRIALS;
  i64 point = (p->seeding->tickets[trial] & 0xffffffff) - p->first_point;
  if (trial >= p->trials || point < 0 || point >= p->points) return;
  COLUMN_VALUES[item] = widen(point_at(p, 0, point)[item / KM_TRIALS * p->feature_stride]);
}

/* The scale at which this step's potentials are summed. */
INLINE double potential_scale(const km_params *p) {
  if (p->step > 0) return p->seeding->scale;
  int bits = WEIGHTED ? 0 : (int)p->limb_bits;
  return scale_below(p->frames->diameter, bits);
}

EACH_TEAM(seed_try) {
  double scale = potential_scale(p);
  for (int first = 0; first < p->trials; first += 8) {
    i64 potentials[8] = {0};
    double largest[8] = {0};
    for (i64 at = item * KM_RUN + lane; at < LESSER((item + 1) * KM_RUN, p->points); at += LANES) {
      double nearest = p->step > 0 ? p->distances[at] : INFINITE;
      real totals[8];
      measure_columns(p, point_at(p, 0, at), COLUMN_VALUES + first, totals);
      UNROLL
      for (int t = 0; t < 8; t++) {
        if (first + t >= p->trials) break;
        double distance = LESSER(totals[t], nearest);
        ((real *)p->trial_distances)[(first + t) * p->steps + p->window_start + at] =
            (real)distance;
        double share = scaled_weight(p, at) * distance;
        potentials[t] += (i64)(share * scale);
        largest[t] = GREATER(largest[t], share);
      }
    }
    UNROLL
    for (int t = 0; t < 8; t++) {
      i64 total = team_sum_integers(potentials[t]);
      double most = team_max(largest[t]);
      if (lane == 0 && total) atomic_add(p->seeding->potentials + first + t, total);
      if (lane == 0) raise_to(p->seeding->largest + first + t, bits_of(most));
    }
  }
}

/* Keeps the trial that leaves the least potential, and clears up for the next step. */
EACH_TEAM(seed_keep) {
  km_seeding *seeding = p->seeding;
  int winner = 0;
  for (int trial = 1; trial < p->trials; trial++)
    if (seeding->potentials[trial] < seeding->potentials[winner]) winner = trial;
  for (int d = lane; d < DIMS; d += LANES) {
    ((element *)p->next_centroids)[p->step * DIMS + d] =
        narrow(COLUMN_VALUES[d * KM_TRIALS + winner]);
    for (int trial = 0; trial < KM_TRIALS; trial++) COLUMN_VALUES[d * KM_TRIALS + trial] = 0;
  }
  for (int i = lane; i < KM_BUCKETS; i += LANES) seeding->buckets[i] = 0;
  if (lane != 0 || item != 0) return;
  /* Each point's share was rounded down, by less than 1. Once a far outlier has a centroid, that is
   * all of it, and the largest share gives the closer bound. */
  double by_sum = (double)(seeding->potentials[winner] + p->all_points) / potential_scale(p);
  double by_largest = double_of(seeding->largest[winner]) * (double)p->all_points;
  seeding->scale = scale_below(LESSER(by_sum, by_largest), 61);
  seeding->has_potential = by_largest * seeding->scale >= (double)p->all_points;
  seeding->winner = winner;
}
