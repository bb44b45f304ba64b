/* The k-means API from C, on the CPU and the emulated GPU. */
#include "base/base.h"
#include "shapefuse/kmeans.h"
#include "support/programs.h"

#include <math.h>
#include <stdlib.h>

/* Three groups of four points, at the corners of squares of side 2. */
enum { POINTS = 12, CLUSTERS = 3 };
static float values[POINTS][2], found[CLUSTERS][2];
static int32_t labelled[POINTS];
static sf_tensor points, centroids, labels;

static void make_points(void) {
  for (int i = 0; i < POINTS; i++) {
    int group = i % CLUSTERS, across = i / CLUSTERS % 2, down = i / CLUSTERS / 2;
    values[i][0] = (float)(100 * group + 2 * across), values[i][1] = (float)(2 * down);
  }
  points = TENSOR(values, SF_FLOAT32, 1, POINTS, 2).tensor;
  centroids = TENSOR(found, SF_FLOAT32, 1, CLUSTERS, 2).tensor;
  labels = TENSOR(labelled, SF_INT32, 1, POINTS).tensor;
}

static void check_groups(void) {
  for (int i = 0; i < POINTS; i++)
    CHECK(found[labelled[i]][0] == (float)(100 * (i % CLUSTERS) + 1) && found[labelled[i]][1] == 1);
}

static void test_every_call(void) {
  float seeds[CLUSTERS][2], apart[POINTS][CLUSTERS];
  double totals[CLUSTERS][3], inertia = 0;
  sf_tensor start = TENSOR(seeds, SF_FLOAT32, 1, CLUSTERS, 2).tensor;
  sf_tensor distances = TENSOR(apart, SF_FLOAT32, 1, POINTS, CLUSTERS).tensor;
  sf_tensor sums = TENSOR(totals, SF_FLOAT64, 1, CLUSTERS, 3).tensor;
  sf_kmeans_data data = {.points = &points};
  sf_kmeans_stop stop = {SF_KMEANS_SKLEARN, 100, 0};
  sf_error err;
  int64_t iterations = 0;
  if (!CHECK_OK(sf_kmeans_seed(&data, 7, &start, &err), err)) return;
  CHECK_OK(sf_kmeans_fit(&data, &stop, &start, &centroids, &labels, &iterations, &inertia, &err),
           err);
  CHECK(iterations == 2 && inertia == 2 * POINTS);
  check_groups();

  memset(labelled, 0, sizeof labelled);
  CHECK_OK(sf_kmeans_assign(&data, &centroids, &labels, NULL, &err), err);
  memset(found, 0, sizeof found);
  CHECK_OK(sf_kmeans_update(&data, &labels, &start, &centroids, &sums, &err), err);
  check_groups();
  CHECK(totals[labelled[1]][0] == 404 && totals[labelled[1]][2] == 4);
  CHECK_OK(sf_kmeans_distances(&data, &centroids, &distances, &err), err);
  CHECK(apart[5][labelled[5]] == sqrtf(2));
}

static bool refuse_to_go_on(void *context, const sf_kmeans_progress *progress) {
  *(int64_t *)context = progress->step;
  return false;
}

static void test_refusals(void) {
  sf_tensor start = TENSOR(values, SF_FLOAT32, 1, CLUSTERS, 2).tensor, wrong = labels;
  int64_t step = 0;
  sf_kmeans_data data = {.points = &points, .context = &step, .progress = refuse_to_go_on};
  sf_kmeans_stop stop = {SF_KMEANS_SKLEARN, 100, 0};
  sf_error err;
  CHECK_FAILS(sf_kmeans_fit(&data, &stop, &start, &centroids, &labels, NULL, NULL, &err), err,
              SF_ERR_INTERRUPTED, "stopped");
  CHECK(step == 1);
  CHECK_FAILS(sf_kmeans_fit(&data, NULL, &start, &centroids, &labels, NULL, NULL, &err), err,
              SF_ERR_INVALID, "`stop`");
  CHECK_FAILS(sf_kmeans_assign(NULL, &centroids, &labels, NULL, &err), err, SF_ERR_INVALID,
              "points");
  wrong.dtype = SF_INT64;
  CHECK_FAILS(sf_kmeans_assign(&data, &centroids, &wrong, NULL, &err), err, SF_ERR_DTYPE, "int32");
  wrong = centroids, wrong.strides[1] = 3;
  CHECK_FAILS(sf_kmeans_assign(&data, &wrong, &labels, NULL, &err), err, SF_ERR_SHAPE,
              "contiguous");
  wrong = labels, wrong.data = NULL;
  CHECK_FAILS(sf_kmeans_assign(&data, &centroids, &wrong, NULL, &err), err, SF_ERR_INVALID,
              "no memory");
  data.metric = SF_KMEANS_COSINE;
  CHECK_FAILS(sf_kmeans_seed(&data, 0, &centroids, &err), err, SF_ERR_INVALID, "Euclidean");
}

int main(void) {
  make_points();
  test_every_call();
  test_refusals();
  setenv("SHAPEFUSE_TARGET", "cuda-emulated", 1);
  test_every_call();
  return check_status();
}
