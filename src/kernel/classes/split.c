/* Any reduction can be split among blocks. One over the outer level is laid out as columns are. */
#include "kernel/classes/classes.h"

static bool continues_last(const sf_geometry *g, int form) {
  return sf_is_chained(&g->dimensions[g->first_inner - 1], &g->dimensions[g->count - 1], form);
}

bool sf_try_wrapping(const sf_geometry *g, sf_class *class) {
  uint32_t last = 1U << (g->count - 1), both = 1U << (g->first_inner - 1) | last;
  if (!class->is_peeled || g->dimensions[g->count - 1].extent < class->lanes ||
      g->kernel->reduces != SF_REDUCED || !sf_has_later_pass(g->kernel, true) ||
      !continues_last(g, class->anchor))
    return false;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if ((class->forms[f].moves & both) == both &&
        (g->kernel->forms.items[f].is_indirect || !continues_last(g, f)))
      return false;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (continues_last(g, f)) class->forms[f].chained |= last;
  class->is_long = true;
  return true;
}

/* A thread needs several runs of its phase. Half vectors are faster than peeled ones. */
static bool try_wrapping_runs(const sf_geometry *g, sf_class *class) {
  enum { FEWEST_RUNS = 64, SHORTEST_RUN = 32, HALF_VECTOR = 4 };
  int last = g->count - 1;
  int64_t run = g->dimensions[last].extent;
  if (!g->machine->is_cuda || g->first_inner != last - 1 ||
      g->dimensions[last - 1].extent < FEWEST_RUNS || run < SHORTEST_RUN || run % HALF_VECTOR == 0)
    return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, last, true, &chosen);
  if (!sf_try_wrapping(g, &chosen)) return false;
  chosen.mode = SF_WRAPPED_STORES;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

bool sf_classify_split(sf_geometry *g, sf_class *class) {
  if (g->kernel->reduces & ~(unsigned)g->inner_level) {
    sf_split_columns(g, class);
  } else if (!try_wrapping_runs(g, class)) {
    sf_choose_row_vectors(g, class);
    bool has_short_runs =
        g->first_inner < g->count - 1 && g->dimensions[g->count - 1].extent <= SF_BLOCK_THREADS / 2;
    if (g->machine->is_cuda && !class->is_empty && class->lanes == 1 && has_short_runs)
      class->mode = SF_WHOLE_ROWS;
  }
  return true;
}
