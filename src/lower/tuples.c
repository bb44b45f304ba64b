/* A reducer's combiners, as instructions. */
#include "base/scalar.h"
#include "lower/lowering.h"

/* What a combiner is run on. Its block is `count` members, and the `lanes` of each. */
typedef struct {
  sf_state own, other;
  const sf_member *members;
  int lanes, count;
} arguments;

sf_dtype sf_part_dtype(const sf_lowering *l, sf_part_type type) {
  return type.is_position ? l->ir->index : type.dtype;
}

static int identity(sf_ir *ir, sf_op combine, sf_dtype dtype) {
  return sf_ir_constant(ir, dtype, sf_identity(combine, dtype));
}

static int lane_of(sf_ir *ir, int value, const arguments *given, int lane) {
  return given->lanes > 1 ? sf_ir_lane(ir, value, lane) : value;
}

static int join_lanes(sf_ir *ir, sf_op op, int vector, int first, int count) {
  if (count == 1) return sf_ir_lane(ir, vector, first);
  int low = join_lanes(ir, op, vector, first, count / 2);
  return sf_ir_op(ir, op, low, join_lanes(ir, op, vector, first + count / 2, count / 2));
}

/* The vector of halves that a GPU widens to this value, or the value itself. */
static int unwidened(const sf_ir *ir, int value) {
  const sf_instruction *at = sf_instruction_of(ir, value);
  bool widens = ir->is_cuda && at->is_vector && at->code == SF_IR_APPLY && at->op == SF_OP_CAST &&
                at->dtype == SF_FLOAT32 && sf_is_half(sf_type_of(ir, at->operands[0]));
  return widens ? at->operands[0] : value;
}

/* The extreme of a vector's lanes. Widened halves are compared two at a time. */
static int extreme_of_lanes(sf_ir *ir, sf_op op, int vector) {
  int halves = unwidened(ir, vector);
  if (halves == vector) return join_lanes(ir, op, vector, 0, ir->lanes);
  for (int distance = ir->lanes / 2; distance; distance /= 2)
    halves = sf_ir_op(ir, op, halves, sf_ir_swap_lanes(ir, halves, distance));
  return sf_ir_cast(ir, sf_ir_lane(ir, halves, 0), sf_type_of(ir, vector));
}

/* Members are compared while they are halves, two lanes at a time. */
static int extreme_of_block(sf_ir *ir, sf_op op, const int *values, const arguments *given) {
  int found = unwidened(ir, values[0]);
  found =
      sf_ir_select(ir, given->members[0].exists, found, identity(ir, op, sf_type_of(ir, found)));
  for (int k = 1; k < given->count; k++)
    found = sf_ir_select(ir, given->members[k].exists,
                         sf_ir_op(ir, op, found, unwidened(ir, values[k])), found);
  found = sf_ir_cast(ir, found, sf_type_of(ir, values[0]));
  return given->lanes > 1 ? extreme_of_lanes(ir, op, found) : found;
}

/* The formula that this one sets to 0 outside the domain, or itself. */
static int unmasked(const sf_kernel *kernel, int id) {
  const sf_formula *formula = sf_formula_of(kernel, id),
                   *fill = sf_formula_of(kernel, formula->operands[1]);
  bool is_zeroed =
      formula->kind == SF_FORMULA_MASKED && fill->kind == SF_FORMULA_NUMBER && !fill->ref;
  return is_zeroed ? formula->operands[0] : id;
}

/* Adds one member to a total, which may be none. A GPU skips an addition for nothing, where a
 * choice of its operand costs as much as two. */
static int add_member(sf_lowering *l, int total, int id, int *const *values, const arguments *given,
                      int k) {
  sf_ir *ir = l->ir;
  const sf_kernel *kernel = l->s->kernel;
  const sf_formula *formula = sf_formula_of(kernel, id);
  bool is_product = formula->kind == SF_FORMULA_APPLY && formula->op == SF_OP_MUL;
  int a = is_product ? formula->operands[0] : id, b = is_product ? formula->operands[1] : id;
  int mask = given->members[k].mask, value = values[id][k];
  bool skips = mask && (unmasked(kernel, a) != a || unmasked(kernel, b) != b);
  if (given->lanes * given->count == 1 || (!is_product && !skips)) {
    if (given->lanes > 1) value = join_lanes(ir, SF_OP_ADD, value, 0, given->lanes);
    return total ? sf_ir_op(ir, SF_OP_ADD, total, value) : value;
  }
  if (!total) total = identity(ir, SF_OP_ADD, sf_type_of(ir, value));
  for (int lane = 0; lane < given->lanes; lane++) {
    int x = lane_of(ir, values[unmasked(kernel, a)][k], given, lane);
    int y = is_product ? lane_of(ir, values[unmasked(kernel, b)][k], given, lane) : 0;
    total = sf_add_where(ir, skips ? lane_of(ir, mask, given, lane) : 0, total, x, y);
  }
  return total;
}

/* The elements of a block that lie in the domain; or all that its members have room for. */
static int count_of_block(sf_ir *ir, const arguments *given, bool is_inside) {
  int total = sf_ir_constant(ir, SF_INT32, (sf_scalar){0});
  for (const sf_member *each = given->members; each < given->members + given->count; each++) {
    int own = sf_ir_constant(ir, SF_INT32, (sf_scalar){given->lanes});
    if (is_inside && each->mask)
      own = sf_ir_pure(
          ir, (sf_instruction){.code = SF_IR_LANE_COUNT,
                               .dtype = SF_INT32,
                               .operands = {sf_instruction_of(ir, each->mask)->operands[0]}});
    total = sf_ir_select(ir, each->exists, sf_ir_op(ir, SF_OP_ADD, total, own), total);
  }
  return total;
}

static int add_if_inside(sf_lowering *l, int total, int id, int *const *values,
                         const arguments *given, int k) {
  int before = total ? total : identity(l->ir, SF_OP_ADD, sf_type_of(l->ir, values[id][k]));
  return sf_ir_select(l->ir, given->members[k].exists, add_member(l, total, id, values, given, k),
                      before);
}

/* Halves stay halves for as long as they can. */
static int masked(sf_ir *ir, int mask, int value, int fill) {
  if (!mask) return value;
  int narrow = unwidened(ir, value);
  int chosen = sf_ir_select(ir, mask, narrow, sf_ir_cast(ir, fill, sf_type_of(ir, narrow)));
  return sf_ir_cast(ir, chosen, sf_type_of(ir, value));
}

int sf_join_halves(sf_ir *ir, sf_op op, int vector, int mask) {
  if ((op != SF_OP_MAXIMUM && op != SF_OP_MINIMUM) || unwidened(ir, vector) == vector) return 0;
  return extreme_of_lanes(ir, op, masked(ir, mask, vector, identity(ir, op, SF_FLOAT32)));
}

/* Among masked lanes, the largest is cheaper to find than the first. */
static int sample(sf_lowering *l, const int *values, const arguments *given) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = sf_type_of(ir, values[0]);
  int found = identity(ir, SF_OP_ADD, dtype), lowest = identity(ir, SF_OP_MAXIMUM, dtype);
  if (!given->members[0].mask) {
    for (int k = given->count - 1; k >= 0; k--)
      found = sf_ir_select(ir, given->members[k].exists, lane_of(ir, values[k], given, 0), found);
    return found;
  }
  int *inside = SF_NEW(l->s->arena, int, given->count);
  for (int k = 0; k < given->count; k++)
    inside[k] = masked(ir, given->members[k].mask, values[k], lowest);
  int largest = extreme_of_block(ir, SF_OP_MAXIMUM, inside, given);
  return sf_ir_select(ir, sf_ir_op(ir, SF_OP_EQ, largest, lowest), found, largest);
}

/* `values` has, for each formula so far, one for each of the block's members. */
static int emit_formula(sf_lowering *l, const sf_formula *formula, int *const *values, int k,
                        const arguments *given) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = sf_part_dtype(l, formula->type);
  int operands[SF_COUNT(formula->operands)] = {0};
  for (int i = 0; i < SF_COUNT(operands) && formula->operands[i]; i++)
    operands[i] = values[formula->operands[i]][k];
  switch (formula->kind) {
  case SF_FORMULA_OWN: return given->own.parts[formula->ref];
  case SF_FORMULA_OTHER: return given->other.parts[formula->ref];
  case SF_FORMULA_INPUT: return given->members[k].inputs.parts[formula->ref];
  case SF_FORMULA_NUMBER:
    return sf_ir_constant(ir, dtype, sf_scalar_cast((sf_scalar){formula->ref}, SF_INT64, dtype));
  case SF_FORMULA_IDENTITY: return identity(ir, formula->op, dtype);
  case SF_FORMULA_MASKED: return masked(ir, given->members[k].mask, operands[0], operands[1]);
  case SF_FORMULA_ACROSS:
    return extreme_of_block(ir, formula->op, values[formula->operands[0]], given);
  case SF_FORMULA_COUNT: return sf_ir_cast(ir, count_of_block(ir, given, true), dtype);
  case SF_FORMULA_FILLED:
    if (!given->members[0].mask) return identity(ir, SF_OP_ADD, dtype);
    return sf_ir_cast(
        ir,
        sf_ir_op(ir, SF_OP_SUB, count_of_block(ir, given, false), count_of_block(ir, given, true)),
        dtype);
  case SF_FORMULA_SAMPLE: return sample(l, values[formula->operands[0]], given);
  default: return sf_ir_apply(ir, formula->op, operands, formula->ref);
  }
}

static bool is_sum(const sf_formula *formula) {
  return formula->kind == SF_FORMULA_ACROSS && formula->op == SF_OP_ADD;
}

/* A formula's round counts the values of the whole block that it waits for in turn. Each round goes
 * member by member, so that a GPU needs registers for only one of them. */
static sf_state run(sf_lowering *l, const sf_combiner *combiner, arguments given) {
  sf_arena *arena = l->s->arena;
  int **values = SF_NEW(arena, int *, combiner->end), *rounds = SF_NEW(arena, int, combiner->end);
  int last = 0;
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(l->s->kernel, id);
    values[id] = SF_NEW(arena, int, given.count);
    for (int i = 0; i < SF_COUNT(formula->operands); i++)
      rounds[id] = (int)sf_max(rounds[id], rounds[formula->operands[i]]);
    rounds[id] += formula->kind >= SF_FORMULA_ACROSS;
    last = (int)sf_max(last, rounds[id]);
  }
  for (int step = 0; step < (last + 1) * given.count; step++) {
    int round = step / given.count, k = step % given.count;
    for (int id = combiner->first; id < combiner->end; id++) {
      const sf_formula *formula = sf_formula_of(l->s->kernel, id);
      int *own = values[id];
      if (is_sum(formula) && rounds[id] == round + 1)
        own[0] = add_if_inside(l, own[0], formula->operands[0], values, &given, k);
      else if (rounds[id] == round)
        own[k] = formula->kind >= SF_FORMULA_ACROSS && own[0]
                     ? own[0]
                     : emit_formula(l, formula, values, k, &given);
    }
  }
  sf_state outputs = {{0}};
  for (int part = 0; part < SF_MAX_PARTS && combiner->outputs[part]; part++)
    outputs.parts[part] = values[combiner->outputs[part]][0];
  return outputs;
}

/* The parts of a combiner's result that depend on an input, or on one of these parts. */
static unsigned parts_that_follow(sf_lowering *l, const sf_combiner *combiner, unsigned parts) {
  bool *follows = SF_NEW(l->s->arena, bool, combiner->end);
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(l->s->kernel, id);
    bool is_part = formula->kind == SF_FORMULA_OWN || formula->kind == SF_FORMULA_OTHER;
    follows[id] = is_part ? parts >> formula->ref & 1 : formula->kind == SF_FORMULA_INPUT;
    for (int i = 0; i < SF_COUNT(formula->operands); i++)
      follows[id] |= follows[formula->operands[i]];
  }
  for (int part = 0; part < SF_MAX_PARTS; part++)
    parts |= (unsigned)follows[combiner->outputs[part]] << part;
  return parts;
}

unsigned sf_parts_from_values(sf_lowering *l, int stage) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  if (!reducer->add_element.end) return ~0U;
  unsigned parts = 0;
  for (int round = 0; round < reducer->part_count; round++)
    parts = parts_that_follow(l, &reducer->merge, parts_that_follow(l, &reducer->add_block, parts));
  return parts;
}

sf_state sf_identity_state(sf_lowering *l, int stage) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  sf_state state = {{0}};
  for (int part = 0; part < reducer->part_count; part++)
    state.parts[part] =
        identity(l->ir, reducer->identities[part], sf_part_dtype(l, reducer->types[part]));
  return state;
}

sf_state sf_select_state(sf_ir *ir, int condition, sf_state a, sf_state b) {
  for (int part = 0; part < SF_MAX_PARTS && a.parts[part]; part++)
    a.parts[part] = sf_ir_select(ir, condition, a.parts[part], b.parts[part]);
  return a;
}

sf_state sf_state_where(sf_lowering *l, int stage, int condition, sf_state state) {
  return sf_select_state(l->ir, condition, state, sf_identity_state(l, stage));
}

/* For a combiner that takes no block. */
static sf_state run_once(sf_lowering *l, const sf_combiner *combiner, sf_state own, sf_state other,
                         sf_state inputs) {
  return run(l, combiner,
             (arguments){own, other, &(sf_member){.inputs = inputs}, .lanes = 1, .count = 1});
}

sf_state sf_combine(sf_lowering *l, int stage, sf_state a, sf_state b) {
  return run_once(l, &sf_reducer_at(l, stage)->merge, a, b, (sf_state){{0}});
}

sf_state sf_add_elements(sf_lowering *l, int stage, sf_state total, const sf_member *members,
                         int count, int lanes) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  bool is_block = lanes * count > 1 || members[0].exists;
  return run(l, is_block ? &reducer->add_block : &reducer->add_element,
             (arguments){total, .members = members, .lanes = lanes, .count = count});
}

int sf_reduced_value(sf_lowering *l, sf_point *point, int stage, int term, sf_state state) {
  const sf_reducer_result *result = sf_result_for(sf_reducer_at(l, stage), term);
  sf_state argument = {{sf_term_at(l, point, result->argument)}};
  return sf_ir_cast(l->ir, run_once(l, &result->value, state, (sf_state){{0}}, argument).parts[0],
                    sf_term_of(l->s->kernel, term)->dtype);
}
