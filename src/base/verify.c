#include "base/verify.h"

#include "base/process.h"

bool sf_is_verifying(void) {
  const char *setting = sf_setting("SHAPEFUSE_VERIFY");
  return setting && strcmp(setting, "0") != 0;
}

sf_status sf_verify_pointwise(sf_op op, sf_dtype dtype, int count, const sf_dtype *operands,
                              sf_error *err) {
  SF_ENSURE(err, (unsigned)op < SF_OP_COUNT && sf_op_describe(op)->flags & SF_POINTWISE,
            "operator %d is not pointwise", op);
  const sf_op_info *info = sf_op_describe(op);
  SF_ENSURE(err, count == info->operands, "%s has %d operands", info->name, count);
  sf_dtype from = operands[op == SF_OP_SELECT];
  SF_ENSURE(err, info->kinds & sf_dtype_kind(from), "%s is not defined on %s", info->name,
            sf_dtype_name(from));
  for (int i = 0; i < count; i++) {
    bool is_condition = (op == SF_OP_SELECT && i == 0) || (op == SF_OP_CHECKED && i == 1);
    SF_ENSURE(err, operands[i] == (is_condition ? SF_BOOL : from), "operand %d of %s is %s", i,
              info->name, sf_dtype_name(operands[i]));
  }
  bool fits = op == SF_OP_BITCAST
                  ? sf_dtype_bytes(dtype) == sf_dtype_bytes(from)
                  : op == SF_OP_CAST || dtype == (info->flags & SF_COMPARES ? SF_BOOL : from);
  SF_ENSURE(err, fits, "%s of %s gives %s", info->name, sf_dtype_name(from), sf_dtype_name(dtype));
  return SF_OK;
}
