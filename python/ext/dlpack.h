/* dlpack.h: DLPack 1.x's table of functions, through which a Python tensor describes itself. */
#ifndef SF_PY_DLPACK_H
#define SF_PY_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1, DL_CUDA = 2 };

/* Room for a DLTensor, which sf_from_dlpack reads. */
typedef struct {
  uint64_t words[6];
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
