#include "base/map.h"

struct sf_map_entry {
  const void *key;
  size_t key_bytes;
  uint64_t hash;
  int64_t value;
};

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 29);
}

uint64_t sf_hash(const void *data, size_t bytes, uint64_t seed) {
  const char *at = data;
  uint64_t hash = mix(seed, bytes), word = 0;
  for (; bytes >= sizeof word; bytes -= sizeof word, at += sizeof word) {
    memcpy(&word, at, sizeof word);
    hash = mix(hash, word);
  }
  word = 0;
  if (bytes) memcpy(&word, at, bytes);
  return mix(mix(hash, word), 0);
}

static struct sf_map_entry *probe(const sf_map *map, const void *key, size_t key_bytes,
                                  uint64_t hash) {
  for (size_t at = hash;; at++) {
    struct sf_map_entry *entry = &map->entries[at & (map->capacity - 1)];
    if (!entry->key) return entry;
    if (entry->hash == hash && entry->key_bytes == key_bytes && !memcmp(entry->key, key, key_bytes))
      return entry;
  }
}

int64_t *sf_map_get(const sf_map *map, const void *key, size_t key_bytes) {
  if (!map->count) return NULL;
  struct sf_map_entry *entry = probe(map, key, key_bytes, sf_hash(key, key_bytes, 0));
  return entry->key ? &entry->value : NULL;
}

static void enlarge(sf_map *map, sf_arena *arena) {
  sf_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
  larger.entries = SF_NEW(arena, struct sf_map_entry, larger.capacity);
  for (size_t i = 0; i < map->capacity; i++) {
    const struct sf_map_entry *entry = &map->entries[i];
    if (entry->key) *probe(&larger, entry->key, entry->key_bytes, entry->hash) = *entry;
  }
  *map = larger;
}

void sf_map_put(sf_map *map, sf_arena *arena, const void *key, size_t key_bytes, int64_t value) {
  if (2 * map->count >= map->capacity) enlarge(map, arena);
  uint64_t hash = sf_hash(key, key_bytes, 0);
  struct sf_map_entry *entry = probe(map, key, key_bytes, hash);
  if (!entry->key) {
    *entry = (struct sf_map_entry){sf_arena_copy(arena, key, key_bytes), key_bytes, hash, 0};
    map->count++;
  }
  entry->value = value;
}
