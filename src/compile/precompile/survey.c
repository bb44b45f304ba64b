#include "compile/precompile/survey.h"

#include "runtime/generated.h"

#include <stdlib.h>

enum { MOST_VARIANTS = 96 /* of one kernel */, BUILT_TOGETHER = 64 };
static const double most_elements = 0x1p34;

bool sf_could_be_called(sf_survey *work) {
  const sf_image *image = work->run.image;
  memcpy(work->test_values, work->run.slots, sizeof(int64_t) * (size_t)work->symbol_count);
  bool holds = sf_sym_code_run(work->tests, work->test_values, 0, sf_sym_code_size(work->tests));
  for (int i = 0; holds && i < sf_env_condition_count(work->graph->env); i++)
    holds = work->test_values[work->test_slots[i]] != 0;
  return holds && sf_sym_code_run(image->binder->code, work->run.slots, 0,
                                  sf_sym_code_size(image->binder->code));
}

void sf_add_candidate(sf_survey *work, sf_family *family, const sf_class *class, int64_t hits) {
  sf_candidate key = {.variant.family = family, .hits = hits};
  memcpy(&key.variant.class, class, sf_class_bytes(family->kernel));
  size_t bytes = offsetof(sf_wanted_variant, class) + sf_class_bytes(family->kernel);
  const int64_t *known = sf_map_get(&work->seen, &key, bytes);
  if (known && work->candidates.items) {
    work->candidates.items[*known].hits += hits;
    return;
  }
  int position = SF_PUSH(&work->arena, work->candidates, key);
  sf_map_put(&work->seen, &work->arena, &key, bytes, position);
}

static double count_elements(const sf_survey *work, const sf_image_step *step) {
  const sf_image *image = work->run.image;
  if (step->has_score) return 1;
  step += step->prologue_count;
  if (sf_may_generate(step)) step = &image->epilogues.items[step->alone];
  if (step->kind != SF_RUN_KERNELS) return 0;
  double elements = 1;
  for (int axis = 0; axis < sf_family_of(image, step)->kernel->axis_count; axis++)
    elements *= (double)sf_max(work->run.slots[step->extents[axis]], 0);
  return elements;
}

/* Empty tensors, which take no time, are left to the general variant. */
void sf_add_classes(sf_survey *work, int64_t hits) {
  const sf_image *image = work->run.image;
  for (int i = 0; i < image->steps.count;) {
    double elements = count_elements(work, &image->steps.items[i]);
    sf_wanted_variant wanted;
    if (elements == 0 || elements > most_elements)
      i++;
    else if (sf_foresee_variant(&work->run, &i, &wanted, (int64_t[2]){0}))
      sf_add_candidate(work, wanted.family, &wanted.class, hits);
  }
}

static void start_survey(sf_survey *work) {
  const sf_image *image = work->run.image;
  sf_env *env = work->env;
  sf_arena *arena = &work->arena;
  work->symbol_count = sf_env_symbol_count(env);
  work->run.arguments = SF_NEW(arena, sf_datum, work->graph->parameters.count);
  work->run.slots = SF_NEW(arena, int64_t, sf_sym_code_size(image->binder->code));
  work->run.blocks = SF_NEW(arena, sf_memory_block, image->buffers.count);
  work->run.workers = sf_workers_of(work->run.program);
  work->tests = sf_sym_code_create(arena, env);
  work->test_slots = SF_NEW(arena, int, sf_env_condition_count(env));
  for (int i = 0; i < sf_env_condition_count(env); i++)
    work->test_slots[i] = sf_sym_code_slot(work->tests, sf_env_condition(env, i).condition);
  work->test_values = SF_NEW(arena, int64_t, sf_sym_code_size(work->tests));
  sf_sample_symbols(work);
}

static int by_family_and_hits(const void *first, const void *second) {
  const sf_candidate *a = first, *b = second;
  if (a->variant.family != b->variant.family)
    return (uintptr_t)a->variant.family < (uintptr_t)b->variant.family ? -1 : 1;
  if (a->hits != b->hits) return a->hits > b->hits ? -1 : 1;
  return memcmp(&a->variant.class, &b->variant.class, sizeof a->variant.class);
}

static sf_status build_candidates(sf_survey *work, sf_error *err) {
  sf_candidate *all = work->candidates.items;
  if (all) qsort(all, (size_t)work->candidates.count, sizeof *all, by_family_and_hits);
  SF_LIST(sf_wanted_variant) wanted = {0};
  for (int i = 0, place = 0; all && i < work->candidates.count; i++) {
    const sf_wanted_variant *own = &all[i].variant;
    place = i && own->family == all[i - 1].variant.family ? place + 1 : 0;
    if ((place <= MOST_VARIANTS || all[i].hits >= SF_REQUIRED_HITS) &&
        !sf_find_variant(own->family, &own->class))
      SF_PUSH(&work->arena, wanted, *own);
  }
  for (int first = 0; first < wanted.count; first += BUILT_TOGETHER)
    SF_TRY(sf_provide_variants(work->run.program->machine, wanted.items + first,
                               (int)sf_min(wanted.count - first, BUILT_TOGETHER), err));
  return SF_OK;
}

static sf_status find_and_build(sf_survey *work, sf_candidate_finder *find, const void *context,
                                sf_error *err) {
  start_survey(work);
  find(work, context);
  return build_candidates(work, err);
}

static sf_status rescued_build(sf_survey *work, sf_candidate_finder *find, const void *context,
                               sf_error *err) {
  sf_status status;
  SF_RESCUED(status, find_and_build(work, find, context, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_carry_out_survey(sf_survey *work, sf_candidate_finder *find, const void *context,
                              sf_error *err) {
  work->graph = sf_compilation_of(work->run.image)->graph;
  work->env = sf_env_clone(work->graph->env);
  sf_status status = work->env ? rescued_build(work, find, context, err) : sf_out_of_memory(err);
  sf_arena_free(&work->arena);
  sf_env_release(work->env);
  return status;
}
