/* The cuda-emulated target: kernels on the host's processor, held to CUDA's limits. */
#include "base/process.h"
#include "device/cpu/loader.h"
#include "device/emulator/grid.h"

#include <pthread.h>
#include <stdlib.h>

enum {
  MOST_BLOCK_THREADS = 1024,
  MOST_BLOCK_DEPTH = 64,
  MOST_PARAMS_BYTES = 4096,
  FEW_PROCESSORS = 4,
  MOST_PROCESSORS = 1024
};

static sf_status check_limit(const char *what, int64_t value, int64_t least, int64_t most,
                             sf_error *err) {
  if (value >= least && value <= most) return SF_OK;
  return sf_fail(err, SF_ERR_DEVICE,
                 "a GPU would refuse %" PRId64 " %s: it takes %" PRId64 " to %" PRId64, value, what,
                 least, most);
}

/* Checks a block's and a cluster's shape, and writes 1 for each size that is left at 0. */
static sf_status complete_shape(const sf_function *function, sf_launch *launch, sf_error *err) {
  const sf_machine *machine = &function->target->machine;
  const sf_emulated_kernel *kernel = function->handle;
  int *threads = launch->threads;
  threads[1] += !threads[1], threads[2] += !threads[2], launch->cluster += !launch->cluster;
  SF_TRY(check_limit("threads along x", threads[0], 1, MOST_BLOCK_THREADS, err));
  SF_TRY(check_limit("threads along y", threads[1], 1, MOST_BLOCK_THREADS, err));
  SF_TRY(check_limit("threads along z", threads[2], 1, MOST_BLOCK_DEPTH, err));
  SF_TRY(check_limit("threads in a block of this kernel", threads[0] * threads[1] * threads[2], 1,
                     sf_min(kernel->max_threads, MOST_BLOCK_THREADS), err));
  SF_TRY(check_limit("blocks in a cluster", launch->cluster, 1, machine->max_cluster, err));
  return check_limit("bytes of shared memory", (int64_t)launch->shared_bytes, 0,
                     machine->shared_per_block, err);
}

static sf_status launch_kernel(const sf_function *function, const sf_launch *launch,
                               int64_t first_block, int64_t blocks, sf_error *err) {
  const sf_emulated_kernel *kernel = function->handle;
  sf_launch part = *launch;
  part.blocks = blocks;
  SF_TRY(complete_shape(function, &part, err));
  SF_TRY(check_limit("blocks beyond the last whole cluster", blocks % part.cluster, 0, 0, err));
  SF_TRY(check_limit("bytes of parameters for this kernel", (int64_t)part.params_bytes,
                     (int64_t)kernel->params_bytes, MOST_PARAMS_BYTES, err));
  /* A graph on a GPU may choose this for any such kernel. */
  if (launch->follows && !first_block) first_block = SF_GIVES_WAY;
  return sf_run_grid(kernel, &part, first_block, err);
}

/* An emulated map is the description itself. */
static sf_status encode_tensor_map(const sf_target *target, const sf_boxed_array *array,
                                   sf_tensor_map *out_map, sf_error *err) {
  (void)target;
  int64_t bits = (intptr_t)array->data | array->stride_bytes[0] | array->stride_bytes[1];
  SF_TRY(check_limit("bytes past a multiple of 16 in a tensor map", bits & 15, 0, 0, err));
  SF_TRY(check_limit("rows in a box", array->box_rows, 1, 256, err));
  for (int axis = 0; axis < 3; axis++)
    SF_TRY(check_limit("elements along an axis of a tensor map", array->sizes[axis], 1,
                       INT64_C(1) << 32, err));
  for (int axis = 0; axis < 2; axis++)
    SF_TRY(check_limit("bytes in a stride of a tensor map", array->stride_bytes[axis], 0,
                       (INT64_C(1) << 40) - 1, err));
  memcpy(out_map, array, sizeof *array);
  return SF_OK;
}

/* An emulated graph is the launches that it was given. */
static bool has_graphs(void) { return true; }

static bool is_capturing(const sf_target *target, void *stream) {
  (void)target, (void)stream;
  return false;
}

static bool create_graph(sf_launch_graph *graph) { return graph; }

static bool update_graph(sf_launch_graph *graph, int position, const sf_launch *launch) {
  (void)graph, (void)position, (void)launch;
  return true;
}

/* Launches that may run side by side run backwards, so that a missing wait shows. */
static sf_status launch_graph(sf_launch_graph *graph, void *stream, sf_error *err) {
  const sf_kept_launch *all = graph->given.launches.items;
  for (int first = 0, end = 1; first < graph->given.launches.count; first = end++) {
    while (end < graph->given.launches.count && all[end].launch.is_independent) end++;
    for (int i = end - 1; i >= first; i--) {
      sf_launch launch = sf_launch_at(&graph->given, i, stream);
      SF_TRY(sf_launch_function(all[i].function, &launch, err));
    }
  }
  return SF_OK;
}

static void destroy_graph(sf_launch_graph *graph) { (void)graph; }

static sf_target emulator;

/* An H100, but by default with so few multiprocessors that small tests fill it. */
static void open_emulator(void) {
  static const sf_graph_backend graphs = {has_graphs,   is_capturing, create_graph,
                                          update_graph, launch_graph, destroy_graph};
  static const sf_backend backend = {sf_identify_processor, sf_load_native,    sf_find_native,
                                     launch_kernel,         encode_tensor_map, &graphs};
  const char *processors = sf_setting("SHAPEFUSE_EMULATED_PROCESSORS");
  long count = processors ? strtol(processors, NULL, 10) : FEW_PROCESSORS;
  emulator = (sf_target){{.is_cuda = true,
                          .arch = 90,
                          .processors = (int)sf_min(sf_max(count, 1), MOST_PROCESSORS),
                          .vector_bytes = 16,
                          .max_cluster = SF_MOST_EMULATED_CLUSTER,
                          .shared_per_block = 227 << 10},
                         &backend};
}

const sf_target *sf_emulator(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_emulator);
  return &emulator;
}
