/* Vectors of coordinates, in a class that bounds them. They are computed in 32 bits, and a CPU's
 * load whose lanes lie close together reads a window of memory and shuffles it. */
#include "lower/lowering.h"

/* How far sums and products are followed. Stopping anywhere is right. */
enum { DEEPEST = 8 };

bool sf_bounds_coordinates(const sf_lowering *l) {
  return l->ir->is_cuda ? l->s->class->is_bounded : !l->s->class->is_wide;
}

bool sf_narrows_coordinates(const sf_lowering *l) {
  return !l->ir->is_cuda && !l->s->class->is_wide;
}

static bool is_ring_operation(const sf_instruction *at) {
  return at->code == SF_IR_APPLY &&
         (at->op == SF_OP_ADD || at->op == SF_OP_SUB || at->op == SF_OP_MUL);
}

static bool widens(const sf_ir *ir, const sf_instruction *at) {
  return at->code == SF_IR_APPLY && at->op == SF_OP_CAST && at->dtype == SF_INT64 &&
         sf_type_of(ir, at->operands[0]) == SF_INT32;
}

static int lane_numbers(sf_ir *ir) {
  return sf_ir_pure(
      ir, (sf_instruction){.code = SF_IR_LANE_NUMBERS, .dtype = SF_INT32, .is_vector = true});
}

static int narrow_number(sf_ir *ir, int value) {
  return sf_ir_constant(ir, SF_INT32, (sf_scalar){value});
}

static int narrowed(sf_ir *ir, int value, int depth) {
  sf_instruction at = *sf_instruction_of(ir, value);
  if (at.dtype != SF_INT64) return value;
  if (widens(ir, &at)) return at.operands[0];
  if (at.code == SF_IR_LANE_NUMBERS) return lane_numbers(ir);
  if (!at.is_vector || !is_ring_operation(&at) || depth == DEEPEST)
    return sf_ir_cast(ir, value, SF_INT32);
  int first = narrowed(ir, at.operands[0], depth + 1);
  return sf_ir_op(ir, at.op, first, narrowed(ir, at.operands[1], depth + 1));
}

int sf_narrowed(sf_ir *ir, int value) { return narrowed(ir, value, 0); }

typedef struct {
  int base;
  int64_t added;
} sum;

static bool is_constant(const sf_ir *ir, int value) {
  return sf_instruction_of(ir, value)->code == SF_IR_CONSTANT;
}

static sum as_sum(const sf_ir *ir, int value) {
  const sf_instruction *at = sf_instruction_of(ir, value);
  if (at->code != SF_IR_APPLY || at->op != SF_OP_ADD || !is_constant(ir, at->operands[1]))
    return (sum){value, 0};
  return (sum){at->operands[0], sf_instruction_of(ir, at->operands[1])->constant.integer};
}

static int value_of(sf_ir *ir, sum s) {
  if (!s.added) return s.base;
  return sf_ir_apply(ir, SF_OP_ADD, (int[]){s.base, narrow_number(ir, (int)s.added), 0}, false);
}

/* Keeps a constant on the outside of a sum, and takes it through a shift of an aligned base. */
static int simplified(sf_ir *ir, const sf_instruction *at, const int *operands) {
  if (sf_type_of(ir, operands[0]) != SF_INT32 || is_constant(ir, operands[0])) return 0;
  sum s = as_sum(ir, operands[0]);
  bool is_aligned = sf_phase_of(ir, s.base) == sf_ir_index(ir, 0);
  if (!operands[1] || !is_constant(ir, operands[1])) return 0;
  int64_t number = sf_instruction_of(ir, operands[1])->constant.integer;
  if (at->op == SF_OP_ADD || at->op == SF_OP_SUB)
    return value_of(ir, (sum){s.base, at->op == SF_OP_ADD ? s.added + number : s.added - number});
  if (at->op == SF_OP_AND && is_aligned && number >= 0 && number < ir->lanes)
    return narrow_number(ir, (int)(s.added & number));
  if (at->op != SF_OP_SHIFT_RIGHT || !is_aligned || number < 0 ||
      number > __builtin_ctz((unsigned)ir->lanes))
    return 0;
  return value_of(ir, (sum){sf_ir_op(ir, at->op, s.base, operands[1]), s.added >> number});
}

static int lone_lane(sf_ir *ir, int vector, int lane, int *known) {
  sf_instruction at = *sf_instruction_of(ir, vector);
  if (!at.is_vector || known[vector]) return at.is_vector ? known[vector] : vector;
  if (at.code == SF_IR_LANE_NUMBERS) return sf_ir_constant(ir, at.dtype, (sf_scalar){lane});
  if (at.code != SF_IR_APPLY || at.op == SF_OP_BITCAST || sf_is_float(at.dtype))
    return sf_ir_lane(ir, vector, lane);
  int operands[3];
  for (int i = 0; i < SF_COUNT(operands); i++)
    operands[i] = lone_lane(ir, at.operands[i], lane, known);
  int value = simplified(ir, &at, operands);
  if (!value)
    value = at.op == SF_OP_CAST ? sf_ir_cast(ir, operands[0], at.dtype)
                                : sf_ir_apply(ir, at.op, operands, at.ref);
  return known[vector] = value;
}

int sf_lone_lane(sf_ir *ir, int vector, int lane) {
  return lone_lane(ir, vector, lane, SF_NEW(ir->arena, int, vector + 1));
}

/* A vector is its first lane plus its steps, modulo 2^32. Each sits in as few loops as it can. */
typedef struct {
  int first, steps;
} spread;

static spread spread_of(sf_ir *ir, int value, int depth) {
  sf_instruction at = *sf_instruction_of(ir, value);
  if (!at.is_vector) return (spread){value, narrow_number(ir, 0)};
  if (at.code == SF_IR_LANE_NUMBERS)
    return (spread){sf_ir_constant(ir, at.dtype, (sf_scalar){0}), lane_numbers(ir)};
  if (widens(ir, &at)) {
    spread narrow = spread_of(ir, at.operands[0], depth);
    return (spread){sf_ir_cast(ir, narrow.first, SF_INT64), narrow.steps};
  }
  if (!is_ring_operation(&at) || depth == DEEPEST ||
      (at.op == SF_OP_MUL && sf_is_vector(ir, at.operands[1]))) {
    int first = sf_ir_lane(ir, value, 0), lanes = sf_narrowed(ir, value);
    return (spread){first, sf_ir_op(ir, SF_OP_SUB, lanes, sf_narrowed(ir, first))};
  }
  spread a = spread_of(ir, at.operands[0], depth + 1), b = spread_of(ir, at.operands[1], depth + 1);
  if (at.op == SF_OP_MUL) b.steps = sf_narrowed(ir, b.first);
  int first = sf_ir_op(ir, at.op, a.first, b.first);
  return (spread){first, sf_ir_op(ir, at.op, a.steps, b.steps)};
}

static int across_lanes(sf_ir *ir, sf_op op, int vector) {
  for (int distance = 1; distance < ir->lanes; distance *= 2)
    vector = sf_ir_op(ir, op, vector, sf_ir_swap_lanes(ir, vector, distance));
  return sf_ir_lane(ir, vector, 0);
}

/* Takes the conditions that hold for a whole vector out of a set of lanes. */
static sf_validity separated(sf_ir *ir, sf_validity validity, int condition, int depth) {
  sf_instruction at = *sf_instruction_of(ir, condition);
  if (at.is_vector && at.code == SF_IR_APPLY && at.op == SF_OP_AND && depth < DEEPEST)
    return separated(ir, separated(ir, validity, at.operands[0], depth + 1), at.operands[1],
                     depth + 1);
  int *part = at.is_vector ? &validity.lanes : &validity.whole;
  *part = sf_ir_both(ir, *part, condition);
  return validity;
}

/* Two vectors cover a window of less than twice their size by overlapping. */
static int in_two_vectors(sf_ir *ir, int places, int last) {
  int overlap = sf_ir_op(ir, SF_OP_SUB, narrow_number(ir, 2 * ir->lanes - 1), last);
  overlap = sf_ir_op(ir, SF_OP_MAXIMUM, overlap, narrow_number(ir, 0));
  return sf_ir_select(ir, sf_ir_op(ir, SF_OP_LT, places, narrow_number(ir, ir->lanes)), places,
                      sf_ir_op(ir, SF_OP_ADD, places, overlap));
}

int sf_load_window(sf_lowering *l, sf_access access) {
  sf_ir *ir = l->ir;
  sf_validity live =
      separated(ir, (sf_validity){access.validity.whole, 0}, access.validity.lanes, 0);
  spread offsets = spread_of(ir, access.offset.value, 0);
  int steps = sf_ir_splat(ir, offsets.steps), none = narrow_number(ir, -1);
  int lowest = across_lanes(ir, SF_OP_MINIMUM,
                            sf_ir_select(ir, live.lanes, steps, narrow_number(ir, INT32_MAX)));
  int places = sf_ir_op(ir, SF_OP_SUB, steps, lowest);
  int last = across_lanes(ir, SF_OP_MAXIMUM, sf_ir_select(ir, live.lanes, places, none));
  sf_instruction load = {.code = SF_IR_LOAD_WINDOW, .dtype = access.dtype, .is_vector = true};
  load.operands[0] = access.base;
  load.operands[1] = sf_ir_op(ir, SF_OP_ADD, offsets.first, sf_ir_cast(ir, lowest, SF_INT64));
  load.operands[2] =
      in_two_vectors(ir, sf_ir_select(ir, live.lanes, places, narrow_number(ir, 0)), last);
  load.operands[3] = sf_ir_select(ir, live.whole, last, none);
  load.operands[4] = sf_ir_both(ir, sf_ir_op(ir, SF_OP_LE, lane_numbers(ir), last), live.whole);
  return sf_ir_pure(ir, load);
}
