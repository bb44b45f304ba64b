/* Reductions along rows that fit the registers of a GPU's warp, block or cluster.
 *
 * The class's `team` is the threads of a warp that share a row, or 2 if a cluster's blocks do;
 * `unroll` is the vectors of a row that a thread takes, and `depth` the rows. A block has
 * one row, and its depth is 1 only if the rows are few. */
#include "kernel/classes/classes.h"

#include <limits.h>

enum {
  MOST_THREADS = 512,
  MOST_REGISTERS = 32,
  REGISTERS_WITH_COLUMNS = 48,
  MOST_UNROLL = 8,
  MOST_PEELED_UNROLL = 6,
  PACKED_UNROLL = 10,
  MOST_UNPEELED_VECTORS = 12,
  FEW_ROWS = 64,
  MANY_ROWS = 8 /* for each multiprocessor */
};

/* The registers that one vector of a row takes up, for its loads and its column sums. */
static int registers_per_vector(const sf_geometry *g, const sf_class *class) {
  uint32_t inner = 1U << (g->count - 1), outer = (1U << g->first_inner) - 1;
  int bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    uint32_t moves = class->forms[f].moves;
    if (form->use == SF_FORM_LOAD && moves & inner && (moves & outer || g->outer_size == 1))
      bytes += sf_dtype_bytes(form->dtype);
  }
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (sf_is_reduction(term) && term->ref == SF_KEPT) bytes += sf_dtype_bytes(term->dtype);
  }
  return (int)sf_max(bytes * class->lanes / 4, 1);
}

/* A power of two. */
static int most_unroll(const sf_geometry *g, const sf_class *class, int registers) {
  int64_t most = sf_min(registers / registers_per_vector(g, class), class->lanes > 1 ? 4 : 8);
  return sf_power_of_two_from(sf_max(most, 1) + 1) / 2;
}

static void fit_warp(int64_t vectors, int most, sf_class *class) {
  enum { WIDE_TEAM = 16 };
  int capacity = sf_power_of_two_from(vectors);
  /* Masks cost only the first vector of each thread, so a peeled row wants more of them. */
  int wanted = (int)sf_min(capacity >= (class->lanes == 1 ? WIDE_TEAM : SF_WARP) &&
                                   (class->is_peeled || class->lanes == 1)
                               ? 4
                               : 2,
                           most);
  int unroll = (int)sf_max(capacity / SF_WARP,
                           sf_min(wanted, class->lanes == 1 ? capacity : (capacity + 1) / 2));
  bool is_snug = most >= 4 && unroll <= 4 && capacity >= (class->lanes == 1 ? 4 : WIDE_TEAM) &&
                 4 * vectors <= 3 * capacity;
  class->mode = SF_IN_WARP;
  class->team = (uint8_t)(capacity / (is_snug ? 4 : unroll));
  class->unroll = (uint8_t)(is_snug ? 3 : unroll);
  class->depth = (uint8_t)sf_max((class->lanes == 1 ? most : sf_min(2, most)) / class->unroll, 1);
}

bool sf_shifts_loads(const sf_kernel *kernel, const sf_class *class) {
  for (int f = 0; f < kernel->forms.count && class->is_peeled; f++)
    if (kernel->forms.items[f].use == SF_FORM_LOAD && class->forms[f].unit &&
        !class->forms[f].aligned)
      return true;
  return false;
}

bool sf_folds_whole(const sf_kernel *kernel) {
  return !sf_also_reduces_columns(kernel) && sf_has_later_pass(kernel, false) &&
         !sf_has_later_pass(kernel, true);
}

bool sf_stays_packed(const sf_kernel *kernel) {
  int narrowest = INT_MAX;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind == SF_TERM_LOAD && term->axes & kernel->reduced)
      narrowest = (int)sf_min(narrowest, sf_dtype_bytes(term->dtype));
    if (!sf_is_reduction(term) || term->pass > 1) continue;
    const sf_term *operand = sf_term_of(kernel, sf_before_widening(kernel, term->operands[0]));
    if (term->op != SF_OP_MAXIMUM || sf_dtype_bytes(operand->dtype) > narrowest) return false;
  }
  return sf_folds_whole(kernel);
}

/* Whether a thread has room for PACKED_UNROLL vectors. */
static bool packs(const sf_geometry *g, const sf_class *class) {
  return class->lanes > 1 && sf_stays_packed(g->kernel) &&
         MOST_UNROLL * registers_per_vector(g, class) <= MOST_REGISTERS;
}

/* Only the even ones of so many are worth a class. */
static int64_t packed_unroll(int64_t vectors, int64_t threads) {
  int64_t unroll = sf_ceildiv(vectors, threads);
  return unroll > 4 ? unroll + unroll % 2 : unroll;
}

/* Shifted loads cost so many instructions that idle threads show, and are worth more classes. The
 * same goes for the work that each thread does once for its row, if that is all read, and for a
 * second warp that would be half idle. */
static bool fit_warp_closely(const sf_geometry *g, int64_t vectors, sf_class *class) {
  bool only_reads = class->lanes > 1 && sf_folds_whole(g->kernel), is_packed = packs(g, class);
  int team = sf_power_of_two_from(sf_ceildiv(vectors, is_packed ? PACKED_UNROLL : MOST_UNROLL));
  int64_t unroll = is_packed ? packed_unroll(vectors, team) : sf_ceildiv(vectors, team);
  bool spares_warp = team == SF_WARP && class->lanes > 1 && unroll <= MOST_PEELED_UNROLL;
  if ((only_reads ? vectors <= 2 : team < 4) || team > SF_WARP ||
      sf_also_reduces_columns(g->kernel) ||
      !(only_reads || spares_warp || sf_shifts_loads(g->kernel, class)))
    return false;
  if (!is_packed && ((class->is_peeled && unroll > MOST_PEELED_UNROLL) ||
                     unroll * registers_per_vector(g, class) > MOST_REGISTERS))
    return false;
  class->team = (uint8_t)team;
  class->unroll = (uint8_t)unroll;
  class->depth = 1;
  return true;
}

int sf_most_row_threads(const sf_kernel *kernel) {
  return sf_also_reduces_columns(kernel) ? SF_BLOCK_THREADS : MOST_THREADS;
}

/* A stream loads while it computes, where a block that holds its row does one and then the other.
 * Only small blocks of many loads make up for that. */
static bool fit_block_closely(const sf_geometry *g, int64_t vectors, sf_class *class) {
  enum { MOST_WARPS = 10 };
  int64_t warps = sf_ceildiv(vectors, (int64_t)SF_WARP * PACKED_UNROLL);
  if (!packs(g, class) || warps > MOST_WARPS) return false;
  class->mode = SF_IN_BLOCK;
  class->team = 1;
  class->unroll = (uint8_t)packed_unroll(vectors, warps * SF_WARP);
  return true;
}

static bool fit_block(const sf_geometry *g, int64_t vectors, int most, sf_class *class) {
  if (sf_folds_whole(g->kernel) && g->outer_size >= (int64_t)MANY_ROWS * g->machine->processors)
    return fit_block_closely(g, vectors, class);
  int64_t blocks = sf_ceildiv(vectors, (int64_t)most * sf_most_row_threads(g->kernel));
  if (blocks > (sf_also_reduces_columns(g->kernel) ? g->machine->max_cluster : 1)) return false;
  class->mode = SF_IN_BLOCK;
  class->team = (uint8_t)sf_min(blocks, 2);
  /* Three vectors a thread, where a fourth would leave much of a small block idle. */
  bool is_snug =
      class->is_peeled && most == 4 && vectors <= (int64_t)3 * 3 * SF_WARP &&
      sf_ceildiv(vectors, (int64_t)3 * SF_WARP) == sf_ceildiv(vectors, (int64_t)4 * SF_WARP);
  class->unroll = (uint8_t)(is_snug ? 3 : most);
  return true;
}

/* The norms of a decoding step take as long as one thread's instructions, so it gets one vector. */
static bool fit_few_rows(const sf_geometry *g, int64_t vectors, sf_class *class) {
  if (!g->precedes_matmul || g->outer_size > FEW_ROWS || vectors <= SF_WARP ||
      vectors > 2 * MOST_THREADS || sf_also_reduces_columns(g->kernel) ||
      !sf_has_later_pass(g->kernel, false))
    return false;
  class->mode = SF_IN_BLOCK;
  class->team = class->depth = 1;
  class->unroll = (uint8_t)sf_ceildiv(vectors, MOST_THREADS);
  return true;
}

bool sf_classify_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || !g->machine->is_cuda || class->is_empty) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, !sf_also_reduces_columns(g->kernel) || g->first_inner == 1,
                    &chosen);
  int unpeeled = sf_stays_packed(g->kernel) ? MOST_UNPEELED_VECTORS / 3 : MOST_UNPEELED_VECTORS;
  if (!chosen.divisible && g->inner_size <= (int64_t)unpeeled * chosen.lanes)
    memcpy(&chosen, class, sf_class_bytes(g->kernel));
  int64_t vectors = sf_vector_count(&chosen, g->inner_size);
  int registers = sf_also_reduces_columns(g->kernel) ? REGISTERS_WITH_COLUMNS : MOST_REGISTERS;
  int most = most_unroll(g, &chosen, registers);
  if (fit_few_rows(g, vectors, &chosen))
    chosen.mode = SF_IN_BLOCK;
  else if (fit_warp_closely(g, vectors, &chosen))
    chosen.mode = SF_IN_WARP;
  else if (vectors <= (int64_t)SF_WARP * most)
    fit_warp(vectors, most, &chosen);
  else if (!fit_block(g, vectors,
                      sf_also_reduces_columns(g->kernel) ? most_unroll(g, &chosen, 2 * registers)
                                                         : most,
                      &chosen))
    return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}
