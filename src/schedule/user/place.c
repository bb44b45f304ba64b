/* Finding a schedule's tensors in a kernel, and the vectors that they ask for. */
#include "schedule/user/placement.h"

#include <stdio.h>

enum { MOST_CUDA_LANES = 8 };

static const sf_placement *placement_of(const sf_translation *t, sf_occurrence_kind kind,
                                        int tensor) {
  for (int i = 0; i < t->placements.count; i++)
    if (t->placements.items[i].kind == kind && t->placements.items[i].tensor == tensor)
      return &t->placements.items[i];
  return NULL;
}

static uint32_t dimensions_of(const sf_translation *t, uint32_t axes) {
  uint32_t dimensions = 0;
  for (int d = 0; d < t->count; d++) dimensions |= (axes >> t->axes[d] & 1) << d;
  return dimensions;
}

/* A tensor two of whose axes move together has no loops of its own in the kernel. */
static void place(sf_translation *t, const sf_occurrence *occurrence, int id) {
  const sf_user_tensor *tensor = sf_tensor_of(t->sched, id);
  sf_placement placement = {.kind = tensor->is_input ? SF_OCCURS_AS_INPUT : occurrence->kind,
                            .tensor = id,
                            .term = occurrence->term};
  for (int root = 0, axis = 0; root < tensor->rank; root++) {
    if (occurrence->kind != SF_OCCURS_AS_REDUCTION && tensor->reduced >> root & 1) continue;
    placement.dimensions[root] = dimensions_of(t, occurrence->axes[axis++]);
    if (placement.dimensions[root] & placement.roots) return;
    placement.roots |= placement.dimensions[root];
  }
  SF_PUSH(&t->scheduled->arena, t->placements, placement);
}

/* Copies of one value share a node. A store is that of an output, and each output's if there are as
 * many; between two kernels it is that of the tensor that computes the value. */
static int stored_tensor(const sf_translation *t, sf_value node) {
  int best = 0, best_merit = 0;
  for (int id = 1; id < t->sched->tensors.count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(t->sched, id);
    if (tensor->simplified.id != node.id || tensor->is_input || sf_next_partial(t->sched, id))
      continue;
    int merit = !tensor->is_output ? 1 : placement_of(t, SF_OCCURS_AS_STORE, id) ? 2 : 3;
    if (merit > best_merit) best = id, best_merit = merit;
  }
  return best;
}

static void place_occurrence(sf_translation *t, const sf_occurrence *occurrence) {
  if (occurrence->kind == SF_OCCURS_AS_STORE) {
    int id = stored_tensor(t, occurrence->node);
    if (id) place(t, occurrence, id);
    return;
  }
  for (int id = 1; id < t->sched->tensors.count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(t->sched, id);
    bool reduces = tensor->reduction.id && !tensor->partial;
    bool is_wanted = occurrence->kind == SF_OCCURS_AS_REDUCTION ? reduces : !tensor->reduction.id;
    if (tensor->simplified.id == occurrence->node.id && is_wanted &&
        !placement_of(t, tensor->is_input ? SF_OCCURS_AS_INPUT : occurrence->kind, id))
      place(t, occurrence, id);
  }
}

bool sf_is_touched(const sf_user_tensor *tensor) {
  sf_nest roots = sf_root_nest((1U << tensor->rank) - 1);
  bool has_type = false;
  for (int i = 0; i < tensor->loops.count; i++) has_type |= tensor->resolved[i] != SF_LOOP_SERIAL;
  return has_type || tensor->at || !sf_same_nest(&tensor->loops, &roots) ||
         (tensor->memory != SF_MEMORY_LOCAL && !tensor->is_output && !tensor->is_input);
}

/* The forms that a tensor loads itself, rather than through a producer. */
static uint64_t loaded_forms(const sf_translation *t, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
  bool *is_needed = SF_NEW(&t->scheduled->arena, bool, t->scheduled->kernel->terms.count);
  bool *is_given = SF_NEW(&t->scheduled->arena, bool, t->scheduled->kernel->terms.count);
  for (int i = 0; i < tensor->reads.count; i++) {
    const sf_placement *read =
        placement_of(t, SF_OCCURS_AS_ELEMENT, tensor->reads.items[i].producer);
    if (read) is_given[read->term] = true;
  }
  uint64_t forms = 0;
  is_needed[placement->term] = true;
  for (int id = placement->term; id > 0; id--) {
    const sf_term *term = sf_term_of(t->scheduled->kernel, id);
    if (!is_needed[id] || is_given[id] || (sf_is_reduction(term) && id != placement->term))
      continue;
    if (term->kind == SF_TERM_LOAD) forms |= UINT64_C(1) << term->ref;
    for (int i = 0; i < SF_COUNT(term->operands); i++) is_needed[term->operands[i]] = true;
  }
  return forms;
}

static uint32_t dimensions_under(const sf_sched *sched, const sf_placement *placement, int axis) {
  uint32_t dimensions = 0;
  SF_EACH_BIT (root, sf_user_axis_of(sched, axis)->roots) dimensions |= placement->dimensions[root];
  return dimensions;
}

static bool is_all_merges(const sf_sched *sched, int id) {
  const sf_axis *axis = sf_user_axis_of(sched, id);
  return axis->origin == SF_AXIS_ROOT ||
         (axis->origin == SF_AXIS_MERGED && is_all_merges(sched, axis->parent) &&
          is_all_merges(sched, axis->other));
}

/* Follows a vector loop down to the dimension that its lanes step along, if they step by one. */
static bool trace_lanes(const sf_sched *sched, const sf_placement *placement, int id,
                        sf_vector_use *use) {
  for (;;) {
    const sf_axis *axis = sf_user_axis_of(sched, id);
    uint32_t dimensions = dimensions_under(sched, placement, id);
    if (!dimensions || axis->origin == SF_AXIS_OUTER) return false;
    if (!use->run && is_all_merges(sched, id)) use->run = dimensions;
    if (axis->origin == SF_AXIS_ROOT) return use->dimension = 31 - __builtin_clz(dimensions), true;
    if (axis->origin == SF_AXIS_INNER)
      use->is_regular &= axis->extent.id && sf_factor_of(sched, id).factor % use->width == 0;
    bool has_inner =
        axis->origin == SF_AXIS_MERGED && dimensions_under(sched, placement, axis->other);
    id = has_inner ? axis->other : axis->parent;
  }
}

static void find_vector(sf_translation *t, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
  for (int i = 0; i < tensor->loops.count; i++) {
    sf_vector_use use = {.is_regular = true};
    snprintf(use.name, sizeof use.name, "axis %d of %s", i, tensor->name);
    use.width = tensor->resolved[i] == SF_LOOP_VECTOR ? tensor->vector_width : 1;
    if (use.width < 2 || !trace_lanes(t->sched, placement, tensor->loops.axes[i], &use)) continue;
    use.forms = placement->kind == SF_OCCURS_AS_STORE
                    ? UINT64_C(1) << t->scheduled->kernel->stores.items[placement->term].form
                    : loaded_forms(t, placement);
    SF_PUSH(&t->scheduled->arena, t->scheduled->assumed.vectors, use);
  }
}

static int choose_lanes(const sf_scheduled_kernel *k) {
  int widest = 4, lanes = 1;
  for (int id = 1; id < k->kernel->terms.count; id++)
    if (sf_term_of(k->kernel, id)->axes || sf_is_reduction(sf_term_of(k->kernel, id)))
      widest = (int)sf_max(widest, sf_dtype_bytes(sf_term_of(k->kernel, id)->dtype));
  int most = k->machine->is_cuda ? MOST_CUDA_LANES : k->machine->vector_bytes / widest;
  for (int i = 0; i < k->assumed.vectors.count; i++)
    if (k->assumed.vectors.items[i].width <= most)
      lanes = (int)sf_max(lanes, k->assumed.vectors.items[i].width);
  return lanes;
}

/* With the class that holds of every call. */
static void start_schedule(const sf_translation *t) {
  sf_scheduled_kernel *k = t->scheduled;
  sf_class *class = &k->assumed.head.class;
  class->count = (uint8_t)t->count;
  class->first_inner =
      (uint8_t)(k->kernel->reduces ? __builtin_popcount(sf_level_axes(k->kernel, SF_KEPT)) : 0);
  class->inner_level = k->kernel->reduces ? SF_REDUCED : SF_KEPT;
  class->lanes = (uint8_t)choose_lanes(k);
  for (int f = 0; f < k->kernel->forms.count; f++)
    class->forms[f].moves = dimensions_of(t, k->kernel->forms.items[f].axes);
  sf_schedule_start(t->s, &k->arena, k->env, k->kernel, k->machine, class);
  for (int d = 0; d < t->count; d++)
    if (k->literals[t->axes[d]]) sf_specialize(t->s, d, k->literals[t->axes[d]]);
}

sf_status sf_translate_tensors(const sf_sched *sched, sf_scheduled_kernel *scheduled,
                               sf_error *err) {
  const sf_kernel *kernel = scheduled->kernel;
  sf_translation t = {.sched = sched, .scheduled = scheduled, .s = &scheduled->schedule};
  for (sf_levels level = SF_KEPT; level <= SF_REDUCED; level++)
    SF_EACH_BIT (axis, sf_level_axes(kernel, level)) t.axes[t.count++] = axis;
  for (int i = 0; i < scheduled->occurrences->count; i++)
    place_occurrence(&t, &scheduled->occurrences->items[i]);
  bool is_scheduled = false;
  for (const sf_placement *each = t.placements.items;
       each < t.placements.items + t.placements.count; each++) {
    if (each->kind == SF_OCCURS_AS_INPUT || !sf_is_touched(sf_placed_tensor(&t, each))) continue;
    if (kernel->is_scan || kernel->is_scatter)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "%s is computed with a %s, whose axes cannot be scheduled by hand. Leave it "
                     "out of the schedule.",
                     sf_placed_tensor(&t, each)->name, kernel->is_scan ? "scan" : "scatter");
    is_scheduled = t.count;
    find_vector(&t, each);
  }
  if (!is_scheduled) return SF_OK;
  start_schedule(&t);
  sf_translate_loops(&t);
  sf_shape_stages(&t);
  SF_TRY(sf_schedule_outcome(t.s, err));
  sf_limit_tensors(&t);
  return SF_OK;
}
