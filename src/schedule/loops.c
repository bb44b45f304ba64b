/* The primitives that make and bind loops. */
#include "schedule/apply.h"

#include "shapefuse/schedule.h"

sf_sym sf_extent(const sf_schedule *s, const sf_nest *nest, int position) {
  return sf_axis_of(s, nest->axes[sf_wrap(nest, position)])->extent;
}

sf_nest sf_loops_over(const sf_schedule *s, const sf_nest *nest, uint32_t roots) {
  sf_nest found = {0};
  for (int i = 0; i < nest->count; i++)
    if (sf_axis_of(s, nest->axes[i])->roots & roots) found.axes[found.count++] = nest->axes[i];
  return found;
}

bool sf_is_last_counted(const sf_schedule *s, const sf_nest *nest, int position) {
  for (int i = position + 1; i < nest->count; i++)
    if (sf_axis_of(s, nest->axes[i])->parallel <= SF_UNROLL) return false;
  return true;
}

bool sf_is_row_major(const sf_schedule *s, int id) {
  const sf_axis *axis = sf_axis_of(s, id);
  if (axis->origin != SF_AXIS_MERGED) return axis->origin == SF_AXIS_ROOT;
  uint32_t outer = sf_axis_of(s, axis->parent)->roots, inner = sf_axis_of(s, axis->other)->roots;
  return sf_is_row_major(s, axis->parent) && sf_is_row_major(s, axis->other) && outer < inner &&
         outer << 1 & inner;
}

bool sf_is_wrapped(const sf_schedule *s, int id) {
  const sf_axis *axis = sf_axis_of(s, id);
  return axis->origin == SF_AXIS_MERGED && axis->parent == s->class->first_inner - 1 &&
         axis->other == s->class->count - 1;
}

static int intern(sf_schedule *s, sf_axis axis) {
  for (int id = 0; id < s->axes.count; id++) {
    const sf_axis *known = sf_axis_of(s, id);
    if (known->origin == axis.origin && known->parent == axis.parent && known->other == axis.other)
      return id;
  }
  return SF_PUSH(s->arena, s->axes, axis);
}

static int add_halves(sf_schedule *s, int parent, sf_sym factor, bool is_single) {
  sf_axis whole = *sf_axis_of(s, parent);
  sf_sym parts = is_single ? sf_sym_int(s->env, 1) : sf_sym_ceildiv(s->env, whole.extent, factor);
  sf_axis outer = {SF_AXIS_OUTER, parent, -1, parts, .roots = whole.roots, .is_single = is_single};
  sf_axis inner = {SF_AXIS_INNER, parent, -1, factor, .roots = whole.roots};
  int id = SF_PUSH(s->arena, s->axes, outer);
  SF_PUSH(s->arena, s->axes, inner);
  return id;
}

/* Returns the outer half. Nests that go on to bind the halves differently must not share them, so a
 * split that is already parallel is not found again. */
static int split_axis(sf_schedule *s, int parent, sf_sym factor, bool is_single) {
  for (int id = 0; id < s->axes.count; id++) {
    const sf_axis *outer = sf_axis_of(s, id), *inner = outer + 1;
    if (outer->origin == SF_AXIS_OUTER && outer->parent == parent &&
        outer->is_single == is_single && sf_sym_same(inner->extent, factor) && !outer->parallel &&
        !inner->parallel)
      return id;
  }
  return add_halves(s, parent, factor, is_single);
}

static const char *split(sf_schedule *s, int axis, sf_sym factor, int out_halves[2]) {
  if (!factor.id || sf_sym_range(s->env, factor).max < 1) return "the factor must be positive";
  out_halves[0] = split_axis(s, axis, factor, false);
  out_halves[1] = out_halves[0] + 1;
  return NULL;
}

static sf_sym share_of(sf_env *env, sf_sym extent, sf_sym parts) {
  sf_sym one = sf_sym_int(env, 1);
  return sf_sym_max(env, sf_sym_ceildiv(env, extent, sf_sym_max(env, parts, one)), one);
}

static const char *fit(sf_schedule *s, int axis, int least, int most, int *out_fitted) {
  if (!most || least > most) return "`most` must be positive, and at least `least`";
  sf_sym extent = sf_axis_of(s, axis)->extent, fitted = sf_sym_int(s->env, most);
  sf_add_limit(s, (sf_limit){.holds = sf_sym_le(s->env, extent, fitted)});
  if (least)
    sf_add_limit(s, (sf_limit){.holds = sf_sym_le(s->env, sf_sym_int(s->env, least), extent)});
  *out_fitted = split_axis(s, axis, fitted, true) + 1;
  sf_axis_of(s, *out_fitted)->least = least;
  return NULL;
}

static int merged(sf_schedule *s, int outer, int inner) {
  const sf_axis *a = sf_axis_of(s, outer), *b = sf_axis_of(s, inner);
  return intern(s, (sf_axis){.origin = SF_AXIS_MERGED,
                             .parent = outer,
                             .other = inner,
                             .extent = sf_sym_mul(s->env, a->extent, b->extent),
                             .roots = a->roots | b->roots});
}

static const char *flatten(sf_schedule *s, int half, int next, int *out_run) {
  const sf_axis *inner = sf_axis_of(s, half);
  if (!sf_is_piece(inner)) return "the first loop must be the inner half of a split";
  sf_sym extent = sf_sym_mul(s->env, inner->extent, sf_axis_of(s, next)->extent);
  int whole = merged(s, inner->parent, next);
  *out_run = intern(s, (sf_axis){.origin = SF_AXIS_RUN,
                                 .parent = whole,
                                 .other = half,
                                 .extent = extent,
                                 .roots = sf_axis_of(s, whole)->roots});
  return NULL;
}

static int peeled(sf_schedule *s, int axis, int phase) {
  const sf_axis *parent = sf_axis_of(s, axis);
  sf_sym extent = sf_sym_add(s->env, parent->extent, sf_sym_int(s->env, s->class->lanes - 1));
  return intern(s, (sf_axis){.origin = SF_AXIS_ALIGNED,
                             .parent = axis,
                             .other = phase,
                             .extent = extent,
                             .roots = parent->roots});
}

static const char *bind(sf_axis *axis, sf_parallel type) {
  if (axis->parallel != SF_SERIAL && axis->parallel != type)
    return "the loop has another parallel type already. Bind an alias of it";
  axis->parallel = type;
  return NULL;
}

static const char *overlap(sf_schedule *s, sf_axis *run) {
  if (!s->machine->is_cuda || s->kernel->reduces || s->kernel->is_scatter)
    return "only the runs of a GPU's pointwise kernel can overlap";
  bool is_run = run->parallel == SF_UNROLL && run->parent < s->class->count - 1;
  if (!sf_is_piece(run) || !(is_run || run->parallel == SF_THREAD_X))
    return "the loop must be the inner half of a split: unrolled, of a dimension before the last, "
           "or else bound to threads along x";
  if (is_run)
    sf_add_limit(
        s, (sf_limit){.holds = sf_sym_le(s->env, run->extent, sf_axis_of(s, run->parent)->extent)});
  run->is_overlapped = true;
  return NULL;
}

const char *sf_apply_to_loops(sf_schedule *s, sf_primitive *p, sf_sym size) {
  static const sf_parallel types[SF_LOOP_TYPE_COUNT] = {
      [SF_LOOP_GRID_X] = SF_BLOCK,      [SF_LOOP_GRID_Y] = SF_BLOCK,
      [SF_LOOP_GRID_Z] = SF_BLOCK,      [SF_LOOP_THREAD_X] = SF_THREAD_X,
      [SF_LOOP_THREAD_Y] = SF_THREAD_Y, [SF_LOOP_THREAD_Z] = SF_THREAD_Z,
      [SF_LOOP_VECTOR] = SF_VECTOR,     [SF_LOOP_UNROLL] = SF_UNROLL};
  int axis = p->arguments[0], *made = p->results;
  switch (p->kind) {
  case SF_PRIMITIVE_DIMENSION:
    *made = axis;
    return axis < s->class->count ? NULL : "there is no such dimension";
  case SF_PRIMITIVE_SPLIT: return split(s, axis, size, made);
  case SF_PRIMITIVE_DIVIDE:
    return split(s, axis, share_of(s->env, sf_axis_of(s, axis)->extent, size), made);
  case SF_PRIMITIVE_FIT: return fit(s, axis, p->arguments[1], p->arguments[2], made);
  case SF_PRIMITIVE_ALIAS:
    *made = add_halves(s, axis, sf_axis_of(s, axis)->extent, true) + 1;
    return NULL;
  case SF_PRIMITIVE_MERGE:
    *made = p->loops[0];
    for (int i = 1; i < p->loop_count; i++) *made = merged(s, *made, p->loops[i]);
    return p->loop_count ? NULL : "there is no loop to merge";
  case SF_PRIMITIVE_FLATTEN: return flatten(s, axis, p->arguments[1], made);
  case SF_PRIMITIVE_PEEL:
    *made = peeled(s, axis, p->loop_count ? p->loops[0] : -1);
    return p->loop_count > 1 ? "the phase is at most one loop" : NULL;
  case SF_PRIMITIVE_PARALLELIZE: return bind(sf_axis_of(s, axis), types[p->arguments[1]]);
  case SF_PRIMITIVE_CLUSTER: return bind(sf_axis_of(s, axis), SF_CLUSTER);
  case SF_PRIMITIVE_BATCH: sf_axis_of(s, axis)->is_batched = true; return NULL;
  case SF_PRIMITIVE_REVERSE: sf_axis_of(s, axis)->is_reversed = true; return NULL;
  case SF_PRIMITIVE_OVERLAP: return overlap(s, sf_axis_of(s, axis));
  default: sf_axis_of(s, axis)->is_trimmed = true; return NULL;
  }
}
