/* Turning a graph's roots into tasks, and the tasks into steps. */
#include "fuse/planner.h"

enum { MOST_TASKS = 32, MOST_CANDIDATES = 4 };

static int add_step(sf_planner *p, sf_plan_step step) {
  SF_PUSH(p->arena, p->tasks, (sf_tasks){0});
  return SF_PUSH(p->arena, p->plan->steps, step);
}

static void raise_to(int *step, int later) { *step = (int)sf_max(*step, later); }

static void note_accesses(sf_planner *p, const sf_group *group, int step) {
  for (int form = 0; form < group->forms.count; form++) {
    sf_buffer *buffer = sf_buffer_of(p, group->forms.items[form].buffer);
    raise_to(group->kernel.forms.items[form].use == SF_FORM_STORE ? &buffer->last_write
                                                                  : &buffer->last_read,
             step);
  }
}

static bool try_step(sf_planner *p, sf_task task, int step, const char **out_reason) {
  sf_tasks *tasks = &p->tasks.items[step];
  *out_reason = SF_TOO_LARGE;
  if (tasks->count == MOST_TASKS) return false;
  SF_PUSH(p->arena, *tasks, task);
  const sf_group *group = sf_grow_group(p, step, out_reason);
  if (group) note_accesses(p, group, step);
  tasks->count -= !group;
  return group;
}

typedef struct {
  int steps[MOST_CANDIDATES], count;
} candidates;

static void consider(const sf_planner *p, candidates *list, int step, int earliest) {
  if (step < earliest || step < 0 || p->plan->steps.items[step].node.id ||
      list->count == MOST_CANDIDATES)
    return;
  for (int i = 0; i < list->count; i++)
    if (list->steps[i] == step) return;
  list->steps[list->count++] = step;
}

/* The task's producer, then the groups that read what it reads, then the newest group. */
static candidates find_candidates(const sf_planner *p, sf_task task, const sf_group *alone,
                                  int producer) {
  const sf_buffer *target = sf_buffer_of(p, task.to.buffer);
  candidates list = {0};
  int earliest = (int)sf_max(producer + (task.from.buffer != 0), p->last_barrier);
  if (task.kind == SF_TASK_SCATTER) return list;
  if (target->kind == SF_BUFFER_ARGUMENT && !p->may_update_early) return list;
  if (target->kind == SF_BUFFER_ARGUMENT) raise_to(&earliest, target->last_read);
  consider(p, &list, producer, earliest);
  for (int form = 0; form < alone->forms.count; form++)
    if (alone->kernel.forms.items[form].use == SF_FORM_LOAD)
      consider(p, &list, sf_buffer_of(p, alone->forms.items[form].buffer)->last_read, earliest);
  consider(p, &list, p->plan->steps.count - 1, earliest);
  return list;
}

/* A norm needs whole rows, so with it a residual sum could be no matmul's epilogue. Apart, the
 * matmul's own result is never stored. */
static bool spoils_epilogue(const sf_planner *p, sf_task task, int step) {
  const sf_tasks *tasks = &p->tasks.items[step];
  if (!p->favours_epilogues || !p->nodes[task.node.id].leads_to_spread ||
      !sf_combines(p, sf_planned(p, task.node)))
    return false;
  for (int i = 0; i < tasks->count; i++)
    if (!p->nodes[tasks->items[i].node.id].is_residual) return false;
  return true;
}

static sf_status place_root(sf_planner *p, sf_value value, sf_error *err);

/* Makes roots of a node's operands, when all of it is too much for one kernel. */
static sf_status shed_operands(sf_planner *p, sf_task task, sf_error *err) {
  const sf_node *node = sf_planned(p, task.node);
  bool is_whole = task.kind == SF_TASK_COPY, has_shed = false;
  for (int i = task.kind == SF_TASK_SCATTER; i < (is_whole ? 1 : node->operand_count); i++) {
    sf_value operand = is_whole ? task.node : node->operands[i];
    if (p->nodes[operand.id].is_root) continue;
    p->nodes[operand.id].location = sf_new_location(p, operand);
    p->nodes[operand.id].is_root = has_shed = true;
    p->growing = NULL; /* it may have computed the operand in place */
    SF_TRY(place_root(p, operand, err));
  }
  if (has_shed) return SF_OK;
  return sf_fail(err, SF_ERR_LIMIT,
                 "one %s has too many axes and operands for a kernel. Split it in two.",
                 sf_op_describe(node->op)->name);
}

static sf_status place_task(sf_planner *p, sf_task task, int *out_step, sf_error *err) {
  const char *reason = NULL, *first_reason = NULL;
  int producer = -1;
  const sf_group *alone = sf_fit_group(p, &p->trial, &(sf_tasks){&task, 1, 1}, p->plan->steps.count,
                                       false, &producer, &reason);
  candidates list = alone ? find_candidates(p, task, alone, producer) : (candidates){0};
  sf_arena_free(&p->trial);
  if (!alone) {
    SF_TRY(shed_operands(p, task, err));
    return place_task(p, task, out_step, err);
  }
  for (int i = 0; i < list.count; i++) {
    reason = "the step before is left to a matmul's epilogue";
    if (!spoils_epilogue(p, task, list.steps[i]) &&
        try_step(p, task, *out_step = list.steps[i], &reason))
      return SF_OK;
    if (!i || list.steps[i] == p->plan->steps.count - 1) first_reason = reason;
  }
  if (task.kind == SF_TASK_SCATTER) first_reason = SF_LONE_SCATTER;
  *out_step = add_step(p, (sf_plan_step){.unfused = first_reason});
  if (try_step(p, task, *out_step, &reason)) return SF_OK;
  return sf_fail(err, SF_ERR_INTERNAL, "no kernel could be planned: %s", reason);
}

static sf_status place_copy(sf_planner *p, sf_task task, sf_error *err) {
  int step = 0;
  return place_task(p, task, &step, err);
}

static void pass_part(sf_planner *p, const sf_node *cat, int part, sf_location *window) {
  sf_sym length = sf_planned(p, cat->operands[part])->sizes[cat->axis];
  window->offset =
      sf_sym_add(p->env, window->offset, sf_sym_mul(p->env, length, window->strides[cat->axis]));
}

/* A result that only a cat takes need not wait for the other parts, if the cat's size is known. */
static void find_early_parts(sf_planner *p) {
  for (uint32_t id = 1, barrier = 0; id < (uint32_t)p->graph->nodes.count; id++) {
    const sf_node *cat = &p->graph->nodes.items[id];
    if (p->nodes[id].binds_symbol || sf_is_barrier(cat)) barrier = id;
    sf_location window = p->nodes[id].location;
    for (int i = 0; cat->op == SF_OP_CAT && !sf_can_inline(p, cat) && i < cat->operand_count; i++) {
      sf_value part = cat->operands[i];
      if (sf_planned(p, part)->op == SF_OP_RESULT && part.id > barrier &&
          p->nodes[part.id].uses == 1)
        p->nodes[part.id].window = window;
      pass_part(p, cat, i, &window);
    }
  }
}

static sf_status place_parts(sf_planner *p, const sf_node *cat, sf_node_plan *plan, sf_error *err) {
  sf_location window = plan->location;
  int last = -1;
  for (int i = 0; i < cat->operand_count; i++) {
    const sf_node_plan *part = &p->nodes[cat->operands[i].id];
    int step = part->copy_step;
    if (!part->window.buffer || !sf_sym_same(part->window.offset, window.offset))
      SF_TRY(place_task(p, (sf_task){SF_TASK_COPY, cat->operands[i], window, {0}}, &step, err));
    raise_to(&last, step);
    pass_part(p, cat, i, &window);
  }
  plan->step = last;
  return SF_OK;
}

static sf_status place_root(sf_planner *p, sf_value value, sf_error *err) {
  const sf_node *node = sf_planned(p, value);
  sf_node_plan *plan = &p->nodes[value.id];
  sf_task task = {SF_TASK_ROOT, value, plan->location, {0}};
  if (node->op == SF_OP_CAT && !sf_can_inline(p, node)) return place_parts(p, node, plan, err);
  if (node->op == SF_OP_SCATTER) {
    task.kind = SF_TASK_SCATTER;
    if (p->nodes[node->operands[0].id].location.buffer != plan->location.buffer)
      SF_TRY(place_copy(p, (sf_task){SF_TASK_COPY, node->operands[0], plan->location, {0}}, err));
  }
  int step = 0;
  SF_TRY(place_task(p, task, &step, err));
  plan->step = step;
  return SF_OK;
}

static void place_host_work(sf_planner *p, sf_value value) {
  const sf_node *node = sf_planned(p, value);
  sf_location *operands = SF_NEW(p->arena, sf_location, node->operand_count);
  int step = p->nodes[value.id].step =
      add_step(p, (sf_plan_step){.node = value, .operands = operands});
  for (int i = 0; i < node->operand_count; i++) {
    sf_value root;
    operands[i] = sf_location_of(p, node->operands[i], &root);
    sf_buffer_of(p, operands[i].buffer)->last_read = step;
  }
  if (p->nodes[value.id].binds_symbol || sf_is_barrier(node)) p->last_barrier = step;
}

static bool is_updated(const sf_planner *p, const sf_buffer *buffer) {
  if (buffer->kind != SF_BUFFER_ARGUMENT) return false;
  return !p->may_update_early ||
         p->graph->parameters.items[sf_planned(p, buffer->node)->memory.position].write_back;
}

/* Whatever comes from an input that may change is set aside before the first input is written. */
static sf_status place_write_backs(sf_planner *p, sf_error *err) {
  sf_tasks writes = {0};
  for (int i = 0; i < p->graph->write_backs.count; i++) {
    sf_write_back written = p->graph->write_backs.items[i];
    sf_task task = {SF_TASK_COPY, written.value, p->nodes[written.input.id].location, {0}};
    if (p->nodes[written.value.id].location.buffer == task.to.buffer &&
        !p->nodes[written.value.id].is_alias)
      continue;
    sf_value root;
    if (is_updated(p, sf_buffer_of(p, sf_location_of(p, written.value, &root).buffer))) {
      task.from = sf_new_location(p, written.value);
      SF_TRY(place_copy(p, (sf_task){SF_TASK_COPY, written.value, task.from, {0}}, err));
    }
    SF_PUSH(p->arena, writes, task);
    p->plan->assumes_disjoint_inputs = p->may_update_early;
  }
  for (int i = 0, step = 0; i < writes.count; i++) {
    SF_TRY(place_task(p, writes.items[i], &step, err));
    sf_read_from_input(p, writes.items[i], step);
  }
  return SF_OK;
}

static sf_status finish_groups(sf_planner *p, sf_error *err) {
  for (int step = 0; step < p->plan->steps.count; step++) {
    if (p->plan->steps.items[step].node.id) continue;
    int producer = 0;
    const char *reason = NULL;
    sf_group *group =
        sf_fit_group(p, p->arena, &p->tasks.items[step], step, true, &producer, &reason);
    if (!group) return sf_fail(err, SF_ERR_INTERNAL, "a planned kernel no longer fits: %s", reason);
    sf_mark_approximations(&group->kernel, p->arena);
    sf_write_reducers(&group->kernel, p->arena);
    if (group->kernel.stores.count) p->plan->steps.items[step].group = group;
  }
  return SF_OK;
}

static bool is_host_work(const sf_node *node) {
  return node->op == SF_OP_CALL || node->op == SF_OP_ITEM;
}

/* A call that reads no tensor, such as the one for random seeds, runs straight after the host's
 * earlier work, where it parts no kernels. Returns the first host work left to place. */
static uint32_t place_calls_early(sf_planner *p, uint32_t id) {
  for (; id < (uint32_t)p->graph->nodes.count; id++) {
    const sf_node *node = &p->graph->nodes.items[id];
    if (!is_host_work(node)) continue;
    if (node->operand_count || sf_is_barrier(node) || p->nodes[id].binds_symbol) break;
    place_host_work(p, (sf_value){id});
  }
  return id;
}

static sf_status plan_all(sf_planner *p, sf_error *err) {
  const sf_graph *graph = p->graph;
  p->nodes = SF_NEW(p->arena, sf_node_plan, graph->nodes.count);
  p->symbol_sources = sf_symbol_sources(p->arena, graph);
  for (int i = 0; i < sf_env_symbol_count(p->env); i++)
    if (p->symbol_sources[i] > 0) p->nodes[p->symbol_sources[i]].binds_symbol = true;
  sf_find_roots(p);
  sf_assign_locations(p);
  find_early_parts(p);
  uint32_t next_host_work = place_calls_early(p, 1);
  for (sf_value value = {1}; value.id < (uint32_t)graph->nodes.count; value.id++) {
    const sf_node *node = sf_planned(p, value);
    sf_node_plan *plan = &p->nodes[value.id];
    if (value.id == next_host_work) {
      place_host_work(p, value);
      next_host_work = place_calls_early(p, value.id + 1);
    } else if (node->op == SF_OP_RESULT)
      plan->step = sf_buffer_of(p, plan->location.buffer)->last_write =
          p->nodes[node->operands[0].id].step;
    else if (plan->is_root && !plan->is_alias && node->op != SF_OP_INPUT && !is_host_work(node))
      SF_TRY(place_root(p, value, err));
    if (plan->window.buffer)
      SF_TRY(
          place_task(p, (sf_task){SF_TASK_COPY, value, plan->window, {0}}, &plan->copy_step, err));
  }
  for (int i = 0; i < p->output_copies.count; i++)
    SF_TRY(place_copy(p, p->output_copies.items[i], err));
  SF_TRY(place_write_backs(p, err));
  SF_TRY(finish_groups(p, err));
  SF_TRY(sf_env_status(p->env, err));
  return p->error.status ? sf_fail(err, p->error.status, "%s", p->error.message) : SF_OK;
}

static sf_status rescued_plan(sf_planner *p, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, plan_all(p, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_plan_graph(sf_arena *arena, const sf_graph *graph, sf_plan_options options,
                        sf_plan *out_plan, sf_error *err) {
  *out_plan = (sf_plan){0};
  sf_planner p = {.arena = arena,
                  .graph = graph,
                  .env = graph->env,
                  .padding = options.padding,
                  .may_update_early = options.may_update_early,
                  .schedules_tensors = options.schedules_tensors,
                  .favours_epilogues = options.favours_epilogues,
                  .plan = out_plan,
                  .last_barrier = -1,
                  .zero = sf_sym_int(graph->env, 0),
                  .one = sf_sym_int(graph->env, 1)};
  sf_status status = rescued_plan(&p, err);
  sf_arena_free(&p.trial);
  sf_arena_free(&p.growth);
  return status;
}
