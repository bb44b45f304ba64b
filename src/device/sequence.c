#include "device/sequence.h"

#include "base/heap.h"
#include "device/backend.h"

#include <stdlib.h>

enum { PARAMS_ALIGNMENT = 64 };

static bool is_same_kernel(const sf_kept_launch *a, const sf_kept_launch *b) {
  return a->function == b->function && a->launch.cluster == b->launch.cluster &&
         a->launch.may_start_early == b->launch.may_start_early &&
         a->launch.is_independent == b->launch.is_independent &&
         a->launch.params_bytes == b->launch.params_bytes;
}

static int params_end(const sf_kept_launch *kept) {
  return kept->params_at +
         (int)sf_ceildiv((int64_t)kept->launch.params_bytes, PARAMS_ALIGNMENT) * PARAMS_ALIGNMENT;
}

sf_status sf_keep_launch(sf_sequence *sequence, int position, sf_function *function,
                         const sf_launch *launch, sf_error *err) {
  static _Atomic uint64_t stamps;
  sf_kept_launch kept = {function, *launch,
                         position ? params_end(&sequence->launches.items[position - 1]) : 0,
                         atomic_fetch_add_explicit(&stamps, 1, memory_order_relaxed)};
  if (position == sequence->launches.count ||
      !is_same_kernel(&kept, &sequence->launches.items[position])) {
    if (!SF_RESIZE(sequence->params, params_end(&kept)) ||
        !SF_RESIZE(sequence->launches, position + 1))
      return sf_out_of_memory(err);
  }
  sequence->launches.items[position] = kept;
  memcpy(sequence->params.items + kept.params_at, launch->params, launch->params_bytes);
  return SF_OK;
}

sf_launch sf_launch_at(const sf_sequence *sequence, int position, void *stream) {
  sf_launch launch = sequence->launches.items[position].launch;
  launch.stream = stream;
  launch.params = sequence->params.items + sequence->launches.items[position].params_at;
  return launch;
}

bool sf_have_same_kernels(const sf_sequence *a, const sf_sequence *b) {
  bool is_same = a->launches.count == b->launches.count;
  for (int i = 0; is_same && i < a->launches.count; i++)
    is_same = is_same_kernel(&a->launches.items[i], &b->launches.items[i]);
  return is_same;
}

sf_status sf_launch_sequence(const sf_sequence *sequence, void *stream, sf_error *err) {
  for (int i = 0; i < sequence->launches.count; i++) {
    sf_launch launch = sf_launch_at(sequence, i, stream);
    SF_TRY(sf_launch_function(sequence->launches.items[i].function, &launch, err));
  }
  return SF_OK;
}

void sf_free_sequence(sf_sequence *sequence) {
  free(sequence->launches.items);
  free(sequence->params.items);
}

static const sf_graph_backend *backend_of(const sf_sequence *sequence) {
  return sequence->launches.items->function->target->backend->graphs;
}

bool sf_has_graphs(const sf_machine *machine) {
  const sf_graph_backend *graphs = sf_target_of(machine)->backend->graphs;
  return graphs && graphs->is_available();
}

bool sf_is_capturing(const sf_machine *machine, void *stream) {
  const sf_target *target = sf_target_of(machine);
  return target->backend->graphs->is_capturing(target, stream);
}

sf_launch_graph *sf_make_launch_graph(const sf_sequence *sequence) {
  sf_launch_graph *graph = sf_heap_alloc(sizeof *graph);
  if (!graph) return NULL;
  bool fits = true;
  for (int i = 0; fits && i < sequence->launches.count; i++) {
    sf_launch launch = sf_launch_at(sequence, i, NULL);
    fits = sf_keep_launch(&graph->given, i, sequence->launches.items[i].function, &launch, NULL) ==
           SF_OK;
  }
  if (fits && backend_of(sequence)->create(graph)) return graph;
  sf_free_sequence(&graph->given);
  free(graph);
  return NULL;
}

static bool has_same_values(const sf_launch *a, const sf_launch *b) {
  return a->blocks == b->blocks && a->shared_bytes == b->shared_bytes &&
         !memcmp(a->threads, b->threads, sizeof a->threads) &&
         !memcmp(a->params, b->params, a->params_bytes);
}

sf_status sf_replay_graph(sf_launch_graph *graph, const sf_sequence *sequence, void *stream,
                          sf_error *err) {
  const sf_graph_backend *backend = backend_of(sequence);
  for (int i = 0; i < sequence->launches.count; i++) {
    const sf_kept_launch *kept = &sequence->launches.items[i];
    if (graph->given.launches.items[i].stamp == kept->stamp) continue;
    sf_launch had = sf_launch_at(&graph->given, i, NULL), now = sf_launch_at(sequence, i, NULL);
    if (!has_same_values(&had, &now)) {
      /* A plain launch splits a grid that is too large, or says what else is wrong. */
      if (now.blocks > INT32_MAX || !backend->update(graph, i, &now))
        return sf_launch_sequence(sequence, stream, err);
      SF_TRY(sf_keep_launch(&graph->given, i, kept->function, &now, err));
    }
    graph->given.launches.items[i].stamp = kept->stamp;
  }
  SF_TRY(backend->launch(graph, stream, err));
  atomic_fetch_add_explicit(&sf_counted.replays, 1, memory_order_relaxed);
  return SF_OK;
}

void sf_destroy_launch_graph(sf_launch_graph *graph) {
  if (!graph) return;
  backend_of(&graph->given)->destroy(graph);
  sf_free_sequence(&graph->given);
  free(graph);
}
