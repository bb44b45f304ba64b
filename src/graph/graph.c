/* graph.c: a graph's lifetime, and storing each distinct node once. */
#include "graph/build.h"

#include <stdlib.h>

static sf_status add_null_node(sf_graph *graph) {
  SF_PUSH(&graph->arena, graph->nodes, (sf_node){.op = SF_OP_COUNT, .dtype = SF_DTYPE_COUNT});
  return SF_OK;
}

static sf_status start(sf_graph *graph) {
  sf_status status;
  SF_RESCUED(status, add_null_node(graph), SF_ERR_MEMORY);
  return status;
}

sf_graph *sf_graph_create(sf_env *env) {
  sf_graph *graph = env ? sf_heap_alloc(sizeof *graph) : NULL;
  if (!graph) return NULL;
  graph->env = sf_env_retain(env);
  if (start(graph) == SF_OK) return graph;
  sf_graph_destroy(graph);
  return NULL;
}

void sf_graph_destroy(sf_graph *graph) {
  if (!graph) return;
  sf_env_release(graph->env);
  sf_arena_free(&graph->arena);
  free(graph);
}

sf_env *sf_graph_env(const sf_graph *graph) { return graph->env; }

sf_status sf_graph_usable(const sf_graph *graph, sf_error *err) {
  if (!graph) return sf_fail(err, SF_ERR_INVALID, "the graph is NULL");
  if (err && graph->error.status != SF_OK) *err = graph->error;
  return graph->error.status;
}

sf_status sf_graph_status(sf_graph *graph, sf_error *err) {
  sf_status status = sf_graph_usable(graph, err);
  if (graph) graph->error.status = SF_OK;
  return status;
}

sf_value sf_exhausted(sf_graph *graph) {
  (void)sf_out_of_memory(sf_first_error(graph));
  return sf_no_value();
}

static const sf_node *node_or_null(const sf_graph *graph, sf_value x) {
  return &graph->nodes.items[x.id < (uint32_t)graph->nodes.count ? x.id : 0];
}

sf_dtype sf_value_dtype(const sf_graph *graph, sf_value x) { return node_or_null(graph, x)->dtype; }
int sf_value_rank(const sf_graph *graph, sf_value x) { return node_or_null(graph, x)->rank; }
const sf_sym *sf_value_sizes(const sf_graph *graph, sf_value x) {
  return node_or_null(graph, x)->sizes;
}

static void add_word(sf_graph *graph, int64_t word) { SF_PUSH(&graph->arena, graph->key, word); }

static void add_size(void *graph, sf_sym size) { add_word(graph, size.id); }

static void add_text(sf_graph *graph, const char *text) {
  for (; *text; text++) add_word(graph, *text);
}

static void add_call_words(sf_graph *graph, const sf_call_spec *call) {
  add_word(graph, call->token);
  add_word(graph, call->has_effects ? graph->nodes.count : 0);
  add_word(graph, call->size_count);
  add_word(graph, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    add_word(graph, call->results[i].dtype);
    add_word(graph, call->results[i].rank);
  }
  add_text(graph, call->name);
}

static void add_product_words(sf_graph *graph, const sf_library_call *call) {
  const sf_product *product = &call->product;
  add_word(graph, product->op << 16 | product->operands << 8 | product->results);
  add_word(graph, call->copies);
  if (call->score) {
    size_t bytes = offsetof(sf_score, terms) + sizeof(sf_score_term) * (size_t)call->score->count;
    for (size_t at = 0; at < bytes; at += sizeof(int64_t)) {
      int64_t word;
      memcpy(&word, (const char *)call->score + at, sizeof word);
      add_word(graph, word);
    }
  }
  for (const sf_attribute_info *each = sf_product_describe(product->op)->attributes; each->name;
       each++) {
    const char *place = (const char *)product + each->offset;
    bool is_factor = each->type == SF_ATTRIBUTE_FACTOR;
    if (is_factor || each->type == SF_ATTRIBUTE_BOOL) add_word(graph, *(const bool *)place);
    if (each->type == SF_ATTRIBUTE_BOOL) continue;
    int64_t words[SF_MAX_SPATIAL_AXES] = {0};
    memcpy(words, place + (is_factor ? offsetof(sf_factor, value) : 0),
           each->type == SF_ATTRIBUTE_AXES ? sizeof words : sizeof *words);
    for (int i = 0; i < SF_COUNT(words); i++) add_word(graph, words[i]);
  }
}

static void add_attribute_words(sf_graph *graph, const sf_node *node) {
  if (sf_has_results(node)) add_call_words(graph, node->call);
  if (sf_has_results(node) && node->library_call) add_product_words(graph, node->library_call);
  switch (node->op) {
  case SF_OP_COPY: add_word(graph, node->path.id); break;
  case SF_OP_INPUT:
  case SF_OP_SCALAR:
  case SF_OP_RESULT: add_word(graph, node->memory.position); break;
  case SF_OP_CONSTANT: add_word(graph, node->constant.integer); break;
  case SF_OP_CAT: add_word(graph, node->axis); break;
  case SF_OP_PERMUTE:
    for (int i = 0; i < node->rank; i++) add_word(graph, node->order[i]);
    break;
  case SF_OP_REDUCE:
  case SF_OP_ARG_REDUCE:
  case SF_OP_SCAN:
    add_word(graph, node->reduce.combine);
    add_word(graph, node->reduce.axes);
    break;
  case SF_OP_GATHER:
  case SF_OP_SCATTER:
    add_word(graph, node->indexing.combine);
    add_word(graph, node->indexing.wrap);
    for (int i = 0; i < sf_value_rank(graph, node->operands[0]); i++)
      add_word(graph, node->indexing.source[i]);
    break;
  case SF_OP_CHECKED:
    add_word(graph, node->check.is_on_host);
    add_text(graph, node->check.reason);
    break;
  default: break;
  }
}

/* On floats, maximum and minimum give their second operand when 0 meets -0. */
static bool commutes(const sf_node *node) {
  bool is_extreme = node->op == SF_OP_MAXIMUM || node->op == SF_OP_MINIMUM;
  return sf_op_describe(node->op)->flags & SF_COMMUTES && !(is_extreme && sf_is_float(node->dtype));
}

static void make_key(sf_graph *graph, const sf_node *node) {
  graph->key.count = 0;
  add_word(graph,
           (int64_t)node->operand_count << 24 | node->rank << 16 | node->dtype << 8 | node->op);
  bool swaps = commutes(node) && node->operands[0].id > node->operands[1].id;
  for (int i = 0; i < node->operand_count; i++) add_word(graph, node->operands[i ^ swaps].id);
  if (node->operand_count && node->op != SF_OP_RESULT) add_word(graph, graph->barriers);
  add_attribute_words(graph, node);
  sf_node_each_size(node, add_size, graph);
}

static const sf_call_spec *stored_call(sf_arena *arena, const sf_node *node) {
  sf_call_spec *call = SF_COPY(arena, node->call, 1);
  call->name = sf_arena_string(arena, call->name);
  call->operands = node->operands;
  call->sizes = SF_COPY(arena, call->sizes, call->size_count);
  sf_result_type *results = SF_COPY(arena, call->results, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    results[i].sizes = SF_COPY(arena, results[i].sizes, results[i].rank);
    results[i].strides = SF_COPY(arena, results[i].strides, results[i].rank);
  }
  call->results = results;
  return call;
}

static sf_node stored(sf_graph *graph, sf_node node) {
  sf_arena *arena = &graph->arena;
  node.sizes = SF_COPY(arena, node.sizes, node.rank);
  node.operands = SF_COPY(arena, node.operands, node.operand_count);
  if (sf_has_results(&node)) node.call = stored_call(arena, &node);
  if (sf_has_results(&node) && node.library_call) {
    sf_library_call *own = SF_COPY(arena, node.library_call, 1);
    if (own->score) own->score = SF_COPY(arena, own->score, 1);
    node.library_call = own;
  }
  switch (node.op) {
  case SF_OP_PERMUTE: node.order = SF_COPY(arena, node.order, node.rank); break;
  case SF_OP_PAD: node.before = SF_COPY(arena, node.before, node.rank); break;
  case SF_OP_SLICE:
    node.slice.start = SF_COPY(arena, node.slice.start, node.rank);
    node.slice.step = SF_COPY(arena, node.slice.step, node.rank);
    break;
  case SF_OP_INPUT:
  case SF_OP_RESULT:
  case SF_OP_LAYOUT:
  case SF_OP_STRIDED: node.memory.strides = SF_COPY(arena, node.memory.strides, node.rank); break;
  case SF_OP_GATHER:
  case SF_OP_SCATTER:
    node.indexing.source =
        SF_COPY(arena, node.indexing.source, sf_value_rank(graph, node.operands[0]));
    break;
  case SF_OP_CHECKED: node.check.reason = sf_arena_string(arena, node.check.reason); break;
  default: break;
  }
  return node;
}

static void note_null_size(void *found, sf_sym size) { *(bool *)found |= !size.id; }

static sf_value add_node(sf_graph *graph, const sf_node *node) {
  const char *who = sf_op_describe(node->op)->name;
  for (int i = 0; i < node->operand_count; i++)
    if (!node->operands[i].id) return sf_no_value();
  bool has_null_size = false;
  sf_node_each_size(node, note_null_size, &has_null_size);
  if (!sf_valid_sizes(graph, who, has_null_size, &(sf_sym){0})) return sf_no_value();

  sf_value value;
  if (!graph->is_literal && sf_rewrite(graph, node, &value)) return value;
  make_key(graph, node);
  size_t key_bytes = sizeof *graph->key.items * (size_t)graph->key.count;
  const int64_t *known = sf_map_get(&graph->interned, graph->key.items, key_bytes);
  if (known) return (sf_value){(uint32_t)*known};
  if (graph->nodes.count > SF_MAX_NODES)
    return sf_refuse(graph, SF_ERR_LIMIT,
                     "%s: the graph has reached the limit of %d nodes. Split the program.", who,
                     SF_MAX_NODES);
  sf_node copy = stored(graph, *node);
  value.id = (uint32_t)SF_PUSH(&graph->arena, graph->nodes, copy);
  sf_map_put(&graph->interned, &graph->arena, graph->key.items, key_bytes, value.id);
  graph->barriers += sf_is_barrier(node);
  return value;
}

sf_value sf_add_node(sf_graph *graph, const sf_node *node) {
  sf_value value;
  SF_RESCUED(value, add_node(graph, node), sf_exhausted(graph));
  return value;
}
