/* fvecs.c: vectors that are each a little-endian int32 length and that many float32. */
#include "array.h"

sf_status read_fvecs(const char *bytes, size_t size, array *out, sf_error *err) {
  const int32_t *words = (const int32_t *)bytes;
  if (size < sizeof *words) return fail(err, SF_ERR_INVALID, "the file holds no vector");
  int64_t length = words[0], pitch = length + 1, total = (int64_t)(size / sizeof *words);
  if (length < 1 || pitch > total)
    return fail(err, SF_ERR_INVALID,
                "row 1 claims %" PRId64 " values in a file of %zu bytes. This is not .fvecs data.",
                length, size);
  int64_t rows = total / pitch;
  for (int64_t row = 1; row * pitch < total; row++)
    if (words[row * pitch] != length)
      return fail(err, SF_ERR_INVALID,
                  "row %" PRId64 " has %" PRId32 " values, but row 1 has %" PRId64
                  ". All must have one length.",
                  row + 1, words[row * pitch], length);
  if ((size_t)(rows * pitch) * sizeof *words != size)
    return fail(err, SF_ERR_INVALID,
                "the file ends in the middle of row %" PRId64 ". Copy it again.", rows + 1);
  out->tensor = (sf_tensor){.data = (void *)(words + 1),
                            .dtype = SF_FLOAT32,
                            .rank = 2,
                            .sizes = {rows, length},
                            .strides = {pitch, 1}};
  return SF_OK;
}
