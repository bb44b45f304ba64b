/* call.h: the steps that a host or a library computes. */
#ifndef SF_CALL_H
#define SF_CALL_H

#include "base/library_call.h"
#include "shapefuse/program.h"

/* As `host->call`, which may be NULL. */
sf_status sf_call_host(const sf_host *host, int64_t token, int operand_count,
                       const sf_tensor *operands, int size_count, const int64_t *sizes,
                       int result_count, sf_tensor *results, sf_error *err);

/* As `host->product`. The operands are followed by their copies, and may be overwritten. */
sf_status sf_call_library(const sf_host *host, const sf_library_call *call, sf_tensor *operands,
                          sf_tensor *results, sf_error *err);

/* matmul.c: for ranks 2 and 3. The result arrives described, and row-major. */
sf_status sf_run_matmul(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                        sf_tensor *result, sf_error *err);

#endif
