/* dlpack.h: what the extension needs of DLPack 1.x's binary interface. */
#ifndef SF_PY_DLPACK_H
#define SF_PY_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1, DL_CUDA = 2 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 }; /* flags */

/* Room for a DLTensor, which sf_from_dlpack reads. */
typedef struct {
  uint64_t words[6];
} dl_tensor;

struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  dl_tensor tensor;
};

/* The functions through which a Python tensor describes itself. Each returns 0, or -1 with a
 * Python exception set. */
typedef struct {
  uint32_t major, minor;
  void *previous_version;
  void (*unused[3])(void);
  int (*describe)(void *object, dl_tensor *out); /* may be NULL */
  int (*current_stream)(int32_t device_type, int32_t device_index, void **out_stream);
} dl_exchange;

#endif
