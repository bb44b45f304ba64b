/* Finding a graph's tensors, and which axes of one run along which of another. */
#include "schedule/user/tensors.h"

#include "graph/build.h"

#include <stdlib.h>

static sf_status start(sf_sched *sched) {
  sched->recorded.arena = &sched->arena;
  for (int root = 0; root < SF_MAX_RANK; root++)
    SF_PUSH(&sched->arena, sched->axes, (sf_axis){.parent = root, .roots = 1U << root});
  SF_PUSH(&sched->arena, sched->tensors, (sf_user_tensor){0});
  return SF_OK;
}

static sf_status rescued_start(sf_sched *sched) {
  sf_status status;
  SF_RESCUED(status, start(sched), SF_ERR_MEMORY);
  return status;
}

sf_sched *sf_sched_create(sf_graph *graph) {
  sf_sched *sched = graph ? sf_heap_alloc(sizeof *sched) : NULL;
  if (!sched) return NULL;
  sched->graph = graph;
  if (rescued_start(sched) == SF_OK) return sched;
  sf_sched_destroy(sched);
  return NULL;
}

void sf_sched_destroy(sf_sched *sched) {
  if (sched) sf_arena_free(&sched->arena);
  free(sched);
}

sf_graph *sf_scheduled_graph(const sf_sched *sched) { return sched->graph; }

void sf_start_loops(sf_env *env, sf_user_tensor *tensor) {
  tensor->base = tensor->loops = sf_root_nest((1U << tensor->rank) - 1);
  tensor->base_reduced = tensor->reduced;
  tensor->broadcast = 0;
  memset(tensor->types, 0, sizeof tensor->types);
  for (int root = 0; root < tensor->rank; root++)
    tensor->broadcast |= (uint32_t)sf_sym_is(env, tensor->sizes[root], 1) << root;
}

static bool is_reduction(const sf_node *node) {
  return node->op == SF_OP_REDUCE || node->op == SF_OP_ARG_REDUCE;
}

/* One end of the axes that a reshape has yet to account for. */
typedef struct {
  int own, its;
} axis_pair;

/* Pairs the axes that a reshape leaves alone, from one end until the first that it changes. */
static axis_pair pair_axes(sf_graph *graph, const sf_node *node, axis_pair at, axis_pair end,
                           int direction, sf_root_map *step) {
  const sf_sym *sizes = sf_value_sizes(graph, node->operands[0]);
  while (at.own != end.own && at.its != end.its) {
    bool is_own_unit = sf_sym_is(graph->env, node->sizes[at.own], 1);
    bool is_its_unit = sf_sym_is(graph->env, sizes[at.its], 1);
    bool is_pair = is_own_unit == is_its_unit;
    if (is_pair && !sf_proved_equal(graph, node->sizes[at.own], sizes[at.its])) break;
    if (is_pair) step->roots[at.own] = (signed char)at.its;
    at.own += is_pair || is_own_unit ? direction : 0;
    at.its += is_pair || is_its_unit ? direction : 0;
  }
  return at;
}

static void pair_unchanged_axes(sf_graph *graph, const sf_node *node, const sf_node *from,
                                sf_root_map *step) {
  axis_pair last = {node->rank - 1, from->rank - 1};
  last = pair_axes(graph, node, last, (axis_pair){-1, -1}, -1, step);
  pair_axes(graph, node, (axis_pair){0, 0}, (axis_pair){last.own + 1, last.its + 1}, 1, step);
}

/* For each axis of a node, the axis of one operand that it runs along. */
static sf_root_map step_down(sf_graph *graph, const sf_node *node, int operand) {
  const sf_node *from = sf_node_of(graph, node->operands[operand]);
  sf_root_map step;
  memset(&step, -1, sizeof step);
  bool is_indexed =
      (node->op == SF_OP_GATHER && !operand) || (node->op == SF_OP_SCATTER && operand);
  if (node->op == SF_OP_RESHAPE) pair_unchanged_axes(graph, node, from, &step);
  if (node->op == SF_OP_RESHAPE || node->op == SF_OP_STRIDED || is_indexed ||
      from->rank != node->rank)
    return step;
  bool resizes = node->op == SF_OP_SLICE || node->op == SF_OP_PAD || node->op == SF_OP_CAT;
  for (int axis = 0; axis < node->rank; axis++)
    if (!resizes || sf_proved_equal(graph, node->sizes[axis], from->sizes[axis]))
      step.roots[axis] = (signed char)(node->op == SF_OP_PERMUTE ? node->order[axis] : axis);
  return step;
}

/* The root of a tensor that is an axis of its value. */
static int root_of_axis(const sf_user_tensor *tensor, int axis) {
  int root = 0;
  while (tensor->reduced >> root & 1 || axis--) root++;
  return root;
}

typedef struct {
  sf_value value;
  sf_root_map map; /* from the tensor's roots to the value's axes */
} visit;

/* Walks down from the value to the nearest tensors, of which `own` is not one. */
static void find_reads(sf_sched *sched, sf_user_tensor *tensor, sf_value top, sf_value own) {
  SF_LIST(visit) visits = {0};
  sf_map seen = {0};
  visit first = {top, {{0}}};
  for (int root = 0; root < SF_MAX_RANK; root++)
    first.map.roots[root] = (signed char)(root < tensor->rank ? root : -1);
  SF_PUSH(&sched->arena, visits, first);
  for (int i = 0; i < visits.count; i++) {
    visit at = visits.items[i];
    const sf_node *node = sf_node_of(sched->graph, at.value);
    int producer = at.value.id == own.id ? 0 : sched->owners.items[at.value.id];
    for (int root = 0; root < tensor->rank && producer; root++)
      if (at.map.roots[root] >= 0)
        at.map.roots[root] =
            (signed char)root_of_axis(sf_tensor_of(sched, producer), at.map.roots[root]);
    if (producer) SF_PUSH(&sched->arena, tensor->reads, (sf_edge){producer, at.map});
    for (int k = 0; k < node->operand_count && !producer; k++) {
      sf_root_map step = step_down(sched->graph, node, k);
      visit next = {node->operands[k], at.map};
      for (int root = 0; root < tensor->rank; root++)
        if (at.map.roots[root] >= 0) next.map.roots[root] = step.roots[at.map.roots[root]];
      if (sf_map_get(&seen, &next, sizeof next)) continue;
      sf_map_put(&seen, &sched->arena, &next, sizeof next, 1);
      SF_PUSH(&sched->arena, visits, next);
    }
  }
}

static int add_tensor(sf_sched *sched, sf_value value, const char *name) {
  const sf_node *node = sf_node_of(sched->graph, value);
  sf_value top = is_reduction(node) ? node->operands[0] : value;
  const sf_node *domain = sf_node_of(sched->graph, top);
  sf_user_tensor tensor = {
      .name = name, .value = value, .rank = domain->rank, .sizes = domain->sizes};
  if (is_reduction(node)) {
    tensor.reduction = value;
    tensor.reduced = node->reduce.axes;
  }
  tensor.is_input = node->op == SF_OP_INPUT;
  tensor.memory = tensor.is_input ? SF_MEMORY_GLOBAL : SF_MEMORY_LOCAL;
  sf_start_loops(sched->graph->env, &tensor);
  find_reads(sched, &tensor, top, value);
  return sched->owners.items[value.id] = SF_PUSH(&sched->arena, sched->tensors, tensor);
}

static void note_output(sf_sched *sched, sf_value value, int position) {
  int id = sched->owners.items[value.id];
  if (!id) id = add_tensor(sched, value, sf_format(&sched->arena, "output%d", position));
  sf_tensor_of(sched, id)->is_output = true;
  sf_tensor_of(sched, id)->memory = SF_MEMORY_GLOBAL;
}

void sf_catch_up(sf_sched *sched) {
  const sf_graph *graph = sched->graph;
  while (sched->owners.count < graph->nodes.count) {
    sf_value value = {(uint32_t)SF_PUSH(&sched->arena, sched->owners, 0)};
    const sf_node *node = sf_node_of(graph, value);
    if (node->op == SF_OP_INPUT)
      add_tensor(sched, value, sf_format(&sched->arena, "input%d", node->memory.position));
    if (is_reduction(node))
      add_tensor(sched, value, sf_format(&sched->arena, "reduction%d", sched->reduction_count++));
  }
  for (int i = 0; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_TENSOR)
      note_output(sched, graph->outcomes.items[i].value, i);
  for (int i = 0; i < graph->write_backs.count; i++)
    note_output(sched, graph->write_backs.items[i].value, graph->outcomes.count + i);
}

sf_status sf_check_name(const char *name, sf_error *err) {
  if (name && sf_is_plain_name(name)) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID, "a tensor's name must be a short identifier, such as t1.");
}

/* A copy that is never merged with another or rewritten, so that tensors keep their identity. */
static sf_value add_marker(sf_sched *sched, sf_value x) {
  sf_graph *graph = sched->graph;
  sf_node marker = sf_node_on(graph, SF_OP_COPY, SF_COPY(&graph->arena, &x, 1),
                              sf_value_rank(graph, x), sf_value_sizes(graph, x));
  SF_PUSH(&sched->arena, sched->owners, 0);
  return (sf_value){(uint32_t)SF_PUSH(&graph->arena, graph->nodes, marker)};
}

static sf_status add(sf_sched *sched, const char *name, sf_value *x, sf_sched_tensor *out_tensor,
                     sf_error *err) {
  SF_TRY(sf_check_name(name, err));
  SF_TRY(sf_graph_usable(sched->graph, err));
  if (!x || !out_tensor || !sf_operand(sched->graph, "sf_sched_add", *x)) {
    sf_graph_status(sched->graph, NULL);
    return sf_fail(err, SF_ERR_INVALID, "%s needs a tensor of the graph, and a place for it.",
                   name);
  }
  int id = sched->owners.items[x->id];
  bool is_fresh = id && !sf_tensor_of(sched, id)->is_named;
  if (!is_fresh) id = add_tensor(sched, *x = add_marker(sched, *x), NULL);
  sf_tensor_of(sched, id)->name = sf_arena_string(&sched->arena, name);
  sf_tensor_of(sched, id)->is_named = true;
  out_tensor->id = (uint32_t)id;
  return SF_OK;
}

sf_status sf_sched_add(sf_sched *sched, const char *name, sf_value *x, sf_sched_tensor *out_tensor,
                       sf_error *err) {
  SF_SCHEDULING(sched, err, add(sched, name, x, out_tensor, err));
}

sf_status sf_find_tensor(sf_sched *sched, sf_sched_tensor handle, sf_user_tensor **out_tensor,
                         sf_error *err) {
  if (!handle.id || handle.id >= (uint32_t)sched->tensors.count)
    return sf_fail(err, SF_ERR_INVALID, "the schedule has no tensor %" PRIu32 ". Add it first.",
                   handle.id);
  *out_tensor = sf_tensor_of(sched, (int)handle.id);
  return SF_OK;
}

int sf_next_partial(const sf_sched *sched, int tensor) {
  for (int id = 1; id < sched->tensors.count; id++)
    if (sf_tensor_of(sched, id)->partial == tensor) return id;
  return 0;
}

bool *sf_related_tensors(sf_arena *arena, const sf_sched *sched, int from, bool is_down) {
  bool *is_related = SF_NEW(arena, bool, sched->tensors.count);
  is_related[from] = true;
  for (bool grew = true; grew;) {
    grew = false;
    for (int step = 1; step < sched->tensors.count; step++) {
      int consumer = is_down ? step : sched->tensors.count - step;
      const sf_user_tensor *tensor = sf_tensor_of(sched, consumer);
      for (int i = 0; i < tensor->reads.count; i++) {
        int producer = tensor->reads.items[i].producer;
        int near = is_down ? producer : consumer, far = is_down ? consumer : producer;
        if (is_related[near] && !is_related[far]) grew = is_related[far] = true;
      }
    }
  }
  return is_related;
}

static sf_loop_info describe_loop(const sf_sched *sched, const sf_user_tensor *tensor, int axis) {
  int place = sf_position_of(&tensor->loops, axis);
  return (sf_loop_info){(uint32_t)axis, sf_loop_extent(sched, tensor, axis),
                        place < 0 ? SF_LOOP_SERIAL : tensor->types[place],
                        sf_is_reducing(sched, tensor, axis), sf_is_broadcast(sched, tensor, axis)};
}

static sf_status describe(sf_sched *sched, sf_sched_tensor handle, sf_sched_info *out,
                          sf_error *err) {
  sf_user_tensor *tensor = NULL;
  SF_TRY(sf_find_tensor(sched, handle, &tensor, err));
  *out = (sf_sched_info){.name = tensor->name,
                         .memory = tensor->memory,
                         .inlined_loops = tensor->at,
                         .axis_count = tensor->base.count,
                         .loop_count = tensor->loops.count};
  for (int i = 0; i < out->axis_count; i++)
    out->axes[i] = describe_loop(sched, tensor, tensor->base.axes[i]);
  for (int i = 0; i < out->loop_count; i++)
    out->loops[i] = describe_loop(sched, tensor, tensor->loops.axes[i]);
  return sf_env_status(sched->graph->env, err);
}

sf_status sf_sched_describe(sf_sched *sched, sf_sched_tensor tensor, sf_sched_info *out_info,
                            sf_error *err) {
  SF_SCHEDULING(sched, err, describe(sched, tensor, out_info, err));
}

sf_status sf_sched_tensor_count(sf_sched *sched, int *out_count, sf_error *err) {
  SF_SCHEDULING(sched, err, (*out_count = sched->tensors.count - 1, SF_OK));
}
