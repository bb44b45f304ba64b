#include "base/arena.h"

#include <stdalign.h>
#include <stdlib.h>

enum { FIRST_CHUNK = 4096, LARGEST_CHUNK = 1 << 20 };

struct sf_chunk {
  struct sf_chunk *previous;
  alignas(max_align_t) char bytes[];
};

static _Thread_local sf_rescue *innermost;

void sf_rescue_push(sf_rescue *rescue) {
  rescue->outer = innermost;
  innermost = rescue;
}

void sf_rescue_pop(sf_rescue *rescue) { innermost = rescue->outer; }

static void add_chunk(sf_arena *arena, size_t bytes) {
  size_t capacity = arena->capacity ? 2 * arena->capacity : FIRST_CHUNK;
  if (capacity > LARGEST_CHUNK) capacity = LARGEST_CHUNK;
  if (capacity < bytes) capacity = bytes;
  struct sf_chunk *chunk = sf_heap_alloc(sizeof *chunk + capacity);
  if (!chunk) longjmp(innermost->jump, 1);
  chunk->previous = arena->last;
  *arena = (sf_arena){.last = chunk, .capacity = capacity};
}

void *sf_arena_alloc(sf_arena *arena, size_t bytes) {
  if (bytes > SIZE_MAX / 2) longjmp(innermost->jump, 1);
  bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
  if (!arena->last || bytes > arena->capacity - arena->used) add_chunk(arena, bytes);
  arena->used += bytes;
  return arena->last->bytes + arena->used - bytes;
}

void *sf_arena_copy(sf_arena *arena, const void *data, size_t bytes) {
  void *copy = sf_arena_alloc(arena, bytes);
  if (bytes) memcpy(copy, data, bytes);
  return copy;
}

char *sf_arena_string(sf_arena *arena, const char *text) {
  return sf_arena_copy(arena, text, strlen(text) + 1);
}

void *sf_arena_grow(sf_arena *arena, void *items, size_t item_bytes, int count, int *capacity) {
  if (count < *capacity) return items;
  if (count > INT32_MAX / 2) longjmp(innermost->jump, 1);
  int larger = count ? 2 * count : 4;
  void *moved = sf_arena_alloc(arena, item_bytes * (size_t)larger);
  if (count) memcpy(moved, items, item_bytes * (size_t)count);
  *capacity = larger;
  return moved;
}

void sf_arena_free(sf_arena *arena) {
  for (struct sf_chunk *chunk = arena->last, *previous; chunk; chunk = previous) {
    previous = chunk->previous;
    free(chunk);
  }
  *arena = (sf_arena){0};
}
