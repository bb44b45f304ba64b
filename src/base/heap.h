/* heap.h: the library's one source of heap memory. It is NULL on failure, and freed with free(). */
#ifndef SF_HEAP_H
#define SF_HEAP_H

#include "base/base.h"

/* Zeroed. */
void *sf_heap_alloc(size_t bytes);

/* For tensors and scratch: not zeroed, and aligned to 64 bytes. */
void *sf_heap_alloc_bulk(size_t bytes);

/* Sets the count of an SF_LIST whose items are the heap's, and aligned as bulk memory is. False,
 * with no change, if there is no room. */
#define SF_RESIZE(list, wanted)                                                                    \
  sf_heap_resize((void *)&(list).items, sizeof *(list).items, &(list).count, &(list).capacity,     \
                 wanted)
bool sf_heap_resize(void *items_field, size_t item_bytes, int *count, int *capacity, int wanted);

/* For tests: lets `count` allocations succeed and fails the next; -1 fails none. Returns whether
 * the failure that was asked for before is still to come. */
bool sf_fail_allocation_after(int64_t count);

#endif
