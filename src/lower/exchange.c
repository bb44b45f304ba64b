/* Finishing a reduction across lanes, the threads of a warp, a block and a cluster. Every thread
 * ends up with the result, by a tree that depends only on the launch's shape. */
#include "lower/lowering.h"

enum { FEW_PARTIALS = 8, FEW_VECTORS = 4 };

/* The threads that share a stage's results. Shuffles leave one partial result for each warp of a
 * team; those meet in shared memory as [turn][partial][slot][team][lane].
 *
 * Each thread then combines its team's, unless that is `by_column`: one thread combines each column
 * of that array, alone or with its peers in the cluster, and leaves the result in the first row.
 *
 * Where vectors run on from row to row, the array is [turn][team][partial][column], which is the
 * order of a team's lanes. All its rows are shifted alike, so a lane's place tells which others
 * share its column. */
typedef struct {
  int stage;
  sf_nest loops, bound; /* the kept loops: those still to open, and all of them */
  unsigned shuffles;    /* the distances within a warp */
  bool spans_cluster, swaps_lanes, by_column;
  int peeled; /* the loop that the team's threads shift by different phases, or -1 */
  sf_sym partials, teams;
  sf_sym row; /* its length, if vectors run on from row to row */
  sf_index partial, team;
  int is_writer, turn, mailbox;
  sf_sym bases[SF_MAX_PARTS];
  sf_sym peer_bases[SF_MAX_PARTS]; /* by column: [turn][block][column] */
} team;

bool sf_reduces_with(const sf_schedule *s, const sf_stage *stage, sf_parallel type) {
  for (int i = 0; i < stage->nest.count; i++)
    if (sf_axis_of(s, stage->nest.axes[i])->parallel == type &&
        sf_reduces_over(s, stage, stage->nest.axes[i]))
      return true;
  return false;
}

static bool spans_cluster(const sf_lowering *l, const sf_stage *stage) {
  return !sf_sym_is(l->env, l->ir->cluster, 1) && sf_reduces_with(l->s, stage, SF_CLUSTER);
}

/* How many neighbours along a dimension of the block share a warp; 1 if warps are ragged. */
static int span_in_warp(const sf_lowering *l, int dimension) {
  int64_t x = 0, y = 0;
  if (dimension > 1 || !sf_sym_is_int(l->env, l->ir->threads[0], &x)) return 1;
  if (x % SF_WARP == 0) return dimension ? 1 : SF_WARP;
  if (SF_WARP % x || !sf_sym_is_int(l->env, l->ir->threads[1], &y) || x * y % SF_WARP) return 1;
  return (int)(dimension ? SF_WARP / x : x);
}

static void extend(sf_lowering *l, sf_index *index, sf_sym *count, int own, sf_sym extent) {
  *index = sf_nested_index(l, *index, extent, (sf_index){own, SF_UNIFORM});
  *count = sf_sym_mul(l->env, *count, extent);
}

static bool keeps_lanes(const sf_lowering *l, const team *t) {
  return sf_is_vector(l->ir, l->storages[t->stage].variables[0]);
}

static int peeled_by_thread(const sf_lowering *l, const team *t) {
  const sf_stage *stage = sf_stage_of(l->s, t->stage);
  if (!keeps_lanes(l, t)) return -1;
  int id = sf_axis_of(l->s, stage->nest.axes[stage->nest.count - 1])->parent;
  const sf_axis *axis = sf_axis_of(l->s, id);
  bool has_phase = axis->origin == SF_AXIS_ALIGNED && axis->other >= 0;
  return has_phase && sf_reduces_over(l->s, stage, axis->other) ? id : -1;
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
  t.swaps_lanes = !ir->is_cuda && ir->lanes > 1 && sf_reduces_with(l->s, stage, SF_VECTOR);
  t.spans_cluster = spans_cluster(l, stage);
  t.peeled = peeled_by_thread(l, &t);
  bool is_warp =
      sf_sym_is(l->env, ir->threads[0], SF_WARP) && sf_reduces_with(l->s, stage, SF_THREAD_X);
  if (sf_keeps_columns(l->s, stage)) t.row = sf_axis_of(l->s, l->s->class->count - 1)->extent;
  t.by_column = t.row.id || t.peeled >= 0 || (t.spans_cluster && (!is_warp || keeps_lanes(l, &t)));
  if (t.spans_cluster && !t.by_column)
    extend(l, &t.partial, &t.partials, l->cluster_rank, ir->cluster);

  for (int dimension = 2; dimension >= 0; dimension--) {
    int own = sf_thread_index(l, dimension), span = span_in_warp(l, dimension);
    if (!sf_reduces_with(l->s, stage, (sf_parallel)(SF_THREAD_X + dimension))) {
      extend(l, &t.team, &t.teams, own, ir->threads[dimension]);
      continue;
    }
    if (t.row.id) {
      t.partials = sf_sym_mul(l->env, sf_sym_div(l->env, ir->threads[0], t.row),
                              sf_sym_int(l->env, ir->lanes));
      continue;
    }
    sf_sym width = sf_sym_int(l->env, span),
           warps = sf_sym_div(l->env, ir->threads[dimension], width);
    if (!sf_sym_is(l->env, warps, 1))
      extend(l, &t.partial, &t.partials, sf_divide_by(l, own, width), warps);
    if (span == 1) continue;
    t.shuffles |= (unsigned)(dimension ? SF_WARP - SF_WARP / span : span - 1);
    int place = sf_ir_op(ir, SF_OP_AND, own, sf_ir_index(ir, span - 1));
    t.is_writer = sf_ir_both(ir, t.is_writer, sf_ir_op(ir, SF_OP_EQ, place, zero.value));
  }
  int64_t partials = sf_sym_range(l->env, t.partials).max;
  t.by_column |= keeps_lanes(l, &t) ? partials > FEW_VECTORS
                                    : !t.shuffles && sf_reduces_with(l->s, stage, SF_THREAD_Y) &&
                                          partials > SF_WARP;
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
  return t->by_column || !sf_sym_is(l->env, t->partials, 1);
}

static sf_sym column_count(sf_lowering *l, const team *t) {
  if (t->row.id) return sf_sym_mul(l->env, t->teams, t->row);
  sf_sym factors[] = {sf_slot_count(l, t->stage), t->teams,
                      sf_sym_int(l->env, keeps_lanes(l, t) ? l->ir->lanes : 1)};
  return sf_sym_product(l->env, SF_COUNT(factors), factors);
}

/* Blocks send each other nothing narrower than a word. */
static sf_dtype carrier_of(const sf_lowering *l, const team *t, int part) {
  sf_dtype dtype = l->storages[t->stage].dtypes[part];
  return t->spans_cluster && sf_dtype_bytes(dtype) < 4 ? SF_INT32 : dtype;
}

/* Where threads of different phases keep the same column, as [lane][team] to spread over banks. */
static sf_index lined_up(sf_lowering *l, const sf_point *point, const team *t) {
  sf_ir *ir = l->ir;
  sf_sym lanes = sf_sym_int(l->env, ir->lanes), width = sf_sym_mul(l->env, t->teams, lanes);
  int back =
      sf_ir_op(ir, SF_OP_SUB, sf_index_at(l, point, sf_axis_of(l->s, t->peeled)->parent).value,
               sf_index_at(l, point, t->peeled).value);
  int start = sf_nested_index(l, t->team, lanes, (sf_index){back, SF_UNIFORM}).value;
  int column = sf_index_lanes(l, (sf_index){start, SF_RAMP}), zero = sf_ir_index(ir, 0);
  column = sf_ir_select(ir, sf_ir_op(ir, SF_OP_LT, column, zero),
                        sf_ir_op(ir, SF_OP_ADD, column, sf_size_at(l, width)), column);
  int lane = sf_ir_op(ir, SF_OP_AND, column, sf_ir_index(ir, ir->lanes - 1));
  return sf_nested_index(l, (sf_index){lane, SF_SCATTERED}, t->teams,
                         (sf_index){sf_divide_by(l, column, lanes), SF_SCATTERED});
}

static sf_access shared_access(sf_lowering *l, const team *t, const sf_sym *bases, sf_index at,
                               int part) {
  return (sf_access){.dtype = carrier_of(l, t, part),
                     .base = sf_size_at(l, bases[part]),
                     .offset = at,
                     .is_shared = true};
}

/* From a place among one team's partial results, where vectors run on. */
static sf_index among_teams(sf_lowering *l, const team *t, int number, sf_index place) {
  sf_index at =
      sf_nested_index(l, (sf_index){t->turn, SF_UNIFORM}, t->teams, (sf_index){number, SF_UNIFORM});
  return sf_nested_index(l, at, sf_sym_mul(l->env, t->partials, t->row), place);
}

static sf_index own_lanes(sf_lowering *l) {
  return sf_nested_index(l, (sf_index){sf_thread_index(l, 0), SF_UNIFORM},
                         sf_sym_int(l->env, l->ir->lanes),
                         (sf_index){sf_ir_index(l->ir, 0), SF_ALIGNED_RAMP});
}

static sf_access exchange_access(sf_lowering *l, const sf_point *point, const team *t, int partial,
                                 int part) {
  if (t->row.id)
    return shared_access(l, t, t->bases, among_teams(l, t, t->team.value, own_lanes(l)), part);
  sf_index at = {t->turn, SF_UNIFORM}, slot = {sf_slot_at(l, point, t->stage), SF_UNIFORM};
  sf_sym lanes = sf_sym_int(l->env, l->ir->lanes);
  at = sf_nested_index(l, at, t->partials, (sf_index){partial, SF_UNIFORM});
  at = sf_nested_index(l, at, sf_slot_count(l, t->stage), slot);
  if (t->peeled >= 0) {
    at = sf_nested_index(l, at, sf_sym_mul(l->env, t->teams, lanes), lined_up(l, point, t));
  } else {
    at = sf_nested_index(l, at, t->teams, t->team);
    if (keeps_lanes(l, t))
      at = sf_nested_index(l, at, lanes, (sf_index){sf_ir_index(l->ir, 0), SF_ALIGNED_RAMP});
  }
  return shared_access(l, t, t->bases, at, part);
}

static int load_part(sf_lowering *l, const team *t, sf_access access, int part) {
  return sf_ir_cast(l->ir, sf_emit_load(l, access, l->ir->scope),
                    l->storages[t->stage].dtypes[part]);
}

static void conclude(sf_lowering *l, const sf_point *point, const team *t, sf_state state) {
  sf_write_slot(l, point, t->stage, state);
  if (sf_stage_of(l->s, t->stage)->memory != SF_GLOBAL) return;
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = sf_storage_access(l, point, t->stage, part);
    access.validity = sf_restricted(l, access.validity, sf_is_first_copy(l, &t->bound));
    int value = t->swaps_lanes ? sf_ir_lane(l->ir, state.parts[part], 0) : state.parts[part];
    sf_store_to(l, access, value, SF_OP_COPY);
  }
}

static int lane_among(sf_lowering *l, int width) {
  return sf_ir_op(l->ir, SF_OP_AND, sf_thread_index(l, 0), sf_ir_index(l->ir, width - 1));
}

static void send(sf_lowering *l, const team *t, sf_access access, int value, int peer) {
  int exists = sf_ir_op(l->ir, SF_OP_LT, peer, sf_size_at(l, l->ir->cluster));
  sf_ir_here(l->ir, (sf_instruction){.code = SF_IR_SEND,
                                     .dtype = access.dtype,
                                     .ref = SF_IN_SHARED,
                                     .operands = {access.base, access.offset.value, exists,
                                                  sf_ir_cast(l->ir, value, access.dtype), peer,
                                                  t->mailbox}});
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

  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = exchange_access(l, point, t, t->partial.value, part);
    access.validity.whole = t->is_writer;
    /* Lane i of each warp tells block i. */
    if (t->spans_cluster && !t->by_column)
      send(l, t, access, state.parts[part], lane_among(l, SF_WARP));
    else
      sf_store_to(l, access, sf_ir_cast(l->ir, state.parts[part], access.dtype), SF_OP_COPY);
  }
}

/* One of the two arrays that are combined by column. */
typedef struct {
  const sf_sym *bases;
  sf_sym rows;
} table;

static sf_access cell_access(sf_lowering *l, const team *t, table in, int row, int column,
                             int part) {
  if (t->row.id && in.bases == t->bases) {
    sf_index number, place;
    sf_take_apart(l, (sf_index){column, SF_UNIFORM}, t->row, &number, &place);
    place = sf_nested_index(l, (sf_index){row, SF_UNIFORM}, t->row, place);
    return shared_access(l, t, in.bases, among_teams(l, t, number.value, place), part);
  }
  sf_index at =
      sf_nested_index(l, (sf_index){t->turn, SF_UNIFORM}, in.rows, (sf_index){row, SF_UNIFORM});
  at = sf_nested_index(l, at, column_count(l, t), (sf_index){column, SF_UNIFORM});
  return shared_access(l, t, in.bases, at, part);
}

/* Opens a loop over this thread's columns, of which it may have none, and returns the column. */
static int open_columns(sf_lowering *l, const team *t) {
  sf_ir *ir = l->ir;
  sf_index own = {sf_ir_index(ir, 0), SF_UNIFORM};
  sf_sym threads = sf_sym_int(l->env, 1);
  for (int dimension = 2; dimension >= 0; dimension--)
    extend(l, &own, &threads, sf_thread_index(l, dimension), ir->threads[dimension]);
  sf_sym reach =
      sf_sym_sub(l->env, sf_sym_add(l->env, column_count(l, t), threads), sf_sym_int(l->env, 1));
  int count = sf_divide_by(l, sf_ir_op(ir, SF_OP_SUB, sf_size_at(l, reach), own.value), threads);
  int step = sf_ir_open_loop(ir, sf_ir_index(ir, 0), count, SF_ROLLED);
  return sf_nested_index(l, (sf_index){step, SF_UNIFORM}, threads, own).value;
}

static sf_state combine_column(sf_lowering *l, const team *t, table in, int column) {
  sf_ir *ir = l->ir;
  const sf_storage *storage = &l->storages[t->stage];
  int zero = sf_ir_index(ir, 0);
  sf_state variables = {{0}}, total = {{0}}, other = {{0}};
  for (int part = 0; part < storage->part_count; part++) {
    variables.parts[part] =
        sf_declare_variable(l, storage->dtypes[part], false, sf_sym_int(l->env, 1));
    sf_write_variable(ir, variables.parts[part], zero,
                      load_part(l, t, cell_access(l, t, in, zero, column, part), part));
  }
  int row = sf_ir_open_loop(ir, sf_ir_index(ir, 1), sf_size_at(l, in.rows), SF_AS_COMPILER_LIKES);
  for (int part = 0; part < storage->part_count; part++) {
    total.parts[part] = sf_read_variable(ir, variables.parts[part], zero);
    other.parts[part] = load_part(l, t, cell_access(l, t, in, row, column, part), part);
  }
  total = sf_combine(l, t->stage, total, other);
  for (int part = 0; part < storage->part_count; part++)
    sf_write_variable(ir, variables.parts[part], zero, total.parts[part]);
  sf_ir_close_loop(ir);
  for (int part = 0; part < storage->part_count; part++)
    total.parts[part] = sf_read_variable(ir, variables.parts[part], zero);
  return total;
}

/* First those of the block's warps, and then, if there are any, those of its peers. */
static void combine_columns(sf_lowering *l, const team *t, bool of_peers) {
  sf_ir *ir = l->ir;
  table own = {t->bases, t->partials}, peers = {t->peer_bases, ir->cluster};
  int column = open_columns(l, t), zero = sf_ir_index(ir, 0);
  sf_state total = combine_column(l, t, of_peers ? peers : own, column);
  int peer = t->spans_cluster && !of_peers
                 ? sf_ir_open_loop(ir, zero, sf_size_at(l, ir->cluster), SF_ROLLED)
                 : 0;
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    if (peer)
      send(l, t, cell_access(l, t, peers, l->cluster_rank, column, part), total.parts[part], peer);
    else
      sf_store_to(l, cell_access(l, t, own, zero, column, part),
                  sf_ir_cast(ir, total.parts[part], carrier_of(l, t, part)), SF_OP_COPY);
  }
  if (peer) sf_ir_close_loop(ir);
  sf_ir_close_loop(ir);
}

static sf_access result_access(sf_lowering *l, const sf_point *point, const team *t, int part) {
  if (!t->row.id) return exchange_access(l, point, t, sf_ir_index(l->ir, 0), part);
  sf_index partial, column;
  sf_take_apart(l, own_lanes(l), t->row, &partial, &column);
  return shared_access(l, t, t->bases, among_teams(l, t, t->team.value, column), part);
}

static void collect_column(sf_lowering *l, sf_point *point, void *data) {
  const team *t = data;
  sf_state state = {{0}};
  for (int part = 0; part < l->storages[t->stage].part_count; part++)
    state.parts[part] = load_part(l, t, result_access(l, point, t, part), part);
  conclude(l, point, t, state);
}

static void collect(sf_lowering *l, sf_point *point, void *data) {
  const team *t = data;
  sf_ir *ir = l->ir;
  int64_t count = INT64_MAX;
  bool is_constant = sf_sym_is_int(l->env, t->partials, &count);
  bool by_lane =
      t->shuffles == SF_WARP - 1 && span_in_warp(l, 0) == SF_WARP && count > FEW_PARTIALS;
  int width = by_lane ? SF_WARP : 1;
  sf_sym steps = sf_sym_ceildiv(l->env, t->partials, sf_sym_int(l->env, width));
  if (by_lane && !t->spans_cluster) {
    while (width > 1 && width / 2 * SF_WARP >= ir->most_threads) width /= 2;
    steps = sf_sym_int(l->env, 1);
  }

  sf_write_slot(l, point, t->stage, sf_identity_state(l, t->stage));
  int partial = sf_ir_open_loop(ir, sf_ir_index(ir, 0), sf_size_at(l, steps),
                                is_constant && count <= SF_WARP ? SF_UNROLLED : SF_ROLLED);
  int exists = 0;
  if (by_lane) {
    partial = sf_ir_op(ir, SF_OP_MUL, partial, sf_ir_index(ir, SF_WARP));
    partial = sf_ir_op(ir, SF_OP_ADD, partial, lane_among(l, width));
    exists = sf_ir_op(ir, SF_OP_LT, partial, sf_size_at(l, t->partials));
  }
  sf_state other = {{0}};
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_access access = exchange_access(l, point, t, partial, part);
    access.validity.whole = exists;
    other.parts[part] = load_part(l, t, access, part);
  }
  other = sf_state_where(l, t->stage, exists, other);
  sf_write_slot(l, point, t->stage,
                sf_combine(l, t->stage, sf_read_slot(l, point, t->stage), other));
  sf_ir_close_loop(ir);
  sf_state state = sf_read_slot(l, point, t->stage);
  conclude(l, point, t, butterfly(l, t->stage, state, SF_IR_SHUFFLE, (unsigned)width - 1));
}

/* How often this point of the kernel has been passed before. */
static int count_passes(sf_ir *ir) {
  int zero = sf_ir_index(ir, 0);
  if (!ir->scope) return zero;
  int count =
      sf_ir_outside(ir, (sf_instruction){.code = SF_IR_VARIABLE, .dtype = ir->index, .ref = 1});
  sf_ir_outside(ir, (sf_instruction){
                        .code = SF_IR_WRITE, .dtype = ir->index, .operands = {count, zero, zero}});
  int now = sf_read_variable(ir, count, zero);
  sf_write_variable(ir, count, zero, sf_ir_op(ir, SF_OP_ADD, now, sf_ir_index(ir, 1)));
  return now;
}

/* Returns the bytes of one turn. In a loop two take turns, which spares a second barrier. */
static sf_sym reserve_rows(sf_lowering *l, const team *t, sf_sym rows, sf_sym *out_bases) {
  sf_sym total = sf_sym_int(l->env, 0), cells = sf_sym_mul(l->env, rows, column_count(l, t));
  for (int part = 0; part < l->storages[t->stage].part_count; part++) {
    sf_sym bytes =
        sf_sym_mul(l->env, cells, sf_sym_int(l->env, sf_dtype_bytes(carrier_of(l, t, part))));
    out_bases[part] = sf_reserve_shared(l, l->ir->scope ? sf_sym_add(l->env, bytes, bytes) : bytes);
    total = sf_sym_add(l->env, total, bytes);
  }
  return total;
}

static int take_mailbox(sf_lowering *l, int turn) {
  if (!l->mailboxes)
    sf_ir_outside(l->ir, (sf_instruction){.code = SF_IR_SYNC, .ref = SF_SYNC_AWAIT_CLUSTER});
  l->mailboxes += 2;
  return sf_ir_op(l->ir, SF_OP_ADD, turn, sf_ir_index(l->ir, l->mailboxes - 2));
}

void sf_open_mailboxes(sf_lowering *l, const sf_step *steps, int count) {
  enum { MAILBOX_BYTES = 8 };
  int64_t most = l->mailboxes = 0;
  for (int i = 0; i < count; i++)
    most += spans_cluster(l, sf_stage_of(l->s, steps[i].stage)) ? 2 : 0;
  if (!most) return;
  sf_reserve_shared(l, sf_sym_int(l->env, most * MAILBOX_BYTES));
  sf_ir_here(l->ir, (sf_instruction){.code = SF_IR_SYNC,
                                     .operands = {sf_ir_index(l->ir, most)},
                                     .ref = SF_SYNC_OPEN_MAILBOXES});
}

void sf_finish_reductions(sf_lowering *l, sf_point *point, const int *stages, int count) {
  sf_ir *ir = l->ir;
  team *teams = SF_NEW(l->s->arena, team, count);
  sf_sym received = sf_sym_int(l->env, 0);
  int one = sf_ir_index(ir, 1), passes = 0, mailbox = 0;
  bool needs_barrier = false, has_columns = false;
  for (team *t = teams; t < teams + count; t++) {
    *t = find_team(l, stages[t - teams]);
    if (needs_memory(l, t)) {
      if (!passes) passes = count_passes(ir);
      t->turn = sf_ir_op(ir, SF_OP_AND, passes, one);
      if (t->spans_cluster && !mailbox) mailbox = take_mailbox(l, t->turn);
      t->mailbox = mailbox;
      sf_sym bytes = reserve_rows(l, t, t->partials, t->bases);
      if (t->spans_cluster && t->by_column) bytes = reserve_rows(l, t, ir->cluster, t->peer_bases);
      if (t->spans_cluster) received = sf_sym_add(l->env, received, bytes);
      needs_barrier |= !t->spans_cluster || t->by_column;
      has_columns |= t->by_column;
    }
    if (needs_memory(l, t) || t->shuffles || t->swaps_lanes ||
        sf_stage_of(l->s, t->stage)->memory == SF_GLOBAL)
      sf_nest_over(l, point, &t->loops, offer, t);
  }
  if (needs_barrier) sf_ir_sync(ir, SF_SYNC_BLOCK);
  for (team *t = teams; t < teams + count; t++)
    if (t->by_column) combine_columns(l, t, false);
  if (mailbox) {
    int parity = sf_ir_op(ir, SF_OP_AND, sf_ir_op(ir, SF_OP_SHIFT_RIGHT, passes, one), one);
    sf_ir_here(ir, (sf_instruction){.code = SF_IR_SYNC,
                                    .operands = {mailbox, sf_size_at(l, received), parity},
                                    .ref = SF_SYNC_RECEIVE});
  }
  for (team *t = teams; t < teams + count; t++)
    if (t->by_column && t->spans_cluster) combine_columns(l, t, true);
  if (has_columns) sf_ir_sync(ir, SF_SYNC_BLOCK);
  for (team *t = teams; t < teams + count; t++) {
    if (needs_memory(l, t))
      sf_nest_over(l, point, &t->loops, t->by_column ? collect_column : collect, t);
    l->storages[t->stage].scope = ir->scope;
  }
}
