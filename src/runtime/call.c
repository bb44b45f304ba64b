#include "runtime/call.h"

#include "base/base.h"

sf_status sf_call_host(const sf_host *host, int64_t token, int operand_count,
                       const sf_tensor *operands, int size_count, const int64_t *sizes,
                       int result_count, sf_tensor *results, sf_error *err) {
  if (!host->call)
    return sf_fail(err, SF_ERR_HOST,
                   "the program makes a call with token %" PRId64
                   ", but its host has no `call` function",
                   token);
  return host->call(host->context, token, operand_count, operands, size_count, sizes, result_count,
                    results, err);
}

sf_status sf_call_library(const sf_host *host, const sf_library_call *call, sf_tensor *operands,
                          sf_tensor *results, sf_error *err) {
  const sf_product *product = &call->product;
  const sf_tensor *copy = operands + __builtin_popcount(product->operands);
  SF_EACH_BIT (slot, call->copies) {
    if (copy->sizes[copy->rank - 1]) operands[sf_slot_position(product->operands, slot)] = *copy;
    copy++;
  }
  if (call->library == SF_LIBRARY_SYSTEM)
    return sf_run_matmul(host, &operands[0], &operands[1], results, err);
  if (!host->product)
    return sf_fail(err, SF_ERR_HOST,
                   "the program leaves %s to its host, which has no `product` function. Give it "
                   "one, or compile with another library.",
                   sf_op_describe(product->op)->name);
  return host->product(host->context, product, operands, results, err);
}
