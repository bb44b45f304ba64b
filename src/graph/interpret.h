/* interpret.h: the reference interpreter. */
#ifndef SF_INTERPRET_H
#define SF_INTERPRET_H

#include "graph/graph.h"

/* sf_interpret, with a host that is not NULL. */
sf_status sf_interpret_graph(const sf_graph *graph, const sf_host *host, int argument_count,
                             const sf_datum *arguments, sf_datum *results, sf_error *err);

#endif
