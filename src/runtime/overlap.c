/* Finding inputs that share memory with one that is written. */
#include "runtime/program.h"

#include <stdlib.h>

enum { FEW = 16 };

typedef struct {
  intptr_t begin, end;
  bool is_written;
} extent;

static extent extent_of(const sf_tensor *tensor, bool is_written) {
  int bytes = sf_dtype_bytes(tensor->dtype);
  extent own = {(intptr_t)tensor->data, (intptr_t)tensor->data + bytes, is_written};
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (!tensor->sizes[axis]) return (extent){0};
    int64_t reach = (tensor->sizes[axis] - 1) * tensor->strides[axis] * bytes;
    *(reach < 0 ? &own.begin : &own.end) += reach;
  }
  return own;
}

static int by_beginning(const void *a, const void *b) {
  intptr_t first = ((const extent *)a)->begin, second = ((const extent *)b)->begin;
  return (first > second) - (first < second);
}

sf_status sf_find_overlap(const sf_image *image, const sf_datum *arguments, bool *out_overlaps,
                          sf_error *err) {
  int total = image->binder->arguments.count, count = 0;
  extent few[FEW], *all = total <= FEW ? few : sf_heap_alloc(sizeof *all * (size_t)total);
  if (!all) return sf_out_of_memory(err);
  for (int i = 0; i < total; i++)
    if (arguments[i].kind == SF_DATUM_TENSOR)
      all[count++] = extent_of(&arguments[i].tensor, image->binder->arguments.items[i].is_updated);
  qsort(all, (size_t)count, sizeof *all, by_beginning);
  intptr_t end = 0, written_end = 0;
  *out_overlaps = false;
  for (int i = 0; i < count; i++) {
    *out_overlaps |= all[i].begin < (all[i].is_written ? end : written_end);
    end = sf_max(end, all[i].end);
    if (all[i].is_written) written_end = sf_max(written_end, all[i].end);
  }
  if (all != few) free(all);
  return SF_OK;
}
