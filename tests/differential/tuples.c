#include "tuples.h"

#include "base/scalar.h"

#include <math.h>

enum { BLOCK = 4, MOST_FORMULAS = 128 };

/* The first `count` of a block's elements are inside the domain. */
typedef struct {
  tuple own, other;
  const tuple *inputs;
  int count;
} arguments;

typedef sf_scalar lanes[BLOCK];

/* `values` has those of the formulas from `first` on. */
static sf_scalar evaluate(const sf_kernel *kernel, const sf_formula *formula, lanes *values,
                          int first, const arguments *given, int lane) {
  sf_dtype dtype = formula->type.dtype, from = dtype;
  sf_scalar x[3] = {{0}};
  for (int i = 0; i < SF_COUNT(x) && formula->operands[i]; i++) {
    x[i] = values[formula->operands[i] - first][lane];
    from = sf_formula_of(kernel, formula->operands[i])->type.dtype;
  }
  switch (formula->kind) {
  case SF_FORMULA_OWN: return given->own.parts[formula->ref];
  case SF_FORMULA_OTHER: return given->other.parts[formula->ref];
  case SF_FORMULA_INPUT:
    return lane < given->count ? given->inputs[lane].parts[formula->ref] : (sf_scalar){.real = NAN};
  case SF_FORMULA_NUMBER: return sf_scalar_cast((sf_scalar){formula->ref}, SF_INT64, dtype);
  case SF_FORMULA_IDENTITY: return sf_identity(formula->op, dtype);
  case SF_FORMULA_MASKED: return x[lane >= given->count];
  case SF_FORMULA_SAMPLE:
    return given->count ? values[formula->operands[0] - first][0] : (sf_scalar){0};
  case SF_FORMULA_COUNT: return sf_scalar_cast((sf_scalar){given->count}, SF_INT64, dtype);
  case SF_FORMULA_FILLED: return sf_scalar_cast((sf_scalar){BLOCK - given->count}, SF_INT64, dtype);
  case SF_FORMULA_ACROSS:
    x[0] = values[formula->operands[0] - first][0];
    for (int k = 1; k < BLOCK; k++) {
      x[1] = values[formula->operands[0] - first][k];
      x[0] = sf_scalar_apply(formula->op, dtype, dtype, x);
    }
    return x[0];
  default: return sf_scalar_apply(formula->op, from, dtype, x);
  }
}

static tuple run(const sf_kernel *kernel, const sf_combiner *combiner, arguments given) {
  lanes values[MOST_FORMULAS];
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(kernel, id);
    for (int lane = 0; lane < (given.count ? BLOCK : 1); lane++)
      values[id - combiner->first][lane] =
          evaluate(kernel, formula, values, combiner->first, &given, lane);
  }
  tuple outputs = {0};
  for (int part = 0; part < SF_MAX_PARTS && combiner->outputs[part]; part++)
    outputs.parts[part] = values[combiner->outputs[part] - combiner->first][0];
  return outputs;
}

tuple reduce_elements(const sf_kernel *kernel, const sf_reducer *reducer, const tuple *inputs,
                      int64_t count) {
  if (count > (reducer->add_block.end ? BLOCK : 1)) {
    arguments halves = {
        .own = reduce_elements(kernel, reducer, inputs, count / 2),
        .other = reduce_elements(kernel, reducer, inputs + count / 2, count - count / 2)};
    return run(kernel, &reducer->merge, halves);
  }
  if (count && !reducer->add_block.end) return inputs[0];
  arguments block = {.inputs = inputs, .count = (int)count};
  for (int part = 0; part < reducer->part_count; part++)
    block.own.parts[part] = sf_identity(reducer->identities[part], reducer->types[part].dtype);
  if (!count) return block.own;
  return run(kernel, count > 1 ? &reducer->add_block : &reducer->add_element, block);
}

sf_scalar result_of(const sf_kernel *kernel, const sf_reducer_result *result, tuple total,
                    sf_scalar argument) {
  arguments given = {.own = total, .inputs = &(tuple){{argument}}, .count = 1};
  return run(kernel, &result->value, given).parts[0];
}
