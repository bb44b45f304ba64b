/* indexing_steps.c: gathers and scatters, by indices that are given or computed. */
#include "generator.h"

typedef struct {
  shape walked;
  sf_subscript subscripts[SF_MAX_RANK];
  bool wrap;
} indexing;

/* What an index is worked out from: the step's own subject, if it fits, or any other value. */
static sf_value raw_material(generator *g, shape of) {
  shape own = shape_of_value(g, g->subject);
  bool fits = own.rank == of.rank && !memcmp(own.sizes, of.sizes, sizeof(sf_sym) * of.rank);
  if (fits && percent(g->d, 40)) return g->subject;
  sf_dtype dtype = any_dtype(g);
  return percent(g->d, 50) ? new_input(g, dtype, of) : full_partner(g, dtype, of);
}

/* Zeros and ones, whose sums are exact. */
static sf_value any_flags(generator *g, sf_dtype dtype, shape of) {
  sf_value x = raw_material(g, of);
  return x.id ? sf_cast(g->graph, is_positive(g, x), dtype) : x;
}

/* An argmax, an argmin or a count: along one of the shape's axes, or along one more. */
static sf_value reduced_index(generator *g, sf_dtype dtype, shape of) {
  int axis = any_axis(g, of);
  shape wider = of;
  if (of.rank && percent(g->d, 75))
    of.sizes[axis] = number(g, 1);
  else
    wider = with_axis(of, axis = of.rank, any_size(g));
  if (percent(g->d, 35))
    return reshape_to(g, sf_reduce(g->graph, SF_OP_ADD, any_flags(g, dtype, wider), 1, &axis), of);
  sf_op extreme = ONE_OF(g->d, SF_OP_MAXIMUM, SF_OP_MINIMUM);
  sf_value found = sf_arg_reduce(g->graph, extreme, raw_material(g, wider), 1, &axis);
  return sf_cast(g->graph, reshape_to(g, found, of), dtype);
}

/* A running count, as in a compaction, or a running maximum, as in a forward fill. */
static sf_value scanned_index(generator *g, sf_dtype dtype, shape of) {
  int axis = any_axis(g, of);
  sf_value flags = any_flags(g, dtype, of);
  if (percent(g->d, 70)) return sf_scan(g->graph, SF_OP_ADD, flags, axis);
  sf_value places = sf_cast(g->graph, positions(g, of), dtype);
  return sf_scan(g->graph, SF_OP_MAXIMUM, sf_binary(g->graph, SF_OP_MUL, flags, places), axis);
}

static sf_value any_integers(generator *g, sf_dtype dtype, shape of, int depth);

/* Nearly always in range, unless the axis is empty. */
static sf_value any_index(generator *g, shape of, sf_sym size, bool wrap, int depth) {
  sf_dtype dtype = ONE_OF(g->d, SF_INT64, SF_INT64, SF_INT32);
  sf_value index = any_integers(g, dtype, of, depth);
  if (percent(g->d, 4)) return index;
  sf_value limit = sf_cast(g->graph, sf_size_value(g->graph, size), dtype);
  if (percent(g->d, 85)) return sf_binary(g->graph, wrap ? SF_OP_REM : SF_OP_MOD, index, limit);
  sf_value last = sf_binary(g->graph, SF_OP_SUB, limit, sf_integer(g->graph, dtype, 1));
  return sf_binary(g->graph, SF_OP_MINIMUM, sf_unary(g->graph, SF_OP_ABS, index), last);
}

/* Picks along one axis of x, and keeps its shape. */
static sf_value taken_along(generator *g, sf_value x, int indexed, int depth) {
  shape of = shape_of_value(g, x);
  if (!of.rank) return sf_no_value();
  sf_subscript subscripts[SF_MAX_RANK];
  for (int axis = 0; axis < of.rank; axis++) subscripts[axis] = (sf_subscript){.axis = axis};
  bool wrap = percent(g->d, 40);
  subscripts[indexed].index = any_index(g, of, of.sizes[indexed], wrap, depth);
  if (!subscripts[indexed].index.id) return sf_no_value();
  return sf_gather(g->graph, x, subscripts, of.rank, of.sizes, wrap);
}

static sf_value any_integers(generator *g, sf_dtype dtype, shape of, int depth) {
  enum { DEEPEST = 2 };
  enum { GIVEN, REDUCED, FRESH, SCANNED, GATHERED, COUNTED, COMBINED };
  int kind = ONE_OF(g->d, GIVEN, GIVEN, GIVEN, FRESH, FRESH, REDUCED, REDUCED, SCANNED, SCANNED,
                    GATHERED, COUNTED, COMBINED);
  if (kind == GIVEN || depth == DEEPEST || (!of.rank && kind > REDUCED))
    return partner(g, dtype, of);
  if (kind == FRESH) return new_input(g, dtype, of);
  if (kind == REDUCED) return reduced_index(g, dtype, of);
  if (kind == SCANNED) return scanned_index(g, dtype, of);
  sf_value first = kind == COUNTED ? sf_cast(g->graph, positions(g, of), dtype)
                                   : any_integers(g, dtype, of, depth + 1);
  if (kind == GATHERED)
    return taken_along(g, sf_expand(g->graph, first, of.rank, of.sizes), any_axis(g, of),
                       depth + 1);
  sf_op op = ONE_OF(g->d, SF_OP_ADD, SF_OP_SUB, SF_OP_MUL, SF_OP_XOR, SF_OP_FLOOR_DIV);
  return sf_binary(g->graph, op, first, any_integers(g, dtype, of, depth + 1));
}

/* Replaces one axis by none, one or two others, and now and then indexes a second axis too. */
static bool any_indexing(generator *g, shape of, indexing *made) {
  int indexed = any_axis(g, of), added = ONE_OF(g->d, 0, 1, 1, 1, 1, 2);
  if (!of.rank) return false;
  made->wrap = percent(g->d, 40);
  made->walked = without_axis(of, indexed);
  for (int i = 0; i < added; i++)
    made->walked =
        with_axis(made->walked, indexed, percent(g->d, 30) ? of.sizes[indexed] : any_size(g));
  for (int axis = 0; axis < of.rank; axis++) {
    made->subscripts[axis] = (sf_subscript){.axis = axis < indexed ? axis : axis + added - 1};
    if (axis != indexed && percent(g->d, 90)) continue;
    made->subscripts[axis].index = any_index(g, made->walked, of.sizes[axis], made->wrap, 0);
    if (!made->subscripts[axis].index.id) return false;
  }
  return true;
}

sf_value gather_step(generator *g, sf_value x) {
  indexing made;
  if (!any_indexing(g, shape_of_value(g, x), &made)) return sf_no_value();
  return sf_gather(g->graph, x, made.subscripts, made.walked.rank, made.walked.sizes, made.wrap);
}

sf_value scatter_step(generator *g, sf_value x) {
  indexing made;
  if (!any_indexing(g, shape_of_value(g, x), &made)) return sf_no_value();
  sf_op combine = ONE_OF(g->d, SF_OP_COPY, SF_OP_COPY, SF_OP_ADD, SF_OP_ADD, SF_OP_ADD, SF_OP_MUL,
                         SF_OP_MAXIMUM, SF_OP_MINIMUM);
  sf_value updates = full_partner(g, dtype_of(g, x), made.walked);
  return sf_scatter(g->graph, combine, x, made.subscripts, updates, made.wrap);
}

/* A gather along rows that feeds a reduction or a scan, so that it lands in their schedules. Some
 * of the program's calls make those rows long. */
sf_value lookup_step(generator *g, sf_value x) {
  static step *const consumers[] = {reduce_step,  reduce_step, reduce_step, centre_step,
                                    softmax_step, norm_step,   scan_step};
  shape of = shape_of_value(g, x);
  int axis = percent(g->d, 70) ? of.rank - 1 : any_axis(g, of);
  sf_value taken = taken_along(g, x, axis, 0);
  if (!taken.id) return taken;
  g->long_extent = of.sizes[of.rank - 1];
  return PICK(g->d, consumers)(g, taken);
}
