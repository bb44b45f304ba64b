/* job.h: one k-means call's data, scratch and kernels, and the steps that the calls share. */
#ifndef SF_KMEANS_JOB_H
#define SF_KMEANS_JOB_H

#include "base/arena.h"
#include "kmeans/kernels.h"
#include "shapefuse/kmeans.h"

enum { KM_MAX_ALLOCATIONS = 12 };

/* Host points on their way to the device. The first `resident` windows each keep a buffer there,
 * and the others take turns with two. */
typedef struct {
  km_kernels *stager; /* NULL if the points are used where they are */
  struct sf_uploader *uploader;
  char *buffers;
  int64_t points, bytes; /* to a window */
  int64_t resident, arrived, turn;
} km_feed;

typedef struct {
  char *data;
  int64_t bytes;
  void *owner;
} km_allocation;

typedef struct {
  const sf_kmeans_data *data;
  const sf_host *host;
  const sf_machine *machine;
  sf_error *err;
  sf_device device;
  sf_dtype dtype;
  km_kernels *kernels;
  km_params params; /* for all of this rank's points */
  int64_t windows;
  int64_t findings; /* the survey's flags */
  km_feed feed;
  long long *gathered;                  /* a word for each rank */
  double *host_masses, *host_distances; /* for relocation */
  int allocation_count;
  km_allocation allocations[KM_MAX_ALLOCATIONS];
  sf_arena arena;
} km_job;

/* job.c */

/* Checks the data against the centroids, and against `start` if there is one. Close the job even
 * if this fails. */
sf_status sf_km_open(km_job *job, const sf_kmeans_data *data, const sf_tensor *centroids,
                     const sf_tensor *start, sf_error *err);
void sf_km_close(km_job *job);

/* Checks that a tensor is contiguous, on the job's device, and of this type and these sizes. */
sf_status sf_km_check_tensor(km_job *job, const char *name, const sf_tensor *tensor, sf_dtype dtype,
                             int rank, const int64_t *sizes);

typedef struct {
  void *pointer; /* the address of the pointer to set */
  int64_t bytes;
} km_request;

/* Device scratch until the job closes, as one allocation. */
sf_status sf_km_reserve(km_job *job, int count, const km_request *requests);
#define KM_RESERVE(job, ...)                                                                       \
  sf_km_reserve(job, SF_COUNT(((km_request[]){__VA_ARGS__})), (km_request[]){__VA_ARGS__})

sf_status sf_km_run(const km_job *job, km_kernel kernel, const km_params *params, int64_t items);
sf_status sf_km_fill(const km_job *job, void *words, int64_t count, int64_t value);
sf_status sf_km_read(const km_job *job, void *to, const void *from, int64_t bytes);
sf_status sf_km_report(const km_job *job, sf_kmeans_progress progress);

/* A group of one rank takes the same path as a larger one. */
static inline bool sf_km_is_sharded(const km_job *job) {
  return job->data->ranks > 0 && job->data->all_reduce;
}
/* Does nothing unless the job is sharded. The words are in the job's scratch. */
sf_status sf_km_all_reduce(const km_job *job, void *words, int64_t count, bool maximum);
/* Gives each rank's eight-byte `value`, in the job's arena. */
sf_status sf_km_gather(km_job *job, const void *value, void **out_values);

/* windows.c */

sf_status sf_km_open_windows(km_job *job);
void sf_km_close_windows(km_job *job);
/* The job's parameters, narrowed to one window of points, which is valid until the next. A pass
 * takes the windows in order. */
sf_status sf_km_window(km_job *job, int64_t index, km_params *out_params);
/* Runs an item for each point of each window. */
sf_status sf_km_each_point(km_job *job, km_kernel kernel);

/* survey.c */

/* Refuses values that are not finite, chooses origins and scales, and settles the job's class.
 * `start` is the centroids, or NULL where there are none yet. */
sf_status sf_km_survey(km_job *job, const void *start);
/* After the survey: measures in float64, if squares may vanish in float32. */
sf_status sf_km_keep_small_distances(km_job *job);
/* After the survey: sets params.bands, and changes to banded sums if the data need them. */
sf_status sf_km_choose_bands(km_job *job);

/* steps.c */

sf_status sf_km_prepare_assign(km_job *job);
/* Lets repeated assignments skip points, where that pays. */
sf_status sf_km_prepare_bounds(km_job *job);
sf_status sf_km_prepare_sums(km_job *job);
/* One pass over the points, which labels them, or brings the sums up to date, or does both. */
sf_status sf_km_pass(km_job *job, bool labelling, bool summing);
/* Copies `start`, at length 1 for the cosine metric. */
sf_status sf_km_begin(const km_job *job, const void *start, void *centroids);
/* Sets params.distances, to each point's own centroid. */
sf_status sf_km_measure(km_job *job);
sf_status sf_km_inertia(km_job *job, double *out_inertia);

/* relocate.c */

/* Moves the farthest points into the empty clusters, in the labels and the sums. */
sf_status sf_km_relocate(km_job *job);

/* lloyd.c */

sf_status sf_km_lloyd(km_job *job, const sf_kmeans_stop *stop, const void *start, void *centroids,
                      int64_t *out_iterations);

/* onchip.c */

/* The same for small problems. Leaves `out_iterations` at -1 for those it does not take. */
sf_status sf_km_lloyd_on_chip(km_job *job, const sf_kmeans_stop *stop, const void *start,
                              void *centroids, int64_t *out_iterations);

/* seed.c */

sf_status sf_km_seed(km_job *job, uint64_t seed, void *centroids);

#endif
