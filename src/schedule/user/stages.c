/* Giving a kernel's stores and reductions their tensors' loops, and making the caches. */
#include "schedule/user/placement.h"

enum { AFTER_THE_GRID = SF_KEPT_LOOP - 1, FINISHING_THREADS = 128 };

static const sf_placement *find_placement(const sf_translation *t, sf_occurrence_kind kind,
                                          int term) {
  for (int i = 0; i < t->placements.count; i++)
    if (t->placements.items[i].kind == kind && t->placements.items[i].term == term)
      return &t->placements.items[i];
  return NULL;
}

static sf_nest give_loops(sf_translation *t, int stage, const sf_typed_nest *typed) {
  sf_nest nest = sf_claim_loops(t, typed);
  sf_set_loops(t->s, stage, &nest);
  return nest;
}

/* The loops of the stage's tensor, or one serial loop a dimension if it has none. */
static sf_typed_nest loops_for(const sf_translation *t, const sf_stage *stage) {
  bool is_store = stage->kind == SF_STAGE_STORE;
  const sf_placement *placement =
      find_placement(t, is_store ? SF_OCCURS_AS_STORE : SF_OCCURS_AS_REDUCTION, stage->term);
  if (placement && placement->roots == stage->roots)
    return sf_ordered(t, t->nests[placement - t->placements.items]);
  sf_typed_nest nest = {0};
  SF_EACH_BIT (root, stage->roots)
    nest.loops[nest.count++] =
        (sf_typed_loop){root, SF_LOOP_SERIAL, stage->reduced_roots >> root & 1 ? 0 : SF_KEPT_LOOP};
  return nest;
}

/* Whether some step of a reduction would need more accumulators than a thread has registers for. */
static bool overfills_registers(const sf_schedule *s, const sf_typed_nest *nest) {
  for (int first = 0; first < nest->count; first++) {
    int64_t slots = 1;
    for (int i = first + 1; i < nest->count && !sf_is_grid_type(nest->loops[first].type); i++) {
      if (!sf_is_own_work(&nest->loops[i]) || nest->loops[i].level <= nest->loops[first].level)
        continue;
      int64_t most = sf_sym_range(s->env, sf_axis_of(s, nest->loops[i].axis)->extent).max;
      slots *= sf_min(most, SF_MOST_REDUCTION_SLOTS + 1);
      if (slots > SF_MOST_REDUCTION_SLOTS) return true;
    }
  }
  return false;
}

static int later_steps_outside(const sf_typed_loop *loop) {
  return sf_is_grid_type(loop->type) ? INT32_MIN : sf_is_own_work(loop) ? -loop->level : 1;
}

/* One block for each result, whose threads share the partial results. */
static void shape_finish(sf_translation *t, int id) {
  sf_schedule *s = t->s;
  const sf_stage *stage = sf_stage_of(s, id);
  sf_nest parts = {0};
  sf_typed_nest nest = {0};
  for (int i = 0; i < stage->nest.count; i++)
    if (sf_reduces_over(s, stage, stage->nest.axes[i]))
      parts.axes[parts.count++] = stage->nest.axes[i];
  SF_EACH_BIT (root, stage->roots & ~stage->reduced_roots)
    nest.loops[nest.count++] = (sf_typed_loop){root, SF_LOOP_GRID_X, SF_KEPT_LOOP};
  sf_merge(s, &parts, 0, parts.count);
  sf_split(s, &parts, 0, sf_sym_int(s->env, FINISHING_THREADS));
  nest.loops[nest.count++] = (sf_typed_loop){parts.axes[0], SF_LOOP_SERIAL, 0};
  nest.loops[nest.count++] = (sf_typed_loop){parts.axes[1], SF_LOOP_THREAD_X, 0};
  give_loops(t, id, &nest);
}

static void shape_reduction(sf_translation *t, int id) {
  sf_schedule *s = t->s;
  sf_typed_nest typed = loops_for(t, sf_stage_of(s, id));
  for (int i = 0; i < typed.count; i++)
    if (sf_is_grid_type(typed.loops[i].type) && typed.loops[i].level != SF_KEPT_LOOP)
      typed.loops[i].level = AFTER_THE_GRID;
  if (s->machine->is_cuda && overfills_registers(s, &typed))
    sf_sort_loops(&typed, later_steps_outside);
  sf_nest nest = give_loops(t, id, &typed);
  int level = AFTER_THE_GRID - 1;
  for (int i = 0; i < typed.count; i++) level = (int)sf_min(level, typed.loops[i].level);
  while (level != AFTER_THE_GRID) {
    sf_nest left = {0};
    int next = SF_KEPT_LOOP;
    for (int i = 0; i < typed.count; i++) {
      if (typed.loops[i].level <= level || typed.loops[i].level == SF_KEPT_LOOP) continue;
      left.axes[left.count++] = nest.axes[i];
      next = (int)sf_min(next, typed.loops[i].level);
    }
    if (!left.count) return;
    id = sf_rfactor(s, id, &left, next == AFTER_THE_GRID ? SF_GLOBAL : SF_LOCAL);
    level = next;
  }
  shape_finish(t, id);
}

/* A store of what a reduction across blocks found joins the launch that finishes it. */
static void shape_store(sf_translation *t, int id) {
  int finish = sf_finish_of(t->s, id);
  sf_typed_nest typed = loops_for(t, sf_stage_of(t->s, id));
  if (finish >= 0)
    sf_transform_like(t->s, id, &sf_stage_of(t->s, finish)->nest);
  else
    give_loops(t, id, &typed);
}

static void add_cache(sf_schedule *s, int term, sf_memory memory, const sf_nest *nest, int at,
                      uint32_t roots) {
  int stage = sf_cache_over(s, term, memory, roots);
  sf_set_loops(s, stage, nest);
  sf_compute_at(s, stage, at);
}

static uint32_t roots_of(const sf_schedule *s, const sf_nest *nest, int position) {
  return sf_axis_of(s, nest->axes[position])->roots;
}

/* Registers are indexed by the reader's own loops. With none but threads and lanes there is one
 * value to keep, and the reader computes that just once anyway. */
static bool cache_locally(sf_translation *t, int term, const sf_typed_nest *own,
                          const sf_nest *reader) {
  sf_schedule *s = t->s;
  int at = reader->count;
  for (int i = own->shared; i < own->count; i++) {
    int place = sf_place_of_twin(t, reader, own->loops[i].axis);
    if (place < 0) return false;
    if (sf_is_own_work(&own->loops[i]) && sf_axis_of(s, reader->axes[place])->parallel <= SF_UNROLL)
      at = (int)sf_min(at, place);
  }
  if (at == reader->count) return false;
  uint32_t roots = s->term_roots[term];
  for (int sweep = 0; sweep < reader->count; sweep++)
    for (int i = 0; i < reader->count; i++)
      if (roots_of(s, reader, i) & roots) roots |= roots_of(s, reader, i);
  sf_nest nest = {0};
  for (int i = 0; i < reader->count; i++)
    if (i < at || roots_of(s, reader, i) & roots) nest.axes[nest.count++] = reader->axes[i];
  if (nest.count == at) return false;
  add_cache(s, term, SF_LOCAL, &nest, at, roots);
  return true;
}

/* The tensor's own loops, inside those of the reader that it shares or has no part in. */
static bool cache_in_shared(sf_translation *t, const sf_placement *placement,
                            const sf_typed_nest *own, const sf_nest *reader) {
  sf_schedule *s = t->s;
  int at = sf_leading_blocks(s, reader);
  sf_typed_nest inner = {0};
  for (int i = 0; i < own->count; i++) {
    bool is_outer =
        sf_is_grid_type(own->loops[i].type) || (i < own->shared && sf_is_own_work(&own->loops[i]));
    int place = sf_place_of_twin(t, reader, own->loops[i].axis);
    if (is_outer && (place < 0 || sf_axis_of(s, reader->axes[place])->parallel == SF_VECTOR))
      return false;
    if (is_outer)
      at = (int)sf_max(at, place + 1);
    else
      inner.loops[inner.count++] = own->loops[i];
  }
  sf_nest nest = *reader;
  nest.count = at;
  int placed = 0;
  for (int i = 0; i < at; i++) {
    if (sf_axis_of(s, nest.axes[i])->parallel >= SF_THREAD_X) return false;
    placed += (roots_of(s, &nest, i) & placement->roots) != 0;
  }
  if (!inner.count || placed + inner.count != own->count || at + inner.count > SF_MAX_LOOPS)
    return false;
  inner = sf_ordered(t, inner);
  sf_nest claimed = sf_claim_loops(t, &inner);
  for (int i = 0; i < claimed.count; i++) nest.axes[nest.count++] = claimed.axes[i];
  add_cache(s, placement->term, SF_SHARED, &nest, at, placement->roots);
  return true;
}

static void make_cache(sf_translation *t, const sf_placement *placement) {
  sf_schedule *s = t->s;
  const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
  const sf_typed_nest *own = &t->nests[placement - t->placements.items];
  int term = placement->term;
  if (!s->term_roots[term] || s->term_roots[term] & ~placement->roots) return;
  for (int id = 0; id < s->stages.count && s->providers[term] < 0; id++) {
    if (!sf_stage_needs(s, id, term)) continue;
    sf_nest reader = sf_stage_of(s, id)->nest;
    if (tensor->memory == SF_MEMORY_LOCAL) {
      cache_locally(t, term, own, &reader);
    } else if (tensor->memory == SF_MEMORY_SHARED) {
      cache_in_shared(t, placement, own, &reader);
    } else {
      sf_typed_nest typed = sf_ordered(t, *own);
      sf_nest nest = sf_claim_loops(t, &typed);
      add_cache(s, term, SF_GLOBAL, &nest, 0, placement->roots);
    }
  }
}

/* Readers come first. Of several tensors that are copies of one term, the most widely seen wins. */
static void make_caches(sf_translation *t) {
  for (int term = t->s->kernel->terms.count - 1; term > 0; term--)
    for (int memory = SF_MEMORY_GLOBAL; memory >= SF_MEMORY_LOCAL; memory--)
      for (int i = 0; i < t->placements.count; i++) {
        const sf_placement *placement = &t->placements.items[i];
        const sf_user_tensor *tensor = sf_placed_tensor(t, placement);
        if (placement->kind == SF_OCCURS_AS_ELEMENT && placement->term == term &&
            !tensor->is_output && (int)tensor->memory == memory)
          make_cache(t, placement);
      }
}

static void comment_on_tensors(const sf_translation *t) {
  bool *is_done = SF_NEW(t->s->arena, bool, t->sched->tensors.count);
  for (int i = 0; i < t->placements.count; i++)
    for (int id = t->placements.items[i].tensor; id && !is_done[id];
         id = sf_next_partial(t->sched, id)) {
      const sf_user_tensor *tensor = sf_tensor_of(t->sched, id);
      is_done[id] = true;
      if (tensor->text && !tensor->is_input) sf_comment(t->s, tensor->text);
    }
}

void sf_shape_stages(sf_translation *t) {
  sf_schedule *s = t->s;
  int given = s->stages.count;
  for (int id = 0; id < given; id++)
    if (sf_stage_of(s, id)->kind == SF_STAGE_REDUCE) shape_reduction(t, id);
  for (int id = 0; id < given; id++)
    if (sf_stage_of(s, id)->kind == SF_STAGE_STORE) shape_store(t, id);
  make_caches(t);
  sf_arrange(s);
  comment_on_tensors(t);
}
