#include "fail.h"

sf_status in_context(sf_status status, const char *context, sf_error *err) {
  if (status == SF_OK) return status;
  sf_error cause = *err;
  return fail(err, status, "%.400s: %.1600s", context, cause.message);
}
