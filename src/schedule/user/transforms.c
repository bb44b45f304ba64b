/* The calls that change one tensor. */
#include "schedule/user/tensors.h"

/* Keeps the products of a nest's extents far from overflow. */
enum { LARGEST_FACTOR = 1 << 24 };

static sf_status wrap_loop(const sf_user_tensor *tensor, int *loop, sf_error *err) {
  int count = tensor->loops.count;
  if (*loop < -count || *loop >= count)
    return sf_fail(err, SF_ERR_SCHEDULE, "%s has no axis %d: it has %d loops.", tensor->name, *loop,
                   count);
  if (*loop < 0) *loop += count;
  return SF_OK;
}

static sf_status check_unshared(sf_sched *sched, const sf_user_tensor *tensor, int loop,
                                sf_error *err) {
  if (loop >= sf_shared_loop_count(sched, tensor)) return SF_OK;
  return sf_fail(err, SF_ERR_SCHEDULE,
                 "axis %d of %s is shared with an inlined tensor. Transform before you inline.",
                 loop, tensor->name);
}

static sf_status find_free_loop(sf_sched *sched, const sf_user_tensor *tensor, int *loop,
                                sf_error *err) {
  SF_TRY(wrap_loop(tensor, loop, err));
  if (tensor->types[*loop] == SF_LOOP_SERIAL) return check_unshared(sched, tensor, *loop, err);
  return sf_fail(err, SF_ERR_SCHEDULE,
                 "axis %d of %s is bound to %s. Split and merge before you parallelize.", *loop,
                 tensor->name, sf_loop_type_name(tensor->types[*loop]));
}

static sf_status split(sf_sched *sched, sf_sched_tensor handle, int loop, int64_t factor,
                       bool is_inner, sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  SF_TRY(find_free_loop(sched, tensor, &loop, err));
  if (factor < 1 || factor > LARGEST_FACTOR)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s cannot be split by %" PRId64 ". Use a factor from 1 to %d.", loop,
                   tensor->name, factor, LARGEST_FACTOR);
  sf_nest loops = tensor->loops;
  if (loops.count == SF_MAX_TENSOR_LOOPS)
    return sf_fail(err, SF_ERR_SCHEDULE, "axis %d of %s cannot be split: the limit is %d loops.",
                   loop, tensor->name, SF_MAX_TENSOR_LOOPS);
  loops.axes[loop] = sf_user_split(sched, loops.axes[loop], (sf_user_factor){factor, !is_inner});
  loops.axes[loops.count++] = loops.axes[loop] + 1;
  sf_move(&loops, -1, loop + 1);
  sf_replace_loops(tensor, &loops);
  return SF_OK;
}

sf_status sf_sched_split(sf_sched *sched, sf_sched_tensor tensor, int loop, int64_t factor,
                         bool is_inner, sf_error *err) {
  SF_SCHEDULING(sched, err, split(sched, tensor, loop, factor, is_inner, err));
}

static sf_status merge(sf_sched *sched, sf_sched_tensor handle, int outer, int inner,
                       sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  SF_TRY(find_free_loop(sched, tensor, &outer, err));
  SF_TRY(find_free_loop(sched, tensor, &inner, err));
  sf_nest loops = tensor->loops;
  if (outer == inner)
    return sf_fail(err, SF_ERR_SCHEDULE, "axis %d of %s cannot be merged with itself.", outer,
                   tensor->name);
  if (sf_is_reducing(sched, tensor, loops.axes[outer]) !=
      sf_is_reducing(sched, tensor, loops.axes[inner]))
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s cannot be merged with axis %d: only one of them is reduced.",
                   outer, tensor->name, inner);
  loops.axes[sf_min(outer, inner)] = sf_user_merge(sched, loops.axes[outer], loops.axes[inner]);
  sf_move(&loops, (int)sf_max(outer, inner), -1);
  loops.count--;
  sf_replace_loops(tensor, &loops);
  return SF_OK;
}

sf_status sf_sched_merge(sf_sched *sched, sf_sched_tensor tensor, int outer, int inner,
                         sf_error *err) {
  SF_SCHEDULING(sched, err, merge(sched, tensor, outer, inner, err));
}

/* Adds a loop to a set of them. */
static sf_status take_loop(const sf_user_tensor *tensor, int *loop, uint32_t *taken,
                           sf_error *err) {
  SF_TRY(wrap_loop(tensor, loop, err));
  if (*taken >> *loop & 1)
    return sf_fail(err, SF_ERR_SCHEDULE, "axis %d of %s is named twice. Name it once.", *loop,
                   tensor->name);
  *taken |= 1U << *loop;
  return SF_OK;
}

static sf_status reorder(sf_sched *sched, sf_sched_tensor handle, int count, const int *from,
                         const int *to, sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  sf_nest loops = tensor->loops;
  uint32_t moved = 0, filled = 0;
  for (int i = 0; i < count; i++) {
    int old = from[i], place = to[i];
    SF_TRY(take_loop(tensor, &old, &moved, err));
    SF_TRY(take_loop(tensor, &place, &filled, err));
    loops.axes[place] = tensor->loops.axes[old];
  }
  for (int old = 0, place = 0; old < loops.count; old++) {
    if (moved >> old & 1) continue;
    while (filled >> place & 1) place++;
    loops.axes[place++] = tensor->loops.axes[old];
  }
  SF_TRY(sf_check_shared_loops(sched, tensor, &loops, err));
  sf_replace_loops(tensor, &loops);
  return SF_OK;
}

sf_status sf_sched_reorder(sf_sched *sched, sf_sched_tensor tensor, int count, const int *from,
                           const int *to, sf_error *err) {
  SF_SCHEDULING(sched, err, reorder(sched, tensor, count, from, to, err));
}

static sf_status parallelize(sf_sched *sched, sf_sched_tensor handle, int loop, sf_loop_type type,
                             sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  SF_TRY(wrap_loop(tensor, &loop, err));
  if ((unsigned)type >= SF_LOOP_TYPE_COUNT)
    return sf_fail(err, SF_ERR_INVALID, "%d is not an sf_loop_type.", (int)type);
  sf_sym extent = sf_loop_extent(sched, tensor, tensor->loops.axes[loop]);
  int64_t width = 0;
  if (type >= SF_LOOP_VECTOR && !sf_sym_is_int(sched->graph->env, extent, &width))
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s has the extent %s, but %s needs a constant. Split it first.",
                   loop, tensor->name, sf_sym_text(sched->graph->env, extent),
                   sf_loop_type_name(type));
  if (type == SF_LOOP_VECTOR && (width < 1 || width > SF_WIDEST_VECTOR || width & (width - 1)))
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "axis %d of %s has the extent %" PRId64
                   ", but a vector has 1, 2, 4, 8 or 16 elements. Split it by one of those.",
                   loop, tensor->name, width);
  tensor->types[loop] = type;
  return SF_OK;
}

sf_status sf_sched_parallelize(sf_sched *sched, sf_sched_tensor tensor, int loop, sf_loop_type type,
                               sf_error *err) {
  SF_SCHEDULING(sched, err, parallelize(sched, tensor, loop, type, err));
}

static sf_status set_memory(sf_sched *sched, sf_sched_tensor handle, sf_memory_type memory,
                            sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  if ((unsigned)memory > SF_MEMORY_GLOBAL)
    return sf_fail(err, SF_ERR_INVALID, "%d is not an sf_memory_type.", (int)memory);
  if ((tensor->is_input || tensor->is_output) && memory != SF_MEMORY_GLOBAL)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "%s is an %s, and so in global memory. Set the memory of its cache_%s instead.",
                   tensor->name, tensor->is_input ? "input" : "output",
                   tensor->is_input ? "after" : "before");
  tensor->memory = memory;
  return SF_OK;
}

sf_status sf_sched_set_memory(sf_sched *sched, sf_sched_tensor tensor, sf_memory_type memory,
                              sf_error *err) {
  SF_SCHEDULING(sched, err, set_memory(sched, tensor, memory, err));
}

/* Starts a new tensor as a copy of an old one that shares no loop. */
static sf_status start_copy(sf_sched *sched, sf_sched_tensor handle, const char *name,
                            sf_user_tensor **out_old, sf_user_tensor *out_new, sf_error *err) {
  SF_TRY(sf_check_name(name, err));
  SF_TRY(sf_find_tensor(sched, handle, out_old, err));
  if ((*out_old)->at)
    return sf_fail(err, SF_ERR_SCHEDULE, "axis 0 of %s is inlined. Cache and rfactor before that.",
                   (*out_old)->name);
  *out_new = **out_old;
  out_new->name = sf_arena_string(&sched->arena, name);
  out_new->memory = SF_MEMORY_LOCAL;
  out_new->is_input = out_new->is_output = false;
  out_new->is_named = true;
  return SF_OK;
}

static void read_only(sf_sched *sched, sf_user_tensor *tensor, int producer, sf_root_map map) {
  memset(&tensor->reads, 0, sizeof tensor->reads);
  SF_PUSH(&sched->arena, tensor->reads, (sf_edge){producer, map});
}

/* From the roots that are not left out, numbered anew, to the old ones. */
static sf_root_map kept_roots(int rank, uint32_t left_out) {
  sf_root_map map;
  memset(&map, -1, sizeof map);
  for (int root = 0, kept = 0; root < rank; root++)
    if (!(left_out >> root & 1)) map.roots[kept++] = (signed char)root;
  return map;
}

static sf_status rfactor(sf_sched *sched, sf_sched_tensor handle, int count, const int *loops,
                         const char *name, sf_sched_tensor *out_tensor, sf_error *err) {
  sf_user_tensor *tensor = NULL, first;
  SF_TRY(start_copy(sched, handle, name, &tensor, &first, err));
  first.base = first.loops;
  first.base_reduced = 0;
  for (int i = 0; i < count; i++) {
    int loop = loops[i];
    SF_TRY(take_loop(tensor, &loop, &first.base_reduced, err));
    if (!sf_is_reducing(sched, tensor, tensor->loops.axes[loop]))
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "axis %d of %s is not reduced, so rfactor cannot take it.", loop,
                     tensor->name);
  }
  sf_nest rest = {0};
  uint32_t rest_reduced = 0;
  for (int i = 0; i < first.loops.count; i++) {
    if (first.base_reduced >> i & 1) continue;
    rest_reduced |= (uint32_t)sf_is_reducing(sched, tensor, first.loops.axes[i]) << rest.count;
    rest.axes[rest.count++] = first.loops.axes[i];
  }
  if (!first.base_reduced || !rest_reduced)
    return sf_fail(
        err, SF_ERR_SCHEDULE,
        "rfactor must take a reduced axis of %s, and leave it one. Split the axis first.",
        tensor->name);
  sf_replace_loops(tensor, &rest);
  tensor->base = rest;
  tensor->base_reduced = rest_reduced;
  tensor->partial = sched->tensors.count;
  read_only(sched, tensor, tensor->partial, kept_roots(tensor->rank, 0));
  out_tensor->id = (uint32_t)SF_PUSH(&sched->arena, sched->tensors, first);
  return SF_OK;
}

sf_status sf_sched_rfactor(sf_sched *sched, sf_sched_tensor tensor, int count, const int *loops,
                           const char *name, sf_sched_tensor *out_tensor, sf_error *err) {
  SF_SCHEDULING(sched, err, rfactor(sched, tensor, count, loops, name, out_tensor, err));
}

/* Turns a tensor into a plain copy of `source`, and has the readers of `read` read `copy` instead.
 * Returns the map from the roots that it had to those that it has now. */
static sf_root_map become_copy(sf_sched *sched, sf_user_tensor *tensor, int source, int read,
                               int copy) {
  sf_root_map kept = kept_roots(tensor->rank, tensor->reduced), renumbered = kept_roots(0, 0);
  const sf_node *node = sf_node_of(sched->graph, tensor->value);
  for (int root = 0; root < node->rank; root++)
    renumbered.roots[kept.roots[root]] = (signed char)root;
  for (int id = 1; id < sched->tensors.count; id++) {
    const sf_user_tensor *reader = sf_tensor_of(sched, id);
    for (int i = 0; i < reader->reads.count; i++) {
      sf_edge *edge = &reader->reads.items[i];
      if (edge->producer != read) continue;
      edge->producer = copy;
      for (int root = 0; root < reader->rank; root++)
        if (edge->map.roots[root] >= 0)
          edge->map.roots[root] = renumbered.roots[edge->map.roots[root]];
    }
  }
  tensor->rank = node->rank;
  tensor->sizes = node->sizes;
  tensor->reduced = tensor->reduction.id = 0;
  tensor->partial = 0;
  sf_start_loops(sched->graph->env, tensor);
  read_only(sched, tensor, source, kept);
  return renumbered;
}

static sf_status check_whole(const sf_sched *sched, const sf_user_tensor *tensor, int id,
                             sf_error *err) {
  if (!sf_next_partial(sched, id)) return SF_OK;
  return sf_fail(err, SF_ERR_SCHEDULE, "%s holds partial results. Cache before the rfactor.",
                 tensor->name);
}

static sf_status cache_after(sf_sched *sched, sf_sched_tensor handle, const char *name,
                             sf_sched_tensor *out_tensor, sf_error *err) {
  sf_user_tensor *tensor = NULL, copy;
  int id = (int)handle.id, readers = -1;
  SF_TRY(start_copy(sched, handle, name, &tensor, &copy, err));
  SF_TRY(check_whole(sched, tensor, id, err));
  const bool *is_later = sf_related_tensors(&sched->arena, sched, id, true);
  for (int other = 1; other < sched->tensors.count; other++) readers += is_later[other];
  if (!readers)
    return sf_fail(err, SF_ERR_SCHEDULE, "nothing reads %s. Use cache_before on an output.",
                   tensor->name);
  become_copy(sched, &copy, id, id, sched->tensors.count);
  out_tensor->id = (uint32_t)SF_PUSH(&sched->arena, sched->tensors, copy);
  return SF_OK;
}

sf_status sf_sched_cache_after(sf_sched *sched, sf_sched_tensor tensor, const char *name,
                               sf_sched_tensor *out_tensor, sf_error *err) {
  SF_SCHEDULING(sched, err, cache_after(sched, tensor, name, out_tensor, err));
}

static sf_status cache_before(sf_sched *sched, sf_sched_tensor handle, const char *name,
                              sf_sched_tensor *out_tensor, sf_error *err) {
  sf_user_tensor *tensor = NULL, producer;
  int id = (int)handle.id;
  SF_TRY(start_copy(sched, handle, name, &tensor, &producer, err));
  SF_TRY(check_whole(sched, tensor, id, err));
  if (tensor->is_input)
    return sf_fail(err, SF_ERR_SCHEDULE, "%s is an input. Use cache_after on it.", tensor->name);
  sf_root_map map = become_copy(sched, tensor, sched->tensors.count, id, id);
  tensor->loops.count = 0;
  for (int i = 0; i < producer.loops.count; i++) {
    int axis = sf_project(sched, producer.loops.axes[i], &map);
    if (axis < 0) continue;
    tensor->types[tensor->loops.count] = producer.types[i];
    tensor->loops.axes[tensor->loops.count++] = axis;
  }
  out_tensor->id = (uint32_t)SF_PUSH(&sched->arena, sched->tensors, producer);
  return SF_OK;
}

sf_status sf_sched_cache_before(sf_sched *sched, sf_sched_tensor tensor, const char *name,
                                sf_sched_tensor *out_tensor, sf_error *err) {
  SF_SCHEDULING(sched, err, cache_before(sched, tensor, name, out_tensor, err));
}
