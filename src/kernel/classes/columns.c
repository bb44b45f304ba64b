/* Reductions across contiguous memory: neighbouring threads and lanes take neighbouring results.
 *
 * On a GPU the class's `team` is the base-2 logarithm of the threads across, the rest of the block
 * sharing the rows, and `unroll` is the rows that a thread takes at once. If those are all that it
 * has, they are held in registers, and `depth` is the vectors of each row that it takes. A CPU
 * holds the costly terms of a block that its cache has room for. */
#include "kernel/classes/classes.h"

enum {
  FEW_ROWS = 16,
  FEW_STEPS = 4,
  MOST_REGISTERS = 32,
  MOST_HELD_ELEMENTS = 1 << 20,
  SHORTEST_SEGMENT = 64 /* the bytes of a row that a block reads */
};

static void share_columns(const sf_geometry *g, sf_class *class) {
  if (!g->machine->is_cuda) return;
  int64_t across = sf_power_of_two_from(sf_vector_count(class, g->inner_size));
  across = sf_min(across, g->outer_size <= FEW_ROWS ? SF_BLOCK_THREADS : SF_WARP);
  class->team = (uint8_t)__builtin_ctzll((uint64_t)across);
  class->unroll = class->lanes > 1 ? 4 : 8;
}

static int64_t cpu_blocks(const sf_geometry *g, const sf_class *class) {
  int64_t columns = sf_max(g->dimensions[g->count - 1].extent, 1);
  return g->inner_size / columns * sf_ceildiv(sf_vector_count(class, columns), SF_CPU_RUN);
}

static bool fills_the_machine(const sf_geometry *g, const sf_class *class) {
  int64_t vectors = sf_vector_count(class, g->inner_size);
  if (!g->machine->is_cuda)
    return !sf_is_worth_threads(g) ||
           cpu_blocks(g, class) >= (int64_t)SF_BLOCKS_PER_WORKER * g->workers ||
           g->outer_size <= FEW_ROWS;
  int64_t rows_per_step = (int64_t)(SF_BLOCK_THREADS >> class->team) * class->unroll;
  return vectors >> class->team >= (int64_t)(SF_COLUMN_BLOCKS - 1) * g->machine->processors ||
         g->outer_size <= FEW_STEPS * rows_per_step;
}

static void try_holding(const sf_geometry *g, sf_class *class) {
  if (class->is_empty || (g->outer_size > FEW_ROWS && !sf_has_later_pass(g->kernel, false))) return;
  int bytes = 0, widest = 1;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    if (form->use != SF_FORM_LOAD || !(class->forms[f].moves >> g->first_inner)) continue;
    int own = sf_dtype_bytes(form->dtype) * class->lanes;
    bytes += (int)sf_max(own, 4);
    widest = (int)sf_max(widest, own);
  }
  int64_t registers = sf_max(bytes / 4, 2);
  int most = sf_power_of_two_from(sf_max(MOST_REGISTERS / registers, 1) + 1) / 2;
  int across =
      (int)sf_min(sf_power_of_two_from(sf_vector_count(class, g->inner_size)), SF_BLOCK_THREADS);
  while (g->outer_size > (int64_t)SF_BLOCK_THREADS / across * most) {
    across /= 2;
    if (across * widest < SHORTEST_SEGMENT) return;
  }
  class->mode = SF_HELD_COLUMNS;
  class->team = (uint8_t)__builtin_ctz((unsigned)across);
  class->unroll =
      (uint8_t)sf_power_of_two_from(sf_ceildiv(g->outer_size, SF_BLOCK_THREADS / across));
  class->depth = (uint8_t)(across < SF_BLOCK_THREADS ? 1 : sf_max(most / 2 / class->unroll, 1));
}

static void try_holding_on_cpu(const sf_geometry *g, sf_class *class) {
  if (!class->is_empty && g->outer_size <= SF_SHORT_COLUMN) {
    class->mode = SF_SHORT_COLUMNS;
    return;
  }
  int64_t width = sf_min(g->dimensions[g->count - 1].extent, (int64_t)SF_CPU_RUN * class->lanes);
  if (class->is_empty || g->outer_size > MOST_HELD_ELEMENTS / width ||
      !sf_has_later_pass(g->kernel, true))
    return;
  sf_held held;
  sf_find_held(g->kernel, true, &held);
  if (held.count) class->mode = SF_HELD_COLUMNS;
}

bool sf_classify_columns(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_KEPT || g->kernel->reduces != SF_REDUCED) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, false, &chosen);
  share_columns(g, &chosen);
  (g->machine->is_cuda ? try_holding : try_holding_on_cpu)(g, &chosen);
  if (!fills_the_machine(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

/* Any reduction can be split among blocks. One over the outer level is laid out as columns are. */
bool sf_classify_split(sf_geometry *g, sf_class *class) {
  bool has_columns = g->kernel->reduces & ~(unsigned)g->inner_level;
  sf_choose_vectors(g, g->first_inner, !has_columns, class);
  if (has_columns) share_columns(g, class);
  return true;
}
