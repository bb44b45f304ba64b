#include "array.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static bool read_stream(int file, array *out) {
  size_t room = 0;
  for (;;) {
    if (out->file_bytes == room) {
      room = 2 * room + 65536;
      char *larger = realloc(out->file, room);
      if (!larger) return false;
      out->file = larger;
    }
    ssize_t count = read(file, out->file + out->file_bytes, room - out->file_bytes);
    if (count <= 0) return count == 0;
    out->file_bytes += (size_t)count;
  }
}

static bool map_or_read(int file, array *out) {
  struct stat about;
  if (fstat(file, &about)) return false;
  if (!S_ISREG(about.st_mode) || !about.st_size) return read_stream(file, out);
  void *mapping = mmap(NULL, (size_t)about.st_size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_NORESERVE, file, 0);
  if (mapping == MAP_FAILED) return read_stream(file, out);
  *out = (array){.file = mapping, .file_bytes = (size_t)about.st_size, .is_mapped = true};
  return true;
}

static bool has_suffix(const char *path, const char *suffix) {
  const char *dot = strrchr(path, '.');
  return dot && !strcasecmp(dot, suffix);
}

sf_status load_array(const char *path, const csv_options *options, array *out, bool *out_is_text,
                     sf_error *err) {
  int file = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
  bool is_read = file >= 0 && map_or_read(file, out);
  int cause = errno;
  if (file >= 0) close(file);
  if (!is_read) return fail(err, SF_ERR_IO, "cannot read %s: %s", path, strerror(cause));
  *out_is_text = false;
  if (is_npy(out->file, out->file_bytes) || has_suffix(path, ".npy"))
    return in_context(read_npy(out->file, out->file_bytes, out, err), path, err);
  if (has_suffix(path, ".fvecs"))
    return in_context(read_fvecs(out->file, out->file_bytes, out, err), path, err);
  *out_is_text = true;
  return in_context(read_csv(out->file, out->file_bytes, options, out, err), path, err);
}

void free_array(array *loaded) {
  if (loaded->is_mapped)
    munmap(loaded->file, loaded->file_bytes);
  else
    free(loaded->file);
  free(loaded->copy);
  free(loaded->notes);
  *loaded = (array){0};
}

void print_notes(const char *path, const array *loaded) {
  for (const char *line = loaded->notes, *end; line && (end = strchr(line, '\n')); line = end + 1)
    fprintf(stderr, "%s: %.*s\n", path, (int)(end - line), line);
}
