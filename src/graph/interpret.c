/* interpret.c: running a graph node by node. Every value gets a tensor of its own from the host,
 * and gives it back after its last use. */
#include "base/scalar.h"
#include "device/target.h"
#include "graph/bind_plan.h"
#include "graph/evaluate.h"
#include "graph/products/products.h"

typedef struct {
  bool is_live, is_owned;
  int last_use, stage;
  /* A call's results, which it holds until their nodes take them. */
  sf_tensor *results;
  bool *holds_result;
  bool *is_known; /* for each size and stride of the results: has a value before the call */
} node_state;

typedef struct {
  sf_arena arena, scratch;
  const sf_graph *graph;
  const sf_host *host;
  int argument_count;
  const sf_datum *arguments;
  sf_datum *results;
  int result_count; /* how many are finished */
  sf_sym_code *code;
  sf_bind_plan binding;
  int64_t *slots;
  node_state *states;
  sf_tensor *tensors;
} run;

enum { KNOWN_PER_RESULT = 2 * SF_MAX_RANK };

static void add_slot(void *code, sf_sym size) { sf_sym_code_slot(code, size); }

static int64_t value_of(const run *self, sf_sym size) {
  return self->slots[sf_sym_code_slot(self->code, size)];
}

static void values_of(const run *self, int count, const sf_sym *sizes, int64_t *out_values) {
  for (int i = 0; i < count; i++) out_values[i] = value_of(self, sizes[i]);
}

static void plan_call(run *self, const sf_call_spec *call, node_state *state) {
  state->results = SF_NEW(&self->arena, sf_tensor, call->result_count);
  state->holds_result = SF_NEW(&self->arena, bool, call->result_count);
  state->is_known = SF_NEW(&self->arena, bool, (size_t)KNOWN_PER_RESULT * call->result_count);
  for (int i = 0; i < call->size_count; i++) add_slot(self->code, call->sizes[i]);
  for (int i = 0; i < call->result_count; i++) {
    const sf_result_type *type = &call->results[i];
    for (int k = 0; k < 2 * type->rank; k++) {
      sf_sym size = k < type->rank ? type->sizes[k] : type->strides[k - type->rank];
      if (!sf_is_bound(&self->binding, size)) continue;
      state->is_known[KNOWN_PER_RESULT * i + k] = true;
      add_slot(self->code, size);
    }
  }
}

static sf_status plan(run *self, sf_error *err) {
  const sf_graph *graph = self->graph;
  SF_TRY(sf_start_bind_plan(&self->arena, graph, &self->binding, err));
  self->code = self->binding.binder->code;
  const bool *live = sf_live_nodes(&self->arena, graph);
  self->tensors = SF_NEW(&self->arena, sf_tensor, graph->nodes.count);
  self->states = SF_NEW(&self->arena, node_state, graph->nodes.count);
  for (int i = 1; i < graph->nodes.count; i++) {
    if (!live[i]) continue;
    const sf_node *node = &graph->nodes.items[i];
    node_state *state = &self->states[i];
    state->is_live = true;
    for (int k = 0; k < node->operand_count; k++) self->states[node->operands[k].id].last_use = i;
    if (sf_has_results(node)) plan_call(self, node->call, state);
    if (sf_has_results(node) || node->op == SF_OP_ITEM)
      state->stage = sf_plan_stage(&self->binding, (sf_value){(uint32_t)i});
    sf_node_each_size(node, add_slot, self->code);
  }
  for (int i = 0; i < graph->outcomes.count; i++) {
    self->states[graph->outcomes.items[i].value.id].last_use = graph->nodes.count;
    sf_outcome_each_size(&graph->outcomes.items[i], add_slot, self->code);
  }
  for (int i = 0; i < graph->write_backs.count; i++)
    self->states[graph->write_backs.items[i].value.id].last_use = graph->nodes.count;
  self->slots = SF_NEW(&self->arena, int64_t, sf_sym_code_size(self->code));
  return SF_OK;
}

/* With NULL `strides`, the tensor is row-major. */
static sf_status allocate(run *self, sf_dtype dtype, int rank, const sf_sym *sizes,
                          const sf_sym *strides, sf_tensor *out_tensor, sf_error *err) {
  *out_tensor = (sf_tensor){.dtype = dtype, .rank = rank};
  values_of(self, rank, sizes, out_tensor->sizes);
  int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; axis--) {
    out_tensor->strides[axis] = strides ? value_of(self, strides[axis]) : count;
    if (__builtin_mul_overflow(count, sf_max(out_tensor->sizes[axis], 1), &count))
      return sf_fail(err, SF_ERR_LIMIT,
                     "a tensor has more than 2^63 elements. Pass smaller sizes.");
  }
  return self->host->allocate(self->host->context, out_tensor, err);
}

static void release_node(run *self, int position) {
  node_state *state = &self->states[position];
  const sf_host *host = self->host;
  if (state->is_owned) host->release(host->context, self->tensors[position].owner);
  state->is_owned = false;
  int count = state->holds_result ? self->graph->nodes.items[position].call->result_count : 0;
  for (int i = 0; i < count; i++)
    if (state->holds_result[i]) host->release(host->context, state->results[i].owner);
  state->holds_result = NULL;
}

static sf_node_numbers numbers_of(const run *self, const sf_node *node) {
  sf_node_numbers numbers = {.number = 0};
  switch (node->op) {
  case SF_OP_SIZE: numbers.number = value_of(self, node->size); break;
  case SF_OP_PAD: values_of(self, node->rank, node->before, numbers.starts); break;
  case SF_OP_SLICE:
    values_of(self, node->rank, node->slice.start, numbers.starts);
    values_of(self, node->rank, node->slice.step, numbers.steps);
    break;
  case SF_OP_STRIDED:
    values_of(self, node->rank, node->memory.strides, numbers.steps);
    numbers.number = value_of(self, node->memory.offset);
    break;
  default: break;
  }
  return numbers;
}

static sf_status compute(run *self, const sf_node *node, int position, sf_error *err) {
  sf_tensor *tensor = &self->tensors[position];
  SF_TRY(allocate(self, node->dtype, node->rank, node->sizes,
                  node->op == SF_OP_LAYOUT ? node->memory.strides : NULL, tensor, err));
  self->states[position].is_owned = true;
  if (node->op == SF_OP_SCALAR) {
    const sf_datum *argument = &self->arguments[node->memory.position];
    sf_scalar_store(tensor->data, node->dtype, sf_scalar_argument(argument, node->dtype));
    return SF_OK;
  }
  sf_node_numbers numbers = numbers_of(self, node);
  return sf_evaluate_node(node, &numbers, self->tensors, tensor, err);
}

/* With NULL `is_known`, all is known. */
static sf_tensor describe_result(const run *self, const sf_result_type *type,
                                 const bool *is_known) {
  sf_tensor result = {.dtype = type->dtype, .rank = type->rank};
  for (int axis = 0; axis < type->rank; axis++) {
    result.sizes[axis] = !is_known || is_known[axis] ? value_of(self, type->sizes[axis]) : -1;
    result.strides[axis] =
        !is_known || is_known[type->rank + axis] ? value_of(self, type->strides[axis]) : -1;
  }
  return result;
}

static sf_status evaluate_product(run *self, const sf_node *node, const sf_tensor *operands,
                                  node_state *state, sf_error *err) {
  const sf_product *product = &node->library_call->product;
  if (node->call->has_effects)
    return sf_fail(err, SF_ERR_HOST,
                   "attention with dropout needs a host with a `product` function");
  for (int i = 0; i < node->call->result_count; i++) {
    const sf_result_type *type = &node->call->results[i];
    const bool *is_known = &state->is_known[KNOWN_PER_RESULT * i + type->rank];
    bool has_strides = !memchr(is_known, false, (size_t)type->rank);
    SF_TRY(allocate(self, type->dtype, type->rank, type->sizes, has_strides ? type->strides : NULL,
                    &state->results[i], err));
    state->holds_result[i] = true;
  }
  sf_evaluate_product(&self->scratch, product, operands, state->results);
  sf_arena_free(&self->scratch);
  return SF_OK;
}

static sf_status make_call(run *self, const sf_node *node, node_state *state, sf_error *err) {
  const sf_host *host = self->host;
  const sf_call_spec *call = node->call;
  if (node->op == SF_OP_CALL && !host->call)
    return sf_fail(err, SF_ERR_HOST, "the program calls %s, but its host has no `call` function",
                   call->name);
  sf_tensor *operands = SF_NEW(&self->arena, sf_tensor, call->operand_count);
  for (int i = 0; i < call->operand_count; i++) operands[i] = self->tensors[call->operands[i].id];
  int64_t *sizes = SF_NEW(&self->arena, int64_t, call->size_count);
  values_of(self, call->size_count, call->sizes, sizes);
  for (int i = 0; i < call->result_count; i++)
    state->results[i] =
        describe_result(self, &call->results[i], &state->is_known[(size_t)KNOWN_PER_RESULT * i]);
  if (node->op == SF_OP_CALL)
    SF_TRY(host->call(host->context, call->token, call->operand_count, operands, call->size_count,
                      sizes, call->result_count, state->results, err));
  else if (host->product && node->op != SF_OP_SORT)
    SF_TRY(
        host->product(host->context, &node->library_call->product, operands, state->results, err));
  else
    SF_TRY(evaluate_product(self, node, operands, state, err));
  for (int i = 0; i < call->result_count; i++) state->holds_result[i] = true;
  if (state->stage)
    SF_TRY(sf_bind_results(self->binding.binder, state->stage, state->results, self->slots, err));
  for (int i = 0; i < call->result_count; i++) {
    sf_tensor declared = describe_result(self, &call->results[i], NULL);
    SF_TRY(sf_check_result(call->name, i, &declared, &state->results[i], err));
  }
  return SF_OK;
}

static sf_status run_node(run *self, int position, sf_error *err) {
  const sf_node *node = &self->graph->nodes.items[position];
  node_state *state = &self->states[position];
  uint32_t first = node->operand_count ? node->operands[0].id : 0;
  switch (node->op) {
  case SF_OP_INPUT:
    self->tensors[position] = self->arguments[node->memory.position].tensor;
    return SF_OK;
  case SF_OP_ITEM:
    return sf_bind_item(self->binding.binder, state->stage,
                        sf_scalar_load(self->tensors[first].data, node->dtype).integer, self->slots,
                        err);
  case SF_OP_RESULT:
    self->tensors[position] = self->states[first].results[node->memory.position];
    self->states[first].holds_result[node->memory.position] = false;
    state->is_owned = true;
    return SF_OK;
  default:
    return sf_has_results(node) ? make_call(self, node, state, err)
                                : compute(self, node, position, err);
  }
}

static sf_status make_view(run *self, const sf_outcome *outcome, sf_tensor *view, sf_error *err) {
  if (!self->host->view)
    return sf_fail(err, SF_ERR_HOST, "an output is a view, but the host has no `view` function");
  const sf_datum *bases = outcome->kind == SF_OUT_INPUT_VIEW ? self->arguments : self->results;
  const sf_tensor *base = &bases[outcome->base].tensor;
  *view = (sf_tensor){.dtype = base->dtype, .device = base->device, .rank = outcome->rank};
  values_of(self, outcome->rank, outcome->sizes, view->sizes);
  values_of(self, outcome->rank, outcome->strides, view->strides);
  if (base->data)
    view->data = (char *)base->data + value_of(self, outcome->size) * sf_dtype_bytes(base->dtype);
  return self->host->view(self->host->context, base, view, err);
}

static sf_status make_result(run *self, const sf_outcome *outcome, sf_datum *result,
                             sf_error *err) {
  if (outcome->kind == SF_OUT_SIZE) {
    *result = (sf_datum){.kind = SF_DATUM_INTEGER, .scalar.integer = value_of(self, outcome->size)};
    return SF_OK;
  }
  result->kind = SF_DATUM_TENSOR;
  if (outcome->kind != SF_OUT_TENSOR) return make_view(self, outcome, &result->tensor, err);
  const sf_tensor *value = &self->tensors[outcome->value.id];
  SF_TRY(allocate(self, value->dtype, outcome->rank, outcome->sizes, outcome->strides,
                  &result->tensor, err));
  sf_copy_elements(&result->tensor, value);
  return SF_OK;
}

/* An input that is itself written back is copied first, as another write may change it. */
static sf_status write_back(run *self, sf_error *err) {
  const sf_graph *graph = self->graph;
  for (int i = 0; i < graph->write_backs.count; i++) {
    uint32_t position = graph->write_backs.items[i].value.id;
    if (self->states[position].is_owned) continue;
    const sf_node *node = &graph->nodes.items[position];
    sf_tensor input = self->tensors[position];
    SF_TRY(
        allocate(self, node->dtype, node->rank, node->sizes, NULL, &self->tensors[position], err));
    self->states[position].is_owned = true;
    sf_copy_elements(&self->tensors[position], &input);
  }
  for (int i = 0; i < graph->write_backs.count; i++) {
    sf_write_back written = graph->write_backs.items[i];
    sf_copy_elements(&self->arguments[sf_node_of(graph, written.input)->memory.position].tensor,
                     &self->tensors[written.value.id]);
  }
  return SF_OK;
}

static sf_status run_graph(run *self, sf_error *err) {
  const sf_graph *graph = self->graph;
  SF_TRY(plan(self, err));
  SF_TRY(sf_bind_arguments(self->binding.binder, (sf_device){SF_DEVICE_CPU, 0},
                           self->argument_count, self->arguments, self->slots, err));
  for (int i = 1; i < graph->nodes.count; i++) {
    if (!self->states[i].is_live) continue;
    SF_TRY(run_node(self, i, err));
    const sf_node *node = &graph->nodes.items[i];
    for (int k = 0; k < node->operand_count; k++)
      if (self->states[node->operands[k].id].last_use == i)
        release_node(self, (int)node->operands[k].id);
  }
  for (; self->result_count < graph->outcomes.count; self->result_count++)
    SF_TRY(make_result(self, &graph->outcomes.items[self->result_count],
                       &self->results[self->result_count], err));
  return write_back(self, err);
}

static sf_status rescued_run(run *self, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, run_graph(self, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_interpret(const sf_graph *graph, const sf_host *host, int argument_count,
                       const sf_datum *arguments, sf_datum *results, sf_error *err) {
  SF_TRY(sf_graph_usable(graph, err));
  if (!host) host = sf_default_host();
  run self = {.graph = graph,
              .host = host,
              .argument_count = argument_count,
              .arguments = arguments,
              .results = results};
  sf_status status = rescued_run(&self, err);
  for (int i = 1; self.states && i < graph->nodes.count; i++) release_node(&self, i);
  for (int i = 0; status != SF_OK && i < self.result_count; i++) {
    if (results[i].kind == SF_DATUM_TENSOR) host->release(host->context, results[i].tensor.owner);
    results[i] = (sf_datum){.kind = SF_DATUM_INTEGER};
  }
  sf_arena_free(&self.arena);
  sf_arena_free(&self.scratch);
  return status;
}
