/* Testing a call against what a schedule by hand assumes. */
#include "kernel/classes/assumptions.h"

#include <stdio.h>

static sf_status report(const sf_requirement *broken, const int64_t *slots, sf_error *err) {
  char text[2 * sizeof broken->message];
  const char *rest = broken->message;
  int length = 0, used = 0;
  for (const char *mark = NULL; slots && (mark = strstr(rest, "{}")); rest = mark + 2)
    length += snprintf(text + length, sizeof text - (size_t)length, "%.*s%" PRId64,
                       (int)(mark - rest), rest, slots[broken->values[used++]]);
  return sf_fail(err, SF_ERR_SCHEDULE, "%.*s%s", length, text, rest);
}

static sf_status check_requirements(const sf_geometry *g, sf_error *err) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  int64_t slots[SF_MAX_REQUIREMENT_SLOTS];
  sf_bind_dimensions(g, slots);
  for (int i = 0, done = 0; i < assumed->requirements.count; i++) {
    const sf_requirement *each = &assumed->requirements.items[i];
    if (!sf_sym_code_run(assumed->code, slots, done, each->end)) return report(each, NULL, err);
    if (!slots[each->holds]) return report(each, slots, err);
    done = each->end;
  }
  return SF_OK;
}

sf_status sf_check_assumptions(const sf_geometry *g, const sf_class *class, sf_error *err) {
  const sf_assumptions *assumed = g->kernel->assumptions;
  if (class->is_empty) return SF_OK;
  SF_TRY(check_requirements(g, err));
  for (int i = 0; i < assumed->vectors.count; i++)
    SF_TRY(sf_check_vector(g, &assumed->vectors.items[i], err));
  return SF_OK;
}
