/* Kernels that a main loop asks for runs of its right operand. Their dimensions are their axes. */
#include "kernel/classes/tiles.h"

enum { LONGEST_RUN = 32, SHORTEST_RUN = 8, MOST_LANES = 16 };

static bool loads_along_last(const sf_kernel *kernel, int form) {
  const sf_form *own = &kernel->forms.items[form];
  return own->use == SF_FORM_LOAD && own->axes >> (kernel->axis_count - 1);
}

/* Enough for one whole load of the narrowest operand. */
static int most_lanes(const sf_geometry *g) {
  int parts = g->kernel->stores.count, narrowest = (int)sizeof(double);
  if (!g->machine->is_cuda) return g->machine->vector_bytes / (int)sizeof(float);
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (loads_along_last(g->kernel, f))
      narrowest = (int)sf_min(narrowest, sf_dtype_bytes(g->kernel->forms.items[f].dtype));
  int lanes = (int)sf_max(g->machine->vector_bytes / narrowest, SHORTEST_RUN / parts);
  return (int)sf_min(sf_min(lanes, LONGEST_RUN / parts), MOST_LANES);
}

static bool takes_lanes(const sf_geometry *g, int lanes) {
  int last = g->count - 1;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (loads_along_last(g->kernel, f) &&
        (g->strides[last][f] != 1 || (g->machine->is_cuda && !sf_is_aligned(g, f, last, lanes))))
      return false;
  return g->extents[last] % lanes == 0;
}

int sf_arrange_prologue(sf_geometry *g) {
  sf_arrange_generally(g);
  int lanes = most_lanes(g);
  while (lanes > 1 && !takes_lanes(g, lanes)) lanes /= 2;
  if (!g->machine->is_cuda) return lanes >= SF_SCALAR_LANES ? lanes : 0;
  return lanes > 1 && !sf_needs_wide_indices(g) ? lanes : 0;
}

int sf_staged_form(const sf_kernel *kernel) {
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (!sf_is_plain_load(term) || term->axes != (1U << kernel->axis_count) - 1) continue;
    int loads = 0;
    for (int other = 1; other < kernel->terms.count; other++)
      loads += sf_term_of(kernel, other)->kind == SF_TERM_LOAD &&
               sf_term_of(kernel, other)->ref == term->ref;
    if (loads == 1) return term->ref;
  }
  return -1;
}

int sf_staged_lane_bytes(const sf_geometry *g) {
  int form = sf_staged_form(g->kernel);
  if (form < 0) return 0;
  int64_t covered = 1;
  for (int d = g->count - 1; d > 0; covered *= g->extents[d--])
    if (g->extents[d] > 1 && g->strides[d][form] != covered) return 0;
  return sf_dtype_bytes(g->kernel->forms.items[form].dtype);
}

void sf_prologue_class(const sf_kernel *kernel, const sf_machine *machine, int lanes,
                       sf_class *out_class) {
  uint32_t last = 1U << (kernel->axis_count - 1);
  *out_class = (sf_class){.scheduler = SF_SCHEDULER_PROLOGUE,
                          .count = (uint8_t)kernel->axis_count,
                          .inner_level = SF_KEPT,
                          .is_wide = !machine->is_cuda,
                          .lanes = (uint8_t)lanes,
                          .divisible = last};
  for (int f = 0; f < kernel->forms.count; f++) {
    bool is_unit = loads_along_last(kernel, f);
    out_class->forms[f] = (sf_form_class){.moves = kernel->forms.items[f].axes,
                                          .unit = is_unit ? last : 0,
                                          .aligned = is_unit && machine->is_cuda};
  }
}
