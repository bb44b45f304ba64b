#include "write.h"

#include "tensors.h"

#include <stdlib.h>

void write_npy(FILE *to, const sf_tensor *tensor) {
  enum { PREFIX = 10, ALIGNMENT = 64 };
  char header[640];
  sf_kind kind = sf_dtype_kind(tensor->dtype);
  int bytes = sf_dtype_bytes(tensor->dtype);
  int length = sprintf(header, "{'descr': '%c%c%d', 'fortran_order': False, 'shape': (",
                       bytes == 1 ? '|' : '<', "buif"[__builtin_ctz(kind)], bytes);
  for (int axis = 0; axis < tensor->rank; axis++)
    length += sprintf(header + length, "%" PRId64 ", ", tensor->sizes[axis]);
  length += sprintf(header + length, "), }");
  int padded = (PREFIX + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT - PREFIX;
  fprintf(to, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, padded & 0xff, padded >> 8, padded - 1, header);
  if (element_count(tensor)) fwrite(tensor->data, (size_t)bytes, (size_t)element_count(tensor), to);
}

/* With the fewest digits that read back as the same value. */
static void write_real(FILE *to, double value, bool is_single) {
  char text[40];
  for (int digits = is_single ? 6 : 15; digits <= 17; digits++) {
    snprintf(text, sizeof text, "%.*g", digits, value);
    if ((is_single ? strtof(text, NULL) : strtod(text, NULL)) == value) break;
  }
  fputs(text, to);
}

void write_csv(FILE *to, const sf_tensor *tensor) {
  int64_t count = element_count(tensor), width = tensor->rank == 2 ? tensor->sizes[1] : 1;
  for (int64_t i = 0; i < count; i++) {
    if (tensor->dtype == SF_INT32)
      fprintf(to, "%" PRId32, ((const int32_t *)tensor->data)[i]);
    else
      write_real(to, real_at(tensor, i), tensor->dtype == SF_FLOAT32);
    fputc((i + 1) % width ? ',' : '\n', to);
  }
}
