/* Kernels without a reduction. */
#include "kernel/classes/classes.h"

enum { SHORTEST_PEELED_ROW = 128, BYTES_IN_FLIGHT = 32, MOST_LOADS = 16, FEWEST_PLANES = 16 };
enum { LONGEST_ROW_AS_PLANES = 4 };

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

static bool is_scattered(const sf_geometry *g, const sf_class *class) {
  return !g->kernel->is_scatter && !class->is_empty && g->count > 1 &&
         sf_is_mostly_scattered(g, class);
}

static bool goes_by_plane(const sf_geometry *g, const sf_class *class) {
  return g->machine->is_cuda && is_scattered(g, class) &&
         g->dimensions[0].extent >= FEWEST_PLANES &&
         g->inner_size / g->dimensions[0].extent >= SF_WARP && has_alike_planes(g);
}

/* Rows too short for vectors become the planes, so that vectors run along the next dimension. */
static bool classify_planes_on_cpu(sf_geometry *g, sf_class *class) {
  int last = g->count - 1;
  if (g->machine->is_cuda || !is_scattered(g, class)) return false;
  if (g->dimensions[last].extent <= LONGEST_ROW_AS_PLANES &&
      g->dimensions[last - 1].extent > g->dimensions[last].extent) {
    for (int moved = 0; moved < last; moved++) sf_move_dimension(g, 0, last);
    sf_classify_strides(g, class);
  } else if (g->count == 2 || !has_alike_planes(g)) {
    return false;
  }
  class->mode = SF_BY_PLANE;
  sf_choose_vectors(g, last, false, class);
  return true;
}

bool sf_classify_pointwise(sf_geometry *g, sf_class *class) {
  if (g->kernel->reduces) return false;
  int last = g->count - 1;
  if (classify_planes_on_cpu(g, class)) return true;
  if (goes_by_plane(g, class)) {
    sf_choose_scattered_vectors(g, class);
    class->mode = SF_BY_PLANE;
    class->unroll = (uint8_t)choose_unroll(g, class);
    return true;
  }
  bool by_row = last && g->dimensions[last].extent >= SHORTEST_PEELED_ROW;
  sf_choose_vectors(g, by_row ? last : 0, true, class);
  if (!g->machine->is_cuda) return true;
  class->mode = by_row && class->is_peeled ? SF_BY_ROW : SF_FLAT;
  class->unroll = (uint8_t)choose_unroll(g, class);
  return true;
}
