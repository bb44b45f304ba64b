/* Lloyd's loop. The device decides when to stop, and the host looks in now and then. */
#include "kmeans/job.h"

/* Iterations to queue between looks: about 20 ms of them. Ranks must all look together. */
static int64_t look_interval(const km_job *job, const sf_kmeans_stop *stop) {
  const km_params *p = &job->params;
  if (job->device.kind == SF_DEVICE_CPU || job->data->report_every_step || job->feed.stager ||
      sf_km_is_sharded(job) || stop->rules == SF_KMEANS_SKLEARN)
    return 1;
  double products_a_second = job->kernels->geometry.method == KM_PLAIN ? 5e12 : 2e14;
  double values = (double)(p->problems * p->points * p->dims);
  double seconds = values * ((double)p->clusters / products_a_second + 1e-12);
  return seconds > 0.02 / 16 ? (int64_t)(0.02 / seconds) + 1 : 16;
}

static sf_status iterate(km_job *job, const sf_kmeans_stop *stop) {
  km_params *p = &job->params;
  SF_TRY(sf_km_pass(job, true, true));
  if (stop->rules == SF_KMEANS_SKLEARN) SF_TRY(sf_km_relocate(job));
  SF_TRY(sf_km_run(job, KM_finish, p, p->problems * p->clusters));
  p->screening = p->lower_bounds != NULL;
  p->value = stop->rules == SF_KMEANS_SKLEARN, p->tolerance = stop->tolerance;
  return sf_km_run(job, KM_decide, p, 1);
}

sf_status sf_km_lloyd(km_job *job, const sf_kmeans_stop *stop, const void *start, void *centroids,
                      int64_t *out_iterations) {
  km_params *p = &job->params;
  int64_t elements = p->problems * p->clusters * p->dims;
  void *buffers[2] = {centroids, NULL};
  SF_TRY(sf_km_survey(job, start));
  SF_TRY(sf_km_begin(job, start, centroids));
  SF_TRY(sf_km_prepare_assign(job));
  SF_TRY(sf_km_prepare_bounds(job));
  SF_TRY(sf_km_prepare_sums(job));
  SF_TRY(KM_RESERVE(job, {&buffers[1], elements * sf_dtype_bytes(job->dtype)}));

  km_state state = {0};
  int64_t interval = look_interval(job, stop);
  for (int64_t done = 1; done <= stop->max_iterations && !state.stopped; done++) {
    p->step = done - 1, p->centroids = buffers[p->step % 2], p->next_centroids = buffers[done % 2];
    SF_TRY(iterate(job, stop));
    if (done % interval != 0 && done < stop->max_iterations) continue;
    SF_TRY(sf_km_read(job, &state, p->state, sizeof state));
    SF_TRY(sf_km_report(job, (sf_kmeans_progress){state.iterations, state.moved, state.shift}));
  }

  bool flash = stop->rules == SF_KMEANS_FLASH;
  p->centroids = buffers[(state.iterations - (flash && state.stopped)) % 2];
  p->next_centroids = centroids;
  if (p->centroids != centroids) SF_TRY(sf_km_run(job, KM_copy_centroids, p, elements));
  /* Settled points would give the same result at every further iteration. */
  *out_iterations = flash && stop->tolerance == 0 ? stop->max_iterations : state.iterations;
  if (state.iterations > 0 && (flash || state.stopped == KM_SETTLED)) return SF_OK;
  SF_TRY(sf_km_fill(job, &p->state->stopped, 1, KM_RUNNING));
  return sf_km_pass(job, true, false);
}
