/* kmeans_cpu_assign.h: the assignment on a CPU, with the argmax fused into a register tile.
 *
 * Lanes are points: a panel of three vectors of them meets TILE centroids at a time, so nothing is
 * reduced across lanes, and narrow data wastes none. As on a GPU, the highest x.c - |c|^2 / 2 wins,
 * and a point whose best two are within rounding is rechecked by direct differences. */

#define ROWS 3
#define AHEAD (PANEL * ELEMENT_BYTES >= 16 ? 16 : 4)
#define PANEL (ROWS * SF_LANES)

#if REAL_BYTES == 4
typedef vf32 vector;
typedef vi32 integers;
#define VECTOR(operation) sf_##operation##_vf32
#define EPSILON 0x1p-23
#define TINY 0x1p-120
#else
typedef vf64 vector;
typedef vi64 integers;
#define VECTOR(operation) sf_##operation##_vf64
#define EPSILON 0x1p-52
#define TINY 0x1p-1000
#endif

#define TILES ((p->clusters + TILE - 1) / TILE)

/* A packed tile is TILE biases, and then TILE values for each feature. */
#define TILE_VALUES ((i64)(DIMS + 1) * TILE)

INLINE real *tiles_of(const km_params *p, i64 problem) {
  return (real *)p->packed + problem * TILES * TILE_VALUES;
}

/* Padding, for a cluster past the last, never wins. */
INLINE void pack_centroid(const km_params *p, i64 problem, i64 cluster, real *tiles, i64 slot) {
  const element *centroid = centroid_at(p, problem, LESSER(cluster, p->clusters - 1));
  const element *origins = (const element *)p->origins + problem * p->pitch;
  real *to = tiles + slot / TILE * TILE_VALUES + slot % TILE;
  double squares = 0;
  for (int d = 0; d < DIMS; d++) {
    real value = to[(d + 1) * TILE] = widen(centroid[d]) - widen(origins[d]);
    squares += (double)value * value;
  }
  to[0] = (real)(cluster >= p->clusters ? -INFINITE : SPHERICAL ? 0 : -squares / 2);
}

EACH_TEAM(pack) {
  i64 problem = item / TILE / TILES, cluster = item % (TILES * TILE);
  pack_centroid(p, problem, cluster, tiles_of(p, problem), cluster);
}

#define PAIRS1(i) i, SF_LANES + i
#define PAIRS2(i) PAIRS1(i), PAIRS1(i + 1)
#define PAIRS4(i) PAIRS2(i), PAIRS2(i + 2)
#define PAIRS8(i) PAIRS4(i), PAIRS4(i + 4)
#if SF_LANES == 16
#define PAIRS PAIRS8
#elif SF_LANES == 8
#define PAIRS PAIRS4
#elif SF_LANES == 4
#define PAIRS PAIRS2
#else
#define PAIRS PAIRS1
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, from) __builtin_shufflevector(a, b, PAIRS(from))
#else
#define INTERLEAVE(a, b, from) __builtin_shuffle(a, b, (integers){PAIRS(from)})
#endif

INLINE void transpose(vector *square) {
  EVERY
  for (int width = 1; width < SF_LANES; width *= 2) {
    vector mixed[SF_LANES];
    EVERY
    for (int i = 0; i < SF_LANES / 2; i++) {
      mixed[2 * i] = INTERLEAVE(square[i], square[i + SF_LANES / 2], 0);
      mixed[2 * i + 1] = INTERLEAVE(square[i], square[i + SF_LANES / 2], SF_LANES / 2);
    }
    EVERY
    for (int i = 0; i < SF_LANES; i++) square[i] = mixed[i];
  }
}

INLINE vector load_vector(const element *from) {
  vector values;
  if (ELEMENT_BYTES == REAL_BYTES)
    __builtin_memcpy(&values, from, sizeof values);
  else
    for (int i = 0; i < SF_LANES; i++) values[i] = widen(from[i]);
  return values;
}

/* The points of a panel. */
typedef struct {
  i64 problem;
  int count, points[PANEL];
} roster;

/* Spare lanes repeat the last point. A last, short run of features overlaps the one before. */
static void fill_panel(const km_params *p, const roster *of, vector *restrict panel) {
  const element *first_row = point_at(p, of->problem, 0);
  const element *origins = (const element *)p->origins + of->problem * p->pitch;
  for (int row = 0; row < ROWS; row++) {
    const element *points[SF_LANES];
    for (int i = 0; i < SF_LANES; i++)
      points[i] =
          first_row + of->points[LESSER(row * SF_LANES + i, of->count - 1)] * p->point_stride;
    if (!ALIGNMENT || DIMS < SF_LANES) {
      for (int d = 0; d < DIMS; d++) {
        real origin = widen(origins[d]), *to = (real *)(panel + d * ROWS + row);
        EVERY
        for (int i = 0; i < SF_LANES; i++) to[i] = widen(points[i][d * FEATURE_STRIDE]) - origin;
      }
      continue;
    }
    for (int next = 0; next < DIMS; next += SF_LANES) {
      int first = LESSER(next, DIMS - SF_LANES);
      vector square[SF_LANES], origin = load_vector(origins + first);
      EVERY
      for (int i = 0; i < SF_LANES; i++) square[i] = load_vector(points[i] + first) - origin;
      transpose(square);
      EVERY
      for (int i = 0; i < SF_LANES; i++) panel[(first + i) * ROWS + row] = square[i];
    }
  }
}

typedef struct {
  vector best[ROWS], runner_up[ROWS];
  integers label[ROWS];
} leaders;

/* Scores are minus the squared distances if `direct`. Meanwhile fetches AHEAD bytes a feature of
 * `coming`, the points of the next panel. */
INLINE void score_tile(const vector *panel, const real *tile, int dims, int first,
                       const char *coming, bool direct, leaders *lead) {
  vector scores[ROWS][TILE];
  EVERY
  for (int i = 0; i < ROWS * TILE; i++)
    scores[i / TILE][i % TILE] = direct ? (vector){0} : (vector){SF_ALL(tile[i % TILE])};
  const real *end = tile + (i64)dims * TILE;
  do {
    tile += TILE;
    vector x[ROWS];
    EVERY
    for (int row = 0; row < ROWS; row++) x[row] = panel[row];
    EVERY
    for (int k = 0; k < TILE; k++) {
      vector c = {SF_ALL(tile[k])};
      EVERY
      for (int row = 0; row < ROWS; row++)
        scores[row][k] = direct ? VECTOR(fma)(x[row] - c, c - x[row], scores[row][k])
                                : VECTOR(fma)(x[row], c, scores[row][k]);
    }
    __builtin_prefetch(coming, 0, 2);
    panel += ROWS, coming += AHEAD;
  } while (tile < end);
  EVERY
  for (int row = 0; row < ROWS; row++) {
    vector best = lead->best[row], runner_up = lead->runner_up[row];
    integers label = lead->label[row];
    EVERY
    for (int k = 0; k < TILE; k++) {
      integers wins = scores[row][k] > best;
      label = (wins & (first + k)) | (~wins & label);
      runner_up = VECTOR(above)(runner_up, VECTOR(below)(best, scores[row][k]));
      best = VECTOR(above)(best, scores[row][k]);
    }
    lead->best[row] = best, lead->runner_up[row] = runner_up, lead->label[row] = label;
  }
}

SF_OUTLINE void score_by_products(const vector *panel, const real *tile, int dims, int first,
                                  const char *coming, leaders *lead) {
  score_tile(panel, tile, dims, first, coming, false, lead);
}
SF_OUTLINE void score_by_differences(const vector *panel, const real *tile, int dims, int first,
                                     const char *coming, leaders *lead) {
  score_tile(panel, tile, dims, first, coming, true, lead);
}

INLINE void score_panel(const km_params *p, const roster *of, const vector *panel,
                        const real *tiles, i64 count, bool direct, leaders *lead) {
  for (int row = 0; row < ROWS; row++) {
    lead->best[row] = lead->runner_up[row] = (vector){SF_ALL(-(real)INFINITE)};
    lead->label[row] = (integers){0};
  }
  const char *next_panel = (const char *)point_at(p, of->problem, of->points[of->count - 1] + 1);
  for (int i = 0; i < count; i++) {
    i64 offset = (i64)LESSER(i, PANEL * ELEMENT_BYTES / AHEAD - 1) * AHEAD * DIMS;
    (direct ? score_by_differences : score_by_products)(panel, tiles + i * TILE_VALUES, DIMS,
                                                        i * TILE, next_panel + offset, lead);
  }
}

#define LANE(vectors, i) ((__typeof__((vectors)[0][0]) *)(vectors))[i]

/* Where the two ways of scoring disagree, float64 decides. */
static int nearer_of(const km_params *p, i64 problem, int point, int a, int b) {
  const element *x = point_at(p, problem, point);
  const element *first = centroid_at(p, problem, LESSER(a, b)),
                *second = centroid_at(p, problem, GREATER(a, b));
  double to_first = 0, to_second = 0;
  for (int d = 0; d < DIMS && a != b; d++) {
    double value = widen(x[d * FEATURE_STRIDE]), one = value - widen(first[d]),
           other = value - widen(second[d]);
    to_first += one * one, to_second += other * other;
  }
  return to_first <= to_second ? LESSER(a, b) : GREATER(a, b);
}

/* Leaves in `lead` the labels, and a score that no other centroid is above. */
static void label_panel(const km_params *p, const roster *of, vector *panel, leaders *lead) {
  fill_panel(p, of, panel);
  score_panel(p, of, panel, tiles_of(p, of->problem), TILES, false, lead);
  real doubt = (real)(EPSILON * (4 + root(DIMS)));
  integers doubtful[ROWS], any = {0};
  for (int row = 0; row < ROWS; row++) {
    vector margin = doubt * VECTOR(above)(lead->best[row], -lead->best[row]) + (real)TINY;
    any |= doubtful[row] = lead->best[row] - lead->runner_up[row] <= margin;
  }
  bool rechecking = false;
  for (int i = 0; i < SF_LANES; i++) rechecking |= any[i] != 0;
  if (rechecking && !SPHERICAL) {
    leaders direct;
    score_panel(p, of, panel, tiles_of(p, of->problem), TILES, true, &direct);
    for (int i = 0; i < of->count; i++) {
      if (!LANE(doubtful, i)) continue;
      LANE(lead->label, i) = nearer_of(p, of->problem, of->points[i], (int)LANE(lead->label, i),
                                       (int)LANE(direct.label, i));
      LANE(lead->runner_up, i) = LANE(lead->best, i);
    }
  }
  int *restrict labels = p->labels + of->problem * p->points;
  for (int i = 0; i < of->count; i++) labels[of->points[i]] = (int)LANE(lead->label, i);
}
