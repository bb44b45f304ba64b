#include "base/spawn.h"

#include "base/heap.h"
#include "base/interrupt.h"
#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char **environment_with(char *tmpdir_setting) {
  size_t count = 0, kept = 0;
  while (environ && environ[count]) count++;
  char **copy = sf_heap_alloc((count + 2) * sizeof *copy);
  if (!copy) return NULL;
  copy[kept++] = tmpdir_setting;
  for (size_t i = 0; i < count; i++)
    if (strncmp(environ[i], "TMPDIR=", strlen("TMPDIR=")) != 0) copy[kept++] = environ[i];
  return copy;
}

/* Returns 0 or an errno. The child leads a new process group. */
static int start(char *const *arguments, const char *temporary, int output, pid_t *out_child) {
  char setting[PATH_MAX + 8];
  snprintf(setting, sizeof setting, "TMPDIR=%s", temporary);
  char **environment = environment_with(setting);
  if (!environment) return ENOMEM;
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  int failure = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (!failure) failure = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  if (!failure)
    failure = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (!failure)
    failure = posix_spawn(out_child, arguments[0], &actions, &attributes, arguments, environment);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  free(environment);
  return failure;
}

/* Waits briefly for output and logs it. Returns whether there was any. */
static bool collect(int pipe_end, int milliseconds, sf_spawned *out) {
  struct pollfd watched = {.fd = pipe_end, .events = POLLIN};
  if (poll(&watched, 1, milliseconds) <= 0) return false;
  char chunk[4096];
  ssize_t got = read(pipe_end, chunk, sizeof chunk);
  size_t logged = strlen(out->log);
  if (got > 0) snprintf(out->log + logged, sizeof out->log - logged, "%.*s", (int)got, chunk);
  if (got == 0) nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); /* it is about to exit */
  return got > 0;
}

/* The pipe's end is no proof of an exit: a fork elsewhere in the process may hold it open. */
static void supervise(pid_t child, int pipe_end, double deadline, sf_spawned *out) {
  int status = 0; /* stays so if the host ignores SIGCHLD; then the program's output must tell */
  while (!waitpid(child, &status, WNOHANG)) {
    bool is_late = sf_seconds() > deadline;
    if (is_late || sf_is_interrupted()) {
      kill(-child, SIGKILL);
      while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
      out->outcome = is_late ? SF_TIMED_OUT : SF_INTERRUPTED;
      return;
    }
    collect(pipe_end, 20, out);
  }
  collect(pipe_end, 0, out);
  out->outcome = status ? SF_FAILED : SF_SUCCEEDED;
}

void sf_spawn(char *const *arguments, const char *temporary, double seconds, sf_spawned *out) {
  *out = (sf_spawned){.outcome = SF_NOT_STARTED};
  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) {
    out->cause = errno;
    return;
  }
  pid_t child;
  out->cause = start(arguments, temporary, ends[1], &child);
  close(ends[1]);
  if (!out->cause) supervise(child, ends[0], sf_seconds() + seconds, out);
  close(ends[0]);
}
