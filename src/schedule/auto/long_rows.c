/* Reductions along rows that are too long for a GPU's registers. A row that is needed again waits
 * in the shared memory of a block or cluster; any other is streamed through. */
#include "schedule/auto/auto.h"

enum { LOOPS_OUTSIDE_STEP = 3 };

/* From the vectors at `at` to [steps, warps, unroll, threads of a warp]. */
static void split_into_steps(sf_schedule *s, sf_nest *nest, int at, int warps) {
  sf_split_off(s, nest, at, SF_WARP, SF_THREAD_X);
  sf_split_off(s, nest, at, SF_STEP_VECTORS, SF_UNROLL);
  sf_split_off(s, nest, at, warps, SF_THREAD_Y);
}

/* Each warp stops after its own last step. */
static void trim_steps(sf_schedule *s, sf_nest *nest, int steps) {
  sf_trim(s, nest, steps);
  sf_move(nest, steps + 1, steps);
}

/* Larger clusters pack well only in powers of two. */
static sf_sym blocks_to_stage(sf_schedule *s, sf_sym elements) {
  sf_env *env = s->env;
  sf_held held;
  sf_find_held(s->kernel, false, &held);
  sf_sym blocks = sf_sym_ceildiv(env, elements, sf_sym_int(env, SF_STAGED_BYTES / held.bytes));
  sf_sym large = sf_sym_int(env, 8);
  sf_sym rounded = sf_sym_mul(env, sf_sym_ceildiv(env, blocks, large), large);
  return sf_sym_select(env, sf_sym_le(env, blocks, sf_sym_int(env, 4)), blocks, rounded);
}

static void stage_rows(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  sf_fold_softmax(s);
  sf_sym blocks = blocks_to_stage(s, sf_extent(s, &nest, 1));
  int at = sf_vectorize(s, &nest, -1);
  if (s->class->team > 1) sf_spread_over_cluster(s, &nest, at++, blocks);
  split_into_steps(s, &nest, at, s->class->depth);
  trim_steps(s, &nest, at);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_hold_in(s, SF_SHARED, &nest, 1);
}

sf_nest sf_streaming_row_nest(sf_schedule *s, sf_sym parts, sf_nest *out_parts) {
  sf_nest nest = sf_level_nest(s);
  int at = sf_vectorize(s, &nest, -1), blocks = parts.id ? 2 : 1;
  if (s->machine->is_cuda) {
    split_into_steps(s, &nest, at, parts.id ? SF_MANY_WARPS : SF_FEW_WARPS);
  } else {
    sf_split_off(s, &nest, at, SF_CPU_RUN, SF_SERIAL);
    sf_merge(s, &nest, 1, at);
  }
  if (parts.id) {
    sf_divide(s, &nest, 1, parts);
    *out_parts = (sf_nest){1, {nest.axes[1]}};
  }
  sf_split_short_runs(s, &nest, blocks);
  if (s->machine->is_cuda) trim_steps(s, &nest, blocks);
  sf_bind_blocks(s, &nest, blocks);
  return nest;
}

void sf_schedule_long_rows(sf_schedule *s) {
  if (s->class->mode == SF_STAGED_ROWS) {
    stage_rows(s);
    return;
  }
  sf_fold_passes(s);
  sf_nest nest = sf_streaming_row_nest(s, (sf_sym){0}, NULL);
  sf_transform_all_like(s, &nest);
  if (!s->class->is_empty && !sf_has_later_pass(s->kernel, true))
    sf_stream_loads(s, &nest, LOOPS_OUTSIDE_STEP);
}
