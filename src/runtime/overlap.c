/* Finding inputs that share memory with one that is written. */
#include "runtime/program.h"

#include <stdlib.h>

enum { FEW = 16 };

typedef struct {
  intptr_t begin, end;
} extent;

static extent extent_of(const sf_tensor *tensor) {
  int bytes = sf_dtype_bytes(tensor->dtype);
  extent own = {(intptr_t)tensor->data, (intptr_t)tensor->data + bytes};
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

/* Finds any extent that overlaps the key, among disjoint ones. */
static int by_overlap(const void *key, const void *member) {
  const extent *a = key, *b = member;
  return (a->begin >= b->end) - (a->end <= b->begin);
}

sf_status sf_find_overlap(const sf_image *image, const sf_datum *arguments, bool *out_overlaps,
                          sf_error *err) {
  const sf_expected *expected = image->binder->arguments.items;
  size_t total = (size_t)image->binder->arguments.count, count = 0;
  extent few[FEW], *written = total <= FEW ? few : sf_heap_alloc(sizeof *written * total);
  if (!written) return sf_out_of_memory(err);
  for (size_t i = 0; i < total; i++)
    if (expected[i].is_updated && (written[count] = extent_of(&arguments[i].tensor)).end) count++;
  qsort(written, count, sizeof *written, by_beginning);
  *out_overlaps = false;
  for (size_t i = 1; i < count; i++) *out_overlaps |= written[i].begin < written[i - 1].end;
  for (size_t i = 0; i < total && !*out_overlaps; i++) {
    if (!expected[i].is_tensor || expected[i].is_updated) continue;
    extent read = extent_of(&arguments[i].tensor);
    *out_overlaps = bsearch(&read, written, count, sizeof *written, by_overlap);
  }
  if (written != few) free(written);
  return SF_OK;
}
