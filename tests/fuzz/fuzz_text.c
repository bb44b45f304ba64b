/* Any bytes either parse or give an error. What parses can be simplified and printed, and the print
 * parses too. This also drives the parser of size expressions. */
#include "graph/graph.h"
#include "shapefuse/text.h"

#include <stdio.h>
#include <stdlib.h>

/* A print may pass a limit that its source did not, and a graph may hold
 * checks that contradict each other. Nothing else may go wrong. */
static void require(sf_status status, const sf_error *err, const char *text) {
  if (status == SF_OK || status == SF_ERR_LIMIT || status == SF_ERR_SHAPE) return;
  fprintf(stderr, "%s\n%s\n", err->message, text);
  abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  sf_graph *graph = NULL, *simple = NULL, *again = NULL;
  char *text = NULL;
  sf_error err;
  if (sf_graph_parse((const char *)data, size, NULL, &graph, &err) != SF_OK) return 0;
  require(sf_graph_simplified(graph, (sf_followed){0}, &simple, &err), &err, "");
  require(sf_graph_print(graph, &text, &err), &err, "");
  if (text) require(sf_graph_parse(text, strlen(text), NULL, &again, &err), &err, text);
  free(text);
  sf_graph_destroy(again);
  sf_graph_destroy(simple);
  sf_graph_destroy(graph);
  return 0;
}
