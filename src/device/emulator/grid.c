/* Each thread runs as far as it can before the next starts, and the order turns round at every
 * barrier and every block. That is the schedule least kind to a kernel that lacks a barrier. */
#include "device/emulator/grid.h"

#include "base/heap.h"
#include "device/emulator/fiber.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
  WARP = 32,
  MOST_THREADS = 1024 * SF_MOST_EMULATED_CLUSTER,
  STACK_BYTES = (128 << 10) + 320, /* the odd part spreads the stacks over the cache's sets */
  SHARED_MARGIN = 1024,
  GARBAGE = 0xff /* NaN in every float type */
};

typedef enum {
  UNSTARTED,
  READY,
  AT_MBARRIER,
  AT_SHUFFLE,
  AT_BARRIER,
  AT_CLUSTER_WAIT,
  FINISHED
} thread_state;

typedef struct {
  sf_emulated_place place;
  sf_fiber fiber;
  thread_state state;
  int stack, source_lane;
  int64_t arrivals, waits;
  unsigned long long offered, received;
  const void *mbarrier;
  char mbarrier_seen[8];
  bool has_queue;
} thread;

typedef struct {
  thread *threads;
  char *shared;
  sf_emulated_queue *queue;
  bool started, finished, backwards;
} block;

typedef struct {
  const sf_emulated_kernel *kernel;
  const sf_launch *launch;
  int64_t first_block;
  int block_threads, cluster_threads;
  size_t shared_stride;
  block blocks[SF_MOST_EMULATED_CLUSTER];
  int64_t arrivals; /* at the cluster's barrier, over all its phases */
  char *stacks;
  int *spare_stacks, spare_count, stacks_used;
  sf_fiber scheduler;
  thread *current;
  int64_t switches;
  const char *fault;
} grid;

static _Thread_local grid *running;

SF_ON_FIBER static void pause_as(thread_state state) {
  grid *g = running;
  g->current->state = state;
  sf_fiber_switch(&g->current->fiber, &g->scheduler);
}

SF_ON_FIBER static void fault(const char *why) {
  running->fault = why;
  pause_as(FINISHED);
}

SF_ON_FIBER static const sf_emulated_place *place(void) { return &running->current->place; }

SF_ON_FIBER static void barrier(void) { pause_as(AT_BARRIER); }

SF_ON_FIBER static unsigned long long shuffle(unsigned long long value, int source) {
  thread *self = running->current;
  if (source < 0 || source >= WARP) fault("a shuffle from a lane outside the warp");
  self->offered = value;
  self->source_lane = source;
  pause_as(AT_SHUFFLE);
  return self->received;
}

SF_ON_FIBER static void cluster_arrive(void) {
  thread *self = running->current;
  if (self->arrivals++ != self->waits) fault("two arrivals at the cluster barrier with no wait");
  running->arrivals++;
}

SF_ON_FIBER static void cluster_wait(void) {
  thread *self = running->current;
  if (++self->waits != self->arrivals) fault("a wait at the cluster barrier with no arrival");
  pause_as(AT_CLUSTER_WAIT);
}

SF_ON_FIBER static void *cluster_peer(void *shared_pointer, int rank) {
  grid *g = running;
  uintptr_t offset = (uintptr_t)shared_pointer - (uintptr_t)g->current->place.shared;
  if (rank < 0 || rank >= g->launch->cluster) fault("a peer's rank outside the cluster");
  if (offset > g->launch->shared_bytes) fault("a peer's address outside shared memory");
  return g->blocks[rank].shared + offset;
}

/* It lies at the far end of the thread's stack, untouched by kernels that have no use for it. */
SF_ON_FIBER static sf_emulated_queue *thread_queue(void) {
  thread *self = running->current;
  sf_emulated_queue *queue = (void *)(running->stacks + (size_t)self->stack * STACK_BYTES);
  if (!self->has_queue) queue->count = 0;
  self->has_queue = true;
  return queue;
}

SF_ON_FIBER static sf_emulated_queue *block_queue(void) {
  return running->blocks[(running->current - running->blocks->threads) / running->block_threads]
      .queue;
}

SF_ON_FIBER static void await_change(const void *mbarrier) {
  thread *self = running->current;
  self->mbarrier = mbarrier;
  __builtin_memcpy(self->mbarrier_seen, mbarrier, sizeof self->mbarrier_seen);
  pause_as(AT_MBARRIER);
}

SF_ON_FIBER static void yield(void) { pause_as(READY); }

SF_ON_FIBER static void thread_body(void) {
  static const sf_emulated_gpu gpu = {place,        barrier,      shuffle,      cluster_arrive,
                                      cluster_wait, cluster_peer, thread_queue, block_queue,
                                      await_change, yield,        fault};
  running->kernel->run(&gpu, running->launch->params, running->first_block);
  pause_as(FINISHED);
}

/* A finished thread's stack goes to the next, so a kernel with no barrier touches just one. */
static void resume(grid *g, thread *t) {
  if (t->state == UNSTARTED) {
    t->stack = g->spare_count ? g->spare_stacks[--g->spare_count] : g->stacks_used++;
    sf_fiber_prepare(&t->fiber, g->stacks + (size_t)t->stack * STACK_BYTES, STACK_BYTES,
                     thread_body);
  }
  g->current = t;
  g->switches++;
  sf_fiber_switch(&g->scheduler, &t->fiber);
  if (t->state == FINISHED) g->spare_stacks[g->spare_count++] = t->stack;
}

static bool can_run(const grid *g, const thread *t) {
  if (t->state == AT_MBARRIER)
    return memcmp(t->mbarrier, t->mbarrier_seen, sizeof t->mbarrier_seen);
  return t->state <= READY ||
         (t->state == AT_CLUSTER_WAIT && g->arrivals >= t->waits * g->cluster_threads);
}

static int count_in(const thread *threads, int count, thread_state state) {
  int found = 0;
  for (int i = 0; i < count; i++) found += threads[i].state == state;
  return found;
}

static int in_order(int i, int count, bool backwards) { return backwards ? count - 1 - i : i; }

static void run_warp(grid *g, thread *lanes, int count, bool backwards) {
  for (;;) {
    for (int i = 0; i < count && !g->fault; i++) {
      thread *t = &lanes[in_order(i, count, backwards)];
      if (can_run(g, t)) resume(g, t);
    }
    if (g->fault || count_in(lanes, count, AT_SHUFFLE) < WARP) return;
    for (int i = 0; i < WARP; i++) {
      lanes[i].received = lanes[lanes[i].source_lane].offered;
      lanes[i].state = READY;
    }
  }
}

static bool margins_are_intact(const grid *g, const block *b) {
  const unsigned char *before = (unsigned char *)b->shared - SHARED_MARGIN;
  const unsigned char *after = (unsigned char *)b->shared + g->launch->shared_bytes;
  unsigned char all = GARBAGE;
  for (int i = 0; i < SHARED_MARGIN; i++) all &= before[i] & after[i];
  return all == GARBAGE;
}

/* Shared memory is garbage until its block starts and after it ends, for a peer too. */
static void run_block(grid *g, block *b) {
  if (!b->started) memset(b->shared - SHARED_MARGIN, GARBAGE, g->shared_stride);
  b->started = true;
  int count = g->block_threads, warps = (int)sf_ceildiv(count, WARP);
  for (;;) {
    for (int i = 0; i < warps; i++) {
      int first = WARP * in_order(i, warps, b->backwards);
      run_warp(g, b->threads + first, (int)sf_min(WARP, count - first), b->backwards);
    }
    b->backwards = !b->backwards;
    if (g->fault || count_in(b->threads, count, AT_BARRIER) < count) break;
    for (int i = 0; i < count; i++) b->threads[i].state = READY;
  }
  b->finished = count_in(b->threads, count, FINISHED) == count;
  if (!b->finished || g->fault) return;
  if (!margins_are_intact(g, b)) g->fault = "a write outside the block's shared memory";
  if (b->queue->count) g->fault = "the end of a block with a copy under way";
  memset(b->shared, GARBAGE, g->launch->shared_bytes);
}

static void report_deadlock(grid *g) {
  static const char *const causes[] = {
      [AT_MBARRIER] = "a wait at an mbarrier whose phase never ends",
      [AT_SHUFFLE] = "a shuffle in a partial warp: all 32 lanes must reach it",
      [AT_BARRIER] = "a barrier that not all threads of the block reach",
      [AT_CLUSTER_WAIT] = "a cluster barrier that not all threads of the cluster reach"};
  thread *threads = g->blocks[0].threads;
  g->current = threads;
  for (int i = 0; i < g->cluster_threads; i++)
    if (threads[i].state < g->current->state) g->current = &threads[i];
  g->fault = causes[g->current->state];
}

static void reset_block(grid *g, block *b, int number) {
  const int *shape = g->launch->threads;
  b->started = b->finished = false;
  b->backwards = number % 2 == 0;
  b->queue->count = 0;
  thread *t = b->threads;
  for (int z = 0; z < shape[2]; z++)
    for (int y = 0; y < shape[1]; y++)
      for (int x = 0; x < shape[0]; x++, t++)
        *t = (thread){.place = {number, x, y, z, (int)(t - b->threads) % WARP, b->shared}};
}

static void run_cluster(grid *g, int first) {
  int count = g->launch->cluster;
  for (int i = 0; i < count; i++) reset_block(g, &g->blocks[i], first + i);
  g->arrivals = 0;
  bool backwards = first / count % 2;
  for (int unfinished = count; unfinished > 0 && !g->fault; backwards = !backwards) {
    int64_t switches = g->switches;
    for (int i = 0; i < count && !g->fault; i++) {
      block *b = &g->blocks[in_order(i, count, backwards)];
      if (b->finished) continue;
      run_block(g, b);
      unfinished -= b->finished;
    }
    if (g->switches == switches) report_deadlock(g);
  }
}

/* Each host thread keeps address space for the largest cluster; only what is touched is memory. */
static const size_t all_stacks_bytes = (size_t)MOST_THREADS * STACK_BYTES;
static pthread_key_t stacks_key;

static void unmap_stacks(void *stacks) { munmap(stacks, all_stacks_bytes); }
static void create_stacks_key(void) { pthread_key_create(&stacks_key, unmap_stacks); }

static char *thread_stacks(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, create_stacks_key);
  void *stacks = pthread_getspecific(stacks_key);
  if (stacks) return stacks;
  stacks = mmap(NULL, all_stacks_bytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return NULL;
  madvise(stacks, all_stacks_bytes, MADV_NOHUGEPAGE);
  if (pthread_setspecific(stacks_key, stacks)) return unmap_stacks(stacks), NULL;
  return stacks;
}

static sf_status run_clusters(grid *g, thread *threads, char *shared, sf_emulated_queue *queues,
                              sf_error *err) {
  for (int i = 0; i < g->launch->cluster; i++)
    g->blocks[i] = (block){.threads = threads + i * g->block_threads,
                           .shared = shared + i * g->shared_stride + SHARED_MARGIN,
                           .queue = &queues[i]};
  running = g;
  for (int64_t first = 0; first < g->launch->blocks && !g->fault; first += g->launch->cluster)
    run_cluster(g, (int)first);
  running = NULL;
  if (!g->fault) return SF_OK;
  const sf_emulated_place *at = &g->current->place;
  return sf_fail(err, SF_ERR_DEVICE,
                 "the emulated GPU met %s (block %" PRId64 ", thread %d, %d, %d)", g->fault,
                 sf_max(g->first_block, 0) + at->block, at->x, at->y, at->z);
}

sf_status sf_run_grid(const sf_emulated_kernel *kernel, const sf_launch *launch,
                      int64_t first_block, sf_error *err) {
  grid g = {kernel,
            launch,
            first_block,
            .block_threads = launch->threads[0] * launch->threads[1] * launch->threads[2],
            .shared_stride = (launch->shared_bytes / SHARED_MARGIN + 3) * SHARED_MARGIN,
            .stacks = thread_stacks()};
  g.cluster_threads = g.block_threads * launch->cluster;
  g.spare_stacks = sf_heap_alloc_bulk(sizeof(int) * g.cluster_threads);
  thread *threads = sf_heap_alloc_bulk(sizeof(thread) * g.cluster_threads);
  char *shared = sf_heap_alloc_bulk(g.shared_stride * launch->cluster);
  sf_emulated_queue *queues = sf_heap_alloc_bulk(sizeof *queues * launch->cluster);
  sf_status status = g.stacks && g.spare_stacks && threads && shared && queues
                         ? run_clusters(&g, threads, shared, queues, err)
                         : sf_out_of_memory(err);
  free(queues);
  free(shared);
  free(threads);
  free(g.spare_stacks);
  return status;
}
