/* Finishing a reduction across lanes, the threads of a warp, a block and a cluster. Every thread
 * ends up with the result, by a tree that depends only on the launch's shape. */
#include "lower/lowering.h"

enum { WARP = 32, FEW_PARTIALS = 8 };

/* The threads that share a stage's results. Shuffles leave one partial result for each warp of a
 * team; those meet in shared memory as [turn][partial][slot][team][lane]. */
typedef struct {
  int stage;
  sf_nest loops, bound; /* the kept loops: those still to open, and all of them */
  unsigned shuffles;    /* the distances within a warp */
  bool spans_cluster, swaps_lanes;
  sf_sym partials, teams;
  sf_index partial, team;
  int is_writer, turn;
  sf_sym bases[2];
} team;

static bool reduces(const sf_schedule *s, const sf_stage *stage, sf_parallel type) {
  for (int i = 0; i < stage->nest.count; i++)
    if (sf_axis_of(s, stage->nest.axes[i])->parallel == type &&
        sf_reduces_over(s, stage, stage->nest.axes[i]))
      return true;
  return false;
}

/* How many neighbours along a dimension of the block share a warp; 1 if warps are ragged. */
static int span_in_warp(const sf_lowering *l, int dimension) {
  int64_t x = 0, y = 0;
  if (dimension > 1 || !sf_sym_is_int(l->env, l->ir->threads[0], &x)) return 1;
  if (x % WARP == 0) return dimension ? 1 : WARP;
  if (WARP % x || !sf_sym_is_int(l->env, l->ir->threads[1], &y) || x * y % WARP) return 1;
  return (int)(dimension ? WARP / x : x);
}

static void extend(sf_lowering *l, sf_index *index, sf_sym *count, int own, sf_sym extent) {
  *index = sf_nested_index(l, *index, extent, (sf_index){own, SF_UNIFORM});
  *count = sf_sym_mul(l->env, *count, extent);
}

static team find_team(sf_lowering *l, int id) {
  sf_ir *ir = l->ir;
  const sf_stage *stage = sf_stage_of(l->s, id);
  sf_sym one = sf_sym_int(l->env, 1);
  sf_index zero = {sf_ir_index(ir, 0), SF_UNIFORM};
  team t = {.stage = id,
            .partials = one,
            .teams = one,
            .partial = zero,
            .team = zero,
            .turn = zero.value};
  t.loops = sf_kept_loops(l->s, stage);
  for (int i = 0; i < stage->nest.count; i++)
    if (!sf_reduces_over(l->s, stage, stage->nest.axes[i]))
      t.bound.axes[t.bound.count++] = stage->nest.axes[i];
  t.swaps_lanes = !ir->is_cuda && ir->lanes > 1 && reduces(l->s, stage, SF_VECTOR);
  t.spans_cluster = l->cluster_rank && reduces(l->s, stage, SF_CLUSTER);
  if (t.spans_cluster) extend(l, &t.partial, &t.partials, l->cluster_rank, ir->cluster);

  for (int dimension = 2; dimension >= 0; dimension--) {
    int own = sf_thread_index(l, dimension), span = span_in_warp(l, dimension);
    if (!reduces(l->s, stage, (sf_parallel)(SF_THREAD_X + dimension))) {
      extend(l, &t.team, &t.teams, own, ir->threads[dimension]);
      continue;
    }
    sf_sym width = sf_sym_int(l->env, span),
           warps = sf_sym_div(l->env, ir->threads[dimension], width);
    if (!sf_sym_is(l->env, warps, 1))
      extend(l, &t.partial, &t.partials, sf_divide_by(l, own, width), warps);
    if (span == 1) continue;
    t.shuffles |= (unsigned)(dimension ? WARP - WARP / span : span - 1);
    int place = sf_ir_op(ir, SF_OP_AND, own, sf_ir_index(ir, span - 1));
    t.is_writer = sf_ir_both(ir, t.is_writer, sf_ir_op(ir, SF_OP_EQ, place, zero.value));
  }
  return t;
}

static sf_state butterfly(sf_lowering *l, int stage, sf_state state, sf_code code,
                          unsigned distances) {
  SF_EACH_BIT (bit, distances) {
    sf_state other = {{0}};
    for (int part = 0; part < l->storages[stage].part_count; part++)
      other.parts[part] =
          sf_ir_here(l->ir, (sf_instruction){.code = code,
                                             .dtype = sf_type_of(l->ir, state.parts[part]),
                                             .is_vector = sf_is_vector(l->ir, state.parts[part]),
                                             .operands = {state.parts[part]},
                                             .ref = 1 << bit});
    state = sf_combine(l, stage, state, other);
  }
  return state;
}

static bool needs_memory(const sf_lowering *l, const team *t) {
  return !sf_sym_is(l->env, t->partials, 1);
}

static bool keeps_lanes(const sf_lowering *l, const team *t) {
  return sf_is_vector(l->ir, l->storages[t->stage].variables[0]);
}

static sf_access meeting_place(sf_lowering *l, const sf_point *point, const team *t, int partial,
                               int part) {
  sf_index at = {t->turn, SF_UNIFORM}, slot = {sf_slot_at(l, point, t->stage), SF_UNIFORM};
  at = sf_nested_index(l, at, t->partials, (sf_index){partial, SF_UNIFORM});
  at = sf_nested_index(l, at, sf_slot_count(l, t->stage), slot);
  at = sf_nested_index(l, at, t->teams, t->team);
  if (keeps_lanes(l, t))
    at = sf_nested_index(l, at, sf_sym_int(l->env, l->ir->lanes),
                         (sf_index){sf_ir_index(l->ir, 0), SF_ALIGNED_RAMP});
  return (sf_access){.dtype = l->storages[t->stage].dtypes[part],
                     .base = sf_size_at(l, t->bases[part]),
                     .offset = at,
                     .is_shared = true};
}

static void conclude(sf_lowering *l, const sf_point *point, const team *t, sf_state state) {
  sf_write_slot(l, point, t->stage, state);
  if (sf_stage_of(l->s, t->stage)->memory != SF_GLOBAL) return;
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = sf_storage_access(l, point, t->stage, part);
    access.validity = sf_restricted(l, access.validity, sf_is_first_copy(l, &t->bound));
    int value = t->swaps_lanes ? sf_ir_lane(l->ir, state.parts[part], 0) : state.parts[part];
    sf_store_to(l, access, value, SF_OP_COPY, 0);
  }
}

static int lane_among(sf_lowering *l, int width) {
  return sf_ir_op(l->ir, SF_OP_AND, sf_thread_index(l, 0), sf_ir_index(l->ir, width - 1));
}

static void offer(sf_lowering *l, sf_point *point, void *data) {
  const team *t = data;
  sf_state state = sf_read_slot(l, point, t->stage);
  if (t->swaps_lanes)
    state = butterfly(l, t->stage, state, SF_IR_SWAP_LANES, (unsigned)l->ir->lanes - 1);
  state = butterfly(l, t->stage, state, SF_IR_SHUFFLE, t->shuffles);
  if (!needs_memory(l, t)) {
    conclude(l, point, t, state);
    return;
  }
  /* In a cluster, lane i of each warp tells block i. */
  int peer = t->spans_cluster ? lane_among(l, WARP) : 0;
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = meeting_place(l, point, t, t->partial.value, part);
    access.validity.whole =
        peer ? sf_ir_op(l->ir, SF_OP_LT, peer, sf_size_at(l, l->ir->cluster)) : t->is_writer;
    sf_store_to(l, access, state.parts[part], SF_OP_COPY, peer);
  }
}

static void collect(sf_lowering *l, sf_point *point, void *data) {
  const team *t = data;
  sf_ir *ir = l->ir;
  int64_t count = INT64_MAX;
  bool is_constant = sf_sym_is_int(l->env, t->partials, &count);
  bool by_lane = t->shuffles == WARP - 1 && span_in_warp(l, 0) == WARP && count > FEW_PARTIALS;
  int width = by_lane ? WARP : 1;
  sf_sym steps = sf_sym_ceildiv(l->env, t->partials, sf_sym_int(l->env, width));
  if (by_lane && !t->spans_cluster) {
    while (width > 1 && width / 2 * WARP >= ir->most_threads) width /= 2;
    steps = sf_sym_int(l->env, 1);
  }

  sf_write_slot(l, point, t->stage, sf_identity_state(l, t->stage));
  int partial =
      sf_ir_open_loop(ir, sf_ir_index(ir, 0), sf_size_at(l, steps), is_constant && count <= WARP);
  int exists = 0;
  if (by_lane) {
    partial = sf_ir_op(ir, SF_OP_MUL, partial, sf_ir_index(ir, WARP));
    partial = sf_ir_op(ir, SF_OP_ADD, partial, lane_among(l, width));
    exists = sf_ir_op(ir, SF_OP_LT, partial, sf_size_at(l, t->partials));
  }
  sf_state other = {{0}};
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = meeting_place(l, point, t, partial, part);
    access.validity.whole = exists;
    other.parts[part] = sf_load(l, access, ir->scope);
  }
  other = sf_state_where(l, t->stage, exists, other);
  sf_write_slot(l, point, t->stage,
                sf_combine(l, t->stage, sf_read_slot(l, point, t->stage), other));
  sf_ir_close_loop(ir);
  sf_state state = sf_read_slot(l, point, t->stage);
  conclude(l, point, t, butterfly(l, t->stage, state, SF_IR_SHUFFLE, (unsigned)width - 1));
}

/* In a loop, two buffers take turns, which spares a second barrier. */
static int take_turn(sf_ir *ir) {
  int zero = sf_ir_index(ir, 0);
  int turn =
      sf_ir_outside(ir, (sf_instruction){.code = SF_IR_VARIABLE, .dtype = ir->index, .ref = 1});
  sf_instruction write = {.code = SF_IR_WRITE, .dtype = ir->index, .operands = {turn, zero, zero}};
  sf_ir_outside(ir, write);
  int now = sf_ir_here(
      ir, (sf_instruction){.code = SF_IR_READ, .dtype = ir->index, .operands = {turn, zero}});
  write.operands[2] = sf_ir_op(ir, SF_OP_XOR, now, sf_ir_index(ir, 1));
  sf_ir_here(ir, write);
  return now;
}

static void reserve_meeting_place(sf_lowering *l, team *t) {
  const sf_storage *storage = &l->storages[t->stage];
  if (l->ir->scope) t->turn = take_turn(l->ir);
  int copies = (l->ir->scope ? 2 : 1) * (keeps_lanes(l, t) ? l->ir->lanes : 1);
  for (int part = 0; part < storage->part_count; part++) {
    sf_sym factors[] = {
        t->partials, t->teams, sf_slot_count(l, t->stage),
        sf_sym_int(l->env, (int64_t)copies * sf_dtype_bytes(storage->dtypes[part]))};
    t->bases[part] = sf_reserve_shared(l, sf_sym_product(l->env, SF_COUNT(factors), factors));
  }
  /* A block's shared memory exists only once that block has started. */
  if (t->spans_cluster && !l->has_met_cluster)
    sf_ir_outside(l->ir, (sf_instruction){.code = SF_IR_SYNC, .ref = SF_SYNC_CLUSTER_WAIT});
  l->has_met_cluster |= t->spans_cluster;
}

void sf_finish_reductions(sf_lowering *l, sf_point *point, const int *stages, int count) {
  team *teams = SF_NEW(l->s->arena, team, count);
  bool meets = false, spans_cluster = false;
  for (int i = 0; i < count; i++) {
    team *t = &teams[i];
    *t = find_team(l, stages[i]);
    if (needs_memory(l, t)) reserve_meeting_place(l, t);
    meets |= needs_memory(l, t);
    spans_cluster |= t->spans_cluster;
    if (needs_memory(l, t) || t->shuffles || t->swaps_lanes ||
        sf_stage_of(l->s, t->stage)->memory == SF_GLOBAL)
      sf_nest_over(l, point, &t->loops, offer, t);
  }
  if (meets) sf_ir_sync(l->ir, spans_cluster ? SF_SYNC_CLUSTER : SF_SYNC_BLOCK);
  for (int i = 0; i < count; i++) {
    if (needs_memory(l, &teams[i])) sf_nest_over(l, point, &teams[i].loops, collect, &teams[i]);
    l->storages[stages[i]].scope = l->ir->scope;
  }
}
