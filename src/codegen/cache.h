/* cache.h: from source text to a loaded module, through memory, the disk and the compilers. All of
 * it is thread-safe, and modules live as long as the process. */
#ifndef SF_CACHE_H
#define SF_CACHE_H

#include "device/backend.h"

/* The start of any key for this machine: its processor and its compiler's options. */
sf_hasher sf_start_cache_key(const sf_machine *machine);

/* Gets a module for each whole source text, building the missing ones in parallel. */
sf_status sf_cache_modules(const sf_machine *machine, int count, const char *const *sources,
                           sf_module **out_modules, sf_error *err);

/* The module with this `key`, if it can be had without building. Otherwise NULL. */
sf_module *sf_cached_module(const sf_machine *machine, const sf_digest *key);

#endif
