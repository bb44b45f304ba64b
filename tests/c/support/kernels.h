/* kernels.h: building and running hand-written kernels in tests. Failures go to check.h. */
#ifndef SF_TEST_KERNELS_H
#define SF_TEST_KERNELS_H

#include "codegen/cache.h"

const sf_machine *cpu_machine(void);
/* Where NVRTC is present, its sources are also built for `archs`, a list such as "80,90". */
const sf_machine *emulated_machine(const char *archs);
/* NULL, with a note on standard output, where there is no GPU. */
const sf_machine *gpu_machine(void);

/* Puts the machine's prelude before the body. A failure gives NULL, on which find_kernel exits. */
sf_module *build_module(const sf_machine *machine, int lanes, const char *body);
sf_function *find_kernel(sf_module *module, const char *name);

/* The bytes, on the machine's device. Free them with sf_release. */
sf_tensor upload(const sf_machine *machine, const void *data, size_t bytes);
void download(const sf_machine *machine, void *data, const sf_tensor *tensor);

#endif
