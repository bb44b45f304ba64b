#include "readers.h"

#include <math.h>

/* The size picks the options, so that the seeds can be plain files. */
static sf_status read_with_options(const char *bytes, size_t size, array *out, sf_error *err) {
  static const csv_options choices[] = {{0},
                                        {.totals = TOTALS_DROPPED},
                                        {.totals = TOTALS_DROPPED, .wants_integers = true},
                                        {.header = HEADER_PRESENT, .decimal = ','},
                                        {.header = HEADER_ABSENT, .delimiter = ' '},
                                        {.skip = 1, .columns = "x,2-3"}};
  TRY(read_csv(bytes, size, &choices[size % COUNT(choices)], out, err));
  const double *values = out->tensor.data;
  if (out->tensor.sizes[0] < 1 || out->tensor.sizes[1] < 1) abort();
  if (out->tensor.dtype == SF_INT64) return SF_OK;
  for (int64_t i = 0; i < out->tensor.sizes[0] * out->tensor.sizes[1]; i++)
    if (!isfinite(values[i])) abort();
  return SF_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  return fuzz_reader(read_with_options, data, size);
}
