/* Computing tensors inside the loops of their consumers. */
#include "schedule/user/tensors.h"

int sf_match_loops(sf_sched *sched, const sf_nest *loops, int count, const sf_root_map *map,
                   const sf_user_tensor *producer, int *out_places) {
  int matched = 0;
  for (int i = 0; i < count && matched < producer->loops.count; i++) {
    int axis = sf_project(sched, loops->axes[i], map);
    if (axis < 0) continue;
    if (axis != producer->loops.axes[matched]) break;
    out_places[matched++] = i;
  }
  return matched;
}

int sf_shared_loop_count(sf_sched *sched, const sf_user_tensor *tensor) {
  int shared = tensor->at, places[SF_MAX_LOOPS];
  for (int i = 0; i < tensor->reads.count; i++) {
    const sf_edge *edge = &tensor->reads.items[i];
    const sf_user_tensor *producer = sf_tensor_of(sched, edge->producer);
    if (!producer->at) continue;
    int matched =
        sf_match_loops(sched, &tensor->loops, tensor->loops.count, &edge->map, producer, places);
    if (matched) shared = (int)sf_max(shared, places[sf_min(matched, producer->at) - 1] + 1);
  }
  return shared;
}

static bool reads(const sf_user_tensor *consumer, int producer) {
  for (int i = 0; i < consumer->reads.count; i++)
    if (consumer->reads.items[i].producer == producer) return true;
  return false;
}

/* Whether some consumer of the tensor bypasses the reduction, and later meets its result. */
static bool is_needed_again(sf_sched *sched, int id, int reduction) {
  const bool *is_before = sf_related_tensors(&sched->arena, sched, reduction, false);
  const bool *is_after = sf_related_tensors(&sched->arena, sched, reduction, true);
  for (int consumer = 1; consumer < sched->tensors.count; consumer++) {
    if (is_before[consumer] || !reads(sf_tensor_of(sched, consumer), id)) continue;
    const bool *follows = sf_related_tensors(&sched->arena, sched, consumer, true);
    for (int later = 1; later < sched->tensors.count; later++)
      if (follows[later] && is_after[later]) return true;
  }
  return false;
}

/* The roots along which all of a tensor must be kept until a reduction has finished. */
static uint32_t persistent_roots(sf_sched *sched, int id) {
  int consumers = 0;
  for (int other = 1; other < sched->tensors.count; other++)
    consumers += reads(sf_tensor_of(sched, other), id);
  if (consumers < 2) return 0;
  const bool *is_later = sf_related_tensors(&sched->arena, sched, id, true);
  const sf_root_map *maps = sf_follow_roots(sched, &sched->arena, id);
  uint32_t roots = 0;
  for (int other = 1; other < sched->tensors.count; other++) {
    uint32_t reduced = 0,
             its = other != id && is_later[other] ? sf_tensor_of(sched, other)->reduced : 0;
    for (int root = 0; root < SF_MAX_RANK; root++)
      if (maps[other].roots[root] >= 0 && its >> maps[other].roots[root] & 1) reduced |= 1U << root;
    if (reduced & ~roots && is_needed_again(sched, id, other)) roots |= reduced;
  }
  return roots;
}

typedef struct {
  int position;
  const char *obstacle; /* what is wrong with the loop at that position */
} depth;

static depth deepest_position(sf_sched *sched, int id, bool stays_outside_vectors) {
  const sf_user_tensor *tensor = sf_tensor_of(sched, id);
  uint32_t persistent = persistent_roots(sched, id);
  depth most = {tensor->loops.count, NULL};
  for (int i = tensor->loops.count - 1; i >= 0; i--) {
    int axis = tensor->loops.axes[i];
    if (stays_outside_vectors && tensor->types[i] >= SF_LOOP_VECTOR) most.position = i;
    if (sf_user_axis_of(sched, axis)->roots & persistent)
      most = (depth){i, "it is needed again after a reduction along it"};
    if (sf_is_reducing(sched, tensor, axis)) most = (depth){i, "it is reduced"};
  }
  for (int other = 1; other < sched->tensors.count; other++) {
    const sf_user_tensor *consumer = sf_tensor_of(sched, other);
    for (int i = 0; i < consumer->reads.count; i++) {
      const sf_edge *edge = &consumer->reads.items[i];
      if (edge->producer != id) continue;
      int places[SF_MAX_LOOPS];
      int matched = sf_match_loops(sched, &consumer->loops, consumer->loops.count, &edge->map,
                                   tensor, places);
      for (int k = matched - 1; k >= 0 && stays_outside_vectors; k--)
        if (consumer->types[places[k]] == SF_LOOP_VECTOR) matched = k;
      if (matched < most.position)
        most = (depth){matched, sf_format(&sched->arena, "%s has no such loop", consumer->name)};
    }
  }
  return most;
}

static void inline_to(sf_user_tensor *tensor, int position) {
  if (!tensor->is_input) tensor->at = (int)sf_max(tensor->at, position);
}

static sf_status inline_most(sf_sched *sched, sf_selection selection, sf_error *err) {
  bool *selected = NULL;
  SF_TRY(sf_select_tensors(sched, selection, &selected, err));
  for (int id = 1; id < sched->tensors.count; id++)
    if (selected[id])
      inline_to(sf_tensor_of(sched, id), deepest_position(sched, id, true).position);
  return SF_OK;
}

sf_status sf_sched_inline_most(sf_sched *sched, sf_selection selection, sf_error *err) {
  SF_SCHEDULING(sched, err, inline_most(sched, selection, err));
}

static sf_status inline_at(sf_sched *sched, sf_sched_tensor handle, int position,
                           bool is_best_effort, sf_selection selection, sf_error *err) {
  sf_spread spread;
  SF_TRY(sf_start_spread(sched, handle, position, selection, &spread, err));
  int count = sched->tensors.count, places[SF_MAX_LOOPS];
  int *positions = SF_NEW(&sched->arena, int, count);
  for (int id = 1; id < count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(sched, id);
    if (!spread.selected[id] || tensor->is_input) continue;
    int wanted = sf_match_loops(sched, &spread.reference->loops, spread.position, &spread.maps[id],
                                tensor, places);
    depth most = deepest_position(sched, id, is_best_effort);
    if (wanted > most.position && !is_best_effort)
      return sf_fail(
          err, SF_ERR_SCHEDULE,
          "axis %d of %s cannot be inlined: %s. Inline further out, or with best effort.",
          most.position, tensor->name, most.obstacle);
    positions[id] = (int)sf_min(wanted, most.position);
  }
  for (int id = 1; id < count; id++) inline_to(sf_tensor_of(sched, id), positions[id]);
  return SF_OK;
}

sf_status sf_sched_inline_at(sf_sched *sched, sf_sched_tensor reference, int position,
                             bool is_best_effort, sf_selection selection, sf_error *err) {
  SF_SCHEDULING(sched, err, inline_at(sched, reference, position, is_best_effort, selection, err));
}

/* Leaves alone a tensor's reduced roots, and its loops if they begin as the consumer's do. */
static sf_nest loops_under(sf_sched *sched, const sf_user_tensor *consumer, int position,
                           sf_root_map *map, const sf_user_tensor *tensor) {
  int wanted = 0, places[SF_MAX_LOOPS];
  bool is_own_partial = tensor->reduction.id && tensor->reduction.id == consumer->reduction.id;
  for (int root = 0; root < consumer->rank && !is_own_partial; root++)
    if (map->roots[root] >= 0 && tensor->reduced >> map->roots[root] & 1) map->roots[root] = -1;
  for (int i = 0; i < position; i++) wanted += sf_project(sched, consumer->loops.axes[i], map) >= 0;
  if (sf_match_loops(sched, &consumer->loops, position, map, tensor, places) == wanted)
    return tensor->loops;
  return sf_loops_like(sched, consumer, *map, tensor);
}

static sf_status compute_at(sf_sched *sched, sf_sched_tensor handle, sf_sched_tensor target,
                            int position, sf_error *err) {
  sf_user_tensor *producer = NULL;
  sf_spread spread;
  SF_TRY(sf_find_tensor(sched, handle, &producer, err));
  SF_TRY(sf_start_spread(sched, target, position, (sf_selection){0}, &spread, err));
  const sf_user_tensor *consumer = spread.reference;
  bool *is_between = sf_related_tensors(&sched->arena, sched, (int)target.id, false);
  const bool *is_later = sf_related_tensors(&sched->arena, sched, (int)handle.id, true);
  if (producer == consumer || !is_between[handle.id])
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "%s cannot be computed at any axis of %s, which is not computed from it.",
                   producer->name, consumer->name);
  int count = sched->tensors.count, places[SF_MAX_LOOPS];
  for (int id = 1; id < count; id++)
    is_between[id] &= is_later[id] && id != (int)target.id && !sf_tensor_of(sched, id)->is_input;

  sf_nest *changed = SF_NEW(&sched->arena, sf_nest, count);
  for (int id = 1; id < count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(sched, id);
    bool shares = is_between[id]; /* other consumers run in the same loops too */
    for (int i = 0; i < tensor->reads.count; i++)
      shares |= is_between[tensor->reads.items[i].producer];
    changed[id] = shares ? loops_under(sched, consumer, spread.position, &spread.maps[id], tensor)
                         : tensor->loops;
    SF_TRY(sf_check_shared_loops(sched, tensor, &changed[id], err));
  }
  for (int id = 1; id < count; id++) sf_replace_loops(sf_tensor_of(sched, id), &changed[id]);
  for (int id = 1; id < count; id++) {
    if (!is_between[id]) continue;
    sf_user_tensor *tensor = sf_tensor_of(sched, id);
    int wanted =
        sf_match_loops(sched, &consumer->loops, spread.position, &spread.maps[id], tensor, places);
    inline_to(tensor, (int)sf_min(wanted, deepest_position(sched, id, false).position));
  }
  return SF_OK;
}

sf_status sf_sched_compute_at(sf_sched *sched, sf_sched_tensor tensor, sf_sched_tensor consumer,
                              int position, sf_error *err) {
  SF_SCHEDULING(sched, err, compute_at(sched, tensor, consumer, position, err));
}
