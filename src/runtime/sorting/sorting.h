/* sorting.h: the host's half of a generated sort. Its texts are in codegen/sorting. */
#ifndef SF_SORTING_H
#define SF_SORTING_H

#include "runtime/program.h"
#include "runtime/sorting/prelude/sort_params.h"

enum { SF_SORT_PIECES, SF_MERGE_PIECES, SF_SORT_ENTRIES };
enum { SF_MOST_SORT_LAUNCHES = 32 };

static inline bool sf_is_sort(const sf_image_step *step) {
  return step->kind == SF_RUN_PRODUCT && step->product.product.op == SF_OP_SORT;
}

typedef struct {
  int entry;
  sf_launch launch;      /* less its stream and parameters */
  sf_sort_params params; /* less its addresses */
} sf_sort_launch;

/* False if the call is left to the library. */
bool sf_generates_sort(const sf_running *run, const sf_image_step *step);
/* One class serves all sizes. */
void sf_sort_class(const sf_image_step *step, sf_class *out_class);
/* Gives the count of launches, which is 0 for empty results and for rows that are too long. */
int sf_plan_sort(const sf_running *run, const sf_image_step *step, sf_sort_launch *out_launches);
/* The results have their memory. */
sf_status sf_run_sort(const sf_running *run, int number, sf_error *err);

#endif
