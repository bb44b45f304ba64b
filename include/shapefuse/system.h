/* system.h: what the library finds on this machine, and the kernels that it keeps on disk. */
#ifndef SHAPEFUSE_SYSTEM_H
#define SHAPEFUSE_SYSTEM_H

#include "shapefuse/core.h"

/* Such as "0.1.0". */
SF_API const char *sf_version(void);

typedef enum {
  SF_PART_COMPILER,
  SF_PART_THREADS,
  SF_PART_CBLAS,
  SF_PART_DRIVER,
  SF_PART_NVRTC,
  SF_PART_CUBLAS,
  SF_PART_CACHE,
  SF_PART_COUNT
} sf_part;

typedef struct {
  const char *name; /* such as "C compiler" */
  bool usable;
  char detail[2048]; /* what was found; or what is wrong, and the remedy */
} sf_diagnosis;

/* Tries a part out. This may build a small kernel or start the CUDA driver. */
SF_API void sf_diagnose(sf_part part, sf_diagnosis *out_diagnosis);

typedef struct {
  char folder[4096];
  int64_t entries, bytes, limit_bytes;
} sf_cache_info;

/* A cache that does not exist yet is empty. */
SF_API sf_status sf_cache_describe(sf_cache_info *out_info, sf_error *err);

/* Removes the kernels on disk, and no other file. Running programs are not disturbed. */
SF_API sf_status sf_cache_clear(sf_error *err);

/* A thread that waits for kernels to be built calls `should_stop` many times a second. If that
 * gives true, the builds stop and its call fails with SF_ERR_INTERRUPTED. NULL never stops. */
SF_API void sf_set_interrupt_check(bool (*should_stop)(void));

/* SHAPEFUSE_LOG lists topics by name, such as "trace,build", or is "all": all but `ir`. */
typedef enum { SF_LOG_TRACE, SF_LOG_FALLBACK, SF_LOG_BUILD, SF_LOG_IR } sf_log_topic;

SF_API bool sf_is_logged(sf_log_topic topic);
/* For a front end: writes a line to standard error if its topic is on. */
SF_API void sf_log_line(sf_log_topic topic, const char *line);

#endif
