/* Reductions along rows that fit the registers of a GPU's warp, block or cluster. */
#include "schedule/auto/auto.h"

enum {
  WARP_BLOCK_THREADS = 128,
  SHIFTING_THREADS = 640, /* resident: with more, shifted loads spill registers */
  WIDE_THREADS = 768      /* and so would five or six vectors */
};

/* Lays a row's vectors, which are the loop at `at`, over threads, and rows over the rest of the
 * block. Returns the block's warps. */
static sf_sym spread_rows(sf_schedule *s, sf_nest *nest, int at, sf_sym *out_cluster) {
  const sf_class *class = s->class;
  *out_cluster = sf_sym_int(s->env, 1);
  if (class->mode == SF_IN_WARP) {
    int threads = sf_also_reduces_columns(s->kernel) ? SF_BLOCK_THREADS : WARP_BLOCK_THREADS;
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
    if (stage->reduced_roots == sf_level_roots(s, SF_KEPT))
      sf_finish_later(s, id, &parts, &finish);
    else if (stage->roots == sf_level_roots(s, SF_REDUCED))
      sf_transform_like(s, id, &finish);
  }
  return parts.count + 1;
}

/* Few warps are resident, so each loads its next rows while it works on these. */
static void load_early(sf_schedule *s, const sf_nest *nest, int position) {
  uint32_t rows = sf_level_roots(s, SF_KEPT);
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || !(s->term_roots[id] & rows)) continue;
    if (!(s->term_roots[id] & ~rows)) {
      int stage = sf_cache_over(s, id, SF_LOCAL, rows);
      sf_transform_like(s, stage, nest);
      sf_compute_at(s, stage, position);
    }
    if (s->providers[id] >= 0) sf_pipeline(s, s->providers[id]);
  }
}

void sf_schedule_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  bool has_columns = sf_also_reduces_columns(s->kernel);
  int resident = 0;
  if (has_columns)
    resident = class->mode == SF_IN_WARP ? 2 * SF_BLOCK_THREADS : SF_BLOCK_THREADS;
  else if (class->mode == SF_IN_WARP && sf_shifts_loads(s->kernel, class))
    resident = SHIFTING_THREADS;
  else if (class->mode == SF_IN_WARP && class->lanes > 1 && class->unroll > 4 &&
           !sf_folds_whole(s->kernel))
    resident = WIDE_THREADS;
  sf_launch_bounds(s, sf_most_row_threads(s->kernel), resident);
  sf_nest nest = sf_level_nest(s);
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
  bool are_few = class->mode == SF_IN_BLOCK && class->depth;
  sf_batch_loads(s, &nest, outer_loops, are_few ? ~0U : sf_level_roots(s, SF_KEPT));
  if (has_columns) load_early(s, &nest, outer_loops);
  if (has_columns || (class->depth > 1 && !class->is_peeled)) sf_load_columns_once(s, &nest);
  sf_hold_in(s, SF_LOCAL, &nest, outer_loops);
}
