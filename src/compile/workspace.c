/* One allocation for all that a run of kernels passes from one to the next.
 *
 * The workspace is a row of regions. Buffers that are never live together share a region, which is
 * as large as the largest of them is in that call. A narrow workspace ends at a step that the
 * host may take, whose own allocator can use the memory next. */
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
  const int *last_uses;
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
  if (w->compilation->image.buffers.items[buffer].role) return 0;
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

bool sf_is_always_stored(const sf_compilation *compilation, int matmul) {
  for (int first = (int)sf_max(matmul - 1, 0); first <= matmul; first++) {
    const sf_plan_step *planned = compilation->planned.items[first];
    if (planned->fused && matmul - first < sf_fused_steps(&planned->fusion) - 1)
      return planned->fusion.kept >> (matmul - first) & 1;
  }
  return true;
}

/* Number `k` of the buffers that a step may allocate, if it can be a member; or 0. The last is a
 * matmul's result. */
static int member_at(const workspace *w, int number, int k) {
  const sf_compilation *compilation = w->compilation;
  const sf_image_step *step = &compilation->image.steps.items[number];
  int id = k < step->allocated.count ? step->allocated.items[k]
           : step->kind == SF_RUN_PRODUCT && sf_is_always_stored(compilation, number)
               ? step->optional
               : 0;
  const sf_image_buffer *buffer = &compilation->image.buffers.items[id];
  if (!id || buffer->workspace) return 0;
  bool ends_here = buffer->role || (!compilation->plan.buffers.items[id].is_returned &&
                                    w->last_uses[id] < compilation->image.steps.count);
  return ends_here ? id : 0;
}

void sf_share_workspace(sf_compilation *compilation, int first, sf_workspace_role role,
                        const int *last_uses) {
  sf_image *image = &compilation->image;
  sf_image_step *steps = image->steps.items;
  workspace w = {compilation, &compilation->arena, image->binder->code, .last_uses = last_uses};
  int count = 0, opening = first, closing = -1, own = image->buffers.count;
  for (int i = first; i < image->steps.count; i++)
    for (int k = 0; k <= steps[i].allocated.count; k++)
      if (member_at(&w, i, k) && !count++ && role == SF_NARROW_WORKSPACE) opening = i;
  if (count < 2) return;

  for (int i = opening; i < image->steps.count; i++) {
    for (int k = 0; k <= steps[i].allocated.count; k++)
      if (member_at(&w, i, k)) place(&w, member_at(&w, i, k));
    for (int k = 0; k < steps[i].released.count; k++) {
      const sf_image_buffer *buffer = &image->buffers.items[steps[i].released.items[k]];
      if (buffer->workspace != own) continue;
      SF_PUSH(w.arena, w.idle, buffer->offset);
      closing = i;
    }
  }
  int *slots = SF_COPY(w.arena, ((int[]){lay_out(&w), emit(&w, SF_CODE_LITERAL, 0, 0, 1)}), 2);
  sf_tensor_slots whole = {own, SF_UINT8, 1, emit(&w, SF_CODE_LITERAL, 0, 0, 0), slots, slots + 1};
  SF_PUSH(w.arena, image->buffers, (sf_image_buffer){.whole = whole, .argument = -1, .role = role});
  sf_numbers *allocated = &steps[opening].allocated;
  SF_PUSH(w.arena, *allocated, own);
  memmove(allocated->items + 1, allocated->items, sizeof own * (size_t)(allocated->count - 1));
  allocated->items[0] = own; /* before its members */
  SF_PUSH(w.arena, steps[closing].released, own);
}
