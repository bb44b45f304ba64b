#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>

void sf_describe_error(sf_error *err, sf_status status, const char *format, ...) {
  if (!err) return;
  va_list arguments;
  va_start(arguments, format);
  err->status = status;
  vsnprintf(err->message, sizeof err->message, format, arguments);
  va_end(arguments);
}

void sf_add_context(sf_error *err, const char *format, ...) {
  if (!err) return;
  char context[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(context, sizeof context, format, arguments);
  va_end(arguments);
  sf_error cause = *err;
  sf_describe_error(err, cause.status, "%s: %s", context, cause.message);
}

sf_status sf_refuse_size(const char *name, size_t given, size_t known, sf_error *err) {
  return sf_fail(err, SF_ERR_INVALID,
                 "an %s has a `size` of %zu, but this library's has %zu bytes. Set it to the "
                 "struct's sizeof, or update the library.",
                 name, given, known);
}
