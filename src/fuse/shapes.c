/* Questions about shapes and strides. */
#include "fuse/planner.h"

/* One shape, as its axes are taken into runs. */
typedef struct {
  const sf_node *node;
  int next;
  sf_sym product;
  sf_run_of_axes *run;
} side;

static bool has_more(const sf_planner *p, side *own) {
  while (own->next < own->node->rank && sf_is_unit(p, own->node->sizes[own->next])) own->next++;
  return own->next < own->node->rank;
}

static void take(const sf_planner *p, side *own) {
  if (!has_more(p, own)) return;
  own->product = sf_sym_mul(p->env, own->product, own->node->sizes[own->next]);
  own->run->axes[own->run->count++] = own->next++;
}

/* A wrong guess only makes the run longer. */
static bool is_behind(const sf_planner *p, const side *own, const side *other) {
  if (sf_sym_quotient(p->env, other->product, own->product, NULL)) return true;
  if (sf_sym_quotient(p->env, own->product, other->product, NULL)) return false;
  return sf_sym_estimate(p->env, own->product) < sf_sym_estimate(p->env, other->product);
}

void sf_match_axes(const sf_planner *p, const sf_node *from, const sf_node *to,
                   sf_axis_match *out) {
  side a = {.node = from}, b = {.node = to};
  for (out->count = 0; has_more(p, &a) || has_more(p, &b); out->count++) {
    a.run = &out->from[out->count], b.run = &out->to[out->count];
    a.run->count = b.run->count = 0;
    a.product = b.product = p->one;
    take(p, &a);
    take(p, &b);
    while (has_more(p, &a) || has_more(p, &b)) {
      if (has_more(p, &a) && has_more(p, &b) && sf_sym_equal(p->env, a.product, b.product)) break;
      take(p, !has_more(p, &b) || (has_more(p, &a) && is_behind(p, &a, &b)) ? &a : &b);
    }
  }
}

const sf_sym *sf_restride(sf_planner *p, const sf_node *from, const sf_sym *strides,
                          const sf_node *to) {
  sf_axis_match match;
  sf_match_axes(p, from, to, &match);
  sf_sym made[SF_MAX_RANK] = {{0}};
  for (int i = 0; i < match.count; i++) {
    const sf_run_of_axes *old = &match.from[i], *new = &match.to[i];
    sf_sym stride = old->count ? strides[old->axes[old->count - 1]] : p->one;
    for (int k = 1; k < old->count; k++) {
      sf_sym span = sf_sym_mul(p->env, strides[old->axes[k]], from->sizes[old->axes[k]]);
      if (!sf_sym_equal(p->env, strides[old->axes[k - 1]], span)) return NULL;
    }
    for (int k = new->count - 1; k >= 0; k--) {
      made[new->axes[k]] = stride;
      stride = sf_sym_mul(p->env, stride, to->sizes[new->axes[k]]);
    }
  }
  for (int axis = to->rank - 1; axis >= 0; axis--)
    if (!made[axis].id)
      made[axis] =
          axis + 1 < to->rank ? sf_sym_mul(p->env, made[axis + 1], to->sizes[axis + 1]) : p->one;
  return SF_COPY(p->arena, made, to->rank);
}

bool sf_same_strides(const sf_planner *p, const sf_node *node, const sf_sym *a, const sf_sym *b) {
  for (int axis = 0; axis < node->rank; axis++)
    if (!sf_sym_equal(p->env, a[axis], b[axis]) && !sf_is_unit(p, node->sizes[axis])) return false;
  return true;
}

const sf_sym *sf_dense_strides(sf_planner *p, sf_value value) {
  const sf_node *node = sf_planned(p, value);
  const int64_t *hints = p->nodes[value.id].stride_hints;
  int order[SF_MAX_RANK] = {0};
  /* Axes with a hint are sorted among themselves; the others keep their places. */
  for (int i = 0; i < node->rank; i++) {
    order[i] = i;
    for (int at = i, before = i - 1; before >= 0 && hints[i]; before--) {
      if (!hints[order[before]]) continue;
      if (hints[order[before]] >= hints[i]) break;
      order[at] = order[before];
      order[at = before] = i;
    }
  }
  sf_sym *strides = SF_NEW(p->arena, sf_sym, node->rank), stride = p->one;
  for (int i = node->rank - 1; i >= 0; i--) {
    strides[order[i]] = stride;
    if (i) stride = sf_sym_mul(p->env, stride, node->sizes[order[i]]);
  }
  return strides;
}
