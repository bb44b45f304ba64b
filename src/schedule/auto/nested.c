/* Reductions of the results of reductions. A block goes through the reduced level a step at a time:
 * it finishes the nested reductions for that step, and adds their results to its running tuples.
 *
 * If blocks share the nested level, there are few results. Those meet in global scratch, and the
 * reduced level has a launch of its own. */
#include "schedule/auto/auto.h"

/* One level's loops: first its steps, then those that enclose the nested level's, then the rest. */
typedef struct {
  sf_nest nest;
  int steps, enclosing;
} level_loops;

/* Loops for all of a kernel's levels, and those of them that are blocks sharing a reduction. */
typedef struct {
  sf_nest nest, reduced_parts, nested_parts;
} layout;

static bool has_mode(const sf_schedule *s, unsigned mode) { return s->class->mode & mode; }

/* With vectors, a CPU keeps the level's last dimension as a loop of its own. */
static level_loops merged(sf_schedule *s, sf_levels level, bool has_vectors) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, level));
  sf_merge(s, &nest, 0, nest.count - (has_vectors && !s->machine->is_cuda));
  int steps = nest.count;
  if (has_vectors) sf_vectorize(s, &nest, -1);
  return (level_loops){nest, steps, steps};
}

static void add_threads(sf_schedule *s, level_loops *loops, int count, sf_parallel type) {
  sf_split_off(s, &loops->nest, 0, count, type);
  loops->enclosing++;
}

static level_loops tile_on_gpu(sf_schedule *s, sf_levels level) {
  const sf_class *class = s->class;
  level_loops loops = merged(s, level, level == class->inner_level);
  if (level == class->inner_level) add_threads(s, &loops, class->team, SF_THREAD_X);
  if (level == class->depth && has_mode(s, SF_SUMS_SEVERAL))
    sf_split_off(s, &loops.nest, 0, SF_SUMS_TOGETHER, SF_UNROLL);
  if (level == class->depth) add_threads(s, &loops, SF_NESTED_THREADS / class->team, SF_THREAD_Y);
  if (level == SF_NESTED) add_threads(s, &loops, class->unroll, SF_UNROLL);
  return loops;
}

static level_loops tile_on_cpu(sf_schedule *s, sf_levels level) {
  const sf_class *class = s->class;
  level_loops loops = merged(s, level, level == class->inner_level);
  if (level == class->inner_level && (level != SF_NESTED || has_mode(s, SF_LONG_NESTED))) {
    sf_split_off(s, &loops.nest, loops.steps - 1, SF_CPU_RUN, SF_SERIAL);
    loops.enclosing += level == SF_NESTED;
  } else if (level == class->depth) {
    sf_split_off(s, &loops.nest, 0, SF_TILE_RESULTS, SF_SERIAL);
    if (has_mode(s, SF_SUMS_SEVERAL)) sf_split_off(s, &loops.nest, 1, SF_SUMS_TOGETHER, SF_UNROLL);
    loops.enclosing++;
  }
  return loops;
}

static level_loops tile(sf_schedule *s, sf_levels level) {
  return s->machine->is_cuda ? tile_on_gpu(s, level) : tile_on_cpu(s, level);
}

/* Makes one loop of a level's steps, and divides that among `parts`. Returns the loop over those.
 */
static int divide_steps(sf_schedule *s, level_loops *loops, int first, sf_sym parts) {
  int count = loops->steps - first;
  sf_merge(s, &loops->nest, first, count);
  sf_divide(s, &loops->nest, first, parts);
  loops->steps += 2 - count;
  loops->enclosing += 2 - count;
  return loops->nest.axes[first];
}

static sf_sym extent_of(sf_schedule *s, const level_loops *loops, int first) {
  sf_sym extent = sf_sym_int(s->env, 1);
  for (int i = first; i < loops->steps; i++)
    extent = sf_sym_mul(s->env, extent, sf_extent(s, &loops->nest, i));
  return extent;
}

/* Long sums are taken in runs, so that they do not drift. */
static void take_in_runs(sf_schedule *s, level_loops *loops, int first) {
  sf_sym run = sf_sym_int(s->env, SF_CPU_RUN);
  divide_steps(s, loops, first, sf_sym_ceildiv(s->env, extent_of(s, loops, first), run));
}

/* Shares a level among enough blocks to fill the machine, with `others` for each. */
static sf_nest share(sf_schedule *s, level_loops *loops, sf_sym others) {
  sf_env *env = s->env;
  sf_sym wanted = s->machine->is_cuda
                      ? sf_sym_int(env, (int64_t)SF_NESTED_BLOCKS * s->machine->processors)
                      : sf_sym_mul(env, s->workers, sf_sym_int(env, SF_BLOCKS_PER_WORKER));
  sf_sym parts = sf_sym_ceildiv(env, wanted, sf_sym_max(env, others, sf_sym_int(env, 1)));
  if (!s->machine->is_cuda) parts = sf_sym_min(env, parts, s->workers);
  return (sf_nest){1, {divide_steps(s, loops, 0, parts)}};
}

static void append(sf_nest *nest, const level_loops *loops, int first, int end) {
  for (int i = first; i < end; i++) nest->axes[nest->count++] = loops->nest.axes[i];
}

/* The steps of the top levels, with the blocks first. */
static layout step_through(sf_schedule *s, const level_loops *kept, level_loops *reduced) {
  layout made = {0};
  if (has_mode(s, SF_SHARES_REDUCED)) made.reduced_parts = share(s, reduced, extent_of(s, kept, 0));
  take_in_runs(s, reduced, made.reduced_parts.count);
  append(&made.nest, kept, 0, kept->steps);
  append(&made.nest, reduced, 0, reduced->steps);
  sf_bind_blocks(s, &made.nest, kept->steps + made.reduced_parts.count);
  return made;
}

/* Appends the loops within a step, and those of the nested level that the nest lacks. */
static void fill_step(sf_nest *nest, const level_loops *kept, const level_loops *reduced,
                      const level_loops *nested, int first_nested) {
  append(nest, kept, kept->steps, kept->enclosing);
  append(nest, reduced, reduced->steps, reduced->enclosing);
  append(nest, nested, first_nested, nested->enclosing);
  const level_loops *const levels[] = {kept, reduced, nested};
  for (int i = 0; i < SF_COUNT(levels); i++)
    append(nest, levels[i], levels[i]->enclosing, levels[i]->nest.count);
}

static layout lay_out_all_levels(sf_schedule *s) {
  level_loops kept = tile(s, SF_KEPT), reduced = tile(s, SF_REDUCED), nested = tile(s, SF_NESTED);
  layout made = {0};
  if (has_mode(s, SF_SHARES_NESTED)) {
    sf_sym others = sf_sym_mul(s->env, extent_of(s, &kept, 0), extent_of(s, &reduced, 0));
    made.nest = made.nested_parts = share(s, &nested, others);
    append(&made.nest, &kept, 0, kept.steps);
    append(&made.nest, &reduced, 0, reduced.steps);
    sf_bind_blocks(s, &made.nest, made.nest.count);
  } else {
    made = step_through(s, &kept, &reduced);
  }
  if (has_mode(s, SF_LONG_NESTED)) take_in_runs(s, &nested, made.nested_parts.count);
  fill_step(&made.nest, &kept, &reduced, &nested, made.nested_parts.count);
  return made;
}

/* For results that lie in global scratch. The aliases make these loops the launch's own. */
static layout lay_out_top_levels(sf_schedule *s) {
  level_loops kept = merged(s, SF_KEPT, false), reduced = merged(s, SF_REDUCED, false);
  sf_alias(s, &kept.nest, 0);
  sf_alias(s, &reduced.nest, 0);
  if (s->machine->is_cuda) {
    add_threads(s, &reduced, SF_WARP, SF_THREAD_X);
    add_threads(s, &kept, SF_NESTED_THREADS / SF_WARP, SF_THREAD_Y);
  } else {
    sf_vectorize(s, &reduced.nest, -1);
  }
  layout made = step_through(s, &kept, &reduced);
  fill_step(&made.nest, &kept, &reduced, &(level_loops){0}, 0);
  return made;
}

/* A CPU's vectors run along the nested level, and leave one result at a time. Gathered in a tile,
 * those go on as vectors too. Returns the loops for that. */
static sf_nest gather_results(sf_schedule *s, const sf_nest *all) {
  sf_nest nest = sf_loops_over(s, all, sf_level_roots(s, SF_TOP_LEVELS));
  int step = nest.count - (has_mode(s, SF_SUMS_SEVERAL) ? 2 : 1);
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_reduction(term) || term->ref != SF_NESTED) continue;
    int stage = sf_cache_over(s, id, SF_SHARED, sf_level_roots(s, SF_TOP_LEVELS));
    sf_set_loops(s, stage, &nest);
    sf_compute_at(s, stage, step);
  }
  if (has_mode(s, SF_SUMS_SEVERAL)) nest.axes[step] = sf_axis_of(s, nest.axes[step])->parent;
  nest.count = step + 1;
  sf_vectorize(s, &nest, -1);
  return nest;
}

/* As sf_cascade, but a GPU sums each run by itself too. */
static int cascade(sf_schedule *s, int id) {
  const sf_stage *stage = sf_stage_of(s, id);
  if (!s->machine->is_cuda || !sf_drifts(s, id)) return sf_cascade(s, id);
  sf_nest left = {0};
  int serial_loops = 0;
  for (int i = 0; i < stage->nest.count; i++) {
    int axis = stage->nest.axes[i];
    sf_parallel type = sf_axis_of(s, axis)->parallel;
    if (sf_reduces_over(s, stage, axis) && (type == SF_SERIAL ? !serial_loops++ : type >= SF_BLOCK))
      left.axes[left.count++] = axis;
  }
  return serial_loops > 1 ? sf_rfactor(s, id, &left, SF_LOCAL) : id;
}

static bool is_nested(const sf_schedule *s, int stage) {
  return sf_stage_of(s, stage)->roots & sf_level_roots(s, SF_NESTED);
}

static void place_nested_stages(sf_schedule *s, const layout *all, int stages) {
  sf_nest finish = {0};
  for (int id = 0; id < stages; id++) {
    if (!is_nested(s, id)) continue;
    sf_transform_like(s, id, &all->nest);
    if (sf_stage_of(s, id)->kind != SF_STAGE_REDUCE) continue;
    int last = has_mode(s, SF_LONG_NESTED) ? cascade(s, id) : id;
    if (all->nested_parts.count)
      sf_keep_global(s, sf_finish_later(s, last, &all->nested_parts, &finish));
  }
  if (!s->machine->is_cuda) return;
  int unrolled = 0; /* the nested level's comes first */
  while (sf_axis_of(s, all->nest.axes[unrolled])->parallel != SF_UNROLL) unrolled++;
  sf_batch_loads(s, &all->nest, unrolled, sf_level_roots(s, SF_NESTED));
}

static void place_top_stages(sf_schedule *s, const layout *top, int stages) {
  sf_nest finish = {0};
  for (int id = 0; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (is_nested(s, id) || stage->kind == SF_STAGE_DROPPED) continue;
    bool is_finishing = finish.count && stage->roots == sf_level_roots(s, SF_KEPT);
    sf_transform_like(s, id, is_finishing ? &finish : &top->nest);
    if (stage->kind != SF_STAGE_REDUCE) continue;
    int last = cascade(s, id);
    if (top->reduced_parts.count) sf_finish_later(s, last, &top->reduced_parts, &finish);
  }
}

void sf_schedule_nested(sf_schedule *s) {
  int stages = s->stages.count;
  if (!s->class->is_empty) {
    sf_fold_softmax(s);
    sf_fold_variance(s);
  }
  layout all = lay_out_all_levels(s), top = all;
  place_nested_stages(s, &all, stages);
  if (has_mode(s, SF_SHARES_NESTED))
    top = lay_out_top_levels(s);
  else if (!s->machine->is_cuda && s->class->inner_level == SF_NESTED)
    top.nest = gather_results(s, &all.nest);
  place_top_stages(s, &top, stages);
}
