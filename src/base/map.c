#include "base/map.h"

struct sf_map_entry {
  int64_t value;
  size_t key_bytes;
  char key[];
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

/* Never 0, which marks a free slot. */
static uint32_t tag_of(const void *key, size_t key_bytes) {
  return (uint32_t)sf_hash(key, key_bytes, 0) | 1U << 31;
}

/* The key's slot, or the free one that it would take. */
static size_t probe(const sf_map *map, const void *key, size_t key_bytes, uint32_t tag) {
  for (size_t mask = map->capacity - 1, at = tag & mask;; at = (at + 1) & mask) {
    if (!map->tags[at]) return at;
    if (map->tags[at] != tag) continue;
    const struct sf_map_entry *entry = map->entries[at];
    if (entry->key_bytes == key_bytes && !memcmp(entry->key, key, key_bytes)) return at;
  }
}

int64_t *sf_map_get(const sf_map *map, const void *key, size_t key_bytes) {
  if (!map->count) return NULL;
  size_t at = probe(map, key, key_bytes, tag_of(key, key_bytes));
  return map->tags[at] ? &map->entries[at]->value : NULL;
}

static void enlarge(sf_map *map, sf_arena *arena) {
  sf_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
  larger.tags = SF_NEW(arena, uint32_t, larger.capacity);
  larger.entries = SF_NEW(arena, struct sf_map_entry *, larger.capacity);
  for (size_t i = 0, mask = larger.capacity - 1; i < map->capacity; i++) {
    if (!map->tags[i]) continue;
    size_t at = map->tags[i] & mask;
    while (larger.tags[at]) at = (at + 1) & mask;
    larger.tags[at] = map->tags[i];
    larger.entries[at] = map->entries[i];
  }
  *map = larger;
}

void sf_map_put(sf_map *map, sf_arena *arena, const void *key, size_t key_bytes, int64_t value) {
  if (2 * map->count >= map->capacity) enlarge(map, arena);
  uint32_t tag = tag_of(key, key_bytes);
  size_t at = probe(map, key, key_bytes, tag);
  if (!map->tags[at]) {
    struct sf_map_entry *entry = sf_arena_alloc(arena, sizeof *entry + key_bytes);
    entry->key_bytes = key_bytes;
    if (key_bytes) memcpy(entry->key, key, key_bytes);
    map->entries[at] = entry;
    map->tags[at] = tag;
    map->count++;
  }
  map->entries[at]->value = value;
}
