/* Reductions along rows that are too long for a GPU's registers. A row that is needed again waits
 * in the shared memory of a block or cluster; any other is streamed through.
 *
 * The class's `depth` is the warps of a block that share a row. If it is staged, `team` is 2 if a
 * cluster's blocks do; otherwise that is the threads of a warp that do. */
#include "kernel/classes/classes.h"

enum {
  /* A second read is faster with only one block resident, or with two of peeled rows.
   */
  MOST_STAGED_BYTES = 110 << 10,
  MOST_RAGGED_BYTES = 68 << 10,
  SHARED_RESERVE = 4096
};

int sf_vectors_of_step(const sf_kernel *kernel, const sf_class *class) {
  enum { FEWEST = 4, MOST = 16, REGISTERS = 16 };
  int registers = 0;
  for (int f = 0; f < kernel->forms.count; f++) {
    const sf_form *form = &kernel->forms.items[f];
    if (form->use == SF_FORM_LOAD && class->forms[f].moves >> (class->count - 1))
      registers += (int)sf_ceildiv((int64_t)sf_dtype_bytes(form->dtype) * class->lanes, 4);
  }
  if (class->lanes > 2 || class->is_empty || sf_is_large(kernel)) return FEWEST;
  return registers * MOST <= REGISTERS       ? MOST
         : registers * MOST <= 2 * REGISTERS ? MOST / 2
                                             : FEWEST;
}

void sf_choose_row_vectors(const sf_geometry *g, sf_class *class) {
  enum { SHORTEST_READ_RUN = 32, SHORTEST_STORED_RUN = 128 };
  int last = g->count - 1;
  sf_choose_vectors(g, g->first_inner, true, class);
  if (!g->machine->is_cuda || g->first_inner == last || class->lanes > 2 ||
      g->dimensions[last].extent <
          (sf_has_later_pass(g->kernel, true) ? SHORTEST_STORED_RUN : SHORTEST_READ_RUN))
    return;
  sf_class by_run;
  memcpy(&by_run, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, last, true, &by_run);
  if (by_run.lanes > 2 * class->lanes) memcpy(class, &by_run, sf_class_bytes(g->kernel));
}

static bool fit_shared(const sf_geometry *g, sf_class *class) {
  sf_held held;
  sf_find_held(g->kernel, false, &held);
  int64_t run = g->dimensions[g->count - 1].extent;
  int64_t elements = sf_peels_each_run(class)
                         ? g->inner_size / run * sf_vector_count(class, run) * class->lanes
                         : g->inner_size;
  int64_t bytes = elements * held.bytes, each = bytes / g->machine->max_cluster;
  /* Narrow vectors cannot be copied past the registers. */
  bool is_narrow = class->lanes == 1 || held.bytes * class->lanes < g->machine->vector_bytes;
  if (is_narrow && bytes > SF_STAGED_BYTES) return false;
  bool is_copied = sf_holds_only_loads(g->kernel, &held);
  bool is_plain = is_copied && class->divisible;
  if (!held.count || each > sf_min(is_plain ? MOST_STAGED_BYTES : MOST_RAGGED_BYTES,
                                   g->machine->shared_per_block - SHARED_RESERVE))
    return false;
  bool has_few_warps = is_plain || (is_copied && each <= SF_STAGED_BYTES);
  class->mode = SF_STAGED_ROWS;
  class->team = bytes > SF_STAGED_BYTES && g->machine->max_cluster > 1 ? 2 : 1;
  class->depth = has_few_warps ? SF_FEW_WARPS : SF_MANY_WARPS;
  return true;
}

/* Merging tuples costs as much as many elements, so no more threads share a row than it takes to
 * fill the chip or to give each a fair share. False if a block is too few. */
static bool fit_stream(const sf_geometry *g, sf_class *class) {
  enum { FAIR_SHARE = 32, FEWEST_THREADS = 8, RESIDENT_THREADS = 512, FEW_VECTORS = 16 };
  int64_t vectors = sf_vector_count(class, g->inner_size);
  int64_t fair = sf_min(sf_ceildiv(vectors, FAIR_SHARE), (int64_t)SF_FEW_WARPS * SF_WARP);
  int64_t filling =
      sf_ceildiv((int64_t)RESIDENT_THREADS * g->machine->processors, sf_max(g->outer_size, 1));
  int64_t threads = sf_power_of_two_from(sf_max(sf_max(fair, filling), FEWEST_THREADS));
  if (threads > SF_BLOCK_THREADS && vectors > (int64_t)FEW_VECTORS * SF_BLOCK_THREADS) return false;
  if (class->is_empty || threads > SF_BLOCK_THREADS) threads = SF_BLOCK_THREADS;
  class->mode = SF_STREAMED_ROWS;
  class->team = (uint8_t)sf_min(threads, SF_WARP);
  class->depth = (uint8_t)sf_max(threads / SF_WARP, 1);
  return true;
}

bool sf_classify_long_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || !g->machine->is_cuda || g->kernel->reduces & SF_KEPT)
    return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_row_vectors(g, &chosen);
  bool is_read_again = !class->is_empty && sf_has_later_pass(g->kernel, true);
  if (!(is_read_again ? fit_shared : fit_stream)(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}
