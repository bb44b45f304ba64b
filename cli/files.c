#include "files.h"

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
