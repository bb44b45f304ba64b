/* Building a program's variants ahead of its calls.
 *
 * Classes turn on sizes, strides and addresses in ways that only the schedulers know. So this tries
 * sizes from all over the declared bounds and builds the classes that they fall in. It also builds
 * each kernel's general variant, which from then on serves whatever was not foreseen. */
#include "compile/compilation.h"
#include "compile/variant.h"
#include "kernel/classes/classes.h"
#include "runtime/attention/attention.h"
#include "runtime/generated.h"

#include <stdlib.h>

enum {
  MOST_SAMPLES = 320,
  FEWEST_TRIALS = 1 << 10,
  MOST_STEP_TRIALS = 1 << 18,
  MOST_VARIANTS = 96, /* of one kernel */
  BUILT_TOGETHER = 64,
  MOST_SERVED = 64,
  FEWEST_SERVING_MATMULS = 12
};
static const int64_t general_hits = INT64_C(1) << 40; /* more than any other class can have */
static const double most_elements = 0x1p34;

/* The values to try for a symbol, unless it equals an earlier one or is a stride. */
typedef struct {
  int leader;
  bool is_stride;
  int count;
  int64_t typical, *values;
} symbol_samples;

typedef struct {
  sf_wanted_variant variant;
  int64_t hits;
} candidate;

typedef struct {
  sf_arena arena;
  sf_running run;
  const sf_graph *graph;
  int weight_count;
  const sf_bound_weight *weights;
  const sf_running *call;          /* whose other batches are wanted; or NULL for all sizes */
  const sf_wanted_variant *needed; /* by that call */
  int needed_count;
  sf_env *env; /* a copy, since proofs change it and the program may be running */
  symbol_samples *symbols;
  int symbol_count;
  sf_sym_code *tests; /* the checks and guards, over the same symbols */
  int *test_slots;
  int64_t *test_values;
  sf_map seen;
  SF_LIST(candidate) candidates;
} survey;

static void add_sample(symbol_samples *to, sf_range range, int64_t value) {
  bool is_new = value >= range.min && value <= range.max && to->count < MOST_SAMPLES;
  for (int i = 0; i < to->count && is_new; i++) is_new = to->values[i] != value;
  if (is_new) to->values[to->count++] = value;
}

/* Every value of a short range. Of a long one, the ends and the sizes around each power of two. */
static void choose_samples(symbol_samples *to, sf_range range) {
  add_sample(to, range, to->typical);
  bool is_short = range.min >= 0 && range.max - range.min < MOST_SAMPLES;
  for (int64_t i = 0; is_short && i <= range.max - range.min; i++)
    add_sample(to, range, range.min + i);
  if (range.min != SF_NO_MIN) add_sample(to, range, range.min);
  if (range.max != SF_NO_MAX) add_sample(to, range, range.max);
  for (int64_t power = 1; power <= INT32_MAX; power *= 2) {
    const int64_t near[] = {power, power + 1, power + power / 2, power * 2 - 1};
    for (int i = 0; i < SF_COUNT(near); i++) add_sample(to, range, near[i]);
  }
  if (!to->count) to->values[to->count++] = to->typical;
}

static void mark_strides(survey *work, bool are_strides) {
  const sf_graph *graph = work->graph;
  for (int i = 1; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    for (int axis = 0; sf_is_stored(node) && axis < node->rank; axis++) {
      sf_sym size = (are_strides ? node->memory.strides : node->sizes)[axis];
      if (sf_sym_is_symbol(graph->env, size))
        work->symbols[sf_sym_symbol_position(graph->env, size)].is_stride = are_strides;
    }
  }
}

/* The range of a symbol, which is one value if it is the size of a weight. */
static sf_range range_of(const survey *work, sf_sym symbol) {
  for (const sf_bound_weight *weight = work->weights; weight < work->weights + work->weight_count;
       weight++) {
    const sf_sym *sizes =
        sf_value_sizes(work->graph, work->graph->parameters.items[weight->argument].value);
    for (int axis = 0; axis < weight->tensor.rank; axis++)
      if (sf_sym_same(sizes[axis], symbol))
        return (sf_range){weight->tensor.sizes[axis], weight->tensor.sizes[axis]};
  }
  return sf_sym_range(work->env, symbol);
}

static void sample_symbols(survey *work) {
  sf_env *env = work->env;
  work->symbols = SF_NEW(&work->arena, symbol_samples, work->symbol_count);
  mark_strides(work, true);
  mark_strides(work, false);
  for (int i = 0; i < work->symbol_count; i++) {
    symbol_samples *own = &work->symbols[i];
    sf_sym symbol = sf_env_symbol(env, i).symbol;
    own->typical = sf_sym_estimate(env, symbol);
    own->leader = own->is_stride ? i : 0;
    while (own->leader < i && (work->symbols[own->leader].leader != own->leader ||
                               work->symbols[own->leader].is_stride ||
                               !sf_sym_equal(env, symbol, sf_env_symbol(env, own->leader).symbol)))
      own->leader++;
    if (own->leader != i || own->is_stride) continue;
    own->values = SF_NEW(&work->arena, int64_t, MOST_SAMPLES);
    choose_samples(own, range_of(work, symbol));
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
    const symbol_samples *own = &work->symbols[i];
    slots[i] = own->leader == i ? own->typical : slots[own->leader];
    if (!own->count) continue;
    slots[i] = own->values[trial % (uint64_t)own->count];
    trial = in_turn ? trial / (uint64_t)own->count : scrambled(trial);
  }
}

/* Gives row-major values to the strides that are left open. False if there are none. */
static bool make_dense(survey *work) {
  bool changes = false;
  const sf_image *image = work->run.image;
  int64_t *slots = work->run.slots;
  for (int id = 1; id < image->buffers.count; id++) {
    const sf_tensor_slots *buffer = &image->buffers.items[id].whole;
    uint64_t inner = 1;
    for (int axis = buffer->rank - 1; axis >= 0; axis--) {
      int slot = buffer->strides[axis];
      if (slot >= 0 && slot < work->symbol_count && work->symbols[slot].is_stride) {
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
  const sf_image *image = work->run.image;
  memcpy(work->test_values, work->run.slots, sizeof(int64_t) * (size_t)work->symbol_count);
  bool holds = sf_sym_code_run(work->tests, work->test_values, 0, sf_sym_code_size(work->tests));
  for (int i = 0; holds && i < sf_env_condition_count(work->graph->env); i++)
    holds = work->test_values[work->test_slots[i]] != 0;
  return holds && sf_sym_code_run(image->binder->code, work->run.slots, 0,
                                  sf_sym_code_size(image->binder->code));
}

static void add_candidate(survey *work, sf_family *family, const sf_class *class, int64_t hits) {
  candidate key = {.variant.family = family, .hits = hits};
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

static double count_elements(const survey *work, const sf_image_step *step) {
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
static void classify_steps(survey *work, int64_t hits) {
  const sf_image *image = work->run.image;
  for (int i = 0; i < image->steps.count;) {
    double elements = count_elements(work, &image->steps.items[i]);
    sf_wanted_variant wanted;
    if (elements == 0 || elements > most_elements)
      i++;
    else if (sf_foresee_variant(&work->run, &i, &wanted, (int64_t[2]){0}))
      add_candidate(work, wanted.family, &wanted.class, hits);
  }
}

/* A matmul that has a library needs no general variant. */
static void add_general_candidates(survey *work) {
  const sf_image *image = work->run.image;
  for (int i = 0; i < image->steps.count; i++) {
    const sf_image_step *step = &image->steps.items[i];
    sf_class class;
    if (step->kind == SF_RUN_KERNELS) {
      sf_general_class(sf_family_of(image, step)->kernel, work->run.program->machine, &class);
    } else if (sf_lacks_library(step) && step->has_score) {
      sf_general_attention_class(work->run.program->machine, sf_family_of(image, step)->score,
                                 step->operands->dtype, &class);
    } else if (sf_lacks_library(step)) {
      sf_general_matmul_class(work->run.program, image, step, &class);
      step = &image->epilogues.items[step->alone];
    } else {
      continue;
    }
    add_candidate(work, sf_family_of(image, step), &class, general_hits);
  }
}

static void try_sizes(survey *work) {
  const sf_image *image = work->run.image;
  int64_t most = sf_max(MOST_STEP_TRIALS / sf_max(image->steps.count, 1), FEWEST_TRIALS);
  int64_t combinations = 1;
  for (int i = 0; i < work->symbol_count && combinations <= most; i++)
    combinations *= sf_max(work->symbols[i].count, 1);
  for (int64_t trial = 0; trial < sf_min(combinations, most); trial++) {
    int64_t hits = trial ? 1 : MOST_STEP_TRIALS;
    choose_sizes(work, (uint64_t)trial, combinations <= most);
    if (!is_possible(work)) continue;
    classify_steps(work, hits);
    if (make_dense(work) && is_possible(work)) classify_steps(work, hits);
  }
}

/* A bundle may run on any number of threads. */
static void try_workers(survey *work) {
  static const int counts[] = {1, 2, 4, 16, 96};
  const sf_machine *machine = work->run.program->machine;
  bool is_for_others = machine->name && !machine->is_cuda;
  for (int i = 0; i < (is_for_others ? SF_COUNT(counts) : 1); i++) {
    if (is_for_others) work->run.workers = counts[i];
    try_sizes(work);
  }
}

static void start_survey(survey *work) {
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
  sample_symbols(work);
}

int sf_slot_of_few_rows(const sf_running *call) {
  int rows = -1, count = 0;
  for (int i = 0; i < call->image->steps.count && !call->image->steps.items[i].stage; i++) {
    const sf_image_step *step = &call->image->steps.items[i];
    if (step->kind != SF_RUN_PRODUCT || !sf_may_generate(step) || step->operands->rank != 2)
      continue;
    if (call->slots[step->operands->sizes[0]] > MOST_SERVED) return -1;
    if (!count++) rows = step->operands->sizes[0];
  }
  return count >= FEWEST_SERVING_MATMULS && call->program->machine->is_cuda ? rows : -1;
}

/* The sizes of the call, but for one symbol and those that equal it. */
static bool vary(survey *work, const sf_running *call, int leader, int64_t value) {
  for (int i = 0; i < work->symbol_count; i++)
    work->run.slots[i] = work->symbols[i].leader == leader ? value : call->slots[i];
  sf_range range = sf_sym_range(work->env, sf_env_symbol(work->env, leader).symbol);
  return value >= range.min && value <= range.max && is_possible(work);
}

/* The batch is the first symbol that the matmuls have as many rows as. */
static void try_batches(survey *work, const sf_running *call) {
  int rows = sf_slot_of_few_rows(call);
  work->run.arguments = call->arguments;
  memcpy(work->run.blocks, call->blocks, sizeof *call->blocks * (size_t)call->image->buffers.count);
  bool is_found = false;
  for (int i = 0; i < work->symbol_count && !is_found; i++) {
    if (!work->symbols[i].count || call->slots[i] != call->slots[rows]) continue;
    for (int64_t batch = 1; batch <= MOST_SERVED; batch++) {
      if (batch == call->slots[i] || !vary(work, call, i, batch) || work->run.slots[rows] != batch)
        continue;
      is_found = true;
      classify_steps(work, 1);
    }
  }
}

static int by_family_and_hits(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  if (a->variant.family != b->variant.family)
    return (uintptr_t)a->variant.family < (uintptr_t)b->variant.family ? -1 : 1;
  if (a->hits != b->hits) return a->hits > b->hits ? -1 : 1;
  return memcmp(&a->variant.class, &b->variant.class, sizeof a->variant.class);
}

static sf_status build_candidates(survey *work, sf_error *err) {
  candidate *all = work->candidates.items;
  if (all) qsort(all, (size_t)work->candidates.count, sizeof *all, by_family_and_hits);
  SF_LIST(sf_wanted_variant) wanted = {0};
  for (int i = 0, place = 0; all && i < work->candidates.count; i++) {
    const sf_wanted_variant *own = &all[i].variant;
    place = i && own->family == all[i - 1].variant.family ? place + 1 : 0;
    if ((place <= MOST_VARIANTS || all[i].hits >= general_hits) &&
        !sf_find_variant(own->family, &own->class))
      SF_PUSH(&work->arena, wanted, *own);
  }
  for (int first = 0; first < wanted.count; first += BUILT_TOGETHER)
    SF_TRY(sf_provide_variants(work->run.program->machine, wanted.items + first,
                               (int)sf_min(wanted.count - first, BUILT_TOGETHER), err));
  return SF_OK;
}

static sf_status find_and_build(survey *work, sf_error *err) {
  const sf_image *image = work->run.image;
  start_survey(work);
  for (int i = 0; i < work->needed_count; i++)
    add_candidate(work, work->needed[i].family, &work->needed[i].class, general_hits);
  if (work->call) {
    try_batches(work, work->call);
    return build_candidates(work, err);
  }
  add_general_candidates(work);
  if (image == work->run.program->image) try_workers(work);
  SF_TRY(build_candidates(work, err));
  for (int i = 0; i < image->families.count; i++) image->families.items[i].is_complete = true;
  return SF_OK;
}

static sf_status rescued_build(survey *work, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, find_and_build(work, err), sf_out_of_memory(err));
  return status;
}

static sf_status carry_out(survey *work, sf_error *err) {
  work->graph = sf_compilation_of(work->run.image)->graph;
  work->env = sf_env_clone(work->graph->env);
  sf_status status = work->env ? rescued_build(work, err) : sf_out_of_memory(err);
  sf_arena_free(&work->arena);
  sf_env_release(work->env);
  return status;
}

sf_status sf_provide_for_batches(const sf_running *call, const sf_wanted_variant *needed, int count,
                                 sf_error *err) {
  survey work = {.run = {.program = call->program, .image = call->image},
                 .call = call,
                 .needed = needed,
                 .needed_count = count};
  return carry_out(&work, err);
}

/* A careful twin gets only its general variants. */
sf_status sf_precompile_with(const sf_program *program, int weight_count,
                             const sf_bound_weight *weights, sf_error *err) {
  for (const sf_image *image = program->image; image; image = image->careful) {
    survey work = {.run = {.program = program, .image = image},
                   .weight_count = weight_count,
                   .weights = weights};
    SF_TRY(carry_out(&work, err));
  }
  return SF_OK;
}

sf_status sf_precompile(sf_program *program, sf_error *err) {
  if (!program) return sf_fail(err, SF_ERR_INVALID, "sf_precompile got NULL. Pass a program.");
  return program->add_variants
             ? sf_precompile_with(program, program->weight_count, program->weights, err)
             : SF_OK;
}
