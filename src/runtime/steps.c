/* One step of a run: allocate, launch or call, and release. */
#include "base/scalar.h"
#include "runtime/attention/attention.h"
#include "runtime/buffers.h"
#include "runtime/call.h"
#include "runtime/generated.h"
#include "runtime/replay.h"
#include "runtime/sorting/sorting.h"

static sf_status read_item(const sf_running *run, const sf_image_step *step, sf_error *err) {
  sf_tensor item;
  int64_t bits = 0;
  sf_locate_tensor(run, step->operands, &item);
  sf_set_blocking(run, true);
  sf_status status = sf_read_memory(run->program->machine, run->host->stream, &bits, item.data,
                                    (size_t)sf_dtype_bytes(item.dtype), err);
  sf_set_blocking(run, false);
  SF_TRY(sf_take_fault(run, err));
  SF_TRY(status);
  return sf_bind_item(run->image->binder, step->stage, sf_scalar_load(&bits, item.dtype).integer,
                      run->slots, err);
}

static sf_status check_results(const sf_running *run, const sf_image_step *step,
                               const sf_tensor *results, sf_error *err) {
  if (step->stage)
    SF_TRY(sf_bind_results(run->image->binder, step->stage, results, run->slots, err));
  for (int i = 0; i < step->result_count; i++) {
    sf_tensor declared;
    sf_describe_tensor(run, &step->results[i], &declared);
    SF_TRY(sf_check_result(step->name, i, &declared, &results[i], err));
  }
  return SF_OK;
}

static sf_status make_call(const sf_running *run, const sf_image_step *step, sf_tensor *operands,
                           sf_error *err) {
  sf_tensor *results = operands + step->operand_count;
  int64_t *sizes = (int64_t *)(operands + run->image->most_tensors);
  for (int i = 0; i < step->operand_count; i++)
    sf_locate_tensor(run, &step->operands[i], &operands[i]);
  for (int i = 0; i < step->size_count; i++) sizes[i] = run->slots[step->sizes[i]];
  for (int i = 0; i < step->result_count; i++)
    sf_describe_tensor(run, &step->described[i], &results[i]);
  if (step->kind == SF_RUN_PRODUCT)
    SF_TRY(sf_call_library(run->host, &step->product, operands, results, err));
  else
    SF_TRY(sf_call_host(run->host, step->token, step->operand_count, operands, step->size_count,
                        sizes, step->result_count, results, err));
  sf_status status = check_results(run, step, results, err);
  for (int i = 0; i < step->result_count; i++) {
    sf_release_buffer(run, step->results[i].buffer);
    if (step->results[i].buffer)
      run->blocks[step->results[i].buffer] =
          (sf_memory_block){results[i].data, results[i].owner, true};
    else
      run->host->release(run->host->context, results[i].owner);
  }
  return status;
}

static sf_status run_by_itself(const sf_running *run, int number, sf_tensor *room,
                               sf_recorded_step *out_done, sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  *out_done = (sf_recorded_step){.steps = 1, .stored = step->kind == SF_RUN_KERNELS};
  if (step->kind == SF_RUN_KERNELS) {
    SF_TRY(sf_start_together(run, step, 1, 1, err));
    return sf_run_kernels(run, number, err);
  }
  if (sf_lacks_library(step)) return SF_OK; /* it is empty */
  SF_TRY(sf_close_piece(run, err));
  return step->kind == SF_RUN_ITEM ? read_item(run, step, err) : make_call(run, step, room, err);
}

static __attribute__((noinline)) sf_status run_matmul(const sf_running *run, int number,
                                                      sf_tensor *room, sf_recorded_step *out_done,
                                                      sf_error *err) {
  sf_matmul_choice choice;
  sf_choose_matmul(run, number, &choice);
  if (!choice.epilogue) return run_by_itself(run, number, room, out_done, err);
  *out_done = (sf_recorded_step){.steps = choice.steps, .stored = choice.stored};
  SF_TRY(
      sf_start_together(run, &run->image->steps.items[number], choice.steps, choice.stored, err));
  return sf_run_generated(run, number, &choice, err);
}

/* Strides that are left to a library are bound as if it had chosen them. */
static sf_status bind_open_strides(const sf_running *run, const sf_image_step *step,
                                   const sf_attention_choice *choice, sf_error *err) {
  sf_tensor output;
  sf_describe_tensor(run, step->described, &output);
  sf_close_strides(&choice->call, &output);
  return check_results(run, step, &output, err);
}

static __attribute__((noinline)) sf_status run_attention(const sf_running *run, int number,
                                                         sf_tensor *room,
                                                         sf_recorded_step *out_done,
                                                         sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  sf_attention_choice choice;
  if (!sf_choose_attention(run, step, &choice))
    return run_by_itself(run, number, room, out_done, err);
  *out_done = (sf_recorded_step){.steps = 1, .stored = 1};
  if (step->stage) {
    SF_TRY(sf_close_piece(run, err));
    SF_TRY(bind_open_strides(run, step, &choice, err));
  }
  SF_TRY(sf_start_together(run, step, 1, 1, err));
  for (int i = 0; i < step->result_count; i++) {
    int buffer = step->results[i].buffer;
    room[i] = (sf_tensor){0};
    if (buffer) sf_locate_tensor(run, &run->image->buffers.items[buffer].whole, &room[i]);
  }
  return sf_run_attention(run, number, &choice, room, err);
}

static __attribute__((noinline)) sf_status run_sort(const sf_running *run, int number,
                                                    sf_tensor *room, sf_recorded_step *out_done,
                                                    sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[number];
  if (!sf_generates_sort(run, step)) return run_by_itself(run, number, room, out_done, err);
  *out_done = (sf_recorded_step){.steps = 1, .stored = 1};
  SF_TRY(sf_start_together(run, step, 1, 1, err));
  return sf_run_sort(run, number, err);
}

sf_status sf_run_step(const sf_running *run, int *number, sf_tensor *room, sf_error *err) {
  const sf_image_step *step = &run->image->steps.items[*number];
  sf_piece *piece = run->piece;
  SF_TRY(sf_start_step(run, step, err));
  if (piece && (step->kind == SF_RUN_KERNELS || step->kind == SF_RUN_PRODUCT)) {
    if (!sf_is_open(piece)) SF_TRY(sf_open_piece(run, *number, err));
    SF_TRY(sf_start_as_recorded(run, step, err));
    if (sf_repeat_step(run)) return *number = piece->end, SF_OK;
  }
  sf_recorded_step done;
  SF_TRY(step->has_score         ? run_attention(run, *number, room, &done, err)
         : sf_is_sort(step)      ? run_sort(run, *number, room, &done, err)
         : sf_may_generate(step) ? run_matmul(run, *number, room, &done, err)
                                 : run_by_itself(run, *number, room, &done, err));
  *number += done.steps;
  if (sf_is_open(piece)) return sf_note_step(run, done.steps, done.stored, err);
  for (int i = 0; i < done.steps; i++) sf_end_step(run, step + i);
  return SF_OK;
}
