/* cache_disk.h: built kernels on disk. Any trouble with a file is a miss, never an error. */
#ifndef SF_CACHE_DISK_H
#define SF_CACHE_DISK_H

#include "base/digest.h"
#include "base/file.h"

typedef struct {
  int folder; /* -1 where there is no usable cache: then nothing is found and nothing is kept */
  int64_t limit_bytes;
} sf_disk;

/* Makes the folder if need be. SF_ERR_IO leaves a `disk` that is still safe to use. */
sf_status sf_disk_open(sf_disk *disk, sf_error *err);
void sf_disk_close(sf_disk *disk);

/* A variant's entry says how to launch it, and which binary holds its kernels. */
typedef enum { SF_DISK_BINARY, SF_DISK_VARIANT } sf_disk_kind;

bool sf_disk_get(const sf_disk *disk, sf_disk_kind kind, const sf_digest *key,
                 sf_blob *out_content);
void sf_disk_put(const sf_disk *disk, sf_disk_kind kind, const sf_digest *key, sf_blob content);

#endif
