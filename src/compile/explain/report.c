#include "compile/explain/report.h"

#include "graph/text/listing.h"
#include "graph/text/reader.h"

#include <stdlib.h>

typedef struct {
  sf_report shown; /* first, so that a report's address is its builder's */
  sf_arena arena;
  /* The rest serves only while the report is put together. */
  const sf_graph *graph;
  int *places;         /* for each node, the statement that shows its value, or -1 */
  bool *has_statement; /* of its own */
  int *last_steps;     /* for each statement, the last step that lists it, from 1 */
  sf_sym_code *code;
  int64_t *values; /* its slots, which start with the symbols */
  int room;
  SF_LIST(sf_report_step) steps;
  SF_LIST(sf_report_kernel) kernels; /* of the last step */
  SF_LIST(sf_report_padding) paddings;
} builder;

sf_report *sf_report_create(void) { return sf_heap_alloc(sizeof(builder)); }

void sf_report_destroy(sf_report *report) {
  if (report) sf_arena_free(&((builder *)report)->arena);
  free(report);
}

static const char *kept(builder *self, const char *text) {
  return text ? sf_arena_string(&self->arena, text) : NULL;
}

static const char *sizes_text(builder *self, int count, const sf_sym *sizes) {
  sf_text text = {.arena = &self->arena};
  for (int i = 0; i < count; i++)
    sf_text_add(&text, "%s%s", i ? ", " : "", sf_sym_text(self->graph->env, sizes[i]));
  return sf_format(&self->arena, "[%s]", sf_text_string(&text));
}

static const char *type_text(builder *self, sf_dtype dtype, int rank, const sf_sym *sizes) {
  return sf_format(&self->arena, "%s%s", sf_dtype_short_name(dtype), sizes_text(self, rank, sizes));
}

static void link_operands(builder *self, sf_report_node *shown, int count, const sf_value *values) {
  int *operands = SF_NEW(&self->arena, int, count);
  for (int i = 0; i < count; i++)
    if (self->places[values[i].id] >= 0)
      operands[shown->operand_count++] = self->places[values[i].id];
  shown->operands = operands;
}

static void describe_port(builder *self, sf_report_node *shown, sf_port port) {
  shown->name = kept(self, port.name ? port.name : "output");
  if (port.kind == SF_PORT_TENSOR)
    shown->type = type_text(self, port.dtype, port.rank, port.sizes);
  else
    shown->type = port.kind == SF_PORT_SIZE ? "size" : sf_dtype_short_name(port.dtype);
}

static void describe_operator(builder *self, sf_report_node *shown, const sf_node *node) {
  shown->kind = SF_NODE_OPERATOR;
  link_operands(self, shown, node->operand_count, node->operands);
  shown->name = sf_op_describe(node->op)->name;
  shown->type = type_text(self, node->dtype, node->rank, node->sizes);
  if (node->op == SF_OP_REDUCE || node->op == SF_OP_ARG_REDUCE || node->op == SF_OP_SCAN)
    shown->name = sf_reduction_name(node->op, node->reduce.combine);
  if (node->op != SF_OP_CALL) return;
  const sf_result_type *first = node->call->results;
  shown->name = kept(self, node->call->name);
  shown->type =
      node->call->result_count ? type_text(self, first->dtype, first->rank, first->sizes) : "";
}

static void describe(builder *self, sf_report_node *shown, sf_statement statement) {
  const sf_graph *graph = self->graph;
  sf_port port;
  shown->text = statement.text;
  shown->kind = statement.kind == SF_LISTED_INPUT ? SF_NODE_INPUT : SF_NODE_OUTPUT;
  if (statement.kind == SF_LISTED_NODE) {
    describe_operator(self, shown, &graph->nodes.items[statement.position]);
    return;
  }
  if (statement.kind == SF_LISTED_INPUT) {
    sf_graph_input(graph, statement.position, &port);
  } else if (statement.kind == SF_LISTED_OUTPUT) {
    sf_graph_output(graph, statement.position, &port);
    link_operands(self, shown, 1, &graph->outcomes.items[statement.position].value);
  } else {
    const sf_write_back *update = &graph->write_backs.items[statement.position];
    sf_graph_input(graph, sf_node_of(graph, update->input)->memory.position, &port);
    link_operands(self, shown, 1, &update->value);
  }
  describe_port(self, shown, port);
}

/* A node without a statement is a constant, or else a broadcast or a result of its operand. */
static void place_nodes(builder *self, const sf_listing *listing) {
  const sf_graph *graph = self->graph;
  self->places = SF_NEW(&self->arena, int, graph->nodes.count);
  self->has_statement = SF_NEW(&self->arena, bool, graph->nodes.count);
  for (int i = 0; i < listing->statements.count; i++) {
    sf_statement statement = listing->statements.items[i];
    uint32_t node = statement.kind == SF_LISTED_NODE ? (uint32_t)statement.position : 0;
    if (statement.kind == SF_LISTED_INPUT)
      node = graph->parameters.items[statement.position].value.id;
    self->places[node] = i;
    self->has_statement[node] = node != 0;
  }
  for (int i = 0; i < graph->nodes.count; i++) {
    const sf_node *node = &graph->nodes.items[i];
    if (!self->has_statement[i])
      self->places[i] = node->operand_count ? self->places[node->operands[0].id] : -1;
  }
}

static void add_symbols(builder *self, const int *uses, const int64_t *slots) {
  const sf_env *env = self->graph->env;
  const int *sources = sf_symbol_sources(&self->arena, self->graph);
  int count = sf_env_symbol_count(env);
  self->code = sf_sym_code_create(&self->arena, self->graph->env);
  self->room = sf_sym_code_size(self->code);
  self->values = SF_NEW(&self->arena, int64_t, self->room);
  self->shown.symbols = SF_NEW(&self->arena, sf_report_symbol, count);
  for (int i = 0; i < count; i++) {
    sf_symbol_info symbol = sf_env_symbol(env, i);
    self->values[i] = sources[i] == SF_BY_ARGUMENT ? slots[i] : SF_UNKNOWN;
    if (uses[i])
      self->shown.symbols[self->shown.symbol_count++] = (sf_report_symbol){
          kept(self, symbol.name), symbol.bounds.min, symbol.bounds.max, self->values[i]};
  }
}

static void add_conditions(builder *self) {
  sf_env *env = self->graph->env;
  self->shown.condition_count = sf_env_condition_count(env);
  self->shown.conditions = SF_NEW(&self->arena, sf_report_condition, self->shown.condition_count);
  for (int i = 0; i < self->shown.condition_count; i++) {
    sf_condition condition = sf_env_condition(env, i);
    self->shown.conditions[i] =
        (sf_report_condition){kept(self, sf_sym_text(env, condition.condition)),
                              kept(self, condition.reason), condition.is_guard};
  }
}

void sf_report_add_graph(sf_report *report, const sf_graph *graph, const sf_machine *machine,
                         const int64_t *slots) {
  builder *self = (builder *)report;
  self->graph = graph;
  report->target = machine->is_cuda ? "cuda-emulated" : "cpu";
  if (machine->device.kind == SF_DEVICE_CUDA)
    report->target =
        sf_format(&self->arena, "cuda:%d (sm_%d)", machine->device.index, machine->arch);
  sf_listing listing = sf_list_graph(&self->arena, graph);
  place_nodes(self, &listing);
  report->node_count = listing.statements.count;
  self->last_steps = SF_NEW(&self->arena, int, report->node_count);
  report->nodes = SF_NEW(&self->arena, sf_report_node, report->node_count);
  for (int i = 0; i < report->node_count; i++)
    describe(self, &report->nodes[i], listing.statements.items[i]);
  add_symbols(self, listing.symbol_uses, slots);
  add_conditions(self);
}

static int compare_ints(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

typedef SF_LIST(int) place_list;

static void enlist(builder *self, place_list *members, int place) {
  int step = self->steps.count + 1;
  if (self->shown.nodes[place].kind != SF_NODE_OPERATOR || self->last_steps[place] == step) return;
  self->last_steps[place] = step;
  SF_PUSH(&self->arena, *members, place);
}

void sf_report_add_step(sf_report *report, sf_step_kind kind, int count, const sf_value *nodes,
                        const char *unfused) {
  builder *self = (builder *)report;
  sf_report_step step = {.kind = kind, .unfused = kept(self, unfused)};
  place_list members = {0};
  for (int i = 0; i < count; i++) {
    const sf_node *node = sf_node_of(self->graph, nodes[i]);
    if (node->op == SF_OP_CALL) step.token = node->call->token;
    if (self->has_statement[nodes[i].id]) enlist(self, &members, self->places[nodes[i].id]);
  }
  /* A view that is read in place is shown with its first reader. */
  for (int i = 0; i < members.count; i++) {
    const sf_report_node *member = &report->nodes[members.items[i]];
    for (int k = 0; k < member->operand_count; k++)
      if (!self->last_steps[member->operands[k]]) enlist(self, &members, member->operands[k]);
  }
  if (members.count) qsort(members.items, (size_t)members.count, sizeof(int), compare_ints);
  step.nodes = members.items;
  step.node_count = members.count;
  SF_PUSH(&self->arena, self->steps, step);
  memset(&self->kernels, 0, sizeof self->kernels);
  report->steps = self->steps.items;
  report->step_count = self->steps.count;
}

void sf_report_add_choice(sf_report *report, const char *choice) {
  report->steps[report->step_count - 1].choice = kept((builder *)report, choice);
}

void sf_report_add_kernel(sf_report *report, sf_report_kernel kernel) {
  builder *self = (builder *)report;
  kernel.name = kept(self, kernel.name);
  kernel.variant = kept(self, kernel.variant);
  kernel.source = kept(self, kernel.source);
  kernel.schedule = kept(self, kernel.schedule);
  kernel.grid_expression = kept(self, kernel.grid_expression);
  SF_PUSH(&self->arena, self->kernels, kernel);
  report->steps[report->step_count - 1].kernels = self->kernels.items;
  report->steps[report->step_count - 1].kernel_count = self->kernels.count;
}

typedef struct {
  const int64_t *values;
  bool is_known;
} knowledge;

static void note_symbol(void *context, int position) {
  knowledge *about = context;
  about->is_known &= about->values[position] != SF_UNKNOWN;
}

int64_t sf_report_value(const sf_report *report, sf_sym size) {
  builder *self = (builder *)report;
  knowledge about = {self->values, true};
  sf_sym_each_symbol(self->graph->env, size, note_symbol, &about);
  if (!about.is_known) return SF_UNKNOWN;
  int done = sf_sym_code_size(self->code), slot = sf_sym_code_slot(self->code, size);
  int needed = sf_sym_code_size(self->code);
  if (needed > self->room) {
    self->room = 2 * needed;
    self->values = memcpy(SF_NEW(&self->arena, int64_t, self->room), self->values,
                          sizeof(int64_t) * (size_t)done);
  }
  return sf_sym_code_run(self->code, self->values, done, needed) ? self->values[slot] : SF_UNKNOWN;
}

void sf_report_add_padding(sf_report *report, sf_value node, const sf_sym *strides) {
  builder *self = (builder *)report;
  int rank = sf_value_rank(self->graph, node);
  if (self->places[node.id] < 0) return;
  sf_text values = {.arena = &self->arena};
  bool is_known = true;
  for (int axis = 0; axis < rank; axis++) {
    int64_t value = sf_report_value(report, strides[axis]);
    is_known &= value != SF_UNKNOWN;
    sf_text_add(&values, "%s%" PRId64, axis ? ", " : "", value);
  }
  sf_report_padding padding = {self->places[node.id], sizes_text(self, rank, strides), NULL};
  if (is_known) padding.values = sf_format(&self->arena, "[%s]", sf_text_string(&values));
  SF_PUSH(&self->arena, self->paddings, padding);
  report->paddings = self->paddings.items;
  report->padding_count = self->paddings.count;
}
