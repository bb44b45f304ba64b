#include "device/cpu/loader.h"

#include "base/process.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

/* Read once: in a virtual machine each cpuid is a trap. */
void sf_identify_processor(const sf_target *target, sf_hasher *hasher) {
  static uint64_t features[5][4];
  sf_lock();
  if (!features[0][0]) {
#if defined(__x86_64__)
    static const unsigned leaves[5][2] = {{1, 0}, {7, 0}, {7, 1}, {13, 0}, {0x80000001, 0}};
    for (int i = 0; i < SF_COUNT(leaves); i++) {
      unsigned words[4] = {0};
      __get_cpuid_count(leaves[i][0], leaves[i][1], &words[0], &words[1], &words[2], &words[3]);
      for (int k = 0; k < 4; k++) features[i][k] = words[k];
    }
    features[0][1] = features[4][1] = 0; /* these differ from core to core */
#else
    features[0][0] = getauxval(AT_HWCAP);
    features[0][1] = getauxval(AT_HWCAP2);
#endif
  }
  sf_unlock();
  sf_hasher_add(hasher, &target->machine.is_cuda, sizeof(bool));
  sf_hasher_add(hasher, features, sizeof features);
}

/* dlopen takes a path that it has seen for the same library, and descriptors are reused. So each
 * load spells its path differently: a serial number in binary, with "./" for 1 and "/" for 0. */
static void unique_path(int file, char path[static 192]) {
  static _Atomic uint64_t loads;
  char *end = stpcpy(path, "/proc/self/fd/");
  for (uint64_t serial = ++loads; serial; serial /= 2) end = stpcpy(end, serial % 2 ? "./" : "/");
  snprintf(end, 16, "%d", file);
}

/* Loads from memory: the bytes that were verified are the ones that run, whatever happens to the
 * disk, and a file system mounted noexec is no obstacle. */
sf_status sf_load_native(const sf_target *target, sf_blob binary, void **out_handle,
                         sf_error *err) {
  (void)target;
  int file = memfd_create("shapefuse-kernel", MFD_CLOEXEC);
  if (file < 0 || !sf_write_file(file, binary.data, binary.size)) {
    int cause = errno;
    if (file >= 0) close(file);
    return sf_fail(err, SF_ERR_IO,
                   "cannot hold a kernel in memory: %s. Check the limits on memory and open files.",
                   strerror(cause));
  }
  char path[192];
  unique_path(file, path);
  *out_handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  close(file);
  if (*out_handle) return SF_OK;
  return sf_fail(err, SF_ERR_TOOLCHAIN,
                 "cannot load a built kernel: %s. Check that /proc is mounted and that the C "
                 "compiler builds for this machine.",
                 dlerror());
}

sf_status sf_find_native(const sf_module *module, sf_function *function, sf_error *err) {
  function->handle = dlsym(module->handle, function->name);
  if (function->handle) return SF_OK;
  return sf_fail(err, SF_ERR_INTERNAL, "a built module has no kernel '%s'", function->name);
}
