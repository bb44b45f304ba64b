#include "support/sandbox.h"

#include "base/file.h"
#include "base/text.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char root[] = "/tmp/shapefuse-test-XXXXXX";
static sf_arena paths;

static int remove_one(const char *path, const struct stat *about, int kind, struct FTW *place) {
  (void)about, (void)kind, (void)place;
  remove(path);
  return 0;
}

static void remove_root(void) { nftw(root, remove_one, 16, FTW_DEPTH | FTW_PHYS); }

const char *temporary_path(const char *name) {
  if (!paths.last) {
    if (!CHECK(mkdtemp(root) && !chmod(root, 0755))) exit(1);
    atexit(remove_root);
  }
  return sf_format(&paths, "%s/%s", root, name);
}

void write_text(const char *path, const char *text, mode_t mode) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
  CHECK(file >= 0 && sf_write_file(file, text, strlen(text)) && !close(file));
}

bool file_exists(const char *path) { return !access(path, F_OK); }

static void count_one(void *count, int folder, const char *name) {
  (void)folder, (void)name;
  ++*(int *)count;
}

int count_files(const char *folder) {
  int count = 0, opened = open(folder, O_RDONLY | O_DIRECTORY);
  if (!CHECK_THAT(opened >= 0, "there is no folder %s", folder)) return -1;
  sf_list_folder(opened, count_one, &count);
  close(opened);
  return count;
}

pid_t start_child(void (*body)(void)) {
  fflush(NULL);
  pid_t child = fork();
  if (child) return child;
  alarm(120);
  body();
  fflush(NULL);
  _exit(check_status());
}

int finish_child(pid_t child) {
  int status;
  return child > 0 && waitpid(child, &status, 0) == child ? status : -1;
}
