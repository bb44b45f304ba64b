/* The public functions: each checks its arguments and runs one job. */
#include "kmeans/job.h"

/* The arguments of any of them. */
typedef struct {
  const sf_kmeans_data *data;
  const sf_kmeans_stop *stop;
  const sf_tensor *start, *centroids, *labels, *out;
  uint64_t seed;
  int64_t *iterations;
  double *inertia;
} request;

typedef sf_status (*task)(km_job *job, const request *asked);

static sf_status open_and_run(km_job *job, task work, const request *asked, sf_error *err) {
  SF_TRY(sf_km_open(job, asked->data, asked->centroids, asked->start, err));
  return work(job, asked);
}

static sf_status run_rescued(km_job *job, task work, const request *asked, sf_error *err) {
  sf_status status = SF_OK;
  SF_RESCUED(status, open_and_run(job, work, asked, err), sf_out_of_memory(err));
  return status;
}

static sf_status run_job(task work, request asked, sf_error *err) {
  km_job job = {0};
  sf_status status = run_rescued(&job, work, &asked, err);
  sf_km_close(&job);
  return status;
}

static sf_status take_labels(km_job *job, const sf_tensor *labels) {
  SF_TRY(sf_km_check_tensor(job, "labels", labels, SF_INT32, 2, job->data->points->sizes));
  job->params.labels = labels->data;
  return SF_OK;
}

static sf_status check_enough_points(const km_job *job) {
  if (job->params.clusters <= job->params.all_points) return SF_OK;
  return sf_fail(job->err, SF_ERR_SHAPE,
                 "k-means: n_clusters=%lld is more than the n_samples=%lld points. Ask for fewer "
                 "clusters.",
                 job->params.clusters, job->params.all_points);
}

static sf_status check_one_euclidean(const km_job *job, const char *feature) {
  if (job->params.problems == 1 && job->data->metric == SF_KMEANS_EUCLIDEAN) return SF_OK;
  return sf_fail(job->err, SF_ERR_INVALID,
                 "k-means: %s takes the Euclidean metric and one problem, and B = %lld", feature,
                 job->params.problems);
}

static sf_status check_stop(const km_job *job, const sf_kmeans_stop *stop) {
  if (stop->max_iterations < 0 || !(stop->tolerance >= 0) || stop->rules > SF_KMEANS_SKLEARN)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: the iteration limit is %" PRId64 " and the tolerance %g, under rules "
                   "%d. Pass values from 0 up.",
                   stop->max_iterations, stop->tolerance, (int)stop->rules);
  return stop->rules == SF_KMEANS_SKLEARN ? check_one_euclidean(job, "SF_KMEANS_SKLEARN") : SF_OK;
}

static sf_status fit(km_job *job, const request *asked) {
  if (!asked->stop || !asked->start)
    return sf_fail(job->err, SF_ERR_INVALID, "sf_kmeans_fit: pass both `stop` and `start`");
  SF_TRY(check_stop(job, asked->stop));
  SF_TRY(check_enough_points(job));
  SF_TRY(take_labels(job, asked->labels));
  void *start = asked->start->data, *centroids = asked->centroids->data;
  int64_t iterations = -1;
  SF_TRY(sf_km_lloyd_on_chip(job, asked->stop, start, centroids, &iterations));
  if (iterations < 0) SF_TRY(sf_km_lloyd(job, asked->stop, start, centroids, &iterations));
  if (asked->iterations) *asked->iterations = iterations;
  return asked->inertia ? sf_km_inertia(job, asked->inertia) : SF_OK;
}

sf_status sf_kmeans_fit(const sf_kmeans_data *data, const sf_kmeans_stop *stop,
                        const sf_tensor *start, const sf_tensor *centroids, const sf_tensor *labels,
                        int64_t *out_iterations, double *out_inertia, sf_error *err) {
  request asked = {
      .data = data, .stop = stop, .start = start, .centroids = centroids, .labels = labels};
  asked.iterations = out_iterations, asked.inertia = out_inertia;
  return run_job(fit, asked, err);
}

static sf_status assign(km_job *job, const request *asked) {
  km_params *p = &job->params;
  SF_TRY(take_labels(job, asked->labels));
  SF_TRY(sf_km_survey(job, p->centroids));
  if (job->data->metric == SF_KMEANS_COSINE) {
    int64_t bytes = p->problems * p->clusters * p->dims * sf_dtype_bytes(job->dtype);
    SF_TRY(KM_RESERVE(job, {&p->next_centroids, bytes}));
    SF_TRY(sf_km_begin(job, p->centroids, p->next_centroids));
    p->centroids = p->next_centroids;
  }
  SF_TRY(sf_km_prepare_assign(job));
  SF_TRY(sf_km_pass(job, true, false));
  return asked->inertia ? sf_km_inertia(job, asked->inertia) : SF_OK;
}

sf_status sf_kmeans_assign(const sf_kmeans_data *data, const sf_tensor *centroids,
                           const sf_tensor *labels, double *out_inertia, sf_error *err) {
  request asked = {.data = data, .centroids = centroids, .labels = labels};
  asked.inertia = out_inertia;
  return run_job(assign, asked, err);
}

static sf_status update(km_job *job, const request *asked) {
  km_params *p = &job->params;
  const int64_t sizes[] = {p->problems, p->clusters, p->dims + 1};
  if (!asked->start) return sf_fail(job->err, SF_ERR_INVALID, "sf_kmeans_update: pass `start`");
  if (asked->out) SF_TRY(sf_km_check_tensor(job, "sums", asked->out, SF_FLOAT64, 3, sizes));
  SF_TRY(take_labels(job, asked->labels));
  SF_TRY(sf_km_survey(job, asked->start->data));
  SF_TRY(sf_km_prepare_sums(job));
  SF_TRY(sf_km_pass(job, false, true));
  SF_TRY(sf_km_all_reduce(job, &p->state->flags, 1, true));
  km_state state;
  SF_TRY(sf_km_read(job, &state, p->state, sizeof state));
  if (state.flags & KM_BAD_LABELS)
    return sf_fail(job->err, SF_ERR_INDEX, "k-means: a label is outside 0 to %lld, the clusters",
                   p->clusters - 1);
  p->centroids = asked->start->data, p->next_centroids = asked->centroids->data;
  SF_TRY(sf_km_run(job, KM_finish, p, p->problems * p->clusters));
  if (!asked->out) return SF_OK;
  p->out = asked->out->data;
  return sf_km_run(job, KM_export_sums, p, sizes[0] * sizes[1] * sizes[2]);
}

sf_status sf_kmeans_update(const sf_kmeans_data *data, const sf_tensor *labels,
                           const sf_tensor *start, const sf_tensor *centroids,
                           const sf_tensor *sums, sf_error *err) {
  request asked = {
      .data = data, .start = start, .centroids = centroids, .labels = labels, .out = sums};
  return run_job(update, asked, err);
}

static sf_status measure_all(km_job *job, const request *asked) {
  km_params *p = &job->params;
  const int64_t sizes[] = {p->problems, p->points, p->clusters};
  int64_t groups = p->problems * sf_ceildiv(p->clusters, KM_TRIALS);
  SF_TRY(sf_km_check_tensor(job, "distances", asked->out, job->dtype, 3, sizes));
  SF_TRY(sf_km_survey(job, p->centroids));
  SF_TRY(sf_km_keep_small_distances(job));
  SF_TRY(KM_RESERVE(job, {&p->columns, 8 * groups * p->pitch * KM_TRIALS}));
  SF_TRY(sf_km_run(job, KM_transpose_centroids, p, groups * p->pitch * KM_TRIALS));
  for (int64_t index = 0; index < job->windows; index++) {
    km_params window;
    SF_TRY(sf_km_window(job, index, &window));
    window.out =
        (char *)asked->out->data + window.window_start * p->clusters * sf_dtype_bytes(job->dtype);
    SF_TRY(sf_km_run(job, KM_measure_all, &window, groups * window.points));
  }
  return SF_OK;
}

sf_status sf_kmeans_distances(const sf_kmeans_data *data, const sf_tensor *centroids,
                              const sf_tensor *distances, sf_error *err) {
  return run_job(measure_all, (request){.data = data, .centroids = centroids, .out = distances},
                 err);
}

static sf_status seed_centroids(km_job *job, const request *asked) {
  SF_TRY(check_one_euclidean(job, "k-means++"));
  SF_TRY(check_enough_points(job));
  if (job->params.all_points > UINT32_MAX)
    return sf_fail(job->err, SF_ERR_LIMIT,
                   "k-means++ takes under 2^32 points, and there are %lld. Seed from a sample.",
                   job->params.all_points);
  return sf_km_seed(job, asked->seed, asked->centroids->data);
}

sf_status sf_kmeans_seed(const sf_kmeans_data *data, uint64_t seed, const sf_tensor *centroids,
                         sf_error *err) {
  return run_job(seed_centroids, (request){.data = data, .centroids = centroids, .seed = seed},
                 err);
}
