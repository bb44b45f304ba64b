/* sort_items.h: an item is an element's key and its place. No two of a row are equal, so any way of
 * sorting them is stable, and gives the same bits. */

#if SF_BITS == 64
typedef u64 sort_key;
typedef struct __attribute__((aligned(16))) {
  u64 key, place;
} item;
SF_INLINE item item_of(sort_key key, u32 place) {
  const item made = {key, place};
  return made;
}
SF_INLINE sort_key key_of(item a) { return a.key; }
SF_INLINE u32 place_of(item a) { return a.place; }
SF_INLINE b8 precedes(item a, item b) {
  return a.key < b.key | (a.key == b.key & a.place < b.place);
}
SF_INLINE item either(b8 is_first, item a, item b) {
  return item_of(is_first ? a.key : b.key, is_first ? a.place : b.place);
}
#else
typedef u32 sort_key;
typedef u64 item;
SF_INLINE item item_of(sort_key key, u32 place) { return (u64)key << 32 | place; }
SF_INLINE sort_key key_of(item a) { return a >> 32; }
SF_INLINE u32 place_of(item a) { return (u32)a; }
SF_INLINE b8 precedes(item a, item b) { return a < b; }
SF_INLINE item either(b8 is_first, item a, item b) { return is_first ? a : b; }
#endif

#define TOP_BIT ((sort_key)1 << (SF_BITS - 1))
#define LAST_KEY (TOP_BIT - 1 + TOP_BIT)
#define LAST_ITEM item_of(LAST_KEY, ~0U)

/* What a key is XORed with. */
SF_INLINE sort_key turn_of(const sf_sort_params *p) { return p->is_descending ? LAST_KEY : 0; }

/* Both zeros have one key, and every NaN has the last. */
#define RISING_KEY(name, T)                                                                        \
  SF_INLINE T name(T bits) {                                                                       \
    if (!SF_INFINITY_BITS) return bits ^ TOP_BIT * SF_IS_SIGNED;                                   \
    const T size = bits & (TOP_BIT - 1), sign = -(bits >> (SF_BITS - 1));                          \
    const T is_nan = -((size + (TOP_BIT - 1 - SF_INFINITY_BITS)) >> (SF_BITS - 1));                \
    return (TOP_BIT + (size ^ sign) - sign) | (is_nan & LAST_KEY);                                 \
  }
RISING_KEY(rising_key, sort_key)

SF_INLINE const sf_element *row_of(const sf_sort_params *p, i64 row) {
  return (const sf_element *)p->x + row * p->row_stride;
}

/* Only a zero or a NaN has to be read again. */
SF_INLINE sf_element value_of(const sf_sort_params *p, i64 row, item a) {
  const sort_key key = key_of(a) ^ turn_of(p);
  if (!SF_INFINITY_BITS) return rising_key(key);
  if (key == TOP_BIT || key == LAST_KEY) return row_of(p, row)[place_of(a) * p->step];
  return key > TOP_BIT ? key - TOP_BIT : TOP_BIT - key + TOP_BIT;
}

/* `at` counts along the row that the launch makes. */
SF_INLINE void put_item(const sf_sort_params *p, i64 row, i64 at, item a) {
  at += row * p->next_length;
  if (p->to) {
    ((item *)p->to)[at] = a;
    return;
  }
  if (p->values) ((sf_element *)p->values)[at] = value_of(p, row, a);
  if (p->places) p->places[at] = place_of(a);
}

SF_INLINE i32 piece_length(const sf_sort_params *p, i64 piece) {
  return sf_minimum_i64(p->span, p->length - piece * p->span);
}

/* The two runs of a piece that is merged, and how many of their items are kept. */
typedef struct {
  const item *a, *b;
  i32 a_count, b_count, kept;
} run_pair;

SF_INLINE run_pair runs_of(const sf_sort_params *p, i64 row, i64 piece) {
  const item *a = (const item *)p->from + row * p->length + piece * p->span;
  const i32 length = piece_length(p, piece), a_count = sf_minimum_i64(length, p->span / 2);
  const run_pair runs = {a, a + a_count, a_count, length - a_count,
                         (i32)sf_minimum_i64(length, p->run)};
  return runs;
}
