/* program.h: an image on a machine, and one run of it. */
#ifndef SF_RUNTIME_PROGRAM_H
#define SF_RUNTIME_PROGRAM_H

#include "runtime/image.h"

typedef struct sf_running sf_running;
typedef struct sf_records sf_records;
typedef struct sf_piece sf_piece;

/* An input that the program supplies itself. */
typedef struct {
  int argument;
  sf_tensor tensor;
} sf_bound_weight;

struct sf_program {
  sf_image *image;
  const sf_machine *machine;
  int weight_count;
  const sf_bound_weight *weights; /* by rising argument */
  sf_program *otherwise;          /* a bundle's next case, for a call that breaks a guard */
  /* Gives a family the variant that this step needs, and later steps theirs. NULL where there is no
   * compiler. */
  sf_status (*add_variants)(const sf_running *run, int step, const sf_family *family,
                            const sf_class *class, sf_error *err);
  void (*destroy)(sf_program *program);
  _Atomic(sf_records *) records;
};

/* run.c, steps.c and kernels.c */

typedef struct {
  char *data;
  void *owner;
  bool is_held; /* the run must release or return it */
} sf_memory_block;

struct sf_running {
  const sf_program *program;
  const sf_image *image; /* the program's, or its careful twin */
  const sf_host *host;
  const sf_datum *arguments;
  int64_t *slots;
  sf_memory_block *blocks; /* for each buffer; no data counts as aligned */
  int workers;
  volatile int64_t *faults;
  sf_piece *piece; /* NULL if the run does not replay */
};

static inline int sf_workers_of(const sf_program *program) {
  return program->machine->is_cuda ? 1 : sf_cpu_threads();
}
/* Binds the arguments for a run that only looks at its steps. Needs a rescuer. */
sf_status sf_start_dry_run(sf_arena *arena, const sf_program *program, const sf_image *image,
                           int argument_count, const sf_datum *arguments, sf_running *out_run,
                           sf_error *err);

/* Moves `number` past the step, and past those that ran as one with it. `room` holds the image's
 * `most_tensors`, and then its `most_sizes`. */
sf_status sf_run_step(const sf_running *run, int *number, sf_tensor *room, sf_error *err);
/* Fills in a step's numbers. False if it has nothing to store. */
bool sf_bind_step(const sf_running *run, const sf_image_step *step, sf_geometry *out_geometry);
/* The same, and its class. */
bool sf_classify_step(const sf_running *run, const sf_image_step *step, sf_geometry *out_geometry,
                      sf_class *out_class);
/* Memory for one step's launches, aligned to SF_SCRATCH_ALIGNMENT. The caller releases it if it is
 * held. */
sf_status sf_take_scratch(const sf_running *run, int64_t bytes, sf_memory_block *out_block,
                          sf_error *err);
/* For a class that has no variant yet, or one that is not loaded. */
sf_status sf_obtain_variant(const sf_running *run, int number, const sf_family *family,
                            const sf_class *class, sf_variant **variant, sf_error *err);
sf_status sf_run_kernels(const sf_running *run, int number, sf_error *err);
/* Reports a test that failed in a kernel. */
sf_status sf_take_fault(const sf_running *run, sf_error *err);
void sf_set_blocking(const sf_running *run, bool is_blocking);

/* overlap.c */

/* Whether an input that the image writes may share memory with another input. */
sf_status sf_find_overlap(const sf_image *image, const sf_datum *arguments, bool *out_overlaps,
                          sf_error *err);

#endif
