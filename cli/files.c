#include "files.h"

#include "tensors.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct staged {
  char path[PATH_MAX],
      hidden[PATH_MAX]; /* `hidden` is empty for a device, which is written as it is */
  FILE *stream;
  struct staged *next;
} staged;

static _Atomic(staged *) files;

static void remove_staged(void) {
  for (const staged *file = files; file; file = file->next)
    if (*file->hidden) unlink(file->hidden);
}

static void end_by(int number) {
  remove_staged();
  signal(number, SIG_DFL);
  raise(number);
}

static void guard_exits(void) {
  static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  for (int i = 0; i < COUNT(endings); i++)
    if (signal(endings[i], end_by) == SIG_IGN) signal(endings[i], SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);
  atexit(remove_staged);
}

static sf_status cannot_write(const char *path, sf_error *err) {
  return fail(err, SF_ERR_IO, "cannot write %.1900s: %s", path, strerror(errno));
}

static void make_parents(char *path) {
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, 0777);
    *slash = '/';
  }
}

sf_status stage_file(const char *folder, const char *name, FILE **out_stream, const char **out_path,
                     sf_error *err) {
  static int serial;
  if (!files) guard_exits();
  staged *file = calloc(1, sizeof *file);
  if (!file) return out_of_memory(err);
  file->next = files;
  files = file;
  bool needs_slash = folder && folder[strlen(folder) - 1] != '/';
  errno = ENAMETOOLONG;
  if (snprintf(file->path, PATH_MAX, "%s%s%s", folder ? folder : "", needs_slash ? "/" : "",
               name) >= PATH_MAX - 40)
    return cannot_write(name, err);
  make_parents(file->path);
  struct stat about;
  const char *slash = strrchr(file->path, '/');
  if (stat(file->path, &about) || S_ISREG(about.st_mode))
    snprintf(file->hidden, PATH_MAX, "%.*s.shapefuse-%d-%d",
             slash ? (int)(slash + 1 - file->path) : 0, file->path, getpid(), serial++);
  *out_stream = file->stream = *file->hidden ? fopen(file->hidden, "wxe") : fopen(file->path, "we");
  *out_path = file->path;
  return file->stream ? SF_OK : cannot_write(file->path, err);
}

sf_status commit_files(sf_error *err) {
  for (staged *file = files; file; file = file->next) {
    if (fflush(file->stream) || ferror(file->stream) ||
        (*file->hidden && fsync(fileno(file->stream))) || fclose(file->stream))
      return cannot_write(file->path, err);
  }
  for (staged *file = files; file; file = file->next)
    if (*file->hidden && rename(file->hidden, file->path)) return cannot_write(file->path, err);
  return SF_OK;
}

void write_npy(FILE *to, const sf_tensor *tensor) {
  enum { PREFIX = 10, ALIGNMENT = 64 };
  char header[640];
  sf_kind kind = sf_dtype_kind(tensor->dtype);
  int bytes = sf_dtype_bytes(tensor->dtype);
  int length = sprintf(header, "{'descr': '%c%c%d', 'fortran_order': False, 'shape': (",
                       bytes == 1 ? '|' : '<', "buif"[__builtin_ctz(kind)], bytes);
  for (int axis = 0; axis < tensor->rank; axis++)
    length += sprintf(header + length, "%" PRId64 ", ", tensor->sizes[axis]);
  length += sprintf(header + length, "), }");
  int padded = (PREFIX + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT - PREFIX;
  fprintf(to, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, padded & 0xff, padded >> 8, padded - 1, header);
  if (element_count(tensor)) fwrite(tensor->data, (size_t)bytes, (size_t)element_count(tensor), to);
}

/* With the fewest digits that read back as the same value. */
static void write_real(FILE *to, double value, bool is_single) {
  char text[40];
  for (int digits = is_single ? 6 : 15; digits <= 17; digits++) {
    snprintf(text, sizeof text, "%.*g", digits, value);
    if ((is_single ? strtof(text, NULL) : strtod(text, NULL)) == value) break;
  }
  fputs(text, to);
}

void write_csv(FILE *to, const sf_tensor *tensor) {
  int64_t count = element_count(tensor), width = tensor->rank == 2 ? tensor->sizes[1] : 1;
  for (int64_t i = 0; i < count; i++) {
    if (tensor->dtype == SF_INT32)
      fprintf(to, "%" PRId32, ((const int32_t *)tensor->data)[i]);
    else
      write_real(to, real_at(tensor, i), tensor->dtype == SF_FLOAT32);
    fputc((i + 1) % width ? ',' : '\n', to);
  }
}
