#include "lower/ir.h"

#include "base/scalar.h"

const sf_code_info *sf_code_describe(sf_code code) {
  static const sf_code_info table[] = {
      [SF_IR_CONSTANT] = {"constant", 0, SF_ON_BOTH, false},
      [SF_IR_ARGUMENT] = {"argument", 0, SF_ON_BOTH, false},
      [SF_IR_BLOCK] = {"block", 0, SF_ON_BOTH, false},
      [SF_IR_THREAD] = {"thread", 0, SF_ON_BOTH, false},
      [SF_IR_ROW_WINDOW] = {"row_window", 0, SF_ON_BOTH, false},
      [SF_IR_TILE] = {"tile", 0, SF_ON_BOTH, false},
      [SF_IR_LOOP] = {"loop", 2, SF_ON_BOTH, false},
      [SF_IR_APPLY] = {"apply", 1, SF_ON_BOTH, false},
      [SF_IR_FMA] = {"fma", 3, SF_ON_BOTH, false},
      [SF_IR_DIVIDE] = {"divide", 3, SF_ON_BOTH, false},
      [SF_IR_RANDOM_WORDS] = {"random_words", 2, SF_ON_GPU, false},
      [SF_IR_BIT_FIELD] = {"bit_field", 4, SF_ON_GPU, false},
      [SF_IR_LANE_NUMBERS] = {"lane_numbers", 0, SF_ON_BOTH, false},
      [SF_IR_SPLAT] = {"splat", 1, SF_ON_BOTH, false},
      [SF_IR_LANE] = {"lane", 1, SF_ON_BOTH, false},
      [SF_IR_SWAP_LANES] = {"swap_lanes", 1, SF_ON_BOTH, false},
      [SF_IR_SHUFFLE] = {"shuffle", 1, SF_ON_GPU, false},
      [SF_IR_LANE_RANGE] = {"lane_range", 2, SF_ON_BOTH, false},
      [SF_IR_LANE_SET] = {"lane_set", 1, SF_ON_GPU, false},
      [SF_IR_LANE_MASK] = {"lane_mask", 1, SF_ON_GPU, false},
      [SF_IR_ANY_LANE] = {"any_lane", 1, SF_ON_BOTH, false},
      [SF_IR_LANE_COUNT] = {"lane_count", 1, SF_ON_GPU, false},
      [SF_IR_VARIABLE] = {"variable", 0, SF_ON_BOTH, false},
      [SF_IR_READ] = {"read", 2, SF_ON_BOTH, false},
      [SF_IR_WRITE] = {"write", 3, SF_ON_BOTH, true},
      [SF_IR_ADVANCE] = {"advance", 2, SF_ON_GPU, false},
      [SF_IR_LOAD] = {"load", 2, SF_ON_BOTH, false},
      [SF_IR_LOAD_WINDOW] = {"load_window", 5, SF_ON_CPU, false},
      [SF_IR_STORE] = {"store", 2, SF_ON_BOTH, true},
      [SF_IR_SEND] = {"send", 6, SF_ON_GPU, true},
      [SF_IR_PREFETCH] = {"prefetch", 2, SF_ON_BOTH, true},
      [SF_IR_STAGE] = {"stage", 2, SF_ON_GPU, true},
      [SF_IR_YIELD] = {"yield", 1, SF_ON_BOTH, true},
      [SF_IR_FAULT] = {"fault", 4, SF_ON_BOTH, true},
      [SF_IR_SYNC] = {"sync", 0, SF_ON_GPU, true},
  };
  return &table[code];
}

void sf_ir_start(sf_ir *ir, sf_arena *arena, bool is_cuda, int lanes, sf_dtype index) {
  *ir = (sf_ir){.arena = arena, .is_cuda = is_cuda, .lanes = lanes, .index = index};
  SF_PUSH(arena, ir->instructions, (sf_instruction){0});
  SF_PUSH(arena, ir->scopes, (sf_scope){.is_open = true});
}

static int append(sf_ir *ir, sf_instruction instruction, int scope) {
  instruction.scope = scope;
  int id = SF_PUSH(ir->arena, ir->instructions, instruction);
  SF_PUSH(ir->arena, ir->scopes.items[scope].body, id);
  return id;
}

int sf_ir_here(sf_ir *ir, sf_instruction instruction) { return append(ir, instruction, ir->scope); }
int sf_ir_outside(sf_ir *ir, sf_instruction instruction) { return append(ir, instruction, 0); }

int sf_ir_pure(sf_ir *ir, sf_instruction instruction) {
  /* Of two open scopes, the later is the inner. */
  for (int i = 0; i < SF_COUNT(instruction.operands); i++)
    instruction.scope =
        (int)sf_max(instruction.scope, sf_instruction_of(ir, instruction.operands[i])->scope);
  const int64_t *known = sf_map_get(&ir->interned, &instruction, sizeof instruction);
  if (known) return (int)*known;
  sf_map_put(&ir->interned, ir->arena, &instruction, sizeof instruction, ir->instructions.count);
  return append(ir, instruction, instruction.scope);
}

int sf_ir_open_loop(sf_ir *ir, int begin, int end, sf_unrolling unrolling) {

  sf_scope body = {.parent = ir->scope, .loop = ir->instructions.count, .is_open = true};
  ir->scope = SF_PUSH(ir->arena, ir->scopes, body);
  return SF_PUSH(ir->arena, ir->instructions,
                 (sf_instruction){.code = SF_IR_LOOP,
                                  .dtype = ir->index,
                                  .operands = {begin, end},
                                  .ref = (int)unrolling,
                                  .scope = ir->scope});
}

/* A loop joins its parent only now, so that all that was hoisted out of it comes first. */
void sf_ir_close_loop(sf_ir *ir) {
  sf_scope *body = &ir->scopes.items[ir->scope];
  body->is_open = false;
  ir->scope = body->parent;
  SF_PUSH(ir->arena, ir->scopes.items[ir->scope].body, body->loop);
}

void sf_ir_finish(sf_ir *ir) {
  for (int id = ir->instructions.count - 1; id > 0; id--) {
    sf_instruction *at = &ir->instructions.items[id];
    at->is_used |= sf_code_describe(at->code)->has_effect;
    if (!at->is_used) continue;
    for (int i = 0; i < SF_COUNT(at->operands); i++)
      ir->instructions.items[at->operands[i]].is_used = true;
    const sf_scope *scope = &ir->scopes.items[at->scope];
    if (at->code == SF_IR_LOOP) scope = &ir->scopes.items[scope->parent];
    ir->instructions.items[scope->loop].is_used = true;
  }
}

int sf_ir_constant(sf_ir *ir, sf_dtype dtype, sf_scalar value) {
  return sf_ir_pure(ir, (sf_instruction){.constant = value, .dtype = dtype});
}

int sf_ir_index(sf_ir *ir, int64_t value) {
  return sf_ir_constant(ir, ir->index, (sf_scalar){.integer = value});
}

int sf_ir_argument(sf_ir *ir, sf_dtype dtype, sf_argument argument) {
  int position = 0;
  while (position < ir->arguments.count &&
         memcmp(&ir->arguments.items[position], &argument, sizeof argument) != 0)
    position++;
  if (position == ir->arguments.count) SF_PUSH(ir->arena, ir->arguments, argument);
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_ARGUMENT, .dtype = dtype, .ref = position});
}

int sf_ir_splat(sf_ir *ir, int value) {
  if (sf_is_vector(ir, value)) return value;
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_SPLAT,
                                         .dtype = sf_type_of(ir, value),
                                         .is_vector = true,
                                         .operands = {value}});
}

int sf_ir_lane(sf_ir *ir, int value, int lane) {
  if (!sf_is_vector(ir, value)) return value;
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_LANE,
                                         .dtype = sf_type_of(ir, value),
                                         .operands = {value},
                                         .ref = lane});
}

int sf_ir_swap_lanes(sf_ir *ir, int vector, int distance) {
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_SWAP_LANES,
                                         .dtype = sf_type_of(ir, vector),
                                         .is_vector = true,
                                         .operands = {vector},
                                         .ref = distance});
}

int sf_ir_lane_range(sf_ir *ir, int low, int high) {
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_LANE_RANGE,
                                         .dtype = ir->is_cuda ? SF_INT32 : SF_BOOL,
                                         .is_vector = !ir->is_cuda,
                                         .operands = {low, high}});
}

static bool is_constant(const sf_ir *ir, int id) {
  return sf_instruction_of(ir, id)->code == SF_IR_CONSTANT;
}

static bool is_integer(const sf_ir *ir, int id, int64_t value) {
  const sf_instruction *at = sf_instruction_of(ir, id);
  return at->code == SF_IR_CONSTANT && !sf_is_float(at->dtype) && at->constant.integer == value;
}

const int *sf_ir_two_values(const sf_ir *ir, int value) {
  const sf_instruction *at = sf_instruction_of(ir, value);
  bool has_two = at->is_vector && at->code == SF_IR_APPLY && at->op == SF_OP_SELECT &&
                 !sf_is_vector(ir, at->operands[1]) && !sf_is_vector(ir, at->operands[2]);
  return has_two ? at->operands : NULL;
}

/* The condition that divides every vector operand into two scalars, or none. */
static int split_operands(const sf_ir *ir, int count, const int *operands, int out_sides[2][3]) {
  int condition = 0;
  for (int i = 0; i < count && i < SF_COUNT(out_sides[0]); i++) {
    const int *two = sf_ir_two_values(ir, operands[i]);
    if (sf_is_vector(ir, operands[i]) && (!two || (condition && two[0] != condition))) return 0;
    if (two) condition = two[0];
    out_sides[0][i] = two ? two[1] : operands[i];
    out_sides[1][i] = two ? two[2] : operands[i];
  }
  return condition;
}

static int emit_apply(sf_ir *ir, sf_op op, sf_dtype dtype, const int *operands, bool approximate) {
  int count = sf_op_describe(op)->operands, sides[2][3] = {{0}};
  bool can_split = (op != SF_OP_SELECT || (ir->is_cuda && sf_is_vector(ir, operands[0]))) &&
                   !(sf_is_narrow_float(dtype) && op != SF_OP_CAST);
  int condition = can_split ? split_operands(ir, count, operands, sides) : 0;
  if (condition) {
    int first = emit_apply(ir, op, dtype, sides[0], approximate);
    return sf_ir_select(ir, condition, first, emit_apply(ir, op, dtype, sides[1], approximate));
  }
  sf_instruction made = {.code = SF_IR_APPLY, .op = op, .dtype = dtype, .ref = approximate};
  sf_scalar values[3] = {{0}};
  bool folds = op != SF_OP_BITCAST;
  for (int i = 0; i < count && i < SF_COUNT(values); i++) {
    made.operands[i] = operands[i];
    made.is_vector |= sf_is_vector(ir, operands[i]);
    values[i] = sf_instruction_of(ir, operands[i])->constant;
    folds &= is_constant(ir, operands[i]);
  }
  sf_dtype from = sf_type_of(ir, operands[count - 1]);
  return folds ? sf_ir_constant(ir, dtype, sf_scalar_apply(op, from, dtype, values))
               : sf_ir_pure(ir, made);
}

int sf_ir_cast(sf_ir *ir, int value, sf_dtype dtype) {
  sf_dtype from = sf_type_of(ir, value);
  if (from == dtype) return value;
  const sf_instruction *at = sf_instruction_of(ir, value);
  bool narrows =
      (from == SF_FLOAT64 && dtype == SF_FLOAT32) || (from == SF_FLOAT32 && sf_is_half(dtype));
  if (ir->is_cuda && narrows && at->code == SF_IR_APPLY && at->op == SF_OP_CAST &&
      sf_type_of(ir, at->operands[0]) == dtype)
    return at->operands[0];
  if ((sf_is_narrow_float(from) || sf_is_narrow_float(dtype)) && dtype != SF_FLOAT32)
    value = sf_ir_cast(ir, value, SF_FLOAT32);
  return emit_apply(ir, SF_OP_CAST, dtype, &value, false);
}

static bool has_pair_instruction(sf_op op) {
  return op == SF_OP_ADD || op == SF_OP_SUB || op == SF_OP_MUL || op == SF_OP_MAXIMUM ||
         op == SF_OP_MINIMUM || op == SF_OP_NEG || op == SF_OP_ABS;
}

int sf_ir_apply(sf_ir *ir, sf_op op, const int *operands, bool may_approximate) {
  const sf_op_info *info = sf_op_describe(op);
  sf_dtype from = sf_type_of(ir, operands[info->operands - 1]);
  sf_dtype dtype = info->flags & SF_COMPARES ? SF_BOOL : from;
  bool is_paired = ir->is_cuda && sf_is_half(from) && has_pair_instruction(op) &&
                   (info->operands == 2 || sf_is_vector(ir, operands[0]));
  if (!sf_is_narrow_float(from) || op == SF_OP_SELECT || is_paired)
    return emit_apply(ir, op, dtype, operands,
                      may_approximate && (ir->is_cuda || !sf_is_float(from)));
  int wide[3] = {0};
  for (int i = 0; i < info->operands; i++) wide[i] = sf_ir_cast(ir, operands[i], SF_FLOAT32);
  return sf_ir_cast(ir, sf_ir_apply(ir, op, wide, may_approximate), dtype);
}

int sf_ir_op(sf_ir *ir, sf_op op, int a, int b) {
  bool is_sum = op == SF_OP_ADD, is_product = op == SF_OP_MUL;
  if ((is_sum || op == SF_OP_SUB) && is_integer(ir, b, 0)) return a;
  if ((is_product || op == SF_OP_DIV) && is_integer(ir, b, 1)) return a;
  if ((is_sum && is_integer(ir, a, 0)) || (is_product && is_integer(ir, a, 1))) return b;
  if (is_product && is_integer(ir, a, 0)) return a;
  bool fits = (is_sum || is_product || op == SF_OP_SUB) && sf_type_of(ir, a) == ir->index;
  return sf_ir_apply(ir, op, (int[]){a, b, 0}, fits);
}

int sf_ir_select(sf_ir *ir, int condition, int a, int b) {
  return condition ? sf_ir_apply(ir, SF_OP_SELECT, (int[]){condition, a, b}, false) : a;
}

int sf_ir_both(sf_ir *ir, int a, int b) {
  if (!a || !b || a == b) return a ? a : b;
  return sf_ir_op(ir, SF_OP_AND, a, b);
}

int sf_ir_divide(sf_ir *ir, int n, sf_argument divisor) {
  int sides[2][3], condition = split_operands(ir, 1, &n, sides);
  if (condition) {
    int first = sf_ir_divide(ir, sides[0][0], divisor);
    return sf_ir_select(ir, condition, first, sf_ir_divide(ir, sides[1][0], divisor));
  }
  sf_instruction made = {.code = SF_IR_DIVIDE,
                         .dtype = sf_type_of(ir, n),
                         .is_vector = sf_is_vector(ir, n),
                         .operands = {n}};
  divisor.as = made.dtype == SF_INT32 ? SF_AS_MAGIC32 : SF_AS_MAGIC64;
  made.operands[1] = sf_ir_argument(ir, made.dtype, divisor);
  divisor.as = SF_AS_SHIFT;
  made.operands[2] = sf_ir_argument(ir, made.dtype, divisor);
  return sf_ir_pure(ir, made);
}

void sf_ir_sync(sf_ir *ir, sf_sync kind) {
  sf_ir_here(ir, (sf_instruction){.code = SF_IR_SYNC, .ref = (int)kind});
}
