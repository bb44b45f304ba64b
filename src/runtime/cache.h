/* cache.h: from source text to a loaded module, through memory, the disk and the compilers. */
#ifndef SF_CACHE_H
#define SF_CACHE_H

#include "target/target.h"

/* Gets a module for each whole source text, building the missing ones in parallel. Modules live as
 * long as the process. Thread-safe. */
sf_status sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                           sf_module **out_modules, sf_error *err);

#endif
