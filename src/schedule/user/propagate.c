/* Copying one tensor's loops and parallel types to others. */
#include "schedule/user/tensors.h"

static bool is_taken(const sf_root_map *map, int root) {
  return memchr(map->roots, root, sizeof map->roots);
}

/* Carries what is known on one side of an edge to the other. Returns whether that added any. */
static bool cross(const sf_edge *edge, sf_root_map *consumer, sf_root_map *producer) {
  bool grew = false;
  for (int own = 0; own < SF_MAX_RANK; own++) {
    signed char its = edge->map.roots[own];
    for (int root = 0; root < SF_MAX_RANK && its >= 0; root++) {
      if (consumer->roots[root] == own && producer->roots[root] < 0 && !is_taken(producer, its)) {
        producer->roots[root] = its;
        grew = true;
      } else if (producer->roots[root] == its && consumer->roots[root] < 0 &&
                 !is_taken(consumer, own)) {
        consumer->roots[root] = (signed char)own;
        grew = true;
      }
    }
  }
  return grew;
}

sf_root_map *sf_follow_roots(sf_sched *sched, sf_arena *arena, int reference) {
  sf_root_map *maps = SF_NEW(arena, sf_root_map, sched->tensors.count);
  memset(maps, -1, sizeof *maps * (size_t)sched->tensors.count);
  for (int root = 0; root < sf_tensor_of(sched, reference)->rank; root++)
    maps[reference].roots[root] = (signed char)root;
  for (int sweep = 0, quiet = 0; quiet < 2; sweep++) {
    quiet++;
    for (int step = 1; step < sched->tensors.count; step++) {
      int id = sweep % 2 ? step : sched->tensors.count - step;
      const sf_user_tensor *tensor = sf_tensor_of(sched, id);
      for (int i = 0; i < tensor->reads.count; i++)
        if (cross(&tensor->reads.items[i], &maps[id], &maps[tensor->reads.items[i].producer]))
          quiet = 0;
    }
  }
  return maps;
}

static void append_outside(const sf_sched *sched, const sf_nest *from, uint32_t covered,
                           sf_nest *to) {
  for (int i = 0; i < from->count && to->count < SF_MAX_LOOPS; i++)
    if (!(sf_user_axis_of(sched, from->axes[i])->roots & covered))
      to->axes[to->count++] = from->axes[i];
}

/* The reference's loops come first. The roots that it lacks keep their own loops if they can. */
static bool try_copying(sf_sched *sched, const sf_user_tensor *reference, const sf_root_map *map,
                        const sf_user_tensor *tensor, sf_nest *out_loops) {
  sf_nest copied = {0};
  uint32_t covered = 0;
  for (int i = 0; i < reference->loops.count; i++) {
    int axis = sf_project(sched, reference->loops.axes[i], map);
    uint32_t places = axis < 0 ? 0 : sf_base_places(sched, tensor, axis);
    if (!places) continue;
    if (places & tensor->base_reduced && places & ~tensor->base_reduced) return false;
    covered |= sf_user_axis_of(sched, axis)->roots;
    copied.axes[copied.count++] = axis;
  }
  const sf_nest *rests[] = {&tensor->loops, &tensor->base};
  for (int i = 0; i < SF_COUNT(rests); i++) {
    *out_loops = copied;
    append_outside(sched, rests[i], covered, out_loops);
    if (out_loops->count <= SF_MAX_TENSOR_LOOPS &&
        sf_cover_alike(sched->axes.items, tensor->base, *out_loops))
      return true;
  }
  return false;
}

sf_nest sf_loops_like(sf_sched *sched, const sf_user_tensor *reference, sf_root_map map,
                      const sf_user_tensor *tensor) {
  sf_nest loops;
  if (try_copying(sched, reference, &map, tensor, &loops)) return loops;
  /* An rfactor, or a merge across them, has made the reduced roots differ. */
  for (int root = 0; root < reference->rank; root++)
    if (reference->reduced >> root & 1 ||
        (map.roots[root] >= 0 && tensor->reduced >> map.roots[root] & 1))
      map.roots[root] = -1;
  return try_copying(sched, reference, &map, tensor, &loops) ? loops : tensor->loops;
}

sf_status sf_check_shared_loops(sf_sched *sched, const sf_user_tensor *tensor, const sf_nest *loops,
                                sf_error *err) {
  int shared = sf_shared_loop_count(sched, tensor);
  for (int i = 0; i < shared; i++)
    if (i == loops->count || loops->axes[i] != tensor->loops.axes[i])
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "axis %d of %s is shared with an inlined tensor. Transform before you inline.",
                     i, tensor->name);
  return SF_OK;
}

void sf_replace_loops(sf_user_tensor *tensor, const sf_nest *loops) {
  sf_loop_type types[SF_MAX_LOOPS] = {0};
  for (int i = 0; i < loops->count; i++) {
    int old = sf_position_of(&tensor->loops, loops->axes[i]);
    if (old >= 0) types[i] = tensor->types[old];
  }
  memcpy(tensor->types, types, sizeof types);
  tensor->loops = *loops;
}

sf_status sf_select_tensors(sf_sched *sched, sf_selection selection, bool **out_selected,
                            sf_error *err) {
  bool *selected = *out_selected = SF_NEW(&sched->arena, bool, sched->tensors.count);
  for (int id = 1; id < sched->tensors.count; id++) selected[id] = selection.count <= 0;
  for (int i = 0; i < selection.count; i++) {
    sf_user_tensor *tensor = NULL;
    SF_TRY(sf_find_tensor(sched, selection.tensors[i], &tensor, err));
    selected[selection.tensors[i].id] = true;
  }
  return SF_OK;
}

sf_status sf_start_spread(sf_sched *sched, sf_sched_tensor reference, int position,
                          sf_selection selection, sf_spread *out_spread, sf_error *err) {
  SF_TRY(sf_find_tensor(sched, reference, &out_spread->reference, err));
  int count = out_spread->reference->loops.count;
  if (position < -count - 1 || position > count)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "%s has no axis at position %d: it has %d loops. Use -1 for all of them.",
                   out_spread->reference->name, position, count);
  out_spread->position = position < 0 ? position + count + 1 : position;
  out_spread->maps = sf_follow_roots(sched, &sched->arena, (int)reference.id);
  return sf_select_tensors(sched, selection, &out_spread->selected, err);
}

static sf_status transform_like(sf_sched *sched, sf_sched_tensor handle, sf_selection selection,
                                sf_error *err) {
  sf_spread spread;
  SF_TRY(sf_start_spread(sched, handle, -1, selection, &spread, err));
  int count = sched->tensors.count;
  sf_nest *changed = SF_NEW(&sched->arena, sf_nest, count);
  for (int id = 1; id < count; id++) {
    const sf_user_tensor *tensor = sf_tensor_of(sched, id);
    changed[id] = spread.selected[id]
                      ? sf_loops_like(sched, spread.reference, spread.maps[id], tensor)
                      : tensor->loops;
    SF_TRY(sf_check_shared_loops(sched, tensor, &changed[id], err));
  }
  for (int id = 1; id < count; id++) sf_replace_loops(sf_tensor_of(sched, id), &changed[id]);
  return SF_OK;
}

sf_status sf_sched_transform_like(sf_sched *sched, sf_sched_tensor reference,
                                  sf_selection selection, sf_error *err) {
  SF_SCHEDULING(sched, err, transform_like(sched, reference, selection, err));
}

static sf_status parallelize_like(sf_sched *sched, sf_sched_tensor handle, int position,
                                  sf_selection selection, unsigned types, sf_error *err) {
  sf_spread spread;
  SF_TRY(sf_start_spread(sched, handle, position, selection, &spread, err));
  for (int id = 1; id < sched->tensors.count; id++) {
    sf_user_tensor *tensor = sf_tensor_of(sched, id);
    if (!spread.selected[id] || tensor->is_input) continue;
    /* Innermost first: whether a loop can be a vector depends on the types inside it. */
    for (int i = spread.position - 1; i >= 0; i--) {
      sf_loop_type type = spread.reference->types[i];
      int axis = sf_project(sched, spread.reference->loops.axes[i], &spread.maps[id]);
      int place = sf_position_of(&tensor->loops, axis);
      if (place < 0 || (types && !(types >> type & 1))) continue;
      if (type != SF_LOOP_VECTOR || sf_vector_obstacle(sched, tensor, tensor->types, place) < 0)
        tensor->types[place] = type;
    }
  }
  return SF_OK;
}

sf_status sf_sched_parallelize_like(sf_sched *sched, sf_sched_tensor reference, int position,
                                    sf_selection selection, unsigned types, sf_error *err) {
  SF_SCHEDULING(sched, err, parallelize_like(sched, reference, position, selection, types, err));
}
