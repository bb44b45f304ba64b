/* kmeans_common.h: what the k-means kernels of both targets build on.
 *
 * EACH_ITEM(name) defines a kernel whose body runs once for each `item` below p->items. Under
 * EACH_TEAM, LANES threads share an item: a warp on a GPU, and one thread on a CPU. */

#define OCTETS ((DIMS + 7) / 8)
#define INFINITE double_of(0x7ff0000000000000LL)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

INLINE const element *point_at(const km_params *p, i64 problem, i64 point) {
  return (const element *)p->x + problem * p->problem_stride + point * p->point_stride;
}
INLINE const element *centroid_at(const km_params *p, i64 problem, i64 cluster) {
  return (const element *)p->centroids + (problem * p->clusters + cluster) * DIMS;
}

INLINE void set_flags(const km_params *p, i64 flags) {
  if (flags & ~p->state->flags) atomic_or(&p->state->flags, flags);
}

INLINE double power_of_two(int exponent) { return double_of((i64)(exponent + 1023) << 52); }
INLINE int exponent_of(double value) { return (int)(bits_of(value) >> 52 & 0x7ff) - 1023; }
/* A power of two that brings `size` just under 2^bits. */
INLINE double scale_below(double size, int bits) {
  return size > 0 ? power_of_two(GREATER(LESSER(bits - 1 - exponent_of(size), 1022), -1022)) : 1;
}
INLINE bool suits_float(double reach) { return reach == 0 || (reach > 1e-9 && reach < 1e15); }
/* Differences between smaller values have squares that underflow. */
#define LEAST_SQUARABLE (ELEMENT_BYTES == 8 ? 0x1p-450 : 0x1p-40)
#define IS_FLOAT16 (ELEMENT_BYTES == 2 && !BFLOAT)
INLINE double inverse_root(double value) { return value > 0 ? 1 / root(value) : 0; }

INLINE double team_sum(double value) {
  UNROLL
  for (int apart = 1; apart < LANES; apart *= 2) value += exchange_double(value, apart);
  return value;
}
INLINE i64 team_sum_integers(i64 value) {
  UNROLL
  for (int apart = 1; apart < LANES; apart *= 2) value += exchange_integer(value, apart);
  return value;
}
INLINE double team_max(double value) {
  UNROLL
  for (int apart = 1; apart < LANES; apart *= 2) {
    double other = exchange_double(value, apart);
    value = GREATER(value, other);
  }
  return value;
}
INLINE double team_squares(const km_params *p, const element *centroid, int lane) {
  double squares = 0;
  for (int d = lane; d < DIMS; d += LANES)
    squares += (double)widen(centroid[d]) * widen(centroid[d]);
  return team_sum(squares);
}

#if ON_GPU
INLINE real lesser_size(real least, real value) {
  return lesser(least, value == 0 ? (real)INFINITE : magnitude(value));
}

/* A point's cost for a centroid is the squared distance, or else minus the product. */
INLINE real add_cost(real cost, real x, real c) {
  return SPHERICAL ? MULTIPLY_ADD(-x, c, cost) : MULTIPLY_ADD(x - c, x - c, cost);
}

typedef struct {
  real cost;
  int cluster;
} choice;

INLINE choice no_choice(void) {
  choice none = {(real)INFINITE, 0};
  return none;
}

INLINE void consider(choice *best, real cost, int cluster) {
  if (cost < best->cost || (cost == best->cost && cluster < best->cluster))
    best->cost = cost, best->cluster = cluster;
}

INLINE void choose_among_lanes(choice *best, int lanes) {
  UNROLL
  for (int apart = 1; apart < lanes; apart *= 2) {
    real cost = exchange(best->cost, apart);
    consider(best, cost, (int)exchange_word((u32)best->cluster, apart));
  }
}
#endif
