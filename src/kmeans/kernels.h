/* kernels.h: the k-means kernels, specialised by class and built on first use. */
#ifndef SF_KMEANS_KERNELS_H
#define SF_KMEANS_KERNELS_H

#include "device/target.h"
#include "kmeans/prelude/kmeans_params.h"

/* How labels are found. */
typedef enum { KM_VECTOR, KM_PLAIN, KM_MMA, KM_WGMMA } km_method;

/* All that a kernel's source depends on. It has no padding, and is compared byte by byte. */
typedef struct {
  int dtype;
  int dims;                          /* 0 on a CPU, where D is an argument */
  int alignment, centroid_alignment; /* of every row, in bytes; 0 for none, or strided features */
  int metric, weighted;
  int in_double, centred, banded;
  int tile; /* centroids that the tensor cores take at once, if there are that many */
} km_class;

/* What follows from a class on a machine. */
typedef struct {
  km_method method;
  int limbs;
  int tile, chunk;  /* centroids and features in a stage */
  int block_points; /* to a block, or on a CPU to a panel */
  int warpgroups, stages;
  int slots; /* chunks of wide points on their way */
  int64_t stage_bytes;
  int split, onchip_threads; /* the lanes to a point, and threads to a problem, on chip */
} km_geometry;

/* A kernel's items are threads, teams or whole blocks. On a CPU, its cost says how many of them
 * make up a block: an item touches one value, one row, or a great deal.
 *  name                module   shape  cost */
#define KM_KERNELS(X)                                                                              \
  X(fill, CORE, ITEM, VALUE)                                                                       \
  X(relabel, CORE, ITEM, VALUE)                                                                    \
  X(copy_words, CORE, ITEM, VALUE)                                                                 \
  X(copy_centroids, CORE, ITEM, VALUE)                                                             \
  X(survey, CORE, BLOCK, MUCH)                                                                     \
  X(survey_weights, CORE, ITEM, VALUE)                                                             \
  X(invert_norms, CORE, ITEM, ROW)                                                                 \
  X(choose_frame, CORE, TEAM, ROW)                                                                 \
  X(begin, CORE, TEAM, ROW)                                                                        \
  X(count_moves, CORE, BLOCK, MUCH)                                                                \
  X(place_clusters, CORE, TEAM, VALUE)                                                             \
  X(sort_moves, CORE, BLOCK, MUCH)                                                                 \
  X(sum_moves, CORE, BLOCK, MUCH)                                                                  \
  X(export_masses, CORE, ITEM, VALUE)                                                              \
  X(export_sums, CORE, ITEM, VALUE)                                                                \
  X(finish, CORE, TEAM, ROW)                                                                       \
  X(decide, CORE, TEAM, VALUE)                                                                     \
  X(pack, ASSIGN, TEAM, ROW)                                                                       \
  X(choose_movers, ASSIGN, TEAM, MUCH)                                                             \
  X(assign, ASSIGN, BLOCK, MUCH)                                                                   \
  X(recheck, ASSIGN, BLOCK, MUCH)                                                                  \
  X(iterate, ONCHIP, BLOCK, MUCH)                                                                  \
  X(measure, MEASURE, ITEM, ROW)                                                                   \
  X(add_runs, MEASURE, ITEM, MUCH)                                                                 \
  X(transpose_centroids, MEASURE, ITEM, VALUE)                                                     \
  X(measure_all, MEASURE, ITEM, ROW)                                                               \
  X(seed_hash, MEASURE, ITEM, ROW)                                                                 \
  X(seed_weigh, MEASURE, ITEM, SERIAL)                                                             \
  X(seed_draw, MEASURE, ITEM, VALUE)                                                               \
  X(seed_race, MEASURE, ITEM, VALUE)                                                               \
  X(seed_fetch, MEASURE, ITEM, VALUE)                                                              \
  X(seed_try, MEASURE, TEAM, MUCH)                                                                 \
  X(seed_keep, MEASURE, TEAM, VALUE)                                                               \
  X(choose_bands, RANGE, TEAM, ROW)                                                                \
  X(relabel_underflows, RANGE, ITEM, ROW)                                                          \
  X(stage, STAGE, ITEM, ROW)

#define KM_KERNEL_ENUM(name, ...) KM_##name,
typedef enum { KM_KERNELS(KM_KERNEL_ENUM) KM_KERNEL_COUNT } km_kernel;

/* One class on one machine. It lives as long as the process. */
typedef struct km_kernels {
  const sf_machine *machine;
  km_class class;
  km_geometry geometry;
  _Atomic(sf_function *) functions[KM_KERNEL_COUNT];
  struct km_kernels *next;
} km_kernels;

sf_status sf_km_find_kernels(const sf_machine *machine, const km_class *class,
                             km_kernels **out_kernels, sf_error *err);

/* Runs `items` of a kernel, building its module if need be. */
sf_status sf_km_launch(km_kernels *kernels, km_kernel kernel, void *stream, const km_params *params,
                       int64_t items, sf_error *err);

/* The shared memory that one problem takes on chip. */
int64_t sf_km_onchip_bytes(const km_params *params, sf_dtype dtype);

#endif
