/* kmeans_update.h: from sums to centroids, and the decision to stop. */

/* Banded totals are still multiplied by the frame's weight_factor, which a mean divides out. */
INLINE double total_at(const km_params *p, i64 cluster, int column, double scale) {
  double total = 0;
  for (int band = (int)BANDS - 1; band >= 0; band--) {
    const i64 *limb = p->totals + limbs_at(p, cluster, band) + column;
    double low = LIMBS == 2 ? (double)limb[COLUMNS] * power_of_two(-(int)p->limb_bits) : 0;
    double unit = BANDED ? power_of_two(BAND_TOP - (int)p->limb_bits - band * BAND_BITS) : 1;
    total += ((double)limb[0] + low) * unit;
  }
  return total * power_of_two(-exponent_of(scale));
}
INLINE double sum_at(const km_params *p, i64 problem, i64 cluster, int d) {
  return total_at(p, cluster, COLUMN_OF(d), p->scales[problem * p->pitch + d]);
}
INLINE double mass_at(const km_params *p, i64 problem, i64 cluster) {
  return total_at(p, cluster, WEIGHT_COLUMN, p->frames[problem].weight_scale);
}

EACH_ITEM(export_masses) { p->shifts[item] = mass_at(p, item / p->clusters, item); }

EACH_ITEM(export_sums) {
  i64 cluster = item / (DIMS + 1), problem = cluster / p->clusters;
  int d = (int)(item % (DIMS + 1));
  double total = d < DIMS ? sum_at(p, problem, cluster, d) : mass_at(p, problem, cluster);
  ((double *)p->out)[item] = BANDED ? total / p->frames[problem].weight_factor : total;
}

EACH_TEAM(finish) {
  if (p->state->stopped) return;
  i64 problem = item / p->clusters;
  const element *old = (const element *)p->centroids + item * DIMS;
  double divisor = mass_at(p, problem, item), moved = 0;
  bool empty = !(divisor > 0);
  if (empty) divisor = 1;
  if (SPHERICAL && (!empty || p->step == 0)) {
    double squares = 0, unit = BANDED ? divisor : 1; /* so that the squares stay in range */
    for (int d = lane; d < DIMS; d += LANES) {
      double value = empty ? widen(old[d]) : sum_at(p, problem, item, d) / unit;
      squares += value * value;
    }
    squares = team_sum(squares);
    divisor = (squares > 0 ? root(squares) : 1) * unit;
  }
  /* Four at a time, so that a store does not hold back the next loads. */
  for (int first = lane; first < DIMS; first += 4 * LANES) {
    double before[4], sums[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      int d = LESSER(first + i * LANES, DIMS - 1);
      before[i] = widen(old[d]), sums[i] = sum_at(p, problem, item, d);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
      if (first + i * LANES >= DIMS) break;
      element mean = narrow((empty ? before[i] : sums[i]) / divisor);
      ((element *)p->next_centroids)[item * DIMS + first + i * LANES] = mean;
      moved += (widen(mean) - before[i]) * (widen(mean) - before[i]);
    }
  }
  moved = team_sum(moved);
  if (lane != 0) return;
  p->shifts[item] = moved;
  raise_to(&p->state->longest, bits_of(moved));
}

/* Ends an iteration. `value` says whether the tolerance is on the sum of the squared moves. */
EACH_TEAM(decide) {
  km_state *state = p->state;
  double total = 0;
  if (p->value) {
    for (i64 cluster = lane; cluster < p->clusters; cluster += LANES) total += p->shifts[cluster];
    total = team_sum(total);
  }
  if (lane != 0 || item != 0 || state->stopped) return;
  state->iterations++;
  state->moved = p->totals[p->sums_count];
  state->shift = root(double_of(state->longest));
  if (p->value ? total <= p->tolerance : state->shift < p->tolerance)
    state->stopped = KM_WITHIN_TOLERANCE;
  if (state->moved == 0) state->stopped = KM_SETTLED;
  state->longest = state->doubts = p->sums[p->sums_count] = 0;
}
