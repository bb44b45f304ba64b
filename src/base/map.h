/* map.h: hashing, and a table from byte strings to integers. */
#ifndef SF_MAP_H
#define SF_MAP_H

#include "base/arena.h"

/* Fast, and not for telling untrusted data apart. */
uint64_t sf_hash(const void *data, size_t bytes, uint64_t seed);

/* All zeros is an empty map. Keys are compared byte by byte, so clear a struct's padding. */
typedef struct {
  uint32_t *tags; /* the slots' hashes: kept apart, a large map's still fit the processor's cache */
  struct sf_map_entry **entries;
  size_t count, capacity;
} sf_map;

/* NULL if absent. The pointer is valid until the next sf_map_put. */
int64_t *sf_map_get(const sf_map *map, const void *key, size_t key_bytes);
/* Copies the key into the arena, which must be the same at every call. */
void sf_map_put(sf_map *map, sf_arena *arena, const void *key, size_t key_bytes, int64_t value);

#endif
