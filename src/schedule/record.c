#include "schedule/record.h"

#include "shapefuse/schedule.h"

#define PRIMITIVE(name, ...) (&(sf_primitive){.kind = SF_PRIMITIVE_##name, __VA_ARGS__})

static sf_primitive *with_loops(sf_primitive *primitive, const int *axes, int count) {
  for (; primitive->loop_count < count; primitive->loop_count++)
    primitive->loops[primitive->loop_count] = axes[primitive->loop_count];
  return primitive;
}

static const char *text_of(sf_schedule *s, sf_sym size) { return sf_sym_text(s->env, size); }

void sf_require_of_calls(sf_schedule *s, sf_sym condition) {
  sf_apply_primitive(s, PRIMITIVE(REQUIRE, .text = text_of(s, condition)));
}

void sf_specialize(sf_schedule *s, int dimension, int64_t extent) {
  sf_apply_primitive(s, PRIMITIVE(SPECIALIZE, .arguments = {dimension},
                                  .text = text_of(s, sf_sym_int(s->env, extent))));
}

/* Puts a primitive's results in the place of `count` loops. */
static void replace(sf_schedule *s, sf_nest *nest, int position, int count, sf_primitive *maker) {
  int at = sf_wrap(nest, position), made = (int)strlen(sf_signatures[maker->kind].results);
  sf_apply_primitive(s, maker);
  memmove(nest->axes + at + made, nest->axes + at + count,
          sizeof(int) * (size_t)(nest->count - at - count));
  memcpy(nest->axes + at, maker->results, sizeof(int) * (size_t)made);
  nest->count += made - count;
}

static int axis_at(const sf_nest *nest, int position) {
  return nest->axes[sf_wrap(nest, position)];
}

void sf_split(sf_schedule *s, sf_nest *nest, int position, sf_sym factor) {
  replace(s, nest, position, 1,
          PRIMITIVE(SPLIT, .arguments = {axis_at(nest, position)}, .text = text_of(s, factor)));
}

void sf_divide(sf_schedule *s, sf_nest *nest, int position, sf_sym parts) {
  replace(s, nest, position, 1,
          PRIMITIVE(DIVIDE, .arguments = {axis_at(nest, position)}, .text = text_of(s, parts)));
}

void sf_fit(sf_schedule *s, sf_nest *nest, int position, int least, int most) {
  replace(s, nest, position, 1,
          PRIMITIVE(FIT, .arguments = {axis_at(nest, position), least, most}));
}

void sf_alias(sf_schedule *s, sf_nest *nest, int position) {
  replace(s, nest, position, 1, PRIMITIVE(ALIAS, .arguments = {axis_at(nest, position)}));
}

void sf_merge(sf_schedule *s, sf_nest *nest, int position, int count) {
  if (count > 1)
    replace(s, nest, position, count,
            with_loops(PRIMITIVE(MERGE), nest->axes + sf_wrap(nest, position), count));
}

void sf_flatten(sf_schedule *s, sf_nest *nest, int position) {
  replace(s, nest, position, 2,
          PRIMITIVE(FLATTEN, .arguments = {axis_at(nest, position), axis_at(nest, position + 1)}));
}

void sf_peel(sf_schedule *s, sf_nest *nest, int position, int phase) {
  replace(s, nest, position, 1,
          with_loops(PRIMITIVE(PEEL, .arguments = {axis_at(nest, position), s->class->anchor}),
                     &phase, phase >= 0));
}

void sf_parallelize(sf_schedule *s, const sf_nest *nest, int position, sf_parallel type) {
  static const sf_loop_type types[] = {
      [SF_UNROLL] = SF_LOOP_UNROLL,     [SF_VECTOR] = SF_LOOP_VECTOR,
      [SF_BLOCK] = SF_LOOP_GRID_X,      [SF_THREAD_X] = SF_LOOP_THREAD_X,
      [SF_THREAD_Y] = SF_LOOP_THREAD_Y, [SF_THREAD_Z] = SF_LOOP_THREAD_Z};
  int axis = axis_at(nest, position);
  if (type == SF_CLUSTER)
    sf_apply_primitive(s, PRIMITIVE(CLUSTER, .arguments = {axis}));
  else if (type != sf_axis_of(s, axis)->parallel)
    sf_apply_primitive(s, PRIMITIVE(PARALLELIZE, .arguments = {axis, types[type]}));
}

void sf_trim(sf_schedule *s, const sf_nest *nest, int position) {
  sf_apply_primitive(s, PRIMITIVE(TRIM, .arguments = {axis_at(nest, position)}));
}

void sf_batch(sf_schedule *s, const sf_nest *nest, int position) {
  sf_apply_primitive(s, PRIMITIVE(BATCH, .arguments = {axis_at(nest, position)}));
}

void sf_reverse(sf_schedule *s, const sf_nest *nest, int position) {
  sf_apply_primitive(s, PRIMITIVE(REVERSE, .arguments = {axis_at(nest, position)}));
}

void sf_overlap(sf_schedule *s, const sf_nest *nest, int position) {
  sf_apply_primitive(s, PRIMITIVE(OVERLAP, .arguments = {axis_at(nest, position)}));
}

void sf_set_loops(sf_schedule *s, int stage, const sf_nest *nest) {
  sf_apply_primitive(
      s, with_loops(PRIMITIVE(SET_LOOPS, .arguments = {stage}), nest->axes, nest->count));
}

/* Names a stage that has the loops already, so that one edit of the printed list changes both. */
void sf_transform_like(sf_schedule *s, int stage, const sf_nest *reference) {
  for (int other = 0; other < s->stages.count; other++) {
    if (other == stage || !sf_same_nest(&sf_stage_of(s, other)->nest, reference)) continue;
    sf_apply_primitive(s, PRIMITIVE(TRANSFORM_LIKE, .arguments = {stage, other}));
    return;
  }
  sf_nest own = sf_loops_over(s, reference, sf_stage_of(s, stage)->roots);
  sf_set_loops(s, stage, &own);
}

int sf_cache_over(sf_schedule *s, int term, sf_memory memory, uint32_t roots) {
  return sf_apply_primitive(s, PRIMITIVE(CACHE, .arguments = {term, memory, (int)roots}));
}

int sf_cache(sf_schedule *s, int term, sf_memory memory, const sf_nest *nest, int position) {
  int stage = sf_cache_over(s, term, memory, sf_level_roots(s, SF_ALL_LEVELS));
  sf_transform_like(s, stage, nest);
  sf_compute_at(s, stage, position);
  return stage;
}

int sf_cache_store(sf_schedule *s, int store) {
  return sf_apply_primitive(s, PRIMITIVE(CACHE_STORE, .arguments = {store}));
}

void sf_compute_at(sf_schedule *s, int stage, int position) {
  sf_apply_primitive(s, PRIMITIVE(COMPUTE_AT, .arguments = {stage, position}));
}

void sf_set_layout(sf_schedule *s, int stage, int axis) {
  sf_apply_primitive(s, PRIMITIVE(SET_LAYOUT, .arguments = {stage, axis}));
}

void sf_pipeline(sf_schedule *s, int stage) {
  sf_apply_primitive(s, PRIMITIVE(PIPELINE, .arguments = {stage}));
}

void sf_prefetch(sf_schedule *s, int stage, int dimension, sf_sym distance, sf_accesses wanted) {
  bool loads = wanted & SF_LOADS, stores = wanted & SF_STORES;
  sf_apply_primitive(s, PRIMITIVE(PREFETCH, .arguments = {stage, dimension, loads, stores},
                                  .text = text_of(s, distance)));
}

int sf_rfactor(sf_schedule *s, int stage, const sf_nest *left, sf_memory memory) {
  return sf_apply_primitive(
      s, with_loops(PRIMITIVE(RFACTOR, .arguments = {stage, memory}), left->axes, left->count));
}

void sf_keep_global(sf_schedule *s, int stage) {
  sf_apply_primitive(s, PRIMITIVE(KEEP_GLOBAL, .arguments = {stage}));
}

void sf_fold_softmax(sf_schedule *s) { sf_apply_primitive(s, PRIMITIVE(FOLD_SOFTMAX)); }
void sf_fold_variance(sf_schedule *s) { sf_apply_primitive(s, PRIMITIVE(FOLD_VARIANCE)); }

void sf_launch_bounds(sf_schedule *s, int most_threads, int resident_threads) {
  sf_apply_primitive(s, PRIMITIVE(LAUNCH_BOUNDS, .arguments = {most_threads, resident_threads}));
}

void sf_arrange(sf_schedule *s) { sf_apply_primitive(s, PRIMITIVE(ARRANGE)); }
void sf_comment(sf_schedule *s, const char *line) {
  sf_apply_primitive(s, PRIMITIVE(COMMENT, .text = line));
}
