/* A schedule by hand is applied once, as a trial. That finds its mistakes early, and leaves the
 * kernel its list of primitives and what each call must be tested for. */
#include "compile/by_hand.h"

#include "lower/lower.h"

#include <stdio.h>

typedef struct {
  sf_arena *arena; /* the program's */
  const sf_sched *sched;
  int number;
  sf_scheduled_kernel scheduled;
} trial;

/* The kernel's first primitive of this kind, or of any for SF_PRIMITIVE_COUNT; or NULL. */
static const sf_primitive *find_primitive(const trial *t, sf_primitive_kind kind) {
  const sf_primitive_list *list = sf_recorded_primitives(t->sched);
  for (const sf_primitive *p = list->primitives.items;
       p < list->primitives.items + list->primitives.count; p++)
    if (p->kernel == t->number && (p->kind == kind || kind == SF_PRIMITIVE_COUNT)) return p;
  return NULL;
}

static bool is_for_other_machine(const trial *t) {
  const sf_primitive *assumed = find_primitive(t, SF_PRIMITIVE_ASSUME_MACHINE);
  return assumed && assumed->arguments[0] != t->scheduled.machine->is_cuda;
}

static void limit(sf_schedule *s, const char *what, sf_sym size, int64_t most) {
  sf_limit_size(
      s, size, most,
      sf_format(s->arena, "there would be {} %s, and the limit is %" PRId64 ".", what, most));
}

static void limit_launch(sf_schedule *s, const sf_ir *launch) {
  limit(s, "threads in a block", sf_sym_product(s->env, SF_COUNT(launch->threads), launch->threads),
        launch->most_threads);
  limit(s, "threads along z", launch->threads[2], SF_MOST_THREADS_Z);
  limit(s, "blocks in a cluster", launch->cluster, s->machine->max_cluster);
  limit(s, "bytes of shared memory", launch->shared_bytes, s->machine->shared_per_block);
}

/* No call could use such a schedule. */
static sf_status refuse_broken_limits(const sf_schedule *s, sf_error *err) {
  for (const sf_limit *each = s->limits.items; each < s->limits.items + s->limits.count; each++) {
    if (!sf_sym_is(s->env, each->holds, 0)) continue;
    const char *mark = each->message ? strstr(each->message, "{}") : NULL;
    if (!mark) return sf_fail(err, SF_ERR_SCHEDULE, "no extents can keep all of its conditions.");
    return sf_fail(err, SF_ERR_SCHEDULE, "%.*s%s%s", (int)(mark - each->message), each->message,
                   sf_sym_text(s->env, each->values[0]), mark + 2);
  }
  return sf_env_status(s->env, err);
}

static sf_status apply_recorded(trial *t, sf_error *err) {
  sf_scheduled_kernel *k = &t->scheduled;
  sf_schedule *s = &k->schedule;
  const sf_primitive_list *list = sf_recorded_primitives(t->sched);
  k->assumed.head.is_stated = true;
  k->assumed.head.refuses_others = find_primitive(t, SF_PRIMITIVE_REFUSE_OTHER_CALLS);
  if (is_for_other_machine(t))
    return k->assumed.head.refuses_others
               ? sf_fail(err, SF_ERR_SCHEDULE, "it assumes another kind of machine.")
               : SF_OK;
  SF_TRY(sf_stated_class(list, t->number, k->kernel, k->machine, &k->assumed.head.class, err));
  sf_schedule_start(s, &k->arena, k->env, k->kernel, k->machine, &k->assumed.head.class);
  sf_apply_list(s, list, t->number);
  sf_order order;
  sf_lowered lowered;
  SF_TRY(sf_order_stages(s, &order, err));
  SF_TRY(sf_check_legality(s, &order, err));
  SF_TRY(sf_lower(s, &order, &lowered, err));
  for (int i = 0; i < lowered.launches.count && k->machine->is_cuda; i++)
    limit_launch(s, lowered.launches.items[i]);
  return refuse_broken_limits(s, err);
}

/* Says what was broken, and by which extents. */
static sf_limit explained(const sf_schedule *s, sf_limit limit) {
  if (limit.message) return limit;
  sf_text text = {.arena = s->arena};
  sf_text_add(&text, "it needs %.200s", sf_sym_text(s->env, limit.holds));
  for (int d = 0; d < sf_min(s->class->count, SF_COUNT(limit.values)); d++) {
    sf_text_add(&text, "%s n%d is {}", d ? "," : ", but", d);
    limit.values[d] = sf_env_symbol(s->env, d).symbol;
  }
  limit.message = sf_format(s->arena, "%s.", text.chars);
  return limit;
}

static sf_status keep_assumptions(trial *t, sf_kernel *kernel, sf_error *err) {
  const sf_schedule *s = &t->scheduled.schedule;
  sf_assumptions *assumed = SF_COPY(t->arena, &t->scheduled.assumed, 1);
  assumed->vectors.items = SF_COPY(t->arena, assumed->vectors.items, assumed->vectors.count);
  assumed->code = sf_sym_code_create(t->arena, s->env);
  for (int i = 0; i < s->limits.count; i++) {
    sf_limit limit = explained(s, s->limits.items[i]);
    sf_requirement added = {.holds = sf_sym_code_slot(assumed->code, limit.holds)};
    for (int k = 0; k < SF_COUNT(limit.values) && limit.values[k].id; k++)
      added.values[k] = sf_sym_code_slot(assumed->code, limit.values[k]);
    added.end = sf_sym_code_size(assumed->code);
    snprintf(added.message, sizeof added.message, "%s", limit.message);
    SF_PUSH(t->arena, assumed->requirements, added);
  }
  if (!assumed->head.is_stated)
    assumed->head.points = sf_sym_code_slot(assumed->code, t->scheduled.points);
  kernel->assumptions = assumed;
  if (sf_sym_code_size(assumed->code) <= SF_MAX_REQUIREMENT_SLOTS) return SF_OK;
  return sf_fail(err, SF_ERR_LIMIT, "the schedule has too many different loops. Use fewer.");
}

static sf_status attach(trial *t, sf_kernel *kernel, sf_error *err) {
  const sf_schedule *s = &t->scheduled.schedule;
  if (!find_primitive(t, SF_PRIMITIVE_COUNT)) {
    SF_TRY(sf_translate_tensors(t->sched, &t->scheduled, err));
  } else {
    sf_status status = apply_recorded(t, err);
    if (status != SF_OK) return sf_add_context(err, "the schedule of kernel %d", t->number), status;
  }
  if (!s->kernel) return SF_OK;
  kernel->schedule = sf_arena_string(t->arena, sf_schedule_text(s, 0));
  return keep_assumptions(t, kernel, err);
}

static sf_status rescued_attach(trial *t, sf_kernel *kernel, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, attach(t, kernel, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_attach_schedules(sf_arena *arena, const sf_sched *sched, const sf_machine *machine,
                              const sf_env *env, sf_plan *plan, sf_error *err) {
  int count = 0;
  for (int i = 0; i < plan->steps.count; i++) {
    sf_group *group = plan->steps.items[i].group;
    if (!group) continue;
    trial t = {arena,
               sched,
               count++,
               {.env = sf_env_create(),
                .machine = machine,
                .kernel = &group->kernel,
                .occurrences = &group->occurrences}};
    if (!t.scheduled.env) return sf_out_of_memory(err);
    for (int axis = 0; axis < group->kernel.axis_count; axis++)
      sf_sym_is_int(env, group->extents[axis], &t.scheduled.literals[axis]);
    sf_status status = rescued_attach(&t, &group->kernel, err);
    sf_env_release(t.scheduled.env);
    sf_arena_free(&t.scheduled.arena);
    SF_TRY(status);
  }
  const sf_primitive_list *list = sf_recorded_primitives(sched);
  for (int i = 0; i < list->primitives.count; i++) {
    trial t = {arena, sched, list->primitives.items[i].kernel, {.machine = machine}};
    if (t.number >= count && !is_for_other_machine(&t))
      return sf_fail(err, SF_ERR_SCHEDULE, "there is no kernel %d to schedule: the program has %d.",
                     t.number, count);
  }
  return SF_OK;
}
