/* The primitives that transform loops. */
#include "schedule/schedule.h"

static int wrap(const sf_nest *nest, int position) {
  return position < 0 ? position + nest->count : position;
}

sf_sym sf_extent(const sf_schedule *s, const sf_nest *nest, int position) {
  return sf_axis_of(s, nest->axes[wrap(nest, position)])->extent;
}

sf_nest sf_root_nest(uint32_t roots) {
  sf_nest nest = {0};
  SF_EACH_BIT (root, roots) nest.axes[nest.count++] = root;
  return nest;
}

int sf_position_of(const sf_nest *nest, int axis) {
  for (int i = 0; i < nest->count; i++)
    if (nest->axes[i] == axis) return i;
  return -1;
}

bool sf_same_nest(const sf_nest *a, const sf_nest *b) {
  return a->count == b->count && !memcmp(a->axes, b->axes, sizeof(int) * (size_t)a->count);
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
  sf_axis outer = {SF_AXIS_OUTER, parent, -1, parts, SF_SERIAL, whole.roots, false, is_single, 0};
  sf_axis inner = {SF_AXIS_INNER, parent, -1, factor, SF_SERIAL, whole.roots, false, false, 0};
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

void sf_split(sf_schedule *s, sf_nest *nest, int position, sf_sym factor) {
  int at = wrap(nest, position), outer = split_axis(s, nest->axes[at], factor, false);
  nest->axes[at] = outer;
  nest->axes[nest->count++] = outer + 1;
  sf_move(nest, -1, at + 1);
}

void sf_divide(sf_schedule *s, sf_nest *nest, int position, sf_sym parts) {
  sf_sym one = sf_sym_int(s->env, 1);
  sf_sym each =
      sf_sym_ceildiv(s->env, sf_extent(s, nest, position), sf_sym_max(s->env, parts, one));
  sf_split(s, nest, position, sf_sym_max(s->env, each, one));
}

void sf_fit(sf_schedule *s, sf_nest *nest, int position, int least, int most) {
  sf_limit limit = {sf_extent(s, nest, position), sf_sym_int(s->env, most)};
  SF_PUSH(s->arena, s->limits, limit);
  if (least) SF_PUSH(s->arena, s->limits, (sf_limit){sf_sym_int(s->env, least), limit.size});
  int *axis = &nest->axes[wrap(nest, position)];
  *axis = split_axis(s, *axis, limit.most, true) + 1;
  sf_axis_of(s, *axis)->least = least;
}

void sf_alias(sf_schedule *s, sf_nest *nest, int position) {
  int *axis = &nest->axes[wrap(nest, position)];
  *axis = add_halves(s, *axis, sf_axis_of(s, *axis)->extent, true) + 1;
}

void sf_merge(sf_schedule *s, sf_nest *nest, int position, int count) {
  int at = wrap(nest, position);
  for (; count > 1; count--) {
    const sf_axis *outer = sf_axis_of(s, nest->axes[at]),
                  *inner = sf_axis_of(s, nest->axes[at + 1]);
    nest->axes[at] = intern(s, (sf_axis){.origin = SF_AXIS_MERGED,
                                         .parent = nest->axes[at],
                                         .other = nest->axes[at + 1],
                                         .extent = sf_sym_mul(s->env, outer->extent, inner->extent),
                                         .roots = outer->roots | inner->roots});
    sf_move(nest, at + 1, -1);
    nest->count--;
  }
}

void sf_flatten(sf_schedule *s, sf_nest *nest, int position) {
  int at = wrap(nest, position), half = nest->axes[at];
  sf_sym extent = sf_sym_mul(s->env, sf_extent(s, nest, at), sf_extent(s, nest, at + 1));
  nest->axes[at] = sf_axis_of(s, half)->parent;
  sf_merge(s, nest, at, 2);
  nest->axes[at] = intern(s, (sf_axis){.origin = SF_AXIS_RUN,
                                       .parent = nest->axes[at],
                                       .other = half,
                                       .extent = extent,
                                       .roots = sf_axis_of(s, nest->axes[at])->roots});
}

void sf_trim(sf_schedule *s, const sf_nest *nest, int position) {
  sf_axis_of(s, nest->axes[wrap(nest, position)])->is_trimmed = true;
}

void sf_move(sf_nest *nest, int from, int to) {
  from = wrap(nest, from);
  to = wrap(nest, to);
  int axis = nest->axes[from], step = from < to ? 1 : -1;
  for (; from != to; from += step) nest->axes[from] = nest->axes[from + step];
  nest->axes[to] = axis;
}

void sf_parallelize(sf_schedule *s, const sf_nest *nest, int position, sf_parallel type) {
  int id = nest->axes[wrap(nest, position)];
  sf_axis *axis = sf_axis_of(s, id);
  if (axis->parallel != SF_SERIAL && axis->parallel != type && !s->error.status)
    sf_describe_error(&s->error, SF_ERR_SCHEDULE, "loop %d is given two parallel types", id);
  axis->parallel = type;
}

void sf_align(sf_schedule *s, sf_nest *nest, int position, int row) {
  int *axis = &nest->axes[wrap(nest, position)];
  const sf_axis *parent = sf_axis_of(s, *axis);
  sf_sym extent = sf_sym_add(s->env, parent->extent, sf_sym_int(s->env, s->class->lanes - 1));
  *axis = intern(s, (sf_axis){.origin = SF_AXIS_ALIGNED,
                              .parent = *axis,
                              .other = row,
                              .extent = extent,
                              .roots = parent->roots});
}
