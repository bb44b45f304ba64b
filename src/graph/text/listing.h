/* listing.h: a graph's .sf text, a statement at a time. */
#ifndef SF_TEXT_LISTING_H
#define SF_TEXT_LISTING_H

#include "graph/graph.h"

typedef struct {
  enum { SF_LISTED_INPUT, SF_LISTED_NODE, SF_LISTED_OUTPUT, SF_LISTED_UPDATE } kind;
  int position; /* among the parameters, nodes, outcomes or write-backs */
  const char *text;
} sf_statement;

typedef struct {
  SF_LIST(sf_statement) statements; /* all but the symbols and conditions */
  const int *symbol_uses;           /* 0 for a symbol that the text leaves out */
} sf_listing;

/* Needs a rescuer. */
sf_listing sf_list_graph(sf_arena *arena, const sf_graph *graph);

#endif
