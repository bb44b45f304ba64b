/* Reductions along rows that are too long for a GPU's registers. A row that is needed again waits
 * in the shared memory of a block or cluster; any other is streamed through.
 *
 * The class's `team` is 2 if a cluster's blocks share a row, and `depth` is a block's warps. */
#include "kernel/classes/classes.h"

enum { SHARED_RESERVE = 4096, FEW_STEPS = 4, ROWS_PER_PROCESSOR = 6 };

static bool is_copied_plainly(const sf_kernel *kernel, const sf_held *held) {
  for (int i = 0; i < held->count; i++)
    if (sf_term_of(kernel, held->terms[i])->kind != SF_TERM_LOAD) return false;
  return true;
}

static bool fit_shared(const sf_geometry *g, sf_class *class) {
  sf_held held;
  sf_find_held(g->kernel, false, &held);
  int64_t bytes = g->inner_size * held.bytes, each = bytes / g->machine->max_cluster;
  if (!held.count || each + SHARED_RESERVE > g->machine->shared_per_block) return false;
  bool has_few_warps = each <= SF_STAGED_BYTES && is_copied_plainly(g->kernel, &held);
  class->mode = SF_STAGED_ROWS;
  class->team = bytes > SF_STAGED_BYTES && g->machine->max_cluster > 1 ? 2 : 1;
  class->depth = has_few_warps ? SF_FEW_WARPS : SF_MANY_WARPS;
  return true;
}

bool sf_classify_long_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || !g->machine->is_cuda || g->kernel->reduces & SF_KEPT)
    return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, true, &chosen);
  if (class->is_empty || !sf_has_later_pass(g->kernel, true) || !fit_shared(g, &chosen)) {
    chosen.mode = SF_STREAMED_ROWS;
    if (g->outer_size < (int64_t)ROWS_PER_PROCESSOR * g->machine->processors &&
        sf_vector_count(&chosen, g->inner_size) >
            (int64_t)FEW_STEPS * SF_BLOCK_THREADS * SF_STEP_VECTORS)
      return false;
  }
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}
