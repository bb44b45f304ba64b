/* attention_bounds.h: bounds on integers and truth values over a tile. Each result holds every
 * value that the operator can give for operands within their bounds. */

#define SF_LEAST (-0x7fffffffffffffffLL - 1)
#define SF_MOST 0x7fffffffffffffffLL
#define SF_MINUS_INFINITY sf_f32_bits_u32(0xff800000U)

#ifdef __cplusplus
typedef bool sf_truth;
#else
typedef _Bool sf_truth;
#endif

/* Where a job's rows begin. */
typedef struct {
  i32 batch, head, query, split;
} sf_job;

/* The first and last of its queries and keys, and its place among the tiles. */
typedef struct {
  i32 batch, head, queries[2], keys[2], query_tile, key_tile;
} sf_tile;

SF_INLINE sf_bounds sf_between(i64 low, i64 high) {
  sf_bounds bounds = {low, high};
  return bounds;
}

SF_INLINE b8 sf_is_within(sf_bounds a, i64 low, i64 high) { return a.low >= low && a.high <= high; }

/* For a type that wraps outside this range. */
SF_INLINE sf_bounds sf_wrapped(sf_bounds a, i64 low, i64 high) {
  return sf_is_within(a, low, high) ? a : sf_between(low, high);
}

SF_INLINE sf_bounds sf_either(sf_bounds a, sf_bounds b) {
  return sf_between(sf_minimum_i64(a.low, b.low), sf_maximum_i64(a.high, b.high));
}

SF_INLINE b8 sf_have_bits(sf_bounds a, sf_bounds b, i32 bits) {
  return sf_is_within(sf_either(a, b), -(1LL << bits), 1LL << bits);
}

#define SF_BOUND(name, bits, low, high)                                                            \
  SF_INLINE sf_bounds sf_bound_##name(sf_bounds a, sf_bounds b) {                                  \
    return !bits || sf_have_bits(a, b, bits) ? sf_between(low, high)                               \
                                             : sf_between(SF_LEAST, SF_MOST);                      \
  }
#define SF_OVER_CORNERS(f)                                                                         \
  f(f((a.low * b.low), (a.low * b.high)), f((a.high * b.low), (a.high * b.high)))

SF_BOUND(add, 61, a.low + b.low, a.high + b.high)
SF_BOUND(sub, 61, a.low - b.high, a.high - b.low)
SF_BOUND(mul, 31, SF_OVER_CORNERS(sf_minimum_i64), SF_OVER_CORNERS(sf_maximum_i64))
SF_BOUND(minimum, 0, sf_minimum_i64(a.low, b.low), sf_minimum_i64(a.high, b.high))
SF_BOUND(maximum, 0, sf_maximum_i64(a.low, b.low), sf_maximum_i64(a.high, b.high))
SF_BOUND(lt, 0, a.high < b.low, a.low < b.high)
SF_BOUND(le, 0, a.high <= b.low, a.low <= b.high)
SF_BOUND(eq, 0, a.high <= b.low && b.high <= a.low, a.low <= b.high && b.low <= a.high)
/* For a divisor that is one positive number. */
SF_BOUND(floor_div, 0, sf_floor_div_i64(a.low, b.low), sf_floor_div_i64(a.high, b.low))

/* These three are for truth values. */
#define sf_bound_and sf_bound_minimum
#define sf_bound_or sf_bound_maximum
SF_INLINE sf_bounds sf_bound_not(sf_bounds a) { return sf_between(!a.high, !a.low); }

#define sf_bound_cast(a) (a)
#define sf_bound_ne(a, b) sf_bound_not(sf_bound_eq(a, b))
#define sf_bound_neg(a) sf_bound_sub(sf_between(0, 0), a)

SF_INLINE sf_bounds sf_bound_abs(sf_bounds a) {
  if (!sf_have_bits(a, a, 61)) return sf_between(SF_LEAST, SF_MOST);
  return sf_bound_maximum(sf_bound_maximum(a, sf_bound_neg(a)), sf_between(0, 0));
}

SF_INLINE sf_bounds sf_bound_select(sf_bounds condition, sf_bounds a, sf_bounds b) {
  return condition.low ? a : condition.high ? sf_either(a, b) : b;
}

/* `axes` has a bit for each of the batch, the heads, the queries and the keys. */
SF_INLINE sf_bounds sf_summary_of(const sf_attention_call *p, i32 number, i32 axes, sf_tile tile) {
  i64 place = axes & 1 ? tile.batch : 0;
  if (axes & 2) place = place * p->heads + tile.head;
  if (axes & 4) place = place * p->query_tiles + tile.query_tile;
  if (axes & 8) place = place * p->key_tiles + tile.key_tile;
  return p->summaries[p->summary_starts[number] + place];
}

SF_INLINE i64 sf_offset_in(const sf_attention_call *p, i32 operand, i32 axes, b8 is_contiguous,
                           i32 batch, i32 head, i32 query, i32 key) {
  const i64 *strides = p->operands[operand].strides;
  return (axes & 1 ? batch * strides[0] : 0) + (axes & 2 ? head * strides[1] : 0) +
         (axes & 4 ? query * strides[2] : 0) +
         (axes & 8 ? key * (is_contiguous ? 1 : strides[3]) : 0);
}
