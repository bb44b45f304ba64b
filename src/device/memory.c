#include "shapefuse/memory.h"

#include "device/cuda/driver.h"

#include <stdlib.h>

enum { GPU_VECTOR_BYTES = 16 };

/* The owner of a tensor and of its views. */
typedef struct {
  _Atomic int64_t references;
  void *data;
  const sf_target *gpu; /* NULL for host memory */
  void *stream;
} allocation;

static sf_status check_description(const sf_tensor *tensor, sf_error *err) {
  if (!sf_dtype_bytes(tensor->dtype))
    return sf_fail(err, SF_ERR_DTYPE, "dtype %d is unknown. Use an sf_dtype.", tensor->dtype);
  if (tensor->device.kind != SF_DEVICE_CPU && tensor->device.kind != SF_DEVICE_CUDA)
    return sf_fail(err, SF_ERR_DEVICE, "device kind %d is unknown. Use an sf_device_kind.",
                   tensor->device.kind);
  if (tensor->rank < 0 || tensor->rank > SF_MAX_RANK)
    return sf_fail(err, SF_ERR_SHAPE, "a tensor has rank %d. Use a rank from 0 to %d.",
                   tensor->rank, SF_MAX_RANK);
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->sizes[axis] < 0)
      return sf_fail(err, SF_ERR_SHAPE, "a tensor has size %" PRId64 " on axis %d. Use 0 or more.",
                     tensor->sizes[axis], axis);
  return SF_OK;
}

static sf_status too_large(sf_error *err) {
  return sf_fail(err, SF_ERR_MEMORY, "a tensor would take over 2^63 bytes. Check its sizes.");
}

/* The bytes from a tensor's first element to the end of its last. No stride may be negative. */
static sf_status measure(const sf_tensor *tensor, int64_t *out_bytes, sf_error *err) {
  *out_bytes = 0;
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->sizes[axis] == 0) return SF_OK;
  int64_t elements = 1, reach;
  for (int axis = 0; axis < tensor->rank; axis++)
    if (__builtin_mul_overflow(tensor->sizes[axis] - 1, tensor->strides[axis], &reach) ||
        __builtin_add_overflow(elements, reach, &elements))
      return too_large(err);
  if (__builtin_mul_overflow(elements, sf_dtype_bytes(tensor->dtype), out_bytes))
    return too_large(err);
  return SF_OK;
}

static sf_status fill(allocation *owner, sf_device device, int64_t bytes, sf_error *err) {
  if (device.kind == SF_DEVICE_CUDA) {
    SF_TRY(sf_open_cuda(device.index, &owner->gpu, err));
    /* Kernels read the last vector whole, which a memory checker would otherwise report. */
    size_t whole = ((size_t)sf_max(bytes, 1) + GPU_VECTOR_BYTES - 1) & -(size_t)GPU_VECTOR_BYTES;
    return sf_gpu_allocate(owner->gpu, owner->stream, whole, &owner->data, err);
  }
  owner->data = sf_heap_alloc_bulk((size_t)bytes);
  if (owner->data) return SF_OK;
  return sf_fail(err, SF_ERR_MEMORY, "out of host memory for a tensor of %" PRId64 " bytes", bytes);
}

static sf_status allocate(void *stream, sf_tensor *tensor, sf_error *err) {
  int64_t bytes;
  SF_TRY(measure(tensor, &bytes, err));
  allocation *owner = sf_heap_alloc(sizeof *owner);
  if (!owner) return sf_out_of_memory(err);
  atomic_init(&owner->references, 1);
  owner->stream = stream;
  sf_status status = fill(owner, tensor->device, bytes, err);
  if (status != SF_OK) return free(owner), status;
  tensor->data = owner->data;
  tensor->owner = owner;
  return SF_OK;
}

static void release(void *stream, void *handle) {
  (void)stream;
  allocation *owner = handle;
  if (!owner || --owner->references) return;
  if (owner->gpu)
    sf_gpu_free(owner->gpu, owner->stream, owner->data);
  else
    free(owner->data);
  free(owner);
}

static sf_status share(void *stream, const sf_tensor *base, sf_tensor *view, sf_error *err) {
  (void)stream, (void)err;
  allocation *owner = base->owner;
  if (owner) owner->references++;
  view->owner = owner;
  return SF_OK;
}

const sf_host *sf_default_host(void) {
  static const sf_host host = {.allocate = allocate, .release = release, .view = share};
  return &host;
}

void sf_fill_stream_host(sf_host *host, void *stream) {
  size_t size = host->size;
  memset(host, 0, size);
  memcpy(host, sf_default_host(), offsetof(sf_host, size));
  host->context = host->stream = stream;
  host->size = size;
}

void sf_release(sf_tensor *tensor) {
  if (!tensor) return;
  release(NULL, tensor->owner);
  tensor->owner = tensor->data = NULL;
}

sf_status sf_set_row_major(sf_tensor *tensor, sf_error *err) {
  SF_TRY(check_description(tensor, err));
  int64_t stride = 1;
  for (int axis = tensor->rank - 1; axis >= 0; axis--) {
    tensor->strides[axis] = stride;
    if (__builtin_mul_overflow(stride, sf_max(tensor->sizes[axis], 1), &stride))
      return too_large(err);
  }
  return SF_OK;
}

sf_status sf_allocate(sf_tensor *tensor, void *stream, sf_error *err) {
  SF_TRY(sf_set_row_major(tensor, err));
  return allocate(stream, tensor, err);
}

static sf_status check_same_shape(const sf_tensor *to, const sf_tensor *from, sf_error *err) {
  if (to->dtype != from->dtype)
    return sf_fail(err, SF_ERR_DTYPE, "sf_copy cannot turn %s into %s. Cast in a program first.",
                   sf_dtype_name(from->dtype), sf_dtype_name(to->dtype));
  if (to->rank != from->rank)
    return sf_fail(err, SF_ERR_SHAPE, "sf_copy got ranks %d and %d. Pass tensors of one shape.",
                   to->rank, from->rank);
  for (int axis = 0; axis < to->rank; axis++)
    if (to->sizes[axis] != from->sizes[axis])
      return sf_fail(err, SF_ERR_SHAPE,
                     "sf_copy got sizes %" PRId64 " and %" PRId64 " on axis %d. Pass tensors of "
                     "one shape.",
                     to->sizes[axis], from->sizes[axis], axis);
  return SF_OK;
}

static sf_status check_strides(const sf_tensor *tensor, const sf_tensor *dense, sf_error *err) {
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->sizes[axis] > 1 && tensor->strides[axis] != dense->strides[axis])
      return sf_fail(err, SF_ERR_SHAPE,
                     "sf_copy got stride %" PRId64 " on axis %d, where a row-major tensor has "
                     "%" PRId64 ". Lay the tensor out in a program first.",
                     tensor->strides[axis], axis, dense->strides[axis]);
  return SF_OK;
}

sf_status sf_copy(const sf_tensor *to, const sf_tensor *from, void *stream, sf_error *err) {
  sf_tensor dense = *from;
  int64_t bytes;
  SF_TRY(check_description(to, err));
  SF_TRY(sf_set_row_major(&dense, err));
  SF_TRY(check_same_shape(to, from, err));
  SF_TRY(measure(&dense, &bytes, err));
  if (!bytes) return SF_OK;
  SF_TRY(check_strides(to, &dense, err));
  SF_TRY(check_strides(from, &dense, err));
  sf_device device = from->device.kind == SF_DEVICE_CUDA ? from->device : to->device;
  const sf_target *target = sf_cpu();
  if (device.kind == SF_DEVICE_CUDA) SF_TRY(sf_open_cuda(device.index, &target, err));
  return sf_read_memory(&target->machine, stream, to->data, from->data, (size_t)bytes, err);
}

sf_status sf_read_memory(const sf_machine *machine, void *stream, void *to, const void *from,
                         size_t bytes, sf_error *err) {
  if (!bytes) return SF_OK;
  if (machine->device.kind == SF_DEVICE_CUDA)
    return sf_gpu_copy(sf_target_of(machine), stream, to, from, bytes, err);
  memmove(to, from, bytes);
  return SF_OK;
}

volatile int64_t *sf_fault_record(const sf_machine *gpu) {
  return sf_gpu_fault_record(sf_target_of(gpu));
}
