/* Putting stages in order, fusing their loops, and refusing what cannot run. */
#include "schedule/schedule.h"

#include <limits.h>

bool sf_is_for_later_launches(const sf_schedule *s, const sf_stage *stage) {
  return stage->kind == SF_STAGE_CACHE && stage->memory == SF_GLOBAL && !s->is_arranged &&
         stage->roots == sf_level_roots(s, SF_KEPT);
}

typedef struct {
  const sf_stage *reader;
  bool *seen, *reads;
} search;

static void mark_reads(const sf_schedule *s, int term, const search *all) {
  if (!term || all->seen[term]) return;
  all->seen[term] = true;
  const sf_stage *provider = s->providers[term] < 0 ? NULL : sf_stage_of(s, s->providers[term]);
  bool is_own = all->reader->kind == SF_STAGE_CACHE && all->reader->term == term;
  if (provider && !is_own &&
      !(sf_is_for_later_launches(s, provider) && provider->roots == all->reader->roots)) {
    const sf_reducer_result *result =
        provider->reducer ? sf_result_for(sf_reducer_of(s->kernel, provider->reducer), term) : NULL;
    all->reads[s->providers[term]] = true;
    if (result) mark_reads(s, result->argument, all);
    return;
  }
  const sf_term *read = sf_term_of(s->kernel, term);
  for (int i = 0; i < SF_COUNT(read->operands); i++) mark_reads(s, read->operands[i], all);
}

/* Returns the terms that it came upon. */
static const bool *find_reads(const sf_schedule *s, int id, bool *out_reads) {
  const sf_stage *stage = sf_stage_of(s, id);
  search all = {stage, SF_NEW(s->arena, bool, s->kernel->terms.count), out_reads};
  if (stage->partial >= 0) {
    out_reads[stage->partial] = true;
  } else if (stage->source >= 0) {
    out_reads[stage->source] = true;
  } else if (stage->kind == SF_STAGE_STORE) {
    const sf_store *store = &s->kernel->stores.items[stage->term];
    const int terms[] = {store->value, store->offset, store->mask};
    for (int i = 0; i < SF_COUNT(terms); i++) mark_reads(s, terms[i], &all);
  } else if (stage->kind == SF_STAGE_REDUCE) {
    const sf_reducer *reducer = sf_reducer_of(s->kernel, stage->reducer);
    for (int i = 0; i < reducer->input_count; i++) mark_reads(s, reducer->inputs[i], &all);
  } else if (stage->kind == SF_STAGE_CACHE) {
    mark_reads(s, stage->term, &all);
  }
  return all.seen;
}

void sf_stage_reads(const sf_schedule *s, int id, bool *out_reads) { find_reads(s, id, out_reads); }

bool sf_stage_needs(const sf_schedule *s, int id, int term) {
  return find_reads(s, id, SF_NEW(s->arena, bool, s->stages.count))[term];
}

const char *sf_stage_name(const sf_schedule *s, const sf_stage *stage) {
  const char *kind = stage->kind == SF_STAGE_STORE   ? "store"
                     : stage->kind == SF_STAGE_CACHE ? "the cache of term"
                     : stage->partial >= 0           ? "the finish of term"
                                                     : "the reduction of term";
  return sf_format(s->arena, "%s %d", kind, stage->term);
}

typedef struct {
  sf_schedule *s;
  bool **reads;
  int *passes; /* one more than the pass, once known */
} ordering;

static bool is_scan(const sf_schedule *s, const sf_stage *stage) {
  return stage->kind == SF_STAGE_REDUCE && s->kernel->is_scan;
}

static bool is_nested(const sf_schedule *s, const sf_stage *stage) {
  return stage->roots & sf_level_roots(s, SF_NESTED);
}

static int pass_of(const ordering *o, int id) {
  if (o->passes[id]) return o->passes[id] - 1;
  int pass = 0;
  for (int other = 0; other < o->s->stages.count; other++) {
    if (!o->reads[id][other]) continue;
    const sf_stage *read = sf_stage_of(o->s, other);
    bool waits = read->kind == SF_STAGE_REDUCE && !is_scan(o->s, read) && !is_nested(o->s, read) &&
                 sf_stage_of(o->s, id)->partial != other;
    pass = (int)sf_max(pass, pass_of(o, other) + waits);
  }
  o->passes[id] = pass + 1;
  return pass;
}

/* A link through global memory starts a launch, so it counts for more than all those within one. */
static int chain_length(const sf_schedule *s, const sf_stage *stage) {
  enum { BETWEEN_LAUNCHES = 16 };
  if (stage->partial < 0) return 0;
  const sf_stage *partial = sf_stage_of(s, stage->partial);
  return (partial->memory == SF_GLOBAL ? BETWEEN_LAUNCHES : 1) + chain_length(s, partial);
}

/* Whether a reduction over the kept level runs in the loops of the kernel's other reductions. */
static bool rides_along(const sf_schedule *s, const sf_stage *stage) {
  for (int id = 0; id < s->stages.count; id++) {
    const sf_stage *other = sf_stage_of(s, id);
    if (other->reduced_roots == sf_level_roots(s, SF_REDUCED) && other->kind == SF_STAGE_REDUCE &&
        other->nest.axes[0] == stage->nest.axes[0])
      return stage->partial < 0;
  }
  return false;
}

/* Within a pass: caches, then the work on whole rows, then each step that combines partial results,
 * then the stores of what the pass found. Cached stores, and the finish of reductions over the kept
 * level, come after all else, and the nested level before all else. */
static int64_t rank_of(const ordering *o, int id) {
  enum { LATE = SHRT_MAX };
  const sf_schedule *s = o->s;
  const sf_stage *stage = sf_stage_of(s, id);
  int64_t pass = is_nested(s, stage) ? 0 : 1 + pass_of(o, id), place = 1 + chain_length(s, stage);
  if (stage->is_outgoing) return ((int64_t)LATE << 40) + id;
  if (stage->kind == SF_STAGE_STORE && stage->source >= 0) pass = LATE;
  if (stage->kind == SF_STAGE_CACHE) return (pass << 40) + ((int64_t)stage->at << 20) + stage->term;
  if (is_nested(s, stage)) return (place << 32) + id;
  if (stage->kind == SF_STAGE_REDUCE && stage->reduced_roots != sf_level_roots(s, SF_REDUCED) &&
      !rides_along(s, stage))
    pass = LATE;
  if (stage->roots != sf_level_roots(s, SF_TOP_LEVELS)) {
    pass = stage->roots == sf_level_roots(s, SF_KEPT) ? sf_max(pass - 1, 1) : LATE;
    place = UCHAR_MAX;
  }
  return (pass << 40) + (place << 32) + id;
}

int sf_leading_blocks(const sf_schedule *s, const sf_nest *nest) {
  int count = 0;
  while (count < nest->count && sf_axis_of(s, nest->axes[count])->parallel == SF_BLOCK) count++;
  return count;
}

static int common_loops(const sf_nest *a, const sf_nest *b) {
  int count = 0;
  while (count < a->count && count < b->count && a->axes[count] == b->axes[count]) count++;
  return count;
}

/* How many loops a reader may share with a stage and still find what it needs. */
static int most_shared(const sf_schedule *s, const sf_stage *read, const sf_stage *reader) {
  bool stores = reader->kind == SF_STAGE_STORE || sf_is_for_later_launches(s, reader);
  bool stores_in_place =
      stores && read->kind == SF_STAGE_REDUCE && !(reader->roots & read->reduced_roots);
  if (read->memory == SF_GLOBAL && !stores_in_place) return -1;
  if (is_scan(s, read)) return read->nest.count;
  if (read->kind == SF_STAGE_REDUCE) return sf_first_reduced(s, read);
  /* A GPU wants its loads issued together; a CPU wants one sweep. */
  bool in_step = !s->machine->is_cuda && sf_same_nest(&read->nest, &reader->nest);
  return in_step ? read->nest.count : read->at;
}

static sf_status place_step(const ordering *o, sf_step *steps, int at, sf_error *err) {
  const sf_schedule *s = o->s;
  const sf_stage *stage = sf_stage_of(s, steps[at].stage);
  const sf_stage *before = sf_stage_of(s, steps[at - 1].stage);
  int shared = common_loops(&stage->nest, &before->nest),
      blocks = sf_leading_blocks(s, &stage->nest);
  if (blocks != sf_leading_blocks(s, &before->nest)) shared = -1;
  /* A cache that only a later pass reads must still be whole before a reduction's loops open. */
  if (before->kind == SF_STAGE_CACHE && stage->kind == SF_STAGE_REDUCE)
    shared = (int)sf_min(shared, most_shared(s, before, stage));
  int needed = -1, open = INT_MAX;
  for (int earlier = at - 1; earlier >= 0; earlier--) {
    const sf_stage *read = sf_stage_of(s, steps[earlier].stage);
    if (o->reads[steps[at].stage][steps[earlier].stage]) {
      int most = most_shared(s, read, stage);
      if (open > most) shared = (int)sf_min(shared, most);
      if (read->memory != SF_GLOBAL)
        needed = open < read->at ? INT_MAX : (int)sf_max(needed, read->at);
    }
    open = (int)sf_min(open, steps[earlier].shared_loops);
  }
  if (shared < blocks) shared = -1;
  if (shared < needed)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "%s reads a result from outside the loops that it shares with it; keep "
                   "that result in global memory, or compute it further out.",
                   sf_stage_name(s, stage));
  steps[at].shared_loops = shared;
  steps[at].starts_launch = shared < 0;
  return SF_OK;
}

static sf_status check_loops(const sf_schedule *s, int id, sf_error *err) {
  const sf_stage *stage = sf_stage_of(s, id);
  if (s->is_arranged && stage->source >= 0)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "%s copies a cache, which arrange might drop. Leave out one or the other.",
                   sf_stage_name(s, stage));
  for (int i = 0; i < stage->nest.count; i++) {
    const sf_axis *axis = sf_axis_of(s, stage->nest.axes[i]);
    int64_t extent = 0;
    bool is_constant = sf_sym_is_int(s->env, axis->extent, &extent);
    const char *fault = NULL;
    if (axis->parallel == SF_BLOCK && i >= sf_leading_blocks(s, &stage->nest))
      fault = "runs over blocks, but lies inside a loop that does not";
    if (axis->parallel == SF_BLOCK && sf_reduces_over(s, stage, stage->nest.axes[i]))
      fault = "reduces across blocks without an rfactor through global memory";
    if (axis->parallel == SF_UNROLL && !is_constant) fault = "is unrolled, but is not constant";
    if (axis->parallel == SF_VECTOR && (i != stage->nest.count - 1 || extent != s->class->lanes))
      fault = "is a vector, but is not innermost with the lanes that are assumed";
    if (axis->parallel >= SF_THREAD_X && !s->machine->is_cuda &&
        s->class->scheduler != SF_SCHEDULER_PROLOGUE)
      fault = "needs a GPU's threads";
    if (fault)
      return sf_fail(err, SF_ERR_SCHEDULE, "loop %d of %s %s.", i, sf_stage_name(s, stage), fault);
  }
  return SF_OK;
}

sf_status sf_order_stages(sf_schedule *s, sf_order *out_order, sf_error *err) {
  SF_TRY(sf_schedule_outcome(s, err));
  for (int id = 0; id < s->stages.count; id++)
    if (sf_stage_of(s, id)->kind != SF_STAGE_DROPPED) SF_TRY(check_loops(s, id, err));
  if (s->is_arranged) {
    *out_order = sf_arrange_stages(s);
    return SF_OK;
  }
  int stages = s->stages.count, count = 0;
  ordering o = {s, SF_NEW(s->arena, bool *, stages), SF_NEW(s->arena, int, stages)};
  for (int id = 0; id < stages; id++)
    sf_stage_reads(s, id, o.reads[id] = SF_NEW(s->arena, bool, stages));

  sf_step *steps = SF_NEW(s->arena, sf_step, stages);
  for (int id = 0; id < stages; id++) {
    if (sf_stage_of(s, id)->kind == SF_STAGE_DROPPED) continue;
    int at = count++;
    for (; at && rank_of(&o, steps[at - 1].stage) > rank_of(&o, id); at--)
      steps[at] = steps[at - 1];
    steps[at] = (sf_step){.stage = id, .shared_loops = -1, .starts_launch = true};
  }
  for (int at = 0; at < count; at++)
    for (int later = at + 1; later < count; later++)
      if (o.reads[steps[at].stage][steps[later].stage])
        return sf_fail(err, SF_ERR_SCHEDULE, "%s would run before %s, which it reads.",
                       sf_stage_name(s, sf_stage_of(s, steps[at].stage)),
                       sf_stage_name(s, sf_stage_of(s, steps[later].stage)));
  for (int at = 1; at < count; at++) SF_TRY(place_step(&o, steps, at, err));
  *out_order = (sf_order){steps, count};
  return SF_OK;
}
