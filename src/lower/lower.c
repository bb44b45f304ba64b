/* Walking the ordered stages: opening the loops that they share, and doing each one's work. */
#include "lower/lowering.h"

#include "kernel/classes/tiles.h"

/* Neighbouring steps that are all inside `depth` open loops. */
typedef struct {
  const sf_step *steps;
  int count, depth;
  int blocks;              /* how many of the launch's loops are block loops */
  const sf_point *outside; /* of the innermost open loop */
} span;

static const sf_stage *stage_at(const sf_lowering *l, const span *steps, int position) {
  return sf_stage_of(l->s, steps->steps[position].stage);
}

static bool begins_here(const span *steps, const sf_stage *stage) {
  return stage->kind != SF_STAGE_STORE && sf_max(stage->at, steps->blocks) == steps->depth;
}

/* Whether a thread may read what another wrote in a shared cache. */
static bool is_exchanged(const sf_lowering *l, int cache) {
  const sf_schedule *s = l->s;
  const sf_stage *stage = sf_stage_of(s, cache);
  if (!l->ir->is_cuda || stage->kind != SF_STAGE_CACHE || stage->memory != SF_SHARED) return false;
  for (int id = 0; id < s->stages.count; id++) {
    bool *reads = SF_NEW(s->arena, bool, s->stages.count);
    sf_stage_reads(s, id, reads);
    if (reads[cache] && !sf_same_nest(&stage->nest, &sf_stage_of(s, id)->nest)) return true;
  }
  return false;
}

static void start_cache(sf_lowering *l, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  l->storages[id].part_count = 1;
  l->storages[id].dtypes[0] = sf_term_of(l->s->kernel, stage->term)->dtype;
  bool is_vector = l->ir->lanes > 1 && sf_ends_in(l->s, stage, SF_VECTOR);
  sf_declare_storage(l, id, is_vector);
  if (l->ir->scope && is_exchanged(l, id)) sf_ir_sync(l->ir, SF_SYNC_BLOCK);
}

static void load_upcoming(sf_lowering *l, sf_point *point, void *data) {
  int id = *(int *)data;
  sf_upcoming(l, point, id, sf_compute_term(l, point, sf_stage_of(l->s, id)->term));
}

/* Fills a pipelined cache for one iteration of its loop, from the point just outside that loop. */
static void fill_early(sf_lowering *l, const sf_point *outside, int id, int counter) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  sf_nest loops = sf_kept_loops(l->s, stage);
  sf_nest_over(l, sf_point_at(l, outside, stage->nest.axes[stage->at - 1], counter), &loops,
               load_upcoming, &id);
}

static void start_stages(sf_lowering *l, sf_point *point, const span *steps) {
  for (int i = 0; i < steps->count; i++) {
    const sf_stage *stage = stage_at(l, steps, i);
    if (stage->is_pipelined && stage->at == steps->depth + 1) {
      start_cache(l, steps->steps[i].stage);
      fill_early(l, point, steps->steps[i].stage, sf_ir_index(l->ir, 0));
    }
    if (!begins_here(steps, stage) || stage->is_pipelined) continue;
    if (stage->kind == SF_STAGE_CACHE)
      start_cache(l, steps->steps[i].stage);
    else
      sf_start_reduction(l, point, steps->steps[i].stage);
  }
}

/* Whether it is a GPU's cache of a peeled row. The masks of its first vector take up so many
 * predicates that the compiler would finish with that one before it loads the next. */
static bool loads_peeled_row(const sf_lowering *l, const sf_stage *stage) {
  const sf_schedule *s = l->s;
  return s->class->is_peeled && s->class->inner_level == SF_REDUCED && !l->ir->tiling &&
         stage->kind == SF_STAGE_CACHE && stage->memory == SF_LOCAL && !stage->is_pipelined &&
         stage->roots == sf_level_roots(s, SF_TOP_LEVELS) &&
         !sf_shifts_loads(s->kernel, s->class) &&
         sf_term_of(s->kernel, stage->term)->kind == SF_TERM_LOAD;
}

static void finish_stages(sf_lowering *l, sf_point *point, const span *steps) {
  int *reductions = SF_NEW(l->s->arena, int, steps->count), count = 0;
  bool is_staged = false, needs_barrier = false, has_loads = false;
  for (int i = 0; i < steps->count; i++) {
    const sf_stage *stage = stage_at(l, steps, i);
    if (!begins_here(steps, stage)) continue;
    if (stage->is_pipelined) {
      int counter = sf_index_at(l, point, stage->nest.axes[stage->at - 1]).value;
      fill_early(l, steps->outside, steps->steps[i].stage,
                 sf_ir_op(l->ir, SF_OP_ADD, counter, sf_ir_index(l->ir, 1)));
    }
    if (stage->kind == SF_STAGE_REDUCE && !l->s->kernel->is_scan)
      reductions[count++] = steps->steps[i].stage;
    is_staged |= l->ir->is_cuda && stage->kind == SF_STAGE_CACHE && stage->memory == SF_SHARED;
    needs_barrier |= is_exchanged(l, steps->steps[i].stage);
    has_loads |= loads_peeled_row(l, stage);
  }
  if (has_loads) sf_ir_sync(l->ir, SF_SYNC_ISSUED);
  if (is_staged) sf_ir_sync(l->ir, SF_SYNC_STAGED);
  if (needs_barrier) sf_ir_sync(l->ir, SF_SYNC_BLOCK);
  sf_finish_reductions(l, point, reductions, count);
}

static void fill_cache(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  l->storages[id].scope = l->ir->scope;
  if (stage->is_pipelined)
    point->terms[stage->term] = sf_upcoming(l, point, id, 0);
  else if (stage->source >= 0)
    point->terms[stage->term] = sf_term_from(l, point, stage->term, stage->source);
  else
    point->terms[stage->term] = sf_compute_term(l, point, stage->term);
  if (stage->memory == SF_LOCAL) {
    sf_write_slot(l, point, id, (sf_state){{point->terms[stage->term]}});
    return;
  }
  sf_access to = sf_storage_access(l, point, id, 0);
  bool is_load = stage->source < 0 && sf_term_of(l->s->kernel, stage->term)->kind == SF_TERM_LOAD;
  if (is_load && to.is_shared && sf_stage_copy(l, sf_load_access(l, point, stage->term), to))
    return;
  if (!to.is_shared) to.validity = sf_restricted(l, to.validity, sf_is_first_copy(l, &stage->nest));
  sf_store_to(l, to, point->terms[stage->term], SF_OP_COPY);
}

static void store(sf_lowering *l, sf_point *point, const sf_stage *stage) {
  const sf_store *store = &l->s->kernel->stores.items[stage->term];
  if (l->ir->is_prologue) {
    int part = sf_ir_splat(l->ir, point->terms[store->value]);
    sf_ir_here(l->ir, (sf_instruction){.code = SF_IR_YIELD,
                                       .dtype = sf_type_of(l->ir, part),
                                       .is_vector = true,
                                       .operands = {part},
                                       .ref = stage->term});
    return;
  }
  sf_access access = sf_form_access(l, point, store->form, point->terms[store->offset],
                                    point->terms[store->mask], stage->roots);
  access.validity =
      sf_restricted(l, sf_only_once(l, point, access.validity), sf_is_first_copy(l, &stage->nest));
  sf_store_to(l, access, point->terms[store->value], store->combine);
}

/* Stores come last, so that a kernel may overwrite the elements that it reads. */
static void emit_work(sf_lowering *l, sf_point *point, const span *steps) {
  for (int i = 0; i < steps->count; i++) {
    const sf_stage *stage = stage_at(l, steps, i);
    span own = {steps->steps + i, 1, steps->depth, steps->blocks, steps->outside};
    start_stages(l, point, &own);
    if (stage->ahead.id) sf_prefetch_ahead(l, point, stage);
    if (stage->kind == SF_STAGE_CACHE) fill_cache(l, point, own.steps->stage);
    if (stage->kind == SF_STAGE_REDUCE) sf_accumulate(l, point, own.steps->stage);
    finish_stages(l, point, &own);
    if (stage->kind != SF_STAGE_STORE) continue;
    const sf_store *stored = &l->s->kernel->stores.items[stage->term];
    if (stage->source >= 0)
      point->terms[stored->value] = sf_term_from(l, point, stored->value, stage->source);
    const int terms[] = {stored->value, stored->offset, stored->mask};
    for (int k = 0; k < SF_COUNT(terms); k++) sf_term_at(l, point, terms[k]);
  }
  for (int i = 0; i < steps->count; i++)
    if (stage_at(l, steps, i)->ahead.id) sf_prefetch_loads(l, point, stage_at(l, steps, i));
  for (int i = 0; i < steps->count; i++)
    if (stage_at(l, steps, i)->kind == SF_STAGE_STORE) store(l, point, stage_at(l, steps, i));
}

typedef struct {
  int loop;
  int *variables; /* for each term */
} batch;

static void load_batch(sf_lowering *l, sf_point *point, void *data) {
  const batch *all = data;
  for (int id = 1; id < l->s->kernel->terms.count; id++)
    if (all->variables[id])
      sf_write_variable(l->ir, all->variables[id], sf_index_at(l, point, all->loop).value,
                        sf_compute_term(l, point, id));
}

/* Loads what these steps have no cache of, for the whole of the loop that they are about to open.
 */
static void start_batch(sf_lowering *l, sf_point *point, const span *steps) {
  const sf_schedule *s = l->s;
  const sf_stage *first = stage_at(l, steps, 0);
  sf_nest loops = {0};
  for (int i = steps->depth; i < first->nest.count; i++)
    loops.axes[loops.count++] = first->nest.axes[i];
  const sf_axis *axis = sf_axis_of(s, loops.axes[0]);
  batch all = {loops.axes[0], SF_NEW(s->arena, int, s->kernel->terms.count)};
  for (int i = 0; i < steps->count; i++)
    if (!sf_same_nest(&stage_at(l, steps, i)->nest, &first->nest)) return;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || s->providers[id] >= 0 || !(s->term_roots[id] & axis->roots))
      continue;
    bool is_needed = false;
    for (int i = 0; i < steps->count; i++)
      is_needed |= sf_stage_needs(s, steps->steps[i].stage, id);
    bool is_vector = l->ir->lanes > 1 && sf_ends_in(s, first, SF_VECTOR) &&
                     s->term_roots[id] & sf_axis_of(s, loops.axes[loops.count - 1])->roots;
    if (is_needed) all.variables[id] = sf_declare_variable(l, term->dtype, is_vector, axis->extent);
  }
  sf_nest_over(l, point, &loops, load_batch, &all);
  l->batches = all.variables;
  l->batched_loop = all.loop;
}

static void emit_span(sf_lowering *l, sf_point *point, void *data) {
  const span *all = data;
  for (int first = 0, end = 1; first < all->count; first = end++) {
    const sf_nest *nest = &stage_at(l, all, first)->nest;
    bool is_innermost = nest->count == all->depth;
    while (end < all->count && (is_innermost ? stage_at(l, all, end)->nest.count == all->depth
                                             : all->steps[end].shared_loops > all->depth))
      end++;
    span some = {all->steps + first, end - first, all->depth, all->blocks, all->outside},
         inside = some;
    if (is_innermost) {
      emit_work(l, point, &some);
      continue;
    }
    start_stages(l, point, &some);
    int loop = nest->axes[all->depth];
    if (sf_axis_of(l->s, loop)->is_batched) start_batch(l, point, &some);
    for (int i = 0; i < some.count; i++) sf_start_block(l, some.steps[i].stage, all->depth);
    inside.depth++;
    inside.outside = point;
    sf_loop_over(l, point, loop, emit_span, &inside);
    if (loop == l->batched_loop) l->batches = NULL;
    for (int i = 0; i < some.count; i++) sf_finish_block(l, point, some.steps[i].stage, all->depth);
    finish_stages(l, point, &some);
  }
}

static void shape_launch(sf_lowering *l, span *steps) {
  const sf_schedule *s = l->s;
  sf_ir *ir = l->ir;
  sf_sym one = sf_sym_int(l->env, 1), reaches[SF_CLUSTER + 1] = {{0}};
  ir->blocks = one;
  for (int i = 0; i < steps->count; i++) {
    const sf_nest *nest = &stage_at(l, steps, i)->nest;
    for (int k = 0; k < nest->count; k++) {
      const sf_axis *axis = sf_axis_of(s, nest->axes[k]);
      sf_sym *reach = &reaches[axis->parallel];
      if (axis->parallel >= SF_THREAD_X)
        *reach = reach->id ? sf_sym_max(l->env, *reach, axis->extent) : axis->extent;
      if (i || axis->parallel != SF_BLOCK) continue;
      ir->blocks = sf_sym_mul(l->env, ir->blocks, axis->extent);
      steps->depth = ++steps->blocks;
    }
  }
  for (sf_parallel type = SF_THREAD_X; type <= SF_CLUSTER; type++)
    *(type == SF_CLUSTER ? &ir->cluster : &ir->threads[type - SF_THREAD_X]) =
        reaches[type].id ? sf_sym_max(l->env, reaches[type], one) : one;
  ir->blocks = sf_sym_mul(l->env, ir->blocks, ir->cluster);
  ir->shared_bytes = sf_sym_int(l->env, 0);

  int64_t threads = s->most_threads ? s->most_threads : SF_MOST_BLOCK_THREADS;
  sf_sym_is_int(l->env, sf_sym_product(l->env, SF_COUNT(ir->threads), ir->threads), &threads);
  int resident = s->resident_threads ? s->resident_threads : SF_MOST_BLOCK_THREADS;
  if (sf_is_large(s->kernel)) resident /= 2;
  ir->most_threads = (int)sf_min(threads, SF_MOST_BLOCK_THREADS);
  ir->least_resident = (int)sf_max(sf_min(resident / ir->most_threads, 16), 1);
}

static void lower_launch(sf_lowering *l, span steps) {
  const sf_schedule *s = l->s;
  l->ir = SF_NEW(s->arena, sf_ir, 1);
  sf_ir_start(l->ir, s->arena, s->machine->is_cuda, s->class->lanes, sf_counter_type(s));
  shape_launch(l, &steps);
  if (s->class->scheduler == SF_SCHEDULER_TILES && !l->lowered->launches.count) {
    int row_tiles = steps.blocks - (s->class->mode == SF_ONE_TILE ? 1 : 2);
    l->tile_rows = stage_at(l, &steps, 0)->nest.axes[row_tiles] + 1;
    l->tile_columns = l->tile_rows - 2; /* they were split just before */
    l->ir->tiling = &s->class->tiling;
  }
  l->ir->is_prologue = s->class->scheduler == SF_SCHEDULER_PROLOGUE;
  sf_point *point = sf_block_point(l, &stage_at(l, &steps, 0)->nest, steps.blocks);
  sf_open_mailboxes(l, steps.steps, steps.count);
  emit_span(l, point, &steps);
  sf_ir_finish(l->ir);
  SF_PUSH(s->arena, l->lowered->launches, l->ir);
}

/* A cache in memory reads as 0 outside any of its dimensions, even one that its term does not vary
 * along. No load or test may act on that 0. */
static const uint32_t *find_tested_roots(const sf_schedule *s) {
  uint32_t *cached = SF_NEW(s->arena, uint32_t, s->kernel->terms.count);
  uint32_t *tested = SF_COPY(s->arena, s->term_roots, s->kernel->terms.count);
  for (const sf_stage *stage = s->stages.items; stage < s->stages.items + s->stages.count; stage++)
    for (int i = 0; i < stage->nest.count; i++)
      if (stage->kind == SF_STAGE_CACHE && stage->memory != SF_LOCAL)
        cached[stage->term] |= sf_axis_of(s, stage->nest.axes[i])->roots;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    for (int i = 0; i < SF_COUNT(term->operands) && !sf_is_reduction(term); i++)
      tested[id] |= tested[term->operands[i]] | cached[term->operands[i]];
  }
  return tested;
}

sf_status sf_lower(sf_schedule *s, const sf_order *order, sf_lowered *out_lowered, sf_error *err) {
  *out_lowered = (sf_lowered){.scratch_bytes = sf_sym_int(s->env, 0)};
  sf_lowering l = {.s = s,
                   .env = s->env,
                   .lowered = out_lowered,
                   .tested_roots = find_tested_roots(s),
                   .storages = SF_NEW(s->arena, sf_storage, s->stages.count)};
  for (int first = 0, end = 1; first < order->count; first = end++) {
    while (end < order->count && !order->steps[end].starts_launch) end++;
    lower_launch(&l, (span){.steps = order->steps + first, .count = end - first});
  }
  return sf_schedule_outcome(s, err);
}
