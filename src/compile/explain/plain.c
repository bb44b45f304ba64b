/* plain.c: an explanation as text for a terminal. */
#include "compile/explain/wording.h"

static void put_section(sf_text *out, const char *heading, int count, const char *const *lines) {
  if (count) sf_text_add(out, "\n%s\n", heading);
  for (int i = 0; i < count; i++) sf_text_add(out, "  %s\n", lines[i]);
}

static void put_node(sf_text *out, sf_step_kind kind, const sf_report_node *node) {
  if (kind == SF_STEP_KERNELS)
    sf_text_add(out, "    %-40s # %s\n", node->text, node->type);
  else
    sf_text_add(out, "    %s\n", node->text);
}

static void put_step(sf_text *out, const sf_report *report, int position, bool with_sources) {
  const sf_report_step *step = &report->steps[position];
  sf_text_add(out, "\nStep %d: %s\n", position + 1, sf_step_title(out->arena, report, step));
  if (step->unfused) sf_text_add(out, "  not fused with the group before: %s\n", step->unfused);
  if (step->choice) sf_text_add(out, "  %s\n", step->choice);
  for (int i = 0; i < step->node_count; i++)
    put_node(out, step->kind, &report->nodes[step->nodes[i]]);
  for (int i = 0; i < step->kernel_count; i++) {
    const sf_report_kernel *kernel = &step->kernels[i];
    sf_text_add(out, "  kernel %s (%s)\n    %s\n    %s\n", kernel->name, kernel->variant,
                sf_launch_phrase(out->arena, kernel), sf_traffic_phrase(out->arena, kernel));
    if (with_sources) sf_text_add(out, "\n%s\n", kernel->source);
  }
}

/* Lists the nodes of one kind that no step computes. */
static void put_rest(sf_text *out, const char *heading, const sf_report *report,
                     const bool *is_computed, unsigned kind) {
  for (int i = 0; i < report->node_count; i++) {
    if (report->nodes[i].kind != kind || is_computed[i]) continue;
    if (heading) sf_text_add(out, "\n%s\n", heading);
    heading = NULL;
    sf_text_add(out, "  %s\n", report->nodes[i].text);
  }
}

static void put_report(sf_text *out, const sf_report *report, bool with_sources) {
  bool *is_computed = SF_NEW(out->arena, bool, report->node_count);
  for (int i = 0; i < report->step_count; i++)
    for (int k = 0; k < report->steps[i].node_count; k++)
      is_computed[report->steps[i].nodes[k]] = true;
  put_rest(out, "Inputs", report, is_computed, SF_NODE_INPUT);
  for (int i = 0; i < report->step_count; i++) put_step(out, report, i, with_sources);
  put_rest(out, "Without a kernel", report, is_computed, SF_NODE_OPERATOR);
  put_rest(out, "Outputs", report, is_computed, SF_NODE_OUTPUT);
  sf_section sections[SF_SECTION_COUNT];
  sf_report_sections(out->arena, report, sections);
  for (int i = 0; i < SF_SECTION_COUNT; i++)
    put_section(out, sections[i].heading, sections[i].lines.count, sections[i].lines.items);
}

static void put_explanation(sf_text *out, const sf_explanation *explanation, bool with_sources) {
  int count = explanation->report_count;
  if (!count) sf_text_add(out, "%s: no compiled program ran\n", explanation->title);
  for (int i = 0; i < count; i++) {
    sf_text_add(out, "%s%s", i ? "\n\n" : "", explanation->title);
    if (count > 1) sf_text_add(out, ", program %d of %d", i + 1, count);
    sf_text_add(out, ": %s\n", sf_report_summary(out->arena, explanation->reports[i]));
    put_report(out, explanation->reports[i], with_sources);
  }
  put_section(out, "Notes", explanation->note_count, explanation->notes);
}

sf_status sf_explanation_text(const sf_explanation *explanation, bool with_sources, char **out_text,
                              sf_error *err) {
  return sf_render(put_explanation, explanation, with_sources, out_text, err);
}
