/* kmeans_cpu_assign.h: the assignment on a CPU, with the argmax fused into a register tile.
 *
 * Lanes are points: a panel of three vectors of them meets TILE centroids at a time, so nothing is
 * reduced across lanes, and narrow data wastes none. As on a GPU, the highest x.c - |c|^2 / 2 wins,
 * and a point whose best two are within rounding is rechecked by direct differences. */

#define ROWS 3
#define AHEAD (PANEL * ELEMENT_BYTES >= 16 ? 16 : 4)
#define PANEL (ROWS * SF_LANES)
#define EVERY _Pragma("GCC unroll 32")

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
EACH_TEAM(pack) {
  i64 problem = item / TILE / TILES, cluster = item % (TILES * TILE);
  const element *centroid = centroid_at(p, problem, LESSER(cluster, p->clusters - 1));
  const element *origins = (const element *)p->origins + problem * p->pitch;
  real *to = (real *)p->packed + item / TILE * (DIMS + 1) * TILE + item % TILE;
  double squares = 0;
  for (int d = 0; d < DIMS; d++) {
    real value = to[(d + 1) * TILE] = widen(centroid[d]) - widen(origins[d]);
    squares += (double)value * value;
  }
  to[0] = (real)(cluster >= p->clusters ? -INFINITE : SPHERICAL ? 0 : -squares / 2);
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

/* Rows past the end repeat the last. A last, short run of features overlaps the one before. */
INLINE void fill_panel(const km_params *p, i64 problem, i64 first_point, vector *panel) {
  const element *origins = (const element *)p->origins + problem * p->pitch;
  for (int row = 0; row < ROWS; row++) {
    const element *points[SF_LANES];
    for (int i = 0; i < SF_LANES; i++)
      points[i] = point_at(p, problem, LESSER(first_point + row * SF_LANES + i, p->points - 1));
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

static int recheck(const km_params *p, i64 problem, i64 point) {
  choice best = no_choice();
  for (int cluster = 0; cluster < p->clusters; cluster++) {
    real parts[8] = {0}, cost = 0;
    for (int first = 0; first < DIMS; first += 8) {
      real x[8], c[8];
      read_point(p, point_at(p, problem, point), first, x);
      read_centroid(p, centroid_at(p, problem, cluster), first, c);
      for (int i = 0; i < 8; i++) parts[i] = add_cost(parts[i], x[i], c[i]);
    }
    for (int i = 0; i < 8; i++) cost += parts[i];
    consider(&best, cost, cluster);
  }
  return best.cluster;
}

typedef struct {
  vector best[ROWS], runner_up[ROWS];
  integers label[ROWS];
} leaders;

/* Meanwhile fetches AHEAD bytes a feature of `coming`, the points of the next panel. */
static __attribute__((noinline)) void score_tile(const vector *panel, const real *tile, int dims,
                                                 int first, const char *coming, leaders *lead) {
  vector scores[ROWS][TILE];
  EVERY
  for (int i = 0; i < ROWS * TILE; i++)
    scores[i / TILE][i % TILE] = (vector){SF_ALL(tile[i % TILE])};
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
      for (int row = 0; row < ROWS; row++) scores[row][k] = VECTOR(fma)(x[row], c, scores[row][k]);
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

EACH_ITEM(assign) {
  i64 panels = (p->points + PANEL - 1) / PANEL;
  i64 problem = item / panels, first_point = item % panels * PANEL;
  fill_panel(p, problem, first_point, scratch);
  leaders lead;
  for (int row = 0; row < ROWS; row++) {
    lead.best[row] = lead.runner_up[row] = (vector){SF_ALL(-(real)INFINITE)};
    lead.label[row] = (integers){0};
  }
  const real *tile = (const real *)p->packed + problem * TILES * (DIMS + 1) * TILE;
  const char *next_panel =
      (const char *)point_at(p, problem, LESSER(first_point + PANEL, p->points - 1));
  for (int i = 0; i < TILES; i++, tile += (DIMS + 1) * TILE) {
    i64 offset = (i64)LESSER(i, PANEL * ELEMENT_BYTES / AHEAD - 1) * AHEAD * DIMS;
    score_tile(scratch, tile, DIMS, i * TILE, next_panel + offset, &lead);
  }
  real doubt = (real)(EPSILON * (4 + root(DIMS)));
  const real *best = (const real *)lead.best, *runner_up = (const real *)lead.runner_up;
  for (int i = 0; i < LESSER(PANEL, p->points - first_point); i++) {
    bool clear = best[i] - runner_up[i] > doubt * greater(best[i], -best[i]) + (real)TINY;
    p->labels[problem * p->points + first_point + i] =
        clear ? (int)lead.label[i / SF_LANES][i % SF_LANES] : recheck(p, problem, first_point + i);
  }
}
