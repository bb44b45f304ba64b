/* What schedulers and lowering may assume of a kernel. */
#include "base/verify.h"
#include "kernel/kernel.h"

static sf_dtype dtype_of(const sf_kernel *kernel, int term) {
  return sf_term_of(kernel, term)->dtype;
}

static bool is_term(const sf_kernel *kernel, int term) {
  return term > 0 && term < kernel->terms.count;
}

static bool is_none_or(const sf_kernel *kernel, int term, sf_dtype dtype) {
  return !term || (is_term(kernel, term) && dtype_of(kernel, term) == dtype);
}

static sf_status verify_form(const sf_kernel *kernel, int id, unsigned use, sf_dtype dtype,
                             int offset, sf_error *err) {
  SF_ENSURE(err, id >= 0 && id < kernel->forms.count, "there is no form %d", id);
  const sf_form *form = &kernel->forms.items[id];
  unsigned own = form->use == SF_FORM_TILE       ? SF_FORM_LOAD
                 : form->use == SF_FORM_FRAGMENT ? SF_FORM_STORE
                                                 : form->use;
  SF_ENSURE(err, own == use && form->dtype == dtype, "form %d has another use or dtype", id);
  SF_ENSURE(err, !(form->axes >> kernel->axis_count), "form %d moves along no axis of the kernel",
            id);
  SF_ENSURE(err, is_none_or(kernel, offset, SF_INT64) && !offset == !form->is_indirect,
            "the offset does not suit form %d", id);
  return SF_OK;
}

static sf_status verify_reduction(const sf_kernel *kernel, int id, sf_error *err) {
  const sf_term *term = sf_term_of(kernel, id);
  SF_ENSURE(err, __builtin_popcount((unsigned)term->ref) == 1 && kernel->reduces & term->ref,
            "it runs over a level that the kernel does not reduce");
  SF_ENSURE(err,
            !(sf_term_of(kernel, term->operands[0])->axes &
              ~sf_level_axes(kernel, sf_operand_levels(term->ref))),
            "its operand varies along a level inside its own");
  SF_ENSURE(err, (term->kind == SF_TERM_SCAN) == kernel->is_scan,
            "scans and reductions share a kernel");
  SF_ENSURE(err,
            term->reducer > 0 && term->reducer < kernel->reducers.count &&
                sf_result_for(sf_reducer_of(kernel, term->reducer), id),
            "it has no reducer");
  return SF_OK;
}

static sf_status verify_operation(const sf_kernel *kernel, int id, sf_error *err) {
  const sf_term *term = sf_term_of(kernel, id);
  const int *operands = term->operands;
  sf_dtype dtypes[SF_COUNT(term->operands)];
  int count = 0;
  for (; count < SF_COUNT(dtypes) && operands[count]; count++)
    dtypes[count] = dtype_of(kernel, operands[count]);
  switch (term->kind) {
  case SF_TERM_CONSTANT: return SF_OK;
  case SF_TERM_SCALAR:
  case SF_TERM_QUOTIENT:
    SF_ENSURE(err, term->ref >= 0 && term->ref < kernel->scalar_count, "there is no scalar %d",
              term->ref);
    return SF_OK;
  case SF_TERM_FORM:
  case SF_TERM_NEGATIVE: return verify_form(kernel, term->ref, SF_FORM_INDEX, SF_INT64, 0, err);
  case SF_TERM_LOAD:
    SF_ENSURE(err, is_none_or(kernel, operands[1], SF_BOOL), "its mask is not a bool");
    return verify_form(kernel, term->ref, SF_FORM_LOAD, term->dtype, operands[0], err);
  case SF_TERM_APPLY: return sf_verify_pointwise(term->op, term->dtype, count, dtypes, err);
  case SF_TERM_IN_RANGE:
  case SF_TERM_CHECK:
    SF_ENSURE(err,
              count && dtypes[0] == (term->kind == SF_TERM_CHECK ? SF_BOOL : SF_INT64) &&
                  is_none_or(kernel, operands[2], SF_BOOL),
              "the operands do not suit a test");
    return SF_OK;
  default: return verify_reduction(kernel, id, err);
  }
}

static sf_status verify_term(const sf_kernel *kernel, int id, sf_error *err) {
  const sf_term *term = sf_term_of(kernel, id);
  for (int i = 0; i < SF_COUNT(term->operands); i++)
    SF_ENSURE(err, term->operands[i] >= 0 && term->operands[i] < id,
              "operand %d does not come before it", i);
  SF_TRY(verify_operation(kernel, id, err));
  sf_term derived = sf_with_dependences(kernel, *term);
  SF_ENSURE(err,
            term->axes == derived.axes && term->pass == derived.pass &&
                term->follows == derived.follows && term->is_coordinate == derived.is_coordinate,
            "its axes or pass do not follow from its operands");
  return SF_OK;
}

static sf_status verify_store(const sf_kernel *kernel, const sf_store *store, sf_error *err) {
  SF_ENSURE(err, is_term(kernel, store->value), "its value is not a term");
  SF_ENSURE(err, is_none_or(kernel, store->mask, SF_BOOL), "its mask is not a bool");
  SF_TRY(verify_form(kernel, store->form, SF_FORM_STORE, dtype_of(kernel, store->value),
                     store->offset, err));
  uint32_t axes = kernel->forms.items[store->form].axes | sf_term_of(kernel, store->value)->axes |
                  sf_term_of(kernel, store->offset)->axes | sf_term_of(kernel, store->mask)->axes;
  SF_ENSURE(err, !(axes & ~sf_level_axes(kernel, store->span)),
            "it varies along axes that it does not span");
  SF_ENSURE(err, kernel->is_scatter || (store->combine == SF_OP_COPY && !store->mask),
            "only a scatter masks or combines");
  return SF_OK;
}

/* What one combiner may read and must give. */
typedef struct {
  const sf_reducer *reducer;
  bool merges;
  int input_count, output_count;
  const int *inputs;
  const sf_part_type *outputs;
} signature;

static sf_status verify_formula(const sf_kernel *kernel, const signature *wanted, int first, int id,
                                sf_error *err) {
  const sf_formula *formula = sf_formula_of(kernel, id);
  sf_dtype dtype = formula->type.dtype, dtypes[SF_COUNT(formula->operands)];
  int count = 0, ref = formula->ref;
  for (; count < SF_COUNT(dtypes) && formula->operands[count]; count++) {
    SF_ENSURE(err, formula->operands[count] >= first && formula->operands[count] < id,
              "operand %d does not come before it in its combiner", count);
    dtypes[count] = sf_formula_of(kernel, formula->operands[count])->type.dtype;
  }
  switch (formula->kind) {
  case SF_FORMULA_OWN:
  case SF_FORMULA_OTHER:
    SF_ENSURE(err,
              (formula->kind == SF_FORMULA_OWN || wanted->merges) && ref >= 0 &&
                  ref < wanted->reducer->part_count && wanted->reducer->types[ref].dtype == dtype,
              "there is no such part %d", ref);
    return SF_OK;
  case SF_FORMULA_INPUT:
    SF_ENSURE(err,
              ref >= 0 && ref < wanted->input_count &&
                  dtype_of(kernel, wanted->inputs[ref]) == dtype,
              "there is no such input %d", ref);
    return SF_OK;
  case SF_FORMULA_NUMBER:
  case SF_FORMULA_COUNT:
  case SF_FORMULA_FILLED:
  case SF_FORMULA_IDENTITY: return SF_OK;
  case SF_FORMULA_APPLY: return sf_verify_pointwise(formula->op, dtype, count, dtypes, err);
  default:
    SF_ENSURE(err, count && dtypes[0] == dtype && dtypes[count - 1] == dtype,
              "its operands have another dtype");
    return SF_OK;
  }
}

static sf_status verify_combiner(const sf_kernel *kernel, const sf_combiner *combiner,
                                 signature wanted, sf_error *err) {
  SF_ENSURE(err, combiner->first > 0 && combiner->end <= kernel->formulas.count,
            "a combiner lies outside the formulas");
  for (int id = combiner->first; id < combiner->end; id++)
    SF_TRY_AT(err, verify_formula(kernel, &wanted, combiner->first, id, err), "formula %d", id);
  for (int part = 0; part < wanted.output_count; part++) {
    int output = combiner->outputs[part];
    SF_ENSURE(err,
              output >= combiner->first && output < combiner->end &&
                  sf_formula_of(kernel, output)->type.dtype == wanted.outputs[part].dtype,
              "a combiner's output %d is missing or has another dtype", part);
  }
  return SF_OK;
}

static sf_status verify_result(const sf_kernel *kernel, const sf_reducer *reducer,
                               const sf_reducer_result *result, sf_error *err) {
  SF_ENSURE(err, is_term(kernel, result->term) && result->argument < result->term,
            "a result is not a term after its argument");
  const sf_term *term = sf_term_of(kernel, result->term);
  SF_ENSURE(err,
            sf_is_reduction(term) && term->ref == sf_term_of(kernel, reducer->results->term)->ref,
            "its results are not reductions over one level");
  for (int i = 0; i < reducer->input_count && reducer->kind != SF_REDUCER_OWN; i++)
    SF_ENSURE(err, sf_term_of(kernel, reducer->inputs[i])->pass < term->pass,
              "input %d may wait for result t%d", i, result->term);
  signature wanted = {.reducer = reducer,
                      .input_count = result->argument != 0,
                      .output_count = 1,
                      .inputs = &result->argument,
                      .outputs = &(sf_part_type){term->dtype, false}};
  return verify_combiner(kernel, &result->value, wanted, err);
}

static bool is_count_of_parts(int count) { return count > 0 && count <= SF_MAX_PARTS; }

static sf_status verify_reducer(const sf_kernel *kernel, const sf_reducer *reducer, sf_error *err) {
  SF_ENSURE(err,
            is_count_of_parts(reducer->part_count) && is_count_of_parts(reducer->input_count) &&
                is_count_of_parts(reducer->result_count),
            "it has too few or too many parts, inputs or results");
  for (int i = 0; i < reducer->input_count; i++)
    SF_ENSURE(err, is_term(kernel, reducer->inputs[i]), "input %d is not a term", i);
  signature wanted = {reducer, true, 0, reducer->part_count, reducer->inputs, reducer->types};
  SF_TRY(verify_combiner(kernel, &reducer->merge, wanted, err));
  wanted.merges = false;
  wanted.input_count = reducer->input_count;
  if (reducer->add_element.end || reducer->add_block.end) {
    SF_TRY(verify_combiner(kernel, &reducer->add_element, wanted, err));
    SF_TRY(verify_combiner(kernel, &reducer->add_block, wanted, err));
  } else {
    for (int part = 0; part < reducer->part_count; part++)
      SF_ENSURE(err,
                part < reducer->input_count &&
                    dtype_of(kernel, reducer->inputs[part]) == reducer->types[part].dtype,
                "its inputs are not a tuple, and it has no combiner for them");
  }
  for (int i = 0; i < reducer->result_count; i++)
    SF_TRY(verify_result(kernel, reducer, &reducer->results[i], err));
  return SF_OK;
}

static sf_status verify_levels(const sf_kernel *kernel, sf_error *err) {
  SF_ENSURE(err,
            kernel->axis_count >= 0 && kernel->axis_count <= SF_MAX_AXES &&
                !((kernel->reduced | kernel->nested) >> kernel->axis_count) &&
                !(kernel->reduced & kernel->nested),
            "the levels do not divide the kernel's axes");
  SF_ENSURE(err,
            kernel->nested ? kernel->reduces == (SF_REDUCED | SF_NESTED)
                           : !(kernel->reduces & SF_NESTED),
            "a nested level does not lie inside a reduced one");
  return SF_OK;
}

sf_status sf_verify_kernel(const sf_kernel *kernel, sf_error *err) {
  SF_TRY(verify_levels(kernel, err));
  for (int id = 1; id < kernel->terms.count; id++)
    SF_TRY_AT(err, verify_term(kernel, id, err), "term t%d", id);
  for (int id = 1; id < kernel->reducers.count; id++)
    SF_TRY_AT(err, verify_reducer(kernel, sf_reducer_of(kernel, id), err), "reducer r%d", id);
  for (int id = 0; id < kernel->stores.count; id++)
    SF_TRY_AT(err, verify_store(kernel, &kernel->stores.items[id], err), "store %d", id);
  SF_ENSURE(err, !kernel->nested || sf_takes_one_sweep(kernel), "a nested result is needed twice");
  return SF_OK;
}
