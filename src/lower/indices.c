/* Loops, the indices that follow from their counters, and the tests that those need. */
#include "lower/lowering.h"

static const sf_axis *axis_of(const sf_lowering *l, int axis) { return sf_axis_of(l->s, axis); }

int sf_size_at(sf_lowering *l, sf_sym size) {
  int64_t value = 0;
  if (sf_sym_is_int(l->env, size, &value)) return sf_ir_index(l->ir, value);
  return sf_ir_argument(l->ir, l->ir->index, (sf_argument){.kind = SF_ARG_SIZE, .size = size});
}

int sf_divide_by(sf_lowering *l, int n, sf_sym divisor) {
  int64_t value = 0;
  if (!sf_sym_is_int(l->env, divisor, &value) || value < 1 || value & (value - 1))
    return sf_ir_divide(l->ir, n, (sf_argument){.kind = SF_ARG_SIZE, .size = divisor});
  int bits = __builtin_ctzll((uint64_t)value);
  return bits ? sf_ir_op(l->ir, SF_OP_SHIFT_RIGHT, n, sf_ir_index(l->ir, bits)) : n;
}

static int remainder_of(sf_lowering *l, int n, int quotient, sf_sym divisor) {
  return sf_ir_op(l->ir, SF_OP_SUB, n,
                  sf_ir_op(l->ir, SF_OP_MUL, quotient, sf_size_at(l, divisor)));
}

int sf_thread_index(sf_lowering *l, int dimension) {
  if (sf_sym_is(l->env, l->ir->threads[dimension], 1)) return sf_ir_index(l->ir, 0);
  sf_instruction thread = {.code = SF_IR_THREAD, .dtype = l->ir->index, .ref = dimension};
  if (!l->ir->tiling) return sf_ir_pure(l->ir, thread);
  thread.ref = 0;
  int flat = sf_ir_pure(l->ir, thread), down = sf_divide_by(l, flat, l->ir->threads[0]);
  return dimension ? down : remainder_of(l, flat, down, l->ir->threads[0]);
}

static bool divides(sf_lowering *l, sf_sym factor, sf_sym size) {
  return sf_sym_equal(l->env, sf_sym_mod(l->env, size, factor), sf_sym_int(l->env, 0));
}

static bool holds_whole_vectors(sf_lowering *l, sf_sym size) {
  return divides(l, sf_sym_int(l->env, l->ir->lanes), size);
}

int sf_index_lanes(sf_lowering *l, sf_index index) {
  if (index.shape == SF_UNIFORM || index.shape == SF_SCATTERED) return index.value;
  sf_instruction numbers = {
      .code = SF_IR_LANE_NUMBERS, .dtype = sf_type_of(l->ir, index.value), .is_vector = true};
  return sf_ir_op(l->ir, SF_OP_ADD, index.value, sf_ir_pure(l->ir, numbers));
}

static sf_index plain_index(const sf_lowering *l, int value) {
  return (sf_index){value, sf_is_vector(l->ir, value) ? SF_SCATTERED : SF_UNIFORM};
}

static sf_index add_indices(sf_lowering *l, sf_index a, sf_index b) {
  if (a.shape != SF_UNIFORM && b.shape != SF_UNIFORM)
    return plain_index(l, sf_ir_op(l->ir, SF_OP_ADD, sf_index_lanes(l, a), sf_index_lanes(l, b)));
  sf_index sum = {sf_ir_op(l->ir, SF_OP_ADD, a.value, b.value), a.shape ? a.shape : b.shape};
  if (sum.shape == SF_ALIGNED_RAMP) sum.shape = SF_RAMP;
  return sum;
}

static sf_index scaled_index(sf_lowering *l, sf_index index, int factor) {
  return plain_index(l, sf_ir_op(l->ir, SF_OP_MUL, sf_index_lanes(l, index), factor));
}

sf_index sf_nested_index(sf_lowering *l, sf_index outer, sf_sym extent, sf_index inner) {
  if (outer.value == sf_ir_index(l->ir, 0) && outer.shape == SF_UNIFORM) return inner;
  sf_index sum = add_indices(l, scaled_index(l, outer, sf_size_at(l, extent)), inner);
  if (sum.shape == SF_RAMP && inner.shape == SF_ALIGNED_RAMP && holds_whole_vectors(l, extent))
    sum.shape = SF_ALIGNED_RAMP;
  return sum;
}

/* A ramp that is no longer than the divisor has at most two quotients. */
static int divide_ramp(sf_lowering *l, int start, sf_sym divisor) {
  sf_ir *ir = l->ir;
  int zero = sf_ir_index(ir, 0),
      last = sf_ir_op(ir, SF_OP_ADD, start, sf_ir_index(ir, ir->lanes - 1));
  /* The last lane is never negative, where the first of a peeled row may be. */
  int second = sf_divide_by(l, last, divisor),
      first = sf_ir_op(ir, SF_OP_SUB, second, sf_ir_index(ir, 1));
  int crossing =
      sf_ir_op(ir, SF_OP_SUB, sf_ir_op(ir, SF_OP_MUL, second, sf_size_at(l, divisor)), start);
  return sf_ir_select(
      ir, sf_validity_mask(l, (sf_validity){.lanes = sf_ir_lane_range(ir, zero, crossing)}), first,
      second);
}

/* A vector that holds whole rows has the same pattern of them wherever it starts. */
static void take_apart_narrowly(sf_lowering *l, sf_index whole, sf_sym extent, sf_index *out_outer,
                                sf_index *out_inner) {
  sf_ir *ir = l->ir;
  int rows_before = sf_ir_index(ir, 0);
  if (whole.shape == SF_ALIGNED_RAMP && divides(l, extent, sf_sym_int(l->env, ir->lanes))) {
    rows_before = sf_divide_by(l, whole.value, extent);
    whole.value = sf_ir_index(ir, 0);
  }
  int lanes = sf_narrowed(ir, sf_index_lanes(l, whole));
  int row = sf_ir_divide(ir, lanes, (sf_argument){.kind = SF_ARG_SIZE, .size = extent});
  int start = sf_ir_op(ir, SF_OP_MUL, row, sf_narrowed(ir, sf_size_at(l, extent)));
  *out_outer = plain_index(l, sf_ir_op(ir, SF_OP_ADD, rows_before, sf_ir_cast(ir, row, SF_INT64)));
  *out_inner = plain_index(l, sf_ir_cast(ir, sf_ir_op(ir, SF_OP_SUB, lanes, start), SF_INT64));
}

void sf_take_apart(sf_lowering *l, sf_index whole, sf_sym extent, sf_index *out_outer,
                   sf_index *out_inner) {
  bool straddles =
      whole.shape == SF_RAMP || (whole.shape == SF_ALIGNED_RAMP && !holds_whole_vectors(l, extent));
  if (straddles && sf_narrows_coordinates(l)) {
    take_apart_narrowly(l, whole, extent, out_outer, out_inner);
    return;
  }
  int start = whole.value;
  if (straddles) whole = plain_index(l, sf_index_lanes(l, whole));
  bool has_two = straddles && sf_sym_range(l->env, extent).min >= l->ir->lanes;
  *out_outer = plain_index(l, has_two ? divide_ramp(l, start, extent)
                                      : sf_divide_by(l, whole.value, extent));
  *out_inner = (sf_index){remainder_of(l, whole.value, out_outer->value, extent), whole.shape};
}

/* Takes the evident multiples of a size out of an index. Adds their quotient to `quotient`. */
static int without_multiples(sf_lowering *l, int index, sf_sym size, int *quotient) {
  sf_ir *ir = l->ir;
  sf_instruction at = *sf_instruction_of(ir, index);
  if (at.code != SF_IR_APPLY) return index;
  int a = at.operands[0], b = at.operands[1], own = sf_ir_index(ir, 0), rest = own;
  if (at.op == SF_OP_ADD) b = without_multiples(l, b, size, quotient);
  if (at.op == SF_OP_ADD || at.op == SF_OP_SUB)
    return sf_ir_op(ir, at.op, without_multiples(l, a, size, quotient), b);
  if (at.op != SF_OP_MUL) return index;
  sf_instruction factor = *sf_instruction_of(ir, b);
  sf_sym step = factor.code == SF_IR_ARGUMENT ? ir->arguments.items[factor.ref].size : (sf_sym){0};
  if (step.id && divides(l, size, step)) {
    own = sf_ir_op(ir, SF_OP_MUL, a, sf_size_at(l, sf_sym_div(l->env, step, size)));
  } else {
    rest = sf_ir_op(ir, SF_OP_MUL, without_multiples(l, a, size, &own), b);
    own = sf_ir_op(ir, SF_OP_MUL, own, b);
  }
  *quotient = sf_ir_op(ir, SF_OP_ADD, *quotient, own);
  return rest;
}

/* A loop that steps by whole rows keeps its columns, and with them all that follows from those. */
static void take_rows_apart(sf_lowering *l, sf_index whole, sf_sym length, sf_index *out_row,
                            sf_index *out_column) {
  int rows = sf_ir_index(l->ir, 0);
  if (whole.shape == SF_RAMP) whole.value = without_multiples(l, whole.value, length, &rows);
  sf_take_apart(l, whole, length, out_row, out_column);
  out_row->value = sf_ir_op(l->ir, SF_OP_ADD, rows, out_row->value);
}

/* Whether an axis is peeled, and its vectors run on in order from one row to the next. */
static bool runs_on(const sf_lowering *l, const sf_point *point, int id) {
  int source = point->places[id].source;
  return sf_is_wrapped(l->s, id) && source >= 0 && axis_of(l, source)->origin == SF_AXIS_ALIGNED &&
         !point->places[id].rotated.whole &&
         sf_sym_range(l->env, axis_of(l, axis_of(l, id)->other)->extent).min >= l->ir->lanes;
}

sf_index sf_index_at(sf_lowering *l, const sf_point *point, int id) {
  const sf_axis *axis = axis_of(l, id);
  sf_index halves[2] = {point->places[id].index};
  if (halves[0].value) return halves[0];
  if (axis->origin == SF_AXIS_MERGED || axis->origin == SF_AXIS_RUN) {
    bool is_run = axis->origin == SF_AXIS_RUN;
    int inner = is_run ? axis_of(l, axis->parent)->other : axis->other;
    sf_index outer = sf_index_at(l, point, is_run ? axis->other : axis->parent);
    return sf_nested_index(l, outer, axis_of(l, inner)->extent, sf_index_at(l, point, inner));
  }
  if (axis->origin == SF_AXIS_OUTER || axis->origin == SF_AXIS_INNER) {
    bool is_inner = axis->origin == SF_AXIS_INNER;
    sf_take_apart(l, sf_index_at(l, point, axis->parent), axis[!is_inner].extent, halves,
                  halves + 1);
    return halves[is_inner];
  }
  if (!l->s->error.status)
    sf_describe_error(&l->s->error, SF_ERR_SCHEDULE,
                      "a value is needed outside the loops over its axes; compute it further in");
  return (sf_index){sf_ir_index(l->ir, 0), SF_UNIFORM};
}

static bool walks_evenly(const sf_schedule *s, int form, int id, int last) {
  if (sf_is_wrapped(s, id) && sf_wraps(s->class, form)) return true;
  return sf_is_row_major(s, id) &&
         sf_is_linear(&s->class->forms[form], __builtin_ctz(sf_axis_of(s, id)->roots), last);
}

/* The widest known axis that ends at dimension `last`, and that the form walks in equal steps. */
static int widest_linear_axis(const sf_lowering *l, const sf_point *point, int form, int last,
                              uint32_t roots) {
  int widest = last;
  for (int id = l->s->class->count; id < l->s->axes.count; id++) {
    uint32_t own = axis_of(l, id)->roots;
    if (point->places[id].index.value && own >> last == 1 && !(own & ~roots) &&
        own > axis_of(l, widest)->roots && walks_evenly(l->s, form, id, last))
      widest = id;
  }
  return widest;
}

int sf_stride_at(sf_lowering *l, int form, int dimension) {
  sf_argument stride = {.kind = SF_ARG_STRIDE, .ref = form, .dimension = dimension};
  return sf_ir_argument(l->ir, l->ir->index, stride);
}

sf_index sf_offset_at(sf_lowering *l, const sf_point *point, int form, uint32_t roots) {
  const sf_form_class *class = &l->s->class->forms[form];
  if (!(class->moves & roots)) return (sf_index){sf_ir_index(l->ir, 0), SF_UNIFORM};
  int last = 31 - __builtin_clz(class->moves & roots);
  int axis = widest_linear_axis(l, point, form, last, roots);
  sf_index index = sf_index_at(l, point, axis);
  if (!(class->unit >> last & 1)) index = scaled_index(l, index, sf_stride_at(l, form, last));
  return add_indices(l, sf_offset_at(l, point, form, roots & ~axis_of(l, axis)->roots), index);
}

/* An offset without its multiples of the lanes, even those that only the sizes show. */
static int phase_of(sf_lowering *l, int offset) {
  int vectors = sf_ir_index(l->ir, 0);
  return sf_phase_of(l->ir,
                     without_multiples(l, offset, sf_sym_int(l->env, l->ir->lanes), &vectors));
}

/* How far the anchor's row starts past a vector's boundary; none until that row is known. */
static int misalignment(sf_lowering *l, const sf_point *point, const sf_axis *aligned) {
  sf_ir *ir = l->ir;
  int anchor = l->s->class->anchor;
  uint32_t outer = l->s->class->forms[anchor].moves & ~aligned->roots;
  if (aligned->other >= 0) outer &= ~1U;
  SF_EACH_BIT (root, outer)
    if (!point->places[root].index.value) return 0;
  int offset = sf_offset_at(l, point, anchor, outer).value;
  if (aligned->other >= 0) {
    /* A thread keeps its phase where it stores results, outside the loops over rows. */
    int row = axis_of(l, aligned->other)->parallel == SF_THREAD_Z
                  ? sf_thread_index(l, 2)
                  : point->places[aligned->other].index.value;
    if (!row) return 0;
    offset =
        sf_ir_op(ir, SF_OP_ADD, offset, sf_ir_op(ir, SF_OP_MUL, row, sf_stride_at(l, anchor, 0)));
  }
  if (sf_is_piece(axis_of(l, aligned->parent))) {
    int piece = point->places[aligned->parent - 1].index.value;
    if (!piece) return 0;
    int length = sf_size_at(l, axis_of(l, aligned->parent)->extent);
    offset = sf_ir_op(ir, SF_OP_ADD, offset, sf_ir_op(ir, SF_OP_MUL, piece, length));
  }
  int origin = sf_ir_argument(ir, ir->index, (sf_argument){.kind = SF_ARG_ORIGIN, .ref = anchor});
  return sf_ir_op(
      ir, SF_OP_AND,
      sf_ir_op(ir, SF_OP_ADD, origin, l->s->kernel->reduces ? phase_of(l, offset) : offset),
      sf_ir_index(ir, ir->lanes - 1));
}

/* Only a row's first and last vectors can be ragged. Taking the last one first puts both in the
 * first copy of an unrolled loop, so that the other copies need no masks. A scan keeps its order.
 */
static sf_place unalign(sf_lowering *l, const sf_place *aligned, int id, int shift) {
  sf_ir *ir = l->ir;
  sf_place place = {.index = {sf_ir_op(ir, SF_OP_SUB, aligned->index.value, shift), SF_RAMP},
                    .source = id,
                    .may_pass = true};
  if (!aligned->least || l->s->kernel->is_scan) return place;
  int zero = sf_ir_index(ir, 0), lanes = sf_ir_index(ir, ir->lanes);
  int length = sf_size_at(l, axis_of(l, axis_of(l, id)->parent)->extent);
  int end = sf_ir_op(ir, SF_OP_ADD, shift, sf_ir_op(ir, SF_OP_SUB, length, sf_ir_index(ir, 1)));
  int last = sf_ir_op(ir, SF_OP_AND, end, sf_ir_index(ir, -ir->lanes));
  int is_early = sf_ir_op(ir, SF_OP_LE, aligned->least, lanes);
  int is_first = sf_ir_both(ir, is_early, sf_ir_op(ir, SF_OP_EQ, aligned->index.value, zero));
  int vector =
      sf_ir_select(ir, is_first, last, sf_ir_op(ir, SF_OP_SUB, aligned->index.value, lanes));
  int start = place.index.value = sf_ir_op(ir, SF_OP_SUB, vector, shift);
  int ragged = sf_ir_lane_range(ir, sf_ir_op(ir, SF_OP_SUB, zero, start),
                                sf_ir_op(ir, SF_OP_SUB, length, start));
  place.rotated =
      (sf_validity){sf_ir_op(ir, SF_OP_LE, aligned->index.value, last),
                    sf_ir_select(ir, is_early, ragged, sf_ir_lane_range(ir, zero, lanes))};
  return place;
}

static int least_of_whole(sf_lowering *l, const sf_place *outer, sf_sym factor) {
  int64_t value = 0;
  if (!outer->least || !sf_sym_is_int(l->env, factor, &value)) return outer[1].least;
  int least = sf_ir_op(l->ir, SF_OP_MUL, outer->least, sf_ir_index(l->ir, value));
  return outer[1].least ? sf_ir_op(l->ir, SF_OP_ADD, least, outer[1].least) : least;
}

/* Whether an axis is an epilogue's rows, of which its main loop chooses a window. */
static bool has_window(const sf_lowering *l, int id) {
  return l->ir->tiling && l->ir->tiling->has_row_window && axis_of(l, l->tile_rows)->parent == id;
}

static int window_edge(sf_lowering *l, bool is_end) {
  return sf_ir_pure(
      l->ir, (sf_instruction){.code = SF_IR_ROW_WINDOW, .dtype = l->ir->index, .ref = is_end});
}

/* An unrolled run moves back as a whole, and spare threads repeat the last one. */
static sf_place overlapping_place(sf_lowering *l, const sf_axis *run, sf_index outer,
                                  sf_index inner) {
  sf_ir *ir = l->ir;
  bool moves_back = run->parallel == SF_UNROLL;
  int zero = sf_ir_index(ir, 0), step = moves_back ? sf_index_lanes(l, inner) : zero;
  int due = sf_index_lanes(
      l, sf_nested_index(l, outer, run->extent, moves_back ? plain_index(l, zero) : inner));
  sf_sym latest = sf_sym_sub(l->env, axis_of(l, run->parent)->extent,
                             moves_back ? run->extent : sf_sym_int(l->env, 1));
  int start = sf_ir_op(ir, SF_OP_MINIMUM, due, sf_size_at(l, latest));
  int left = sf_ir_op(ir, SF_OP_SUB, sf_ir_index(ir, -1), step);
  return (sf_place){.index = plain_index(l, sf_ir_op(ir, SF_OP_ADD, start, step)),
                    .source = -1,
                    .least = moves_back ? step : 0,
                    .following =
                        moves_back ? sf_ir_op(ir, SF_OP_ADD, sf_size_at(l, run->extent), left) : 0,
                    .is_fresh = sf_ir_op(ir, SF_OP_LT, left, sf_ir_op(ir, SF_OP_SUB, start, due))};
}

/* Works out the axis that `id` came from, if its index is enough for that. */
static bool derive_parent(sf_lowering *l, sf_point *point, int id) {
  const sf_axis *axis = axis_of(l, id);
  sf_place *places = point->places, *parent = &places[axis->parent];
  sf_index index = places[id].index;
  if (!index.value || parent->index.value) return false;
  if (axis->origin == SF_AXIS_MERGED) {
    (runs_on(l, point, id) ? take_rows_apart : sf_take_apart)(
        l, index, axis_of(l, axis->other)->extent, &parent->index, &places[axis->other].index);
  } else if (axis->origin == SF_AXIS_ALIGNED) {
    int shift = misalignment(l, point, axis);
    if (!shift) return false;
    *parent = unalign(l, &places[id], id, shift);
  } else if (axis->origin == SF_AXIS_RUN) {
    sf_index outer = places[axis->other - 1].index;
    if (!outer.value) return false;
    *parent = (sf_place){.index = sf_nested_index(l, outer, axis->extent, index),
                         .source = axis->other - 1,
                         .may_pass = true};
  } else if (axis->origin == SF_AXIS_INNER && has_window(l, axis->parent)) {
    *parent = (sf_place){.index = add_indices(l, plain_index(l, window_edge(l, false)), index),
                         .source = id - 1,
                         .may_pass = true};
  } else if (axis->is_overlapped) {
    if (!places[id - 1].index.value) return false;
    *parent = overlapping_place(l, axis, places[id - 1].index, index);
  } else if (axis->origin == SF_AXIS_INNER) {
    sf_index outer = places[id - 1].index;
    if (axis[-1].is_single) outer.value = sf_ir_index(l->ir, 0);
    if (!outer.value) return false;
    sf_sym whole = axis_of(l, axis->parent)->extent;
    bool is_exact =
        axis[-1].is_single ? sf_sym_same(axis->extent, whole) : divides(l, axis->extent, whole);
    *parent = (sf_place){.index = sf_nested_index(l, outer, axis->extent, index),
                         .source = id - 1,
                         .may_pass = !is_exact || places[id - 1].may_pass,
                         .least = least_of_whole(l, &places[id - 1], axis->extent),
                         .is_sure = places[id - 1].is_sure};
    /* The last iteration that is sure to exist may itself be ragged. */
    if (axis->least > 1)
      parent->is_sure = sf_ir_op(l->ir, SF_OP_LT, index.value, sf_ir_index(l->ir, axis->least - 1));
  }
  return parent->index.value;
}

static sf_point *copy_point(sf_lowering *l, const sf_point *point) {
  sf_arena *arena = l->s->arena;
  sf_point copy = {SF_COPY(arena, point->places, l->s->axes.count),
                   SF_COPY(arena, point->is_bounded, l->s->axes.count),
                   SF_NEW(arena, int, l->s->kernel->terms.count)};
  return SF_COPY(arena, &copy, 1);
}

static sf_point *bind_axis(sf_lowering *l, sf_point *point, int axis, sf_index index,
                           bool may_pass) {
  int least = axis_of(l, axis)->parallel == SF_UNROLL ? index.value : 0;
  point->places[axis] =
      (sf_place){.index = index, .source = -1, .may_pass = may_pass, .least = least};
  for (bool grew = true; grew;) {
    grew = false;
    for (int id = l->s->axes.count - 1; id >= 0; id--) grew |= derive_parent(l, point, id);
  }
  return point;
}

sf_point *sf_point_at(sf_lowering *l, const sf_point *point, int axis, int counter) {
  return bind_axis(l, copy_point(l, point), axis, (sf_index){counter, SF_UNIFORM}, true);
}

sf_point *sf_block_point(sf_lowering *l, const sf_nest *nest, int blocks) {
  sf_point *point = SF_NEW(l->s->arena, sf_point, 1);
  point->places = SF_NEW(l->s->arena, sf_place, l->s->axes.count);
  point->is_bounded = SF_NEW(l->s->arena, bool, l->s->axes.count);
  point->terms = SF_NEW(l->s->arena, int, l->s->kernel->terms.count);
  for (int id = 0; id < l->s->axes.count; id++) point->places[id].source = -1;

  sf_index rest = {sf_ir_pure(l->ir, (sf_instruction){.code = SF_IR_BLOCK, .dtype = l->ir->index}),
                   SF_UNIFORM};
  sf_index own = {0};
  if (!sf_sym_is(l->env, l->ir->cluster, 1)) sf_take_apart(l, rest, l->ir->cluster, &rest, &own);
  l->cluster_rank = own.value;
  for (int i = blocks - 1; i >= 0; i--) {
    own = rest;
    if (i) sf_take_apart(l, own, sf_extent(l->s, nest, i), &rest, &own);
    if (axis_of(l, nest->axes[i])->is_reversed) {
      sf_sym last = sf_sym_sub(l->env, sf_extent(l->s, nest, i), sf_sym_int(l->env, 1));
      own.value = sf_ir_op(l->ir, SF_OP_SUB, sf_size_at(l, last), own.value);
    }
    bind_axis(l, point, nest->axes[i], own, false);
  }
  return point;
}

/* The iterations of a loop that touch the domain, and those whose vectors lie wholly in it. */
typedef struct {
  int some, full;
  int ragged; /* 1 if the first is not full after all, and otherwise 0; or none */
  sf_point *in_some, *in_full;
} trip_counts;

static int trips_below(sf_lowering *l, int trips, int limit, int start, sf_sym step) {
  sf_ir *ir = l->ir;
  int room = sf_ir_op(ir, SF_OP_SUB, limit, start), size = sf_size_at(l, step);
  room = sf_ir_op(ir, SF_OP_ADD, room, sf_ir_op(ir, SF_OP_SUB, size, sf_ir_index(ir, 1)));
  int whole = ir->is_cuda
                  ? sf_divide_by(l, sf_ir_op(ir, SF_OP_MAXIMUM, room, sf_ir_index(ir, 0)), step)
                  : sf_ir_op(ir, SF_OP_DIV, room, size);
  return sf_ir_op(ir, SF_OP_MINIMUM, trips, whole);
}

/* The peeled rows, lying end to end, that a loop was split from; or NULL. Unrolled ones would
 * take their vectors in another order. */
static const sf_axis *wrapped_above(const sf_lowering *l, int id) {
  const sf_axis *axis = axis_of(l, id);
  while (axis->origin == SF_AXIS_OUTER || axis->origin == SF_AXIS_INNER)
    axis = axis_of(l, axis->parent);
  if (axis->origin != SF_AXIS_ALIGNED || !sf_is_wrapped(l->s, axis->parent)) return NULL;
  for (int other = 0; other < l->s->axes.count; other++)
    if (axis_of(l, other)->parallel == SF_UNROLL &&
        sf_comes_from(l->s->axes.items, other, (int)(axis - l->s->axes.items)))
      return NULL;
  return axis;
}

/* Such a loop has no registers to spare for a second copy's bounds. */
static bool is_pipelined(const sf_schedule *s, int loop) {
  for (const sf_stage *stage = s->stages.items; stage < s->stages.items + s->stages.count; stage++)
    if (stage->is_pipelined && stage->at && stage->nest.axes[stage->at - 1] == loop) return true;
  return false;
}

/* Follows the loop up through the splits, where the index is start + step * counter. A half that is
 * not yet known counts as 0, which leaves the bound true but loose. If it is an inner half on a
 * GPU, or a vector's lanes, `span` covers it. Where vectors run on from row to row, each thread
 * counts for itself, so that only two have a ragged one. */
static trip_counts count_trips(sf_lowering *l, const sf_point *point, int id) {
  sf_ir *ir = l->ir;
  int trips = sf_size_at(l, axis_of(l, id)->extent);
  trip_counts counts = {trips, trips, 0, copy_point(l, point), copy_point(l, point)};
  int zero = sf_ir_index(ir, 0), start = zero, span = zero;
  sf_sym step = sf_sym_int(l->env, 1);
  const sf_axis *peeled = wrapped_above(l, id);
  bool is_exact = true, spans_all = ir->is_cuda && !peeled && !is_pipelined(l->s, id);
  for (const sf_axis *axis = axis_of(l, id);
       axis->origin == SF_AXIS_OUTER || axis->origin == SF_AXIS_INNER; axis = axis_of(l, id)) {
    bool is_outer = axis->origin == SF_AXIS_OUTER;
    int sibling = is_outer ? id + 1 : id - 1, factor = sf_size_at(l, axis[is_outer].extent);
    int known = point->places[sibling].index.value;
    if (peeled && axis_of(l, sibling)->parallel == SF_THREAD_X) known = sf_thread_index(l, 0);
    if (is_outer) {
      start = sf_ir_op(ir, SF_OP_MUL, start, factor);
      step = sf_sym_mul(l->env, step, axis[1].extent);
    }
    if (known)
      start =
          sf_ir_op(ir, SF_OP_ADD, start, is_outer ? known : sf_ir_op(ir, SF_OP_MUL, known, factor));
    bool is_spanned = is_outer && (spans_all || axis[1].parallel == SF_VECTOR);
    is_exact &=
        is_spanned || ((known || axis_of(l, sibling)->is_single) && (span == zero || !is_outer));
    if (is_spanned && span != zero) span = sf_ir_op(ir, SF_OP_MUL, span, factor);
    if (is_spanned && !known)
      span = sf_ir_op(ir, SF_OP_ADD, span,
                      sf_size_at(l, sf_sym_sub(l->env, axis[1].extent, sf_sym_int(l->env, 1))));
    id = axis->parent;
    if (axis_of(l, id)->origin == SF_AXIS_OUTER) continue;
    int limit = sf_size_at(l, axis_of(l, id)->extent);
    counts.some = trips_below(l, counts.some, limit, start, step);
    if (is_exact && !peeled && axis_of(l, id)->origin == SF_AXIS_ALIGNED)
      limit = sf_size_at(l, axis_of(l, axis_of(l, id)->parent)->extent);
    if (is_exact) limit = sf_ir_op(ir, SF_OP_SUB, limit, span);
    counts.full = trips_below(l, counts.full, limit, start, step);
    counts.in_some->is_bounded[id] = is_exact && span == zero;
    counts.in_full->is_bounded[id] = is_exact;
  }
  int shift = peeled && is_exact ? misalignment(l, point, peeled) : 0;
  if (!shift) return counts;
  int limit = sf_size_at(l, axis_of(l, peeled->parent)->extent);
  start = sf_ir_op(ir, SF_OP_SUB, start, shift);
  counts.some = trips_below(l, counts.some, limit, start, step);
  counts.full = trips_below(l, counts.full, sf_ir_op(ir, SF_OP_SUB, limit, span), start, step);
  counts.ragged = sf_ir_cast(ir, sf_ir_op(ir, SF_OP_LT, start, zero), ir->index);
  counts.in_full->is_bounded[peeled->parent] = true;
  return counts;
}

/* With a third number in its range, the iteration before that one stands for the very first. */
static void emit_loop(sf_lowering *l, sf_point *point, int axis, const int range[3],
                      sf_loop_body *body, void *data) {
  sf_unrolling unrolling = l->s->kernel->is_scan ? SF_AS_COMPILER_LIKES : SF_ROLLED;
  if (axis_of(l, axis)->parallel == SF_UNROLL) unrolling = SF_UNROLLED;
  int counter = sf_ir_open_loop(l->ir, range[0], range[1], unrolling);
  if (range[2])
    counter = sf_ir_select(l->ir, sf_ir_op(l->ir, SF_OP_LT, counter, range[2]),
                           sf_ir_index(l->ir, 0), counter);
  body(l, bind_axis(l, point, axis, (sf_index){counter, SF_UNIFORM}, false), data);
  sf_ir_close_loop(l->ir);
}

/* A CPU's loops stop at the domain's edge, with a masked copy for the last vector. A GPU's threads
 * take every step unless the loop is trimmed, so that they meet at every barrier. */
static void emit_counted_loop(sf_lowering *l, const sf_point *point, int id, sf_loop_body *body,
                              void *data) {
  int zero = sf_ir_index(l->ir, 0);
  if ((l->ir->is_cuda && !axis_of(l, id)->is_trimmed) || axis_of(l, id)->parallel == SF_UNROLL) {
    int range[3] = {zero, sf_size_at(l, axis_of(l, id)->extent)};
    emit_loop(l, copy_point(l, point), id, range, body, data);
    return;
  }
  trip_counts counts = count_trips(l, point, id);
  int first = counts.ragged ? counts.ragged : zero;
  emit_loop(l, counts.in_full, id, (int[3]){first, counts.full}, body, data);
  if (counts.full == counts.some) return;
  int rest = sf_ir_op(l->ir, SF_OP_MAXIMUM, counts.full, first);
  int range[] = {sf_ir_op(l->ir, SF_OP_SUB, rest, first), counts.some, counts.ragged ? rest : 0};
  emit_loop(l, counts.in_some, id, range, body, data);
}

void sf_loop_over(sf_lowering *l, const sf_point *point, int id, sf_loop_body *body, void *data) {
  const sf_axis *axis = axis_of(l, id);
  if (axis->parallel == SF_SERIAL || axis->parallel == SF_UNROLL) {
    emit_counted_loop(l, point, id, body, data);
    return;
  }
  sf_index index = {sf_ir_index(l->ir, 0), SF_UNIFORM};
  sf_sym reach = axis->extent;
  if (axis->parallel == SF_VECTOR) {
    if (l->ir->lanes > 1) index.shape = SF_ALIGNED_RAMP;
  } else if (axis->parallel == SF_CLUSTER) {
    if (l->cluster_rank) index.value = l->cluster_rank;
    reach = l->ir->cluster;
  } else {
    index.value = sf_thread_index(l, (int)axis->parallel - SF_THREAD_X);
    reach = l->ir->threads[axis->parallel - SF_THREAD_X];
  }
  body(l, bind_axis(l, copy_point(l, point), id, index, !sf_sym_same(reach, axis->extent)), data);
}

typedef struct {
  const sf_nest *nest;
  int depth;
  sf_loop_body *body;
  void *data;
} nest_walk;

static void walk_nest(sf_lowering *l, sf_point *point, void *data) {
  nest_walk walk = *(nest_walk *)data;
  if (walk.depth == walk.nest->count)
    walk.body(l, point, walk.data);
  else
    sf_loop_over(l, point, walk.nest->axes[walk.depth++], walk_nest, &walk);
}

void sf_nest_over(sf_lowering *l, sf_point *point, const sf_nest *nest, sf_loop_body *body,
                  void *data) {
  walk_nest(l, point, &(nest_walk){nest, 0, body, data});
}

static sf_validity test_place(sf_lowering *l, sf_validity validity, const sf_point *point, int id) {
  sf_ir *ir = l->ir;
  const sf_place *place = &point->places[id];
  sf_index index = place->index;
  sf_sym extent = axis_of(l, id)->extent;
  int limit = has_window(l, id) ? window_edge(l, true) : sf_size_at(l, extent);
  if (place->rotated.whole)
    return (sf_validity){
        sf_ir_both(ir, validity.whole, point->is_bounded[place->source] ? 0 : place->rotated.whole),
        sf_ir_both(ir, validity.lanes, place->rotated.lanes)};
  if (index.shape == SF_UNIFORM || index.shape == SF_SCATTERED ||
      (index.shape == SF_ALIGNED_RAMP && holds_whole_vectors(l, extent))) {
    int is_inside = sf_ir_op(ir, SF_OP_LT, index.value, limit);
    if (place->is_sure) is_inside = sf_ir_op(ir, SF_OP_OR, place->is_sure, is_inside);
    return sf_restricted(l, validity, is_inside);
  }
  int low = sf_ir_index(ir, 0);
  if (axis_of(l, place->source)->origin == SF_AXIS_ALIGNED)
    low = sf_ir_op(ir, SF_OP_SUB, low, index.value);
  int range = sf_ir_lane_range(ir, low, sf_ir_op(ir, SF_OP_SUB, limit, index.value));
  validity.lanes = sf_ir_both(ir, validity.lanes, range);
  return validity;
}

sf_validity sf_validity_at(sf_lowering *l, const sf_point *point, uint32_t roots) {
  sf_validity validity = {0};
  for (int id = 0; id < l->s->axes.count; id++) {
    const sf_axis *axis = axis_of(l, id);
    /* An outer half that passes its extent takes the whole past its own. */
    bool is_implied = point->places[axis->parent].source == id;
    /* Past the last row, the columns are still ones that exist. */
    uint32_t tested = runs_on(l, point, id) ? axis_of(l, axis->parent)->roots : axis->roots;
    if (point->places[id].may_pass && tested & roots && !is_implied && !point->is_bounded[id])
      validity = test_place(l, validity, point, id);
  }
  return validity;
}

sf_validity sf_only_once(sf_lowering *l, const sf_point *point, sf_validity validity) {
  for (int id = 0; id < l->s->axes.count; id++)
    if (point->places[id].is_fresh)
      validity = sf_restricted(l, validity, point->places[id].is_fresh);
  return validity;
}

int sf_is_first_copy(sf_lowering *l, const sf_nest *nest) {
  int condition = 0, zero = sf_ir_index(l->ir, 0);
  for (sf_parallel type = SF_THREAD_X; type <= SF_CLUSTER; type++) {
    int own = type == SF_CLUSTER ? l->cluster_rank : sf_thread_index(l, (int)type - SF_THREAD_X);
    bool is_bound = !own || own == zero;
    for (int i = 0; i < nest->count; i++) is_bound |= axis_of(l, nest->axes[i])->parallel == type;
    if (!is_bound) condition = sf_ir_both(l->ir, condition, sf_ir_op(l->ir, SF_OP_EQ, own, zero));
  }
  return condition;
}
