#include "device/cuda/locate.h"

#include "base/process.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <unistd.h>

static void *open_under(const char *root, const char *folder, const char *file) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s/%s", root, folder, file);
  return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

/* The Python environments that this process comes from: NVIDIA's wheels would be there too. */
typedef struct {
  char roots[4][PATH_MAX / 4];
  int count;
} environments;

static void note_path(environments *found, const char *path) {
  const char *end = strstr(path, "-packages/");
  if (!end || found->count == SF_COUNT(found->roots)) return;
  char *root = found->roots[found->count];
  snprintf(root, sizeof *found->roots, "%.*s-packages", (int)(end - path), path);
  for (int i = 0; i < found->count; i++)
    if (!strcmp(found->roots[i], root)) return;
  found->count++;
}

static int note_library(struct dl_phdr_info *library, size_t size, void *found) {
  (void)size;
  note_path(found, library->dlpi_name);
  return 0;
}

/* The `shapefuse` command that pip installs loads no library of its environment, but is in its
 * bin folder. */
static void note_program(environments *found) {
  char path[PATH_MAX / 4] = {0}, pattern[PATH_MAX];
  char *name = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
  if (!name || strcmp(name, "/shapefuse") != 0) return;
  *name = '\0';
  snprintf(pattern, sizeof pattern, "%s/../lib/python3*/*-packages/nvidia", path);
  glob_t matches;
  if (glob(pattern, 0, NULL, &matches)) return;
  for (size_t i = 0; i < matches.gl_pathc; i++) note_path(found, matches.gl_pathv[i]);
  globfree(&matches);
}

static void *open_from_wheels(const char *file, const char *wheel, int major) {
  environments found = {0};
  dl_iterate_phdr(note_library, &found);
  note_program(&found);
  char folder[64];
  if (major > 12)
    snprintf(folder, sizeof folder, "nvidia/cu%d/lib", major);
  else
    snprintf(folder, sizeof folder, "nvidia/%s/lib", wheel);
  void *library = NULL;
  for (int i = 0; i < found.count && !library; i++)
    library = open_under(found.roots[i], folder, file);
  return library;
}

static void *open_from_toolkit(const char *file) {
  const char *roots[] = {sf_setting("CUDA_HOME"), sf_setting("CUDA_PATH"), "/usr/local/cuda"};
  void *library = NULL;
  for (int i = 0; i < SF_COUNT(roots) && !library; i++)
    if (roots[i]) library = open_under(roots[i], "lib64", file);
  return library;
}

void *sf_locate_cuda_library(const char *name, const char *wheel, int newest) {
  if (!newest) newest = SF_NEWEST_CUDA;
  void *library = NULL;
  char file[64];
  for (int major = newest; major >= SF_OLDEST_CUDA && !library; major--) {
    snprintf(file, sizeof file, "lib%s.so.%d", name, major);
    library = dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
  }
  for (int major = newest; major >= SF_OLDEST_CUDA && !library; major--) {
    snprintf(file, sizeof file, "lib%s.so.%d", name, major);
    library = open_from_wheels(file, wheel, major);
    if (!library) library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library) library = open_from_toolkit(file);
  }
  return library;
}
