#include "compile/explain/wording.h"

static const char *counted(sf_arena *arena, int64_t count, const char *noun) {
  return sf_format(arena, "%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
}

/* In integers, so that the locale plays no part. */
static const char *bytes_phrase(sf_arena *arena, int64_t bytes) {
  static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes == SF_UNKNOWN) return "an amount set by the data";
  if (bytes < 1024) return sf_format(arena, "%" PRId64 " B", bytes);
  int unit = 0;
  for (; bytes >= 1024 * 1024; bytes /= 1024) unit++;
  int tenths = (int)((bytes * 10 + 512) / 1024);
  return sf_format(arena, "%d.%d %s", tenths / 10, tenths % 10, units[unit]);
}

const char *sf_report_summary(sf_arena *arena, const sf_report *report) {
  static const char *const nouns[] = {"kernel", "library call", "fallback", "wait"};
  int64_t counts[SF_COUNT(nouns)] = {0}, bytes = 0;
  bool is_known = true;
  for (int i = 0; i < report->step_count; i++) {
    const sf_report_step *step = &report->steps[i];
    counts[step->kind] += step->kind == SF_STEP_KERNELS ? step->kernel_count : 1;
    for (const sf_report_kernel *kernel = step->kernels;
         step->kernel_count && kernel < step->kernels + step->kernel_count; kernel++)
      is_known = is_known && kernel->bytes_read != SF_UNKNOWN &&
                 kernel->bytes_written != SF_UNKNOWN &&
                 !__builtin_add_overflow(bytes, kernel->bytes_read, &bytes) &&
                 !__builtin_add_overflow(bytes, kernel->bytes_written, &bytes);
  }
  sf_text text = {.arena = arena};
  sf_text_add(&text, "%s", counted(arena, counts[0], nouns[0]));
  if (counts[0] && is_known) sf_text_add(&text, " moving %s", bytes_phrase(arena, bytes));
  for (int kind = 1; kind < SF_COUNT(nouns); kind++)
    if (counts[kind]) sf_text_add(&text, ", %s", counted(arena, counts[kind], nouns[kind]));
  sf_text_add(&text, ", on %s", report->target);
  return text.chars;
}

static const char *last_name(const sf_report *report, const sf_report_step *step) {
  return step->node_count ? report->nodes[step->nodes[step->node_count - 1]].name : "";
}

const char *sf_step_title(sf_arena *arena, const sf_report *report, const sf_report_step *step) {
  switch (step->kind) {
  case SF_STEP_CALL: return sf_format(arena, "library call %s", last_name(report, step));
  case SF_STEP_FALLBACK: return sf_format(arena, "fallback %s", last_name(report, step));
  case SF_STEP_READ: return "wait for a value that sizes depend on";
  default: break;
  }
  if (!step->node_count) return "a copy";
  if (step->node_count == 1) return sf_format(arena, "%s alone", last_name(report, step));
  return sf_format(arena, "%d operators fused", step->node_count);
}

const char *sf_launch_phrase(sf_arena *arena, const sf_report_kernel *kernel) {
  const char *value = sf_format(arena, "%" PRId64, kernel->grid);
  bool says_more = kernel->grid != SF_UNKNOWN && strcmp(value, kernel->grid_expression) != 0;
  return sf_format(arena, "grid %s%s%s, %s", kernel->grid_expression, says_more ? " = " : "",
                   says_more ? value : "", counted(arena, kernel->threads, "thread"));
}

const char *sf_traffic_phrase(sf_arena *arena, const sf_report_kernel *kernel) {
  return sf_format(arena, "reads %s, writes %s", bytes_phrase(arena, kernel->bytes_read),
                   bytes_phrase(arena, kernel->bytes_written));
}

static const char *symbol_line(sf_arena *arena, sf_report_symbol symbol) {
  sf_text text = {.arena = arena};
  if (symbol.value == SF_UNKNOWN)
    sf_text_add(&text, "%s comes from the data", symbol.name);
  else
    sf_text_add(&text, "%s = %" PRId64, symbol.name, symbol.value);
  if (symbol.min != SF_NO_MIN && symbol.max != SF_NO_MAX)
    sf_text_add(&text, ", from %" PRId64 " to %" PRId64, symbol.min, symbol.max);
  else if (symbol.min != SF_NO_MIN)
    sf_text_add(&text, ", at least %" PRId64, symbol.min);
  else if (symbol.max != SF_NO_MAX)
    sf_text_add(&text, ", at most %" PRId64, symbol.max);
  return text.chars;
}

static const char *condition_line(sf_arena *arena, sf_report_condition condition) {
  return sf_format(arena, "%s %s%s%s", condition.is_guard ? "guard" : "check", condition.text,
                   condition.reason ? "  # " : "", condition.reason ? condition.reason : "");
}

static const char *step_phrase(sf_arena *arena, const sf_report *report, int node) {
  for (int i = 0; i < report->step_count; i++)
    for (int k = 0; k < report->steps[i].node_count; k++)
      if (report->steps[i].nodes[k] == node) return sf_format(arena, ", in step %d", i + 1);
  return "";
}

static const char *padding_line(sf_arena *arena, const sf_report *report,
                                sf_report_padding padding) {
  bool says_more = padding.values && strcmp(padding.values, padding.strides) != 0;
  const sf_report_node *node = &report->nodes[padding.node];
  return sf_format(arena, "%s%s: %s strides %s%s%s", node->name,
                   step_phrase(arena, report, padding.node), node->type, padding.strides,
                   says_more ? " = " : "", says_more ? padding.values : "");
}

void sf_report_sections(sf_arena *arena, const sf_report *report,
                        sf_section out_sections[SF_SECTION_COUNT]) {
  static const char *const headings[] = {"Sizes", "Guards and checks", "Padded strides",
                                         "Fallbacks"};
  for (int i = 0; i < SF_SECTION_COUNT; i++) out_sections[i] = (sf_section){.heading = headings[i]};
  for (int i = 0; i < report->symbol_count; i++)
    SF_PUSH(arena, out_sections[0].lines, symbol_line(arena, report->symbols[i]));
  for (int i = 0; i < report->condition_count; i++)
    SF_PUSH(arena, out_sections[1].lines, condition_line(arena, report->conditions[i]));
  for (int i = 0; i < report->padding_count; i++)
    SF_PUSH(arena, out_sections[2].lines, padding_line(arena, report, report->paddings[i]));
  for (int i = 0; i < report->step_count; i++)
    if (report->steps[i].kind == SF_STEP_FALLBACK)
      SF_PUSH(arena, out_sections[3].lines,
              sf_format(arena, "%s, in step %d", last_name(report, &report->steps[i]), i + 1));
}

static sf_status render_and_copy(sf_arena *arena, sf_renderer *render,
                                 const sf_explanation *explanation, bool with_sources,
                                 char **out_text, sf_error *err) {
  sf_text text = {.arena = arena};
  render(&text, explanation, with_sources);
  return sf_text_to_heap(&text, out_text, err);
}

static sf_status rescued_render(sf_arena *arena, sf_renderer *render,
                                const sf_explanation *explanation, bool with_sources,
                                char **out_text, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, render_and_copy(arena, render, explanation, with_sources, out_text, err),
             sf_out_of_memory(err));
  return status;
}

sf_status sf_render(sf_renderer *render, const sf_explanation *explanation, bool with_sources,
                    char **out_text, sf_error *err) {
  sf_arena arena = {0};
  sf_status status = rescued_render(&arena, render, explanation, with_sources, out_text, err);
  sf_arena_free(&arena);
  return status;
}
