/* Loads and stores: how wide they are, and which of their lanes count. */
#include "lower/lowering.h"

static int lane_set(sf_ir *ir, int condition) {
  const sf_instruction *at = sf_instruction_of(ir, condition);
  if (!ir->is_cuda) return sf_ir_splat(ir, condition);
  if (at->code == SF_IR_LANE_MASK) return at->operands[0];
  if (at->code == SF_IR_APPLY && at->op == SF_OP_NOT &&
      sf_instruction_of(ir, at->operands[0])->code == SF_IR_LANE_MASK) {
    int others = lane_set(ir, at->operands[0]);
    int all = sf_ir_constant(ir, SF_INT32, (sf_scalar){(1 << ir->lanes) - 1});
    return sf_ir_op(ir, SF_OP_XOR, others, all);
  }
  return sf_ir_pure(
      ir, (sf_instruction){.code = SF_IR_LANE_SET, .dtype = SF_INT32, .operands = {condition}});
}

/* `index < limit` and a condition from outside the index's loop, as one test against a limit that
 * is chosen out there; or none. The lowest limit is an argument, so that this is not undone. */
static int as_one_test(sf_lowering *l, int test, int condition) {
  sf_ir *ir = l->ir;
  sf_instruction at = *sf_instruction_of(ir, test);
  if (!condition || at.code != SF_IR_APPLY || at.op != SF_OP_LT ||
      sf_type_of(ir, at.operands[0]) != SF_INT32 ||
      sf_instruction_of(ir, condition)->scope >= at.scope ||
      sf_instruction_of(ir, at.operands[1])->scope >= at.scope)
    return 0;
  sf_argument lowest = {.kind = SF_ARG_SIZE, .size = sf_sym_int(l->env, INT32_MIN)};
  int limit = sf_ir_select(ir, condition, at.operands[1], sf_ir_argument(ir, SF_INT32, lowest));
  return sf_ir_op(ir, SF_OP_LT, at.operands[0], limit);
}

/* A GPU has few predicate registers, and a stencil has a mask for each load. */
static int both_wholes(sf_lowering *l, int a, int b) {
  bool is_worth = sf_is_gpu_pointwise(l);
  int joined = is_worth ? as_one_test(l, a, b) : 0;
  if (is_worth && !joined) joined = as_one_test(l, b, a);
  return joined ? joined : sf_ir_both(l->ir, a, b);
}

sf_validity sf_restricted(sf_lowering *l, sf_validity validity, int condition) {
  if (sf_is_vector(l->ir, condition))
    validity.lanes = sf_ir_both(l->ir, validity.lanes, lane_set(l->ir, condition));
  else
    validity.whole = both_wholes(l, validity.whole, condition);
  return validity;
}

static int live_lanes(sf_ir *ir, sf_validity validity) {
  return sf_ir_both(ir, validity.lanes, validity.whole ? lane_set(ir, validity.whole) : 0);
}

static int is_any_live(sf_ir *ir, sf_validity validity) {
  if (!validity.lanes) return validity.whole;
  sf_instruction any = {.code = SF_IR_ANY_LANE, .dtype = SF_BOOL, .operands = {validity.lanes}};
  return sf_ir_both(ir, validity.whole, sf_ir_pure(ir, any));
}

int sf_validity_mask(sf_lowering *l, sf_validity validity) {
  if (!validity.lanes) return validity.whole;
  int live = live_lanes(l->ir, validity);
  sf_instruction mask = {
      .code = SF_IR_LANE_MASK, .dtype = SF_BOOL, .is_vector = true, .operands = {live}};
  return l->ir->is_cuda ? sf_ir_pure(l->ir, mask) : live;
}

/* All of a tile exists, even at the domain's edge. */
static sf_access tile_access(sf_lowering *l, const sf_point *point, int form, int mask) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = l->s->kernel->forms.items[form].dtype;
  int origin = sf_ir_argument(ir, ir->index, (sf_argument){.kind = SF_ARG_ORIGIN, .ref = form});
  int tile = sf_ir_pure(ir, (sf_instruction){.code = SF_IR_TILE, .dtype = ir->index});
  int shift = sf_ir_op(ir, SF_OP_MUL, origin, sf_ir_index(ir, sf_dtype_bytes(dtype)));
  return (sf_access){.dtype = dtype,
                     .base = sf_ir_op(ir, SF_OP_ADD, tile, shift),
                     .offset = sf_nested_index(l, sf_index_at(l, point, l->tile_rows),
                                               sf_sym_int(l->env, l->s->class->tiling.pitch),
                                               sf_index_at(l, point, l->tile_columns)),
                     .is_shared = true,
                     .validity = sf_restricted(l, (sf_validity){0}, mask)};
}

sf_access sf_form_access(sf_lowering *l, const sf_point *point, int form, int offset, int mask,
                         uint32_t roots) {
  sf_ir *ir = l->ir;
  if (l->s->kernel->forms.items[form].use == SF_FORM_TILE) return tile_access(l, point, form, mask);
  const sf_form_class *class = &l->s->class->forms[form];
  int leader = class->leader ? class->leader - 1 : form;
  sf_access access = {
      .dtype = l->s->kernel->forms.items[form].dtype,
      .base = sf_ir_argument(ir, SF_INT64, (sf_argument){.kind = SF_ARG_ADDRESS, .ref = leader}),
      .offset = sf_offset_at(l, point, leader, ~0U),
      .validity = sf_restricted(l, sf_validity_at(l, point, roots), mask)};
  if (class->distance) {
    int distance = sf_ir_index(ir, class->distance);
    access.offset.value = sf_ir_op(ir, SF_OP_ADD, access.offset.value, distance);
    if (access.offset.shape == SF_ALIGNED_RAMP) access.offset.shape = SF_RAMP;
  }
  if (access.offset.shape == SF_RAMP && class->aligned) access.offset.shape = SF_ALIGNED_RAMP;
  if (!offset) return access;
  if (sf_is_vector(ir, offset))
    access.offset = (sf_index){sf_index_lanes(l, access.offset), SF_SCATTERED};
  access.offset.value =
      sf_ir_op(ir, SF_OP_ADD, sf_ir_cast(ir, access.offset.value, sf_type_of(ir, offset)), offset);
  return access;
}

static sf_instruction describe(sf_ir *ir, sf_code code, sf_access access) {
  static const int kinds[] = {[SF_ALIGNED_RAMP] = SF_CONTIGUOUS | SF_ALIGNED,
                              [SF_RAMP] = SF_CONTIGUOUS,
                              [SF_SCATTERED] = 0};
  bool is_vector = access.offset.shape != SF_UNIFORM;
  int live = is_vector ? live_lanes(ir, access.validity) : is_any_live(ir, access.validity);
  return (sf_instruction){.code = code,
                          .dtype = access.dtype,
                          .is_vector = is_vector,
                          .operands = {access.base, access.offset.value, live},
                          .ref =
                              kinds[access.offset.shape] | (access.is_shared ? SF_IN_SHARED : 0)};
}

/* Two scalar loads, for a vector that reads only two places. */
static int load_two(sf_lowering *l, sf_access access, int condition, const int offsets[2],
                    int scope) {
  int lanes = lane_set(l->ir, condition), values[2];
  int others = sf_ir_op(l->ir, SF_OP_XOR, lanes,
                        lane_set(l->ir, sf_ir_constant(l->ir, SF_BOOL, (sf_scalar){.integer = 1})));
  for (int side = 0; side < 2; side++) {
    sf_access one = access;
    one.offset = (sf_index){offsets[side], SF_UNIFORM};
    one.validity.lanes = sf_ir_both(l->ir, access.validity.lanes, side ? others : lanes);
    values[side] = sf_emit_load(l, one, scope);
  }
  return sf_ir_select(l->ir, condition, values[0], values[1]);
}

static bool is_multiple_of_lanes(const sf_ir *ir, int id) {
  const sf_instruction *at = sf_instruction_of(ir, id);
  return at->code == SF_IR_CONSTANT && at->constant.integer % ir->lanes == 0;
}

int sf_phase_of(sf_ir *ir, int offset) {
  sf_instruction at = *sf_instruction_of(ir, offset);
  if (at.dtype != ir->index) return offset;
  int zero = sf_ir_index(ir, 0);
  if (is_multiple_of_lanes(ir, offset)) return zero;
  if (at.code != SF_IR_APPLY) return offset;
  if ((at.op == SF_OP_MUL || at.op == SF_OP_AND) && is_multiple_of_lanes(ir, at.operands[1]))
    return zero;
  if (at.op == SF_OP_MUL)
    return sf_ir_op(ir, SF_OP_MUL, sf_phase_of(ir, at.operands[0]), at.operands[1]);
  if (at.op != SF_OP_ADD && at.op != SF_OP_SUB && at.op != SF_OP_SELECT) return offset;
  const int *sides = at.operands + (at.op == SF_OP_SELECT);
  int first = sf_phase_of(ir, sides[0]), second = sf_phase_of(ir, sides[1]);
  if (at.op == SF_OP_SELECT) return first == second ? first : offset;
  return sf_ir_apply(ir, at.op, (int[]){first, second, 0}, false);
}

int sf_emit_load(sf_lowering *l, sf_access access, int scope) {
  const int *two = sf_ir_two_values(l->ir, access.offset.value);
  if (two) return load_two(l, access, two[0], (int[]){two[1], two[2]}, scope);
  if (access.fits_window && access.offset.shape == SF_SCATTERED) return sf_load_window(l, access);
  sf_instruction load = describe(l->ir, SF_IR_LOAD, access);
  load.scope = scope;
  if (l->ir->is_cuda && load.ref == SF_CONTIGUOUS)
    load.operands[3] = sf_phase_of(l->ir, access.offset.value);
  return sf_ir_pure(l->ir, load);
}

void sf_store_to(sf_lowering *l, sf_access access, int value, sf_op combine) {
  /* Every lane combines, even if all bring the same value to the same place. */
  bool is_by_lane = sf_is_vector(l->ir, value) || (combine != SF_OP_COPY && l->ir->lanes > 1);
  if (access.offset.shape == SF_UNIFORM && is_by_lane)
    access.offset = (sf_index){sf_ir_splat(l->ir, access.offset.value), SF_SCATTERED};
  sf_instruction store = describe(l->ir, SF_IR_STORE, access);
  store.op = combine;
  store.operands[3] = store.is_vector ? sf_ir_splat(l->ir, value) : value;

  sf_ir_here(l->ir, store);
}

bool sf_stage_copy(sf_lowering *l, sf_access from, sf_access to) {
  enum { COPY_BYTES = 16 };
  if (!l->ir->is_cuda || from.offset.shape != SF_ALIGNED_RAMP ||
      to.offset.shape != SF_ALIGNED_RAMP || sf_dtype_bytes(to.dtype) * l->ir->lanes != COPY_BYTES)
    return false;
  from.validity.whole = sf_ir_both(l->ir, from.validity.whole, to.validity.whole);
  from.validity.lanes = sf_ir_both(l->ir, from.validity.lanes, to.validity.lanes);
  sf_instruction copy = describe(l->ir, SF_IR_STAGE, from);
  copy.operands[3] = to.base;
  copy.operands[4] = to.offset.value;
  sf_ir_here(l->ir, copy);
  return true;
}
