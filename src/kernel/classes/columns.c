/* Reductions across contiguous memory: neighbouring threads and lanes take neighbouring results.
 *
 * On a GPU the class's `team` is the base-2 logarithm of the threads across, the rest of the
 * block's `depth` warps sharing the rows, and `unroll` is the rows that a thread takes at once. If
 * those are all that it has, they are held in registers, and `depth` is the vectors of each row
 * that it takes. A wrapped slab's `team` is 1 if it takes a cluster. A CPU holds the costly terms
 * of a block that its cache has room for. */
#include "kernel/classes/classes.h"

enum {
  FEW_ROWS = 16,
  FEW_STEPS = 4,
  MOST_REGISTERS = 32,
  MOST_HELD_ELEMENTS = 1 << 20,
  SHORTEST_SEGMENT = 64, /* the bytes of a row that a block reads */
  FEWEST_ACROSS = 8
};

static uint8_t log_two(int64_t power) { return (uint8_t)__builtin_ctzll((uint64_t)power); }
static int power_of_two_within(int64_t value) {
  return sf_power_of_two_from(sf_max(value, 1) + 1) / 2;
}
static int64_t last_extent(const sf_geometry *g) { return g->dimensions[g->count - 1].extent; }

/* Whether the plain vectors that the class has are narrowed or shifted by rows at odd addresses. If
 * so, gives the class that peels them. */
static bool can_peel(const sf_geometry *g, const sf_class *class, sf_class *out_peeled) {
  memcpy(out_peeled, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->count - 1, true, out_peeled);
  return out_peeled->is_peeled;
}

/* A thread needs several rows of its phase, and most vectors must be whole. */
static void try_peeling(const sf_geometry *g, sf_class *class) {
  enum { FEWEST_ROWS = 64, SHORTEST_ROW = 24 };
  sf_class peeled;
  if (g->first_inner == 1 && g->kernel->reduces == SF_REDUCED && g->outer_size >= FEWEST_ROWS &&
      last_extent(g) >= SHORTEST_ROW && can_peel(g, class, &peeled))
    memcpy(class, &peeled, sf_class_bytes(g->kernel));
}

static int64_t gpu_blocks(const sf_geometry *g, const sf_class *class) {
  int64_t row = class->is_peeled ? last_extent(g) : sf_max(g->inner_size, 1);
  return g->inner_size / row * sf_ceildiv(row, sf_max(sf_block_columns(class), 1));
}

/* At most so many threads across. Of a whole warp, peeled columns take only as many as they need.
 */
static void spread_across(const sf_geometry *g, int64_t most, sf_class *class) {
  int64_t row = class->is_peeled ? last_extent(g) : g->inner_size;
  most = sf_min(most, sf_power_of_two_from(sf_vector_count(class, row)));
  class->team = log_two(sf_min(most, class->is_peeled ? SF_WARP : SF_BLOCK_THREADS));
}

/* No more warps than leave each thread about so many rows. */
static void count_warps(const sf_geometry *g, int rows, sf_class *class) {
  int64_t down = sf_power_of_two_from(sf_ceildiv(g->outer_size, rows));
  int64_t threads = sf_max(down, class->is_peeled ? class->lanes : 1) << class->team;
  class->depth = (uint8_t)sf_min(sf_max(threads / SF_WARP, 2), SF_BLOCK_THREADS / SF_WARP);
}

static int64_t resident_threads(const sf_geometry *g) {
  return (int64_t)SF_COLUMN_THREADS * g->machine->processors;
}

static void stream(const sf_geometry *g, int64_t across, sf_class *class) {
  spread_across(g, across, class);
  class->unroll = (uint8_t)sf_vectors_of_step(g->kernel, class);
  class->depth = SF_BLOCK_THREADS / SF_WARP;
}

/* Threads share a column only as far as the chip needs them to, for half a wave. */
static bool try_streaming(const sf_geometry *g, sf_class *class) {
  enum { ROWS_OF_THREAD = 32 };
  int64_t wanted = resident_threads(g) / 2, vectors = sf_vector_count(class, g->inner_size);
  int64_t down = sf_power_of_two_from(
      sf_min(sf_ceildiv(wanted, sf_max(vectors, 1)), g->outer_size / FEW_STEPS));
  stream(g, sf_max(SF_BLOCK_THREADS / down, class->lanes > 2 ? FEWEST_ACROSS : SF_WARP), class);
  if (class->is_peeled) count_warps(g, ROWS_OF_THREAD, class);
  int64_t threads = (int64_t) class->depth * SF_WARP;
  return gpu_blocks(g, class) * threads >= wanted ||
         g->outer_size <= FEW_STEPS * (threads >> class->team) * class->unroll;
}

/* Whether blocks that take pairs of vectors share no sector of memory. */
static bool keeps_to_sectors(const sf_geometry *g, const sf_class *class) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (class->forms[f].unit && class->forms[f].moves & 1 &&
        !sf_is_aligned(g, f, g->count - 1, 2 * class->lanes))
      return false;
  return !class->is_peeled;
}

/* Large clusters are no faster than a second read, and that comes sooner where neighbours write
 * parts of one sector, or where a column crosses very many pages. */
static int most_slab_blocks(const sf_geometry *g, bool is_sectored) {
  enum { FARTHEST_ELEMENT = 16 << 20, FEW_BLOCKS = 4, MANY_BLOCKS = 8 };
  int most = g->machine->max_cluster;
  if (g->outer_size * last_extent(g) > FARTHEST_ELEMENT)
    return is_sectored ? (int)sf_min(most, FEW_BLOCKS) : 1;
  return is_sectored ? most : (int)sf_min(most, MANY_BLOCKS);
}

/* For the partial results of every reducer, a block's and its peers', beside a slab. */
static bool leaves_room(const sf_geometry *g) {
  int64_t each = g->machine->max_cluster > 1 ? 24 << 10 : 12 << 10;
  return SF_SLAB_BYTES + g->kernel->reducers.count * each <= g->machine->shared_per_block;
}

/* A slab is all the rows of some columns. It waits in the shared memory of a block or cluster.
 * Narrow slabs make clusters small, but only wide ones have few shared sectors and ragged ends. */
static bool try_staging(const sf_geometry *g, sf_class *class) {
  enum {
    ROWS_OF_THREAD = 12,
    UNROLL = 2,
    SHORTEST_PEELED_ROW = 80,
    MOST_WIDE_ROWS = 512,
    LARGE_CLUSTER = 8
  };
  sf_held held;
  sf_find_held(g->kernel, false, &held);
  int64_t vector = (int64_t)held.bytes * class->lanes, column = g->outer_size * vector;
  if (vector < g->machine->vector_bytes || !leaves_room(g) ||
      (class->is_peeled && last_extent(g) < SHORTEST_PEELED_ROW))
    return false;
  bool is_sectored = keeps_to_sectors(g, class);
  int64_t most = (int64_t)SF_SLAB_BYTES * most_slab_blocks(g, is_sectored);
  int fewest = is_sectored ? FEWEST_ACROSS / 2 : 2 * FEWEST_ACROSS;
  if (!is_sectored && !class->is_peeled && column * fewest > most) fewest /= 2;
  spread_across(g, sf_max(power_of_two_within(SF_SLAB_BYTES / column), fewest), class);
  if (class->is_peeled && 3 * gpu_blocks(g, class) * sf_block_columns(class) > 4 * g->inner_size) {
    if (g->outer_size > MOST_WIDE_ROWS) return false;
    spread_across(g, SF_WARP, class);
  }
  int64_t bytes = column << class->team;
  if (class->is_peeled)
    bytes = column * sf_vector_count(class, sf_ceildiv(g->inner_size, gpu_blocks(g, class)));
  if (bytes > most) return false;
  class->mode = bytes > SF_SLAB_BYTES ? SF_CLUSTERED_COLUMNS : SF_STAGED_COLUMNS;
  class->unroll = UNROLL;
  count_warps(g, ROWS_OF_THREAD, class);
  if (bytes > (int64_t)LARGE_CLUSTER * SF_SLAB_BYTES) class->depth = SF_FEW_WARPS;
  return true;
}

/* Whether each load of a slab can be copied to shared memory as it is, and each store is a slab. */
static bool only_copies_slabs(const sf_geometry *g, const sf_class *class, const sf_held *held) {
  uint32_t both = 1U | 1U << (g->count - 1);
  int loads = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    if (form->use != SF_FORM_LOAD || (class->forms[f].moves & both) != both) continue;
    if (!class->forms[f].aligned ||
        sf_dtype_bytes(form->dtype) * class->lanes != g->machine->vector_bytes)
      return false;
    loads++;
  }
  for (int i = 0; i < g->kernel->stores.count; i++)
    if (g->kernel->stores.items[i].span != SF_TOP_LEVELS) return false;
  return loads && loads <= held->count && sf_holds_only_loads(g->kernel, held);
}

/* The bytes of one column's results, in all the reductions. */
static int result_bytes(const sf_kernel *kernel) {
  int bytes = 0;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (sf_is_reduction(term))
      bytes += (int)sf_max(sf_dtype_bytes(term->dtype), 4) *
               sf_reducer_of(kernel, term->reducer)->part_count;
  }
  return bytes;
}

/* A slab of whole odd rows is one run of vectors, with only two ragged ends. Each block of a
 * cluster sends all the others a result for every column, so that suits only short rows. */
static bool try_wrapped_slab(const sf_geometry *g, sf_class *class) {
  enum { FEWEST_ROWS = 64, SHORTEST_ROW = 16, LONGEST_SHARED_ROW = 256, FEW_BLOCKS = 2 };
  sf_class peeled;
  int64_t length = last_extent(g);
  if (g->first_inner > 1 || g->count < 3 || g->outer_size < FEWEST_ROWS || length < SHORTEST_ROW ||
      length > SF_MOST_WRAPPED_THREADS || !can_peel(g, class, &peeled) ||
      !sf_try_wrapping(g, &peeled))
    return false;
  sf_held held;
  sf_find_held(g->kernel, false, &held);
  if (!only_copies_slabs(g, &peeled, &held)) return false;
  int64_t threads = length * sf_ceildiv(SF_FEWEST_WRAPPED_THREADS, length);
  int64_t steps = sf_ceildiv(sf_vector_count(&peeled, g->outer_size * length), threads);
  int64_t blocks = sf_ceildiv(steps, sf_wrapped_steps(&held));
  int64_t most = length > LONGEST_SHARED_ROW ? 1 : g->machine->max_cluster;
  int64_t bytes =
      threads * peeled.lanes * sf_ceildiv(steps, blocks) * held.bytes +
      (threads * peeled.lanes + (blocks > 1 ? most * length : 0)) * result_bytes(g->kernel);
  if (blocks > most || FEW_BLOCKS * bytes > g->machine->shared_per_block ||
      g->inner_size / length * blocks < (int64_t)FEW_BLOCKS * g->machine->processors)
    return false;
  memcpy(class, &peeled, sf_class_bytes(g->kernel));
  class->mode = SF_WRAPPED_COLUMNS;
  class->team = blocks > 1;
  return true;
}

static bool try_holding(const sf_geometry *g, int shortest_segment, sf_class *class) {
  int bytes = 0, widest = 1;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    if (form->use != SF_FORM_LOAD || !(class->forms[f].moves >> g->first_inner)) continue;
    int own = sf_dtype_bytes(form->dtype) * class->lanes;
    bytes += (int)sf_max(own, 4);
    widest = (int)sf_max(widest, own);
  }
  int most = power_of_two_within(MOST_REGISTERS / sf_max(bytes / 4, 1));
  int across =
      (int)sf_min(sf_power_of_two_from(sf_vector_count(class, g->inner_size)), SF_BLOCK_THREADS);
  while (g->outer_size > (int64_t)SF_BLOCK_THREADS / across * most) {
    across /= 2;
    if (across * widest < shortest_segment) return false;
  }
  int64_t rows = sf_ceildiv(g->outer_size, SF_BLOCK_THREADS / across),
          room = sf_power_of_two_from(rows);
  class->mode = SF_HELD_COLUMNS;
  class->team = log_two(across);
  class->unroll = (uint8_t)(room >= SF_SNUG_COLUMN && 4 * rows <= 3 * room ? room / 4 * 3 : room);
  class->depth = (uint8_t)(across < SF_BLOCK_THREADS ? 1 : sf_max(most / 2 / room, 1));
  return true;
}

/* Narrow vectors in registers are faster than peeled ones, for as many rows as they can be. */
static bool fit_gpu(const sf_geometry *g, sf_class *class) {
  enum { FEW_NARROW_ROWS = 128 };
  if (class->is_empty) return try_streaming(g, class);
  if (try_wrapped_slab(g, class)) return true;
  sf_class peeled;
  bool is_read_again = sf_has_later_pass(g->kernel, true);
  bool prefers_registers =
      g->outer_size <= FEW_ROWS || ((is_read_again || g->outer_size <= FEW_NARROW_ROWS) &&
                                    (class->lanes == 1 || can_peel(g, class, &peeled)));
  if (prefers_registers && try_holding(g, SHORTEST_SEGMENT, class)) return true;
  sf_class plain;
  memcpy(&plain, class, sf_class_bytes(g->kernel));
  try_peeling(g, class);
  if (!is_read_again) return try_streaming(g, class);
  if (try_staging(g, class)) return true;
  memcpy(class, &plain, sf_class_bytes(g->kernel));
  return try_holding(g, class->lanes == 1 ? SHORTEST_SEGMENT / 2 : SHORTEST_SEGMENT, class);
}

static int64_t cpu_blocks(const sf_geometry *g, const sf_class *class) {
  int64_t columns = sf_max(last_extent(g), 1);
  return g->inner_size / columns * sf_ceildiv(sf_vector_count(class, columns), SF_CPU_RUN);
}

static void try_holding_on_cpu(const sf_geometry *g, sf_class *class) {
  if (!class->is_empty && g->outer_size <= SF_SHORT_COLUMN) {
    class->mode = SF_SHORT_COLUMNS;
    return;
  }
  int64_t width = sf_min(last_extent(g), (int64_t)SF_CPU_RUN * class->lanes);
  if (class->is_empty || g->outer_size > MOST_HELD_ELEMENTS / width ||
      !sf_has_later_pass(g->kernel, true))
    return;
  sf_held held;
  sf_find_held(g->kernel, true, &held);
  if (held.count) class->mode = SF_HELD_COLUMNS;
}

static bool fit_cpu(const sf_geometry *g, sf_class *class) {
  try_holding_on_cpu(g, class);
  return !sf_is_worth_threads(g) ||
         cpu_blocks(g, class) >= (int64_t)SF_BLOCKS_PER_WORKER * g->workers ||
         g->outer_size <= FEW_ROWS;
}

bool sf_classify_columns(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_KEPT || g->kernel->reduces != SF_REDUCED) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, false, &chosen);
  if (!(g->machine->is_cuda ? fit_gpu : fit_cpu)(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

/* Whether a block had best have a thread for each vector of the last dimension. Stores of such
 * short rows would be mostly ragged if they were peeled. */
static bool takes_whole_rows(const sf_geometry *g, const sf_class *class) {
  if (g->inner_level != SF_KEPT || class->is_empty || (class->lanes > 1 && !class->divisible))
    return false;
  sf_class peeled;
  bool is_odd = can_peel(g, class, &peeled);
  if (last_extent(g) > (int64_t)SF_BLOCK_THREADS * (is_odd || class->lanes == 1 ? 1 : 2))
    return false;
  return sf_has_later_pass(g->kernel, true) || (g->count == 2 && !is_odd);
}

void sf_split_columns(const sf_geometry *g, sf_class *class) {
  enum { FEW_PARTS = 32 };
  sf_choose_vectors(g, g->first_inner, false, class);
  if (!g->machine->is_cuda) return;
  sf_class peeled;
  memcpy(&peeled, class, sf_class_bytes(g->kernel));
  try_peeling(g, &peeled);
  bool wraps = sf_try_wrapping(g, &peeled), is_whole = !wraps && takes_whole_rows(g, class);
  if (!is_whole) memcpy(class, &peeled, sf_class_bytes(g->kernel));
  int across = g->outer_size <= FEW_ROWS ? SF_BLOCK_THREADS : SF_WARP << (class->lanes <= 2);
  stream(g, is_whole ? 1 : across, class);
  int64_t blocks = is_whole ? g->inner_size / last_extent(g) : gpu_blocks(g, class);
  bool has_few_parts = FEW_PARTS * blocks * SF_BLOCK_THREADS >= resident_threads(g);
  class->mode = (is_whole ? SF_WHOLE_ROWS : 0) | (has_few_parts ? SF_FEW_PARTS : 0) |
                (wraps ? SF_WRAPPED_STORES : 0);
}
