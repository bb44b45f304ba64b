/* variant.h: making the variants that a program's calls need. */
#ifndef SF_COMPILE_VARIANT_H
#define SF_COMPILE_VARIANT_H

#include "lower/lower.h"
#include "runtime/program.h"

/* A variant on its way, with what is dropped once it is built. Start with all zeros. */
typedef struct sf_draft {
  sf_family *family;
  struct sf_draft *prologue; /* or NULL */
  sf_variant variant;
  sf_arena arena;
  sf_env *env;
  sf_schedule schedule;
  sf_order order;
  sf_lowered lowered;
  const char *source;
  size_t prelude_length;
} sf_draft;

/* Schedules, lowers and renders. Whatever it returns, the draft is to be discarded in the end. */
sf_status sf_draft_variant(sf_draft *draft, sf_family *family, const sf_machine *machine,
                           const sf_class *class, sf_error *err);
const sf_ir *sf_launch_of_entry(const sf_draft *draft, int entry);
/* Gets each draft's module. */
sf_status sf_build_drafts(const sf_machine *machine, sf_draft *const *drafts, int count,
                          sf_module **out_modules, sf_error *err);
void sf_discard_draft(sf_draft *draft);

/* provide.c */

typedef struct {
  sf_family *family;
  sf_class class;
} sf_wanted_variant;

/* Gives each family that variant: from the cache, or else drafted and built, side by side. */
sf_status sf_provide_variants(const sf_machine *machine, const sf_wanted_variant *wanted, int count,
                              sf_error *err);
/* The variant that a run will launch at a step, if any, and its outer and inner size. Moves
 * `number` past the steps that this stands for. */
bool sf_foresee_variant(const sf_running *run, int *number, sf_wanted_variant *out_wanted,
                        int64_t out_sizes[2]);
/* An sf_program's `add_variants`. */
sf_status sf_add_variants(const sf_running *run, int first, const sf_family *family,
                          const sf_class *class, sf_error *err);
void sf_free_variants(sf_family *family);

/* precompile/batches.c: the slot of the matmuls' rows in a call that serves a few sequences on a
 * GPU, or -1 for any other call. */
int sf_slot_of_few_rows(const sf_running *call);
/* Provides the variants that such a call needs, together with those of its other batches. */
sf_status sf_provide_for_batches(const sf_running *call, const sf_wanted_variant *needed, int count,
                                 sf_error *err);

#endif
