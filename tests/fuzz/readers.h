/* readers.h: what the fuzzers of the command's file readers share. */
#ifndef SF_FUZZ_READERS_H
#define SF_FUZZ_READERS_H

#include "read/array.h"

#include <stdlib.h>
#include <string.h>

typedef sf_status reader(const char *bytes, size_t size, array *out, sf_error *err);

/* A reader either says what is wrong, or gives a tensor whose last element is in bounds. */
static inline int fuzz_reader(reader *read, const uint8_t *data, size_t size) {
  char *bytes = malloc(size + !size);
  array loaded = {0};
  sf_error err = {0};
  if (!bytes) return 0;
  memcpy(bytes, data, size);
  bool is_read = read(bytes, size, &loaded, &err) == SF_OK, has_elements = is_read;
  if (!is_read && !*err.message) abort();
  const sf_tensor *tensor = &loaded.tensor;
  int64_t last = 0;
  for (int axis = 0; is_read && axis < tensor->rank; axis++) {
    has_elements &= tensor->sizes[axis] > 0;
    if (has_elements) last += (tensor->sizes[axis] - 1) * tensor->strides[axis];
  }
  if (has_elements)
    (void)((volatile char *)tensor->data)[(last + 1) * sf_dtype_bytes(tensor->dtype) - 1];
  free_array(&loaded);
  free(bytes);
  return 0;
}

#endif
