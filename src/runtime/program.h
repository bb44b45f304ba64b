/* program.h: a plan in the form that runs. Every size in it is a slot of one flat code. */
#ifndef SF_RUNTIME_PROGRAM_H
#define SF_RUNTIME_PROGRAM_H

#include "fuse/plan.h"
#include "graph/bind.h"
#include "runtime/variant.h"

/* A tensor on a buffer's memory. A slot of -1 is not known before the call that makes it. */
typedef struct {
  int buffer;
  sf_dtype dtype;
  int rank, offset;
  int *sizes, *strides;
} sf_window;

typedef struct {
  int buffer, origin;
  int bytes; /* of an element; 1 for an index */
} sf_form_slots;

typedef SF_LIST(int) sf_numbers;

typedef struct {
  const sf_plan_step *planned;
  sf_numbers allocated, released; /* buffers: before the step, and after it */
  int stage;                      /* the binder's, or 0 */

  sf_family *family;
  int *extents, *strides; /* strides[axis * forms + form] */
  sf_form_slots *forms;
  int *scalars; /* -1 for a scalar input */

  sf_window *operands; /* of a call or an item */
  int *sizes;
  sf_window *described, *results; /* before and after the call; buffer 0 if nothing uses one */
} sf_run_step;

struct sf_program {
  sf_arena arena;
  sf_graph *graph;
  sf_options options;
  const sf_machine *machine;
  sf_plan plan;
  sf_sym_code *code;
  sf_binder *binder;
  sf_window *buffers; /* each as a whole */
  int *arguments;     /* for each buffer: the argument that it is, or -1 */
  SF_LIST(sf_run_step) steps;
  SF_LIST(sf_family *) families;
  sf_window *outputs;
  int most_tensors, most_sizes; /* of any call */
  /* The same graph, for a call in which an input that is written overlaps another. */
  struct sf_program *careful;
};

/* assemble.c */

/* The table of steps and slots for a program whose plan is made. */
sf_status sf_assemble(sf_program *program, sf_error *err);

/* run.c and kernels.c */

typedef struct {
  char *data;
  void *owner;
  bool is_held; /* the run must release or return it */
} sf_memory_block;

typedef struct {
  sf_program *program;
  const sf_host *host;
  const sf_datum *arguments;
  int64_t *slots;
  sf_memory_block *blocks; /* for each buffer; no data counts as aligned */
  int workers;
  volatile int64_t *faults;
} sf_running;

static inline int sf_workers_of(const sf_program *program) {
  return program->machine->is_cuda ? 1 : sf_cpu_threads();
}
/* Binds the arguments for a run that only looks at its steps. Needs a rescuer. */
sf_status sf_start_dry_run(sf_arena *arena, sf_program *program, int argument_count,
                           const sf_datum *arguments, sf_running *out_run, sf_error *err);

/* Fills in a step's numbers and class. False if it has nothing to store. */
bool sf_classify_step(const sf_running *run, const sf_run_step *step, sf_geometry *out_geometry,
                      sf_class *out_class);
sf_status sf_run_kernels(const sf_running *run, int number, sf_error *err);
/* Reports a test that failed in a kernel. */
sf_status sf_take_fault(const sf_running *run, sf_error *err);
void sf_set_blocking(const sf_running *run, bool is_blocking);

/* overlap.c */

/* Whether an input that the program writes may share memory with another input. */
sf_status sf_find_overlap(const sf_program *program, const sf_datum *arguments, bool *out_overlaps,
                          sf_error *err);

#endif
