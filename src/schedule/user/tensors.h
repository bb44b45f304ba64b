/* tensors.h: nvFuser's way to schedule: loops on each of the graph's tensors.
 *
 * These calls are checked and can be read back before the graph is fused. Once it is, placement.h
 * turns them into primitives.
 *
 * A tensor's roots are its axes or, for a reduction, its operand's. Its loops are made from them by
 * splits and merges. These are interned, with root i as number i in every tensor, so two loops are
 * alike when one becomes the other once its roots are renumbered. */
#ifndef SF_USER_TENSORS_H
#define SF_USER_TENSORS_H

#include "schedule/user/user.h"

enum { SF_WIDEST_VECTOR = 16 };

/* For each of one tensor's roots, the root of another that it runs along; or -1. */
typedef struct {
  signed char roots[SF_MAX_RANK];
} sf_root_map;

typedef struct {
  int producer;
  sf_root_map map; /* from the consumer's roots */
} sf_edge;

typedef struct {
  const char *name;
  sf_value value;     /* whose elements it holds, or helps to reduce */
  sf_value reduction; /* null unless it reduces */
  int partial;        /* the tensor whose partial results it combines, or 0 */
  int rank;
  const sf_sym *sizes;
  uint32_t reduced, broadcast; /* roots */
  sf_nest base;                /* what its loops are made from: the roots, until an rfactor */
  uint32_t base_reduced;       /* by position in `base` */
  sf_nest loops;
  sf_loop_type types[SF_MAX_LOOPS];
  int at; /* the loops that it shares with its consumers */
  sf_memory_type memory;
  bool is_input, is_output, is_named;
  SF_LIST(sf_edge) reads;
  /* Once it is validated: */
  sf_loop_type resolved[SF_MAX_LOOPS]; /* with the types that shared loops inherit */
  sf_value simplified;                 /* its value in the graph that is being compiled */
  const char *text;
  int vector_width;
} sf_user_tensor;

struct sf_sched {
  sf_arena arena;
  sf_graph *graph;
  SF_LIST(sf_axis) axes; /* of these, only the half that a split's factor sets has an extent */
  SF_LIST(sf_user_tensor) tensors; /* position 0 stands for none */
  int reduction_count;
  SF_LIST(int) owners; /* for each node seen so far: its tensor, or 0 */
  sf_primitive_list recorded;
};

static inline const sf_axis *sf_user_axis_of(const sf_sched *sched, int axis) {
  return &sched->axes.items[axis];
}
static inline sf_user_tensor *sf_tensor_of(const sf_sched *sched, int tensor) {
  return &sched->tensors.items[tensor];
}
static inline bool sf_is_grid_type(sf_loop_type type) {
  return type >= SF_LOOP_GRID_X && type <= SF_LOOP_GRID_Z;
}
static inline bool sf_is_thread_type(sf_loop_type type) {
  return type >= SF_LOOP_THREAD_X && type <= SF_LOOP_THREAD_Z;
}

/* The body of a public function. `call` may use the graph's newest nodes, and needs no rescuer. */
#define SF_SCHEDULING(sched, err, call)                                                            \
  do {                                                                                             \
    if (!(sched)) return sf_fail(err, SF_ERR_INVALID, "the schedule is NULL");                     \
    sf_status outcome;                                                                             \
    SF_RESCUED(outcome, (sf_catch_up(sched), (call)), sf_out_of_memory(err));                      \
    return outcome;                                                                                \
  } while (0)

/* tensors.c */

/* Makes tensors of the inputs, reductions and outputs that the graph has gained. */
void sf_catch_up(sf_sched *sched);
sf_status sf_find_tensor(sf_sched *sched, sf_sched_tensor handle, sf_user_tensor **out_tensor,
                         sf_error *err);
sf_status sf_check_name(const char *name, sf_error *err);
/* Gives a tensor of known rank and sizes one serial loop for each root. */
void sf_start_loops(sf_env *env, sf_user_tensor *tensor);
/* The tensor that combines this one's partial results, or 0. */
int sf_next_partial(const sf_sched *sched, int tensor);
/* For each tensor, whether `from` is computed from it (or, `is_down`, it from `from`), or is it. */
bool *sf_related_tensors(sf_arena *arena, const sf_sched *sched, int from, bool is_down);

/* axes.c */

typedef struct {
  int64_t factor;
  bool is_outer; /* the factor is the outer half's extent */
} sf_user_factor;

/* Of the split that an axis is a half of. */
sf_user_factor sf_factor_of(const sf_sched *sched, int half);
/* Gives the outer half. The inner one is the next axis. */
int sf_user_split(sf_sched *sched, int parent, sf_user_factor by);
int sf_user_merge(sf_sched *sched, int outer, int inner);
/* The same loop on another tensor's roots, less the roots that it lacks; -1 if it lacks all. */
int sf_project(sf_sched *sched, int id, const sf_root_map *map);
/* The places in the tensor's base that a loop is made from; 0 unless it is made only from those. */
uint32_t sf_base_places(const sf_sched *sched, const sf_user_tensor *tensor, int id);
bool sf_is_reducing(const sf_sched *sched, const sf_user_tensor *tensor, int axis);
bool sf_is_broadcast(const sf_sched *sched, const sf_user_tensor *tensor, int axis);
/* The position of an inner loop that keeps the loop at `position` from being a vector, or -1. */
int sf_vector_obstacle(const sf_sched *sched, const sf_user_tensor *tensor,
                       const sf_loop_type *types, int position);
/* The extent of a loop over roots of these sizes. */
sf_sym sf_user_extent(sf_env *env, const sf_sched *sched, const sf_sym *sizes, int id);
static inline sf_sym sf_loop_extent(const sf_sched *sched, const sf_user_tensor *tensor, int id) {
  return sf_user_extent(sched->graph->env, sched, tensor->sizes, id);
}
const char *sf_loop_type_name(sf_loop_type type);

/* inlining.c */

/* How many of the producer's outer loops are the first `count` of these, in order. Loops along
 * which it has no root are passed over. Gives the place of each in `loops`. */
int sf_match_loops(sf_sched *sched, const sf_nest *loops, int count, const sf_root_map *map,
                   const sf_user_tensor *producer, int *out_places);
/* The outer loops that a tensor shares with a producer or a consumer. */
int sf_shared_loop_count(sf_sched *sched, const sf_user_tensor *tensor);

/* propagate.c */

/* For each tensor, where the reference's roots are found in it. */
sf_root_map *sf_follow_roots(sf_sched *sched, sf_arena *arena, int reference);
/* The loops that a tensor would have if it were transformed like the reference. */
sf_nest sf_loops_like(sf_sched *sched, const sf_user_tensor *reference, sf_root_map map,
                      const sf_user_tensor *tensor);
/* Fails if the new loops would change one that is shared. */
sf_status sf_check_shared_loops(sf_sched *sched, const sf_user_tensor *tensor, const sf_nest *loops,
                                sf_error *err);
/* A loop that stays keeps its type. */
void sf_replace_loops(sf_user_tensor *tensor, const sf_nest *loops);
sf_status sf_select_tensors(sf_sched *sched, sf_selection selection, bool **out_selected,
                            sf_error *err);

/* What a call that starts from a reference works with. */
typedef struct {
  sf_user_tensor *reference;
  int position; /* from 0 to its number of loops */
  bool *selected;
  sf_root_map *maps;
} sf_spread;

sf_status sf_start_spread(sf_sched *sched, sf_sched_tensor reference, int position,
                          sf_selection selection, sf_spread *out_spread, sf_error *err);

/* place.c */

/* Whether a call has changed its loops or memory. */
bool sf_is_touched(const sf_user_tensor *tensor);

#endif
