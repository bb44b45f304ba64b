/* check.h: checks that report and carry on. A test's main returns check_status(). */
#ifndef SF_CHECK_H
#define SF_CHECK_H

#include "shapefuse/core.h"

#define CHECK(condition) check_that(condition, __FILE__, __LINE__, "%s", #condition)
/* With a message of its own, as for printf. */
#define CHECK_THAT(condition, ...) check_that(condition, __FILE__, __LINE__, __VA_ARGS__)
/* For a call that reports into the sf_error `err`. */
#define CHECK_OK(call, err) check_error(call, SF_OK, "", &(err), __FILE__, __LINE__)
/* The call must fail with this status, and its message must contain `words`. */
#define CHECK_FAILS(call, err, status, words)                                                      \
  check_error(call, status, words, &(err), __FILE__, __LINE__)

/* Both return whether the check held. */
bool check_that(bool holds, const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool check_error(sf_status status, sf_status expected, const char *words, const sf_error *err,
                 const char *file, int line);

int check_status(void);

#endif
