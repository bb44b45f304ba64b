/* A reducer's combiners, as instructions. */
#include "base/scalar.h"
#include "lower/lowering.h"

/* What a combiner is run on. Its block is the lanes of one value, or `count` separate values. */
typedef struct {
  sf_state own, other;
  const sf_state *inputs;
  const int *masks;
  int lanes, count;
} arguments;

sf_dtype sf_part_dtype(const sf_lowering *l, sf_part_type type) {
  return type.is_position ? l->ir->index : type.dtype;
}

static int identity(sf_ir *ir, sf_op combine, sf_dtype dtype) {
  return sf_ir_constant(ir, dtype, sf_identity(combine, dtype));
}

static int element_of(sf_ir *ir, const int *values, const arguments *given, int k) {
  return given->lanes > 1 ? sf_ir_lane(ir, values[0], k) : values[k];
}

static int size_of_block(const arguments *given) { return given->lanes * given->count; }

static int join_block(sf_ir *ir, sf_op op, const int *values, const arguments *given, int first,
                      int count) {
  if (count == 1) return element_of(ir, values, given, first);
  int low = join_block(ir, op, values, given, first, count / 2);
  return sf_ir_op(ir, op, low,
                  join_block(ir, op, values, given, first + count / 2, count - count / 2));
}

/* The formula that this one sets to 0 outside the domain, or itself. */
static int unmasked(const sf_kernel *kernel, int id) {
  const sf_formula *formula = sf_formula_of(kernel, id),
                   *fill = sf_formula_of(kernel, formula->operands[1]);
  bool is_zeroed =
      formula->kind == SF_FORMULA_MASKED && fill->kind == SF_FORMULA_NUMBER && !fill->ref;
  return is_zeroed ? formula->operands[0] : id;
}

/* A GPU skips an addition for nothing, where a choice of its operand costs as much as two. */
static int sum_block(sf_lowering *l, int id, int *const *values, const arguments *given) {
  sf_ir *ir = l->ir;
  const sf_kernel *kernel = l->s->kernel;
  const sf_formula *formula = sf_formula_of(kernel, id);
  bool is_product = formula->kind == SF_FORMULA_APPLY && formula->op == SF_OP_MUL;
  int a = is_product ? formula->operands[0] : id, b = is_product ? formula->operands[1] : id;
  bool skips = given->masks[0] && (unmasked(kernel, a) != a || unmasked(kernel, b) != b);
  if (size_of_block(given) == 1 || (!is_product && !skips))
    return join_block(ir, SF_OP_ADD, values[id], given, 0, size_of_block(given));
  int total = sf_ir_constant(ir, sf_type_of(ir, values[id][0]), (sf_scalar){0});
  for (int k = 0; k < size_of_block(given); k++) {
    int x = element_of(ir, values[unmasked(kernel, a)], given, k);
    int y = is_product ? element_of(ir, values[unmasked(kernel, b)], given, k) : 0;
    total = sf_add_where(ir, skips ? element_of(ir, given->masks, given, k) : 0, total, x, y);
  }
  return total;
}

static int sample(sf_ir *ir, const int *values, const arguments *given) {
  int last = element_of(ir, values, given, size_of_block(given) - 1),
      first = element_of(ir, values, given, 0);
  return size_of_block(given) > 1
             ? sf_ir_select(ir, element_of(ir, given->masks, given, 0), first, last)
             : first;
}

/* `values` has, for each formula so far, one for each of the block's separate values. */
static int emit_formula(sf_lowering *l, const sf_formula *formula, int *const *values, int k,
                        const arguments *given) {
  sf_ir *ir = l->ir;
  sf_dtype dtype = sf_part_dtype(l, formula->type);
  int operands[SF_COUNT(formula->operands)] = {0};
  for (int i = 0; i < SF_COUNT(operands) && formula->operands[i]; i++)
    operands[i] = values[formula->operands[i]][k];
  switch (formula->kind) {
  case SF_FORMULA_OWN: return given->own.parts[formula->ref];
  case SF_FORMULA_OTHER: return given->other.parts[formula->ref];
  case SF_FORMULA_INPUT: return given->inputs[k].parts[formula->ref];
  case SF_FORMULA_NUMBER:
    return sf_ir_constant(ir, dtype, sf_scalar_cast((sf_scalar){formula->ref}, SF_INT64, dtype));
  case SF_FORMULA_IDENTITY: return identity(ir, formula->op, dtype);
  case SF_FORMULA_MASKED: return sf_ir_select(ir, given->masks[k], operands[0], operands[1]);
  case SF_FORMULA_ACROSS:
    if (formula->op == SF_OP_ADD) return sum_block(l, formula->operands[0], values, given);
    return join_block(ir, formula->op, values[formula->operands[0]], given, 0,
                      size_of_block(given));
  case SF_FORMULA_SAMPLE: return sample(ir, values[formula->operands[0]], given);
  default: return sf_ir_apply(ir, formula->op, operands, formula->ref);
  }
}

static sf_state run(sf_lowering *l, const sf_combiner *combiner, arguments given) {
  int **values = SF_NEW(l->s->arena, int *, combiner->end);
  for (int id = combiner->first; id < combiner->end; id++) {
    values[id] = SF_NEW(l->s->arena, int, given.count);
    for (int k = 0; k < given.count; k++)
      values[id][k] = emit_formula(l, sf_formula_of(l->s->kernel, id), values, k, &given);
  }
  sf_state outputs = {{0}};
  for (int part = 0; part < SF_MAX_PARTS && combiner->outputs[part]; part++)
    outputs.parts[part] = values[combiner->outputs[part]][0];
  return outputs;
}

/* The parts of a combiner's result that depend on an input, or on one of these parts. */
static unsigned parts_that_follow(sf_lowering *l, const sf_combiner *combiner, unsigned parts) {
  bool *follows = SF_NEW(l->s->arena, bool, combiner->end);
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(l->s->kernel, id);
    bool is_part = formula->kind == SF_FORMULA_OWN || formula->kind == SF_FORMULA_OTHER;
    follows[id] = is_part ? parts >> formula->ref & 1 : formula->kind == SF_FORMULA_INPUT;
    for (int i = 0; i < SF_COUNT(formula->operands); i++)
      follows[id] |= follows[formula->operands[i]];
  }
  for (int part = 0; part < SF_MAX_PARTS; part++)
    parts |= (unsigned)follows[combiner->outputs[part]] << part;
  return parts;
}

unsigned sf_parts_from_values(sf_lowering *l, int stage) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  if (!reducer->add_element.end) return ~0U;
  unsigned parts = 0;
  for (int round = 0; round < reducer->part_count; round++)
    parts = parts_that_follow(l, &reducer->merge, parts_that_follow(l, &reducer->add_block, parts));
  return parts;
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

/* For a combiner that takes no block. */
static sf_state run_once(sf_lowering *l, const sf_combiner *combiner, sf_state own, sf_state other,
                         sf_state inputs) {
  return run(l, combiner, (arguments){own, other, &inputs, &(int){0}, .lanes = 1, .count = 1});
}

sf_state sf_combine(sf_lowering *l, int stage, sf_state a, sf_state b) {
  return run_once(l, &sf_reducer_at(l, stage)->merge, a, b, (sf_state){{0}});
}

sf_state sf_add_elements(sf_lowering *l, int stage, sf_state total, sf_state inputs, int mask,
                         int lanes) {
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  return run(l, lanes > 1 ? &reducer->add_block : &reducer->add_element,
             (arguments){total, .inputs = &inputs, .masks = &mask, .lanes = lanes, .count = 1});
}

sf_state sf_add_several(sf_lowering *l, int stage, sf_state total, const sf_state *inputs,
                        const int *masks, int count) {
  return run(l, &sf_reducer_at(l, stage)->add_block,
             (arguments){total, .inputs = inputs, .masks = masks, .lanes = 1, .count = count});
}

int sf_reduced_value(sf_lowering *l, sf_point *point, int stage, int term, sf_state state) {
  const sf_reducer_result *result = sf_result_for(sf_reducer_at(l, stage), term);
  sf_state argument = {{sf_term_at(l, point, result->argument)}};
  return sf_ir_cast(l->ir, run_once(l, &result->value, state, (sf_state){{0}}, argument).parts[0],
                    sf_term_of(l->s->kernel, term)->dtype);
}
