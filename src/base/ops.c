#include "shapefuse/ops.h"

#define OP_ROW(id, name, operands, kinds, flags) {name, operands, kinds, flags},
static const sf_op_info ops[SF_OP_COUNT + 1] = {SF_OPS(OP_ROW){"unknown", 0, 0, 0}};

const sf_op_info *sf_op_describe(sf_op op) {
  return &ops[(unsigned)op < SF_OP_COUNT ? op : SF_OP_COUNT];
}
