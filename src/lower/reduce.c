/* A reduction within one thread: its state, and how elements and other states join it. */
#include "graph/graph.h"
#include "lower/lowering.h"

static const sf_term *term_of(const sf_lowering *l, int stage) {
  return sf_term_of(l->s->kernel, sf_stage_of(l->s, stage)->term);
}

static bool is_softmax(const sf_lowering *l, int stage) {
  return sf_stage_of(l->s, stage)->maximum;
}

static bool is_variance(const sf_lowering *l, int stage) {
  return sf_stage_of(l->s, stage)->deviation;
}

static int identity(sf_ir *ir, sf_op combine, sf_dtype dtype) {
  return sf_ir_constant(ir, dtype, sf_identity(combine, dtype));
}

sf_state sf_identity_state(sf_lowering *l, int stage) {
  const sf_storage *storage = &l->storages[stage];
  sf_op combine = is_softmax(l, stage) ? SF_OP_MAXIMUM : term_of(l, stage)->op;
  sf_state state = {{identity(l->ir, combine, storage->dtypes[0])}};
  if (is_variance(l, stage)) return (sf_state){{state.parts[0], state.parts[0], state.parts[0]}};
  if (storage->part_count > 1)
    state.parts[1] =
        identity(l->ir, is_softmax(l, stage) ? SF_OP_ADD : SF_OP_MINIMUM, storage->dtypes[1]);
  return state;
}

static sf_state select_state(sf_ir *ir, int condition, sf_state a, sf_state b) {
  for (int part = 0; part < SF_COUNT(a.parts) && a.parts[part]; part++)
    a.parts[part] = sf_ir_select(ir, condition, a.parts[part], b.parts[part]);
  return a;
}

sf_state sf_state_where(sf_lowering *l, int stage, int condition, sf_state state) {
  return select_state(l->ir, condition, state, sf_identity_state(l, stage));
}

/* The first NaN wins, and otherwise the first extreme. */
static sf_state combine_positions(sf_ir *ir, sf_op op, sf_state a, sf_state b) {
  int x = a.parts[0], y = b.parts[0];
  int is_beyond = op == SF_OP_MAXIMUM ? sf_ir_op(ir, SF_OP_LT, x, y) : sf_ir_op(ir, SF_OP_LT, y, x);
  int is_tied = sf_ir_op(ir, SF_OP_EQ, x, y);
  if (sf_is_float(sf_type_of(ir, x))) {
    int is_nan = sf_ir_op(ir, SF_OP_NE, y, y);
    is_beyond =
        sf_ir_op(ir, SF_OP_OR, is_beyond, sf_ir_both(ir, is_nan, sf_ir_op(ir, SF_OP_EQ, x, x)));
    is_tied = sf_ir_op(ir, SF_OP_OR, is_tied, is_nan);
  }
  int is_earlier = sf_ir_both(ir, is_tied, sf_ir_op(ir, SF_OP_LT, b.parts[1], a.parts[1]));
  return select_state(ir, sf_ir_op(ir, SF_OP_OR, is_beyond, is_earlier), b, a);
}

/* exp(x - maximum), but 0 while all so far is minus infinity. */
static int weight(sf_lowering *l, int stage, int x, int maximum) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = sf_type_of(ir, x);
  int is_lowest = sf_ir_op(ir, SF_OP_EQ, maximum, identity(ir, SF_OP_MAXIMUM, dtype));
  int base = sf_ir_select(ir, is_lowest, sf_ir_constant(ir, dtype, (sf_scalar){0}), maximum);
  int shifted = sf_ir_op(ir, SF_OP_SUB, x, base);
  const sf_term *power = sf_term_of(l->s->kernel, term_of(l, stage)->operands[0]);
  return sf_ir_apply(ir, SF_OP_EXP, (int[]){shifted, 0, 0}, power->approximate);
}

static int rescaled_sum(sf_lowering *l, int stage, sf_state state, int maximum) {
  return sf_ir_op(l->ir, SF_OP_MUL, state.parts[1], weight(l, stage, state.parts[0], maximum));
}

static int real(sf_ir *ir, int like, double value) {
  return sf_ir_constant(ir, sf_type_of(ir, like), (sf_scalar){.real = value});
}

/* 1 / count, or 1 for a count of 0. */
static int share_of_one(sf_ir *ir, int count) {
  int divisor = sf_ir_op(ir, SF_OP_MAXIMUM, count, real(ir, count, 1));
  return sf_ir_apply(ir, SF_OP_RECIPROCAL, (int[]){divisor, 0, 0},
                     sf_type_of(ir, count) == SF_FLOAT32);
}

/* Chan, Golub and LeVeque, 1979. An empty side gets a weight of 0 before anything is squared. */
static sf_state combine_moments(sf_ir *ir, sf_state a, sf_state b) {
  int count = sf_ir_op(ir, SF_OP_ADD, a.parts[2], b.parts[2]);
  int share = sf_ir_select(ir, sf_ir_op(ir, SF_OP_EQ, b.parts[2], count), real(ir, count, 1),
                           sf_ir_op(ir, SF_OP_MUL, b.parts[2], share_of_one(ir, count)));
  int gap = sf_ir_op(ir, SF_OP_SUB, b.parts[1], a.parts[1]),
      step = sf_ir_op(ir, SF_OP_MUL, gap, share);
  int between = sf_ir_op(ir, SF_OP_MUL, sf_ir_op(ir, SF_OP_MUL, step, a.parts[2]), gap);
  int squares = sf_ir_op(ir, SF_OP_ADD, a.parts[0], sf_ir_op(ir, SF_OP_ADD, b.parts[0], between));
  return (sf_state){{squares, sf_ir_op(ir, SF_OP_ADD, a.parts[1], step), count}};
}

sf_state sf_combine(sf_lowering *l, int stage, sf_state a, sf_state b) {
  const sf_term *term = term_of(l, stage);
  if (term->kind == SF_TERM_ARG_REDUCE) return combine_positions(l->ir, term->op, a, b);
  if (is_variance(l, stage)) return combine_moments(l->ir, a, b);
  if (!is_softmax(l, stage))
    return (sf_state){{sf_ir_apply(l->ir, term->op, (int[]){a.parts[0], b.parts[0], 0}, false)}};
  int maximum = sf_ir_op(l->ir, SF_OP_MAXIMUM, a.parts[0], b.parts[0]);
  int first = rescaled_sum(l, stage, a, maximum), second = rescaled_sum(l, stage, b, maximum);
  return (sf_state){{maximum, sf_ir_op(l->ir, SF_OP_ADD, first, second)}};
}

int sf_reduced_value(sf_lowering *l, sf_point *point, int stage, int term, sf_state state) {
  sf_ir *ir = l->ir;
  int first = state.parts[0], second = state.parts[1];
  if (!second || term == sf_stage_of(l->s, stage)->maximum) return first;
  if (is_variance(l, stage)) {
    int centre = sf_term_at(
        l, point, sf_term_of(l->s->kernel, sf_stage_of(l->s, stage)->deviation)->operands[1]);
    int gap = sf_ir_op(ir, SF_OP_SUB, second, centre);
    int drift = sf_ir_op(ir, SF_OP_MUL, gap, state.parts[2]);
    if (term != sf_stage_of(l->s, stage)->term) return drift;
    return sf_ir_op(ir, SF_OP_ADD, first, sf_ir_op(ir, SF_OP_MUL, drift, gap));
  }
  /* A row of minus infinities sums to NaN. */
  if (is_softmax(l, stage))
    return sf_ir_op(ir, SF_OP_ADD, second, sf_ir_op(ir, SF_OP_SUB, first, first));
  int is_found = sf_ir_op(ir, SF_OP_NE, second, identity(ir, SF_OP_MINIMUM, ir->index));
  return sf_ir_cast(ir, sf_ir_select(ir, is_found, second, sf_ir_index(ir, 0)), SF_INT64);
}

/* A GPU's thread joins a vector's lanes at once; a CPU keeps them apart until the end. */
static int lanes_to_join(const sf_lowering *l, const sf_stage *stage) {
  return l->ir->is_cuda && sf_reduces_last(l->s, stage, SF_VECTOR) ? l->ir->lanes : 1;
}

static void clear_slot(sf_lowering *l, sf_point *point, void *data) {
  sf_write_slot(l, point, *(int *)data, sf_identity_state(l, *(int *)data));
}

void sf_start_reduction(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  const sf_term *term = term_of(l, id);
  sf_storage *storage = &l->storages[id];
  storage->part_count = stage->deviation                                     ? 3
                        : term->kind == SF_TERM_ARG_REDUCE || stage->maximum ? 2
                                                                             : 1;
  storage->dtypes[0] = sf_term_of(l->s->kernel, term->operands[0])->dtype;
  storage->dtypes[1] = storage->dtypes[2] =
      term->kind == SF_TERM_ARG_REDUCE ? l->ir->index : term->dtype;
  bool has_lanes = l->ir->lanes > 1 && sf_ends_in(l->s, stage, SF_VECTOR);
  sf_declare_storage(l, id, has_lanes && lanes_to_join(l, stage) == 1);
  sf_nest_over(l, point, &storage->slots, clear_slot, &id);
}

static int join_values(sf_ir *ir, sf_op op, int vector, int first, int count) {
  if (count == 1) return sf_ir_lane(ir, vector, first);
  int low = join_values(ir, op, vector, first, count / 2);
  return sf_ir_op(ir, op, low, join_values(ir, op, vector, first + count / 2, count / 2));
}

static sf_state join_states(sf_lowering *l, int stage, sf_state state, int first, int count) {
  if (count == 1)
    return (sf_state){{sf_ir_lane(l->ir, state.parts[0], first),
                       sf_ir_lane(l->ir, state.parts[1], first),
                       sf_ir_lane(l->ir, state.parts[2], first)}};
  sf_state low = join_states(l, stage, state, first, count / 2);
  return sf_combine(l, stage, low, join_states(l, stage, state, first + count / 2, count / 2));
}

/* One rescaling of the sum serves a whole vector. */
static sf_state add_exponentials(sf_lowering *l, int stage, sf_state total, int x, int lanes) {
  sf_ir *ir = l->ir;

  int largest = lanes > 1 ? join_values(ir, SF_OP_MAXIMUM, x, 0, lanes) : x;
  int maximum = sf_ir_op(ir, SF_OP_MAXIMUM, total.parts[0], largest);
  int added = weight(l, stage, x, maximum);
  if (lanes > 1) added = join_values(ir, SF_OP_ADD, added, 0, lanes);

  return (sf_state){
      {maximum, sf_ir_op(ir, SF_OP_ADD, rescaled_sum(l, stage, total, maximum), added)}};
}

/* The moments of one element, or of the lanes that are joined. */
static sf_state moments_of(sf_ir *ir, int x, int mask, int lanes) {
  int zero = real(ir, x, 0), counts = sf_ir_select(ir, mask, real(ir, x, 1), zero);
  int kept = sf_ir_select(ir, mask, x, zero);
  if (lanes == 1) return (sf_state){{zero, kept, counts}};
  int count = join_values(ir, SF_OP_ADD, counts, 0, lanes);
  /* Measured from one of them, equal elements have a variance of exactly 0. */
  int pivot = sf_ir_select(ir, sf_ir_lane(ir, mask, 0), sf_ir_lane(ir, kept, 0),
                           sf_ir_lane(ir, kept, lanes - 1));
  int moved = sf_ir_select(ir, mask, sf_ir_op(ir, SF_OP_SUB, x, pivot), zero);
  int shift =
      sf_ir_op(ir, SF_OP_MUL, join_values(ir, SF_OP_ADD, moved, 0, lanes), share_of_one(ir, count));
  int gaps = sf_ir_select(ir, mask, sf_ir_op(ir, SF_OP_SUB, moved, shift), zero);
  int mean = sf_ir_op(ir, SF_OP_ADD, pivot, shift);
  return (sf_state){
      {join_values(ir, SF_OP_ADD, sf_ir_op(ir, SF_OP_MUL, gaps, gaps), 0, lanes), mean, count}};
}

/* total + the sum of a * b over the lanes that are joined */
static int add_products(sf_ir *ir, int total, int a, int b, int lanes) {
  for (int k = 0; k < lanes; k++) {
    sf_instruction fma = {.code = SF_IR_FMA,
                          .dtype = sf_type_of(ir, a),
                          .is_vector = sf_is_vector(ir, total),
                          .operands = {lanes > 1 ? sf_ir_lane(ir, a, k) : a,
                                       lanes > 1 ? sf_ir_lane(ir, b, k) : b, total}};
    total = sf_ir_pure(ir, fma);
  }
  return total;
}

/* False unless this is a sum of products of floats. */
static bool accumulate_products(sf_lowering *l, int id, int product, int mask, sf_state *total) {
  sf_ir *ir = l->ir;
  sf_instruction found = *sf_instruction_of(ir, product);
  if (term_of(l, id)->op != SF_OP_ADD || found.code != SF_IR_APPLY || found.op != SF_OP_MUL ||
      !sf_is_float(found.dtype))
    return false;
  int zero = sf_ir_constant(ir, found.dtype, (sf_scalar){0});
  int a = sf_ir_select(ir, mask, found.operands[0], zero),
      b = sf_ir_select(ir, mask, found.operands[1], zero);
  total->parts[0] =
      add_products(ir, total->parts[0], a, b, lanes_to_join(l, sf_stage_of(l->s, id)));
  return true;
}

/* Returns the running results within a vector, and leaves the last of them in `out_total`. */
static int scan_lanes(sf_lowering *l, int id, int vector, int lanes, sf_state *out_total) {
  sf_ir *ir = l->ir;
  int numbers = sf_index_lanes(l, (sf_index){sf_ir_index(ir, 0), SF_RAMP}), running = vector;
  *out_total = (sf_state){{sf_ir_lane(ir, vector, 0)}};
  for (int k = 1; k < lanes; k++) {
    *out_total = sf_combine(l, id, *out_total, (sf_state){{sf_ir_lane(ir, vector, k)}});
    running = sf_ir_select(ir, sf_ir_op(ir, SF_OP_EQ, numbers, sf_ir_index(ir, k)),
                           out_total->parts[0], running);
  }
  return running;
}

/* Each thread of a warp has one element or vector. All keep the total so far. */
static void scan_in_warp(sf_lowering *l, sf_point *point, int id, int value) {
  sf_ir *ir = l->ir;
  sf_state total, carried = sf_read_slot(l, point, id), before = carried;
  sf_state own = {{scan_lanes(l, id, value, lanes_to_join(l, sf_stage_of(l->s, id)), &total)}};
  for (int distance = 1; distance < SF_WARP; distance *= 2) {
    sf_instruction shuffle = {.code = SF_IR_SHUFFLE,
                              .dtype = sf_type_of(ir, value),
                              .operands = {total.parts[0]},
                              .ref = distance};
    sf_state other = {{sf_ir_here(ir, shuffle)}};
    int bit = sf_ir_op(ir, SF_OP_AND, sf_thread_index(l, 0), sf_ir_index(ir, distance));
    before = select_state(ir, sf_ir_op(ir, SF_OP_NE, bit, sf_ir_index(ir, 0)),
                          sf_combine(l, id, before, other), before);
    total = sf_combine(l, id, total, other);
  }
  sf_write_slot(l, point, id, sf_combine(l, id, carried, total));
  point->terms[sf_stage_of(l->s, id)->term] = sf_combine(l, id, before, own).parts[0];
}

void sf_accumulate(sf_lowering *l, sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  const sf_term *term = sf_term_of(l->s->kernel, stage->maximum ? stage->maximum : stage->term);
  sf_state added = {{0}};
  if (stage->partial >= 0)
    added = sf_read_results(l, point, stage->partial);
  else if (stage->deviation)
    added.parts[0] = sf_term_at(l, point, sf_term_of(l->s->kernel, stage->deviation)->operands[0]);
  else
    for (int part = 0; part < SF_COUNT(added.parts); part++)
      added.parts[part] = sf_term_at(l, point, term->operands[part]);

  if (term->kind == SF_TERM_ARG_REDUCE)
    added.parts[1] = sf_ir_cast(l->ir, added.parts[1], l->ir->index);

  sf_validity validity = sf_validity_at(l, point, stage->reduced_roots);
  int mask = sf_validity_mask(l, (sf_validity){.lanes = validity.lanes});
  if (term->kind == SF_TERM_SCAN && sf_reduces_with(l->s, stage, SF_THREAD_X)) {
    scan_in_warp(l, point, id,
                 sf_state_where(l, id, sf_validity_mask(l, validity), added).parts[0]);
    return;
  }
  int lanes = lanes_to_join(l, stage);
  sf_state before = sf_read_slot(l, point, id), total = before,
           masked = sf_state_where(l, id, mask, added);
  if (stage->maximum && stage->partial < 0)
    total = add_exponentials(l, id, total, masked.parts[0], lanes);
  else if (stage->deviation && stage->partial < 0)
    total = sf_combine(l, id, total, moments_of(l->ir, added.parts[0], mask, lanes));
  else if (!accumulate_products(l, id, added.parts[0], mask, &total))
    total = sf_combine(l, id, total, lanes > 1 ? join_states(l, id, masked, 0, lanes) : masked);
  total = select_state(l->ir, validity.whole, total, before);
  sf_write_slot(l, point, id, total);
  if (term->kind == SF_TERM_SCAN) point->terms[stage->term] = total.parts[0];
}
