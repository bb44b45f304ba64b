/* Writing a kernel's reducers: one for each reduction, and those that find several in one pass. */
#include "kernel/patterns.h"

typedef struct {
  sf_kernel *kernel;
  sf_arena *arena;
  sf_reducer made;
  int first;            /* of the combiner in hand */
  bool approximate;     /* of a softmax: its exponentials may be */
  unsigned by_exponent; /* of a softmax: the parts that are weighted by x - maximum */
} writer;

typedef struct {
  int parts[SF_MAX_PARTS];
} tuple;

static sf_part_type type_of(const writer *w, int formula) {
  return sf_formula_of(w->kernel, formula)->type;
}

static int add(writer *w, sf_formula formula) {
  return SF_PUSH(w->arena, w->kernel->formulas, formula);
}

static int leaf(writer *w, sf_formula_kind kind, sf_part_type type, int ref) {
  return add(w, (sf_formula){.kind = kind, .type = type, .ref = ref});
}

static int number(writer *w, int like, int value) {
  return leaf(w, SF_FORMULA_NUMBER, type_of(w, like), value);
}

static int identity(writer *w, int like, sf_op op) {
  return add(w, (sf_formula){.kind = SF_FORMULA_IDENTITY, .op = op, .type = type_of(w, like)});
}

static int input(writer *w, int term, int position) {
  return leaf(w, SF_FORMULA_INPUT, (sf_part_type){sf_term_of(w->kernel, term)->dtype, false},
              position);
}

static int unary(writer *w, sf_op op, int x, bool approximate) {
  return add(w, (sf_formula){SF_FORMULA_APPLY, op, type_of(w, x), {x}, approximate});
}

static int binary(writer *w, sf_op op, int a, int b) {
  bool compares = sf_op_describe(op)->flags & SF_COMPARES;
  sf_part_type type = compares ? (sf_part_type){SF_BOOL, false} : type_of(w, a);
  return add(w, (sf_formula){SF_FORMULA_APPLY, op, type, {a, b}, false});
}

static int choose(writer *w, int condition, int a, int b) {
  return add(w, (sf_formula){SF_FORMULA_APPLY, SF_OP_SELECT, type_of(w, a), {condition, a, b}, 0});
}

static int masked(writer *w, int x, int fill) {
  return add(w, (sf_formula){SF_FORMULA_MASKED, .type = type_of(w, x), .operands = {x, fill}});
}

static int across(writer *w, sf_op op, int x) {
  return add(w, (sf_formula){SF_FORMULA_ACROSS, op, type_of(w, x), .operands = {x}});
}

static tuple tuple_of(writer *w, sf_formula_kind side) {
  tuple read = {{0}};
  for (int part = 0; part < w->made.part_count; part++)
    read.parts[part] = leaf(w, side, w->made.types[part], part);
  return read;
}

/* Starts a combiner, and gives its running tuple. */
static tuple begin(writer *w) {
  w->first = w->kernel->formulas.count;
  return tuple_of(w, SF_FORMULA_OWN);
}

static sf_combiner end(const writer *w, tuple outputs) {
  sf_combiner combiner = {.first = w->first, .end = w->kernel->formulas.count};
  memcpy(combiner.outputs, outputs.parts, sizeof combiner.outputs);
  return combiner;
}

static void add_part(writer *w, sf_part_type type, sf_op identity_of) {
  w->made.types[w->made.part_count] = type;
  w->made.identities[w->made.part_count++] = identity_of;
}

static void add_input(writer *w, int term) { w->made.inputs[w->made.input_count++] = term; }

/* Ends the combiner in hand as a result. */
static void add_result(writer *w, int term, int argument, int value) {
  w->made.results[w->made.result_count++] =
      (sf_reducer_result){term, argument, end(w, (tuple){{value}})};
}

static int add_reducer(writer *w) {
  bool is_first_pass = true;
  for (int i = 0; i < w->made.input_count; i++)
    is_first_pass &= !sf_term_of(w->kernel, w->made.inputs[i])->pass;
  for (int i = 0; i < w->made.result_count; i++)
    w->kernel->terms.items[w->made.results[i].term].fits_first_pass |= is_first_pass;
  int id = SF_PUSH(w->arena, w->kernel->reducers, w->made);
  w->made = (sf_reducer){0};
  return id;
}

static int write_plain(writer *w, int id) {
  const sf_term *term = sf_term_of(w->kernel, id);
  add_part(w, (sf_part_type){term->dtype, false}, term->op);
  add_input(w, term->operands[0]);
  tuple a = begin(w), b = tuple_of(w, SF_FORMULA_OTHER);
  w->made.merge = end(w, (tuple){{binary(w, term->op, a.parts[0], b.parts[0])}});
  add_result(w, id, 0, begin(w).parts[0]);
  return add_reducer(w);
}

/* (extreme, position) */

/* The first NaN wins, and otherwise the first extreme. */
static tuple merge_extremes(writer *w, sf_op op, tuple a, tuple b) {
  int x = a.parts[0], y = b.parts[0];
  int is_beyond = op == SF_OP_MAXIMUM ? binary(w, SF_OP_LT, x, y) : binary(w, SF_OP_LT, y, x);
  int is_tied = binary(w, SF_OP_EQ, x, y);
  if (sf_is_float(type_of(w, x).dtype)) {
    int is_nan = binary(w, SF_OP_NE, y, y);
    is_beyond =
        binary(w, SF_OP_OR, is_beyond, binary(w, SF_OP_AND, is_nan, binary(w, SF_OP_EQ, x, x)));
    is_tied = binary(w, SF_OP_OR, is_tied, is_nan);
  }
  int is_earlier = binary(w, SF_OP_AND, is_tied, binary(w, SF_OP_LT, b.parts[1], a.parts[1]));
  int wins = binary(w, SF_OP_OR, is_beyond, is_earlier), extreme = choose(w, wins, y, x);
  return (tuple){{extreme, choose(w, wins, b.parts[1], a.parts[1])}};
}

static int write_extreme(writer *w, int id) {
  const sf_term *term = sf_term_of(w->kernel, id);
  add_part(w, (sf_part_type){sf_term_of(w->kernel, term->operands[0])->dtype, false}, term->op);
  add_part(w, (sf_part_type){SF_INT64, true}, SF_OP_MINIMUM);
  add_input(w, term->operands[0]);
  add_input(w, term->operands[1]);
  tuple own = begin(w);
  w->made.merge = end(w, merge_extremes(w, term->op, own, tuple_of(w, SF_FORMULA_OTHER)));
  int position = begin(w).parts[1];
  int is_found = binary(w, SF_OP_NE, position, identity(w, position, SF_OP_MINIMUM));
  add_result(w, id, 0, choose(w, is_found, position, number(w, position, 0)));
  return add_reducer(w);
}

/* (maximum, sums...), with each sum measured from the maximum so far.
 *
 * Until the last maximum is known, a weighted sum may be far larger than in the end. So it takes a
 * second part, which is HEADROOM times smaller, and stands in if the first has overflowed. One that
 * is weighted by x - maximum cannot overflow; its second part is the plain sum, by which it moves.
 */

enum { HEADROOM = 1 << 30 };

static int parts_for(const sf_kernel *kernel, int sum) {
  return sf_match_exponential_sum(kernel, sum).weight ? 2 : 1;
}

/* x - maximum, but x while all so far is minus infinity. */
static int exponent(writer *w, int x, int maximum) {
  int is_lowest = binary(w, SF_OP_EQ, maximum, identity(w, x, SF_OP_MAXIMUM));
  return binary(w, SF_OP_SUB, x, choose(w, is_lowest, number(w, x, 0), maximum));
}

/* The rule for every sum when the maximum moves. */
static tuple rescaled(writer *w, tuple running, int maximum) {
  int gap = exponent(w, running.parts[0], maximum),
      factor = unary(w, SF_OP_EXP, gap, w->approximate);
  tuple moved = {{maximum}};
  for (int part = 1; part < w->made.part_count; part++) {
    moved.parts[part] = binary(w, SF_OP_MUL, running.parts[part], factor);
    if (!(w->by_exponent >> part & 1)) continue;
    int zero = number(w, gap, 0), is_gone = binary(w, SF_OP_EQ, factor, zero);
    int each = choose(w, is_gone, zero, binary(w, SF_OP_MUL, factor, gap));
    moved.parts[part] = binary(w, SF_OP_ADD, moved.parts[part],
                               binary(w, SF_OP_MUL, each, running.parts[part + 1]));
  }
  return moved;
}

static tuple add_sums(writer *w, tuple a, tuple b) {
  for (int part = 1; part < w->made.part_count; part++)
    a.parts[part] = binary(w, SF_OP_ADD, a.parts[part], b.parts[part]);
  return a;
}

static sf_combiner merge_exponentials(writer *w) {
  tuple a = begin(w), b = tuple_of(w, SF_FORMULA_OTHER);
  int maximum = binary(w, SF_OP_MAXIMUM, a.parts[0], b.parts[0]);
  a = rescaled(w, a, maximum);
  return end(w, add_sums(w, a, rescaled(w, b, maximum)));
}

/* One rescaling serves a whole block. */
static sf_combiner add_exponentials(writer *w, const int *sums, int count) {
  tuple own = begin(w), added = {{0}};
  int x = input(w, w->made.inputs[0], 0);
  x = masked(w, x, identity(w, x, SF_OP_MAXIMUM));
  int maximum = binary(w, SF_OP_MAXIMUM, own.parts[0], across(w, SF_OP_MAXIMUM, x));
  int shifted = exponent(w, x, maximum), power = unary(w, SF_OP_EXP, shifted, w->approximate);
  for (int i = 0, part = 1; i < count; i++) {
    int weight = sf_match_exponential_sum(w->kernel, sums[i]).weight;
    if (!weight) {
      added.parts[part++] = across(w, SF_OP_ADD, power);
      continue;
    }
    if (w->by_exponent >> part & 1) {
      int product = binary(w, SF_OP_MUL, power, masked(w, shifted, number(w, x, 0)));
      added.parts[part++] = across(w, SF_OP_ADD, product);
      added.parts[part++] = across(w, SF_OP_ADD, power);
      continue;
    }
    int factor = input(w, weight, w->made.input_count);
    add_input(w, weight);
    int product = binary(w, SF_OP_MUL, power, masked(w, factor, number(w, x, 0)));
    int shrink = unary(w, SF_OP_RECIPROCAL, number(w, x, HEADROOM), false);
    added.parts[part++] = across(w, SF_OP_ADD, product);
    added.parts[part++] = across(w, SF_OP_ADD, binary(w, SF_OP_MUL, product, shrink));
  }
  return end(w, add_sums(w, rescaled(w, own, maximum), added));
}

static int finished_sum(writer *w, tuple own, int part, const sf_term *scale) {
  /* A row of minus infinities sums to NaN. */
  int total =
      binary(w, SF_OP_ADD, own.parts[part], binary(w, SF_OP_SUB, own.parts[0], own.parts[0]));
  return scale->operands[1] ? binary(w, scale->op, total, input(w, scale->operands[1], 0)) : total;
}

static void add_exponential_result(writer *w, int sum, int part) {
  sf_exponential_sum found = sf_match_exponential_sum(w->kernel, sum);
  const sf_term *scale = sf_term_of(w->kernel, found.scale);
  tuple own = begin(w);
  if (found.guard) {
    int is_infinite = input(w, found.guard, 0), limit = unary(w, SF_OP_EXP, own.parts[0], false);
    add_result(w, sum, found.guard, choose(w, is_infinite, limit, own.parts[part]));
    return;
  }
  int total = finished_sum(w, own, part, scale);
  if (found.weight && !sf_weighs_by_exponent(w->kernel, found)) {
    int shrunk = finished_sum(w, own, part + 1, scale), gap = binary(w, SF_OP_SUB, total, total);
    int is_finite = binary(w, SF_OP_EQ, gap, gap);
    total = choose(w, is_finite, total, binary(w, SF_OP_MUL, shrunk, number(w, total, HEADROOM)));
  }
  add_result(w, sum, scale->operands[1], total);
}

static void write_softmax(writer *w, int maximum, const int *sums, int count) {
  const sf_term *term = sf_term_of(w->kernel, maximum);
  sf_part_type type = {term->dtype, false};
  w->made.kind = SF_REDUCER_SOFTMAX;
  w->approximate = true;
  w->by_exponent = 0;
  add_input(w, term->operands[0]);
  add_part(w, type, SF_OP_MAXIMUM);
  for (int i = 0; i < count; i++) {
    sf_exponential_sum found = sf_match_exponential_sum(w->kernel, sums[i]);
    w->by_exponent |= (unsigned)sf_weighs_by_exponent(w->kernel, found) << w->made.part_count;
    for (int parts = parts_for(w->kernel, sums[i]); parts; parts--) add_part(w, type, SF_OP_ADD);
    w->approximate &= sf_term_of(w->kernel, found.exponential)->approximate;
  }
  w->made.merge = merge_exponentials(w);
  w->made.add_element = w->made.add_block = add_exponentials(w, sums, count);
  for (int i = 0, part = 1; i < count; part += parts_for(w->kernel, sums[i++]))
    add_exponential_result(w, sums[i], part);
  add_result(w, maximum, 0, begin(w).parts[0]);
  add_reducer(w);
}

/* Sums beyond one tuple's room go into another, which tracks the same maximum. */
static void write_softmaxes(writer *w, int maximum) {
  int sums[SF_MAX_PARTS], count = 0, parts = 1;
  for (int id = maximum + 1; id < w->kernel->terms.count; id++) {
    if (sf_match_exponential_sum(w->kernel, id).maximum != maximum) continue;
    if (parts + parts_for(w->kernel, id) > SF_MAX_PARTS) {
      write_softmax(w, maximum, sums, count);
      count = 0, parts = 1;
    }
    sums[count++] = id;
    parts += parts_for(w->kernel, id);
  }
  if (count) write_softmax(w, maximum, sums, count);
}

/* (sum of squared deviations, mean, count) */

/* 1 / count, or 1 for a count of 0. */
static int share_of_one(writer *w, int count) {
  int divisor = binary(w, SF_OP_MAXIMUM, count, number(w, count, 1));
  return unary(w, SF_OP_RECIPROCAL, divisor, type_of(w, count).dtype == SF_FLOAT32);
}

/* Chan, Golub and LeVeque, 1979. An empty side gets a weight of 0 before anything is squared. */
static tuple merge_moments(writer *w, tuple a, tuple b) {
  int count = binary(w, SF_OP_ADD, a.parts[2], b.parts[2]);
  int share = binary(w, SF_OP_MUL, b.parts[2], share_of_one(w, count)), one = number(w, count, 1);
  share = choose(w, binary(w, SF_OP_EQ, b.parts[2], count), one, share);
  int gap = binary(w, SF_OP_SUB, b.parts[1], a.parts[1]), step = binary(w, SF_OP_MUL, gap, share);
  int between = binary(w, SF_OP_MUL, binary(w, SF_OP_MUL, step, a.parts[2]), gap);
  int squares = binary(w, SF_OP_ADD, a.parts[0], binary(w, SF_OP_ADD, b.parts[0], between));
  return (tuple){{squares, binary(w, SF_OP_ADD, a.parts[1], step), count}};
}

static sf_combiner add_moment(writer *w) {
  tuple own = begin(w);
  int x = input(w, w->made.inputs[0], 0), zero = number(w, x, 0), kept = masked(w, x, zero);
  return end(w, merge_moments(w, own, (tuple){{zero, kept, masked(w, number(w, x, 1), zero)}}));
}

/* Measured from one of them, equal elements have a variance of exactly 0. That one also fills in
 * for those outside the domain, and what they add to the squares is taken off again. */
static sf_combiner add_moments(writer *w) {
  tuple own = begin(w);
  int x = input(w, w->made.inputs[0], 0);
  int count = leaf(w, SF_FORMULA_COUNT, type_of(w, x), 0);
  int pivot = add(w, (sf_formula){SF_FORMULA_SAMPLE, .type = type_of(w, x), .operands = {x}});
  int moved = binary(w, SF_OP_SUB, masked(w, x, pivot), pivot), share = share_of_one(w, count);
  int shift = binary(w, SF_OP_MUL, across(w, SF_OP_ADD, moved), share);
  int gaps = binary(w, SF_OP_SUB, moved, shift), mean = binary(w, SF_OP_ADD, pivot, shift);
  int squares = across(w, SF_OP_ADD, binary(w, SF_OP_MUL, gaps, gaps));
  int filled = leaf(w, SF_FORMULA_FILLED, type_of(w, x), 0);
  int excess = binary(w, SF_OP_MUL, binary(w, SF_OP_MUL, filled, shift), shift);
  int has_fill = binary(w, SF_OP_LT, number(w, x, 0), filled);
  int has_excess = binary(w, SF_OP_AND, has_fill, binary(w, SF_OP_LT, excess, squares));
  squares = choose(w, has_excess, binary(w, SF_OP_SUB, squares, excess), squares);
  return end(w, merge_moments(w, own, (tuple){{squares, mean, count}}));
}

/* Moves the sum of the deviations, or of their squares, from the tuple's mean to the program's. */
static void add_moment_result(writer *w, int sum, int centre, bool is_squared) {
  tuple own = begin(w);
  int gap = binary(w, SF_OP_SUB, own.parts[1], input(w, centre, 0));
  int total = binary(w, SF_OP_MUL, gap, own.parts[2]);
  if (is_squared) total = binary(w, SF_OP_ADD, own.parts[0], binary(w, SF_OP_MUL, total, gap));
  add_result(w, sum, centre, total);
}

static void write_variance(writer *w, int squares, int deviation) {
  const sf_term *difference = sf_term_of(w->kernel, deviation);
  w->made.kind = SF_REDUCER_VARIANCE;
  add_input(w, difference->operands[0]);
  for (int part = 0; part < 3; part++)
    add_part(w, (sf_part_type){difference->dtype, false}, SF_OP_ADD);
  tuple own = begin(w);
  w->made.merge = end(w, merge_moments(w, own, tuple_of(w, SF_FORMULA_OTHER)));
  w->made.add_element = add_moment(w);
  w->made.add_block = add_moments(w);
  add_moment_result(w, squares, difference->operands[1], true);
  for (int id = deviation + 1; id < w->kernel->terms.count; id++) {
    const sf_term *sum = sf_term_of(w->kernel, id);
    if (sum->kind == SF_TERM_REDUCE && sum->op == SF_OP_ADD && sum->ref == SF_REDUCED &&
        sum->operands[0] == deviation)
      add_moment_result(w, id, difference->operands[1], false);
  }
  add_reducer(w);
}

void sf_write_reducers(sf_kernel *kernel, sf_arena *arena) {
  writer w = {.kernel = kernel, .arena = arena};
  kernel->formulas.count = kernel->reducers.count = 0;
  if (!kernel->reduces) return;
  add(&w, (sf_formula){0});
  add_reducer(&w);
  for (int id = 1; id < kernel->terms.count; id++) {
    sf_term *term = &kernel->terms.items[id];
    if (!sf_is_reduction(term)) continue;
    term->reducer = term->kind == SF_TERM_ARG_REDUCE ? write_extreme(&w, id) : write_plain(&w, id);
    if (term->op == SF_OP_MAXIMUM) write_softmaxes(&w, id);
    int deviation = sf_match_squared_deviation(kernel, id);
    if (deviation) write_variance(&w, id, deviation);
  }
}
