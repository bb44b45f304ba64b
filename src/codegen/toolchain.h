/* toolchain.h: what turns source into a machine's binary. */
#ifndef SF_TOOLCHAIN_H
#define SF_TOOLCHAIN_H

#include "device/backend.h"

typedef struct {
  /* Adds the options that shape a binary. Needs no compiler. */
  void (*describe)(sf_hasher *hasher);
  /* Adds which compiler it is. Fails if there is none. */
  sf_status (*identify)(const sf_machine *machine, sf_hasher *hasher, sf_error *err);
  sf_status (*build)(const sf_machine *machine, const char *source, sf_blob *out_binary,
                     sf_error *err);
} sf_toolchain;

extern const sf_toolchain sf_cpu_toolchain, sf_cuda_toolchain, sf_emulator_toolchain;

static inline const sf_toolchain *sf_toolchain_of(const sf_machine *machine) {
  if (machine->device.kind == SF_DEVICE_CUDA) return &sf_cuda_toolchain;
  return machine->is_cuda ? &sf_emulator_toolchain : &sf_cpu_toolchain;
}

#endif
