/* Runs of primitives that several schedulers use. */
#include "schedule/auto/auto.h"

bool sf_fold_passes(sf_schedule *s) {
  if (s->class->is_empty) return false;
  if (s->machine->is_cuda) sf_fold_softmax(s);
  sf_fold_variance(s);
  return s->machine->is_cuda;
}

void sf_split_off(sf_schedule *s, sf_nest *nest, int position, int extent, sf_parallel type) {
  sf_split(s, nest, position, sf_sym_int(s->env, extent));
  sf_parallelize(s, nest, position < 0 ? position : position + 1, type);
}

int sf_vectorize(sf_schedule *s, sf_nest *nest, int phase) {
  int rest = nest->count - 1;
  if (s->class->is_peeled) sf_peel(s, nest, rest, phase);
  if (s->class->lanes > 1) sf_split_off(s, nest, rest, s->class->lanes, SF_VECTOR);
  return rest;
}

void sf_divide_into_runs(sf_schedule *s, sf_nest *nest, int position) {
  sf_sym run = sf_sym_int(s->env, SF_CPU_RUN);
  sf_divide(s, nest, position, sf_sym_ceildiv(s->env, sf_extent(s, nest, position), run));
}

sf_nest sf_level_nest(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  int first_inner = s->class->first_inner;
  sf_merge(s, &nest, first_inner, nest.count - first_inner - !s->machine->is_cuda);
  sf_merge(s, &nest, 0, first_inner);
  return nest;
}

void sf_spread_over_cluster(sf_schedule *s, sf_nest *nest, int position, sf_sym blocks) {
  sf_divide(s, nest, position,
            sf_sym_min(s->env, blocks, sf_sym_int(s->env, s->machine->max_cluster)));
  sf_parallelize(s, nest, position, SF_CLUSTER);
}

void sf_bind_blocks(sf_schedule *s, const sf_nest *nest, int count) {
  for (int i = 0; i < count; i++) sf_parallelize(s, nest, i, SF_BLOCK);
}

void sf_transform_all_like(sf_schedule *s, const sf_nest *reference) {
  for (int stage = 0; stage < s->stages.count; stage++) sf_transform_like(s, stage, reference);
}

void sf_prefetch_stream(sf_schedule *s, int stage) {
  if (!s->machine->is_cuda)
    sf_prefetch(s, stage, s->class->count - 1, sf_sym_int(s->env, SF_CPU_AHEAD), SF_ACCESSES);
}

void sf_prefetch_rows(sf_schedule *s, int stage, sf_sym row_length) {
  if (!s->machine->is_cuda)
    sf_prefetch(s, stage, s->class->first_inner - 1,
                sf_sym_ceildiv(s->env, sf_sym_int(s->env, SF_CPU_AHEAD), row_length), SF_ACCESSES);
}

static bool sweeps(const sf_schedule *s, const sf_stage *stage) {
  return stage->kind != SF_STAGE_DROPPED && stage->roots == sf_level_roots(s, SF_TOP_LEVELS);
}

static int pass_of(const sf_schedule *s, const sf_stage *stage) {
  if (stage->kind != SF_STAGE_STORE) return sf_term_of(s->kernel, stage->term)->pass - 1;
  return sf_term_of(s->kernel, s->kernel->stores.items[stage->term].value)->pass;
}

void sf_prefetch_for(sf_schedule *s, int id, int dimension, sf_sym step) {
  const sf_stage *stage = sf_stage_of(s, id);
  if (s->machine->is_cuda || !sweeps(s, stage)) return;
  int wanted = stage->kind == SF_STAGE_STORE ? SF_ACCESSES : SF_LOADS;
  for (const sf_stage *other = s->stages.items; other < stage; other++)
    if (sweeps(s, other) && other->ahead.id && other->ahead_dimension == dimension &&
        pass_of(s, other) == pass_of(s, stage))
      wanted &= other->prefetches_stores ? 0 : SF_STORES;
  step = sf_sym_max(s->env, step, sf_sym_int(s->env, 1));
  if (wanted)
    sf_prefetch(s, id, dimension, sf_sym_ceildiv(s->env, sf_sym_int(s->env, SF_CPU_AHEAD), step),
                (sf_accesses)wanted);
}

void sf_split_short_runs(sf_schedule *s, sf_nest *nest, int position) {
  if (!s->machine->is_cuda && s->class->count - s->class->first_inner > 1)
    sf_split_off(s, nest, position, SF_CPU_RUN, SF_SERIAL);
}

bool sf_drifts(const sf_schedule *s, int id) {
  const sf_term *term = sf_term_of(s->kernel, sf_stage_of(s, id)->term);
  return term->op == SF_OP_ADD && sf_is_float(term->dtype);
}

int sf_cascade(sf_schedule *s, int id) {
  const sf_stage *stage = sf_stage_of(s, id);
  int innermost = -1, serial_loops = 0;
  for (int i = 0; i < stage->nest.count; i++)
    if (sf_reduces_over(s, stage, stage->nest.axes[i]) &&
        sf_axis_of(s, stage->nest.axes[i])->parallel == SF_SERIAL)
      innermost = i, serial_loops++;
  sf_nest left = {0};
  for (int i = 0; i < stage->nest.count; i++)
    if (i != innermost && sf_reduces_over(s, stage, stage->nest.axes[i]))
      left.axes[left.count++] = stage->nest.axes[i];
  if (!sf_drifts(s, id) || !left.count || s->machine->is_cuda) return id;
  int rest = sf_rfactor(s, id, &left, SF_LOCAL);
  return serial_loops > 2 ? sf_cascade(s, rest) : rest;
}
