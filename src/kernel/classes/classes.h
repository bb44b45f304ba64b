/* classes.h: which scheduler takes a call, and the class that it boils the call's numbers down to.
 *
 * This runs on every launch, so it allocates nothing and needs no compiler. The other half of each
 * scheduler, which writes a schedule from the class alone, is in schedule/auto. */
#ifndef SF_CLASSES_H
#define SF_CLASSES_H

#include "kernel/geometry.h"

/* In the order in which they are asked.
 *  id           stem         name in a kernel's */
#define SF_SCHEDULERS(X)                                                                           \
  X(USER, user, "user")                                                                            \
  X(NESTED, nested, "nested")                                                                      \
  X(SCAN, scan, "scan")                                                                            \
  X(TRANSPOSE, transpose, "transpose")                                                             \
  X(POINTWISE, pointwise, "pointwise")                                                             \
  X(CPU_ROWS, cpu_rows, "rows")                                                                    \
  X(NARROW_ROWS, narrow_rows, "narrow_rows")                                                       \
  X(ROWS, rows, "rows")                                                                            \
  X(LONG_ROWS, long_rows, "long_rows")                                                             \
  X(COLUMNS, columns, "columns")                                                                   \
  X(SPLIT, split, "split")

/* Epilogues and prologues are not asked about: see tiles.h. */
#define SF_ALL_SCHEDULERS(X)                                                                       \
  SF_SCHEDULERS(X) X(TILES, tiles, "matmul") X(PROLOGUE, prologue, "prologue")

#define SF_SCHEDULER_ID(id, stem, name) SF_SCHEDULER_##id,
enum { SF_ALL_SCHEDULERS(SF_SCHEDULER_ID) };

/* Each returns false, with the class unchanged, to leave the call to the next. */
#define SF_DECLARE_CLASSIFIER(id, stem, name)                                                      \
  bool sf_classify_##stem(sf_geometry *g, sf_class *class);
SF_SCHEDULERS(SF_DECLARE_CLASSIFIER)

void sf_classify(sf_geometry *geometry, sf_class *out_class);
/* The same, without asking the schedulers before this one. */
void sf_classify_from(int scheduler, sf_geometry *geometry, sf_class *out_class);
const char *sf_scheduler_name(const sf_class *class);

/* The class that is right for every call, and the dimensions that its variant takes. */
void sf_general_class(const sf_kernel *kernel, const sf_machine *machine, sf_class *out_class);
void sf_arrange_generally(sf_geometry *geometry);

/* What the schedulers share. */

enum { SF_WARP = 32, SF_BLOCK_THREADS = 256 };
/* The vectors in a CPU's innermost loop: enough to stream, few enough to sum without drift. */
enum { SF_CPU_RUN = 256 };

int sf_power_of_two_from(int64_t value);
/* Whether a CPU would do this much work faster on several threads. */
bool sf_is_worth_threads(const sf_geometry *geometry);

/* The terms that are best kept from one pass over a row for the later ones. */
typedef struct {
  int terms[SF_MAX_FORMS];
  int count, bytes; /* of one element of each */
} sf_held;

void sf_find_held(const sf_kernel *kernel, bool spares_work, sf_held *out_held);
/* The term that one was cast from with no loss of bytes, or itself. */
int sf_before_widening(const sf_kernel *kernel, int id);
bool sf_holds_only_loads(const sf_kernel *kernel, const sf_held *held);

/* Each scheduler's modes, and what both of its halves rely on. */

/* nested.c. The mode is a set: whether the nested level is summed in runs, which levels blocks
 * share, and whether a thread has SF_SUMS_TOGETHER nested sums in hand at once. A GPU wants
 * SF_NESTED_BLOCKS for each multiprocessor, which is a few waves of them. */
enum { SF_LONG_NESTED = 1, SF_SHARES_REDUCED = 2, SF_SHARES_NESTED = 4, SF_SUMS_SEVERAL = 8 };
enum {
  SF_SUMS_TOGETHER = 4,
  SF_NESTED_THREADS = 128,
  SF_NESTED_BLOCKS = 32,
  SF_BLOCKS_PER_WORKER = 4,
  SF_TILE_RESULTS = 64
};

/* scan.c. The class's `team` is the warps that share a row. */
enum { SF_BY_THREAD, SF_BY_WARP, SF_ROWS_BY_WARP };

/* transpose.c. A side that is short, and whose runs lie end to end, is a tile's whole width. */
enum { SF_SQUARE_TILES, SF_FLAT_TILES, SF_WHOLE_TILES };
enum { SF_TILE_SIDE = 64 };

/* pointwise.c. A GPU's vectors run over the flat index, or within each row where that keeps more
 * loads wide. Where places are costly to work out and the same in every plane, a thread on either
 * machine keeps its place and goes through the planes. A CPU has a group of small ones in its
 * cache. Where loads repeat one another from row to row, a GPU's thread slides down its column.
 * Of many peeled rows, it takes several that are in phase. */
enum { SF_FLAT, SF_BY_ROW, SF_BY_PLANE, SF_BY_SMALL_PLANE, SF_SLIDING, SF_BY_PHASE };

/* cpu_rows.c: whether a row is at most SF_CPU_RUN vectors of one dimension, and if not, whether
 * rows take turns in memory. */
enum { SF_ONE_RUN, SF_MANY_RUNS, SF_INTERLEAVED_RUNS };

/* narrow_rows.c */
enum { SF_FLAT_TILE_THREADS = 128, SF_FLAT_TILE_BYTES = 32 << 10 };
/* The bytes of one element of every tile. */
int sf_tiled_bytes(const sf_kernel *kernel, const sf_class *class);
/* The fewest elements of a row in this class, for the first thread of its team. */
int sf_fewest_elements(const sf_class *class);

/* rows.c */
enum { SF_IN_WARP, SF_IN_BLOCK };
static inline bool sf_also_reduces_columns(const sf_kernel *kernel) {
  return kernel->reduces & SF_KEPT;
}
/* Whether there are several passes over a row, and yet one read of it would do. With no stores to
 * wait for, such a kernel is bound by its instructions. */
bool sf_folds_whole(const sf_kernel *kernel);
/* Whether it only reads, and finds just a maximum in its first pass. That needs no wider values, so
 * a row takes no more registers than its loads do. */
bool sf_stays_packed(const sf_kernel *kernel);
/* Whether a load is out of phase with the peeling. */
bool sf_shifts_loads(const sf_kernel *kernel, const sf_class *class);
int sf_most_row_threads(const sf_kernel *kernel);

/* long_rows.c. Five blocks that stage this many bytes share a multiprocessor, so that some load
 * while others compute. */
enum { SF_STAGED_ROWS, SF_STREAMED_ROWS };
enum { SF_STAGED_BYTES = 44 << 10, SF_FEW_WARPS = 4, SF_MANY_WARPS = 8 };
/* How many a GPU's thread loads at once, to keep enough bytes in flight. */
int sf_vectors_of_step(const sf_kernel *kernel, const sf_class *class);
/* Vectors along each row; or along each run of a row, where those start at odd addresses. */
void sf_choose_row_vectors(const sf_geometry *geometry, sf_class *class);
static inline bool sf_peels_each_run(const sf_class *class) {
  return class->is_peeled &&
         !sf_is_linear(&class->forms[class->anchor], class->first_inner, class->count - 1);
}

/* columns.c */
enum {
  SF_STREAMED_COLUMNS,
  SF_HELD_COLUMNS,
  SF_SHORT_COLUMNS,
  SF_STAGED_COLUMNS,
  SF_CLUSTERED_COLUMNS,
  SF_WRAPPED_COLUMNS
};
enum { SF_SHORT_COLUMN = 8 }; /* more rows could evict one another from a CPU's first cache */
enum {
  SF_SNUG_COLUMN = 8
}; /* from this many held rows, three quarters of a power of two is a class */
enum {
  SF_COLUMN_THREADS = 1024,
  SF_SLAB_BYTES = 48 << 10
}; /* resident on a multiprocessor; of a block */
/* A wrapped slab's block has a thread for each vector of a few rows. Combining their results costs
 * as much as many steps, so each thread takes plenty. */
enum { SF_FEWEST_WRAPPED_THREADS = 100, SF_MOST_WRAPPED_THREADS = 512 };
static inline int64_t sf_wrapped_steps(const sf_held *held) { return sf_ceildiv(20, held->count); }
/* The most that a block takes. Peeled ones need room to shift. */
static inline int sf_block_columns(const sf_class *class) {
  return (class->lanes << class->team) - (class->is_peeled ? class->lanes - 1 : 0);
}

/* The class of a reduction across memory that blocks share. */
void sf_split_columns(const sf_geometry *geometry, sf_class *class);

/* split.c. On a GPU the mode is a set: whether each column has few partial results, whether a
 * block's threads across are just the vectors of the last dimension, and whether the vectors of a
 * pass that only stores run on from one odd row to the next. */
enum { SF_FEW_PARTS = 1, SF_WHOLE_ROWS = 2, SF_WRAPPED_STORES = 4 };
/* Whether a later pass can take a peeled class's rows end to end: see sf_wraps. If so, says that in
 * the class. */
bool sf_try_wrapping(const sf_geometry *geometry, sf_class *class);

#endif
