/* What the tensors' loops require of each call. A CPU keeps a GPU's limits on threads, so that a
 * schedule that runs there runs on a GPU. */
#include "schedule/user/directions.h"

#include <stdio.h>

enum { MOST_THREADS = 1024, MOST_THREADS_Z = 64, MOST_CUDA_LANES = 8 };

typedef struct {
  sf_arena *arena;
  sf_env *env;
  const sf_machine *machine;
  const sf_kernel *kernel;
  const sf_directions *directions;
  sf_assumptions *assumed;
} limiter;

static void require(const limiter *l, sf_sym condition, const char *message, int count,
                    const sf_sym *values) {
  sf_assumptions *assumed = l->assumed;
  if (sf_sym_is(l->env, condition, 1)) return;
  sf_requirement added = {.holds = sf_sym_code_slot(assumed->code, condition)};
  for (int i = 0; i < assumed->requirements.count; i++)
    if (assumed->requirements.items[i].holds == added.holds) return;
  for (int i = 0; i < count; i++) added.values[i] = sf_sym_code_slot(assumed->code, values[i]);
  added.end = sf_sym_code_size(assumed->code);
  snprintf(added.message, sizeof added.message, "%s", message);
  SF_PUSH(l->arena, assumed->requirements, added);
}

static sf_sym at_most(sf_env *env, sf_sym size, int64_t most) {
  return sf_sym_le(env, size, sf_sym_int(env, most));
}

static sf_sym extent_of(const limiter *l, const sf_placement *placement, int loop) {
  sf_user_tensor placed = *sf_placed_tensor(l->directions, placement);
  sf_sym sizes[SF_MAX_RANK];
  for (int root = 0; root < placed.rank; root++) {
    sizes[root] = sf_sym_int(l->env, 1);
    SF_EACH_BIT (d, placement->dimensions[root])
      sizes[root] = sf_sym_mul(l->env, sizes[root], sf_env_symbol(l->env, d).symbol);
  }
  return sf_user_extent(l->env, l->directions->all, sizes, placed.loops.axes[loop]);
}

/* Splits round up, so a nest can count further than the tensor has elements. */
static sf_sym points_of(const limiter *l, const sf_placement *placement, int first,
                        bool with_grid) {
  const sf_user_tensor *tensor = sf_placed_tensor(l->directions, placement);
  sf_sym points = sf_sym_int(l->env, 1);
  for (int i = first; i < tensor->loops.count; i++)
    if (with_grid || !sf_is_grid_type(tensor->types[i]))
      points = sf_sym_mul(l->env, points, extent_of(l, placement, i));
  return points;
}

static void limit_counts(const limiter *l) {
  sf_sym most = sf_sym_int(l->env, 1);
  for (int i = 0; i < l->directions->placements.count; i++) {
    const sf_placement *placement = &l->directions->placements.items[i];
    sf_sym points = points_of(l, placement, 0, true);
    require(l, at_most(l->env, points, INT64_C(1) << 60),
            sf_format(l->arena,
                      "the axes of %s count beyond 64 bits. Split them by smaller factors.",
                      sf_placed_tensor(l->directions, placement)->name),
            0, NULL);
    most = sf_sym_max(l->env, most, points);
  }
  l->assumed->head.points = sf_sym_code_slot(l->assumed->code, most);
}

typedef struct {
  const char *tensor;
  int position;
  sf_loop_type type;
  sf_sym extent;
} thread_loop;

/* Of a block that is too large, the longest loop takes the blame. */
static void limit_threads(const limiter *l) {
  sf_env *env = l->env;
  sf_sym one = sf_sym_int(env, 1), block[] = {one, one, one};
  SF_LIST(thread_loop) loops = {0};
  for (int i = 0; i < l->directions->placements.count; i++) {
    const sf_placement *placement = &l->directions->placements.items[i];
    const sf_user_tensor *tensor = sf_placed_tensor(l->directions, placement);
    for (int k = 0; k < tensor->loops.count; k++) {
      if (!sf_is_thread_type(tensor->types[k])) continue;
      thread_loop loop = {tensor->name, k, tensor->types[k], extent_of(l, placement, k)};
      sf_sym *side = &block[loop.type - SF_LOOP_THREAD_X];
      *side = sf_sym_max(env, *side, loop.extent);
      SF_PUSH(l->arena, loops, loop);
    }
  }
  sf_sym fits = at_most(env, sf_sym_product(env, SF_COUNT(block), block), MOST_THREADS);
  sf_sym longest = sf_sym_max(env, block[0], sf_sym_max(env, block[1], block[2]));
  for (const thread_loop *loop = loops.items; loop < loops.items + loops.count; loop++) {
    sf_sym holds = sf_sym_or(env, fits, sf_sym_lt(env, loop->extent, longest));
    if (loop->type == SF_LOOP_THREAD_Z)
      holds = sf_sym_and(env, holds, at_most(env, loop->extent, MOST_THREADS_Z));
    require(
        l, holds,
        sf_format(l->arena,
                  "axis %d of %s is bound to %s and has the extent {}, which makes a block of "
                  "{} x {} x {} threads. The limit is %d in all, and %d along z. Split the axis.",
                  loop->position, loop->tensor, sf_loop_type_name(loop->type), MOST_THREADS,
                  MOST_THREADS_Z),
        4, (sf_sym[]){loop->extent, block[0], block[1], block[2]});
  }
}

static void limit_shared_memory(const limiter *l, const sf_placement *placement) {
  const sf_user_tensor *tensor = sf_placed_tensor(l->directions, placement);
  if (placement->kind != SF_OCCURS_AS_ELEMENT || tensor->memory != SF_MEMORY_SHARED) return;
  int each = sf_dtype_bytes(sf_term_of(l->kernel, placement->term)->dtype);
  sf_sym bytes =
      sf_sym_mul(l->env, points_of(l, placement, tensor->at, false), sf_sym_int(l->env, each));
  require(l, at_most(l->env, bytes, l->machine->shared_per_block),
          sf_format(l->arena,
                    "from axis %d inwards, %s takes {} bytes of shared memory, and a block has "
                    "%" PRId64 ". Inline it further in.",
                    tensor->at, tensor->name, l->machine->shared_per_block),
          1, &bytes);
}

static int choose_lanes(const limiter *l) {
  int widest = 4, lanes = 1;
  for (int id = 1; id < l->kernel->terms.count; id++)
    if (sf_term_of(l->kernel, id)->axes || sf_is_reduction(sf_term_of(l->kernel, id)))
      widest = (int)sf_max(widest, sf_dtype_bytes(sf_term_of(l->kernel, id)->dtype));
  int most = l->machine->is_cuda ? MOST_CUDA_LANES : l->machine->vector_bytes / widest;
  for (int i = 0; i < l->assumed->vectors.count; i++)
    if (l->assumed->vectors.items[i].width <= most)
      lanes = (int)sf_max(lanes, l->assumed->vectors.items[i].width);
  return lanes;
}

static sf_status state_limits(const limiter *l, sf_error *err) {
  const sf_directions *directions = l->directions;
  sf_class *class = &l->assumed->head.class;
  class->count = (uint8_t)directions->count;
  class->first_inner = (uint8_t)(l->kernel->reduces ? directions->kept_count : 0);
  class->inner_role = l->kernel->reduces ? SF_REDUCED : SF_KEPT;
  class->lanes = (uint8_t)choose_lanes(l);
  for (int d = 0; d <= directions->count; d++) sf_sym_symbol(l->env, NULL, 1, SF_NO_MAX, NULL);
  for (int f = 0; f < l->kernel->forms.count; f++)
    for (int d = 0; d < directions->count; d++)
      class->forms[f].moves |= (l->kernel->forms.items[f].axes >> directions->axes[d] & 1) << d;
  l->assumed->code = sf_sym_code_create(l->arena, l->env);
  limit_counts(l);
  limit_threads(l);
  for (int i = 0; i < directions->placements.count && l->machine->is_cuda; i++)
    limit_shared_memory(l, &directions->placements.items[i]);
  if (sf_sym_code_size(l->assumed->code) <= SF_MAX_REQUIREMENT_SLOTS) return SF_OK;
  return sf_fail(err, SF_ERR_LIMIT, "the schedule has too many different loops. Use fewer.");
}

sf_status sf_state_assumptions(sf_arena *arena, const sf_machine *machine, const sf_kernel *kernel,
                               sf_error *err) {
  limiter l = {arena,  sf_env_create(),    machine,
               kernel, kernel->directions, kernel->directions->assumed};
  if (!l.env) return sf_out_of_memory(err);
  sf_status status;
  SF_RESCUED(status, state_limits(&l, err), sf_out_of_memory(err));
  sf_env_release(l.env);
  return status;
}
