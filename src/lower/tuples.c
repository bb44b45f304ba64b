/* A reducer's combiners, as instructions. */
#include "base/scalar.h"
#include "lower/lowering.h"

/* What a combiner is run on. */
typedef struct {
  sf_state own, other, inputs;
  int mask, lanes;
} arguments;

sf_dtype sf_part_dtype(const sf_lowering *l, sf_part_type type) {
  return type.is_position ? l->ir->index : type.dtype;
}

static int identity(sf_ir *ir, sf_op combine, sf_dtype dtype) {
  return sf_ir_constant(ir, dtype, sf_identity(combine, dtype));
}

static int join_lanes(sf_ir *ir, sf_op op, int vector, int first, int count) {
  if (count == 1) return sf_ir_lane(ir, vector, first);
  int low = join_lanes(ir, op, vector, first, count / 2);
  return sf_ir_op(ir, op, low, join_lanes(ir, op, vector, first + count / 2, count / 2));
}

static int sample(sf_ir *ir, int vector, const arguments *given) {
  int last = sf_ir_lane(ir, vector, given->lanes - 1), first = sf_ir_lane(ir, vector, 0);
  return sf_ir_select(ir, sf_ir_lane(ir, given->mask, 0), first, last);
}

static int emit_formula(sf_lowering *l, const sf_formula *formula, const int *operands,
                        const arguments *given) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = sf_part_dtype(l, formula->type);
  switch (formula->kind) {
  case SF_FORMULA_OWN: return given->own.parts[formula->ref];
  case SF_FORMULA_OTHER: return given->other.parts[formula->ref];
  case SF_FORMULA_INPUT: return given->inputs.parts[formula->ref];
  case SF_FORMULA_NUMBER:
    return sf_ir_constant(ir, dtype, sf_scalar_cast((sf_scalar){formula->ref}, SF_INT64, dtype));
  case SF_FORMULA_IDENTITY: return identity(ir, formula->op, dtype);
  case SF_FORMULA_MASKED: return sf_ir_select(ir, given->mask, operands[0], operands[1]);
  case SF_FORMULA_ACROSS:
    return given->lanes > 1 ? join_lanes(ir, formula->op, operands[0], 0, given->lanes)
                            : operands[0];
  case SF_FORMULA_SAMPLE: return given->lanes > 1 ? sample(ir, operands[0], given) : operands[0];
  default: return sf_ir_apply(ir, formula->op, operands, formula->ref);
  }
}

static sf_state run(sf_lowering *l, const sf_combiner *combiner, arguments given) {
  int *values = SF_NEW(l->s->arena, int, combiner->end - combiner->first);
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(l->s->kernel, id);
    int operands[SF_COUNT(formula->operands)] = {0};
    for (int i = 0; i < SF_COUNT(operands) && formula->operands[i]; i++)
      operands[i] = values[formula->operands[i] - combiner->first];
    values[id - combiner->first] = emit_formula(l, formula, operands, &given);
  }
  sf_state outputs = {{0}};
  for (int part = 0; part < SF_MAX_PARTS && combiner->outputs[part]; part++)
    outputs.parts[part] = values[combiner->outputs[part] - combiner->first];
  return outputs;
}

sf_state sf_identity_state(sf_lowering *l, int stage) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  sf_state state = {{0}};
  for (int part = 0; part < reducer->part_count; part++)
    state.parts[part] =
        identity(l->ir, reducer->identities[part], sf_part_dtype(l, reducer->types[part]));
  return state;
}

sf_state sf_select_state(sf_ir *ir, int condition, sf_state a, sf_state b) {
  for (int part = 0; part < SF_MAX_PARTS && a.parts[part]; part++)
    a.parts[part] = sf_ir_select(ir, condition, a.parts[part], b.parts[part]);
  return a;
}

sf_state sf_state_where(sf_lowering *l, int stage, int condition, sf_state state) {
  return sf_select_state(l->ir, condition, state, sf_identity_state(l, stage));
}

sf_state sf_combine(sf_lowering *l, int stage, sf_state a, sf_state b) {
  return run(l, &sf_reducer_at(l, stage)->merge, (arguments){.own = a, .other = b});
}

sf_state sf_add_elements(sf_lowering *l, int stage, sf_state total, sf_state inputs, int mask,
                         int lanes) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  return run(l, lanes > 1 ? &reducer->add_block : &reducer->add_element,
             (arguments){.own = total, .inputs = inputs, .mask = mask, .lanes = lanes});
}

int sf_reduced_value(sf_lowering *l, sf_point *point, int stage, int term, sf_state state) {
  const sf_reducer_result *result = sf_result_for(sf_reducer_at(l, stage), term);
  arguments given = {.own = state, .inputs = {{sf_term_at(l, point, result->argument)}}};
  return sf_ir_cast(l->ir, run(l, &result->value, given).parts[0],
                    sf_term_of(l->s->kernel, term)->dtype);
}
