/* The loops that splits and merges make of a tensor's roots. */
#include "schedule/user/tensors.h"

sf_user_factor sf_factor_of(const sf_sched *sched, int half) {
  const sf_axis *outer =
      sf_user_axis_of(sched, half) - (sf_user_axis_of(sched, half)->origin == SF_AXIS_INNER);
  sf_user_factor by = {.is_outer = outer->extent.id};
  sf_sym_is_int(sched->graph->env, outer[!by.is_outer].extent, &by.factor);
  return by;
}

int sf_user_split(sf_sched *sched, int parent, sf_user_factor by) {
  for (int id = SF_MAX_RANK; id < sched->axes.count; id++) {
    const sf_axis *known = sf_user_axis_of(sched, id);
    if (known->origin == SF_AXIS_OUTER && known->parent == parent &&
        sf_sym_is(sched->graph->env, known[!by.is_outer].extent, by.factor))
      return id;
  }
  sf_axis halves[] = {{SF_AXIS_OUTER, parent, -1, .roots = sf_user_axis_of(sched, parent)->roots},
                      {SF_AXIS_INNER, parent, -1, .roots = sf_user_axis_of(sched, parent)->roots}};
  halves[!by.is_outer].extent = sf_sym_int(sched->graph->env, by.factor);
  SF_PUSH(&sched->arena, sched->axes, halves[0]);
  return SF_PUSH(&sched->arena, sched->axes, halves[1]) - 1;
}

int sf_user_merge(sf_sched *sched, int outer, int inner) {
  for (int id = SF_MAX_RANK; id < sched->axes.count; id++) {
    const sf_axis *known = sf_user_axis_of(sched, id);
    if (known->origin == SF_AXIS_MERGED && known->parent == outer && known->other == inner)
      return id;
  }
  uint32_t roots = sf_user_axis_of(sched, outer)->roots | sf_user_axis_of(sched, inner)->roots;
  return SF_PUSH(&sched->arena, sched->axes,
                 (sf_axis){SF_AXIS_MERGED, outer, inner, .roots = roots});
}

int sf_project(sf_sched *sched, int id, const sf_root_map *map) {
  sf_axis axis = *sf_user_axis_of(sched, id);
  if (axis.origin == SF_AXIS_ROOT) return map->roots[id];
  int parent = sf_project(sched, axis.parent, map);
  if (axis.origin == SF_AXIS_MERGED) {
    int other = sf_project(sched, axis.other, map);
    return parent < 0 || other < 0 ? (int)sf_max(parent, other)
                                   : sf_user_merge(sched, parent, other);
  }
  if (parent < 0) return -1;
  return sf_user_split(sched, parent, sf_factor_of(sched, id)) + (axis.origin == SF_AXIS_INNER);
}

uint32_t sf_base_places(const sf_sched *sched, const sf_user_tensor *tensor, int id) {
  const sf_axis *axis = sf_user_axis_of(sched, id);
  int place = sf_position_of(&tensor->base, id);
  if (place >= 0) return 1U << place;
  if (axis->origin == SF_AXIS_ROOT) return 0;
  uint32_t places = sf_base_places(sched, tensor, axis->parent);
  if (axis->origin != SF_AXIS_MERGED) return places;
  uint32_t others = sf_base_places(sched, tensor, axis->other);
  return places && others ? places | others : 0;
}

bool sf_is_reducing(const sf_sched *sched, const sf_user_tensor *tensor, int axis) {
  return sf_base_places(sched, tensor, axis) & tensor->base_reduced;
}

bool sf_is_broadcast(const sf_sched *sched, const sf_user_tensor *tensor, int axis) {
  return !(sf_user_axis_of(sched, axis)->roots & ~tensor->broadcast);
}

int sf_vector_obstacle(const sf_sched *sched, const sf_user_tensor *tensor,
                       const sf_loop_type *types, int position) {
  if (sf_is_broadcast(sched, tensor, tensor->loops.axes[position])) return -1;
  for (int i = position + 1; i < tensor->loops.count; i++) {
    int axis = tensor->loops.axes[i];
    if (!types[i] && !sf_is_reducing(sched, tensor, axis) && !sf_is_broadcast(sched, tensor, axis))
      return i;
  }
  return -1;
}

sf_sym sf_user_extent(sf_env *env, const sf_sched *sched, const sf_sym *sizes, int id) {
  const sf_axis *axis = sf_user_axis_of(sched, id);
  if (axis->origin == SF_AXIS_ROOT) return sizes[id];
  sf_sym parent = sf_user_extent(env, sched, sizes, axis->parent);
  if (axis->origin == SF_AXIS_MERGED)
    return sf_sym_mul(env, parent, sf_user_extent(env, sched, sizes, axis->other));
  sf_sym factor = sf_sym_int(env, sf_factor_of(sched, id).factor);
  return axis->extent.id ? factor : sf_sym_ceildiv(env, parent, factor);
}

const char *sf_loop_type_name(sf_loop_type type) {
  static const char *const names[SF_LOOP_TYPE_COUNT] = {"serial",   "grid x",   "grid y",
                                                        "grid z",   "thread x", "thread y",
                                                        "thread z", "vector",   "unroll"};
  return names[type];
}
