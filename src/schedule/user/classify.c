/* One call's numbers under a user's schedule: its class, and the limits that it must keep. */
#include "schedule/auto/auto.h"
#include "schedule/user/directions.h"

enum { MOST_THREADS = 1024, MOST_THREADS_Z = 64, MOST_CUDA_LANES = 8, NARROW_LIMIT = 3 << 29 };

/* An upper bound that cannot overflow. */
static double extent_of(const sf_geometry *g, const sf_placement *placement, int id) {
  const sf_user_axis *axis = sf_user_axis_of(g->kernel->directions->all, id);
  double extent = 1;
  if (axis->origin == SF_AXIS_ROOT) {
    SF_EACH_BIT (d, placement->dimensions[id]) extent *= (double)g->dimensions[d].extent;
    return extent;
  }
  extent = extent_of(g, placement, axis->parent);
  if (axis->origin == SF_AXIS_MERGED) return extent * extent_of(g, placement, axis->other);
  return sf_has_factor(axis) ? (double)axis->factor : __builtin_ceil(extent / (double)axis->factor);
}

/* Splits round up, so a nest can count further than the tensor has elements. */
static double points_of(const sf_geometry *g, const sf_placement *placement, int first,
                        bool with_grid) {
  const sf_user_tensor *tensor = sf_placed_tensor(g->kernel->directions, placement);
  double points = 1;
  for (int i = first; i < tensor->loops.count; i++)
    if (with_grid || !sf_is_grid_type(tensor->types[i]))
      points *= extent_of(g, placement, tensor->loops.axes[i]);
  return points;
}

static int choose_lanes(const sf_geometry *g) {
  const sf_directions *directions = g->kernel->directions;
  int widest = 4, lanes = 1;
  for (int id = 1; id < g->kernel->terms.count; id++)
    if (sf_term_of(g->kernel, id)->axes || sf_is_reduction(sf_term_of(g->kernel, id)))
      widest = (int)sf_max(widest, sf_dtype_bytes(sf_term_of(g->kernel, id)->dtype));
  int most = g->machine->is_cuda ? MOST_CUDA_LANES : g->machine->vector_bytes / widest;
  for (int i = 0; i < directions->vectors.count; i++)
    if (directions->vectors.items[i].width <= most)
      lanes = (int)sf_max(lanes, directions->vectors.items[i].width);
  return lanes;
}

static bool is_dense_along(const sf_geometry *g, const sf_vector_use *use, int form) {
  return g->dimensions[use->dimension].strides[form] == 1;
}

/* Whether the form steps through all of the vector's run without a gap. */
static bool spans_run(const sf_geometry *g, const sf_vector_use *use, int form) {
  int first = __builtin_ctz(use->run);
  if (use->run != (2U << use->dimension) - (1U << first)) return false;
  for (int d = first; d < use->dimension; d++)
    if ((uint64_t)g->dimensions[d].strides[form] !=
        (uint64_t)g->dimensions[d + 1].strides[form] * (uint64_t)g->dimensions[d + 1].extent)
      return false;
  /* The class knows of no joint between the two roles. */
  return first >= g->first_inner || use->dimension < g->first_inner;
}

/* By how many elements some vector of a form misses its boundary. */
static int misalignment(const sf_geometry *g, const sf_vector_use *use, int form) {
  uint32_t inside = spans_run(g, use, form) ? use->run : 1U << use->dimension;
  uint64_t mask = (uint64_t)use->width - 1, missed = sf_origin_in_elements(g, form) & mask;
  for (int d = 0; d < g->count && !missed; d++)
    if (!(inside >> d & 1) && g->dimensions[d].extent > 1)
      missed = (uint64_t)g->dimensions[d].strides[form] & mask;
  return (int)missed;
}

static bool is_aligned(const sf_geometry *g, int form, int lanes) {
  const sf_directions *directions = g->kernel->directions;
  bool is_used = false;
  for (int i = 0; i < directions->vectors.count; i++) {
    const sf_vector_use *use = &directions->vectors.items[i];
    if (use->width != lanes || !is_dense_along(g, use, form)) continue;
    if (!use->is_regular || misalignment(g, use, form)) return false;
    is_used = true;
  }
  return is_used && !g->kernel->forms.items[form].is_indirect;
}

uint32_t sf_divisible_dimensions(const sf_class *class) {
  return class->team | (uint32_t) class->unroll << 8 | (uint32_t) class->depth << 16;
}

static void classify_vectors(const sf_geometry *g, sf_class *class) {
  const sf_directions *directions = g->kernel->directions;
  uint32_t divisible = 0;
  class->lanes = (uint8_t)choose_lanes(g);
  for (int i = 0; i < directions->vectors.count; i++) {
    int d = directions->vectors.items[i].dimension;
    divisible |= (uint32_t)(g->dimensions[d].extent % class->lanes == 0) << d;
  }
  class->team = (uint8_t)divisible;
  class->unroll = (uint8_t)(divisible >> 8);
  class->depth = (uint8_t)(divisible >> 16);
  for (int f = 0; f < g->kernel->forms.count; f++) {
    for (int d = 0; d < g->count; d++)
      class->forms[f].unit |= (uint32_t)(g->dimensions[d].strides[f] == 1) << d;
    class->forms[f].aligned = g->machine->is_cuda && is_aligned(g, f, class->lanes);
  }
}

/* With no element to visit, a schedule makes no difference. */
static bool classify(sf_geometry *g, sf_class *class) {
  const sf_directions *directions = g->kernel->directions;
  if (!directions || class->is_empty) return false;
  g->count = directions->count;
  g->first_inner = g->kernel->reduces ? directions->kept_count : 0;
  g->inner_role = g->kernel->reduces ? SF_REDUCED : SF_KEPT;
  for (int d = 0; d < g->count; d++) {
    int axis = directions->axes[d];
    g->dimensions[d] = (sf_dimension){g->extents[axis], g->strides[axis], 1U << axis};
  }
  class->count = (uint8_t)g->count;
  class->first_inner = (uint8_t)g->first_inner;
  class->inner_role = (uint8_t)g->inner_role;
  for (int i = 0; i < directions->placements.count; i++)
    class->is_wide |= points_of(g, &directions->placements.items[i], 0, true) > NARROW_LIMIT;
  sf_classify_strides(g, class);
  classify_vectors(g, class);
  return true;
}

const sf_scheduler sf_user_scheduler = {"user", classify, sf_follow_directions};

typedef struct {
  const char *name;
  int loop;
  double extent;
} widest_loop;

/* A CPU keeps the same limits, so that a schedule that runs there runs on a GPU. */
static sf_status check_threads(const sf_geometry *g, sf_error *err) {
  const sf_directions *directions = g->kernel->directions;
  widest_loop widest[] = {{"", 0, 1}, {"", 0, 1}, {"", 0, 1}};
  for (int i = 0; i < directions->placements.count; i++) {
    const sf_placement *placement = &directions->placements.items[i];
    const sf_user_tensor *tensor = sf_placed_tensor(directions, placement);
    for (int k = 0; k < tensor->loops.count; k++) {
      if (!sf_is_thread_type(tensor->types[k])) continue;
      widest_loop own = {tensor->name, k, extent_of(g, placement, tensor->loops.axes[k])};
      widest_loop *known = &widest[tensor->types[k] - SF_LOOP_THREAD_X];
      if (own.extent > known->extent) *known = own;
    }
  }
  int worst = widest[1].extent > widest[0].extent;
  if (widest[2].extent > MOST_THREADS_Z || widest[2].extent > widest[worst].extent) worst = 2;
  if (widest[0].extent * widest[1].extent * widest[2].extent <= MOST_THREADS &&
      widest[2].extent <= MOST_THREADS_Z)
    return SF_OK;
  return sf_fail(
      err, SF_ERR_SCHEDULE,
      "axis %d of %s is bound to %s and has the extent %.0f, which makes a block of %.0f "
      "x %.0f x %.0f threads. The limit is %d in all, and %d along z. Split the axis.",
      widest[worst].loop, widest[worst].name,
      sf_loop_type_name((sf_loop_type)(SF_LOOP_THREAD_X + worst)), widest[worst].extent,
      widest[0].extent, widest[1].extent, widest[2].extent, MOST_THREADS, MOST_THREADS_Z);
}

/* Lanes that are not neighbours in memory are moved one by one, and need no alignment. */
static sf_status check_vector(const sf_geometry *g, const sf_vector_use *use, sf_error *err) {
  bool is_within_rows =
      use->run == 1U << use->dimension || g->dimensions[use->dimension].extent % use->width == 0;
  SF_EACH_BIT (form, use->forms) {
    if (!use->is_regular || !is_dense_along(g, use, form) ||
        g->kernel->forms.items[form].is_indirect || !(is_within_rows || spans_run(g, use, form)))
      continue;
    int missed = misalignment(g, use, form);
    if (missed)
      return sf_fail(err, SF_ERR_SCHEDULE,
                     "axis %d of %s is a vector of %d elements, but the memory that it %s is "
                     "misaligned by %d. Align the tensor and its rows, or use a narrower vector.",
                     use->loop, sf_tensor_of(g->kernel->directions->all, use->tensor)->name,
                     use->width,
                     g->kernel->forms.items[form].use == SF_FORM_LOAD ? "reads" : "writes", missed);
  }
  return SF_OK;
}

static sf_status check_size(const sf_geometry *g, const sf_placement *placement, sf_error *err) {
  const sf_user_tensor *tensor = sf_placed_tensor(g->kernel->directions, placement);
  if (points_of(g, placement, 0, true) > 0x1p60)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "the axes of %s count beyond 64 bits. Split them by smaller factors.",
                   tensor->name);
  if (placement->kind != SF_OCCURS_AS_ELEMENT || tensor->memory != SF_MEMORY_SHARED ||
      !g->machine->is_cuda)
    return SF_OK;
  double bytes = points_of(g, placement, tensor->at, false) *
                 sf_dtype_bytes(sf_term_of(g->kernel, placement->term)->dtype);
  if (bytes <= (double)g->machine->shared_per_block) return SF_OK;
  return sf_fail(err, SF_ERR_SCHEDULE,
                 "from axis %d inwards, %s takes %.0f bytes of shared memory, and a block has "
                 "%" PRId64 ". Inline it further in.",
                 tensor->at, tensor->name, bytes, g->machine->shared_per_block);
}

sf_status sf_check_directions(const sf_geometry *g, sf_error *err) {
  const sf_directions *directions = g->kernel->directions;
  SF_TRY(check_threads(g, err));
  for (int i = 0; i < directions->vectors.count; i++)
    SF_TRY(check_vector(g, &directions->vectors.items[i], err));
  for (int i = 0; i < directions->placements.count; i++)
    SF_TRY(check_size(g, &directions->placements.items[i], err));
  return SF_OK;
}
