#include "base/heap.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

static _Atomic int64_t until_failure = -1;

bool sf_fail_allocation_after(int64_t count) { return atomic_exchange(&until_failure, count) >= 0; }

static bool must_fail(void) {
  return atomic_load_explicit(&until_failure, memory_order_relaxed) >= 0 && until_failure-- == 0;
}

void *sf_heap_alloc(size_t bytes) { return must_fail() ? NULL : calloc(1, bytes ? bytes : 1); }

void *sf_heap_alloc_bulk(size_t bytes) {
  void *memory;
  if (must_fail() || posix_memalign(&memory, CACHE_LINE, bytes ? bytes : 1)) return NULL;
  /* Faulting in a large fresh buffer 4 KB at a time costs more than the kernel that fills it. */
  size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
  if (bytes >= 2 * (size_t)HUGE_PAGE)
    madvise((char *)memory + skipped, bytes - skipped, MADV_HUGEPAGE);
  return memory;
}

bool sf_heap_resize(void *items_field, size_t item_bytes, int *count, int *capacity, int wanted) {
  if (wanted >= *capacity) {
    int room = 2 * wanted + 8;
    void *had, *items = sf_heap_alloc_bulk(item_bytes * (size_t)room);
    if (!items) return false;
    memcpy((void *)&had, items_field, sizeof had);
    if (had) memcpy(items, had, item_bytes * (size_t)*count);
    free(had);
    memcpy(items_field, (void *)&items, sizeof items);
    *capacity = room;
  }
  *count = wanted;
  return true;
}
