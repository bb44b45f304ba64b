/* explain.c: `shapefuse explain`. */
#include "call.h"
#include "files.h"

#include <stdlib.h>

static sf_status deliver(const request *asked, const char *text, sf_error *err) {
  FILE *stream = stdout;
  const char *path;
  if (asked->output) TRY(stage_file(NULL, asked->output, &stream, &path, err));
  fputs(text, stream);
  return commit_files(err);
}

static sf_status explain_call(call *self, sf_error *err) {
  const request *asked = self->asked;
  sf_report *report;
  TRY(sf_explain(self->program, self->input_count, self->arguments, &report, err));
  sf_explanation whole = {
      .title = asked->operands[0], .report_count = 1, .reports = (const sf_report *[]){report}};
  char *text = NULL;
  sf_status status = asked->output ? sf_explanation_html(&whole, &text, err)
                                   : sf_explanation_text(&whole, asked->with_sources, &text, err);
  if (status == SF_OK) status = deliver(asked, text, err);
  free(text);
  sf_report_destroy(report);
  return status;
}

sf_status explain_command(const request *asked, sf_error *err) {
  return with_call(asked, ABSENT_IS_DESCRIBED, explain_call, err);
}
