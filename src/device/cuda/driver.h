/* driver.h: a GPU's memory, through the CUDA driver. `target` comes from sf_open_cuda. */
#ifndef SF_DRIVER_H
#define SF_DRIVER_H

#include "device/backend.h"

sf_status sf_gpu_allocate(const sf_target *target, void *stream, size_t bytes, void **out_data,
                          sf_error *err);
void sf_gpu_free(const sf_target *target, void *stream, void *data);
/* In either direction. Waits for the copy. */
sf_status sf_gpu_copy(const sf_target *target, void *stream, void *to, const void *from,
                      size_t bytes, sf_error *err);
volatile int64_t *sf_gpu_fault_record(const sf_target *target);

/* For a library that works in the current context: makes the GPU's current, and restores the
 * thread's own. */
sf_status sf_gpu_enter(const sf_target *target, bool *out_pushed, sf_error *err);
void sf_gpu_leave(bool pushed);

/* Brackets set-up, which belongs to no stream and so must not break a graph capture under way. */
typedef struct {
  bool pushed;
  int capture_mode;
} sf_gpu_setup;

sf_status sf_begin_gpu_setup(const sf_target *target, sf_gpu_setup *saved, sf_error *err);
void sf_end_gpu_setup(sf_gpu_setup *saved);

/* Unless a CUresult is success, fails with "CUDA could not `action`". */
sf_status sf_check_driver(int result, const char *action, sf_error *err);

extern const sf_graph_backend sf_cuda_graphs;

const char *sf_gpu_name(const sf_target *target);
/* 12040 for CUDA 12.4. */
sf_status sf_driver_version(int *out_version, int *out_gpu_count, sf_error *err);

#endif
