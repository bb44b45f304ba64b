/* bind.h: from one call's arguments to the values of a graph's symbols.
 *
 * Symbols get their values in stages: stage 0 from the arguments, and a later stage from each item
 * or call node that defines one. A stage tests the bounds and conditions that it makes testable. */
#ifndef SF_BIND_H
#define SF_BIND_H

#include "shapefuse/ops.h"
#include "shapefuse/program.h"
#include "sym/flat.h"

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
} sf_test;

typedef struct {
  const char *call; /* the name of the call whose results it reads; NULL for an item */
  int begin;
  SF_LIST(sf_field) sets, stride_sets, matches;
  SF_LIST(int) tests;
} sf_binding_stage;

typedef struct {
  const char *name;
  bool is_tensor, is_updated;
  sf_dtype dtype;
  int rank;
} sf_expected;

enum { SF_MAX_NUMBER_STEPS = 64 };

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

/* The tables that graph/bind_plan.c makes once, and that every call runs. */
typedef struct {
  sf_sym_code *code;
  SF_LIST(sf_expected) arguments;
  SF_LIST(const char *) symbols; /* their names */
  SF_LIST(sf_test) tests;
  SF_LIST(sf_binding_stage) stages;
  SF_LIST(sf_number_test) number_tests;
} sf_binder;

/* Each of the next three runs all of its stage's code: that is, up to where the next stage's
 * starts, so that slots which others added in between are filled too. */

/* Checks the arguments' count, kind, dtype, device, rank, sizes and strides, then the bounds,
 * checks and guards. Strides are not compared where they cannot matter: on an axis of size 1, or in
 * an empty tensor. Allocates nothing. */
sf_status sf_bind_arguments(const sf_binder *binder, sf_device device, int count,
                            const sf_datum *arguments, int64_t *slots, sf_error *err);
sf_status sf_bind_item(const sf_binder *binder, int stage, int64_t value, int64_t *slots,
                       sf_error *err);
sf_status sf_bind_results(const sf_binder *binder, int stage, const sf_tensor *results,
                          int64_t *slots, sf_error *err);

/* Fails unless a call's result is as declared, wherever that matters. */
sf_status sf_check_result(const char *call, int position, const sf_tensor *declared,
                          const sf_tensor *result, sf_error *err);

/* A scalar argument as the dtype that its input declares, rounded or wrapped. */
sf_scalar sf_scalar_argument(const sf_datum *argument, sf_dtype dtype);

#endif
