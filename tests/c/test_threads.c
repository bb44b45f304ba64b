/* Many threads on one program, and on programs of their own, from a cold cache. */
#include "base/base.h"
#include "support/sandbox.h"
#include "support/workload.h"

#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 8, ROUNDS = 20 };

static const int shapes[][2] = {{3, 5}, {0, 4}, {7, 64}, {40, 1}};
static sf_program *common;
static pthread_barrier_t start;

static void *work(void *data) {
  int number = *(const int *)data;
  sf_program *program = common;
  sf_error err;
  pthread_barrier_wait(&start);
  if (number % 4 == 3 && !CHECK_OK(compile_workload(&program, &err), err)) return NULL;
  for (int round = 0; round < ROUNDS; round++) {
    const int *shape = shapes[(number / 2 + round) % SF_COUNT(shapes)];
    CHECK_OK(run_workload(program, shape[0], shape[1], &err), err);
    sf_datum results[2];
    CHECK_FAILS(sf_run(program, NULL, 1, &INTEGER(3), results, &err), err, SF_ERR_DTYPE, "'x'");
  }
  if (program != common) sf_program_destroy(program);
  return NULL;
}

static void test_target(const char *target) {
  setenv("SHAPEFUSE_TARGET", target, 1);
  sf_error err;
  if (!CHECK_OK(compile_workload(&common, &err), err)) return;
  pthread_t threads[THREADS];
  int numbers[THREADS];
  for (int i = 0; i < THREADS; i++) {
    numbers[i] = i;
    if (!CHECK(!pthread_create(&threads[i], NULL, work, &numbers[i]))) exit(1);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  sf_program_destroy(common);
}

int main(void) {
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path("cache"), 1);
  setenv("OMP_NUM_THREADS", "1", 1); /* ThreadSanitizer cannot see OpenMP's barriers */
  pthread_barrier_init(&start, NULL, THREADS);
  test_target("auto");
#ifndef __SANITIZE_THREAD__ /* nor follow the emulator's fibers */
  test_target("cuda-emulated");
#endif
  /* No kernel was built twice. */
  sf_cache_info cache;
  CHECK(sf_cache_describe(&cache, NULL) == SF_OK && sf_get_stats().builds == cache.entries);
  CHECK(sf_get_stats().cache_hits == 0);
  return check_status();
}
