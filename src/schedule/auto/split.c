/* Reductions shared among blocks: each leaves a partial result, and a second launch combines them
 * in a fixed order. Every pass is a launch of its own, so this scheduler takes any kernel. */
#include "schedule/auto/auto.h"

enum { FINISH_COLUMNS = 16, FINISH_ROWS = 32, FINISH_UNROLL = 8 };
enum { COLUMNS_OF_FEW_PARTS = 64, ROWS_OF_FEW_PARTS = 4 };

/* From [parts..., results...] to the loops of the second launch. */
static void shape_finish(sf_schedule *s, sf_nest *nest, int parts, bool is_across) {
  sf_merge(s, nest, 0, parts);
  int results = nest->count - 1;
  sf_move(nest, 0, results);
  if (!s->machine->is_cuda) {
    if (is_across) {
      sf_split_off(s, nest, results - 1, SF_CPU_RUN, SF_SERIAL);
      sf_move(nest, -1, -2);
      /* The outer dimensions are serial loops in the first launch, and here they are blocks. */
      sf_merge(s, nest, 0, results);
      results = 1;
    }
    /* The parts are a block loop in the first launch, so this one needs loops of its own. */
    sf_split_off(s, nest, results, SF_CPU_RUN, SF_SERIAL);
    sf_bind_blocks(s, nest, results);
    return;
  }

  sf_merge(s, nest, 0, results);
  if (!is_across) sf_split_off(s, nest, 1, SF_WARP, SF_THREAD_X);
  bool has_few = s->class->scheduler == SF_SCHEDULER_SPLIT && s->class->mode & SF_FEW_PARTS;
  int rows = has_few ? ROWS_OF_FEW_PARTS : FINISH_ROWS;
  sf_split_off(s, nest, 1, is_across ? rows : SF_BLOCK_THREADS / SF_WARP, SF_THREAD_Y);
  sf_split_off(s, nest, 1, FINISH_UNROLL, SF_UNROLL);
  if (is_across) {
    sf_split_off(s, nest, 0, has_few ? COLUMNS_OF_FEW_PARTS : FINISH_COLUMNS, SF_THREAD_X);
    sf_move(nest, 1, -1);
  }
  sf_bind_blocks(s, nest, 1);
}

int sf_finish_later(sf_schedule *s, int stage, const sf_nest *parts, sf_nest *finish) {
  int rest = sf_rfactor(s, stage, parts, SF_GLOBAL);
  if (!finish->count) {
    *finish = sf_stage_of(s, rest)->nest;
    bool is_across = s->kernel->nested || sf_stage_of(s, rest)->reduced_roots !=
                                              sf_level_roots(s, s->class->inner_level);
    shape_finish(s, finish, parts->count, is_across);
  }
  sf_transform_like(s, rest, finish);
  return rest;
}

/* One wave of blocks, unless that would be too far from full; then two, which divide more finely.
 * Each block has `threads`, and a part keeps `used` of those busy, in one block or more. */
static sf_sym count_parts(sf_schedule *s, sf_sym results, sf_sym threads, sf_sym used) {
  enum { WAVES = 2, FULL_PERCENT = 88 };
  sf_env *env = s->env;
  sf_sym warps = sf_sym_ceildiv(env, threads, sf_sym_int(env, SF_WARP));
  sf_sym wave =
      sf_sym_mul(env, sf_sym_div(env, sf_sym_int(env, SF_COLUMN_THREADS / SF_WARP), warps),
                 sf_sym_int(env, s->machine->processors));
  sf_sym parts[2];
  results = sf_sym_max(env, results, sf_sym_int(env, 1));
  for (int i = 0; i < 2; i++) {
    parts[i] = sf_sym_div(env, sf_sym_mul(env, wave, sf_sym_int(env, i ? WAVES : 1)), results);
    if (!sf_sym_same(used, threads))
      parts[i] = sf_sym_div(env, sf_sym_mul(env, parts[i], threads), used);
  }
  sf_sym room[] = {wave, threads, sf_sym_int(env, FULL_PERCENT)};
  sf_sym taken[] = {parts[0], results, used, sf_sym_int(env, 100)};
  sf_sym is_full = sf_sym_le(env, sf_sym_product(env, SF_COUNT(room), room),
                             sf_sym_product(env, SF_COUNT(taken), taken));
  return sf_sym_select(env, is_full, parts[0], parts[1]);
}

/* [blocks, threads, unroll, lanes] over the rows as they lie in memory, end to end. A thread steps
 * along the reduced level, by a multiple of the lanes, so that it fetches its results only once. */
static sf_nest wrapped_stores(sf_schedule *s) {
  enum { LONGEST_STEP = 128, UNROLL = 4 };
  const sf_class *class = s->class;
  sf_env *env = s->env;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_sym rows = sf_extent(s, &nest, class->first_inner - 1), length = sf_extent(s, &nest, -1);
  sf_move(&nest, class->first_inner - 1, -2);
  sf_merge(s, &nest, nest.count - 2, 2);
  int vectors = sf_vectorize(s, &nest, -1);
  if (class->inner_level == SF_KEPT) {
    /* An even number of vectors fills whole sectors. */
    sf_sym pairs = sf_sym_ceildiv(env, sf_sym_add(env, rows, sf_sym_int(env, 1)),
                                  sf_sym_int(env, (int64_t)2 * UNROLL * class->lanes));
    pairs =
        sf_sym_ceildiv(env, pairs, sf_sym_ceildiv(env, pairs, sf_sym_int(env, LONGEST_STEP / 2)));
    sf_split(s, &nest, vectors, sf_sym_mul(env, length, sf_sym_add(env, pairs, pairs)));
  } else {
    sf_split_off(s, &nest, --vectors, class->lanes, SF_SERIAL);
  }
  sf_split_off(s, &nest, vectors, UNROLL, SF_UNROLL);
  sf_move(&nest, vectors + 1, -2);
  sf_merge(s, &nest, 0, nest.count - 2);
  sf_split_off(s, &nest, 0, SF_BLOCK_THREADS, SF_THREAD_X);
  sf_batch(s, &nest, 2);
  sf_bind_blocks(s, &nest, 1);
  sf_reverse(s, &nest, 0);
  return nest;
}

/* The parts take turns, so that the chip goes through memory in order. The stores then start from
 * the end, which is still in the L2 cache. */
sf_sweeps sf_share_steps(sf_schedule *s, const sf_nest *reducing, const sf_nest *storing,
                         int steps) {
  sf_env *env = s->env;
  sf_sweeps made = {.reducing = *reducing, .storing = *storing};
  sf_sym threads = sf_sym_int(env, 1);
  for (int i = 0; i < reducing->count; i++)
    if (sf_axis_of(s, reducing->axes[i])->parallel >= SF_THREAD_X)
      threads = sf_sym_mul(env, threads, sf_extent(s, reducing, i));
  sf_sym parts = sf_sym_min(env, count_parts(s, sf_extent(s, reducing, 0), threads, threads),
                            sf_extent(s, reducing, steps));
  sf_split(s, &made.reducing, steps, sf_sym_max(env, parts, sf_sym_int(env, 1)));
  sf_trim(s, &made.reducing, steps);
  sf_move(&made.reducing, steps + 1, 0);
  sf_bind_blocks(s, &made.reducing, 2);
  made.parts = (sf_nest){1, {made.reducing.axes[0]}};

  if (s->class->mode & SF_WRAPPED_STORES) {
    made.storing = wrapped_stores(s);
    return made;
  }
  sf_alias(s, &made.storing, steps);
  sf_move(&made.storing, steps, 0);
  sf_bind_blocks(s, &made.storing, 2);
  sf_reverse(s, &made.storing, 0);
  return made;
}

/* [parts, rows, warps, threads, steps, unroll, lanes] for rows of many odd runs. A thread steps by
 * a multiple of the lanes in runs, so its vectors all have the same place and the same ragged ends.
 */
static sf_sweeps sweeps_in_phase(sf_schedule *s) {
  sf_env *env = s->env;
  int unroll = sf_vectors_of_step(s->kernel, s->class);
  sf_sym lanes = sf_sym_int(env, s->class->lanes), threads = sf_sym_int(env, SF_BLOCK_THREADS);
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 0, s->class->first_inner);
  sf_vectorize(s, &nest, -1);
  sf_sym rounds = count_parts(s, sf_extent(s, &nest, 0), threads,
                              sf_sym_mul(env, lanes, sf_extent(s, &nest, 2)));
  rounds = sf_sym_min(
      env, rounds,
      sf_sym_div(env, sf_extent(s, &nest, 1), sf_sym_int(env, (int64_t)unroll * s->class->lanes)));
  sf_split(s, &nest, 1, sf_sym_mul(env, lanes, sf_sym_max(env, rounds, sf_sym_int(env, 1))));
  sf_merge(s, &nest, 2, 2);
  sf_split_off(s, &nest, 2, SF_WARP, SF_THREAD_X);
  sf_split_off(s, &nest, 2, SF_MANY_WARPS, SF_THREAD_Y);
  sf_move(&nest, 1, 4);
  sf_split_off(s, &nest, 4, unroll, SF_UNROLL);
  sf_trim(s, &nest, 4);
  sf_batch(s, &nest, 5);
  sf_move(&nest, 1, 0);
  sf_bind_blocks(s, &nest, 2);
  return (sf_sweeps){nest, {1, {nest.axes[0]}}, wrapped_stores(s)};
}

static sf_sweeps row_sweeps(sf_schedule *s) {
  if (s->class->mode & SF_WRAPPED_STORES) return sweeps_in_phase(s);
  if (s->machine->is_cuda) return sf_row_sweeps_on_gpu(s);
  sf_nest nest = sf_level_nest(s);
  int at = sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, at, SF_CPU_RUN, SF_SERIAL);
  sf_merge(s, &nest, 1, at);
  sf_divide(s, &nest, 1, s->workers);
  sf_split_short_runs(s, &nest, 2);
  sf_bind_blocks(s, &nest, 2);
  return (sf_sweeps){nest, {1, {nest.axes[1]}}, nest};
}

/* Along the dimension that the loops of a reduction over this level step through next. */
static void prefetch(sf_schedule *s, int stage, sf_levels level) {
  int last = s->class->count - 1;
  sf_sym length = sf_axis_of(s, last)->extent;
  if (level != s->class->inner_level)
    sf_prefetch_for(s, stage, s->class->first_inner - 1, length);
  else if (s->class->first_inner < last)
    sf_prefetch_for(s, stage, last - 1, length);
  else
    sf_prefetch_for(s, stage, last, sf_sym_int(s->env, 1));
}

/* The least pass of a term that no reduction is found beside. */
static int count_passes(const sf_schedule *s) {
  int passes = 1;
  for (const sf_stage *stage = s->stages.items; stage < s->stages.items + s->stages.count;
       stage++) {
    const sf_reducer *reducer =
        stage->kind == SF_STAGE_REDUCE ? sf_reducer_of(s->kernel, stage->reducer) : NULL;
    for (int i = 0; reducer && i < reducer->input_count; i++)
      passes = (int)sf_max(passes, sf_term_of(s->kernel, reducer->inputs[i])->pass + 1);
  }
  return passes;
}

/* What the last pass needs of each result is worked out once, by the launch that finishes it. */
static void leave_finished_terms(sf_schedule *s, const sf_nest *finish) {
  uint32_t kept = sf_level_roots(s, SF_KEPT);
  for (int id = 1; id < s->kernel->terms.count; id++) {
    for (int i = 0; i < 3 && s->term_roots[id] & ~kept; i++) {
      int operand = sf_term_of(s->kernel, id)->operands[i];
      if (!sf_term_of(s->kernel, operand)->pass || s->term_roots[operand] != kept ||
          s->providers[operand] >= 0)
        continue;
      int stage = sf_cache_over(s, operand, SF_GLOBAL, kept);
      sf_transform_like(s, stage, finish);
      sf_compute_at(s, stage, sf_leading_blocks(s, finish));
    }
  }
}

void sf_schedule_split(sf_schedule *s) {
  const sf_kernel *kernel = s->kernel;
  sf_levels inner_level = s->class->inner_level;
  bool folds = sf_fold_passes(s);

  /* Indexed by the level that is reduced. */
  sf_sweeps sweeps[SF_TOP_LEVELS] = {0};
  sf_nest finishes[SF_TOP_LEVELS] = {0};
  for (sf_levels level = SF_KEPT; level <= SF_REDUCED; level++)
    if (kernel->reduces & level)
      sweeps[level] = level == inner_level ? row_sweeps(s) : sf_column_sweeps(s);

  int passes = count_passes(s);
  bool is_read_later = sf_has_later_pass(kernel, folds);
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->kind == SF_STAGE_REDUCE) {
      sf_levels level = sf_term_of(kernel, stage->term)->ref;
      sf_transform_like(s, id, &sweeps[level].reducing);
      prefetch(s, id, level);
      int rest = sf_finish_later(s, sf_cascade(s, id), &sweeps[level].parts, &finishes[level]);
      if (is_read_later && level == SF_REDUCED) sf_keep_global(s, rest);
    } else if (stage->kind == SF_STAGE_STORE) {
      sf_levels span = kernel->stores.items[stage->term].span;
      bool is_alone = sf_term_of(kernel, kernel->stores.items[stage->term].value)->pass >= passes;
      const sf_nest *sweep = is_alone ? &sweeps[SF_REDUCED].storing : &sweeps[SF_REDUCED].reducing;
      sf_transform_like(s, id, span == SF_TOP_LEVELS ? sweep : &finishes[SF_TOP_LEVELS ^ span]);
      prefetch(s, id, SF_REDUCED);
    }
  }
  if (is_read_later && passes == 1 && s->machine->is_cuda && !s->class->is_empty)
    leave_finished_terms(s, &finishes[SF_REDUCED]);
}
