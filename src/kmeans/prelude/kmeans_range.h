/* kmeans_range.h: kernels for data of so wide a range that the usual ones would lose its small end.
 * They run only where the survey asks for them. */

/* An item is a problem. Replaces its scales by those of banded sums, and counts the bands that
 * reach down to the last bit of its smallest term. */
EACH_TEAM(choose_bands) {
  enum { HALF = BAND_TOP / 2 };
  const km_extremes *found = p->extremes + item;
  double factor = scale_below(heaviest_of(found), HALF), least = power_of_two(HALF - 2);
  for (int d = lane; d < DIMS; d += LANES) {
    const i64 *own = p->ranges + 2 * (item * DIMS + d);
    double size = COSINE ? 1 : GREATER(value_of(own[0]), value_of(own[1]));
    double scale = p->scales[item * p->pitch + d] = scale_below(size, HALF - 1);
    if (size > 0) least = LESSER(least, smallest_of(found) * scale);
  }
  least = -team_max(-least) * (lightest_of(found) * factor);
  int bits = LESSER(BAND_TOP - exponent_of(least) + (ELEMENT_BYTES == 8 ? 53 : KEPT_BITS),
                    BAND_TOP + 1022 - BAND_BITS);
  if (lane != 0) return;
  p->frames[item].weight_factor = factor;
  p->frames[item].weight_scale = power_of_two(HALF - 1);
  raise_to(&p->state->bands, (bits + BAND_BITS - 1) / BAND_BITS);
}

/* Costs are lifted by this much, which keeps float64's own small squares from vanishing. */
#define LIFT (ELEMENT_BYTES == 8 ? 0x1p500 : 1.0)

INLINE double lifted_cost(const km_params *p, const element *point, const element *centroid) {
  double cost = 0;
  for (int d = 0; d < DIMS; d++) {
    double x = widen(point[d * p->feature_stride]), c = widen(centroid[d]), apart = (x - c) * LIFT;
    cost += SPHERICAL ? -(x * LIFT) * c : apart * apart;
  }
  return cost;
}

/* Labels a point again if its cost is so small that the assignment may have compared zeros. */
EACH_ITEM(relabel_underflows) {
  if (p->state->stopped) return;
  i64 problem = item / p->points;
  const element *point = point_at(p, problem, item % p->points);
  double least = lifted_cost(p, point, centroid_at(p, problem, p->labels[item]));
  if (GREATER(least, -least) > (ELEMENT_BYTES == 8 ? 1 : 0x1p-100)) return;
  for (int cluster = 0; cluster < p->clusters; cluster++) {
    double cost = lifted_cost(p, point, centroid_at(p, problem, cluster));
    if (cost < least || (cost == least && cluster < p->labels[item]))
      least = cost, p->labels[item] = cluster;
  }
  if (p->lower_bounds) ((real *)p->lower_bounds)[p->window_start + item] = 0;
}
