#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

bool sf_read_file(int file, sf_blob *out_blob) {
  struct stat about;
  if (fstat(file, &about)) return false;
  sf_blob blob = {sf_heap_alloc((size_t)about.st_size), 0};
  if (!blob.data) return errno = ENOMEM, false;
  while (blob.size < (size_t)about.st_size) {
    ssize_t got = read(file, blob.data + blob.size, (size_t)about.st_size - blob.size);
    if (got == 0) break;
    if (got > 0) blob.size += (size_t)got;
    if (got < 0 && errno != EINTR) return free(blob.data), false;
  }
  *out_blob = blob;
  return true;
}

bool sf_write_file(int file, const void *data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t put = write(file, (const char *)data + done, bytes - done);
    if (put > 0) done += (size_t)put;
    if (put < 0 && errno != EINTR) return false;
  }
  return true;
}

bool sf_make_folders(const char *path) {
  char partial[PATH_MAX];
  if (snprintf(partial, sizeof partial, "%s", path) >= PATH_MAX) return errno = ENAMETOOLONG, false;
  for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(partial, 0700); /* a failure that matters shows at the last step */
    *slash = '/';
  }
  return !mkdir(path, 0700) || errno == EEXIST;
}

void sf_list_folder(int folder, void (*visit)(void *context, int folder, const char *name),
                    void *context) {
  int own = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (own < 0) return;
  DIR *listing = fdopendir(own);
  if (!listing) {
    close(own);
    return;
  }
  for (const struct dirent *entry; (entry = readdir(listing));)
    if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
      visit(context, folder, entry->d_name);
  closedir(listing);
}
