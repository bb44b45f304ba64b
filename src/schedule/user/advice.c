/* An automatic schedule as the calls that a user would write for it.
 *
 * Users have no call for peeling, clusters or flat tiles. A vector that needs peeling is written as
 * an unrolled loop and a cluster as a loop over the grid, and a flat tile is left out. */
#include "schedule/auto/auto.h"
#include "schedule/user/directions.h"

/* A tensor's loops while its calls are written: a schedule's axis, or ~root until it is one. */
typedef struct {
  const sf_directions *directions;
  const sf_schedule *s;
  const sf_geometry *g;
  sf_text *text;
  const sf_placement *placement;
  const char *name;
  sf_nest loops;
  bool is_stuck;
} writer;

static uint32_t kernel_axes(const writer *w, uint32_t dimensions) {
  uint32_t axes = 0;
  SF_EACH_BIT (d, dimensions) axes |= 1U << w->directions->axes[d];
  return axes;
}

static int64_t value_of(const writer *w, sf_sym size) {
  sf_sym symbols[SF_MAX_AXES + 2];
  int64_t values[SF_MAX_AXES + 2], value = 1;
  int count = w->g->count;
  for (int d = 0; d <= count; d++) {
    symbols[d] = d < count ? sf_axis_of(w->s, d)->extent : w->s->workers;
    values[d] = d < count ? w->g->dimensions[d].extent : w->g->workers;
  }
  sf_sym_evaluate(w->s->env, size, count + 1, symbols, values, &value, NULL);
  return sf_max(value, 1);
}

static void write_merge(writer *w, int outer, int inner, int merged) {
  outer = sf_position_of(&w->loops, outer);
  inner = sf_position_of(&w->loops, inner);
  sf_text_add(w->text, "%s.merge(%d, %d)\n", w->name, outer, inner);
  w->loops.axes[sf_min(outer, inner)] = merged;
  sf_move(&w->loops, (int)sf_max(outer, inner), -1);
  w->loops.count--;
}

/* How far apart in memory the elements along one of the kernel's axes are. */
static int64_t pace_of(const writer *w, int axis) {
  int64_t pace = 0;
  for (int form = 0; form < w->g->kernel->forms.count && !pace; form++)
    pace = w->g->strides[axis][form];
  return pace < 0 ? -pace : pace;
}

/* A dimension is the tensor's roots that the call lets it join, in the order of memory. */
static void obtain_dimension(writer *w, int dimension) {
  uint32_t left = w->g->dimensions[dimension].sources, whole = left;
  while (left) {
    int outermost = __builtin_ctz(left), root = 0;
    SF_EACH_BIT (axis, left)
      if (pace_of(w, axis) > pace_of(w, outermost)) outermost = axis;
    while (root < SF_MAX_RANK && !(kernel_axes(w, w->placement->dimensions[root]) >> outermost & 1))
      root++;
    if (root == SF_MAX_RANK || !sf_nest_has(&w->loops, ~root)) break;
    uint32_t own = kernel_axes(w, w->placement->dimensions[root]);
    SF_EACH_BIT (axis, own & ~whole) w->is_stuck |= w->g->extents[axis] != 1;
    if (left == whole)
      w->loops.axes[sf_position_of(&w->loops, ~root)] = dimension;
    else
      write_merge(w, dimension, ~root, dimension);
    left &= ~own;
  }
  w->is_stuck |= left != 0;
}

static void write_split(writer *w, int outer) {
  const sf_axis *halves = sf_axis_of(w->s, outer);
  int place = sf_position_of(&w->loops, halves->parent);
  bool is_inner = sf_sym_is_int(w->s->env, halves[1].extent, NULL);
  sf_text_add(w->text, "%s.%ssplit(%d, %" PRId64 ")\n", w->name, is_inner ? "" : "outer_", place,
              value_of(w, halves[is_inner].extent));
  w->loops.axes[place] = outer;
  w->loops.axes[w->loops.count++] = outer + 1;
  sf_move(&w->loops, -1, place + 1);
}

/* Writes the calls that make an axis one of the loops. False for one over nothing but a dimension
 * that stands in for a role without axes. */
static bool obtain(writer *w, int id) {
  const sf_axis *axis = sf_axis_of(w->s, id);
  w->is_stuck |= w->loops.count == SF_MAX_TENSOR_LOOPS;
  if (w->is_stuck) return false;
  if (sf_nest_has(&w->loops, id)) return true;
  if (axis->origin == SF_AXIS_ROOT) {
    obtain_dimension(w, id);
    return sf_nest_has(&w->loops, id);
  }
  if (!obtain(w, axis->parent) || (axis->origin == SF_AXIS_MERGED && !obtain(w, axis->other)))
    return false;
  if (axis->origin == SF_AXIS_MERGED)
    write_merge(w, axis->parent, axis->other, id);
  else if (axis->origin == SF_AXIS_ALIGNED)
    w->loops.axes[sf_position_of(&w->loops, axis->parent)] = id;
  else
    write_split(w, id - (axis->origin == SF_AXIS_INNER));
  return true;
}

/* The half that sf_fit leaves out is a loop here, just outside the other. Unit axes go first. */
static void write_reorder(writer *w, const sf_nest *nest) {
  sf_nest order = {0};
  for (int i = 0; i < nest->count; i++) {
    const sf_axis *axis = sf_axis_of(w->s, nest->axes[i]);
    if (!sf_nest_has(&w->loops, nest->axes[i])) continue;
    if (axis->origin == SF_AXIS_INNER && axis[-1].is_single)
      order.axes[order.count++] = nest->axes[i] - 1;
    order.axes[order.count++] = nest->axes[i];
  }
  for (int i = w->loops.count - 1; i >= 0; i--) {
    if (sf_nest_has(&order, w->loops.axes[i])) continue;
    order.axes[order.count++] = w->loops.axes[i];
    sf_move(&order, -1, 0);
  }
  const char *opening = sf_format(w->text->arena, "%s.reorder({", w->name), *before = opening;
  for (int i = 0; i < order.count; i++) {
    int old = sf_position_of(&w->loops, order.axes[i]);
    if (old == i) continue;
    sf_text_add(w->text, "%s%d: %d", before, old, i);
    before = ", ";
  }
  if (before != opening) sf_text_add(w->text, "})\n");
  w->loops = order;
}

static void write_transforms(writer *w, const sf_placement *placement, const char *name,
                             const sf_nest *nest) {
  const sf_user_tensor *tensor = sf_placed_tensor(w->directions, placement);
  w->placement = placement;
  w->name = name;
  w->loops.count = 0;
  for (int root = 0; root < tensor->rank; root++) w->loops.axes[w->loops.count++] = ~root;
  for (int i = 0; i < nest->count; i++) obtain(w, nest->axes[i]);
  if (!w->is_stuck) write_reorder(w, nest);
}

static bool can_be_vector(const writer *w, const sf_axis *axis) {
  int along = 31 - __builtin_clz(axis->roots);
  bool is_aligned = !w->s->class->is_peeled;
  for (int form = 0; form < w->g->kernel->forms.count; form++)
    if (w->g->dimensions[along].strides[form] == 1 &&
        w->g->kernel->forms.items[form].use != SF_FORM_INDEX)
      is_aligned &= sf_is_aligned(w->g, form, along, w->s->class->lanes);
  return is_aligned;
}

static void write_types(const writer *w) {
  static const char *const grids[] = {"grid_x", "grid_y", "grid_z"};
  static const char *const others[] = {[SF_UNROLL] = "unroll",
                                       [SF_VECTOR] = "vectorize",
                                       [SF_THREAD_X] = "block_x",
                                       [SF_THREAD_Y] = "block_y",
                                       [SF_THREAD_Z] = "block_z"};
  const char *types[SF_MAX_LOOPS] = {0};
  for (int i = w->loops.count - 1, grid = 0; i >= 0; i--) {
    if (w->loops.axes[i] < 0) continue;
    const sf_axis *axis = sf_axis_of(w->s, w->loops.axes[i]);
    if (axis->parallel == SF_BLOCK || axis->parallel == SF_CLUSTER)
      types[i] = grid < SF_COUNT(grids) ? grids[grid++] : NULL;
    else
      types[i] = others[axis->parallel == SF_VECTOR && !can_be_vector(w, axis) ? SF_UNROLL
                                                                               : axis->parallel];
  }
  for (int i = 0; i < w->loops.count; i++)
    if (types[i])
      sf_text_add(w->text, "%s.axis(%d).parallelize(ParallelType.%s)\n", w->name, i, types[i]);
}

/* For a reduction whose loops are by now those of the writer. */
static void write_rfactor(const writer *w, const sf_stage *stage) {
  const sf_placement *placement =
      sf_find_placement(w->directions, SF_OCCURS_AS_REDUCTION, stage->term);
  if (!placement ||
      sf_placed_tensor(w->directions, placement)->rank !=
          sf_placed_tensor(w->directions, w->placement)->rank ||
      memcmp(placement->dimensions, w->placement->dimensions, sizeof placement->dimensions) != 0)
    return;
  sf_text taken = {.arena = w->text->arena};
  bool leaves_some = false;
  for (int i = 0; i < w->loops.count; i++) {
    leaves_some |= sf_nest_has(&stage->unreduced, w->loops.axes[i]);
    if (w->loops.axes[i] >= 0 && sf_reduces_over(w->s, stage, w->loops.axes[i]))
      sf_text_add(&taken, "%s%d", taken.length ? ", " : "", i);
  }
  const char *name = sf_placed_tensor(w->directions, placement)->name;
  if (leaves_some && taken.length)
    sf_text_add(w->text, "%s_partial = %s.rfactor([%s])\n", name, name, taken.chars);
}

/* Whether transform_like stops short of a tensor, at a slice or a reshape of what it feeds. */
static bool is_cut_off(const writer *w, int id) {
  const sf_blueprint *all = w->directions->all;
  const bool *is_fed = sf_related_tensors(w->text->arena, all, id, true);
  for (int consumer = 1; consumer < all->tensors.count; consumer++) {
    const sf_user_tensor *reader = sf_tensor_of(all, consumer);
    for (int i = 0; i < reader->reads.count; i++) {
      const sf_edge *edge = &reader->reads.items[i];
      const sf_user_tensor *read = sf_tensor_of(all, edge->producer);
      uint32_t mapped = read->reduced | read->broadcast;
      for (int root = 0; root < reader->rank; root++)
        if (edge->map.roots[root] >= 0) mapped |= 1U << edge->map.roots[root];
      if (is_fed[edge->producer] && mapped != (1U << read->rank) - 1) return true;
    }
  }
  return false;
}

/* The caches that have the main stage's loops, or else the others. */
static void write_caches(writer *w, const sf_nest *main, bool are_alike) {
  for (int id = 0; id < w->s->stages.count; id++) {
    const sf_stage *stage = sf_stage_of(w->s, id);
    if (stage->kind != SF_STAGE_CACHE || stage->layout.count ||
        sf_same_nest(&stage->nest, main) != are_alike)
      continue;
    const sf_placement *input = sf_find_placement(w->directions, SF_OCCURS_AS_INPUT, stage->term);
    const sf_placement *placement =
        input ? input : sf_find_placement(w->directions, SF_OCCURS_AS_ELEMENT, stage->term);
    if (!placement ||
        (!input && (!are_alike || sf_placed_tensor(w->directions, placement)->is_output)))
      continue;
    if (!are_alike && stage->memory != SF_SHARED && is_cut_off(w, placement->tensor)) continue;
    const char *source = sf_placed_tensor(w->directions, placement)->name;
    const char *name = input ? sf_format(w->text->arena, "%s_cache", source) : source;
    sf_text own = {.arena = w->text->arena};
    if (input) sf_text_add(&own, "%s = %s.cache_after()\n", name, source);
    if (stage->memory == SF_SHARED)
      sf_text_add(&own, "%s.set_memory_type(MemoryType.shared)\n", name);
    writer its = {.directions = w->directions, .s = w->s, .g = w->g, .text = &own};
    if (!are_alike) write_transforms(&its, placement, name, &stage->nest);
    write_types(&its);
    if (!its.is_stuck) sf_text_add(w->text, "%s", sf_text_string(&own));
  }
}

/* nvFuser's name for this kind of kernel. */
static const char *kind_of(const sf_schedule *s) {
  if (!s->kernel->reduces) return sf_scheduler_name(s->class);
  if (s->kernel->reduces == SF_BOTH_ROLES) return "inner_outer_persistent";
  if (!sf_has_later_pass(s->kernel, false)) return "reduction";
  return s->class->inner_role == SF_REDUCED ? "inner_persistent" : "outer_persistent";
}

static const sf_placement *placement_for(const sf_directions *directions, const sf_stage *stage) {
  bool is_store = stage->kind == SF_STAGE_STORE;
  if (!is_store && (stage->kind != SF_STAGE_REDUCE || stage->partial >= 0)) return NULL;
  return sf_find_placement(directions, is_store ? SF_OCCURS_AS_STORE : SF_OCCURS_AS_REDUCTION,
                           stage->term);
}

sf_status sf_write_calls(const sf_directions *directions, const sf_schedule *s,
                         const sf_geometry *geometry, sf_text *text, sf_error *err) {
  writer w = {.directions = directions, .s = s, .g = geometry, .text = text};
  const sf_stage *main = s->stages.items, *end = main + s->stages.count;
  while (main < end && !placement_for(directions, main)) main++;
  if (main == end || s->kernel->is_scan || s->kernel->is_scatter)
    return sf_fail(err, SF_ERR_SCHEDULE, "the kernel is a scan or a scatter, which has no calls.");
  const sf_placement *reference = placement_for(directions, main);
  const char *name = sf_placed_tensor(directions, reference)->name;
  sf_text_add(text, "# %s\n", kind_of(s));
  write_caches(&w, &main->nest, true);
  write_transforms(&w, reference, name, &main->nest);
  if (w.is_stuck)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "the automatic schedule divides an axis of %s as a reshape does, which no call "
                   "can say. Schedule it by hand.",
                   name);
  sf_text_add(text, "fd.sched.transform_like(%s)\n", name);
  write_types(&w);
  sf_text_add(text, "fd.sched.parallelize_like(%s)\n", name);
  for (const sf_stage *stage = s->stages.items; stage < end; stage++)
    if (stage->kind == SF_STAGE_REDUCE && stage->partial < 0 &&
        sf_same_nest(&stage->nest, &main->nest))
      write_rfactor(&w, stage);
  write_caches(&w, &main->nest, false);
  sf_text_add(text, "fd.sched.inline_most()\n");
  return SF_OK;
}
