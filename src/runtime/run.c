/* One run of a program: bind the sizes, take the steps, and hand over the results. */
#include "runtime/buffers.h"
#include "runtime/replay.h"

#include <stdlib.h>

enum { WORDS_ON_STACK = 1024, FAULT_WORDS = 4 };

static sf_status make_result(const sf_running *run, int position, sf_datum *results,
                             sf_error *err) {
  const sf_image_output *output = &run->image->outputs.items[position];
  const sf_tensor_slots *view = &output->tensor;
  sf_datum *result = &results[position];
  result->kind = output->kind == SF_RESULT_SIZE ? SF_DATUM_INTEGER : SF_DATUM_TENSOR;
  result->scalar.integer = run->slots[view->offset];
  if (output->kind == SF_RESULT_SIZE) return SF_OK;
  sf_locate_tensor(run, view, &result->tensor);
  if (output->kind == SF_RESULT_BUFFER) {
    run->blocks[view->buffer].is_held = false;
    return SF_OK;
  }
  sf_tensor whole;
  const sf_tensor *base = &whole;
  if (output->kind == SF_RESULT_BUFFER_VIEW) {
    sf_locate_tensor(run, &run->image->buffers.items[view->buffer].whole, &whole);
  } else {
    base = &(output->kind == SF_RESULT_INPUT_VIEW ? run->arguments : results)[output->base].tensor;
    result->tensor.dtype = base->dtype;
    result->tensor.data = sf_moved(base->data, run->slots[view->offset], base->dtype);
  }
  if (!run->host->view)
    return sf_fail(err, SF_ERR_HOST, "an output is a view, but the host has no `view` function");
  return run->host->view(run->host->context, base, &result->tensor, err);
}

static sf_status make_results(const sf_running *run, sf_datum *results, sf_error *err) {
  for (int made = 0; made < run->image->outputs.count; made++) {
    sf_status status = make_result(run, made, results, err);
    if (status == SF_OK) continue;
    for (int i = 0; i <= made; i++) {
      if (i < made && results[i].kind == SF_DATUM_TENSOR)
        run->host->release(run->host->context, results[i].tensor.owner);
      results[i] = (sf_datum){.kind = SF_DATUM_INTEGER};
    }
    return status;
  }
  return SF_OK;
}

static inline void take_arguments(const sf_running *run) {
  for (int id = 0; id < run->image->buffers.count; id++) {
    int argument = run->image->buffers.items[id].argument;
    if (argument < 0) continue;
    const sf_tensor *given = &run->arguments[argument].tensor;
    run->blocks[id] = (sf_memory_block){given->data, given->owner, false};
    if (run->piece) run->piece->inputs = 31 * run->piece->inputs + (uintptr_t)given->data;
  }
}

sf_status sf_start_dry_run(sf_arena *arena, const sf_program *program, const sf_image *image,
                           int argument_count, const sf_datum *arguments, sf_running *out_run,
                           sf_error *err) {
  *out_run = (sf_running){.program = program,
                          .image = image,
                          .arguments = arguments,
                          .slots = SF_NEW(arena, int64_t, sf_sym_code_size(image->binder->code)),
                          .blocks = SF_NEW(arena, sf_memory_block, image->buffers.count),
                          .workers = sf_workers_of(program)};
  SF_TRY(sf_bind_arguments(image->binder, program->machine->device, argument_count, arguments,
                           out_run->slots, err));
  take_arguments(out_run);
  return SF_OK;
}

static sf_status run_bound(sf_running *run, sf_tensor *room, sf_datum *results, sf_error *err) {
  const sf_machine *machine = run->program->machine;
  take_arguments(run);
  if (machine->device.kind == SF_DEVICE_CUDA) run->faults = sf_fault_record(machine);
  sf_status status = sf_take_fault(run, err);
  for (int step = 0; step < run->image->steps.count && status == SF_OK;)
    status = sf_run_step(run, &step, room, err);
  if (run->piece) { /* the steps before a failure are run, as they are without replay */
    sf_status last = sf_close_piece(run, status == SF_OK ? err : NULL);
    if (status == SF_OK) status = last;
    sf_discard_record(run->piece->spare);
  }
  if (status == SF_OK) status = make_results(run, results, err);
  for (int id = 1; id < run->image->buffers.count; id++) sf_release_buffer(run, id);
  return status;
}

static sf_status run_image(sf_program *program, const sf_image *image, const sf_host *host,
                           int argument_count, const sf_datum *arguments, sf_datum *results,
                           sf_error *err) {
  sf_records *records = NULL;
  if (image == program->image) SF_TRY(sf_find_records(program, &records, err));
  sf_piece piece;
  if (records) piece = (sf_piece){.records = records, .steps = image->steps.items};
  size_t slot_count = (size_t)sf_sym_code_size(image->binder->code),
         buffers = (size_t)image->buffers.count;
  size_t bytes = sizeof(int64_t) * (slot_count + (size_t)image->most_sizes) +
                 sizeof(sf_memory_block) * buffers +
                 sizeof(sf_tensor) * (size_t)image->most_tensors;
  int64_t on_stack[WORDS_ON_STACK], faults[FAULT_WORDS] = {0};
  int64_t *slots = bytes <= sizeof on_stack ? memset(on_stack, 0, bytes) : sf_heap_alloc(bytes);
  if (!slots) return sf_out_of_memory(err);
  sf_running run = {.program = program,
                    .image = image,
                    .host = host,
                    .arguments = arguments,
                    .slots = slots,
                    .blocks = (sf_memory_block *)(slots + slot_count),
                    .workers = sf_workers_of(program),
                    .faults = faults,
                    .piece = records ? &piece : NULL};
  bool overlaps = false;
  sf_status status = sf_bind_arguments(image->binder, program->machine->device, argument_count,
                                       arguments, slots, err);
  if (status == SF_OK && image->careful) status = sf_find_overlap(image, arguments, &overlaps, err);
  if (status == SF_OK)
    status = overlaps
                 ? run_image(program, image->careful, host, argument_count, arguments, results, err)
                 : run_bound(&run, (sf_tensor *)(run.blocks + buffers), results, err);
  if (slots != on_stack) free(slots);
  return status;
}

static sf_status run_with_weights(sf_program *program, const sf_host *host, int count,
                                  const sf_datum *arguments, sf_datum *results, sf_error *err) {
  int total = program->image->binder->arguments.count;
  if (count != total - program->weight_count)
    return sf_fail(err, SF_ERR_INVALID,
                   "the program takes %d arguments besides its weights, but was given %d",
                   total - program->weight_count, count);
  sf_datum *all = sf_heap_alloc(sizeof *all * (size_t)total);
  if (!all) return sf_out_of_memory(err);
  for (int i = 0, weights = 0; i < total; i++)
    if (weights < program->weight_count && program->weights[weights].argument == i)
      all[i].tensor = program->weights[weights++].tensor;
    else
      all[i] = arguments[i - weights]; /* NOLINT(clang-analyzer-core.NullDereference) */
  sf_status status = run_image(program, program->image, host, total, all, results, err);
  free(all);
  return status;
}

static sf_status run_case(sf_program *program, const sf_host *host, int count,
                          const sf_datum *arguments, sf_datum *results, sf_error *err) {
  return program->weight_count
             ? run_with_weights(program, host, count, arguments, results, err)
             : run_image(program, program->image, host, count, arguments, results, err);
}

/* If none serves, the error stays that of the first, which is the example's. */
static __attribute__((noinline)) sf_status run_other_cases(sf_program *program, const sf_host *host,
                                                           int count, const sf_datum *arguments,
                                                           sf_datum *results, sf_error *err) {
  sf_error own;
  sf_status status = SF_ERR_GUARD;
  while (status == SF_ERR_GUARD && (program = program->otherwise))
    status = run_case(program, host, count, arguments, results, &own);
  if (err && status != SF_OK && status != SF_ERR_GUARD) *err = own;
  return status;
}

sf_status sf_run(sf_program *program, const sf_host *host, int argument_count,
                 const sf_datum *arguments, sf_datum *results, sf_error *err) {
  if (!program || (argument_count && !arguments) || (program->image->outputs.count && !results))
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_run got NULL. Pass a program, its arguments and room for its results.");
  if (!host) host = sf_default_host();
  SF_TRY(SF_CHECK_SIZE(sf_host, host, err));
  sf_status status = run_case(program, host, argument_count, arguments, results, err);
  return status == SF_ERR_GUARD && program->otherwise
             ? run_other_cases(program, host, argument_count, arguments, results, err)
             : status;
}

void sf_program_destroy(sf_program *program) {
  if (!program) return;
  sf_destroy_records(program->records);
  program->destroy(program);
}
