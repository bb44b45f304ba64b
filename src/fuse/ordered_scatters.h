/* ordered_scatters.h: scatters whose result does not depend on the order of a GPU's threads. */
#ifndef SF_ORDERED_SCATTERS_H
#define SF_ORDERED_SCATTERS_H

#include "graph/graph.h"

/* For a scatter that copies, or that adds floats, one that gives the same bits in every run. Any
 * other value is returned as it is. Leaves errors in the graph. */
sf_value sf_order_scatter(sf_graph *graph, sf_value value);

#endif
