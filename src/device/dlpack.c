#include "shapefuse/dlpack.h"

#include "base/heap.h"
#include "device/target.h"

#include <stdlib.h>

/* DLPack's binary interface. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };
enum { DL_FLOAT8_E4M3FN = 10, DL_FLOAT8_E5M2 = 12 };

typedef struct {
  void *data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
} dl_tensor;

struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  dl_tensor tensor;
};

#define TYPE_CODE(dtype, kind)                                                                     \
  ((dtype) == SF_BFLOAT16        ? DL_BFLOAT                                                       \
   : (dtype) == SF_FLOAT8_E4M3FN ? DL_FLOAT8_E4M3FN                                                \
   : (dtype) == SF_FLOAT8_E5M2   ? DL_FLOAT8_E5M2                                                  \
   : (kind) == SF_KIND_FLOAT     ? DL_FLOAT                                                        \
   : (kind) == SF_KIND_SIGNED    ? DL_INT                                                          \
   : (kind) == SF_KIND_BOOL      ? DL_BOOL                                                         \
                                 : DL_UINT)
#define DTYPE_CASE(id, name, short_name, bytes, kind)                                              \
  case TYPE_CODE(SF_##id, kind) << 8 | (bytes)*8: return SF_##id;

static sf_dtype dtype_of(const dl_tensor *source) {
  switch (source->type_code << 8 | source->type_bits) {
    SF_DTYPES(DTYPE_CASE)
  default: return SF_DTYPE_COUNT;
  }
}

static sf_status check_rank(int rank, sf_error *err) {
  if (rank >= 0 && rank <= SF_MAX_RANK) return SF_OK;
  return sf_fail(err, SF_ERR_LIMIT,
                 "an array has %d axes, and the limit is %d. Merge some with reshape.", rank,
                 SF_MAX_RANK);
}

sf_status sf_from_dlpack(const sf_dltensor *described, sf_tensor *out_tensor, sf_error *err) {
  const dl_tensor *source = described;
  SF_TRY(check_rank(source->rank, err));
  out_tensor->dtype = dtype_of(source);
  if (out_tensor->dtype == SF_DTYPE_COUNT || source->type_lanes != 1)
    return sf_fail(err, SF_ERR_DTYPE,
                   "a tensor has DLPack type %d with %d bits and %d lanes. Convert it to bool, "
                   "uint8, a signed integer, float8_e4m3fn, float8_e5m2 or a wider float.",
                   source->type_code, source->type_bits, source->type_lanes);
  bool on_cpu = source->device_type == DL_CPU || source->device_type == DL_CUDA_HOST;
  bool on_gpu = source->device_type == DL_CUDA || source->device_type == DL_CUDA_MANAGED;
  out_tensor->device =
      on_cpu ? (sf_device){SF_DEVICE_CPU, 0} : (sf_device){SF_DEVICE_CUDA, source->device_index};
  out_tensor->rank = source->rank;
  uint64_t elements = 1;
  for (int axis = source->rank - 1; axis >= 0; axis--) {
    out_tensor->sizes[axis] = source->sizes[axis];
    out_tensor->strides[axis] = source->strides ? source->strides[axis] : (int64_t)elements;
    elements *= (uint64_t)source->sizes[axis];
  }
  if ((!on_cpu && !on_gpu) || (!source->data && elements))
    return sf_fail(err, SF_ERR_DEVICE,
                   "a tensor has no memory on the CPU or a CUDA device. Move it to one of them.");
  out_tensor->data = source->data ? (char *)source->data + source->byte_offset : NULL;
  out_tensor->owner = NULL;
  return SF_OK;
}

typedef struct {
  struct DLManagedTensorVersioned managed; /* first, so that the deleter finds the rest */
  sf_tensor tensor;
  sf_host host;
} handover;

static void delete_export(struct DLManagedTensorVersioned *managed) {
  handover *self = (handover *)managed;
  if (self->tensor.owner) self->host.release(self->host.context, self->tensor.owner);
  free(self);
}

sf_status sf_to_dlpack(sf_tensor *tensor, const sf_host *host,
                       struct DLManagedTensorVersioned **out_managed, sf_error *err) {
  SF_TRY(check_rank(tensor->rank, err));
  if (!sf_dtype_bytes(tensor->dtype))
    return sf_fail(err, SF_ERR_DTYPE, "dtype %d is unknown. Use an sf_dtype.", tensor->dtype);
  handover *made = sf_heap_alloc(sizeof *made);
  if (!made) return sf_out_of_memory(err);
  made->tensor = *tensor;
  made->host = host ? *host : *sf_default_host();
  made->managed = (struct DLManagedTensorVersioned){
      .major = 1,
      .context = made,
      .deleter = delete_export,
      .tensor = {.data = tensor->data,
                 .device_type = tensor->device.kind == SF_DEVICE_CUDA ? DL_CUDA : DL_CPU,
                 .device_index = tensor->device.index,
                 .rank = tensor->rank,
                 .type_code = TYPE_CODE(tensor->dtype, sf_dtype_kind(tensor->dtype)),
                 .type_bits = 8 * sf_dtype_bytes(tensor->dtype),
                 .type_lanes = 1,
                 .sizes = made->tensor.sizes,
                 .strides = made->tensor.strides}};
  tensor->owner = NULL;
  *out_managed = &made->managed;
  return SF_OK;
}
