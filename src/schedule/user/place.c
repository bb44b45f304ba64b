/* Finding a schedule's tensors in a kernel. */
#include "schedule/user/directions.h"

#include <stdio.h>

typedef struct {
  sf_arena *arena;
  const sf_kernel *kernel;
  sf_directions *directions;
} placer;

const sf_placement *sf_find_placement(const sf_directions *directions, sf_occurrence_kind kind,
                                      int term) {
  for (int i = 0; i < directions->placements.count; i++)
    if (directions->placements.items[i].kind == kind &&
        directions->placements.items[i].term == term)
      return &directions->placements.items[i];
  return NULL;
}

static const sf_placement *placement_of(const sf_directions *directions, sf_occurrence_kind kind,
                                        int tensor) {
  for (int i = 0; i < directions->placements.count; i++)
    if (directions->placements.items[i].kind == kind &&
        directions->placements.items[i].tensor == tensor)
      return &directions->placements.items[i];
  return NULL;
}

static uint32_t dimensions_of(const sf_directions *directions, uint32_t axes) {
  uint32_t dimensions = 0;
  for (int d = 0; d < directions->count; d++) dimensions |= (axes >> directions->axes[d] & 1) << d;
  return dimensions;
}

/* A tensor two of whose axes move together has no loops of its own in the kernel. */
static void place(placer *p, const sf_occurrence *occurrence, int id) {
  const sf_user_tensor *tensor = sf_tensor_of(p->directions->all, id);
  sf_placement placement = {.kind = tensor->is_input ? SF_OCCURS_AS_INPUT : occurrence->kind,
                            .tensor = id,
                            .term = occurrence->term};
  for (int root = 0, axis = 0; root < tensor->rank; root++) {
    if (occurrence->kind != SF_OCCURS_AS_REDUCTION && tensor->reduced >> root & 1) continue;
    placement.dimensions[root] = dimensions_of(p->directions, occurrence->axes[axis++]);
    if (placement.dimensions[root] & placement.roots) return;
    placement.roots |= placement.dimensions[root];
  }
  SF_PUSH(p->arena, p->directions->placements, placement);
}

/* Copies of one value share a node. A store is that of an output, and each output's if there are as
 * many; between two kernels it is that of the tensor that computes the value. */
static int stored_tensor(const sf_directions *directions, sf_value node) {
  int best = 0, best_merit = 0;
  for (int id = 1; id < directions->all->tensors.count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(directions->all, id);
    if (tensor->value.id != node.id || tensor->is_input || sf_next_partial(directions->all, id))
      continue;
    int merit = !tensor->is_output ? 1 : placement_of(directions, SF_OCCURS_AS_STORE, id) ? 2 : 3;
    if (merit > best_merit) best = id, best_merit = merit;
  }
  return best;
}

static void place_occurrence(placer *p, const sf_occurrence *occurrence) {
  const sf_blueprint *all = p->directions->all;
  if (occurrence->kind == SF_OCCURS_AS_STORE) {
    int id = stored_tensor(p->directions, occurrence->node);
    if (id) place(p, occurrence, id);
    return;
  }
  for (int id = 1; id < all->tensors.count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(all, id);
    bool reduces = tensor->reduction.id && !tensor->partial;
    bool is_wanted = occurrence->kind == SF_OCCURS_AS_REDUCTION ? reduces : !tensor->reduction.id;
    if (tensor->value.id == occurrence->node.id && is_wanted &&
        !placement_of(p->directions, tensor->is_input ? SF_OCCURS_AS_INPUT : occurrence->kind, id))
      place(p, occurrence, id);
  }
}

static bool is_touched(const sf_blueprint *all, int id) {
  const sf_user_tensor *tensor = sf_tensor_of(all, id);
  sf_nest roots = sf_root_nest((1U << tensor->rank) - 1);
  bool has_type = false;
  for (int i = 0; i < tensor->loops.count; i++) has_type |= tensor->types[i] != SF_LOOP_SERIAL;
  return has_type || tensor->at || !sf_same_nest(&tensor->loops, &roots) ||
         (tensor->memory != SF_MEMORY_LOCAL && !tensor->is_output);
}

/* The forms that a tensor loads itself, rather than through a producer. */
static uint64_t loaded_forms(const placer *p, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(p->directions, placement);
  bool *is_needed = SF_NEW(p->arena, bool, p->kernel->terms.count);
  bool *is_given = SF_NEW(p->arena, bool, p->kernel->terms.count);
  for (int i = 0; i < tensor->reads.count; i++) {
    const sf_placement *read =
        placement_of(p->directions, SF_OCCURS_AS_ELEMENT, tensor->reads.items[i].producer);
    if (read) is_given[read->term] = true;
  }
  uint64_t forms = 0;
  is_needed[placement->term] = true;
  for (int id = placement->term; id > 0; id--) {
    const sf_term *term = sf_term_of(p->kernel, id);
    if (!is_needed[id] || is_given[id] || (sf_is_reduction(term) && id != placement->term))
      continue;
    if (term->kind == SF_TERM_LOAD) forms |= UINT64_C(1) << term->ref;
    for (int i = 0; i < SF_COUNT(term->operands); i++) is_needed[term->operands[i]] = true;
  }
  return forms;
}

static uint32_t dimensions_under(const sf_blueprint *all, const sf_placement *placement, int axis) {
  uint32_t dimensions = 0;
  SF_EACH_BIT (root, sf_user_axis_of(all, axis)->roots) dimensions |= placement->dimensions[root];
  return dimensions;
}

static bool is_all_merges(const sf_blueprint *all, int id) {
  const sf_user_axis *axis = sf_user_axis_of(all, id);
  return axis->origin == SF_AXIS_ROOT ||
         (axis->origin == SF_AXIS_MERGED && is_all_merges(all, axis->parent) &&
          is_all_merges(all, axis->other));
}

/* Follows a vector loop down to the dimension that its lanes step along, if they step by one. */
static bool trace_lanes(const sf_blueprint *all, const sf_placement *placement, int id,
                        sf_vector_use *use) {
  for (;;) {
    const sf_user_axis *axis = sf_user_axis_of(all, id);
    uint32_t dimensions = dimensions_under(all, placement, id);
    if (!dimensions || axis->origin == SF_AXIS_OUTER) return false;
    if (!use->run && is_all_merges(all, id)) use->run = dimensions;
    if (axis->origin == SF_AXIS_ROOT) return use->dimension = 31 - __builtin_clz(dimensions), true;
    if (axis->origin == SF_AXIS_INNER)
      use->is_regular &= !axis->is_factor_outer && axis->factor % use->width == 0;
    bool has_inner =
        axis->origin == SF_AXIS_MERGED && dimensions_under(all, placement, axis->other);
    id = has_inner ? axis->other : axis->parent;
  }
}

static void find_vector(placer *p, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(p->directions, placement);
  for (int i = 0; i < tensor->loops.count; i++) {
    sf_vector_use use = {.is_regular = true};
    snprintf(use.name, sizeof use.name, "axis %d of %s", i, tensor->name);
    use.width = tensor->types[i] == SF_LOOP_VECTOR ? tensor->vector_width : 1;
    if (use.width < 2 || !trace_lanes(p->directions->all, placement, tensor->loops.axes[i], &use))
      continue;
    use.forms = placement->kind == SF_OCCURS_AS_STORE
                    ? UINT64_C(1) << p->kernel->stores.items[placement->term].form
                    : loaded_forms(p, placement);
    SF_PUSH(p->arena, p->directions->assumed->vectors, use);
  }
}

sf_status sf_place_tensors(sf_arena *arena, const sf_blueprint *all, sf_env *env, sf_kernel *kernel,
                           const sf_sym *extents, const sf_occurrences *occurrences,
                           const sf_directions **out_directions, sf_error *err) {
  placer p = {arena, kernel, SF_NEW(arena, sf_directions, 1)};
  sf_directions *directions = p.directions;
  directions->all = all;
  directions->assumed = SF_NEW(arena, sf_assumptions, 1);
  for (sf_role role = SF_KEPT; role <= SF_REDUCED; role++) {
    directions->kept_count = directions->count;
    SF_EACH_BIT (axis, sf_role_axes(kernel, role)) {
      sf_sym_is_int(env, extents[axis], &directions->literals[directions->count]);
      directions->axes[directions->count++] = axis;
    }
  }
  for (int i = 0; i < occurrences->count; i++) place_occurrence(&p, &occurrences->items[i]);
  for (int i = 0; i < directions->placements.count; i++) {
    const sf_placement *placement = &directions->placements.items[i];
    if (placement->kind == SF_OCCURS_AS_INPUT || !is_touched(all, placement->tensor)) continue;
    if (kernel->is_scan || kernel->is_scatter)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "%s is computed with a %s, whose axes cannot be scheduled by hand. Leave it "
                     "out of the schedule.",
                     sf_placed_tensor(directions, placement)->name,
                     kernel->is_scan ? "scan" : "scatter");
    if (directions->count) kernel->directions = directions;
    if (directions->count) kernel->assumptions = directions->assumed;
    find_vector(&p, placement);
  }
  *out_directions = directions;
  return SF_OK;
}
