/* interpret.h: the reference interpreter. */
#ifndef SF_INTERPRET_H
#define SF_INTERPRET_H

#include "graph/graph.h"

/* Makes a call as `host->call` would. */
typedef sf_status sf_caller(const sf_host *host, int64_t token, int operand_count,
                            const sf_tensor *operands, int size_count, const int64_t *sizes,
                            int result_count, sf_tensor *results, sf_error *err);

/* sf_interpret, with a host that is not NULL. */
sf_status sf_interpret_graph(const sf_graph *graph, const sf_host *host, sf_caller *caller,
                             int argument_count, const sf_datum *arguments, sf_datum *results,
                             sf_error *err);

#endif
