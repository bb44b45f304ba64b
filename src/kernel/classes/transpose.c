/* Pointwise kernels in which some loads are contiguous along another dimension than the stores.
 * That dimension is moved next to the innermost, or in flat tiles the short side is moved last.
 *
 * In a flat tile, the class's `team` is the threads that share a row, `unroll` the elements of it
 * that each loads at once, and `depth` the rows that each takes. In a whole tile, `team` is its
 * length in sides of a square one, and `unroll` multiplies its threads. In a square one, `team` and
 * `depth` say whether its rows and its columns run over two dimensions. */
#include "kernel/classes/classes.h"

#include "kernel/classes/neighbours.h"
#include "kernel/classes/stencils.h"

enum {
  FULL_TILE_BYTES = 8 << 10,
  SMALL_TILE_BYTES = 16 << 10,
  MOST_WHOLE_TILE_BYTES = 128 << 10,
  SECTOR_BYTES = 32,
  MOST_SIDES = 4
};
enum {
  SHORTEST_SIDE = 12,
  MOST_TILE_BYTES = 40 << 10,
  MOST_LANES = 8,
  LONGEST_FLAT_SIDE = 512,
  FLAT_STEPS = 32,
  STEPS_OF_THREAD = 64,
  MOST_TEAM = 16,
  LONGEST_JOINED_SIDE = 32
};

static bool is_across(const sf_geometry *g, int form, int dimension) {
  int64_t along_stores = g->dimensions[g->count - 1].strides[form];
  const sf_form *own = &g->kernel->forms.items[form];
  if (own->use != SF_FORM_LOAD || g->dimensions[dimension].strides[form] != 1) return false;
  if (!own->is_indirect) return along_stores != 0 && along_stores != 1;
  bool fills_tile = g->machine->is_cuda && g->dimensions[dimension].extent >= SF_TILE_SIDE / 2;
  const sf_term *load = fills_tile ? sf_only_load(g->kernel, form) : NULL;
  uint32_t looked_up = load ? sf_term_of(g->kernel, load->operands[0])->axes : 0;
  return looked_up & g->dimensions[g->count - 1].sources &&
         !(looked_up & g->dimensions[dimension].sources);
}

/* The dimension along which the most bytes are read across the stores, or -1. */
static int find_cross_dimension(const sf_geometry *g, int shortest) {
  int best = -1;
  int64_t most = g->inner_size / 4;
  for (int d = 0; d < g->count - 1; d++) {
    int64_t bytes = 0;
    for (int f = 0; f < g->kernel->forms.count; f++)
      if (is_across(g, f, d))
        bytes += g->kernel->forms.items[f].is_indirect ? g->inner_size : sf_form_bytes(g, f);
    if (bytes > most && g->dimensions[d].extent >= shortest) most = bytes, best = d;
  }
  return best;
}

static void use_one_lane(const sf_geometry *g, sf_class *class) {
  class->lanes = 1;
  class->divisible = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) class->forms[f].aligned = false;
}

/* Whether a form's runs of `side` lie end to end, in the order of the other dimensions. */
static bool is_dense(const sf_geometry *g, int form, int side, int lanes) {
  const sf_form *own = &g->kernel->forms.items[form];
  int64_t stride = g->dimensions[side].extent;
  for (int d = g->count - 1; d >= 0; d--) {
    if (d == side) continue;
    if (g->dimensions[d].strides[form] != stride) return false;
    stride *= g->dimensions[d].extent;
  }
  return own->use != SF_FORM_INDEX && !own->is_indirect && g->dimensions[side].strides[form] == 1 &&
         sf_origin_in_elements(g, form) % (uint64_t)lanes == 0;
}

/* The elements that a thread of a flat tile has the registers to load at once. */
static int count_flat_steps(const sf_geometry *g, int side) {
  int64_t registers = 0;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (g->kernel->forms.items[f].use == SF_FORM_LOAD && g->dimensions[side].strides[f])
      registers += sf_ceildiv(sf_dtype_bytes(g->kernel->forms.items[f].dtype), 4);
  return registers > 1 ? FLAT_STEPS / 2 : FLAT_STEPS;
}

/* The length of the fewest runs that cover a share, in few enough lengths. */
static int in_even_runs(int64_t share, int most) {
  int64_t length = sf_ceildiv(share, sf_ceildiv(share, most));
  return (int)(length <= MOST_LANES ? length : sf_ceildiv(length, 4) * 4);
}

/* Moves the side to the end, and marks the forms that travel as flat tiles as aligned. */
static bool try_flat_tiles(sf_geometry *g, int side, sf_class *class) {
  const sf_kernel *kernel = g->kernel;
  int last = g->count - 1, lanes = MOST_LANES, bytes = 0;
  int64_t extent = g->dimensions[side].extent;
  uint64_t tiled = 0;
  /* A square tile does as well where its stores are whole rows of it, or pairs of elements. */
  int longest = side != last ? SF_TILE_SIDE
                : extent % 2 ? 2 * LONGEST_FLAT_SIDE
                             : LONGEST_FLAT_SIDE;
  if (!g->machine->is_cuda || extent > longest || extent % MOST_LANES == 0) return false;
  for (int f = 0; f < kernel->forms.count; f++) {
    int size = sf_dtype_bytes(kernel->forms.items[f].dtype);
    if (kernel->forms.items[f].use == SF_FORM_INDEX) continue;
    if (is_dense(g, f, side, (int)sf_min(MOST_LANES, g->machine->vector_bytes / size))) {
      tiled |= 1ULL << f;
      bytes += size;
      lanes = (int)sf_min(lanes, g->machine->vector_bytes / size);
    }
  }
  bool tiles_stores = side == last;
  for (int i = 0; i < kernel->stores.count; i++) {
    const sf_store *store = &kernel->stores.items[i];
    if (store->mask || store->offset || (tiled >> store->form & 1) != tiles_stores) return false;
  }
  int most = count_flat_steps(g, side), turns = (int)sf_max(most / in_even_runs(extent, most), 1);
  int64_t one_team = bytes * extent * SF_BLOCK_THREADS * turns;
  int team = sf_power_of_two_from(
      sf_max(sf_ceildiv(extent, STEPS_OF_THREAD), sf_ceildiv(one_team, MOST_TILE_BYTES)));
  if (!tiled || team > MOST_TEAM ||
      (team == MOST_TEAM && one_team / SF_BLOCK_THREADS * SF_WARP > g->machine->shared_per_block))
    return false;
  sf_move_dimension(g, side, last);
  sf_classify_strides(g, class);
  class->mode = SF_FLAT_TILES;
  class->lanes = (uint8_t)lanes;
  class->unroll = (uint8_t)in_even_runs(sf_ceildiv(extent, team), most);
  class->depth = (uint8_t)turns;
  class->team = (uint8_t)team;
  SF_EACH_BIT (f, tiled) class->forms[f].aligned = true;
  return true;
}

/* Square tiles would leave the last of a short side part empty, and cut its sectors in two. */
static void try_whole_tiles(const sf_geometry *g, sf_class *class) {
  int cross = g->count - 2;
  int64_t side = g->dimensions[cross + 1].extent, bytes = 0;
  bool is_staged = true, cuts_sectors = false;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    int64_t row = side * sf_dtype_bytes(g->kernel->forms.items[f].dtype);
    cuts_sectors |= g->kernel->forms.items[f].use == SF_FORM_STORE && row % SECTOR_BYTES;
    if (class->forms[f].unit != 1U << cross) continue;
    bytes += row;
    is_staged &=
        class->forms[f].aligned &&
        class->lanes * sf_dtype_bytes(g->kernel->forms.items[f].dtype) == g->machine->vector_bytes;
  }
  /* Only loads that bypass the registers are all in flight at once, as a large tile needs. */
  int64_t most = is_staged && cuts_sectors
                     ? sf_min(MOST_WHOLE_TILE_BYTES, g->machine->shared_per_block)
                     : SMALL_TILE_BYTES;
  bool gains = is_staged || cuts_sectors || side < SF_TILE_SIDE;
  if (!gains || side % SF_TILE_SIDE == 0 || !bytes || bytes * SF_TILE_SIDE > most) return;
  class->unroll =
      (uint8_t)sf_power_of_two_from(sf_ceildiv(bytes * SF_TILE_SIDE, 2 * SMALL_TILE_BYTES));
  int64_t length = sf_min(FULL_TILE_BYTES / bytes, g->dimensions[cross].extent);
  class->mode = SF_WHOLE_TILES;
  class->team = (uint8_t)sf_power_of_two_from(sf_max(sf_min(length / SF_TILE_SIDE, MOST_SIDES), 1));
}

/* Whether a load that is contiguous along `cross` goes on along `next`. */
static bool loads_on(const sf_geometry *g, int cross, int next) {
  for (int f = 0; f < g->kernel->forms.count && next >= 0; f++)
    if (is_across(g, f, cross) && sf_is_chained(&g->dimensions[next], &g->dimensions[cross], f))
      return true;
  return false;
}

/* A short side of a square tile takes in the dimension that continues it in memory. */
static bool try_joining_sides(const sf_geometry *g, int cross, sf_class *class) {
  const sf_dimension *all = g->dimensions;
  int last = g->count - 1;
  bool joins_columns = all[last].extent <= LONGEST_JOINED_SIDE && cross < last - 1 &&
                       sf_is_chained(&all[last - 1], &all[last], g->kernel->stores.items->form);
  int next = last - 1 - joins_columns;
  next -= next == cross;
  bool joins_rows = all[cross].extent <= LONGEST_JOINED_SIDE && loads_on(g, cross, next);
  if (!g->machine->is_cuda || !(joins_rows || joins_columns) ||
      all[cross].extent * (joins_rows ? all[next].extent : 1) < SHORTEST_SIDE ||
      all[last].extent * (joins_columns ? all[last - 1].extent : 1) < SHORTEST_SIDE)
    return false;
  class->team = joins_rows;
  class->depth = joins_columns;
  return true;
}

static void use_square_tiles(sf_geometry *g, int found, sf_class *class) {
  int last = g->count - 1, cross = last - 1 - class->depth;
  bool is_cuda = g->machine->is_cuda;
  sf_move_dimension(g, found, cross);
  sf_classify_strides(g, class);
  sf_choose_vectors(g, last, false, class);
  if (is_cuda && (!class->divisible || class->team || class->depth)) use_one_lane(g, class);

  int64_t tiled_bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (!is_across(g, f, cross)) continue;
    tiled_bytes +=
        (int64_t)SF_TILE_SIDE * SF_TILE_SIDE * sf_dtype_bytes(g->kernel->forms.items[f].dtype);
    if (tiled_bytes > MOST_TILE_BYTES) break;
    class->forms[f].unit = 1U << cross;
    class->forms[f].aligned = is_cuda && sf_is_aligned(g, f, cross, class->lanes);
  }
  class->is_bounded = is_cuda && sf_has_indirect_form(g->kernel) && sf_has_narrow_coordinates(g);
  if (class->lanes > 1 && is_cuda) try_whole_tiles(g, class);
}

bool sf_classify_transpose(sf_geometry *g, sf_class *class) {
  int last = g->count - 1;
  if (g->kernel->reduces || g->kernel->is_scatter || class->is_empty) return false;
  int found = find_cross_dimension(g, SHORTEST_SIDE), any = find_cross_dimension(g, 2);
  bool has_columns = g->dimensions[last].extent >= SHORTEST_SIDE;
  if (any < 0) return false;
  /* The threads of a flat tile lie along the dimension before its side. */
  if (found >= 0 && found == last - 1 && try_flat_tiles(g, last, class)) return true;
  if (has_columns && try_flat_tiles(g, any, class)) return true;
  if (try_joining_sides(g, any, class))
    found = any;
  else if (found < 0 || !has_columns)
    return false;
  use_square_tiles(g, found, class);
  return true;
}
