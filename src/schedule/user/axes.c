/* The loops that splits and merges make of a tensor's roots. */
#include "schedule/user/tensors.h"

static int intern(sf_sched *sched, sf_user_axis axis) {
  for (int id = SF_MAX_RANK; id < sched->axes.count; id++) {
    const sf_user_axis *known = sf_user_axis_of(sched, id);
    if (known->origin == axis.origin && known->parent == axis.parent &&
        known->other == axis.other && known->factor == axis.factor &&
        known->is_factor_outer == axis.is_factor_outer)
      return id;
  }
  return SF_PUSH(&sched->arena, sched->axes, axis);
}

int sf_user_split(sf_sched *sched, int parent, int64_t factor, bool is_factor_outer) {
  uint32_t roots = sf_user_axis_of(sched, parent)->roots;
  sf_user_axis half = {SF_AXIS_OUTER, parent, -1, factor, is_factor_outer, roots};
  int outer = intern(sched, half);
  half.origin = SF_AXIS_INNER;
  intern(sched, half);
  return outer;
}

int sf_user_merge(sf_sched *sched, int outer, int inner) {
  uint32_t roots = sf_user_axis_of(sched, outer)->roots | sf_user_axis_of(sched, inner)->roots;
  return intern(sched, (sf_user_axis){SF_AXIS_MERGED, outer, inner, 0, false, roots});
}

int sf_project(sf_sched *sched, int id, const sf_root_map *map) {
  sf_user_axis axis = *sf_user_axis_of(sched, id);
  if (axis.origin == SF_AXIS_ROOT) return map->roots[id];
  int parent = sf_project(sched, axis.parent, map);
  if (axis.origin == SF_AXIS_MERGED) {
    int other = sf_project(sched, axis.other, map);
    return parent < 0 || other < 0 ? (int)sf_max(parent, other)
                                   : sf_user_merge(sched, parent, other);
  }
  if (parent < 0) return -1;
  return sf_user_split(sched, parent, axis.factor, axis.is_factor_outer) +
         (axis.origin == SF_AXIS_INNER);
}

uint32_t sf_base_places(const sf_sched *sched, const sf_user_tensor *tensor, int id) {
  const sf_user_axis *axis = sf_user_axis_of(sched, id);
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

bool sf_descends(const sf_sched *sched, int id, int ancestor) {
  const sf_user_axis *axis = sf_user_axis_of(sched, id);
  if (id == ancestor || axis->origin == SF_AXIS_ROOT) return id == ancestor;
  return sf_descends(sched, axis->parent, ancestor) ||
         (axis->origin == SF_AXIS_MERGED && sf_descends(sched, axis->other, ancestor));
}

/* Undoes one split or merge that leads from the base to the loops. */
static bool undo_one(const sf_sched *sched, const sf_nest *base, sf_nest *loops) {
  for (int i = 0; i < loops->count; i++) {
    const sf_user_axis *axis = sf_user_axis_of(sched, loops->axes[i]);
    int inner = axis->origin == SF_AXIS_OUTER ? sf_position_of(loops, loops->axes[i] + 1) : -1;
    bool can_unmerge = axis->origin == SF_AXIS_MERGED && loops->count < SF_MAX_LOOPS;
    if (sf_nest_has(base, loops->axes[i]) || (inner < 0 && !can_unmerge)) continue;
    loops->axes[i] = axis->parent;
    if (can_unmerge)
      loops->axes[loops->count++] = axis->other;
    else
      loops->axes[inner] = loops->axes[--loops->count];
    return true;
  }
  return false;
}

bool sf_covers(const sf_sched *sched, const sf_nest *base, sf_nest loops) {
  while (undo_one(sched, base, &loops)) continue;
  for (int i = 0; i < base->count; i++)
    if (!sf_nest_has(&loops, base->axes[i])) return false;
  return loops.count == base->count;
}

sf_sym sf_user_extent(sf_env *env, const sf_sched *sched, const sf_sym *sizes, int id) {
  const sf_user_axis *axis = sf_user_axis_of(sched, id);
  if (axis->origin == SF_AXIS_ROOT) return sizes[id];
  sf_sym parent = sf_user_extent(env, sched, sizes, axis->parent);
  if (axis->origin == SF_AXIS_MERGED)
    return sf_sym_mul(env, parent, sf_user_extent(env, sched, sizes, axis->other));
  sf_sym factor = sf_sym_int(env, axis->factor);
  return sf_has_factor(axis) ? factor : sf_sym_ceildiv(env, parent, factor);
}

const char *sf_loop_type_name(sf_loop_type type) {
  static const char *const names[SF_LOOP_TYPE_COUNT] = {"serial",   "grid x",   "grid y",
                                                        "grid z",   "thread x", "thread y",
                                                        "thread z", "vector",   "unroll"};
  return names[type];
}
