/* dlpack.h: the part of the DLPack 1.x binary interface that reading a tensor needs. */
#ifndef SF_PY_DLPACK_H
#define SF_PY_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1 };
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

typedef struct {
  void *data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
} dl_tensor;

/* Each function returns 0, or -1 with a Python exception set. */
typedef struct {
  uint32_t major, minor;
  void *previous_version;
  void (*unused[3])(void);
  int (*describe)(void *object, dl_tensor *out); /* may be NULL */
  int (*current_stream)(int32_t device_type, int32_t device_index, void **out_stream);
} dl_exchange;

#endif
