/* A reduction or scan within one thread: its variables, and the elements that join them. */
#include "lower/lowering.h"

/* A GPU's thread joins a vector's lanes at once; a CPU keeps them apart until the end. */
static int lanes_to_join(const sf_lowering *l, const sf_stage *stage) {
  return l->ir->is_cuda && sf_reduces_last(l->s, stage, SF_VECTOR) ? l->ir->lanes : 1;
}

/* Whether a GPU's lanes stay apart, though some may end before others do. */
static bool has_ragged_lanes(const sf_lowering *l, const sf_stage *stage) {
  return sf_ends_in(l->s, stage, SF_VECTOR) && !sf_reduces_last(l->s, stage, SF_VECTOR) &&
         sf_axis_of(l->s, stage->nest.axes[stage->nest.count - 1])->roots & stage->reduced_roots;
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
  unsigned vector_parts = has_lanes && lanes_to_join(l, stage) == 1 ? ~0U : 0;
  /* Lanes that lie across the rows all count the same. */
  if (vector_parts && l->ir->is_cuda && stage->partial < 0 && !has_ragged_lanes(l, stage))
    vector_parts = sf_parts_from_values(l, id);
  sf_declare_storage(l, id, vector_parts);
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

int sf_add_where(sf_ir *ir, int condition, int total, int a, int b) {
  sf_instruction fma = {.code = SF_IR_FMA,
                        .dtype = sf_type_of(ir, a),
                        .is_vector =
                            sf_is_vector(ir, total) || sf_is_vector(ir, a) || sf_is_vector(ir, b),
                        .operands = {a, b, total}};
  return sf_ir_select(ir, condition, b ? sf_ir_pure(ir, fma) : sf_ir_op(ir, SF_OP_ADD, total, a),
                      total);
}

/* False unless this is a sum of floats that are products, or that a GPU takes some lanes of. */
static bool accumulate_in_turn(sf_lowering *l, int id, int value, int mask, sf_state *total) {
  sf_ir *ir = l->ir;
  sf_instruction found = *sf_instruction_of(ir, value);
  int lanes = lanes_to_join(l, sf_stage_of(l->s, id));
  bool is_product = found.code == SF_IR_APPLY && found.op == SF_OP_MUL;
  if (sf_reducer_at(l, id)->identities[0] != SF_OP_ADD || !sf_is_float(found.dtype) ||
      (!is_product && (lanes == 1 || !mask || sf_reducer_at(l, id)->part_count > 1)))
    return false;
  int a = is_product ? found.operands[0] : value, b = is_product ? found.operands[1] : 0;
  int *sum = total->parts, zero = sf_ir_constant(ir, found.dtype, (sf_scalar){0});
  if (lanes == 1)
    *sum =
        sf_add_where(ir, 0, *sum, sf_ir_select(ir, mask, a, zero), sf_ir_select(ir, mask, b, zero));
  for (int k = 0; k < lanes && lanes > 1; k++)
    *sum =
        sf_add_where(ir, sf_ir_lane(ir, mask, k), *sum, sf_ir_lane(ir, a, k), sf_ir_lane(ir, b, k));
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

static sf_state merge_tuples(sf_lowering *l, int id, sf_state total, sf_state added, int live) {
  int lanes = lanes_to_join(l, sf_stage_of(l->s, id));
  int mask = sf_validity_mask(l, (sf_validity){.lanes = live});
  sf_state masked = sf_state_where(l, id, mask, added);
  const sf_reducer *reducer = sf_reducer_at(l, id);
  bool is_plain = lanes > 1 && reducer->part_count == 1;
  int joined = is_plain ? sf_join_halves(l->ir, reducer->identities[0], added.parts[0], mask) : 0;
  if (joined) return sf_combine(l, id, total, (sf_state){{joined}});
  if (accumulate_in_turn(l, id, added.parts[0], mask, &total)) return total;
  return sf_combine(l, id, total, lanes > 1 ? join_states(l, id, masked, 0, lanes) : masked);
}

/* A block keeps halves as they are, until the reducer needs them wider. */
static int narrow_input(const sf_lowering *l, int id, int input) {
  int wide = sf_reducer_at(l, id)->inputs[input];
  const sf_term *term = sf_term_of(l->s->kernel, wide);
  bool widens = term->kind == SF_TERM_APPLY && term->op == SF_OP_CAST &&
                l->s->providers[wide] < 0 &&
                sf_is_half(sf_term_of(l->s->kernel, term->operands[0])->dtype);
  return widens ? term->operands[0] : wide;
}

/* On a GPU, the reducer's block is all that a thread takes at once. */
void sf_start_block(sf_lowering *l, int id, int position) {
  const sf_schedule *s = l->s;
  const sf_stage *stage = sf_stage_of(s, id);
  int loop = stage->nest.axes[position];
  int64_t length = 0;
  if (!l->ir->is_cuda || stage->kind != SF_STAGE_REDUCE || stage->partial >= 0 ||
      !sf_reducer_at(l, id)->add_block.end || !sf_axis_of(s, loop)->is_batched ||
      !sf_reduces_over(s, stage, loop) || has_ragged_lanes(l, stage))
    return;
  sf_sym extent = sf_axis_of(s, loop)->extent;
  sf_sym_is_int(l->env, extent, &length);
  sf_block block = {loop, (int)length, .wholes = sf_declare_variable(l, SF_BOOL, false, extent)};
  block.lanes = sf_declare_variable(l, SF_INT32, false, extent);
  bool is_vector = l->ir->lanes > 1 && sf_ends_in(s, stage, SF_VECTOR);
  for (int i = 0; i < sf_reducer_at(l, id)->input_count; i++)
    block.inputs.parts[i] = sf_declare_variable(
        l, sf_term_of(s->kernel, narrow_input(l, id, i))->dtype, is_vector, extent);
  l->storages[id].block = block;
}

static void join_block(sf_lowering *l, sf_point *point, int id) {
  sf_block *block = &l->storages[id].block;
  int position = sf_index_at(l, point, block->loop).value;
  for (int i = 0; i < sf_reducer_at(l, id)->input_count; i++)
    sf_write_variable(l->ir, block->inputs.parts[i], position,
                      sf_term_at(l, point, narrow_input(l, id, i)));
  sf_validity validity = sf_validity_at(l, point, sf_stage_of(l->s, id)->reduced_roots);
  if (sf_instruction_of(l->ir, validity.whole)->scope < l->ir->scope)
    block->common = validity.whole, validity.whole = 0;
  if (validity.whole) sf_write_variable(l->ir, block->wholes, position, validity.whole);
  if (validity.lanes) sf_write_variable(l->ir, block->lanes, position, validity.lanes);
  block->has_wholes = validity.whole;
  block->has_lanes = validity.lanes;
}

static sf_member member_of_block(sf_lowering *l, int id, int position) {
  const sf_block *block = &l->storages[id].block;
  const sf_reducer *reducer = sf_reducer_at(l, id);
  sf_member member = {0};
  for (int i = 0; i < reducer->input_count; i++)
    member.inputs.parts[i] =
        sf_ir_cast(l->ir, sf_read_variable(l->ir, block->inputs.parts[i], position),
                   sf_term_of(l->s->kernel, reducer->inputs[i])->dtype);
  if (block->has_wholes) member.exists = sf_read_variable(l->ir, block->wholes, position);
  if (block->has_lanes)
    member.mask = sf_validity_mask(
        l, (sf_validity){.lanes = sf_read_variable(l->ir, block->lanes, position)});
  return member;
}

void sf_finish_block(sf_lowering *l, sf_point *point, int id, int position) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  sf_block *block = &l->storages[id].block;
  if (!block->length || block->loop != stage->nest.axes[position]) return;
  sf_member *members = SF_NEW(l->s->arena, sf_member, block->length);
  for (int k = 0; k < block->length; k++)
    members[k] = member_of_block(l, id, sf_ir_index(l->ir, k));
  sf_state before = sf_read_slot(l, point, id);
  sf_state total = sf_add_elements(l, id, before, members, block->length, lanes_to_join(l, stage));
  sf_write_slot(l, point, id, sf_select_state(l->ir, block->common, total, before));
  block->length = 0;
}

void sf_accumulate(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  bool is_scan = l->s->kernel->is_scan;
  sf_state picked = {{sf_pick_from_tile(l, point, id)}};
  if (picked.parts[0]) {
    sf_write_slot(l, point, id, sf_combine(l, id, sf_read_slot(l, point, id), picked));
    return;
  }
  if (l->storages[id].block.length) {
    join_block(l, point, id);
    return;
  }
  sf_state added = incoming(l, point, id);
  sf_validity validity = sf_validity_at(l, point, stage->reduced_roots);
  int mask = sf_validity_mask(l, (sf_validity){.lanes = validity.lanes});
  if (is_scan && sf_scan_together(l, point, id, added, validity)) return;
  sf_state before = sf_read_slot(l, point, id);
  sf_state total = stage->partial < 0 && sf_reducer_at(l, id)->add_element.end
                       ? sf_add_elements(l, id, before, &(sf_member){added, .mask = mask}, 1,
                                         lanes_to_join(l, stage))
                       : merge_tuples(l, id, before, added, validity.lanes);
  total = sf_select_state(l->ir, validity.whole, total, before);
  sf_write_slot(l, point, id, total);
  if (is_scan) point->terms[stage->term] = total.parts[0];
}
