/* notes.c: telling the user which lines and columns of a table were not read as data. */
#include "table.h"

enum { MOST_NOTES = 12 }; /* on lines, and on columns */

const char *column_text(const table *self, int64_t position) {
  static char text[100];
  cell name = self->columns[position].name;
  snprintf(text, sizeof text, "column %" PRId64 "%s%.*s%s", position + 1, name.length ? " (" : "",
           SHOWN(name), name.length ? ")" : "");
  return text;
}

static void end_run(table *self) {
  int64_t first = self->passed.first, last = self->passed.last;
  if (!self->passed.what || ++self->passed.runs > MOST_NOTES) return;
  fprintf(self->notes, "passed over line%s %" PRId64, last > first ? "s" : "", first);
  if (last > first) fprintf(self->notes, " to %" PRId64, last);
  fprintf(self->notes, ": %s\n", self->passed.what);
}

void note_line(table *self, int64_t line, const char *what) {
  if (what != self->passed.what || line != self->passed.last + 1) {
    end_run(self);
    self->passed.first = line;
  }
  self->passed.last = line;
  self->passed.what = what;
}

void finish_notes(table *self) {
  end_run(self);
  if (self->passed.runs > MOST_NOTES)
    fprintf(self->notes, "passed over lines in %" PRId64 " more places, up to line %" PRId64 "\n",
            self->passed.runs - MOST_NOTES, self->passed.last);
  int64_t count = 0;
  for (int64_t i = 0; !self->options->columns && i < self->form.width; i++) {
    const column *each = &self->columns[i];
    if (each->is_used || !(each->counts[CELL_TEXT] || each->labels || each->name.length)) continue;
    if (++count > MOST_NOTES) continue;
    fprintf(self->notes, "left out %s, which holds %s\n", column_text(self, i),
            each->labels              ? each->labels
            : each->counts[CELL_TEXT] ? "text"
                                      : "no value");
  }
  if (count > MOST_NOTES)
    fprintf(self->notes, "left out %" PRId64 " more columns\n", count - MOST_NOTES);
}
