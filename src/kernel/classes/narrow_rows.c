/* Reductions along narrow rows that lie back to back, and do not divide into vectors.
 *
 * The class's `team` is the threads that share a row, and `unroll` the most elements that each
 * takes. A form is `aligned` if it travels in a tile. */
#include "kernel/classes/classes.h"

enum {
  VECTOR_BYTES = 16,
  MOST_LANES = 8,
  MOST_TEAM = SF_FLAT_TILE_THREADS / MOST_LANES, /* so that every tile starts on a vector */
  MOST_REGISTERS = 48,
  FEWEST_UNROLL = 4,
  MOST_UNROLL = 16,
  SHORTEST_ROW = 3,
  LONGEST_FOLDED_ROW = 128, /* longer ones that are only read are faster peeled */
  LONGEST_PACKED_ROW = 32,  /* the same, for sf_stays_packed */
  LONGEST_UNTILED_ROW = 64  /* in longer ones, an operand outside the tile is worth vectors */
};

static bool is_dense(const sf_geometry *g, const sf_class *class, int form, int lanes) {
  const sf_form *own = &g->kernel->forms.items[form];
  return own->use != SF_FORM_INDEX && !own->is_indirect && class->forms[form].unit &&
         sf_is_linear(&class->forms[form], 0, g->first_inner - 1) &&
         sf_is_linear(&class->forms[form], g->first_inner, g->count - 1) &&
         g->dimensions[g->first_inner - 1].strides[form] == g->inner_size &&
         sf_origin_in_elements(g, form) % (uint64_t)lanes == 0;
}

/* Those of the widest load that is dense, or 0. */
static int choose_lanes(const sf_geometry *g, const sf_class *class) {
  int lanes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    int own = form->use == SF_FORM_LOAD ? VECTOR_BYTES / sf_dtype_bytes(form->dtype) : 0;
    if (own && own <= (lanes ? lanes : MOST_LANES) && is_dense(g, class, f, own)) lanes = own;
  }
  return lanes;
}

static int registers_per_element(const sf_geometry *g, const sf_class *class) {
  int registers = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind == SF_TERM_LOAD && class->forms[term->ref].moves >> g->first_inner)
      registers += sf_dtype_bytes(term->dtype) > 4 ? 2 : 1;
  }
  return registers;
}

int sf_tiled_bytes(const sf_kernel *kernel, const sf_class *class) {
  int bytes = 0;
  for (int f = 0; f < kernel->forms.count; f++)
    if (class->forms[f].aligned) bytes += sf_dtype_bytes(kernel->forms.items[f].dtype);
  return bytes;
}

static bool fit_team(const sf_geometry *g, sf_class *class) {
  int capacity = sf_power_of_two_from(sf_max(g->inner_size, FEWEST_UNROLL));
  int unroll = (int)sf_min(capacity, MOST_UNROLL);
  while (unroll >= FEWEST_UNROLL &&
         (unroll * registers_per_element(g, class) > MOST_REGISTERS ||
          unroll * SF_FLAT_TILE_THREADS * sf_tiled_bytes(g->kernel, class) > SF_FLAT_TILE_BYTES))
    unroll /= 2;
  if (unroll < FEWEST_UNROLL || capacity / unroll > MOST_TEAM) return false;
  bool is_snug = capacity >= MOST_UNROLL && 4 * g->inner_size <= (int64_t)3 * capacity;
  class->team = (uint8_t)(capacity / unroll);
  class->unroll = (uint8_t)(is_snug ? unroll / 4 * 3 : unroll);
  return true;
}

int sf_fewest_elements(const sf_class *class) {
  int unroll = class->unroll;
  if (class->team * unroll == FEWEST_UNROLL) return 1;
  if (unroll % 3 == 0) return unroll / 3 * 2 + 1;
  return (class->team * unroll >= MOST_UNROLL ? unroll / 4 * 3 : unroll / 2) + 1;
}

/* Small teams move such a form a few bytes at a time, and again for each row that it differs in. */
static bool may_stay_untiled(const sf_geometry *g, const sf_class *class, int form) {
  uint32_t moves = class->forms[form].moves, rows = (1U << g->first_inner) - 1;
  const sf_form *own = &g->kernel->forms.items[form];
  if (!(moves & ~rows) || own->use == SF_FORM_INDEX) return true;
  return own->use == SF_FORM_LOAD && (!(moves & rows) || g->inner_size <= LONGEST_UNTILED_ROW);
}

bool sf_classify_narrow_rows(sf_geometry *g, sf_class *class) {
  if (g->inner_level != SF_REDUCED || !g->machine->is_cuda || class->is_empty ||
      g->kernel->reduces != SF_REDUCED || g->inner_size > (int64_t)MOST_TEAM * MOST_UNROLL)
    return false;
  if (sf_folds_whole(g->kernel) &&
      g->inner_size > (sf_stays_packed(g->kernel) ? LONGEST_PACKED_ROW : LONGEST_FOLDED_ROW))
    return false;
  int lanes = choose_lanes(g, class);
  if (!lanes || g->inner_size % lanes == 0 || g->inner_size < SHORTEST_ROW) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  chosen.lanes = (uint8_t)lanes;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    bool is_store = form->use == SF_FORM_STORE;
    if (is_dense(g, class, f, lanes) &&
        (is_store || sf_dtype_bytes(form->dtype) * lanes == VECTOR_BYTES)) {
      chosen.forms[f].aligned = true;
      chosen.forms[f].chained |= 1U << (g->first_inner - 1);
    } else if (!may_stay_untiled(g, class, f)) {
      return false;
    }
  }
  if (!fit_team(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}
