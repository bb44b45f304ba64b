#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct staged {
  char path[PATH_MAX];
  char target[PATH_MAX]; /* where the path leads, if it is a link */
  char hidden[PATH_MAX]; /* empty for a device, which is written as it is */
  bool is_new;
  FILE *stream;
  struct staged *next;
} staged;

static _Atomic(staged *) files;

typedef struct input {
  const char *path;
  struct stat about;
  struct input *next;
} input;

static input *inputs;

sf_status protect_file(const char *path, sf_error *err) {
  input found = {.path = path, .next = inputs};
  if (strcmp(path, "-") ? stat(path, &found.about) : fstat(STDIN_FILENO, &found.about))
    return SF_OK;
  input *kept = malloc(sizeof *kept);
  if (!kept) return out_of_memory(err);
  *kept = found;
  inputs = kept;
  return SF_OK;
}

static void remove_staged(void) {
  for (const staged *file = files; file; file = file->next)
    if (*file->hidden) unlink(file->hidden);
}

static void end_by(int number) {
  remove_staged();
  signal(number, SIG_DFL);
  raise(number);
}

static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};

static void guard_exits(void) {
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

/* `about` describes the file that is there already. */
static sf_status check_replaceable(const staged *file, const struct stat *about, sf_error *err) {
  for (const input *each = inputs; each; each = each->next)
    if (each->about.st_dev == about->st_dev && each->about.st_ino == about->st_ino)
      return fail(err, SF_ERR_INVALID,
                  "the output %.900s would overwrite the input %.900s. Write elsewhere with -o.",
                  file->path, each->path);
  for (const staged *other = file->next; other; other = other->next)
    if (!strcmp(other->target, file->target))
      return fail(err, SF_ERR_INVALID,
                  "the outputs %.900s and %.900s are links to one file. Write elsewhere with -o.",
                  other->path, file->path);
  return SF_OK;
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
  file->is_new = stat(file->path, &about) != 0;
  if (file->is_new || !realpath(file->path, file->target))
    memcpy(file->target, file->path, PATH_MAX);
  if (!file->is_new && S_ISREG(about.st_mode)) TRY(check_replaceable(file, &about, err));
  const char *slash = strrchr(file->target, '/');
  if (file->is_new || S_ISREG(about.st_mode))
    snprintf(file->hidden, PATH_MAX, "%.*s.shapefuse-%d-%d",
             slash ? (int)(slash + 1 - file->target) : 0, file->target, getpid(), serial++);
  *out_stream = file->stream = *file->hidden ? fopen(file->hidden, "wxe") : fopen(file->path, "we");
  *out_path = file->path;
  if (!file->stream) return cannot_write(file->path, err);
  if (*file->hidden && !file->is_new) fchmod(fileno(file->stream), about.st_mode & 0777);
  return SF_OK;
}

/* An earlier file takes the hidden name, from where it can come back. */
static bool exchange(const staged *file) {
  return !file->is_new &&
         !renameat2(AT_FDCWD, file->hidden, AT_FDCWD, file->target, RENAME_EXCHANGE);
}

static sf_status give_names(sf_error *err) {
  const staged *file = files;
  while (file && (!*file->hidden || exchange(file) || !rename(file->hidden, file->target)))
    file = file->next;
  if (!file) return SF_OK;
  sf_status status = cannot_write(file->path, err);
  for (const staged *done = files; done != file; done = done->next)
    if (done->is_new)
      unlink(done->target);
    else if (*done->hidden)
      exchange(done);
  return status;
}

sf_status commit_files(sf_error *err) {
  for (staged *file = files; file; file = file->next) {
    if (fflush(file->stream) || ferror(file->stream) ||
        (*file->hidden && fsync(fileno(file->stream))) || fclose(file->stream))
      return cannot_write(file->path, err);
  }
  /* The command is as good as done, and ending it now would leave half of the names. */
  for (int i = 0; files && i < COUNT(endings); i++) signal(endings[i], SIG_IGN);
  return give_names(err);
}
