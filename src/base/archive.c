#include "base/archive.h"

enum { ALIGNMENT = 16 };

_Static_assert(sizeof(void *) == sizeof(uint64_t), "an offset takes a pointer's place");

static size_t append(sf_archive *archive, const void *data, size_t bytes) {
  size_t at = (archive->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  if (at + bytes > archive->capacity || !archive->data) {
    archive->capacity = 2 * (at + bytes);
    char *larger = sf_arena_alloc(archive->arena, archive->capacity);
    archive->data = archive->data ? memcpy(larger, archive->data, archive->size) : larger;
  }
  if (bytes) memcpy(archive->data + at, data, bytes);
  archive->size = at + bytes;
  return at;
}

static size_t offset_of(sf_packed owner, const void *field) {
  return owner.at + (size_t)((const char *)field - (const char *)owner.original);
}

sf_packed sf_pack_root(sf_archive *archive, const void *root, size_t bytes) {
  return (sf_packed){archive, root, append(archive, root, bytes)};
}

sf_packed sf_pack_as(sf_packed owner, const void *field, const void *target, size_t bytes) {
  sf_archive *archive = owner.archive;
  uint64_t at = target ? append(archive, target, bytes) : 0;
  memcpy(archive->data + offset_of(owner, field), &at, sizeof at);
  if (target) SF_PUSH(archive->arena, archive->pointers, offset_of(owner, field));
  return (sf_packed){archive, target, at};
}

void sf_drop_bytes(sf_packed owner, const void *field, size_t bytes) {
  memset(owner.archive->data + offset_of(owner, field), 0, bytes);
}

/* The table ends with its own length. */
sf_blob sf_finish_archive(sf_archive *archive) {
  uint64_t count = (uint64_t)archive->pointers.count;
  SF_PUSH(archive->arena, archive->pointers, count);
  append(archive, archive->pointers.items, sizeof count * (count + 1));
  return (sf_blob){archive->data, archive->size};
}

void *sf_unpack(sf_blob blob) {
  uint64_t *words = (uint64_t *)blob.data, total = blob.size / sizeof *words;
  if (!total || blob.size % sizeof *words || words[total - 1] >= total) return NULL;
  uint64_t table = total - 1 - words[total - 1];
  for (uint64_t i = table; i < total - 1; i++) {
    uint64_t place = words[i] / sizeof *words;
    if (place >= table || words[place] > table * sizeof *words) return NULL;
    char *target = blob.data + words[place];
    memcpy(&words[place], &target, sizeof target);
  }
  return blob.data;
}
