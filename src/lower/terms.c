/* The value of a term at a point. */
#include "lower/lowering.h"

/* The dimension along which a GPU's pointwise kernel may count on a form's margins, or -1. */
static int find_margins(const sf_lowering *l, int form) {
  const sf_form_class *class = &l->s->class->forms[form];
  bool is_known = sf_is_gpu_pointwise(l) && class->unit && class->moves == class->unit;
  return is_known ? __builtin_ctz(class->unit) : -1;
}

/* Once a run is unrolled, the steps that lie outside the margins are left with no test. */
static int settle_steps(sf_lowering *l, const sf_place *place, const sf_form *form, int negative) {
  sf_ir *ir = l->ir;
  if (form->before && place->least)
    return sf_ir_both(ir, negative,
                      sf_ir_op(ir, SF_OP_LT, place->least, sf_ir_index(ir, form->before)));
  if (!form->after || !place->following) return negative;
  return sf_ir_op(ir, SF_OP_OR, negative,
                  sf_ir_op(ir, SF_OP_LE, sf_ir_index(ir, form->after), place->following));
}

/* The same for the lanes of a vector, in rows that it divides. */
static int settle_lanes(sf_ir *ir, const sf_form *form, int below) {
  int zero = sf_ir_index(ir, 0);
  if (form->before)
    return sf_ir_both(ir, below, sf_ir_lane_range(ir, zero, sf_ir_index(ir, form->before)));
  if (!form->after) return below;
  return sf_ir_op(ir, SF_OP_OR, below,
                  sf_ir_lane_range(ir, zero, sf_ir_index(ir, ir->lanes - form->after)));
}

static int is_negative(sf_lowering *l, const sf_point *point, int form) {
  sf_ir *ir = l->ir;
  sf_index value = sf_index_form_at(l, point, form);
  int zero = sf_ir_index(ir, 0);
  /* No aligned vector holds both -1 and 0. */
  if (value.shape == SF_SCATTERED && sf_narrows_coordinates(l))
    return sf_ir_op(ir, SF_OP_LT, sf_narrowed(ir, value.value), sf_narrowed(ir, zero));
  const sf_form *own = &l->s->kernel->forms.items[form];
  int along = find_margins(l, form);
  if (along >= 0 && value.shape == SF_UNIFORM)
    return settle_steps(l, &point->places[along], own, sf_ir_op(ir, SF_OP_LT, value.value, zero));
  if (value.shape != SF_RAMP || l->s->class->forms[form].aligned)
    return sf_ir_op(ir, SF_OP_LT, value.value, zero);
  int below = sf_ir_lane_range(ir, zero, sf_ir_op(ir, SF_OP_SUB, zero, value.value));
  if (along >= 0 && l->s->class->divisible >> along & 1 &&
      point->places[along].index.shape == SF_ALIGNED_RAMP)
    below = settle_lanes(ir, own, below);
  return sf_validity_mask(l, (sf_validity){.lanes = below});
}

/* A test that the class has settled is no condition. */
static int unless_settled(const sf_lowering *l, int condition) {
  const sf_instruction *at = sf_instruction_of(l->ir, condition);
  return sf_bounds_coordinates(l) && at->code == SF_IR_CONSTANT && at->constant.integer ? 0
                                                                                        : condition;
}

sf_access sf_load_access(sf_lowering *l, sf_point *point, int id) {
  const sf_term *term = sf_term_of(l->s->kernel, id);
  int offset = sf_term_at(l, point, term->operands[0]),
      mask = unless_settled(l, sf_term_at(l, point, term->operands[1]));
  if (l->ir->is_cuda && l->ir->index == SF_INT32 && sf_bounds_coordinates(l) &&
      sf_term_of(l->s->kernel, term->operands[0])->is_coordinate)
    offset = sf_narrowed(l->ir, offset);
  sf_access access = sf_form_access(l, point, term->ref, offset, mask, l->tested_roots[id]);
  access.fits_window =
      sf_narrows_coordinates(l) &&
      (!sf_is_vector(l->ir, offset) || sf_term_of(l->s->kernel, term->operands[0])->is_coordinate);
  return access;
}

/* An index that is repeated along an empty axis picks nothing, though its test is hoisted out of
 * that loop. None if that cannot happen. */
static int picks_anything(sf_lowering *l, const sf_term *test) {
  const sf_schedule *s = l->s;
  int condition = 0;
  for (sf_levels level = SF_KEPT; level <= SF_NESTED && s->class->is_empty; level <<= 1) {
    if (!(test->constant.integer & sf_level_axes(s->kernel, level))) continue;
    SF_EACH_BIT (root, sf_level_roots(s, level)) {
      int extent = sf_size_at(l, sf_axis_of(s, root)->extent);
      condition =
          sf_ir_both(l->ir, condition, sf_ir_op(l->ir, SF_OP_LT, sf_ir_index(l->ir, 0), extent));
    }
  }
  return condition;
}

/* Reports the two numbers wherever the test counts and does not pass. Gives where it does both. */
static int report_unless(sf_lowering *l, const sf_point *point, int id, int passes, int mask,
                         int index, int limit) {
  sf_ir *ir = l->ir;
  int counts =
      sf_validity_mask(l, sf_only_once(l, point, sf_validity_at(l, point, l->tested_roots[id])));
  counts = sf_ir_both(ir, counts, picks_anything(l, sf_term_of(l->s->kernel, id)));
  int is_faulty = sf_ir_both(ir, sf_ir_both(ir, counts, mask), sf_ir_op(ir, SF_OP_NOT, passes, 0));
  int record = sf_ir_argument(ir, SF_INT64, (sf_argument){.kind = SF_ARG_FAULTS});
  sf_ir_pure(ir, (sf_instruction){.code = SF_IR_FAULT,
                                  .is_vector = sf_is_vector(ir, is_faulty),
                                  .operands = {record, is_faulty, index, limit}});
  return sf_ir_both(ir, passes, mask);
}

static int test_range(sf_lowering *l, const sf_point *point, int id, const int *operands) {
  sf_ir *ir = l->ir;
  int index = operands[0], limit = operands[1];
  if (sf_bounds_coordinates(l) && sf_term_of(l->s->kernel, id)->is_coordinate)
    return operands[2] ? operands[2] : sf_ir_constant(ir, SF_BOOL, (sf_scalar){.integer = 1});
  int least = sf_term_of(l->s->kernel, id)->ref ? sf_ir_op(ir, SF_OP_NEG, limit, 0)
                                                : sf_ir_constant(ir, SF_INT64, (sf_scalar){0});
  int is_inside =
      sf_ir_both(ir, sf_ir_op(ir, SF_OP_LE, least, index), sf_ir_op(ir, SF_OP_LT, index, limit));
  return report_unless(l, point, id, is_inside, operands[2], index, limit);
}

/* No axis has a negative limit, so that marks the index as a reason's code. */
static int test_condition(sf_lowering *l, const sf_point *point, int id, const int *operands) {
  int code = sf_ir_constant(l->ir, SF_INT64, (sf_scalar){sf_term_of(l->s->kernel, id)->ref});
  return report_unless(l, point, id, operands[0], operands[2], code,
                       sf_ir_constant(l->ir, SF_INT64, (sf_scalar){-1}));
}

static bool is_gpu_integer(const sf_lowering *l, const sf_term *term) {
  return l->ir->is_cuda && (sf_dtype_kind(term->dtype) & SF_KIND_INTEGER);
}

/* An argument, so that the GPU's compilers cannot know it. */
static int hidden_zero(sf_lowering *l, sf_dtype dtype) {
  return sf_ir_argument(l->ir, dtype,
                        (sf_argument){.kind = SF_ARG_SIZE, .size = sf_sym_int(l->env, 0)});
}

/* A select against a literal 0 can turn into the maximum that sf_guarded_maximum avoids. */
static int constant(sf_lowering *l, const sf_term *term) {
  if (is_gpu_integer(l, term) && !term->constant.integer) return hidden_zero(l, term->dtype);
  return sf_ir_constant(l->ir, term->dtype, term->constant);
}

/* Whether the optimiser may find a negation here, as in ~x + 1, x * -1 and y - (x + y). Coordinates
 * are exempt: they never overflow, and masks subtract them for every element. */
static bool may_negate(const sf_kernel *kernel, const sf_term *term) {
  const sf_term *left = sf_term_of(kernel, term->operands[0]);
  const sf_term *right = sf_term_of(kernel, term->operands[1]);
  bool is_by_positive = right->kind == SF_TERM_CONSTANT && right->constant.integer > 0;
  switch (term->op) {
  case SF_OP_NEG:
  case SF_OP_ABS:
  case SF_OP_NOT:
  case SF_OP_XOR: return true;
  case SF_OP_MUL: return right->kind != SF_TERM_SCALAR;
  case SF_OP_DIV:
  case SF_OP_FLOOR_DIV: return !is_by_positive;
  case SF_OP_SUB:
    return !is_by_positive && !(left->kind == SF_TERM_FORM && right->kind == SF_TERM_FORM);
  default: return false;
  }
}

/* ptxas (seen with CUDA 13.0) does not wrap the 16-bit negation of -32768, assumes that abs is
 * never negative, and from sm_90 drops the sign in min(min(x, -x), y). So a negation is kept apart
 * from its uses. */
static int hide_negation(sf_lowering *l, const sf_term *term, int value) {
  if (!is_gpu_integer(l, term) || !may_negate(l->s->kernel, term)) return value;
  return sf_ir_op(l->ir, SF_OP_OR, value, hidden_zero(l, term->dtype));
}

/* As a mean does. The reciprocal of an integer is always in range. */
static bool divides_by_size(const sf_kernel *kernel, const sf_term *term) {
  const sf_term *divisor = sf_term_of(kernel, term->operands[1]);
  const sf_term *source = sf_term_of(kernel, divisor->operands[0]);
  return term->op == SF_OP_DIV && term->approximate && term->dtype == SF_FLOAT32 &&
         divisor->op == SF_OP_CAST && !divisor->axes && !sf_is_float(source->dtype);
}

/* Whether every four lanes draw the four words of one Philox block. */
static bool shares_blocks(sf_lowering *l, const sf_point *point, const sf_term *term, int seed) {
  const sf_term *counter = sf_term_of(l->s->kernel, term->operands[1]);
  return term->op == SF_OP_RANDOM_BITS && l->ir->lanes >= 4 && !sf_is_vector(l->ir, seed) &&
         counter->kind == SF_TERM_FORM && l->s->class->forms[counter->ref].aligned &&
         sf_index_form_at(l, point, counter->ref).shape == SF_RAMP;
}

static int apply(sf_lowering *l, const sf_point *point, const sf_term *term, const int *operands) {
  sf_ir *ir = l->ir;
  if (ir->is_cuda && shares_blocks(l, point, term, operands[0]))
    return sf_ir_pure(ir,
                      (sf_instruction){.code = SF_IR_RANDOM_WORDS,
                                       .dtype = SF_INT64,
                                       .is_vector = true,
                                       .operands = {operands[0], sf_ir_lane(ir, operands[1], 0)}});
  if (term->op == SF_OP_CAST) return sf_ir_cast(ir, operands[0], term->dtype);
  if (term->op == SF_OP_SELECT && !unless_settled(l, operands[0])) return operands[1];
  if (ir->is_cuda && divides_by_size(l->s->kernel, term))
    return sf_ir_op(ir, SF_OP_MUL, operands[0],
                    sf_ir_apply(ir, SF_OP_RECIPROCAL, (int[]){operands[1], 0, 0}, true));
  if (term->op != SF_OP_BITCAST)
    return hide_negation(l, term, sf_ir_apply(ir, term->op, operands, term->approximate));
  return sf_ir_pure(ir, (sf_instruction){.code = SF_IR_APPLY,
                                         .op = SF_OP_BITCAST,
                                         .dtype = term->dtype,
                                         .is_vector = sf_is_vector(ir, operands[0]),
                                         .operands = {operands[0]}});
}

static bool is_narrow(const sf_lowering *l, const sf_term *term, const int *operands) {
  bool has_vector = sf_is_vector(l->ir, operands[0]) || sf_is_vector(l->ir, operands[1]) ||
                    sf_is_vector(l->ir, operands[2]);
  return sf_bounds_coordinates(l) && term->is_coordinate && term->op != SF_OP_BITCAST &&
         (term->kind == SF_TERM_APPLY || term->kind == SF_TERM_QUOTIENT) &&
         (l->ir->is_cuda ? term->axes != 0 : has_vector);
}

/* Whether it asks if an index counts from the end. A GPU's bounded ones never do. */
static bool tests_for_wrapping(const sf_kernel *kernel, const sf_term *term) {
  const sf_term *limit = sf_term_of(kernel, term->operands[1]);
  if (term->op != SF_OP_LT || limit->kind != SF_TERM_CONSTANT || limit->constant.integer)
    return false;
  for (const sf_term *test = kernel->terms.items; test < term; test++)
    if (test->kind == SF_TERM_IN_RANGE && test->is_coordinate &&
        test->operands[0] == term->operands[0])
      return true;
  return false;
}

static int compute_narrowly(sf_lowering *l, const sf_point *point, const sf_term *term,
                            int *operands) {
  if (l->ir->is_cuda && tests_for_wrapping(l->s->kernel, term))
    return sf_ir_constant(l->ir, SF_BOOL, (sf_scalar){0});
  sf_term narrow = *term;
  if (term->dtype == SF_INT64) narrow.dtype = SF_INT32;
  for (int i = 0; i < SF_COUNT(term->operands); i++) operands[i] = sf_narrowed(l->ir, operands[i]);
  /* The optimiser would restate |x + 1| in several ways, and then miss that they are equal. */
  if (term->op == SF_OP_ABS && is_gpu_integer(l, term))
    operands[0] = sf_ir_op(l->ir, SF_OP_OR, operands[0], hidden_zero(l, narrow.dtype));
  sf_argument divisor = {.kind = SF_ARG_SCALAR, .ref = term->ref};
  return sf_ir_cast(l->ir,
                    term->kind == SF_TERM_QUOTIENT ? sf_ir_divide(l->ir, operands[0], divisor)
                                                   : apply(l, point, &narrow, operands),
                    term->dtype);
}

int sf_compute_term(sf_lowering *l, sf_point *point, int id) {
  sf_ir *ir = l->ir;
  const sf_term *term = sf_term_of(l->s->kernel, id);
  int operands[SF_COUNT(term->operands)], field = sf_widen_bit_field(l, point, id);
  if (field) return field;
  for (int i = 0; i < SF_COUNT(operands); i++)
    operands[i] = sf_term_at(l, point, term->operands[i]);
  if (is_narrow(l, term, operands)) return compute_narrowly(l, point, term, operands);
  sf_argument scalar = {.kind = SF_ARG_SCALAR, .ref = term->ref};
  switch (term->kind) {
  case SF_TERM_CONSTANT: return constant(l, term);
  case SF_TERM_SCALAR: return sf_ir_argument(ir, term->dtype, scalar);
  case SF_TERM_FORM:
    return sf_ir_cast(ir, sf_index_lanes(l, sf_index_form_at(l, point, term->ref)), SF_INT64);
  case SF_TERM_NEGATIVE: return is_negative(l, point, term->ref);
  case SF_TERM_LOAD: {
    int joined = sf_load_with_twin(l, point, id);
    return joined ? joined : sf_load_at(l, point, id);
  }
  case SF_TERM_QUOTIENT: return sf_ir_divide(ir, operands[0], scalar);
  case SF_TERM_IN_RANGE: return test_range(l, point, id, operands);
  case SF_TERM_CHECK: return test_condition(l, point, id, operands);
  default: return apply(l, point, term, operands);
  }
}

int sf_term_from(sf_lowering *l, sf_point *point, int id, int stage) {
  sf_state state = sf_read_results(l, point, stage);
  if (sf_stage_of(l->s, stage)->kind != SF_STAGE_REDUCE) return state.parts[0];
  return sf_reduced_value(l, point, stage, id, state);
}

int sf_term_at(sf_lowering *l, sf_point *point, int id) {
  if (!id || point->terms[id]) return point->terms[id];
  int stage = l->s->providers[id];
  if (stage >= 0 && sf_is_for_later_launches(l->s, sf_stage_of(l->s, stage)) &&
      (!l->storages[stage].launch || l->storages[stage].launch == l->ir))
    stage = -1;
  if (l->batches && l->batches[id])
    return point->terms[id] = sf_read_variable(l->ir, l->batches[id],
                                               sf_index_at(l, point, l->batched_loop).value);
  point->terms[id] = stage < 0 ? sf_compute_term(l, point, id) : sf_term_from(l, point, id, stage);
  return point->terms[id];
}
