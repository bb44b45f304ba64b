/* buffers.h: the memory of a run, which comes from its host and goes back there. */
#ifndef SF_BUFFERS_H
#define SF_BUFFERS_H

#include "runtime/program.h"

/* Writes only the axes that the tensor has: this is on the path of every call. */
static inline void sf_describe_tensor(const sf_running *run, const sf_tensor_slots *view,
                                      sf_tensor *out) {
  out->data = out->owner = NULL;
  out->dtype = view->dtype;
  out->device = run->program->machine->device;
  out->rank = view->rank;
  for (int axis = 0; axis < view->rank; axis++) {
    out->sizes[axis] = view->sizes[axis] < 0 ? -1 : run->slots[view->sizes[axis]];
    out->strides[axis] = view->strides[axis] < 0 ? -1 : run->slots[view->strides[axis]];
  }
}

static inline void *sf_moved(void *data, int64_t elements, sf_dtype dtype) {
  return data ? (char *)data + elements * sf_dtype_bytes(dtype) : NULL;
}

static inline void sf_locate_tensor(const sf_running *run, const sf_tensor_slots *view,
                                    sf_tensor *out) {
  sf_describe_tensor(run, view, out);
  out->data = sf_moved(run->blocks[view->buffer].data, run->slots[view->offset], view->dtype);
  out->owner = run->blocks[view->buffer].owner;
}

static inline void sf_release_buffer(const sf_running *run, int buffer) {
  if (run->blocks[buffer].is_held)
    run->host->release(run->host->context, run->blocks[buffer].owner);
  run->blocks[buffer].is_held = false;
}

sf_status sf_start_step(const sf_running *run, const sf_image_step *step, sf_error *err);
/* For steps that run as one, of which the first has been started. `stored` has a bit for each whose
 * optional buffer is wanted. */
sf_status sf_start_together(const sf_running *run, const sf_image_step *first, int steps,
                            unsigned stored, sf_error *err);
/* Gives a piece's next step the memory that it had when it was recorded, if it was. */
sf_status sf_start_as_recorded(const sf_running *run, const sf_image_step *step, sf_error *err);
void sf_end_step(const sf_running *run, const sf_image_step *step);
/* Launches a piece if one is open, and then ends its steps. */
sf_status sf_close_piece(const sf_running *run, sf_error *err);

#endif
