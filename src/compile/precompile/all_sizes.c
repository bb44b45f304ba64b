/* sf_precompile tries sizes from all over the declared bounds. It also builds each kernel's general
 * variant, which from then on serves whatever was not foreseen. */
#include "compile/precompile/survey.h"
#include "kernel/classes/classes.h"
#include "runtime/attention/attention.h"
#include "runtime/generated.h"
#include "runtime/sorting/sorting.h"

enum { FEWEST_TRIALS = 1 << 10, MOST_STEP_TRIALS = 1 << 18 };

static uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

/* Trial 0 has the typical sizes. With `in_turn`, the trials count through every combination. */
static void choose_sizes(sf_survey *work, uint64_t trial, bool in_turn) {
  int64_t *slots = work->run.slots;
  for (int i = 0; i < work->symbol_count; i++) {
    const sf_symbol_samples *own = &work->symbols[i];
    slots[i] = own->leader == i ? own->typical : slots[own->leader];
    if (!own->count) continue;
    slots[i] = own->values[trial % (uint64_t)own->count];
    trial = in_turn ? trial / (uint64_t)own->count : scrambled(trial);
  }
}

/* Gives row-major values to the strides that are left open. False if there are none. */
static bool make_dense(sf_survey *work) {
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

/* A matmul that has a library needs no general variant. */
static void add_general_candidates(sf_survey *work) {
  const sf_image *image = work->run.image;
  for (int i = 0; i < image->steps.count; i++) {
    const sf_image_step *step = &image->steps.items[i];
    sf_class class;
    if (step->kind == SF_RUN_KERNELS) {
      sf_general_class(sf_family_of(image, step)->kernel, work->run.program->machine, &class);
    } else if (sf_is_sort(step)) {
      sf_sort_class(step, &class);
    } else if (sf_lacks_library(step) && step->has_score) {
      sf_general_attention_class(work->run.program->machine, sf_family_of(image, step)->score,
                                 step->operands->dtype, &class);
    } else if (sf_lacks_library(step)) {
      sf_general_matmul_class(work->run.program, image, step, &class);
      step = &image->epilogues.items[step->alone];
    } else {
      continue;
    }
    sf_add_candidate(work, sf_family_of(image, step), &class, SF_REQUIRED_HITS);
  }
}

static void try_sizes(sf_survey *work) {
  const sf_image *image = work->run.image;
  int64_t most = sf_max(MOST_STEP_TRIALS / sf_max(image->steps.count, 1), FEWEST_TRIALS);
  int64_t combinations = 1;
  for (int i = 0; i < work->symbol_count && combinations <= most; i++)
    combinations *= sf_max(work->symbols[i].count, 1);
  for (int64_t trial = 0; trial < sf_min(combinations, most); trial++) {
    int64_t hits = trial ? 1 : MOST_STEP_TRIALS;
    choose_sizes(work, (uint64_t)trial, combinations <= most);
    if (!sf_could_be_called(work)) continue;
    sf_add_classes(work, hits);
    if (make_dense(work) && sf_could_be_called(work)) sf_add_classes(work, hits);
  }
}

/* A bundle may run on any number of threads. */
static void try_workers(sf_survey *work) {
  static const int counts[] = {1, 2, 4, 16, 96};
  const sf_machine *machine = work->run.program->machine;
  bool is_for_others = machine->name && !machine->is_cuda;
  for (int i = 0; i < (is_for_others ? SF_COUNT(counts) : 1); i++) {
    if (is_for_others) work->run.workers = counts[i];
    try_sizes(work);
  }
}

/* A careful twin gets only its general variants. */
static void find_for_all_sizes(sf_survey *work, const void *context) {
  (void)context;
  add_general_candidates(work);
  if (work->run.image == work->run.program->image) try_workers(work);
}

sf_status sf_precompile_with(const sf_program *program, int weight_count,
                             const sf_bound_weight *weights, sf_error *err) {
  for (const sf_image *image = program->image; image; image = image->careful) {
    sf_survey work = {.run = {.program = program, .image = image},
                      .weight_count = weight_count,
                      .weights = weights};
    SF_TRY(sf_carry_out_survey(&work, find_for_all_sizes, NULL, err));
    for (int i = 0; i < image->families.count; i++) image->families.items[i].is_complete = true;
  }
  return SF_OK;
}

sf_status sf_precompile(sf_program *program, sf_error *err) {
  if (!program) return sf_fail(err, SF_ERR_INVALID, "sf_precompile got NULL. Pass a program.");
  return program->add_variants
             ? sf_precompile_with(program, program->weight_count, program->weights, err)
             : SF_OK;
}
