/* One run of a program: bind the sizes, then at each step allocate, launch or call, and release. */
#include "base/scalar.h"
#include "runtime/call.h"
#include "runtime/program.h"

#include <stdlib.h>

enum { WORDS_ON_STACK = 1024, FAULT_WORDS = 4 };

/* Writes only the axes that the window has: this is on the path of every call. */
static void describe(const sf_running *run, const sf_window *window, sf_tensor *out) {
  out->data = out->owner = NULL;
  out->dtype = window->dtype;
  out->device = run->program->options.device;
  out->rank = window->rank;
  for (int axis = 0; axis < window->rank; axis++) {
    out->sizes[axis] = window->sizes[axis] < 0 ? -1 : run->slots[window->sizes[axis]];
    out->strides[axis] = window->strides[axis] < 0 ? -1 : run->slots[window->strides[axis]];
  }
}

static void *moved(void *data, int64_t elements, sf_dtype dtype) {
  return data ? (char *)data + elements * sf_dtype_bytes(dtype) : NULL;
}

static void locate(const sf_running *run, const sf_window *window, sf_tensor *out) {
  describe(run, window, out);
  out->data = moved(run->blocks[window->buffer].data, run->slots[window->offset], window->dtype);
  out->owner = run->blocks[window->buffer].owner;
}

static sf_status allocate(const sf_running *run, int buffer, sf_error *err) {
  sf_tensor tensor;
  describe(run, &run->program->buffers[buffer], &tensor);
  SF_TRY(run->host->allocate(run->host->context, &tensor, err));
  run->blocks[buffer] = (sf_memory_block){tensor.data, tensor.owner, true};
  return SF_OK;
}

static void release(const sf_running *run, int buffer) {
  if (run->blocks[buffer].is_held)
    run->host->release(run->host->context, run->blocks[buffer].owner);
  run->blocks[buffer].is_held = false;
}

static sf_status read_item(const sf_running *run, const sf_run_step *step, sf_error *err) {
  sf_tensor item;
  int64_t bits = 0;
  locate(run, step->operands, &item);
  sf_set_blocking(run, true);
  sf_status status = sf_read_memory(run->program->machine, run->host->stream, &bits, item.data,
                                    (size_t)sf_dtype_bytes(item.dtype), err);
  sf_set_blocking(run, false);
  SF_TRY(sf_take_fault(run, err));
  SF_TRY(status);
  return sf_bind_item(run->program->binder, step->stage, sf_scalar_load(&bits, item.dtype).integer,
                      run->slots, err);
}

static sf_status check_results(const sf_running *run, const sf_run_step *step,
                               const sf_call_spec *call, const sf_tensor *results, sf_error *err) {
  if (step->stage)
    SF_TRY(sf_bind_results(run->program->binder, step->stage, results, run->slots, err));
  for (int i = 0; i < call->result_count; i++) {
    sf_tensor declared;
    describe(run, &step->results[i], &declared);
    SF_TRY(sf_check_result(call, i, &declared, &results[i], err));
  }
  return SF_OK;
}

static sf_status make_call(const sf_running *run, const sf_run_step *step, const sf_node *node,
                           sf_tensor *operands, sf_error *err) {
  const sf_call_spec *call = node->call;
  sf_tensor *results = operands + node->operand_count;
  int64_t *sizes = (int64_t *)(operands + run->program->most_tensors);
  for (int i = 0; i < node->operand_count; i++) locate(run, &step->operands[i], &operands[i]);
  for (int i = 0; i < call->size_count; i++) sizes[i] = run->slots[step->sizes[i]];
  for (int i = 0; i < call->result_count; i++) describe(run, &step->described[i], &results[i]);
  if (node->library_call)
    SF_TRY(sf_call_library(run->host, node->library_call, operands, results, err));
  else
    SF_TRY(sf_call_host(run->host, call->token, node->operand_count, operands, call->size_count,
                        sizes, call->result_count, results, err));
  sf_status status = check_results(run, step, call, results, err);
  for (int i = 0; i < call->result_count; i++) {
    if (step->results[i].buffer)
      run->blocks[step->results[i].buffer] =
          (sf_memory_block){results[i].data, results[i].owner, true};
    else
      run->host->release(run->host->context, results[i].owner);
  }
  return status;
}

static sf_status run_step(const sf_running *run, int number, sf_tensor *room, sf_error *err) {
  const sf_program *program = run->program;
  const sf_run_step *step = &program->steps.items[number];
  const sf_node *node = sf_node_of(program->graph, step->planned->node);
  for (int i = 0; i < step->allocated.count; i++)
    SF_TRY(allocate(run, step->allocated.items[i], err));
  if (step->family)
    SF_TRY(sf_run_kernels(run, number, err));
  else
    SF_TRY(node->op == SF_OP_ITEM ? read_item(run, step, err)
                                  : make_call(run, step, node, room, err));
  for (int i = 0; i < step->released.count; i++) {
    int buffer = step->released.items[i];
    release(run, buffer);
    if (program->arguments[buffer] >= 0 && run->host->finished)
      run->host->finished(run->host->context, program->arguments[buffer]);
  }
  return SF_OK;
}

static sf_status make_result(const sf_running *run, int position, sf_datum *results,
                             sf_error *err) {
  const sf_program *program = run->program;
  const sf_outcome *outcome = &program->graph->outcomes.items[position];
  const sf_window *window = &program->outputs[position];
  sf_datum *result = &results[position];
  result->kind = outcome->kind == SF_OUT_SIZE ? SF_DATUM_INTEGER : SF_DATUM_TENSOR;
  result->scalar.integer = run->slots[window->offset];
  if (outcome->kind == SF_OUT_SIZE) return SF_OK;
  locate(run, window, &result->tensor);
  sf_tensor whole;
  const sf_tensor *base = &whole;
  if (outcome->kind != SF_OUT_TENSOR) {
    base = &(outcome->kind == SF_OUT_INPUT_VIEW ? run->arguments : results)[outcome->base].tensor;
    result->tensor.dtype = base->dtype;
    result->tensor.data = moved(base->data, run->slots[window->offset], base->dtype);
  } else if (program->plan.buffers.items[window->buffer].node.id == outcome->value.id) {
    run->blocks[window->buffer].is_held = false;
    return SF_OK;
  } else {
    locate(run, &program->buffers[window->buffer], &whole);
  }
  if (!run->host->view)
    return sf_fail(err, SF_ERR_HOST, "an output is a view, but the host has no `view` function");
  return run->host->view(run->host->context, base, &result->tensor, err);
}

static sf_status make_results(const sf_running *run, sf_datum *results, sf_error *err) {
  for (int made = 0; made < run->program->graph->outcomes.count; made++) {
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
  const sf_program *program = run->program;
  for (int id = 0; id < program->plan.buffers.count; id++) {
    const sf_tensor *given =
        program->arguments[id] < 0 ? NULL : &run->arguments[program->arguments[id]].tensor;
    run->blocks[id] =
        given ? (sf_memory_block){given->data, given->owner, false} : (sf_memory_block){0};
  }
}

sf_status sf_start_dry_run(sf_arena *arena, sf_program *program, int argument_count,
                           const sf_datum *arguments, sf_running *out_run, sf_error *err) {
  *out_run = (sf_running){.program = program,
                          .arguments = arguments,
                          .slots = SF_NEW(arena, int64_t, sf_sym_code_size(program->code)),
                          .blocks = SF_NEW(arena, sf_memory_block, program->plan.buffers.count),
                          .workers = sf_workers_of(program)};
  SF_TRY(sf_bind_arguments(program->binder, program->options.device, argument_count, arguments,
                           out_run->slots, err));
  take_arguments(out_run);
  return SF_OK;
}

static sf_status run_bound(sf_running *run, sf_tensor *room, sf_datum *results, sf_error *err) {
  const sf_program *program = run->program;
  take_arguments(run);
  if (program->machine->device.kind == SF_DEVICE_CUDA)
    SF_TRY(sf_fault_record(program->machine, &run->faults, err));
  sf_status status = sf_take_fault(run, err);
  for (int step = 0; step < program->steps.count && status == SF_OK; step++)
    status = run_step(run, step, room, err);
  if (status == SF_OK) status = make_results(run, results, err);
  for (int id = 1; id < program->plan.buffers.count; id++) release(run, id);
  return status;
}

sf_status sf_run(sf_program *program, const sf_host *host, int argument_count,
                 const sf_datum *arguments, sf_datum *results, sf_error *err) {
  if (!program || (argument_count && !arguments) || (program->graph->outcomes.count && !results))
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_run got NULL. Pass a program, its arguments and room for its results.");
  size_t slot_count = (size_t)sf_sym_code_size(program->code),
         buffers = (size_t)program->plan.buffers.count;
  size_t bytes = sizeof(int64_t) * (slot_count + (size_t)program->most_sizes) +
                 sizeof(sf_memory_block) * buffers +
                 sizeof(sf_tensor) * (size_t)program->most_tensors;
  int64_t on_stack[WORDS_ON_STACK], faults[FAULT_WORDS] = {0};
  int64_t *slots = bytes <= sizeof on_stack ? memset(on_stack, 0, bytes) : sf_heap_alloc(bytes);
  if (!slots) return sf_out_of_memory(err);
  sf_running run = {program, host ? host : sf_default_host(),         arguments,
                    slots,   (sf_memory_block *)(slots + slot_count), sf_workers_of(program),
                    faults};
  bool overlaps = false;
  sf_status status = sf_bind_arguments(program->binder, program->options.device, argument_count,
                                       arguments, slots, err);
  if (status == SF_OK && program->careful)
    status = sf_find_overlap(program, arguments, &overlaps, err);
  if (status == SF_OK)
    status = overlaps ? sf_run(program->careful, host, argument_count, arguments, results, err)
                      : run_bound(&run, (sf_tensor *)(run.blocks + buffers), results, err);
  if (slots != on_stack) free(slots);
  return status;
}
