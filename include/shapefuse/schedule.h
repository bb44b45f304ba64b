/* schedule.h: saying how a graph's work is laid over loops, threads and memories.
 *
 * A kernel's schedule is a list of primitives. Record them directly, or give loops to the graph's
 * tensors, which become primitives once the graph is fused. One schedule does not do both.
 *
 * A tensor starts with one serial loop for each of its axes, and a reduction with one for each axis
 * of its operand. A schedule never changes a result but for the order in which a reduction rounds.
 * What is illegal fails with SF_ERR_SCHEDULE, naming the tensor and the loop: at the call, in
 * sf_compile_scheduled or, if it depends on the arguments, in sf_run. A call that fails changes
 * nothing. Negative loop numbers count from the end. docs/scheduling.md is a tutorial. */
#ifndef SHAPEFUSE_SCHEDULE_H
#define SHAPEFUSE_SCHEDULE_H

#include "shapefuse/primitives.h"
#include "shapefuse/program.h"

#define SF_MAX_TENSOR_LOOPS 24

typedef struct sf_sched sf_sched;
typedef struct {
  uint32_t id;
} sf_sched_tensor;

/* A CPU runs grid loops on its threads, and thread loops serially. */
typedef enum {
  SF_LOOP_SERIAL,
  SF_LOOP_GRID_X,
  SF_LOOP_GRID_Y,
  SF_LOOP_GRID_Z,
  SF_LOOP_THREAD_X,
  SF_LOOP_THREAD_Y,
  SF_LOOP_THREAD_Z,
  SF_LOOP_VECTOR, /* of 1, 2, 4, 8 or 16 elements */
  SF_LOOP_UNROLL,
  SF_LOOP_TYPE_COUNT
} sf_loop_type;

/* Who can read a tensor: one thread, its block, or every block in a later launch. */
typedef enum { SF_MEMORY_LOCAL, SF_MEMORY_SHARED, SF_MEMORY_GLOBAL } sf_memory_type;

/* NULL when out of memory. The graph must outlive the schedule, and may still grow. */
SF_API sf_sched *sf_sched_create(sf_graph *graph);
SF_API void sf_sched_destroy(sf_sched *sched);

/* Makes `*x` a tensor of the schedule, and replaces it by the value to build on from here. The name
 * is an identifier. Inputs, reductions and outputs are tensors even if they are never added. */
SF_API sf_status sf_sched_add(sf_sched *sched, const char *name, sf_value *x,
                              sf_sched_tensor *out_tensor, sf_error *err);

typedef struct {
  uint32_t id; /* stays with the loop when it is reordered */
  sf_sym extent;
  sf_loop_type type; /* as it was set, not as it is inherited */
  bool is_reduction, is_broadcast;
} sf_loop_info;

typedef struct {
  const char *name;
  sf_memory_type memory;
  int inlined_loops;
  int axis_count, loop_count;
  sf_loop_info axes[SF_MAX_TENSOR_LOOPS]; /* the loops that it started with, or rfactor gave it */
  sf_loop_info loops[SF_MAX_TENSOR_LOOPS];
} sf_sched_info;

/* Tensors are numbered from 1 up to the count. */
SF_API sf_status sf_sched_tensor_count(sf_sched *sched, int *out_count, sf_error *err);
SF_API sf_status sf_sched_describe(sf_sched *sched, sf_sched_tensor tensor, sf_sched_info *out_info,
                                   sf_error *err);

/* One tensor's loops. Those that are parallel cannot be split or merged, and those that are shared
 * with another tensor cannot be moved either. */

/* n becomes [ceil(n / factor), factor] or, unless `is_inner`, [factor, ceil(n / factor)]. */
SF_API sf_status sf_sched_split(sf_sched *sched, sf_sched_tensor tensor, int loop, int64_t factor,
                                bool is_inner, sf_error *err);
/* The product takes the lower of the two places. */
SF_API sf_status sf_sched_merge(sf_sched *sched, sf_sched_tensor tensor, int outer, int inner,
                                sf_error *err);
/* Loop from[i] moves to to[i], and the others keep their order. */
SF_API sf_status sf_sched_reorder(sf_sched *sched, sf_sched_tensor tensor, int count,
                                  const int *from, const int *to, sf_error *err);
/* A reduction over thread or grid loops gives its result to every thread that reads it. */
SF_API sf_status sf_sched_parallelize(sf_sched *sched, sf_sched_tensor tensor, int loop,
                                      sf_loop_type type, sf_error *err);
SF_API sf_status sf_sched_set_memory(sf_sched *sched, sf_sched_tensor tensor, sf_memory_type memory,
                                     sf_error *err);

/* New tensors, which are made before any inlining. */

/* A producer that reduces these loops, and leaves the tensor the others. */
SF_API sf_status sf_sched_rfactor(sf_sched *sched, sf_sched_tensor tensor, int count,
                                  const int *loops, const char *name, sf_sched_tensor *out_tensor,
                                  sf_error *err);
/* A copy that the tensor's consumers now read. */
SF_API sf_status sf_sched_cache_after(sf_sched *sched, sf_sched_tensor tensor, const char *name,
                                      sf_sched_tensor *out_tensor, sf_error *err);
/* A producer that takes over the computation, and of which the tensor becomes a copy. */
SF_API sf_status sf_sched_cache_before(sf_sched *sched, sf_sched_tensor tensor, const char *name,
                                       sf_sched_tensor *out_tensor, sf_error *err);

/* Several tensors at once. A `position` is a number of the reference's outer loops; -1 is all. */

/* None stands for all. */
typedef struct {
  int count;
  const sf_sched_tensor *tensors;
} sf_selection;

SF_API sf_status sf_sched_transform_like(sf_sched *sched, sf_sched_tensor reference,
                                         sf_selection selection, sf_error *err);
/* `types` has bit 1 << type for each type to copy; 0 stands for all. */
SF_API sf_status sf_sched_parallelize_like(sf_sched *sched, sf_sched_tensor reference, int position,
                                           sf_selection selection, unsigned types, sf_error *err);

/* An inlined tensor shares its outer loops with its consumers, and a loop has one parallel type,
 * whichever of those tensors it was set on. */

/* Unless `is_best_effort`, fails if a tensor cannot share so many loops. */
SF_API sf_status sf_sched_inline_at(sf_sched *sched, sf_sched_tensor reference, int position,
                                    bool is_best_effort, sf_selection selection, sf_error *err);
/* As deep as is legal, but outside vector and unrolled loops. */
SF_API sf_status sf_sched_inline_most(sf_sched *sched, sf_selection selection, sf_error *err);
/* Transforms the tensor, and all between it and the consumer, like the consumer; and inlines each
 * as near to the position as is legal. */
SF_API sf_status sf_sched_compute_at(sf_sched *sched, sf_sched_tensor tensor,
                                     sf_sched_tensor consumer, int position, sf_error *err);

/* A kernel's primitives. What needs the kernel itself is checked in sf_compile_scheduled. */

/* Appends one, and fills in its results. */
SF_API sf_status sf_sched_record(sf_sched *sched, sf_primitive *primitive, sf_error *err);
/* Appends those in text such as sf_automatic_schedule gives. Its variables last for later text. */
SF_API sf_status sf_sched_read(sf_sched *sched, const char *text, sf_error *err);

/* Validates the schedule, and gives its primitives or else each tensor's loops with their resolved
 * types, one a line. The caller frees the text with free(). */
SF_API sf_status sf_sched_text(sf_sched *sched, char **out_text, sf_error *err);

/* sf_compile for the schedule's graph. A kernel that it says nothing of is scheduled
 * automatically. */
SF_API sf_status sf_compile_scheduled(sf_sched *sched, const sf_options *options,
                                      sf_program **out_program, sf_error *err);

/* The primitives of the variants that the program runs for these arguments, which count as in
 * sf_explain. The text is also Python for shapefuse.nvfuser. Each kernel's begins with a comment
 * that names its kind. The caller frees it with free(). */
SF_API sf_status sf_automatic_schedule(sf_program *program, int argument_count,
                                       const sf_datum *arguments, char **out_text, sf_error *err);

#endif
