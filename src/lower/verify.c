/* What the renderers may assume of the loop IR. */
#include "base/verify.h"
#include "lower/ir.h"

typedef struct {
  const sf_ir *ir;
  bool *is_visible; /* for each instruction: defined earlier, in a loop that is still open */
} verifier;

static sf_status verify_arithmetic(const sf_ir *ir, const sf_instruction *at, sf_error *err) {
  sf_dtype dtypes[SF_COUNT(at->operands)];
  int count = 0;
  bool has_vector = false;
  for (; count < SF_COUNT(dtypes) && at->operands[count]; count++) {
    dtypes[count] = sf_type_of(ir, at->operands[count]);
    has_vector |= sf_is_vector(ir, at->operands[count]);
  }
  SF_ENSURE(err, at->is_vector || !has_vector, "a scalar is made of vectors");
  if (at->code == SF_IR_APPLY) return sf_verify_pointwise(at->op, at->dtype, count, dtypes, err);
  for (int i = 0; i < count; i++)
    SF_ENSURE(err, dtypes[i] == at->dtype, "operand %d has another dtype", i);
  return SF_OK;
}

static sf_status verify_value(const sf_ir *ir, const sf_instruction *at, int value, sf_error *err) {
  SF_ENSURE(err, sf_type_of(ir, value) == at->dtype && sf_is_vector(ir, value) == !!at->is_vector,
            "its type is not that of v%d", value);
  return SF_OK;
}

static sf_status verify_variable_access(const sf_ir *ir, const sf_instruction *at, sf_error *err) {
  const sf_instruction *variable = sf_instruction_of(ir, at->operands[0]);
  const sf_instruction *position = sf_instruction_of(ir, at->operands[1]);
  SF_ENSURE(err, variable->code == SF_IR_VARIABLE, "its first operand is not a variable");
  SF_ENSURE(err,
            !position->is_vector &&
                (position->code != SF_IR_CONSTANT || variable->operands[0] ||
                 (uint64_t)position->constant.integer < (uint64_t)variable->ref),
            "its position lies outside the variable");
  SF_TRY(verify_value(ir, at, at->operands[0], err));
  return at->code == SF_IR_WRITE ? verify_value(ir, at, at->operands[2], err) : SF_OK;
}

static sf_status verify_memory_access(const sf_ir *ir, const sf_instruction *at, sf_error *err) {
  const sf_instruction *base = sf_instruction_of(ir, at->operands[0]);
  bool is_pointer =
      base->code == SF_IR_ADVANCE ||
      (base->code == SF_IR_ARGUMENT && ir->arguments.items[base->ref].kind >= SF_ARG_ADDRESS);
  SF_ENSURE(err, is_pointer == !(at->ref & SF_IN_SHARED), "its base is of the other memory");
  bool is_scattered = at->is_vector && !(at->ref & SF_CONTIGUOUS);
  SF_ENSURE(err, sf_is_vector(ir, at->operands[1]) == is_scattered,
            "only a scattered access has a vector of offsets");
  int live = at->operands[2];
  SF_ENSURE(err,
            !live || (sf_type_of(ir, live) == (at->is_vector && ir->is_cuda ? SF_INT32 : SF_BOOL) &&
                      sf_is_vector(ir, live) == (at->is_vector && !ir->is_cuda)),
            "its predicate does not suit its lanes");
  bool writes = at->code == SF_IR_STORE || at->code == SF_IR_SEND;
  return writes ? verify_value(ir, at, at->operands[3], err) : SF_OK;
}

static sf_status verify_instruction(const verifier *v, const sf_instruction *at, sf_error *err) {
  const sf_ir *ir = v->ir;
  const sf_code_info *info = sf_code_describe(at->code);
  SF_ENSURE(err, info->targets & (ir->is_cuda ? SF_ON_GPU : SF_ON_CPU), "the target lacks it");
  for (int i = 0; i < SF_COUNT(at->operands); i++) {
    int operand = at->operands[i];
    SF_ENSURE(err, operand || i >= info->least_operands, "operand %d is missing", i);
    SF_ENSURE(err,
              !operand ||
                  (operand > 0 && operand < ir->instructions.count && v->is_visible[operand]),
              "operand %d is not defined here", i);
  }
  switch (at->code) {
  case SF_IR_ARGUMENT:
    SF_ENSURE(err, at->ref >= 0 && at->ref < ir->arguments.count, "there is no such argument");
    return SF_OK;
  case SF_IR_LANE:
    SF_ENSURE(err, sf_is_vector(ir, at->operands[0]) && at->ref >= 0 && at->ref < ir->lanes,
              "there is no such lane");
    return SF_OK;
  case SF_IR_APPLY:
  case SF_IR_FMA:
  case SF_IR_DIVIDE: return verify_arithmetic(ir, at, err);
  case SF_IR_SWAP_LANES:
  case SF_IR_SHUFFLE: return verify_value(ir, at, at->operands[0], err);
  case SF_IR_READ:
  case SF_IR_WRITE: return verify_variable_access(ir, at, err);
  case SF_IR_LOAD:
  case SF_IR_STORE:
  case SF_IR_SEND:
  case SF_IR_STAGE: return verify_memory_access(ir, at, err);
  default: return SF_OK;
  }
}

static sf_status verify_scope(const verifier *v, int scope, sf_error *err) {
  const sf_scope *own = &v->ir->scopes.items[scope];
  for (int i = 0; i < own->body.count; i++) {
    int id = own->body.items[i];
    const sf_instruction *at = sf_instruction_of(v->ir, id);
    if (!at->is_used) continue;
    SF_TRY_AT(err, verify_instruction(v, at, err), "v%d (%s)", id,
              sf_code_describe(at->code)->name);
    v->is_visible[id] = true;
    if (at->code != SF_IR_LOOP) continue;
    SF_TRY(verify_scope(v, at->scope, err));
    v->is_visible[id] = false;
  }
  for (int i = 0; i < own->body.count; i++) v->is_visible[own->body.items[i]] = false;
  return SF_OK;
}

sf_status sf_verify_ir(const sf_ir *ir, sf_error *err) {
  SF_ENSURE(err, !ir->scope, "a loop is left open");
  return verify_scope(&(verifier){ir, SF_NEW(ir->arena, bool, ir->instructions.count)}, 0, err);
}
