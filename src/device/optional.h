/* optional.h: a library that Shapefuse can do without, looked for once in a process. */
#ifndef SF_OPTIONAL_H
#define SF_OPTIONAL_H

#include "base/base.h"

typedef struct {
  const char *file; /* NULL if there is none */
  sf_error error;
} sf_optional;

/* Fills `table` as sf_bind_symbols does, from the library that the environment variable `setting`
 * names, or if that is unset from the one that `search` opens. The value "none" opens nothing. */
sf_optional sf_open_optional(const char *setting, void *(*search)(void), const char *names,
                             void *table);

sf_status sf_optional_file(const sf_optional *library, const char **out_file, sf_error *err);

#endif
