/* page.c: an explanation as one HTML page, with no script. */
#include "compile/explain/markup.h"

#include "embedded.h"

enum { MOST_LINES_SHOWN = 8 };

const char *sf_escaped(sf_arena *arena, const char *text) {
  sf_text safe = {.arena = arena};
  while (*text) {
    int plain = (int)strcspn(text, "<>&\"'");
    sf_text_add(&safe, "%.*s", plain, text);
    text += plain;
    if (*text) sf_text_add(&safe, "&#%d;", *text++);
  }
  return sf_text_string(&safe);
}

const char *sf_step_class(const sf_report_step *step) {
  static const char *const classes[] = {"kernels", "call", "fallback", "read"};
  return classes[step->kind];
}

/* `format` has one %s, for the escaped text. */
#define PUT(out, format, text) sf_text_add(out, format, sf_escaped((out)->arena, text))

static void put_section(sf_text *out, const char *heading, int count, const char *const *lines) {
  if (!count) return;
  sf_text_add(out, "<details%s><summary>%s (%d)</summary><ul>",
              count <= MOST_LINES_SHOWN ? " open" : "", heading, count);
  for (int i = 0; i < count; i++) PUT(out, "<li>%s</li>", lines[i]);
  sf_text_add(out, "</ul></details>\n");
}

static void put_kernel(sf_text *out, const sf_report_kernel *kernel) {
  PUT(out, "<p><code><b>%s</b></code>", kernel->name);
  PUT(out, " (%s)<br>", kernel->variant);
  PUT(out, "%s<br>", sf_launch_phrase(out->arena, kernel));
  PUT(out, "%s</p>", sf_traffic_phrase(out->arena, kernel));
  PUT(out, "<details><summary>Schedule</summary><pre>%s</pre></details>", kernel->schedule);
  PUT(out, "<details><summary>Source</summary><pre>%s</pre></details>", kernel->source);
}

static void put_step(sf_text *out, const sf_report *report, int program, int position) {
  const sf_report_step *step = &report->steps[position];
  sf_text_add(out, "<div class='step %s' id=p%ds%d><h3>Step %d: ", sf_step_class(step), program,
              position + 1, position + 1);
  PUT(out, "%s</h3>", sf_step_title(out->arena, report, step));
  if (step->unfused)
    PUT(out, "<p class=why>Not fused with the group before: %s</p>", step->unfused);
  if (step->choice) PUT(out, "<p class=why>%s</p>", step->choice);
  for (int i = 0; i < step->kernel_count; i++) put_kernel(out, &step->kernels[i]);
  if (step->node_count) sf_text_add(out, "<details><summary>Operators</summary><pre>");
  for (int i = 0; i < step->node_count; i++) PUT(out, "%s\n", report->nodes[step->nodes[i]].text);
  sf_text_add(out, "%s</div>\n", step->node_count ? "</pre></details>" : "");
}

static void put_report(sf_text *out, const sf_report *report, int program) {
  sf_text_add(out, "<div class=panes><div>");
  sf_draw_report(out, report, program);
  sf_text_add(out, "</div><div class=steps>\n");
  sf_section sections[SF_SECTION_COUNT];
  sf_report_sections(out->arena, report, sections);
  for (int i = 0; i < SF_SECTION_COUNT; i++)
    put_section(out, sections[i].heading, sections[i].lines.count, sections[i].lines.items);
  for (int i = 0; i < report->step_count; i++) put_step(out, report, program, i);
  sf_text_add(out, "</div></div>\n");
}

static void put_page(sf_text *out, const sf_explanation *explanation, bool with_sources) {
  (void)with_sources;
  int count = explanation->report_count;
  sf_text_add(out,
              "<!doctype html>\n<html lang=en><head><meta charset=utf-8>\n"
              "<meta name=viewport content='width=device-width'>\n"
              "<meta http-equiv=Content-Security-Policy "
              "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n<style>\n%s</style>\n",
              sf_embedded_page_css);
  PUT(out, "<title>%s</title></head>\n", explanation->title);
  PUT(out, "<body><h1>%s</h1>\n", explanation->title);
  put_section(out, "Notes", explanation->note_count, explanation->notes);
  if (!count) sf_text_add(out, "<h2>No compiled program ran</h2>\n");
  for (int i = 0; i < count; i++) {
    sf_text_add(out, "<h2>");
    if (count > 1) sf_text_add(out, "Program %d of %d: ", i + 1, count);
    PUT(out, "%s</h2>\n", sf_report_summary(out->arena, explanation->reports[i]));
    put_report(out, explanation->reports[i], i + 1);
  }
  sf_text_add(out, "</body></html>\n");
}

sf_status sf_explanation_html(const sf_explanation *explanation, char **out_page, sf_error *err) {
  return sf_render(put_page, explanation, true, out_page, err);
}
