/* long_scans.h: giving a GPU enough rows to scan. */
#ifndef SF_LONG_SCANS_H
#define SF_LONG_SCANS_H

#include "graph/graph.h"

/* For a scan of a few rows that may be long, the same result from scans of many short ones. Any
 * other value is returned as it is. Leaves errors in the graph. */
sf_value sf_split_long_scan(sf_graph *graph, sf_value value);

#endif
