/* Reductions across contiguous memory: neighbouring threads and lanes take neighbouring results. */
#include "schedule/auto/auto.h"

enum { CPU_ROWS_PER_RUN = 128 };

/* [column blocks..., runs of rows, rows, columns, lanes] */
static sf_nest cpu_nest(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  int blocks = sf_vectorize(s, &nest, -1);
  sf_divide_into_runs(s, &nest, blocks);
  sf_move(&nest, 0, blocks);
  sf_split_off(s, &nest, blocks, CPU_ROWS_PER_RUN, SF_SERIAL);
  sf_bind_blocks(s, &nest, blocks);
  return nest;
}

/* [rows, phases, column blocks, threads across, lanes]. Each thread keeps to the rows of one phase,
 * so that its registers stay with their columns. A block that reduces peels its own piece of a row,
 * to have the same columns in every phase. */
static sf_nest peeled_tiles(sf_schedule *s, bool reduces) {
  int across = 1 << s->class->team;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_split_off(s, &nest, 0, s->class->lanes, SF_THREAD_Z);
  sf_sym most = sf_sym_int(s->env, sf_block_columns(s->class));
  if (reduces) sf_divide(s, &nest, -1, sf_sym_ceildiv(s->env, sf_extent(s, &nest, -1), most));
  int vectors = sf_vectorize(s, &nest, nest.axes[1]);
  if (!reduces)
    sf_split(s, &nest, vectors, sf_sym_int(s->env, across));
  else if (across < SF_WARP && s->class->scheduler != SF_SCHEDULER_SPLIT)
    sf_fit(s, &nest, vectors, 0, across);
  sf_launch_bounds(s, SF_BLOCK_THREADS, 0);
  sf_parallelize(s, &nest, -2, SF_THREAD_X);
  sf_merge(s, &nest, 2, nest.count - 4);
  return nest;
}

/* That, or [rows, column blocks, threads across, lanes]. */
static sf_nest tiles(sf_schedule *s) {
  if (s->class->is_peeled) return peeled_tiles(s, true);
  sf_nest nest = sf_level_nest(s);
  sf_split_off(s, &nest, sf_vectorize(s, &nest, -1), 1 << s->class->team, SF_THREAD_X);
  return nest;
}

/* The latter for blocks as wide as the last dimension, so that their threads go through memory in
 * order. */
static sf_nest whole_rows(sf_schedule *s) {
  int first = s->class->first_inner;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  int vectors = sf_vectorize(s, &nest, -1);
  sf_split(s, &nest, vectors, sf_extent(s, &nest, vectors));
  sf_parallelize(s, &nest, vectors + 1, SF_THREAD_X);
  sf_merge(s, &nest, first, vectors + 1 - first);
  sf_merge(s, &nest, 0, first);
  sf_launch_bounds(s, SF_BLOCK_THREADS, 0);
  return nest;
}

static int position_of_steps(const sf_class *class) { return class->is_peeled ? 3 : 2; }

/* From any of those to [column blocks, threads down..., steps, unroll, threads across, lanes]. */
static sf_nest spread_down(sf_schedule *s, sf_nest nest) {
  const sf_class *class = s->class;
  int steps = position_of_steps(class);
  sf_sym threads =
      sf_sym_int(s->env, class->depth * SF_WARP / (class->is_peeled ? class->lanes : 1));
  sf_sym down = sf_sym_div(s->env, threads, sf_extent(s, &nest, steps));
  sf_split(s, &nest, 0, sf_sym_max(s->env, down, sf_sym_int(s->env, 1)));
  sf_parallelize(s, &nest, 1, SF_THREAD_Y);
  sf_move(&nest, steps, 0);
  sf_move(&nest, 1, steps);
  sf_split_off(s, &nest, steps, class->unroll, SF_UNROLL);
  sf_batch(s, &nest, steps + 1);
  return nest;
}

sf_sweeps sf_column_sweeps(sf_schedule *s) {
  const sf_class *class = s->class;
  if (s->machine->is_cuda) {
    sf_nest reducing = spread_down(s, class->mode & SF_WHOLE_ROWS ? whole_rows(s) : tiles(s));
    sf_nest storing = class->is_peeled && !(class->mode & SF_WRAPPED_STORES)
                          ? spread_down(s, peeled_tiles(s, false))
                          : reducing;
    return sf_share_steps(s, &reducing, &storing, position_of_steps(class));
  }
  sf_nest nest = cpu_nest(s);
  int runs = sf_leading_blocks(s, &nest);
  sf_divide(s, &nest, runs, s->workers);
  sf_move(&nest, runs, 0);
  sf_bind_blocks(s, &nest, 1);
  return (sf_sweeps){nest, {1, {nest.axes[0]}}, nest};
}

static void take_whole_columns(sf_schedule *s) {
  const sf_class *class = s->class;
  bool is_staged = class->mode != SF_STREAMED_COLUMNS;
  if (!is_staged) sf_fold_passes(s);
  sf_nest nest = spread_down(s, tiles(s));
  int steps = position_of_steps(class);
  if (class->mode == SF_CLUSTERED_COLUMNS) {
    sf_sym vectors = sf_sym_int(s->env, 1);
    for (int i = 1; i <= steps + 2; i++)
      vectors = sf_sym_mul(s->env, vectors, sf_extent(s, &nest, i));
    sf_spread_over_cluster(s, &nest, steps, sf_blocks_to_stage(s, vectors, SF_SLAB_BYTES));
    sf_move(&nest, steps++, 1);
  }
  sf_trim(s, &nest, steps);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  if (is_staged) sf_hold_in(s, SF_SHARED, &nest, 1);
}

/* [groups of planes, planes, blocks of a cluster, steps, threads, lanes]. A step is whole rows, so
 * that each lane stays with one column. */
static void wrap_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  sf_env *env = s->env;
  sf_held held;
  sf_find_held(s->kernel, false, &held);
  sf_sym one = sf_sym_int(env, 1);
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_sym length = sf_extent(s, &nest, -1);
  sf_move(&nest, 0, -2);
  sf_merge(s, &nest, nest.count - 2, 2);
  sf_merge(s, &nest, 0, nest.count - 1);
  sf_vectorize(s, &nest, -1);
  sf_sym most = sf_sym_ceildiv(env, sf_sym_int(env, SF_FEWEST_WRAPPED_THREADS), length);
  sf_sym steps = sf_sym_int(env, sf_wrapped_steps(&held));
  sf_sym rounds = sf_sym_min(
      env, most, sf_sym_ceildiv(env, sf_extent(s, &nest, 1), sf_sym_mul(env, steps, length)));
  rounds = sf_sym_max(env, rounds, one);
  sf_split(s, &nest, 1, sf_sym_mul(env, rounds, length));
  sf_parallelize(s, &nest, 2, SF_THREAD_X);
  if (class->team) {
    sf_spread_over_cluster(s, &nest, 1,
                           sf_cluster_for(s, sf_sym_ceildiv(env, sf_extent(s, &nest, 1), steps)));
  } else {
    sf_split(s, &nest, 0, sf_sym_max(env, sf_sym_div(env, most, rounds), one));
    sf_parallelize(s, &nest, 1, SF_THREAD_Y);
  }
  sf_trim(s, &nest, 2);
  sf_bind_blocks(s, &nest, 1);
  sf_launch_bounds(s, SF_MOST_WRAPPED_THREADS, 0);
  sf_transform_all_like(s, &nest);
  sf_hold_in(s, SF_SHARED, &nest, 1);
}

/* The fewest rows that a thread has room for in this class of held ones. */
static int fewest_rows(int most) {
  if (most % 3 == 0) return most / 3 * 2 + 1;
  return (most >= SF_SNUG_COLUMN ? most / 4 * 3 : most / 2) + 1;
}

/* [column blocks, depth, threads across, threads down, unroll, lanes] */
static void hold_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  sf_nest nest = sf_level_nest(s);
  sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, 1, 1 << class->team, SF_THREAD_X);
  sf_split_off(s, &nest, 1, class->depth, SF_UNROLL);
  sf_move(&nest, 0, 3);
  sf_split_off(s, &nest, 3, SF_BLOCK_THREADS >> class->team, SF_THREAD_Y);
  sf_fit(s, &nest, 3, fewest_rows(class->unroll), class->unroll);
  sf_parallelize(s, &nest, 3, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, sf_level_roots(s, SF_REDUCED));
  sf_hold_in(s, SF_LOCAL, &nest, 1);
  if (class->unroll > 2) sf_launch_bounds(s, 0, (class->lanes == 1 ? 3 : 2) * SF_BLOCK_THREADS);
}

static void schedule_on_cpu(sf_schedule *s) {
  sf_fold_passes(s);
  sf_nest nest = cpu_nest(s);
  sf_transform_all_like(s, &nest);
  sf_sym vectors = sf_extent(s, &nest, -1 - (s->class->lanes > 1));
  sf_sym width = sf_sym_mul(s->env, vectors, sf_sym_int(s->env, s->class->lanes));
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    bool reduces = sf_stage_of(s, id)->kind == SF_STAGE_REDUCE;
    sf_prefetch_for(s, id, s->class->first_inner - 1, width);
    if (reduces) sf_cascade(s, id);
  }
  if (s->class->mode == SF_HELD_COLUMNS)
    sf_hold_in(s, SF_SHARED, &nest, sf_leading_blocks(s, &nest));
}

static bool has_coordinates(const sf_kernel *kernel) {
  for (int f = 0; f < kernel->forms.count; f++)
    if (kernel->forms.items[f].use == SF_FORM_INDEX) return true;
  return false;
}

/* [blocks..., columns, planes, rows, lanes]: a CPU finishes one vector of results at a time. Planes
 * share the coordinates of a column. */
static void schedule_short_columns(sf_schedule *s) {
  enum { PLANES = 16 };
  int first = s->class->first_inner;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 0, first);
  sf_sym rows = sf_extent(s, &nest, 0);
  sf_require_of_calls(s, sf_sym_le(s->env, rows, sf_sym_int(s->env, SF_SHORT_COLUMN)));
  int runs = sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, runs, SF_CPU_RUN, SF_SERIAL);
  sf_move(&nest, 0, runs + 1);
  int outside = runs + 1;
  if (runs > 1 && has_coordinates(s->kernel)) {
    sf_split_off(s, &nest, 0, PLANES, SF_SERIAL);
    sf_move(&nest, 1, outside++);
  }
  sf_bind_blocks(s, &nest, runs);
  sf_transform_all_like(s, &nest);
  for (int id = 0; id < s->stages.count; id++)
    sf_prefetch_for(s, id, s->class->count - 1, sf_sym_int(s->env, 1));
  sf_hold_in(s, SF_SHARED, &nest, outside);
}

void sf_schedule_columns(sf_schedule *s) {
  if (!s->machine->is_cuda)
    (s->class->mode == SF_SHORT_COLUMNS ? schedule_short_columns : schedule_on_cpu)(s);
  else if (s->class->mode == SF_WRAPPED_COLUMNS)
    wrap_rows(s);
  else
    (s->class->mode == SF_HELD_COLUMNS ? hold_rows : take_whole_columns)(s);
}
