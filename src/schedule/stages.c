/* A schedule's starting point, and the primitives that add and place stages. */
#include "schedule/schedule.h"

uint32_t sf_role_roots(const sf_schedule *s, sf_role role) {
  uint32_t all = (1U << s->class->count) - 1, outer = (1U << s->class->first_inner) - 1;
  sf_role inner_role = s->class->inner_role;
  return (role & inner_role ? all & ~outer : 0) | (role & ~inner_role ? outer : 0);
}

static int add_stage(sf_schedule *s, sf_stage stage) {
  stage.nest = sf_root_nest(stage.roots);
  stage.partial = stage.source = -1;
  return SF_PUSH(s->arena, s->stages, stage);
}

static void add_roots(sf_schedule *s) {
  for (int d = 0; d < s->class->count; d++) {
    const char *name = sf_format(s->arena, "n%d", d);
    int64_t least =
        s->class->is_long && d == s->class->count - 1 ? s->class->lanes : !s->class->is_empty;
    sf_sym extent = sf_sym_symbol(s->env, name, least, SF_NO_MAX, NULL);
    SF_PUSH(s->arena, s->axes, (sf_axis){.parent = d, .extent = extent, .roots = 1U << d});
  }
  s->workers = sf_sym_symbol(s->env, "workers", 1, SF_NO_MAX, NULL);
  SF_EACH_BIT (d, s->class->divisible) {
    sf_sym rest = sf_sym_mod(s->env, sf_axis_of(s, d)->extent, sf_sym_int(s->env, s->class->lanes));
    sf_env_check(s->env, sf_sym_eq(s->env, rest, sf_sym_int(s->env, 0)), NULL, &s->error);
  }
}

static uint32_t roots_of_term(const sf_schedule *s, const sf_term *term) {
  if (term->kind == SF_TERM_SCAN) return sf_role_roots(s, SF_BOTH_ROLES);
  if (sf_is_reduction(term)) return sf_role_roots(s, SF_BOTH_ROLES ^ (sf_role)term->ref);
  uint32_t roots = sf_has_form(term) ? s->class->forms[term->ref].moves : 0;
  for (int i = 0; i < SF_COUNT(term->operands); i++) roots |= s->term_roots[term->operands[i]];
  return roots;
}

void sf_schedule_start(sf_schedule *s, sf_arena *arena, sf_env *env, const sf_kernel *kernel,
                       const sf_machine *machine, const sf_class *class) {
  *s = (sf_schedule){
      .arena = arena, .env = env, .kernel = kernel, .machine = machine, .class = class};
  add_roots(s);
  s->providers = SF_NEW(arena, int, kernel->terms.count);
  s->term_roots = SF_NEW(arena, uint32_t, kernel->terms.count);
  for (int id = 0; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    s->term_roots[id] = roots_of_term(s, term);
    s->providers[id] = -1;
    if (sf_is_reduction(term))
      s->providers[id] = add_stage(s, (sf_stage){.kind = SF_STAGE_REDUCE,
                                                 .term = id,
                                                 .reducer = term->reducer,
                                                 .roots = sf_role_roots(s, SF_BOTH_ROLES),
                                                 .reduced_roots = sf_role_roots(s, term->ref)});
  }
  for (int i = 0; i < kernel->stores.count; i++)
    add_stage(s, (sf_stage){.kind = SF_STAGE_STORE,
                            .term = i,
                            .roots = sf_role_roots(s, kernel->stores.items[i].span)});
}

bool sf_reduces_over(const sf_schedule *s, const sf_stage *stage, int axis) {
  return (sf_axis_of(s, axis)->roots & stage->reduced_roots) &&
         !sf_nest_has(&stage->unreduced, axis);
}

int sf_first_reduced(const sf_schedule *s, const sf_stage *stage) {
  int position = 0;
  while (position < stage->nest.count && !sf_reduces_over(s, stage, stage->nest.axes[position]))
    position++;
  return position;
}

void sf_transform_like(sf_schedule *s, int stage, const sf_nest *reference) {
  sf_stage *changed = sf_stage_of(s, stage);
  changed->nest.count = 0;
  for (int i = 0; i < reference->count; i++)
    if (sf_axis_of(s, reference->axes[i])->roots & changed->roots)
      changed->nest.axes[changed->nest.count++] = reference->axes[i];
  if (changed->kind == SF_STAGE_REDUCE) changed->at = sf_first_reduced(s, changed);
}

void sf_compute_at(sf_schedule *s, int stage, int position) {
  sf_stage_of(s, stage)->at = position;
}

static int add_cache(sf_schedule *s, int term, sf_memory memory) {
  int id = add_stage(s, (sf_stage){.kind = SF_STAGE_CACHE,
                                   .term = term,
                                   .roots = sf_role_roots(s, SF_BOTH_ROLES),
                                   .memory = memory});
  sf_stage_of(s, id)->source = s->providers[term];
  return id;
}

int sf_cache(sf_schedule *s, int term, sf_memory memory) {
  return s->providers[term] = add_cache(s, term, memory);
}

int sf_cache_store(sf_schedule *s, int store) {
  int id = add_cache(s, s->kernel->stores.items[sf_stage_of(s, store)->term].value, SF_SHARED);
  sf_stage_of(s, id)->is_outgoing = true;
  return sf_stage_of(s, store)->source = id;
}

/* Replaces both halves of a split by the whole, wherever the nest has both. */
static bool join_once(const sf_schedule *s, sf_nest *nest, bool through_alignment) {
  for (int i = 0; i < nest->count; i++) {
    const sf_axis *axis = sf_axis_of(s, nest->axes[i]);
    if ((axis->origin == SF_AXIS_ALIGNED && through_alignment) ||
        (axis->origin == SF_AXIS_INNER && axis[-1].is_single)) {
      nest->axes[i] = axis->parent;
      return true;
    }
    for (int j = 0; j < nest->count && axis->origin == SF_AXIS_INNER; j++) {
      if (nest->axes[j] != nest->axes[i] - 1) continue;
      nest->axes[i] = axis->parent;
      sf_move(nest, j, -1);
      nest->count--;
      return true;
    }
  }
  return false;
}

sf_nest sf_storage_axes(const sf_schedule *s, const sf_stage *stage) {
  if (stage->layout.count) return stage->layout;
  bool is_global = stage->memory == SF_GLOBAL;
  sf_nest kept = {0}, storage = is_global ? stage->unreduced : kept;
  for (int i = is_global ? 0 : stage->at; i < stage->nest.count; i++) {
    int axis = stage->nest.axes[i];
    if (!sf_reduces_over(s, stage, axis) && !sf_nest_has(&storage, axis) &&
        (is_global || sf_axis_of(s, axis)->parallel != SF_CLUSTER))
      kept.axes[kept.count++] = axis;
  }
  while (join_once(s, &kept, is_global)) continue;
  for (int i = 0; i < kept.count; i++) storage.axes[storage.count++] = kept.axes[i];
  return storage;
}

int sf_rfactor(sf_schedule *s, int stage, const sf_nest *left, sf_memory memory) {
  sf_stage *first = sf_stage_of(s, stage), rest = *first;
  for (int i = 0; i < left->count; i++)
    first->unreduced.axes[first->unreduced.count++] = left->axes[i];
  first->memory = memory;
  first->at = sf_first_reduced(s, first);

  rest.partial = stage;
  rest.ahead = (sf_sym){0};
  rest.nest.count = 0;
  for (int i = 0; i < first->nest.count; i++)
    if (!sf_reduces_over(s, first, first->nest.axes[i]))
      rest.nest.axes[rest.nest.count++] = first->nest.axes[i];
  if (memory == SF_GLOBAL) rest.nest = sf_storage_axes(s, first);
  rest.at = sf_first_reduced(s, &rest);

  int added = SF_PUSH(s->arena, s->stages, rest);
  for (int term = 0; term < s->kernel->terms.count; term++)
    if (s->providers[term] == stage) s->providers[term] = added;
  return added;
}

void sf_prefetch(sf_schedule *s, int stage, int dimension, sf_sym distance) {
  sf_prefetch_apart(s, stage, stage, dimension, distance);
}

void sf_prefetch_apart(sf_schedule *s, int for_loads, int for_stores, int dimension,
                       sf_sym distance) {
  sf_stage *loads = sf_stage_of(s, for_loads), *stores = sf_stage_of(s, for_stores);
  loads->ahead = stores->ahead = distance;
  loads->ahead_dimension = stores->ahead_dimension = dimension;
  loads->prefetches_loads = stores->prefetches_stores = true;
}

void sf_pipeline(sf_schedule *s, int stage) {
  sf_stage *cache = sf_stage_of(s, stage);
  cache->is_pipelined = sf_is_plain_load(sf_term_of(s->kernel, cache->term));
}

/* The stage of each reducer's first result finds the others too. */
static void use_reducers(sf_schedule *s, sf_reducer_kind kind) {
  for (int id = 1; id < s->kernel->reducers.count; id++) {
    const sf_reducer *reducer = sf_reducer_of(s->kernel, id);
    if (reducer->kind != kind) continue;
    int stage = s->providers[reducer->results[0].term];
    sf_stage_of(s, stage)->reducer = id;
    for (int i = 1; i < reducer->result_count; i++) {
      int term = reducer->results[i].term;
      if (sf_stage_of(s, s->providers[term])->term != term) continue;
      sf_stage_of(s, s->providers[term])->kind = SF_STAGE_DROPPED;
      s->providers[term] = stage;
    }
  }
}

void sf_fold_softmax(sf_schedule *s) { use_reducers(s, SF_REDUCER_SOFTMAX); }
void sf_fold_variance(sf_schedule *s) { use_reducers(s, SF_REDUCER_VARIANCE); }
