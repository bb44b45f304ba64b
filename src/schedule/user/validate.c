/* Giving each shared loop its one parallel type, and then refusing what is illegal. */
#include "schedule/user/tensors.h"

/* Loop i of tensor t is number t * SF_MAX_LOOPS + i. Shared loops lead to one leader, which is the
 * one that was given a type if any was. */
typedef struct {
  sf_sched *sched;
  int *leaders;
} resolver;

static int leader_of(const resolver *r, int loop) {
  while (r->leaders[loop] != loop) loop = r->leaders[loop] = r->leaders[r->leaders[loop]];
  return loop;
}

static const sf_user_tensor *owner_of(const resolver *r, int loop) {
  return sf_tensor_of(r->sched, loop / SF_MAX_LOOPS);
}

static sf_loop_type given_type(const resolver *r, int loop) {
  return owner_of(r, loop)->types[loop % SF_MAX_LOOPS];
}

static sf_status share(const resolver *r, int a, int b, sf_error *err) {
  a = leader_of(r, a);
  b = leader_of(r, b);
  if (given_type(r, a) && given_type(r, b) && given_type(r, a) != given_type(r, b))
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s is bound to %s and axis %d of %s to %s, but they are one loop. "
                   "Give it one parallel type, or inline further out.",
                   a % SF_MAX_LOOPS, owner_of(r, a)->name, sf_loop_type_name(given_type(r, a)),
                   b % SF_MAX_LOOPS, owner_of(r, b)->name, sf_loop_type_name(given_type(r, b)));
  if (given_type(r, a))
    r->leaders[b] = a;
  else
    r->leaders[a] = b;
  return SF_OK;
}

static sf_status share_loops(const resolver *r, int id, const sf_edge *edge, sf_error *err) {
  const sf_user_tensor *consumer = sf_tensor_of(r->sched, id);
  const sf_user_tensor *producer = sf_tensor_of(r->sched, edge->producer);
  int places[SF_MAX_LOOPS];
  int matched = sf_match_loops(r->sched, &consumer->loops, consumer->loops.count, &edge->map,
                               producer, places);
  if (matched < producer->at)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s is inlined, but %s, which reads it, has no such loop. Transform "
                   "the two alike, and inline last.",
                   matched, producer->name, consumer->name);
  for (int i = 0; i < producer->at; i++)
    SF_TRY(share(r, edge->producer * SF_MAX_LOOPS + i, id * SF_MAX_LOOPS + places[i], err));
  return SF_OK;
}

static sf_status check_types(const sf_sched *sched, const sf_user_tensor *tensor, sf_error *err) {
  for (int i = 0; i < tensor->loops.count; i++) {
    sf_loop_type type = tensor->resolved[i];
    for (int k = i + 1; k < tensor->loops.count && type && type != SF_LOOP_UNROLL; k++)
      if (tensor->resolved[k] == type)
        return sf_fail(err, SF_ERR_SCHEDULE,
                       "axis %d and axis %d of %s are both bound to %s. Merge them, or bind one.",
                       i, k, tensor->name, sf_loop_type_name(type));
    int inner =
        type == SF_LOOP_VECTOR ? sf_vector_obstacle(sched, tensor, tensor->resolved, i) : -1;
    if (inner >= 0)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "axis %d of %s is a vector, but axis %d lies inside it. Move it innermost.", i,
                     tensor->name, inner);
  }
  return SF_OK;
}

/* Whether a consumer reads each element of a parallel loop where it was computed. Where a reshape
 * or an index comes between, the consumer computes what it needs itself. */
static bool stays_in_place(const resolver *r, const sf_user_tensor *consumer, const sf_edge *edge,
                           int loop) {
  sf_sched *sched = r->sched;
  const sf_user_tensor *producer = sf_tensor_of(r->sched, edge->producer);
  int axis = producer->loops.axes[loop];
  uint32_t mapped = 0;
  for (int root = 0; root < consumer->rank; root++)
    if (edge->map.roots[root] >= 0) mapped |= 1U << edge->map.roots[root];
  if (sf_user_axis_of(r->sched, axis)->roots & ~mapped) return true;
  for (int i = 0; i < consumer->loops.count; i++)
    if (consumer->resolved[i] == producer->resolved[loop] &&
        sf_project(sched, consumer->loops.axes[i], &edge->map) == axis)
      return true;
  return false;
}

static sf_status check_crossing(const resolver *r, const sf_user_tensor *consumer,
                                const sf_edge *edge, sf_error *err) {
  const sf_user_tensor *producer = sf_tensor_of(r->sched, edge->producer);
  for (int i = producer->at; i < producer->loops.count; i++) {
    sf_loop_type type = producer->resolved[i];
    bool is_grid = sf_is_grid_type(type);
    int axis = producer->loops.axes[i];
    if (!(is_grid || sf_is_thread_type(type)) ||
        producer->memory >= (is_grid ? SF_MEMORY_GLOBAL : SF_MEMORY_SHARED) ||
        sf_is_reducing(r->sched, producer, axis) || sf_is_broadcast(r->sched, producer, axis) ||
        stays_in_place(r, consumer, edge, i))
      continue;
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s is bound to %s, but %s reads it from other %s. Parallelize the "
                   "two alike, or keep %s in %s memory.",
                   i, producer->name, sf_loop_type_name(type), consumer->name,
                   is_grid ? "blocks" : "threads", producer->name, is_grid ? "global" : "shared");
  }
  return SF_OK;
}

/* Whether the tensor is computed from a reduction across a loop of this type. */
static bool follows_reduction(const resolver *r, int id, sf_loop_type type) {
  const bool *is_before = sf_related_tensors(&r->sched->arena, r->sched, id, false);
  for (int other = 1; other < r->sched->tensors.count; other++) {
    const sf_user_tensor *tensor = sf_tensor_of(r->sched, other);
    for (int i = 0; i < tensor->loops.count && is_before[other] && other != id; i++)
      if (tensor->resolved[i] == type && sf_is_reducing(r->sched, tensor, tensor->loops.axes[i]))
        return true;
  }
  return false;
}

static const char *text_of(const resolver *r, int id) {
  static const char *const memories[] = {"local", "shared", "global"};
  const sf_user_tensor *tensor = sf_tensor_of(r->sched, id);
  sf_text text = {.arena = &r->sched->arena};
  sf_text_add(&text, "%s %s [", tensor->name, memories[tensor->memory]);
  for (int i = 0; i < tensor->loops.count; i++) {
    int axis = tensor->loops.axes[i];
    sf_loop_type type = tensor->resolved[i];
    const char *scope = sf_is_thread_type(type) ? "block " : sf_is_grid_type(type) ? "grid " : "";
    sf_text_add(&text, "%s", !i ? "" : i == tensor->at ? " | " : ", ");
    if (sf_is_reducing(r->sched, tensor, axis))
      sf_text_add(&text, "%sreduction on ", scope);
    else if (*scope && sf_is_broadcast(r->sched, tensor, axis) && follows_reduction(r, id, type))
      sf_text_add(&text, "%sbroadcast on ", scope);
    sf_text_add(&text, "%s(%s)", sf_loop_type_name(type),
                sf_sym_text(r->sched->graph->env, sf_loop_extent(r->sched, tensor, axis)));
  }
  sf_text_add(&text, "%s]", tensor->at && tensor->at == tensor->loops.count ? " |" : "");
  return sf_text_string(&text);
}

static sf_status resolve_types(const resolver *r, const bool *is_live, sf_error *err) {
  for (int id = 1; id < r->sched->tensors.count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(r->sched, id);
    for (int i = 0; i < tensor->reads.count && is_live[tensor->value.id]; i++)
      SF_TRY(share_loops(r, id, &tensor->reads.items[i], err));
  }
  for (int id = 1; id < r->sched->tensors.count; id++) {
    sf_user_tensor *tensor = sf_tensor_of(r->sched, id);
    for (int i = 0; i < tensor->loops.count; i++) {
      int leader = leader_of(r, id * SF_MAX_LOOPS + i);
      const sf_user_tensor *giver = owner_of(r, leader);
      tensor->resolved[i] = tensor->is_input ? SF_LOOP_SERIAL : given_type(r, leader);
      if (tensor->resolved[i] != SF_LOOP_VECTOR) continue;
      int64_t width = 1;
      sf_sym extent = sf_loop_extent(r->sched, giver, giver->loops.axes[leader % SF_MAX_LOOPS]);
      sf_sym_is_int(r->sched->graph->env, extent, &width);
      tensor->vector_width = (int)sf_min(width, SF_WIDEST_VECTOR);
    }
  }
  return SF_OK;
}

static sf_status resolve(sf_sched *sched, sf_error *err) {
  sf_arena *arena = &sched->arena;
  SF_TRY(sf_graph_usable(sched->graph, err));
  int count = sched->tensors.count;
  resolver r = {sched, SF_NEW(arena, int, count *SF_MAX_LOOPS)};
  for (int loop = 0; loop < count * SF_MAX_LOOPS; loop++) r.leaders[loop] = loop;
  const bool *is_live = sf_live_nodes(arena, sched->graph);
  SF_TRY(resolve_types(&r, is_live, err));
  for (int id = 1; id < count; id++) {
    sf_user_tensor *tensor = sf_tensor_of(sched, id);
    tensor->text = NULL;
    if (!is_live[tensor->value.id]) continue;
    SF_TRY(check_types(sched, tensor, err));
    for (int i = 0; i < tensor->reads.count; i++)
      SF_TRY(check_crossing(&r, tensor, &tensor->reads.items[i], err));
    tensor->text = text_of(&r, id);
  }
  return sf_env_status(sched->graph->env, err);
}

sf_status sf_prepare_tensors(sf_sched *sched, sf_followed *out_followed, sf_error *err) {
  sf_catch_up(sched);
  SF_TRY(resolve(sched, err));
  out_followed->values = SF_NEW(&sched->arena, sf_value *, sched->tensors.count);
  for (int id = 0; id < sched->tensors.count; id++) {
    sf_user_tensor *tensor = sf_tensor_of(sched, id);
    tensor->simplified = tensor->value;
    out_followed->values[id] = &tensor->simplified;
    if (!id || !sf_is_touched(tensor)) continue;
    if (sched->recorded.primitives.count)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "%s has loops of its own, and kernels have primitives. Schedule the tensors "
                     "or the kernels.",
                     tensor->name);
    out_followed->count = sched->tensors.count;
  }
  return SF_OK;
}

/* Producers come first. */
static void add_text(const sf_sched *sched, int id, bool *is_added, sf_text *text) {
  const sf_user_tensor *tensor = sf_tensor_of(sched, id);
  if (is_added[id] || !tensor->text) return;
  is_added[id] = true;
  for (int i = 0; i < tensor->reads.count; i++)
    add_text(sched, tensor->reads.items[i].producer, is_added, text);
  sf_text_add(text, "%s\n", tensor->text);
}

static sf_status write_text(sf_sched *sched, char **out_text, sf_error *err) {
  sf_text text = {.arena = &sched->arena};
  SF_TRY(resolve(sched, err));
  bool *is_added = SF_NEW(&sched->arena, bool, sched->tensors.count);
  const sf_primitive *recorded = sched->recorded.primitives.items;
  for (int id = 1; id < sched->tensors.count && !sched->recorded.primitives.count; id++)
    add_text(sched, id, is_added, &text);
  for (int i = 0; i < sched->recorded.primitives.count; i++) {
    if (!i || recorded[i].kernel != recorded[i - 1].kernel)
      sf_print_kernel_choice(&text, recorded[i].kernel);
    sf_print_primitive(&text, &recorded[i]);
    sf_text_add(&text, "\n");
  }
  return sf_text_to_heap(&text, out_text, err);
}

sf_status sf_sched_text(sf_sched *sched, char **out_text, sf_error *err) {
  SF_SCHEDULING(sched, err, write_text(sched, out_text, err));
}
