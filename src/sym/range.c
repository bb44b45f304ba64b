/* Interval arithmetic. An end that passes 64 bits opens, or stops short of the true end. */
#include "sym/node.h"

__extension__ typedef __int128 wide;

#define ENDLESS ((wide)1 << 126)

static wide low(sf_range a) { return a.min == SF_NO_MIN ? -ENDLESS : a.min; }
static wide high(sf_range a) { return a.max == SF_NO_MAX ? ENDLESS : a.max; }
static bool is_endless(wide a) { return a == ENDLESS || a == -ENDLESS; }

static int64_t saturate(wide a) {
  return a < INT64_MIN ? INT64_MIN : a > INT64_MAX ? INT64_MAX : (int64_t)a;
}

sf_range sf_range_add(sf_range a, sf_range b) {
  return (sf_range){
      a.min == SF_NO_MIN || b.min == SF_NO_MIN ? SF_NO_MIN : saturate(low(a) + low(b)),
      a.max == SF_NO_MAX || b.max == SF_NO_MAX ? SF_NO_MAX : saturate(high(a) + high(b))};
}

static int64_t times(wide a, wide b) {
  if (!a || !b) return 0;
  if (is_endless(a) || is_endless(b)) return (a < 0) != (b < 0) ? SF_NO_MIN : SF_NO_MAX;
  return saturate(a * b);
}

/* The range of a function that is monotonic in each operand. */
static sf_range corners(int64_t (*apply)(wide, wide), sf_range a, sf_range b) {
  int64_t p = apply(low(a), low(b)), q = apply(low(a), high(b));
  int64_t r = apply(high(a), low(b)), s = apply(high(a), high(b));
  return (sf_range){sf_min(sf_min(p, q), sf_min(r, s)), sf_max(sf_max(p, q), sf_max(r, s))};
}

sf_range sf_range_mul(sf_range a, sf_range b) { return corners(times, a, b); }

sf_range sf_range_scale(sf_range a, int64_t scale) {
  if (scale == 1) return a;
  int64_t from_low = times(low(a), scale), from_high = times(high(a), scale);
  return scale < 0 ? (sf_range){from_high, from_low} : (sf_range){from_low, from_high};
}

sf_range sf_range_square(sf_range a) {
  return sf_range_overlap(sf_range_mul(a, a), (sf_range){0, SF_NO_MAX});
}

static sf_range negate(sf_range a) { return (sf_range){saturate(-high(a)), saturate(-low(a))}; }

static sf_range hull(sf_range a, sf_range b) {
  return (sf_range){sf_min(a.min, b.min), sf_max(a.max, b.max)};
}

static int64_t over_positive(wide a, wide b) {
  if (is_endless(a)) return saturate(a);
  return is_endless(b) ? -(a < 0) : sf_floor_div((int64_t)a, (int64_t)b);
}

static sf_range divide(sf_range a, sf_range b) {
  sf_range result = {SF_NO_MAX, SF_NO_MIN}, positive = {1, SF_NO_MAX};
  if (b.min <= 0 && b.max >= 0) result = sf_range_point(0);
  if (b.max > 0) result = hull(result, corners(over_positive, a, sf_range_overlap(b, positive)));
  if (b.min < 0)
    result = hull(result, corners(over_positive, negate(a), sf_range_overlap(negate(b), positive)));
  return result;
}

static sf_range modulo(sf_range a, sf_range b) {
  sf_range result = {b.min < 0 ? saturate(low(b) + 1) : 0, b.max > 0 ? saturate(high(b) - 1) : 0};
  if (a.min >= 0 && b.min >= 0) result.max = sf_min(result.max, a.max);
  return b.min <= 0 && b.max >= 0 ? hull(result, a) : result;
}

static sf_range binary(sf_form form, sf_range a, sf_range b) {
  bool apart = high(a) < low(b) || high(b) < low(a);
  bool same = !apart && sf_range_is_point(a) && sf_range_is_point(b);
  switch (form) {
  case SF_FORM_DIV: return divide(a, b);
  case SF_FORM_CEILDIV: return negate(divide(negate(a), b));
  case SF_FORM_MOD: return modulo(a, b);
  case SF_FORM_AND:
  case SF_FORM_MIN: return (sf_range){sf_min(a.min, b.min), sf_min(a.max, b.max)};
  case SF_FORM_EQ: return (sf_range){same, !apart};
  case SF_FORM_NE: return (sf_range){apart, !same};
  case SF_FORM_LT: return (sf_range){high(a) < low(b), low(a) < high(b)};
  case SF_FORM_LE: return (sf_range){high(a) <= low(b), low(a) <= high(b)};
  default: return (sf_range){sf_max(a.min, b.min), sf_max(a.max, b.max)};
  }
}

static sf_range part(const sf_env *env, const sf_sym_node *node, int position) {
  return sf_node_of(env, node->parts[position].of)->range;
}

sf_range sf_range_of_node(const sf_env *env, const sf_sym_node *node) {
  sf_range result;
  switch (node->form) {
  case SF_FORM_SYMBOL: return env->symbols.items[node->value].info.bounds;
  case SF_FORM_SUM:
    result = sf_range_point(node->value);
    for (int i = 0; i < node->count; i++)
      result = sf_range_add(result, sf_range_scale(part(env, node, i), node->parts[i].scale));
    return result;
  case SF_FORM_GROUP:
  case SF_FORM_PRODUCT:
    result = sf_range_point(1);
    for (int i = 0; i < node->count; i++) {
      sf_range factor = part(env, node, i);
      if (i + 1 < node->count && sf_sym_same(node->parts[i].of, node->parts[i + 1].of)) {
        factor = sf_range_square(factor);
        i++;
      }
      result = sf_range_mul(result, factor);
    }
    return result;
  case SF_FORM_SELECT: return hull(part(env, node, 1), part(env, node, 2));
  default: return binary(node->form, part(env, node, 0), part(env, node, 1));
  }
}
