#include "runtime/call.h"

#include "base/base.h"
#include "runtime/matmul.h"

sf_status sf_call_host(const sf_host *host, int64_t token, int operand_count,
                       const sf_tensor *operands, int size_count, const int64_t *sizes,
                       int result_count, sf_tensor *results, sf_error *err) {
  if (token == SF_TOKEN_MATMUL && operand_count == 2 && result_count == 1)
    return sf_run_matmul(host, &operands[0], &operands[1], results, err);
  if (!host->call)
    return sf_fail(err, SF_ERR_HOST,
                   "the program makes a call with token %" PRId64
                   ", but its host has no `call` function",
                   token);
  return host->call(host->context, token, operand_count, operands, size_count, sizes, result_count,
                    results, err);
}
