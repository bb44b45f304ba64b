/* Giving a kernel's stores and reductions their tensors' loops, and making the caches. */
#include "schedule/auto/auto.h"
#include "schedule/user/directions.h"

enum { AFTER_THE_GRID = SF_KEPT_LOOP - 1, FINISHING_THREADS = 128 };

/* The loops of the stage's tensor, or one serial loop a dimension if it has none. */
static sf_typed_nest loops_for(const sf_translation *t, const sf_stage *stage) {
  bool is_store = stage->kind == SF_STAGE_STORE;
  const sf_placement *placement = sf_find_placement(
      t->directions, is_store ? SF_OCCURS_AS_STORE : SF_OCCURS_AS_REDUCTION, stage->term);
  if (placement && placement->roots == stage->roots)
    return sf_ordered(t, t->nests[placement - t->directions->placements.items]);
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
  sf_stage *stage = sf_stage_of(s, id);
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
  stage->nest = sf_claim_loops(t, &nest);
}

/* Returns the stage that finishes a reduction across blocks, or -1. */
static int shape_reduction(sf_translation *t, int id) {
  sf_schedule *s = t->s;
  sf_typed_nest typed = loops_for(t, sf_stage_of(s, id));
  for (int i = 0; i < typed.count; i++)
    if (sf_is_grid_type(typed.loops[i].type) && typed.loops[i].level != SF_KEPT_LOOP)
      typed.loops[i].level = AFTER_THE_GRID;
  if (s->machine->is_cuda && overfills_registers(s, &typed))
    sf_sort_loops(&typed, later_steps_outside);
  sf_nest nest = sf_stage_of(s, id)->nest = sf_claim_loops(t, &typed);
  int level = AFTER_THE_GRID - 1;
  for (int i = 0; i < typed.count; i++) level = (int)sf_min(level, typed.loops[i].level);
  for (;;) {
    sf_nest left = {0};
    int next = SF_KEPT_LOOP;
    for (int i = 0; i < typed.count; i++) {
      if (typed.loops[i].level <= level || typed.loops[i].level == SF_KEPT_LOOP) continue;
      left.axes[left.count++] = nest.axes[i];
      next = (int)sf_min(next, typed.loops[i].level);
    }
    if (!left.count) return -1;
    id = sf_rfactor(s, id, &left, next == AFTER_THE_GRID ? SF_GLOBAL : SF_LOCAL);
    if (next == AFTER_THE_GRID) return shape_finish(t, id), id;
    level = next;
  }
}

/* A store of what a reduction across blocks found joins the launch that finishes it. */
static void shape_store(sf_translation *t, int id, bool *is_finishing) {
  sf_schedule *s = t->s;
  sf_stage *store = sf_stage_of(s, id);
  bool *reads = SF_NEW(s->arena, bool, s->stages.count);
  sf_stage_reads(s, id, reads);
  for (int other = 0; other < s->stages.count; other++) {
    const sf_stage *read = sf_stage_of(s, other);
    if (!reads[other] || !is_finishing[other] || store->roots & read->reduced_roots) continue;
    sf_transform_like(s, id, &read->nest);
    is_finishing[id] = true;
    return;
  }
  sf_typed_nest typed = loops_for(t, store);
  store->nest = sf_claim_loops(t, &typed);
}

static void add_cache(sf_schedule *s, int term, sf_memory memory, const sf_nest *nest, int at,
                      uint32_t roots) {
  sf_stage *stage = sf_stage_of(s, sf_cache(s, term, memory));
  stage->nest = *nest;
  stage->roots = roots;
  sf_compute_at(s, s->providers[term], at);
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

static bool reads_term(const sf_schedule *s, int id, int term) {
  /* Any stage would do to stand for the cache. */
  int stand_in = s->providers[term] = id;
  bool *reads = SF_NEW(s->arena, bool, s->stages.count);
  sf_stage_reads(s, id, reads);
  s->providers[term] = -1;
  return reads[stand_in];
}

static void make_cache(sf_translation *t, const sf_placement *placement) {
  sf_schedule *s = t->s;
  const sf_user_tensor *tensor = sf_placed_tensor(t->directions, placement);
  const sf_typed_nest *own = &t->nests[placement - t->directions->placements.items];
  int term = placement->term;
  if (!s->term_roots[term] || s->term_roots[term] & ~placement->roots) return;
  for (int id = 0; id < s->stages.count && s->providers[term] < 0; id++) {
    if (!reads_term(s, id, term)) continue;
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
  const sf_directions *directions = t->directions;
  for (int term = t->s->kernel->terms.count - 1; term > 0; term--)
    for (int memory = SF_MEMORY_GLOBAL; memory >= SF_MEMORY_LOCAL; memory--)
      for (int i = 0; i < directions->placements.count; i++) {
        const sf_placement *placement = &directions->placements.items[i];
        const sf_user_tensor *tensor = sf_placed_tensor(directions, placement);
        if (placement->kind == SF_OCCURS_AS_ELEMENT && placement->term == term &&
            !tensor->is_output && (int)tensor->memory == memory)
          make_cache(t, placement);
      }
}

static void state_extents(sf_schedule *s, const sf_directions *directions) {
  for (int d = 0; d < directions->count; d++)
    if (directions->literals[d])
      sf_axis_of(s, d)->extent = sf_sym_int(s->env, directions->literals[d]);
}

static const char *notes_on(sf_arena *arena, const sf_directions *directions) {
  const sf_blueprint *all = directions->all;
  bool *is_noted = SF_NEW(arena, bool, all->tensors.count);
  sf_text notes = {.arena = arena};
  for (int i = 0; i < directions->placements.count; i++)
    for (int id = directions->placements.items[i].tensor; id && !is_noted[id];
         id = sf_next_partial(all, id)) {
      is_noted[id] = true;
      if (sf_tensor_of(all, id)->text && !sf_tensor_of(all, id)->is_input)
        sf_text_add(&notes, "// %s\n", sf_tensor_of(all, id)->text);
    }
  return sf_text_string(&notes);
}

void sf_schedule_user(sf_schedule *s) {
  sf_translation t = {.s = s, .directions = s->kernel->directions};
  int given = s->stages.count;
  /* Room for every step of every reduction, and a cache of every term. */
  bool *is_finishing = SF_NEW(s->arena, bool, given *(SF_MAX_LOOPS + 1) + s->kernel->terms.count);
  state_extents(s, t.directions);
  sf_translate_loops(&t);
  for (int id = 0; id < given; id++) {
    int finish = sf_stage_of(s, id)->kind == SF_STAGE_REDUCE ? shape_reduction(&t, id) : -1;
    if (finish >= 0) is_finishing[finish] = true;
  }
  for (int id = 0; id < given; id++)
    if (sf_stage_of(s, id)->kind == SF_STAGE_STORE) shape_store(&t, id, is_finishing);
  make_caches(&t);
  sf_arrange_stages(s, is_finishing);
  s->notes = notes_on(s->arena, t.directions);
}
