/* named.h: the targets that a bundle is built for, such as "x86-64-v3" and "sm_90". */
#ifndef SF_NAMED_H
#define SF_NAMED_H

#include "device/backend.h"

/* A machine to build for, which need not be present. A CPU's also runs what was built. */
sf_status sf_open_named_machine(const char *name, const sf_machine **out_machine, sf_error *err);

/* sf_machine_open, whatever SHAPEFUSE_TARGET says. */
sf_status sf_open_real_machine(sf_device device, const sf_machine **out_machine, sf_error *err);

/* The targets whose kernels a real machine runs, from the best on; NULL after the last. */
const char *sf_target_name(const sf_machine *machine, int choice);

/* Also for a name that this build does not know. */
static inline sf_device_kind sf_target_kind(const char *name) {
  return strncmp(name, "sm_", 3) ? SF_DEVICE_CPU : SF_DEVICE_CUDA;
}

#endif
