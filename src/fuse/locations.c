/* Deciding where values live, so that they are computed into the memory that wants them. */
#include "fuse/planner.h"

static sf_location add_buffer(sf_planner *p, sf_buffer buffer) {
  buffer.last_read = buffer.last_write = -1;
  return (sf_location){SF_PUSH(p->arena, p->plan->buffers, buffer), buffer.strides, p->zero};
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

sf_location sf_new_location(sf_planner *p, sf_value value) {
  return add_buffer(
      p, describe(p, value, sf_dense_strides(p, value), !p->nodes[value.id].is_reshaped));
}

static sf_location view_of(sf_planner *p, const sf_node *node, sf_location location) {
  const sf_node *from = sf_planned(p, node->operands[0]);
  if (node->op == SF_OP_STRIDED)
    return (sf_location){location.buffer, node->memory.strides,
                         sf_sym_add(p->env, location.offset, node->memory.offset)};
  if (node->op == SF_OP_RESHAPE) {
    location.strides = sf_restride(p, from, location.strides, node);
    return location.strides ? location : (sf_location){0};
  }
  sf_sym *strides = SF_NEW(p->arena, sf_sym, node->rank);
  for (int axis = 0; axis < node->rank; axis++) {
    strides[axis] = location.strides[node->op == SF_OP_PERMUTE ? node->order[axis] : axis];
    if (node->op == SF_OP_EXPAND && sf_sym_is(p->env, from->sizes[axis], 1) &&
        !sf_sym_is(p->env, node->sizes[axis], 1))
      strides[axis] = p->zero;
    if (node->op != SF_OP_SLICE) continue;
    sf_sym skipped = sf_sym_mul(p->env, node->slice.start[axis], strides[axis]);
    location.offset = sf_sym_add(p->env, location.offset, skipped);
    strides[axis] = sf_sym_mul(p->env, strides[axis], node->slice.step[axis]);
  }
  location.strides = strides;
  return location;
}

sf_location sf_location_of(sf_planner *p, sf_value value, sf_value *out_root) {
  const sf_node *node = sf_planned(p, value);
  const sf_node_plan *plan = &p->nodes[value.id];
  *out_root = value;
  if (plan->is_alias) sf_location_of(p, node->operands[0], out_root);
  if (plan->is_root || !(sf_op_describe(node->op)->flags & SF_VIEW)) return plan->location;
  sf_location location = sf_location_of(p, node->operands[0], out_root);
  return location.buffer ? view_of(p, node, location) : location;
}

static sf_location location_of(sf_planner *p, sf_value value) {
  return sf_location_of(p, value, &value);
}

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
  if (p->nodes[value.id].is_root || p->schedules_tensors) return NULL;
  if (node->op == SF_OP_RESHAPE)
    return sf_restride(p, node, strides, sf_planned(p, node->operands[0]));
  if (node->op != SF_OP_PERMUTE) return NULL;
  sf_sym *unpermuted = SF_NEW(p->arena, sf_sym, node->rank);
  for (int axis = 0; axis < node->rank; axis++) unpermuted[node->order[axis]] = strides[axis];
  return unpermuted;
}

static bool can_materialize(sf_planner *p, sf_value value, sf_location location) {
  const sf_node *node = sf_planned(p, value);
  return !location_of(p, value).buffer && is_known_at(p, sf_buffer_of(p, location.buffer), value) &&
         (node->op != SF_OP_LAYOUT ||
          sf_same_strides(p, node, location.strides, node->memory.strides));
}

/* Makes a root of the value, or of what it is a mere rearrangement of. Returns that root. */
static sf_value materialize(sf_planner *p, sf_value value, sf_location location) {
  for (;;) {
    const sf_node *node = sf_planned(p, value);
    sf_node_plan *plan = &p->nodes[value.id];
    sf_location inner = {location.buffer, strides_for_operand(p, value, location.strides),
                         location.offset};
    bool is_own =
        !inner.strides || !can_materialize(p, node->operands[0], inner) ||
        (node->op == SF_OP_LAYOUT && sf_planned(p, node->operands[0])->op == SF_OP_LAYOUT);
    plan->is_alias = !is_own && node->op == SF_OP_LAYOUT;
    if (is_own || plan->is_alias) plan->location = location, plan->is_root = true;
    if (is_own) return value;
    value = node->operands[0];
    location = inner;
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
    p->nodes[at.id].location = p->nodes[base.id].location;
  p->plan->assumes_disjoint_inputs = true;
}

void sf_read_from_input(sf_planner *p, sf_task written, int step) {
  sf_value root = written.node;
  while (p->nodes[root.id].is_alias ||
         (!p->nodes[root.id].is_root && sf_planned(p, root)->op == SF_OP_RESHAPE))
    root = sf_planned(p, root)->operands[0];
  sf_location place = location_of(p, written.node);
  sf_buffer *own = sf_buffer_of(p, place.buffer);
  if (!p->may_update_early || !p->nodes[root.id].is_root || p->nodes[root.id].step != step ||
      own->kind != SF_BUFFER_OWN || own->is_returned || own->is_padded || own->last_read <= step ||
      own->last_write != step ||
      !sf_same_strides(p, sf_planned(p, written.node), place.strides, written.to.strides))
    return;
  for (int id = 1; id < p->graph->nodes.count; id++)
    if (p->nodes[id].location.buffer == place.buffer)
      p->nodes[id].location.buffer = written.to.buffer;
  for (int later = step + 1; later <= own->last_read; later++) {
    const sf_plan_step *reader = &p->plan->steps.items[later];
    for (int i = 0; i < sf_planned(p, reader->node)->operand_count; i++)
      if (reader->operands[i].buffer == place.buffer)
        reader->operands[i].buffer = written.to.buffer;
  }
  own->last_read = -1;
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

static sf_location locate_output(sf_planner *p, int position) {
  const sf_outcome *outcome = &p->graph->outcomes.items[position];
  sf_value value = outcome->value;
  sf_buffer wanted =
      describe(p, value, outcome->strides ? outcome->strides : sf_dense_strides(p, value),
               p->padding->pad_outputs && !is_viewed(p->graph, position));
  sf_location location = location_of(p, value);
  if (location.buffer && is_whole_result(p, value) &&
      !sf_buffer_of(p, location.buffer)->is_returned &&
      sf_same_strides(p, sf_planned(p, value), location.strides, wanted.strides)) {
    location.strides = wanted.strides;
  } else {
    location = add_buffer(p, wanted);
    if (can_materialize(p, value, location))
      materialize(p, value, location);
    else
      SF_PUSH(p->arena, p->output_copies, (sf_task){SF_TASK_COPY, value, location, {0}});
  }
  sf_buffer_of(p, location.buffer)->is_returned = true;
  return location;
}

static void locate_layout(sf_planner *p, sf_value value) {
  const sf_node *node = sf_planned(p, value);
  sf_value root;
  sf_location location = sf_location_of(p, node->operands[0], &root);
  if (location.buffer && sf_planned(p, root)->op != SF_OP_LAYOUT &&
      sf_same_strides(p, node, location.strides, node->memory.strides)) {
    p->nodes[value.id].location =
        (sf_location){location.buffer, node->memory.strides, location.offset};
    p->nodes[value.id].is_alias = true;
  } else {
    materialize(p, value, add_buffer(p, describe(p, value, node->memory.strides, false)));
  }
}

static void locate(sf_planner *p, sf_value value) {
  if (!location_of(p, value).buffer) materialize(p, value, sf_new_location(p, value));
}

static void locate_given(sf_planner *p) {
  for (uint32_t id = 1; id < (uint32_t)p->graph->nodes.count; id++) {
    const sf_node *node = &p->graph->nodes.items[id];
    if (node->op != SF_OP_INPUT && node->op != SF_OP_RESULT) continue;
    p->nodes[id].step = -1;
    p->nodes[id].location = add_buffer(
        p, (sf_buffer){.kind = node->op == SF_OP_INPUT ? SF_BUFFER_ARGUMENT : SF_BUFFER_RESULT,
                       .node = {id},
                       .strides = node->memory.strides});
  }
}

/* From the last node back, so that a scatter has its location before its base asks for one. */
static void locate_roots(sf_planner *p) {
  for (uint32_t id = (uint32_t)p->graph->nodes.count - 1; id > 0; id--) {
    const sf_node *node = &p->graph->nodes.items[id];
    sf_node_plan *plan = &p->nodes[id];
    if (plan->is_root && !plan->location.buffer)
      plan->location = sf_new_location(p, (sf_value){id});
    if (consumes_base(p, node) && sf_planned(p, node->operands[0])->op == SF_OP_SCATTER &&
        can_materialize(p, node->operands[0], plan->location))
      p->nodes[node->operands[0].id].location = plan->location;
  }
}

static void locate_operands(sf_planner *p) {
  const sf_graph *graph = p->graph;
  for (int id = 1; id < graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    for (int i = 0; i < node->operand_count && (node->op == SF_OP_CALL || node->op == SF_OP_ITEM);
         i++)
      locate(p, node->operands[i]);
  }
  for (int i = 0; i < graph->write_backs.count; i++) locate(p, graph->write_backs.items[i].value);
}

void sf_assign_locations(sf_planner *p) {
  const sf_graph *graph = p->graph;
  add_buffer(p, (sf_buffer){0});
  locate_given(p);
  for (int i = 0; i < graph->write_backs.count && p->may_update_early; i++)
    scatter_into_input(p, graph->write_backs.items[i]);
  p->plan->outputs = SF_NEW(p->arena, sf_location, graph->outcomes.count);
  for (int i = 0; i < graph->outcomes.count; i++)
    if (graph->outcomes.items[i].kind == SF_OUT_TENSOR) p->plan->outputs[i] = locate_output(p, i);
  for (uint32_t id = 1; id < (uint32_t)graph->nodes.count; id++)
    if (graph->nodes.items[id].op == SF_OP_LAYOUT && !p->nodes[id].location.buffer)
      locate_layout(p, (sf_value){id});
  locate_operands(p);
  locate_roots(p);
}
