/* gradient_passes.c: dividing a graph into a forward and a backward pass.
 *
 * The backward pass computes again what it needs, down to the values that it loads: inputs, results
 * of work that is not cheap, and values that would take more loads to compute than to store. Of
 * an input that the caller may overwrite it loads a copy, or something smaller that is made of it.
 * Large logits, and the scores of generated attention, are not cheap, but are computed again to
 * save their memory.
 */
#include "graph/copy.h"
#include "graph/logits.h"
#include "graph/softmax.h"
#include "shapefuse/gradient.h"

#include <stdlib.h>

enum { MAX_LOADS = 8 };

/* The values that the backward pass would load to have a node. */
typedef struct {
  int count;
  uint32_t ids[MAX_LOADS];
} loads;

typedef struct {
  const sf_graph *whole;
  int input_count, output_count;
  const bool *stays;
  sf_device device;
  sf_arena arena;
  sf_passes passes;
  bool *in_forward, *in_backward, *is_loaded;
  bool *uses_symbol;
  SF_LIST(sf_backward_source) sources;
} division;

static void mark_operands(const sf_graph *graph, bool *marked, const bool *stops) {
  for (int i = graph->nodes.count - 1; i > 0; i--) {
    const sf_node *node = &graph->nodes.items[i];
    for (int k = 0; marked[i] && !(stops && stops[i]) && k < node->operand_count; k++)
      marked[node->operands[k].id] = true;
  }
  marked[0] = false;
}

static bool is_input(const sf_node *node) {
  return node->op == SF_OP_INPUT || node->op == SF_OP_SCALAR;
}

/* Everything that the first outputs, the updates and the effects need, and every call's results. */
static sf_status find_forward(division *work, sf_error *err) {
  const sf_graph *whole = work->whole;
  bool *is_late = SF_NEW(&work->arena, bool, whole->nodes.count);
  bool *marked = work->in_forward = SF_NEW(&work->arena, bool, whole->nodes.count);
  const int *binders = sf_symbol_sources(&work->arena, whole);
  for (int i = 1; i < whole->nodes.count; i++) {
    const sf_node *node = &whole->nodes.items[i];
    is_late[i] = is_input(node) && node->memory.position >= work->input_count;
    for (int k = 0; k < node->operand_count; k++) is_late[i] |= is_late[node->operands[k].id];
    marked[i] = !is_late[i] && (is_input(node) || sf_has_effects(node));
  }
  for (int i = 0; i < sf_env_symbol_count(whole->env); i++)
    if (binders[i] > 0 && !is_late[binders[i]]) marked[binders[i]] = true;
  for (int i = 0; i < work->output_count; i++) marked[whole->outcomes.items[i].value.id] = true;
  for (int i = 0; i < whole->write_backs.count; i++) {
    marked[whole->write_backs.items[i].input.id] = true;
    marked[whole->write_backs.items[i].value.id] = true;
  }
  mark_operands(whole, marked, NULL);
  for (int i = 1; i < whole->nodes.count; i++) {
    const sf_node *node = &whole->nodes.items[i];
    if (node->op == SF_OP_RESULT) marked[i] = marked[node->operands[0].id];
    if (marked[i] && is_late[i])
      return sf_fail(err, SF_ERR_INVALID,
                     "the forward pass needs an input after the first %d. Declare the inputs of "
                     "the backward pass last.",
                     work->input_count);
  }
  return SF_OK;
}

static bool add_loads(loads *to, const loads *more) {
  for (int i = 0; i < more->count; i++) {
    int at = 0;
    while (at < to->count && to->ids[at] != more->ids[i]) at++;
    if (at == MAX_LOADS) return false;
    to->ids[at] = more->ids[i];
    to->count += at == to->count;
  }
  return true;
}

static bool may_change(const division *work, const sf_node *node) {
  return node->op == SF_OP_INPUT && work->stays && node->memory.position < work->input_count &&
         !work->stays[node->memory.position];
}

/* The position of an output that holds the value and stays, or -1. */
static int staying_output(const division *work, uint32_t id) {
  for (int i = 0; work->stays && i < work->output_count; i++) {
    const sf_outcome *outcome = &work->whole->outcomes.items[i];
    if (work->stays[work->input_count + i] && outcome->kind == SF_OUT_TENSOR &&
        outcome->value.id == id)
      return i;
  }
  return -1;
}

/* Whether to load a value, so as not to copy the inputs that it is computed from. */
static bool spares_copies(const division *work, uint32_t id, const loads *needs) {
  const sf_graph *graph = work->whole;
  double copied = 0;
  for (int i = 0; i < needs->count; i++)
    if (may_change(work, &graph->nodes.items[needs->ids[i]]))
      copied += sf_estimated_bytes(graph, (sf_value){needs->ids[i]});
  return copied > 0 &&
         (graph->nodes.items[id].op == SF_OP_STRIDED ||
          sf_estimated_bytes(graph, (sf_value){id}) < copied || staying_output(work, id) >= 0);
}

/* Storing a value costs a write and a read, so computing it may read as much as two like it. A
 * larger source is read only in part. */
static bool is_cheap(const sf_graph *graph, uint32_t id, loads *needs) {
  const sf_node *node = &graph->nodes.items[id];
  if (is_input(node) || node->op == SF_OP_RESULT || node->op == SF_OP_REDUCE ||
      node->op == SF_OP_ARG_REDUCE || node->op == SF_OP_SCAN || node->op == SF_OP_SCATTER)
    return false;
  if (sf_has_results(node) || node->op == SF_OP_ITEM) return true; /* nothing to store */
  for (int k = 0; k < node->operand_count; k++)
    if (!add_loads(&needs[id], &needs[node->operands[k].id])) return false;
  if (!sf_is_float(node->dtype) || sf_op_describe(node->op)->flags & SF_VIEW) return true;
  double own = sf_estimated_bytes(graph, (sf_value){id}), read = 0;
  for (int i = 0; i < needs[id].count; i++) {
    double bytes = sf_estimated_bytes(graph, (sf_value){needs[id].ids[i]});
    read += bytes < own ? bytes : own;
  }
  return read < 3 * own;
}

/* Marks the large logits and the scores, and what is as large and made of them. */
static bool *find_too_large(division *work) {
  const sf_graph *whole = work->whole;
  const bool *live = sf_live_nodes(&work->arena, whole);
  bool *marked = SF_NEW(&work->arena, bool, whole->nodes.count);
  const sf_copying copying = {work->passes.forward, whole, &work->arena, live, NULL};
  sf_logits logits;
  for (int i = 1; i < whole->nodes.count; i++) {
    sf_mark_attention(&copying, work->device, (sf_value){(uint32_t)i}, work->in_forward, marked);
    if (!work->in_forward[i] ||
        !sf_find_logits(&work->arena, whole, i, live, work->in_forward, &logits))
      continue;
    for (int id = i; id < logits.last; id++) marked[id] |= logits.uses[id - i].kind == SF_BY_COLUMN;
  }
  return marked;
}

static void find_backward(division *work) {
  const sf_graph *whole = work->whole;
  int count = whole->nodes.count;
  loads *needs = SF_NEW(&work->arena, loads, count);
  work->is_loaded = SF_NEW(&work->arena, bool, count);
  work->in_backward = SF_NEW(&work->arena, bool, count);
  const bool *is_too_large = find_too_large(work);
  for (uint32_t i = 1; i < (uint32_t)count; i++) {
    if (is_too_large[i]) continue;
    work->is_loaded[i] = work->in_forward[i]
                             ? !is_cheap(whole, i, needs) || spares_copies(work, i, &needs[i])
                             : is_input(&whole->nodes.items[i]);
    if (work->is_loaded[i]) needs[i] = (loads){1, {i}};
  }
  for (int i = work->output_count; i < whole->outcomes.count; i++)
    work->in_backward[whole->outcomes.items[i].value.id] = true;
  mark_operands(whole, work->in_backward, work->is_loaded);
}

static void copy_nodes(division *work, sf_graph *to, const bool *wanted, sf_value *values) {
  for (int i = 1; i < work->whole->nodes.count && to->error.status == SF_OK; i++)
    if (wanted[i] && !values[i].id)
      values[i] = sf_copy_node(to, &work->arena, &work->whole->nodes.items[i], values);
}

static void build_forward(division *work, sf_value *values) {
  sf_graph first_part = *work->whole;
  first_part.parameters.count = work->input_count;
  first_part.outcomes.count = work->output_count;
  sf_copy_inputs(work->passes.forward, &first_part, values);
  copy_nodes(work, work->passes.forward, work->in_forward, values);
  sf_copy_outputs(work->passes.forward, &first_part, values);
}

static void add_source(division *work, bool is_result, int position) {
  SF_PUSH(&work->arena, work->sources, (sf_backward_source){is_result, position});
}

/* Declares an input of the backward pass. An input that changes is kept as a copy. */
static sf_value load(division *work, uint32_t id, sf_value in_forward) {
  const sf_node *node = &work->whole->nodes.items[id];
  sf_graph *backward = work->passes.backward;
  const sf_parameter *given =
      is_input(node) ? &work->whole->parameters.items[node->memory.position] : NULL;
  if (given && !given->write_back && !may_change(work, node)) {
    add_source(work, false, node->memory.position);
    if (node->op == SF_OP_SCALAR) return sf_scalar_input(backward, given->name, node->dtype);
    return sf_input(backward, given->name, node->dtype, node->rank, node->sizes,
                    node->memory.strides);
  }
  sf_sym dense[SF_MAX_RANK];
  sf_row_major(backward, node->rank, node->sizes, dense);
  bool keeps_strides = sf_is_stored(node) && !given;
  const sf_sym *strides = keeps_strides ? node->memory.strides : dense;
  int position = staying_output(work, id);
  if (position >= 0)
    strides = work->whole->outcomes.items[position].strides;
  else
    position = sf_output(work->passes.forward, in_forward, strides);
  add_source(work, true, position);
  const char *name = sf_format(&work->arena, "saved%d", work->sources.count - 1);
  return sf_input(backward, name, node->dtype, node->rank, node->sizes, strides);
}

static void note_symbol(void *context, int position) {
  ((division *)context)->uses_symbol[position] = true;
}

static void note_size(void *context, sf_sym size) {
  sf_sym_each_symbol(((division *)context)->whole->env, size, note_symbol, context);
}

/* Has the forward pass return each symbol that the backward pass uses and no input gives it. */
static void pass_symbols(division *work) {
  sf_graph *backward = work->passes.backward;
  sf_env *env = backward->env;
  work->uses_symbol = SF_NEW(&work->arena, bool, sf_env_symbol_count(env));
  for (int i = 1; i < backward->nodes.count; i++)
    sf_node_each_size(&backward->nodes.items[i], note_size, work);
  for (int i = 0; i < backward->outcomes.count; i++)
    sf_outcome_each_size(&backward->outcomes.items[i], note_size, work);
  const int *binders = sf_symbol_sources(&work->arena, backward);
  const int *forward_binders = sf_symbol_sources(&work->arena, work->passes.forward);
  for (int i = 0; i < sf_env_symbol_count(env); i++) {
    /* A call whose result has a size of the forward pass would give it too late. */
    bool is_new = binders[i] > 0 && forward_binders[i] == SF_NEVER_BOUND;
    if (!work->uses_symbol[i] || binders[i] == SF_BY_ARGUMENT || is_new) continue;
    sf_symbol_info symbol = sf_env_symbol(env, i);
    add_source(work, true, sf_output_size(work->passes.forward, symbol.symbol));
    sf_size_input(backward, symbol.name, symbol.symbol);
  }
}

static sf_status build_backward(division *work, const sf_value *in_forward, sf_error *err) {
  const sf_graph *whole = work->whole;
  sf_value *values = SF_NEW(&work->arena, sf_value, whole->nodes.count);
  for (int i = 1; i < whole->nodes.count; i++) {
    const sf_node *node = &whole->nodes.items[i];
    if (work->in_backward[i] && work->is_loaded[i])
      values[i] = load(work, (uint32_t)i, in_forward[i]);
    const sf_node *base =
        node->op == SF_OP_STRIDED ? sf_node_of(whole, node->operands[0]) : &whole->nodes.items[0];
    if (work->in_backward[i] && !work->is_loaded[i] && is_input(base) &&
        whole->parameters.items[base->memory.position].write_back)
      return sf_fail(err, SF_ERR_INVALID,
                     "the backward pass needs a strided window on an input that is updated. Take "
                     "the window on a copy of it.");
  }
  copy_nodes(work, work->passes.backward, work->in_backward, values);
  for (int i = work->output_count; i < whole->outcomes.count; i++) {
    sf_outcome outcome = whole->outcomes.items[i];
    if (outcome.kind != SF_OUT_TENSOR)
      return sf_fail(err, SF_ERR_INVALID,
                     "output %d belongs to the backward pass, and must be made by sf_output", i);
    outcome.value = values[outcome.value.id];
    sf_add_outcome(work->passes.backward, &outcome);
  }
  pass_symbols(work);
  return sf_graph_usable(work->passes.backward, err);
}

static sf_status divide(division *work, sf_error *err) {
  if (!work->passes.forward || !work->passes.backward) return sf_out_of_memory(err);
  SF_TRY(find_forward(work, err));
  find_backward(work);
  sf_value *in_forward = SF_NEW(&work->arena, sf_value, work->whole->nodes.count);
  build_forward(work, in_forward);
  SF_TRY(sf_graph_usable(work->passes.forward, err));
  SF_TRY(build_backward(work, in_forward, err));
  SF_TRY(sf_graph_usable(work->passes.forward, err));
  size_t bytes = sizeof *work->sources.items * (size_t)work->sources.count;
  work->passes.sources = sf_heap_alloc(bytes + 1);
  if (!work->passes.sources) return sf_out_of_memory(err);
  if (bytes) memcpy(work->passes.sources, work->sources.items, bytes);
  return SF_OK;
}

static sf_status rescued_division(division *work, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, divide(work, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_split_passes_keeping(const sf_graph *graph, sf_device device, int input_count,
                                  int output_count, const bool *stays, sf_passes *out_passes,
                                  sf_error *err) {
  SF_TRY(sf_graph_usable(graph, err));
  if (input_count < 0 || input_count > graph->parameters.count || output_count < 0 ||
      output_count > graph->outcomes.count)
    return sf_fail(err, SF_ERR_INVALID,
                   "a forward pass cannot have %d inputs and %d outputs: the graph has %d and %d",
                   input_count, output_count, graph->parameters.count, graph->outcomes.count);
  division work = {.whole = graph,
                   .input_count = input_count,
                   .output_count = output_count,
                   .stays = stays,
                   .device = device,
                   .passes = {sf_graph_create(graph->env), sf_graph_create(graph->env), NULL}};
  sf_status status = rescued_division(&work, err);
  sf_arena_free(&work.arena);
  if (status == SF_OK) {
    *out_passes = work.passes;
  } else {
    sf_graph_destroy(work.passes.forward);
    sf_graph_destroy(work.passes.backward);
  }
  return status;
}

sf_status sf_split_passes(const sf_graph *graph, int input_count, int output_count,
                          sf_passes *out_passes, sf_error *err) {
  return sf_split_passes_keeping(graph, (sf_device){SF_DEVICE_CPU, 0}, input_count, output_count,
                                 NULL, out_passes, err);
}
