/* What a schedule comes to, as text: its axes, and its stages inside the loops that they share. */
#include "schedule/schedule.h"

static void print_axis(sf_text *text, const sf_schedule *s, int id) {
  static const char *const origins[] = {
      [SF_AXIS_ROOT] = "dimension ",       [SF_AXIS_OUTER] = "outer half of a",
      [SF_AXIS_INNER] = "inner half of a", [SF_AXIS_MERGED] = "merged a",
      [SF_AXIS_RUN] = "run of a",          [SF_AXIS_ALIGNED] = "aligned a"};
  const sf_axis *axis = sf_axis_of(s, id);
  sf_text_add(text, "a%d = %s%d", id, origins[axis->origin], axis->parent);
  if (axis->origin == SF_AXIS_MERGED) sf_text_add(text, " and a%d", axis->other);
  sf_text_add(text, ", extent %s\n", sf_sym_text(s->env, axis->extent));
}

static void print_stage(sf_text *text, const sf_schedule *s, int id) {
  static const char *const memories[] = {
      [SF_LOCAL] = "local", [SF_SHARED] = "shared", [SF_GLOBAL] = "global"};
  const sf_stage *stage = sf_stage_of(s, id);
  sf_text_add(text, "stage %d: ", id);
  if (stage->kind == SF_STAGE_STORE) {
    sf_text_add(text, "store f%d\n", s->kernel->stores.items[stage->term].form);
    return;
  }
  if (stage->kind == SF_STAGE_CACHE)
    sf_text_add(text, "cache t%d", stage->term);
  else if (stage->partial < 0)
    sf_text_add(text, "reduce by r%d", stage->reducer);
  else
    sf_text_add(text, "merge stage %d by r%d", stage->partial, stage->reducer);
  sf_text_add(text, ", %s at depth %d%s\n", memories[stage->memory], stage->at,
              stage->is_pipelined ? ", pipelined" : "");
}

void sf_print_loops(sf_text *text, const sf_schedule *s, const sf_order *order) {
  static const char *const types[] = {
      [SF_SERIAL] = "serial",     [SF_UNROLL] = "unroll",     [SF_VECTOR] = "vector",
      [SF_BLOCK] = "block",       [SF_THREAD_X] = "thread_x", [SF_THREAD_Y] = "thread_y",
      [SF_THREAD_Z] = "thread_z", [SF_CLUSTER] = "cluster"};
  for (int id = 0; id < s->axes.count; id++) print_axis(text, s, id);
  for (const sf_step *step = order->steps; step < order->steps + order->count; step++) {
    const sf_nest *nest = &sf_stage_of(s, step->stage)->nest;
    if (step->starts_launch) sf_text_add(text, "launch\n");
    for (int i = step->starts_launch ? 0 : step->shared_loops; i < nest->count; i++)
      sf_text_add(text, "%*s%s a%d\n", 2 * i + 2, "", types[sf_axis_of(s, nest->axes[i])->parallel],
                  nest->axes[i]);
    sf_text_add(text, "%*s", 2 * nest->count + 2, "");
    print_stage(text, s, step->stage);
  }
}
