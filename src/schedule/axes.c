#include "schedule/axes.h"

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

void sf_move(sf_nest *nest, int from, int to) {
  from = sf_wrap(nest, from);
  to = sf_wrap(nest, to);
  int axis = nest->axes[from], step = from < to ? 1 : -1;
  for (; from != to; from += step) nest->axes[from] = nest->axes[from + step];
  nest->axes[to] = axis;
}

bool sf_comes_from(const sf_axis *axes, int id, int ancestor) {
  const sf_axis *axis = &axes[id];
  if (id <= ancestor || axis->origin == SF_AXIS_ROOT) return id == ancestor;
  return sf_comes_from(axes, axis->parent, ancestor) ||
         (axis->origin == SF_AXIS_MERGED && sf_comes_from(axes, axis->other, ancestor));
}

/* Replaces the loop at `at` by what it was made from, if the nest has all that this takes. */
static bool undo(const sf_axis *axes, sf_nest *nest, int at, bool keeps_order) {
  int id = nest->axes[at];
  const sf_axis *axis = &axes[id];
  if (axis->origin == SF_AXIS_ROOT || axis->origin == SF_AXIS_OUTER) return false;
  if (axis->origin == SF_AXIS_MERGED && nest->count == SF_MAX_LOOPS) return false;
  bool has_outer =
      axis->origin == SF_AXIS_RUN || (axis->origin == SF_AXIS_INNER && !axis[-1].is_single);
  int outer =
      has_outer ? sf_position_of(nest, (axis->origin == SF_AXIS_RUN ? axis->other : id) - 1) : 0;
  if (has_outer && (outer < 0 || (keeps_order && outer != at - 1))) return false;
  nest->axes[at] = axis->parent;
  if (has_outer) {
    sf_move(nest, outer, -1);
    nest->count--;
  } else if (axis->origin == SF_AXIS_MERGED) {
    nest->axes[nest->count++] = axis->other;
    sf_move(nest, -1, at + 1);
  }
  return true;
}

static sf_nest undone(const sf_axis *axes, sf_nest nest, bool keeps_order) {
  for (int at = 0; at < nest.count; at++)
    if (undo(axes, &nest, at, keeps_order)) at = -1;
  return nest;
}

uint32_t sf_whole_roots(const sf_axis *axes, sf_nest nest) {
  uint32_t roots = 0;
  nest = undone(axes, nest, false);
  for (int i = 0; i < nest.count; i++)
    if (axes[nest.axes[i]].origin == SF_AXIS_ROOT) roots |= 1U << nest.axes[i];
  return roots;
}

bool sf_cover_alike(const sf_axis *axes, sf_nest a, sf_nest b) {
  a = undone(axes, a, false);
  b = undone(axes, b, false);
  for (int i = 0; i < a.count; i++)
    if (sf_position_of(&a, a.axes[i]) != i || !sf_nest_has(&b, a.axes[i])) return false;
  return a.count == b.count;
}

bool sf_runs_in_order(const sf_axis *axes, sf_nest nest) {
  sf_nest found = undone(axes, nest, true), ascending = sf_root_nest(sf_whole_roots(axes, nest));
  return sf_same_nest(&found, &ascending);
}
