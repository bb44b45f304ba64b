/* Reductions across contiguous memory: neighbouring threads and lanes take neighbouring results. */
#include "schedule/auto/auto.h"

enum { CPU_ROWS_PER_RUN = 128 };

/* From [rows, columns...] to [column blocks..., steps, rows of a step..., columns of a block...].
 * Returns the number of column block loops. */
static int tile_columns(sf_schedule *s, sf_nest *nest) {
  int columns = sf_vectorize(s, nest, -1);
  if (s->machine->is_cuda) {
    sf_split_off(s, nest, columns, 1 << s->class->team, SF_THREAD_X);
  } else {
    sf_divide_into_runs(s, nest, columns);
  }
  int blocks = columns; /* rows are the one other loop before the last of them */
  for (int i = 0; i < blocks; i++) sf_move(nest, 1 + i, i);
  if (s->machine->is_cuda) {
    sf_split_off(s, nest, blocks, SF_BLOCK_THREADS >> s->class->team, SF_THREAD_Y);
    sf_split_off(s, nest, blocks, s->class->unroll, SF_UNROLL);
  } else {
    sf_split_off(s, nest, blocks, CPU_ROWS_PER_RUN, SF_SERIAL);
  }
  return blocks;
}

sf_nest sf_column_nest(sf_schedule *s, bool is_split, sf_nest *out_parts) {
  sf_env *env = s->env;
  sf_nest nest = sf_level_nest(s);
  int blocks = tile_columns(s, &nest);
  if (is_split) {
    int64_t wanted = (int64_t)SF_COLUMN_BLOCKS * s->machine->processors;
    sf_sym parts = s->workers;
    if (s->machine->is_cuda)
      parts = sf_sym_div(env, sf_sym_int(env, wanted), sf_extent(s, &nest, 0));
    sf_divide(s, &nest, blocks, parts);
    sf_move(&nest, blocks++, 0);
    *out_parts = (sf_nest){1, {nest.axes[0]}};
  }
  sf_bind_blocks(s, &nest, blocks);
  return nest;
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
  sf_fit(s, &nest, 3, class->unroll / 2 + 1, class->unroll);
  sf_parallelize(s, &nest, 3, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, sf_level_roots(s, SF_REDUCED));
  sf_hold_in(s, SF_LOCAL, &nest, 1);
  if (class->unroll > 2) sf_launch_bounds(s, 0, 2 * SF_BLOCK_THREADS);
}

static void schedule_on_cpu(sf_schedule *s, const sf_nest *nest) {
  sf_sym vectors = sf_extent(s, nest, -1 - (s->class->lanes > 1));
  sf_sym width = sf_sym_mul(s->env, vectors, sf_sym_int(s->env, s->class->lanes));
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    bool reduces = sf_stage_of(s, id)->kind == SF_STAGE_REDUCE;
    sf_prefetch_for(s, id, s->class->first_inner - 1, width);
    if (reduces) sf_cascade(s, id);
  }
  if (s->class->mode == SF_HELD_COLUMNS) sf_hold_in(s, SF_SHARED, nest, sf_leading_blocks(s, nest));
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
  if (s->class->mode == SF_SHORT_COLUMNS) {
    schedule_short_columns(s);
    return;
  }
  if (s->machine->is_cuda && s->class->mode == SF_HELD_COLUMNS) {
    hold_rows(s);
    return;
  }
  sf_fold_passes(s);
  sf_nest nest = sf_column_nest(s, false, NULL);
  sf_transform_all_like(s, &nest);
  if (!s->machine->is_cuda) schedule_on_cpu(s, &nest);
}
