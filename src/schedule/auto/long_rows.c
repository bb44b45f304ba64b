/* Reductions along rows that are too long for a GPU's registers. A row that is needed again waits
 * in the shared memory of a block or cluster; any other is streamed through. */
#include "schedule/auto/auto.h"

enum { LOOPS_OUTSIDE_STEP = 4 };

/* [rows, vectors, lanes] */
static sf_nest vectors_of_rows(sf_schedule *s) {
  int first = s->class->first_inner;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, first, nest.count - first - sf_peels_each_run(s->class));
  sf_merge(s, &nest, 0, first);
  sf_merge(s, &nest, 1, sf_vectorize(s, &nest, -1));
  return nest;
}

/* From the vectors at `at` to [steps, warps, unroll, threads of a warp]. Only threads along x and y
 * share a warp, so smaller teams leave y to their rows. */
static void split_into_steps(sf_schedule *s, sf_nest *nest, int at, int team, int warps) {
  sf_split_off(s, nest, at, team, SF_THREAD_X);
  sf_split_off(s, nest, at, sf_vectors_of_step(s->kernel, s->class), SF_UNROLL);
  sf_batch(s, nest, at + 1);
  sf_split_off(s, nest, at, warps, team < SF_WARP ? SF_THREAD_Z : SF_THREAD_Y);
}

/* Each warp stops after its own last step. */
static void trim_steps(sf_schedule *s, sf_nest *nest, int steps) {
  sf_trim(s, nest, steps);
  sf_move(nest, steps + 1, steps);
}

/* Larger clusters pack well only in powers of two. */
sf_sym sf_cluster_for(sf_schedule *s, sf_sym blocks) {
  sf_env *env = s->env;
  sf_sym large = sf_sym_int(env, 8),
         rounded = sf_sym_mul(env, sf_sym_ceildiv(env, blocks, large), large);
  return sf_sym_select(env, sf_sym_le(env, blocks, sf_sym_int(env, 4)), blocks, rounded);
}

sf_sym sf_blocks_to_stage(sf_schedule *s, sf_sym vectors, int bytes_of_block) {
  sf_held held;
  sf_find_held(s->kernel, false, &held);
  int64_t each = sf_max(bytes_of_block / held.bytes / s->class->lanes, 1);
  return sf_cluster_for(s, sf_sym_ceildiv(s->env, vectors, sf_sym_int(s->env, each)));
}

/* Those that differ along a row. */
static int count_loads(const sf_schedule *s) {
  int loads = 0;
  for (int id = 1; id < s->kernel->terms.count; id++)
    loads += sf_term_of(s->kernel, id)->kind == SF_TERM_LOAD &&
             s->term_roots[id] & sf_level_roots(s, SF_REDUCED);
  return loads;
}

static void stage_rows(sf_schedule *s) {
  sf_fold_softmax(s);
  /* This spares a cluster one meeting, but masks or more loads leave no time for its instructions.
   */
  if (s->class->team > 1 && !s->class->is_peeled && count_loads(s) == 1) sf_fold_variance(s);
  sf_nest nest = vectors_of_rows(s);
  int at = 1;
  if (s->class->team > 1)
    sf_spread_over_cluster(s, &nest, at++,
                           sf_blocks_to_stage(s, sf_extent(s, &nest, 1), SF_STAGED_BYTES));
  split_into_steps(s, &nest, at, SF_WARP, s->class->depth);
  trim_steps(s, &nest, at);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_load_row_values_first(s, &nest);
  sf_hold_in(s, SF_SHARED, &nest, 1);
}

static void stream_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  sf_fold_passes(s);
  sf_nest nest = vectors_of_rows(s);
  split_into_steps(s, &nest, 1, class->team, class->depth);
  trim_steps(s, &nest, 1);
  int rows = (int)sf_max(SF_FEW_WARPS * SF_WARP / class->team / class->depth, 1);
  sf_split_off(s, &nest, 0, rows, class->team < SF_WARP ? SF_THREAD_Y : SF_THREAD_Z);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  /* There are registers for the next step of only one. */
  if (!class->is_empty && count_loads(s) == 1) sf_stream_loads(s, &nest, LOOPS_OUTSIDE_STEP);
}

void sf_schedule_long_rows(sf_schedule *s) {
  (s->class->mode == SF_STAGED_ROWS ? stage_rows : stream_rows)(s);
}

/* [rows, steps, runs of a block, unroll, elements of a run]. A thread keeps its place in short
 * runs, and so divides nothing. */
static sf_nest steps_of_whole_runs(sf_schedule *s) {
  int first = s->class->first_inner;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, first, nest.count - first - 1);
  sf_merge(s, &nest, 0, first);
  sf_parallelize(s, &nest, 2, SF_THREAD_X);
  sf_sym runs = sf_sym_div(s->env, sf_sym_int(s->env, SF_BLOCK_THREADS), sf_extent(s, &nest, 2));
  sf_split(s, &nest, 1, sf_sym_max(s->env, runs, sf_sym_int(s->env, 1)));
  sf_parallelize(s, &nest, 2, SF_THREAD_Y);
  sf_split_off(s, &nest, 1, sf_vectors_of_step(s->kernel, s->class), SF_UNROLL);
  sf_move(&nest, 3, 2);
  sf_launch_bounds(s, SF_BLOCK_THREADS, 0);
  return nest;
}

sf_sweeps sf_row_sweeps_on_gpu(sf_schedule *s) {
  bool is_whole = s->kernel->reduces == SF_REDUCED && s->class->mode & SF_WHOLE_ROWS;
  sf_nest nest = is_whole ? steps_of_whole_runs(s) : vectors_of_rows(s);
  if (!is_whole) split_into_steps(s, &nest, 1, SF_WARP, SF_MANY_WARPS);
  if (is_whole) sf_batch(s, &nest, 3);
  sf_move(&nest, 1, 2);
  return sf_share_steps(s, &nest, &nest, 2);
}
