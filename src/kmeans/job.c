#include "kmeans/job.h"

#include "base/text.h"

enum { SCRATCH_ALIGNMENT = 256, MAX_DIMS = 1 << 24 };

static bool same_device(sf_device a, sf_device b) {
  return a.kind == b.kind && (a.kind == SF_DEVICE_CPU || a.index == b.index);
}

static const char *shape_text(sf_arena *arena, int rank, const int64_t *sizes) {
  sf_text text = {.arena = arena};
  for (int axis = 0; axis < rank; axis++)
    sf_text_add(&text, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
  return sf_text_string(&text);
}

sf_status sf_km_check_tensor(km_job *job, const char *name, const sf_tensor *tensor, sf_dtype dtype,
                             int rank, const int64_t *sizes) {
  if (!tensor) return sf_fail(job->err, SF_ERR_INVALID, "k-means: pass a tensor for the %s", name);
  if (tensor->rank != rank || memcmp(tensor->sizes, sizes, sizeof *sizes * (size_t)rank) != 0)
    return sf_fail(job->err, SF_ERR_SHAPE, "k-means: the %s have shape (%s), but must have (%s)",
                   name,
                   shape_text(&job->arena, (int)sf_min(tensor->rank, SF_MAX_RANK), tensor->sizes),
                   shape_text(&job->arena, rank, sizes));
  if (tensor->dtype != dtype)
    return sf_fail(job->err, SF_ERR_DTYPE, "k-means: the %s are %s, but must be %s", name,
                   sf_dtype_name(tensor->dtype), sf_dtype_name(dtype));
  if (!same_device(tensor->device, job->device))
    return sf_fail(job->err, SF_ERR_DEVICE, "k-means: move the %s to the centroids' device", name);
  int64_t count = 1;
  bool contiguous = true;
  for (int axis = rank - 1; axis >= 0; count *= sizes[axis--])
    contiguous &= sizes[axis] == 1 || tensor->strides[axis] == count;
  if (!contiguous && count > 0)
    return sf_fail(job->err, SF_ERR_SHAPE, "k-means: the %s must be contiguous", name);
  if (!tensor->data && count > 0)
    return sf_fail(job->err, SF_ERR_INVALID, "k-means: the %s have no memory. Set `data`.", name);
  return SF_OK;
}

static sf_status check_data(const sf_kmeans_data *data, const sf_tensor *centroids, sf_error *err) {
  if (!data || !data->points || !centroids)
    return sf_fail(err, SF_ERR_INVALID, "k-means: pass both points and centroids");
  SF_TRY(SF_CHECK_SIZE(sf_kmeans_data, data, err));
  const sf_tensor *points = data->points;
  if (points->rank != 3 || centroids->rank != 3)
    return sf_fail(err, SF_ERR_SHAPE,
                   "k-means: the points have %d axes and the centroids %d. Pass (B, N, D) and "
                   "(B, K, D).",
                   points->rank, centroids->rank);
  if (!sf_is_float(points->dtype) || !sf_is_float(centroids->dtype) ||
      sf_is_float8(points->dtype) || sf_is_float8(centroids->dtype))
    return sf_fail(err, SF_ERR_DTYPE,
                   "k-means: the points are %s and the centroids %s. Convert them to a float type "
                   "of 16 bits or more.",
                   sf_dtype_name(points->dtype), sf_dtype_name(centroids->dtype));
  if (data->metric > SF_KMEANS_DOT)
    return sf_fail(err, SF_ERR_INVALID, "k-means: there is no metric %d", (int)data->metric);
  if ((data->ranks > 1 && !data->all_reduce) ||
      (data->ranks > 0 && data->all_reduce && (data->rank < 0 || data->rank >= data->ranks)))
    return sf_fail(err, SF_ERR_INVALID, "k-means: %d ranks need all_reduce, and a rank below that",
                   data->ranks);
  const int64_t *sizes = points->sizes, clusters = centroids->sizes[1];
  if (sizes[0] < 1 || sizes[1] < (data->ranks > 1 ? 0 : 1) || sizes[2] < 1 || clusters < 1)
    return sf_fail(err, SF_ERR_SHAPE,
                   "k-means: the input is empty, with B = %" PRId64 ", N = %" PRId64
                   ", D = %" PRId64 " and K = %" PRId64 ". Each must be at least 1.",
                   sizes[0], sizes[1], sizes[2], clusters);
  if (!points->data && sizes[1] > 0)
    return sf_fail(err, SF_ERR_INVALID, "k-means: the points have no memory. Set `data`.");
  if (sizes[2] != centroids->sizes[2])
    return sf_fail(err, SF_ERR_SHAPE,
                   "k-means: the points have %" PRId64 " features, but the centroids have %" PRId64,
                   sizes[2], centroids->sizes[2]);
  if (sizes[1] > INT32_MAX || sizes[2] > MAX_DIMS || clusters > (INT32_MAX - 256) / sizes[0])
    return sf_fail(err, SF_ERR_LIMIT,
                   "k-means: N = %" PRId64 " and B x K = %" PRId64 " x %" PRId64
                   " must be under 2^31, and D = %" PRId64 " at most 2^24. Split the data.",
                   sizes[1], sizes[0], clusters, sizes[2]);
  return SF_OK;
}

/* The widest load that suits every row, given the bits of all their addresses and lengths. */
static int alignment_of(const km_job *job, uint64_t bits) {
  if (!job->machine->is_cuda) return 1;
  return bits % 16 == 0 ? 16 : bits % 8 == 0 ? 8 : bits % 4 == 0 ? 4 : 0;
}

static sf_status choose_class(km_job *job, const sf_tensor *centroids, const sf_tensor *start) {
  const km_params *p = &job->params;
  int64_t bytes = sf_dtype_bytes(job->dtype), row = p->dims * bytes;
  uint64_t point_bits =
      (uintptr_t)p->x | (uint64_t)(row | p->point_stride * bytes | p->problem_stride * bytes);
  uint64_t centroid_bits =
      (uintptr_t)centroids->data | (start ? (uintptr_t)start->data : 0) | (uint64_t)row;
  km_class class = {
      .dtype = (int)job->dtype,
      .dims = job->machine->is_cuda ? (int)p->dims : 0,
      .alignment = p->feature_stride == 1 ? alignment_of(job, point_bits) : 0,
      .centroid_alignment = alignment_of(job, centroid_bits),
      .metric = (int)job->data->metric,
      .weighted = job->data->weights != NULL,
      .in_double = job->dtype == SF_FLOAT64,
      .tile = 32,
  };
  while (class.tile < sf_min(p->clusters, 256)) class.tile *= 2;
  return sf_km_find_kernels(job->machine, &class, &job->kernels, job->err);
}

static sf_status count_points(km_job *job) {
  km_params *p = &job->params;
  void *values = NULL;
  SF_TRY(sf_km_gather(job, &p->points, &values));
  const int64_t *counts = values;
  for (int rank = 0; rank < sf_max(job->data->ranks, 1); rank++) {
    if (rank == job->data->rank) p->first_point = p->all_points;
    p->all_points += counts[rank];
  }
  if (p->all_points == 0) return sf_fail(job->err, SF_ERR_SHAPE, "k-means: no rank has any points");
  /* A CPU rounds terms to integers in a float64's mantissa. */
  p->limb_bits = sf_min(50, __builtin_clzll((unsigned long long)p->all_points) - 2);
  return SF_OK;
}

sf_status sf_km_open(km_job *job, const sf_kmeans_data *data, const sf_tensor *centroids,
                     const sf_tensor *start, sf_error *err) {
  SF_TRY(check_data(data, centroids, err));
  const sf_tensor *points = data->points;
  const int64_t *sizes = points->sizes, shape[] = {sizes[0], centroids->sizes[1], sizes[2]};
  *job = (km_job){
      .data = data,
      .host = data->host ? data->host : sf_default_host(),
      .err = err,
      .device = centroids->device,
      .dtype = centroids->dtype,
      .params = {.problems = sizes[0],
                 .points = sizes[1],
                 .dims = sizes[2],
                 .clusters = shape[1],
                 .x = points->data,
                 .problem_stride = sizes[0] > 1 ? points->strides[0] : 0,
                 .point_stride = sizes[1] > 1 ? points->strides[1] : 0,
                 .feature_stride = sizes[2] > 1 ? points->strides[2] : 1,
                 .weights = data->weights ? data->weights->data : NULL,
                 .centroids = centroids->data,
                 .pitch = sf_ceildiv(sizes[2], 64) * 64},
  };
  SF_TRY(sf_km_check_tensor(job, "centroids", centroids, job->dtype, 3, shape));
  if (start) SF_TRY(sf_km_check_tensor(job, "starting centroids", start, job->dtype, 3, shape));
  if (data->weights)
    SF_TRY(sf_km_check_tensor(job, "weights", data->weights, SF_FLOAT64, 2, sizes));
  if (points->device.kind != SF_DEVICE_CPU &&
      (!same_device(points->device, job->device) || points->dtype != job->dtype))
    return sf_fail(
        err, SF_ERR_DEVICE,
        "k-means: the %s points are on cuda:%d. Give the centroids that type and device.",
        sf_dtype_name(points->dtype), points->device.index);
  SF_TRY(sf_machine_open(job->device, &job->machine, err));
  SF_TRY(sf_km_open_windows(job));
  SF_TRY(choose_class(job, centroids, start));
  SF_TRY(KM_RESERVE(job, {&job->params.state, sizeof(km_state)},
                    {&job->gathered, 8 * sf_max(data->ranks, 1)}));
  SF_TRY(sf_km_fill(job, job->params.state, sizeof(km_state) / 8, 0));
  return count_points(job);
}

void sf_km_close(km_job *job) {
  sf_km_close_windows(job);
  for (int i = 0; i < job->allocation_count; i++)
    job->host->release(job->host->context, job->allocations[i].owner);
  sf_arena_free(&job->arena);
}

sf_status sf_km_reserve(km_job *job, int count, const km_request *requests) {
  if (job->allocation_count == KM_MAX_ALLOCATIONS)
    return sf_fail(job->err, SF_ERR_INTERNAL, "k-means made too many allocations");
  int64_t bytes = SCRATCH_ALIGNMENT;
  for (int i = 0; i < count; i++) bytes += requests[i].bytes + SCRATCH_ALIGNMENT;
  sf_tensor block = {
      .dtype = SF_UINT8, .device = job->device, .rank = 1, .sizes = {bytes}, .strides = {1}};
  SF_TRY(job->host->allocate(job->host->context, &block, job->err));
  job->allocations[job->allocation_count++] = (km_allocation){block.data, bytes, block.owner};
  char *next = block.data;
  for (int i = 0; i < count; i++) {
    next += -(uintptr_t)next % SCRATCH_ALIGNMENT;
    memcpy(requests[i].pointer, (const void *)&next, sizeof next);
    next += requests[i].bytes;
  }
  return SF_OK;
}

sf_status sf_km_run(const km_job *job, km_kernel kernel, const km_params *params, int64_t items) {
  return sf_km_launch(job->kernels, kernel, job->host->stream, params, items, job->err);
}

sf_status sf_km_fill(const km_job *job, void *words, int64_t count, int64_t value) {
  return sf_km_run(job, KM_fill, &(km_params){.out = words, .value = value}, count);
}

sf_status sf_km_read(const km_job *job, void *to, const void *from, int64_t bytes) {
  return sf_read_memory(job->machine, job->host->stream, to, from, (size_t)bytes, job->err);
}

sf_status sf_km_report(const km_job *job, sf_kmeans_progress progress) {
  const sf_kmeans_data *data = job->data;
  if (!data->progress || data->progress(data->context, &progress)) return SF_OK;
  return sf_fail(job->err, SF_ERR_INTERRUPTED, "k-means was stopped at step %" PRId64,
                 progress.step);
}

sf_status sf_km_all_reduce(const km_job *job, void *words, int64_t count, bool maximum) {
  if (!sf_km_is_sharded(job)) return SF_OK;
  const km_allocation *holder = job->allocations;
  while ((uintptr_t)words - (uintptr_t)holder->data >= (uintptr_t)holder->bytes) holder++;
  return job->data->all_reduce(job->data->context, holder->owner, words, count, maximum, job->err);
}

sf_status sf_km_gather(km_job *job, const void *value, void **out_values) {
  int64_t own = 0, ranks = sf_max(job->data->ranks, 1);
  int64_t *values = SF_NEW(&job->arena, int64_t, ranks);
  memcpy(&own, value, sizeof own);
  memcpy(values, value, sizeof own);
  *out_values = values;
  if (!sf_km_is_sharded(job)) return SF_OK;
  SF_TRY(sf_km_fill(job, job->gathered, ranks, 0));
  SF_TRY(sf_km_fill(job, job->gathered + job->data->rank, 1, own));
  SF_TRY(sf_km_all_reduce(job, job->gathered, ranks, false));
  return sf_km_read(job, values, job->gathered, 8 * ranks);
}
