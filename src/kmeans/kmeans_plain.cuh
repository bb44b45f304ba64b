/* kmeans_plain.cuh: the assignment without tensor cores, by direct differences.
 *
 * A block meets 64 points with 64 centroids at a time, and a thread four of each. */

EACH_BLOCK(assign, KM_THREADS, 1) {
  real *staged = (real *)SF_SHARED_MEMORY;
  if (p->state->stopped) return;
  i64 tiles = (p->points + KM_PLAIN_TILE - 1) / KM_PLAIN_TILE;
  i64 problem = block / tiles, first_point = block % tiles * KM_PLAIN_TILE;
  int across = THREAD % 16, down = THREAD / 16;
  int slot = THREAD % KM_PLAIN_TILE, part = THREAD / KM_PLAIN_TILE;
  const element *row = point_at(p, problem, LESSER(first_point + slot, p->points - 1));
  choice best[4];
  UNROLL
  for (int i = 0; i < 4; i++) best[i] = no_choice();

  for (i64 first = 0; first < p->clusters; first += KM_PLAIN_TILE) {
    const element *centroid = centroid_at(p, problem, LESSER(first + slot, p->clusters - 1));
    real costs[4][4] = {{0}};
    for (int feature = 0; feature < DIMS; feature += KM_PLAIN_SLICE) {
      real values[8];
      if (part < 2)
        read_point(p, row, feature + part * 8, values);
      else
        read_centroid(p, centroid, feature + (part - 2) * 8, values);
      sync_block();
      UNROLL
      for (int i = 0; i < 8; i++) staged[(part * 8 + i) * KM_PLAIN_TILE + slot] = values[i];
      sync_block();
      UNROLL
      for (int d = 0; d < LESSER(KM_PLAIN_SLICE, DIMS); d++) {
        const real *x = staged + d * KM_PLAIN_TILE + down * 4;
        const real *c = staged + (KM_PLAIN_SLICE + d) * KM_PLAIN_TILE + across;
        UNROLL
        for (int i = 0; i < 16; i++)
          costs[i / 4][i % 4] = add_cost(costs[i / 4][i % 4], x[i / 4], c[i % 4 * 16]);
      }
    }
    UNROLL
    for (int i = 0; i < 16; i++) {
      i64 cluster = first + i % 4 * 16 + across;
      if (cluster < p->clusters) consider(best + i / 4, costs[i / 4][i % 4], (int)cluster);
    }
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    i64 point = first_point + down * 4 + i;
    choose_among_lanes(best + i, 16);
    if (across == 0 && point < p->points) p->labels[problem * p->points + point] = best[i].cluster;
  }
}
