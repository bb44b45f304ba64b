/* schedule.h: how a kernel's work is laid over loops, threads and memories.
 *
 * A stage is something that is computed in a loop nest of its own: a store, a reduction or a cached
 * term. Every other term is recomputed where it is used. Axes are interned, so two stages that were
 * transformed alike hold the very same axes, and a parallel type belongs to that shared loop. */
#ifndef SF_SCHEDULE_H
#define SF_SCHEDULE_H

#include "kernel/classes/classes.h"
#include "sym/sym.h"

enum { SF_MAX_LOOPS = SF_MAX_AXES + 8 };

typedef enum {
  SF_SERIAL,
  SF_UNROLL,
  SF_VECTOR, /* the innermost loop only */
  SF_BLOCK,  /* the outermost loops only; all of them share one flat grid */
  SF_THREAD_X,
  SF_THREAD_Y,
  SF_THREAD_Z,
  SF_CLUSTER
} sf_parallel;

typedef enum {
  SF_AXIS_ROOT,
  SF_AXIS_OUTER, /* of a split of `parent`; the inner half is the next axis */
  SF_AXIS_INNER,
  SF_AXIS_MERGED,  /* `parent` outside `other` */
  SF_AXIS_RUN,     /* of merged `parent`: the part that one round of inner half `other` covers */
  SF_AXIS_ALIGNED, /* `parent`, shifted so that the class's anchor is aligned */
} sf_axis_origin;

typedef struct {
  sf_axis_origin origin;
  int parent, other; /* aligned: `other` is the axis that stands for the outer role, or -1 */
  sf_sym extent;
  sf_parallel parallel;
  uint32_t roots; /* the geometry's dimensions that it comes from */
  bool is_trimmed;
  bool is_single; /* an outer half that sf_fit left out of the loops */
  int least;      /* of a fitted loop: the extent that it stands for is at least this */
} sf_axis;

/* Loops, outermost first. In the primitives, a negative position counts from the end. */
typedef struct {
  int count;
  int axes[SF_MAX_LOOPS];
} sf_nest;

typedef enum { SF_LOCAL, SF_SHARED, SF_GLOBAL } sf_memory;

typedef struct {
  enum { SF_STAGE_STORE, SF_STAGE_CACHE, SF_STAGE_REDUCE, SF_STAGE_DROPPED } kind;
  int term;    /* a store's position in the kernel, otherwise the term computed */
  int reducer; /* of a reduction: its term's own, or one that also finds others */
  int partial; /* the stage whose results this one combines, or -1 */
  int source;  /* the cache that this one takes its value from, or -1 */
  sf_nest nest;
  sf_nest layout; /* of a shared cache, if that is not its loops */
  uint32_t roots;
  uint32_t reduced_roots;
  sf_nest unreduced; /* loops over reduced roots that are left to a later stage */
  int at;            /* its storage holds one iteration of this many outer loops */
  sf_memory memory;
  bool is_pipelined;
  bool is_outgoing; /* a cache that only a store reads */
  sf_sym ahead;     /* null, or see sf_prefetch */
  int ahead_dimension;
  bool prefetches_loads, prefetches_stores;
} sf_stage;

typedef struct {
  sf_sym size, most;
} sf_limit;

/* The stages in the order in which they run. */
typedef struct {
  int stage;
  int shared_loops; /* with the step before */
  bool starts_launch;
} sf_step;

typedef struct {
  sf_step *steps;
  int count;
} sf_order;

typedef struct {
  sf_arena *arena;
  sf_env *env; /* symbol i is the extent of dimension i; the next is the number of CPU workers */
  sf_sym workers;
  const sf_kernel *kernel;
  const sf_machine *machine;
  const sf_class *class;
  SF_LIST(sf_axis) axes;
  SF_LIST(sf_stage) stages;
  SF_LIST(sf_limit) limits; /* what the class promised, tested again at every launch */
  int *providers;           /* for each term, the stage that its users read, or -1 */
  uint32_t *term_roots;
  int most_threads;     /* bounds a block whose size is known only at run time */
  int resident_threads; /* how many should fit a multiprocessor, which caps their registers */
  sf_order order;       /* if the scheduler has settled that too */
  const char *notes;    /* comments for the source, or NULL */
  sf_error error;       /* the first illegal request */
} sf_schedule;

/* One stage for each store and reduction, each with a serial loop for every dimension. */
void sf_schedule_start(sf_schedule *s, sf_arena *arena, sf_env *env, const sf_kernel *kernel,
                       const sf_machine *machine, const sf_class *class);

static inline sf_axis *sf_axis_of(const sf_schedule *s, int axis) { return &s->axes.items[axis]; }
static inline sf_stage *sf_stage_of(const sf_schedule *s, int stage) {
  return &s->stages.items[stage];
}
sf_sym sf_extent(const sf_schedule *s, const sf_nest *nest, int position);
uint32_t sf_role_roots(const sf_schedule *s, sf_role role);
sf_nest sf_root_nest(uint32_t roots);
/* -1 if the nest has no such loop. */
int sf_position_of(const sf_nest *nest, int axis);
static inline bool sf_nest_has(const sf_nest *nest, int axis) {
  return sf_position_of(nest, axis) >= 0;
}
int sf_leading_blocks(const sf_schedule *s, const sf_nest *nest);
bool sf_same_nest(const sf_nest *a, const sf_nest *b);
bool sf_reduces_over(const sf_schedule *s, const sf_stage *stage, int axis);
/* The position of a stage's outermost reduction loop. */
int sf_first_reduced(const sf_schedule *s, const sf_stage *stage);

/* The primitives on loops. */

/* n becomes [ceil(n / factor), factor]. */
void sf_split(sf_schedule *s, sf_nest *nest, int position, sf_sym factor);
/* n becomes [at most `parts`, ceil(n / parts)]. */
void sf_divide(sf_schedule *s, sf_nest *nest, int position, sf_sym parts);
/* n, which the class keeps from `least` to `most`, becomes the constant `most`. */
void sf_fit(sf_schedule *s, sf_nest *nest, int position, int least, int most);
/* n becomes a loop of its own over the same range, which can have another parallel type. */
void sf_alias(sf_schedule *s, sf_nest *nest, int position);
/* Joins `count` neighbours. */
void sf_merge(sf_schedule *s, sf_nest *nest, int position, int count);
/* Joins the inner half of a split with the next loop. An access that walks the whole of both in
 * equal steps then needs no division. */
void sf_flatten(sf_schedule *s, sf_nest *nest, int position);
/* Lets each of a GPU's threads leave a serial loop at the domain's edge. No reduction may finish
 * inside it. */
void sf_trim(sf_schedule *s, const sf_nest *nest, int position);
void sf_move(sf_nest *nest, int from, int to);
void sf_parallelize(sf_schedule *s, const sf_nest *nest, int position, sf_parallel type);
/* Shifts a loop, row by row, to the anchor's alignment. If `row` is not -1, that axis of the outer
 * role alone decides the shift. */
void sf_align(sf_schedule *s, sf_nest *nest, int position, int row);

/* The primitives on stages. */

/* Gives a stage those of the reference's loops that run over its own dimensions. */
void sf_transform_like(sf_schedule *s, int stage, const sf_nest *reference);
void sf_compute_at(sf_schedule *s, int stage, int position);
/* Returns a new stage, from which every user of the term now reads it. It copies the term's earlier
 * cache, if there is one. */
int sf_cache(sf_schedule *s, int term, sf_memory memory);
/* Returns a new stage, which computes a store's values into shared memory. Both run last. */
int sf_cache_store(sf_schedule *s, int store);
/* Leaves the reduction loops in `left` to a new stage, which it returns. With SF_GLOBAL that stage
 * starts from plain loops over the partial results, in a launch of its own. */
int sf_rfactor(sf_schedule *s, int stage, const sf_nest *left, sf_memory memory);
/* Fills a local cache one iteration early, in the serial loop just outside its position. Only a
 * plain load can be: any other term would read its operands of the wrong iteration. */
void sf_pipeline(sf_schedule *s, int stage);
/* Makes a CPU's stage ask the cache for the contiguous accesses further along a dimension. */
void sf_prefetch(sf_schedule *s, int stage, int dimension, sf_sym distance);
/* The same, with one stage asking for the loads and another for the stores. */
void sf_prefetch_apart(sf_schedule *s, int for_loads, int for_stores, int dimension,
                       sf_sym distance);
/* Makes each sum(exp(x - max(x))) find its maximum in the same pass. */
void sf_fold_softmax(sf_schedule *s);
/* Makes each sum((x - mean(x))^2) run in the same pass as its mean. */
void sf_fold_variance(sf_schedule *s);

/* The axes that index a stage's shared or global storage, outermost first. */
sf_nest sf_storage_axes(const sf_schedule *s, const sf_stage *stage);

/* Marks the stages that one stage reads, in an array with a place for each. */
void sf_stage_reads(const sf_schedule *s, int id, bool *out_reads);

/* Orders the stages, fuses their loops as far as is legal, and refuses an illegal schedule. */
sf_status sf_order_stages(sf_schedule *s, sf_order *out_order, sf_error *err);

void sf_print_loops(sf_text *text, const sf_schedule *s, const sf_order *order);
sf_status sf_verify_schedule(const sf_schedule *s, const sf_order *order, sf_error *err);

#endif
