/* Kernels without a reduction.
 *
 * Where a GPU's thread goes through the planes, the class's `team` says whether it needs more than
 * the usual registers, and `depth` is the extent of rows that it takes together, or 0.
 *
 * On a CPU the class's `team` says whether vectors run over the last two dimensions, and `depth` is
 * then the extent of the last, if the code may count on that. */
#include "kernel/classes/classes.h"

#include "kernel/classes/neighbours.h"

#include <stdlib.h>

enum { SHORTEST_PEELED_ROW = 128, BYTES_IN_FLIGHT = 32, MOST_LOADS = 16, FEWEST_PLANES = 16 };
enum { SCATTERED_LANES = 2, WINDOW_LANES = 4, SLIDING_LANES = 4, ENLARGING_LANES = 8 };
enum { MOST_STEPS = 16, LOADED_REGISTERS = 32, SHORTEST_SLIDING_ROW = 16, FEWEST_SLIDING_ROWS = 4 };
enum { MOST_UNROLLED_WORK = 2560, SMALLEST_PEELED_PLANE = 384 };
enum { FEWEST_PHASED_ROWS = 256, SHORTEST_VARIED_ROW = 20, MOST_ALIKE_ROWS = 4, MANY_MASKS = 4 };
enum { FEWEST_CPU_PLANES = 4, SMALL_PLANE_BYTES = 12 << 10 };

static int choose_unroll(const sf_geometry *g, const sf_class *class) {
  int64_t total = sf_max(g->inner_size, 1), bytes = 0, loads = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (g->kernel->forms.items[f].use != SF_FORM_LOAD) continue;
    bytes += sf_form_bytes(g, f);
    loads += class->forms[f].unit ? 1 : class->forms[f].moves >> (g->count - 1) ? class->lanes : 0;
  }
  /* Rounded, so that a small operand's share does not make a class. */
  int64_t per_thread = sf_max((bytes + total / 2) / total, 2) * class->lanes;
  int most = sf_is_large(g->kernel) ? 1 : class->lanes > 1 ? 4 : 8;
  while (most > 1 && most * loads > MOST_LOADS) most /= 2;
  return (int)sf_min(sf_power_of_two_from(sf_max(sf_ceildiv(BYTES_IN_FLIGHT, per_thread), 2)),
                     most);
}

/* Whether the outermost dimension plays no part in the indices and masks of loads. */
static bool has_alike_planes(const sf_geometry *g) {
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    for (int i = 0; i < 2 && term->kind == SF_TERM_LOAD; i++)
      if (sf_term_of(g->kernel, term->operands[i])->axes & g->dimensions[0].sources) return false;
  }
  return true;
}

static bool has_worked_out_places(const sf_kernel *kernel) {
  for (int f = 0; f < kernel->forms.count; f++)
    if (kernel->forms.items[f].is_indirect) return true;
  return false;
}

/* Whether it is a padded window, whose masks would cost more than its arithmetic. */
static bool has_many_masks(const sf_geometry *g) {
  int count = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    count += term->kind == SF_TERM_LOAD && g->kernel->forms.items[term->ref].rereads &&
             sf_term_of(g->kernel, term->operands[1])->axes & g->dimensions[g->count - 1].sources;
  }
  return count >= MANY_MASKS && !has_worked_out_places(g->kernel);
}

static bool goes_by_plane(const sf_geometry *g, const sf_class *class) {
  return !g->kernel->is_scatter && !class->is_empty && g->count > 1 &&
         g->dimensions[0].extent >= FEWEST_PLANES && has_alike_planes(g) &&
         (sf_is_mostly_scattered(g, class) || has_many_masks(g));
}

/* Whether lanes differ in a coordinate, or in the place of a load by anything but one element. */
static bool has_lane_arithmetic(const sf_geometry *g, const sf_class *class) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (g->kernel->forms.items[f].use == SF_FORM_INDEX && class->forms[f].moves >> (g->count - 1))
      return true;
  return sf_is_mostly_scattered(g, class);
}

static bool stores_rows_end_to_end(const sf_geometry *g, const sf_class *class) {
  for (int i = 0; i < g->kernel->stores.count; i++) {
    const sf_form_class *form = &class->forms[g->kernel->stores.items[i].form];
    if (!form->unit || !sf_is_linear(form, g->count - 2, g->count - 1)) return false;
  }
  return true;
}

static bool has_small_planes(const sf_geometry *g) {
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    int64_t most = SMALL_PLANE_BYTES / sf_dtype_bytes(form->dtype);
    if (form->use != SF_FORM_INDEX && llabs(g->dimensions[0].strides[f]) > most) return false;
  }
  return g->inner_size / g->dimensions[0].extent <= SMALL_PLANE_BYTES;
}

/* Rows that are shorter than a vector share one. Its lanes must then divide their index, which is
 * worth it if the outcome is the same for every vector, or for many planes. */
static void try_joining_rows(const sf_geometry *g, bool has_planes, sf_class *class) {
  int64_t row = g->dimensions[g->count - 1].extent;
  bool is_periodic = class->lanes % row == 0;
  if (row >= class->lanes || !(is_periodic || has_planes) || !stores_rows_end_to_end(g, class) ||
      !sf_choose_vectors_across_rows(g, class))
    return;
  class->team = true;
  class->depth = is_periodic ? (uint8_t)row : 0;
}

static void classify_on_cpu(sf_geometry *g, sf_class *class) {
  sf_choose_vectors(g, g->count - 1, false, class);
  if (g->kernel->is_scatter || class->is_empty || g->count == 1) return;
  bool has_planes = g->dimensions[0].extent >= FEWEST_CPU_PLANES && has_alike_planes(g);
  try_joining_rows(g, has_planes && g->count > 2, class);
  if (has_planes && (class->team ? g->count > 2 : has_lane_arithmetic(g, class)))
    class->mode = has_small_planes(g) ? SF_BY_SMALL_PLANE : SF_BY_PLANE;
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
  sf_choose_vectors_in_rows(g, enlarges_rows(g) ? ENLARGING_LANES : SCATTERED_LANES, class);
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
    if (form->window == SF_LOOSE_WINDOW)
      registers++;
    else if (form->window && form->distance)
      registers += form->distance % form->window != 0 && form->distance > 0 ? 0 : 1;
    else if (form->window || (form->unit && !term->operands[0]))
      registers += (int)sf_ceildiv(sf_max(form->window, 1) * class->lanes * bytes, 4);
    else
      registers += class->lanes * (int)sf_ceildiv(bytes, 4);
  }
  return registers;
}

static int count_steps(const sf_geometry *g, const sf_class *class, int dimension, int budget) {
  int registers = count_registers(g, class, dimension), steps = MOST_STEPS;
  int work = g->kernel->terms.count * class->lanes;
  while (steps > 1 && (steps * registers > budget || steps * work > MOST_UNROLLED_WORK)) steps /= 2;
  return steps;
}

/* The extent of the last dimension but one, if it is tiny and some load is the same all along it.
 */
static int count_alike_rows(const sf_geometry *g) {
  const sf_dimension *rows = &g->dimensions[g->count - 2];
  for (int id = 1; id < g->kernel->terms.count && g->count > 2 && rows->extent <= MOST_ALIKE_ROWS;
       id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind == SF_TERM_LOAD && term->operands[0] && !(term->axes & rows->sources))
      return (int)rows->extent;
  }
  return 0;
}

/* Whether it only moves elements about, between planes whose odd rows leave it one lane. */
static bool copies_odd_planes(const sf_geometry *g, const sf_class *class) {
  int loads = 0;
  for (int id = 1; id < g->kernel->terms.count; id++)
    loads += sf_term_of(g->kernel, id)->kind == SF_TERM_LOAD;
  return class->lanes == 1 && loads == 1 && has_worked_out_places(g->kernel) &&
         g->inner_size / g->dimensions[0].extent >= SMALLEST_PEELED_PLANE;
}

static void classify_by_plane(const sf_geometry *g, sf_class *class) {
  choose_windows(g, class);
  if (copies_odd_planes(g, class)) sf_choose_peeled_vectors(g, 1, WINDOW_LANES, class);
  class->mode = SF_BY_PLANE;
  class->is_bounded = has_worked_out_places(g->kernel) && sf_has_narrow_coordinates(g);
  class->depth = class->is_peeled ? 0 : (uint8_t)count_alike_rows(g);
  class->team = has_many_masks(g) || class->is_peeled;
  int budget = class->team         ? 2 * LOADED_REGISTERS
               : class->is_bounded ? LOADED_REGISTERS
                                   : LOADED_REGISTERS / 2;
  class->unroll = (uint8_t)count_steps(g, class, 0, budget / (int)sf_max(class->depth, 1));
}

/* Near the usual steps, those that leave least of a short column's last run idle. */
static int fit_steps(int usual, int64_t extent) {
  int best = usual;
  for (int quarters = 2; quarters <= 6 && usual >= 4 && extent < (int64_t)4 * usual; quarters++) {
    int steps = usual * quarters / 4, start = usual / 4 + 1;
    if (quarters != 5 &&
        sf_ceildiv(extent, steps) * (steps + start) < sf_ceildiv(extent, best) * (best + start))
      best = steps;
  }
  return best;
}

static bool try_sliding(const sf_geometry *g, sf_class *class) {
  int64_t inside = 1;
  if (g->kernel->is_scatter || class->is_empty) return false;
  for (int d = g->count - 2; d >= 0; d--) {
    inside *= g->dimensions[d + 1].extent;
    if (inside < SHORTEST_SLIDING_ROW || g->dimensions[d].extent < FEWEST_SLIDING_ROWS ||
        !sf_find_repeats(g, d, class))
      continue;
    sf_choose_vectors_in_rows(g, SLIDING_LANES, class);
    sf_find_windows(g, class);
    class->mode = SF_SLIDING;
    int steps = count_steps(g, class, d, LOADED_REGISTERS / 2);
    class->unroll = (uint8_t)fit_steps(steps, g->dimensions[d].extent);
    return true;
  }
  return false;
}

/* Whether a load looks its rows up or masks part of them, so that a vector over two of them would
 * have to load lane by lane. */
static bool differs_by_row(const sf_geometry *g) {
  uint32_t columns = g->dimensions[g->count - 1].sources;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind == SF_TERM_LOAD && g->dimensions[g->count - 1].strides[term->ref] == 1 &&
        (term->operands[0] || sf_term_of(g->kernel, term->operands[1])->axes & columns))
      return true;
  }
  return false;
}

bool sf_classify_pointwise(sf_geometry *g, sf_class *class) {
  if (g->kernel->reduces) return false;
  int last = g->count - 1;
  if (!g->machine->is_cuda) {
    classify_on_cpu(g, class);
    return true;
  }
  if (goes_by_plane(g, class)) {
    classify_by_plane(g, class);
    return true;
  }
  if (try_sliding(g, class)) return true;
  int shortest = differs_by_row(g) ? SHORTEST_VARIED_ROW : SHORTEST_PEELED_ROW;
  bool by_row = last && g->dimensions[last].extent >= shortest;
  sf_choose_vectors(g, by_row ? last : 0, true, class);
  class->mode = by_row && class->is_peeled ? SF_BY_ROW : SF_FLAT;
  class->unroll = (uint8_t)choose_unroll(g, class);
  if (class->mode != SF_BY_ROW) return true;
  if (has_worked_out_places(g->kernel)) {
    class->unroll = 1; /* rows that are looked up gain more from many threads */
  } else if (g->count == 2 && g->dimensions[0].extent >= FEWEST_PHASED_ROWS) {
    class->mode = SF_BY_PHASE;
    class->unroll += class->unroll == 2;
  }
  return true;
}
