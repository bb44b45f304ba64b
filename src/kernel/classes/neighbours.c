#include "kernel/classes/neighbours.h"

enum { FEWEST_REPEATS = 2 }; /* one load more costs less than narrower vectors */
enum { MOST_CONDITIONS = 8, WIDEST_WORD = 8 };

static const sf_form *form_at(const sf_geometry *g, int form) {
  return &g->kernel->forms.items[form];
}

bool sf_is_moved(const sf_geometry *g, int form, int other, int64_t elements) {
  const sf_form *a = form_at(g, form), *b = form_at(g, other);
  uint64_t size = a->use == SF_FORM_INDEX ? 1 : (uint64_t)sf_dtype_bytes(a->dtype);
  if ((uint64_t)g->origins[form] - (uint64_t)g->origins[other] != (uint64_t)elements * size ||
      a->use != b->use || a->dtype != b->dtype || a->is_indirect || b->is_indirect ||
      (a->use != SF_FORM_INDEX && a->use != SF_FORM_LOAD))
    return false;
  for (int d = 0; d < g->count; d++)
    if (g->dimensions[d].strides[form] != g->dimensions[d].strides[other]) return false;
  return true;
}

static int find_moved(const sf_geometry *g, int other, int64_t elements) {
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (sf_is_moved(g, f, other, elements)) return f;
  return -1;
}

int sf_count_neighbours(const sf_geometry *g, int form) {
  int count = 1;
  for (int side = -1; side <= 1; side += 2)
    for (int f = find_moved(g, form, side); f >= 0; f = find_moved(g, f, side)) count++;
  return count;
}

bool sf_has_window(const sf_geometry *g, int form, int window, int lanes) {
  const sf_dimension *last = &g->dimensions[g->count - 1];
  int bytes = sf_dtype_bytes(form_at(g, form)->dtype);
  if (form_at(g, form)->use != SF_FORM_LOAD || form_at(g, form)->is_indirect) return false;
  if (window == SF_LOOSE_WINDOW) return last->strides[form] == 2 && bytes == 2 && lanes == 2;
  return last->strides[form] == window && window * bytes <= WIDEST_WORD &&
         last->extent % lanes == 0 && sf_is_aligned(g, form, g->count - 1, window * lanes);
}

static bool lead_run(const sf_geometry *g, int first, bool is_loose, sf_class *class) {
  int64_t step = g->dimensions[g->count - 1].strides[first];
  int run[SF_MAX_FORMS], count = 0, leader = 0;
  for (int f = first; f >= 0 && !class->forms[f].leader; f = find_moved(g, f, 1)) run[count++] = f;
  if (count < 2 && step != 2) return false;
  int window = step == 1 ? SF_DENSE_WINDOW : is_loose ? SF_LOOSE_WINDOW : SF_SPARSE_WINDOW;
  while (leader < count && !sf_has_window(g, run[leader], window, class->lanes)) leader++;
  if (leader == count) leader = window = 0;
  for (int i = 0; i < count; i++) {
    sf_form_class *form = &class->forms[run[i]];
    form->leader = (uint8_t)(run[leader] + 1);
    form->distance = (int8_t)(i - leader);
    form->window = (uint8_t)window;
  }
  return window && (!is_loose || window == SF_LOOSE_WINDOW);
}

static bool lead_runs(const sf_geometry *g, bool is_loose, sf_class *class) {
  bool has_window = false;
  for (int f = 0; f < g->kernel->forms.count; f++)
    if (form_at(g, f)->use == SF_FORM_LOAD && !form_at(g, f)->is_indirect &&
        find_moved(g, f, -1) < 0)
      has_window |= lead_run(g, f, is_loose, class);
  return has_window;
}

bool sf_find_windows(const sf_geometry *g, sf_class *class) { return lead_runs(g, false, class); }

bool sf_find_loose_windows(const sf_geometry *g, sf_class *class) {
  return lead_runs(g, true, class);
}

/* A mask, as the steps along one dimension that it lets through, and its other conditions. */
typedef struct {
  int64_t first, end;
  int count, conditions[MOST_CONDITIONS];
} passage;

static bool is_only_along(const sf_geometry *g, int form, int dimension) {
  for (int d = 0; d < g->count; d++)
    if ((g->dimensions[d].strides[form] > 0) != (d == dimension) ||
        g->dimensions[d].strides[form] < 0)
      return false;
  return true;
}

/* False for a mask of any other shape. */
static bool follow_mask(const sf_geometry *g, int mask, int dimension, passage *p) {
  if (!mask) return true;
  const sf_term *term = sf_term_of(g->kernel, mask);
  bool is_applied = term->kind == SF_TERM_APPLY, is_not = is_applied && term->op == SF_OP_NOT;
  if (is_applied && term->op == SF_OP_AND)
    return follow_mask(g, term->operands[0], dimension, p) &&
           follow_mask(g, term->operands[1], dimension, p);
  if (!(term->axes & g->dimensions[dimension].sources)) {
    if (p->count == MOST_CONDITIONS) return false;
    p->conditions[p->count++] = mask;
    return true;
  }
  const sf_term *test = is_not ? sf_term_of(g->kernel, term->operands[0]) : term;
  if (test->kind != SF_TERM_NEGATIVE || !is_only_along(g, test->ref, dimension)) return false;
  int64_t origin = g->origins[test->ref];
  int64_t crossing =
      origin >= 0 ? 0 : sf_ceildiv(-origin, g->dimensions[dimension].strides[test->ref]);
  if (is_not)
    p->first = sf_max(p->first, crossing);
  else
    p->end = sf_min(p->end, crossing);
  return true;
}

static bool was_loaded(const sf_geometry *g, int mask, int donor_mask, int dimension) {
  passage own = {1, g->dimensions[dimension].extent, 0, {0}}, given = {0, own.end, 0, {0}};
  if (!donor_mask) return true;
  if (!follow_mask(g, mask, dimension, &own) || !follow_mask(g, donor_mask, dimension, &given))
    return false;
  for (int i = 0; i < given.count; i++) {
    bool is_shared = false;
    for (int k = 0; k < own.count; k++) is_shared |= own.conditions[k] == given.conditions[i];
    if (!is_shared) return false;
  }
  return own.first - 1 >= given.first && own.end - 1 <= given.end;
}

const sf_term *sf_only_load(const sf_kernel *kernel, int form) {
  const sf_term *found = NULL;
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind != SF_TERM_LOAD || term->ref != form) continue;
    if (found) return NULL;
    found = term;
  }
  return found;
}

bool sf_repeats(const sf_geometry *g, int form, int donor, int dimension) {
  int64_t step = g->dimensions[dimension].strides[form];
  if (!step || !sf_is_moved(g, donor, form, step)) return false;
  if (form_at(g, form)->use == SF_FORM_INDEX) return is_only_along(g, form, dimension);
  const sf_term *own = sf_only_load(g->kernel, form), *given = sf_only_load(g->kernel, donor);
  return own && given && was_loaded(g, own->operands[1], given->operands[1], dimension);
}

static int find_donor(const sf_geometry *g, int form, int dimension) {
  int donor = find_moved(g, form, g->dimensions[dimension].strides[form]);
  return donor >= 0 && sf_repeats(g, form, donor, dimension) ? donor : -1;
}

bool sf_find_repeats(const sf_geometry *g, int dimension, sf_class *class) {
  int rereads = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) rereads += form_at(g, f)->rereads;
  if (rereads < FEWEST_REPEATS) return false;
  int loads = 0;
  for (int f = 0; f < g->kernel->forms.count; f++)
    loads += form_at(g, f)->use == SF_FORM_LOAD && class->forms[f].moves >> (g->count - 1) &&
             find_donor(g, f, dimension) >= 0;
  if (loads < FEWEST_REPEATS) return false;
  for (int f = 0; f < g->kernel->forms.count; f++)
    class->forms[f].donor = (uint8_t)(find_donor(g, f, dimension) + 1);
  class->repeats_along = (uint8_t)dimension;
  return true;
}
