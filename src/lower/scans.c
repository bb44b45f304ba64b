/* Scans that a CPU's lanes share, or a GPU's threads along x. Each of those has an element or a
 * vector, and all keep the total so far. */
#include "lower/lowering.h"

typedef struct {
  sf_lowering *l;
  int stage;
  /* Where rows lie end to end in one run: the column of the thread's last element; or none. */
  int column;
  sf_dtype dtype; /* within a step. Only a sum's may be narrower than that of the total so far. */
} scan;

static sf_dtype carried_type(const scan *s) { return s->l->storages[s->stage].dtypes[0]; }

static int combined(const scan *s, int earlier, int later) {
  if (sf_type_of(s->l->ir, later) != carried_type(s))
    return sf_ir_op(s->l->ir, SF_OP_ADD, earlier, later);
  return sf_combine(s->l, s->stage, (sf_state){{earlier}}, (sf_state){{later}}).parts[0];
}

/* A condition of none always holds. */
static int combined_if(const scan *s, int condition, int earlier, int later) {
  return sf_ir_select(s->l->ir, condition, combined(s, earlier, later), later);
}

static int identity_of(const scan *s) {
  return sf_ir_cast(s->l->ir, sf_identity_state(s->l, s->stage).parts[0], s->dtype);
}

static int with_number(sf_ir *ir, sf_op op, int value, int64_t number) {
  return sf_ir_op(ir, op, value, sf_ir_constant(ir, sf_type_of(ir, value), (sf_scalar){number}));
}

static int lane_numbers(sf_lowering *l) {
  return sf_index_lanes(l, (sf_index){sf_ir_index(l->ir, 0), SF_RAMP});
}

static int scan_in_vector(const scan *s, const sf_point *point, int value) {
  sf_ir *ir = s->l->ir;
  int total = sf_ir_splat(ir, value), own = total, numbers = sf_narrowed(ir, lane_numbers(s->l));
  for (int distance = 1; distance < ir->lanes; distance *= 2) {
    int other = sf_ir_swap_lanes(ir, total, distance);
    int is_later = with_number(ir, SF_OP_NE, with_number(ir, SF_OP_AND, numbers, distance), 0);
    own = combined_if(s, is_later, other, own);
    total = combined(s, total, other);
  }
  int carried = sf_read_slot(s->l, point, s->stage).parts[0];
  sf_write_slot(s->l, point, s->stage, (sf_state){{combined(s, carried, total)}});
  return combined(s, carried, own);
}

static int from_lane(sf_ir *ir, int value, int lane) {
  return sf_ir_here(ir, (sf_instruction){.code = SF_IR_SHUFFLE,
                                         .dtype = sf_type_of(ir, value),
                                         .operands = {value, lane}});
}

/* Whether a thread's last element is in the same row as the one this many before it. */
static int reaches_back(const scan *s, int elements) {
  return s->column ? sf_ir_op(s->l->ir, SF_OP_LE, elements, s->column) : 0;
}

/* The running results over a warp's first `count` threads, of `lanes` elements each. */
static int scan_threads(const scan *s, int value, int count, int lanes) {
  sf_ir *ir = s->l->ir;
  int lane = with_number(ir, SF_OP_AND, sf_thread_index(s->l, 0), SF_WARP - 1), reach = lane;
  if (s->column)
    reach = sf_ir_op(ir, SF_OP_MINIMUM, lane,
                     sf_divide_by(s->l, s->column, sf_sym_int(s->l->env, lanes)));
  for (int distance = 1; distance < count; distance *= 2) {
    int other = from_lane(ir, value, with_number(ir, SF_OP_SUB, lane, distance));
    value = combined_if(s, sf_ir_op(ir, SF_OP_LE, sf_ir_index(ir, distance), reach), other, value);
  }
  return value;
}

/* Gives what comes before this warp, and leaves in `carried` what comes before the next step.
 * Steps take turns at two places, so that one barrier serves each. */
static int scan_warps(const scan *s, const sf_point *point, int warps, int running, int *carried) {
  sf_lowering *l = s->l;
  sf_ir *ir = l->ir;
  const sf_nest *nest = &sf_stage_of(l->s, s->stage)->nest;
  int thread = sf_thread_index(l, 0), lane = with_number(ir, SF_OP_AND, thread, SF_WARP - 1);
  int warp = sf_divide_by(l, thread, sf_sym_int(l->env, SF_WARP));
  sf_index step = {sf_ir_index(ir, 0), SF_UNIFORM};
  for (int i = 0; i < nest->count; i++)
    if (sf_axis_of(l->s, nest->axes[i])->parallel <= SF_UNROLL)
      step =
          sf_nested_index(l, step, sf_extent(l->s, nest, i), sf_index_at(l, point, nest->axes[i]));
  int turn = with_number(ir, SF_OP_MUL, with_number(ir, SF_OP_AND, step.value, 1), warps);
  sf_dtype dtype = sf_type_of(ir, running);
  sf_sym bytes = sf_sym_int(l->env, (int64_t)2 * warps * sf_dtype_bytes(dtype));
  sf_access access = {.dtype = dtype,
                      .base = sf_size_at(l, sf_reserve_shared(l, bytes)),
                      .offset = {sf_ir_op(ir, SF_OP_ADD, turn, warp), SF_UNIFORM},
                      .is_shared = true,
                      .validity = {with_number(ir, SF_OP_EQ, lane, SF_WARP - 1), 0}};
  sf_store_to(l, access, running, SF_OP_COPY);
  sf_ir_sync(ir, SF_SYNC_BLOCK);
  access.offset.value = sf_ir_op(ir, SF_OP_ADD, turn, with_number(ir, SF_OP_AND, lane, warps - 1));
  access.validity.whole = 0;
  int totals = scan_threads(s, sf_emit_load(l, access, ir->scope), warps, 1);
  int earlier = sf_ir_cast(ir, *carried, dtype);
  int before = combined(s, earlier, from_lane(ir, totals, with_number(ir, SF_OP_SUB, warp, 1)));
  int all = from_lane(ir, totals, sf_ir_index(ir, warps - 1));
  *carried = combined(s, *carried, sf_ir_cast(ir, all, carried_type(s)));
  return sf_ir_select(ir, with_number(ir, SF_OP_EQ, warp, 0), earlier, before);
}

/* Gives what comes before this thread's elements, from the total of those in its last row. */
static int scan_totals(const scan *s, const sf_point *point, int total, int lanes) {
  sf_lowering *l = s->l;
  sf_ir *ir = l->ir;
  int64_t threads = SF_WARP;
  sf_sym_is_int(l->env, ir->threads[0], &threads);
  int lane = with_number(ir, SF_OP_AND, sf_thread_index(l, 0), SF_WARP - 1);
  int carried = sf_read_slot(l, point, s->stage).parts[0];
  int outside = sf_ir_cast(ir, carried, s->dtype), running = scan_threads(s, total, SF_WARP, lanes);
  int in_warp = with_number(ir, SF_OP_MUL, with_number(ir, SF_OP_ADD, lane, 1), lanes);
  int goes_on = reaches_back(s, in_warp);
  if (threads > SF_WARP) {
    outside = scan_warps(s, point, (int)threads / SF_WARP, running, &carried);
  } else {
    carried = combined_if(s, goes_on, carried, sf_ir_cast(ir, running, carried_type(s)));
    carried = from_lane(ir, carried, sf_ir_index(ir, SF_WARP - 1));
  }
  running = combined_if(s, goes_on, outside, running);
  sf_write_slot(l, point, s->stage, (sf_state){{carried}});
  int before = from_lane(ir, running, with_number(ir, SF_OP_SUB, lane, 1));
  return sf_ir_select(ir, with_number(ir, SF_OP_EQ, lane, 0), outside, before);
}

/* Where rows are joined, a vector holds the start of at most one. */
static int scan_across_threads(scan *s, const sf_point *point, int value) {
  sf_lowering *l = s->l;
  sf_ir *ir = l->ir;
  const sf_stage *stage = sf_stage_of(l->s, s->stage);
  int lanes = sf_reduces_last(l->s, stage, SF_VECTOR) ? ir->lanes : 1, total = 0, own = 0;
  sf_index columns = {0};
  if (sf_joins_rows(l->s, stage)) {
    columns = sf_index_at(l, point, l->s->class->count - 1);
    s->column = sf_ir_lane(ir, sf_index_lanes(l, columns), lanes - 1);
  }
  bool may_restart = columns.shape == SF_SCATTERED;
  for (int k = 0; k < lanes; k++) {
    int goes_on = may_restart ? with_number(ir, SF_OP_NE, s->column, lanes - 1 - k) : 0;
    int element = sf_ir_lane(ir, value, k);
    total = k ? combined_if(s, goes_on, total, element) : element;
    own = k ? sf_ir_select(ir, with_number(ir, SF_OP_EQ, lane_numbers(l), k), total, own) : total;
  }
  int before = scan_totals(s, point, total, lanes);
  if (!may_restart) {
    int goes_on = reaches_back(s, sf_ir_index(ir, lanes));
    return combined(s, sf_ir_select(ir, goes_on, before, identity_of(s)), own);
  }
  int to_end = sf_ir_op(ir, SF_OP_SUB, sf_ir_index(ir, lanes - 1), lane_numbers(l));
  int is_before_start = sf_ir_op(ir, SF_OP_LT, s->column, to_end);
  return combined_if(
      s, sf_ir_op(ir, SF_OP_OR, is_before_start, reaches_back(s, sf_ir_index(ir, lanes))), before,
      own);
}

bool sf_scan_together(sf_lowering *l, sf_point *point, int id, sf_state added,
                      sf_validity validity) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  if (l->ir->is_cuda ? !sf_reduces_with(l->s, stage, SF_THREAD_X)
                     : !sf_reduces_last(l->s, stage, SF_VECTOR))
    return false;
  const sf_term *term = sf_term_of(l->s->kernel, stage->term);
  scan s = {l, id, 0, l->ir->is_cuda && term->approximate ? SF_FLOAT32 : term->dtype};
  /* Only a run's end can lie outside, and that comes into no result that counts. */
  if (sf_joins_rows(l->s, stage)) validity = (sf_validity){0};
  int value = sf_ir_select(l->ir, sf_validity_mask(l, validity),
                           sf_ir_cast(l->ir, added.parts[0], s.dtype), identity_of(&s));
  value = l->ir->is_cuda ? scan_across_threads(&s, point, value) : scan_in_vector(&s, point, value);
  point->terms[stage->term] = sf_ir_cast(l->ir, value, term->dtype);
  return true;
}
