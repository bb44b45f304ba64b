/* entropy.h: the entropy of a softmax, without a pass of its own. */
#ifndef SF_ENTROPY_H
#define SF_ENTROPY_H

#include "graph/build.h"

/* With d = x - max(x) and s = sum(exp(d)), turns sum(softmax(x) * log_softmax(x)) into
 * sum(exp(d) * d) / s - log(s), whose sums need only the maximum. The two terms have the same sign,
 * so nothing cancels. Any other value comes back as it is. Needs a rescuer. */
sf_value sf_regrouped_entropy(sf_graph *graph, sf_value total);

#endif
