#include "base/base.h"

#define DTYPE_ROW(id, name, short_name, bytes, kind) {name, short_name, bytes, kind},
static const struct {
  const char *name, *short_name;
  int bytes;
  sf_kind kind;
} dtypes[SF_DTYPE_COUNT + 1] = {SF_DTYPES(DTYPE_ROW){"unsupported", "unsupported", 0, 0}};

static unsigned row(sf_dtype dtype) {
  return (unsigned)dtype < SF_DTYPE_COUNT ? dtype : SF_DTYPE_COUNT;
}

const char *sf_dtype_name(sf_dtype dtype) { return dtypes[row(dtype)].name; }
const char *sf_dtype_short_name(sf_dtype dtype) { return dtypes[row(dtype)].short_name; }
int sf_dtype_bytes(sf_dtype dtype) { return dtypes[row(dtype)].bytes; }
sf_kind sf_dtype_kind(sf_dtype dtype) { return dtypes[row(dtype)].kind; }
