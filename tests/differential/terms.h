/* terms.h: running a plan's kernels term by term, in place of building them.
 *
 * This checks grouping, layouts, buffer lifetimes and index maps a hundred times as fast as a
 * compiler could. The linker sends the runtime's calls of sf_run_kernels here. */
#ifndef SF_DIFFERENTIAL_TERMS_H
#define SF_DIFFERENTIAL_TERMS_H

#include <stdbool.h>

/* With false, kernels are built and launched as usual. */
void evaluate_terms(bool is_wanted);

#endif
