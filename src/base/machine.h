/* machine.h: the figures of a device that schedules depend on. */
#ifndef SF_MACHINE_H
#define SF_MACHINE_H

#include "base/base.h"

typedef struct {
  sf_device device;         /* where tensors live: the CPU under SHAPEFUSE_TARGET=cuda-emulated */
  bool is_cuda;             /* takes CUDA schedules and source, on a GPU or emulated */
  int arch;                 /* CUDA: 90 for sm_90 */
  int processors;           /* CUDA: multiprocessors */
  int vector_bytes;         /* the widest load: 16 for CUDA */
  int max_cluster;          /* blocks in a cluster; 1 where there are none */
  int64_t shared_per_block; /* CUDA: bytes, with the opt-in */
  const char *name;         /* of a bundle's target; NULL for the device as it is */
} sf_machine;

#endif
