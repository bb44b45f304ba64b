/* Small problems iterate in shared memory, each for as long as it needs.
 *
 * The tolerance is on the whole batch, so they first run to their ends, recording each iteration's
 * longest move. If the batch should have stopped sooner, they run again to that point. */
#include "kmeans/job.h"

#include <math.h>

enum { MAX_DIMS = 1024, MAX_ITERATIONS = 4096, FEW_CLUSTERS = 16, FEW_PRODUCTS = 1 << 19 };

static bool fits_on_chip(const km_job *job, const sf_kmeans_stop *stop) {
  const km_params *p = &job->params;
  if (!job->machine->is_cuda || job->kernels->class.in_double || p->weights || job->feed.stager ||
      sf_km_is_sharded(job) || stop->rules != SF_KMEANS_FLASH)
    return false;
  return stop->max_iterations >= 1 && stop->max_iterations <= MAX_ITERATIONS &&
         p->dims <= MAX_DIMS &&
         sf_km_onchip_bytes(p, job->dtype) + 1024 <= job->machine->shared_per_block &&
         (p->clusters <= FEW_CLUSTERS || p->points * p->clusters * p->dims <= FEW_PRODUCTS);
}

static sf_status run(const km_job *job, km_params p, const void *start, int64_t assignments,
                     int64_t updates) {
  p.centroids = start, p.steps = assignments, p.value = updates;
  if (job->data->metric == SF_KMEANS_COSINE) {
    SF_TRY(sf_km_begin(job, start, p.next_centroids));
    p.centroids = p.next_centroids;
  }
  return sf_km_run(job, KM_iterate, &p, p.problems);
}

sf_status sf_km_lloyd_on_chip(km_job *job, const sf_kmeans_stop *stop, const void *start,
                              void *centroids, int64_t *out_iterations) {
  *out_iterations = -1;
  if (!fits_on_chip(job, stop)) return SF_OK;
  km_params p = job->params;
  p.next_centroids = centroids;
  int64_t limit = stop->max_iterations;
  bool recording = stop->tolerance > 0 || job->data->report_every_step;
  if (recording) {
    SF_TRY(KM_RESERVE(job, {&p.out, 8 * limit}));
    SF_TRY(sf_km_fill(job, p.out, limit, 0));
  }
  SF_TRY(run(job, p, start, limit, limit));
  km_state state;
  SF_TRY(sf_km_read(job, &state, p.state, sizeof state));
  if (state.flags) return sf_km_fill(job, &p.state->flags, 1, 0);
  *out_iterations = limit;
  if (!recording) return SF_OK;

  double *longest = SF_NEW(&job->arena, double, limit);
  SF_TRY(sf_km_read(job, longest, p.out, 8 * limit));
  for (int64_t done = 1; done <= limit; done++) {
    double shift = sqrt(longest[done - 1]);
    SF_TRY(sf_km_report(job, (sf_kmeans_progress){done, -1, shift}));
    if (shift < stop->tolerance) {
      *out_iterations = done;
      return shift > 0 ? run(job, p, start, done, done - 1) : SF_OK;
    }
    if (shift == 0) break;
  }
  return SF_OK;
}
