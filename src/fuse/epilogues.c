#include "fuse/epilogues.h"

#include "graph/products/products.h"
#include "runtime/tiles/prelude/tile_params.h"

enum { FARTHEST_MOVE = 64 }; /* in steps */

typedef struct {
  int producer; /* the step, if that is a matmul which can be generated; otherwise -1 */
  int first_read, last_read, readers; /* a step that writes it counts too */
} buffer_use;

typedef struct {
  sf_arena *arena;
  const sf_graph *graph;
  sf_plan *plan;
  buffer_use *uses;
  bool is_on_cpu;
} finder;

static sf_plan_step *step_at(const finder *f, int step) { return &f->plan->steps.items[step]; }

static const sf_node *node_at(const finder *f, int step) {
  return sf_node_of(f->graph, step_at(f, step)->node);
}

/* Only such a matmul takes a prologue, or shares a main loop with another. */
static bool is_plain(const sf_node *matmul) {
  return matmul->library_call->product.op == SF_OP_MATMUL;
}

static void note_read(finder *f, int buffer, int step) {
  if (f->uses[buffer].first_read < 0) f->uses[buffer].first_read = step;
  f->uses[buffer].readers += f->uses[buffer].last_read != step;
  f->uses[buffer].last_read = step;
}

static void find_uses(finder *f) {
  const sf_plan *plan = f->plan;
  int *steps = SF_NEW(f->arena, int, f->graph->nodes.count);
  for (int id = 0; id < plan->buffers.count; id++) f->uses[id] = (buffer_use){-1, -1, -1, 0};
  for (int i = 0; i < plan->steps.count; i++) {
    const sf_plan_step *step = step_at(f, i);
    steps[step->node.id] = i;
    for (int form = 0; step->group && form < step->group->forms.count; form++)
      note_read(f, step->group->forms.items[form].buffer, i);
    for (int k = 0; k < node_at(f, i)->operand_count; k++)
      note_read(f, step->operands[k].buffer, i);
  }
  for (int id = 1; id < plan->buffers.count; id++) {
    if (plan->buffers.items[id].kind != SF_BUFFER_RESULT) continue;
    sf_value call = sf_node_of(f->graph, plan->buffers.items[id].node)->operands[0];
    if (!sf_can_generate(f->graph, sf_node_of(f->graph, call))) continue;
    f->uses[id].producer = steps[call.id];
    step_at(f, steps[call.id])->alone = sf_storing_group(f->arena, f->graph, plan, id);
  }
}

/* Inputs may share memory, unless each call is tested for that. */
static bool may_change(const finder *f, const sf_group *group, int buffer) {
  const sf_buffer *buffers = f->plan->buffers.items;
  for (int i = 0; group && i < group->kernel.stores.count; i++) {
    int written = group->forms.items[group->kernel.stores.items[i].form].buffer;
    if (written == buffer ||
        (buffers[written].kind == SF_BUFFER_ARGUMENT && !f->plan->assumes_disjoint_inputs))
      return true;
  }
  return false;
}

/* Whether a step finds the same operands for as long as a later one runs. */
static bool can_join(const finder *f, int step, int reader) {
  const sf_group *own = step_at(f, step)->group;
  if (reader - step > FARTHEST_MOVE) return false;
  for (int i = step + 1; i <= reader; i++) {
    const sf_node *node = node_at(f, i);
    const sf_group *other = step_at(f, i)->group;
    if (node->op == SF_OP_CALL && (node->call->is_barrier || node->call->has_effects)) return false;
    for (int k = 0; k < node_at(f, step)->operand_count; k++)
      if (may_change(f, other, step_at(f, step)->operands[k].buffer)) return false;
    for (int form = 0; own && form < own->forms.count; form++)
      if (may_change(f, other, own->forms.items[form].buffer)) return false;
  }
  return true;
}

static bool is_of_windows(const finder *f, sf_value x) {
  const sf_node *node = sf_node_of(f->graph, x);
  while (node->op != SF_OP_STRIDED &&
         (sf_op_describe(node->op)->flags & SF_VIEW || node->op == SF_OP_LAYOUT))
    node = sf_node_of(f->graph, node->operands[0]);
  return node->op == SF_OP_STRIDED;
}

/* A CPU's main loop can read such a right operand from where the group would. */
static bool copies_windows(const finder *f, const sf_group *group, int matmul) {
  const sf_kernel *kernel = &group->kernel;
  const sf_store *store = kernel->stores.items;
  const sf_term *value = sf_term_of(kernel, store->value);
  return f->is_on_cpu && is_of_windows(f, node_at(f, matmul)->operands[SF_RIGHT]) &&
         kernel->stores.count == 1 && !kernel->is_scatter && !store->offset && !store->mask &&
         sf_is_plain_load(value) && !sf_is_narrow_float(value->dtype) &&
         node_at(f, matmul)->library_call->library == SF_LIBRARY_NONE &&
         sf_sym_same(group->forms.items[store->form].origin,
                     step_at(f, matmul)->operands[SF_RIGHT].offset);
}

/* The step that can be a matmul's prologue until step `last`, or -1. */
static int find_prologue(const finder *f, int matmul, int last) {
  const sf_node *node = node_at(f, matmul);
  const sf_location *operands = step_at(f, matmul)->operands;
  int id = operands[SF_RIGHT].buffer, step = f->uses[id].first_read;
  const sf_buffer *buffer = &f->plan->buffers.items[id];
  for (int k = 0; k < node->operand_count; k++)
    if (k != SF_RIGHT && operands[k].buffer == id) return -1;
  if (!is_plain(node) || buffer->kind != SF_BUFFER_OWN || buffer->is_returned ||
      f->uses[id].readers != 2 || node->library_call->copies >> SF_RIGHT & 1 ||
      !can_join(f, step, last))
    return -1;
  sf_plan_step *producer = step_at(f, step);
  if (copies_windows(f, producer->group, matmul)) return producer->prologue = producer->group, step;
  for (int form = 0; form < producer->group->forms.count; form++)
    if (f->uses[producer->group->forms.items[form].buffer].producer >= 0) return -1;
  if (!producer->prologue)
    producer->prologue =
        sf_group_as_prologue(f->arena, f->graph->env, producer->group,
                             sf_node_of(f->graph, node->operands[SF_RIGHT]), &operands[SF_RIGHT]);
  return producer->prologue ? step : -1;
}

/* One variant has one prologue, which only a pair can share. */
static bool agree_on_prologue(const finder *f, const sf_tile_sources *sources, int reader,
                              int combination) {
  int steps[2];
  const void *keys[2];
  size_t bytes[2];
  for (int i = 0; i < 2; i++)
    steps[i] = find_prologue(f, f->uses[sources->buffers[i]].producer, reader);
  if (steps[0] < 0 || steps[1] < 0) return steps[0] == steps[1];
  for (int i = 0; i < 2; i++)
    keys[i] = sf_kernel_key(&step_at(f, steps[i])->prologue->kernel, f->arena, &bytes[i]);
  return combination == SF_PAIRED && step_at(f, *steps)->prologue != step_at(f, *steps)->group &&
         bytes[0] == bytes[1] && !memcmp(keys[0], keys[1], bytes[0]);
}

static double estimated_work(const finder *f, int buffer) {
  const sf_node *left = sf_node_of(f->graph, node_at(f, f->uses[buffer].producer)->operands[0]);
  return sf_estimated_bytes(f->graph, f->plan->buffers.items[buffer].node) *
         (double)sf_sym_estimate(f->graph->env, left->sizes[left->rank - 1]);
}

/* The results that a group is the first to read: the two of most work, in that order. */
static sf_tile_sources find_sources(const finder *f, int reader) {
  const sf_group *group = step_at(f, reader)->group;
  int best[2] = {0};
  for (int form = 0; form < group->forms.count; form++) {
    int id = group->forms.items[form].buffer;
    if (f->uses[id].producer < 0 || f->uses[id].first_read != reader || id == best[0] ||
        id == best[1] || !can_join(f, f->uses[id].producer, reader))
      continue;
    if (!best[0] || estimated_work(f, id) > estimated_work(f, best[0]))
      best[1] = best[0], best[0] = id;
    else if (!best[1] || estimated_work(f, id) > estimated_work(f, best[1]))
      best[1] = id;
  }
  sf_tile_sources sources = {.count = !!best[0] + !!best[1], .buffers = {best[0], best[1]}};
  for (int i = 0; i < sources.count; i++) {
    const buffer_use *use = &f->uses[best[i]];
    sources.is_kept[i] = use->last_read > reader || f->plan->buffers.items[best[i]].is_returned;
    sources.has_bias[i] = sf_adds_bias(&node_at(f, use->producer)->library_call->product);
  }
  return sources;
}

static bool same_left(const finder *f, const sf_tile_sources *sources) {
  const sf_location *a = step_at(f, f->uses[sources->buffers[0]].producer)->operands;
  const sf_location *b = step_at(f, f->uses[sources->buffers[1]].producer)->operands;
  return a->buffer == b->buffer && sf_sym_same(a->offset, b->offset);
}

static bool same_type(const finder *f, const sf_tile_sources *sources) {
  const sf_node *a = node_at(f, f->uses[sources->buffers[0]].producer);
  const sf_node *b = node_at(f, f->uses[sources->buffers[1]].producer);
  const sf_result_type *first = a->call->results, *second = b->call->results;
  bool is_same =
      is_plain(a) && is_plain(b) && first->dtype == second->dtype && first->rank == second->rank &&
      sf_value_dtype(f->graph, a->operands[0]) == sf_value_dtype(f->graph, b->operands[0]);
  for (int axis = 0; is_same && axis < first->rank; axis++)
    is_same = sf_sym_equal(f->graph->env, first->sizes[axis], second->sizes[axis]);
  return is_same;
}

/* Fills in the steps that join the reader, and returns how many they are. */
static int fuse_with(const finder *f, int reader, int *out_matmuls) {
  sf_tile_sources found = find_sources(f, reader);
  if (found.count == 2 && !same_type(f, &found)) found.count = 1;
  for (; found.count; found.count--) {
    sf_tile_sources sources = found;
    sf_fusion fusion;
    sf_group *group =
        sf_group_on_tiles(f->arena, f->graph->env, step_at(f, reader)->group, &sources, &fusion);
    if (!group || (fusion.combination == SF_PAIRED && !same_left(f, &sources))) continue;
    if (sources.count == 2 && !agree_on_prologue(f, &sources, reader, fusion.combination)) continue;
    for (int i = 0; i < sources.count; i++) out_matmuls[i] = f->uses[sources.buffers[i]].producer;
    sf_plan_step *first = step_at(f, f->uses[sources.buffers[0]].producer);
    first->fused = group;
    first->fusion = fusion;
    break;
  }
  return found.count;
}

/* The steps that move to just before one: prologues, and then matmuls. */
typedef struct {
  int steps[4], count;
  bool has_moved; /* the step itself */
} unit;

static void gather(const finder *f, unit *units, int last, const int *matmuls, int count) {
  unit *own = &units[last];
  for (int i = 0; i < count; i++) {
    int prologue = find_prologue(f, matmuls[i], last);
    if (prologue >= 0) own->steps[own->count++] = prologue;
  }
  for (int i = 0; i < count && matmuls[i] != last; i++) own->steps[own->count++] = matmuls[i];
  for (int i = 0; i < own->count; i++)
    units[own->steps[i]].has_moved = step_at(f, own->steps[i])->joins_next = true;
}

void sf_plan_epilogues(sf_arena *arena, const sf_graph *graph, const sf_machine *machine,
                       bool may_fuse, sf_plan *plan) {
  finder f = {arena, graph, plan, SF_NEW(arena, buffer_use, plan->buffers.count),
              !machine->is_cuda};
  find_uses(&f);
  int count = plan->steps.count, matmuls[2];
  unit *units = SF_NEW(arena, unit, count);
  for (int i = count - 1; may_fuse && i >= 0; i--) {
    if (units[i].has_moved) continue;
    if (step_at(&f, i)->group) gather(&f, units, i, matmuls, fuse_with(&f, i, matmuls));
    if (step_at(&f, i)->alone) gather(&f, units, i, &i, 1);
  }
  sf_plan_step *ordered = SF_NEW(arena, sf_plan_step, count), *next = ordered;
  for (int i = 0; i < count; i++) {
    for (int k = 0; k < units[i].count; k++) *next++ = *step_at(&f, units[i].steps[k]);
    if (units[i].has_moved) continue;
    *next = *step_at(&f, i);
    next++->prologue = NULL;
  }
  if (count) memcpy(plan->steps.items, ordered, sizeof *ordered * (size_t)count);
}
