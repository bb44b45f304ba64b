/* markup.h: what the page and its drawing share. Both need a rescuer. */
#ifndef SF_MARKUP_H
#define SF_MARKUP_H

#include "compile/explain/wording.h"

/* Text that is safe inside an element or a quoted attribute. */
const char *sf_escaped(sf_arena *arena, const char *text);

/* The CSS class of a step. */
const char *sf_step_class(const sf_report_step *step);

/* The graph as SVG, with a shaded band for each step that links to "#p<program>s<step>". */
void sf_draw_report(sf_text *out, const sf_report *report, int program);

#endif
