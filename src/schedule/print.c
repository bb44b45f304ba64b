/* A schedule as the list of its primitives, with remarks that help to edit it. */
#include "schedule/schedule.h"

/* nvFuser's name for this kind of kernel. */
static const char *kind_of(const sf_schedule *s) {
  if (!s->kernel->reduces)
    return s->class->scheduler == SF_SCHEDULER_TRANSPOSE ? "transpose" : "pointwise";
  if (s->kernel->reduces == SF_TOP_LEVELS) return "inner_outer_persistent";
  if (!sf_has_later_pass(s->kernel, false)) return "reduction";
  return s->class->inner_level == SF_REDUCED ? "inner_persistent" : "outer_persistent";
}

static void remark_on(sf_text *text, const sf_kernel *kernel, const sf_primitive *p) {
  int number = p->arguments[0];
  if (p->kind == SF_PRIMITIVE_ASSUME_ACCESS) {
    const sf_form *form = &kernel->forms.items[number];
    if (form->use == SF_FORM_INDEX)
      sf_text_add(text, "  # index");
    else
      sf_text_add(text, "  # %s %s", form->use == SF_FORM_STORE ? "store" : "load",
                  sf_dtype_short_name(form->dtype));
  } else if (p->kind == SF_PRIMITIVE_REDUCTION || p->kind == SF_PRIMITIVE_CACHE) {
    const sf_term *term = sf_term_of(kernel, number);
    if (term->kind == SF_TERM_LOAD)
      sf_text_add(text, "  # load of form %d", term->ref);
    else if (term->kind == SF_TERM_APPLY || sf_is_reduction(term))
      sf_text_add(text, "  # %s", sf_op_describe(term->op)->name);
  }
}

const char *sf_schedule_text(const sf_schedule *s, int kernel) {
  sf_text text = {.arena = s->arena};
  sf_text_add(&text, "# %s\n", kind_of(s));
  sf_print_kernel_choice(&text, kernel);
  sf_print_primitive(&text, &(sf_primitive){SF_PRIMITIVE_SET_NAME, .text = s->name});
  sf_text_add(&text, "\n");
  for (int i = 0; i < s->primitives.count; i++) {
    sf_print_primitive(&text, &s->primitives.items[i]);
    remark_on(&text, s->kernel, &s->primitives.items[i]);
    sf_text_add(&text, "\n");
  }
  for (int i = 0; i < s->limits.count; i++)
    sf_text_add(&text, "# A call must keep %s.\n", sf_sym_text(s->env, s->limits.items[i].holds));
  return text.chars;
}
