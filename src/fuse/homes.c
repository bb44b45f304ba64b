/* Deciding where values live, so that they are computed into the memory that wants them. */
#include "fuse/planner.h"

static sf_home add_buffer(sf_planner *p, sf_buffer buffer) {
  buffer.last_read = buffer.last_write = -1;
  return (sf_home){SF_PUSH(p->arena, p->plan->buffers, buffer), buffer.strides, p->zero};
}

static sf_buffer describe(sf_planner *p, sf_value value, const sf_sym *strides, bool may_pad) {
  const sf_node *node = sf_planned(p, value);
  sf_buffer buffer = {.node = value, .strides = strides};
  sf_sym *padded = SF_NEW(p->arena, sf_sym, node->rank);
  if (!may_pad || p->error.status ||
      sf_padded_strides(p->env, p->padding, node->rank, node->sizes, strides,
                        sf_dtype_bytes(node->dtype), padded, &p->error) != SF_OK)
    return buffer;
  buffer.is_padded = !sf_same_strides(p, node, strides, padded);
  buffer.strides = padded;
  return buffer;
}

sf_home sf_new_home(sf_planner *p, sf_value value) {
  return add_buffer(
      p, describe(p, value, sf_dense_strides(p, value), !p->nodes[value.id].is_reshaped));
}

static sf_home view_of(sf_planner *p, const sf_node *node, sf_home home) {
  const sf_node *from = sf_planned(p, node->operands[0]);
  if (node->op == SF_OP_STRIDED)
    return (sf_home){home.buffer, node->memory.strides,
                     sf_sym_add(p->env, home.offset, node->memory.offset)};
  if (node->op == SF_OP_RESHAPE) {
    home.strides = sf_restride(p, from, home.strides, node);
    return home.strides ? home : (sf_home){0};
  }
  sf_sym *strides = SF_NEW(p->arena, sf_sym, node->rank);
  for (int axis = 0; axis < node->rank; axis++) {
    strides[axis] = home.strides[node->op == SF_OP_PERMUTE ? node->order[axis] : axis];
    if (node->op == SF_OP_EXPAND && sf_sym_is(p->env, from->sizes[axis], 1) &&
        !sf_sym_is(p->env, node->sizes[axis], 1))
      strides[axis] = p->zero;
    if (node->op != SF_OP_SLICE) continue;
    sf_sym skipped = sf_sym_mul(p->env, node->slice.start[axis], strides[axis]);
    home.offset = sf_sym_add(p->env, home.offset, skipped);
    strides[axis] = sf_sym_mul(p->env, strides[axis], node->slice.step[axis]);
  }
  home.strides = strides;
  return home;
}

sf_home sf_window_of(sf_planner *p, sf_value value, sf_value *out_root) {
  const sf_node *node = sf_planned(p, value);
  const sf_node_plan *plan = &p->nodes[value.id];
  *out_root = value;
  if (plan->is_alias) sf_window_of(p, node->operands[0], out_root);
  if (plan->is_root || !(sf_op_describe(node->op)->flags & SF_VIEW)) return plan->home;
  sf_home home = sf_window_of(p, node->operands[0], out_root);
  return home.buffer ? view_of(p, node, home) : home;
}

static sf_home window_of(sf_planner *p, sf_value value) { return sf_window_of(p, value, &value); }

typedef struct {
  const int *sources;
  int latest;
} binding;

static void note_symbol(void *context, int position) {
  binding *found = context;
  found->latest = (int)sf_max(found->latest, found->sources[position]);
}

/* Whether the buffer's shape is known by the time that this node is computed. */
static bool is_known_at(const sf_planner *p, const sf_buffer *buffer, sf_value value) {
  const sf_node *node = sf_planned(p, buffer->node);
  binding found = {p->symbol_sources, 0};
  for (int axis = 0; axis < node->rank; axis++) {
    sf_sym_each_symbol(p->env, node->sizes[axis], note_symbol, &found);
    sf_sym_each_symbol(p->env, buffer->strides[axis], note_symbol, &found);
  }
  return found.latest < (int)value.id;
}

/* The strides at which the node's operand can be stored in its stead, or NULL. */
static const sf_sym *strides_for_operand(sf_planner *p, sf_value value, const sf_sym *strides) {
  const sf_node *node = sf_planned(p, value);
  if (node->op == SF_OP_LAYOUT) return strides;
  /* A user's loops are over the axes of the very value that is stored. */
  if (p->nodes[value.id].is_root || p->blueprint) return NULL;
  if (node->op == SF_OP_RESHAPE)
    return sf_restride(p, node, strides, sf_planned(p, node->operands[0]));
  if (node->op != SF_OP_PERMUTE) return NULL;
  sf_sym *unpermuted = SF_NEW(p->arena, sf_sym, node->rank);
  for (int axis = 0; axis < node->rank; axis++) unpermuted[node->order[axis]] = strides[axis];
  return unpermuted;
}

static bool can_settle(sf_planner *p, sf_value value, sf_home home) {
  const sf_node *node = sf_planned(p, value);
  return !window_of(p, value).buffer && is_known_at(p, sf_buffer_of(p, home.buffer), value) &&
         (node->op != SF_OP_LAYOUT || sf_same_strides(p, node, home.strides, node->memory.strides));
}

/* Makes a root of the value, or of what it is a mere rearrangement of. Returns that root. */
static sf_value settle(sf_planner *p, sf_value value, sf_home home) {
  for (;;) {
    const sf_node *node = sf_planned(p, value);
    sf_node_plan *plan = &p->nodes[value.id];
    sf_home inner = {home.buffer, strides_for_operand(p, value, home.strides), home.offset};
    bool is_own =
        !inner.strides || !can_settle(p, node->operands[0], inner) ||
        (node->op == SF_OP_LAYOUT && sf_planned(p, node->operands[0])->op == SF_OP_LAYOUT);
    plan->is_alias = !is_own && node->op == SF_OP_LAYOUT;
    if (is_own || plan->is_alias) plan->home = home, plan->is_root = true;
    if (is_own) return value;
    value = node->operands[0];
    home = inner;
  }
}

/* A scatter works on its base's memory, if nothing else needs the base. */
static bool consumes_base(const sf_planner *p, const sf_node *node) {
  return node->op == SF_OP_SCATTER && p->nodes[node->operands[0].id].uses == 1;
}

static void scatter_into_input(sf_planner *p, sf_write_back written) {
  sf_value base = written.value;
  while (consumes_base(p, sf_planned(p, base))) base = sf_planned(p, base)->operands[0];
  if (base.id != written.input.id || base.id == written.value.id) return;
  for (sf_value at = written.value; at.id != base.id; at = sf_planned(p, at)->operands[0])
    p->nodes[at.id].home = p->nodes[base.id].home;
  p->plan->assumes_disjoint_inputs = true;
}

static bool is_viewed(const sf_graph *graph, int output) {
  for (int i = output + 1; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_RESULT_VIEW &&
        graph->outcomes.items[i].base == output)
      return true;
  return false;
}

static bool is_whole_result(const sf_planner *p, sf_value value) {
  const sf_node *node = sf_planned(p, value);
  while (!p->nodes[value.id].is_root && (node->op == SF_OP_RESHAPE || node->op == SF_OP_PERMUTE))
    node = sf_planned(p, value = node->operands[0]);
  return node->op == SF_OP_RESULT;
}

static sf_home house_output(sf_planner *p, int position) {
  const sf_outcome *outcome = &p->graph->outcomes.items[position];
  sf_value value = outcome->value;
  sf_buffer wanted =
      describe(p, value, outcome->strides ? outcome->strides : sf_dense_strides(p, value),
               p->padding->pad_outputs && !is_viewed(p->graph, position));
  sf_home home = window_of(p, value);
  if (home.buffer && is_whole_result(p, value) && !sf_buffer_of(p, home.buffer)->is_returned &&
      sf_same_strides(p, sf_planned(p, value), home.strides, wanted.strides)) {
    home.strides = wanted.strides;
  } else {
    home = add_buffer(p, wanted);
    if (can_settle(p, value, home))
      settle(p, value, home);
    else
      SF_PUSH(p->arena, p->output_copies, (sf_task){SF_TASK_COPY, value, home, {0}});
  }
  sf_buffer_of(p, home.buffer)->is_returned = true;
  return home;
}

static void house_layout(sf_planner *p, sf_value value) {
  const sf_node *node = sf_planned(p, value);
  sf_value root;
  sf_home home = sf_window_of(p, node->operands[0], &root);
  if (home.buffer && sf_planned(p, root)->op != SF_OP_LAYOUT &&
      sf_same_strides(p, node, home.strides, node->memory.strides)) {
    p->nodes[value.id].home = (sf_home){home.buffer, node->memory.strides, home.offset};
    p->nodes[value.id].is_alias = true;
  } else {
    settle(p, value, add_buffer(p, describe(p, value, node->memory.strides, false)));
  }
}

static void house(sf_planner *p, sf_value value) {
  if (!window_of(p, value).buffer) settle(p, value, sf_new_home(p, value));
}

static void house_given(sf_planner *p) {
  for (uint32_t id = 1; id < (uint32_t)p->graph->nodes.count; id++) {
    const sf_node *node = &p->graph->nodes.items[id];
    if (node->op != SF_OP_INPUT && node->op != SF_OP_RESULT) continue;
    p->nodes[id].step = -1;
    p->nodes[id].home = add_buffer(
        p, (sf_buffer){.kind = node->op == SF_OP_INPUT ? SF_BUFFER_ARGUMENT : SF_BUFFER_RESULT,
                       .node = {id},
                       .strides = node->memory.strides});
  }
}

/* From the last node back, so that a scatter has its home before its base asks for one. */
static void house_roots(sf_planner *p) {
  for (uint32_t id = (uint32_t)p->graph->nodes.count - 1; id > 0; id--) {
    const sf_node *node = &p->graph->nodes.items[id];
    sf_node_plan *plan = &p->nodes[id];
    if (plan->is_root && !plan->home.buffer) plan->home = sf_new_home(p, (sf_value){id});
    if (consumes_base(p, node) && sf_planned(p, node->operands[0])->op == SF_OP_SCATTER &&
        can_settle(p, node->operands[0], plan->home))
      p->nodes[node->operands[0].id].home = plan->home;
  }
}

static void house_operands(sf_planner *p) {
  const sf_graph *graph = p->graph;
  for (int id = 1; id < graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    for (int i = 0; i < node->operand_count && (node->op == SF_OP_CALL || node->op == SF_OP_ITEM);
         i++)
      house(p, node->operands[i]);
  }
  for (int i = 0; i < graph->write_backs.count; i++) house(p, graph->write_backs.items[i].value);
}

void sf_find_homes(sf_planner *p) {
  const sf_graph *graph = p->graph;
  add_buffer(p, (sf_buffer){0});
  house_given(p);
  for (int i = 0; i < graph->write_backs.count && p->may_update_early; i++)
    scatter_into_input(p, graph->write_backs.items[i]);
  p->plan->outputs = SF_NEW(p->arena, sf_home, graph->outcomes.count);
  for (int i = 0; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_TENSOR) p->plan->outputs[i] = house_output(p, i);
  for (uint32_t id = 1; id < (uint32_t)graph->nodes.count; id++)
    if (graph->nodes.items[id].op == SF_OP_LAYOUT && !p->nodes[id].home.buffer)
      house_layout(p, (sf_value){id});
  house_operands(p);
  house_roots(p);
}
