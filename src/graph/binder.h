/* binder.h: the tables that bind_plan.c makes once and bind.c runs at every call. */
#ifndef SF_BINDER_H
#define SF_BINDER_H

#include "graph/bind.h"

/* One integer among a stage's data, and the slot that it sets or must match. */
typedef struct {
  size_t offset; /* in bytes, from the first argument or result */
  int slot;
  sf_range bounds;
  enum { SF_FIELD_SIZE, SF_FIELD_STRIDE, SF_FIELD_VALUE } kind;
  bool is_first; /* the first field to set its slot */
  int position, axis;
  const char *text; /* the declared expression */
} sf_field;

typedef struct {
  int slot;
  bool is_guard;
  const char *text, *reason;
  SF_LIST(int) symbols;
  int unbound; /* how many of the symbols have no stage yet */
} sf_test;

typedef struct {
  const sf_node *node; /* NULL for the arguments */
  int begin;
  SF_LIST(sf_field) sets, stride_sets, matches;
  SF_LIST(int) tests;
} sf_stage;

typedef struct {
  const char *name;
  int stage; /* -1 until it is bound */
  bool is_stride;
  SF_LIST(int) tests;
} sf_bound_symbol;

typedef struct {
  int kind; /* an sf_port's */
  sf_dtype dtype;
  int rank;
  bool is_updated;
} sf_expected;

/* One operator of a condition on numbers. Its operands are earlier steps. */
typedef struct {
  sf_op op;
  sf_dtype from, to;
  int operands[3];
  sf_scalar source; /* a constant's value, a scalar's position or a size's slot */
} sf_number_step;

typedef struct {
  const char *reason;
  SF_LIST(sf_number_step) steps;
} sf_number_test;

struct sf_binder {
  sf_arena *arena;
  const sf_graph *graph;
  sf_sym_code *code;
  sf_expected *arguments;
  sf_bound_symbol *symbols;
  sf_test *tests;
  SF_LIST(sf_stage) stages;
  SF_LIST(sf_number_test) number_tests;
};

#endif
