/* A forked child can run and build, whatever the parent's threads were doing at the time. */
#include "base/text.h"
#include "support/sandbox.h"
#include "support/workload.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* Large enough for a kernel to use OpenMP's threads. */
enum { ROWS = 600, WIDTH = 300 };

static sf_program *program;

static void runs(void) {
  sf_error err;
  CHECK_OK(run_workload(program, ROWS, WIDTH, &err), err);
}

static void *run_on_thread(void *unused) { return runs(), unused; }

static void runs_and_forks(void) {
  runs();
  CHECK_CHILD(runs);
}

/* The parent's compiler waits until the child has come and gone. The child must build that kernel
 * itself, since the thread that was building it does not exist there. */
static void test_fork_during_a_build(sf_arena *arena) {
  const char *compiler = temporary_path("compiler"), *waiting = temporary_path("waiting");
  write_text(compiler,
             sf_format(arena,
                       "#!/bin/sh\n"
                       "if [ $PPID = %d ] && mkdir %s.once 2>/dev/null; then\n"
                       "  touch %s; while [ -e %s ]; do sleep 0.05; done\n"
                       "fi\n"
                       "exec cc \"$@\"\n",
                       getpid(), waiting, waiting, waiting),
             0700);
  setenv("SHAPEFUSE_CC", compiler, 1);
  pthread_t builder;
  if (!CHECK(!pthread_create(&builder, NULL, run_on_thread, NULL))) return;
  for (int waits = 0; !file_exists(waiting) && CHECK(waits < 6000); waits++) usleep(10000);
  sleep(1); /* for the builder's helpers to fall idle: the sanitizers' allocators ignore forks */
  CHECK_CHILD(runs);
  unlink(waiting);
  pthread_join(builder, NULL);
}

int main(void) {
  sf_arena arena = {0};
  sf_error err;
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path("cache"), 1);
  setenv("OMP_NUM_THREADS", "2", 1);
  if (!CHECK_OK(compile_workload(&program, &err), err)) return 1;
  test_fork_during_a_build(&arena);
  runs(); /* now this thread has a pool, which no child inherits */
  CHECK_CHILD(runs_and_forks);
  runs();
  sf_program_destroy(program);
  sf_arena_free(&arena);
  return check_status();
}
