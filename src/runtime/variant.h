/* variant.h: a kernel's code for one class of calls, and launching it. */
#ifndef SF_VARIANT_H
#define SF_VARIANT_H

#include "base/score.h"
#include "device/backend.h"
#include "kernel/argument.h"
#include "kernel/geometry.h"
#include "runtime/tiles/tiles.h"
#include "sym/flat.h"

/* Its sizes, and each argument's `size.id`, are slots of the variant's code. */
typedef struct {
  const char *name;
  sf_function *function;
  int blocks, threads[3], cluster, shared_bytes;
  int argument_count;
  sf_argument *arguments;
} sf_entry;

typedef struct sf_variant {
  struct sf_variant *next;
  sf_class class;
  sf_sym_code *code; /* over the slots that sf_bind_dimensions fills */
  int scratch_bytes;
  int limit_count;
  int *limits; /* slots that must not be 0 */
  int entry_count;
  sf_entry *entries;
  struct sf_variant *prologue; /* has only the code, and one entry's arguments; or NULL */
  sf_digest key;               /* of its module */
  sf_blob binary;              /* that module's */
  _Atomic(sf_module *) module; /* NULL until the entries have their functions */
} sf_variant;

/* A kernel, and the table from its classes to their variants. */
typedef struct {
  const sf_kernel *kernel, *prologue; /* the latter may be NULL */
  const sf_score *score;              /* only of attention, whose kernel is empty */
  const char *name;
  bool is_sort; /* its kernel is empty too */
  bool may_fault;
  _Atomic(sf_variant *) variants;
  _Atomic bool is_complete; /* its general variant stands in for any that is missing */
} sf_family;

sf_variant *sf_find_variant(const sf_family *family, const sf_class *class);
/* Gives the entries their functions, from a module with the variant's key. */
sf_status sf_link_variant(sf_variant *variant, sf_module *module, sf_error *err);

/* launch.c */

enum { SF_MAX_VARIANT_SLOTS = 1024, SF_MAX_ARGUMENTS = 500, SF_SCRATCH_ALIGNMENT = 64 };

/* One call's values for a variant's slots. */
typedef struct {
  int64_t slots[SF_MAX_VARIANT_SLOTS];
} sf_variant_sizes;

sf_status sf_size_variant(const sf_variant *variant, const sf_geometry *geometry,
                          sf_variant_sizes *out_sizes, sf_error *err);

typedef struct {
  void *stream, *scratch;
  volatile int64_t *faults;
  const sf_tile_problem *problem; /* if the variant has a main loop */
  const sf_geometry *prologues;   /* for each plane, if it has a prologue */
  void *loop_scratch;
  struct sf_piece *piece;
} sf_launch_context;

sf_status sf_launch_variant(const sf_variant *variant, const sf_geometry *geometry,
                            const sf_variant_sizes *sizes, const sf_launch_context *context,
                            sf_error *err);

#endif
