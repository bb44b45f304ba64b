/* The host's side of k-means++; prelude/kmeans_seed.h has the method. */
#include "kmeans/job.h"

#include <math.h>

enum { LOOK_INTERVAL = 16 };

/* Puts this step's trial points in `columns`, on every rank. */
static sf_status draw_trials(km_job *job) {
  km_params *p = &job->params;
  SF_TRY(sf_km_run(job, KM_seed_weigh, p, p->points));
  SF_TRY(sf_km_all_reduce(job, p->seeding->buckets, KM_BUCKETS, false));
  SF_TRY(sf_km_run(job, KM_seed_draw, p, p->trials));
  SF_TRY(sf_km_run(job, KM_seed_race, p, p->points));
  SF_TRY(sf_km_all_reduce(job, p->seeding->tickets, KM_TRIALS, true));
  for (int64_t index = 0; index < job->windows; index++) {
    km_params window;
    SF_TRY(sf_km_window(job, index, &window));
    SF_TRY(sf_km_run(job, KM_seed_fetch, &window, p->dims * KM_TRIALS));
  }
  return sf_km_all_reduce(job, p->columns, p->dims * KM_TRIALS, false);
}

static sf_status keep_best_trial(km_job *job) {
  km_params *p = &job->params;
  for (int64_t index = 0; index < job->windows; index++) {
    km_params window;
    SF_TRY(sf_km_window(job, index, &window));
    SF_TRY(sf_km_run(job, KM_seed_try, &window, sf_ceildiv(window.points, KM_RUN)));
  }
  SF_TRY(sf_km_all_reduce(job, p->seeding->potentials, KM_TRIALS, false));
  SF_TRY(sf_km_all_reduce(job, p->seeding->largest, KM_TRIALS, true));
  return sf_km_run(job, KM_seed_keep, p, 1);
}

sf_status sf_km_seed(km_job *job, uint64_t seed, void *centroids) {
  km_params *p = &job->params;
  int64_t trials = sf_min(KM_TRIALS, 2 + (int64_t)log((double)p->clusters));
  SF_TRY(sf_km_survey(job, NULL));
  SF_TRY(sf_km_keep_small_distances(job));
  SF_TRY(KM_RESERVE(
      job, {&p->seeding, sizeof(km_seeding)}, {&p->columns, 8 * p->pitch * KM_TRIALS},
      {&p->labels, 4 * p->points}, {&p->distances, 8 * p->points},
      {&p->trial_distances, (job->kernels->class.in_double ? 8 : 4) * trials * p->points}));
  SF_TRY(sf_km_fill(job, p->seeding, sizeof(km_seeding) / 8, 0));
  SF_TRY(sf_km_fill(job, p->columns, p->pitch * KM_TRIALS, 0));
  p->value = (long long)seed, p->steps = p->points, p->next_centroids = centroids;
  SF_TRY(sf_km_each_point(job, KM_seed_hash));
  for (p->step = 0; p->step < p->clusters; p->step++) {
    p->trials = p->step == 0 ? 1 : trials;
    SF_TRY(draw_trials(job));
    SF_TRY(keep_best_trial(job));
    /* A read makes the host wait, so that a request to stop finds little work queued. */
    km_state state;
    if (p->step % LOOK_INTERVAL == 0) SF_TRY(sf_km_read(job, &state, p->state, sizeof state));
    SF_TRY(sf_km_report(job, (sf_kmeans_progress){p->step + 1, -1, 0}));
  }
  return SF_OK;
}
