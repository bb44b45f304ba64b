/* Running reductions. One thread walks each row. On a GPU, contiguous rows go to warps: several
 * short ones to each, or a long one to a block of them. */
#include "schedule/auto/auto.h"

enum { WARPS = 4, FILLING_WARPS = 16, RUN_VECTORS = 512, LOOPS_OUTSIDE_STEP = 3 };

/* [rows, columns, lanes]; or across memory, [planes, runs of columns, rows, columns, lanes]. */
static void scan_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  int columns = sf_vectorize(s, &nest, -1), blocks = 1;
  if (s->class->inner_level == SF_KEPT) {
    sf_divide_into_runs(s, &nest, columns);
    sf_move(&nest, 0, blocks = columns);
  }
  sf_bind_blocks(s, &nest, blocks);
  sf_transform_all_like(s, &nest);
  if (s->class->inner_level == SF_KEPT)
    sf_prefetch_rows(s, 0, sf_axis_of(s, s->class->count - 1)->extent);
  else
    sf_prefetch_stream(s, 0);
}

/* [groups of rows, run]. A group is a multiple of the lanes, so that every run is aligned. */
static void join_rows(sf_schedule *s, sf_nest *nest) {
  sf_env *env = s->env;
  sf_sym lanes = sf_sym_int(env, s->class->lanes), one = sf_sym_int(env, 1);
  sf_sym vectors = sf_sym_int(env, RUN_VECTORS);
  sf_sym groups = sf_sym_div(env, vectors, sf_extent(s, nest, 1));
  sf_sym filling =
      sf_sym_int(env, (int64_t)s->class->lanes * FILLING_WARPS * s->machine->processors);
  groups = sf_sym_min(env, groups, sf_sym_div(env, sf_extent(s, nest, 0), filling));
  sf_split(s, nest, 0, sf_sym_mul(env, sf_sym_max(env, groups, one), lanes));
  sf_flatten(s, nest, 1);
}

void sf_schedule_scan(sf_schedule *s) {
  if (!s->machine->is_cuda) {
    scan_on_cpu(s);
    return;
  }
  const sf_class *class = s->class;
  sf_nest nest = sf_level_nest(s);
  if (class->mode == SF_ROWS_BY_WARP) join_rows(s, &nest);
  if (class->mode != SF_BY_THREAD) {
    bool is_block = class->team > 1;
    sf_vectorize(s, &nest, -1);
    sf_split_off(s, &nest, 1, is_block ? class->team * SF_WARP : SF_WARP, SF_THREAD_X);
    sf_split_off(s, &nest, 1, class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, is_block ? 1 : WARPS, is_block ? SF_SERIAL : SF_THREAD_Y);
  } else {
    sf_split_off(s, &nest, 1, s->class->unroll, SF_UNROLL);
    sf_split_off(s, &nest, 0, 2 * SF_WARP, SF_THREAD_X);
  }
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  if (!s->class->is_empty) sf_stream_loads(s, &nest, LOOPS_OUTSIDE_STEP);
}
