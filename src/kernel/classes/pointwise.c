/* Kernels without a reduction.
 *
 * On a CPU the class's `team` says whether vectors run over the last two dimensions, and `depth` is
 * then the extent of the last, if the code may count on that. */
#include "kernel/classes/classes.h"

#include "kernel/classes/stencils.h"

#include <stdlib.h>

enum { BYTES_IN_FLIGHT = 32, MOST_LOADS = 16, MOST_LANES = 8, MANY_BROKEN_LOADS = 3 };
enum { SHORTEST_PEELED_ROW = 128, SHORTEST_VARIED_ROW = 20, FEWEST_PHASED_ROWS = 256 };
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
  bool has_planes = g->dimensions[0].extent >= FEWEST_CPU_PLANES && sf_has_alike_planes(g);
  try_joining_rows(g, has_planes && g->count > 2, class);
  if (has_planes && (class->team ? g->count > 2 : has_lane_arithmetic(g, class)))
    class->mode = has_small_planes(g) ? SF_BY_SMALL_PLANE : SF_BY_PLANE;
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

static bool looks_up_by_coordinates(const sf_geometry *g) {
  return !g->kernel->is_scatter && g->inner_size && sf_count_coordinate_loads(g->kernel);
}

/* Whether a vector over two short rows would cost more than narrower ones do: each load that is
 * contiguous only within rows would go lane by lane. */
static bool keeps_to_rows(const sf_geometry *g, const sf_class *class) {
  int broken = 0;
  for (int f = 0; f < g->kernel->forms.count; f++)
    broken += g->kernel->forms.items[f].rereads && class->forms[f].unit &&
              !sf_is_linear(&class->forms[f], 0, g->count - 1);
  return !sf_is_mostly_scattered(g, class) &&
         (broken >= MANY_BROKEN_LOADS || looks_up_by_coordinates(g));
}

bool sf_classify_pointwise(sf_geometry *g, sf_class *class) {
  if (g->kernel->reduces) return false;
  int last = g->count - 1;
  if (!g->machine->is_cuda) {
    classify_on_cpu(g, class);
    return true;
  }
  if (sf_classify_stencil(g, class)) return true;
  int shortest = differs_by_row(g) ? SHORTEST_VARIED_ROW : SHORTEST_PEELED_ROW;
  bool by_row = last && g->dimensions[last].extent >= shortest;
  if (last && g->dimensions[last].extent < SHORTEST_PEELED_ROW && keeps_to_rows(g, class))
    sf_choose_vectors_in_rows(g, MOST_LANES, class);
  else
    sf_choose_vectors(g, by_row ? last : 0, true, class);
  class->is_bounded = looks_up_by_coordinates(g) && sf_has_narrow_coordinates(g);
  class->mode = by_row && class->is_peeled ? SF_BY_ROW : SF_FLAT;
  class->unroll = (uint8_t)choose_unroll(g, class);
  if (class->mode != SF_BY_ROW) return true;
  if (sf_has_indirect_form(g->kernel)) {
    /* Rows that are looked up gain more from many threads, unless they are very short. */
    class->unroll = g->dimensions[last].extent < SF_WARP ? 2 : 1;
  } else if (g->count == 2 && g->dimensions[0].extent >= FEWEST_PHASED_ROWS) {
    class->mode = SF_BY_PHASE;
    class->unroll += class->unroll == 2;
  }
  return true;
}
