/* archive.h: a tree of structs and arrays as one block of bytes, and back.
 *
 * A packed pointer holds its target's offset, and a table after the data says where the pointers
 * are. So unpacking needs no knowledge of the types, but only this build may read what it wrote. */
#ifndef SF_ARCHIVE_H
#define SF_ARCHIVE_H

#include "base/arena.h"
#include "base/file.h"

/* Changes with any source file of the library. */
extern const char sf_build_id[65];

/* Start one as `sf_archive archive = {.arena = arena}`, under a rescuer. */
typedef struct {
  sf_arena *arena;
  char *data;
  size_t size, capacity;
  SF_LIST(uint64_t) pointers;
} sf_archive;

/* Something that has been copied into an archive. Its pointers are yet to be packed or dropped. */
typedef struct {
  sf_archive *archive;
  const void *original;
  size_t at;
} sf_packed;

/* The first thing packed is the root. */
sf_packed sf_pack_root(sf_archive *archive, const void *root, size_t bytes);
/* `field` is the address of a pointer within the owner's original. It is made to point at a copy of
 * `target`, or is NULL if that is. */
sf_packed sf_pack_as(sf_packed owner, const void *field, const void *target, size_t bytes);
void sf_drop_bytes(sf_packed owner, const void *field, size_t bytes);

/* NOLINTBEGIN(bugprone-sizeof-expression): a field may be a pointer */
#define SF_PACK(owner, field, count)                                                               \
  sf_pack_as(owner, &(field), field, sizeof *(field) * (size_t)(count))
#define SF_PACK_LIST(owner, list) SF_PACK(owner, (list).items, (list).count)
#define SF_PACK_STRING(owner, field) SF_PACK(owner, field, (field) ? strlen(field) + 1 : 0)
#define SF_DROP(owner, field) sf_drop_bytes(owner, (const void *)&(field), sizeof(field))
/* NOLINTEND(bugprone-sizeof-expression) */

/* Adds the table. The bytes are in the archive's arena. */
sf_blob sf_finish_archive(sf_archive *archive);

/* Turns the offsets into addresses, in place, and returns the root. NULL if the table is unsound.
 */
void *sf_unpack(sf_blob blob);

#endif
