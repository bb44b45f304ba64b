/* The schedules in a report, as one text. */
#include "base/text.h"
#include "shapefuse/explain.h"
#include "shapefuse/schedule.h"

/* The launches of a step share its schedule. */
static sf_status join(sf_text *text, const sf_report *report, char **out_text, sf_error *err) {
  for (const sf_report_step *step = report->steps; step < report->steps + report->step_count;
       step++)
    if (step->kernel_count) sf_text_add(text, "%s", step->kernels->schedule);
  if (text->length) return sf_text_to_heap(text, out_text, err);
  return sf_fail(err, SF_ERR_SCHEDULE,
                 "these arguments launch no kernel, so there is no schedule. Pass typical sizes.");
}

static sf_status rescued_join(sf_text *text, const sf_report *report, char **out_text,
                              sf_error *err) {
  sf_status status;
  SF_RESCUED(status, join(text, report, out_text, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_automatic_schedule(sf_program *program, int argument_count, const sf_datum *arguments,
                                char **out_text, sf_error *err) {
  if (!program || (argument_count && !arguments) || !out_text)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_automatic_schedule got NULL. Pass a program, its arguments and a place for "
                   "the text.");
  *out_text = NULL;
  sf_report *report = NULL;
  SF_TRY(sf_explain(program, argument_count, arguments, &report, err));
  sf_arena arena = {0};
  sf_status status = rescued_join(&(sf_text){.arena = &arena}, report, out_text, err);
  sf_arena_free(&arena);
  sf_report_destroy(report);
  return status;
}
