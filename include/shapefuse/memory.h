/* memory.h: tensors from the library's own allocator, for programs that have none. */
#ifndef SHAPEFUSE_MEMORY_H
#define SHAPEFUSE_MEMORY_H

#include "shapefuse/program.h"

/* The host that sf_run uses when given none, but with all GPU work, allocation and release in the
 * order of `stream`, a CUstream that must outlive the tensors. */
SF_API void sf_fill_stream_host(sf_host *host, void *stream);
static inline sf_host sf_stream_host(void *stream) {
  sf_host host;
  host.size = sizeof host;
  sf_fill_stream_host(&host, stream);
  return host;
}

/* Gives memory and row-major strides to a tensor that has its dtype, device, rank and sizes. The
 * values are undefined. Free it with sf_release. */
SF_API sf_status sf_allocate(sf_tensor *tensor, void *stream, sf_error *err);

/* Copies between row-major tensors of one dtype and shape, on any devices, after the stream's
 * earlier work. Returns when the copy is complete. */
SF_API sf_status sf_copy(const sf_tensor *to, const sf_tensor *from, void *stream, sf_error *err);

#endif
