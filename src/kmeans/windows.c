/* Points that are not where the work is, or not of its type, pass through in windows. */
#include "kmeans/job.h"

#include "device/cuda/upload.h"

/* Two windows are pinned, which is slow, and larger ones copy no faster. */
enum { MAX_WINDOW_BYTES = 64 << 20 };

sf_status sf_km_open_windows(km_job *job) {
  const sf_kmeans_data *data = job->data;
  const sf_tensor *points = data->points;
  km_params *p = &job->params;
  km_feed *feed = &job->feed;
  job->windows = p->points > 0;
  if (points->device.kind == job->device.kind && points->dtype == job->dtype) return SF_OK;
  if (p->problems > 1)
    return sf_fail(job->err, SF_ERR_SHAPE,
                   "k-means: only one problem can be streamed, and B = %lld. Give the points the "
                   "centroids' type and device.",
                   p->problems);
  feed->points = MAX_WINDOW_BYTES / (p->dims * sf_dtype_bytes(job->dtype));
  if (data->window_points > 0) feed->points = sf_min(feed->points, data->window_points);
  feed->points = sf_max(sf_min(feed->points, p->points), 1);
  feed->bytes = sf_ceildiv(feed->points * p->dims * sf_dtype_bytes(job->dtype), 256) * 256;
  job->windows = sf_ceildiv(p->points, feed->points);
  feed->resident = sf_max(data->resident_bytes, 0) / feed->bytes;
  if (feed->resident + 2 >= job->windows) feed->resident = job->windows;
  int64_t buffers = sf_min(feed->resident + 2, job->windows);
  SF_TRY(KM_RESERVE(job, {&feed->buffers, buffers * feed->bytes}));

  const sf_machine *host = NULL;
  SF_TRY(sf_machine_open(points->device, &host, job->err));
  km_class class = {.dtype = (int)points->dtype,
                    .dims = host->is_cuda ? (int)p->dims : 0,
                    .in_double = points->dtype == SF_FLOAT64,
                    .tile = 32};
  SF_TRY(sf_km_find_kernels(host, &class, &feed->stager, job->err));
  p->x = feed->buffers, p->point_stride = p->dims, p->feature_stride = 1;
  if (job->device.kind == SF_DEVICE_CPU) return SF_OK;
  return sf_uploader_open(job->machine, job->host->stream, (size_t)feed->bytes, &feed->uploader,
                          job->err);
}

void sf_km_close_windows(km_job *job) { sf_uploader_close(job->feed.uploader); }

/* The host's threads gather and convert a window while the device copies and labels the last. */
static sf_status deliver(km_job *job, int64_t first, int64_t count, void *buffer) {
  const sf_tensor *points = job->data->points;
  km_feed *feed = &job->feed;
  km_params p = {
      .problems = 1,
      .points = count,
      .dims = job->params.dims,
      .x = (char *)points->data + first * points->strides[1] * sf_dtype_bytes(points->dtype),
      .point_stride = points->strides[1],
      .feature_stride = points->strides[2],
      .value = job->dtype == SF_BFLOAT16 ? 0 : sf_dtype_bytes(job->dtype),
      .out = buffer,
  };
  if (feed->uploader) SF_TRY(sf_uploader_next(feed->uploader, &p.out, job->err));
  SF_TRY(sf_km_launch(feed->stager, KM_stage, NULL, &p, count, job->err));
  if (!feed->uploader) return SF_OK;
  size_t bytes = (size_t)(count * p.dims * sf_dtype_bytes(job->dtype));
  return sf_uploader_send(feed->uploader, buffer, bytes, job->err);
}

sf_status sf_km_window(km_job *job, int64_t index, km_params *out_params) {
  km_params *p = out_params;
  km_feed *feed = &job->feed;
  *p = job->params;
  if (!feed->stager) return SF_OK;
  int64_t first = index * feed->points;
  bool stays = index < feed->resident;
  char *buffer = feed->buffers + (stays ? index : feed->resident + feed->turn++ % 2) * feed->bytes;
  p->x = buffer;
  p->points = sf_min(feed->points, p->points - first);
  p->first_point += first, p->window_start = first;
  if (p->weights) p->weights += first;
  if (p->inverse_norms) p->inverse_norms += first;
  if (p->distances) p->distances += first;
  if (p->labels) p->labels += first;
  if (p->previous) p->previous += first;
  if (stays && index < feed->arrived) return SF_OK;
  feed->arrived += stays;
  SF_TRY(sf_km_report(job, (sf_kmeans_progress){0}));
  return deliver(job, first, p->points, buffer);
}

sf_status sf_km_each_point(km_job *job, km_kernel kernel) {
  for (int64_t index = 0; index < job->windows; index++) {
    km_params p;
    SF_TRY(sf_km_window(job, index, &p));
    SF_TRY(sf_km_run(job, kernel, &p, p.problems * p.points));
  }
  return SF_OK;
}
