/* What the tensors' loops require of each call. A CPU keeps a GPU's limits on threads, so that a
 * schedule that runs there runs on a GPU. */
#include "schedule/user/placement.h"

static sf_sym at_most(sf_env *env, sf_sym size, int64_t most) {
  return sf_sym_le(env, size, sf_sym_int(env, most));
}

static sf_sym extent_of(const sf_translation *t, const sf_placement *placement, int loop) {
  const sf_user_tensor *placed = sf_placed_tensor(t, placement);
  sf_sym sizes[SF_MAX_RANK];
  for (int root = 0; root < placed->rank; root++) {
    sizes[root] = sf_sym_int(t->s->env, 1);
    SF_EACH_BIT (d, placement->dimensions[root])
      sizes[root] = sf_sym_mul(t->s->env, sizes[root], sf_axis_of(t->s, d)->extent);
  }
  return sf_user_extent(t->s->env, t->sched, sizes, placed->loops.axes[loop]);
}

/* Splits round up, so a nest can count further than the tensor has elements. */
static sf_sym points_of(const sf_translation *t, const sf_placement *placement, int first,
                        bool with_grid) {
  const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
  sf_sym points = sf_sym_int(t->s->env, 1);
  for (int i = first; i < tensor->loops.count; i++)
    if (with_grid || !sf_is_grid_type(tensor->resolved[i]))
      points = sf_sym_mul(t->s->env, points, extent_of(t, placement, i));
  return points;
}

static void limit_counts(const sf_translation *t) {
  sf_sym most = sf_sym_int(t->s->env, 1);
  for (int i = 0; i < t->placements.count; i++) {
    const sf_placement *placement = &t->placements.items[i];
    sf_sym points = points_of(t, placement, 0, true);
    const char *message = sf_format(
        t->s->arena, "the axes of %s count beyond 64 bits. Split them by smaller factors.",
        sf_placed_tensor(t, placement)->name);
    sf_limit_size(t->s, points, INT64_C(1) << 60, message);
    most = sf_sym_max(t->s->env, most, points);
  }
  t->scheduled->points = most;
}

typedef struct {
  const char *tensor;
  int position;
  sf_loop_type type;
  sf_sym extent;
} thread_loop;

/* Of a block that is too large, the longest loop takes the blame. */
static void limit_threads(const sf_translation *t) {
  sf_env *env = t->s->env;
  sf_sym one = sf_sym_int(env, 1), block[] = {one, one, one};
  SF_LIST(thread_loop) loops = {0};
  for (int i = 0; i < t->placements.count; i++) {
    const sf_placement *placement = &t->placements.items[i];
    const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
    for (int k = 0; k < tensor->loops.count; k++) {
      if (!sf_is_thread_type(tensor->resolved[k])) continue;
      thread_loop loop = {tensor->name, k, tensor->resolved[k], extent_of(t, placement, k)};
      sf_sym *side = &block[loop.type - SF_LOOP_THREAD_X];
      *side = sf_sym_max(env, *side, loop.extent);
      SF_PUSH(t->s->arena, loops, loop);
    }
  }
  sf_sym fits = at_most(env, sf_sym_product(env, SF_COUNT(block), block), SF_MOST_BLOCK_THREADS);
  sf_sym longest = sf_sym_max(env, block[0], sf_sym_max(env, block[1], block[2]));
  for (const thread_loop *loop = loops.items; loop < loops.items + loops.count; loop++) {
    sf_sym holds = sf_sym_or(env, fits, sf_sym_lt(env, loop->extent, longest));
    if (loop->type == SF_LOOP_THREAD_Z)
      holds = sf_sym_and(env, holds, at_most(env, loop->extent, SF_MOST_THREADS_Z));
    const char *message =
        sf_format(t->s->arena,
                  "axis %d of %s is bound to %s and has the extent {}, which makes a block of "
                  "{} x {} x {} threads. The limit is %d in all, and %d along z. Split the axis.",
                  loop->position, loop->tensor, sf_loop_type_name(loop->type),
                  SF_MOST_BLOCK_THREADS, SF_MOST_THREADS_Z);
    sf_add_limit(t->s, (sf_limit){holds, message, {loop->extent, block[0], block[1], block[2]}});
  }
}

static void limit_shared_memory(const sf_translation *t, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
  if (placement->kind != SF_OCCURS_AS_ELEMENT || tensor->memory != SF_MEMORY_SHARED) return;
  int each = sf_dtype_bytes(sf_term_of(t->s->kernel, placement->term)->dtype);
  sf_sym bytes = sf_sym_mul(t->s->env, points_of(t, placement, tensor->at, false),
                            sf_sym_int(t->s->env, each));
  int64_t most = t->s->machine->shared_per_block;
  sf_limit_size(
      t->s, bytes, most,
      sf_format(t->s->arena,
                "from axis %d inwards, %s takes {} bytes of shared memory, and a block has "
                "%" PRId64 ". Inline it further in.",
                tensor->at, tensor->name, most));
}

void sf_limit_tensors(const sf_translation *t) {
  limit_counts(t);
  limit_threads(t);
  for (int i = 0; i < t->placements.count && t->s->machine->is_cuda; i++)
    limit_shared_memory(t, &t->placements.items[i]);
}
