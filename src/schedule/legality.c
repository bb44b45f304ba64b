/* What the lowering takes for granted of a schedule: here of each stage and of what it reads, and
 * in legal_loops.c of its loops. */
#include "schedule/legality.h"

bool sf_joins_rows(const sf_schedule *s, const sf_stage *stage) {
  for (int i = 0; i < stage->nest.count; i++) {
    uint32_t roots = sf_axis_of(s, stage->nest.axes[i])->roots;
    if (roots & stage->reduced_roots && roots & ~stage->reduced_roots) return true;
  }
  return false;
}

typedef struct {
  sf_schedule *s;
  const sf_order *order;
  int step;
} check;

static const sf_stage *stage_at(const check *c, int step) {
  return sf_stage_of(c->s, c->order->steps[step].stage);
}

/* The loop of this type, or NULL. */
static const sf_axis *loop_of(const sf_schedule *s, const sf_nest *nest, sf_parallel type) {
  for (int i = 0; i < nest->count; i++)
    if (sf_axis_of(s, nest->axes[i])->parallel == type) return sf_axis_of(s, nest->axes[i]);
  return NULL;
}

static bool reduces_across(const sf_schedule *s, const sf_stage *stage, sf_parallel type) {
  const sf_axis *loop = loop_of(s, &stage->nest, type);
  return loop && sf_reduces_over(s, stage, (int)(loop - s->axes.items));
}

/* The parallel types in the step's launch, and whether its threads along x are one warp. */
static unsigned survey_launch(const check *c, bool *out_is_warp) {
  unsigned types = 0;
  int step = c->step;
  while (!c->order->steps[step].starts_launch) step--;
  *out_is_warp = true;
  do {
    const sf_axis *x = loop_of(c->s, &stage_at(c, step)->nest, SF_THREAD_X);
    *out_is_warp &= !x || sf_sym_is(c->s->env, x->extent, SF_WARP);
    types |= sf_parallel_types(c->s, &stage_at(c, step)->nest);
  } while (++step < c->order->count && !c->order->steps[step].starts_launch);
  return types;
}

static bool reduces_by_warp(const check *c, const sf_stage *stage) {
  bool is_warp = false;
  survey_launch(c, &is_warp);
  return is_warp && reduces_across(c->s, stage, SF_THREAD_X);
}

static bool scans_by_block(const check *c, const sf_stage *stage) {
  bool is_warp = false;
  int64_t threads = 0;
  const sf_axis *x = loop_of(c->s, &stage->nest, SF_THREAD_X);
  for (const sf_axis *axis = c->s->axes.items; axis < c->s->axes.items + c->s->axes.count; axis++)
    if (axis->parallel == SF_THREAD_X && !sf_sym_same(axis->extent, x->extent)) return false;
  return survey_launch(c, &is_warp) < 1U << SF_THREAD_Y &&
         sf_sym_is_int(c->s->env, x->extent, &threads) && threads > SF_WARP &&
         !(threads & (threads - 1));
}

/* Each of the following returns NULL, or what is wrong with the stage. */

static const char *check_scan(const check *c, const sf_stage *stage) {
  const sf_schedule *s = c->s;
  sf_nest along = sf_loops_over(s, &stage->nest, stage->reduced_roots);
  if ((stage->at + along.count != stage->nest.count && s->machine->is_cuda) ||
      !sf_runs_in_order(s->axes.items, along) || stage->memory != SF_LOCAL)
    return "is a scan, so its loops must take the elements in order, and on a GPU lie inside all "
           "kept loops";
  int serial = along.count - !!loop_of(s, &along, SF_VECTOR) - 1;
  if (sf_parallel_types(s, &along) < 1U << SF_VECTOR || !s->machine->is_cuda) return NULL;
  bool ends_in_warp = serial >= 0 && sf_axis_of(s, along.axes[serial])->parallel == SF_THREAD_X;
  along.count = serial;
  if (ends_in_warp && (reduces_by_warp(c, stage) || scans_by_block(c, stage)) &&
      sf_parallel_types(s, &along) < 1U << SF_VECTOR)
    return NULL;
  return "is a scan, which only threads along x and then a vector may share, as its innermost "
         "loops. They are a warp, or a whole block of 2, 4, 8, 16 or 32 warps";
}

/* Whether a GPU's scan ends in a run of whole rows, split into steps, a warp and a vector. */
static bool walks_joined_rows(const check *c, const sf_stage *stage) {
  const sf_schedule *s = c->s;
  sf_nest along = sf_loops_over(s, &stage->nest, stage->reduced_roots);
  int last = s->class->count - 1, id = along.axes[0], loops = 1;
  if (!s->kernel->is_scan || stage->at + along.count != stage->nest.count || along.count < 3 ||
      stage->memory != SF_LOCAL || !reduces_by_warp(c, stage) ||
      stage->reduced_roots != 1U << last || !(s->class->is_long || s->class->divisible >> last))
    return false;
  for (; sf_axis_of(s, id)->origin == SF_AXIS_OUTER; id = sf_axis_of(s, id)->parent)
    if (loops == along.count || along.axes[loops++] != id + 1) return false;
  const sf_axis *run = sf_axis_of(s, id);
  bool ends_well = sf_axis_of(s, along.axes[along.count - 1])->parallel == SF_VECTOR &&
                   sf_axis_of(s, along.axes[along.count - 2])->parallel == SF_THREAD_X;
  along.count -= 2;
  return ends_well && loops == along.count + 2 && run->origin == SF_AXIS_RUN &&
         sf_axis_of(s, run->parent)->other == last &&
         sf_parallel_types(s, &along) < 1U << SF_VECTOR;
}

/* Whether a reduction's loops end in steps, threads along x and a vector, all split from peeled
 * rows that lie end to end, so that each step is a whole number of rows. */
static bool steps_by_whole_rows(const sf_schedule *s, const sf_stage *stage) {
  const sf_nest *nest = &stage->nest;
  if (nest->count - stage->at < 3 || stage->memory != SF_LOCAL || stage->partial >= 0 ||
      stage->unreduced.count || stage->reduced_roots != 1 || !s->class->is_long)
    return false;
  int threads = nest->axes[nest->count - 2], vector = nest->axes[nest->count - 1];
  const sf_axis *x = sf_axis_of(s, threads), *lanes = sf_axis_of(s, vector);
  const sf_axis *peeled = sf_axis_of(s, lanes->parent);
  sf_sym rest = sf_sym_mod(s->env, x->extent, sf_axis_of(s, s->class->count - 1)->extent);
  if (lanes->parallel != SF_VECTOR || peeled->origin != SF_AXIS_ALIGNED ||
      !sf_is_wrapped(s, peeled->parent) || x->parallel != SF_THREAD_X || !sf_is_piece(x) ||
      x->parent != vector - 1 || !sf_sym_is(s->env, rest, 0))
    return false;
  for (const sf_axis *axis = s->axes.items; axis < s->axes.items + s->axes.count; axis++)
    if (axis->parallel == SF_THREAD_X && !sf_sym_same(axis->extent, x->extent)) return false;
  for (int i = stage->at; i < nest->count - 2; i++) {
    const sf_axis *axis = sf_axis_of(s, nest->axes[i]);
    if (axis->roots != x->roots || (axis->parallel != SF_SERIAL && axis->parallel != SF_CLUSTER))
      return false;
  }
  return true;
}

static const char *check_reduction(const check *c, const sf_stage *stage) {
  const sf_schedule *s = c->s;
  if (sf_joins_rows(s, stage))
    return (s->kernel->is_scan ? walks_joined_rows(c, stage) : steps_by_whole_rows(s, stage))
               ? NULL
               : "has a loop over both reduced and kept dimensions";
  for (int i = 0; i < stage->nest.count; i++) {
    const sf_axis *axis = sf_axis_of(s, stage->nest.axes[i]);
    if (axis->is_trimmed && !sf_reduces_over(s, stage, stage->nest.axes[i]))
      return "has a trimmed loop that it does not reduce";
  }
  return s->kernel->is_scan ? check_scan(c, stage) : NULL;
}

static const char *check_cache(const check *c, const sf_stage *stage) {
  const sf_schedule *s = c->s;
  if (stage->at > stage->nest.count) return "is computed at more loops than it has";
  for (int id = 0; id < s->axes.count && stage->memory != SF_LOCAL; id++)
    if (sf_axis_of(s, id)->is_overlapped) return "must be in registers, since runs overlap";
  sf_nest outer = stage->nest;
  outer.count = stage->at;
  unsigned types = sf_parallel_types(s, &outer);
  if (types >> SF_VECTOR & 1) return "is computed inside a vector";
  if (stage->memory == SF_SHARED &&
      types & (1U << SF_THREAD_X | 1U << SF_THREAD_Y | 1U << SF_THREAD_Z))
    return "is shared among threads, but is computed inside a loop over them";
  for (int i = 0; i < outer.count && stage->memory == SF_SHARED; i++)
    if (sf_axis_of(s, outer.axes[i])->is_trimmed) return "needs a barrier inside a trimmed loop";
  if (stage->is_pipelined &&
      (!outer.count || sf_axis_of(s, outer.axes[outer.count - 1])->parallel != SF_SERIAL))
    return "is pipelined, but is not computed just inside a serial loop";
  if (!stage->layout.count) return NULL;
  if (outer.count < SF_MAX_LOOPS) outer.axes[outer.count++] = stage->layout.axes[0];
  return sf_cover_alike(s->axes.items, outer, stage->nest)
             ? NULL
             : "has a layout that does not cover its inner loops";
}

static const char *check_scatter(const sf_schedule *s, const sf_stage *stage) {
  if (s->machine->is_cuda)
    return s->class->lanes > 1 ? "scatters, which a GPU does with one lane" : NULL;
  if (sf_leading_blocks(s, &stage->nest) || !sf_runs_in_order(s->axes.items, stage->nest) ||
      (s->class->lanes > 1 && !loop_of(s, &stage->nest, SF_VECTOR)))
    return "scatters, which one of a CPU's threads does in order, with all of the lanes";
  return NULL;
}

static bool crosses_threads(const check *c, const sf_stage *cache, const sf_stage *reader) {
  bool is_warp = false;
  unsigned others =
      survey_launch(c, &is_warp) & ~sf_parallel_types(c->s, &cache->nest) & ~(1U << SF_CLUSTER);
  const sf_axis *cluster = loop_of(c->s, &cache->nest, SF_CLUSTER);
  if (cluster && cluster != loop_of(c->s, &reader->nest, SF_CLUSTER)) return true;
  /* Equal loops get no barrier, and unequal ones would take peeled vectors in another order. */
  return sf_same_nest(&cache->nest, &reader->nest) ? others >= 1U << SF_THREAD_X
                                                   : sf_is_peeled(c->s, &cache->nest);
}

static const char *check_read(const check *c, int id) {
  const sf_schedule *s = c->s;
  const sf_stage *reader = stage_at(c, c->step), *read = sf_stage_of(s, id);
  int open = SF_MAX_LOOPS, step = c->step;
  for (; step >= 0 && c->order->steps[step].stage != id; step--)
    open = (int)sf_min(open, c->order->steps[step].shared_loops);
  if (step < 0) return "which does not run before it";
  if (open < 0)
    return read->memory == SF_GLOBAL ? NULL
                                     : "which is gone by its launch. Keep that in global memory";
  if (read->kind == SF_STAGE_CACHE && read->memory == SF_GLOBAL)
    return "from global memory in the same launch. Call arrange";
  if (read->kind == SF_STAGE_REDUCE && s->kernel->is_scan)
    return open == read->nest.count && open == reader->nest.count
               ? NULL
               : "a scan, but does not share all its loops";
  if (read->memory == SF_SHARED)
    return crosses_threads(c, read, reader)
               ? "from threads that it cannot wait for. Give the two the same loops"
               : NULL;
  return sf_reaches_registers(s, read, reader) ? NULL
                                               : "from registers, but lacks one of its loops";
}

static sf_status check_stage(const check *c, sf_error *err) {
  sf_schedule *s = c->s;
  const sf_stage *stage = stage_at(c, c->step);
  const char *fault = sf_check_nest(s, stage);
  if (!fault && stage->kind == SF_STAGE_REDUCE) fault = check_reduction(c, stage);
  if (!fault && stage->kind == SF_STAGE_CACHE) fault = check_cache(c, stage);
  if (!fault && stage->kind == SF_STAGE_STORE && s->kernel->is_scatter)
    fault = check_scatter(s, stage);
  if (fault) return sf_fail(err, SF_ERR_SCHEDULE, "%s %s.", sf_stage_name(s, stage), fault);
  bool *reads = SF_NEW(s->arena, bool, s->stages.count);
  sf_stage_reads(s, c->order->steps[c->step].stage, reads);
  for (int id = 0; id < s->stages.count; id++) {
    fault = reads[id] ? check_read(c, id) : NULL;
    if (fault)
      return sf_fail(err, SF_ERR_SCHEDULE, "%s reads %s, %s.", sf_stage_name(s, stage),
                     sf_stage_name(s, sf_stage_of(s, id)), fault);
  }
  return SF_OK;
}

sf_status sf_check_legality(sf_schedule *s, const sf_order *order, sf_error *err) {
  for (const sf_axis *axis = s->axes.items; axis < s->axes.items + s->axes.count; axis++)
    if (axis->origin == SF_AXIS_INNER)
      sf_add_limit(s, (sf_limit){sf_sym_le(s->env, sf_sym_int(s->env, 1), axis->extent),
                                 "a loop would be split by {}.",
                                 {axis->extent}});
  for (check c = {s, order, 0}; c.step < order->count; c.step++) SF_TRY(check_stage(&c, err));
  return sf_env_status(s->env, err);
}
