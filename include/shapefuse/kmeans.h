/* kmeans.h: batched exact k-means.
 *
 * B problems, each of N points with D features, are clustered around K centroids each. The
 * centroids' device and element type are those of the work. Points have any strides; on the host
 * they may also have another float type, or feed a GPU, and then pass through in windows (B = 1).
 * Every other tensor is contiguous and on the centroids' device, and no output overlaps an input.
 *
 * A label is the nearest centroid up to the rounding of float32 (float64 for such data), and the
 * lowest on a tie. Equal inputs give equal bits. Every function is thread-safe. */
#ifndef SHAPEFUSE_KMEANS_H
#define SHAPEFUSE_KMEANS_H

#include "shapefuse/program.h"

typedef enum {
  SF_KMEANS_EUCLIDEAN,
  SF_KMEANS_COSINE, /* points, starting centroids and means are scaled to length 1 */
  SF_KMEANS_DOT     /* the largest product wins; only the means are scaled to length 1 */
} sf_kmeans_metric;

typedef struct {
  int64_t step;  /* iterations run, or centroids seeded; 0 in the middle of a step */
  int64_t moved; /* points whose label the last iteration changed; -1 if not counted */
  double shift;  /* the longest move of a centroid in it */
} sf_kmeans_progress;

/* The data, and how to reach it. Zero is the default for every field but `points`. */
typedef struct {
  const sf_tensor *points;  /* (B, N, D) */
  const sf_tensor *weights; /* (B, N) float64, none negative */
  sf_kmeans_metric metric;
  const sf_host *host;    /* gives the stream and the scratch memory */
  int64_t window_points;  /* of host points, the most to copy at a time */
  int64_t resident_bytes; /* how much of them may stay on the device between passes */

  void *context;
  /* Called every few milliseconds of work, or after every step with `report_every_step`. Returning
   * false ends the call with SF_ERR_INTERRUPTED. */
  bool (*progress)(void *context, const sf_kmeans_progress *progress);
  bool report_every_step;

  /* For points sharded over `ranks` processes, which all make the same call. Replaces each of
   * `count` integers in device memory by its sum, or its maximum, over the ranks, in the order of
   * the host's stream. `owner` is the allocation that holds them. */
  sf_status (*all_reduce)(void *context, void *owner, int64_t *values, int64_t count, bool maximum,
                          sf_error *err);
  int rank, ranks;
  size_t size;
} sf_kmeans_data;

typedef enum {
  /* Stops once no centroid of the batch moves as far as the tolerance, and drops that last move.
   * Labels are those of the last assignment. An empty cluster keeps its centroid. */
  SF_KMEANS_FLASH,
  /* Stops once no label changes, or the squared moves sum to at most the tolerance. Labels match
   * the final centroids. An empty cluster takes the farthest point. Euclidean, and B = 1. */
  SF_KMEANS_SKLEARN
} sf_kmeans_rules;

typedef struct {
  sf_kmeans_rules rules;
  int64_t max_iterations;
  double tolerance;
} sf_kmeans_stop;

/* Runs Lloyd's algorithm from `start` (B, K, D), filling `centroids` (B, K, D) and `labels` (B, N)
 * int32. `out_inertia`, if not NULL, gets the weighted sum of squared Euclidean distances. */
SF_API sf_status sf_kmeans_fit(const sf_kmeans_data *data, const sf_kmeans_stop *stop,
                               const sf_tensor *start, const sf_tensor *centroids,
                               const sf_tensor *labels, int64_t *out_iterations,
                               double *out_inertia, sf_error *err);

/* Fills `labels` alone. */
SF_API sf_status sf_kmeans_assign(const sf_kmeans_data *data, const sf_tensor *centroids,
                                  const sf_tensor *labels, double *out_inertia, sf_error *err);

/* Fills `centroids` with the means of the labelled points, or from `start` for an empty cluster.
 * `sums`, if not NULL, is (B, K, D + 1) float64: each cluster's sum, and then its weight. */
SF_API sf_status sf_kmeans_update(const sf_kmeans_data *data, const sf_tensor *labels,
                                  const sf_tensor *start, const sf_tensor *centroids,
                                  const sf_tensor *sums, sf_error *err);

/* Fills `distances` (B, N, K), of the centroids' type, with Euclidean distances. */
SF_API sf_status sf_kmeans_distances(const sf_kmeans_data *data, const sf_tensor *centroids,
                                     const sf_tensor *distances, sf_error *err);

/* Fills `centroids` (1, K, D) by greedy k-means++. Euclidean, and under 2^32 points. */
SF_API sf_status sf_kmeans_seed(const sf_kmeans_data *data, uint64_t seed,
                                const sf_tensor *centroids, sf_error *err);

#endif
