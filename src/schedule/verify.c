/* What lowering may assume of a schedule's axes, stages and order. */
#include "base/verify.h"
#include "schedule/schedule.h"

static bool is_axis(const sf_schedule *s, int id) { return id >= 0 && id < s->axes.count; }

static bool is_live(const sf_schedule *s, int id) {
  return id >= 0 && id < s->stages.count && sf_stage_of(s, id)->kind != SF_STAGE_DROPPED;
}

static sf_status verify_axis(const sf_schedule *s, int id, sf_error *err) {
  const sf_axis *axis = sf_axis_of(s, id);
  SF_ENSURE(err, axis->extent.id, "it has no extent");
  SF_ENSURE(err, (axis->origin == SF_AXIS_ROOT) == (id < s->class->count),
            "the roots are not the first axes");
  if (axis->origin == SF_AXIS_ROOT) return SF_OK;
  SF_ENSURE(err, is_axis(s, axis->parent) && axis->parent < id && axis->other < id,
            "it comes before what it is made from");
  uint32_t roots = sf_axis_of(s, axis->parent)->roots;
  if (axis->origin == SF_AXIS_MERGED) roots |= sf_axis_of(s, axis->other)->roots;
  SF_ENSURE(err, axis->roots == roots, "its roots are not those of what it is made from");
  SF_ENSURE(err,
            axis->origin != SF_AXIS_INNER ||
                (axis[-1].origin == SF_AXIS_OUTER && axis[-1].parent == axis->parent),
            "it does not follow the outer half of its split");
  return SF_OK;
}

static sf_status verify_stage(const sf_schedule *s, const sf_stage *stage, sf_error *err) {
  for (int i = 0; i < stage->nest.count; i++)
    SF_ENSURE(err,
              is_axis(s, stage->nest.axes[i]) &&
                  sf_position_of(&stage->nest, stage->nest.axes[i]) == i,
              "loop %d is no axis, or repeats one", i);
  SF_ENSURE(err, stage->at >= 0 && stage->at <= stage->nest.count, "it is kept outside its loops");
  SF_ENSURE(err, stage->source < 0 || is_live(s, stage->source), "its source does not run");
  if (stage->kind != SF_STAGE_REDUCE) return SF_OK;
  SF_ENSURE(err, sf_result_for(sf_reducer_of(s->kernel, stage->reducer), stage->term),
            "its reducer does not give its term");
  SF_ENSURE(err,
            stage->partial < 0 || (is_live(s, stage->partial) &&
                                   sf_stage_of(s, stage->partial)->reducer == stage->reducer),
            "it combines the tuples of another reducer");
  return SF_OK;
}

static bool provides(const sf_schedule *s, int id, int term) {
  if (!is_live(s, id)) return false;
  const sf_stage *stage = sf_stage_of(s, id);
  if (stage->kind == SF_STAGE_CACHE) return stage->term == term;
  return stage->kind == SF_STAGE_REDUCE &&
         sf_result_for(sf_reducer_of(s->kernel, stage->reducer), term);
}

static sf_status verify_step(const sf_schedule *s, const sf_order *order, int at, bool *has_run,
                             sf_error *err) {
  sf_step step = order->steps[at];
  SF_ENSURE(err, is_live(s, step.stage) && !has_run[step.stage], "it is dropped, or runs twice");
  const sf_stage *stage = sf_stage_of(s, step.stage);
  SF_TRY(verify_stage(s, stage, err));
  bool *reads = SF_NEW(s->arena, bool, s->stages.count);
  sf_stage_reads(s, step.stage, reads);
  for (int id = 0; id < s->stages.count; id++)
    SF_ENSURE(err, !reads[id] || has_run[id], "it runs before stage %d, which it reads", id);
  has_run[step.stage] = true;
  if (step.starts_launch) return SF_OK;
  SF_ENSURE(err, at, "it belongs to no launch");
  const sf_nest *own = &stage->nest, *before = &sf_stage_of(s, order->steps[at - 1].stage)->nest;
  SF_ENSURE(err,
            step.shared_loops >= sf_leading_blocks(s, own) && step.shared_loops <= own->count &&
                step.shared_loops <= before->count &&
                !memcmp(own->axes, before->axes, sizeof(int) * (size_t)step.shared_loops),
            "it shares loops that the stage before it lacks, or not its blocks");
  return SF_OK;
}

sf_status sf_verify_schedule(const sf_schedule *s, const sf_order *order, sf_error *err) {
  for (int id = 0; id < s->axes.count; id++)
    SF_TRY_AT(err, verify_axis(s, id, err), "axis a%d", id);
  for (int id = 1; id < s->kernel->terms.count; id++)
    SF_ENSURE(err,
              s->providers[id] < 0 ? !sf_is_reduction(sf_term_of(s->kernel, id))
                                   : provides(s, s->providers[id], id),
              "no stage provides term t%d", id);
  bool *has_run = SF_NEW(s->arena, bool, s->stages.count);
  int *stored = SF_NEW(s->arena, int, s->kernel->stores.count);
  for (int at = 0; at < order->count; at++) {
    int id = order->steps[at].stage;
    SF_TRY_AT(err, verify_step(s, order, at, has_run, err), "stage %d", id);
    if (sf_stage_of(s, id)->kind == SF_STAGE_STORE) stored[sf_stage_of(s, id)->term]++;
  }
  for (int id = 0; id < s->kernel->stores.count; id++)
    SF_ENSURE(err, stored[id] == 1, "store %d runs %d times", id, stored[id]);
  return SF_OK;
}
