/* Which earlier steps a step must wait for: those that write memory which it uses, and those that
 * read memory which it writes. */
#include "compile/compilation.h"

/* How many of the first steps reach to its last use, and to its last write. */
typedef struct {
  int used, written;
} history;

typedef struct {
  sf_compilation *compilation;
  history **histories; /* for each buffer; those that may share memory share one */
} tracker;

/* A host's call may return an input, or part of one. */
static bool has_disjoint_inputs(const sf_compilation *compilation) {
  for (int i = 0; i < compilation->image.steps.count; i++)
    if (compilation->image.steps.items[i].kind == SF_RUN_CALL) return false;
  return compilation->plan.assumes_disjoint_inputs;
}

static void find_histories(tracker *t) {
  const sf_image *image = &t->compilation->image;
  sf_arena *arena = &t->compilation->arena;
  history *all = SF_NEW(arena, history, image->buffers.count);
  bool are_disjoint = has_disjoint_inputs(t->compilation);
  sf_map regions = {0};
  for (int id = 1; id < t->compilation->plan.buffers.count; id++) {
    const sf_image_buffer *outermost = &image->buffers.items[id];
    while (outermost->workspace && image->buffers.items[outermost->workspace].workspace)
      outermost = &image->buffers.items[outermost->workspace];
    int64_t first = id;
    if (outermost->workspace) {
      const int region[] = {outermost->workspace, outermost->offset};
      const int64_t *known = sf_map_get(&regions, region, sizeof region);
      if (known)
        first = *known;
      else
        sf_map_put(&regions, arena, SF_COPY(arena, region, 2), sizeof region, id);
    } else if (!are_disjoint && t->compilation->plan.buffers.items[id].kind != SF_BUFFER_OWN) {
      first = 0;
    }
    t->histories[id] = &all[first];
  }
}

static bool writes(const sf_image *image, const sf_image_step *step, int buffer) {
  for (int i = 0; i < step->result_count; i++)
    if (step->results[i].buffer == buffer) return true;
  const sf_kernel *kernel = step->kind == SF_RUN_KERNELS ? sf_family_of(image, step)->kernel : NULL;
  for (int i = 0; kernel && i < kernel->stores.count; i++)
    if (step->forms[kernel->stores.items[i].form].buffer == buffer) return true;
  return false;
}

/* Steps that may run as one count as one. Where they do not, each waits for all before it. */
static void track(const tracker *t, int first, int end) {
  const sf_image *image = &t->compilation->image;
  sf_image_step *steps = image->steps.items;
  for (int i = first; i < end; i++) {
    if (i > first) steps[i].awaited = i;
    for (int k = 0; k < steps[i].used.count; k++) {
      const history *own = t->histories[steps[i].used.items[k]];
      int awaited = writes(image, &steps[i], steps[i].used.items[k]) ? own->used : own->written;
      steps[first].awaited = (int)sf_max(steps[first].awaited, awaited);
    }
  }
  for (int i = first; i < end; i++)
    for (int k = 0; k < steps[i].used.count; k++) {
      history *own = t->histories[steps[i].used.items[k]];
      own->used = end;
      if (writes(image, &steps[i], steps[i].used.items[k])) own->written = end;
    }
}

/* A write to one argument may reach another, and so may one to a host call's result. */
static void find_constants(sf_compilation *compilation) {
  sf_image *image = &compilation->image;
  bool *is_written = SF_NEW(&compilation->arena, bool, image->buffers.count), may_reach_any = false;
  for (int i = 0; i < image->steps.count; i++) {
    const sf_image_step *step = &image->steps.items[i];
    const sf_kernel *kernel =
        step->kind == SF_RUN_KERNELS ? sf_family_of(image, step)->kernel : NULL;
    for (int k = 0; kernel && k < kernel->stores.count; k++) {
      int id = step->forms[kernel->stores.items[k].form].buffer;
      int kind = compilation->plan.buffers.items[id].kind;
      is_written[id] = true;
      may_reach_any |= kind == SF_BUFFER_RESULT ||
                       (kind == SF_BUFFER_ARGUMENT && !compilation->plan.assumes_disjoint_inputs);
    }
  }
  for (int id = 1; id < image->buffers.count && !may_reach_any; id++)
    image->buffers.items[id].is_constant =
        image->buffers.items[id].argument >= 0 && !is_written[id];
}

void sf_find_hazards(sf_compilation *compilation) {
  tracker t = {compilation,
               SF_NEW(&compilation->arena, history *, compilation->plan.buffers.count)};
  find_histories(&t);
  find_constants(compilation);
  for (int first = 0, i = 0; i < compilation->image.steps.count; i++) {
    if (compilation->planned.items[i]->joins_next) continue;
    track(&t, first, i + 1);
    first = i + 1;
  }
}
