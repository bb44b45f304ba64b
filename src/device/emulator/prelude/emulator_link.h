/* emulator_link.h: what the emulator and the kernels that it builds know of each other. */
#ifndef SF_EMULATOR_LINK_H
#define SF_EMULATOR_LINK_H

typedef struct {
  int block, x, y, z, lane;
  char *shared;
} sf_emulated_place;

/* Asynchronous work that takes effect at a later wait. The kernel gives the entries their form. */
typedef struct {
  int count; /* 0 at first */
  long long entries[1024];
} sf_emulated_queue;

typedef struct {
  const sf_emulated_place *(*place)(void);
  void (*barrier)(void);
  /* Offers a value to the warp, and gives that of the lane `source`. */
  unsigned long long (*shuffle)(unsigned long long value, int source);
  void (*cluster_arrive)(void);
  void (*cluster_wait)(void);
  void *(*cluster_peer)(void *shared_pointer, int rank);
  sf_emulated_queue *(*thread_queue)(void);
  sf_emulated_queue *(*block_queue)(void);
  void (*await_change)(const void *mbarrier); /* of its 8 bytes */
  void (*yield)(void);
  void (*fault)(const char *why); /* does not return */
} sf_emulated_gpu;

/* A module exports one of these under each kernel's name. */
typedef struct {
  void (*run)(const sf_emulated_gpu *gpu, const void *params, long long first_block);
  unsigned long params_bytes;
  int max_threads;
} sf_emulated_kernel;

#endif
