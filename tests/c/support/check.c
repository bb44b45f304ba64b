#include "check.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static atomic_int failures;

__attribute__((constructor)) static void verify_passes(void) { setenv("SHAPEFUSE_VERIFY", "1", 1); }

bool check_that(bool holds, const char *file, int line, const char *format, ...) {
  if (holds) return true;
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "%s:%d: ", file, line);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  failures++;
  return false;
}

bool check_error(sf_status status, sf_status expected, const char *words, const sf_error *err,
                 const char *file, int line) {
  const char *message = status == SF_OK ? "" : err->message;
  return check_that(status == expected && strstr(message, words), file, line,
                    "expected status %d \"%s\", got %d \"%s\"", expected, words, status, message);
}

int check_status(void) { return failures != 0; }
