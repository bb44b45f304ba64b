/* kmeans_params.h: what the host and the k-means kernels share. Both compile this file. */
#ifndef SF_KMEANS_PARAMS_H
#define SF_KMEANS_PARAMS_H

enum {
  KM_THREADS = 256, /* in a CUDA block, unless a kernel says otherwise */
  KM_RECHECK_THREADS = 512,
  KM_SORT_POINTS = 4096, /* to a block of the counting sort */
  KM_PLAIN_TILE = 64,    /* points, and centroids, to a block of the plain assignment */
  KM_PLAIN_SLICE = 16,   /* features that it holds in shared memory */
  KM_BINS = 4096,        /* the most clusters that the sort counts in shared memory */
  KM_RUN = 256,          /* points in a partial sum of the inertia */
  KM_TRIALS = 16,        /* centroids that are measured against a point at once */
  KM_BUCKETS = 1024      /* that the seeding hashes points into */
};

enum {
  KM_BAD_POINTS = 1,
  KM_BAD_CENTROIDS = 2,
  KM_BAD_WEIGHTS = 4,
  KM_BAD_LABELS = 8,
  KM_TOO_LARGE = 16,      /* squares overflow even in float64 */
  KM_NEEDS_DOUBLE = 32,   /* squares overflow or vanish in float32 */
  KM_OFF_CENTRE = 64,     /* some feature has an origin other than zero */
  KM_TOO_SMALL = 128,     /* all squares vanish even in float64 */
  KM_WEIGHTS_APART = 256, /* no one scale holds the lightest and the heaviest in float64 */
  KM_NEEDS_BANDS = 512,   /* the usual limbs do not reach the smallest terms */
  KM_MAY_UNDERFLOW = 1024 /* some squares may vanish */
};

/* Words in one limb of a cluster's sum: the features in eights, the weight, and padding. */
#define KM_COLUMNS(dims) (((dims) + 7) / 8 * 8 + 4)

/* An eighth of the centroids count as movers. */
#define KM_MOVER_TILES(clusters, tile) (((clusters) / 8 + (tile)) / (tile))

enum { KM_RUNNING, KM_WITHIN_TOLERANCE, KM_SETTLED };

/* Progress, kept on the device. Once `stopped` is set, the kernels of an iteration do nothing. */
typedef struct {
  long long doubts;  /* points that await a recheck */
  long long entries; /* of the counting sort */
  long long stopped, iterations, moved;
  long long longest; /* the bits of the longest squared move so far in this iteration */
  double shift;
  long long flags, bands;
} km_state;

/* Ordered keys of one problem's largest weight, and of minus its least weight and least size of a
 * value, zeros aside. */
typedef struct {
  long long heaviest, lightest, smallest;
} km_extremes;

/* Powers of two that bring one problem's values into range, and its last moves. */
typedef struct {
  double point_scale, centroid_scale; /* for float32 that is split into two float16 */
  double weight_scale;                /* to fixed point */
  double weight_factor;               /* of every weight, in banded sums */
  double diameter;                    /* no squared distance is larger */
  double other_move;                  /* the longest of a centroid that is not a mover */
  long long mover_tiles;
} km_frame;

/* A point that joins a cluster, or with the top bit of `point` leaves it. */
typedef struct __attribute__((aligned(8))) {
  unsigned point, cluster;
} km_entry;

/* One step of k-means++. What ranks combine is in integers. */
typedef struct {
  long long buckets[KM_BUCKETS];   /* the fixed-point mass in each */
  long long tickets[KM_TRIALS];    /* a random key above a point's number */
  long long potentials[KM_TRIALS]; /* in fixed point */
  long long largest[KM_TRIALS];    /* the bits of the largest share of each */
  long long drawn[KM_TRIALS];      /* the bucket of each trial */
  long long winner, has_potential;
  double scale; /* of a weighted squared distance, to fixed point */
} km_seeding;

/* The argument of every kernel. Arrays with an entry for each point start at the window's first. */
typedef struct {
  long long items, items_per_block;
  long long problems, points, dims, clusters;

  const void *x;
  long long problem_stride, point_stride, feature_stride;
  long long first_point, all_points; /* over all windows and ranks */
  long long window_start;            /* among this rank's points */
  const double *weights;
  double *inverse_norms, *distances;
  int *labels, *previous;

  const void *centroids;
  void *next_centroids;
  void *packed;   /* the centroids as the assignment reads them */
  double *shifts; /* squared */

  /* For kmeans_cpu_bounds.h. The bounds are reals, for all windows, and hold if `screening`. */
  void *lower_bounds, *packed_movers;
  int *movers;
  long long screening;

  /* Ordered keys of each feature's maximum and negated minimum. */
  long long *ranges, *centroid_ranges;
  km_extremes *extremes;
  km_frame *frames;
  void *origins;         /* (B, pitch) elements */
  double *scales;        /* (B, pitch), to fixed point */
  long long pitch;       /* D, rounded up past any kernel's padding */
  long long limb_bits;   /* of one term of a fixed-point sum */
  long long bands, band; /* of a sum, and the one being added to */
  long long *sums;       /* this rank's; the last counts moved points */
  long long *totals;     /* over all ranks */
  long long sums_count;  /* without that last */

  km_state *state;
  long long *doubts;
  unsigned *counts;
  long long *cursors;
  km_entry *entries;

  long long step, steps, trials, value; /* small arguments, named by the kernels that use them */
  double tolerance;
  km_seeding *seeding;
  void *columns;         /* (groups, pitch, KM_TRIALS) reals: centroids or trials, transposed */
  void *trial_distances; /* (trials, N) reals, for all windows */
  void *out;
} km_params;

#endif
