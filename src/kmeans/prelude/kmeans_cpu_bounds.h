/* kmeans_cpu_bounds.h: which points need to meet every centroid on a CPU.
 *
 * As in Hamerly's algorithm, each point keeps a lower bound on its distance to all centroids but
 * its own, and the bound falls by the longest move. A few long moves would spoil it, so the
 * centroids that moved most are scored anew, and the bound falls only by the longest move of the
 * others. Margins cover the rounding, so no label differs from that of a full search. */

#define MOVER_TILES KM_MOVER_TILES(p->clusters, TILE)
#define SLACK ((real)(8 * EPSILON * (DIMS + 8)))
/* What screening a point costs besides the movers, in centroids. */
#define SCREENING_COST (12 + 512 / DIMS)

INLINE real *mover_tiles(const km_params *p, i64 problem) {
  return (real *)p->packed_movers + problem * MOVER_TILES * TILE_VALUES;
}
INLINE real *lower_bounds(const km_params *p, i64 problem) {
  return (real *)p->lower_bounds + problem * p->points + p->window_start;
}

/* An item is a problem. Bisects for the least move that few enough centroids exceed. */
EACH_TEAM(choose_movers) {
  const double *shifts = p->shifts + item * p->clusters;
  i64 low = 0, high = bits_of(INFINITE);
  while (low < high) {
    i64 middle = low + (high - low) / 2, longer = 0;
    for (i64 k = 0; k < p->clusters; k++) longer += bits_of(shifts[k]) > middle;
    if (longer <= MOVER_TILES * TILE)
      high = middle;
    else
      low = middle + 1;
  }
  int *movers = p->movers + item * MOVER_TILES * TILE, count = 0;
  for (int k = 0; k < p->clusters; k++)
    if (bits_of(shifts[k]) > low) movers[count++] = k;
  while (count == 0 || count % TILE) movers[count++] = (int)p->clusters;
  for (int slot = 0; slot < count; slot++)
    pack_centroid(p, item, movers[slot], mover_tiles(p, item), slot);
  p->frames[item].mover_tiles = count / TILE;
  p->frames[item].other_move = root(double_of(low));
}

INLINE void square_norms(const km_params *p, const vector *panel, vector *norms) {
  vector sums[ROWS] = {{0}};
  for (int d = 0; d < DIMS; d++) {
    EVERY
    for (int row = 0; row < ROWS; row++)
      sums[row] = VECTOR(fma)(panel[d * ROWS + row], panel[d * ROWS + row], sums[row]);
  }
  for (int row = 0; row < ROWS; row++) norms[row] = sums[row];
}

/* At most the distance to any centroid with this score or a lower one. */
INLINE vector distance_below(const km_params *p, vector norm, vector score) {
  vector squared = (norm - 2 * score) * (1 - SLACK) - SLACK * norm - (real)TINY;
  return VECTOR(sqrt)(VECTOR(above)(squared, (vector){0}));
}

INLINE real squared_distance(const km_params *p, const element *point, const element *centroid) {
  vector sums[2] = {{0}};
  int d = 0;
  for (; ALIGNMENT && d + 2 * SF_LANES <= DIMS; d += 2 * SF_LANES) {
    EVERY
    for (int i = 0; i < 2; i++) {
      vector apart =
          load_vector(point + d + i * SF_LANES) - load_vector(centroid + d + i * SF_LANES);
      sums[i] = VECTOR(fma)(apart, apart, sums[i]);
    }
  }
  real total = 0;
  for (int i = 0; i < SF_LANES; i++) total += sums[0][i] + sums[1][i];
  for (; d < DIMS; d++) {
    real apart = widen(point[d * FEATURE_STRIDE]) - widen(centroid[d]);
    total += apart * apart;
  }
  return total;
}

static void search(const km_params *p, const roster *of, vector *panel) {
  leaders lead;
  vector bounds[ROWS];
  label_panel(p, of, panel, &lead);
  if (!p->lower_bounds) return;
  square_norms(p, panel, bounds);
  for (int row = 0; row < ROWS; row++)
    bounds[row] = distance_below(p, bounds[row], lead.runner_up[row]);
  real *restrict stored = lower_bounds(p, of->problem);
  for (int i = 0; i < of->count; i++) stored[of->points[i]] = LANE(bounds, i);
}

/* Takes the points that surely keep their labels off the roster. */
static void screen(const km_params *p, roster *of, vector *panel) {
  const km_frame *frame = p->frames + of->problem;
  const int *movers = p->movers + of->problem * MOVER_TILES * TILE;
  leaders lead;
  vector norms[ROWS], nearest[ROWS], next_nearest[ROWS];
  fill_panel(p, of, panel);
  score_panel(p, of, panel, mover_tiles(p, of->problem), frame->mover_tiles, false, &lead);
  square_norms(p, panel, norms);
  for (int row = 0; row < ROWS; row++) {
    nearest[row] = distance_below(p, norms[row], lead.best[row]);
    next_nearest[row] = distance_below(p, norms[row], lead.runner_up[row]);
  }
  int kept = 0;
  for (int i = 0; i < of->count; i++) {
    int point = of->points[i], own = p->labels[of->problem * p->points + point];
    real *bound = lower_bounds(p, of->problem) + point;
    real to_movers = movers[LANE(lead.label, i)] == own ? LANE(next_nearest, i) : LANE(nearest, i);
    *bound =
        lesser(*bound * (real)(1 - 4 * EPSILON) - (real)frame->other_move * (1 + SLACK), to_movers);
    real squared =
        squared_distance(p, point_at(p, of->problem, point), centroid_at(p, of->problem, own));
    squared += SLACK * (squared + LANE(norms, i)) + (real)TINY;
    of->points[kept] = point;
    kept += !(*bound > 0 && squared < *bound * *bound);
  }
  of->count = kept;
}

/* An item is `steps` panels. It screens them for as long as that has saved work. */
EACH_ITEM(assign) {
  i64 span = p->steps * PANEL, spans = (p->points + span - 1) / span, begin = item % spans * span;
  i64 end = LESSER(begin + span, p->points);
  roster fresh = {item / spans}, waiting = fresh;
  i64 saved = p->screening ? p->clusters : -1;
  for (i64 first = begin; first < end; first += PANEL) {
    int count = fresh.count = (int)LESSER(PANEL, end - first);
    for (int i = 0; i < count; i++) fresh.points[i] = (int)first + i;
    if (saved < 0 && waiting.count == 0) {
      search(p, &fresh, scratch);
      continue;
    }
    if (saved >= 0) {
      screen(p, &fresh, scratch);
      saved += (count - fresh.count) * p->clusters -
               count * (p->frames[fresh.problem].mover_tiles * TILE + SCREENING_COST);
    }
    for (int i = 0; i < fresh.count; i++) {
      waiting.points[waiting.count++] = fresh.points[i];
      if (waiting.count < PANEL) continue;
      search(p, &waiting, scratch);
      waiting.count = 0;
    }
  }
  if (waiting.count > 0) search(p, &waiting, scratch);
}
