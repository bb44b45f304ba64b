/* Reductions shared among blocks: each leaves a partial result, and a second launch combines them
 * in a fixed order. Every pass is a launch of its own, so this scheduler takes any kernel. */
#include "schedule/auto/auto.h"

enum { BLOCKS_PER_PROCESSOR = 16, FINISH_COLUMNS = 16, FINISH_ROWS = 32, FINISH_UNROLL = 8 };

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
  sf_split_off(s, nest, 1, is_across ? FINISH_ROWS : SF_BLOCK_THREADS / SF_WARP, SF_THREAD_Y);
  sf_split_off(s, nest, 1, FINISH_UNROLL, SF_UNROLL);
  if (is_across) {
    sf_split_off(s, nest, 0, FINISH_COLUMNS, SF_THREAD_X);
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

static sf_nest row_nest(sf_schedule *s, sf_nest *out_parts) {
  sf_nest levels = sf_level_nest(s);
  int64_t wanted = (int64_t)BLOCKS_PER_PROCESSOR * s->machine->processors;
  sf_sym rows = sf_sym_max(s->env, sf_extent(s, &levels, 0), sf_sym_int(s->env, 1));
  sf_sym parts =
      s->machine->is_cuda ? sf_sym_div(s->env, sf_sym_int(s->env, wanted), rows) : s->workers;
  return sf_streaming_row_nest(s, parts, out_parts);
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

void sf_schedule_split(sf_schedule *s) {
  const sf_kernel *kernel = s->kernel;
  sf_levels inner_level = s->class->inner_level;
  bool folds = sf_fold_passes(s);

  /* Indexed by the level that is reduced. */
  sf_nest nests[SF_TOP_LEVELS] = {0}, parts[SF_TOP_LEVELS] = {0}, finishes[SF_TOP_LEVELS] = {0};
  for (sf_levels level = SF_KEPT; level <= SF_REDUCED; level++)
    if (kernel->reduces & level)
      nests[level] = level == inner_level ? row_nest(s, &parts[level])
                                          : sf_column_nest(s, true, &parts[level]);

  bool is_read_later = sf_has_later_pass(kernel, folds);
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->kind == SF_STAGE_REDUCE) {
      sf_levels level = sf_term_of(kernel, stage->term)->ref;
      sf_transform_like(s, id, &nests[level]);
      prefetch(s, id, level);
      int rest = sf_finish_later(s, sf_cascade(s, id), &parts[level], &finishes[level]);
      if (is_read_later && level == SF_REDUCED) sf_keep_global(s, rest);
    } else if (stage->kind == SF_STAGE_STORE) {
      sf_levels span = kernel->stores.items[stage->term].span;
      sf_transform_like(
          s, id, span == SF_TOP_LEVELS ? &nests[SF_REDUCED] : &finishes[SF_TOP_LEVELS ^ span]);
      prefetch(s, id, SF_REDUCED);
    }
  }
}
