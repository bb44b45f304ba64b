/* text.h: the source of a sort's kernels. */
#ifndef SF_CODEGEN_SORTING_H
#define SF_CODEGEN_SORTING_H

#include "runtime/sorting/sorting.h"

/* `names` go by entry point. */
const char *sf_sort_source(sf_arena *arena, const sf_machine *machine, const sf_class *class,
                           const char *const *names, size_t *out_prelude_length);

#endif
