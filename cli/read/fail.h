/* fail.h: the command's own errors, in the library's form. */
#ifndef CLI_FAIL_H
#define CLI_FAIL_H

#include "shapefuse/core.h"

#include <inttypes.h>
#include <stdio.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define TRY(call)                                                                                  \
  do {                                                                                             \
    sf_status tried = (call);                                                                      \
    if (tried != SF_OK) return tried;                                                              \
  } while (0)

/* Fills `err`, which is never NULL here, and gives the status. */
#define fail(err, code, ...)                                                                       \
  (snprintf((err)->message, sizeof(err)->message, __VA_ARGS__), (err)->status = (code))
#define out_of_memory(err) fail(err, SF_ERR_MEMORY, "out of memory")

/* Puts "context: " before the message of a failure, and gives the status. */
sf_status in_context(sf_status status, const char *context, sf_error *err);

#endif
