/* planner.h: what the parts of the planner share.
 *
 * A root is a node that is computed once, by a task; all others are computed again wherever they
 * are used. Each task joins an earlier group if that group's kernel can express it. A root is
 * written to its location only if something outside its group reads it. */
#ifndef SF_PLANNER_H
#define SF_PLANNER_H

#include "fuse/plan.h"

enum { SF_NOT_YET = INT32_MAX };

/* Reasons for not fusing that several parts give. */
#define SF_TOO_LARGE "one kernel for both would be too large"
#define SF_LONE_SCATTER "a scatter has a kernel of its own"

typedef struct {
  sf_location location;
  int step; /* the one that finishes a root; -1 for an input */
  int uses;
  int readers; /* the uses of it and its views, up to a limit */
  bool is_root;
  bool is_spread;       /* it is broadcast or gathered, so that users repeat its work */
  bool leads_to_spread; /* it is, or pointwise work on it is */
  bool is_residual; /* it is light work on a matmul's halves, and is needed past the next call */
  bool is_reshaped; /* a user wants its axes joined or split */
  bool is_needed_whole; /* its elements lead to more than reductions of them */
  bool binds_symbol;    /* a call or an item that gives a symbol its value */
  bool is_alias;        /* a layout that is found where its operand is */
  sf_location window;   /* of a cat, into which this result of a call is copied at once */
  int copy_step;        /* that does so */
  /* How far apart each axis's elements are likely to be; 0 if unknown. */
  const int64_t *stride_hints;
} sf_node_plan;

typedef struct {
  enum {
    SF_TASK_ROOT,    /* computes the node */
    SF_TASK_COPY,    /* puts it in a second place: from `from`, if that is somewhere */
    SF_TASK_SCATTER, /* combines a scatter's updates into its location */
  } kind;
  sf_value node;
  sf_location to, from;
} sf_task;

typedef SF_LIST(sf_task) sf_tasks;

typedef struct {
  sf_arena *arena;
  sf_arena trial;                /* holds one task as a group of its own */
  sf_arena growth;               /* holds `growing` */
  struct sf_expression *growing; /* the group that the last task joined, or NULL */
  const sf_graph *graph;
  sf_env *env;
  const sf_padding *padding;
  bool may_update_early;
  bool schedules_tensors;
  bool favours_epilogues;
  sf_plan *plan;
  sf_node_plan *nodes;
  const int *symbol_sources;
  SF_LIST(sf_tasks) tasks; /* for each step */
  sf_tasks output_copies;
  int last_barrier; /* the last step that is a barrier or gives a symbol its value, or -1 */
  sf_sym zero, one;
  sf_error error;
} sf_planner;

static inline const sf_node *sf_planned(const sf_planner *p, sf_value value) {
  return sf_node_of(p->graph, value);
}

static inline sf_buffer *sf_buffer_of(const sf_planner *p, int buffer) {
  return &p->plan->buffers.items[buffer];
}

static inline bool sf_is_unit(const sf_planner *p, sf_sym size) {
  return sf_sym_equal(p->env, size, p->one);
}

/* roots.c */

/* Fills in all of each node's plan but its location and step. */
void sf_find_roots(sf_planner *p);
/* Whether a node combines elements along some axis that may have more than one. */
bool sf_combines(const sf_planner *p, const sf_node *node);
/* Whether a node has one element for each of its operands'. */
bool sf_keeps_elements(const sf_node *node);
/* Whether a node can be computed at any one index, in the kernel that uses it. */
bool sf_can_inline(const sf_planner *p, const sf_node *node);

/* shapes.c */

/* Neighbouring axes of two shapes that hold the same elements. */
typedef struct {
  int count;
  int axes[SF_MAX_RANK];
} sf_run_of_axes;

typedef struct {
  int count;
  sf_run_of_axes from[SF_MAX_RANK], to[SF_MAX_RANK];
} sf_axis_match;

/* Divides the axes of two shapes with equally many elements, leaving out those of size 1. */
void sf_match_axes(const sf_planner *p, const sf_node *from, const sf_node *to, sf_axis_match *out);
/* The strides that show the same memory under another shape, or NULL. */
const sf_sym *sf_restride(sf_planner *p, const sf_node *from, const sf_sym *strides,
                          const sf_node *to);
bool sf_same_strides(const sf_planner *p, const sf_node *node, const sf_sym *a, const sf_sym *b);
/* Without gaps, in the order of the node's stride hints. */
const sf_sym *sf_dense_strides(sf_planner *p, sf_value value);

/* locations.c */

/* Gives locations to the inputs, and to what outputs, layouts and calls need in memory. */
void sf_assign_locations(sf_planner *p);
sf_location sf_new_location(sf_planner *p, sf_value value);
/* Where a node is, if it has a location or is a view that strides can describe. */
sf_location sf_location_of(sf_planner *p, sf_value value, sf_value *out_root);

/* After the task that updates an input has joined this step. If that step also computes the value,
 * later ones read it from the input, and it gets no memory of its own. */
void sf_read_from_input(sf_planner *p, sf_task written, int step);

/* fit.c */

/* One kernel for the tasks of a step, in `arena`; NULL, with a reason, if there is none. Unless
 * `is_final`, every task is stored. */
sf_group *sf_fit_group(sf_planner *p, sf_arena *arena, const sf_tasks *tasks, int step,
                       bool is_final, int *out_latest_producer, const char **out_reason);
/* The same for a step that has just got one more task, which must also gain from the others. The
 * group lasts until the next call. */
sf_group *sf_grow_group(sf_planner *p, int step, const char **out_reason);

#endif
