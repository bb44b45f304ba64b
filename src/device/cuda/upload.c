#include "device/cuda/upload.h"

#include "base/arena.h"
#include "base/symbols.h"
#include "device/cuda/driver.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_NO_TIMING = 2 };

/* clang-format off */
#define UPLOAD_FUNCTIONS(X)                                                                        \
  X(int, cuMemAllocHost_v2, (void **data, size_t bytes))                                           \
  X(int, cuMemFreeHost, (void *data))                                                              \
  X(int, cuMemcpyHtoDAsync_v2, (void *to, const void *from, size_t bytes, void *stream))           \
  X(int, cuStreamCreate, (void **stream, unsigned flags))                                          \
  X(int, cuStreamDestroy_v2, (void *stream))                                                       \
  X(int, cuStreamWaitEvent, (void *stream, void *event, unsigned flags))                           \
  X(int, cuEventCreate, (void **event, unsigned flags))                                            \
  X(int, cuEventDestroy_v2, (void *event))                                                         \
  X(int, cuEventRecord, (void *event, void *stream))                                               \
  X(int, cuEventSynchronize, (void *event))
/* clang-format on */

struct sf_uploader {
  struct {
    UPLOAD_FUNCTIONS(SF_SYMBOL_FIELD)
  } api;
  const sf_target *target;
  void *work_stream, *copy_stream;
  void *buffers[2], *copied[2]; /* pinned memory, and the end of the last copy from it */
  void *worked;                 /* the work stream as it stood at the last send */
  int turn;
};

static sf_status check(int result, const char *action, sf_error *err) {
  if (!result) return SF_OK;
  return sf_fail(err, SF_ERR_DEVICE, "CUDA could not %s (error %d)", action, result);
}

static int create(sf_uploader *up, size_t buffer_bytes) {
  int result = up->api.cuStreamCreate(&up->copy_stream, CU_STREAM_NON_BLOCKING);
  if (!result) result = up->api.cuEventCreate(&up->worked, CU_EVENT_NO_TIMING);
  if (!result) result = up->api.cuEventRecord(up->worked, up->work_stream);
  for (int i = 0; i < 2; i++) {
    if (!result) result = up->api.cuEventCreate(&up->copied[i], CU_EVENT_NO_TIMING);
    if (!result) result = up->api.cuMemAllocHost_v2(&up->buffers[i], buffer_bytes);
  }
  return result;
}

sf_status sf_uploader_open(const sf_machine *machine, void *stream, size_t buffer_bytes,
                           sf_uploader **out_uploader, sf_error *err) {
  sf_uploader *up = *out_uploader = sf_heap_alloc(sizeof *up);
  if (!up) return sf_out_of_memory(err);
  up->target = sf_target_of(machine);
  up->work_stream = stream;
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!library || sf_bind_symbols(library, UPLOAD_FUNCTIONS(SF_SYMBOL_NAME), &up->api))
    return sf_fail(err, SF_ERR_DEVICE, "the CUDA driver lacks streams. Install a newer one.");
  bool pushed;
  SF_TRY(sf_gpu_enter(up->target, &pushed, err));
  int result = create(up, buffer_bytes);
  sf_gpu_leave(pushed);
  return check(result, "pin host memory for streaming; try smaller windows", err);
}

void sf_uploader_close(sf_uploader *uploader) {
  bool pushed;
  if (uploader && uploader->copy_stream && sf_gpu_enter(uploader->target, &pushed, NULL) == SF_OK) {
    for (int i = 0; i < 2 && uploader->copied[i]; i++) {
      uploader->api.cuEventSynchronize(uploader->copied[i]);
      uploader->api.cuEventDestroy_v2(uploader->copied[i]);
      if (uploader->buffers[i]) uploader->api.cuMemFreeHost(uploader->buffers[i]);
    }
    if (uploader->worked) uploader->api.cuEventDestroy_v2(uploader->worked);
    uploader->api.cuStreamDestroy_v2(uploader->copy_stream);
    sf_gpu_leave(pushed);
  }
  free(uploader);
}

sf_status sf_uploader_next(sf_uploader *uploader, void **out_buffer, sf_error *err) {
  uploader->turn ^= 1;
  *out_buffer = uploader->buffers[uploader->turn];
  bool pushed;
  SF_TRY(sf_gpu_enter(uploader->target, &pushed, err));
  int result = uploader->api.cuEventSynchronize(uploader->copied[uploader->turn]);
  sf_gpu_leave(pushed);
  return check(result, "finish a copy to the GPU", err);
}

static int queue_copy(const sf_uploader *up, void *to, size_t bytes) {
  void *copied = up->copied[up->turn];
  int result = up->api.cuStreamWaitEvent(up->copy_stream, up->worked, 0);
  if (!result) result = up->api.cuEventRecord(up->worked, up->work_stream);
  if (!result)
    result = up->api.cuMemcpyHtoDAsync_v2(to, up->buffers[up->turn], bytes, up->copy_stream);
  if (!result) result = up->api.cuEventRecord(copied, up->copy_stream);
  return result ? result : up->api.cuStreamWaitEvent(up->work_stream, copied, 0);
}

sf_status sf_uploader_send(sf_uploader *uploader, void *to, size_t bytes, sf_error *err) {
  bool pushed;
  SF_TRY(sf_gpu_enter(uploader->target, &pushed, err));
  int result = queue_copy(uploader, to, bytes);
  sf_gpu_leave(pushed);
  return check(result, "copy to the GPU", err);
}
