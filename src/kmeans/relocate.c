/* Empty clusters are rare, so the host picks the points that fill them. */
#include "kmeans/job.h"

enum { SPAN = 4096 };

/* The distances of the points not yet taken, and the farthest of each span of them. */
typedef struct {
  int64_t count, spans;
  double *distances;
  int64_t *farthest;
} candidates;

static void search_span(const candidates *from, int64_t span) {
  int64_t best = span * SPAN;
  for (int64_t at = best; at < sf_min((span + 1) * SPAN, from->count); at++)
    if (from->distances[at] > from->distances[best]) best = at;
  from->farthest[span] = best;
}

static sf_status read_candidates(km_job *job, candidates *out) {
  const km_params *p = &job->params;
  SF_TRY(sf_km_measure(job));
  *out = (candidates){.count = p->points, .spans = sf_ceildiv(p->points, SPAN)};
  if (!job->host_distances) job->host_distances = SF_NEW(&job->arena, double, 2 * p->points + 1);
  out->distances = job->host_distances;
  out->farthest = SF_NEW(&job->arena, int64_t, out->spans + 1);
  SF_TRY(sf_km_read(job, out->distances, p->distances, 8 * p->points));
  if (p->weights) {
    double *weights = out->distances + p->points;
    SF_TRY(sf_km_read(job, weights, p->weights, 8 * p->points));
    for (int64_t at = 0; at < p->points; at++)
      if (weights[at] == 0) out->distances[at] = 0;
  }
  for (int64_t span = 0; span < out->spans; span++) search_span(out, span);
  return SF_OK;
}

/* Gives the cluster the farthest point of any rank, unless every point lies on its centroid. */
static sf_status take_farthest(km_job *job, const candidates *from, int64_t cluster,
                               bool *out_taken) {
  int64_t point = 0;
  for (int64_t span = 0; span < from->spans; span++)
    if (from->distances[from->farthest[span]] > from->distances[point])
      point = from->farthest[span];
  void *gathered = NULL;
  SF_TRY(sf_km_gather(job, from->distances + point, &gathered));
  const double *offers = gathered;
  int winner = 0;
  for (int rank = 1; rank < job->data->ranks; rank++)
    if (offers[rank] > offers[winner]) winner = rank;
  *out_taken = offers[winner] > 0;
  if (!*out_taken || (sf_km_is_sharded(job) && winner != job->data->rank)) return SF_OK;
  from->distances[point] = 0;
  search_span(from, point / SPAN);
  km_params p = job->params;
  p.step = point, p.value = cluster;
  return sf_km_run(job, KM_relabel, &p, 1);
}

sf_status sf_km_relocate(km_job *job) {
  const km_params *p = &job->params;
  if (!job->host_masses) job->host_masses = SF_NEW(&job->arena, double, p->clusters);
  SF_TRY(sf_km_run(job, KM_export_masses, p, p->clusters));
  SF_TRY(sf_km_read(job, job->host_masses, p->shifts, 8 * p->clusters));
  candidates from = {0};
  bool any = false, taken = true;
  for (int64_t cluster = 0; cluster < p->clusters && taken; cluster++) {
    if (job->host_masses[cluster] > 0) continue;
    if (!from.distances) SF_TRY(read_candidates(job, &from));
    SF_TRY(take_farthest(job, &from, cluster, &taken));
    any |= taken;
  }
  return any ? sf_km_pass(job, false, true) : SF_OK;
}
