/* Finds five blobs of points: k-means++ for a start, and then Lloyd's algorithm. */
#include "example.h"

enum { POINTS = 20000, FEATURES = 16, CLUSTERS = 5 };

int main(int argc, char **argv) {
  sf_device device = chosen_device(argc, argv);
  sf_tensor points =
      allocated((sf_tensor){.dtype = SF_FLOAT32, .rank = 3, .sizes = {1, POINTS, FEATURES}});
  for (int i = 0; i < POINTS * FEATURES; i++)
    ((float *)points.data)[i] = (float)(10 * (i / FEATURES % CLUSTERS)) + noise();

  /* The work is done where the centroids are. The points may stay on the host. */
  sf_tensor start = allocated((sf_tensor){
      .dtype = SF_FLOAT32, .device = device, .rank = 3, .sizes = {1, CLUSTERS, FEATURES}});
  sf_tensor centroids = allocated(start);
  sf_tensor labels =
      allocated((sf_tensor){.dtype = SF_INT32, .device = device, .rank = 2, .sizes = {1, POINTS}});
  sf_kmeans_data data = {.points = &points};
  sf_kmeans_stop stop = {.rules = SF_KMEANS_SKLEARN, .max_iterations = 100};
  int64_t iterations;
  double inertia;
  must(sf_kmeans_seed(&data, 0, &start, &err));
  must(sf_kmeans_fit(&data, &stop, &start, &centroids, &labels, &iterations, &inertia, &err));

  sf_tensor found = copied_to(cpu, labels);
  const int32_t *label = found.data;
  int strays = 0;
  for (int i = 0; i < POINTS; i++)
    for (int blob = 0; blob < CLUSTERS; blob++)
      strays += (label[i] == label[blob]) != (i % CLUSTERS == blob);
  printf("%d iterations, inertia %.1f, %d points astray\n", (int)iterations, inertia, strays);

  sf_release(&found);
  sf_release(&labels);
  sf_release(&centroids);
  sf_release(&start);
  sf_release(&points);
  return strays != 0;
}
