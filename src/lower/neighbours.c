/* A GPU's loads that the class knows to read one another's elements. Neighbours in a row pick their
 * lanes from one aligned window, and a load that repeats another takes that one's last value. */
#include "lower/lowering.h"

#include "kernel/classes/neighbours.h"

static const sf_form_class *class_of(const sf_lowering *l, const sf_term *load) {
  return &l->s->class->forms[load->ref];
}

static int step_of(const sf_form_class *form) { return form->window == SF_DENSE_WINDOW ? 1 : 2; }

static bool picks_from_window(const sf_lowering *l, const sf_term *load) {
  return load->kind == SF_TERM_LOAD && class_of(l, load)->window &&
         (!load->operands[1] || sf_term_of(l->s->kernel, load->operands[1])->is_coordinate);
}

/* Whether any neighbour needs an element from `first` up to `end`, counted from the leader's first.
 * Lanes outside `live`, a bool vector or none, need nothing. */
static int needs_elements(sf_lowering *l, sf_point *point, int leader, int live, int first,
                          int end) {
  sf_ir *ir = l->ir;
  int needed = 0;
  for (int id = 1; id < l->s->kernel->terms.count; id++) {
    const sf_term *load = sf_term_of(l->s->kernel, id);
    if (!picks_from_window(l, load) || class_of(l, load)->leader != leader) continue;
    int mask = sf_ir_both(ir, sf_term_at(l, point, load->operands[1]), live);
    for (int lane = 0; lane < ir->lanes; lane++) {
      int element = class_of(l, load)->distance + lane * step_of(class_of(l, load));
      if (element < first || element >= end) continue;
      if (!mask) return sf_ir_constant(ir, SF_BOOL, (sf_scalar){1});
      int own = sf_ir_lane(ir, mask, lane);
      needed = needed ? sf_ir_op(ir, SF_OP_OR, needed, own) : own;
    }
  }
  return needed ? needed : sf_ir_constant(ir, SF_BOOL, (sf_scalar){0});
}

static sf_dtype integer_of(int bytes) {
  return bytes == 1 ? SF_INT8 : bytes == 2 ? SF_INT16 : bytes == 4 ? SF_INT32 : SF_INT64;
}

static int as_bits(sf_ir *ir, int value, sf_dtype dtype) {
  if (sf_is_float(sf_type_of(ir, value)) == sf_is_float(dtype)) return sf_ir_cast(ir, value, dtype);
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_APPLY,
                                         .op = SF_OP_BITCAST,
                                         .dtype = dtype,
                                         .is_vector = sf_is_vector(ir, value),
                                         .operands = {value}});
}

/* Puts an element's bits in a lane. As integers, halves are not packed until all are there. */
static int with_lane(sf_lowering *l, int vector, int lane, int value) {
  sf_ir *ir = l->ir;
  int bits = as_bits(ir, value, integer_of(sf_dtype_bytes(sf_type_of(ir, value))));
  if (!lane) return ir->lanes > 1 ? sf_ir_splat(ir, bits) : bits;
  int here = sf_ir_lane_range(ir, sf_ir_index(ir, lane), sf_ir_index(ir, lane + 1));
  return sf_ir_select(ir, sf_validity_mask(l, (sf_validity){.lanes = here}), bits, vector);
}

static int with_number(sf_ir *ir, sf_op op, int value, int64_t number) {
  return sf_ir_op(ir, op, value, sf_ir_constant(ir, sf_type_of(ir, value), (sf_scalar){number}));
}

/* One vector's window. It is made of words, each of the elements that one lane steps over. */
typedef struct {
  sf_lowering *l;
  sf_point *point;
  const sf_form_class *form;
  sf_access access; /* of the leader's first element, as far as the whole vector exists */
  int live;         /* the lanes that exist, as a bool vector; or none */
} window;

static int load_if_needed(const window *w, sf_access access, int needed) {
  const sf_instruction *at = sf_instruction_of(w->l->ir, needed);
  if (at->code != SF_IR_CONSTANT || !at->constant.integer)
    access.validity = sf_restricted(w->l, access.validity, needed);
  return sf_emit_load(w->l, access, 0);
}

static int aligned_word(const window *w, int word) {
  sf_ir *ir = w->l->ir;
  bool is_inside = word >= 0 && word < ir->lanes;
  int first = is_inside ? 0 : word, end = is_inside ? ir->lanes : word + 1, step = step_of(w->form);
  sf_access access = w->access;
  if (step > 1) {
    access.dtype = integer_of(2 * sf_dtype_bytes(access.dtype));
    access.offset.value = with_number(ir, SF_OP_SHIFT_RIGHT, access.offset.value, 1);
  }
  access.offset.value = with_number(ir, SF_OP_ADD, access.offset.value, first);
  if (end - first > 1) access.offset.shape = SF_ALIGNED_RAMP;
  int needed = needs_elements(w->l, w->point, w->form->leader, w->live, first * step, end * step);
  return sf_ir_lane(ir, load_if_needed(w, access, needed), word - first);
}

/* The aligned pair that starts `phase` elements before a word, in the low bits of an int64. */
static int aligned_pair(const window *w, int word, int phase) {
  sf_ir *ir = w->l->ir;
  int needs[2], pair = 0;
  for (int i = 0; i < 2; i++)
    needs[i] =
        needs_elements(w->l, w->point, w->form->leader, w->live, 2 * word - i, 2 * word - i + 2);
  if (needs[0] == needs[1] && needs[0] == sf_ir_constant(ir, SF_BOOL, (sf_scalar){0}))
    return sf_ir_constant(ir, SF_INT64, (sf_scalar){0});
  /* The pairs share one address, which the compiler would work out for each. */
  sf_access access = w->access;
  int start = sf_ir_op(ir, SF_OP_SUB, access.offset.value, phase);
  access.base = sf_ir_pure(ir, (sf_instruction){.code = SF_IR_ADVANCE,
                                                .dtype = SF_INT64,
                                                .operands = {access.base, start},
                                                .ref = sf_dtype_bytes(access.dtype)});
  access.offset = (sf_index){sf_ir_index(ir, (int64_t)2 * word), SF_ALIGNED_RAMP};
  int loaded = load_if_needed(w, access,
                              sf_ir_select(ir, sf_ir_cast(ir, phase, SF_BOOL), needs[1], needs[0]));
  for (int lane = 0; lane < 2; lane++) {
    int bits = sf_ir_cast(ir, as_bits(ir, sf_ir_lane(ir, loaded, lane), SF_INT16), SF_INT64);
    bits = with_number(ir, SF_OP_AND, bits, UINT16_MAX);
    pair = lane ? sf_ir_op(ir, SF_OP_OR, pair, with_number(ir, SF_OP_SHIFT_LEFT, bits, 16)) : bits;
  }
  return pair;
}

static int loose_word(const window *w, int word) {
  sf_ir *ir = w->l->ir;
  sf_argument origin = {.kind = SF_ARG_ORIGIN, .ref = w->form->leader - 1};
  int phase = sf_ir_op(ir, SF_OP_XOR, sf_ir_argument(ir, ir->index, origin),
                       sf_phase_of(ir, w->access.offset.value));
  phase = with_number(ir, SF_OP_AND, phase, 1);
  int high = with_number(ir, SF_OP_SHIFT_LEFT, aligned_pair(w, word + 1, phase), 32);
  int both = sf_ir_op(ir, SF_OP_OR, aligned_pair(w, word, phase), high);
  int bits = sf_ir_cast(ir, with_number(ir, SF_OP_MUL, phase, 16), SF_INT64);
  return sf_ir_cast(ir, sf_ir_op(ir, SF_OP_SHIFT_RIGHT, both, bits), SF_INT32);
}

static int load_from_window(sf_lowering *l, sf_point *point, int id, sf_validity validity) {
  sf_ir *ir = l->ir;
  const sf_term *load = sf_term_of(l->s->kernel, id);
  const sf_form_class *form = class_of(l, load);
  int last = l->s->class->count - 1, leader = form->leader - 1, step = step_of(form);
  int column = with_number(ir, SF_OP_MUL, sf_index_at(l, point, last).value, step);
  int offset = sf_ir_op(ir, SF_OP_ADD, sf_offset_at(l, point, leader, ~(1U << last)).value, column);
  window w = {
      l,
      point,
      form,
      {.dtype = load->dtype,
       .base = sf_ir_argument(ir, SF_INT64, (sf_argument){.kind = SF_ARG_ADDRESS, .ref = leader}),
       .offset = {offset, SF_UNIFORM},
       .validity = {validity.whole, 0}},
      sf_validity_mask(l, (sf_validity){.lanes = validity.lanes})};
  int half = form->distance & (step - 1), first = (form->distance - half) / step, vector = 0;
  for (int lane = 0; lane < ir->lanes; lane++)
    vector =
        with_lane(l, vector, lane,
                  (form->window == SF_LOOSE_WINDOW ? loose_word : aligned_word)(&w, first + lane));
  int bytes = sf_dtype_bytes(load->dtype);
  if (half) vector = with_number(ir, SF_OP_SHIFT_RIGHT, vector, (int64_t)8 * bytes);
  return as_bits(ir, sf_ir_cast(ir, vector, integer_of(bytes)), load->dtype);
}

/* So that each lane has one test, and no set of lanes is made for it to be taken from. */
static int load_by_lane(sf_lowering *l, sf_access access, sf_validity validity, int mask) {
  int vector = 0, live = sf_validity_mask(l, (sf_validity){.lanes = validity.lanes});
  live = sf_ir_both(l->ir, live, mask);
  for (int lane = 0; lane < l->ir->lanes; lane++) {
    sf_access own = access;
    own.offset = (sf_index){sf_lone_lane(l->ir, access.offset.value, lane), SF_UNIFORM};
    if (access.validity.lanes)
      own.validity =
          sf_restricted(l, (sf_validity){validity.whole, 0}, sf_ir_lane(l->ir, live, lane));
    vector = with_lane(l, vector, lane, sf_emit_load(l, own, 0));
  }
  return as_bits(l->ir, vector, access.dtype);
}

/* Whether a stage's vectors are aligned runs of the last dimension. */
static bool runs_along_rows(sf_lowering *l, const sf_point *point) {
  int last = l->s->class->count - 1;
  return point->places[last].index.value &&
         point->places[last].index.shape == (l->ir->lanes > 1 ? SF_ALIGNED_RAMP : SF_UNIFORM);
}

/* A window needs its neighbours' masks, which such a cache may not hold yet. */
static bool caches_coordinates(const sf_schedule *s) {
  for (int id = 1; id < s->kernel->terms.count; id++)
    if (s->providers[id] >= 0 && sf_term_of(s->kernel, id)->is_coordinate) return true;
  return false;
}

/* A cache in registers, with a slot for each step of an unrolled run; or NULL. */
static const sf_storage *run_of_steps(const sf_lowering *l, int term) {
  const sf_schedule *s = l->s;
  if (s->providers[term] < 0) return NULL;
  const sf_stage *stage = sf_stage_of(s, s->providers[term]);
  const sf_storage *storage = &l->storages[s->providers[term]];
  if (stage->memory != SF_LOCAL || stage->is_pipelined || stage->source >= 0 ||
      storage->launch != l->ir || storage->slots.count != 1 ||
      !l->ir->scopes.items[sf_instruction_of(l->ir, storage->variables[0])->scope].is_open)
    return NULL;
  const sf_axis *steps = sf_axis_of(s, storage->slots.axes[0]);
  bool is_run = steps->origin == SF_AXIS_INNER && steps->parent == s->class->repeats_along &&
                steps->parallel == SF_UNROLL;
  return is_run ? storage : NULL;
}

/* The donor's cache, if it is filled in step with the load's own; or NULL. */
static const sf_storage *find_donor(const sf_lowering *l, int id) {
  const sf_schedule *s = l->s;
  int form = class_of(l, sf_term_of(s->kernel, id))->donor - 1;
  if (form < 0 || s->class->is_peeled || !run_of_steps(l, id)) return NULL;
  const sf_stage *own = sf_stage_of(s, s->providers[id]);
  for (int donor = 1; donor < s->kernel->terms.count; donor++) {
    const sf_term *term = sf_term_of(s->kernel, donor);
    if (term->kind != SF_TERM_LOAD || term->ref != form || !run_of_steps(l, donor)) continue;
    const sf_stage *stage = sf_stage_of(s, s->providers[donor]);
    if (stage->at == own->at && sf_same_nest(&stage->nest, &own->nest))
      return run_of_steps(l, donor);
  }
  return NULL;
}

static int load_afresh(sf_lowering *l, sf_point *point, int id) {
  const sf_term *load = sf_term_of(l->s->kernel, id);
  sf_access access = sf_load_access(l, point, id);
  if (!class_of(l, load)->leader && !l->s->class->is_bounded) return sf_emit_load(l, access, 0);
  sf_validity validity = sf_validity_at(l, point, l->tested_roots[id]);
  if (picks_from_window(l, load) && runs_along_rows(l, point) && !caches_coordinates(l->s))
    return load_from_window(l, point, id, validity);
  if (access.offset.shape != SF_SCATTERED) return sf_emit_load(l, access, 0);
  return load_by_lane(l, access, validity, sf_term_at(l, point, load->operands[1]));
}

/* Once the loop is unrolled, only its first step is left with a load. */
int sf_load_at(sf_lowering *l, sf_point *point, int id) {
  sf_ir *ir = l->ir;
  const sf_storage *donor = find_donor(l, id);
  int loaded = load_afresh(l, point, id);
  if (!donor) return loaded;
  int step = sf_index_at(l, point, donor->slots.axes[0]).value, variable = donor->variables[0];
  int is_first = sf_ir_op(ir, SF_OP_EQ, step, sf_ir_index(ir, 0));
  int before = sf_ir_select(ir, is_first, step, sf_ir_op(ir, SF_OP_SUB, step, sf_ir_index(ir, 1)));
  int kept = sf_ir_here(ir, (sf_instruction){.code = SF_IR_READ,
                                             .dtype = sf_type_of(ir, variable),
                                             .is_vector = sf_is_vector(ir, variable),
                                             .operands = {variable, before}});
  return sf_ir_select(ir, is_first, loaded, kept);
}

sf_index sf_index_form_at(sf_lowering *l, const sf_point *point, int form) {
  sf_ir *ir = l->ir;
  const sf_class *class = l->s->class;
  int along = class->repeats_along, steps = 0;
  if (point->places[along].index.value && point->places[along].index.shape == SF_UNIFORM)
    for (; class->forms[form].donor; steps++) form = class->forms[form].donor - 1;
  sf_index offset = sf_offset_at(l, point, form, ~0U);
  if (steps) {
    int earlier = sf_ir_op(ir, SF_OP_SUB, point->places[along].index.value, sf_ir_index(ir, steps));
    offset.value = class->forms[form].unit >> along & 1
                       ? earlier
                       : sf_ir_op(ir, SF_OP_MUL, earlier, sf_stride_at(l, form, along));
  }
  if (class->is_bounded && l->s->kernel->forms.items[form].starts_at_zero) return offset;
  int origin = sf_ir_argument(ir, ir->index, (sf_argument){.kind = SF_ARG_ORIGIN, .ref = form});
  /* This changes nothing, but shows sf_lone_lane that the first lane is aligned. */
  if (class->is_bounded && class->forms[form].aligned && !class->is_peeled)
    origin = sf_ir_op(ir, SF_OP_AND, origin, sf_ir_index(ir, -ir->lanes));
  offset.value = sf_ir_op(ir, SF_OP_ADD, offset.value, origin);
  return offset;
}
