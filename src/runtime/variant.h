/* variant.h: a kernel's code for one class of calls, and launching it. */
#ifndef SF_VARIANT_H
#define SF_VARIANT_H

#include "device/target.h"
#include "lower/lower.h"

/* Its sizes, and each argument's `size.id`, are slots of the variant's code. */
typedef struct {
  const char *name;
  sf_function *function;
  int blocks, threads[3], cluster, shared_bytes;
  int argument_count;
  sf_argument *arguments;
} sf_entry;

typedef struct sf_variant {
  sf_arena arena;
  struct sf_variant *next;
  sf_class class;
  sf_sym_code *code; /* over the extents of the dimensions, and then the CPU's workers */
  int scratch_bytes;
  int limit_count;
  int *limits; /* slots that must not be 0 */
  int entry_count;
  sf_entry *entries;
} sf_variant;

/* A kernel, and the variants that have been built for it. */
typedef struct {
  const sf_kernel *kernel;
  const char *name;
  bool may_fault;
  _Atomic(sf_variant *) variants;
  _Atomic(const sf_variant *) general; /* after sf_precompile: stands in for any that is missing */
} sf_family;

/* A variant on its way, with what is dropped once it is built. Start with all zeros. */
typedef struct {
  sf_family *family;
  sf_variant *variant;
  sf_arena arena;
  sf_env *env;
  sf_schedule schedule;
  sf_order order;
  sf_lowered lowered;
  const char *source;
  size_t prelude_length;
} sf_draft;

const sf_variant *sf_find_variant(const sf_family *family, const sf_class *class);

/* Schedules, lowers and renders. Whatever it returns, the draft is to be discarded in the end. */
sf_status sf_draft_variant(sf_draft *draft, sf_family *family, const sf_machine *machine,
                           const sf_class *class, sf_error *err);
/* Builds the drafts side by side, and gives their variants to their families. */
sf_status sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                          sf_error *err);
void sf_discard_draft(sf_draft *draft);
void sf_free_variants(sf_family *family);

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
} sf_launch_context;

sf_status sf_launch_variant(const sf_variant *variant, const sf_geometry *geometry,
                            const sf_variant_sizes *sizes, const sf_launch_context *context,
                            sf_error *err);

#endif
