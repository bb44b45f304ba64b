/* A kernel as text. Axes are i0, i1, ...; forms are f, scalars s, terms t and reducers r. */
#include "kernel/kernel.h"

static void print_axes(sf_text *text, uint32_t axes) {
  const char *gap = "";
  sf_text_add(text, "[");
  SF_EACH_BIT (axis, axes) sf_text_add(text, "%si%d", gap, axis), gap = ", ";
  sf_text_add(text, "]");
}

static void print_operands(sf_text *text, const int *operands, int count) {
  while (count && !operands[count - 1]) count--;
  for (int i = 0; i < count; i++) {
    sf_text_add(text, i ? ", " : "(");
    operands[i] ? sf_text_add(text, "t%d", operands[i]) : sf_text_add(text, "_");
  }
  if (count) sf_text_add(text, ")");
}

static void print_operation(sf_text *text, const sf_term *term) {
  const char *op = sf_op_describe(term->op)->name;
  switch (term->kind) {
  case SF_TERM_CONSTANT: sf_text_add_scalar(text, term->dtype, term->constant); break;
  case SF_TERM_SCALAR: sf_text_add(text, "s%d", term->ref); break;
  case SF_TERM_FORM: sf_text_add(text, "f%d", term->ref); break;
  case SF_TERM_NEGATIVE: sf_text_add(text, "f%d < 0", term->ref); break;
  case SF_TERM_LOAD: sf_text_add(text, "load f%d", term->ref); break;
  case SF_TERM_APPLY: sf_text_add(text, "%s%s", term->approximate ? "fast " : "", op); break;
  case SF_TERM_QUOTIENT: sf_text_add(text, "divide by s%d", term->ref); break;
  case SF_TERM_IN_RANGE: sf_text_add(text, term->ref ? "in_wrapped_range" : "in_range"); break;
  case SF_TERM_CHECK: sf_text_add(text, "check"); break;
  case SF_TERM_REDUCE: sf_text_add(text, "reduce %s", op); break;
  case SF_TERM_ARG_REDUCE: sf_text_add(text, "position of %s", op); break;
  case SF_TERM_SCAN: sf_text_add(text, "scan %s", op); break;
  }
}

static void print_term(sf_text *text, const sf_kernel *kernel, int id) {
  const sf_term *term = sf_term_of(kernel, id);
  sf_text_add(text, "  t%d: %s", id, sf_dtype_short_name(term->dtype));
  print_axes(text, term->axes);
  sf_text_add(text, " = ");
  print_operation(text, term);
  print_operands(text, term->operands, SF_COUNT(term->operands));
  if (sf_is_reduction(term))
    sf_text_add(text, " over %s by r%d", sf_level_name((sf_levels)term->ref), term->reducer);
  sf_text_add(text, "\n");
}

static void print_store(sf_text *text, const sf_kernel *kernel, const sf_store *store) {
  sf_text_add(text, "  store f%d", store->form);
  print_operands(text, (int[]){store->offset, store->mask}, 2);
  print_axes(text, sf_level_axes(kernel, store->span));
  sf_text_add(text, " = t%d", store->value);
  if (store->combine != SF_OP_COPY)
    sf_text_add(text, ", combined by %s", sf_op_describe(store->combine)->name);
  sf_text_add(text, "\n");
}

/* A formula without operands is written where it is used. */
static const char *formula_name(sf_arena *arena, const sf_kernel *kernel, int id) {
  const sf_formula *formula = sf_formula_of(kernel, id);
  switch (formula->kind) {
  case SF_FORMULA_OWN: return sf_format(arena, "own.%d", formula->ref);
  case SF_FORMULA_OTHER: return sf_format(arena, "other.%d", formula->ref);
  case SF_FORMULA_INPUT: return sf_format(arena, "input.%d", formula->ref);
  case SF_FORMULA_NUMBER: return sf_format(arena, "%d", formula->ref);
  case SF_FORMULA_COUNT: return "count";
  case SF_FORMULA_FILLED: return "filled";
  case SF_FORMULA_IDENTITY:
    return sf_format(arena, "identity(%s)", sf_op_describe(formula->op)->name);
  default: return sf_format(arena, "v%d", id);
  }
}

static void print_formulas(sf_text *text, const sf_kernel *kernel, const int *ids, int most) {
  for (int i = 0; i < most && ids[i]; i++)
    sf_text_add(text, "%s%s", i ? ", " : "(", formula_name(text->arena, kernel, ids[i]));
  sf_text_add(text, ")\n");
}

static void print_combiner(sf_text *text, const sf_kernel *kernel, const sf_combiner *combiner) {
  sf_text_add(text, " -> ");
  print_formulas(text, kernel, combiner->outputs, SF_MAX_PARTS);
  for (int id = combiner->first; id < combiner->end; id++) {
    const sf_formula *formula = sf_formula_of(kernel, id);
    if (!formula->operands[0]) continue;
    const char *name = formula->kind == SF_FORMULA_MASKED   ? "masked"
                       : formula->kind == SF_FORMULA_SAMPLE ? "sample"
                                                            : sf_op_describe(formula->op)->name;
    const char *manner = formula->kind == SF_FORMULA_ACROSS ? "block "
                         : formula->ref                     ? "fast "
                                                            : "";
    sf_text_add(text, "      v%d = %s%s", id, manner, name);
    print_formulas(text, kernel, formula->operands, SF_COUNT(formula->operands));
  }
}

static void print_reducer(sf_text *text, const sf_kernel *kernel, int id) {
  static const char *const kinds[] = {[SF_REDUCER_OWN] = "",
                                      [SF_REDUCER_SOFTMAX] = "one-pass softmax ",
                                      [SF_REDUCER_VARIANCE] = "one-pass variance "};
  const sf_reducer *reducer = sf_reducer_of(kernel, id);
  sf_text_add(text, "  r%d: %stuple", id, kinds[reducer->kind]);
  for (int part = 0; part < reducer->part_count; part++)
    sf_text_add(text, "%s%s identity(%s)", part ? ", " : "(",
                sf_dtype_short_name(reducer->types[part].dtype),
                sf_op_describe(reducer->identities[part])->name);
  sf_text_add(text, ") of ");
  print_operands(text, reducer->inputs, reducer->input_count);
  sf_text_add(text, "\n    merge");
  print_combiner(text, kernel, &reducer->merge);
  if (reducer->add_element.first != reducer->add_block.first) {
    sf_text_add(text, "    add element");
    print_combiner(text, kernel, &reducer->add_element);
  }
  if (reducer->add_block.end) {
    sf_text_add(text, "    add block");
    print_combiner(text, kernel, &reducer->add_block);
  }
  for (int i = 0; i < reducer->result_count; i++) {
    sf_text_add(text, "    result t%d", reducer->results[i].term);
    print_operands(text, &reducer->results[i].argument, 1);
    print_combiner(text, kernel, &reducer->results[i].value);
  }
}

void sf_print_kernel(sf_text *text, const sf_kernel *kernel) {
  sf_text_add(text, "kernel %s", sf_kernel_name(kernel, text->arena));
  SF_EACH_BIT (bit, kernel->reduces | SF_KEPT) {
    sf_text_add(text, ", %s ", sf_level_name(1U << bit));
    print_axes(text, sf_level_axes(kernel, 1U << bit));
  }
  sf_text_add(text, "\n");
  for (int id = 1; id < kernel->terms.count; id++) print_term(text, kernel, id);
  for (int id = 0; id < kernel->stores.count; id++)
    print_store(text, kernel, &kernel->stores.items[id]);
  for (int id = 1; id < kernel->reducers.count; id++) print_reducer(text, kernel, id);
}
