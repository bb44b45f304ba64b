/* user.h: what compiling needs of a user's schedule. These functions need a rescuer. */
#ifndef SF_USER_H
#define SF_USER_H

#include "graph/graph.h"
#include "kernel/classes/assumptions.h"
#include "schedule/schedule.h"
#include "shapefuse/schedule.h"

typedef enum {
  SF_OCCURS_AS_ELEMENT,
  SF_OCCURS_AS_INPUT,
  SF_OCCURS_AS_REDUCTION,
  SF_OCCURS_AS_STORE
} sf_occurrence_kind;

/* A graph's node in a kernel. */
typedef struct {
  sf_occurrence_kind kind;
  sf_value node;
  int term; /* for a store: its position */
  /* The kernel's axes under each of the node's, or of a reduction's operand's. */
  uint32_t axes[SF_MAX_RANK];
} sf_occurrence;

typedef SF_LIST(sf_occurrence) sf_occurrences;

sf_graph *sf_scheduled_graph(const sf_sched *sched);
/* The primitives that were recorded for kernels. */
const sf_primitive_list *sf_recorded_primitives(const sf_sched *sched);

/* Validates the tensors' loops. Gives the values that simplifying must keep track of: none, if no
 * call has changed a tensor. */
sf_status sf_prepare_tensors(sf_sched *sched, sf_followed *out_followed, sf_error *err);

/* A kernel whose schedule is being worked out, once for all its variants. */
typedef struct {
  sf_arena arena;
  sf_env *env;
  const sf_machine *machine;
  const sf_kernel *kernel;
  int64_t literals[SF_MAX_AXES]; /* each axis's extent if that is constant, otherwise 0 */
  const sf_occurrences *occurrences;

  sf_schedule schedule; /* stays all zeros if the kernel is left to the automatic schedulers */
  sf_assumptions assumed;
  sf_sym points; /* how far the longest nest counts, or null */
} sf_scheduled_kernel;

/* Records the primitives that the loops of the kernel's tensors amount to. */
sf_status sf_translate_tensors(const sf_sched *sched, sf_scheduled_kernel *scheduled,
                               sf_error *err);

#endif
