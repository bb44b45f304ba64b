/* digest.h: SHA-256, for keys that must never collide. */
#ifndef SF_DIGEST_H
#define SF_DIGEST_H

#include "base/base.h"

typedef struct {
  uint8_t bytes[32];
} sf_digest;

typedef struct {
  uint32_t state[8];
  uint8_t block[64];
  uint64_t length;
} sf_hasher;

static inline bool sf_same_digest(const sf_digest *a, const sf_digest *b) {
  return !memcmp(a, b, sizeof *a);
}

sf_hasher sf_hasher_start(void);
void sf_hasher_add(sf_hasher *hasher, const void *data, size_t bytes);
/* Includes the final NUL, so that neighbouring strings cannot run together. */
void sf_hasher_add_string(sf_hasher *hasher, const char *text);
sf_digest sf_hasher_finish(sf_hasher *hasher);

#endif
