/* Reductions along contiguous rows on a CPU. A thread takes whole rows, so that every pass after
 * the first finds its row in the cache. */
#include "schedule/auto/auto.h"

enum { ROWS_PER_RUN = 64, LONGEST_PREFETCHED_ROW = 1 << 15 };

static int last_reduction(const sf_schedule *s) {
  int last = 0;
  for (int id = 1; id < s->stages.count; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->kind == SF_STAGE_REDUCE && stage->partial < 0 &&
        sf_term_of(s->kernel, stage->term)->pass >
            sf_term_of(s->kernel, sf_stage_of(s, last)->term)->pass)
      last = id;
  }
  return last;
}

static bool is_costly_before(const sf_kernel *kernel, int pass) {
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind == SF_TERM_APPLY && term->pass < pass && term->axes & kernel->reduced &&
        sf_op_describe(term->op)->flags & SF_COSTLY)
      return true;
  }
  return false;
}

/* A stage that stores whole rows in this pass or a later one, or -1. */
static int find_row_store(const sf_schedule *s, int pass) {
  for (int id = 0; id < s->stages.count; id++) {
    if (sf_stage_of(s, id)->kind != SF_STAGE_STORE) continue;
    const sf_store *store = &s->kernel->stores.items[sf_stage_of(s, id)->term];
    if (store->span == SF_TOP_LEVELS && sf_term_of(s->kernel, store->value)->pass >= pass)
      return id;
  }
  return -1;
}

/* The first pass waits for memory, unless a later one has asked for the next row meanwhile. A
 * costly pass hides all of that wait. Cheap ones share it, and give it up where the next row would
 * push this one out of the cache. A single pass over long rows is just a stream. */
static void place_prefetches(sf_schedule *s) {
  sf_env *env = s->env;
  sf_sym length = sf_axis_of(s, s->class->count - 1)->extent;
  int reduction = last_reduction(s);
  int pass = sf_term_of(s->kernel, sf_stage_of(s, reduction)->term)->pass;
  int store = find_row_store(s, pass);
  if (s->class->mode == SF_INTERLEAVED_RUNS) {
    sf_prefetch_for(s, 0, s->class->count - 2, length);
    if (store >= 0) sf_prefetch_for(s, store, s->class->count - 2, length);
  } else if (s->class->mode == SF_MANY_RUNS && !sf_has_later_pass(s->kernel, false)) {
    sf_prefetch_stream(s, reduction);
  } else if (store < 0 || is_costly_before(s->kernel, pass)) {
    sf_prefetch_rows(s, reduction, length);
  } else if (is_costly_before(s->kernel, pass + 1)) {
    sf_prefetch_rows(s, store, length);
  } else {
    sf_sym wanted = sf_sym_ceildiv(env, sf_sym_int(env, SF_CPU_AHEAD), length);
    sf_sym fitting = sf_sym_div(env, sf_sym_int(env, LONGEST_PREFETCHED_ROW), length);
    sf_prefetch(s, store, s->class->first_inner - 1, sf_sym_min(env, wanted, fitting), SF_LOADS);
    sf_prefetch(s, reduction, s->class->first_inner - 1, sf_sym_min(env, wanted, fitting),
                SF_STORES);
  }
}

void sf_schedule_cpu_rows(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s), parts = {0}, finish = {0};
  int columns = sf_vectorize(s, &nest, -1), row_loops = 1;
  if (s->class->mode != SF_ONE_RUN)
    sf_split_off(s, &nest, columns, SF_CPU_RUN, SF_SERIAL);
  else
    sf_require_of_calls(
        s, sf_sym_le(s->env, sf_extent(s, &nest, columns), sf_sym_int(s->env, SF_CPU_RUN)));
  sf_split_short_runs(s, &nest, 1);
  if (s->kernel->reduces & SF_KEPT) {
    sf_split_off(s, &nest, 0, ROWS_PER_RUN, SF_SERIAL);
    sf_divide(s, &nest, 0, s->workers);
    parts = (sf_nest){1, {nest.axes[0]}};
    row_loops = 3;
  }
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);

  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->reduced_roots == sf_level_roots(s, SF_KEPT))
      sf_finish_later(s, sf_cascade(s, id), &parts, &finish);
    else if (stage->kind == SF_STAGE_REDUCE && s->class->mode != SF_ONE_RUN)
      sf_cascade(s, id);
    else if (stage->roots == sf_level_roots(s, SF_REDUCED))
      sf_transform_like(s, id, &finish);
  }
  place_prefetches(s);
  sf_hold_in(s, SF_SHARED, &nest, row_loops);
}
