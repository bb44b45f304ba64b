/* A tensor's loops as a schedule's axes. */
#include "schedule/user/placement.h"

/* -1 for a loop over nothing but axes of size 1. */
static int translate(sf_translation *t, const sf_placement *placement, int id) {
  sf_schedule *s = t->s;
  const sf_axis *axis = sf_user_axis_of(t->sched, id);
  sf_nest nest = {0};
  if (axis->origin == SF_AXIS_ROOT) {
    nest = sf_root_nest(placement->dimensions[id]);
  } else {
    const int parts[] = {axis->parent, axis->other};
    for (int i = 0; i < SF_COUNT(parts) && parts[i] >= 0; i++) {
      nest.axes[nest.count] = translate(t, placement, parts[i]);
      nest.count += nest.axes[nest.count] >= 0;
    }
  }
  if (!nest.count) return -1;
  sf_merge(s, &nest, 0, nest.count);
  if (axis->origin == SF_AXIS_ROOT || axis->origin == SF_AXIS_MERGED) return nest.axes[0];
  sf_user_factor by = sf_factor_of(t->sched, id);
  if (by.is_outer) {
    sf_divide(s, &nest, 0, sf_sym_int(s->env, by.factor));
    sf_fit(s, &nest, 0, 0, (int)by.factor);
  } else {
    sf_split(s, &nest, 0, sf_sym_int(s->env, by.factor));
  }
  return nest.axes[axis->origin == SF_AXIS_INNER];
}

/* The last tensor of an rfactor's chain that still has the loop. */
static int level_of(const sf_sched *sched, int first, int axis) {
  int level = 0, depth = 0;
  for (int id = sf_next_partial(sched, first); id; id = sf_next_partial(sched, id)) {
    const sf_nest *base = &sf_tensor_of(sched, id)->base;
    depth++;
    for (int i = 0; i < base->count; i++)
      if (sf_comes_from(sched->axes.items, axis, base->axes[i]) ||
          sf_comes_from(sched->axes.items, base->axes[i], axis))
        level = depth;
  }
  return level;
}

/* A vector or an unrolling that the machine cannot have falls back to the next best. */
static sf_loop_type feasible_type(const sf_schedule *s, int axis, sf_loop_type type, int width) {
  int64_t extent = 0;
  if (type < SF_LOOP_VECTOR) return type;
  if (!sf_sym_is_int(s->env, sf_axis_of(s, axis)->extent, &extent) || extent > SF_LONGEST_UNROLL)
    return SF_LOOP_SERIAL;
  bool has_lanes = extent == s->class->lanes && extent == width && extent > 1;
  return type == SF_LOOP_VECTOR && has_lanes ? SF_LOOP_VECTOR : SF_LOOP_UNROLL;
}

static sf_typed_nest translate_tensor(sf_translation *t, const sf_placement *placement) {
  const sf_sched *sched = t->sched;
  const sf_user_tensor *tensor = sf_tensor_of(sched, placement->tensor);
  sf_typed_nest nest = {0};
  for (int i = 0; i < tensor->loops.count; i++) {
    int own = tensor->loops.axes[i], axis = translate(t, placement, own);
    if (axis < 0) continue;
    bool is_reduced = sf_user_axis_of(sched, own)->roots & tensor->reduced;
    nest.loops[nest.count++] =
        (sf_typed_loop){axis, feasible_type(t->s, axis, tensor->resolved[i], tensor->vector_width),
                        is_reduced ? level_of(sched, placement->tensor, own) : SF_KEPT_LOOP};
    nest.shared += i < tensor->at;
  }
  return nest;
}

void sf_translate_loops(sf_translation *t) {
  t->nests = SF_NEW(t->s->arena, sf_typed_nest, t->placements.count);
  for (int i = 0; i < t->placements.count; i++)
    t->nests[i] = translate_tensor(t, &t->placements.items[i]);
}

static bool is_given_anywhere(const sf_translation *t, int axis, sf_loop_type type) {
  for (int i = 0; i < t->placements.count; i++)
    for (int k = 0; k < t->nests[i].count; k++)
      if (t->nests[i].loops[k].axis == axis && t->nests[i].loops[k].type == type) return true;
  return false;
}

/* Most tensors are computed inside the stage that reads them. So that a vector or an unrolling of
 * theirs takes effect, a stage takes it on for the same loop. */
static void adopt_types(const sf_translation *t, sf_typed_nest *nest) {
  bool has_vector = false;
  for (int i = 0; i < nest->count; i++) has_vector |= nest->loops[i].type == SF_LOOP_VECTOR;
  for (int i = nest->count - 1; i >= 0; i--) {
    sf_typed_loop *loop = &nest->loops[i];
    if (!sf_is_own_work(loop)) continue;
    if (!has_vector && is_given_anywhere(t, loop->axis, SF_LOOP_VECTOR)) {
      loop->type = SF_LOOP_VECTOR;
      has_vector = true;
    } else if (is_given_anywhere(t, loop->axis, SF_LOOP_UNROLL)) {
      loop->type = SF_LOOP_UNROLL;
    }
  }
}

void sf_sort_loops(sf_typed_nest *nest, int (*key)(const sf_typed_loop *loop)) {
  for (int i = 1; i < nest->count; i++) {
    sf_typed_loop loop = nest->loops[i];
    int at = i;
    for (; at && key(&nest->loops[at - 1]) > key(&loop); at--)
      nest->loops[at] = nest->loops[at - 1];
    nest->loops[at] = loop;
  }
}

/* Neighbours along x stay neighbours in the flat grid, and in a CPU's innermost loop. */
static int running_order(const sf_typed_loop *loop) {
  static const int places[SF_LOOP_TYPE_COUNT] = {
      [SF_LOOP_GRID_Z] = 0,   [SF_LOOP_GRID_Y] = 1,   [SF_LOOP_GRID_X] = 2,
      [SF_LOOP_SERIAL] = 3,   [SF_LOOP_UNROLL] = 3,   [SF_LOOP_THREAD_Z] = 4,
      [SF_LOOP_THREAD_Y] = 5, [SF_LOOP_THREAD_X] = 6, [SF_LOOP_VECTOR] = 7};
  return places[loop->type];
}

sf_typed_nest sf_ordered(const sf_translation *t, sf_typed_nest nest) {
  adopt_types(t, &nest);
  sf_sort_loops(&nest, running_order);
  return nest;
}

static sf_parallel parallel_of(const sf_schedule *s, sf_loop_type type) {
  if (sf_is_thread_type(type) && s->machine->is_cuda)
    return (sf_parallel)(SF_THREAD_X + type - SF_LOOP_THREAD_X);
  if (sf_is_grid_type(type)) return SF_BLOCK;
  return type == SF_LOOP_VECTOR ? SF_VECTOR : type == SF_LOOP_UNROLL ? SF_UNROLL : SF_SERIAL;
}

static int claim(sf_translation *t, sf_typed_loop loop) {
  sf_claim wanted = {loop.axis, parallel_of(t->s, loop.type), loop.axis};
  sf_nest nest = {1, {loop.axis}};
  bool is_taken = false;
  for (int i = 0; i < t->claims.count; i++) {
    const sf_claim *known = &t->claims.items[i];
    if (known->axis == wanted.axis && known->parallel == wanted.parallel) return known->loop;
    is_taken |= known->axis == wanted.axis;
  }
  if (is_taken) sf_alias(t->s, &nest, 0);
  sf_parallelize(t->s, &nest, 0, wanted.parallel);
  wanted.loop = nest.axes[0];
  SF_PUSH(t->s->arena, t->claims, wanted);
  return wanted.loop;
}

sf_nest sf_claim_loops(sf_translation *t, const sf_typed_nest *nest) {
  sf_nest claimed = {0};
  for (; claimed.count < nest->count; claimed.count++)
    claimed.axes[claimed.count] = claim(t, nest->loops[claimed.count]);
  return claimed;
}

int sf_place_of_twin(const sf_translation *t, const sf_nest *nest, int axis) {
  for (int i = 0; i < t->claims.count; i++) {
    int place =
        t->claims.items[i].axis == axis ? sf_position_of(nest, t->claims.items[i].loop) : -1;
    if (place >= 0) return place;
  }
  return -1;
}
