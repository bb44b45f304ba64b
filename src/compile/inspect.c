#include "compile/inspect.h"

#include "base/log.h"
#include "base/verify.h"
#include "kernel/classes/classes.h"
#include "shapefuse/text.h"

#include <stdlib.h>

#define BLAME "a bug in Shapefuse broke the %s"

static sf_text titled(const sf_schedule *s, const char *what) {
  sf_text text = {.arena = s->arena};
  sf_text_add(&text, "%s of %s, by the scheduler %s\n", what, sf_kernel_name(s->kernel, s->arena),
              sf_scheduler_name(s->class));
  return text;
}

static void log_graph(const sf_graph *graph) {
  char *text = NULL;
  sf_error unprintable;
  bool is_printed = sf_graph_print(graph, &text, &unprintable) == SF_OK;
  sf_log(SF_LOG_IR, "graph\n%s", is_printed ? text : unprintable.message);
  free(text);
}

sf_status sf_inspect_graph(const sf_graph *graph, sf_error *err) {
  if (sf_is_logged(SF_LOG_IR)) log_graph(graph);
  if (sf_is_verifying()) SF_TRY_AT(err, sf_verify_graph(graph, err), BLAME, "simplified graph");
  return SF_OK;
}

sf_status sf_inspect_plan(sf_arena *arena, const sf_graph *graph, const sf_plan *plan,
                          sf_error *err) {
  if (sf_is_logged(SF_LOG_IR)) {
    sf_text text = {.arena = arena};
    sf_text_add(&text, "plan and kernel IR\n");
    sf_print_plan(&text, graph, plan);
    sf_log_line(SF_LOG_IR, text.chars);
  }
  if (sf_is_verifying()) SF_TRY_AT(err, sf_verify_plan(arena, graph, plan, err), BLAME, "plan");
  return SF_OK;
}

sf_status sf_inspect_schedule(const sf_schedule *s, const sf_order *order, sf_error *err) {
  if (sf_is_logged(SF_LOG_IR)) {
    sf_text text = titled(s, "schedule");
    sf_text_add(&text, "%s", sf_schedule_text(s, 0));
    sf_print_loops(&text, s, order);
    sf_log_line(SF_LOG_IR, text.chars);
  }
  if (!sf_is_verifying()) return SF_OK;
  SF_TRY_AT(err, sf_verify_schedule(s, order, err), BLAME, "schedule");
  sf_schedule copy = *s; /* takes the limits that the check adds */
  SF_TRY_AT(err, sf_check_legality(&copy, order, err), BLAME, "schedule");
  return SF_OK;
}

sf_status sf_inspect_loops(const sf_schedule *s, const sf_lowered *lowered, sf_error *err) {
  if (sf_is_logged(SF_LOG_IR)) {
    sf_text text = titled(s, "loop IR");
    for (int i = 0; i < lowered->launches.count; i++)
      sf_print_ir(&text, s->env, lowered->launches.items[i]);
    sf_log_line(SF_LOG_IR, text.chars);
  }
  for (int i = 0; i < lowered->launches.count && sf_is_verifying(); i++)
    SF_TRY_AT(err, sf_verify_ir(lowered->launches.items[i], err), BLAME, "loop IR");
  return SF_OK;
}
