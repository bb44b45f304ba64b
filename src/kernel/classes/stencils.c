/* Going through the planes, the class's `team` is the blocks that a multiprocessor should hold if
 * a thread needs more than the usual registers, and `depth` is the extent of rows that it takes
 * together. Either may be 0. */
#include "kernel/classes/stencils.h"

#include "kernel/classes/neighbours.h"

enum { SCATTERED_LANES = 2, WINDOW_LANES = 4, SLIDING_LANES = 4, ENLARGING_LANES = 8 };
enum { MOST_STEPS = 16, LOADED_REGISTERS = 32, MOST_UNROLLED_WORK = 2560 };
enum { FEWER_BLOCKS = 6, FEWEST_BLOCKS = 5 };
enum { FEWEST_PLANES = 16, MANY_PLANES = 128, SMALLEST_PEELED_PLANE = 384 };
enum { MOST_ALIKE_ROWS = 4, MANY_MASKS = 4, SHORTEST_SLIDING_ROW = 16, FEWEST_SLIDING_ROWS = 4 };

bool sf_has_alike_planes(const sf_geometry *g) {
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    for (int i = 0; i < 2 && term->kind == SF_TERM_LOAD; i++)
      if (sf_term_of(g->kernel, term->operands[i])->axes & g->dimensions[0].sources) return false;
  }
  return true;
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

static bool goes_by_plane(const sf_geometry *g, const sf_class *class) {
  return g->count > 1 && g->dimensions[0].extent >= FEWEST_PLANES && sf_has_alike_planes(g) &&
         (sf_is_mostly_scattered(g, class) || has_many_masks(g));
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
      registers += form->window != SF_SPARSE_WINDOW || form->distance != 1;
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

/* The extent of the last dimension but one, if it is tiny and some load is the same along it. */
static int count_alike_rows(const sf_geometry *g) {
  const sf_dimension *rows = &g->dimensions[g->count - 2];
  if (g->count == 2 || rows->extent > MOST_ALIKE_ROWS) return 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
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
  return class->lanes == 1 && loads == 1 && sf_has_indirect_form(g->kernel) &&
         g->dimensions[0].extent >= MANY_PLANES &&
         g->inner_size / g->dimensions[0].extent >= SMALLEST_PEELED_PLANE;
}

static void classify_by_plane(const sf_geometry *g, sf_class *class) {
  choose_windows(g, class);
  if (copies_odd_planes(g, class)) sf_choose_peeled_vectors(g, 1, WINDOW_LANES, class);
  class->mode = SF_BY_PLANE;
  class->is_bounded = sf_has_indirect_form(g->kernel) && sf_has_narrow_coordinates(g);
  class->depth = class->is_peeled ? 0 : (uint8_t)count_alike_rows(g);
  bool has_wide_windows = has_many_masks(g) && class->lanes == WINDOW_LANES;
  if (has_wide_windows || (class->depth && class->lanes > SCATTERED_LANES))
    class->team = FEWER_BLOCKS;
  else if (has_many_masks(g) || class->is_peeled)
    class->team = FEWEST_BLOCKS;
  int budget = class->is_bounded || class->team ? LOADED_REGISTERS : LOADED_REGISTERS / 2;
  if (class->team == FEWEST_BLOCKS) budget *= 2;
  int steps = count_steps(g, class, 0, budget / (int)sf_max(class->depth, 1));
  bool has_few = g->dimensions[0].extent < MANY_PLANES;
  class->unroll = (uint8_t)(has_few ? sf_min(steps, MOST_STEPS / 2) : steps);
}

/* Near the usual steps, those that take least for a short column. Starting a run costs a few. */
static int fit_steps(int usual, int64_t extent) {
  const int others[] = {usual / 2, usual * 3 / 4, usual * 3 / 2}, start = usual / 4 + 1;
  int best = usual;
  if (usual < 4 || extent >= (int64_t)4 * usual) return usual;
  for (int i = 0; i < SF_COUNT(others); i++)
    if (sf_ceildiv(extent, others[i]) * (others[i] + start) <
        sf_ceildiv(extent, best) * (best + start))
      best = others[i];
  return best;
}

static bool try_sliding(const sf_geometry *g, sf_class *class) {
  int64_t inside = 1;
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

bool sf_classify_stencil(const sf_geometry *g, sf_class *class) {
  if (g->kernel->is_scatter || class->is_empty) return false;
  if (!goes_by_plane(g, class)) return try_sliding(g, class);
  classify_by_plane(g, class);
  return true;
}
