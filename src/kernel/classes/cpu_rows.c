/* Reductions along contiguous rows on a CPU, where whole rows keep its threads busy. */
#include "kernel/classes/classes.h"

enum { LONGEST_HELD_ROW = 1 << 20, ROWS_PER_WORKER = 4 };

bool sf_classify_cpu_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || g->machine->is_cuda) return false;
  bool is_uneven =
      g->outer_size < (int64_t)ROWS_PER_WORKER * g->workers && g->outer_size % g->workers;
  if ((is_uneven && sf_is_worth_threads(g)) || g->inner_size > LONGEST_HELD_ROW) return false;
  sf_choose_vectors(g, g->count - 1, false, class);
  bool is_one_run = g->count - g->first_inner == 1 && g->inner_size <= SF_CPU_RUN * class->lanes;
  class->mode = is_one_run ? SF_ONE_RUN : SF_MANY_RUNS;
  return true;
}
