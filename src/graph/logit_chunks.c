/* logit_chunks.c: repeating the nodes that hold logits for each of a fixed number of chunks. */
#include "graph/logits.h"

#include "graph/copy.h"
#include "graph/products/products.h"

enum { CHUNKS = 8, ALIGNED_COLUMNS = 128 };

typedef struct {
  sf_arena *arena;
  const sf_graph *from;
  sf_graph *to;
  const bool *live;
  sf_value *values;
  sf_logits logits;
  sf_sym start, width; /* of the chunk at hand */
  sf_value *chunks;    /* of each node, less `logits.first` */
} chunker;

static sf_logit_use use_at(const chunker *c, int id) {
  return id < c->logits.first ? (sf_logit_use){.kind = SF_APART}
                              : c->logits.uses[id - c->logits.first];
}

static sf_value chunk_of(const chunker *c, sf_value x, int axis) {
  if (use_at(c, (int)x.id).kind == SF_BY_COLUMN) return c->chunks[(int)x.id - c->logits.first];
  if (!sf_value_rank(c->from, x) || sf_sym_is(c->to->env, sf_value_sizes(c->from, x)[axis], 1))
    return c->values[x.id];
  return sf_narrow(c->to, c->values[x.id], axis, c->start, c->width, (sf_sym){0});
}

static sf_value multiply_chunk(const chunker *c, int id) {
  const sf_node *node = &c->from->nodes.items[id];
  sf_product_parts parts = sf_parts_of(node);
  sf_value *operands = parts.operands, made[SF_MAX_PRODUCT_RESULTS];
  sf_logit_use use = use_at(c, id);
  for (int slot = SF_LEFT; slot <= SF_RIGHT; slot++)
    operands[slot] = use.kind == SF_ADDED ? chunk_of(c, operands[slot], !slot)
                     : use.axis == slot   ? chunk_of(c, operands[slot], slot)
                                          : c->values[operands[slot].id];
  operands[SF_BIAS] = chunk_of(c, operands[SF_BIAS], sf_value_rank(c->from, operands[SF_BIAS]) - 1);
  sf_add_product(c->to, &parts.product, parts.name, operands, NULL, made);
  return made[0];
}

static sf_value compute_chunk(const chunker *c, int id) {
  sf_node node = c->from->nodes.items[id];
  if (node.op == SF_OP_MATMUL) return multiply_chunk(c, id);
  if (node.op == SF_OP_RESULT) return c->chunks[(int)node.operands->id - c->logits.first];
  sf_shape shape = sf_shape_of(c->from, (sf_value){(uint32_t)id});
  sf_value operands[3];
  for (int i = 0; i < node.operand_count; i++)
    operands[i] = chunk_of(c, node.operands[i], use_at(c, id).axis);
  shape.sizes[use_at(c, id).axis] = c->width;
  node.sizes = shape.sizes;
  node.operands = operands;
  return sf_add_node(c->to, &node);
}

static bool is_put_together(const chunker *c, int id) {
  return (use_at(c, id).kind == SF_JOINED || use_at(c, id).kind == SF_ADDED) &&
         c->from->nodes.items[id].op != SF_OP_MATMUL;
}

/* Each total is stored, or every chunk's part would be kept until the last. */
static sf_value add_part(sf_graph *graph, sf_value total, sf_value part, bool is_last) {
  sf_value wide = sf_widened(graph, part);
  if (!wide.id) return wide;
  total = total.id ? sf_binary(graph, SF_OP_ADD, total, wide) : wide;
  sf_sym strides[2];
  sf_row_major(graph, 2, sf_value_sizes(graph, part), strides);
  return is_last ? sf_cast(graph, total, sf_value_dtype(graph, part))
                 : sf_layout(graph, total, strides);
}

static void compute_in_chunks(chunker *c) {
  sf_env *env = c->to->env;
  int first = c->logits.first, last = c->logits.last;
  sf_sym columns = c->from->nodes.items[first].call->results->sizes[1];
  sf_sym width =
      sf_sym_mul(env, sf_sym_div(env, columns, sf_sym_int(env, CHUNKS * ALIGNED_COLUMNS)),
                 sf_sym_int(env, ALIGNED_COLUMNS));
  sf_value *all[CHUNKS];
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    c->start = sf_sym_mul(env, width, sf_sym_int(env, chunk));
    c->width = chunk < CHUNKS - 1 ? width : sf_sym_sub(env, columns, c->start);
    c->chunks = all[chunk] = SF_NEW(c->arena, sf_value, last - first + 1);
    for (int id = first; id <= last; id++) {
      if (use_at(c, id).kind == SF_APART || use_at(c, id).kind == SF_LATER) continue;
      sf_value part = c->chunks[id - first] = compute_chunk(c, id);
      if (is_put_together(c, id) && use_at(c, id).kind == SF_ADDED)
        c->values[id] = add_part(c->to, c->values[id], part, chunk == CHUNKS - 1);
    }
  }
  for (int id = first; id <= last; id++) {
    if (!is_put_together(c, id) || use_at(c, id).kind != SF_JOINED) continue;
    sf_value parts[CHUNKS];
    for (int chunk = 0; chunk < CHUNKS; chunk++) parts[chunk] = all[chunk][id - first];
    c->values[id] = sf_cat(c->to, CHUNKS, parts, use_at(c, id).axis);
  }
}

static void copy_node(const chunker *c, int id) {
  if (!c->live[id] || c->values[id].id) return;
  const sf_node *node = &c->from->nodes.items[id];
  /* These count on the strides of a matmul's result, which may have been put together. */
  for (int i = 0; (node->op == SF_OP_CALL || node->op == SF_OP_STRIDED) && i < node->operand_count;
       i++) {
    const sf_node *operand = sf_node_of(c->from, node->operands[i]);
    sf_value *copy = &c->values[node->operands[i].id];
    if (sf_is_stored(operand) && !sf_is_stored(sf_node_of(c->to, *copy)))
      *copy = sf_layout(c->to, *copy, operand->memory.strides);
  }
  c->values[id] = sf_copy_node(c->to, c->arena, node, c->values);
}

/* The nodes from the first to the last are reordered, so none of them may be pinned in place. */
static bool starts_chunks(chunker *c, int id) {
  if (!sf_find_logits(c->arena, c->from, id, c->live, NULL, &c->logits)) return false;
  for (; id <= c->logits.last; id++) {
    const sf_node *node = &c->from->nodes.items[id];
    if (c->live[id] && (node->op == SF_OP_CALL || sf_has_effects(node))) return false;
  }
  return true;
}

sf_status sf_chunk_logits(sf_arena *arena, const sf_graph *graph, sf_graph **out_graph,
                          sf_error *err) {
  chunker c = {.arena = arena, .from = graph, .live = sf_live_nodes(arena, graph)};
  int id = 1;
  while (id < graph->nodes.count && !starts_chunks(&c, id)) id++;
  if (id == graph->nodes.count) return SF_OK;
  sf_env *env = sf_env_clone(graph->env);
  c.to = *out_graph = env ? sf_graph_create(env) : NULL;
  sf_env_release(env);
  if (!c.to) return sf_out_of_memory(err);
  c.values = SF_NEW(arena, sf_value, graph->nodes.count);
  sf_copy_inputs(c.to, graph, c.values);
  for (id = 1; id < graph->nodes.count; id++) {
    if (!starts_chunks(&c, id)) {
      copy_node(&c, id);
      continue;
    }
    for (int apart = id; apart <= c.logits.last; apart++)
      if (use_at(&c, apart).kind == SF_APART) copy_node(&c, apart);
    compute_in_chunks(&c);
    for (; id < c.logits.last; id++)
      if (use_at(&c, id).kind == SF_LATER) copy_node(&c, id);
  }
  sf_copy_outputs(c.to, graph, c.values);
  return sf_graph_usable(c.to, err);
}
