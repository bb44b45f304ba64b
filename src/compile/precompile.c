/* Building a program's variants ahead of its calls.
 *
 * Classes turn on sizes, strides and addresses in ways that only the schedulers know. So this tries
 * sizes from all over the declared bounds and builds the classes that they fall in. It also builds
 * each kernel's general variant, which from then on serves whatever was not foreseen. */
#include "kernel/classes/classes.h"
#include "runtime/program.h"

#include <stdlib.h>

enum {
  MOST_RUNGS = 320,
  FEWEST_TRIALS = 1 << 10,
  MOST_STEP_TRIALS = 1 << 18,
  MOST_VARIANTS = 96, /* of one kernel */
  BUILT_TOGETHER = 64
};
static const double most_elements = 0x1p34;

/* The values to try for a symbol, unless it equals an earlier one or is a stride. */
typedef struct {
  int leader;
  bool is_stride;
  int count;
  int64_t typical, *rungs;
} ladder;

typedef struct {
  sf_family *family;
  sf_class class;
  int64_t hits;
} candidate;

typedef struct {
  sf_arena arena;
  sf_running run;
  sf_env *env; /* a copy, since proofs change it and the program may be running */
  ladder *ladders;
  int symbol_count;
  sf_sym_code *tests; /* the checks and guards, over the same symbols */
  int *test_slots;
  int64_t *test_values;
  sf_map seen;
  SF_LIST(candidate) candidates;
} survey;

static void add_rung(ladder *to, sf_range range, int64_t value) {
  bool is_new = value >= range.min && value <= range.max && to->count < MOST_RUNGS;
  for (int i = 0; i < to->count && is_new; i++) is_new = to->rungs[i] != value;
  if (is_new) to->rungs[to->count++] = value;
}

/* Every value of a short range. Of a long one, the ends and the sizes around each power of two. */
static void fill_ladder(ladder *to, sf_range range) {
  add_rung(to, range, to->typical);
  bool is_short = range.min >= 0 && range.max - range.min < MOST_RUNGS;
  for (int64_t i = 0; is_short && i <= range.max - range.min; i++)
    add_rung(to, range, range.min + i);
  if (range.min != SF_NO_MIN) add_rung(to, range, range.min);
  if (range.max != SF_NO_MAX) add_rung(to, range, range.max);
  for (int64_t power = 1; power <= INT32_MAX; power *= 2) {
    const int64_t near[] = {power, power + 1, power + power / 2, power * 2 - 1};
    for (int i = 0; i < SF_COUNT(near); i++) add_rung(to, range, near[i]);
  }
  if (!to->count) to->rungs[to->count++] = to->typical;
}

static void mark_strides(survey *work, bool are_strides) {
  const sf_graph *graph = work->run.program->graph;
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    for (int axis = 0; sf_is_stored(node) && axis < node->rank; axis++) {
      sf_sym size = (are_strides ? node->memory.strides : node->sizes)[axis];
      if (sf_sym_is_symbol(graph->env, size))
        work->ladders[sf_sym_symbol_position(graph->env, size)].is_stride = are_strides;
    }
  }
}

static void make_ladders(survey *work) {
  sf_env *env = work->env;
  work->ladders = SF_NEW(&work->arena, ladder, work->symbol_count);
  mark_strides(work, true);
  mark_strides(work, false);
  for (int i = 0; i < work->symbol_count; i++) {
    ladder *own = &work->ladders[i];
    sf_sym symbol = sf_env_symbol(env, i).symbol;
    own->typical = sf_sym_estimate(env, symbol);
    own->leader = own->is_stride ? i : 0;
    while (own->leader < i && (work->ladders[own->leader].leader != own->leader ||
                               work->ladders[own->leader].is_stride ||
                               !sf_sym_equal(env, symbol, sf_env_symbol(env, own->leader).symbol)))
      own->leader++;
    if (own->leader != i || own->is_stride) continue;
    own->rungs = SF_NEW(&work->arena, int64_t, MOST_RUNGS);
    fill_ladder(own, sf_sym_range(env, symbol));
  }
}

static uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

/* Trial 0 has the typical sizes. With `in_turn`, the trials count through every combination. */
static void choose_sizes(survey *work, uint64_t trial, bool in_turn) {
  int64_t *slots = work->run.slots;
  for (int i = 0; i < work->symbol_count; i++) {
    const ladder *own = &work->ladders[i];
    slots[i] = own->leader == i ? own->typical : slots[own->leader];
    if (!own->count) continue;
    slots[i] = own->rungs[trial % (uint64_t)own->count];
    trial = in_turn ? trial / (uint64_t)own->count : scrambled(trial);
  }
}

/* Gives row-major values to the strides that are left open. False if there are none. */
static bool make_dense(survey *work) {
  bool changes = false;
  const sf_program *program = work->run.program;
  int64_t *slots = work->run.slots;
  for (int id = 1; id < program->plan.buffers.count; id++) {
    const sf_window *buffer = &program->buffers[id];
    uint64_t inner = 1;
    for (int axis = buffer->rank - 1; axis >= 0; axis--) {
      int slot = buffer->strides[axis];
      if (slot >= 0 && slot < work->symbol_count && work->ladders[slot].is_stride) {
        slots[slot] = (int64_t)inner;
        changes = true;
      }
      if (buffer->sizes[axis] >= 0) inner *= (uint64_t)slots[buffer->sizes[axis]];
    }
  }
  return changes;
}

/* Works out the other slots, and tells whether a call could have these symbols. */
static bool is_possible(survey *work) {
  const sf_program *program = work->run.program;
  memcpy(work->test_values, work->run.slots, sizeof(int64_t) * (size_t)work->symbol_count);
  bool holds = sf_sym_code_run(work->tests, work->test_values, 0, sf_sym_code_size(work->tests));
  for (int i = 0; holds && i < sf_env_condition_count(program->graph->env); i++)
    holds = work->test_values[work->test_slots[i]] != 0;
  return holds &&
         sf_sym_code_run(program->code, work->run.slots, 0, sf_sym_code_size(program->code));
}

static void add_candidate(survey *work, sf_family *family, const sf_class *class, int64_t hits) {
  candidate key = {.family = family, .hits = hits};
  memcpy(&key.class, class, sf_class_bytes(family->kernel));
  size_t bytes = offsetof(candidate, class) + sf_class_bytes(family->kernel);
  const int64_t *known = sf_map_get(&work->seen, &key, bytes);
  if (known && work->candidates.items) {
    work->candidates.items[*known].hits += hits;
    return;
  }
  int position = SF_PUSH(&work->arena, work->candidates, key);
  sf_map_put(&work->seen, &work->arena, &key, bytes, position);
}

/* Empty tensors, which take no time, are left to the general variant. */
static void classify_steps(survey *work, int64_t hits) {
  const sf_program *program = work->run.program;
  for (int i = 0; i < program->steps.count; i++) {
    const sf_run_step *step = &program->steps.items[i];
    if (!step->family) continue;
    double elements = 1;
    for (int axis = 0; axis < step->family->kernel->axis_count; axis++)
      elements *= (double)sf_max(work->run.slots[step->extents[axis]], 0);
    sf_geometry geometry;
    sf_class class;
    if (elements > 0 && elements <= most_elements &&
        sf_classify_step(&work->run, step, &geometry, &class))
      add_candidate(work, step->family, &class, hits);
  }
}

static void try_sizes(survey *work) {
  const sf_program *program = work->run.program;
  int64_t most = sf_max(MOST_STEP_TRIALS / sf_max(program->steps.count, 1), FEWEST_TRIALS);
  int64_t combinations = 1;
  for (int i = 0; i < work->symbol_count && combinations <= most; i++)
    combinations *= sf_max(work->ladders[i].count, 1);
  for (int64_t trial = 0; trial < sf_min(combinations, most); trial++) {
    int64_t hits = trial ? 1 : MOST_STEP_TRIALS;
    choose_sizes(work, (uint64_t)trial, combinations <= most);
    if (!is_possible(work)) continue;
    classify_steps(work, hits);
    if (make_dense(work) && is_possible(work)) classify_steps(work, hits);
  }
}

static sf_status find_candidates(survey *work, bool tries_sizes) {
  sf_program *program = work->run.program;
  sf_env *env = work->env;
  sf_arena *arena = &work->arena;
  for (int i = 0; i < program->families.count; i++) {
    sf_class class;
    sf_general_class(program->families.items[i]->kernel, program->machine, &class);
    add_candidate(work, program->families.items[i], &class, INT64_MAX / 2);
  }
  if (!tries_sizes) return SF_OK;
  work->symbol_count = sf_env_symbol_count(env);
  work->run.arguments = SF_NEW(arena, sf_datum, program->graph->parameters.count);
  work->run.slots = SF_NEW(arena, int64_t, sf_sym_code_size(program->code));
  work->run.blocks = SF_NEW(arena, sf_memory_block, program->plan.buffers.count);
  work->run.workers = sf_workers_of(program);
  work->tests = sf_sym_code_create(arena, env);
  work->test_slots = SF_NEW(arena, int, sf_env_condition_count(env));
  for (int i = 0; i < sf_env_condition_count(env); i++)
    work->test_slots[i] = sf_sym_code_slot(work->tests, sf_env_condition(env, i).condition);
  work->test_values = SF_NEW(arena, int64_t, sf_sym_code_size(work->tests));
  make_ladders(work);
  try_sizes(work);
  return SF_OK;
}

static int by_family_and_hits(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  if (a->family != b->family) return (uintptr_t)a->family < (uintptr_t)b->family ? -1 : 1;
  if (a->hits != b->hits) return a->hits > b->hits ? -1 : 1;
  return memcmp(&a->class, &b->class, sizeof a->class);
}

static sf_status build_some(const sf_machine *machine, const candidate *wanted, int count,
                            sf_error *err) {
  sf_draft *room = sf_heap_alloc(sizeof *room * (size_t)count), *drafts[BUILT_TOGETHER];
  if (!room) return sf_out_of_memory(err);
  sf_status status = SF_OK;
  for (int i = 0; i < count && status == SF_OK; i++)
    status =
        sf_draft_variant(drafts[i] = &room[i], wanted[i].family, machine, &wanted[i].class, err);
  if (status == SF_OK) status = sf_build_drafts(machine, drafts, count, err);
  for (int i = 0; i < count; i++) sf_discard_draft(&room[i]);
  free(room);
  return status;
}

static sf_status build_candidates(survey *work, sf_error *err) {
  sf_program *program = work->run.program;
  candidate *all = work->candidates.items;
  if (!all) return SF_OK;
  qsort(all, (size_t)work->candidates.count, sizeof *all, by_family_and_hits);
  const sf_family *family = NULL;
  int count = 0;
  for (int i = 0, place = 0; i < work->candidates.count; i++) {
    place = all[i].family == family ? place + 1 : 0;
    family = all[i].family;
    if (place <= MOST_VARIANTS && !sf_find_variant(family, &all[i].class)) all[count++] = all[i];
  }
  for (int first = 0; first < count; first += BUILT_TOGETHER)
    SF_TRY(
        build_some(program->machine, all + first, (int)sf_min(count - first, BUILT_TOGETHER), err));
  for (int i = 0; i < program->families.count; i++) {
    sf_family *built = program->families.items[i];
    sf_class class;
    sf_general_class(built->kernel, program->machine, &class);
    built->general = sf_find_variant(built, &class);
  }
  return SF_OK;
}

static sf_status rescued_search(survey *work, bool tries_sizes, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, find_candidates(work, tries_sizes), sf_out_of_memory(err));
  return status;
}

static sf_status precompile(sf_program *program, bool tries_sizes, sf_error *err) {
  survey work = {.run.program = program, .env = sf_env_clone(program->graph->env)};
  if (!work.env) return sf_out_of_memory(err);
  sf_status status = rescued_search(&work, tries_sizes, err);
  if (status == SF_OK) status = build_candidates(&work, err);
  sf_arena_free(&work.arena);
  sf_env_release(work.env);
  return status;
}

sf_status sf_precompile(sf_program *program, sf_error *err) {
  if (!program) return sf_fail(err, SF_ERR_INVALID, "sf_precompile got NULL. Pass a program.");
  SF_TRY(precompile(program, true, err));
  return program->careful ? precompile(program->careful, false, err) : SF_OK;
}
