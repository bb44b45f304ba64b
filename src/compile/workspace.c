/* One allocation for all that a run of kernels passes from one to the next.
 *
 * The workspace is a row of regions. Buffers that are never live together share a region, which is
 * as large as the largest of them is in that call. A workspace ends at a step of the host's, whose
 * own allocator can use the memory next. */
#include "compile/compilation.h"

enum { ALIGNMENT_BITS = 8, MOST_CANDIDATES = 32 };

typedef struct {
  int bytes;       /* a slot */
  double estimate; /* of that */
} region;

typedef struct {
  sf_compilation *compilation;
  sf_arena *arena;
  sf_sym_code *code;
  SF_LIST(region) regions;
  sf_numbers idle, members;
} workspace;

static int emit(const workspace *w, sf_code_op op, int a, int b, int64_t k) {
  return sf_sym_code_emit(w->code, (sf_code_step){op, a, b, k});
}

/* From the first element to the end of the last; 0 if there is none. */
static int bytes_of(const workspace *w, const sf_tensor_slots *tensor) {
  int elements = emit(w, SF_CODE_LITERAL, 0, 0, 1), zero = emit(w, SF_CODE_LITERAL, 0, 0, 0);
  for (int axis = 0; axis < tensor->rank; axis++) {
    int last = emit(w, SF_CODE_OFFSET, tensor->sizes[axis], 0, -1);
    int reach = emit(w, SF_CODE_MUL, last, tensor->strides[axis], 0);
    elements = emit(w, SF_CODE_ADD_SCALED, elements, reach, 1);
  }
  for (int axis = 0; axis < tensor->rank; axis++)
    elements = emit(w, SF_CODE_SELECT, elements, zero, tensor->sizes[axis]);
  return emit(w, SF_CODE_SCALE, elements, 0, sf_dtype_bytes(tensor->dtype));
}

static double estimate_of(const workspace *w, int buffer) {
  const sf_graph *graph = w->compilation->graph;
  return sf_estimated_bytes(graph, w->compilation->plan.buffers.items[buffer].node);
}

/* The smallest idle region that is likely to hold the buffer, or else the largest. */
static int take_region(workspace *w, double estimate) {
  int best = -1;
  for (int i = (int)sf_max(w->idle.count - MOST_CANDIDATES, 0); i < w->idle.count; i++) {
    double own = w->regions.items[w->idle.items[i]].estimate;
    double other = best < 0 ? 0 : w->regions.items[w->idle.items[best]].estimate;
    if (best < 0 || (other < estimate ? own > other : own >= estimate && own < other)) best = i;
  }
  if (best < 0) return SF_PUSH(w->arena, w->regions, (region){-1, 0});
  int taken = w->idle.items[best];
  w->idle.items[best] = w->idle.items[--w->idle.count];
  return taken;
}

/* Until the regions have their places, a member's `offset` is its region. */
static void place(workspace *w, int id) {
  sf_image_buffer *buffer = &w->compilation->image.buffers.items[id];
  double estimate = estimate_of(w, id);
  int bytes = bytes_of(w, &buffer->whole);
  buffer->offset = take_region(w, estimate);
  buffer->workspace = w->compilation->image.buffers.count;
  region *own = &w->regions.items[buffer->offset];
  own->bytes =
      own->bytes < 0 || own->bytes == bytes ? bytes : emit(w, SF_CODE_MAX, own->bytes, bytes, 0);
  if (estimate > own->estimate) own->estimate = estimate;
  SF_PUSH(w->arena, w->members, id);
}

/* Gives the members their offsets, and returns the slot of the whole size. */
static int lay_out(workspace *w) {
  int *starts = SF_NEW(w->arena, int, w->regions.count), end = emit(w, SF_CODE_LITERAL, 0, 0, 0);
  for (int i = 0; i < w->regions.count; i++) {
    int lines = emit(w, SF_CODE_SHIFT_UP, w->regions.items[i].bytes, 0, ALIGNMENT_BITS);
    starts[i] = end;
    end = emit(w, SF_CODE_ADD_SCALED, end, lines, 1 << ALIGNMENT_BITS);
  }
  for (int i = 0; i < w->members.count; i++) {
    sf_image_buffer *buffer = &w->compilation->image.buffers.items[w->members.items[i]];
    buffer->offset = starts[buffer->offset];
  }
  return end;
}

static bool is_member(const sf_compilation *compilation, const int *last_uses, int id) {
  return !compilation->plan.buffers.items[id].is_returned &&
         last_uses[id] < compilation->image.steps.count;
}

void sf_share_workspace(sf_compilation *compilation, int first, const int *last_uses) {
  sf_image *image = &compilation->image;
  sf_image_step *steps = image->steps.items;
  int count = 0, opening = -1, closing = -1, own = image->buffers.count;
  for (int i = first; i < image->steps.count; i++)
    for (int k = 0; k < steps[i].allocated.count; k++) {
      if (!is_member(compilation, last_uses, steps[i].allocated.items[k])) continue;
      if (!count++) opening = i;
      closing = (int)sf_max(closing, last_uses[steps[i].allocated.items[k]]);
    }
  if (count < 2) return;

  workspace w = {compilation, &compilation->arena, image->binder->code, {0}, {0}, {0}};
  for (int i = opening; i <= closing; i++) {
    for (int k = 0; k < steps[i].allocated.count; k++)
      if (is_member(compilation, last_uses, steps[i].allocated.items[k]))
        place(&w, steps[i].allocated.items[k]);
    for (int k = 0; k < steps[i].released.count; k++) {
      const sf_image_buffer *buffer = &image->buffers.items[steps[i].released.items[k]];
      if (buffer->workspace == own) SF_PUSH(w.arena, w.idle, buffer->offset);
    }
  }
  int *slots = SF_COPY(w.arena, ((int[]){lay_out(&w), emit(&w, SF_CODE_LITERAL, 0, 0, 1)}), 2);
  sf_tensor_slots whole = {own, SF_UINT8, 1, emit(&w, SF_CODE_LITERAL, 0, 0, 0), slots, slots + 1};
  SF_PUSH(w.arena, image->buffers, (sf_image_buffer){.whole = whole, .argument = -1});
  sf_numbers *allocated = &steps[opening].allocated;
  int earliest = allocated->items[0];
  SF_PUSH(w.arena, *allocated, earliest);
  allocated->items[0] = own; /* before its members */
  SF_PUSH(w.arena, steps[closing].released, own);
}
