/* sort_params.h: one launch of a sort, as the host and the kernels both see it.
 *
 * A launch cuts each row into pieces, and makes of each a sorted run of its first `count` items or
 * fewer. A row's runs lie end to end, and are the next launch's row. The last makes one run. */
#ifndef SF_SORT_PARAMS_H
#define SF_SORT_PARAMS_H

enum { SF_SORT_THREADS = 256, SF_SORT_ITEMS = 8 }; /* of a GPU's block, and of each thread */

typedef struct {
  const void *x;
  long long row_stride, step;
  const void *from; /* items; NULL to read x */
  void *to;         /* items; NULL to write the results, either of which may be NULL */
  void *values;
  long long *places;
  void *spare; /* on a CPU: twice `spare_items` for each block */
  long long rows, length, span, pieces, count;
  long long run, next_length; /* of what it makes */
  long long parts;            /* the blocks that share the merging of a piece */
  long long blocks, spare_items;
  int span_bits; /* on a GPU, where sorting takes a power of two, and a block may have several */
  int is_descending;
} sf_sort_params;

#endif
