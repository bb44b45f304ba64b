/* The stages that a kernel starts with, and the primitives that add and place others. */
#include "schedule/apply.h"

static int add_stage(sf_schedule *s, sf_stage stage) {
  stage.nest = sf_root_nest(stage.roots);
  stage.partial = stage.source = -1;
  if (stage.kind == SF_STAGE_REDUCE) stage.at = sf_first_reduced(s, &stage);
  return SF_PUSH(s->arena, s->stages, stage);
}

static uint32_t roots_of_term(const sf_schedule *s, const sf_term *term) {
  if (term->kind == SF_TERM_SCAN) return sf_level_roots(s, SF_TOP_LEVELS);
  if (sf_is_reduction(term)) return sf_level_roots(s, sf_result_levels(term->ref));
  uint32_t roots = sf_has_form(term) ? s->class->forms[term->ref].moves : 0;
  for (int i = 0; i < SF_COUNT(term->operands); i++) roots |= s->term_roots[term->operands[i]];
  return roots;
}

void sf_add_first_stages(sf_schedule *s) {
  const sf_kernel *kernel = s->kernel;
  s->providers = SF_NEW(s->arena, int, kernel->terms.count);
  s->term_roots = SF_NEW(s->arena, uint32_t, kernel->terms.count);
  for (int id = 0; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    s->term_roots[id] = roots_of_term(s, term);
    s->providers[id] = -1;
    if (sf_is_reduction(term))
      s->providers[id] =
          add_stage(s, (sf_stage){.kind = SF_STAGE_REDUCE,
                                  .term = id,
                                  .reducer = term->reducer,
                                  .roots = sf_level_roots(s, sf_operand_levels(term->ref)),
                                  .reduced_roots = sf_level_roots(s, term->ref)});
  }
  for (int i = 0; i < kernel->stores.count; i++)
    add_stage(s, (sf_stage){.kind = SF_STAGE_STORE,
                            .term = i,
                            .roots = sf_level_roots(s, kernel->stores.items[i].span)});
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

static const char *find_stage(const sf_schedule *s, bool is_store, int term, int *out_stage) {
  for (*out_stage = 0; *out_stage < s->stages.count; ++*out_stage) {
    const sf_stage *stage = sf_stage_of(s, *out_stage);
    if (stage->term == term && stage->kind != SF_STAGE_CACHE &&
        (stage->kind == SF_STAGE_STORE) == is_store)
      return NULL;
  }
  return is_store ? "the kernel has no such store" : "that term is no reduction";
}

static void set_loops(const sf_schedule *s, sf_stage *stage, sf_nest nest) {
  stage->nest = nest;
  if (stage->kind == SF_STAGE_REDUCE) stage->at = sf_first_reduced(s, stage);
}

static int add_cache(sf_schedule *s, int term, sf_memory memory, uint32_t roots) {
  int id = add_stage(
      s, (sf_stage){.kind = SF_STAGE_CACHE, .term = term, .roots = roots, .memory = memory});
  sf_stage_of(s, id)->source = s->providers[term];
  return id;
}

static const char *cache(sf_schedule *s, int term, sf_memory memory, uint32_t roots,
                         int *out_stage) {
  if (!term || term >= s->kernel->terms.count) return "the kernel has no such term";
  const sf_term *cached = sf_term_of(s->kernel, term);
  if (sf_is_reduction(cached) && cached->ref != SF_NESTED) return "a reduction is a stage already";
  if (roots >> s->class->count) return "there is no such dimension";
  *out_stage = s->providers[term] = add_cache(s, term, memory, roots);
  return NULL;
}

static const char *cache_store(sf_schedule *s, int id, int *out_stage) {
  const sf_stage *stage = sf_stage_of(s, id);
  if (stage->kind != SF_STAGE_STORE || stage->source >= 0)
    return "the stage must be a store without a cache";
  const sf_store *store = &s->kernel->stores.items[stage->term];
  if (store->mask || store->offset || store->span != SF_TOP_LEVELS)
    return "the store must be one element for each point of all the dimensions";
  *out_stage = add_cache(s, store->value, SF_SHARED, stage->roots);
  sf_stage_of(s, *out_stage)->is_outgoing = true;
  sf_stage_of(s, id)->source = *out_stage;
  return NULL;
}

static const char *rfactor(sf_schedule *s, int stage, sf_nest left, sf_memory memory,
                           int *out_stage) {
  sf_stage *first = sf_stage_of(s, stage), rest = *first;
  if (first->kind != SF_STAGE_REDUCE || first->unreduced.count || s->kernel->is_scan)
    return "the stage must be a reduction that is no scan, and that no fold or rfactor has "
           "replaced";
  if (!left.count || memory == SF_SHARED)
    return "some loop must be left, in local or global memory";
  for (int i = 0; i < left.count; i++)
    if (!sf_nest_has(&first->nest, left.axes[i]) || !sf_reduces_over(s, first, left.axes[i]) ||
        sf_position_of(&left, left.axes[i]) != i)
      return "each loop must be one that the stage reduces, and be named once";
  first->unreduced = left;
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

  *out_stage = SF_PUSH(s->arena, s->stages, rest);
  for (int term = 0; term < s->kernel->terms.count; term++)
    if (s->providers[term] == stage) s->providers[term] = *out_stage;
  return NULL;
}

/* The stage of each reducer's first result finds the others too. */
static const char *fold(sf_schedule *s, sf_reducer_kind kind) {
  for (int id = 0; id < s->stages.count; id++)
    if (sf_stage_of(s, id)->partial >= 0) return "it must come before any rfactor";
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
  return NULL;
}

static const char *prefetch(const sf_schedule *s, sf_stage *stage, const int *arguments,
                            sf_sym distance) {
  if (s->machine->is_cuda && (stage->kind != SF_STAGE_CACHE || stage->source >= 0 || arguments[3] ||
                              sf_term_of(s->kernel, stage->term)->kind != SF_TERM_LOAD))
    return "a GPU prefetches only for the cache of a load";
  stage->ahead = distance;
  stage->ahead_dimension = arguments[1];
  stage->prefetches_loads |= arguments[2];
  stage->prefetches_stores |= arguments[3];
  return arguments[1] < s->class->count ? NULL : "there is no such dimension";
}

static sf_nest listed_loops(const sf_primitive *p) {
  sf_nest nest = {.count = p->loop_count};
  memcpy(nest.axes, p->loops, sizeof nest.axes);
  return nest;
}

/* For the primitives that only set a stage's fields. */
static const char *change(const sf_schedule *s, sf_stage *stage, const sf_primitive *p,
                          sf_sym size) {
  bool is_cache = stage->kind == SF_STAGE_CACHE;
  int operand = p->arguments[1];
  switch (p->kind) {
  case SF_PRIMITIVE_SET_LOOPS: set_loops(s, stage, listed_loops(p)); return NULL;
  case SF_PRIMITIVE_TRANSFORM_LIKE:
    set_loops(s, stage, sf_loops_over(s, &sf_stage_of(s, operand)->nest, stage->roots));
    return NULL;
  case SF_PRIMITIVE_COMPUTE_AT:
    stage->at = operand;
    return is_cache && operand <= SF_MAX_LOOPS ? NULL
                                               : "the stage must be a cache with that many loops";
  case SF_PRIMITIVE_SET_LAYOUT:
    stage->layout = (sf_nest){1, {operand}};
    return is_cache && stage->memory == SF_SHARED && sf_axis_of(s, operand)->origin == SF_AXIS_RUN
               ? NULL
               : "the stage must be a shared cache, and the loop come from flatten";
  case SF_PRIMITIVE_PIPELINE:
    stage->is_pipelined = true;
    return is_cache && stage->memory == SF_LOCAL && stage->source < 0 && s->machine->is_cuda &&
                   sf_is_plain_load(sf_term_of(s->kernel, stage->term))
               ? NULL
               : "the stage must be a GPU's local cache of a load without a mask or an index";
  case SF_PRIMITIVE_KEEP_GLOBAL:
    stage->memory = SF_GLOBAL;
    return stage->kind == SF_STAGE_REDUCE ? NULL : "the stage must be a reduction";
  default: return prefetch(s, stage, p->arguments, size);
  }
}

const char *sf_apply_to_stages(sf_schedule *s, sf_primitive *p, sf_sym size) {
  const int *given = p->arguments;
  switch (p->kind) {
  case SF_PRIMITIVE_REDUCTION:
  case SF_PRIMITIVE_STORE:
    return find_stage(s, p->kind == SF_PRIMITIVE_STORE, given[0], p->results);
  case SF_PRIMITIVE_CACHE:
    return cache(s, given[0], (sf_memory)given[1], (uint32_t)given[2], p->results);
  case SF_PRIMITIVE_CACHE_STORE: return cache_store(s, given[0], p->results);
  case SF_PRIMITIVE_RFACTOR:
    return rfactor(s, given[0], listed_loops(p), (sf_memory)given[1], p->results);
  case SF_PRIMITIVE_FOLD_SOFTMAX: return fold(s, SF_REDUCER_SOFTMAX);
  case SF_PRIMITIVE_FOLD_VARIANCE: return fold(s, SF_REDUCER_VARIANCE);
  default: return change(s, sf_stage_of(s, given[0]), p, size);
  }
}
