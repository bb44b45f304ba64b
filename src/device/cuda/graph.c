/* CUDA graphs. They are built node by node, since capturing a stream would make other threads'
 * synchronisations fail meanwhile. */
#include "device/cuda/driver.h"

#include "base/heap.h"
#include "base/symbols.h"
#include "device/cuda/driver_api.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

static struct { SF_GRAPH_FUNCTIONS(SF_SYMBOL_FIELD) } api;
static bool has_api;

typedef struct {
  void *graph, *executable;
  void *nodes[];
} chain;

static void bind_api(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  has_api = library && !sf_bind_symbols(library, SF_GRAPH_FUNCTIONS(SF_SYMBOL_NAME), &api);
}

static bool is_available(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, bind_api);
  return has_api;
}

static bool is_capturing(const sf_target *target, void *stream) {
  bool pushed;
  int state = 0;
  if (sf_gpu_enter(target, &pushed, NULL) != SF_OK) return true;
  int result = api.cuStreamIsCapturing(stream, &state);
  sf_gpu_leave(pushed);
  return result || state;
}

static const sf_target *target_of(const sf_launch_graph *graph) {
  return graph->given.launches.items->function->target;
}

static cu_kernel_node describe(const sf_function *function, const sf_launch *launch,
                               void *arguments[2]) {
  static int64_t first_blocks[] = {0, -1};
  arguments[0] = (void *)launch->params;
  arguments[1] = &first_blocks[launch->is_independent];
  return (cu_kernel_node){
      .function = function->handle,
      .grid = {launch->blocks, 1, 1},
      .block = {launch->threads[0], sf_max(launch->threads[1], 1), sf_max(launch->threads[2], 1)},
      .shared_bytes = launch->shared_bytes,
      .arguments = arguments};
}

static bool add_node(chain *made, const sf_sequence *sequence, int position) {
  const sf_function *function = sequence->launches.items[position].function;
  sf_launch launch = sf_launch_at(sequence, position, NULL);
  void *arguments[2], **node = &made->nodes[position];
  cu_kernel_node described = describe(function, &launch, arguments);
  const unsigned cluster[16] = {launch.cluster, 1, 1};
  bool is_early = launch.may_start_early && function->target->machine.arch >= 90;
  cu_edge edge = {.from_port = is_early, .type = is_early};
  return launch.blocks <= INT32_MAX &&
         !api.cuGraphAddKernelNode_v2(node, made->graph, NULL, 0, &described) &&
         (launch.cluster <= 1 ||
          !api.cuGraphKernelNodeSetAttribute(*node, CU_LAUNCH_CLUSTER_SHAPE, cluster)) &&
         (!position || !api.cuGraphAddDependencies_v2(made->graph, node - 1, node, &edge, 1));
}

static void destroy(sf_launch_graph *graph) {
  chain *made = graph->handle;
  sf_gpu_setup saved;
  if (sf_begin_gpu_setup(target_of(graph), &saved, NULL) == SF_OK) {
    if (made->executable) api.cuGraphExecDestroy(made->executable);
    if (made->graph) api.cuGraphDestroy(made->graph);
    sf_end_gpu_setup(&saved);
  }
  free(made);
}

static bool create(sf_launch_graph *graph) {
  int count = graph->given.launches.count;
  chain *made = graph->handle = sf_heap_alloc(sizeof *made + sizeof(void *) * (size_t)count);
  sf_gpu_setup saved;
  if (!made || sf_begin_gpu_setup(target_of(graph), &saved, NULL) != SF_OK)
    return free(made), false;
  bool is_made = !api.cuGraphCreate(&made->graph, 0);
  for (int i = 0; is_made && i < count; i++) is_made = add_node(made, &graph->given, i);
  is_made = is_made && !api.cuGraphInstantiateWithFlags(&made->executable, made->graph, 0);
  sf_end_gpu_setup(&saved);
  if (!is_made) destroy(graph);
  return is_made;
}

static bool update(sf_launch_graph *graph, int position, const sf_launch *launch) {
  const chain *made = graph->handle;
  void *arguments[2];
  cu_kernel_node node = describe(graph->given.launches.items[position].function, launch, arguments);
  bool pushed;
  if (sf_gpu_enter(target_of(graph), &pushed, NULL) != SF_OK) return false;
  int result =
      api.cuGraphExecKernelNodeSetParams_v2(made->executable, made->nodes[position], &node);
  sf_gpu_leave(pushed);
  return !result;
}

static sf_status launch(sf_launch_graph *graph, void *stream, sf_error *err) {
  bool pushed;
  SF_TRY(sf_gpu_enter(target_of(graph), &pushed, err));
  int result = api.cuGraphLaunch(((chain *)graph->handle)->executable, stream);
  sf_gpu_leave(pushed);
  SF_TRY(sf_check_driver(result, "launch a graph of kernels", err));
  atomic_fetch_add_explicit(&sf_counted.launches, graph->given.launches.count,
                            memory_order_relaxed);
  return SF_OK;
}

const sf_graph_backend sf_cuda_graphs = {is_available, is_capturing, create,
                                         update,       launch,       destroy};
