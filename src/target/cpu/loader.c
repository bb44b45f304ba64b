#include "target/cpu/compiler.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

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
sf_status sf_load_native(const sf_target *target, sf_blob image, void **out_handle, sf_error *err) {
  (void)target;
  int file = memfd_create("shapefuse-kernel", MFD_CLOEXEC);
  if (file < 0 || !sf_write_file(file, image.data, image.size)) {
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
