/* Choosing the nodes that are computed once rather than in each user. */
#include "fuse/planner.h"

#include "graph/products/products.h"

enum {
  MOST_INLINED_PARTS = 4,
  LIGHT = 4,  /* work that an epilogue hides, however short its sum */
  HEAVY = 24, /* work that costs more than a trip through memory */
  LONG_SUM = 8192,
  MANY_READERS = 8,
  LARGEST = 256, /* keeps kernels, and the recursion that builds them, small */
};

/* What it takes to compute one element of a node in its user. */
typedef struct {
  int work, size, depth;
  bool follows_reduction;
  bool follows_matmul; /* element by element, and nothing else takes that */
  sf_value reads[2];   /* the first two sources that are read in full */
} cost;

bool sf_combines(const sf_planner *p, const sf_node *node) {
  if (node->op != SF_OP_REDUCE && node->op != SF_OP_ARG_REDUCE && node->op != SF_OP_SCAN)
    return false;
  SF_EACH_BIT (axis, node->reduce.axes)
    if (!sf_is_unit(p, sf_planned(p, node->operands[0])->sizes[axis])) return true;
  return false;
}

bool sf_keeps_elements(const sf_node *node) {
  return sf_op_describe(node->op)->flags & SF_POINTWISE || node->op == SF_OP_PERMUTE ||
         node->op == SF_OP_RESHAPE;
}

bool sf_can_inline(const sf_planner *p, const sf_node *node) {
  if (node->op == SF_OP_CAT) return node->operand_count <= MOST_INLINED_PARTS;
  return node->op != SF_OP_INPUT && node->op != SF_OP_RESULT && node->op != SF_OP_SCATTER &&
         !sf_combines(p, node);
}

static int work_of(const sf_node *node) {
  unsigned flags = sf_op_describe(node->op)->flags;
  switch (node->op) {
  case SF_OP_RECIPROCAL:
  case SF_OP_SQRT:
  case SF_OP_RSQRT:
  case SF_OP_EXP:
  case SF_OP_EXP2:
  case SF_OP_SIGMOID: return 4;
  case SF_OP_TANH:
  case SF_OP_ERF:
  case SF_OP_LOG: return 8;
  case SF_OP_CAST: return 0;
  default: return flags & SF_COSTLY ? HEAVY : (int)(flags & SF_POINTWISE);
  }
}

static bool is_single(const sf_planner *p, const sf_node *node) {
  for (int axis = 0; axis < node->rank; axis++)
    if (!sf_sym_is(p->env, node->sizes[axis], 1)) return false;
  return true;
}

static bool moves_only_units(const sf_planner *p, const sf_node *reshape) {
  sf_axis_match match;
  sf_match_axes(p, sf_planned(p, reshape->operands[0]), reshape, &match);
  for (int i = 0; i < match.count; i++)
    if (match.from[i].count != 1 || match.to[i].count != 1) return false;
  return true;
}

static void note_result(sf_planner *p, sf_value value) {
  p->nodes[value.id].uses++;
  p->nodes[value.id].is_needed_whole = true;
}

static void count_uses(sf_planner *p) {
  const sf_graph *graph = p->graph;
  for (int i = 0; i < graph->outcomes.count; i++) note_result(p, graph->outcomes.items[i].value);
  for (int i = 0; i < graph->write_backs.count; i++)
    note_result(p, graph->write_backs.items[i].value);
  for (int id = graph->nodes.count - 1; id > 0; id--) {
    const sf_node *node = &graph->nodes.items[id];
    const sf_node_plan *own = &p->nodes[id];
    bool is_view = sf_op_describe(node->op)->flags & SF_VIEW;
    bool reduces = node->op != SF_OP_SCAN && sf_combines(p, node);
    bool needs_whole = !reduces && (own->is_needed_whole || !sf_keeps_elements(node));
    for (int i = 0; i < node->operand_count; i++) {
      sf_node_plan *operand = &p->nodes[node->operands[i].id];
      bool is_repeat = i && node->operands[i].id == node->operands[i - 1].id;
      operand->uses += !is_repeat || node->op == SF_OP_SCATTER;
      operand->readers = (int)sf_min(operand->readers + (is_view ? own->readers : 1), MANY_READERS);
      operand->is_needed_whole |= needs_whole;
      operand->is_spread |= node->op == SF_OP_EXPAND || (is_view && own->is_spread);
      operand->leads_to_spread |=
          operand->is_spread || ((is_view || sf_keeps_elements(node)) && own->leads_to_spread);
      operand->is_reshaped |= is_view && own->is_reshaped;
      operand->is_reshaped |= node->op == SF_OP_RESHAPE && !moves_only_units(p, node);
    }
  }
}

static cost cost_of(const sf_node *node, const cost *costs) {
  cost total = {.work = work_of(node), .size = 1, .depth = 1};
  for (int i = 0; i < node->operand_count; i++) {
    if (i && node->operands[i].id == node->operands[i - 1].id) continue;
    const cost *operand = &costs[node->operands[i].id];
    total.work += operand->work;
    total.size += operand->size;
    total.depth = (int)sf_max(total.depth, operand->depth + 1);
    total.follows_reduction |= operand->follows_reduction;
    total.follows_matmul |= operand->follows_matmul && sf_keeps_elements(node);
    /* What is spread is light and mostly shared, as among the taps of a resampling. */
    if (node->op == SF_OP_EXPAND)
      return (cost){.size = 1, .depth = total.depth, .follows_reduction = total.follows_reduction};
    for (int k = 0; k < SF_COUNT(total.reads) && operand->reads[k].id; k++)
      if (operand->reads[k].id != total.reads[0].id)
        total.reads[total.reads[0].id != 0] = operand->reads[k];
  }
  return total;
}

static bool is_worth_keeping(const sf_planner *p, int id, cost own) {
  const sf_node *node = &p->graph->nodes.items[id];
  const sf_node_plan *plan = &p->nodes[id];
  if (own.size > LARGEST || own.depth > LARGEST) return true;
  if (node->op == SF_OP_EXPAND || is_single(p, node)) return false;
  /* The kernel that reduces a row has it at hand to pick from. */
  if (node->op == SF_OP_GATHER && own.follows_reduction) return true;
  if (plan->is_spread && own.work >= HEAVY) return true;
  /* Each layer would look up RoPE's angles again, and wait for the positions first. */
  if (node->op == SF_OP_GATHER && plan->is_spread && plan->readers == MANY_READERS) return true;
  return plan->uses > 1 && (own.work >= HEAVY || own.reads[1].id);
}

static int count_known(const int64_t *hints, int rank) {
  int count = 0;
  for (int axis = 0; axis < rank; axis++) count += hints[axis] != 0;
  return count;
}

/* Stride hints only order the axes, so they may saturate. */
static int64_t times_size(const sf_planner *p, int64_t hint, sf_sym size) {
  int64_t product = 0;
  return __builtin_mul_overflow(hint, sf_max(sf_sym_estimate(p->env, size), 2), &product)
             ? INT64_MAX
             : product;
}

/* Each run of new axes starts from the fastest of the old axes that it replaces. */
static void reshape_hints(const sf_planner *p, const sf_node *node, const int64_t *from,
                          int64_t *hints) {
  sf_axis_match match;
  sf_match_axes(p, sf_planned(p, node->operands[0]), node, &match);
  for (int i = 0; i < match.count; i++) {
    int64_t hint = 0;
    for (int k = 0; k < match.from[i].count; k++) {
      int64_t old = from[match.from[i].axes[k]];
      if (old && (!hint || old < hint)) hint = old;
    }
    for (int k = match.to[i].count - 1; k >= 0; k--) {
      hints[match.to[i].axes[k]] = hint;
      hint = times_size(p, hint, node->sizes[match.to[i].axes[k]]);
    }
  }
}

static void row_major_hints(const sf_planner *p, const sf_node *node, int64_t *hints) {
  int64_t hint = 1;
  for (int axis = node->rank - 1; axis >= 0; axis--) {
    hints[axis] = sf_is_unit(p, node->sizes[axis]) ? 0 : hint;
    hint = times_size(p, hint, node->sizes[axis]);
  }
}

/* What is made from nothing in memory is best stored in its own row-major order. */
static void permute_hints(const sf_planner *p, const sf_node *node, const int64_t *from,
                          int64_t *hints) {
  int64_t row_major[SF_MAX_RANK];
  row_major_hints(p, sf_planned(p, node->operands[0]), row_major);
  if (count_known(from, node->rank) < 2) from = row_major;
  for (int axis = 0; axis < node->rank; axis++) hints[axis] = from[node->order[axis]];
}

static void inherit_hints(const sf_planner *p, const sf_node *node, int64_t *hints) {
  const int64_t *from = p->nodes[node->operands[0].id].stride_hints;
  switch (node->op) {
  case SF_OP_CALL:
  case SF_OP_ITEM:
  case SF_OP_GATHER: break;
  case SF_OP_PERMUTE: permute_hints(p, node, from, hints); break;
  case SF_OP_RESHAPE: reshape_hints(p, node, from, hints); break;
  case SF_OP_REDUCE:
  case SF_OP_ARG_REDUCE:
    for (int axis = 0, kept = 0; kept < node->rank; axis++)
      if (!(node->reduce.axes >> axis & 1)) hints[kept++] = from[axis];
    break;
  default:
    for (int i = 1; i < node->operand_count && sf_op_describe(node->op)->flags & SF_POINTWISE;
         i++) {
      const int64_t *other = p->nodes[node->operands[i].id].stride_hints;
      if (count_known(other, node->rank) > count_known(from, node->rank)) from = other;
    }
    memcpy(hints, from, sizeof *hints * (size_t)node->rank);
  }
}

static const int64_t *stride_hints_of(sf_planner *p, const sf_node *node, bool leads_to_spread) {
  enum { LEAST_CHANNELS_LAST_RANK = 4 };
  int64_t *hints = SF_NEW(p->arena, int64_t, node->rank);
  /* A table, as of RoPE's angles, is read far more than written, by code meant for eager's cat. */
  if (node->op == SF_OP_CAT && leads_to_spread && node->rank < LEAST_CHANNELS_LAST_RANK) {
    row_major_hints(p, node, hints);
    return hints;
  }
  if (!sf_is_stored(node) && node->op != SF_OP_STRIDED) {
    if (node->operand_count) inherit_hints(p, node, hints);
    return hints;
  }
  for (int axis = 0; axis < node->rank; axis++) {
    int64_t stride = sf_sym_estimate(p->env, node->memory.strides[axis]);
    if (!sf_is_unit(p, node->sizes[axis])) hints[axis] = stride < 0 ? -(stride + 1) : stride;
  }
  return hints;
}

/* For each node, whether a barrier lies between it and a use. */
static const bool *find_crossings(sf_planner *p) {
  const sf_graph *graph = p->graph;
  bool *crosses = SF_NEW(p->arena, bool, graph->nodes.count);
  uint32_t barrier = 0;
  for (uint32_t id = 1; id < (uint32_t)graph->nodes.count && graph->barriers; id++) {
    const sf_node *node = &graph->nodes.items[id];
    for (int i = 0; i < node->operand_count; i++)
      crosses[node->operands[i].id] |= node->operands[i].id < barrier;
    if (sf_is_barrier(node)) barrier = id;
  }
  /* A view stands for what it is a view of, which is read wherever the view is. */
  for (int id = graph->nodes.count - 1; id > 0; id--) {
    const sf_node *node = &graph->nodes.items[id];
    if (!crosses[id] || !(sf_op_describe(node->op)->flags & SF_VIEW)) continue;
    crosses[id] = false;
    crosses[node->operands[0].id] = true;
  }
  return crosses;
}

/* For each node, whether it is stored in any case: a call lies between it and a use, or it is a
 * result of the graph. */
static const bool *find_lasting(sf_planner *p) {
  const sf_graph *graph = p->graph;
  bool *lasts = SF_NEW(p->arena, bool, graph->nodes.count);
  for (uint32_t id = 1, call = 0; id < (uint32_t)graph->nodes.count; id++) {
    const sf_node *node = &graph->nodes.items[id];
    if (node->op == SF_OP_CALL) call = id;
    for (int i = 0; i < node->operand_count; i++)
      lasts[node->operands[i].id] |= node->operands[i].id < call;
  }
  for (int i = 0; i < graph->outcomes.count; i++) lasts[graph->outcomes.items[i].value.id] = true;
  return lasts;
}

/* After a very long sum, storing the result costs little, and a small batch has no time to hide an
 * epilogue's loads in. */
static bool gains_by_epilogue(const sf_planner *p, const sf_node *node) {
  if (node->op != SF_OP_RESULT || !sf_is_half(node->dtype)) return false;
  const sf_node *call = sf_planned(p, node->operands[0]);
  if (!sf_can_generate(p->graph, call)) return false;
  const sf_node *left = sf_planned(p, call->operands[SF_LEFT]);
  return sf_sym_estimate(p->env, left->sizes[left->rank - 1]) <= LONG_SUM;
}

void sf_find_roots(sf_planner *p) {
  count_uses(p);
  const bool *lasts = find_lasting(p);
  const bool *crosses = find_crossings(p);
  cost *costs = SF_NEW(p->arena, cost, p->graph->nodes.count);
  for (int id = 1; id < p->graph->nodes.count; id++) {
    const sf_node *node = &p->graph->nodes.items[id];
    sf_node_plan *plan = &p->nodes[id];
    plan->stride_hints = stride_hints_of(p, node, plan->leads_to_spread);
    plan->step = SF_NOT_YET;
    if (node->op == SF_OP_CALL || node->op == SF_OP_ITEM) continue;
    costs[id] = cost_of(node, costs);
    plan->is_root = !sf_can_inline(p, node) || node->op == SF_OP_LAYOUT ||
                    (crosses[id] && node->operand_count) || is_worth_keeping(p, id, costs[id]);
    plan->is_residual = lasts[id] && costs[id].follows_matmul && costs[id].work <= LIGHT;
    if (plan->is_root)
      costs[id] = (cost){0,
                         1,
                         1,
                         sf_combines(p, node),
                         gains_by_epilogue(p, node),
                         {{is_single(p, node) ? 0 : (uint32_t)id}}};
    costs[id].follows_matmul &= plan->uses == 1;
  }
}
