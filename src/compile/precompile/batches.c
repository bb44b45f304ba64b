/* A call that serves a few sequences on a GPU will be followed by other batches. Their variants are
 * built together with its own. */
#include "compile/precompile/survey.h"
#include "runtime/generated.h"

enum { MOST_SERVED = 64, FEWEST_SERVING_MATMULS = 12 };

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
static bool vary(sf_survey *work, const sf_running *call, int leader, int64_t value) {
  for (int i = 0; i < work->symbol_count; i++)
    work->run.slots[i] = work->symbols[i].leader == leader ? value : call->slots[i];
  sf_range range = sf_sym_range(work->env, sf_env_symbol(work->env, leader).symbol);
  return value >= range.min && value <= range.max && sf_could_be_called(work);
}

/* The batch is the first symbol that the matmuls have as many rows as. */
static void try_batches(sf_survey *work, const sf_running *call) {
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
      sf_add_classes(work, 1);
    }
  }
}

typedef struct {
  const sf_running *call;
  const sf_wanted_variant *needed;
  int count;
} request;

static void find_for_batches(sf_survey *work, const void *context) {
  const request *asked = context;
  for (int i = 0; i < asked->count; i++)
    sf_add_candidate(work, asked->needed[i].family, &asked->needed[i].class, SF_REQUIRED_HITS);
  try_batches(work, asked->call);
}

sf_status sf_provide_for_batches(const sf_running *call, const sf_wanted_variant *needed, int count,
                                 sf_error *err) {
  sf_survey work = {.run = {.program = call->program, .image = call->image}};
  return sf_carry_out_survey(&work, find_for_batches, &(request){call, needed, count}, err);
}
