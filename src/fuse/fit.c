/* Fitting several tasks into one kernel: laying each over the kernel's axes. */
#include "fuse/express.h"

static const char other_shape[] = "their shapes do not line up";
static const char other_axes[] = "they reduce over different axes";

/* The node whose elements a task visits. */
static sf_value visited(const sf_planner *p, const sf_task *task) {
  const sf_node *node = sf_planned(p, task->node);
  if (task->kind == SF_TASK_SCATTER) return node->operands[1];
  return task->kind == SF_TASK_ROOT && sf_combines(p, node) ? node->operands[0] : task->node;
}

static sf_domain domain_of(const sf_planner *p, const sf_node *node) {
  sf_domain domain = {0};
  for (int axis = 0; axis < node->rank; axis++) {
    if (sf_is_unit(p, node->sizes[axis])) continue;
    domain.extents[domain.count] = node->sizes[axis];
    domain.origins[domain.count++] = axis;
  }
  return domain;
}

static sf_mapping place_first(sf_expression *e, sf_value value) {
  sf_mapping place = {.node = value, .span = sf_levels_of(&e->group->kernel)};
  for (int axis = 0; axis < e->domain.count; axis++) {
    int *index = &place.position.axes[e->domain.origins[axis]];
    *index = sf_add_scaled(e, sf_axis_index(e, axis), *index, e->domain.extents[axis]);
  }
  return place;
}

/* Carries a position up from a node that the kernel already meets in full. */
static bool place_by_operands(sf_expression *e, sf_value value, bool is_top, sf_map *tried,
                              sf_mapping *out) {
  const sf_node *node = sf_planned(e->p, value);
  const sf_node_plan *plan = &e->p->nodes[value.id];
  const sf_mapping *known = sf_mapping_in(e, &e->member_ids, value);
  if (!known) known = sf_mapping_in(e, &e->mapping_ids, value);
  if (known) return *out = *known, true;
  bool keeps_elements = sf_keeps_elements(node) || node->op == SF_OP_LAYOUT;
  if (!keeps_elements || (plan->is_root && !plan->is_alias && !is_top) ||
      sf_map_get(tried, &value, sizeof value))
    return false;
  sf_map_put(tried, e->arena, &value, sizeof value, 1);
  for (int i = 0; i < node->operand_count; i++) {
    if (!place_by_operands(e, node->operands[i], false, tried, out)) continue;
    sf_position below = out->position;
    if (node->op == SF_OP_RESHAPE)
      out->position = sf_reshaped(e, sf_planned(e->p, node->operands[0]), &below, node);
    for (int axis = 0; axis < node->rank && node->op == SF_OP_PERMUTE; axis++)
      out->position.axes[axis] = below.axes[node->order[axis]];
    return true;
  }
  return false;
}

/* Takes the node's elements in row-major order over the axes of a level. */
static bool place_by_count(sf_expression *e, sf_value value, sf_levels span, sf_mapping *out) {
  const sf_node *node = sf_planned(e->p, value);
  sf_sym sizes[SF_MAX_RANK];
  sf_node shape = {.sizes = sizes};
  sf_position position = {{0}};
  SF_EACH_BIT (axis, sf_level_axes(&e->group->kernel, span)) {
    if (shape.rank == SF_MAX_RANK) return false;
    position.axes[shape.rank] = sf_axis_index(e, axis);
    sizes[shape.rank++] = e->domain.extents[axis];
  }
  if (!sf_sym_equal(e->env, sf_sym_product(e->env, shape.rank, sizes),
                    sf_sym_product(e->env, node->rank, node->sizes)))
    return false;
  *out = (sf_mapping){.position = sf_reshaped(e, &shape, &position, node), .span = span};
  return true;
}

static bool place_later(sf_expression *e, const sf_task *task, sf_mapping *out) {
  sf_value value = visited(e->p, task);
  unsigned reduces = e->group->kernel.reduces;
  bool is_own = task->kind == SF_TASK_ROOT && value.id == task->node.id;
  bool is_placed = place_by_operands(e, value, is_own, &(sf_map){0}, out) ||
                   (e->domain.nested && place_by_count(e, value, SF_ALL_LEVELS, out)) ||
                   place_by_count(e, value, SF_TOP_LEVELS, out) ||
                   (reduces && place_by_count(e, value, SF_KEPT, out)) ||
                   (reduces & SF_KEPT && place_by_count(e, value, SF_REDUCED, out));
  for (int axis = 0; is_placed && axis < sf_planned(e->p, value)->rank; axis++)
    is_placed = !sf_affine_of(e, out->position.axes[axis])->term;
  return is_placed;
}

static sf_dtype accumulator_for(const sf_node *node, sf_dtype dtype) {
  bool drifts = node->op == SF_OP_SCAN && sf_is_float(dtype) &&
                node->reduce.combine != SF_OP_MAXIMUM && node->reduce.combine != SF_OP_MINIMUM;
  return drifts ? SF_FLOAT64 : sf_is_narrow_float(dtype) ? SF_FLOAT32 : dtype;
}

/* Turns the operand's mapping into the result's. */
static void reduce(sf_expression *e, sf_value value, sf_mapping *place) {
  const sf_node *node = sf_planned(e->p, value);
  sf_kernel *kernel = &e->group->kernel;
  const sf_node *from = sf_planned(e->p, node->operands[0]);
  sf_position kept = {{0}};
  uint32_t kept_axes = 0;
  int position = 0;
  for (int axis = 0, rank = 0; axis < from->rank; axis++) {
    int index = place->position.axes[axis];
    if (node->reduce.axes >> axis & 1)
      position = sf_add_scaled(e, index, position, from->sizes[axis]);
    else
      kept_axes |= sf_axes_of(e, kept.axes[rank++] = index);
  }
  sf_levels level = sf_choose_level(e, place->span, sf_axes_of(e, position), kept_axes);
  if (e->starts_again) return;
  if (!level || kernel->is_scan || (node->op == SF_OP_SCAN && kernel->terms.count))
    sf_give_up(e, other_axes);
  kernel->reduces |= level;
  kernel->is_scan = node->op == SF_OP_SCAN;
  e->has_result_to_store |= e->p->nodes[value.id].is_needed_whole;

  sf_term term = {.kind = SF_TERM_REDUCE,
                  .op = node->reduce.combine,
                  .dtype = accumulator_for(node, from->dtype),
                  .ref = (int)level};
  term.operands[0] = sf_cast_term(
      e, sf_express(e, node->operands[0], &place->position, 0, place->span), term.dtype);
  if (node->op == SF_OP_ARG_REDUCE) {
    term.kind = SF_TERM_ARG_REDUCE;
    term.dtype = SF_INT64;
    term.operands[1] = sf_index_term(e, position);
  }
  if (kernel->is_scan) term.kind = SF_TERM_SCAN;
  term.constant.integer = kernel->is_scan && term.dtype == SF_FLOAT64 && from->dtype != SF_FLOAT64;
  sf_occurrence occurrence = {SF_OCCURS_AS_REDUCTION, value, sf_add_term(e, term), {0}};
  sf_note_occurrence(e, occurrence, from->rank, &place->position);
  if (!kernel->is_scan) *place = (sf_mapping){.position = kept, .span = sf_result_levels(level)};
  place->term = sf_cast_term(e, occurrence.term, node->dtype);
}

/* Whether some term that `value` is made of passes the test. `older` terms came before its task. */
static bool reaches(const sf_expression *e, int value, int older,
                    bool (*test)(const sf_expression *, int)) {
  const sf_kernel *kernel = &e->group->kernel;
  bool *is_needed = SF_NEW(e->arena, bool, value + 1);
  is_needed[value] = true;
  for (int id = value; id > 0; id--) {
    if (!is_needed[id]) continue;
    if (id < older && test(e, id)) return true;
    for (int i = 0; i < 3; i++) is_needed[sf_term_of(kernel, id)->operands[i]] = true;
  }
  return false;
}

static bool finishes_last(const sf_expression *e, int id) {
  const sf_term *term = sf_term_of(&e->group->kernel, id);
  return sf_is_reduction(term) && term->ref == SF_KEPT;
}

static bool spares_memory(const sf_expression *e, int id) {
  const sf_kernel *kernel = &e->group->kernel;
  const sf_term *term = sf_term_of(kernel, id);
  return sf_is_reduction(term) || term->axes == sf_level_axes(kernel, SF_ALL_LEVELS);
}

static sf_store express_task(sf_expression *e, const sf_task *task, sf_mapping *place) {
  const sf_node *node = sf_planned(e->p, task->node);
  sf_store store = {.combine = SF_OP_COPY};
  int older = e->group->kernel.terms.count;
  if (task->kind == SF_TASK_SCATTER) {
    place->term = sf_express(e, node->operands[1], &place->position, 0, 0);
    place->position = sf_follow_subscripts(e, node, &place->position, &store.mask);
    store.combine = node->indexing.combine;
    e->group->kernel.is_scatter = true;
  } else if (task->from.buffer) {
    place->term = sf_load_term(e, node, task->from, &place->position, 0);
    e->latest_producer = sf_buffer_of(e->p, task->from.buffer)->last_write;
  } else if (task->kind == SF_TASK_COPY) {
    place->term = sf_express(e, task->node, &place->position, 0, place->span);
  } else if (sf_combines(e->p, node)) {
    reduce(e, task->node, place);
  } else {
    place->term = sf_express_anew(e, task->node, &place->position, 0, place->span);
    sf_note_occurrence(e, (sf_occurrence){SF_OCCURS_AS_ELEMENT, task->node, place->term, {0}},
                       node->rank, &place->position);
  }
  place->node = task->node;
  SF_PUSH(e->arena, e->group->nodes, task->node);
  if (task->kind == SF_TASK_ROOT) sf_note_mapping(e, &e->member_ids, *place);
  bool may_wait = place->span == SF_REDUCED && visited(e->p, task).id == task->node.id;
  if (!may_wait && reaches(e, place->term, older, finishes_last))
    sf_give_up(e, "it needs a column result, which is finished only after every row");
  store.value = place->term;
  store.span = place->span;
  return store;
}

/* The axis along which a form is likely to be contiguous; -1 unless it spans them all. */
static int fastest_axis(const sf_expression *e, int form) {
  const sf_form *own = &e->group->kernel.forms.items[form];
  if (own->use == SF_FORM_INDEX || own->axes != sf_level_axes(&e->group->kernel, SF_ALL_LEVELS))
    return -1;
  for (int axis = e->domain.count - 1; axis >= 0; axis--)
    if (sf_sym_is(e->env, e->group->forms.items[form].strides[axis], 1)) return axis;
  return -1;
}

static bool mixes_layouts(const sf_expression *e) {
  int common = -1;
  for (int form = 0; form < e->group->forms.count; form++) {
    int axis = fastest_axis(e, form);
    if (axis >= 0 && common >= 0 && axis != common) return true;
    if (axis >= 0) common = axis;
  }
  return false;
}

/* A kernel may overwrite an input only element for element, as it reads it. */
static void check_overwrite(sf_expression *e, int stored) {
  const sf_group *group = e->group;
  for (int form = 0; form < group->forms.count; form++) {
    const sf_form_sizes *read = &group->forms.items[form], *written = &group->forms.items[stored];
    if (read->buffer != written->buffer || group->kernel.forms.items[form].use != SF_FORM_LOAD)
      continue;
    if (group->kernel.reduces || group->kernel.forms.items[form].is_indirect ||
        memcmp(read, written, sizeof *read) != 0)
      sf_give_up(e, "it overwrites an input that the other still reads");
  }
}

static void judge_gain(sf_expression *e, const sf_tasks *tasks, const sf_mapping *place,
                       int older) {
  const sf_kernel *kernel = &e->group->kernel;
  const sf_node *first = sf_planned(e->p, tasks->items[0].node),
                *last = sf_planned(e->p, place->node);
  bool is_alike = !kernel->reduces && first->rank == last->rank &&
                  !memcmp(first->sizes, last->sizes, sizeof(sf_sym) * (size_t)last->rank);
  bool shares = reaches(e, place->term, older, spares_memory) || place->term < older;
  if (mixes_layouts(e) && (kernel->reduces || !shares))
    sf_give_up(e, "their operands are laid out along different axes");
  if (!shares && !is_alike) sf_give_up(e, "they have no operand in common");
}

static void add_task(sf_expression *e, const sf_tasks *tasks, int number, bool is_final,
                     sf_mapping *out_place) {
  const sf_task *task = &tasks->items[number];
  sf_kernel *kernel = &e->group->kernel;
  if (number && (kernel->is_scatter || task->kind == SF_TASK_SCATTER))
    sf_give_up(e, SF_LONE_SCATTER);
  if (!number)
    *out_place = place_first(e, visited(e->p, task));
  else if (!place_later(e, task, out_place) ||
           (kernel->is_scan && out_place->span != SF_TOP_LEVELS))
    sf_give_up(e, other_shape);
  if (sf_has_stopped(e)) return;
  sf_store store = express_task(e, task, out_place);
  const sf_buffer *buffer = sf_buffer_of(e->p, task->to.buffer);
  if (is_final && buffer->last_read < 0 && !buffer->is_returned &&
      buffer->kind != SF_BUFFER_ARGUMENT)
    return;
  store.form = sf_memory_form(e, sf_planned(e->p, task->node), task->to, &out_place->position, true,
                              &store.offset);
  sf_occurrence occurrence = {
      SF_OCCURS_AS_STORE, task->node, SF_PUSH(e->arena, kernel->stores, store), {0}};
  sf_note_occurrence(e, occurrence, sf_planned(e->p, task->node)->rank, &out_place->position);
}

static void check_nesting(sf_expression *e) {
  sf_write_reducers(&e->group->kernel, e->arena);
  if (!sf_takes_one_sweep(&e->group->kernel))
    sf_give_up(e, "it needs a product's results again, after a reduction of them");
}

static void add_tasks(sf_expression *e, const sf_tasks *tasks, int first, bool is_final) {
  const sf_kernel *kernel = &e->group->kernel;
  sf_mapping place = {0};
  int older = 0;
  for (int i = first; i < tasks->count && !sf_has_stopped(e); i++) {
    older = kernel->terms.count;
    add_task(e, tasks, i, is_final, &place);
  }
  for (int i = 0; i < kernel->stores.count && !sf_has_stopped(e); i++)
    check_overwrite(e, kernel->stores.items[i].form);
  if (!sf_has_stopped(e) && kernel->nested) check_nesting(e);
  if (!sf_has_stopped(e) && !is_final && tasks->count > 1) judge_gain(e, tasks, &place, older);
}

static sf_expression unstarted(sf_planner *p, sf_arena *arena, const sf_tasks *tasks, int step) {
  return (sf_expression){.p = p,
                         .arena = arena,
                         .step = step,
                         .refined = domain_of(p, sf_planned(p, visited(p, tasks->items))),
                         .starts_again = true};
}

/* Fits all the tasks afresh for as long as they ask for a finer domain. */
static sf_group *fit_tasks(sf_expression *e, const sf_tasks *tasks, bool is_final) {
  while (e->starts_again) {
    *e = (sf_expression){.p = e->p,
                         .arena = e->arena,
                         .env = e->p->env,
                         .step = e->step,
                         .latest_producer = -1,
                         .group = SF_NEW(e->arena, sf_group, 1),
                         .domain = e->refined};
    e->group->kernel.axis_count = e->domain.count;
    e->group->kernel.nested = e->domain.nested;
    memcpy(e->group->extents, e->domain.extents, sizeof e->group->extents);
    sf_intern_affine(e, (sf_affine){.constant = e->p->zero});
    add_tasks(e, tasks, 0, is_final);
  }
  return e->failure ? NULL : e->group;
}

sf_group *sf_fit_group(sf_planner *p, sf_arena *arena, const sf_tasks *tasks, int step,
                       bool is_final, int *out_latest_producer, const char **out_reason) {
  sf_expression e = unstarted(p, arena, tasks, step);
  sf_group *group = fit_tasks(&e, tasks, is_final);
  *out_latest_producer = e.latest_producer;
  *out_reason = e.failure;
  return group;
}

/* Tasks mostly join the group that the one before them joined. Fitting its earlier tasks again each
 * time would cost the square of its size. */
sf_group *sf_grow_group(sf_planner *p, int step, const char **out_reason) {
  const sf_tasks *tasks = &p->tasks.items[step];
  sf_expression *e = p->growing;
  if (e && e->step == step) {
    add_tasks(e, tasks, tasks->count - 1, false);
  } else {
    sf_arena_free(&p->growth);
    e = SF_NEW(&p->growth, sf_expression, 1);
    *e = unstarted(p, &p->growth, tasks, step);
  }
  sf_group *group = fit_tasks(e, tasks, false);
  p->growing = group ? e : NULL;
  *out_reason = e->failure;
  return group;
}
