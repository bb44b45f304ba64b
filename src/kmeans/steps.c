/* The halves of a Lloyd iteration, and what is measured after them. */
#include "kmeans/job.h"

/* Bounds pay for a long search, and their margins swamp the distances of the very widest points. */
enum { BOUNDED_CLUSTERS = 32, BOUNDED_PRODUCTS = 2048, BOUNDED_DIMS = 1 << 16, SPAN_PANELS = 64 };

static int64_t window_points(const km_job *job) {
  return job->feed.stager ? job->feed.points : job->params.problems * job->params.points;
}

static int64_t centroid_tiles(const km_job *job) {
  return job->params.problems * sf_ceildiv(job->params.clusters, job->kernels->geometry.tile);
}

sf_status sf_km_prepare_assign(km_job *job) {
  km_params *p = &job->params;
  const km_geometry *geometry = &job->kernels->geometry;
  if (geometry->method == KM_PLAIN) return SF_OK;
  if (geometry->method == KM_VECTOR)
    return KM_RESERVE(job, {&p->packed, centroid_tiles(job) * geometry->tile * (p->dims + 1) * 8});
  int64_t stages = centroid_tiles(job) * sf_ceildiv(p->dims, geometry->chunk);
  return KM_RESERVE(job, {&p->packed, stages * geometry->stage_bytes},
                    {&p->doubts, 8 * window_points(job)});
}

sf_status sf_km_prepare_bounds(km_job *job) {
  km_params *p = &job->params;
  if (job->machine->is_cuda || job->data->metric != SF_KMEANS_EUCLIDEAN ||
      p->clusters < BOUNDED_CLUSTERS || p->clusters * p->dims < BOUNDED_PRODUCTS ||
      p->dims > BOUNDED_DIMS)
    return SF_OK;
  int tile = job->kernels->geometry.tile;
  int64_t movers = p->problems * KM_MOVER_TILES(p->clusters, tile) * tile;
  return KM_RESERVE(job, {&p->lower_bounds, 8 * p->problems * p->points}, {&p->movers, 4 * movers},
                    {&p->packed_movers, 8 * movers * (p->dims + 1)});
}

sf_status sf_km_prepare_sums(km_job *job) {
  km_params *p = &job->params;
  int64_t clusters = p->problems * p->clusters, pairs = sf_ceildiv(p->problems * p->points, 2);
  int64_t sorted = job->machine->is_cuda, count_pairs = sorted * sf_ceildiv(clusters, 2);
  SF_TRY(sf_km_choose_bands(job));
  p->sums_count = clusters * p->bands * job->kernels->geometry.limbs * KM_COLUMNS(p->dims);
  SF_TRY(KM_RESERVE(job, {&p->sums, 8 * (p->sums_count + 1 + count_pairs)},
                    {&p->totals, sf_km_is_sharded(job) ? 8 * (p->sums_count + 1) : 0},
                    {&p->previous, 8 * pairs}, {&p->shifts, 8 * clusters},
                    {&p->cursors, sorted * 8 * clusters},
                    {&p->entries, sorted * 2 * window_points(job) * (int64_t)sizeof(km_entry)}));
  if (!sf_km_is_sharded(job)) p->totals = p->sums;
  p->counts = (unsigned *)(p->sums + p->sums_count + 1);
  SF_TRY(sf_km_fill(job, p->sums, p->sums_count + 1 + count_pairs, 0));
  return sf_km_fill(job, p->previous, pairs, -1);
}

static sf_status pack(const km_job *job) {
  const km_geometry *geometry = &job->kernels->geometry;
  if (geometry->method == KM_PLAIN) return SF_OK;
  if (job->params.screening)
    SF_TRY(sf_km_run(job, KM_choose_movers, &job->params, job->params.problems));
  int64_t slots = centroid_tiles(job) * geometry->tile;
  return sf_km_run(job, KM_pack, &job->params, geometry->method == KM_VECTOR ? slots : slots / 8);
}

static sf_status label(const km_job *job, km_params *p) {
  const km_geometry *geometry = &job->kernels->geometry;
  int64_t tiles = p->problems * sf_ceildiv(p->points, geometry->block_points);
  if (geometry->method == KM_VECTOR) {
    p->steps = sf_max(1, sf_min(SPAN_PANELS, tiles / (16 * (int64_t)sf_cpu_threads())));
    return sf_km_run(job, KM_assign, p,
                     p->problems * sf_ceildiv(p->points, p->steps * geometry->block_points));
  }
  if (geometry->method == KM_PLAIN) return sf_km_run(job, KM_assign, p, tiles);
  int processors = job->machine->processors;
  int64_t blocks = sf_min(tiles, geometry->method == KM_MMA ? 2 * processors : processors);
  if (job->windows > 1) SF_TRY(sf_km_fill(job, &p->state->doubts, 1, 0));
  SF_TRY(sf_km_run(job, KM_assign, p, blocks));
  return sf_km_run(job, KM_recheck, p, 2 * sf_min(tiles, processors));
}

static sf_status sum_each_band(const km_job *job, km_params *p, int64_t items) {
  for (p->band = 0; p->band < p->bands; p->band++) SF_TRY(sf_km_run(job, KM_sum_moves, p, items));
  return SF_OK;
}

static sf_status sum(const km_job *job, km_params *p) {
  int64_t slabs = p->problems * sf_ceildiv(p->points, KM_SORT_POINTS);
  if (!job->machine->is_cuda) {
    p->steps = sf_min(sf_ceildiv(sf_cpu_threads(), p->problems), p->clusters);
    SF_TRY(sum_each_band(job, p, p->problems * p->steps));
    return sf_km_run(job, KM_count_moves, p, sf_ceildiv(p->problems * p->points, KM_SORT_POINTS));
  }
  SF_TRY(sf_km_run(job, KM_count_moves, p, slabs));
  SF_TRY(sf_km_run(job, KM_place_clusters, p, sf_ceildiv(p->problems * p->clusters, 32)));
  SF_TRY(sf_km_run(job, KM_sort_moves, p, slabs));
  int64_t worth = sf_ceildiv(p->problems * p->points * p->dims, 32 * (int64_t)KM_THREADS);
  return sum_each_band(job, p, sf_min(worth, 2 * (int64_t)job->machine->processors));
}

sf_status sf_km_pass(km_job *job, bool labelling, bool summing) {
  if (labelling) SF_TRY(pack(job));
  for (int64_t index = 0; index < job->windows; index++) {
    km_params window;
    SF_TRY(sf_km_window(job, index, &window));
    if (labelling) SF_TRY(label(job, &window));
    if (labelling && job->findings & KM_MAY_UNDERFLOW)
      SF_TRY(sf_km_run(job, KM_relabel_underflows, &window, window.problems * window.points));
    if (summing) SF_TRY(sum(job, &window));
  }
  if (!summing || !sf_km_is_sharded(job)) return SF_OK;
  km_params p = job->params;
  p.out = p.totals;
  SF_TRY(sf_km_run(job, KM_copy_words, &p, p.sums_count + 1));
  return sf_km_all_reduce(job, p.totals, p.sums_count + 1, false);
}

sf_status sf_km_begin(const km_job *job, const void *start, void *centroids) {
  km_params p = job->params;
  p.centroids = start, p.next_centroids = centroids;
  return sf_km_run(job, KM_begin, &p, p.problems * p.clusters);
}

sf_status sf_km_measure(km_job *job) {
  km_params *p = &job->params;
  if (!p->distances) SF_TRY(KM_RESERVE(job, {&p->distances, 8 * p->problems * p->points}));
  return sf_km_each_point(job, KM_measure);
}

static double add_up(const double *values, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; i++) total += values[i];
  return total;
}

sf_status sf_km_inertia(km_job *job, double *out_inertia) {
  SF_TRY(sf_km_measure(job));
  km_params p = job->params;
  p.steps = p.problems * p.points;
  int64_t runs = sf_ceildiv(p.steps, KM_RUN);
  double *parts = SF_NEW(&job->arena, double, runs + 1);
  SF_TRY(KM_RESERVE(job, {&p.out, 8 * runs}));
  SF_TRY(sf_km_run(job, KM_add_runs, &p, runs));
  SF_TRY(sf_km_read(job, parts, p.out, 8 * runs));
  double own = add_up(parts, runs);
  void *all = NULL;
  SF_TRY(sf_km_gather(job, &own, &all));
  *out_inertia = add_up(all, sf_max(job->data->ranks, 1));
  return SF_OK;
}
