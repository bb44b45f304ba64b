/* bundle.h: the file that sf_export writes and sf_load maps.
 *
 * It is a safetensors file. The weights are its tensors, and its last tensor, of bytes, holds an
 * archive of an sf_bundle and then a trailer. So loading finds everything from the file's end. */
#ifndef SF_BUNDLE_H
#define SF_BUNDLE_H

#include "runtime/program.h"

#define SF_BUNDLE_MAGIC "shapefuse image"

typedef struct {
  sf_image *image;
  sf_device_kind device;
  sf_digest target;      /* what the binaries were built for */
  uint64_t weight_bytes; /* of them all, which come just before the archive */
  int weight_count;
  sf_bound_weight *weights; /* row-major */
  uint64_t *weight_offsets; /* in bytes, from the first */
} sf_bundle;

typedef struct {
  uint64_t file_bytes, archive_bytes;
  sf_digest checksum; /* of the archive */
  char build_id[64];
  char magic[sizeof SF_BUNDLE_MAGIC];
} sf_bundle_trailer;

static inline sf_digest sf_target_digest(const sf_machine *machine) {
  sf_hasher hasher = sf_hasher_start();
  sf_target_of(machine)->backend->identify(sf_target_of(machine), &hasher);
  return sf_hasher_finish(&hasher);
}

static inline sf_digest sf_archive_checksum(sf_blob archive) {
  sf_hasher hasher = sf_hasher_start();
  sf_hasher_add(&hasher, archive.data, archive.size);
  return sf_hasher_finish(&hasher);
}

#endif
