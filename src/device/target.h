/* target.h: devices, their memory, and launching built code on them. All of it is thread-safe.
 *
 * A CUDA entry point is written, in the C subset that the emulator also builds, as
 *
 *     SF_KERNEL(max_threads, min_blocks) void name(const params p, const i64 first_block)
 *
 * and its block number is first_block + SF_BLOCK. A CPU entry point is
 *
 *     SF_KERNEL void name(const void *params, i64 first_block, i64 end_block, void *scratch) */
#ifndef SF_TARGET_H
#define SF_TARGET_H

#include "base/machine.h"
#include "device/prelude/copy_engine.h"
#include "shapefuse/program.h"

/* The machine lives as long as the process. */
sf_status sf_machine_open(sf_device device, const sf_machine **out_machine, sf_error *err);

/* The threads that a CPU launch may use now: OpenMP's count, which PyTorch sets. */
int sf_cpu_threads(void);

typedef struct sf_module sf_module;
typedef struct sf_function sf_function;

/* The function lives as long as its module. */
sf_status sf_module_function(sf_module *module, const char *name, sf_function **out_function,
                             sf_error *err);

/* What a kernel that `follows` may get for its first_block, in place of 0. The first does not wait
 * for the launch before, and the second lets the next start before it waits. */
enum { SF_RUNS_BESIDE = -1, SF_GIVES_WAY = -2 };

typedef struct {
  int64_t blocks;       /* any count from 0: a grid that is too large is launched in parts */
  int threads[3];       /* CUDA: a block's shape. CPU: threads[0] is the most threads worth using */
  int cluster;          /* CUDA: blocks in a cluster; 0 or 1 for none */
  bool may_start_early; /* CUDA: the kernel itself waits for the one before it in the stream */
  bool
      follows; /* CUDA: it does so by sf_follow_earlier_launch, and has sf_outlast_earlier_launch */
  bool is_independent; /* CUDA: such a kernel runs beside the one before */
  bool
      fetches_early; /* CUDA: until it waits, such a kernel fetches weights that no kernel writes */
  size_t shared_bytes; /* CUDA: dynamic shared memory. CPU: each thread's scratch, 64-aligned */
  void *stream;
  const void *params;
  size_t params_bytes;
} sf_launch;

sf_status sf_launch_function(sf_function *function, const sf_launch *launch, sf_error *err);

/* For CUDA from sm_90. */
sf_status sf_encode_tensor_map(const sf_machine *machine, const sf_boxed_array *array,
                               sf_tensor_map *out_map, sf_error *err);

/* Copies device memory to the host, or back, after the stream's earlier work, and waits for it. */
sf_status sf_read_memory(const sf_machine *machine, void *stream, void *to, const void *from,
                         size_t bytes, sf_error *err);

/* Four int64, zero at first, that both the host and a GPU's kernels can reach at this address. */
volatile int64_t *sf_fault_record(const sf_machine *gpu);

/* Checks a tensor's description, and gives it row-major strides. */
sf_status sf_set_row_major(sf_tensor *tensor, sf_error *err);

/* The library's own allocator, for a caller that brings none. Its `call` is NULL. */
const sf_host *sf_default_host(void);

#endif
