/* arena.h: memory that is freed all at once.
 *
 * An arena allocation never returns NULL. When memory runs out, control jumps to the innermost
 * SF_RESCUED of the thread, so code below one tests no allocation. Such code must hold no lock, and
 * own nothing that its rescuer cannot free. */
#ifndef SF_ARENA_H
#define SF_ARENA_H

#include "base/heap.h"

#include <setjmp.h>

/* All zeros is an empty arena. */
typedef struct {
  struct sf_chunk *last;
  size_t used, capacity;
} sf_arena;

/* Zeroed, and aligned for any type. */
void *sf_arena_alloc(sf_arena *arena, size_t bytes) __attribute__((returns_nonnull));
void *sf_arena_copy(sf_arena *arena, const void *data, size_t bytes)
    __attribute__((returns_nonnull));
char *sf_arena_string(sf_arena *arena, const char *text);
void sf_arena_free(sf_arena *arena);

#define SF_NEW(arena, type, count) ((type *)sf_arena_alloc(arena, sizeof(type) * (size_t)(count)))
#define SF_COPY(arena, items, count) sf_arena_copy(arena, items, sizeof *(items) * (size_t)(count))

/* A growing array in an arena. All zeros is empty; growth moves the items. */
#define SF_LIST(type)                                                                              \
  struct {                                                                                         \
    type *items; /* NOLINT(bugprone-macro-parentheses) */                                          \
    int count, capacity;                                                                           \
  }

/* Appends a value and gives its position. The value must not itself grow the list. */
#define SF_PUSH(arena, list, ...)                                                                  \
  ((list).items =                                                                                  \
       sf_arena_grow(arena, (list).items, sizeof *(list).items, (list).count, &(list).capacity),   \
   (list).items[(list).count] = (__VA_ARGS__), (list).count++)

void *sf_arena_grow(sf_arena *arena, void *items, size_t item_bytes, int count, int *capacity)
    __attribute__((returns_nonnull));

typedef struct sf_rescue {
  jmp_buf jump;
  struct sf_rescue *outer;
} sf_rescue;

void sf_rescue_push(sf_rescue *rescue);
void sf_rescue_pop(sf_rescue *rescue);

/* Sets `result` to `call`, or to `otherwise` if an arena runs out of memory during it. */
#define SF_RESCUED(result, call, otherwise)                                                        \
  do {                                                                                             \
    sf_rescue rescue;                                                                              \
    sf_rescue_push(&rescue);                                                                       \
    if (setjmp(rescue.jump))                                                                       \
      (result) = (otherwise);                                                                      \
    else                                                                                           \
      (result) = (call);                                                                           \
    sf_rescue_pop(&rescue);                                                                        \
  } while (0)

#endif
