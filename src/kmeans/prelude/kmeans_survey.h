/* kmeans_survey.h: one look at the data, to refuse bad values and to choose origins and scales. */

EACH_ITEM(fill) { ((i64 *)p->out)[item] = p->value; }
EACH_ITEM(relabel) {
  p->labels[p->step] = (int)p->value;
  if (p->lower_bounds) ((real *)p->lower_bounds)[p->step] = 0;
}
EACH_ITEM(copy_words) { ((i64 *)p->out)[item] = p->sums[item]; }
EACH_ITEM(copy_centroids) {
  ((element *)p->next_centroids)[item] = ((const element *)p->centroids)[item];
}

/* find_extremes gives the maximum and the negated minimum of each of eight features, where NaN
 * counts as infinity, and returns the least size above zero among them all. */
#if ON_GPU
INLINE real find_extremes(const km_params *p, i64 problem, int first, i64 begin, i64 end, int step,
                          real *extremes) {
  real high[8], low[8], poison[8] = {0}, least = (real)INFINITE;
  UNROLL
  for (int i = 0; i < 8; i++) high[i] = -(real)INFINITE, low[i] = (real)INFINITE;
  UNROLL_BY_4
  for (i64 point = begin; point < end; point += step) {
    real values[8];
    read_point(p, point_at(p, problem, point), first, values);
    UNROLL
    for (int i = 0; i < 8; i++) {
      high[i] = greater(high[i], values[i]), low[i] = lesser(low[i], values[i]);
      poison[i] = MULTIPLY_ADD(values[i], (real)0, poison[i]);
      if (!IS_FLOAT16) least = lesser_size(least, values[i]);
    }
  }
  UNROLL
  for (int i = 0; i < 8; i++)
    extremes[2 * i] = poison[i] == 0 ? high[i] : (real)INFINITE, extremes[2 * i + 1] = -low[i];
  return least;
}
#else
typedef real reals __attribute__((vector_size(16)));
#define SPAN (int)(16 / sizeof(real))
#define WHERE(test, a, b)                                                                          \
  (reals)(((test) & (__typeof__(test))(a)) | (~(test) & (__typeof__(test))(b)))

INLINE real find_extremes(const km_params *p, i64 problem, int first, i64 begin, i64 end,
                          real *extremes) {
  real result = (real)INFINITE;
  for (int from = 0; from < 8; from += SPAN) {
    reals poison = {0}, low = poison + (real)INFINITE, high = -low, least = low;
    for (i64 point = begin; point < end && first + from < DIMS; point++) {
      const element *row = point_at(p, problem, point);
      reals values = {0};
      EVERY
      for (int i = 0; i < SPAN; i++)
        values[i] = widen(row[LESSER(first + from + i, DIMS - 1) * FEATURE_STRIDE]);
      reals sizes = WHERE(values < 0, -values, values);
      high = WHERE(values > high, values, high), low = WHERE(values < low, values, low);
      least = WHERE((sizes < least) & (sizes > 0), sizes, least);
      poison += values * 0;
    }
    for (int i = 0; i < SPAN; i++) {
      extremes[2 * (from + i)] = poison[i] == 0 ? high[i] : (real)INFINITE;
      extremes[2 * (from + i) + 1] = -low[i];
      result = lesser(result, least[i]);
    }
  }
  return result;
}
#endif

INLINE void report_least(const km_params *p, i64 problem, real least, int lane) {
  if (IS_FLOAT16) return;
  double negated = team_max(-(double)least);
  if (lane == 0) raise_to(&p->extremes[problem].smallest, key_of(negated));
}

/* An item is a slab of `steps` points, by as many octets as a block has threads. */
#if ON_GPU
#define WIDTH LESSER(OCTETS, KM_THREADS)
EACH_BLOCK(survey, KM_THREADS, sizeof(real) == 4 ? 4 : 2) {
  real *found = (real *)SF_SHARED_MEMORY;
  i64 slabs = (p->points + p->steps - 1) / p->steps, columns = (OCTETS + WIDTH - 1) / WIDTH;
  i64 problem = block / columns / slabs, begin = block / columns % slabs * p->steps;
  int first = (int)(block % columns) * WIDTH * 8, rows = KM_THREADS / WIDTH;
  real least = (real)INFINITE;
  if (THREAD < rows * WIDTH)
    least = find_extremes(p, problem, first + THREAD % WIDTH * 8, begin + THREAD / WIDTH,
                          LESSER(begin + p->steps, p->points), rows, found + 16 * THREAD);
  report_least(p, problem, least, THREAD % 32);
  sync_block();
  for (int i = THREAD; i < 16 * WIDTH && first + i / 2 < DIMS; i += KM_THREADS) {
    real extreme = found[i];
    for (int row = 1; row < rows; row++) extreme = greater(extreme, found[row * 16 * WIDTH + i]);
    raise_to(p->ranges + 2 * (problem * DIMS + first) + i, key_of(extreme));
  }
}
#else
EACH_ITEM(survey) {
  i64 slabs = (p->points + p->steps - 1) / p->steps;
  i64 problem = item / OCTETS / slabs, begin = item / OCTETS % slabs * p->steps;
  int first = (int)(item % OCTETS) * 8;
  real extremes[16];
  i64 end = LESSER(begin + p->steps, p->points);
  report_least(p, problem, find_extremes(p, problem, first, begin, end, extremes), 0);
  for (int i = 0; i < 16 && first + i / 2 < DIMS; i++)
    raise_to(p->ranges + 2 * (problem * DIMS + first) + i, key_of(extremes[i]));
}
#endif

EACH_ITEM(survey_weights) {
  double weight = p->weights[item];
  km_extremes *found = p->extremes + item / p->points;
  raise_to(&found->heaviest, key_of(weight >= 0 ? weight : INFINITE));
  if (weight > 0) raise_to(&found->lightest, key_of(-weight));
}

EACH_ITEM(invert_norms) {
  const element *row = point_at(p, item / p->points, item % p->points);
  double squares = 0;
  for (int first = 0; first < DIMS; first += 8) {
    real values[8];
    read_point(p, row, first, values);
    UNROLL
    for (int i = 0; i < 8; i++) squares += (double)values[i] * values[i];
  }
  p->inverse_norms[item] = inverse_root(squares);
}

/* Whether the usual limbs keep enough of a term of this size. */
INLINE bool is_resolved(const km_params *p, double least, double scale) {
  return least * scale >= power_of_two(KEPT_BITS - (LIMBS - 1) * (int)p->limb_bits);
}

INLINE i64 flags_of_extremes(const km_params *p, const km_extremes *found, double weight_scale) {
  double heaviest = heaviest_of(found), lightest = lightest_of(found);
  i64 flags = heaviest < INFINITE ? 0 : KM_BAD_WEIGHTS;
  if (heaviest * 1e-200 > lightest * 1e200) flags |= KM_WEIGHTS_APART;
  if (WEIGHTED && (heaviest > 1e140 || !is_resolved(p, lightest, weight_scale)))
    flags |= KM_NEEDS_BANDS;
  if (-value_of(found->smallest) < LEAST_SQUARABLE) flags |= KM_MAY_UNDERFLOW;
  return flags;
}

/* Origins and scales for one problem. Where a feature's values are within a factor of two of each
 * other, subtracting one of them is exact, and it keeps the products of the assignment small. */
EACH_TEAM(choose_frame) {
  const km_extremes *found = p->extremes + item;
  double heaviest = heaviest_of(found), least_term = smallest_of(found) * lightest_of(found);
  double weight_scale = WEIGHTED ? scale_below(heaviest, (int)p->limb_bits) : 1;
  double point_reach = 0, centroid_reach = 0, diameter = 0;
  i64 flags = flags_of_extremes(p, found, weight_scale);
  for (int d = lane; d < p->pitch; d += LANES) {
    element origin = narrow(0);
    double scale = 0;
    if (d < DIMS) {
      const i64 *own = p->ranges + 2 * (item * DIMS + d);
      const i64 *start = p->centroid_ranges + 2 * (item * DIMS + d);
      double size = GREATER(value_of(own[0]), value_of(own[1]));
      double start_size = GREATER(value_of(start[0]), value_of(start[1]));
      double high = value_of(GREATER(own[0], start[0])), low = -value_of(GREATER(own[1], start[1]));
      if (size == INFINITE) flags |= KM_BAD_POINTS;
      if (start_size == INFINITE) flags |= KM_BAD_CENTROIDS;
      if (GREATER(size, start_size) > 1e140) flags |= KM_TOO_LARGE;
      if (!SPHERICAL && (low > high - low || -high > high - low)) {
        origin = narrow((low + high) / 2);
        flags |= KM_OFF_CENTRE;
      }
      double reach = GREATER(high - widen(origin), widen(origin) - low);
      point_reach = GREATER(point_reach, SPHERICAL ? size : reach);
      centroid_reach = GREATER(centroid_reach, SPHERICAL ? GREATER(start_size, 1) : reach);
      diameter += (high - low) * (high - low);
      scale = scale_below((COSINE ? 1 : size) * heaviest, (int)p->limb_bits);
      scale = LESSER(scale, sizeof(term) == 4 ? 0x1p120 : 0x1p960);
      if (size > 0 && !is_resolved(p, least_term, scale)) flags |= KM_NEEDS_BANDS;
    }
    ((element *)p->origins)[item * p->pitch + d] = origin;
    p->scales[item * p->pitch + d] = scale;
  }
  point_reach = team_max(point_reach), centroid_reach = team_max(centroid_reach);
  if (!suits_float(point_reach) || !suits_float(centroid_reach)) flags |= KM_NEEDS_DOUBLE;
  if (point_reach > 0 && point_reach < 1e-140) flags |= KM_TOO_SMALL;
  if (flags) set_flags(p, flags);
  km_frame frame = {scale_below(point_reach, 14), scale_below(centroid_reach, 14), weight_scale, 1,
                    team_sum(diameter)};
  if (lane == 0) p->frames[item] = frame;
}

/* Copies a starting centroid, which the cosine metric scales to length 1. */
EACH_TEAM(begin) {
  const element *from = (const element *)p->centroids + item * DIMS;
  double factor = COSINE ? inverse_root(team_squares(p, from, lane)) : 1;
  for (int d = lane; d < DIMS; d += LANES)
    ((element *)p->next_centroids)[item * DIMS + d] = narrow(widen(from[d]) * factor);
}
