#include "base/process.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int generation = 1;
static pthread_t forked_thread;

void sf_lock(void) { pthread_mutex_lock(&lock); }
void sf_unlock(void) { pthread_mutex_unlock(&lock); }
void sf_await(void) { pthread_cond_wait(&changed, &lock); }
void sf_announce(void) { pthread_cond_broadcast(&changed); }

static void enter_child(void) {
  generation++;
  forked_thread = pthread_self();
  pthread_cond_init(&changed, NULL); /* its waiters did not come along */
  sf_unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(sf_lock, sf_unlock, enter_child);
}

int sf_generation(void) { return generation; }

bool sf_thread_was_forked(void) {
  return generation > 1 && pthread_equal(forked_thread, pthread_self());
}

const char *sf_setting(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

sf_status sf_number_setting(const char *name, double otherwise, double *out_value, sf_error *err) {
  const char *text = sf_setting(name);
  char *end = NULL;
  *out_value = text ? strtod(text, &end) : otherwise;
  if (!text || (!*end && *out_value >= 0 && *out_value <= 1e9)) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID,
                 "%s is '%s'. Set it to a number from 0 to 1e9, or unset it to get %g.", name, text,
                 otherwise);
}

double sf_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int sf_core_count(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}
