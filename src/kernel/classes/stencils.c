/* The class's `team` is the blocks that a multiprocessor should hold if a thread needs more than
 * the usual registers. Sliding, `depth` is the rows that each is enlarged to. Either may be 0. */
#include "kernel/classes/stencils.h"

#include "kernel/classes/neighbours.h"

enum { SCATTERED_LANES = 2, WINDOW_LANES = 4, SLIDING_LANES = 4, WIDEST_LANES = 8 };
enum {
  MOST_STEPS = 16,
  LOADED_REGISTERS = 32,
  SHIFTING_REGISTERS = 2,
  MOST_UNROLLED_WORK = 2560,
  MOST_SLIDING_WORK = 6144
};
enum { FEWER_BLOCKS = 6, FEWEST_BLOCKS = 5 };
enum { FEWEST_PLANES = 16, MANY_PLANES = 128, SMALLEST_PEELED_PLANE = 384 };
enum {
  MOST_ALIKE_ROWS = 4,
  MANY_MASKS = 4,
  MANY_TAPS = 4,
  SHORT_ENLARGED_ROW = 32,
  SHORTEST_SLIDING_ROW = 4,
  FEWEST_SLIDING_ROWS = 4
};

bool sf_has_alike_planes(const sf_geometry *g) {
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    for (int i = 0; i < 2 && term->kind == SF_TERM_LOAD; i++)
      if (sf_term_of(g->kernel, term->operands[i])->axes & g->dimensions[0].sources) return false;
  }
  return true;
}

int sf_count_coordinate_loads(const sf_kernel *kernel) {
  int loads = 0;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id), *offset = sf_term_of(kernel, term->operands[0]);
    loads += term->kind == SF_TERM_LOAD && offset->axes && offset->is_coordinate;
  }
  return loads;
}

/* Whether it is a padded window, whose masks would cost more than its arithmetic. */
static bool has_many_masks(const sf_geometry *g) {
  int count = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    count += term->kind == SF_TERM_LOAD && g->kernel->forms.items[term->ref].rereads &&
             sf_term_of(g->kernel, term->operands[1])->axes & g->dimensions[g->count - 1].sources;
  }
  return count >= MANY_MASKS && !sf_has_indirect_form(g->kernel);
}

/* Whether rows are looked up by their coordinates, and that is much of the work: since there are
 * several such loads, or since odd rows would have to be shifted into place. */
static bool looks_up_rows(const sf_geometry *g) {
  int loads = sf_count_coordinate_loads(g->kernel);
  return loads > 1 || (loads && g->dimensions[g->count - 1].extent % WIDEST_LANES);
}

/* Whether three or more neighbours in a row can be read as one window. */
static bool filters_rows(const sf_geometry *g) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (g->kernel->forms.items[f].rereads && sf_has_window(g, f, SF_DENSE_WINDOW, 2) &&
        sf_count_neighbours(g, f) >= 3)
      return true;
  return false;
}

/* Whether the columns are shifted, so that neighbouring lanes look up the same elements. */
static bool enlarges_rows(const sf_geometry *g) {
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind == SF_TERM_APPLY && term->op == SF_OP_SHIFT_RIGHT && term->is_coordinate &&
        term->axes == g->dimensions[g->count - 1].sources)
      return true;
  }
  return false;
}

static bool try_windows(const sf_geometry *g, int lanes, sf_class *class) {
  sf_class tried;
  memcpy(&tried, class, sf_class_bytes(g->kernel));
  sf_choose_vectors_in_rows(g, lanes, &tried);
  if (!sf_find_windows(g, &tried) || tried.lanes < lanes) return false;
  memcpy(class, &tried, sf_class_bytes(g->kernel));
  return true;
}

static bool try_loose_windows(const sf_geometry *g, sf_class *class) {
  sf_class tried;
  memcpy(&tried, class, sf_class_bytes(g->kernel));
  sf_choose_vectors_in_rows(g, 2, &tried);
  tried.lanes = 2;
  if (!sf_find_loose_windows(g, &tried)) return false;
  memcpy(class, &tried, sf_class_bytes(g->kernel));
  return true;
}

static void choose_windows(const sf_geometry *g, sf_class *class) {
  if (try_windows(g, WINDOW_LANES, class) || try_windows(g, 2, class) ||
      (has_many_masks(g) && try_loose_windows(g, class)) || try_windows(g, 1, class))
    return;
  int lanes = sf_is_mostly_scattered(g, class) ? SCATTERED_LANES : WIDEST_LANES;
  sf_choose_vectors_in_rows(g, enlarges_rows(g) ? WIDEST_LANES : lanes, class);
  sf_find_windows(g, class);
}

/* The registers that a step's loads fill. */
static int count_registers(const sf_geometry *g, const sf_class *class, int dimension) {
  int registers = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind != SF_TERM_LOAD) continue;
    const sf_form_class *form = &class->forms[term->ref];
    int bytes = sf_dtype_bytes(term->dtype);
    if (!(form->moves >> dimension & 1) || form->donor) continue;
    bool is_shifted = !form->window && !form->aligned && class->lanes > 2;
    if (form->window == SF_LOOSE_WINDOW)
      registers++;
    else if (form->window && form->distance)
      registers += form->window != SF_SPARSE_WINDOW || form->distance != 1;
    else if (form->window || (form->unit && !term->operands[0]))
      registers += (int)sf_ceildiv(sf_max(form->window, 1) * class->lanes * bytes, 4) +
                   (is_shifted ? SHIFTING_REGISTERS : 0);
    else
      registers += class->lanes * (int)sf_ceildiv(bytes, 4);
  }
  return registers;
}

static int count_steps(const sf_geometry *g, const sf_class *class, int dimension, int budget,
                       int most_work) {
  int registers = count_registers(g, class, dimension), steps = MOST_STEPS;
  int work = g->kernel->terms.count * class->lanes;
  while (steps > 1 && (steps * registers > budget || steps * work > most_work)) steps /= 2;
  return steps;
}

/* Whether it only moves elements about, between planes whose odd rows leave it one lane. */
static bool copies_odd_planes(const sf_geometry *g, const sf_class *class) {
  int loads = 0;
  for (int id = 1; id < g->kernel->terms.count; id++)
    loads += sf_term_of(g->kernel, id)->kind == SF_TERM_LOAD;
  return class->lanes == 1 && loads == 1 && sf_has_indirect_form(g->kernel) &&
         g->dimensions[0].extent >= MANY_PLANES &&
         g->inner_size / g->dimensions[0].extent >= SMALLEST_PEELED_PLANE;
}

static void classify_by_plane(const sf_geometry *g, sf_class *class) {
  choose_windows(g, class);
  if (copies_odd_planes(g, class)) sf_choose_peeled_vectors(g, 1, WINDOW_LANES, class);
  class->mode = SF_BY_PLANE;
  class->is_bounded = sf_has_indirect_form(g->kernel) && sf_has_narrow_coordinates(g);
  bool blends = sf_count_coordinate_loads(g->kernel) >= MANY_TAPS;
  if (blends || (has_many_masks(g) && class->lanes == WINDOW_LANES))
    class->team = FEWER_BLOCKS;
  else if (has_many_masks(g) || class->is_peeled)
    class->team = FEWEST_BLOCKS;
  int budget = class->is_bounded || class->team ? LOADED_REGISTERS : LOADED_REGISTERS / 2;
  if (class->team == FEWEST_BLOCKS) budget *= 2;
  int most = blends                                  ? MOST_STEPS / 4
             : g->dimensions[0].extent < MANY_PLANES ? MOST_STEPS / 2
                                                     : MOST_STEPS;
  class->unroll = (uint8_t)sf_min(count_steps(g, class, 0, budget, MOST_UNROLLED_WORK), most);
}

/* Near the usual steps, those that take least for a short column. Starting a run costs a few. */
static int fit_steps(int usual, int64_t extent) {
  const int others[] = {usual / 2, usual * 3 / 4, usual * 3 / 2}, start = usual / 4 + 1;
  int best = usual;
  if (extent <= sf_min(usual * 3 / 2, MOST_STEPS)) return (int)extent;
  if (usual < 4 || extent >= (int64_t)4 * usual) return usual;
  for (int i = 0; i < SF_COUNT(others); i++)
    if (others[i] <= extent && sf_ceildiv(extent, others[i]) * (others[i] + start) <
                                   sf_ceildiv(extent, best) * (best + start))
      best = others[i];
  return best;
}

/* With these steps known, the compiler sees that one row's neighbour is the next row. */
static void find_unit_steps(const sf_geometry *g, sf_class *class) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    for (int d = 0; d < g->count - 1 && g->kernel->forms.items[f].use == SF_FORM_INDEX; d++)
      if (class->forms[f].moves == 1U << d && g->dimensions[d].strides[f] == 1)
        class->forms[f].unit = 1U << d;
}

static void slide(const sf_geometry *g, int along, int steps, sf_class *class) {
  find_unit_steps(g, class);
  class->mode = SF_SLIDING;
  class->repeats_along = (uint8_t)along;
  class->unroll = (uint8_t)fit_steps(steps, g->dimensions[along].extent);
}

static bool try_sliding(const sf_geometry *g, int shortest_row, sf_class *class) {
  int64_t inside = 1;
  for (int d = g->count - 2; d >= 0; d--) {
    inside *= g->dimensions[d + 1].extent;
    if (inside < shortest_row || g->dimensions[d].extent < FEWEST_SLIDING_ROWS ||
        !sf_find_repeats(g, d, class))
      continue;
    sf_choose_vectors_in_rows(g, SLIDING_LANES, class);
    sf_find_windows(g, class);
    int steps = count_steps(g, class, d, 2 * LOADED_REGISTERS, MOST_SLIDING_WORK);
    if (class->lanes > 1) steps = (int)sf_min(steps, MOST_STEPS / 2);
    if (steps * count_registers(g, class, d) > LOADED_REGISTERS / 2) class->team = FEWEST_BLOCKS;
    slide(g, d, steps, class);
    return true;
  }
  return false;
}

/* A tiny dimension along which a load is the same, though it looks up its place along the one
 * before; or 0. Such are the rows that one row is enlarged to. */
static int find_copies(const sf_geometry *g) {
  for (int d = g->count - 2; d > 0; d--)
    for (int id = 1; id < g->kernel->terms.count && g->dimensions[d].extent <= MOST_ALIKE_ROWS;
         id++) {
      const sf_term *term = sf_term_of(g->kernel, id);
      const sf_term *offset = sf_term_of(g->kernel, term->operands[0]);
      if (term->kind == SF_TERM_LOAD && !(term->axes & g->dimensions[d].sources) &&
          offset->is_coordinate && offset->axes & g->dimensions[d - 1].sources)
        return d;
    }
  return 0;
}

static bool try_enlarging(const sf_geometry *g, sf_class *class) {
  int copies = find_copies(g);
  if (!copies || !sf_has_narrow_coordinates(g)) return false;
  int64_t row = 1;
  for (int d = copies + 1; d < g->count; d++) row *= g->dimensions[d].extent;
  sf_choose_vectors_in_rows(g, row <= SHORT_ENLARGED_ROW / 2 ? SLIDING_LANES : WIDEST_LANES, class);
  class->is_bounded = true;
  class->depth = (uint8_t)g->dimensions[copies].extent;
  class->team = FEWER_BLOCKS;
  int steps = class->lanes < SLIDING_LANES ? MOST_STEPS / 2 : MOST_STEPS / 4;
  /* Long runs of a short row would scatter a warp's stores. */
  if (class->lanes == WIDEST_LANES && row <= SHORT_ENLARGED_ROW) steps /= 2;
  while (steps > 1 &&
         steps * class->depth * class->lanes * g->kernel->terms.count > 2 * MOST_SLIDING_WORK)
    steps /= 2;
  slide(g, copies - 1, steps, class);
  return true;
}

/* Whether a tensor's contiguous rows are read more than once, however its weights lie. */
static bool rereads_rows(const sf_geometry *g, const sf_class *class) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (g->kernel->forms.items[f].rereads && class->forms[f].unit) return true;
  return false;
}

bool sf_classify_stencil(const sf_geometry *g, sf_class *class) {
  if (g->kernel->is_scatter || class->is_empty) return false;
  if (try_enlarging(g, class)) return true;
  bool has_planes =
      g->count > 1 && g->dimensions[0].extent >= FEWEST_PLANES && sf_has_alike_planes(g);
  bool may_slide = !has_planes || rereads_rows(g, class);
  if (may_slide && (try_sliding(g, SF_WARP, class) || try_sliding(g, SHORTEST_SLIDING_ROW, class)))
    return true;
  if (!has_planes || !(sf_is_mostly_scattered(g, class) || has_many_masks(g) || looks_up_rows(g) ||
                       filters_rows(g)))
    return false;
  classify_by_plane(g, class);
  return true;
}
