/* Reductions along contiguous rows on a CPU, where whole rows keep its threads busy. */
#include "kernel/classes/classes.h"

enum { LONGEST_HELD_ROW = 1 << 20, ROWS_PER_WORKER = 4 };

/* Whether other rows lie between the pieces of a row, as between the images of a channel. */
static bool interleaves(const sf_geometry *g) {
  const sf_dimension *pieces = &g->dimensions[g->first_inner], *rows = pieces - 1;
  for (int f = 0; f < g->kernel->forms.count && g->first_inner < g->count - 1; f++)
    if (g->kernel->forms.items[f].use == SF_FORM_LOAD && rows->strides[f] > 0 &&
        rows->strides[f] < pieces->strides[f])
      return true;
  return false;
}

bool sf_classify_cpu_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || g->machine->is_cuda) return false;
  bool is_uneven =
      g->outer_size < (int64_t)ROWS_PER_WORKER * g->workers && g->outer_size % g->workers;
  if ((is_uneven && sf_is_worth_threads(g)) || g->inner_size > LONGEST_HELD_ROW) return false;
  sf_choose_vectors(g, g->count - 1, false, class);
  bool is_one_run = g->count - g->first_inner == 1 && g->inner_size <= SF_CPU_RUN * class->lanes;
  class->mode = is_one_run ? SF_ONE_RUN : interleaves(g) ? SF_INTERLEAVED_RUNS : SF_MANY_RUNS;
  return true;
}
