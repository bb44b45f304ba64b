#include "support/kernels.h"

#include "check.h"
#include "codegen/cuda/nvrtc.h"
#include "codegen/prelude.h"
#include "shapefuse/memory.h"

#include <stdio.h>
#include <stdlib.h>

static const sf_machine *open_on_cpu(const char *target) {
  const sf_machine *machine = NULL;
  sf_error err;
  setenv("SHAPEFUSE_TARGET", target, 1);
  CHECK_OK(sf_machine_open((sf_device){SF_DEVICE_CPU, 0}, &machine, &err), err);
  unsetenv("SHAPEFUSE_TARGET");
  return machine;
}

const sf_machine *cpu_machine(void) { return open_on_cpu("auto"); }

const sf_machine *emulated_machine(const char *archs) {
  const sf_nvrtc *nvrtc;
  bool can_check = !*archs || sf_nvrtc_open(0, &nvrtc, NULL) == SF_OK;
  if (!can_check) printf("skipped, for want of NVRTC: builds for %s\n", archs);
  setenv("SHAPEFUSE_CHECK_ARCHS", can_check ? archs : "", 1);
  return open_on_cpu("cuda-emulated");
}

const sf_machine *gpu_machine(void) {
  const sf_machine *machine;
  sf_error err;
  if (sf_machine_open((sf_device){SF_DEVICE_CUDA, 0}, &machine, &err) == SF_OK) return machine;
  printf("skipped on a GPU: %s\n", err.message);
  return NULL;
}

sf_module *build_module(const sf_machine *machine, int lanes, const char *body) {
  sf_arena arena = {0};
  sf_text text = {.arena = &arena};
  if (machine->is_cuda)
    sf_add_cuda_prelude(&text);
  else
    sf_add_cpu_prelude(&text, lanes);
  sf_text_add(&text, "%s", body);
  const char *source = sf_text_string(&text);
  sf_module *module;
  sf_error err;
  bool built = CHECK_OK(sf_cache_modules(machine, 1, &source, &module, &err), err);
  sf_arena_free(&arena);
  return built ? module : NULL;
}

sf_function *find_kernel(sf_module *module, const char *name) {
  sf_function *function;
  sf_error err;
  if (!module || !CHECK_OK(sf_module_function(module, name, &function, &err), err)) exit(1);
  return function;
}

sf_tensor upload(const sf_machine *machine, const void *data, size_t bytes) {
  sf_tensor tensor = {.dtype = SF_UINT8, .device = machine->device, .rank = 1, .sizes = {bytes}};
  sf_error err;
  if (!CHECK_OK(sf_allocate(&tensor, NULL, &err), err)) exit(1);
  CHECK_OK(sf_read_memory(machine, NULL, tensor.data, data, bytes, &err), err);
  return tensor;
}

void download(const sf_machine *machine, void *data, const sf_tensor *tensor) {
  sf_error err;
  CHECK_OK(sf_read_memory(machine, NULL, data, tensor->data, tensor->sizes[0], &err), err);
}
