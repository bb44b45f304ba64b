/* Putting any stages in order, so that every result is found where it was left. */
#include "schedule/schedule.h"

typedef struct {
  sf_schedule *s;
  const bool *is_finishing;
  const int *wanted; /* for each stage: the position that it asked for */
  bool **reads;
  bool *is_placed;
  sf_step *steps;
  int count;
} arrangement;

static bool comes_early(const sf_stage *stage) {
  return stage->kind == SF_STAGE_REDUCE || stage->memory == SF_GLOBAL;
}

static void place(arrangement *a, int id);

/* Whatever closes loops goes first, so that the caches stand next to their reader. */
static void place_early_reads(arrangement *a, int id) {
  for (int other = 0; other < a->s->stages.count; other++) {
    if (!a->reads[id][other] || a->is_placed[other]) continue;
    if (comes_early(sf_stage_of(a->s, other)))
      place(a, other);
    else
      place_early_reads(a, other);
  }
}

static void place(arrangement *a, int id) {
  place_early_reads(a, id);
  for (int at = 0; at <= SF_MAX_LOOPS; at++)
    for (int other = 0; other < a->s->stages.count; other++)
      if (a->reads[id][other] && !a->is_placed[other] && a->wanted[other] == at) place(a, other);
  a->is_placed[id] = true;
  a->steps[a->count++] = (sf_step){.stage = id};
}

static sf_stage *stage_at(const arrangement *a, int step) {
  return sf_stage_of(a->s, a->steps[step].stage);
}

/* A finishing launch has a block shape of its own. -1 starts a launch. */
static int common_loops(const arrangement *a, int step) {
  const sf_nest *own = &stage_at(a, step)->nest, *before = &stage_at(a, step - 1)->nest;
  int count = 0, blocks = sf_leading_blocks(a->s, own);
  while (count < own->count && count < before->count && own->axes[count] == before->axes[count])
    count++;
  bool is_alike =
      a->is_finishing[a->steps[step].stage] == a->is_finishing[a->steps[step - 1].stage];
  return is_alike && count >= blocks && blocks == sf_leading_blocks(a->s, before) ? count : -1;
}

/* A result lives in the loops that it shares with all its readers, and is finished before the first
 * of them. Returns whether that split any loop. */
static bool settle(const arrangement *a, int step) {
  sf_stage *stage = stage_at(a, step);
  int id = a->steps[step].stage, open = stage->nest.count, first = 0, open_at_first = 0;
  for (int later = step + 1; later < a->count; later++) {
    open = (int)sf_min(open, a->steps[later].shared_loops);
    if (!a->reads[a->steps[later].stage][id]) continue;
    if (!first) first = later, open_at_first = open;
    if (stage->memory != SF_GLOBAL) stage->at = (int)sf_min(stage->at, open);
  }
  int most = stage->memory == SF_GLOBAL ? -1 : stage->at;
  if (!first || open_at_first <= most) return false;
  a->steps[first].shared_loops = most;
  return true;
}

static bool fits_registers(const sf_schedule *s, const sf_stage *stage) {
  bool is_cache = stage->kind == SF_STAGE_CACHE;
  int64_t slots = 1, most = is_cache ? SF_MOST_CACHE_SLOTS : SF_MOST_REDUCTION_SLOTS;
  for (int i = stage->at; i < stage->nest.count && slots <= most; i++) {
    const sf_axis *axis = sf_axis_of(s, stage->nest.axes[i]);
    if (axis->parallel <= SF_UNROLL && !sf_reduces_over(s, stage, stage->nest.axes[i]))
      slots *= sf_min(sf_sym_range(s->env, axis->extent).max, most + 1);
  }
  return slots <= most;
}

bool sf_reaches_registers(const sf_schedule *s, const sf_stage *stage, const sf_stage *reader) {
  for (int i = 0; i < stage->nest.count; i++)
    if ((sf_keeps_columns(s, stage) || !sf_reduces_over(s, stage, stage->nest.axes[i])) &&
        !sf_nest_has(&reader->nest, stage->nest.axes[i]))
      return false;
  return true;
}

unsigned sf_parallel_types(const sf_schedule *s, const sf_nest *nest) {
  unsigned types = 0;
  for (int i = 0; i < nest->count; i++) types |= 1U << sf_axis_of(s, nest->axes[i])->parallel;
  return types;
}

/* A cache with its reader's very loops gets no barrier, so no two threads may share an element. */
static bool reaches_shared(const arrangement *a, const sf_stage *stage, const sf_stage *reader) {
  unsigned others = 0;
  for (int step = 0; step < a->count && sf_same_nest(&stage->nest, &reader->nest); step++)
    others |=
        sf_parallel_types(a->s, &stage_at(a, step)->nest) & ~sf_parallel_types(a->s, &stage->nest);
  return !(stage->roots & ~reader->roots) && others < 1U << SF_THREAD_X;
}

static bool is_reachable(const arrangement *a, int step) {
  const sf_schedule *s = a->s;
  const sf_stage *stage = stage_at(a, step);
  int id = a->steps[step].stage;
  if (stage->kind == SF_STAGE_STORE) return true;
  if (stage->memory != SF_GLOBAL && stage->at < 0) return false;
  if (stage->memory == SF_SHARED && stage->at < a->wanted[id]) return false;
  bool has_scratch = stage->kind == SF_STAGE_REDUCE && !s->machine->is_cuda;
  if (stage->memory == SF_LOCAL && !has_scratch && !fits_registers(s, stage)) return false;
  for (int later = step + 1; later < a->count; later++) {
    const sf_stage *reader = stage_at(a, later);
    if (!a->reads[a->steps[later].stage][id]) continue;
    if (stage->memory == SF_LOCAL && !sf_reaches_registers(s, stage, reader)) return false;
    if (stage->memory == SF_SHARED && !reaches_shared(a, stage, reader)) return false;
    if (stage->kind == SF_STAGE_CACHE && stage->roots & ~reader->roots) return false;
  }
  return true;
}

static void lay_out(arrangement *a) {
  sf_schedule *s = a->s;
  a->count = 0;
  for (int id = 0; id < s->stages.count; id++) {
    sf_stage_reads(s, id, a->reads[id] = SF_NEW(s->arena, bool, s->stages.count));
    a->is_placed[id] = false;
    sf_stage_of(s, id)->at = a->wanted[id];
  }
  for (int id = 0; id < s->stages.count; id++)
    if (sf_stage_of(s, id)->kind == SF_STAGE_STORE) place(a, id);
  for (int step = 0; step < a->count; step++)
    a->steps[step].shared_loops = step ? common_loops(a, step) : -1;
  for (bool has_split = true; has_split;) {
    has_split = false;
    for (int step = 0; step < a->count; step++)
      if (stage_at(a, step)->kind != SF_STAGE_STORE) has_split |= settle(a, step);
  }
}

/* Caches give way first, since they may be all that stands between a reduction and its reader. */
static sf_stage *find_unreachable(const arrangement *a) {
  sf_stage *found = NULL;
  for (int step = a->count - 1; step >= 0; step--) {
    if (is_reachable(a, step)) continue;
    if (!found || found->kind != SF_STAGE_CACHE) found = stage_at(a, step);
  }
  return found;
}

static int finish_read_by(const sf_schedule *s, int id, uint32_t roots) {
  bool *reads = SF_NEW(s->arena, bool, s->stages.count);
  sf_stage_reads(s, id, reads);
  int found = -1;
  for (int other = 0; other < s->stages.count && found < 0; other++) {
    const sf_stage *read = sf_stage_of(s, other);
    if (!reads[other] || roots & read->reduced_roots) continue;
    found = read->kind == SF_STAGE_CACHE ? finish_read_by(s, other, roots) : sf_finish_of(s, other);
  }
  return found;
}

int sf_finish_of(const sf_schedule *s, int id) {
  const sf_stage *stage = sf_stage_of(s, id);
  if (stage->kind == SF_STAGE_STORE) return finish_read_by(s, id, stage->roots);
  return stage->partial >= 0 && sf_stage_of(s, stage->partial)->memory == SF_GLOBAL ? id : -1;
}

sf_order sf_arrange_stages(sf_schedule *s) {
  bool *is_finishing = SF_NEW(s->arena, bool, s->stages.count);
  int stages = s->stages.count, *wanted = SF_NEW(s->arena, int, stages);
  for (int id = 0; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    int blocks = sf_leading_blocks(s, &stage->nest);
    is_finishing[id] = sf_finish_of(s, id) >= 0;
    wanted[id] = (int)sf_max(
        stage->kind == SF_STAGE_REDUCE ? sf_first_reduced(s, stage) : stage->at, blocks);
  }
  arrangement a = {.s = s, .is_finishing = is_finishing, .wanted = wanted};
  a.reads = SF_NEW(s->arena, bool *, stages);
  a.is_placed = SF_NEW(s->arena, bool, stages);
  a.steps = SF_NEW(s->arena, sf_step, stages);
  for (lay_out(&a);; lay_out(&a)) {
    sf_stage *stage = find_unreachable(&a);
    if (!stage) break;
    if (stage->kind == SF_STAGE_REDUCE) {
      stage->memory = SF_GLOBAL;
    } else {
      stage->kind = SF_STAGE_DROPPED;
      s->providers[stage->term] = -1;
    }
  }
  for (int step = 0; step < a.count; step++)
    a.steps[step].starts_launch = a.steps[step].shared_loops < 0;
  return (sf_order){a.steps, a.count};
}
