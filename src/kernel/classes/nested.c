/* Kernels with a nested level. Vectors and neighbouring threads run along the inner dimensions, and
 * blocks share out the kept level. Where that leaves the machine idle they share the reduced level
 * too, and where even that does, the nested one.
 *
 * The class's `depth` is the top level whose results a block finds side by side. On a GPU, `team`
 * is the threads along x, and `unroll` the loads along the nested level that each issues together.
 */
#include "kernel/classes/classes.h"

enum {
  LOADS_TOGETHER = 4,
  SCALAR_LOADS = 8, /* that a thread takes of one sum, where it has no vectors */
  LITTLE_REUSE = 16,
  LINE_VECTORS = 8, /* in a line of a GPU's cache */
  FEW_STEPS = 16,
  SHORT_ROW = 512, /* elements */
  WORTH_A_LAUNCH = 1 << 18,
  CACHED_ELEMENTS = 1 << 18,
  FEWEST_SHARED_ELEMENTS = 64 /* of a nested level that a CPU's threads share */
};

/* A level's elements, and then the steps that are left of them outside a block's inner loops. */
typedef struct {
  int64_t kept, reduced, nested;
} steps;

static int64_t *steps_of(steps *left, sf_levels level) {
  return level == SF_KEPT ? &left->kept : level == SF_REDUCED ? &left->reduced : &left->nested;
}

static void take(steps *left, sf_levels level, int64_t count) {
  *steps_of(left, level) = sf_ceildiv(*steps_of(left, level), count);
}

static int64_t size_of(const sf_geometry *g, const sf_class *class, sf_levels level) {
  int64_t size = 1;
  SF_EACH_BIT (d, sf_level_dimensions(class, level)) size *= g->dimensions[d].extent;
  return size;
}

/* The share of `threads` that has work, over `count` elements. */
static double use_of(int64_t count, int threads) {
  return (double)count / (double)(sf_ceildiv(count, threads) * threads);
}

static void try_summing_together(int64_t results, sf_class *class) {
  if (use_of(results, SF_SUMS_TOGETHER) >= 0.75) class->mode |= SF_SUMS_SEVERAL;
}

/* All the threads that share a nested sum repeat the work on its result, so each takes several
 * loads. */
static int team_for(const sf_geometry *g, int64_t vectors, int lanes) {
  int64_t team = sf_power_of_two_from(vectors);
  if (g->inner_level == SF_NESTED && lanes == 1)
    team = sf_max(team / SCALAR_LOADS, LOADS_TOGETHER);
  else if (g->inner_level == SF_NESTED)
    team = sf_ceildiv(team, team > (int64_t)2 * LINE_VECTORS ? LOADS_TOGETHER : 2);
  return (int)sf_min(team, SF_WARP);
}

static void share_on_gpu(const sf_geometry *g, steps left, sf_class *class) {
  take(&left, g->inner_level, class->lanes);
  class->team = (uint8_t)team_for(g, *steps_of(&left, g->inner_level), class->lanes);
  take(&left, g->inner_level, class->team);
  int down = SF_NESTED_THREADS / class->team;
  int64_t processors = g->machine->processors;
  /* Idle threads matter little while multiprocessors are idle too. */
  double tolerated = left.kept < down * processors ? 0.5 : 0.875;
  class->depth =
      use_of(left.reduced, down) >= use_of(left.kept, down) * tolerated ? SF_REDUCED : SF_KEPT;
  take(&left, class->depth, down);
  /* One sum's scalars would be too few loads in flight. */
  if (g->inner_level == SF_NESTED && class->lanes == 1 &&
      left.kept * left.reduced >= SF_NESTED_BLOCKS * processors)
    try_summing_together(*steps_of(&left, class->depth), class);
  if (class->mode & SF_SUMS_SEVERAL) take(&left, class->depth, SF_SUMS_TOGETHER);
  class->unroll = (uint8_t)sf_min(sf_power_of_two_from(left.nested), LOADS_TOGETHER);
  take(&left, SF_NESTED, class->unroll);

  if (left.nested > SF_CPU_RUN) class->mode |= SF_LONG_NESTED;
  if (left.nested > FEW_STEPS && left.kept * left.reduced < 2 * processors) {
    class->mode |= SF_LONG_NESTED | SF_SHARES_NESTED;
    if (size_of(g, class, SF_REDUCED) > (int64_t)FEW_STEPS * SF_WARP)
      class->mode |= SF_SHARES_REDUCED;
  } else if (left.reduced > 1 && left.reduced * left.nested > FEW_STEPS &&
             left.kept < SF_NESTED_BLOCKS * processors) {
    class->mode |= SF_SHARES_REDUCED;
  }
}

static bool is_uneven(const sf_geometry *g, int64_t blocks) {
  return g->outer_size * g->inner_size >= WORTH_A_LAUNCH &&
         blocks < (int64_t)SF_BLOCKS_PER_WORKER * g->workers && blocks % g->workers;
}

/* For vectors along the nested level. Each kept result ends with a merge of its lanes, which shows
 * after little work; then the lanes are better spent on the kept level. */
static void tile_results(steps *left, sf_class *class) {
  bool is_little = left->nested < SHORT_ROW && left->reduced < SF_TILE_RESULTS;
  class->depth = is_little && left->kept > left->reduced ? SF_KEPT : SF_REDUCED;
  int64_t results = *steps_of(left, class->depth);
  /* A processor follows one stream through short rows in memory, but not several. */
  bool streams = left->nested < SHORT_ROW && results * left->nested > CACHED_ELEMENTS;
  if (!streams) try_summing_together(results, class);
  take(left, class->depth, SF_TILE_RESULTS);
}

static void share_on_cpu(const sf_geometry *g, steps left, sf_class *class) {
  int64_t last = g->dimensions[g->count - 1].extent, elements = left.nested;
  int64_t runs = g->inner_size / last * sf_ceildiv(last, (int64_t)SF_CPU_RUN * class->lanes);
  bool is_one_run = g->inner_level == SF_NESTED ? g->count - g->first_inner == 1 && runs == 1
                                                : left.nested <= SF_CPU_RUN;
  if (g->inner_level == SF_NESTED)
    tile_results(&left, class);
  else
    *steps_of(&left, g->inner_level) = runs;
  if (!is_one_run) class->mode |= SF_LONG_NESTED;
  if (!is_uneven(g, left.kept)) return;
  if (is_uneven(g, left.kept * left.reduced) && elements >= FEWEST_SHARED_ELEMENTS)
    class->mode |= SF_LONG_NESTED | SF_SHARES_NESTED;
  else if (left.reduced > 1)
    class->mode |= SF_SHARES_REDUCED;
}

/* Along odd rows a GPU would have to shift the vectors of every operand into place. That pays only
 * for long rows that stream from memory. */
static void choose_vectors(const sf_geometry *g, steps all, sf_class *class) {
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, false, &chosen);
  bool shifts = g->machine->is_cuda && g->inner_level == SF_NESTED && !chosen.divisible;
  bool streams = all.nested >= SHORT_ROW && sf_min(all.kept, all.reduced) < LITTLE_REUSE;
  if (!shifts || streams) memcpy(class, &chosen, sf_class_bytes(g->kernel));
}

bool sf_classify_nested(sf_geometry *g, sf_class *class) {
  if (!g->kernel->nested) return false;
  if (class->is_empty) {
    /* This mode alone can take several passes, as a reduction of nothing may need. */
    class->mode = SF_LONG_NESTED | SF_SHARES_NESTED;
    class->team = SF_WARP;
    class->depth = SF_REDUCED;
    class->unroll = 1;
    return true;
  }
  steps all = {size_of(g, class, SF_KEPT), size_of(g, class, SF_REDUCED),
               size_of(g, class, SF_NESTED)};
  choose_vectors(g, all, class);
  (g->machine->is_cuda ? share_on_gpu : share_on_cpu)(g, all, class);
  return true;
}
