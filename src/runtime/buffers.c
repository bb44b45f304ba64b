#include "runtime/buffers.h"

#include "runtime/replay.h"

enum { MOST_WIDE_BYTES = 64 << 20 };

/* The caller numbers its arguments without the weights. */
static void report_finished(const sf_running *run, int argument) {
  const sf_program *program = run->program;
  int earlier = 0;
  for (; earlier < program->weight_count && program->weights[earlier].argument <= argument;
       earlier++)
    if (program->weights[earlier].argument == argument) return;
  run->host->finished(run->host->context, argument - earlier);
}

void sf_end_step(const sf_running *run, const sf_image_step *step) {
  for (int i = 0; i < step->released.count; i++) {
    int buffer = step->released.items[i], argument = run->image->buffers.items[buffer].argument;
    sf_release_buffer(run, buffer);
    if (argument >= 0 && run->host->finished) report_finished(run, argument);
  }
}

sf_status sf_close_piece(const sf_running *run, sf_error *err) {
  sf_piece *piece = run->piece;
  if (!sf_is_open(piece)) return SF_OK;
  bool blocks = piece->launches && run->program->machine->device.kind == SF_DEVICE_CPU;
  if (blocks) sf_set_blocking(run, true);
  sf_status status = sf_launch_piece(run, err);
  if (blocks) sf_set_blocking(run, false);
  for (int i = piece->first; i < piece->end; i++) sf_end_step(run, &run->image->steps.items[i]);
  while (piece->scratch_count)
    run->host->release(run->host->context, piece->scratches[--piece->scratch_count].owner);
  piece->bytes = piece->scratch_bytes = 0;
  return status == SF_OK && blocks ? sf_take_fault(run, err) : status;
}

static sf_status ask_host(const sf_running *run, sf_tensor *tensor, sf_memory_block *out_block,
                          sf_error *err) {
  if (run->piece) {
    double bytes = sf_dtype_bytes(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (double)tensor->sizes[axis];
    if (run->piece->bytes + bytes > SF_MOST_PIECE_BYTES) SF_TRY(sf_close_piece(run, err));
    run->piece->bytes = sf_is_open(run->piece) ? run->piece->bytes + bytes : 0;
  }
  SF_TRY(run->host->allocate(run->host->context, tensor, err));
  *out_block = (sf_memory_block){tensor->data, tensor->owner, true};
  return SF_OK;
}

static sf_status allocate(const sf_running *run, int id, sf_error *err) {
  const sf_image_buffer *buffer = &run->image->buffers.items[id];
  const sf_memory_block *workspace = &run->blocks[buffer->workspace];
  if (workspace->data) {
    run->blocks[id] =
        (sf_memory_block){workspace->data + run->slots[buffer->offset], workspace->owner, false};
    return SF_OK;
  }
  if (run->blocks[id].is_held ||
      (buffer->role == SF_WIDE_WORKSPACE && run->slots[*buffer->whole.sizes] > MOST_WIDE_BYTES))
    return SF_OK;
  sf_tensor tensor;
  sf_describe_tensor(run, &buffer->whole, &tensor);
  SF_TRY(ask_host(run, &tensor, &run->blocks[id], err));
  if (buffer->role && run->piece) run->piece->workspace = tensor.data;
  return SF_OK;
}

sf_status sf_take_scratch(const sf_running *run, int64_t bytes, sf_memory_block *out_block,
                          sf_error *err) {
  sf_piece *piece = run->piece;
  if (!sf_is_open(piece) || bytes > piece->scratch_bytes) {
    int64_t room = bytes;
    if (sf_is_open(piece)) room = sf_max(room, sf_max(2 * piece->scratch_bytes, SF_LEAST_SCRATCH));
    sf_tensor scratch = {.dtype = SF_UINT8,
                         .device = run->program->machine->device,
                         .rank = 1,
                         .sizes = {room + SF_SCRATCH_ALIGNMENT},
                         .strides = {1}};
    SF_TRY(ask_host(run, &scratch, out_block, err));
    out_block->data += -(uintptr_t)out_block->data % SF_SCRATCH_ALIGNMENT;
    if (!sf_is_open(piece)) return SF_OK;
    piece->scratches[piece->scratch_count++] = *out_block;
    piece->scratch_bytes = room;
  }
  piece->current.scratch_bytes = bytes;
  piece->current.scratch = piece->scratches[piece->scratch_count - 1].data;
  *out_block = (sf_memory_block){.data = piece->current.scratch};
  return SF_OK;
}

sf_status sf_start_step(const sf_running *run, const sf_image_step *step, sf_error *err) {
  for (int i = 0; i < step->allocated.count; i++)
    SF_TRY(allocate(run, step->allocated.items[i], err));
  return SF_OK;
}

sf_status sf_start_together(const sf_running *run, const sf_image_step *first, int steps,
                            unsigned stored, sf_error *err) {
  for (int i = 0; i < steps; i++) {
    if (i) SF_TRY(sf_start_step(run, first + i, err));
    if (stored >> i & 1 && first[i].optional) SF_TRY(allocate(run, first[i].optional, err));
  }
  return SF_OK;
}

sf_status sf_start_as_recorded(const sf_running *run, const sf_image_step *step, sf_error *err) {
  const sf_recorded_step *known = sf_recall_step(run->piece);
  if (!known) return SF_OK;
  int64_t scratch_bytes = known->scratch_bytes;
  SF_TRY(sf_start_together(run, step, known->steps, known->stored, err));
  if (!scratch_bytes || !sf_is_open(run->piece)) return SF_OK;
  sf_memory_block scratch;
  SF_TRY(sf_take_scratch(run, scratch_bytes, &scratch, err));
  if (scratch.is_held) run->host->release(run->host->context, scratch.owner);
  return SF_OK;
}
