/* backend.h: what each target provides, for the launcher, the allocator and the cache. */
#ifndef SF_BACKEND_H
#define SF_BACKEND_H

#include "base/digest.h"
#include "base/file.h"
#include "device/sequence.h"

#include <stdatomic.h>

typedef struct sf_backend sf_backend;

/* Every sf_machine is the start of one of these. */
typedef struct {
  sf_machine machine;
  const sf_backend *backend;
} sf_target;

static inline const sf_target *sf_target_of(const sf_machine *machine) {
  return (const sf_target *)machine;
}

struct sf_module {
  const sf_target *target;
  void *handle;
  sf_digest key;
  sf_blob binary;         /* kept for exporting */
  sf_function *functions; /* those asked for so far; under sf_lock */
};

struct sf_function {
  const sf_target *target;
  void *handle;
  sf_function *next;
  char name[];
};

/* Each but `launch` says only whether it could, since plain launches can always stand in. */
typedef struct {
  bool (*is_available)(void);
  bool (*is_capturing)(const sf_target *target, void *stream);
  bool (*create)(sf_launch_graph *graph); /* sets the handle, from `given` */
  bool (*update)(sf_launch_graph *graph, int position, const sf_launch *launch);
  sf_status (*launch)(sf_launch_graph *graph, void *stream, sf_error *err); /* and counts */
  void (*destroy)(sf_launch_graph *graph);
} sf_graph_backend;

struct sf_backend {
  /* Adds what a binary must have been built for: the processor's features or the architecture. */
  void (*identify)(const sf_target *target, sf_hasher *hasher);
  sf_status (*load)(const sf_target *target, sf_blob binary, void **out_handle, sf_error *err);
  /* Sets the handle of a function that has its name. */
  sf_status (*find)(const sf_module *module, sf_function *function, sf_error *err);
  /* Runs `blocks` blocks, 1 or more, from `first_block`: for CUDA, no more than one grid holds. */
  sf_status (*launch)(const sf_function *function, const sf_launch *launch, int64_t first_block,
                      int64_t blocks, sf_error *err);
  sf_status (*encode_tensor_map)(const sf_target *target, const sf_boxed_array *array,
                                 sf_tensor_map *out_map, sf_error *err); /* CUDA only */
  const sf_graph_backend *graphs;                                        /* likewise */
};

/* Loads a binary, unless one with this key has been. The module keeps no copy of it. */
sf_status sf_load_module(const sf_machine *machine, const sf_digest *key, sf_blob binary,
                         sf_module **out_module, sf_error *err);

const sf_target *sf_cpu(void);
sf_status sf_open_cuda(int index, const sf_target **out_target, sf_error *err);
const sf_target *sf_emulator(void);

/* What sf_get_stats reports. */
typedef struct {
  _Atomic int64_t builds, cache_hits, launches, replays;
} sf_counters;

extern sf_counters sf_counted;

#endif
