/* schedule.h: how a kernel's work is laid over loops, threads and memories.
 *
 * A stage is something that is computed in a loop nest of its own: a store, a reduction or a cached
 * term. Every other term is recomputed where it is used. Axes are interned, so two stages that were
 * transformed alike hold the very same axes, and a parallel type belongs to that shared loop.
 *
 * Axes and stages change only through sf_apply_primitive, which keeps the list of the primitives
 * that made them. Automatic schedulers write that list through record.h, and users through the
 * public API. */
#ifndef SF_SCHEDULE_H
#define SF_SCHEDULE_H

#include "kernel/classes/classes.h"
#include "schedule/axes.h"
#include "schedule/list.h"
#include "sym/sym.h"

enum { SF_MOST_BLOCK_THREADS = 1024, SF_MOST_THREADS_Z = 64, SF_LONGEST_UNROLL = 64 };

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

/* A condition on a call's extents. */
typedef struct {
  sf_sym holds;
  const char *message; /* may be NULL; each {} stands for the next value */
  sf_sym values[4];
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
  SF_LIST(sf_primitive) primitives; /* whose loops and stages are positions in the next two */
  SF_LIST(sf_axis) axes;
  SF_LIST(sf_stage) stages;
  SF_LIST(sf_limit) limits; /* what the class promised, tested again at every launch */
  int *providers;           /* for each term, the stage that its users read, or -1 */
  uint32_t *term_roots;
  int most_threads;     /* bounds a block whose size is known only at run time */
  int resident_threads; /* how many should fit a multiprocessor, which caps their registers */
  bool is_arranged;     /* see sf_arrange_stages */
  const char *name;     /* that the kernel's starts with */
  const char *comments; /* for the source */
  sf_error error;       /* the first illegal request */
} sf_schedule;

/* A failure of the sizes comes first, since it makes later requests look illegal. */
static inline sf_status sf_schedule_outcome(const sf_schedule *s, sf_error *err) {
  SF_TRY(sf_env_status(s->env, err));
  return s->error.status ? sf_fail(err, s->error.status, "%s", s->error.message) : SF_OK;
}

/* One stage for each store and reduction, each with a serial loop for every dimension. */
void sf_schedule_start(sf_schedule *s, sf_arena *arena, sf_env *env, const sf_kernel *kernel,
                       const sf_machine *machine, const sf_class *class);

/* Applies and records a primitive, whose text must last. Fills in its results, and returns the
 * first. After an error it changes nothing more. */
int sf_apply_primitive(sf_schedule *s, sf_primitive *primitive);
/* The same for all of a list's primitives that are for this kernel of a program. */
void sf_apply_list(sf_schedule *s, const sf_primitive_list *list, int kernel);
/* The class that those primitives assume. */
sf_status sf_stated_class(const sf_primitive_list *list, int number, const sf_kernel *kernel,
                          const sf_machine *machine, sf_class *out_class, sf_error *err);
/* The primitives so far, as sf_read_primitives reads them, for this kernel of a program. */
const char *sf_schedule_text(const sf_schedule *s, int kernel);
void sf_add_limit(sf_schedule *s, sf_limit limit);
/* A {} in the message stands for the size. */
void sf_limit_size(sf_schedule *s, sf_sym size, int64_t most, const char *message);

static inline sf_axis *sf_axis_of(const sf_schedule *s, int axis) { return &s->axes.items[axis]; }
static inline sf_stage *sf_stage_of(const sf_schedule *s, int stage) {
  return &s->stages.items[stage];
}
static inline sf_dtype sf_counter_type(const sf_schedule *s) {
  return s->class->is_wide || !s->machine->is_cuda ? SF_INT64 : SF_INT32;
}
sf_sym sf_extent(const sf_schedule *s, const sf_nest *nest, int position);
static inline uint32_t sf_level_roots(const sf_schedule *s, sf_levels level) {
  return sf_level_dimensions(s->class, level);
}
/* Those of a nest's loops that run over any of these dimensions. */
sf_nest sf_loops_over(const sf_schedule *s, const sf_nest *nest, uint32_t roots);
/* Whether no serial or unrolled loop lies inside this one. */
bool sf_is_last_counted(const sf_schedule *s, const sf_nest *nest, int position);
/* Whether an axis is the row-major index over neighbouring dimensions. */
bool sf_is_row_major(const sf_schedule *s, int id);
/* Whether it merges the last of the outer dimensions with the last of all: see sf_wraps. */
bool sf_is_wrapped(const sf_schedule *s, int id);
int sf_leading_blocks(const sf_schedule *s, const sf_nest *nest);
bool sf_reduces_over(const sf_schedule *s, const sf_stage *stage, int axis);
/* Whether a stage has a loop over both reduced and kept dimensions. */
bool sf_joins_rows(const sf_schedule *s, const sf_stage *stage);
/* Whether a reduction's vectors run on from row to row, and yet each lane stays with one column. */
static inline bool sf_keeps_columns(const sf_schedule *s, const sf_stage *stage) {
  return !s->kernel->is_scan && sf_joins_rows(s, stage);
}
/* The position of a stage's outermost reduction loop. */
int sf_first_reduced(const sf_schedule *s, const sf_stage *stage);

/* The axes that index a stage's shared or global storage, outermost first. */
sf_nest sf_storage_axes(const sf_schedule *s, const sf_stage *stage);

/* Whether it is a global cache of what follows from reductions. The stages that run beside it, over
 * the kept level, work its term out for themselves. */
bool sf_is_for_later_launches(const sf_schedule *s, const sf_stage *stage);

/* Marks the stages that one stage reads, in an array with a place for each. */
void sf_stage_reads(const sf_schedule *s, int id, bool *out_reads);

/* Whether a stage needs a term, and does not get it by way of another stage's results. */
bool sf_stage_needs(const sf_schedule *s, int id, int term);

/* Orders the stages, fuses their loops as far as is legal, and refuses an illegal schedule. */
sf_status sf_order_stages(sf_schedule *s, sf_order *out_order, sf_error *err);

void sf_print_loops(sf_text *text, const sf_schedule *s, const sf_order *order);
sf_status sf_verify_schedule(const sf_schedule *s, const sf_order *order, sf_error *err);

/* arrange.c */

enum { SF_MOST_CACHE_SLOTS = 256, SF_MOST_REDUCTION_SLOTS = 64 };

/* Another order, for any loops that cover their stages: each stage stands just before its reader. A
 * cache that its readers could not reach is dropped, so that they compute its term again, and such
 * a reduction goes through global memory to a later launch. */
sf_order sf_arrange_stages(sf_schedule *s);
/* The stage that ends a reduction across blocks, if it is this one or this one stores what it
 * found; otherwise -1. */
int sf_finish_of(const sf_schedule *s, int id);
/* Whether the reader's thread, and lane, is the one that computed what it reads. */
bool sf_reaches_registers(const sf_schedule *s, const sf_stage *stage, const sf_stage *reader);
/* A set with bit 1 << type for each. */
unsigned sf_parallel_types(const sf_schedule *s, const sf_nest *nest);

/* legality.c */

/* Refuses an ordered schedule that the lowering could turn into a wrong result, and adds the limits
 * that depend on a call. The automatic schedulers keep these rules by construction, which only
 * tests verify. */
sf_status sf_check_legality(sf_schedule *s, const sf_order *order, sf_error *err);
/* Such as "store 0", for errors. */
const char *sf_stage_name(const sf_schedule *s, const sf_stage *stage);

#endif
