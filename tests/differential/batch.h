/* batch.h: building the kernels of many programs in a few runs of the C compiler, since starting it
 * and reading the prelude cost more than most kernels do. The linker sends the runtime's calls of
 * sf_build_drafts and sf_cache_modules through here. A kernel that no batch has is built alone. */
#ifndef SF_DIFFERENTIAL_BATCH_H
#define SF_DIFFERENTIAL_BATCH_H

#include <stdbool.h>

/* While this is on, a run adds the kernels that it lacks to the batch, and then fails. */
void collect_kernels(bool is_wanted);

/* Returns how many kernels it built. */
int build_batch(void);

#endif
