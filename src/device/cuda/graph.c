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

enum { MOST_BRANCHES = 8 };

/* Nodes come in ranks, and each has an edge from all of the rank before. */
typedef struct {
  void *handle;
  int rank_start;
  int64_t first_block;
} node;

typedef struct {
  void *graph, *executable;
  node nodes[];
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

static cu_kernel_node describe(const sf_function *function, const sf_launch *launch, node *own,
                               void *arguments[2]) {
  arguments[0] = (void *)launch->params;
  arguments[1] = &own->first_block;
  return (cu_kernel_node){
      .function = function->handle,
      .grid = {launch->blocks, 1, 1},
      .block = {launch->threads[0], sf_max(launch->threads[1], 1), sf_max(launch->threads[2], 1)},
      .shared_bytes = launch->shared_bytes,
      .arguments = arguments};
}

/* Kernels that fetch early do not queue to start, even with a lone block between them, as for a
 * cache's counter. A graph of others stays a line, which is the quickest to launch. */
static void place_node(node *nodes, const sf_sequence *sequence, int position) {
  const sf_launch *own = &sequence->launches.items[position].launch;
  int start = position ? nodes[position - 1].rank_start : 0;
  bool branches = own->is_independent && (own->fetches_early || own->blocks == 1) &&
                  sequence->launches.items[start].launch.fetches_early &&
                  position - start < MOST_BRANCHES;
  nodes[position].rank_start = branches ? start : position;
  nodes[position].first_block = own->is_independent && !branches ? SF_RUNS_BESIDE : 0;
}

/* They, and a small kernel before one, let the next rank start at once, unless that does not wait.
 * So weights are on their way for as many kernels as the chip has room for. */
static void give_way(node *nodes, const sf_sequence *sequence) {
  const sf_launch *next = NULL;
  for (int position = sequence->launches.count - 1; position >= 0; position--) {
    const sf_kept_launch *kept = &sequence->launches.items[position];
    const sf_launch *own = &kept->launch;
    bool is_small = 2 * own->blocks <= kept->function->target->machine.processors;
    if (own->follows && !nodes[position].first_block && next && !next->is_independent &&
        (own->fetches_early || (is_small && next->fetches_early)))
      nodes[position].first_block = SF_GIVES_WAY;
    if (nodes[position].rank_start == position) next = own;
  }
}

static bool add_node(chain *made, const sf_sequence *sequence, int position) {
  const sf_function *function = sequence->launches.items[position].function;
  sf_launch launch = sf_launch_at(sequence, position, NULL);
  void *arguments[2];
  node *own = &made->nodes[position];
  cu_kernel_node described = describe(function, &launch, own, arguments);
  const unsigned cluster[16] = {launch.cluster, 1, 1};
  bool is_early = launch.may_start_early && function->target->machine.arch >= 90;
  cu_edge edge = {.from_port = is_early, .type = is_early};
  bool is_made = launch.blocks <= INT32_MAX &&
                 !api.cuGraphAddKernelNode_v2(&own->handle, made->graph, NULL, 0, &described) &&
                 (launch.cluster <= 1 || !api.cuGraphKernelNodeSetAttribute(
                                             own->handle, CU_LAUNCH_CLUSTER_SHAPE, cluster));
  int end = own->rank_start;
  for (int i = end ? made->nodes[end - 1].rank_start : 0; is_made && i < end; i++)
    is_made =
        !api.cuGraphAddDependencies_v2(made->graph, &made->nodes[i].handle, &own->handle, &edge, 1);
  return is_made;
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
  chain *made = graph->handle = sf_heap_alloc(sizeof *made + sizeof(node) * (size_t)count);
  sf_gpu_setup saved;
  if (!made || sf_begin_gpu_setup(target_of(graph), &saved, NULL) != SF_OK)
    return free(made), false;
  for (int i = 0; i < count; i++) place_node(made->nodes, &graph->given, i);
  give_way(made->nodes, &graph->given);
  bool is_made = !api.cuGraphCreate(&made->graph, 0);
  for (int i = 0; is_made && i < count; i++) is_made = add_node(made, &graph->given, i);
  is_made = is_made && !api.cuGraphInstantiateWithFlags(&made->executable, made->graph, 0);
  sf_end_gpu_setup(&saved);
  if (!is_made) destroy(graph);
  return is_made;
}

static bool update(sf_launch_graph *graph, int position, const sf_launch *launch) {
  chain *made = graph->handle;
  node *own = &made->nodes[position];
  void *arguments[2];
  cu_kernel_node described =
      describe(graph->given.launches.items[position].function, launch, own, arguments);
  bool pushed;
  if (sf_gpu_enter(target_of(graph), &pushed, NULL) != SF_OK) return false;
  int result = api.cuGraphExecKernelNodeSetParams_v2(made->executable, own->handle, &described);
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
