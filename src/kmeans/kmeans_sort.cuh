/* kmeans_sort.cuh: adds the points that moved to their new clusters, and takes them from their old.
 *
 * A counting sort brings the entries of each cluster together, in no particular order. A run of
 * them is then summed in registers, and costs one integer atomic a feature. */

#define POINTS_PER_THREAD (KM_SORT_POINTS / KM_THREADS)
#define LEAVES 0x80000000u

/* A block's points. `joins` is -1 where a point stays, and `leaves` where it had no cluster. */
typedef struct {
  i64 problem, first;
  int joins[POINTS_PER_THREAD], leaves[POINTS_PER_THREAD];
} moves;

INLINE void find_moves(const km_params *p, i64 block, moves *out) {
  i64 slabs = (p->points + KM_SORT_POINTS - 1) / KM_SORT_POINTS;
  out->problem = block / slabs;
  out->first = block % slabs * KM_SORT_POINTS + THREAD;
  i64 at = out->problem * p->points + out->first;
  int left = (int)(p->points - out->first);
  UNROLL
  for (int i = 0; i < POINTS_PER_THREAD; i++) {
    out->joins[i] = i * KM_THREADS < left ? p->labels[at + i * KM_THREADS] : 0;
    out->leaves[i] = i * KM_THREADS < left ? p->previous[at + i * KM_THREADS] : 0;
  }
  bool bad = false;
  UNROLL
  for (int i = 0; i < POINTS_PER_THREAD; i++) {
    bool valid = (u32)out->joins[i] < (u32)p->clusters;
    bad |= !valid;
    if (!valid || out->joins[i] == out->leaves[i]) out->joins[i] = out->leaves[i] = -1;
  }
  if (bad) set_flags(p, KM_BAD_LABELS);
}

/* Turns each cluster k into k + KM_BINS times the block's entries for it before this one. */
INLINE void tally_in_block(const km_params *p, moves *found, u32 *bins) {
  for (int k = THREAD; k < p->clusters; k += KM_THREADS) bins[k] = 0;
  sync_block();
  UNROLL
  for (int i = 0; i < 2 * POINTS_PER_THREAD; i++) {
    int *k = i % 2 ? found->leaves + i / 2 : found->joins + i / 2;
    if (*k >= 0) *k += KM_BINS * (int)atomic_count(bins + *k, 1);
  }
  sync_block();
}

EACH_BLOCK(count_moves, KM_THREADS, 3) {
  u32 *moved = (u32 *)SF_SHARED_MEMORY, *bins = moved + KM_THREADS / 32;
  if (p->state->stopped) return;
  if (block == 0 && THREAD == 0) p->state->entries = 0;
  moves found;
  find_moves(p, block, &found);
  int own = 0;
  UNROLL
  for (int i = 0; i < POINTS_PER_THREAD; i++) own += found.joins[i] >= 0;
  own = (int)team_sum_integers(own);
  if (THREAD % 32 == 0) moved[THREAD / 32] = (u32)own;
  u32 *counts = p->counts + found.problem * p->clusters;
  if (p->clusters <= KM_BINS) {
    tally_in_block(p, &found, bins);
    for (int k = THREAD; k < p->clusters; k += KM_THREADS)
      if (bins[k]) atomic_count(counts + k, bins[k]);
  } else {
    UNROLL
    for (int i = 0; i < POINTS_PER_THREAD; i++) {
      if (found.joins[i] >= 0) atomic_count(counts + found.joins[i], 1);
      if (found.leaves[i] >= 0) atomic_count(counts + found.leaves[i], 1);
    }
    sync_block();
  }
  if (THREAD != 0) return;
  for (int warp = 1; warp < KM_THREADS / 32; warp++) own += (int)moved[warp];
  if (own) atomic_add(p->sums + p->sums_count, own);
}

/* Gives 32 clusters their places among the entries. */
EACH_TEAM(place_clusters) {
  if (p->state->stopped) return;
  i64 cluster = item * 32 + lane;
  bool exists = cluster < p->problems * p->clusters;
  i64 count = exists ? p->counts[cluster] : 0, before = 0, total = count;
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    i64 other = exchange_integer(total, distance);
    if (lane & distance) before += other;
    total += other;
  }
  i64 first = team_sum_integers(lane == 0 && total ? atomic_add(&p->state->entries, total) : 0);
  if (!exists) return;
  p->cursors[cluster] = first + before;
  p->counts[cluster] = 0;
}

EACH_BLOCK(sort_moves, KM_THREADS, 4) {
  i64 *firsts = (i64 *)SF_SHARED_MEMORY;
  u32 *bins = (u32 *)(firsts + p->clusters);
  if (p->state->stopped) return;
  moves found;
  find_moves(p, block, &found);
  i64 first_cluster = found.problem * p->clusters, *cursors = p->cursors + first_cluster;
  bool binned = p->clusters <= KM_BINS;
  if (binned) {
    tally_in_block(p, &found, bins);
    for (int k = THREAD; k < p->clusters; k += KM_THREADS)
      if (bins[k]) firsts[k] = atomic_add(cursors + k, bins[k]);
    sync_block();
  }
  UNROLL
  for (int i = 0; i < 2 * POINTS_PER_THREAD; i++) {
    int k = i % 2 ? found.leaves[i / 2] : found.joins[i / 2];
    if (k < 0) continue;
    i64 point = found.first + i / 2 * KM_THREADS;
    i64 at = binned ? firsts[k % KM_BINS] + k / KM_BINS : atomic_add(cursors + k, 1);
    if (binned) k %= KM_BINS;
    km_entry entry = {(u32)point | (i % 2 ? LEAVES : 0), (u32)(first_cluster + k)};
    p->entries[at] = entry;
    if (i % 2 == 0) p->previous[found.problem * p->points + point] = k;
  }
}

/* Eight features of one cluster's sum, and then its weight. */
typedef struct {
  u32 cluster;
  i64 high[9], low[9];
  term scales[9];
} partial_sum;

INLINE void open_sum(const km_params *p, partial_sum *sum, u32 cluster, int first) {
  i64 problem = cluster / (u32)p->clusters;
  sum->cluster = cluster;
  UNROLL
  for (int i = 0; i < 9; i++) sum->high[i] = sum->low[i] = 0;
  UNROLL
  for (int i = 0; i < 8; i++) sum->scales[i] = (term)p->scales[problem * p->pitch + first + i];
  sum->scales[8] = WEIGHTED || BANDED ? (term)p->frames[problem].weight_scale : 1;
}

INLINE void close_sum(const km_params *p, const partial_sum *sum, int first) {
  i64 *row = p->sums + limbs_at(p, sum->cluster, p->band);
  UNROLL
  for (int i = 0; i < 9; i++) {
    if (i < 8 ? first + i >= DIMS : first != 0) continue;
    i64 *limb = row + (i < 8 ? i * OCTETS + first / 8 : WEIGHT_COLUMN);
    atomic_add(limb, sum->high[i]);
    if (LIMBS == 2 && sum->low[i]) atomic_add(limb + COLUMNS, sum->low[i]);
  }
}

#define IN_FLIGHT (ELEMENT_BYTES == 2 ? 4 : 2)

INLINE void sum_run(const km_params *p, i64 begin, i64 end, int first) {
  term limb_size = (term)power_of_two((int)p->limb_bits);
  km_entry next[IN_FLIGHT];
  UNROLL
  for (int j = 0; j < IN_FLIGHT; j++) next[j] = p->entries[LESSER(begin + j, end - 1)];
  partial_sum sum;
  open_sum(p, &sum, next[0].cluster, first);
  for (i64 at = begin; at < end; at += IN_FLIGHT) {
    km_entry entries[IN_FLIGHT];
    octet rows[IN_FLIGHT];
    i64 points[IN_FLIGHT];
    UNROLL
    for (int j = 0; j < IN_FLIGHT; j++) {
      entries[j] = next[j];
      i64 problem = entries[j].cluster / (u32)p->clusters, point = entries[j].point & ~LEAVES;
      points[j] = problem * p->points + point;
      rows[j] = load_point(p, point_at(p, problem, point), first);
      next[j] = p->entries[LESSER(at + IN_FLIGHT + j, end - 1)];
    }
    UNROLL
    for (int j = 0; j < IN_FLIGHT; j++) {
      if (at + j >= end) break;
      if (entries[j].cluster != sum.cluster) {
        close_sum(p, &sum, first);
        open_sum(p, &sum, entries[j].cluster, first);
      }
      term sign = entries[j].point & LEAVES ? -1 : 1, factor = sign * factor_of(p, points[j]);
      UNROLL
      for (int i = 0; i < 8; i++)
        add_term(in_band(p, (term)octet_at(rows + j, i) * factor * sum.scales[i]), limb_size,
                 sum.high + i, sum.low + i);
      add_term(in_band(p, sign * (term)summed_weight(p, points[j]) * sum.scales[8]), limb_size,
               sum.high + 8, sum.low + 8);
    }
  }
  close_sum(p, &sum, first);
}

/* Any number of blocks share the entries. A thread takes one octet of each point of a run. */
EACH_BLOCK(sum_moves, KM_THREADS, 2) {
  if (p->state->stopped) return;
  i64 entries = p->state->entries, threads = p->items * KM_THREADS;
  i64 rounds = entries * OCTETS / (threads * 256) + 1,
      shares = GREATER(threads * rounds / OCTETS, 1);
  i64 length = GREATER((entries + shares - 1) / shares, 8);
  for (i64 task = block * KM_THREADS + THREAD; task / OCTETS * length < entries; task += threads) {
    i64 begin = task / OCTETS * length;
    sum_run(p, begin, LESSER(begin + length, entries), (int)(task % OCTETS) * 8);
  }
}
