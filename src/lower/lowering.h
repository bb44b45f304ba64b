/* lowering.h: what the parts of the lowering share. */
#ifndef SF_LOWERING_H
#define SF_LOWERING_H

#include "lower/lower.h"

/* An integer across a vector's lanes. A ramp is value, value + 1, ...; an aligned ramp starts at a
 * multiple of the lanes. */
typedef struct {
  int value; /* none while it is unknown */
  enum { SF_UNIFORM, SF_ALIGNED_RAMP, SF_RAMP, SF_SCATTERED } shape;
} sf_index;

/* A condition on the whole vector and a set of its lanes; either may be none. */
typedef struct {
  int whole, lanes;
} sf_validity;

typedef struct {
  sf_index index;
  int source;    /* the outer half, or aligned axis, that the index was worked out from; or -1 */
  bool may_pass; /* the index can reach the extent */
  int least;     /* a lower bound that is a constant once loops are unrolled; none for 0 */
  int following; /* the same for how many more indices the axis has */
  int is_sure;   /* once loops are unrolled, a constant that says the index is inside; or none */
  int is_fresh;  /* of overlapping runs: no earlier one has this index; or none */
  sf_validity rotated; /* of a row whose ragged ends were brought together */
} sf_place;

/* One iteration of the open loops. */
typedef struct {
  sf_place *places; /* for each axis */
  bool *is_bounded; /* for each axis: the loops' bounds keep it within its extent */
  int *terms;       /* the values of those computed here so far */
} sf_point;

/* A reducer's tuple, or in the first part a cached value. */
typedef struct {
  int parts[SF_MAX_PARTS];
} sf_state;

/* One value of a reducer's block. Either condition may be none. */
typedef struct {
  sf_state inputs;
  int exists; /* whether any of it lies in the domain */
  int mask;   /* the lanes that do */
} sf_member;

/* The elements of an unrolled loop, which a reducer adds together once that has ended. */
typedef struct {
  int loop, length;  /* the length is 0 outside such a loop */
  sf_state inputs;   /* variables */
  int wholes, lanes; /* variables, for the parts of each validity that it has */
  bool has_wholes, has_lanes;
  int common; /* the condition on the whole, where that is the same for all; or none */
} sf_block;

/* Where a stage keeps its results. */
typedef struct {
  int part_count;
  sf_dtype dtypes[SF_MAX_PARTS];
  int variables[SF_MAX_PARTS];
  sf_sym bases[SF_MAX_PARTS]; /* byte offsets in shared memory or global scratch */
  sf_nest slots;              /* the loops that index the variables */
  int upcoming;               /* a pipelined cache's variable for the next iteration */
  int scope;                  /* in which the results were last written */
  const sf_ir *launch;
  sf_block block;
} sf_storage;

typedef struct {
  sf_schedule *s;
  sf_env *env;
  sf_lowered *lowered;
  sf_storage *storages; /* for each stage */
  const uint32_t
      *tested_roots; /* for each term: the dimensions outside which it is not to be trusted */
  sf_ir *ir;         /* the launch in hand */
  int tile_rows, tile_columns; /* an epilogue's axes within a tile */
  int cluster_rank;
  int *batches, batched_loop; /* inside that loop: the variable that each term was loaded into */
  int mailboxes;              /* how many of the launch's are taken */
} sf_lowering;

static inline const sf_reducer *sf_reducer_at(const sf_lowering *l, int stage) {
  return sf_reducer_of(l->s->kernel, sf_stage_of(l->s, stage)->reducer);
}

static inline bool sf_is_gpu_pointwise(const sf_lowering *l) {
  return l->ir->is_cuda && !l->s->kernel->reduces && !l->ir->tiling && !l->ir->is_prologue;
}

/* indices.c */

typedef void sf_loop_body(sf_lowering *l, sf_point *point, void *data);

int sf_size_at(sf_lowering *l, sf_sym size);
int sf_divide_by(sf_lowering *l, int n, sf_sym divisor);
int sf_thread_index(sf_lowering *l, int dimension);
/* The point at which the block loops have their indices. */
sf_point *sf_block_point(sf_lowering *l, const sf_nest *nest, int blocks);
/* Emits one loop, or every loop of a nest, of whatever parallel type, around `body`. */
void sf_loop_over(sf_lowering *l, const sf_point *point, int id, sf_loop_body *body, void *data);
void sf_nest_over(sf_lowering *l, sf_point *point, const sf_nest *nest, sf_loop_body *body,
                  void *data);
/* The point at which a loop's counter has a value that may lie past its end. */
sf_point *sf_point_at(sf_lowering *l, const sf_point *point, int axis, int counter);
sf_index sf_index_at(sf_lowering *l, const sf_point *point, int id);
int sf_index_lanes(sf_lowering *l, sf_index index);
/* outer * extent + inner */
sf_index sf_nested_index(sf_lowering *l, sf_index outer, sf_sym extent, sf_index inner);
/* The reverse. */
void sf_take_apart(sf_lowering *l, sf_index whole, sf_sym extent, sf_index *out_outer,
                   sf_index *out_inner);
int sf_stride_at(sf_lowering *l, int form, int dimension);
/* A form's value without its origin, over the given dimensions. */
sf_index sf_offset_at(sf_lowering *l, const sf_point *point, int form, uint32_t roots);
/* Whether the point lies inside the domain along these dimensions. */
sf_validity sf_validity_at(sf_lowering *l, const sf_point *point, uint32_t roots);
/* Leaves out of a validity the points that an overlapping run has already had. */
sf_validity sf_only_once(sf_lowering *l, const sf_point *point, sf_validity validity);
/* True in one of the threads that a nest leaves with the same work; none if there is only one. */
int sf_is_first_copy(sf_lowering *l, const sf_nest *nest);

/* access.c */

typedef struct {
  sf_dtype dtype;
  int base;
  sf_index offset;
  bool is_shared, fits_window;
  sf_validity validity;
} sf_access;

sf_validity sf_restricted(sf_lowering *l, sf_validity validity, int condition);
int sf_validity_mask(sf_lowering *l, sf_validity validity);
sf_access sf_form_access(sf_lowering *l, const sf_point *point, int form, int offset, int mask,
                         uint32_t roots);
/* An offset without its multiples of the lanes, so that loops along a row need not work it out. */
int sf_phase_of(sf_ir *ir, int offset);
int sf_emit_load(sf_lowering *l, sf_access access, int scope);
void sf_store_to(sf_lowering *l, sf_access access, int value, sf_op combine);
/* False if this copy to shared memory cannot bypass the registers. */
bool sf_stage_copy(sf_lowering *l, sf_access from, sf_access to);

/* neighbours.c */

int sf_load_at(sf_lowering *l, sf_point *point, int id);
/* An index form's value. One that repeats another is written as that, so that they share work. */
sf_index sf_index_form_at(sf_lowering *l, const sf_point *point, int form);

/* prefetch.c */

/* Before a stage's work: the accesses whose forms say where they go. */
void sf_prefetch_ahead(sf_lowering *l, sf_point *point, const sf_stage *stage);
/* After it: the loads that had to be worked out. */
void sf_prefetch_loads(sf_lowering *l, const sf_point *point, const sf_stage *stage);

/* coordinates.c */

/* Whether the class bounds them; and whether that is a CPU's. */
bool sf_bounds_coordinates(const sf_lowering *l);
bool sf_narrows_coordinates(const sf_lowering *l);
/* An int64 as an int32; any other value as it is. */
int sf_narrowed(sf_ir *ir, int value);
/* One lane of a GPU's coordinates, worked out by itself. Lanes that must be equal then are. */
int sf_lone_lane(sf_ir *ir, int vector, int lane);
/* A scattered load whose lanes are less than 2^31 elements apart. */
int sf_load_window(sf_lowering *l, sf_access access);

/* storage.c */

sf_sym sf_reserve_shared(sf_lowering *l, sf_sym bytes);
/* Whether a stage's innermost loop has this type; and whether the stage also reduces over it. */
bool sf_ends_in(const sf_schedule *s, const sf_stage *stage, sf_parallel type);
bool sf_reduces_last(const sf_schedule *s, const sf_stage *stage, sf_parallel type);
/* A stage's loops from `at` inwards, without those that it reduces. */
sf_nest sf_kept_loops(const sf_schedule *s, const sf_stage *stage);
int sf_declare_variable(sf_lowering *l, sf_dtype dtype, bool is_vector, sf_sym count);
int sf_read_variable(sf_ir *ir, int variable, int position);
void sf_write_variable(sf_ir *ir, int variable, int position, int value);
/* Makes room for a stage whose dtypes are set. Bit i is for part i. */
void sf_declare_storage(sf_lowering *l, int id, unsigned vector_parts);
sf_sym sf_slot_count(sf_lowering *l, int stage);
int sf_slot_at(sf_lowering *l, const sf_point *point, int stage);
/* A stage's variables, while it is at work on them. */
sf_state sf_read_slot(sf_lowering *l, const sf_point *point, int stage);
void sf_write_slot(sf_lowering *l, const sf_point *point, int stage, sf_state state);
sf_access sf_storage_access(sf_lowering *l, const sf_point *point, int id, int part);
/* A stage's results, once it has finished. */
sf_state sf_read_results(sf_lowering *l, const sf_point *point, int id);

/* Where a pipelined cache's next value waits: a read, or with a value a write. */
int sf_upcoming(sf_lowering *l, const sf_point *point, int stage, int value);

/* terms.c */

int sf_term_at(sf_lowering *l, sf_point *point, int id);
/* The same, read from a stage that has it. */
int sf_term_from(sf_lowering *l, sf_point *point, int id, int stage);
/* The same, but never read from the term's own stage. */
int sf_compute_term(sf_lowering *l, sf_point *point, int id);
sf_access sf_load_access(sf_lowering *l, sf_point *point, int id);

/* bit_fields.c */

/* The term straight from the bits that it loads, or none if it is not such a one. */
int sf_widen_bit_field(sf_lowering *l, sf_point *point, int id);

/* picks.c */

/* For a reduction that picks from a row: the element, if the tile has it. None for any other. */
int sf_pick_from_tile(sf_lowering *l, sf_point *point, int stage);

/* twin_loads.c */

/* A load together with its twin, or none if they cannot be one. */
int sf_load_with_twin(sf_lowering *l, sf_point *point, int id);

/* tuples.c */

sf_dtype sf_part_dtype(const sf_lowering *l, sf_part_type type);
sf_state sf_identity_state(sf_lowering *l, int stage);
sf_state sf_select_state(sf_ir *ir, int condition, sf_state a, sf_state b);
/* The identity wherever the condition does not hold. */
sf_state sf_state_where(sf_lowering *l, int stage, int condition, sf_state state);
sf_state sf_combine(sf_lowering *l, int stage, sf_state a, sf_state b);
/* Runs the reducer's combiner for a block of `count` members, and `lanes` elements of each. */
sf_state sf_add_elements(sf_lowering *l, int stage, sf_state total, const sf_member *members,
                         int count, int lanes);
/* The extreme of a vector of widened halves, found two at a time; or none. */
int sf_join_halves(sf_ir *ir, sf_op op, int vector, int mask);
/* Bit i: part i depends on the elements' values, and not just on how many there are. */
unsigned sf_parts_from_values(sf_lowering *l, int stage);
/* The value of a term that the stage's reducer has a result for. */
int sf_reduced_value(sf_lowering *l, sf_point *point, int stage, int term, sf_state state);

/* reduce.c */

/* total + a, or with a `b` total + a * b, where the condition holds. That may be none. */
int sf_add_where(sf_ir *ir, int condition, int total, int a, int b);
void sf_start_reduction(sf_lowering *l, sf_point *point, int id);
void sf_accumulate(sf_lowering *l, sf_point *point, int id);
/* Before and after the loop at this position in a stage's nest. */
void sf_start_block(sf_lowering *l, int id, int position);
void sf_finish_block(sf_lowering *l, sf_point *point, int id, int position);

/* scans.c */

/* Adds a step's elements to a scan that threads or a CPU's lanes share. False for any other. */
bool sf_scan_together(sf_lowering *l, sf_point *point, int id, sf_state added,
                      sf_validity validity);

/* exchange.c */

/* Whether a stage reduces over a loop of this type. */
bool sf_reduces_with(const sf_schedule *s, const sf_stage *stage, sf_parallel type);
/* Comes first in a launch. The blocks of a cluster wait at these for each other's results. */
void sf_open_mailboxes(sf_lowering *l, const sf_step *steps, int count);
/* Combines across lanes, threads and a cluster, with one barrier for all the stages. */
void sf_finish_reductions(sf_lowering *l, sf_point *point, const int *stages, int count);

#endif
