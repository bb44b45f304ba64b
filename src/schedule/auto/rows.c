/* Reductions along rows that fit the registers of a GPU's warp, block or cluster.
 *
 * The class's `team` is the threads of a warp that share a row, or 2 if a cluster's blocks do;
 * `unroll` is the vectors of a row that a thread takes, and `depth` the rows. */
#include "schedule/auto/auto.h"

typedef enum { IN_WARP, IN_BLOCK } row_mode;

enum {
  MOST_THREADS = 512,
  WARP_BLOCK_THREADS = 128,
  MOST_REGISTERS = 32,
  REGISTERS_WITH_COLUMNS = 48,
  MOST_UNPEELED_VECTORS = 12,
  SHIFTING_THREADS = 640 /* resident: with more, shifted loads spill registers */
};

static bool also_reduces_columns(const sf_kernel *kernel) { return kernel->reduces & SF_KEPT; }

/* The registers that one vector of a row takes up, for its loads and its column sums. */
static int registers_per_vector(const sf_geometry *g, const sf_class *class) {
  uint32_t inner = 1U << (g->count - 1), outer = (1U << g->first_inner) - 1;
  int bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    uint32_t moves = class->forms[f].moves;
    if (form->use == SF_FORM_LOAD && moves & inner && (moves & outer || g->outer_size == 1))
      bytes += sf_dtype_bytes(form->dtype);
  }
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (sf_is_reduction(term) && term->ref == SF_KEPT) bytes += sf_dtype_bytes(term->dtype);
  }
  return (int)sf_max(bytes * class->lanes / 4, 1);
}

/* A power of two. */
static int most_unroll(const sf_geometry *g, const sf_class *class, int registers) {
  int64_t most = sf_min(registers / registers_per_vector(g, class), class->lanes > 1 ? 4 : 8);
  return sf_power_of_two_from(sf_max(most, 1) + 1) / 2;
}

static void fit_warp(int64_t vectors, int most, sf_class *class) {
  enum { WIDE_TEAM = 16 };
  int capacity = sf_power_of_two_from(vectors);
  /* Masks cost only the first vector of each thread, so a peeled row wants more of them. */
  int wanted = (int)sf_min(capacity >= (class->lanes == 1 ? WIDE_TEAM : SF_WARP) &&
                                   (class->is_peeled || class->lanes == 1)
                               ? 4
                               : 2,
                           most);
  int unroll = (int)sf_max(capacity / SF_WARP,
                           sf_min(wanted, class->lanes == 1 ? capacity : (capacity + 1) / 2));
  bool is_snug = most >= 4 && unroll <= 4 && capacity >= (class->lanes == 1 ? 4 : WIDE_TEAM) &&
                 4 * vectors <= 3 * capacity;
  class->mode = IN_WARP;
  class->team = (uint8_t)(capacity / (is_snug ? 4 : unroll));
  class->unroll = (uint8_t)(is_snug ? 3 : unroll);
  class->depth = (uint8_t)sf_max((class->lanes == 1 ? most : sf_min(2, most)) / class->unroll, 1);
}

static bool shifts_loads(const sf_kernel *kernel, const sf_class *class) {
  for (int f = 0; f < kernel->forms.count && class->is_peeled; f++)
    if (kernel->forms.items[f].use == SF_FORM_LOAD && class->forms[f].unit &&
        !class->forms[f].aligned)
      return true;
  return false;
}

/* Shifted loads cost so many instructions that idle threads show, and are worth more classes. */
static bool fit_warp_closely(const sf_geometry *g, int64_t vectors, sf_class *class) {
  int team = sf_power_of_two_from(vectors) / 8;
  if (team < 4 || team > SF_WARP || also_reduces_columns(g->kernel) ||
      !shifts_loads(g->kernel, class))
    return false;
  int64_t unroll = sf_ceildiv(vectors, team);
  if (unroll > 6 || unroll * registers_per_vector(g, class) > MOST_REGISTERS) return false;
  class->team = (uint8_t)team;
  class->unroll = (uint8_t)unroll;
  class->depth = 1;
  return true;
}

static int most_threads(const sf_kernel *kernel) {
  return also_reduces_columns(kernel) ? SF_BLOCK_THREADS : MOST_THREADS;
}

static bool fit_block(const sf_geometry *g, int64_t vectors, int most, sf_class *class) {
  int64_t blocks = sf_ceildiv(vectors, (int64_t)most * most_threads(g->kernel));
  if (blocks > (also_reduces_columns(g->kernel) ? g->machine->max_cluster : 1)) return false;
  class->mode = IN_BLOCK;
  class->team = (uint8_t)sf_min(blocks, 2);
  /* Three vectors a thread, where a fourth would leave much of a small block idle. */
  bool is_snug =
      class->is_peeled && most == 4 && vectors <= (int64_t)3 * 3 * SF_WARP &&
      sf_ceildiv(vectors, (int64_t)3 * SF_WARP) == sf_ceildiv(vectors, (int64_t)4 * SF_WARP);
  class->unroll = (uint8_t)(is_snug ? 3 : most);
  return true;
}

static bool classify(sf_geometry *g, sf_class *class) {
  if (g->inner_role != SF_REDUCED || !g->machine->is_cuda || class->is_empty) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, !also_reduces_columns(g->kernel) || g->first_inner == 1,
                    &chosen);
  if (!chosen.is_divisible && g->inner_size <= (int64_t)MOST_UNPEELED_VECTORS * chosen.lanes)
    memcpy(&chosen, class, sf_class_bytes(g->kernel));
  int64_t vectors = sf_vector_count(&chosen, g->inner_size);
  int registers = also_reduces_columns(g->kernel) ? REGISTERS_WITH_COLUMNS : MOST_REGISTERS;
  int most = most_unroll(g, &chosen, registers);
  if (fit_warp_closely(g, vectors, &chosen))
    chosen.mode = IN_WARP;
  else if (vectors <= (int64_t)SF_WARP * most)
    fit_warp(vectors, most, &chosen);
  else if (!fit_block(g, vectors,
                      also_reduces_columns(g->kernel) ? most_unroll(g, &chosen, 2 * registers)
                                                      : most,
                      &chosen))
    return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

/* Lays a row's vectors, which are the loop at `at`, over threads, and rows over the rest of the
 * block. Returns the block's warps. */
static sf_sym spread_rows(sf_schedule *s, sf_nest *nest, int at, sf_sym *out_cluster) {
  const sf_class *class = s->class;
  *out_cluster = sf_sym_int(s->env, 1);
  if (class->mode == IN_WARP) {
    int threads = also_reduces_columns(s->kernel) ? SF_BLOCK_THREADS : WARP_BLOCK_THREADS;
    sf_split_off(s, nest, at, class->team, SF_THREAD_X);
    sf_fit(s, nest, at, 0, class->unroll);
    sf_parallelize(s, nest, at, SF_UNROLL);
    sf_split_off(s, nest, 0, threads / class->team, SF_THREAD_Y);
    if (class->depth > 1) sf_split_off(s, nest, 0, class->depth, SF_UNROLL);
    return sf_sym_int(s->env, threads / SF_WARP);
  }
  sf_split_off(s, nest, at, SF_WARP, SF_THREAD_X);
  sf_split_off(s, nest, at, class->unroll, SF_UNROLL);
  if (class->team > 1) {
    sf_sym most_warps = sf_sym_int(s->env, s->most_threads / SF_WARP);
    sf_spread_over_cluster(s, nest, at, sf_sym_ceildiv(s->env, sf_extent(s, nest, at), most_warps));
    *out_cluster = sf_extent(s, nest, at++);
  }
  sf_parallelize(s, nest, at, SF_THREAD_Y);
  return sf_extent(s, nest, at);
}

/* As many as are resident at once. */
static sf_sym resident_teams(const sf_schedule *s, sf_sym warps, sf_sym cluster) {
  sf_env *env = s->env;
  int processors = s->machine->processors;
  sf_sym each = sf_sym_div(env, sf_sym_int(env, s->resident_threads / SF_WARP), warps);
  /* Clusters of more than two blocks leave some multiprocessors out. */
  sf_sym usable =
      sf_sym_select(env, sf_sym_le(env, cluster, sf_sym_int(env, 2)), sf_sym_int(env, processors),
                    sf_sym_int(env, processors - processors / 10));
  return sf_sym_div(env, sf_sym_mul(env, each, usable), cluster);
}

/* Blocks stay for many rows and keep the column sums in registers. Where rows are peeled, a block
 * takes only rows of one alignment, so that each register stays with its column. Returns how many
 * loops lie outside one step's rows. */
static int reduce_columns_too(sf_schedule *s, sf_nest *nest, sf_sym teams, int phase) {
  sf_divide(s, nest, 0,
            sf_sym_div(s->env, teams, sf_sym_int(s->env, phase < 0 ? 1 : s->class->lanes)));
  sf_nest parts = {1, {nest->axes[0]}}, finish = {0};
  if (phase >= 0) {
    sf_move(nest, sf_position_of(nest, phase), 1);
    parts.axes[parts.count++] = phase;
  }
  sf_bind_blocks(s, nest, parts.count);
  sf_transform_all_like(s, nest);
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->reduced_roots == sf_role_roots(s, SF_KEPT))
      sf_finish_later(s, id, &parts, &finish);
    else if (stage->roots == sf_role_roots(s, SF_REDUCED))
      sf_transform_like(s, id, &finish);
  }
  return parts.count + 1;
}

/* Few warps are resident, so each loads its next rows while it works on these. */
static void load_early(sf_schedule *s, const sf_nest *nest, int position) {
  uint32_t rows = sf_role_roots(s, SF_KEPT);
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || !(s->term_roots[id] & rows)) continue;
    if (!(s->term_roots[id] & ~rows)) {
      int stage = sf_cache(s, id, SF_LOCAL);
      sf_stage_of(s, stage)->roots = rows;
      sf_transform_like(s, stage, nest);
      sf_compute_at(s, stage, position);
    }
    if (s->providers[id] >= 0) sf_pipeline(s, s->providers[id]);
  }
}

static void apply(sf_schedule *s) {
  const sf_class *class = s->class;
  bool has_columns = also_reduces_columns(s->kernel);
  s->most_threads = most_threads(s->kernel);
  if (has_columns)
    s->resident_threads = class->mode == IN_WARP ? 2 * SF_BLOCK_THREADS : SF_BLOCK_THREADS;
  else if (class->mode == IN_WARP && shifts_loads(s->kernel, class))
    s->resident_threads = SHIFTING_THREADS;
  sf_nest nest = sf_role_nest(s);
  int phase = -1, outer_loops = 1;
  if (has_columns && class->is_peeled) {
    sf_split_off(s, &nest, 0, class->lanes, SF_SERIAL);
    phase = nest.axes[1];
  }
  sf_sym cluster, warps = spread_rows(s, &nest, sf_vectorize(s, &nest, phase), &cluster);
  if (has_columns) {
    outer_loops = reduce_columns_too(s, &nest, resident_teams(s, warps, cluster), phase);
  } else {
    sf_bind_blocks(s, &nest, 1);
    sf_transform_all_like(s, &nest);
  }
  sf_batch_loads(s, &nest, outer_loops, sf_role_roots(s, SF_KEPT));
  if (has_columns) load_early(s, &nest, outer_loops);
  if (has_columns || (class->depth > 1 && !class->is_peeled)) sf_load_columns_once(s, &nest);
  sf_hold_in(s, SF_LOCAL, &nest, outer_loops);
}

const sf_scheduler sf_row_scheduler = {"rows", classify, apply};
