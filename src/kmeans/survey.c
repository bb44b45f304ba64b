/* The first pass over the points, which finds their range and settles how they are multiplied. */
#include "kmeans/job.h"

/* A few waves of blocks fill a GPU, since each ends in atomics. A CPU item's rows stay in the cache
 * for the next item, which takes their next eight features. */
static sf_status survey_rows(const km_job *job, km_kernels *kernels, km_params p) {
  int64_t octets = sf_ceildiv(p.dims, 8), columns = octets;
  p.steps = sf_max(64, 16384 / p.dims);
  if (job->machine->is_cuda) {
    columns = sf_ceildiv(octets, KM_THREADS);
    int64_t slabs = sf_max(8 * job->machine->processors / (p.problems * columns), 1);
    p.steps = sf_max(sf_ceildiv(p.points, slabs), 4 * sf_ceildiv(KM_THREADS, octets));
  }
  int64_t items = p.problems * sf_ceildiv(p.points, p.steps) * columns;
  return sf_km_launch(kernels, KM_survey, job->host->stream, &p, items, job->err);
}

static sf_status survey_centroids(const km_job *job, const void *start) {
  km_class class = job->kernels->class;
  class.alignment = class.centroid_alignment;
  km_kernels *kernels = NULL;
  SF_TRY(sf_km_find_kernels(job->machine, &class, &kernels, job->err));
  km_params p = job->params;
  p.x = start, p.points = p.clusters, p.ranges = p.centroid_ranges;
  p.problem_stride = p.clusters * p.dims, p.point_stride = p.dims, p.feature_stride = 1;
  return survey_rows(job, kernels, p);
}

static sf_status refuse(const km_job *job, int64_t flags) {
  if (flags & KM_BAD_POINTS)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: the points contain NaN or infinity, as %s. Remove or replace them.",
                   sf_dtype_name(job->dtype));
  if (flags & KM_BAD_CENTROIDS)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: the centroids contain NaN or infinity, as %s. Pass finite centroids.",
                   sf_dtype_name(job->dtype));
  if (flags & KM_BAD_WEIGHTS)
    return sf_fail(
        job->err, SF_ERR_INVALID,
        "k-means: a weight is negative, NaN or infinite. Pass finite weights from 0 up.");
  if (flags & KM_TOO_LARGE)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: a value is over 1e140, and squared distances would overflow. Scale "
                   "the data down.");
  if (flags & KM_TOO_SMALL)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: all points lie within 1e-140 of each other, and squared distances "
                   "would vanish. Scale the data up.");
  if (flags & KM_WEIGHTS_APART)
    return sf_fail(job->err, SF_ERR_INVALID,
                   "k-means: one weight is over 1e400 times another. Set the lightest to zero.");
  return SF_OK;
}

sf_status sf_km_survey(km_job *job, const void *start) {
  km_params *p = &job->params;
  int64_t keys = 2 * p->problems * p->dims, features = p->problems * p->pitch;
  int64_t points = p->problems * p->points;
  int64_t all_keys = 2 * keys + p->problems * (int64_t)sizeof(km_extremes) / 8;
  bool cosine = job->data->metric == SF_KMEANS_COSINE;
  SF_TRY(KM_RESERVE(job, {&p->ranges, 8 * all_keys},
                    {&p->frames, p->problems * (int64_t)sizeof(km_frame)},
                    {&p->origins, features * sf_dtype_bytes(job->dtype)},
                    {&p->scales, 8 * features}, {&p->inverse_norms, cosine ? 8 * points : 0}));
  if (!cosine) p->inverse_norms = NULL;
  p->centroid_ranges = p->ranges + keys;
  p->extremes = (km_extremes *)(p->ranges + 2 * keys);
  SF_TRY(sf_km_fill(job, p->ranges, all_keys, INT64_MIN));
  for (int64_t index = 0; index < job->windows; index++) {
    km_params window;
    SF_TRY(sf_km_window(job, index, &window));
    SF_TRY(survey_rows(job, job->kernels, window));
    if (cosine) SF_TRY(sf_km_run(job, KM_invert_norms, &window, p->problems * window.points));
  }
  if (p->weights) SF_TRY(sf_km_run(job, KM_survey_weights, p, points));
  if (start) SF_TRY(survey_centroids(job, start));
  SF_TRY(sf_km_all_reduce(job, p->ranges, all_keys, true));
  SF_TRY(sf_km_run(job, KM_choose_frame, p, p->problems));

  km_state state;
  SF_TRY(sf_km_read(job, &state, p->state, sizeof state));
  SF_TRY(refuse(job, state.flags));
  job->findings = state.flags;
  km_class class = job->kernels->class;
  class.in_double |= (state.flags & KM_NEEDS_DOUBLE) != 0;
  class.centred = (state.flags & KM_OFF_CENTRE) != 0;
  return sf_km_find_kernels(job->machine, &class, &job->kernels, job->err);
}

sf_status sf_km_keep_small_distances(km_job *job) {
  km_class class = job->kernels->class;
  class.in_double |= (job->findings & KM_MAY_UNDERFLOW) != 0;
  return sf_km_find_kernels(job->machine, &class, &job->kernels, job->err);
}

sf_status sf_km_choose_bands(km_job *job) {
  km_params *p = &job->params;
  p->bands = 1;
  if (!(job->findings & KM_NEEDS_BANDS)) return SF_OK;
  km_class class = job->kernels->class;
  class.banded = true;
  SF_TRY(sf_km_find_kernels(job->machine, &class, &job->kernels, job->err));
  SF_TRY(sf_km_run(job, KM_choose_bands, p, p->problems));
  return sf_km_read(job, &p->bands, &p->state->bands, sizeof p->bands);
}
