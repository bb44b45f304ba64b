/* directions.h: a user's schedule, as it bears on one kernel.
 *
 * The planner fuses a scheduled graph as it does any other, and notes where it meets each node.
 * That places the tensors in the kernel. From there the user's loops become the same axes and
 * stages that an automatic scheduler makes, for a class whose dimensions are the kernel's axes,
 * kept ones first.
 *
 * Any loops that cover a stage compute it rightly. What needs care is where a result is kept: a
 * cache that its readers could not reach is computed again where it is read, and such a reduction
 * goes through global memory to a later launch. */
#ifndef SF_USER_DIRECTIONS_H
#define SF_USER_DIRECTIONS_H

#include "kernel/classes/assumptions.h"
#include "schedule/user/tensors.h"

typedef enum {
  SF_OCCURS_AS_ELEMENT,
  SF_OCCURS_AS_INPUT,
  SF_OCCURS_AS_REDUCTION,
  SF_OCCURS_AS_STORE
} sf_occurrence_kind;

typedef struct {
  sf_occurrence_kind kind;
  sf_value node;
  int term; /* for a store: its position */
  /* The kernel's axes under each of the node's, or of a reduction's operand's. */
  uint32_t axes[SF_MAX_RANK];
} sf_occurrence;

typedef SF_LIST(sf_occurrence) sf_occurrences;

/* A tensor in a kernel. */
typedef struct {
  sf_occurrence_kind kind;
  int tensor, term;
  uint32_t dimensions[SF_MAX_RANK]; /* under each root */
  uint32_t roots;                   /* all of those */
} sf_placement;

typedef struct sf_directions {
  const sf_blueprint *all;
  int count, kept_count;         /* of dimensions */
  int axes[SF_MAX_AXES];         /* the kernel's axis for each */
  int64_t literals[SF_MAX_AXES]; /* its extent if that is constant, otherwise 0 */
  SF_LIST(sf_placement) placements;
  sf_assumptions *assumed;
} sf_directions;

static inline const sf_user_tensor *sf_placed_tensor(const sf_directions *directions,
                                                     const sf_placement *placement) {
  return sf_tensor_of(directions->all, placement->tensor);
}

/* place.c */

/* Hands the directions to the kernel too, if some call has touched one of its tensors. */
sf_status sf_place_tensors(sf_arena *arena, const sf_blueprint *all, sf_env *env, sf_kernel *kernel,
                           const sf_sym *extents, const sf_occurrences *occurrences,
                           const sf_directions **out_directions, sf_error *err);
/* The first placement of this kind with this term, or NULL. */
const sf_placement *sf_find_placement(const sf_directions *directions, sf_occurrence_kind kind,
                                      int term);

/* limits.c */

sf_status sf_state_assumptions(sf_arena *arena, const sf_machine *machine, const sf_kernel *kernel,
                               sf_error *err);

/* nests.c */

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
  sf_schedule *s;
  const sf_directions *directions;
  sf_typed_nest *nests; /* for each placement */
  SF_LIST(sf_claim) claims;
} sf_translation;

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

/* arrange.c */

enum { SF_MOST_CACHE_SLOTS = 256, SF_MOST_REDUCTION_SLOTS = 64 };

/* Sets the schedule's order. `is_finishing` marks the stages that end a reduction across blocks. */
void sf_arrange_stages(sf_schedule *s, const bool *is_finishing);

/* advice.c */

/* An automatic schedule as calls on the tensors. `geometry` is what its class was made from. */
sf_status sf_write_calls(const sf_directions *directions, const sf_schedule *s,
                         const sf_geometry *geometry, sf_text *text, sf_error *err);

#endif
