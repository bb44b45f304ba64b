/* sort_gpu.cuh: a merge sort along merge paths (Green, McColl and Bader, 2012). A block has a tile
 * of items in shared memory, and each thread makes a few neighbours of the next, longer run. */

#define THREADS SF_SORT_THREADS
#define RESIDENT (SF_BITS == 64 ? 2 : 6) /* blocks of a multiprocessor */
#define ITEMS SF_SORT_ITEMS
#define TILE (THREADS * ITEMS)
#define WARPS (THREADS / 32)
#define LANE (SF_THREAD_X & 31)
#define NO_PLACE 0x80000000U /* and above: the item only fills the tile */

/* The gaps put neighbouring threads' items in different banks. */
#define AT(slot) ((item *)SF_SHARED_MEMORY)[(slot) + ((slot) >> 4)]
#define WARP_BOUNDS (&AT(TILE))
#define COUNTERS ((i32 *)(WARP_BOUNDS + WARPS))

#ifdef SF_EMULATED
#define take_slot(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
#else
#define take_slot(counter) atomicAdd(counter, 1)
#endif

/* A bitonic network. */
SF_INLINE void sort_own(item *own) {
  SF_UNROLL for (i32 level = 1; 1 << level <= ITEMS; level++) {
    SF_UNROLL for (i32 bit = level - 1; bit >= 0; bit--) {
      SF_EACH(ITEMS) {
        const i32 other = k ^ (bit == level - 1 ? (1 << level) - 1 : 1 << bit);
        if (other < k) continue;
        const item a = own[k], b = own[other];
        const b8 stays = precedes(a, b);
        own[k] = either(stays, a, b);
        own[other] = either(stays, b, a);
      }
    }
  }
}

/* The items from rank `first` on, of the runs that start at the slots `a` and `b`. */
SF_INLINE void merge_own(i32 a, i32 a_count, i32 b, i32 b_count, i32 first, item *own) {
  const i32 a_end = a + a_count, b_end = b + b_count;
  i32 low = first > b_count ? first - b_count : 0, high = first < a_count ? first : a_count;
  while (low < high) {
    const i32 middle = (low + high) >> 1;
    if (precedes(AT(a + middle), AT(b + first - 1 - middle)))
      low = middle + 1;
    else
      high = middle;
  }
  a += low, b += first - low;
  item of_a = LAST_ITEM, of_b = LAST_ITEM;
  if (a < a_end) of_a = AT(a);
  if (b < b_end) of_b = AT(b);
  SF_EACH(ITEMS) {
    const b8 takes_a = precedes(of_a, of_b);
    own[k] = either(takes_a, of_a, of_b);
    a += takes_a, b += !takes_a;
    const i32 slot = takes_a ? a : b;
    item next = LAST_ITEM;
    if (slot < (takes_a ? a_end : b_end)) next = AT(slot);
    of_a = either(takes_a, next, of_a);
    of_b = either(takes_a, of_b, next);
  }
}

/* Sorts each `span` of the first `filled` slots, as far as its first `count`. */
SF_INLINE void sort_tile(i32 filled, i32 span, i32 count) {
  const i32 slot = SF_THREAD_X * ITEMS;
  item own[ITEMS];
  b8 works = slot < filled;
  if (works) {
    SF_EACH(ITEMS) own[k] = either(slot + k < filled, AT(slot + k), LAST_ITEM);
    sort_own(own);
  }
  for (i32 run = ITEMS;; run *= 2) {
    if (works) SF_EACH(ITEMS) AT(slot + k) = own[k];
    sf_barrier();
    if (run >= span) return;
    const i32 first = slot & (2 * run - 1), a = slot - first, most = run < count ? run : count;
    const i32 rest = filled - a, b_count = rest > run ? sf_minimum_i32(rest - run, most) : 0;
    works = slot < filled && first < count;
    if (works) merge_own(a, sf_minimum_i32(rest, most), a + run, b_count, first, own);
    sf_barrier();
  }
}

/* Leaves in the first slots a few more than the first `count` items, and gives their number. Each
 * warp finds a bound that its share of so many meet, among the best items of its threads. */
SF_INLINE i32 keep_the_best(const item *own, i32 count) {
  item best = own[0];
  SF_EACH(ITEMS) best = either(precedes(own[k], best), own[k], best);
  item *const bests = (item *)SF_SHARED_MEMORY + (SF_THREAD_X - LANE);
  bests[LANE] = best;
  if (!SF_THREAD_X) *COUNTERS = 0;
  sf_barrier();
  i32 rank = 0;
  SF_EACH(32) rank += precedes(bests[k], best);
  if (rank == (count - 1) / WARPS) WARP_BOUNDS[SF_THREAD_X / 32] = best;
  sf_barrier();
  item bound = *WARP_BOUNDS;
  SF_EACH(WARPS) bound = either(precedes(bound, WARP_BOUNDS[k]), WARP_BOUNDS[k], bound);
  SF_EACH(ITEMS) {
    if (precedes(bound, own[k]) || place_of(own[k]) >= NO_PLACE) continue;
    const i32 slot = take_slot(COUNTERS);
    AT(slot) = own[k];
  }
  sf_barrier();
  return *COUNTERS;
}

SF_KERNEL(THREADS, RESIDENT)
void SF_SORT_PIECES(const sf_sort_params params, const i64 first_block) {
  const sf_sort_params *p = &params;
  const i64 block = (first_block < 0 ? 0 : first_block) + SF_BLOCK, group = block / p->pieces;
  const i64 piece = block - group * p->pieces, first_row = group * (TILE >> p->span_bits);
  const i32 rows = sf_minimum_i64(TILE >> p->span_bits, p->rows - first_row), span = p->span;
  const i32 start = piece * span, length = piece_length(p, piece);
  const i32 count = sf_minimum_i64(length, p->run);
  sf_follow_earlier_launch(first_block);
  item own[ITEMS];
  if (p->from) {
    SF_EACH(ITEMS) {
      const i32 slot = SF_THREAD_X + k * THREADS, row = slot >> p->span_bits;
      own[k] = item_of(LAST_KEY, NO_PLACE + slot);
      if (row < rows && (slot & (span - 1)) < length)
        own[k] =
            ((const item *)p->from)[(first_row + row) * p->length + start + (slot & (span - 1))];
    }
  } else {
    sf_element elements[ITEMS] = {0};
    SF_EACH(ITEMS) {
      const i32 slot = SF_THREAD_X + k * THREADS, row = slot >> p->span_bits;
      if (row < rows && (slot & (span - 1)) < length)
        elements[k] = row_of(p, first_row + row)[(start + (slot & (span - 1))) * p->step];
    }
    SF_EACH(ITEMS) {
      const i32 slot = SF_THREAD_X + k * THREADS, column = slot & (span - 1);
      own[k] =
          either(column < length, item_of(rising_key(elements[k]) ^ turn_of(p), start + column),
                 item_of(LAST_KEY, NO_PLACE + slot));
    }
  }
  i32 filled = (rows - 1) * span + length;
  if (span == TILE && count <= THREADS) {
    filled = keep_the_best(own, count);
  } else {
    SF_EACH(ITEMS) AT(SF_THREAD_X + k * THREADS) = own[k];
    sf_barrier();
  }
  sort_tile(filled, sf_minimum_i32(span, filled), count);
  for (u32 i = SF_THREAD_X; i < rows * count; i += THREADS) {
    const i32 row = rows > 1 ? i / count : 0, rank = i - row * count;
    put_item(p, first_row + row, piece * p->run + rank, AT(row * span + rank));
  }
  sf_outlast_earlier_launch(first_block);
}

/* How many of the first `rank` items come from the first run. A warp tries 32 places at once. */
SF_INLINE i32 search_by_warp(run_pair runs, i32 rank) {
  i32 low = rank > runs.b_count ? rank - runs.b_count : 0,
      high = sf_minimum_i32(rank, runs.a_count);
  while (low < high) {
    const i32 gap = (high - low + 31) / 32;
    const i64 tried = low + (i64)LANE * gap;
    i32 passed = tried < high && precedes(runs.a[tried], runs.b[rank - 1 - tried]);
    SF_EACH(5) passed += sf_shuffle_xor_i32(passed, 1 << k);
    high = sf_minimum_i64(high, low + (i64)passed * gap);
    if (passed) low += (passed - 1) * gap + 1;
  }
  return low;
}

SF_KERNEL(THREADS, RESIDENT)
void SF_MERGE_PIECES(const sf_sort_params params, const i64 first_block) {
  const sf_sort_params *p = &params;
  const i64 block = (first_block < 0 ? 0 : first_block) + SF_BLOCK, job = block / p->parts,
            row = job / p->pieces;
  const i64 piece = job - row * p->pieces;
  const run_pair runs = runs_of(p, row, piece);
  const i32 first = (block - job * p->parts) * TILE,
            count = sf_minimum_i32(runs.kept - first, TILE);
  sf_follow_earlier_launch(first_block);
  if (count <= 0) return;
  if (SF_THREAD_X < 64) {
    const i32 taken = search_by_warp(runs, SF_THREAD_X < 32 ? first : first + count);
    if (!LANE) COUNTERS[SF_THREAD_X / 32] = taken;
  }
  sf_barrier();
  const i32 a_count = COUNTERS[1] - COUNTERS[0];
  const item *a = runs.a + COUNTERS[0], *b = runs.b + (first - COUNTERS[0]);
  item own[ITEMS];
  SF_EACH(ITEMS) {
    const i32 slot = SF_THREAD_X + k * THREADS;
    own[k] = LAST_ITEM;
    if (slot < count) own[k] = *(slot < a_count ? a + slot : b + (slot - a_count));
  }
  SF_EACH(ITEMS) AT(SF_THREAD_X + k * THREADS) = own[k];
  sf_barrier();
  const i32 own_first = SF_THREAD_X * ITEMS;
  if (own_first < count) merge_own(0, a_count, a_count, count - a_count, own_first, own);
  sf_barrier();
  SF_EACH(ITEMS) AT(own_first + k) = own[k];
  sf_barrier();
  SF_EACH(ITEMS) {
    const i32 slot = SF_THREAD_X + k * THREADS;
    if (slot < count) put_item(p, row, piece * p->run + first + slot, AT(slot));
  }
}
