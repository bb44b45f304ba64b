/* A reduction or scan within one thread: its variables, and the elements that join them. */
#include "lower/lowering.h"

/* A GPU's thread joins a vector's lanes at once; a CPU keeps them apart until the end. */
static int lanes_to_join(const sf_lowering *l, const sf_stage *stage) {
  return l->ir->is_cuda && sf_reduces_last(l->s, stage, SF_VECTOR) ? l->ir->lanes : 1;
}

static void clear_slot(sf_lowering *l, sf_point *point, void *data) {
  sf_write_slot(l, point, *(int *)data, sf_identity_state(l, *(int *)data));
}

void sf_start_reduction(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  const sf_reducer *reducer = sf_reducer_at(l, id);
  sf_storage *storage = &l->storages[id];
  storage->part_count = reducer->part_count;
  for (int part = 0; part < reducer->part_count; part++)
    storage->dtypes[part] = sf_part_dtype(l, reducer->types[part]);
  bool has_lanes = l->ir->lanes > 1 && sf_ends_in(l->s, stage, SF_VECTOR);
  sf_declare_storage(l, id, has_lanes && lanes_to_join(l, stage) == 1);
  sf_nest_over(l, point, &storage->slots, clear_slot, &id);
}

static sf_state join_states(sf_lowering *l, int stage, sf_state state, int first, int count) {
  if (count > 1) {
    sf_state low = join_states(l, stage, state, first, count / 2);
    return sf_combine(l, stage, low, join_states(l, stage, state, first + count / 2, count / 2));
  }
  for (int part = 0; part < l->storages[stage].part_count; part++)
    state.parts[part] = sf_ir_lane(l->ir, state.parts[part], first);
  return state;
}

/* total + the sum of a * b over the lanes that are joined */
static int add_products(sf_ir *ir, int total, int a, int b, int lanes) {
  for (int k = 0; k < lanes; k++) {
    sf_instruction fma = {.code = SF_IR_FMA,
                          .dtype = sf_type_of(ir, a),
                          .is_vector = sf_is_vector(ir, total),
                          .operands = {lanes > 1 ? sf_ir_lane(ir, a, k) : a,
                                       lanes > 1 ? sf_ir_lane(ir, b, k) : b, total}};
    total = sf_ir_pure(ir, fma);
  }
  return total;
}

/* False unless this is a sum of products of floats. */
static bool accumulate_products(sf_lowering *l, int id, int product, int mask, sf_state *total) {
  sf_ir *ir = l->ir;
  sf_instruction found = *sf_instruction_of(ir, product);
  if (sf_reducer_at(l, id)->identities[0] != SF_OP_ADD || found.code != SF_IR_APPLY ||
      found.op != SF_OP_MUL || !sf_is_float(found.dtype))
    return false;
  int zero = sf_ir_constant(ir, found.dtype, (sf_scalar){0});
  int a = sf_ir_select(ir, mask, found.operands[0], zero),
      b = sf_ir_select(ir, mask, found.operands[1], zero);
  total->parts[0] =
      add_products(ir, total->parts[0], a, b, lanes_to_join(l, sf_stage_of(l->s, id)));
  return true;
}

/* The tuple of an earlier stage, or the inputs of the elements at this point. */
static sf_state incoming(sf_lowering *l, sf_point *point, int id) {
  const sf_reducer *reducer = sf_reducer_at(l, id);
  int partial = sf_stage_of(l->s, id)->partial;
  if (partial >= 0) return sf_read_results(l, point, partial);
  sf_state inputs = {{0}};
  for (int i = 0; i < reducer->input_count; i++) {
    inputs.parts[i] = sf_term_at(l, point, reducer->inputs[i]);
    if (!reducer->add_element.end)
      inputs.parts[i] = sf_ir_cast(l->ir, inputs.parts[i], l->storages[id].dtypes[i]);
  }
  return inputs;
}

static const int *operands_if(const sf_ir *ir, int id, sf_op op) {
  const sf_instruction *at = sf_instruction_of(ir, id);
  return at->code == SF_IR_APPLY && at->op == op ? at->operands : NULL;
}

/* The extreme of a vector of widened halves, found two at a time; or none. */
static int join_halves(sf_ir *ir, sf_op op, int vector) {
  const int *widened = operands_if(ir, vector, SF_OP_CAST);
  if ((op != SF_OP_MAXIMUM && op != SF_OP_MINIMUM) || !widened) return 0;
  int halves = widened[0];
  if (!sf_is_half(sf_type_of(ir, halves)) || !sf_is_vector(ir, halves)) return 0;
  for (int distance = ir->lanes / 2; distance; distance /= 2)
    halves = sf_ir_op(ir, op, halves, sf_ir_swap_lanes(ir, halves, distance));
  return sf_ir_cast(ir, sf_ir_lane(ir, halves, 0), sf_type_of(ir, vector));
}

static sf_state merge_tuples(sf_lowering *l, int id, sf_state total, sf_state added, int live) {
  int lanes = lanes_to_join(l, sf_stage_of(l->s, id));
  int mask = sf_validity_mask(l, (sf_validity){.lanes = live});
  sf_state masked = sf_state_where(l, id, mask, added);
  if (accumulate_products(l, id, added.parts[0], mask, &total)) return total;
  const sf_reducer *reducer = sf_reducer_at(l, id);
  bool is_plain = lanes > 1 && !live && reducer->part_count == 1;
  int joined = is_plain ? join_halves(l->ir, reducer->identities[0], added.parts[0]) : 0;
  if (joined) return sf_combine(l, id, total, (sf_state){{joined}});
  return sf_combine(l, id, total, lanes > 1 ? join_states(l, id, masked, 0, lanes) : masked);
}

void sf_accumulate(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  bool is_scan = l->s->kernel->is_scan;
  sf_state picked = {{sf_pick_from_tile(l, point, id)}};
  if (picked.parts[0]) {
    sf_write_slot(l, point, id, sf_combine(l, id, sf_read_slot(l, point, id), picked));
    return;
  }
  sf_state added = incoming(l, point, id);
  sf_validity validity = sf_validity_at(l, point, stage->reduced_roots);
  int mask = sf_validity_mask(l, (sf_validity){.lanes = validity.lanes});
  if (is_scan && sf_scan_together(l, point, id, added, validity)) return;
  sf_state before = sf_read_slot(l, point, id);
  sf_state total = stage->partial < 0 && sf_reducer_at(l, id)->add_element.end
                       ? sf_add_elements(l, id, before, added, mask, lanes_to_join(l, stage))
                       : merge_tuples(l, id, before, added, validity.lanes);
  total = sf_select_state(l->ir, validity.whole, total, before);
  sf_write_slot(l, point, id, total);
  if (is_scan) point->terms[stage->term] = total.parts[0];
}
