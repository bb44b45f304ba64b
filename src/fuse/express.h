/* express.h: writing graph nodes as the terms of one kernel. */
#ifndef SF_EXPRESS_H
#define SF_EXPRESS_H

#include "fuse/planner.h"

/* constant + the sum of steps[i] * (index along the kernel's axis i) + term. Null steps are 0. */
typedef struct {
  sf_sym constant;
  sf_sym steps[SF_MAX_AXES];
  int term;
} sf_affine;

/* A position in a node, as an interned sf_affine for each axis. Number 0 is zero. */
typedef struct {
  int axes[SF_MAX_RANK];
} sf_position;

/* The kernel's axes: those of its first task's shape, split as its reshapes need. */
typedef struct {
  int count;
  sf_sym extents[SF_MAX_AXES];
  int origins[SF_MAX_AXES]; /* the axis of that shape */
  uint32_t nested;          /* the axes of that level */
  bool swaps_levels;        /* the first reduction runs over the kept level */
} sf_domain;

/* Lays a node over the axes of `span`, which visit each of its elements exactly once. */
typedef struct {
  sf_value node;
  sf_position position;
  sf_levels span;
  int term; /* of a root that this kernel computes */
} sf_mapping;

typedef struct sf_expression {
  sf_planner *p;
  sf_arena *arena;
  sf_env *env;
  int step, latest_producer, masked_terms;
  sf_group *group;
  sf_domain domain, refined;
  bool starts_again;        /* with the refined domain */
  bool has_result_to_store; /* of a reduction, whatever else joins */
  const char *failure;
  SF_LIST(sf_affine) affines;
  SF_LIST(sf_mapping) mappings;
  sf_map affine_ids, form_ids, mapping_ids, member_ids, terms;
} sf_expression;

static inline bool sf_has_stopped(const sf_expression *e) { return e->failure || e->starts_again; }
/* Notes the first reason, and returns no term. */
int sf_give_up(sf_expression *e, const char *reason);

/* affine.c */

static inline const sf_affine *sf_affine_of(const sf_expression *e, int id) {
  return &e->affines.items[id];
}
int sf_intern_affine(sf_expression *e, sf_affine affine);
int sf_axis_index(sf_expression *e, int axis);
int sf_shifted(sf_expression *e, int index, sf_sym amount);
/* sum + index * factor */
int sf_add_scaled(sf_expression *e, int sum, int index, sf_sym factor);
uint32_t sf_axes_of(const sf_expression *e, int index);
bool sf_same_position(const sf_expression *e, int rank, const sf_position *a, const sf_position *b);
/* Whether the index is below zero: everywhere in the domain, nowhere, or neither is proved. */
sf_truth sf_is_negative(const sf_expression *e, int index);
/* The position in `to` of the element that has `position` in `from`. May refine the domain. */
sf_position sf_reshaped(sf_expression *e, const sf_node *from, const sf_position *position,
                        const sf_node *to);

/* levels.c */

/* The level for a reduction over the axes `reduced`, of an operand that is mapped to `span`. 0 if
 * there is none, or if the kernel starts again with other levels. */
sf_levels sf_choose_level(sf_expression *e, sf_levels span, uint32_t reduced, uint32_t kept);

/* forms.c */

int sf_add_term(sf_expression *e, sf_term term);
int sf_apply_terms(sf_expression *e, sf_op op, int a, int b);
int sf_select_term(sf_expression *e, int condition, int a, int b);
int sf_cast_term(sf_expression *e, int term, sf_dtype dtype);
int sf_constant_term(sf_expression *e, sf_dtype dtype, sf_scalar value);
int sf_scalar_number(sf_expression *e, sf_scalar_source source);
int sf_size_term(sf_expression *e, sf_sym size);
int sf_index_term(sf_expression *e, int index);
int sf_negative_term(sf_expression *e, int index);
/* The form for an element of a location, and the term to add to it. */
int sf_memory_form(sf_expression *e, const sf_node *node, sf_location location,
                   const sf_position *position, bool is_store, int *out_offset);

/* express.c */

/* A node's element, where `mask` holds. `span` is 0 unless the position is a mapping. */
int sf_express(sf_expression *e, sf_value value, const sf_position *position, int mask,
               sf_levels span);
/* The same, but computed even if it is a root. */
int sf_express_anew(sf_expression *e, sf_value value, const sf_position *position, int mask,
                    sf_levels span);
int sf_load_term(sf_expression *e, const sf_node *node, sf_location location,
                 const sf_position *position, int mask);
/* Where a gather or scatter finds its element for a point of its iteration. Narrows the mask. */
sf_position sf_follow_subscripts(sf_expression *e, const sf_node *node, const sf_position *point,
                                 int *mask);
const sf_mapping *sf_mapping_in(const sf_expression *e, const sf_map *ids, sf_value value);
/* Tells a user's schedule which of the kernel's axes lie under a position of this rank. */
void sf_note_occurrence(sf_expression *e, sf_occurrence occurrence, int rank,
                        const sf_position *position);
void sf_note_mapping(sf_expression *e, sf_map *ids, sf_mapping mapping);

#endif
