#include "kernel/geometry.h"

#include <stdlib.h>

enum { MOST_CUDA_LANES = 8, SCATTERED_LANES = 2, MOST_CPU_LANES = 16, LONGEST_GATHERED_ROW = 7 };

const int64_t sf_no_strides[SF_MAX_FORMS];

static const sf_form *form_at(const sf_geometry *g, int form) {
  return &g->kernel->forms.items[form];
}

/* Whether the memory forms, weighed by their traffic, would rather have `a` inside `b`. */
static bool is_inside(const sf_geometry *g, const sf_dimension *a, const sf_dimension *b) {
  int votes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = form_at(g, f);
    int64_t along_a = llabs(a->strides[f]), along_b = llabs(b->strides[f]);
    if (form->use == SF_FORM_INDEX || !along_a || !along_b || along_a == along_b) continue;
    int weight = sf_dtype_bytes(form->dtype) * (form->use == SF_FORM_STORE ? 5 : 2);
    votes += along_a < along_b ? weight : -weight;
  }
  return votes > 0;
}

bool sf_is_chained(const sf_dimension *outer, const sf_dimension *inner, int form) {
  return (uint64_t)outer->strides[form] == (uint64_t)inner->strides[form] * (uint64_t)inner->extent;
}

static bool can_join(const sf_geometry *g, const sf_dimension *outer, const sf_dimension *inner) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (!sf_is_chained(outer, inner, f)) return false;
  return outer->extent && inner->extent;
}

typedef struct {
  sf_dimension dimensions[SF_MAX_AXES];
  int count;
  int64_t size;
} level_shape;

static void collapse_level(const sf_geometry *g, sf_levels level, level_shape *shape) {
  bool keeps_order = g->kernel->is_scan || g->kernel->is_scatter;
  sf_dimension *list = shape->dimensions, single = {1, sf_no_strides, 0}, batch = {0};
  int count = 0;
  shape->size = 1;
  SF_EACH_BIT (axis, sf_level_axes(g->kernel, level)) {
    sf_dimension added = {g->extents[axis], g->strides[axis], 1U << axis};
    shape->size *= added.extent;
    /* A batch of one keeps its axis, and so the class of larger batches. */
    bool is_batch = level == SF_KEPT && axis == sf_next_bit(sf_level_axes(g->kernel, level), 0);
    if (added.extent == 1) {
      if (is_batch) batch = added;
      single = added;
      continue;
    }
    int at = count++;
    for (; at && !keeps_order && is_inside(g, &list[at - 1], &added); at--) list[at] = list[at - 1];
    list[at] = added;
  }
  if (!count) {
    list[count++] = single;
  } else if (batch.extent && !is_inside(g, &batch, list)) {
    memmove(list + 1, list, sizeof *list * (size_t)count++);
    list[0] = batch;
  }
  shape->count = 1;
  for (int i = 1; i < count; i++) {
    sf_dimension *last = &list[shape->count - 1];
    if (can_join(g, last, &list[i]))
      *last = (sf_dimension){last->extent * list[i].extent, list[i].strides,
                             last->sources | list[i].sources};
    else
      list[shape->count++] = list[i];
  }
}

/* Whether a load is contiguous along `a`, and jumps to places that it looks up along `b`. */
static bool gathers_runs(const sf_geometry *g, const sf_dimension *a, const sf_dimension *b) {
  for (int id = 1; id < g->kernel->terms.count && a->extent >= MOST_CUDA_LANES; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind != SF_TERM_LOAD || a->strides[term->ref] != 1) continue;
    uint32_t axes = sf_term_of(g->kernel, term->operands[0])->axes;
    if (axes & b->sources && !(axes & a->sources)) return true;
  }
  return false;
}

static bool is_kept_inside(const sf_geometry *g, const level_shape *kept,
                           const level_shape *reduced) {
  if ((g->kernel->is_scan && g->machine->is_cuda) || kept->size <= 1 || !reduced->size)
    return false;
  const sf_dimension *a = &kept->dimensions[kept->count - 1],
                     *b = &reduced->dimensions[reduced->count - 1];
  /* A CPU would sooner gather its lanes than leave most of them idle. */
  bool is_short = !g->machine->is_cuda && g->kernel->reduces == SF_REDUCED && !g->kernel->is_scan &&
                  reduced->size <= LONGEST_GATHERED_ROW && a->extent > reduced->size;
  return reduced->size == 1 || is_short || is_inside(g, a, b) ||
         (!is_inside(g, b, a) && gathers_runs(g, a, b));
}

/* The loads along the nested level that a dimension walks element by element, less those that it
 * jumps through. One that would leave most lanes idle counts only by its length. */
static int64_t merit_as_inner(const sf_geometry *g, const level_shape *shape) {
  const sf_dimension *last = &shape->dimensions[shape->count - 1];
  if (last->extent < MOST_CUDA_LANES) return last->extent - MOST_CUDA_LANES - SF_MAX_FORMS;
  int64_t merit = 0;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (form_at(g, f)->use == SF_FORM_LOAD && form_at(g, f)->axes & g->kernel->nested &&
        last->strides[f])
      merit += last->strides[f] == 1 ? 1 : -1;
  return merit;
}

bool sf_needs_wide_indices(const sf_geometry *g) {
  if (!g->machine->is_cuda || g->outer_size > SF_NARROW_LIMIT || g->inner_size > SF_NARROW_LIMIT ||
      g->outer_size * g->inner_size > SF_NARROW_LIMIT)
    return true;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    double reach = form_at(g, f)->use == SF_FORM_INDEX ? __builtin_fabs((double)g->origins[f]) : 0;
    for (int d = 0; d < g->count; d++)
      reach +=
          __builtin_fabs((double)g->dimensions[d].strides[f]) * (double)g->dimensions[d].extent;
    if (reach > SF_NARROW_LIMIT) return true;
  }
  return false;
}

static void append(sf_geometry *g, const level_shape *shape) {
  for (int i = 0; i < shape->count; i++) g->dimensions[g->count++] = shape->dimensions[i];
}

/* Fills in the shape of each of the kernel's levels, and returns the inner one. */
static sf_levels collapse_levels(const sf_geometry *g, level_shape *shapes) {
  collapse_level(g, SF_KEPT, &shapes[SF_KEPT]);
  if (!g->kernel->reduces) return SF_KEPT;
  collapse_level(g, SF_REDUCED, &shapes[SF_REDUCED]);
  if (!g->kernel->nested)
    return is_kept_inside(g, &shapes[SF_KEPT], &shapes[SF_REDUCED]) ? SF_KEPT : SF_REDUCED;
  collapse_level(g, SF_NESTED, &shapes[SF_NESTED]);
  sf_levels best = SF_REDUCED;
  if (merit_as_inner(g, &shapes[SF_NESTED]) > merit_as_inner(g, &shapes[best])) best = SF_NESTED;
  return merit_as_inner(g, &shapes[SF_KEPT]) > merit_as_inner(g, &shapes[best]) ? SF_KEPT : best;
}

uint32_t sf_level_dimensions(const sf_class *class, sf_levels level) {
  uint32_t all = (1U << class->count) - 1, outer = (1U << class->first_inner) - 1;
  uint32_t first = class->first_middle ? (1U << class->first_middle) - 1 : outer;
  unsigned others = SF_ALL_LEVELS & ~class->inner_level, first_level = others & -others;
  return (level & class->inner_level ? all & ~outer : 0) | (level & first_level ? first : 0) |
         (level & others & ~first_level ? outer & ~first : 0);
}

void sf_collapse(sf_geometry *g, sf_class *out_class) {
  level_shape shapes[SF_NESTED + 1];
  sf_levels last = sf_deepest_level(g->kernel);
  g->inner_level = collapse_levels(g, shapes);
  g->count = g->first_middle = 0;
  g->outer_size = 1;
  for (sf_levels level = SF_KEPT; level <= last; level <<= 1) {
    if (level == g->inner_level) continue;
    g->first_middle = g->count;
    append(g, &shapes[level]);
    g->outer_size *= shapes[level].size;
  }
  g->first_inner = g->count;
  append(g, &shapes[g->inner_level]);
  g->inner_size = shapes[g->inner_level].size;

  memset(out_class, 0, offsetof(sf_class, forms));
  out_class->count = (uint8_t)g->count;
  out_class->first_middle = (uint8_t)g->first_middle;
  out_class->first_inner = (uint8_t)g->first_inner;
  out_class->inner_level = (uint8_t)g->inner_level;
  out_class->is_empty = !g->outer_size || !g->inner_size;
  out_class->is_wide = sf_needs_wide_indices(g);
  out_class->lanes = 1;
  sf_classify_strides(g, out_class);
}

void sf_classify_strides(const sf_geometry *g, sf_class *class) {
  for (int f = 0; f < g->kernel->forms.count; f++) {
    sf_form_class form = {0};
    for (int d = 0; d < g->count; d++) {
      const sf_dimension *dimension = &g->dimensions[d];
      /* An empty tensor may have no memory, so its loads must stay inside their loops. */
      if (class->is_empty ? form_at(g, f)->axes & dimension->sources : dimension->strides[f] != 0)
        form.moves |= 1U << d;
      if (!class->is_empty && d + 1 < g->count && d + 1 != g->first_inner &&
          d + 1 != g->first_middle && sf_is_chained(dimension, dimension + 1, f))
        form.chained |= 1U << d;
    }
    if (!class->is_empty && g->dimensions[g->count - 1].strides[f] == 1)
      form.unit = 1U << (g->count - 1);
    class->forms[f] = form;
  }
}

void sf_move_dimension(sf_geometry *g, int from, int to) {
  sf_dimension moved = g->dimensions[from];
  for (int d = from; d < to; d++) g->dimensions[d] = g->dimensions[d + 1];
  g->dimensions[to] = moved;
}

bool sf_is_flat(const sf_class *class, int form) {
  bool has_odd_rows = class->count > 1 && !class->divisible && !class->is_peeled;
  return (class->first_inner || has_odd_rows) &&
         sf_is_linear(&class->forms[form], 0, class->count - 1);
}

bool sf_is_linear(const sf_form_class *form, int first, int last) {
  uint32_t joints = (1U << last) - (1U << first);
  return (form->chained & joints) == joints;
}

int64_t sf_form_bytes(const sf_geometry *g, int form) {
  int64_t bytes =
      form_at(g, form)->use == SF_FORM_INDEX ? 0 : sf_dtype_bytes(form_at(g, form)->dtype);
  for (int d = 0; d < g->count; d++)
    if (g->dimensions[d].strides[form] || !g->dimensions[d].extent)
      bytes *= g->dimensions[d].extent;
  return bytes;
}

int64_t sf_vector_count(const sf_class *class, int64_t elements) {
  return sf_ceildiv(elements + (class->is_peeled ? class->lanes - 1 : 0), class->lanes);
}

uint64_t sf_origin_in_elements(const sf_geometry *g, int form) {
  if (form_at(g, form)->use == SF_FORM_INDEX || form_at(g, form)->use == SF_FORM_TILE)
    return (uint64_t)g->origins[form];
  return (uint64_t)g->origins[form] >>
         __builtin_ctz((unsigned)sf_dtype_bytes(form_at(g, form)->dtype));
}

bool sf_is_in_phase(const sf_geometry *g, int form, int anchor, int along, int lanes) {
  uint64_t bits =
      sf_origin_in_elements(g, form) ^ (anchor < 0 ? 0 : sf_origin_in_elements(g, anchor));
  for (int d = 0; d < g->count; d++) {
    const int64_t *strides = g->dimensions[d].strides;
    if (d != along) bits |= (uint64_t)(strides[form] ^ (anchor < 0 ? 0 : strides[anchor]));
  }
  SF_EACH_BIT (scalar, form_at(g, form)->pitches) bits |= (uint64_t)g->scalars[scalar].integer;
  return !(bits & (uint64_t)(lanes - 1));
}

bool sf_is_aligned(const sf_geometry *g, int form, int along, int lanes) {
  return sf_is_in_phase(g, form, -1, along, lanes);
}

/* The contiguous access that gains most from alignment, or -1. A misaligned store costs more than a
 * misaligned load. */
static int find_anchor(const sf_geometry *g, const sf_class *class) {
  int anchor = -1;
  int64_t heaviest = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = form_at(g, f);
    if (!class->forms[f].unit || form->is_indirect) continue;
    int64_t weight = sf_form_bytes(g, f) * (form->use == SF_FORM_STORE ? 4 : 1);
    if (weight > heaviest) heaviest = weight, anchor = f;
  }
  return anchor;
}

static bool gains_from_narrow_coordinates(const sf_geometry *g) {
  enum { LONGEST_WINDOW_STEP = 2 };
  bool gains = false;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    int64_t step = g->dimensions[g->count - 1].strides[f];
    if (form_at(g, f)->use == SF_FORM_TILE || g->kernel->nested) return false;
    gains |=
        form_at(g, f)->use == SF_FORM_INDEX || (form_at(g, f)->use == SF_FORM_LOAD && step &&
                                                step != 1 && llabs(step) <= LONGEST_WINDOW_STEP);
  }
  return gains;
}

/* The bytes of a lane, in the widest of the vectors that a term takes and gives. */
static int lane_bytes(const sf_kernel *kernel, const sf_term *term, uint32_t along, bool is_wide) {
  if (term->is_coordinate && term->dtype == SF_INT64 && !is_wide) return 4;
  int bytes = sf_dtype_bytes(term->dtype);
  for (int i = 0; i < SF_COUNT(term->operands) && !term->is_coordinate; i++) {
    const sf_term *operand = sf_term_of(kernel, term->operands[i]);
    if (operand->is_coordinate && operand->axes & along && term->kind != SF_TERM_LOAD)
      bytes = (int)sf_max(bytes, sf_dtype_bytes(operand->dtype));
  }
  return bytes;
}

static int cpu_lanes(const sf_geometry *g, uint32_t along, bool is_wide) {
  int widest = 4;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    /* The nested level is most of the work, so wider values outside it take several registers. */
    if (g->kernel->nested ? term->axes & g->kernel->nested
                          : (term->axes & along) || sf_is_reduction(term))
      widest = (int)sf_max(widest, lane_bytes(g->kernel, term, along, is_wide));
  }
  return (int)sf_min(g->machine->vector_bytes / widest, MOST_CPU_LANES);
}

bool sf_is_mostly_scattered(const sf_geometry *g, const sf_class *class) {
  const sf_dimension *last = &g->dimensions[g->count - 1];
  uint32_t crossed = last->extent < MOST_CUDA_LANES ? ~0U : 1U << (g->count - 1),
           sources = last->sources;
  int scattered = 0, contiguous = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind != SF_TERM_LOAD) continue;
    const sf_form_class *form = &class->forms[term->ref];
    bool is_looked_up = sf_term_of(g->kernel, term->operands[0])->axes & sources;
    scattered += is_looked_up || (!form->unit && form->moves & crossed);
    contiguous += !is_looked_up && form->unit;
  }
  return scattered && scattered >= contiguous;
}

static bool divides(const sf_geometry *g, int anchor, int lanes) {
  return g->dimensions[g->count - 1].extent % lanes == 0 &&
         sf_is_aligned(g, anchor, g->count - 1, lanes);
}

static void choose_cuda_vectors(const sf_geometry *g, int first, bool may_peel, int most,
                                sf_class *class) {
  int last = g->count - 1, anchor = find_anchor(g, class);
  if (anchor < 0) return;
  int lanes =
      (int)sf_min(g->machine->vector_bytes / sf_dtype_bytes(form_at(g, anchor)->dtype), most);
  /* Only loads can be shifted into place, and only a linear form can be peeled. */
  bool may_straddle = sf_is_linear(&class->forms[anchor], first, last) &&
                      (may_peel || form_at(g, anchor)->use == SF_FORM_LOAD ||
                       !(class->forms[anchor].moves & ((1U << first) - 1)));
  while (lanes > 1 && !may_straddle && !divides(g, anchor, lanes)) lanes /= 2;
  if (lanes <= 1) return;
  class->divisible = (uint32_t)divides(g, anchor, lanes) << last;
  class->lanes = (uint8_t)lanes;
  class->is_long = !class->divisible && first < last && g->dimensions[last].extent >= lanes;
  class->is_peeled = may_peel && !class->divisible;
  if (class->is_peeled) class->anchor = (uint8_t)anchor;
  for (int f = 0; f < g->kernel->forms.count; f++)
    class->forms[f].aligned =
        class->forms[f].unit && sf_is_in_phase(g, f, class->is_peeled ? anchor : -1, last, lanes);
}

void sf_choose_vectors(const sf_geometry *g, int first, bool may_peel, sf_class *class) {
  if (class->is_empty || (g->kernel->is_scatter && g->machine->is_cuda)) return;
  if (g->machine->is_cuda) {
    choose_cuda_vectors(
        g, first, may_peel,
        may_peel && sf_is_mostly_scattered(g, class) ? SCATTERED_LANES : MOST_CUDA_LANES, class);
    return;
  }
  class->is_wide = !gains_from_narrow_coordinates(g) || !sf_has_narrow_coordinates(g);
  class->lanes = (uint8_t)cpu_lanes(g, g->dimensions[g->count - 1].sources, class->is_wide);
}

bool sf_choose_vectors_across_rows(const sf_geometry *g, sf_class *class) {
  if (class->is_wide && !sf_has_narrow_coordinates(g)) return false;
  const sf_dimension *last = &g->dimensions[g->count - 1];
  class->is_wide = false;
  class->lanes = (uint8_t)cpu_lanes(g, last->sources | last[-1].sources, false);
  return true;
}

void sf_choose_vectors_in_rows(const sf_geometry *g, int most, sf_class *class) {
  choose_cuda_vectors(g, g->count - 1, false, most, class);
}

void sf_choose_peeled_vectors(const sf_geometry *g, int first, int most, sf_class *class) {
  choose_cuda_vectors(g, first, true, most, class);
}
