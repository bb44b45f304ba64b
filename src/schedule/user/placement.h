/* placement.h: from the loops of a user's tensors to one kernel's primitives.
 *
 * The planner fuses a scheduled graph as it does any other, and notes where each node occurs. That
 * places the tensors in the kernel. Their loops are then recorded as an automatic scheduler's are,
 * for a class whose dimensions are the kernel's axes, kept ones first. */
#ifndef SF_USER_PLACEMENT_H
#define SF_USER_PLACEMENT_H

#include "schedule/record.h"
#include "schedule/user/tensors.h"

/* A tensor in a kernel. */
typedef struct {
  sf_occurrence_kind kind;
  int tensor, term;
  uint32_t dimensions[SF_MAX_RANK]; /* under each root */
  uint32_t roots;                   /* all of those */
} sf_placement;

/* A loop before its type is fixed to its axis. */
typedef struct {
  int axis;
  sf_loop_type type;
  int level; /* the step of its reduction that combines along it, or SF_KEPT_LOOP */
} sf_typed_loop;

enum { SF_KEPT_LOOP = INT32_MAX };

typedef struct {
  int count;
  int shared; /* how many of them the tensor shares with its consumers */
  sf_typed_loop loops[SF_MAX_LOOPS];
} sf_typed_nest;

/* An axis has one parallel type, so a second type over the same range is a loop over an alias. */
typedef struct {
  int axis;
  sf_parallel parallel;
  int loop;
} sf_claim;

typedef struct {
  const sf_sched *sched;
  sf_scheduled_kernel *scheduled;
  sf_schedule *s;
  int count, axes[SF_MAX_AXES]; /* the kernel's axis for each dimension */
  SF_LIST(sf_placement) placements;
  sf_typed_nest *nests; /* for each placement */
  SF_LIST(sf_claim) claims;
} sf_translation;

static inline const sf_user_tensor *sf_placed_tensor(const sf_translation *t,
                                                     const sf_placement *placement) {
  return sf_tensor_of(t->sched, placement->tensor);
}

/* limits.c */

/* Adds the limits that a call must keep, and sets how far the longest nest counts. */
void sf_limit_tensors(const sf_translation *t);

/* nests.c */

/* Makes every placement's axes, and none of their types yet. */
void sf_translate_loops(sf_translation *t);
/* A stable sort. */
void sf_sort_loops(sf_typed_nest *nest, int (*key)(const sf_typed_loop *loop));
/* The nest in the order in which it will run: blocks, serial loops, threads, the vector. */
sf_typed_nest sf_ordered(const sf_translation *t, sf_typed_nest nest);
sf_nest sf_claim_loops(sf_translation *t, const sf_typed_nest *nest);
/* Where a nest loops over an axis, under whatever type; -1 if it does not. */
int sf_place_of_twin(const sf_translation *t, const sf_nest *nest, int axis);

static inline bool sf_is_own_work(const sf_typed_loop *loop) {
  return loop->type == SF_LOOP_SERIAL || loop->type == SF_LOOP_UNROLL;
}

/* stages.c */

/* Gives the stores and reductions their tensors' loops, and makes the caches. */
void sf_shape_stages(sf_translation *t);

#endif
