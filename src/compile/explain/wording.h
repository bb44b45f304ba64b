/* wording.h: the phrases that the text and the page share. All need a rescuer. */
#ifndef SF_WORDING_H
#define SF_WORDING_H

#include "base/text.h"
#include "shapefuse/explain.h"

const char *sf_report_summary(sf_arena *arena, const sf_report *report);
const char *sf_step_title(sf_arena *arena, const sf_report *report, const sf_report_step *step);
const char *sf_launch_phrase(sf_arena *arena, const sf_report_kernel *kernel);
const char *sf_traffic_phrase(sf_arena *arena, const sf_report_kernel *kernel);

/* A headed list of lines that follows or precedes the steps. */
typedef struct {
  const char *heading;
  SF_LIST(const char *) lines;
} sf_section;

enum { SF_SECTION_COUNT = 4 };

/* The sizes, the guards and checks, the padded strides and the fallbacks. Any may be empty. */
void sf_report_sections(sf_arena *arena, const sf_report *report,
                        sf_section out_sections[SF_SECTION_COUNT]);

typedef void sf_renderer(sf_text *out, const sf_explanation *explanation, bool with_sources);

/* Runs a renderer under a rescuer of its own, and moves its text to the heap. */
sf_status sf_render(sf_renderer *render, const sf_explanation *explanation, bool with_sources,
                    char **out_text, sf_error *err);

#endif
