/* sort_cpu.h: a thread sorts a piece by radix. If only the first of its items are kept, it passes
 * over those that can no longer be among them. */

enum { MOST_RANKED = 48, MANY_ITEMS = 4096, MOST_DIGIT_BITS = 11 };
enum { KEY_LANES = SF_LANES * 4 / sizeof(sort_key), SKIPPED = 2 * KEY_LANES };

typedef sort_key keys __attribute__((vector_size(KEY_LANES * sizeof(sort_key))));
typedef sf_element elements
    __attribute__((vector_size(KEY_LANES * sizeof(sf_element)), aligned(1), may_alias));
RISING_KEY(rising_keys, keys)

static void sort_by_ranks(const item *from, item *to, i32 count) {
  for (i32 i = 0; i < count; i++) {
    i64 rank = 0;
    for (i32 other = 0; other < count; other++) rank += precedes(from[other], from[i]);
    to[rank] = from[i];
  }
}

/* Equal keys keep their order. Gives the array that ends up with the items. */
static item *sort_items(item *from, item *to, i32 count) {
  if (count <= MOST_RANKED) return sort_by_ranks(from, to, count), to;
  sort_key differing = 0;
  for (i32 i = 0; i < count; i++) differing |= key_of(from[i]) ^ key_of(*from);
  const i32 bits = count >= MANY_ITEMS ? MOST_DIGIT_BITS : 8;
  const sort_key mask = (1 << bits) - 1;
  u32 starts[1 << MOST_DIGIT_BITS];
  while (differing) {
    const i32 shift = __builtin_ctzll(differing);
    differing &= ~(mask << shift);
    __builtin_memset(starts, 0, sizeof *starts << bits);
    for (i32 i = 0; i < count; i++) starts[key_of(from[i]) >> shift & mask]++;
    for (u32 digit = 0, total = 0; digit <= mask; digit++) {
      const u32 own = starts[digit];
      starts[digit] = total;
      total += own;
    }
    for (i32 i = 0; i < count; i++) to[starts[key_of(from[i]) >> shift & mask]++] = from[i];
    item *const made = to;
    to = from, from = made;
  }
  return from;
}

SF_INLINE b8 has_key_below(const sf_element *x, sort_key turn, sort_key bound) {
  const keys low = rising_keys(__builtin_convertvector(((const elements *)x)[0], keys)) ^ turn;
  const keys high = rising_keys(__builtin_convertvector(((const elements *)x)[1], keys)) ^ turn;
  return sf_any((vb8)((low < bound) | (high < bound)));
}

/* Whenever the room is full, the last item that is kept gives a new bound. */
SF_INLINE const item *sort_piece(const sf_sort_params *p, const sf_element *x, i64 step, i32 start,
                                 i32 end, item *items, item *spare) {
  const sort_key turn = turn_of(p);
  i32 filled = sf_minimum_i64(end - start, p->spare_items), at = start + filled;
  for (i32 i = 0; i < filled; i++)
    items[i] = item_of(rising_key(x[(start + i) * step]) ^ turn, start + i);
  for (;;) {
    if (sort_items(items, spare, filled) == spare) {
      item *const made = spare;
      spare = items, items = made;
    }
    if (at == end) return items;
    const sort_key bound = key_of(items[p->count - 1]);
    for (filled = p->count; at < end && filled < p->spare_items;) {
      const i32 stop = at + sf_minimum_i32(SKIPPED, end - at);
      if (step == 1 && stop - at == SKIPPED && !has_key_below(x + at, turn, bound)) at = stop;
      for (; at < stop && filled < p->spare_items; at++) {
        const sort_key key = rising_key(x[at * step]) ^ turn;
        items[filled] = item_of(key, at);
        filled += key < bound;
      }
    }
  }
}

SF_KERNEL void SF_SORT_PIECES(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_sort_params own = *(const sf_sort_params *)params, *p = &own;
  item *const items = (item *)p->spare + 2 * p->spare_items * first_block;
  item *const spare = items + p->spare_items;
  const i64 jobs = p->rows * p->pieces, end_job = jobs * end_block / p->blocks;
  for (i64 job = jobs * first_block / p->blocks; job < end_job; job++) {
    const i64 row = job / p->pieces, piece = job % p->pieces;
    const i32 start = piece * p->span, end = start + piece_length(p, piece);
    const sf_element *x = row_of(p, row);
    const item *sorted = p->step == 1 ? sort_piece(p, x, 1, start, end, items, spare)
                                      : sort_piece(p, x, p->step, start, end, items, spare);
    const i32 count = sf_minimum_i64(end - start, p->run);
    for (i32 i = 0; i < count; i++) put_item(p, row, piece * p->run + i, sorted[i]);
  }
}

/* How many of the first `rank` items come from the first run. */
static i32 search(run_pair runs, i32 rank) {
  i32 low = sf_maximum_i32(rank - runs.b_count, 0), high = sf_minimum_i32(rank, runs.a_count);
  while (low < high) {
    const i32 middle = low + (high - low) / 2;
    if (precedes(runs.a[middle], runs.b[rank - 1 - middle]))
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

SF_KERNEL void SF_MERGE_PIECES(const void *params, i64 first_block, i64 end_block, void *scratch) {
  const sf_sort_params own = *(const sf_sort_params *)params, *p = &own;
  const i64 jobs = p->rows * p->pieces * p->parts, end_job = jobs * end_block / p->blocks;
  for (i64 job = jobs * first_block / p->blocks; job < end_job; job++) {
    const i64 part = job % p->parts, piece = job / p->parts % p->pieces;
    const i64 row = job / p->parts / p->pieces;
    const run_pair runs = runs_of(p, row, piece);
    const i32 first = runs.kept * part / p->parts, end = runs.kept * (part + 1) / p->parts;
    for (i32 rank = first, a = search(runs, first); rank < end; rank++) {
      const item of_a = a < runs.a_count ? runs.a[a] : LAST_ITEM;
      const item of_b = rank - a < runs.b_count ? runs.b[rank - a] : LAST_ITEM;
      const b8 takes_a = precedes(of_a, of_b);
      put_item(p, row, piece * p->run + rank, either(takes_a, of_a, of_b));
      a += takes_a;
    }
  }
}
