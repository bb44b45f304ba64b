/* The CPU target: kernels from the system's compiler, on the OpenMP threads of the process. */
#include "base/process.h"
#include "base/symbols.h"
#include "device/cpu/loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#define OPENMP_FUNCTIONS(X)                                                                        \
  X(void, GOMP_parallel, (void (*body)(void *), void *data, unsigned threads, unsigned flags))     \
  X(int, omp_get_max_threads, (void))                                                              \
  X(int, omp_get_num_threads, (void))                                                              \
  X(int, omp_get_thread_num, (void))

static struct { OPENMP_FUNCTIONS(SF_SYMBOL_FIELD) } openmp;

static bool has_openmp;
static pthread_key_t scratch_key;
static sf_target cpu;

typedef void kernel(const void *params, int64_t first_block, int64_t end_block, void *scratch);

typedef struct {
  kernel *run;
  const sf_launch *launch;
  int threads;
  atomic_bool starved;
} job;

/* A thread's scratch is a header of one cache line, which holds its size, and then the bytes. */
enum { SCRATCH_HEADER = 64 };

static void *thread_scratch(size_t bytes) {
  size_t *held = pthread_getspecific(scratch_key);
  if (held && *held >= bytes) return (char *)held + SCRATCH_HEADER;
  size_t *larger = bytes < SIZE_MAX / 2 ? sf_heap_alloc_bulk(SCRATCH_HEADER + bytes) : NULL;
  if (!larger || pthread_setspecific(scratch_key, larger)) return free(larger), NULL;
  free(held);
  *larger = bytes;
  return (char *)larger + SCRATCH_HEADER;
}

static void run_blocks(job *work, int64_t first, int64_t end) {
  size_t bytes = work->launch->shared_bytes;
  void *scratch = bytes ? thread_scratch(bytes) : NULL;
  if (bytes && !scratch)
    work->starved = true;
  else
    work->run(work->launch->params, first, end, scratch);
}

static void run_share(void *data) {
  job *work = data;
  int64_t thread = openmp.omp_get_thread_num();
  int64_t threads = sf_min(work->threads, openmp.omp_get_num_threads());
  if (thread >= threads) return;
  int64_t each = work->launch->blocks / threads, extra = work->launch->blocks % threads;
  int64_t first = thread * each + sf_min(thread, extra);
  run_blocks(work, first, first + each + (thread < extra));
}

static sf_status launch_kernel(const sf_function *function, const sf_launch *launch,
                               int64_t first_block, int64_t blocks, sf_error *err) {
  job work = {(kernel *)function->handle, launch, (int)sf_min(launch->threads[0], blocks), false};
  /* The team always has its full size: libgomp ends the threads that a smaller one leaves out. */
  if (work.threads > 1 && sf_cpu_threads() > 1)
    openmp.GOMP_parallel(run_share, &work, 0, 0);
  else
    run_blocks(&work, first_block, first_block + blocks);
  if (!work.starved) return SF_OK;
  return sf_fail(err, SF_ERR_MEMORY, "out of host memory for %zu bytes of scratch a thread",
                 launch->shared_bytes);
}

/* Takes the process's own runtime first, so that PyTorch and we have one pool between us. */
static bool open_openmp(void) {
  static const char names[] = OPENMP_FUNCTIONS(SF_SYMBOL_NAME);
  static const char *const libraries[] = {"libgomp.so.1", "libomp.so.5", "libomp.so"};
  if (!sf_bind_symbols(RTLD_DEFAULT, names, &openmp)) return true;
  for (int i = 0; i < SF_COUNT(libraries); i++) {
    void *library = dlopen(libraries[i], RTLD_NOW | RTLD_LOCAL);
    if (library && !sf_bind_symbols(library, names, &openmp)) return true;
  }
  return false;
}

static int vector_bytes(void) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return 64;
  if (__builtin_cpu_supports("avx2")) return 32;
#endif
  return 16;
}

static void open_cpu(void) {
  static const sf_backend backend = {sf_identify_processor, sf_load_native, sf_find_native,
                                     launch_kernel,         NULL,           NULL};

  cpu = (sf_target){
      {.processors = sf_core_count(), .vector_bytes = vector_bytes(), .max_cluster = 1}, &backend};
  pthread_key_create(&scratch_key, free);
  has_openmp = open_openmp();
}

const sf_target *sf_cpu(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_cpu);
  return &cpu;
}

int sf_cpu_threads(void) {
  sf_cpu();
  /* A pool belongs to the thread that made it, and a fork leaves its workers behind. */
  return has_openmp && !sf_thread_was_forked() ? openmp.omp_get_max_threads() : 1;
}
