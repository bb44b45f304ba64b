/* The k-means kernels build for each family of GPU, including the paths that no emulator runs. */
#include "check.h"
#include "codegen/cuda/nvrtc.h"
#include "kmeans/source.h"

#include <stdio.h>
#include <stdlib.h>

enum { SKIPPED = 77, BANDED_DIMS = 24 };

#define GPU(version)                                                                               \
  { .device.kind = SF_DEVICE_CUDA, .is_cuda = true, .arch = (version) }

static const struct {
  sf_machine machine;
  km_module module;
  sf_dtype dtype;
  int dims;
  const char *instruction;
} cases[] = {
    {GPU(90), KM_ASSIGN, SF_FLOAT16, 100, "wgmma.mma_async"},
    {GPU(90), KM_ASSIGN, SF_FLOAT32, 768, "wgmma.mma_async"},
    {GPU(80), KM_ASSIGN, SF_BFLOAT16, 768, "mma.sync.aligned"},
    {GPU(75), KM_ASSIGN, SF_BFLOAT16, 100, "kmeans_plain"},
    {GPU(75), KM_CORE, SF_BFLOAT16, 100, "sum_moves"},
    {GPU(75), KM_ONCHIP, SF_FLOAT16, 20, "iterate"},
    {GPU(75), KM_MEASURE, SF_FLOAT32, 20, "seed_try"},
    {GPU(90), KM_CORE, SF_FLOAT32, BANDED_DIMS, "BANDED 1"},
    {GPU(90), KM_RANGE, SF_FLOAT32, BANDED_DIMS, "choose_bands"},
};

int main(void) {
  const sf_nvrtc *nvrtc = NULL;
  sf_error err;
  if (sf_nvrtc_open(0, &nvrtc, &err) != SF_OK) return puts(err.message), SKIPPED;
  for (int i = 0; i < SF_COUNT(cases); i++) {
    km_class class = {.dtype = (int)cases[i].dtype,
                      .dims = cases[i].dims,
                      .alignment = 8,
                      .centroid_alignment = 8,
                      .centred = true,
                      .banded = cases[i].dims == BANDED_DIMS,
                      .tile = 256};
    km_kernels *kernels = NULL;
    if (!CHECK_OK(sf_km_find_kernels(&cases[i].machine, &class, &kernels, &err), err)) continue;
    sf_arena arena = {0};
    sf_blob image = {0};
    const char *source = sf_km_source(&arena, kernels, cases[i].module);
    CHECK(strstr(source, cases[i].instruction));
    CHECK_OK(sf_nvrtc_build(nvrtc, cases[i].machine.arch, source, &image, &err), err);
    free(image.data);
    sf_arena_free(&arena);
  }
  return check_status();
}
