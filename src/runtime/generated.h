/* generated.h: choosing, in each call, what computes a matmul. */
#ifndef SF_GENERATED_H
#define SF_GENERATED_H

#include "runtime/program.h"
#include "runtime/tiles/tiles.h"

typedef struct {
  const sf_image_step *epilogue; /* NULL if nothing is generated */
  int steps;                     /* how many it does the work of */
  unsigned stored;               /* a bit for each of those whose matmul's result it stores */
  const char *reason;
  double time; /* that its main loop expects, with a library's as 1 */
  sf_tile_problem problem;
  sf_geometry geometry, prologues[2];
  sf_class class;
} sf_matmul_choice;

static inline bool sf_may_generate(const sf_image_step *step) {
  return step->kind == SF_RUN_PRODUCT ? step->alone >= 0 : step->prologue_count > 0;
}

static inline bool sf_lacks_library(const sf_image_step *step) {
  return step->kind == SF_RUN_PRODUCT && step->product.library == SF_LIBRARY_NONE;
}

/* For such a step. Where a family is complete, it chooses among the variants that it has. */
void sf_choose_matmul(const sf_running *run, int number, sf_matmul_choice *out_choice);

/* tile_problem.c */

/* Fills in a choice for the steps from `first` on, with their fused epilogue or the one that only
 * stores. Returns NULL, or else why it cannot be used. An empty result sets no epilogue. */
const char *sf_try_epilogue(const sf_running *run, const sf_image_step *first, bool is_fused,
                            sf_matmul_choice *choice);
/* Gives the general class to a choice that only stores, and was refused its own. */
void sf_take_general_class(const sf_running *run, const sf_image_step *step,
                           sf_matmul_choice *choice);
/* The class that a matmul can always run in by itself. */
void sf_general_matmul_class(const sf_program *program, const sf_image *image,
                             const sf_image_step *step, sf_class *out_class);

/* kernels.c. The buffers that the epilogue stores to have their memory. */
sf_status sf_run_generated(const sf_running *run, int number, sf_matmul_choice *choice,
                           sf_error *err);

#endif
