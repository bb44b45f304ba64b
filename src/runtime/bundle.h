/* bundle.h: the file that sf_export writes and sf_load maps.
 *
 * It is a safetensors file. The weights are its tensors, and its last tensor, of bytes, holds the
 * rest and ends with a trailer. So loading finds everything from the file's end.
 *
 * The sf_stored_ structs are the format, which is little-endian: a change to them or to their
 * meaning needs a new version. An image is no part of it. Only the build that wrote one reads it.
 */
#ifndef SF_BUNDLE_H
#define SF_BUNDLE_H

#include "runtime/program.h"
#include "shapefuse/bundle.h"

#define SF_BUNDLE_START "{\"__metadata__\":{\"format\":\"shapefuse\"}"
#define SF_BUNDLE_MAGIC "sf-bundle-\r\n"

enum { SF_BUNDLE_VERSION = 1, SF_BUNDLE_ALIGNMENT = 64, SF_STORED_RANK = 16, SF_MOST_CASES = 64 };

typedef struct {
  uint64_t offset, bytes; /* from the start of the file */
} sf_stored_span;

typedef struct {
  sf_stored_span data; /* from the first element to the last */
  uint64_t input;      /* its position in the graph */
  uint32_t dtype, rank;
  int64_t sizes[SF_STORED_RANK], strides[SF_STORED_RANK];
} sf_stored_weight;

typedef struct {
  sf_stored_span archive; /* of an sf_image */
  char target[32];
} sf_stored_image;

typedef struct {
  sf_stored_span graph;   /* text, with its NUL */
  sf_stored_span weights; /* by rising input; those with one span share their memory */
  sf_stored_span images;  /* every case has the same targets */
} sf_stored_case;

/* Every version ends with its number and the magic. */
typedef struct {
  sf_stored_span cases;
  sf_stored_span notes; /* text, with its NUL */
  uint32_t is_deterministic, allows_tf32;
  char build_id[64];
  uint64_t checksum; /* of all that comes before it */
  uint32_t version;
  char magic[sizeof SF_BUNDLE_MAGIC - 1];
} sf_stored_trailer;

_Static_assert(sizeof(sf_stored_weight) == 288 && sizeof(sf_stored_image) == 48 &&
                   sizeof(sf_stored_trailer) == 128 && sizeof(sf_stored_case) == 48 &&
                   SF_MAX_RANK == SF_STORED_RANK,
               "the format is fixed");

/* bundle.c */

/* The parts of a file and of one of its cases, all of which lie within it. */
typedef struct {
  sf_blob file;
  const sf_stored_trailer *trailer;
  const char *graph, *notes;
  int case_count, weight_count, image_count;
  const sf_stored_weight *weights;
  const sf_stored_image *images;
} sf_bundle;

uint64_t sf_bundle_checksum(sf_blob file);
/* The elements from a weight's first to its last; or -1 if a size or stride is unsound. */
int64_t sf_weight_extent(const sf_stored_weight *weight);
/* Any bytes give a bundle or an error. They must be aligned to 8. */
sf_status sf_read_bundle(sf_blob file, sf_bundle *out_bundle, sf_error *err);
/* Turns to another case. False if it is unsound, which sf_read_bundle has ruled out. */
bool sf_select_case(sf_bundle *bundle, int position);

/* load.c */

/* Compiles the bundle's graph. It fails at once if there is no toolchain. */
typedef sf_status sf_rebuilder(const sf_bundle *bundle, const sf_machine *machine,
                               sf_program **out_program, sf_error *err);

/* sf_load. `rebuild` is NULL where there is no compiler. */
sf_status sf_load_bundle(const char *path, const sf_device *device, sf_rebuilder *rebuild,
                         sf_program **out_program, sf_error *err);

#endif
