/* diagnose.c: trying out each thing that the library takes from the machine. */
#include "shapefuse/system.h"

#include "base/process.h"
#include "codegen/cpu/compiler.h"
#include "codegen/cuda/nvrtc.h"
#include "device/cpu/loader.h"
#include "device/cuda/driver.h"
#include "device/gemm.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

const char *sf_version(void) { return SF_VERSION_TEXT; }

/* Each examiner leaves its finding, good or bad, in the message. */
#define found(finding, ...) sf_fail(finding, SF_OK, __VA_ARGS__)

static sf_status examine_compiler(sf_error *finding) {
  char path[PATH_MAX];
  sf_blob image;
  void *handle;
  SF_TRY(sf_find_compiler(path, finding));
  SF_TRY(sf_compile_c("-O2", "int probe(int x) { return x + 1; }\n", &image, finding));
  sf_status status = sf_load_native(sf_cpu(), image, &handle, finding);
  free(image.data);
  return status == SF_OK ? found(finding, "%s", path) : status;
}

static sf_status examine_threads(sf_error *finding) {
  if (sf_cpu_threads() == 1 && sf_core_count() > 1 && !sf_setting("OMP_NUM_THREADS"))
    return sf_fail(finding, SF_ERR_TOOLCHAIN,
                   "kernels run on 1 of %d cores. Install an OpenMP runtime (libgomp or libomp).",
                   sf_core_count());
  return found(finding, "%d, on %d cores with %d-bit vectors", sf_cpu_threads(), sf_core_count(),
               8 * sf_cpu()->machine.vector_bytes);
}

static sf_status examine_driver(sf_error *finding) {
  int version, count;
  const sf_target *first;
  SF_TRY(sf_driver_version(&version, &count, finding));
  SF_TRY(sf_open_cuda(0, &first, finding));
  return found(finding, "CUDA %d.%d with %d GPU%s; cuda:0 is %s (sm_%d)", version / 1000,
               version % 1000 / 10, count, count == 1 ? "" : "s", sf_gpu_name(first),
               first->machine.arch);
}

static sf_status examine_nvrtc(sf_error *finding) {
  int version = 0, count;
  const sf_target *first;
  const sf_nvrtc *nvrtc;
  sf_blob image;
  sf_driver_version(&version, &count, NULL);
  int arch = sf_open_cuda(0, &first, NULL) == SF_OK ? first->machine.arch : 80;
  SF_TRY(sf_nvrtc_open(version / 1000, &nvrtc, finding));
  SF_TRY(sf_nvrtc_build(nvrtc, arch, "__global__ void probe(int *x) { ++*x; }\n", &image, finding));
  free(image.data);
  return found(finding, "%s", sf_nvrtc_description(nvrtc));
}

static sf_status examine_cache(sf_error *finding) {
  sf_cache_info cache;
  SF_TRY(sf_cache_describe(&cache, finding));
  if (access(cache.folder, W_OK) && errno != ENOENT)
    return sf_fail(finding, SF_ERR_IO,
                   "%s is not writable, so kernels are built again in every process. Set "
                   "SHAPEFUSE_CACHE_DIR to another folder.",
                   cache.folder);
  return found(finding, "%s, with %" PRId64 " kernels", cache.folder, cache.entries);
}

static sf_status describe_matmul(const char *file, const char *remedy, sf_error *finding) {
  if (file) return found(finding, "%s", file);
  return sf_fail(finding, SF_ERR_TOOLCHAIN,
                 "none is in use, so matmul in C and .sf programs runs on a slower generated "
                 "kernel. %s",
                 remedy);
}

static sf_status examine_cblas(sf_error *finding) {
  const char *file;
  SF_TRY(sf_cblas_open(&file, finding));
  return describe_matmul(file, "Install OpenBLAS, or set SHAPEFUSE_BLAS to a library.", finding);
}

static sf_status examine_cublas(sf_error *finding) {
  const char *file;
  SF_TRY(sf_cublas_open(&file, finding));
  return describe_matmul(file, "Install nvidia-cublas, or set SHAPEFUSE_CUBLASLT to the library.",
                         finding);
}

static const struct {
  const char *name;
  sf_status (*examine)(sf_error *finding);
} parts[SF_PART_COUNT] = {
    [SF_PART_COMPILER] = {"C compiler", examine_compiler},
    [SF_PART_THREADS] = {"CPU threads", examine_threads},
    [SF_PART_CBLAS] = {"CBLAS", examine_cblas},
    [SF_PART_DRIVER] = {"CUDA driver", examine_driver},
    [SF_PART_NVRTC] = {"NVRTC", examine_nvrtc},
    [SF_PART_CUBLAS] = {"cuBLASLt", examine_cublas},
    [SF_PART_CACHE] = {"kernel cache", examine_cache},
};

void sf_diagnose(sf_part part, sf_diagnosis *out_diagnosis) {
  *out_diagnosis = (sf_diagnosis){.name = "unknown", .detail = "there is no such part"};
  if ((unsigned)part >= SF_PART_COUNT) return;
  sf_error finding = {0};
  _Static_assert(sizeof finding.message == sizeof out_diagnosis->detail, "one holds the other");
  out_diagnosis->name = parts[part].name;
  out_diagnosis->usable = parts[part].examine(&finding) == SF_OK;
  memcpy(out_diagnosis->detail, finding.message, sizeof finding.message);
}
