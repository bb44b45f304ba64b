#include "codegen/cuda/nvrtc.h"

#include "base/interrupt.h"
#include "base/process.h"
#include "base/symbols.h"
#include "device/cuda/driver.h"
#include "device/cuda/locate.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define NVRTC_FUNCTIONS(X)                                                                         \
  X(int, nvrtcVersion, (int *major, int *minor))                                                   \
  X(const char *, nvrtcGetErrorString, (int result))                                               \
  X(int, nvrtcGetNumSupportedArchs, (int *count))                                                  \
  X(int, nvrtcGetSupportedArchs, (int *archs))                                                     \
  X(int, nvrtcCreateProgram,                                                                       \
    (void **program, const char *source, const char *name, int header_count,                       \
     const char *const *headers, const char *const *header_names))                                 \
  X(int, nvrtcDestroyProgram, (void **program))                                                    \
  X(int, nvrtcCompileProgram, (void *program, int count, const char *const *options))              \
  X(int, nvrtcGetProgramLogSize, (void *program, size_t *size))                                    \
  X(int, nvrtcGetProgramLog, (void *program, char *log))                                           \
  X(int, nvrtcGetCUBINSize, (void *program, size_t *size))                                         \
  X(int, nvrtcGetCUBIN, (void *program, char *cubin))                                              \
  X(int, nvrtcGetPTXSize, (void *program, size_t *size))                                           \
  X(int, nvrtcGetPTX, (void *program, char *ptx))

enum { MOST_ARCHS = 128 };

struct sf_nvrtc {
  struct {
    NVRTC_FUNCTIONS(SF_SYMBOL_FIELD)
  } api;
  int (*set_flow_callback)(void *program, int (*callback)(void *, void *), void *payload);
  void *library;
  int version;        /* 1204 for 12.4 */
  int64_t file_bytes; /* tells patch releases apart */
  int archs[MOST_ARCHS], arch_count;
  char description[PATH_MAX + 32];
  sf_nvrtc *next;
};

static void *open_library(const char *path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }

static sf_status find_library(int driver_major, void **out_library, sf_error *err) {
  const char *chosen = sf_setting("SHAPEFUSE_NVRTC");
  int newest = driver_major ? driver_major : SF_NEWEST_CUDA;
  *out_library =
      chosen ? open_library(chosen) : sf_locate_cuda_library("nvrtc", "cuda_nvrtc", newest);
  if (*out_library) return SF_OK;
  if (chosen)
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "NVRTC, which builds GPU kernels, did not open from SHAPEFUSE_NVRTC: %s. Set "
                   "that to the path of libnvrtc.so, or unset it.",
                   dlerror());
  return sf_fail(err, SF_ERR_TOOLCHAIN,
                 "NVRTC, which builds GPU kernels, was not found (libnvrtc.so, CUDA %d to %d). "
                 "Install a CUDA build of PyTorch, the package nvidia-cuda-nvrtc or the CUDA "
                 "toolkit, or set SHAPEFUSE_NVRTC to the library's path.",
                 SF_OLDEST_CUDA, newest);
}

static sf_status examine(sf_nvrtc *nvrtc, sf_error *err) {
  const char *missing =
      sf_bind_symbols(nvrtc->library, NVRTC_FUNCTIONS(SF_SYMBOL_NAME), &nvrtc->api);
  if (missing)
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "the NVRTC library lacks %s. Set SHAPEFUSE_NVRTC to one from CUDA %d or later.",
                   missing, SF_OLDEST_CUDA);
  *(void **)&nvrtc->set_flow_callback = dlsym(nvrtc->library, "nvrtcSetFlowCallback"); /* 12.8 */
  int major = 0, minor = 0, count = 0;
  nvrtc->api.nvrtcVersion(&major, &minor);
  nvrtc->version = 100 * major + minor;
  nvrtc->api.nvrtcGetNumSupportedArchs(&count);
  if (count <= MOST_ARCHS && !nvrtc->api.nvrtcGetSupportedArchs(nvrtc->archs))
    nvrtc->arch_count = count;

  Dl_info where;
  const char *file = dladdr((void *)nvrtc->api.nvrtcVersion, &where) ? where.dli_fname : "";
  struct stat about;
  if (!stat(file, &about)) nvrtc->file_bytes = about.st_size;
  snprintf(nvrtc->description, sizeof nvrtc->description, "%d.%d, %s", major, minor, file);
  /* NVRTC asks for its other half by bare name, which finds a wheel's copy only once loaded. */
  const char *slash = strrchr(file, '/');
  char builtins[PATH_MAX];
  snprintf(builtins, sizeof builtins, "%.*slibnvrtc-builtins.so.%d.%d",
           slash ? (int)(slash + 1 - file) : 0, file, major, minor);
  open_library(builtins);
  return SF_OK;
}

sf_status sf_nvrtc_open(int driver_major, const sf_nvrtc **out_nvrtc, sf_error *err) {
  static sf_nvrtc *opened;
  void *library;
  SF_TRY(find_library(driver_major, &library, err));
  sf_lock();
  sf_nvrtc *nvrtc = opened;
  sf_unlock();
  while (nvrtc && nvrtc->library != library) nvrtc = nvrtc->next;
  if (!nvrtc) {
    nvrtc = sf_heap_alloc(sizeof *nvrtc);
    if (!nvrtc) return sf_out_of_memory(err);
    nvrtc->library = library;
    sf_status status = examine(nvrtc, err);
    if (status != SF_OK) return free(nvrtc), status;
    sf_lock();
    nvrtc->next = opened;
    opened = nvrtc;
    sf_unlock();
  }
  *out_nvrtc = nvrtc;
  return SF_OK;
}

const char *sf_nvrtc_description(const sf_nvrtc *nvrtc) { return nvrtc->description; }

typedef struct {
  const char *items[8];
  int count;
  bool makes_ptx;
  char architecture[32];
} option_list;

static void choose_options(const sf_nvrtc *nvrtc, int arch, option_list *options) {
  int known = 0;
  for (int i = 0; i < nvrtc->arch_count; i++)
    if (nvrtc->archs[i] <= arch && nvrtc->archs[i] > known) known = nvrtc->archs[i];
  *options = (option_list){{options->architecture, "--fmad=false", "--std=c++17",
                            "--device-as-default-execution-space", "--disable-warnings"},
                           .count = 5,
                           .makes_ptx = known && known != arch};
  if (options->makes_ptx)
    snprintf(options->architecture, sizeof options->architecture, "-arch=compute_%d", known);
  else
    snprintf(options->architecture, sizeof options->architecture, "-arch=sm_%d%s", arch,
             arch == 90 ? "a" : "");
  if (nvrtc->version >= 1204) options->items[options->count++] = "--minimal";
  if (nvrtc->version >= 1300) options->items[options->count++] = "--no-cache"; /* we have one */
}

void sf_nvrtc_identify(const sf_nvrtc *nvrtc, int arch, sf_hasher *hasher) {
  option_list options;
  choose_options(nvrtc, arch, &options);
  for (int i = 0; i < options.count; i++) sf_hasher_add_string(hasher, options.items[i]);
  const int64_t release[] = {nvrtc->version, nvrtc->file_bytes};
  sf_hasher_add(hasher, release, sizeof release);
}

/* Reads one of a program's outputs. Its data is NULL on failure. */
static sf_blob fetch(void *program, int (*measure)(void *, size_t *), int (*get)(void *, char *)) {
  sf_blob blob = {0};
  if (!measure(program, &blob.size)) blob.data = sf_heap_alloc(blob.size + 1);
  if (blob.data && get(program, blob.data)) return free(blob.data), (sf_blob){0};
  return blob;
}

static int should_cancel(void *payload, void *reserved) {
  (void)payload, (void)reserved;
  return sf_is_interrupted();
}

sf_status sf_nvrtc_build(const sf_nvrtc *nvrtc, int arch, const char *source, sf_blob *out_binary,
                         sf_error *err) {
  option_list options;
  choose_options(nvrtc, arch, &options);
  void *program;
  if (nvrtc->api.nvrtcCreateProgram(&program, source, "kernel.cu", 0, NULL, NULL))
    return sf_out_of_memory(err);
  sf_status status = SF_OK;
  if (nvrtc->set_flow_callback) nvrtc->set_flow_callback(program, should_cancel, NULL);
  int result = nvrtc->api.nvrtcCompileProgram(program, options.count, options.items);
  if (sf_is_interrupted()) {
    status = sf_interrupted(err);
  } else if (result) {
    sf_blob log = fetch(program, nvrtc->api.nvrtcGetProgramLogSize, nvrtc->api.nvrtcGetProgramLog);
    status = sf_fail(err, SF_ERR_TOOLCHAIN,
                     "NVRTC %s failed on a kernel for sm_%d: %s. Its log:\n%s", nvrtc->description,
                     arch, nvrtc->api.nvrtcGetErrorString(result), log.data ? log.data : "");
    free(log.data);
  } else {
    *out_binary = options.makes_ptx
                      ? fetch(program, nvrtc->api.nvrtcGetPTXSize, nvrtc->api.nvrtcGetPTX)
                      : fetch(program, nvrtc->api.nvrtcGetCUBINSize, nvrtc->api.nvrtcGetCUBIN);
    if (!out_binary->data) status = sf_out_of_memory(err);
  }
  nvrtc->api.nvrtcDestroyProgram(&program);
  return status;
}

/* A named target needs no driver here, and then any NVRTC will do. */
static sf_status open_for_driver(const sf_machine *machine, const sf_nvrtc **out_nvrtc,
                                 sf_error *err) {
  int version = 0, gpu_count = 0;
  if (machine->name)
    sf_driver_version(&version, &gpu_count, NULL);
  else
    SF_TRY(sf_driver_version(&version, &gpu_count, err));
  return sf_nvrtc_open(version / 1000, out_nvrtc, err);
}

static void describe(sf_hasher *hasher) { sf_hasher_add_string(hasher, "nvrtc"); }

static sf_status identify(const sf_machine *machine, sf_hasher *hasher, sf_error *err) {
  const sf_nvrtc *nvrtc;
  SF_TRY(open_for_driver(machine, &nvrtc, err));
  sf_nvrtc_identify(nvrtc, machine->arch, hasher);
  return SF_OK;
}

static sf_status build(const sf_machine *machine, const char *source, sf_blob *out_binary,
                       sf_error *err) {
  const sf_nvrtc *nvrtc;
  SF_TRY(open_for_driver(machine, &nvrtc, err));
  return sf_nvrtc_build(nvrtc, machine->arch, source, out_binary, err);
}

const sf_toolchain sf_cuda_toolchain = {describe, identify, build};
