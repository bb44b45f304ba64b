/* call.h: making a graph's calls: the library's own matrix product, or else the host's. */
#ifndef SF_CALL_H
#define SF_CALL_H

#include "shapefuse/program.h"

/* As `host->call`, which may be NULL. */
sf_status sf_call_host(const sf_host *host, int64_t token, int operand_count,
                       const sf_tensor *operands, int size_count, const int64_t *sizes,
                       int result_count, sf_tensor *results, sf_error *err);

#endif
